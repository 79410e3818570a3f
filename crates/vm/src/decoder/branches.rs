//! Notices when a longer sequence takes other branches of the program.
//!
//! Models with LongRoPE change their rotary angles for all positions once the sequence passes a certain length. The keys in
//! the cache are then stale, and a prompt that ends past that length needs the later angles from its first piece on.

use tenstow_core::primitive::Primitive;
use tenstow_ir::bytecode::{Executable, Instruction};
use tenstow_ir::expr::{Evaluator, Expr};

use super::interface::Interface;

pub(super) struct Branches {
    /// Whether zeros at the end of the mask can tell the program the sequence's final length early. That takes KV caches which
    /// are appended to where the mask's ones end.
    pub takes_padding: bool,
    conditions: Vec<Expr>,
    sizes: Evaluator,
}

impl Branches {
    pub fn of(program: &Executable, interface: &Interface) -> Self {
        let appends_after_ones = |any: &&Instruction| match any {
            Instruction::Launch { primitive: Primitive::KvAppend, blame, .. } => {
                blame.iter().any(|&input| interface.is_mask(input))
            }
            _ => false,
        };
        let takes_padding = program.code.iter().filter(appends_after_ones).count() == program.kv_caches.len();
        let condition =
            |any: &Instruction| if let Instruction::If { condition, .. } = any { Some(*condition) } else { None };
        let conditions = program.code.iter().filter_map(condition).collect();
        Self { takes_padding, conditions, sizes: Evaluator::new(program.symbols, &program.expressions) }
    }

    /// Which conditions hold for the last token of a sequence of this length.
    pub fn taken(&mut self, program: &Executable, interface: &Interface, length: usize) -> Vec<bool> {
        let has_any = !self.conditions.is_empty();
        let Some(Ok(arguments)) = has_any.then(|| interface.arguments(program, length - 1, 1)) else {
            return Vec::new();
        };
        arguments.symbols.iter_enumerated().for_each(|(symbol, &value)| self.sizes.set(symbol, value));
        self.sizes.begin();
        self.conditions.iter().map(|&condition| self.sizes.value(&program.expressions, condition) != 0).collect()
    }
}

//! Notices when a longer sequence takes other branches of the program.
//!
//! Models with LongRoPE change their rotary angles for all positions once the sequence passes a certain length. The keys in
//! the cache are then stale, and a prompt that ends past that length needs the later angles from its first piece on.

use tenstow_core::primitive::Primitive;
use tenstow_ir::bytecode::{Executable, Instruction};
use tenstow_ir::expr::{Evaluator, Expr};

use super::interface::Interface;

pub(super) struct Branches {
    conditions: Vec<Expr>,
    sizes: Evaluator,
}

impl Branches {
    /// The branches of a program that can be told the sequence's final length early, by zeros at the end of its mask.
    /// That takes caches which are appended to where the mask's ones end. Other programs count as having no branches.
    pub fn of(program: &Executable, interface: &Interface) -> Self {
        let appends_at_data = |any: &&Instruction| matches!(any, Instruction::Launch { primitive: Primitive::KvAppend, inputs, .. } if inputs.len() > 2);
        let takes_padding =
            interface.has_mask() && program.code.iter().filter(appends_at_data).count() == program.kv_caches.len();
        let condition =
            |any: &Instruction| if let Instruction::If { condition, .. } = any { Some(*condition) } else { None };
        let conditions = program.code.iter().filter(|_| takes_padding).filter_map(condition).collect();
        Self { conditions, sizes: Evaluator::new(program.symbols, &program.expressions) }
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

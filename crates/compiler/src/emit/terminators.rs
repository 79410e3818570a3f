//! Writes terminators as bytecode.

use std::sync::Arc;

use tenstow_ir::bytecode::{Instruction, StorageRegister};
use tenstow_ir::dim::Dim;

use super::Emitter;
use crate::graph::{BlockArgument, BufferId, Jump, Target, Terminator};

/// `code`, whose jumps count from its own start, after `loads`.
pub(super) fn after(loads: Vec<Instruction>, mut code: Vec<Instruction>) -> Vec<Instruction> {
    code.iter_mut().filter_map(Instruction::target_mut).for_each(|target| *target += loads.len());
    code.reserve_exact(loads.len());
    code.splice(..0, loads);
    code.shrink_to_fit();
    code
}

impl Emitter<'_> {
    /// Gives their values to the symbols that stand for elements of inputs.
    pub(super) fn read_inputs(&mut self) {
        for &(buffer, first_symbol) in &self.graph.read_inputs {
            let from = self.storage(buffer, self.devices.host());
            self.code.push(Instruction::ReadDims { from, first_symbol });
        }
    }

    /// Hands on the block arguments of a terminator, and sets its sizes.
    pub(super) fn arguments(&mut self, terminator: &Terminator, is_last_use: impl Fn(BufferId) -> bool) {
        if let Jump::Loop { stacks, .. } = &terminator.jump {
            stacks.iter().for_each(|&stack| self.start_stack(stack));
        }
        if terminator.ends_region() {
            self.code.push(Instruction::EndRegion);
        }
        for BlockArgument { from: buffer, to } in &terminator.arguments {
            let from = self.storages[*buffer].expect("a terminator uses what has been computed");
            let instruction = match to {
                &Target::Symbols(first_symbol) => Instruction::ReadDims { from, first_symbol },
                &Target::Variable(variable) => {
                    // Another arm, or the next iteration, may still use the register.
                    self.storages[*buffer].take_if(|_| is_last_use(*buffer));
                    Instruction::Move { from, to: self.variable(variable) }
                }
                Target::Stack { stack, expected_rows } => {
                    let (to, expected) = (self.variable(*stack), self.expressions.add(expected_rows));
                    Instruction::Append { from, to, expected, node: Arc::clone(&terminator.name) }
                }
            };
            self.code.push(instruction);
        }
        if !terminator.sizes.is_empty() {
            let values =
                terminator.sizes.iter().map(|(symbol, value)| (*symbol, self.expressions.add(value))).collect();
            self.code.push(Instruction::SetDims(values));
        }
    }

    pub(super) fn jump(&mut self, terminator: &Terminator) {
        match &terminator.jump {
            Jump::None => {}
            Jump::If(condition) | Jump::Loop { condition, .. } => {
                self.open_jumps.push(self.code.len());
                self.code.push(Instruction::If { condition: self.expressions.add(condition), otherwise: 0.into() });
            }
            Jump::Else => {
                let skip = self.code.len();
                self.code.push(Instruction::Goto(0.into()));
                self.land();
                self.open_jumps.push(skip);
            }
            Jump::EndIf => self.land(),
            Jump::Repeat => {
                self.code.push(Instruction::Goto(self.open_jumps[self.open_jumps.len() - 1].into()));
                self.land();
            }
        }
    }

    /// Makes the next instruction the target of the innermost open jump.
    fn land(&mut self) {
        let (jump, here) = (self.open_jumps.pop().expect("jumps nest"), self.code.len());
        *self.code[jump].target_mut().expect("it is a jump") = here.into();
    }

    fn start_stack(&mut self, stack: BufferId) {
        let (buffer, to, shape) = (&self.graph.buffers[stack], self.variable(stack), self.sizes(&[Dim::ZERO]));
        self.code.push(Instruction::AllocStorage { to, dtype: buffer.dtype, shape, place: buffer.place });
    }

    fn variable(&mut self, buffer: BufferId) -> StorageRegister {
        let register = self.storages[buffer].unwrap_or_else(|| self.register());
        *self.storages[buffer].insert(register)
    }
}

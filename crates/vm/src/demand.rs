//! The instructions that a run can leave out, because only outputs that it does not ask for depend on them.

use tenstow_core::index::IndexVec;
use tenstow_ir::bytecode::{Executable, Instruction, InstructionId, OutputId, StorageRegister};

/// Which outputs a run asks for, and what it takes to compute them. Whatever decides a size or a branch is always needed,
/// since the compiler relies on the checks of those sizes.
pub(crate) struct Demand {
    pub wanted: IndexVec<OutputId, bool>,
    skipped: IndexVec<InstructionId, bool>,
}

impl PartialEq for Demand {
    fn eq(&self, other: &Self) -> bool {
        self.wanted == other.wanted
    }
}

impl Demand {
    pub fn new(program: &Executable, wanted: IndexVec<OutputId, bool>) -> Self {
        let (code, ends) = (&program.code, ends_of_loops(program));
        // For each register, one more than the last instruction that needs what it holds, or else zero.
        let mut needed_until: IndexVec<StorageRegister, usize> = vec![0; program.storage_registers].into();
        let mut skipped: IndexVec<InstructionId, bool> = vec![false; code.len()].into();
        // A loop's state is needed by instructions before those that write it, so this goes on to a fixed point.
        let mut has_grown = true;
        while std::mem::take(&mut has_grown) {
            for (id, instruction) in code.iter_enumerated().rev() {
                let is_needed = |register: &StorageRegister| needed_until[*register] > id.index();
                let read = match instruction {
                    Instruction::Launch { inputs, more_outputs, .. } => {
                        let (views, operands) = operands_of(program, id, inputs.len() + 1 + more_outputs.len());
                        let is_used = operands[inputs.len()..].iter().any(is_needed);
                        views.into_iter().chain([id]).for_each(|id| skipped[id] = !is_used);
                        // An output that nothing reads still needs its storage.
                        if is_used { operands } else { Vec::new() }
                    }
                    Instruction::DeviceCopy { from, to, .. }
                    | Instruction::Move { from, to }
                    | Instruction::Append { from, to, .. } => {
                        skipped[id] = !is_needed(to);
                        if is_needed(to) { vec![*from] } else { Vec::new() }
                    }
                    Instruction::AllocStorage { to, .. } => {
                        skipped[id] = !is_needed(to);
                        Vec::new()
                    }
                    Instruction::ReadDims { from, .. } => vec![*from],
                    Instruction::Ret(values) => values
                        .iter()
                        .zip(&wanted)
                        .filter(|(_, wanted)| **wanted)
                        .map(|(value, _)| value.storage)
                        .collect(),
                    _ => Vec::new(),
                };
                for register in read {
                    has_grown |= needed_until[register] <= ends[id] && ends[id] > id.index();
                    needed_until[register] = needed_until[register].max(ends[id] + 1);
                }
            }
        }
        Self { wanted, skipped }
    }

    /// Whether a run leaves an instruction out. A `Move` that is left out still kills its source.
    pub fn skips(&self, instruction: InstructionId) -> bool {
        self.skipped[instruction]
    }
}

/// For each instruction, the position at which the outermost loop around it jumps back, or else its own.
fn ends_of_loops(program: &Executable) -> IndexVec<InstructionId, usize> {
    let mut ends: IndexVec<InstructionId, usize> = (0..program.code.len()).collect();
    let mut open = 0..0;
    for (id, instruction) in program.code.iter_enumerated().rev() {
        if let Instruction::Goto(head) = *instruction
            && head <= id
            && !open.contains(&id.index())
        {
            open = head.index()..id.index();
        }
        if open.contains(&id.index()) {
            ends[id] = open.end;
        }
    }
    ends
}

/// The instructions that make the `count` operands of a launch, which the verifier has found just before it, and their
/// storages.
fn operands_of(
    program: &Executable,
    launch: InstructionId,
    count: usize,
) -> (Vec<InstructionId>, Vec<StorageRegister>) {
    let view = |(id, instruction): (InstructionId, &Instruction)| match *instruction {
        Instruction::AllocTensor { storage, .. } => Some((id, storage)),
        _ => None,
    };
    let operands: Vec<_> = program.code[..launch].iter_enumerated().rev().filter_map(view).take(count).collect();
    operands.into_iter().rev().unzip()
}

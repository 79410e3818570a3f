//! The verifier, which checks what can be checked of a program without sizes: that each index exists, that inputs and
//! weights are never written, and that jumps and launches are well formed.
//!
//! The VM's binder checks the rest once sizes are known: bounds, lifetimes, and the operands of each primitive.

use tenstow_core::index::IndexVec;
use tenstow_core::{DType, Encoding, MAX_OPERANDS, Result, Scope, WithContext, ensure};

use crate::bytecode::{Axis, Executable, Instruction, InstructionId, KvCacheSpec, MAX_RANK, PlaceId, StorageRegister};
use crate::expr::{Entry, Expr};

fn below(index: impl Into<usize>, count: usize, what: &str) -> Result<()> {
    let index = index.into();
    ensure!(index < count, InvalidModel, "there is no {what} {index}");
    Ok(())
}

/// Refuses a program that is not well formed. The VM indexes its tables without further checks, so it verifies every
/// program, whether it comes from the compiler or from a file.
///
/// It allocates a table of the program's registers, so the reader of a file must first bound their number.
pub fn verify<W>(program: &Executable<W>) -> Result<()> {
    below(program.host, program.device_count, "device")?;
    for input in &program.inputs {
        below(input.axes.len(), MAX_RANK + 1, "rank")?;
    }
    for output in &program.outputs {
        let fits = match &output.encoding {
            Some(Encoding::Strings) => output.dtype == DType::I64,
            Some(_) => !output.shape.is_empty(),
            None => true,
        };
        ensure!(fits, InvalidModel, "its output '{}' cannot have its encoding", output.name);
    }
    let axes = program.inputs.iter().flat_map(|input| &input.axes).filter_map(Axis::symbol);
    let dynamic_axes = program.dynamic_axes();
    let are_first = axes.eq(0..dynamic_axes) && dynamic_axes <= program.symbols;
    ensure!(are_first, InvalidModel, "the axes of its inputs are not its first symbols");
    for (position, entry) in program.expressions.iter().enumerate() {
        match *entry {
            Entry::Fixed(_) => {}
            Entry::Symbol(symbol) => below(symbol, program.symbols, "symbol")?,
            Entry::Apply(_, a, b) => below(a.max(b), position, "earlier expression")?,
        }
    }
    program.fallbacks.iter().try_for_each(|fallback| below(fallback.device, program.device_count, "device"))?;
    for size in &program.data_sizes {
        below(size.symbol, program.symbols, "symbol")?;
        size.bound.map_or(Ok(()), |bound| below(bound, program.expressions.len(), "expression"))?;
    }
    program.variance.guard.map_or(Ok(()), |guard| below(guard, program.expressions.len(), "expression"))?;

    let loads = vec![None; program.storage_registers].into();
    let mut verifier = Verifier { program, entry: program.entry(), dynamic_axes, loads, operands: Vec::new() };
    for (id, instruction) in program.code.iter_enumerated() {
        verifier.instruction(id, instruction).context(|| format!("instruction {id}"))?;
    }
    ensure!(matches!(program.code.last(), Some(Instruction::Ret(_))), InvalidModel, "it does not end by returning");
    program.kv_caches.iter().try_for_each(|spec| verifier.kv_cache(spec))
}

struct Verifier<'a, W> {
    program: &'a Executable<W>,
    /// The first instruction after the loads.
    entry: InstructionId,
    dynamic_axes: usize,
    /// For each register that holds an input or a weight, the instruction that loads it.
    loads: IndexVec<StorageRegister, Option<&'a Instruction>>,
    /// The storage of each operand that has been made for the next launch.
    operands: Vec<StorageRegister>,
}

impl<'a, W> Verifier<'a, W> {
    fn instruction(&mut self, id: InstructionId, instruction: &'a Instruction) -> Result<()> {
        let program = self.program;
        let may_follow_operand = matches!(
            instruction,
            Instruction::AllocTensor { .. } | Instruction::Launch { .. } | Instruction::AllocStorage { .. }
        );
        ensure!(
            self.operands.is_empty() || may_follow_operand,
            InvalidModel,
            "it comes between a launch and its operands"
        );
        match instruction {
            &Instruction::LoadInput { to, input, place } => {
                below(input, program.inputs.len(), "input")?;
                self.load(id, to, place)
            }
            &Instruction::LoadConst { to, weight, place } => {
                below(weight, program.weights.len(), "weight")?;
                self.load(id, to, place)
            }
            Instruction::Check { zero, values, .. } => self.sizes(values.iter().chain([zero])),
            Instruction::AllocStorage { to, dtype, shape, place } => {
                let is_image = matches!(place.scope, Scope::Texture | Scope::TextureNhwc);
                let fits = place.scope == Scope::Global || is_image && matches!(dtype, DType::F32 | DType::F16);
                ensure!(fits, InvalidModel, "a {dtype} storage cannot have the scope {}", place.scope);
                self.writable([to]).and(self.shape(shape)).and(self.place(*place))
            }
            Instruction::AllocTensor { to, storage, shape, strides, offset } => {
                let is_next = *to == self.operands.len() && *to < MAX_OPERANDS && shape.len() == strides.len();
                ensure!(is_next, InvalidModel, "it is not the next operand of a launch");
                self.operands.push(*storage);
                self.register(*storage).and(self.shape(shape)).and(self.sizes(strides.iter().chain([offset])))
            }
            Instruction::Launch { inputs, output, more_outputs, dims, blame, .. } => {
                let registers = inputs.iter().chain([output]).chain(more_outputs).copied();
                let are_in_order = registers.eq(0..self.operands.len())
                    && matches!(program.code[id - 1], Instruction::AllocTensor { .. });
                ensure!(are_in_order, InvalidModel, "its operands do not come just before it");
                blame.iter().try_for_each(|&input| below(input, program.inputs.len(), "input"))?;
                self.writable(&self.operands[inputs.len()..])?;
                self.operands.clear();
                self.sizes(dims)
            }
            Instruction::DeviceCopy { from, to, route, .. } => {
                self.writable([from, to]).and(self.place(route.from)).and(self.place(route.to))
            }
            Instruction::Kill(storage) => self.writable([storage]),
            Instruction::Move { from, to } => self.distinct(from, to),
            Instruction::Append { from, to, expected, .. } => self.distinct(from, to).and(self.sizes([expected])),
            &Instruction::ReadDims { from, first_symbol } => {
                self.register(from).and(below(first_symbol, program.symbols + 1, "symbol"))?;
                let is_readable = self.loads[from].is_none_or(
                    |load| matches!(*load, Instruction::LoadInput { input, .. } if program.inputs[input].is_fixed()),
                );
                ensure!(is_readable, InvalidModel, "it reads sizes from a weight or from an input of dynamic shape");
                Ok(())
            }
            Instruction::SetDims(values) => {
                let settable = self.dynamic_axes..program.symbols;
                let is_free = values.iter().all(|(symbol, _)| settable.contains(&symbol.index()));
                ensure!(is_free, InvalidModel, "it sets a symbol that it may not");
                self.sizes(values.iter().map(|(_, value)| value))
            }
            Instruction::If { condition, otherwise } => {
                ensure!(*otherwise > id, InvalidModel, "only a goto may jump backwards");
                self.sizes([condition]).and(self.target(*otherwise))
            }
            Instruction::Goto(target) => self.target(*target),
            Instruction::EndRegion => Ok(()),
            Instruction::Ret(values) => {
                ensure!(values.len() == program.outputs.len(), InvalidModel, "it returns another number of outputs");
                values.iter().try_for_each(|value| {
                    self.writable([&value.storage]).and(self.shape(&value.sizes)).and(self.sizes([&value.rank]))
                })
            }
        }
    }

    fn load(&mut self, id: InstructionId, to: StorageRegister, place: PlaceId) -> Result<()> {
        ensure!(id < self.entry, InvalidModel, "loads must come first");
        self.writable([&to]).and(self.place(place))?;
        self.loads[to] = Some(&self.program.code[id]);
        Ok(())
    }

    fn kv_cache(&self, &KvCacheSpec { input, output, axis }: &KvCacheSpec) -> Result<()> {
        let Executable { inputs, outputs, code, .. } = self.program;
        below(input, inputs.len(), "input").and(below(output, outputs.len(), "output"))?;
        let loads_input = |load: &Instruction| matches!(*load, Instruction::LoadInput { input: id, .. } if id == input);
        let is_read = code[..self.entry].iter().any(loads_input);
        let grows = inputs[input].axes.get(axis).and_then(Axis::symbol).is_some();
        let Some(Instruction::Ret(returned)) = code.last() else { unreachable!("the program ends by returning") };
        // The results of a branch may be moved, but the cache stays in its register.
        let stays = code.iter().all(|instruction| match instruction {
            Instruction::Move { from, to } => ![from, to].contains(&&returned[output.index()].storage),
            other => !matches!(other, Instruction::EndRegion),
        });
        ensure!(
            is_read && grows && stays && inputs[input].dtype == outputs[output].dtype,
            InvalidModel,
            "output {output} cannot be a cache"
        );
        Ok(())
    }

    fn place(&self, place: PlaceId) -> Result<()> {
        below(place.device, self.program.device_count, "device")
    }

    fn register(&self, register: StorageRegister) -> Result<()> {
        below(register, self.loads.len(), "register")
    }

    /// Checks that the program may change these registers, which therefore hold no input and no weight.
    fn writable<'r>(&self, registers: impl IntoIterator<Item = &'r StorageRegister>) -> Result<()> {
        registers.into_iter().try_for_each(|&register| {
            self.register(register)?;
            ensure!(self.loads[register].is_none(), InvalidModel, "register {register} holds an input or a weight");
            Ok(())
        })
    }

    fn distinct(&self, from: &StorageRegister, to: &StorageRegister) -> Result<()> {
        ensure!(from != to, InvalidModel, "its source is its target");
        self.writable([from, to])
    }

    fn target(&self, target: InstructionId) -> Result<()> {
        let is_inside = (self.entry..self.program.code.len_idx()).contains(&target);
        ensure!(is_inside, InvalidModel, "it jumps out of the program");
        Ok(())
    }

    fn sizes<'e>(&self, expressions: impl IntoIterator<Item = &'e Expr>) -> Result<()> {
        expressions.into_iter().try_for_each(|&expr| below(expr, self.program.expressions.len(), "expression"))
    }

    fn shape(&self, sizes: &[Expr]) -> Result<()> {
        below(sizes.len(), MAX_RANK + 1, "rank").and(self.sizes(sizes))
    }
}

//! Checks what can be checked of a program without sizes. The binder checks the rest: bounds, lifetimes and the operands
//! of each primitive.

use tenstow_core::{DType, MAX_OPERANDS, Packing, Result, Scope, WithContext, byte_size, ensure};

use super::schema::{Description, StoredWeight};
use tenstow_ir::bytecode::{Axis, Cache, Instruction, Role, StorageRegister};
use tenstow_ir::expr::Entry;
use tenstow_ir::{Expr, MAX_READ};

use tenstow_ir::MAX_RANK;
const MAX_DEVICES: usize = 256;
const WIDEST_PANEL: usize = 1024;

fn below(index: usize, count: usize, what: &str) -> Result<()> {
    ensure!(index < count, InvalidModel, "there is no {what} {index}");
    Ok(())
}

pub(super) fn verify(program: &Description) -> Result<()> {
    below(program.devices, MAX_DEVICES, "device")?;
    below(program.host, program.devices, "device")?;
    let axes = verify_inputs(program)?;
    // Both size tables, which a file must not make larger than itself.
    let most = (MAX_READ + MAX_RANK) * (program.code.len() + program.expressions.len()) + axes;
    let is_small = (axes..=most + (1 << 16)).contains(&program.symbols) && program.storage_registers <= most;
    ensure!(is_small, InvalidModel, "it has more symbols or registers than it can use");
    for (index, entry) in program.expressions.iter().enumerate() {
        match *entry {
            Entry::Fixed(_) => {}
            Entry::Symbol(symbol) => below(symbol, program.symbols, "symbol")?,
            Entry::Apply(_, a, b) => below(a.index().max(b.index()), index, "earlier expression")?,
        }
    }
    program.weights.iter().try_for_each(verify_weight)?;
    program.declined.iter().try_for_each(|declined| below(declined.device, program.devices, "device"))?;

    let is_load = |own: &&Instruction| matches!(own, Instruction::LoadInput { .. } | Instruction::LoadConst { .. });
    let start = program.code.iter().take_while(is_load).count();
    let mut verifier = Verifier { program, start, loaded: vec![None; program.storage_registers], operands: 0 };
    for (index, instruction) in program.code.iter().enumerate() {
        verifier.instruction(index, instruction).context(|| format!("instruction {index}"))?;
    }
    ensure!(matches!(program.code.last(), Some(Instruction::Ret(_))), InvalidModel, "it does not end by returning");
    program.caches.iter().try_for_each(|cache| verifier.cache(cache))
}

/// Returns the number of dynamic axes, which are the first symbols.
fn verify_inputs(program: &Description) -> Result<usize> {
    let mut count = 0;
    for input in &program.inputs {
        below(input.axes.len(), MAX_RANK + 1, "rank")?;
        for axis in &input.axes {
            if let Axis::Dynamic { symbol, .. } = *axis {
                ensure!(symbol == count, InvalidModel, "the axes of its inputs are not its first symbols");
                count += 1;
            }
        }
    }
    Ok(count)
}

fn verify_weight(weight: &StoredWeight) -> Result<()> {
    below(weight.shape.len(), MAX_RANK + 1, "rank")?;
    byte_size(weight.dtype, &weight.shape)?;
    if let Packing::Panels { width, batch_axes } = weight.packing {
        let fits = (1..=WIDEST_PANEL).contains(&width) && batch_axes < weight.shape.len() && !weight.shape.contains(&0);
        ensure!(fits, InvalidModel, "a weight cannot be packed as it says");
    }
    Ok(())
}

struct Verifier<'a> {
    program: &'a Description,
    /// The first instruction after the loads.
    start: usize,
    /// For each register, its load.
    loaded: Vec<Option<&'a Instruction>>,
    /// How many operands of the next launch have been made.
    operands: usize,
}

impl<'a> Verifier<'a> {
    fn instruction(&mut self, index: usize, instruction: &'a Instruction) -> Result<()> {
        let (program, is_operand) = (self.program, matches!(instruction, Instruction::AllocTensor { .. }));
        let may_follow =
            is_operand || matches!(instruction, Instruction::Launch { .. } | Instruction::AllocStorage { .. });
        ensure!(self.operands == 0 || may_follow, InvalidModel, "it comes between a launch and its operands");
        match instruction {
            &Instruction::LoadInput { to, input, place } => {
                below(input, program.inputs.len(), "input")?;
                self.load(index, to, place)
            }
            &Instruction::LoadConst { to, weight, place } => {
                below(weight, program.weights.len(), "weight")?;
                self.load(index, to, place)
            }
            Instruction::Check { zero, values, .. } => self.sizes(values.iter().chain([zero])),
            Instruction::AllocStorage { to, dtype, shape, place } => {
                let is_image = matches!(place.scope, Scope::Texture | Scope::TextureNhwc);
                let fits = place.scope == Scope::Global || is_image && matches!(dtype, DType::F32 | DType::F16);
                ensure!(fits, InvalidModel, "a {dtype} storage cannot have the scope {}", place.scope);
                self.own([to]).and(self.shape(shape)).and(below(place.device, program.devices, "device"))
            }
            Instruction::AllocTensor { to, storage, shape, strides, offset } => {
                let is_next = to.0 == self.operands && to.0 < MAX_OPERANDS;
                ensure!(
                    is_next && shape.len() == strides.len(),
                    InvalidModel,
                    "it is not the next operand of a launch"
                );
                self.operands += 1;
                self.register(*storage).and(self.shape(shape)).and(self.sizes(strides.iter().chain([offset])))
            }
            Instruction::Launch { inputs, output, dims, blame, .. } => {
                let count = std::mem::take(&mut self.operands);
                let are_in_order = inputs.iter().chain([output]).map(|register| register.0).eq(0..count);
                let Some(Instruction::AllocTensor { storage, .. }) =
                    program.code[..index].last().filter(|_| are_in_order)
                else {
                    tenstow_core::bail!(InvalidModel, "its operands do not come just before it");
                };
                blame.iter().try_for_each(|&input| below(input, program.inputs.len(), "input"))?;
                self.own([storage]).and(self.sizes(dims))
            }
            Instruction::DeviceCopy { from, to, places, .. } => {
                self.own([from, to]).and(below(places[0].device.max(places[1].device), program.devices, "device"))
            }
            Instruction::Kill(storage) => self.own([storage]),
            Instruction::Move { from, to } => self.pair(from, to),
            Instruction::Append { from, to, expected, .. } => self.pair(from, to).and(self.sizes([expected])),
            &Instruction::ReadDims { from, first_symbol } => {
                self.register(from).and(below(first_symbol, program.symbols + 1, "symbol"))?;
                let is_readable = self.loaded[from.0].is_none_or(|load| {
                    let is_fixed =
                        |input: usize| program.inputs[input].axes.iter().all(|axis| matches!(axis, Axis::Fixed(_)));
                    matches!(*load, Instruction::LoadInput { input, .. } if is_fixed(input))
                });
                ensure!(is_readable, InvalidModel, "it reads sizes from a weight or from an input of dynamic shape");
                Ok(())
            }
            Instruction::SetDims(values) => {
                let axes = program.inputs.iter().flat_map(|input| &input.axes);
                let first = axes.filter(|axis| matches!(axis, Axis::Dynamic { .. })).count();
                let is_free = values.iter().all(|(symbol, _)| (first..program.symbols).contains(symbol));
                ensure!(is_free, InvalidModel, "it sets a symbol that it may not");
                self.sizes(values.iter().map(|(_, value)| value))
            }
            Instruction::If { condition, otherwise } => {
                ensure!(*otherwise > index, InvalidModel, "only a goto may jump backwards");
                self.sizes([condition]).and(self.target(*otherwise))
            }
            Instruction::Goto(target) => self.target(*target),
            Instruction::EndRegion => Ok(()),
            Instruction::Ret(outputs) => {
                ensure!(outputs.len() == program.outputs.len(), InvalidModel, "it returns another number of outputs");
                outputs.iter().try_for_each(|own| {
                    self.own([&own.storage]).and(self.shape(&own.sizes)).and(self.sizes([&own.rank]))
                })
            }
        }
    }

    fn load(&mut self, index: usize, to: StorageRegister, place: Role) -> Result<()> {
        ensure!(index < self.start, InvalidModel, "loads must come first");
        self.own([&to]).and(below(place.device, self.program.devices, "device"))?;
        self.loaded[to.0] = Some(&self.program.code[index]);
        Ok(())
    }

    fn cache(&self, &Cache { input, output, axis }: &Cache) -> Result<()> {
        let Description { inputs, outputs, code, .. } = self.program;
        below(input, inputs.len(), "input").and(below(output, outputs.len(), "output"))?;
        let is_read = code[..self.start]
            .iter()
            .any(|load| matches!(*load, Instruction::LoadInput { input: own, .. } if own == input));
        let grows = matches!(inputs[input].axes.get(axis), Some(Axis::Dynamic { .. }));
        let is_one_region = !code.iter().any(|own| matches!(own, Instruction::EndRegion | Instruction::Move { .. }));
        ensure!(
            is_read && grows && is_one_region && inputs[input].dtype == outputs[output].dtype,
            InvalidModel,
            "output {output} cannot be a cache"
        );
        Ok(())
    }

    fn register(&self, register: StorageRegister) -> Result<()> {
        below(register.0, self.loaded.len(), "register")
    }

    /// Registers that the program may change.
    fn own<const N: usize>(&self, registers: [&StorageRegister; N]) -> Result<()> {
        registers.into_iter().try_for_each(|&register| {
            self.register(register)?;
            ensure!(
                self.loaded[register.0].is_none(),
                InvalidModel,
                "register {} holds an input or a weight",
                register.0
            );
            Ok(())
        })
    }

    fn pair(&self, from: &StorageRegister, to: &StorageRegister) -> Result<()> {
        ensure!(from != to, InvalidModel, "its source is its target");
        self.own([from, to])
    }

    fn target(&self, target: usize) -> Result<()> {
        let is_inside = (self.start..self.program.code.len()).contains(&target);
        ensure!(is_inside, InvalidModel, "it jumps out of the program");
        Ok(())
    }

    fn sizes<'e>(&self, expressions: impl IntoIterator<Item = &'e Expr>) -> Result<()> {
        expressions.into_iter().try_for_each(|own| below(own.index(), self.program.expressions.len(), "expression"))
    }

    fn shape(&self, sizes: &[Expr]) -> Result<()> {
        below(sizes.len(), MAX_RANK + 1, "rank").and(self.sizes(sizes))
    }
}

//! Elementwise programs. Each step runs over a whole tile before the next, so interpreting costs little and the values
//! between steps stay in the first-level cache.

mod peephole;

use peephole::{Peephole, works_in_floats};
use smallvec::SmallVec;
use tenstow_core::primitive::{Op, Program, Step};
use tenstow_core::{DType, Launch, Result};

use crate::cells::{ByteCells, fill};
use crate::context::{Context, CpuKernel};
use crate::elementwise::{ComputeType, compare, convert, float32, with_compute_type};
use crate::view::{Placement, Tile, Tiles};

const TILE_ELEMENTS: usize = 1024;

pub struct Map {
    steps: Vec<Step>,
    peepholes: Vec<Peephole>,
    /// The tiles of the output, which is view 0, and then of the inputs.
    tiles: Tiles,
    /// The scratch for one step's tile.
    register_bytes: usize,
    /// Where each step's register starts in a thread's scratch, and then where the last ends. Some steps have none.
    register_starts: Vec<usize>,
    /// Whether booleans and bytes are held as `f32` too, which lets every step use vectors.
    in_floats: bool,
}

/// What a step holds for the current tile.
#[derive(Clone, Copy)]
struct Value<'a> {
    cells: ByteCells<'a>,
    /// For an input in a register, the part that it holds, so that a broadcast one is loaded only once.
    loaded: Loaded,
}

/// The part of an input that a tile covers.
#[derive(Clone, Copy, Default, PartialEq)]
struct Loaded {
    offset: usize,
    rows: usize,
    columns: usize,
}

impl Map {
    pub fn new(program: &Program, launch: Launch<'_>) -> Result<Self> {
        let output = &launch.output().layout;
        let inputs = launch.inputs.iter().map(|input| input.layout.broadcast_to(&output.shape));
        let mut views = std::iter::once(Ok(output.clone())).chain(inputs).collect::<Result<Vec<_>>>()?;
        let in_floats = program.steps.iter().all(works_in_floats);
        let widest = if in_floats { size_of::<f32>() } else { size_of::<i64>() };
        let tiles = Tiles::new(&mut views, TILE_ELEMENTS * size_of::<f32>() / widest);
        let register_bytes = (tiles.elements() * widest).next_multiple_of(64);
        let peepholes =
            if in_floats { peephole::find(&program.steps) } else { vec![Peephole::None; program.steps.len()] };
        let (steps, register_starts) = (program.steps.clone(), vec![0]);
        let mut map = Self { steps, peepholes, tiles, register_bytes, register_starts, in_floats };
        for index in 0..map.steps.len() {
            let bytes = if map.is_in_place(index) { 0 } else { register_bytes };
            map.register_starts.push(map.register_starts[index] + bytes);
        }
        Ok(map)
    }

    /// Whether a step reads its input, or writes the result, where that lies, and so needs no register.
    fn is_in_place(&self, index: usize) -> bool {
        let Step { op, dtype } = self.steps[index];
        let view = match (op, self.peepholes[index]) {
            (Op::Input(input), Peephole::None) => input + 1,
            (Op::Unary(..) | Op::Binary(..) | Op::Select(..), Peephole::None) if index + 1 == self.steps.len() => 0,
            _ => return false,
        };
        // If the first tile is dense, so are the smaller ones at the edges.
        with_compute_type!(self.held(dtype), |C| dtype == C::DTYPE) && self.tiles.get(0).of(view).grid.is_dense()
    }

    /// The type whose compute type holds the values of a step.
    fn held(&self, dtype: DType) -> DType {
        if self.in_floats { DType::F32 } else { dtype }
    }

    fn run_tile<'a>(&self, context: &Context<'a>, tile: &Tile<'_>, scratch: ByteCells<'a>, values: &mut [Value<'a>]) {
        let count = tile.rows * tile.columns;
        for (index, &Step { op, dtype }) in self.steps.iter().enumerate() {
            with_compute_type!(self.held(dtype), |C| {
                // A tile that is dense and already of its compute type is used where it lies.
                let in_place = |bytes: ByteCells<'a>, Placement { grid, offset }: Placement| {
                    (dtype == C::DTYPE && grid.is_dense())
                        .then(|| bytes.part(offset * size_of::<C>(), count * size_of::<C>()))
                };
                let register = || scratch.part(self.register_starts[index], count * size_of::<C>());
                let is_result = index + 1 == self.steps.len();
                let mut written = false;
                values[index].cells = match (op, self.peepholes[index]) {
                    (Op::Constant(_), _) | (_, Peephole::Unread) => register(),
                    (_, Peephole::Same(step)) => values[step].cells,
                    (Op::Input(input), _) => {
                        let (bytes, view) = (context.inputs[input], tile.of(input + 1));
                        in_place(bytes, view).unwrap_or_else(|| {
                            let register = register();
                            let loaded = Loaded { offset: view.offset, rows: tile.rows, columns: tile.columns };
                            if std::mem::replace(&mut values[index].loaded, loaded) == loaded {
                                return register;
                            }
                            if C::DTYPE == DType::F32 {
                                let dense = view.grid.dense().over(register.of(), 0);
                                convert::widen(context.isa, dtype, view.within(bytes), dense);
                            } else {
                                C::widen(dtype, view.within(bytes), register.of());
                            }
                            register
                        })
                    }
                    (_, peephole) => {
                        let output = is_result.then(|| in_place(context.output(), tile.of(0))).flatten();
                        written = output.is_some();
                        let to = output.unwrap_or_else(register);
                        match peephole {
                            Peephole::Clamp { x, low, high } => {
                                float32::clamp_between(context.isa, (low, high), values[x].cells.of(), to.of())
                            }
                            _ if self.in_floats => compute_floats(context, Step { op, dtype }, values, to),
                            _ => self.compute::<C>(context, Step { op, dtype }, values, to),
                        }
                        to
                    }
                };
                if is_result && !written {
                    let to = tile.of(0).within(context.output());
                    if C::DTYPE == DType::F32 {
                        convert::narrow(context.isa, dtype, values[index].cells.of(), to);
                    } else {
                        C::narrow(dtype, values[index].cells.of(), to);
                    }
                }
            });
        }
    }

    fn compute<C: ComputeType>(&self, context: &Context<'_>, step: Step, values: &[Value<'_>], to: ByteCells<'_>) {
        match step.op {
            Op::Cast(a) => {
                return with_compute_type!(self.steps[a].dtype, |From| From::cast(
                    values[a].cells.of(),
                    step.dtype,
                    to
                ));
            }
            Op::Binary(op, a, b) if op.is_comparison() => {
                return with_compute_type!(self.steps[a].dtype, |Of| compare::<Of>(
                    op,
                    values[a].cells.of(),
                    values[b].cells.of(),
                    to.of()
                ));
            }
            Op::Select(condition, a, b) => {
                let choices = values[a].cells.of::<C>().iter().zip(values[b].cells.of::<C>());
                for ((condition, (a, b)), to) in values[condition].cells.of::<i64>().iter().zip(choices).zip(to.of()) {
                    let (a, b) = (a.get(), b.get());
                    to.set(if condition.get() != 0 { a } else { b });
                }
            }
            Op::Unary(op, a) => C::unary(context.isa, op, values[a].cells.of(), to.of()),
            Op::Binary(op, a, b) => C::binary(context.isa, op, values[a].cells.of(), values[b].cells.of(), to.of()),
            Op::Input(_) | Op::Constant(_) => unreachable!("these steps compute nothing"),
        }
        C::round_to(step.dtype, to.of());
    }
}

fn compute_floats(context: &Context<'_>, Step { op, dtype }: Step, values: &[Value<'_>], to: ByteCells<'_>) {
    let (isa, value, to) = (context.isa, |step: usize| values[step].cells.of::<f32>(), to.of());
    match op {
        Op::Cast(a) => return convert::cast(isa, dtype, value(a), to),
        Op::Select(condition, a, b) => float32::select(isa, [condition, a, b].map(value), to),
        Op::Unary(op, a) => f32::unary(isa, op, value(a), to),
        Op::Binary(op, a, b) => f32::binary(isa, op, value(a), value(b), to),
        Op::Input(_) | Op::Constant(_) => unreachable!("these steps compute nothing"),
    }
    f32::round_to(dtype, to);
}

// SAFETY: a task writes its own tiles of the output, and its thread's scratch. An input that is the output is read only
// in those tiles.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Map {
    fn scratch_per_thread(&self) -> usize {
        self.register_starts[self.steps.len()]
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let cycles = self.steps.len() * (self.tiles.elements() / 4 + 30);
        context.parallel_for(self.tiles.count(), cycles, |context, tiles, thread| {
            let scratch = context.thread_scratch(thread);
            for (index, step) in self.steps.iter().enumerate() {
                if let (Op::Constant(value), Peephole::None) = (step.op, self.peepholes[index]) {
                    let register = scratch.part(self.register_starts[index], self.register_bytes);
                    with_compute_type!(self.held(step.dtype), |C| fill(register.of(), C::from_scalar(value)));
                }
            }
            let mut values = SmallVec::<[Value<'_>; Program::MAX_STEPS]>::new();
            self.steps.iter().for_each(|_| values.push(Value { cells: ByteCells::EMPTY, loaded: Loaded::default() }));
            tiles.for_each(|tile| self.run_tile(context, &self.tiles.get(tile), scratch, &mut values));
        });
        Ok(())
    }
}

//! Elementwise programs. Each step runs over a whole tile before the next, so interpreting costs little and the values
//! between steps stay in the first-level cache.

use tenstow_core::primitive::{Op, Program, Step};
use tenstow_core::{DType, Launch, Result};

use super::shortcuts::{self, Shortcut, works_in_floats};
use super::{Context, CpuKernel};
use crate::matrix::Grid;
use crate::shared::{Storage, fill};
use crate::simd::{convert, elementwise};
use crate::strided::{Tile, Tiles};
use crate::wide::{Wide, compare, with_wide};

const TILE_ELEMENTS: usize = 1024;

pub struct Map {
    steps: Vec<Step>,
    shortcuts: Vec<Shortcut>,
    /// The output is view 0, and the inputs follow.
    tiles: Tiles,
    register_bytes: usize,
    /// Whether booleans and bytes are held as `f32` too, which lets every step use vectors.
    in_floats: bool,
}

/// What a step holds for the current tile.
#[derive(Clone, Copy)]
struct Value<'a> {
    cells: Storage<'a>,
    /// For an input in a register, the offset and size of the patch that it came from. A broadcast one stays.
    loaded: [usize; 3],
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
        let shortcuts =
            if in_floats { shortcuts::find(&program.steps) } else { vec![Shortcut::None; program.steps.len()] };
        Ok(Self { steps: program.steps.clone(), shortcuts, tiles, register_bytes, in_floats })
    }

    /// The type whose wide type holds the values of a step.
    fn held(&self, dtype: DType) -> DType {
        if self.in_floats { DType::F32 } else { dtype }
    }

    fn run_tile<'a>(&self, context: &Context<'a>, tile: &Tile<'_>, scratch: Storage<'a>, values: &mut [Value<'a>]) {
        let count = tile.rows * tile.columns;
        for (index, &Step { op, dtype }) in self.steps.iter().enumerate() {
            with_wide!(self.held(dtype), |W| {
                // A tile that is dense and already wide is used where it lies.
                let in_place = |storage: Storage<'a>, (grid, offset): (Grid, usize)| {
                    (dtype == W::DTYPE && grid.is_dense())
                        .then(|| storage.part(offset * size_of::<W>(), count * size_of::<W>()))
                };
                let register = scratch.part(index * self.register_bytes, count * size_of::<W>());
                let is_result = index + 1 == self.steps.len();
                let mut written = false;
                values[index].cells = match (op, self.shortcuts[index]) {
                    (Op::Constant(_), _) | (_, Shortcut::Unread) => register,
                    (_, Shortcut::Same(step)) => values[step].cells,
                    (Op::Input(input), _) => {
                        let (storage, view) = (context.inputs[input], tile.of(input + 1));
                        in_place(storage, view).unwrap_or_else(|| {
                            let patch = [view.1, tile.rows, tile.columns];
                            if std::mem::replace(&mut values[index].loaded, patch) == patch {
                                return register;
                            }
                            if W::DTYPE == DType::F32 {
                                let dense = Grid::rows(tile.rows, tile.columns, tile.columns).over(register.of(), 0);
                                convert::widen(context.isa, dtype, (storage, view), dense);
                            } else {
                                W::widen(dtype, (storage, view), register.of());
                            }
                            register
                        })
                    }
                    (_, shortcut) => {
                        let output = is_result.then(|| in_place(context.output, tile.of(0))).flatten();
                        written = output.is_some();
                        let to = output.unwrap_or(register);
                        match shortcut {
                            Shortcut::Clamp(x, low, high) => {
                                elementwise::clamp_between(context.isa, (low, high), values[x].cells.of(), to.of())
                            }
                            _ if self.in_floats => compute_floats(context, Step { op, dtype }, values, to),
                            _ => self.compute::<W>(context, Step { op, dtype }, values, to),
                        }
                        to
                    }
                };
                match (is_result && !written, (context.output, tile.of(0))) {
                    (true, to) if W::DTYPE == DType::F32 => {
                        convert::narrow(context.isa, dtype, values[index].cells.of(), to)
                    }
                    (true, to) => W::narrow(dtype, values[index].cells.of(), to),
                    (false, _) => {}
                }
            });
        }
    }

    fn compute<W: Wide>(&self, context: &Context<'_>, step: Step, values: &[Value<'_>], to: Storage<'_>) {
        match step.op {
            Op::Cast(a) => {
                return with_wide!(self.steps[a].dtype, |From| From::cast(values[a].cells.of(), step.dtype, to));
            }
            Op::Binary(op, a, b) if op.is_comparison() => {
                return with_wide!(self.steps[a].dtype, |Of| compare::<Of>(
                    op,
                    values[a].cells.of(),
                    values[b].cells.of(),
                    to.of()
                ));
            }
            Op::Select(condition, a, b) => {
                let choices = values[a].cells.of::<W>().iter().zip(values[b].cells.of::<W>());
                for ((condition, (a, b)), to) in values[condition].cells.of::<i64>().iter().zip(choices).zip(to.of()) {
                    let (a, b) = (a.get(), b.get());
                    to.set(if condition.get() != 0 { a } else { b });
                }
            }
            Op::Unary(op, a) => W::unary(context.isa, op, values[a].cells.of(), to.of()),
            Op::Binary(op, a, b) => W::binary(context.isa, op, values[a].cells.of(), values[b].cells.of(), to.of()),
            Op::Input(_) | Op::Constant(_) => unreachable!("these steps compute nothing"),
        }
        W::confine(step.dtype, to.of());
    }
}

fn compute_floats(context: &Context<'_>, Step { op, dtype }: Step, values: &[Value<'_>], to: Storage<'_>) {
    let (isa, value, to) = (context.isa, |step: usize| values[step].cells.of::<f32>(), to.of());
    match op {
        Op::Cast(a) => return convert::cast(isa, dtype, value(a), to),
        Op::Select(condition, a, b) => elementwise::select(isa, [condition, a, b].map(value), to),
        Op::Unary(op, a) => f32::unary(isa, op, value(a), to),
        Op::Binary(op, a, b) => f32::binary(isa, op, value(a), value(b), to),
        Op::Input(_) | Op::Constant(_) => unreachable!("these steps compute nothing"),
    }
    f32::confine(dtype, to);
}

impl CpuKernel for Map {
    fn scratch_per_thread(&self) -> usize {
        self.steps.len() * self.register_bytes
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let cycles = self.steps.len() * (self.tiles.elements() / 4 + 30);
        context.threads.split(self.tiles.count(), cycles, |tiles, thread| {
            let scratch = context.scratch(thread);
            for (index, step) in self.steps.iter().enumerate() {
                if let (Op::Constant(value), Shortcut::None) = (step.op, self.shortcuts[index]) {
                    let register = scratch.part(index * self.register_bytes, self.register_bytes);
                    with_wide!(self.held(step.dtype), |W| fill(register.of(), W::from_scalar(value)));
                }
            }
            let mut values = [Value { cells: Storage::EMPTY, loaded: [0; 3] }; Program::MAX_STEPS];
            tiles.for_each(|tile| self.run_tile(context, &self.tiles.get(tile), scratch, &mut values));
        });
        Ok(())
    }
}

//! Elementwise programs. Each step runs over a whole tile before the next, so interpreting costs little and the values
//! between steps stay in the first-level cache.

mod peephole;
mod rotation;

use peephole::Peephole;
use rotation::Rotation;
use smallvec::SmallVec;
use tenstow_core::primitive::{Op, Program, Step};
use tenstow_core::{Launch, Result};

use crate::cells::ByteCells;
use crate::context::{Context, CpuKernel};
use crate::elementwise::cast::cast;
use crate::elementwise::{convert, dense, float32};
use crate::simd::Isa;
use crate::view::{Placement, Tile, Tiles};

/// The bytes of a tile in the widest type of its program.
const TILE_BYTES: usize = 4096;
/// A program with no more steps than this has few values to keep in the cache, and so has tiles of twice the size.
const FEW_STEPS: usize = 3;

pub struct Map {
    steps: Vec<Step>,
    peepholes: Vec<Peephole>,
    /// The tiles of the output, which is view 0, and then of the inputs.
    tiles: Tiles,
    /// Where each step's register starts in a thread's scratch, and then where the last ends. Some steps have none.
    register_starts: Vec<usize>,
    rotation: Option<Rotation>,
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
        let widest = program.steps.iter().map(|step| step.dtype.size()).max().unwrap_or(1);
        let bytes = if program.steps.len() <= FEW_STEPS { 2 * TILE_BYTES } else { TILE_BYTES };
        let rotation = Rotation::new(&program.steps, &views);
        let (steps, tiles) = (program.steps.clone(), Tiles::new(&mut views, bytes / widest));
        let mut map = Self { peepholes: peephole::find(&steps), steps, tiles, register_starts: vec![0], rotation };
        for index in 0..map.steps.len() {
            map.register_starts.push(map.register_starts[index] + map.register_bytes(index).next_multiple_of(64));
        }
        Ok(map)
    }

    /// The scratch for a step's tile. It needs none if it reads its input, or writes the result, where that lies.
    fn register_bytes(&self, index: usize) -> usize {
        let Step { op, dtype } = self.steps[index];
        // If the first tile is dense, so are the smaller ones at the edges.
        let is_dense = |view: usize| self.tiles.get(0).of(view).grid.is_dense();
        let bytes = self.tiles.elements() * dtype.size();
        match (op, self.peepholes[index]) {
            (_, Peephole::Unread | Peephole::Same(_)) => 0,
            (Op::Constant(_), _) => bytes,
            (Op::Input(input), _) if is_dense(input + 1) => 0,
            (Op::Input(_), _) => bytes + convert::SLACK,
            _ if index + 1 == self.steps.len() && is_dense(0) => 0,
            _ => bytes,
        }
    }

    fn run_tile<'a>(&self, context: &Context<'a>, tile: &Tile<'_>, scratch: ByteCells<'a>, values: &mut [Value<'a>]) {
        let (count, isa) = (tile.rows * tile.columns, context.isa);
        for (index, &Step { op, dtype }) in self.steps.iter().enumerate() {
            let size = dtype.size();
            // A tile that is dense is used where it lies.
            let in_place = |bytes: ByteCells<'a>, Placement { grid, offset }: Placement| {
                grid.is_dense().then(|| bytes.part(offset * size, count * size))
            };
            let register = |spare: usize| scratch.part(self.register_starts[index], count * size + spare);
            let is_result = index + 1 == self.steps.len();
            let mut written = false;
            values[index].cells = match (op, self.peepholes[index]) {
                (_, Peephole::Unread) => continue,
                (_, Peephole::Same(step)) => values[step].cells,
                (Op::Constant(_), _) => register(0),
                (Op::Input(input), _) => {
                    let (bytes, view) = (context.inputs[input], tile.of(input + 1));
                    in_place(bytes, view).unwrap_or_else(|| {
                        let loaded = Loaded { offset: view.offset, rows: tile.rows, columns: tile.columns };
                        if std::mem::replace(&mut values[index].loaded, loaded) != loaded {
                            convert::load(isa, size, view.within(bytes), register(convert::SLACK));
                        }
                        register(0)
                    })
                }
                _ => {
                    let output = is_result.then(|| in_place(context.output(), tile.of(0))).flatten();
                    written = output.is_some();
                    let to = output.unwrap_or_else(|| register(0));
                    self.compute(isa, index, values, to);
                    to
                }
            };
            if is_result && !written {
                convert::store(isa, size, values[index].cells, tile.of(0).within(context.output()));
            }
        }
    }

    #[inline]
    fn compute(&self, isa: Isa, index: usize, values: &[Value<'_>], to: ByteCells<'_>) {
        let (Step { op, dtype }, value) = (self.steps[index], |step: usize| values[step].cells);
        if let Peephole::Clamp { x, low, high } = self.peepholes[index] {
            return float32::clamp_between(isa, (low, high), value(x).of(), to.of());
        }
        match op {
            Op::Cast(a) => cast(isa, (self.steps[a].dtype, value(a)), (dtype, to)),
            Op::Unary(op, a) => dense::unary(isa, op, dtype, value(a), to),
            Op::Binary(op, a, b) => dense::binary(isa, op, self.steps[a].dtype, [value(a), value(b)], to),
            Op::Select(condition, a, b) => dense::select(isa, dtype, [value(condition), value(a), value(b)], to),
            Op::Input(_) | Op::Constant(_) => unreachable!("these steps compute nothing"),
        }
    }
}

// SAFETY: a task writes its own tiles of the output, and its thread's scratch. An input that is the output is read only
// in those tiles.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Map {
    fn max_threads(&self) -> usize {
        self.tiles.count().max(self.rotation.as_ref().map_or(0, |rotation| rotation.tiles.count()))
    }

    fn scratch_per_thread(&self) -> usize {
        self.register_starts[self.steps.len()]
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        if let Some(rotation) = self.rotation.as_ref().filter(|rotation| rotation.applies(context)) {
            let (count, cycles) = (rotation.tiles.count(), rotation.tiles.elements() + 50);
            context.parallel_for(count, cycles, |context, tiles, _| rotation.run(context, tiles));
            return Ok(());
        }
        let cycles = self.steps.len() * (self.tiles.elements() / 4 + 30);
        context.parallel_for(self.tiles.count(), cycles, |context, tiles, thread| {
            let scratch = context.thread_scratch(thread);
            for (index, step) in self.steps.iter().enumerate() {
                if let (Op::Constant(value), Peephole::None) = (step.op, self.peepholes[index]) {
                    let register = scratch.part(self.register_starts[index], self.tiles.elements() * step.dtype.size());
                    dense::fill(step.dtype, value.to_bits(step.dtype), register);
                }
            }
            let mut values = SmallVec::<[Value<'_>; Program::MAX_STEPS]>::new();
            self.steps.iter().for_each(|_| values.push(Value { cells: ByteCells::EMPTY, loaded: Loaded::default() }));
            tiles.for_each(|tile| self.run_tile(context, &self.tiles.get(tile), scratch, &mut values));
        });
        Ok(())
    }
}

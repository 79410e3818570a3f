//! How a GEMM is cut into cache blocks and shared between threads.

use std::cell::Cell;
use std::ops::Range;

use super::TILE_ROWS;
use crate::cells::ByteCells;
use crate::context::{Context, Cpu};
use crate::threads::even_part;

/// The most of K in a cache block, and so in one sweep over the output.
const K_BLOCK: usize = 768;
/// The 32-bit words of the LHS that one task keeps in the second-level cache, beside two cache blocks of a panel.
const LHS_BLOCK: usize = 64 << 10;
/// The floats that a task of Winograd's method keeps in the second-level cache.
const TRANSFORMED_BLOCK: usize = 144 << 10;
const MAX_ROWS: usize = 48 * TILE_ROWS;

/// The sizes of a batch of GEMMs, each of which multiplies `rows` × `k` by `k` × `columns`.
#[derive(Clone, Copy)]
pub struct GemmShape {
    pub count: usize,
    pub rows: usize,
    pub k: usize,
    pub columns: usize,
    /// The columns in a panel of the RHS.
    pub width: usize,
}

/// The cut of a batch of GEMMs into tasks, and of K into cache blocks.
#[derive(Clone, Copy, Debug)]
pub struct Blocking {
    pub rows: usize,
    pub k: usize,
    pub columns: usize,
    /// The columns in a panel of the RHS.
    pub width: usize,
    pub k_block: usize,
    count: usize,
    tile_rows: usize,
    row_blocks: usize,
    panel_groups: usize,
    threaded: bool,
    shares_rows: bool,
}

/// One thread's unit of work.
pub struct Task {
    /// The position of the GEMM in its batch.
    pub gemm: usize,
    pub rows: Range<usize>,
    pub panels: Range<usize>,
    /// Whether the thread's last task had the same rows, and so left them in its scratch.
    pub same_rows: bool,
}

impl Blocking {
    /// The scratch of each thread that [`Blocking::run`] keeps for itself.
    pub const SCRATCH_BYTES: usize = 64;

    /// Cuts float GEMMs whose LHS is read where it lies.
    pub fn new(cpu: &Cpu, shape: GemmShape) -> Self {
        let whole = Self::of_floats(shape);
        whole.cut(cpu, LHS_BLOCK / whole.k_block, shape.k, usize::MAX)
    }

    /// Cuts float GEMMs whose LHS each task gathers, a cache block at a time.
    pub fn for_im2col(cpu: &Cpu, shape: GemmShape) -> Self {
        let whole = Self::of_floats(shape);
        // Only a single cache block is still there for the thread's next task.
        let max_tasks = if whole.k_block < shape.k { 2 * cpu.thread_count } else { usize::MAX };
        whole.cut(cpu, LHS_BLOCK / whole.k_block, shape.k, max_tasks)
    }

    /// Cuts 8-bit GEMMs, which are summed over the whole of K at once.
    pub fn for_int8(cpu: &Cpu, shape: GemmShape) -> Self {
        let whole = Self::whole(shape, shape.k.max(1));
        whole.cut(cpu, (4 * LHS_BLOCK / whole.k_block).max(4 * TILE_ROWS), shape.k / 2, usize::MAX)
    }

    /// Cuts GEMMs whose LHS each task quantises over the whole of K, for tiles of `tile_rows`.
    pub fn for_block_int8(cpu: &Cpu, shape: GemmShape, tile_rows: usize) -> Self {
        let whole = Self { tile_rows, ..Self::whole(shape, shape.k.max(1)) };
        // Threads that share rows all quantise them, which costs more than each reading the weights unless rows are few.
        let own_rows = shape.rows.div_ceil(cpu.thread_count).max(8 * TILE_ROWS);
        whole.cut(cpu, (3 * LHS_BLOCK / whole.k_block).max(6 * TILE_ROWS).min(own_rows), shape.k, usize::MAX)
    }

    /// Cuts the GEMMs of Winograd's method. Their rows are tiles, each with `point_k` transformed inputs at each of
    /// `points` points.
    pub fn for_winograd(cpu: &Cpu, shape: GemmShape, points: usize, point_k: usize) -> Self {
        Self::whole(shape, shape.k).cut(cpu, Self::max_tiles(points, point_k), points * point_k, usize::MAX)
    }

    /// About how many tiles a task of Winograd's method takes, if each has `k` transformed inputs at each of `points`
    /// points.
    pub fn max_tiles(points: usize, k: usize) -> usize {
        // A short K leaves few weights to transform, so further tiles would only take room for their sums.
        (TRANSFORMED_BLOCK / (points * k)).min(k.max(6 * TILE_ROWS)).clamp(2 * TILE_ROWS, 10 * TILE_ROWS)
    }

    fn of_floats(shape @ GemmShape { k, .. }: GemmShape) -> Self {
        Self::whole(shape, k.div_ceil(k.div_ceil(K_BLOCK).max(1)).max(1))
    }

    fn whole(GemmShape { count, rows, k, columns, width }: GemmShape, k_block: usize) -> Self {
        Self {
            rows,
            k,
            columns,
            width,
            k_block,
            count,
            tile_rows: TILE_ROWS,
            row_blocks: 1,
            panel_groups: 1,
            threaded: false,
            shares_rows: false,
        }
    }

    /// Cuts into blocks of about `max_rows` rows at most, and further for the threads. Each element of the output takes
    /// `multiplications`.
    fn cut(self, cpu: &Cpu, max_rows: usize, multiplications: usize, max_tasks: usize) -> Self {
        let (Self { rows, columns, count, .. }, threads) = (self, cpu.thread_count);
        let (tiles, panels) = (rows.div_ceil(self.tile_rows), columns.div_ceil(self.width));
        let work =
            [count, rows.max(TILE_ROWS), multiplications + 8, columns].into_iter().fold(1, usize::saturating_mul);
        let tasks = cpu.threads.tasks_for(work / (2 * cpu.isa.tile_lanes())).min(max_tasks);
        let mut row_blocks = tiles.div_ceil(max_rows.min(MAX_ROWS).div_ceil(self.tile_rows));
        // Where the tensors outweigh the weights, each thread keeps to its own rows, as it did in the layer before.
        let are_weights_small = rows.saturating_mul(self.k + columns) > self.k * columns;
        if are_weights_small && count == 1 && tasks >= threads && tiles >= 4 * threads {
            row_blocks = row_blocks.next_multiple_of(threads);
        }
        // Each block of rows reads all the weights, so rows are cut further only to give every thread work.
        let panel_groups = tasks.div_ceil(count * row_blocks).min(panels);
        if count * row_blocks * panel_groups < tasks.min(4 * threads) {
            row_blocks = tasks.min(4 * threads).div_ceil(count * panel_groups).next_multiple_of(threads);
        }
        Self { row_blocks: row_blocks.min(tiles), panel_groups, threaded: tasks > 1, ..self }
    }

    /// Calls `work(context, task, scratch)` for every task, with the scratch of the thread that runs it. No two tasks
    /// have the same rows and panel of the same GEMM.
    pub fn run<'a>(&self, context: &Context<'a>, work: &(dyn Fn(&Context<'a>, &Task, ByteCells<'a>) + Sync)) {
        // A thread's scratch starts with the number of the block of rows that it last worked on.
        let last_rows = |context: &Context<'a>, thread| -> &'a Cell<usize> { &context.thread_scratch(thread).of()[0] };
        let job = |context: &Context<'a>, index: usize, thread| {
            let (block, group) = (index / self.panel_groups, index % self.panel_groups);
            let (gemm, row_block, own_rows) = match self.shares_rows {
                true => (block % self.count, block / self.count, block / self.count),
                false => (block / self.row_blocks, block % self.row_blocks, block),
            };
            let tiles = even_part(self.rows.div_ceil(self.tile_rows), row_block, self.row_blocks);
            let rows = tiles.start * self.tile_rows..self.rows.min(tiles.end * self.tile_rows);
            let panels = even_part(self.columns.div_ceil(self.width), group, self.panel_groups);
            let same_rows = last_rows(context, thread).replace(own_rows) == own_rows;
            let (task, scratch) = (Task { gemm, rows, panels, same_rows }, context.thread_scratch(thread));
            work(context, &task, scratch.part(Self::SCRATCH_BYTES, scratch.len() - Self::SCRATCH_BYTES));
        };
        (0..context.thread_count()).for_each(|thread| last_rows(context, thread).set(usize::MAX));
        let tasks = self.count * self.row_blocks * self.panel_groups;
        if self.threaded {
            context.parallel_tasks(tasks, job)
        } else {
            (0..tasks).for_each(|index| job(context, index, 0))
        }
    }

    /// Says whether what a task keeps of its rows serves every GEMM, as an indirection buffer serves every group. Each
    /// thread then takes its own rows through them all, which also keeps it out of the others' cache lines.
    pub fn sharing_rows(self, cpu: &Cpu, shares_rows: bool) -> Self {
        if !shares_rows || self.count == 1 {
            return self;
        }
        let (threads, tiles) = (if self.threaded { cpu.thread_count } else { 1 }, self.rows.div_ceil(self.tile_rows));
        Self {
            shares_rows,
            row_blocks: self.row_blocks.next_multiple_of(threads).min(tiles.div_ceil(2)).max(self.row_blocks),
            ..self
        }
    }

    /// The most threads that have work.
    pub fn max_threads(&self) -> usize {
        if self.threaded { self.count * self.row_blocks * self.panel_groups } else { 1 }
    }

    /// The most rows in a task.
    pub fn max_rows(&self) -> usize {
        self.rows.min(self.rows.div_ceil(self.tile_rows).div_ceil(self.row_blocks) * self.tile_rows)
    }

    /// The columns of one panel.
    pub fn panel_columns(&self, panel: usize) -> Range<usize> {
        panel * self.width..self.columns.min((panel + 1) * self.width)
    }

    /// The elements of a whole packed RHS.
    pub fn packed_len(&self) -> usize {
        self.k * self.columns.next_multiple_of(self.width)
    }
}

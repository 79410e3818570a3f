//! How a product is cut for the caches and shared between threads.

use std::ops::Range;

use super::ROWS;
use crate::CpuBackend;
use crate::shared::{Shared, Storage};
use crate::simd::{Isa, flushed};
use crate::threads::{Threads, even_part};

/// The most depth in one pass over the output.
const DEPTH_BLOCK: usize = 768;
/// The words of the left factor that one task keeps in the second-level cache, beside two blocks of a panel.
const LEFT_BLOCK: usize = 64 << 10;
/// The floats that a task of Winograd's method keeps there.
const TRANSFORMED_BLOCK: usize = 144 << 10;
const MAX_ROWS: usize = 48 * ROWS;

/// The cut of `count` products of one shape.
#[derive(Clone, Copy, Debug)]
pub struct Blocking {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    /// The columns in a panel of the right factor.
    pub width: usize,
    pub depth_block: usize,
    count: usize,
    row_blocks: usize,
    panel_groups: usize,
    threaded: bool,
}

/// One thread's unit of work.
pub struct Task {
    pub product: usize,
    pub rows: Range<usize>,
    pub panels: Range<usize>,
    /// Whether the thread's last task had the same rows of the same product, and so left them in its scratch.
    pub same_rows: bool,
}

impl Blocking {
    /// The scratch of each thread that [`Blocking::run`] keeps for itself.
    pub const SCRATCH_BYTES: usize = 64;

    /// For floats that are read where they lie.
    pub fn new(cpu: &CpuBackend, count: usize, shape: [usize; 3], width: usize) -> Self {
        let whole = Self::of_floats(count, shape, width);
        whole.cut(cpu, LEFT_BLOCK / whole.depth_block, shape[1], usize::MAX)
    }

    /// For floats whose rows a task gathers, block by block.
    pub fn of_gathered(cpu: &CpuBackend, count: usize, shape: [usize; 3], width: usize) -> Self {
        let whole = Self::of_floats(count, shape, width);
        // Only a single block is still there for the thread's next task.
        let most_tasks = if whole.depth_block < shape[1] { 2 * cpu.threads.count() } else { usize::MAX };
        whole.cut(cpu, LEFT_BLOCK / whole.depth_block, shape[1], most_tasks)
    }

    /// For integers, which are summed over their whole depth at once.
    pub fn of_integers(cpu: &CpuBackend, count: usize, shape: [usize; 3], width: usize) -> Self {
        let whole = Self::whole(count, shape, width, shape[1].max(1));
        whole.cut(cpu, (4 * LEFT_BLOCK / whole.depth_block).max(4 * ROWS), shape[1] / 2, usize::MAX)
    }

    /// For the tiles of Winograd's method, each of which has `points` rows of `depth` transformed inputs.
    pub fn of_tiles(
        cpu: &CpuBackend,
        count: usize,
        shape: [usize; 3],
        width: usize,
        [points, depth]: [usize; 2],
    ) -> Self {
        Self::whole(count, shape, width, shape[1]).cut(cpu, Self::most_tiles(points, depth), points * depth, usize::MAX)
    }

    /// About how many such tiles a task takes.
    pub fn most_tiles(points: usize, depth: usize) -> usize {
        // A shallow product has few weights to transform, so further tiles would only take room for their sums.
        (TRANSFORMED_BLOCK / (points * depth)).min(depth.max(6 * ROWS)).clamp(2 * ROWS, 10 * ROWS)
    }

    fn of_floats(count: usize, shape @ [_, depth, _]: [usize; 3], width: usize) -> Self {
        Self::whole(count, shape, width, depth.div_ceil(depth.div_ceil(DEPTH_BLOCK).max(1)).max(1))
    }

    fn whole(count: usize, [rows, depth, columns]: [usize; 3], width: usize, depth_block: usize) -> Self {
        Self { rows, depth, columns, width, depth_block, count, row_blocks: 1, panel_groups: 1, threaded: false }
    }

    /// Cuts into blocks of about `most_rows` at most, and for the threads. An output takes `multiplications`.
    fn cut(self, cpu: &CpuBackend, most_rows: usize, multiplications: usize, most_tasks: usize) -> Self {
        let (Self { rows, columns, count, .. }, threads) = (self, cpu.threads.count());
        let (tiles, panels) = (rows.div_ceil(ROWS), columns.div_ceil(self.width));
        let work = [count, rows.max(ROWS), multiplications + 8, columns].into_iter().fold(1, usize::saturating_mul);
        let tasks = cpu.threads.tasks_for(work / (2 * cpu.isa.tile_lanes())).min(most_tasks);
        let mut row_blocks = tiles.div_ceil(most_rows.min(MAX_ROWS).div_ceil(ROWS));
        // Where the tensors outweigh the weights, each thread keeps to its own rows, as it did in the layer before.
        let are_weights_small = rows.saturating_mul(self.depth + columns) > self.depth * columns;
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

    /// Calls `work(task, scratch)` for every task. `scratch` is shared out between the threads.
    pub fn run<'a>(
        &self,
        isa: Isa,
        threads: &Threads,
        scratch: Storage<'a>,
        work: &(dyn Fn(&Task, Storage<'a>) + Sync),
    ) {
        let own = |thread: usize| -> (&Shared<usize>, Storage<'a>) {
            let all = scratch.share_of(thread, threads.count());
            (&all.of()[0], all.part(Self::SCRATCH_BYTES, all.len() - Self::SCRATCH_BYTES))
        };
        let job = |index: usize, thread| {
            let (rest, group) = (index / self.panel_groups, index % self.panel_groups);
            let tiles = even_part(self.rows.div_ceil(ROWS), rest % self.row_blocks, self.row_blocks);
            let rows = tiles.start * ROWS..self.rows.min(tiles.end * ROWS);
            let panels = even_part(self.columns.div_ceil(self.width), group, self.panel_groups);
            let (last_rows, scratch) = own(thread);
            let task = Task { product: rest / self.row_blocks, rows, panels, same_rows: last_rows.get() == rest };
            flushed(isa, || work(&task, scratch));
            last_rows.set(rest);
        };
        (0..if self.threaded { threads.count() } else { 1 }).for_each(|thread| own(thread).0.set(usize::MAX));
        let tasks = self.count * self.row_blocks * self.panel_groups;
        if self.threaded { threads.run(tasks, &job) } else { (0..tasks).for_each(|index| job(index, 0)) }
    }

    /// The most rows in a task.
    pub fn most_rows(&self) -> usize {
        self.rows.min(self.rows.div_ceil(ROWS).div_ceil(self.row_blocks) * ROWS)
    }

    /// The columns of one panel.
    pub fn panel_columns(&self, panel: usize) -> Range<usize> {
        panel * self.width..self.columns.min((panel + 1) * self.width)
    }

    /// The elements of a whole packed right factor.
    pub fn packed_len(&self) -> usize {
        self.depth * self.columns.next_multiple_of(self.width)
    }
}

//! Which convolutions Winograd's method suits, and how their outputs are cut into tiles.

use std::ops::Range;

use crate::gemm::{Blocking, GemmShape};
use crate::kernels::conv::geometry::Axis;
use crate::kernels::conv::im2col::Im2col;

/// Below these numbers of channels and features, the transforms cost more than they save.
const MIN_CHANNELS: usize = 16;
const MIN_FEATURES: usize = 16;
/// The most transformed inputs of one tile, which bounds the scratch.
const MAX_PER_TILE: usize = 36 * 640;
/// What transforming the weights costs a task, in tiles, where a slice of them stays in the first-level cache.
const CACHED_WEIGHTS_COST: usize = 3;
/// What transforming the weights costs a task, in tiles, where the panel is wider than [`WIDEST_CACHED_PANEL`].
const UNCACHED_WEIGHTS_COST: usize = 24;
const WIDEST_CACHED_PANEL: usize = 16;

/// The tiles along one axis. With dilation, a tile's pixels are that far apart, and neighbouring tiles interleave.
#[derive(Clone, Copy)]
pub struct AxisTiling {
    pub axis: Axis,
    /// The inputs of a tile.
    pub points: usize,
    /// The taps that the inputs of a tile serve.
    pub taps: usize,
    count: usize,
}

impl AxisTiling {
    fn new(axis: Axis, points: usize, taps: usize) -> Self {
        let dilation = axis.window.dilation;
        let count = axis.output_size.div_ceil((points + 1 - taps) * dilation) * dilation;
        Self { axis, points, taps, count }
    }

    pub fn outputs(&self) -> usize {
        self.points + 1 - self.taps
    }

    /// The number of parts into which a longer filter is cut. They are summed as if they were more channels.
    pub fn parts(&self) -> usize {
        self.axis.window.size.div_ceil(self.taps)
    }

    fn first_output(&self, tile: usize) -> usize {
        match self.axis.window.dilation {
            1 => tile * self.outputs(),
            dilation => tile / dilation * dilation * self.outputs() + tile % dilation,
        }
    }

    /// How many of a tile's outputs exist.
    #[inline]
    pub fn outputs_from(&self, first: usize) -> usize {
        let whole = first + (self.outputs() - 1) * self.axis.window.dilation < self.axis.output_size;
        if whole {
            self.outputs()
        } else {
            self.axis.output_size.saturating_sub(first).div_ceil(self.axis.window.dilation)
        }
    }

    /// Where a tile's input at `point` is along the axis, in elements, unless it is padding.
    #[inline]
    pub fn input(&self, first_output: usize, point: usize) -> Option<usize> {
        let at = (first_output + point * self.axis.window.dilation).wrapping_add_signed(-self.axis.pad_before);
        (at < self.axis.input_size).then(|| at * self.axis.input_stride)
    }
}

/// Tiles of 6 by 6 points for a 3 by 3 filter, F(4×4, 3×3), or of 8 points for a filter along a line.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub down: AxisTiling,
    pub across: AxisTiling,
    pub count: usize,
    /// The K of the GEMM at each point.
    pub k: usize,
}

impl Tiling {
    /// Tiles a convolution whose ordinary GEMM has the given shape, if that saves a third of the work.
    pub fn new(im2col: &Im2col, GemmShape { rows: pixels, columns: features, width, .. }: GemmShape) -> Option<Self> {
        let (geometry, channels) = (&im2col.geometry, im2col.channels);
        let [planes, lines, columns] = geometry.axes;
        let is_flat = (planes.input_size, planes.output_size, planes.window.size, planes.pad_before, planes.pad_after)
            == (1, 1, 1, 0, 0);
        let is_wide = channels >= MIN_CHANNELS && features >= MIN_FEATURES;
        if !is_flat || !is_wide || (lines.window.stride, columns.window.stride) != (1, 1) {
            return None;
        }
        let (down, across) = match (lines.window.size, columns.window.size) {
            (3, 3) => (AxisTiling::new(lines, 6, 3), AxisTiling::new(columns, 6, 3)),
            (1, 3..) => {
                let cuts = [3, 4, 5].map(|taps| AxisTiling::new(columns, 8, taps));
                (AxisTiling::new(lines, 1, 1), cuts.into_iter().min_by_key(|cut| cut.count * cut.parts())?)
            }
            _ => return None,
        };
        let images = pixels / (lines.output_size * columns.output_size);
        let tiling = Self { down, across, count: images * down.count * across.count, k: across.parts() * channels };
        let tasks = (tiling.count / Blocking::max_tiles(tiling.points(), tiling.k)).max(1);
        let weights = tasks * if width > WIDEST_CACHED_PANEL { UNCACHED_WEIGHTS_COST } else { CACHED_WEIGHTS_COST };
        let work = (tiling.count + weights).saturating_mul(tiling.points() * across.parts());
        let pays = work <= pixels.saturating_mul(geometry.taps()) / 3 * 2;
        (pays && tiling.points() * tiling.k <= MAX_PER_TILE).then_some(tiling)
    }

    pub fn points(&self) -> usize {
        self.down.points * self.across.points
    }

    /// The image, line and column of the first output of each tile.
    #[inline(always)]
    pub fn corners(&self, tiles: Range<usize>) -> impl Iterator<Item = [usize; 3]> {
        let (band, mut column) = (tiles.start / self.across.count, tiles.start % self.across.count);
        let (mut image, mut line) = (band / self.down.count, band % self.down.count);
        tiles.map(move |_| {
            let corner = [image, self.down.first_output(line), self.across.first_output(column)];
            column += 1;
            if column == self.across.count {
                (column, line) = (0, line + 1);
            }
            if line == self.down.count {
                (line, image) = (0, image + 1);
            }
            corner
        })
    }
}

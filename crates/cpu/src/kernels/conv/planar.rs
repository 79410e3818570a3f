//! Direct convolution for groups that have too few features or channels to fill a GEMM's vectors.
//!
//! Vectors run along the pixels instead. A task transposes a patch of the input into one plane for each channel, and
//! splits each plane into the phases of the stride. Every tap is then a fixed distance in the scratch, for all the
//! pixels of the patch, and so a vector may run on from one line into the next. What it computes between them is dropped.

use std::ops::Range;

use fearless_simd::prelude::*;
use tenstow_core::primitive::{Primitive, Window};
use tenstow_core::{DType, Launch, Packing, Result};

use super::geometry::{Axis, Geometry};
use crate::cells::{self, Floats, load_rows, store};
use crate::context::{Context, Cpu, CpuKernel};
use crate::elementwise::subnormals::{self, MIN_BIAS, MIN_WEIGHT};
use crate::elementwise::{activate, convert};
use crate::gemm::GemmOutput;
use crate::kernels::operands::Outputs;
use crate::simd::lanes::splat;
use crate::simd::{MAX_LANES, vectorized};
use crate::view::{Grid, Matrix, UntypedMatrix};

/// The most features of a group that leave a GEMM's vectors half empty.
const FEW_FEATURES: usize = 8;
/// A GEMM must gather its rows if they have fewer adjacent inputs than this.
const FEW_INPUTS: usize = 8;
/// The fewest output pixels of a plane that are worth transposing.
const MIN_PIXELS: usize = 48;
/// The floats of a patch's planes: as many as are aimed at, and the most that are allowed.
const USUAL_FLOATS: usize = 24 << 10;
const MAX_FLOATS: usize = 96 << 10;
/// The most vectors of pixels in a tile. Every tile's number divides it.
const VECTORS: usize = 6;

pub struct Planar {
    geometry: Geometry,
    /// The patches along the depth, which have one plane each, the height and the width.
    sides: [Side; 3],
    groups: usize,
    /// The groups that a task takes at a time.
    block: usize,
    /// The channels and the features of one group.
    channels: usize,
    features: usize,
    weights: Weights,
    /// For each row of a group's weights, the distance to its input from a pixel's place in the group's first plane.
    distances: Vec<usize>,
    /// The distance between the planes of neighbouring channels, and of neighbouring features.
    input_pitch: usize,
    output_pitch: usize,
    outputs: Outputs,
}

/// How patches cover one spatial axis.
struct Side {
    /// The outputs of a full patch.
    outputs: usize,
    /// Where each phase starts, from the start of the first window. Its inputs are a stride apart.
    phases: Vec<usize>,
    /// The phase of each tap, and how many of that phase's inputs it skips.
    taps: Vec<(usize, usize)>,
}

impl Side {
    /// A side with patches of one output, whose taps share phases only if `shares`.
    fn new(axis: &Axis, shares: bool) -> Self {
        let (window, mut phases) = (axis.window, Vec::new());
        let taps = (0..window.size).map(|tap| {
            let distance = tap * window.dilation;
            let skipped = if shares { distance / window.stride } else { 0 };
            let start = distance - skipped * window.stride;
            let phase = phases.iter().position(|&known| known == start).unwrap_or(phases.len());
            phases.extend((phase == phases.len()).then_some(start));
            (phase, skipped)
        });
        Self { outputs: 1, taps: taps.collect(), phases }
    }

    /// The inputs of a phase that a patch needs beyond one for each output.
    fn halo(&self) -> usize {
        self.taps[self.taps.len() - 1].1
    }

    fn inputs(&self) -> usize {
        self.outputs + self.halo()
    }

    /// Cuts the axis into equal patches of up to `most` outputs.
    fn cut(&mut self, axis: &Axis, most: usize) {
        self.outputs = axis.output_size.div_ceil(axis.output_size.div_ceil(most));
    }

    /// For a phase of the patch that has `outputs`: those of its inputs that are not padding, and where the first of
    /// all would be.
    fn inside(&self, axis: &Axis, outputs: &Range<usize>, phase: usize) -> (Range<usize>, isize) {
        let origin = axis.origin(outputs.start) + self.phases[phase] as isize;
        let before = |bound: isize| ((bound - origin).max(0) as usize).div_ceil(axis.window.stride);
        let count = outputs.len() + self.halo();
        (before(0).min(count)..before(axis.input_size as isize).min(count), origin * axis.input_stride as isize)
    }
}

/// Where the weights lie: for each group, panels of `width` features, in which `adjacent` rows lie side by side.
struct Weights {
    dtype: DType,
    offset: usize,
    group_stride: usize,
    width: usize,
    adjacent: usize,
    is_packed: bool,
}

/// The part of the output that a task computes at a time.
struct Patch {
    image: usize,
    /// The outputs on each spatial axis.
    outputs: [Range<usize>; 3],
    groups: Range<usize>,
}

impl Planar {
    /// Prepares the kernel for a convolution, unless it is of bytes or another kernel is quicker.
    pub fn new(cpu: &Cpu, window: &Window, launch: Launch<'_>) -> Result<Option<Self>> {
        if [&launch.inputs[0], launch.output()].iter().any(|image| image.dtype != DType::F32 || image.layout.is_empty())
        {
            return Ok(None);
        }
        let (geometry, stored) = (Geometry::new(window, launch)?, &launch.inputs[1]);
        let (is_depthwise, shape) = (matches!(launch.primitive, Primitive::DepthwiseConv(..)), &stored.layout.shape);
        let last = shape[shape.len() - 1];
        let (groups, channels, features) =
            if is_depthwise { (last, 1, 1) } else { (shape[0], shape[shape.len() - 2], last) };
        let ([_, down, across], rows) = (&geometry.axes, geometry.taps() * channels);
        let adjacent_inputs = if across.tap_stride() == channels { across.window.size * channels } else { channels };
        let has_few_features = features <= FEW_FEATURES && !features.is_multiple_of(cpu.isa.tile_lanes());
        let is_narrow = match is_depthwise {
            true => 2 * groups <= cpu.isa.lanes(),
            // A pointwise convolution uses each input too little to repay transposing long pixels.
            false if geometry.taps() == 1 => has_few_features && (groups > 1 || channels < FEW_INPUTS),
            false => has_few_features || adjacent_inputs < FEW_INPUTS,
        };
        let is_large = down.output_size * across.output_size >= MIN_PIXELS;
        if !is_narrow || !is_large || rows * features > USUAL_FLOATS {
            return Ok(None);
        }

        let mut sides = [0, 1, 2].map(|axis| Side::new(&geometry.axes[axis], axis > 0));
        let phases: usize = sides.iter().map(|side| side.phases.len()).product();
        // Enough groups to transpose whole vectors.
        let block = MAX_LANES.div_ceil(channels.min(features)).min(groups);
        let pixels = (USUAL_FLOATS / (block * (channels * phases + features))).min(2048);
        let lines = (4 * sides[1].halo()).clamp(1, down.output_size);
        let columns = (pixels / (lines + sides[1].halo())).saturating_sub(sides[2].halo());
        sides[2].cut(across, columns.max(2 * sides[2].halo()).max(MIN_PIXELS));
        let lines = (pixels / sides[2].inputs()).saturating_sub(sides[1].halo()).max(lines);
        sides[1].cut(down, lines);

        let (width, area) = (sides[2].inputs(), sides[1].inputs().saturating_mul(sides[2].inputs()));
        if area.saturating_mul(block * (channels * phases + features)) > MAX_FLOATS {
            return Ok(None);
        }
        // An odd number of cache lines spreads the planes over the sets of the cache.
        let pitch = |floats: usize| (floats.div_ceil(MAX_LANES) | 1) * MAX_LANES;
        let input_pitch = pitch(phases * area);
        let output_pitch = pitch((sides[1].outputs * width).next_multiple_of(VECTORS * MAX_LANES));
        let distances = (0..rows).map(|row| {
            let tap = geometry.tap(row / channels);
            let [(plane, _), (line, lines), (column, columns)] = [0, 1, 2].map(|axis| sides[axis].taps[tap[axis]]);
            let phase = (plane * sides[1].phases.len() + line) * sides[2].phases.len() + column;
            row % channels * input_pitch + phase * area + lines * width + columns
        });
        let (distances, adjacent) = (distances.collect(), stored.packing.adjacent_rows(stored.dtype));
        let (width, group_stride, offset) = match stored.packing {
            Packing::Panels { width, .. } => {
                (width, features.next_multiple_of(width) * rows.next_multiple_of(adjacent), 0)
            }
            Packing::Strided if is_depthwise => (groups, 1, stored.layout.offset),
            Packing::Strided => (features, rows * features, stored.layout.offset),
        };
        let is_packed = stored.packing != Packing::Strided;
        let weights = Weights { dtype: stored.dtype, offset, group_stride, width, adjacent, is_packed };
        let outputs = Outputs::of_window(launch, 1)?;
        Ok(Some(Self {
            geometry,
            sides,
            groups,
            block,
            channels,
            features,
            weights,
            distances,
            input_pitch,
            output_pitch,
            outputs,
        }))
    }

    /// The bytes of the input's planes, which a last tile may read beyond, the output's planes, the weights and the bias.
    fn scratch_parts(&self) -> [usize; 4] {
        let (inputs, features) = (self.block * self.channels * self.input_pitch, self.block * self.features);
        [inputs + VECTORS * MAX_LANES, features * self.output_pitch, self.distances.len() * self.features, features]
            .map(|floats| floats * size_of::<f32>())
    }

    fn patch_count(&self) -> usize {
        let pixels: usize = self.geometry.axes.iter().map(|axis| axis.output_size).product();
        let along = |(axis, side): (&Axis, &Side)| axis.output_size.div_ceil(side.outputs);
        let per_image: usize = self.geometry.axes.iter().zip(&self.sides).map(along).product();
        self.outputs.out.grid.rows / pixels * per_image * self.groups.div_ceil(self.block)
    }

    fn patch(&self, mut index: usize) -> Patch {
        let mut next = |size: usize, step: usize| {
            let start = index % size.div_ceil(step) * step;
            index /= size.div_ceil(step);
            start..size.min(start + step)
        };
        let groups = next(self.groups, self.block);
        let [across, down, deep] =
            [2, 1, 0].map(|axis| next(self.geometry.axes[axis].output_size, self.sides[axis].outputs));
        Patch { image: index, outputs: [deep, down, across], groups }
    }

    /// Fills the planes of the input.
    fn transpose_input(&self, context: &Context<'_>, patch: &Patch, planes: Floats<'_>) {
        let (down, sides) = (&self.geometry.axes[1], &self.sides);
        let (width, area) = (sides[2].inputs(), sides[1].inputs() * sides[2].inputs());
        let inside =
            |axis: usize, phase: usize| sides[axis].inside(&self.geometry.axes[axis], &patch.outputs[axis], phase);
        let is_padded = |axis: usize| {
            (0..sides[axis].phases.len())
                .any(|phase| inside(axis, phase).0.len() < patch.outputs[axis].len() + sides[axis].halo())
        };
        if (0..3).any(is_padded) {
            cells::fill(planes, 0.0);
        }
        let (rows, step) = (patch.groups.len() * self.channels, self.geometry.pixel_step());
        let first = self.geometry.image_start(patch.image) + patch.groups.start * self.channels;
        let [_, line_phases, column_phases] = sides.each_ref().map(|side| side.phases.len());
        for phase in 0..sides[0].phases.len() * line_phases * column_phases {
            let (plane, plane_start) = inside(0, phase / column_phases / line_phases);
            let (lines, line_start) = inside(1, phase / column_phases % line_phases);
            let (columns, column_start) = inside(2, phase % column_phases);
            let start = (first + columns.start * step).wrapping_add_signed(plane_start + line_start + column_start);
            let from = Grid { rows, columns: columns.len(), row_stride: 1, column_stride: step as isize };
            let to = Grid::rows(rows, columns.len(), self.input_pitch);
            for line in lines.filter(|_| !plane.is_empty() && !columns.is_empty()) {
                let from =
                    from.over(context.floats(0), start.wrapping_add(line * down.window.stride * down.input_stride));
                from.copy_to(context.isa, to.over(planes, phase * area + line * width + columns.start));
            }
        }
    }

    /// Copies a group's weights, as a dense matrix of `float32`.
    fn load_weights(&self, context: &Context<'_>, group: usize, to: Floats<'_>) {
        let Weights { dtype, offset, group_stride, width, adjacent, is_packed } = self.weights;
        let (all_rows, features) = (self.distances.len(), self.features);
        for (first, row) in (0..features).step_by(width).flat_map(|first| (0..adjacent).map(move |row| (first, row))) {
            let (rows, columns) = ((all_rows - row).div_ceil(adjacent), width.min(features - first));
            let grid =
                Grid { rows, columns, row_stride: (width * adjacent) as isize, column_stride: adjacent as isize };
            let offset = offset + group * group_stride + first * all_rows.next_multiple_of(adjacent) + row;
            let to = Grid::rows(rows, columns, adjacent * features).over(to, row * features + first);
            convert::widen(context.isa, dtype, UntypedMatrix { bytes: context.inputs[1], grid, offset }, to);
        }
        if !is_packed && subnormals::are_flushed(context.isa) {
            subnormals::flush(context.isa, MIN_WEIGHT, to, to);
        }
    }

    fn run_patch(&self, context: &Context<'_>, patch: &Patch, [inputs, results, weights, bias]: [Floats<'_>; 4]) {
        let (Patch { image, outputs: [plane, lines, columns], groups }, isa) = (patch, context.isa);
        let ([deep, down, across], width) = (&self.geometry.axes, self.sides[2].inputs());
        let (all, features) = (self.outputs.get(context, 0), groups.start * self.features..groups.end * self.features);
        // Each line of the output, and where it lies in the planes.
        let each_line = |visit: &dyn Fn(GemmOutput<'_>, Matrix<'_>)| {
            for line in lines.clone() {
                let start = ((image * deep.output_size + plane.start) * down.output_size + line) * across.output_size;
                let planes = Grid::rows(features.len(), columns.len(), self.output_pitch);
                let output = all.block(start + columns.start..start + columns.end, features.clone());
                visit(output, planes.over(results, (line - lines.start) * width));
            }
        };

        self.transpose_input(context, patch, inputs);
        match all.bias.map(|all| (&all[features.clone()], &bias[..features.len()])) {
            Some((from, to)) if subnormals::are_flushed(isa) => subnormals::flush(isa, MIN_BIAS, from, to),
            Some((from, to)) => cells::copy(from, to),
            None => cells::fill(bias, 0.0),
        }
        if all.residual.is_some() {
            each_line(&|output, planes| {
                output.residual.into_iter().for_each(|from| from.transposed().copy_to(isa, planes))
            });
        }
        for (index, group) in groups.clone().enumerate() {
            self.load_weights(context, group, weights);
            let group = Group {
                kernel: self,
                pixels: (lines.len() - 1) * width + columns.len(),
                adds: all.residual.is_some(),
                inputs: &inputs[index * self.channels * self.input_pitch..],
                results: &results[index * self.features * self.output_pitch..],
                weights,
                bias: &bias[index * self.features..],
            };
            vectorized!(isa, |simd| group.run(simd));
        }
        each_line(&|output, planes| {
            planes.transposed().copy_to(isa, output.out);
            activate(isa, output.activation, output.out);
        });
    }
}

/// The planes of one group.
#[derive(Clone, Copy)]
struct Group<'a> {
    kernel: &'a Planar,
    pixels: usize,
    /// Whether the results hold a residual.
    adds: bool,
    inputs: Floats<'a>,
    results: Floats<'a>,
    weights: Floats<'a>,
    bias: Floats<'a>,
}

impl Group<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let mut done = 0;
        while done < self.kernel.features {
            done += match self.kernel.features - done {
                1 => self.tiles::<S, 1, VECTORS>(simd, done),
                2 => self.tiles::<S, 2, VECTORS>(simd, done),
                3 => self.tiles::<S, 3, { VECTORS / 2 }>(simd, done),
                _ => self.tiles::<S, 4, { VECTORS / 2 }>(simd, done),
            };
        }
    }

    /// Computes `R` features from `first` on, `V` vectors of pixels at a time, and returns `R`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn tiles<S: Simd, const R: usize, const V: usize>(self, simd: S, first: usize) -> usize {
        let (&Planar { features, output_pitch, .. }, lanes) = (self.kernel, S::f32s::LEN);
        let distances = &self.kernel.distances[..];
        for pixel in (0..self.pixels).step_by(V * lanes) {
            let (inputs, results) = (&self.inputs[pixel..], &self.results[first * output_pitch + pixel..]);
            let mut totals = match self.adds {
                true => load_rows::<S, R, V>(simd, results, output_pitch),
                false => [[splat(simd, 0.0); V]; R],
            };
            let mut row = first;
            for &distance in distances {
                let ([values], weights) =
                    (load_rows::<S, 1, V>(simd, &inputs[distance..], 0), &self.weights[row..row + R]);
                for feature in 0..R {
                    let weight = splat(simd, weights[feature].get());
                    for vector in 0..V {
                        totals[feature][vector] = values[vector].mul_add(weight, totals[feature][vector]);
                    }
                }
                row += features;
            }
            for feature in 0..R {
                let (bias, results) =
                    (self.bias[first + feature].get(), &results[feature * output_pitch..][..V * lanes]);
                for vector in 0..V {
                    store::<S>(totals[feature][vector] + bias, &results[vector * lanes..]);
                }
            }
        }
        R
    }
}

// SAFETY: a task writes its own patches of the output, and its thread's scratch. It reads the residual, which may be
// the output, only in those patches.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Planar {
    fn max_threads(&self) -> usize {
        self.patch_count()
    }

    fn scratch_per_thread(&self) -> usize {
        self.scratch_parts().iter().sum()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let cycles = self.block * self.features * self.output_pitch * (self.distances.len() + 8) / context.isa.lanes();
        context.parallel_for(self.patch_count(), cycles, |context, patches, thread| {
            let scratch = context.thread_scratch(thread).split(self.scratch_parts()).map(|part| part.of());
            patches.for_each(|patch| self.run_patch(context, &self.patch(patch), scratch));
        });
        Ok(())
    }
}

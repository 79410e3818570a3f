//! Transposed convolution, as an ordinary one that makes all the pixels of one stride at once, as separate features.
//! That does no work on the zeros that would otherwise be put between the input's pixels.

use std::sync::Arc;

use tenstow_core::{DType, Identity, Layout, Result, Scalar, Source, ensure};
use tenstow_ir::dim::Dim;

use super::{Builder, Overhang, Padding, WindowParams};
use crate::graph::{Tensor, View};

/// The most weights that one input channel may have once they are rearranged.
const MAX_PER_CHANNEL: usize = 1 << 24;

/// About how much of the rearranged weights is made at a time.
const BATCH_BYTES: usize = 64 << 10;

/// One spatial axis of a transposed convolution.
#[derive(Clone, Debug)]
pub struct ConvTransposeParams {
    /// The distance in the result between neighbours in the input.
    pub stride: usize,
    /// The distance between taps.
    pub dilation: usize,
    /// How much is cut from the start of the result.
    pub cropped: Dim,
    /// The size of the result.
    pub length: Dim,
}

/// One spatial axis of a transposed convolution whose kernel has a fixed `size`.
struct FixedAxis {
    size: usize,
    stride: usize,
    dilation: usize,
    cropped: Dim,
    length: Dim,
}

impl FixedAxis {
    /// The taps and the dilation of the ordinary convolution.
    fn window(&self) -> (usize, usize) {
        match self.stride {
            1 => (self.size, self.dilation),
            stride => ((self.size - 1) * self.dilation / stride + 1, 1),
        }
    }

    /// The tap by which a tap of the ordinary convolution reaches the pixel at `phase` of a stride, if any does.
    fn original_tap(&self, phase: usize, tap: usize) -> Option<usize> {
        let (taps, dilation) = self.window();
        let distance = (taps - 1 - tap) * dilation * self.stride + phase;
        Some(distance / self.dilation).filter(|&tap| distance.is_multiple_of(self.dilation) && tap < self.size)
    }

    /// The padding that gives no more strides than the result needs, and where the result then starts.
    fn padding(&self, input: &Dim) -> ([i64; 2], Dim) {
        let ((taps, dilation), stride) = (self.window(), self.stride as i64);
        let reach = ((taps - 1) * dilation) as i64;
        let skipped = self.cropped.fixed().map_or(0, |cropped| cropped.div_euclid(stride).min(reach));
        let after = ((&self.cropped + &self.length).ceil_div(stride) - input).fixed().unwrap_or(reach + 1);
        ([reach - skipped, after.max(0)], &self.cropped - skipped * stride)
    }
}

impl Builder<'_> {
    /// The transposed convolution of `[N, C, S..]` with weights `[C, M / groups, K..]`, and a bias `[M]`.
    pub fn conv_transpose(
        &mut self,
        (x, weights, bias): (&Tensor, &Tensor, Option<&Tensor>),
        groups: usize,
        axes: &[ConvTransposeParams],
    ) -> Result<Tensor> {
        let count = axes.len();
        let sizes = weights.shape().iter().map(|size| Some(size.fixed()? as usize)).collect::<Option<Vec<_>>>();
        let Some(&[channels, features, ref kernel @ ..]) = sizes.as_deref() else {
            return self.conv_transpose_with_zeros((x, weights, bias), groups, axes);
        };
        let fixed = |(axis, &size): (&ConvTransposeParams, &usize)| {
            let ConvTransposeParams { stride, dilation, cropped, length } = axis.clone();
            FixedAxis { size, stride, dilation, cropped, length }
        };
        let axes = &axes.iter().zip(kernel).map(fixed).collect::<Vec<_>>();
        ensure!(groups > 0 && channels % groups == 0, InvalidModel, "{channels} channels cannot form {groups} groups");
        let (taps, dilations): (Vec<_>, Vec<_>) = axes.iter().map(FixedAxis::window).unzip();
        let strides: Vec<_> = axes.iter().map(|axis| axis.stride).collect();
        let dims = |sizes: &[usize]| sizes.iter().map(|&size| Dim::from(size)).collect::<Vec<_>>();

        let rows = self.flatten_from(weights, 1)?;
        let rows = self.shuffle_rows(&rows, Picks::new(axes, features)?)?;
        let (each, phases) = (channels / groups, strides.iter().product::<usize>());
        let filters = self.reshape(&rows, &dims(&[&[groups, each, phases * features], &taps[..]].concat()))?;
        let shape = dims(&[&[groups * phases * features, each], &taps[..]].concat());
        let filters = self.reshape(&filters.move_axis(1, 2), &shape)?;

        let (pads, starts): (Vec<_>, Vec<_>) =
            axes.iter().zip(&x.shape()[2..]).map(|(axis, size)| axis.padding(size)).unzip();
        let padding = Padding::Explicit((0..2).flat_map(|side| pads.iter().map(move |pair| pair[side])).collect());
        let sliding = WindowParams { strides: vec![1; count], dilations, padding, overhang: Overhang::Never };
        let mut packed = self.conv(x, &filters, groups, &sliding)?.move_axis(1, count + 1);
        if let Some(bias) = bias {
            let bias = self.reshape(bias, &dims(&[groups, 1, features]))?;
            let bias = self.expand(&bias, &dims(&[groups, phases, features]))?;
            // As a view that repeats one element, it would be no bias to the convolution.
            let bias = self.copy(&bias).and_then(|bias| self.flatten_from(&bias, 0))?;
            packed = self.eval(packed + bias)?;
        }

        // From `[N, Q.., G, phases.., M]` to `[N, (Q, phase).., G, M]`.
        let pixels = packed.shape()[..=count].to_vec();
        let split = [pixels.clone(), dims(&[&[groups], &strides[..], &[features]].concat())].concat();
        let interleaved = (1..=count).flat_map(|axis| [axis, count + 1 + axis]);
        let order = [0].into_iter().chain(interleaved).chain([count + 1, 2 * count + 2]);
        let spread = self.reshape(&packed, &split)?.permute(order);
        let spatial = pixels[1..].iter().zip(&strides).map(|(size, &stride)| size * stride as i64);
        let shape: Vec<_> =
            [pixels[0].clone()].into_iter().chain(spatial).chain([(groups * features).into()]).collect();
        let mut result = self.reshape(&spread, &shape)?.move_axis(count + 1, 1);
        for ((position, axis), start) in (2..).zip(axes).zip(&starts) {
            self.require_at_least(&axis.length, &Dim::ZERO, "its result would have size {}, which is less than {}")?;
            let room = &result.shape()[position] - start;
            self.require_at_least(&room, &axis.length, "its input gives an axis of size {}, but it asks for {}")?;
            result = result.narrow(position, start, &axis.length);
        }
        Ok(result)
    }

    /// The same for weights of dynamic shape: the input's pixels are put a stride apart, with zeros between them, and
    /// convolved with the mirrored kernel.
    fn conv_transpose_with_zeros(
        &mut self,
        (x, weights, bias): (&Tensor, &Tensor, Option<&Tensor>),
        groups: usize,
        axes: &[ConvTransposeParams],
    ) -> Result<Tensor> {
        let (rank, zero, count) = (x.rank(), self.scalar(x.dtype, 0)?, Dim::from(groups));
        let (channels, features) = (&weights.shape()[0], &weights.shape()[1] * &count);
        let each = channels.floor_div(&count);
        self.require_zero(
            &(channels - &each * &count),
            "{} channels cannot form {} groups",
            &[channels.clone(), count.clone()],
        )?;
        let (mut spread, mut mirrored, mut margins) = (x.clone(), weights.clone(), vec![[Dim::ZERO; 2]; rank]);
        for (position, axis) in (2..).zip(axes) {
            let (taps, mut shape) = (&weights.shape()[position], spread.shape().to_vec());
            mirrored = self.slice(&mirrored, position, &(taps - 1), taps, -1)?;
            let mut gaps = vec![[Dim::ZERO; 2]; rank + 1];
            (gaps[position + 1][1], shape[position]) =
                ((axis.stride - 1).into(), &shape[position] * axis.stride as i64);
            spread =
                self.pad(&spread.insert_axis(position + 1), &gaps, &zero).and_then(|all| self.reshape(&all, &shape))?;
            self.require_at_least(&axis.length, &Dim::ZERO, "its result would have size {}, which is less than {}")?;
            let after = (&axis.cropped + axis.length.at_least(&Dim::ONE) - &shape[position]).at_least(&Dim::ZERO);
            margins[position] = [((taps - 1) * axis.dilation as i64).at_least(&Dim::ZERO), after];
        }
        let filters = mirrored.split_axis(0, &count, &each).move_axis(1, 2);
        let filters = self.reshape(&filters, &[&[features.clone(), each], &weights.shape()[2..]].concat())?;
        let (padded, dilations) =
            (self.pad(&spread, &margins, &zero)?, axes.iter().map(|axis| axis.dilation).collect());
        let padding = Padding::Explicit(vec![0; 2 * axes.len()]);
        let sliding = WindowParams { strides: vec![1; axes.len()], dilations, padding, overhang: Overhang::Never };
        let mut whole = self.conv(&padded, &filters, groups, &sliding)?;
        if let Some(bias) = bias {
            whole = self.reshape(bias, &[features]).and_then(|bias| self.eval(whole + bias.along(1, rank)))?;
        }
        Ok((2..).zip(axes).fold(whole, |whole, (position, axis)| whole.narrow(position, &axis.cropped, &axis.length)))
    }

    /// The columns of a matrix at `picks`, with zeros for those that are `None`.
    fn shuffle_rows(&mut self, rows: &Tensor, picks: Picks) -> Result<Tensor> {
        let layout = rows.view.fixed().filter(|_| rows.view == View::dense(rows.shape()));
        if let (Some(source), Some(layout)) = (self.graph.source(rows), layout) {
            let (shape, size) = ([layout.shape[0], picks.len()], rows.dtype.size());
            let shuffled = ShuffledRows { source: Arc::clone(source), row_bytes: layout.shape[1] * size, size, picks };
            return self.constant(rows.dtype, &shape, Arc::new(shuffled));
        }
        let zeros = self.full(rows.dtype, 0, &[rows.shape()[0].clone(), Dim::ONE])?;
        let padded = self.concat(&[rows.clone(), zeros], 1)?;
        let indices = picks.iter().map(|pick| Scalar::Int(pick.map_or(-1, |pick| pick as i128)));
        let indices = self.literal(DType::I32, &[picks.len()], indices)?;
        self.gather(&padded, &indices, 1)
    }
}

/// For each weight of one channel, in the shape `[phases.., M, taps..]`, its position in the original `[M, K..]`.
#[derive(Hash)]
struct Picks {
    /// The positions for the first feature, as `[phases.., taps..]`. Each further one adds `original_taps`.
    first: Vec<Option<u32>>,
    features: usize,
    taps: usize,
    original_taps: usize,
}

impl Picks {
    fn new(axes: &[FixedAxis], features: usize) -> Result<Self> {
        let shape: Vec<_> =
            axes.iter().map(|axis| axis.stride).chain(axes.iter().map(|axis| axis.window().0)).collect();
        let total = shape.iter().fold(features.max(1), |total, &size| total.saturating_mul(size.max(1)));
        ensure!(total <= MAX_PER_CHANNEL, Unsupported, "its strides and kernel are too large");
        let layout = Layout::dense(&shape);
        let original = |position: usize| {
            let at = |axis: usize| position / layout.strides[axis] as usize % shape[axis];
            axes.iter().enumerate().try_fold(0, |outer, (index, axis)| {
                Some(outer * axis.size + axis.original_tap(at(index), at(axes.len() + index))?)
            })
        };
        Ok(Self {
            first: (0..layout.len()).map(|position| Some(original(position)? as u32)).collect(),
            features,
            taps: shape[axes.len()..].iter().product(),
            original_taps: axes.iter().map(|axis| axis.size).product(),
        })
    }

    fn len(&self) -> usize {
        self.first.len() * self.features
    }

    fn iter(&self) -> impl Iterator<Item = Option<usize>> {
        self.first.chunks(self.taps).flat_map(move |phase| {
            let starts = (0..self.features).map(|feature| feature * self.original_taps);
            starts.flat_map(move |start| phase.iter().map(move |&pick| Some(start + pick? as usize)))
        })
    }
}

/// A constant matrix whose columns are rearranged as it is read, so that it is never held twice.
struct ShuffledRows {
    source: Arc<dyn Source>,
    row_bytes: usize,
    /// The size of an element.
    size: usize,
    picks: Picks,
}

impl Source for ShuffledRows {
    fn read(&self, mut offset: usize, mut bytes: &mut [u8]) -> Result<()> {
        let row_bytes = self.picks.len() * self.size;
        while !bytes.is_empty() {
            // A source that computes itself may take as long for one row as for many.
            let count = (offset % row_bytes + bytes.len()).div_ceil(row_bytes).min(BATCH_BYTES.div_ceil(row_bytes));
            let (mut originals, mut rows) = (vec![0; count * self.row_bytes], vec![0; count * row_bytes]);
            self.source.read(offset / row_bytes * self.row_bytes, &mut originals)?;
            for (row, original) in rows.chunks_exact_mut(row_bytes).zip(originals.chunks_exact(self.row_bytes)) {
                self.picks.iter().enumerate().for_each(|(column, pick)| {
                    if let Some(pick) = pick {
                        row[column * self.size..][..self.size]
                            .copy_from_slice(&original[pick * self.size..][..self.size]);
                    }
                });
            }
            let rest = &rows[offset % row_bytes..];
            let (filled, later) = bytes.split_at_mut(rest.len().min(bytes.len()));
            filled.copy_from_slice(&rest[..filled.len()]);
            (offset, bytes) = (offset + filled.len(), later);
        }
        Ok(())
    }

    fn identify(&self, identity: &mut Identity) {
        identity.add_source(("shuffled", self.row_bytes, self.size, &self.picks), &self.source);
    }
}

//! Convolution and pooling. Callers see `[N, C, S..]`; in memory, results have their channels last.

use tenstow_core::primitive::{
    Binary, Epilogue, Lhs, OutputRule, Pooling, Primitive, Quantization, Requantization, Window, WindowAxis,
};
use tenstow_core::{DType, Result, bail, ensure, text};
use tenstow_ir::dim::Dim;

use super::Builder;
use crate::graph::{Contents, Node, Tensor, View};

/// The padding of a [`WindowParams`] window.
#[derive(Clone, Debug)]
pub enum Padding {
    /// The padding before each spatial axis, then after each.
    Explicit(Vec<i64>),
    /// Enough padding to give one output for each stride of the input.
    Same {
        /// Whether the odd element of an uneven padding goes before the data rather than after.
        extra_first: bool,
    },
}

/// How a window moves over the spatial axes.
#[derive(Clone, Debug)]
pub struct WindowParams {
    /// The stride along each spatial axis.
    pub strides: Vec<usize>,
    /// The dilation along each spatial axis.
    pub dilations: Vec<usize>,
    /// What surrounds the input.
    pub padding: Padding,
    /// Whether a last window that hangs over the end counts.
    pub round_up: bool,
}

/// A window, its padding, and the spatial shape of its result.
struct Geometry(Window, Vec<Dim>, Vec<Dim>);

impl Builder<'_> {
    /// Convolves `[N, C, S..]` with weights `[M, C / groups, K..]`.
    pub fn conv(&mut self, x: &Tensor, weights: &Tensor, groups: usize, sliding: &WindowParams) -> Result<Tensor> {
        Self::require_same_type(x, weights)?;
        let (window, padding, image) = self.conv_geometry(x, weights, groups, sliding)?;
        let weights = self.widen_half(weights)?;
        let (primitive, weights) = match weights.shape() {
            [features, channels, ..] if channels.is(1) && *features == groups.into() && groups > 1 => {
                let taps = weights.remove_axis(1).move_axis(0, x.rank() - 2);
                (Primitive::DepthwiseConv(window, Epilogue::default(), None), self.arranged(taps)?)
            }
            _ => (
                Primitive::Conv(window, Epilogue::default(), Lhs::of(x.dtype)),
                self.grouped_weights(&weights, groups)?,
            ),
        };
        self.slide(primitive, x, Some(weights), padding, image)
    }

    /// The window of a convolution, its padding, and the shape of one result, channels last.
    pub(super) fn conv_geometry(
        &mut self,
        x: &Tensor,
        weights: &Tensor,
        groups: usize,
        sliding: &WindowParams,
    ) -> Result<(Window, Vec<Dim>, Vec<Dim>)> {
        let rank = x.rank();
        ensure!(weights.rank() == rank, InvalidModel, "the input has rank {rank}, but the weights {}", weights.rank());
        let sizes: Option<Vec<usize>> = weights.shape().iter().map(|size| Some(size.fixed()? as usize)).collect();
        let Some([features, channels, kernel @ ..]) = sizes.as_deref() else {
            bail!(
                Unsupported,
                "the weights need a fixed shape of rank 3 or more, not {}",
                text::shape(weights.shape())
            );
        };
        ensure!(groups > 0 && features % groups == 0, InvalidModel, "{features} features cannot form {groups} groups");
        let expected = Dim::from(*channels) * Dim::from(groups);
        self.require_equal(&x.shape()[1], &expected, "the input has {} channels, but the weights take {}")?;
        let Geometry(window, padding, spatial) = self.geometry(x, kernel, sliding)?;
        Ok((window, padding, [spatial, vec![(*features).into()]].concat()))
    }

    /// Weights `[M, C, K..]` as `[G, K.., C, M / G]`.
    pub(super) fn grouped_weights(&mut self, weights: &Tensor, groups: usize) -> Result<Tensor> {
        let grouped = [&[groups.into(), weights.shape()[0].floor_div(&groups.into())], &weights.shape()[1..]].concat();
        let order = [0].into_iter().chain(3..=weights.rank()).chain([2, 1]);
        self.reshape(weights, &grouped).and_then(|grouped| self.arranged(grouped.permute(order)))
    }

    /// Weights that are dense, or a constant, which is rearranged as it is loaded.
    fn arranged(&mut self, weights: Tensor) -> Result<Tensor> {
        let is_weight = self.graph.source(&weights).is_some() && weights.view.fixed().is_some();
        if is_weight || weights.view.obeys(OutputRule::Dense) {
            return Ok(weights);
        }
        let dense = self.buffer(Contents::Computed, weights.dtype, View::dense(weights.shape()))?;
        self.graph.nodes.push(self.node(Primitive::Copy, vec![weights], dense.clone()));
        Ok(dense)
    }

    /// Pools `[N, C, S..]` over windows of the sizes in `kernel`.
    pub fn pool(&mut self, x: &Tensor, pooling: Pooling, kernel: &[usize], sliding: &WindowParams) -> Result<Tensor> {
        let Geometry(window, padding, spatial) = self.geometry(x, kernel, sliding)?;
        let (image, own) = ([spatial, vec![x.shape()[1].clone()]].concat(), Quantization::IDENTITY);
        let of_bytes =
            (pooling == Pooling::Max && own.suits(x.dtype)).then_some(Requantization { input: own, output: own });
        self.slide(Primitive::Pool(window, pooling, of_bytes), x, None, padding, image)
    }

    /// For each spatial axis of `[N, C, S..]`, where the first window starts, and how many there are.
    pub fn window_starts(&mut self, x: &Tensor, kernel: &[usize], sliding: &WindowParams) -> Result<Vec<(Dim, Dim)>> {
        let Geometry(_, padding, spatial) = self.geometry(x, kernel, sliding)?;
        Ok(padding.iter().map(|before| -before).zip(spatial).collect())
    }

    /// Divides each element of `[N, C, ..]` by `(bias + alpha * m) ^ beta`, where `m` is the mean square of the `size`
    /// channels around it.
    pub fn local_response_norm(&mut self, x: &Tensor, size: usize, [alpha, beta, bias]: [f64; 3]) -> Result<Tensor> {
        ensure!(
            x.rank() >= 2 && (1..1 << 20).contains(&size),
            InvalidModel,
            "it needs a size from 1 to a million and an input of rank 2 or more"
        );
        let wide = self.widen_half(x)?;
        let squares = self.binary(Binary::Mul, &wide, &wide)?;
        // The window slides along the channels, and each pixel is a channel to it.
        let columns = self.flatten_from(&squares, 2)?.move_axis(2, 1);
        let padding = Padding::Explicit(vec![(size as i64 - 1) / 2, size as i64 / 2]);
        let sliding = WindowParams { strides: vec![1], dilations: vec![1], padding, round_up: false };
        let means = self.pool(&columns, Pooling::MeanWithPadding, &[size], &sliding)?;
        let means = self.reshape(&means.move_axis(1, 2), x.shape())?;
        let steps = [(Binary::Mul, alpha), (Binary::Add, bias), (Binary::Pow, beta)];
        let divisor = steps.into_iter().try_fold(means, |x, (op, number)| self.binary_with(op, &x, number))?;
        let result = self.binary(Binary::Div, &wide, &divisor)?;
        self.cast(&result, x.dtype)
    }

    /// Adds a primitive that slides a window over `x`. `image` is the shape of one result, channels last.
    fn slide(
        &mut self,
        primitive: Primitive,
        x: &Tensor,
        weights: Option<Tensor>,
        padding: Vec<Dim>,
        image: Vec<Dim>,
    ) -> Result<Tensor> {
        let exact_in_f32 = x.dtype == DType::F32 || x.dtype.size() <= 2 && (x.dtype.is_float() || weights.is_none());
        ensure!(exact_in_f32, Unsupported, "{} is not available for {}", primitive.name(), x.dtype);
        let (last, dtype) =
            (x.rank() - 1, if matches!(primitive, Primitive::Pool(.., Some(_))) { x.dtype } else { DType::F32 });
        let input = self.cast(&x.move_axis(1, last), dtype)?;
        let inputs = [self.with_adjacent_rows(&input)?].into_iter().chain(weights).collect();
        let output = self.buffer(Contents::Computed, dtype, View::dense(&[&x.shape()[..1], &image].concat()))?;
        self.add_writers(vec![Node { dims: padding, ..self.node(primitive, inputs, output.clone()) }])?;
        self.cast(&output.move_axis(last, 1), x.dtype)
    }

    fn geometry(&mut self, x: &Tensor, kernel: &[usize], sliding: &WindowParams) -> Result<Geometry> {
        let count = kernel.len();
        ensure!((1..=3).contains(&count), Unsupported, "a window needs 1 to 3 spatial axes, not {count}");
        ensure!(
            x.rank() == count + 2,
            InvalidModel,
            "a {count}-D window needs an input of rank {}, not {}",
            count + 2,
            x.rank()
        );
        for (name, values) in [("kernel size", kernel), ("stride", &sliding.strides), ("dilation", &sliding.dilations)]
        {
            let valid = values.len() == count && values.iter().all(|value| (1..1 << 20).contains(value));
            ensure!(
                valid,
                InvalidModel,
                "each of {count} axes needs a positive {name}, but got {}",
                text::shape(values)
            );
        }
        if let Padding::Explicit(pads) = &sliding.padding {
            let valid = pads.len() == 2 * count && pads.iter().all(|pad| (0..1 << 30).contains(pad));
            ensure!(
                valid,
                InvalidModel,
                "expected {} paddings of zero or more, but got {}",
                2 * count,
                text::shape(pads)
            );
        }

        let mut geometry = Geometry(Window { axes: Vec::new() }, vec![Dim::ZERO; 2 * count], Vec::new());
        for (index, size) in x.shape()[2..].iter().enumerate() {
            let axis =
                WindowAxis { size: kernel[index], stride: sliding.strides[index], dilation: sliding.dilations[index] };
            let (stride, reach) = (axis.stride as i64, Dim::from((axis.size - 1) * axis.dilation + 1));
            let (before, after, outputs) = match &sliding.padding {
                Padding::Explicit(pads) => {
                    let (before, after) = (Dim::of(pads[index]), Dim::of(pads[count + index]));
                    let padded = size + &before + &after;
                    let least = if sliding.round_up { &reach - (stride - 1) } else { reach.clone() };
                    self.require_at_least(
                        &padded,
                        &least,
                        "a padded axis of size {} is too short: the window needs {}",
                    )?;
                    let outputs = match sliding.round_up {
                        // The last window must still start inside the input or its leading padding.
                        true => ((padded - &reach).ceil_div(stride) + 1).at_most(&(size + &before).ceil_div(stride)),
                        false => (padded - &reach).floor_div(&Dim::of(stride)) + 1,
                    };
                    (before, after, outputs)
                }
                &Padding::Same { extra_first } => {
                    let outputs = size.ceil_div(stride);
                    let total = ((&outputs - 1) * stride + reach - size).at_least(&Dim::ZERO);
                    let before = (&total + i64::from(extra_first)).floor_div(&Dim::of(2));
                    (before.clone(), total - before, outputs)
                }
            };
            geometry.0.axes.push(axis);
            (geometry.1[index], geometry.1[count + index]) = (before, after);
            geometry.2.push(outputs);
        }
        Ok(geometry)
    }
}

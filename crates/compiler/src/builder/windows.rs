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
    /// Which windows may hang over the end.
    pub overhang: Overhang,
}

/// Which windows count although they hang over the end of the padded input. Where some do, an axis that is a stride too
/// short even for those has no windows, and is no error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overhang {
    /// None, so an axis must hold a whole window.
    Never,
    /// The only window of an axis that is too short for it by less than a stride.
    Only,
    /// The last window of any axis, if it hangs over by less than a stride.
    Last,
}

/// Where the windows lie.
#[derive(Clone)]
pub(super) struct Geometry {
    /// The window as primitives take it, if they can.
    pub window: Option<Window>,
    /// The padding before each spatial axis, then after each.
    pub padding: Vec<Dim>,
    /// The number of windows along each spatial axis.
    pub outputs: Vec<Dim>,
}

impl Builder<'_> {
    /// Convolves `[N, C, S..]` with weights `[M, C / groups, K..]`.
    pub fn conv(&mut self, x: &Tensor, weights: &Tensor, groups: usize, sliding: &WindowParams) -> Result<Tensor> {
        Self::require_same_type(x, weights)?;
        let geometry = self.conv_geometry(x, weights, groups, sliding)?;
        let (x, weights) = (&self.refresh(x), &self.refresh(weights));
        let Some(window) = geometry.window.clone().filter(|_| x.dtype != DType::F64) else {
            return self.conv_by_views([x, weights], groups, sliding, &geometry);
        };
        let (padding, image) = (geometry.padding, [&geometry.outputs, &weights.shape()[..1]].concat());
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

    /// Checks the operands of a convolution against each other, and places its windows.
    pub(super) fn conv_geometry(
        &mut self,
        x: &Tensor,
        weights: &Tensor,
        groups: usize,
        sliding: &WindowParams,
    ) -> Result<Geometry> {
        let rank = x.rank();
        ensure!(weights.rank() == rank, InvalidModel, "the input has rank {rank}, but the weights {}", weights.rank());
        let [features, channels, kernel @ ..] = weights.shape() else {
            bail!(InvalidModel, "the weights need rank 3 or more, not {rank}");
        };
        let groups = Dim::from(groups);
        let rest = if groups.is(0) { Dim::ONE } else { features - features.floor_div(&groups) * &groups };
        self.require_zero(&rest, "{} features cannot form {} groups", &[features.clone(), groups.clone()])?;
        self.require_equal(&x.shape()[1], &(channels * groups), "the input has {} channels, but the weights take {}")?;
        self.geometry(x, kernel, sliding)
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
        let kernel: Vec<_> = kernel.iter().map(|&size| size.into()).collect();
        let geometry = self.geometry(x, &kernel, sliding)?;
        let Some(window) = geometry.window.clone().filter(|_| x.dtype != DType::F64) else {
            return self.pool_by_views(x, pooling, &kernel, sliding, &geometry);
        };
        let (image, own) = ([&geometry.outputs, &x.shape()[1..2]].concat(), Quantization::IDENTITY);
        let of_bytes =
            (pooling == Pooling::Max && own.suits(x.dtype)).then_some(Requantization { input: own, output: own });
        self.slide(Primitive::Pool(window, pooling, of_bytes), x, None, geometry.padding, image)
    }

    /// For each spatial axis of `[N, C, S..]`, where the first window starts, and how many there are.
    pub fn window_starts(&mut self, x: &Tensor, kernel: &[usize], sliding: &WindowParams) -> Result<Vec<(Dim, Dim)>> {
        let kernel: Vec<_> = kernel.iter().map(|&size| size.into()).collect();
        let Geometry { padding, outputs, .. } = self.geometry(x, &kernel, sliding)?;
        Ok(padding.iter().map(|before| -before).zip(outputs).collect())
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
        let sliding = WindowParams { strides: vec![1], dilations: vec![1], padding, overhang: Overhang::Never };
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

    fn geometry(&mut self, x: &Tensor, kernel: &[Dim], sliding: &WindowParams) -> Result<Geometry> {
        let count = kernel.len();
        ensure!(count > 0, InvalidModel, "a window needs a spatial axis");
        ensure!(
            x.rank() == count + 2,
            InvalidModel,
            "a {count}-D window needs an input of rank {}, not {}",
            count + 2,
            x.rank()
        );
        for size in kernel {
            let is_wrong = size.less_than(&Dim::ONE) + Dim::of(1 << 20).less_than(&(size + 1));
            let message = "each axis needs a positive kernel size below a million, but got {}";
            self.require_zero(&is_wrong, message, std::slice::from_ref(size))?;
        }
        for (name, values) in [("stride", &sliding.strides), ("dilation", &sliding.dilations)] {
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

        let axis = |index: usize| {
            let (stride, dilation) = (sliding.strides[index], sliding.dilations[index]);
            Some(WindowAxis { size: kernel[index].fixed()? as usize, stride, dilation })
        };
        let window = (0..count).map(axis).collect::<Option<_>>().filter(|_| count <= 3).map(|axes| Window { axes });
        let mut geometry = Geometry { window, padding: vec![Dim::ZERO; 2 * count], outputs: Vec::new() };
        for (index, size) in x.shape()[2..].iter().enumerate() {
            let stride = sliding.strides[index] as i64;
            let reach = (&kernel[index] - 1) * sliding.dilations[index] as i64 + 1;
            let (before, after, outputs) = match &sliding.padding {
                Padding::Explicit(pads) => {
                    let (before, after) = (Dim::of(pads[index]), Dim::of(pads[count + index]));
                    let padded = size + &before + &after;
                    let least = &reach - if sliding.overhang == Overhang::Never { 0 } else { 2 * stride - 1 };
                    self.require_at_least(
                        &padded,
                        &least,
                        "a padded axis of size {} is too short: the window needs {}",
                    )?;
                    let spare = padded - &reach;
                    let (whole, begun) = (spare.floor_div(&Dim::of(stride)) + 1, spare.ceil_div(stride) + 1);
                    // Where one element and its padding hold a window, the plain count serves and is easier to reason about.
                    let may_be_short = stride > 1 && !(&before + &after + 1 - &reach).is_nonnegative();
                    let outputs = match sliding.overhang {
                        // The last window must still start inside the input or its leading padding.
                        Overhang::Last => begun.at_most(&(size + &before).ceil_div(stride)),
                        Overhang::Only if may_be_short => whole.at_least(&begun.at_most(size).at_most(&Dim::ONE)),
                        _ => whole,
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
            (geometry.padding[index], geometry.padding[count + index]) = (before, after);
            geometry.outputs.push(outputs);
        }
        Ok(geometry)
    }
}

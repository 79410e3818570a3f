//! Operations that scale each element by those around it.

use tenstow_core::primitive::Binary;
use tenstow_core::{Result, ensure};

use super::call::{Argument, Call};
use super::define::operations;
use super::operand::Operand;
use super::view::{View, expect_axes, expect_floats};

operations! {
    /// Softmax along `axis`.
    #[errors = "`x` does not hold floats, or the axis does not exist"]
    #[example(x = [3.0, 3.0, f32::NEG_INFINITY] as [3]; (&x, 0) -> f32 [0.5, 0.5, 0.0] as [3])]
    fn softmax, softmax_into(call, x: impl Into<View<'a>>, axis: usize) {
        softmax_or_log(call, &x.into(), axis, false)
    }

    /// The logarithm of softmax along `axis`.
    #[errors = "`x` does not hold floats, or the axis does not exist"]
    #[example(x = [1.0f32, 201.0] as [2]; (&x, 0) -> f32 [-200.0, 0.0] as [2])]
    fn log_softmax, log_softmax_into(call, x: impl Into<View<'a>>, axis: usize) {
        softmax_or_log(call, &x.into(), axis, true)
    }

    /// Layer normalisation: `(x - mean) / sqrt(variance + epsilon) * scale + shift`, where the mean and the variance
    /// are over the axes from `first_axis` on. `scale` and `shift` broadcast to the shape of `x`, and may be the
    /// numbers 1 and 0. `epsilon` is rounded to an `f32`.
    #[errors = "the operands are not floats of one type, the axis does not exist, `scale` or `shift` does not \
                broadcast, or `epsilon` is negative or not finite"]
    #[example(
        x = [1.0f32, 3.0, 20.0, 12.0] as [2, 2], scale = [1.0f32, 10.0] as [2];
        (&x, 1, &scale, 0, 1e-12) -> f32 [-1.0, 10.0, 1.0, -10.0] as [2, 2]
    )]
    fn layer_norm, layer_norm_into(
        call,
        x: impl Into<View<'a>>,
        first_axis: usize,
        scale: impl Into<Operand<'a>>,
        shift: impl Into<Operand<'a>>,
        epsilon: f64,
    ) {
        let (x, scale, shift) = (x.into(), scale.into(), shift.into());
        let dtype = x.tensor.dtype();
        expect_floats(dtype)?;
        let epsilon = epsilon as f32;
        let is_usable = epsilon >= 0.0 && epsilon.is_finite();
        ensure!(is_usable, InvalidInput, "expected a finite epsilon of 0 or more, but got {epsilon:?}");
        let arguments = [Argument::View(&x), scale.argument(dtype)?, shift.argument(dtype)?];
        call.with(&[first_axis]).with_floats(&[epsilon.into()]).run(arguments, |graph, [x, scale, shift]| {
            expect_axes(&[first_axis], x.rank())?;
            let mut result = graph.widen_half(&x).and_then(|x| graph.normalize(&x, first_axis, epsilon, true))?;
            for (name, op, operand) in [("scale", Binary::Mul, scale), ("shift", Binary::Add, shift)] {
                let given = operand.dtype();
                ensure!(given == dtype, InvalidInput, "expected a {name} of {dtype}, but got {given}");
                let operand = graph.broadcast_to(&operand, x.shape()).and_then(|operand| graph.widen_half(&operand))?;
                result = graph.binary(op, &result, &operand)?;
            }
            graph.cast(&result, dtype)
        })
    }

    /// Local response normalisation of `[N, C, ..]`: each element over `(bias + alpha * m) ^ beta`, where `m` is the
    /// mean square of the `size` channels around it.
    #[errors = "`x` does not hold floats of up to 32 bits or has fewer than two axes, or `size` is not from 1 to a \
                million"]
    #[example(x = [1.0f32, 0.0] as [1, 2]; (&x, 1, 1.0, 1.0, 1.0) -> f32 [0.5, 0.0] as [1, 2])]
    fn lrn, lrn_into(call, x: impl Into<View<'a>>, size: usize, alpha: f64, beta: f64, bias: f64) {
        let settings = [alpha, beta, bias];
        let call = call.with(&[size]).with_floats(&settings);
        call.on([&x.into()], |graph, [x]| graph.local_response_norm(&x, size, settings))
    }
}

fn softmax_or_log(call: Call<'_, '_>, x: &View<'_>, axis: usize, log: bool) -> Result<()> {
    call.with(&[axis]).on([x], |graph, [x]| expect_axes(&[axis], x.rank()).and_then(|()| graph.softmax(&x, axis, log)))
}

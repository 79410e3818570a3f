//! The layers of neural networks.

use tenstow_compiler::{Padding, WindowParams};
use tenstow_core::Result;
use tenstow_core::primitive::Pooling;

use super::View;
use super::call::Call;
use super::view::expect_axes;
use crate::{Device, SharedTensor};

/// How a window moves over the one to three spatial axes of `[N, C, ..]`. Each list has an entry for each such axis. The
/// default has strides and dilations of 1, no padding and one group.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Window {
    strides: Option<Vec<usize>>,
    dilations: Option<Vec<usize>>,
    padding: Option<[Vec<usize>; 2]>,
    groups: Option<usize>,
}

impl Window {
    /// Sets the distance between windows.
    pub fn strides(self, strides: &[usize]) -> Self {
        Self { strides: Some(strides.into()), ..self }
    }

    /// Sets the distance between the taps of a window.
    pub fn dilations(self, dilations: &[usize]) -> Self {
        Self { dilations: Some(dilations.into()), ..self }
    }

    /// Sets the padding before and after each axis.
    pub fn padding(self, before: &[usize], after: &[usize]) -> Self {
        Self { padding: Some([before.into(), after.into()]), ..self }
    }

    /// Sets the number of groups into which a convolution splits the channels.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups: Some(groups), ..self }
    }

    /// Adds the window to the settings of `call`, and also returns its parameters for an input of rank `rank`.
    fn apply<'a, const N: usize>(&self, call: Call<'a, N>, rank: usize) -> (Call<'a, N>, WindowParams) {
        let axes = rank.saturating_sub(2);
        let [strides, dilations] = [&self.strides, &self.dilations].map(|list| list.clone().unwrap_or(vec![1; axes]));
        // Lists of unequal length are refused as a padding with no entries.
        let sides = |[before, after]: &[Vec<usize>; 2]| {
            if before.len() == after.len() { [&before[..], after].concat() } else { Vec::new() }
        };
        let padding = self.padding.as_ref().map_or(vec![0; 2 * axes], sides);
        let call = call.with(&strides).with(&dilations).with(&padding).with(self.groups.as_slice());
        let padding = Padding::Explicit(padding.iter().map(|&size| size as i64).collect());
        (call, WindowParams { strides, dilations, padding, round_up: false })
    }
}

/// Convolves `[N, C, ..]` with weights `[M, C / groups, ..]` into `[N, M, ..]`, in floats of up to 32 bits.
pub fn conv<'a>(
    device: &Device,
    x: impl Into<View<'a>>,
    weights: impl Into<View<'a>>,
    window: &Window,
) -> Result<SharedTensor> {
    let x = x.into();
    let rank = x.shape().len();
    let (call, sliding) = window.apply(Call::new("conv", [x, weights.into()]), rank);
    call.run(device, |graph, [x, weights]| graph.conv(&x, &weights, window.groups.unwrap_or(1), &sliding))
}

/// The largest element of each window of the sizes in `kernel`.
pub fn max_pool<'a>(
    device: &Device,
    x: impl Into<View<'a>>,
    kernel: &[usize],
    window: &Window,
) -> Result<SharedTensor> {
    pool(device, "max_pool", Pooling::Max, x.into(), kernel, window)
}

/// The mean of each window of the sizes in `kernel`. Padding does not count.
pub fn mean_pool<'a>(
    device: &Device,
    x: impl Into<View<'a>>,
    kernel: &[usize],
    window: &Window,
) -> Result<SharedTensor> {
    pool(device, "mean_pool", Pooling::Mean, x.into(), kernel, window)
}

fn pool(
    device: &Device,
    name: &'static str,
    pooling: Pooling,
    x: View<'_>,
    kernel: &[usize],
    window: &Window,
) -> Result<SharedTensor> {
    let (call, sliding) = window.apply(Call::new(name, [x]).with(kernel), kernel.len() + 2);
    call.run(device, |graph, [x]| graph.pool(&x, pooling, kernel, &sliding))
}

/// Local response normalisation of `[N, C, ..]`: each element over `(bias + alpha * m) ^ beta`, where `m` is the mean
/// square of the `size` channels around it.
pub fn lrn<'a>(
    device: &Device,
    x: impl Into<View<'a>>,
    size: usize,
    alpha: f64,
    beta: f64,
    bias: f64,
) -> Result<SharedTensor> {
    let mut call = Call::new("lrn", [x.into()]).with(&[size]);
    call.settings.extend([alpha, beta, bias].map(f64::to_bits));
    call.run(device, |graph, [x]| graph.local_response_norm(&x, size, [alpha, beta, bias]))
}

/// Softmax along `axis`.
pub fn softmax<'a>(device: &Device, x: impl Into<View<'a>>, axis: usize) -> Result<SharedTensor> {
    softmax_or_log(device, "softmax", x.into(), axis, false)
}

/// The logarithm of softmax along `axis`.
pub fn log_softmax<'a>(device: &Device, x: impl Into<View<'a>>, axis: usize) -> Result<SharedTensor> {
    softmax_or_log(device, "log_softmax", x.into(), axis, true)
}

fn softmax_or_log(device: &Device, name: &'static str, x: View<'_>, axis: usize, log: bool) -> Result<SharedTensor> {
    Call::new(name, [x])
        .with(&[axis])
        .run(device, |graph, [x]| expect_axes(&[axis], x.rank()).and_then(|()| graph.softmax(&x, axis, log)))
}

//! Operations that slide a window over images.

use tenstow_compiler::{Overhang, Padding, WindowParams};
use tenstow_core::Result;
use tenstow_core::primitive::Pooling;

use super::call::Call;
use super::define::operations;
use super::view::View;

/// How a window moves over the one to three spatial axes of `[N, C, ..]`. Each list has an entry for each such axis.
/// The default has strides and dilations of 1, no padding and one group.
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

    /// Adds the window to the settings of `call`.
    fn add_to<'c, 'r>(&self, call: Call<'c, 'r>) -> Call<'c, 'r> {
        let [before, after] = [0, 1].map(|side| self.padding.as_ref().map(|sides| &sides[side][..]));
        let lists = [self.strides.as_deref(), self.dilations.as_deref(), before, after];
        // An empty list is an error, and a missing one is not.
        let call = call.with(&lists.map(|list| list.is_some().into())).with(self.groups.as_slice());
        lists.into_iter().flatten().fold(call, Call::with)
    }

    /// The window's parameters, for so many spatial axes.
    fn parameters(&self, axes: usize) -> WindowParams {
        let [strides, dilations] = [&self.strides, &self.dilations].map(|list| list.clone().unwrap_or(vec![1; axes]));
        // Lists of unequal length are refused as a padding with no entries.
        let sides = |[before, after]: &[Vec<usize>; 2]| {
            if before.len() == after.len() { [&before[..], after].concat() } else { Vec::new() }
        };
        let padding = self.padding.as_ref().map_or(vec![0; 2 * axes], sides);
        let padding = Padding::Explicit(padding.iter().map(|&size| size as i64).collect());
        WindowParams { strides, dilations, padding, overhang: Overhang::Never }
    }
}

operations! {
    /// Convolves `[N, C, ..]` with weights `[M, C / groups, ..]` into `[N, M, ..]`.
    #[errors = "the operands are not floats of one type, or their shapes and the window do not fit \
                together"]
    #[example(
        x = [1.0f32, 2.0, 3.0] as [1, 1, 3], weights = [10.0f32, 1.0] as [1, 1, 2];
        (&x, &weights, &ops::Window::default()) -> f32 [12.0, 23.0] as [1, 1, 2]
    )]
    fn conv, conv_into(call, x: impl Into<View<'a>>, weights: impl Into<View<'a>>, window: &Window) {
        window.add_to(call).on([&x.into(), &weights.into()], |graph, [x, weights]| {
            graph.conv(&x, &weights, window.groups.unwrap_or(1), &window.parameters(x.rank().saturating_sub(2)))
        })
    }

    /// The largest element of each window of the sizes in `kernel`.
    #[errors = "the type is an integer of 32 bits or more, or the shape, `kernel` and the window do not fit \
                together"]
    #[example(
        x = [1.0f32, 2.0, 4.0, 3.0] as [1, 1, 4];
        (&x, &[2], &ops::Window::default().strides(&[2])) -> f32 [2.0, 4.0] as [1, 1, 2]
    )]
    fn max_pool, max_pool_into(call, x: impl Into<View<'a>>, kernel: &[usize], window: &Window) {
        pool(call, Pooling::Max, &x.into(), kernel, window)
    }

    /// The mean of each window of the sizes in `kernel`. Padding does not count.
    #[errors = "the type is an integer of 32 bits or more, or the shape, `kernel` and the window do not fit \
                together"]
    #[example(
        x = [1.0f32, 2.0, 4.0, 3.0] as [1, 1, 4];
        (&x, &[2], &ops::Window::default().strides(&[2])) -> f32 [1.5, 3.5] as [1, 1, 2]
    )]
    fn mean_pool, mean_pool_into(call, x: impl Into<View<'a>>, kernel: &[usize], window: &Window) {
        pool(call, Pooling::Mean, &x.into(), kernel, window)
    }
}

fn pool(call: Call<'_, '_>, pooling: Pooling, x: &View<'_>, kernel: &[usize], window: &Window) -> Result<()> {
    let call = window.add_to(call.with(kernel));
    call.on([x], |graph, [x]| graph.pool(&x, pooling, kernel, &window.parameters(kernel.len())))
}

//! Routines: the rare operations that no other back end has.

mod coupling;
mod determinant;
mod fourier;
mod gguf;
mod linear_attention;
mod suppression;
mod trees;

use tenstow_core::primitive::Routine;
use tenstow_core::{Launch, Layout, Result};

use super::copy::Copy;
use crate::context::CpuKernel;

pub fn prepare(routine: Routine, launch: Launch<'_>) -> Result<Box<dyn CpuKernel>> {
    Ok(match routine {
        Routine::Reinterpret => Box::new(Copy::new(launch)?),
        Routine::Determinant => Box::new(determinant::Determinant::new(launch)),
        Routine::Fourier => Box::new(fourier::Fourier::new(launch)?),
        Routine::SuppressOverlaps => Box::new(suppression::Suppression::new(launch)),
        Routine::LinearAttention => Box::new(linear_attention::LinearAttention::new(launch)?),
        Routine::Dequantize(format) => Box::new(gguf::Dequantize::new(format, launch)),
        Routine::Trees(op) => trees::prepare(op, launch),
        Routine::CouplePairs => Box::new(coupling::Coupling::new(launch)),
    })
}

/// A view as a batch of items with `N` axes each.
struct Batch<const N: usize> {
    starts: Layout,
    shape: [usize; N],
    strides: [usize; N],
}

impl<const N: usize> Batch<N> {
    fn new(view: &Layout) -> Self {
        let outer = view.rank() - N;
        Self {
            starts: view.select_axes(0..outer),
            shape: std::array::from_fn(|axis| view.shape[outer + axis]),
            strides: std::array::from_fn(|axis| view.strides[outer + axis] as usize),
        }
    }

    /// Returns a function that gives the position of each element of one item.
    fn item(&self, index: usize) -> impl Fn([usize; N]) -> usize {
        let start = self.starts.position(index);
        move |at| start + at.iter().zip(&self.strides).map(|(at, stride)| at * stride).sum::<usize>()
    }
}

//! Matmuls and convolutions of every kind of weight. Each module imports only those above it.
//!
//! | Module | Job |
//! |---|---|
//! | `product` | A launch as a batch of matrix products, whatever its primitive |
//! | `weights`, `finish` | What the next two share: reading the RHS, and the epilogue with split K |
//! | `tiled`, `gemv` | The GEMM through local memory, and the kernel for a few rows |
//! | `registers` | The float GEMM of the mobile family, and that for `float64` and 64-bit integers |

mod finish;
mod gemv;
mod product;
mod registers;
mod tiled;
mod weights;

pub use gemv::MOST_GEMV_ROWS;
#[cfg(feature = "cuda")]
pub use product::Matrices;
use product::Product;
pub use registers::{dense_rhs, epilogue, partial_sums};
use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, Launch, Result};

use super::call::KernelCall;
use super::target::Target;

/// Whether a `MatMul` or a `Conv` takes a kernel that uses no local memory. Only those read textures.
pub fn stays_in_registers(target: Target, launch: Launch<'_>) -> bool {
    let has_texture = launch.inputs.iter().chain(launch.outputs).any(|operand| operand.texture.is_some());
    !target.is_discrete() || has_texture || launch.output().dtype != DType::F32
}

pub fn product(target: Target, launch: Launch<'_>) -> Result<Vec<KernelCall>> {
    if let Primitive::MatMul(fused, _) = *launch.primitive
        && stays_in_registers(target, launch)
    {
        return Ok(vec![registers::matmul(target, fused, launch)?]);
    }
    let product = Product::new(launch)?;
    let suits_gemv = product.rows <= MOST_GEMV_ROWS && product.window.is_none() && !product.is_integer();
    if suits_gemv && product.has_contiguous_columns() {
        gemv::gemv(target, &product)
    } else {
        tiled::tiled(target, &product)
    }
}

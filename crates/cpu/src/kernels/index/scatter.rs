//! Updates of a table. One thread applies those that may collide, in order, so repeated indices give the same result on
//! every run.

use std::ops::{Add, Mul};

use half::{bf16, f16};
use tenstow_core::primitive::Binary;
use tenstow_core::{DType, Launch, Result, bail};

use super::lookups::{Line, Lookups};
use crate::cells::ByteCells;
use crate::context::{Context, CpuKernel};
use crate::kernels::copy::Copy;

/// Combines the updates of one line with the table, which comes last.
type Combine = fn(&Line<'_>, ByteCells<'_>, ByteCells<'_>);

pub struct Scatter {
    copy: Copy,
    /// Whether the table and the output are the same view, so that sharing a storage saves the copy.
    same_view: bool,
    /// `None` if there is nothing to update.
    lookups: Option<Lookups>,
    combine: Option<Combine>,
    size: usize,
}

impl Scatter {
    pub fn new(batch_axes: usize, combine: Option<Binary>, launch: Launch<'_>) -> Result<Self> {
        let dtype = launch.output().dtype;
        Ok(Self {
            copy: Copy::new(launch)?,
            same_view: launch.inputs[0].layout == launch.output().layout,
            lookups: (!launch.inputs[2].layout.is_empty()).then(|| Lookups::of_scatter(batch_axes, launch)),
            combine: combine.map(|op| combiner(op, dtype)).transpose()?,
            size: dtype.size(),
        })
    }
}

#[allow(clippy::eq_op)]
fn combiner(op: Binary, dtype: DType) -> Result<Combine> {
    macro_rules! with {
        ($type:ty, |$old:ident, $new:ident| $result:expr) => {
            |line, updates, table| {
                line.each::<$type>(updates, table, |update, element| {
                    let ($old, $new) = (element.get(), update.get());
                    element.set($result)
                })
            }
        };
    }
    // Signed integers add and multiply as unsigned ones do.
    macro_rules! of_type {
        ($ordered:ty, $summed:ty, $add:ident, $multiply:ident) => {
            match op {
                Binary::Add => with!($summed, |old, new| old.$add(new)),
                Binary::Mul => with!($summed, |old, new| old.$multiply(new)),
                Binary::Max => with!($ordered, |old, new| if (old > new) | (old != old) { old } else { new }),
                Binary::Min => with!($ordered, |old, new| if (old < new) | (old != old) { old } else { new }),
                _ => bail!(Unsupported, "a scatter cannot combine its updates by {op:?}"),
            }
        };
    }
    Ok(match dtype {
        DType::F16 => of_type!(f16, f16, add, mul),
        DType::BF16 => of_type!(bf16, bf16, add, mul),
        DType::F32 => of_type!(f32, f32, add, mul),
        DType::F64 => of_type!(f64, f64, add, mul),
        DType::I8 => of_type!(i8, u8, wrapping_add, wrapping_mul),
        DType::I16 => of_type!(i16, u16, wrapping_add, wrapping_mul),
        DType::I32 => of_type!(i32, u32, wrapping_add, wrapping_mul),
        DType::I64 => of_type!(i64, u64, wrapping_add, wrapping_mul),
        DType::U16 => of_type!(u16, u16, wrapping_add, wrapping_mul),
        DType::U32 => of_type!(u32, u32, wrapping_add, wrapping_mul),
        DType::U64 => of_type!(u64, u64, wrapping_add, wrapping_mul),
        _ => of_type!(u8, u8, wrapping_add, wrapping_mul),
    })
}

// SAFETY: it writes only the output, at checked indices. Two tasks differ along an axis that the indices do not address,
// so they reach different elements.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Scatter {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        if !(self.same_view && std::ptr::eq(context.inputs[0].of::<u8>(), context.output().of())) {
            self.copy.run(context)?;
        }
        let Some(lookups) = &self.lookups else { return Ok(()) };
        lookups.share_out(context, |context, line| match self.combine {
            Some(combine) => combine(line, context.inputs[2], context.output()),
            None => line.copy::<false>(self.size, context.inputs[2], context.output()),
        })
    }
}

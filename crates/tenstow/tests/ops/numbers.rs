//! Numbers as operands.

use tenstow::ops::{self, View};
use tenstow::{DType, Device, Result, SharedTensor, f16};

use crate::{check, device, known, refused};

#[test]
fn a_number_takes_the_type_of_the_tensor_on_either_side() -> Result<()> {
    let device = device();
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64, DType::I8, DType::I16, DType::I32, DType::I64] {
        let x = known(&device, dtype, &[3, 7]);
        assert_eq!(ops::mul(&device, &x.tensor, 2.0)?.dtype(), dtype);
        check(&device, ops::mul(&device, &x.tensor, -2.0), &[3, 7], |at| x.at(at) * -2.0);
        check(&device, ops::sub(&device, 1, &x.tensor), &[3, 7], |at| 1.0 - x.at(at));
        check(&device, ops::pow(&device, &x.tensor, 2u8), &[3, 7], |at| x.at(at).powi(2));
        check(&device, ops::maximum(&device, &x.tensor, f16::ONE), &[3, 7], |at| x.at(at).max(1.0));
        let column = x.tensor.view().slice(1, 2..3, 1)?;
        check(&device, ops::add(&device, column, 3usize), &[3, 1], |at| x.at(&[at[0], 2]) + 3.0);
        check(&device, ops::add(&device, x.tensor.view().slice(0, ..0, 1)?, 1), &[0, 7], |_| f64::NAN);

        let positive = ops::greater(&device, &x.tensor, 0)?;
        check(&device, ops::choose(&device, &positive, -7, &x.tensor), &[3, 7], |at| {
            if x.at(at) > 0.0 { -7.0 } else { x.at(at) }
        });
        check(&device, ops::xor(&device, &positive, true), &[3, 7], |at| f64::from(x.at(at) <= 0.0));
    }
    Ok(())
}

#[test]
fn numbers_alone_have_the_type_of_the_first_float_or_else_of_the_first() -> Result<()> {
    let device = device();
    let mask = SharedTensor::from_slice(&device, &[true, false], &[2])?;
    let bias = ops::choose(&device, &mask, f32::NEG_INFINITY, 0)?;
    assert_eq!(bias.read(&device.host())?.as_slice::<f32>()?, [f32::NEG_INFINITY, 0.0]);
    assert_eq!(ops::choose(&device, &mask, 0, 0.5f32)?.to_vec::<f32>()?, [0.0, 0.5]);
    let largest = ops::sub(&device, u64::MAX, 1)?;
    assert_eq!((largest.shape(), largest.read(&device.host())?.as_slice()?), (&[][..], &[u64::MAX - 1][..]));
    Ok(())
}

#[test]
fn a_number_that_the_type_cannot_hold_is_refused() {
    let device = device();
    let cases: [(DType, ops::Operand<'_>, &str); 11] = [
        (DType::U8, 0.5.into(), "0.5"),
        (DType::U8, 300.into(), "300"),
        (DType::U64, (-1).into(), "-1"),
        (DType::I8, 128.into(), "128"),
        (DType::I64, u64::MAX.into(), "18446744073709551615"),
        (DType::I64, 1e300.into(), "1e300"),
        (DType::I32, f32::NAN.into(), "NaN"),
        (DType::Bool, 2.into(), "2"),
        (DType::F16, 70_000.into(), "70000"),
        (DType::F16, 1e-12.into(), "1e-12"),
        (DType::F32, 1e300.into(), "1e300"),
    ];
    for (dtype, number, text) in cases {
        let x = SharedTensor::new(dtype, &[2]);
        refused(ops::less(&device, &x, number), &format!("less: {dtype} cannot hold the number {text}"));
    }
}

#[test]
fn callers_may_be_generic_over_views() {
    fn total<'a, T: Into<View<'a>>>(device: &Device, a: T, b: impl Into<View<'a>>) -> Result<SharedTensor> {
        ops::add(device, a, b)
    }
    let device = device();
    let x = known(&device, DType::F32, &[4]);
    check(&device, total(&device, &x.tensor, x.tensor.view()), &[4], |at| 2.0 * x.at(at));
}

//! The forms that write where the caller says.

use tenstow::{DType, ErrorKind, Output, Result, SharedTensor, ops};

use crate::{check, device, known, values};

#[test]
fn a_tensor_takes_on_the_type_and_shape_of_the_result() -> Result<()> {
    let device = device();
    let (x, mut result) = (known(&device, DType::F32, &[4, 6]), known(&device, DType::I8, &[5]).tensor);
    ops::transpose_into(&device, &x.tensor, &[1, 0], &mut result)?;
    let before = device.pool().stats().in_use_bytes;
    ops::cast_into(&device, &x.tensor, DType::I32, &mut result)?;
    assert_eq!((result.dtype(), device.pool().stats().in_use_bytes), (DType::I32, before));
    check(&device, Ok(result), &[4, 6], |at| x.at(at));
    Ok(())
}

#[test]
fn results_go_to_a_slice_or_a_place() -> Result<()> {
    let device = device();
    let (x, host) = (SharedTensor::from_slice(&device, &[3.0f32, 9.0, 5.0], &[3])?, device.host());
    let (mut flags, mut largest, mut indices) = ([false; 3], SharedTensor::new(DType::U8, &[]), [0i64; 2]);
    ops::less_into(&device, 4, &x, Output::from_slice(&mut flags, &[3]))?;
    ops::top_k_into(&device, &x, 2, 0, Output::at(&host, &mut largest), Output::from_slice(&mut indices, &[2]))?;
    assert!(largest.is_current(&host));
    assert_eq!((flags, largest.to_vec::<f32>()?, indices), ([false, true, true], vec![9.0, 5.0], [1, 2]));
    Ok(())
}

#[test]
fn a_refused_call_leaves_the_destination_as_it_was() {
    let device = device();
    let [x, other] = [[2, 3], [3, 2]].map(|shape| known(&device, DType::F32, &shape).tensor);
    let (whole, unwritten) = (known(&device, DType::U8, &[2, 3]).tensor, SharedTensor::new(DType::F32, &[2, 3]));
    let mut held = known(&device, DType::F32, &[2, 3]);
    let (mut indices, mut slice) = (SharedTensor::new(DType::I64, &[]), [7i64; 2]);
    // The operation is then compiled already when its operand has no data.
    ops::add(&device, &x, &x).unwrap();
    let refusals = [
        (ops::add_into(&device, &x, &other, &mut held.tensor), ErrorKind::InvalidInput),
        (ops::add_into(&device, &x, &whole, &mut held.tensor), ErrorKind::InvalidInput),
        (ops::add_into(&device, &whole, 0.5, &mut held.tensor), ErrorKind::InvalidInput),
        (ops::sum_into(&device, &x, &[2], &mut held.tensor), ErrorKind::InvalidInput),
        (ops::neg_into(&device, &x, Output::from_slice(&mut slice, &[2])), ErrorKind::InvalidInput),
        (
            ops::top_k_into(&device, &x, 1, 1, &mut held.tensor, Output::from_slice(&mut slice, &[2])),
            ErrorKind::InvalidInput,
        ),
        (ops::neg_into(&device, &x, Output::at(device.host().texture(), &mut held.tensor)), ErrorKind::Unsupported),
        (ops::add_into(&device, &x, &unwritten, &mut held.tensor), ErrorKind::Uninitialized),
        (ops::concat_into(&device, [&x, &unwritten], 0, &mut held.tensor), ErrorKind::Uninitialized),
        (ops::top_k_into(&device, &unwritten, 1, 0, &mut held.tensor, &mut indices), ErrorKind::Uninitialized),
        (ops::blas::axpy(&device, 1.0, &unwritten, &mut held.tensor), ErrorKind::Uninitialized),
    ];
    refusals.into_iter().for_each(|(result, kind)| assert_eq!(result.unwrap_err().kind(), kind));
    assert_eq!((held.tensor.shape(), values(&device, &held.tensor)), (&[2, 3][..], held.values));
    assert_eq!(slice, [7; 2]);
}

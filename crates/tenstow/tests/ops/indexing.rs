//! Joining tensors, looking elements up, and ranking them.

use tenstow::{DType, ErrorKind, Result, SharedTensor, ops};

use crate::{check, device, known, refused, values};

#[test]
fn concat() -> Result<()> {
    let device = device();
    for dtype in [DType::F16, DType::F64, DType::I8] {
        let [a, b, none] = [[3, 4], [5, 3], [3, 0]].map(|shape| known(&device, dtype, &shape));
        let turned = b.tensor.view().slice(0, .., -1)?.transpose(&[1, 0])?;
        let parts = [turned, none.tensor.view(), a.tensor.view(), a.tensor.view().slice(1, 3.., 1)?];
        check(&device, ops::concat(&device, parts, 1), &[3, 10], |at| match at[1] {
            ..5 => b.at(&[4 - at[1], at[0]]),
            _ => a.at(&[at[0], (at[1] - 5).min(3)]),
        });
        check(&device, ops::concat(&device, vec![&a.tensor; 70], 0), &[210, 4], |at| a.at(at));
        check(&device, ops::concat(&device, [&none.tensor; 2], 0), &[6, 0], |_| f64::NAN);
    }
    let [x, tall, flat] = [&[2, 3][..], &[3, 3], &[6]].map(|shape| known(&device, DType::F32, shape).tensor);
    let whole = known(&device, DType::I32, &[2, 3]).tensor;
    for (parts, axis, message) in [
        (vec![], 0, "expected at least one tensor"),
        (vec![&x, &x], 2, "a tensor of rank 2 has no axis 2"),
        (vec![&x, &tall], 1, "cannot join tensors whose axis 0 has sizes 2 and 3"),
        (vec![&x, &flat], 1, "cannot join tensors of rank 2 and 1"),
        (vec![&x, &whole], 0, "its inputs must have one type, but are float32 and int32"),
    ] {
        refused(ops::concat(&device, parts, axis), &format!("concat: {message}"));
    }
    Ok(())
}

#[test]
fn gather() -> Result<()> {
    let device = device();
    let picks = [4, 0, -1, 2, 2, -5];
    let row = |index: usize| i32::rem_euclid(picks[index], 5) as usize;
    let narrow = SharedTensor::from_slice(&device, &picks, &[2, 3])?;
    for (dtype, indices) in [(DType::F32, &narrow), (DType::I8, &ops::cast(&device, &narrow, DType::I64)?)] {
        let table = known(&device, dtype, &[3, 5, 7]);
        check(&device, ops::gather(&device, &table.tensor, indices, 1), &[3, 2, 3, 7], |at| {
            table.at(&[at[0], row(3 * at[1] + at[2]), at[3]])
        });
        let strided = table.tensor.view().slice(2, 1.., -2)?.transpose(&[1, 2, 0])?;
        let column = indices.view().slice(1, 2.., 1)?;
        check(&device, ops::gather(&device, strided, column, 0), &[2, 1, 3, 3], |at| {
            table.at(&[at[3], row(3 * at[0] + 2), 6 - 2 * at[2]])
        });
        let one = indices.view().reshape(&[6])?.slice(0, 3..4, 1)?.reshape(&[])?;
        check(&device, ops::gather(&device, &table.tensor, one, 2), &[3, 5], |at| table.at(&[at[0], at[1], 2]));
        let none = indices.view().slice(0, ..0, 1)?;
        check(&device, ops::gather(&device, &table.tensor, none, 0), &[0, 3, 5, 7], |_| f64::NAN);
    }
    let x = known(&device, DType::F32, &[4]).tensor;
    refused(ops::gather(&device, &x, &narrow, 1), "gather: a tensor of rank 1 has no axis 1");
    refused(ops::gather(&device, &x, &x, 0), "gather: indices must be int64 or int32, not float32");
    Ok(())
}

#[test]
fn an_index_out_of_range_is_an_error_by_the_time_the_result_is_read() -> Result<()> {
    for size in [4, 0] {
        let device = device();
        let (x, indices) = (known(&device, DType::F32, &[size]).tensor, SharedTensor::from_slice(&device, &[4], &[1])?);
        let error = ops::gather(&device, &x, &indices, 0).and_then(|picked| picked.read(&device.host()).map(drop));
        let error = error.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(&format!("index 4 is out of range for an axis of size {size}")), "{error}");
    }
    Ok(())
}

#[test]
fn argmax_and_top_k() -> Result<()> {
    let device = device();
    for dtype in [DType::F16, DType::F32, DType::F64, DType::I32] {
        let x = known(&device, dtype, &[3, 70, 5]);
        let view = x.tensor.view().slice(2, 1.., 2)?;
        // There are many ties, which a stable sort leaves in their order.
        let value = |at: &[usize], index: usize| x.at(&[at[0], index, 1 + 2 * at[2]]);
        let ranked = |at: &[usize]| {
            let mut order: Vec<_> = (0..70).collect();
            order.sort_by(|&a, &b| value(at, b).total_cmp(&value(at, a)));
            order[at[1]]
        };
        check(&device, ops::argmax(&device, view.clone(), 1), &[3, 2], |at| ranked(&[at[0], 0, at[1]]) as f64);
        check(&device, ops::argmax_keepdim(&device, view.clone(), 1), &[3, 1, 2], |at| ranked(at) as f64);
        for k in [0, 1, 9, 70] {
            let (largest, indices) = ops::top_k(&device, view.clone(), k, 1)?;
            assert_eq!((largest.dtype(), indices.dtype()), (dtype, DType::I64));
            check(&device, Ok(largest), &[3, k, 2], |at| value(at, ranked(at)));
            check(&device, Ok(indices), &[3, k, 2], |at| ranked(at) as f64);
        }
    }
    let x = SharedTensor::from_slice(&device, &[1.0, f32::INFINITY, f32::NAN, 2.0], &[4])?;
    assert_eq!(values(&device, &ops::argmax(&device, &x, 0)?), [2.0]);
    assert_eq!(values(&device, &ops::top_k(&device, &x, 3, 0)?.1), [2.0, 1.0, 3.0]);

    let empty = known(&device, DType::F32, &[0, 3]).tensor;
    check(&device, ops::argmax(&device, &empty, 1), &[0], |_| f64::NAN);
    assert_eq!(ops::top_k(&device, &empty, 2, 1)?.0.shape(), [0, 2]);
    refused(ops::argmax(&device, &empty, 0), "argmax: axis 0 is empty, so it has no largest element");
    refused(ops::argmax(&device, &x, 1), "argmax: a tensor of rank 1 has no axis 1");
    refused(ops::top_k(&device, &x, 1, 1), "top_k: a tensor of rank 1 has no axis 1");
    refused(ops::top_k(&device, &x, 5, 0), "top_k: an axis of size 4 does not have 5 elements");
    Ok(())
}

#[test]
fn a_concatenation_whose_size_overflows_is_refused() -> tenstow::Result<()> {
    let device = crate::device();
    let one = tenstow::SharedTensor::from_slice(&device, &[1u8], &[1])?;
    let error = ops::concat(&device, vec![one.view().broadcast(&[0, 1 << 60])?; 16], 1).unwrap_err();
    assert!(
        error.kind() == tenstow::ErrorKind::TooLarge && error.to_string() == "concat: the size of axis 1 overflows"
    );
    Ok(())
}

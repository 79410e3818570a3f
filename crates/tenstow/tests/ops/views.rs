//! Views as operands.

use tenstow::ops::{self, View};
use tenstow::{DType, Result};

use crate::{check, device, known, refused, values};

#[test]
fn views_take_any_strides() -> Result<()> {
    let device = device();
    let x = known(&device, DType::F32, &[40, 50]);
    let odd = x.tensor.view().slice(0, 3..20, 2)?.slice(1, ..=40, -5)?.transpose(&[1, 0])?;
    let row: View<'_> = x.tensor.view().slice(0, 7..8, 1)?.slice(1, ..9, 1)?.broadcast(&[2, 9, 9])?;
    check(&device, ops::sub(&device, odd.clone(), row), &[2, 9, 9], |at| {
        x.at(&[3 + 2 * at[2], 40 - 5 * at[1]]) - x.at(&[7, at[2]])
    });
    check(&device, ops::reshape(&device, odd, &[81]), &[81], |at| x.at(&[3 + 2 * (at[0] % 9), 40 - 5 * (at[0] / 9)]));
    check(&device, ops::transpose(&device, &x.tensor, &[1, 0]), &[50, 40], |at| x.at(&[at[1], at[0]]));
    check(&device, ops::exp(&device, x.tensor.view().slice(1, 50.., -1)?), &[40, 0], |_| f64::NAN);
    Ok(())
}

/// Whether some strides give a tensor of `shape` the elements at `positions`.
fn has_strides(positions: &[f64], shape: &[usize]) -> bool {
    let inner = |axis: usize| shape[axis + 1..].iter().product::<usize>();
    let reach = |index: usize, axis: usize| match index / inner(axis) % shape[axis] {
        0 => 0.0,
        along => along as f64 * (positions[inner(axis)] - positions[0]),
    };
    let position = |index| positions[0] + (0..shape.len()).map(|axis| reach(index, axis)).sum::<f64>();
    positions.iter().enumerate().all(|(index, &actual)| actual == position(index))
}

#[test]
fn a_view_is_reshaped_exactly_if_strides_can_express_that() -> Result<()> {
    let device = device();
    let x = tenstow::SharedTensor::from_slice(&device, &(0..144).collect::<Vec<i32>>(), &[4, 6, 6])?;
    let views = [
        x.view().slice(0, 1..2, 1)?.slice(1, 2.., 1)?,
        x.view().slice(0, 1..3, 1)?.slice(1, 1..3, 1)?,
        x.view().slice(0, 2.., -1)?.slice(1, .., -1)?.slice(2, .., -3)?,
        x.view().slice(1, 4..5, 1)?.transpose(&[2, 1, 0])?,
        x.view().slice(0, 3.., 1)?.slice(1, 3..4, 1)?.broadcast(&[2, 2, 6])?,
    ];
    let shapes: [&[usize]; 8] =
        [&[24], &[2, 12], &[12, 2], &[4, 6], &[6, 1, 4], &[3, 8], &[2, 2, 3, 2], &[1, 3, 2, 4, 1]];
    for view in views {
        let positions = values(&device, &ops::cast(&device, view.clone(), DType::I32)?);
        for shape in shapes {
            let reshaped = view.clone().reshape(shape);
            assert_eq!(reshaped.is_ok(), has_strides(&positions, shape), "{view:?} as {shape:?}");
            if let Ok(reshaped) = reshaped {
                let copy = ops::abs(&device, reshaped)?;
                assert_eq!((copy.shape(), values(&device, &copy)), (shape, positions.clone()));
            }
        }
    }
    let empty = x.view().transpose(&[2, 1, 0])?.slice(0, 6.., 1)?.reshape(&[5, 0])?;
    check(&device, ops::neg(&device, empty), &[5, 0], |_| f64::NAN);
    let one = x.view().reshape(&[144])?.slice(0, 7..8, -1)?.reshape(&[])?;
    check(&device, ops::neg(&device, one), &[], |_| -7.0);

    refused(x.view().reshape(&[5]), "cannot reshape [4, 6, 6] to [5]");
    let flat = x.view().transpose(&[1, 0, 2])?.reshape(&[144]);
    refused(flat, "cannot reshape [6, 4, 6] to [144] without a copy, which ops::reshape makes");
    assert!(x.view().reshape(&[usize::MAX, 2]).is_err());
    Ok(())
}

#[test]
fn a_new_axis_broadcasts() -> Result<()> {
    let device = device();
    let x = known(&device, DType::F32, &[5]);
    let differences = ops::sub(&device, x.tensor.view().unsqueeze(1)?, x.tensor.view().unsqueeze(0)?);
    check(&device, differences, &[5, 5], |at| x.at(&at[..1]) - x.at(at));
    refused(x.tensor.view().unsqueeze(2), "a tensor of rank 1 cannot have a new axis at position 2");
    Ok(())
}

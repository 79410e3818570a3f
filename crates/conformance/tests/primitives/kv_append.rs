//! Appending to a KV cache of each type, in place and not, against the rows that the contract describes.

use fastrand::Rng;
use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, Device, ErrorKind, Operand, Result, Scalar};

use crate::harness::{cpus, gpus, sizes};
use crate::launches::{Stored, launch};

const HEADS: [usize; 2] = [2, 3];
const TYPES: [DType; 3] = [DType::F32, DType::F16, DType::I8];

fn encoded(dtype: DType, row: &[f32]) -> Vec<u8> {
    let mut bytes = Vec::new();
    if dtype == DType::I8 {
        let largest = row.iter().map(|x| x.abs()).max_by(f32::total_cmp).unwrap_or(0.0);
        let scale = largest / 127.0;
        bytes.extend(row.iter().map(|x| ((x / scale).round_ties_even() as i8).cast_unsigned()));
        bytes.extend(scale.to_le_bytes());
    } else {
        let largest = if dtype == DType::F16 { 65504.0 } else { f32::INFINITY };
        row.iter().for_each(|x| Scalar::Float(x.clamp(-largest, largest).into()).write(dtype, &mut bytes));
    }
    bytes
}

/// The numbers in a row of a cache, with an `int8` row's scale last.
fn decoded(dtype: DType, row: &[u8]) -> Vec<f64> {
    let (elements, scale) = row.split_at(row.len() - if dtype == DType::I8 { size_of::<f32>() } else { 0 });
    let scale = scale.chunks(size_of::<f32>()).map(|scale| Scalar::read(DType::F32, scale));
    elements.chunks(dtype.size()).map(|element| Scalar::read(dtype, element)).chain(scale).map(Scalar::as_f64).collect()
}

/// A row that is ordinary, or has a number that is awkward for some type. None falls halfway between two `int8`s.
fn random_row(rng: &mut Rng, features: usize) -> Vec<f32> {
    let size = [0.0, 1e-3, 0.3, 1.0, 1.0, 700.0][rng.usize(..6)];
    let mut row: Vec<f32> =
        (0..features).map(|_| (f32::from(rng.i8(-126..=126)) + 0.8 * rng.f32() - 0.4) * size).collect();
    let special = [f32::NAN, f32::NEG_INFINITY, -127.0 * size].get(rng.usize(..12)).copied();
    row[rng.usize(..features)] = special.unwrap_or(127.0 * size);
    row
}

/// Appends `count` rows to `before` in a cache of `total`, from a start for each element of the batch, and checks it.
fn append(
    device: &Device,
    rng: &mut Rng,
    dtype: DType,
    [before, count, total, features]: [usize; 4],
    starts: Option<[i64; 2]>,
    in_place: bool,
) -> Result<()> {
    let row_bytes = encoded(dtype, &vec![0.0; features]).len();
    let (heads, shape) = (HEADS[0] * HEADS[1], |rows, columns| [HEADS[0], HEADS[1], rows, columns]);
    let past_rows: Vec<u8> = (0..heads * before).flat_map(|_| encoded(dtype, &random_row(rng, features))).collect();
    let new_rows: Vec<f32> = (0..heads * count).flat_map(|_| random_row(rng, features)).collect();
    let mut output = Stored::blank(rng, dtype, &shape(total, row_bytes / dtype.size()));
    let mut past = Stored::of_bytes(rng, dtype, &shape(before, row_bytes / dtype.size()), &past_rows);
    if in_place {
        let operand = Operand::strided(dtype, output.operand.layout.narrow(2, 0..before));
        past = Stored { operand, ..output.clone() };
        past.set(&past_rows);
        output.bytes.clone_from(&past.bytes);
    }
    let new = Stored::of(rng, DType::F32, &shape(count, features), new_rows.iter().map(|&x| Scalar::Float(x.into())));
    let given = starts.map(|starts| Stored::of(rng, DType::I64, &[2, 1, 1, 1], starts.map(|x| Scalar::Int(x.into()))));
    let inputs: Vec<_> = [past, new].into_iter().chain(given).collect();

    let got = launch(device, (&Primitive::KvAppend, &[]), &inputs, &output, in_place)?.dense();
    for (index, got) in got.chunks(row_bytes).enumerate() {
        let (head, row) = (index / total, index % total);
        let start = starts.map_or(before, |starts| starts[head / HEADS[1]] as usize);
        let want = match row.checked_sub(start) {
            None if row < before => past_rows[(head * before + row) * row_bytes..][..row_bytes].to_vec(),
            Some(new) if new < count => encoded(dtype, &new_rows[(head * count + new) * features..][..features]),
            _ => vec![0; row_bytes],
        };
        let (got, want) = (decoded(dtype, got), decoded(dtype, &want));
        // A GPU's division may be out by a few bits.
        let is_close = |(a, b): (&f64, &f64)| a == b || (a / b - 1.0).abs() < 4e-7 || a.is_nan() && b.is_nan();
        assert!(
            got.iter().zip(&want).all(is_close),
            "row {row} of {dtype} on {}: {got:?}, not {want:?}",
            device.name()
        );
    }
    Ok(())
}

#[test]
fn past_rows_new_rows_and_zeros() {
    let cases = [
        ([5, 1, 6, 64], None),
        ([0, 3, 3, 5], None),
        ([4, 0, 4, 16], None),
        ([2, 2, 7, 150], None),
        ([9, 2, 9, 20], Some([7, 0])),
        ([3, 1, 6, 1], Some([5, 2])),
        ([70, 66, 210, 8], Some([70, 64])),
    ];
    let rng = &mut Rng::with_seed(1);
    for (_, device) in cpus(2).iter().chain(&gpus()) {
        for (dtype, &(sizes, starts)) in
            TYPES.into_iter().flat_map(|dtype| sizes(&cases).iter().map(move |case| (dtype, case)))
        {
            for in_place in [false, true] {
                append(device, rng, dtype, sizes, starts, in_place).unwrap();
            }
        }
    }
}

#[test]
fn a_start_that_leaves_no_room_is_an_error() {
    for (_, device) in cpus(2).iter().chain(&gpus()) {
        for start in [-1, 7, 1 << 32, i64::MIN, i64::MAX] {
            let error =
                append(device, &mut Rng::with_seed(2), DType::F16, [4, 2, 8, 8], Some([6, start]), true).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(
                error.to_string().contains(&format!("position {start} of the KV cache (expected 0 to 6)")),
                "{error}"
            );
        }
    }
}

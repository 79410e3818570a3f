//! The eager operations, against plain `f64` arithmetic.

mod caching;
mod destinations;
mod indexing;
mod numbers;
mod views;

use tenstow::ops::{self, Window, blas};
use tenstow::{DType, Device, ErrorKind, Result, SharedTensor};

/// The device that `TENSTOW_TEST_DEVICE` names, or else the CPU.
fn device() -> Device {
    Device::builder(&std::env::var("TENSTOW_TEST_DEVICE").unwrap_or("cpu".into())).open().unwrap()
}

/// A tensor with its values, indexed with broadcasting.
struct Known {
    tensor: SharedTensor,
    values: Vec<f64>,
}

fn known(device: &Device, dtype: DType, shape: &[usize]) -> Known {
    let count: usize = shape.iter().product();
    let values: Vec<f64> = (0..count).map(|index| ((index * index + 7 * count) % 23) as f64 - 11.0).collect();
    Known {
        tensor: ops::cast(device, &SharedTensor::from_slice(device, &values, shape).unwrap(), dtype).unwrap(),
        values,
    }
}

impl Known {
    fn at(&self, index: &[usize]) -> f64 {
        let (shape, trailing) = (self.tensor.shape(), &index[index.len() - self.tensor.shape().len()..]);
        self.values[shape.iter().zip(trailing).fold(0, |position, (&size, &at)| position * size + at % size)]
    }
}

fn values(device: &Device, tensor: &SharedTensor) -> Vec<f64> {
    ops::cast(device, tensor, DType::F64).unwrap().read(&device.host()).unwrap().as_slice().unwrap().to_vec()
}

#[track_caller]
fn check(device: &Device, result: Result<SharedTensor>, shape: &[usize], expected: impl Fn(&[usize]) -> f64) {
    let result = result.unwrap();
    assert_eq!(result.shape(), shape);
    for (position, got) in values(device, &result).into_iter().enumerate() {
        let index: Vec<_> =
            (0..shape.len()).map(|axis| position / shape[axis + 1..].iter().product::<usize>() % shape[axis]).collect();
        let want = expected(&index);
        let close = got == want || (got - want).abs() <= 1e-5 * (1.0 + want.abs()) || got.is_nan() && want.is_nan();
        assert!(close, "at {index:?} of {result:?}: {got} is not {want}");
    }
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T>, message: &str) {
    let error = result.unwrap_err();
    assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::InvalidInput, message));
}

type Unary<'a> = fn(&Device, &'a SharedTensor) -> Result<SharedTensor>;
type Binary<'a> = fn(&Device, &'a SharedTensor, &'a SharedTensor) -> Result<SharedTensor>;
type Reduce<'a> = fn(&Device, &'a SharedTensor, &[usize]) -> Result<SharedTensor>;
type Pairwise = fn(f64, f64) -> f64;
type Pointwise = fn(f64) -> f64;

#[test]
fn functions_of_one_element() {
    let device = device();
    for x in [DType::F32, DType::F64].map(|dtype| known(&device, dtype, &[3, 37])) {
        let cases: [(Unary<'_>, Pointwise); 12] = [
            (ops::neg, |x| -x),
            (ops::abs, f64::abs),
            (ops::sign, |x| f64::from(x > 0.0) - f64::from(x < 0.0)),
            (ops::sqrt, f64::sqrt),
            (ops::exp, f64::exp),
            (ops::log, f64::ln),
            (ops::sin, f64::sin),
            (ops::tanh, f64::tanh),
            (ops::relu, |x| x.max(0.0)),
            (ops::sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
            (ops::softplus, |x| x.exp().ln_1p()),
            (ops::silu, |x| x / (1.0 + (-x).exp())),
        ];
        cases
            .into_iter()
            .for_each(|(op, plain)| check(&device, op(&device, &x.tensor), &[3, 37], |at| plain(x.at(at))));
    }
}

#[test]
fn functions_of_two_elements_broadcast_in_every_signed_type() {
    let device = device();
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64, DType::I8, DType::I16, DType::I32, DType::I64] {
        let (a, b, shape) = (known(&device, dtype, &[2, 1, 19]), known(&device, dtype, &[5, 1]), [2, 5, 19]);
        let cases: [(Binary<'_>, Pairwise); 11] = [
            (ops::add, |a, b| a + b),
            (ops::sub, |a, b| a - b),
            (ops::mul, |a, b| a * b),
            (ops::minimum, f64::min),
            (ops::maximum, f64::max),
            (ops::equal, |a, b| f64::from(a == b)),
            (ops::not_equal, |a, b| f64::from(a != b)),
            (ops::less, |a, b| f64::from(a < b)),
            (ops::less_or_equal, |a, b| f64::from(a <= b)),
            (ops::greater, |a, b| f64::from(a > b)),
            (ops::greater_or_equal, |a, b| f64::from(a >= b)),
        ];
        cases.into_iter().for_each(|(op, plain)| {
            check(&device, op(&device, &a.tensor, &b.tensor), &shape, |at| plain(a.at(at), b.at(at)))
        });

        let (less, nonzero) =
            (ops::less(&device, &a.tensor, &b.tensor).unwrap(), ops::cast(&device, &a.tensor, DType::Bool).unwrap());
        check(&device, ops::choose(&device, &less, &a.tensor, &b.tensor), &shape, |at| a.at(at).min(b.at(at)));
        check(&device, ops::xor(&device, &less, &nonzero), &shape, |at| {
            f64::from((a.at(at) < b.at(at)) != (a.at(at) != 0.0))
        });
        check(&device, ops::not(&device, &less), &shape, |at| f64::from(a.at(at) >= b.at(at)));
    }
}

#[test]
fn products() {
    let device = device();
    for dtype in [DType::F32, DType::F64, DType::I32] {
        for (left, right, shape) in [
            (&[7, 13][..], &[13, 5][..], &[7, 5][..]),
            (&[3, 8, 20], &[20, 70], &[3, 8, 70]),
            (&[3, 8, 20], &[3, 20, 2], &[3, 8, 2]),
            (&[2, 1, 4, 9], &[3, 9, 17], &[2, 3, 4, 17]),
        ] {
            let (a, b) = (known(&device, dtype, left), known(&device, dtype, right));
            check(&device, ops::matmul(&device, &a.tensor, &b.tensor), shape, |at| {
                let (batch, &[row, column]) = at.split_last_chunk().unwrap();
                (0..left[left.len() - 1])
                    .map(|k| a.at(&[batch, &[row, k]].concat()) * b.at(&[batch, &[k, column]].concat()))
                    .sum()
            });
        }
        let (vector, other, matrix) =
            (known(&device, dtype, &[13]), known(&device, dtype, &[4]), known(&device, dtype, &[13, 5]));
        let product = ops::matmul(&device, &vector.tensor, &matrix.tensor);
        check(&device, product, &[5], |at| (0..13).map(|k| vector.at(&[k]) * matrix.at(&[k, at[0]])).sum());
        check(&device, ops::outer(&device, &vector.tensor, &other.tensor), &[13, 4], |at| {
            vector.at(&at[..1]) * other.at(at)
        });
    }
}

#[test]
fn reductions_and_softmax() {
    let device = device();
    for x in [DType::F32, DType::F64].map(|dtype| known(&device, dtype, &[3, 20, 33])) {
        let cases: [(Reduce<'_>, Reduce<'_>, Pairwise, f64); 4] = [
            (ops::sum, ops::sum_keepdim, |a, b| a + b, 1.0),
            (ops::mean, ops::mean_keepdim, |a, b| a + b, 99.0),
            (ops::max, ops::max_keepdim, f64::max, 1.0),
            (ops::min, ops::min_keepdim, f64::min, 1.0),
        ];
        for (op, keeping, combine, divisor) in cases {
            let total =
                |at: &[usize]| (0..99).map(|index| x.at(&[index / 33, at[0], index % 33])).reduce(combine).unwrap();
            check(&device, op(&device, &x.tensor, &[2, 0]), &[20], |at| total(at) / divisor);
            check(&device, keeping(&device, &x.tensor, &[2, 0]), &[1, 20, 1], |at| total(&at[1..]) / divisor);
        }
        let log = |at: &[usize]| x.at(at) - (0..20).map(|other| x.at(&[at[0], other, at[2]]).exp()).sum::<f64>().ln();
        check(&device, ops::log_softmax(&device, &x.tensor, 1), &[3, 20, 33], log);
        check(&device, ops::softmax(&device, &x.tensor, 1), &[3, 20, 33], |at| log(at).exp());
    }
}

#[test]
fn layer_norm() -> Result<()> {
    let device = device();
    for dtype in [DType::F32, DType::F64] {
        let [x, scale, shift] = [&[3, 5, 37][..], &[37], &[5, 37]].map(|shape| known(&device, dtype, shape));
        let unit = |value: f64, row: Vec<f64>| {
            let mean = row.iter().sum::<f64>() / row.len() as f64;
            let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / row.len() as f64;
            (value - mean) / (variance + 0.25).sqrt()
        };
        let norm = |axis| ops::layer_norm(&device, &x.tensor, axis, &scale.tensor, &shift.tensor, 0.25);
        check(&device, norm(2), &[3, 5, 37], |at| {
            unit(x.at(at), (0..37).map(|k| x.at(&[at[0], at[1], k])).collect()) * scale.at(at) + shift.at(at)
        });
        check(&device, norm(1), &[3, 5, 37], |at| {
            unit(x.at(at), (0..185).map(|k| x.at(&[at[0], k / 37, k % 37])).collect()) * scale.at(at) + shift.at(at)
        });
        // The scale and the shift are views into the middle of their tensor.
        let [part, next] = [3..8, 9..14].map(|range| scale.tensor.view().slice(0, range, 1).unwrap());
        let strided = x.tensor.view().slice(2, 1.., 9)?.transpose(&[2, 0, 1])?;
        check(&device, ops::layer_norm(&device, strided, 2, part, next, 0.25), &[4, 3, 5], |at| {
            let row: Vec<_> = (0..5).map(|k| x.at(&[at[1], k, 1 + 9 * at[0]])).collect();
            unit(row[at[2]], row) * scale.at(&[3 + at[2]]) + scale.at(&[9 + at[2]])
        });
        check(&device, ops::layer_norm(&device, &scale.tensor, 0, 2, -1.5, 0.25), &[37], |at| {
            unit(scale.at(at), scale.values.clone()) * 2.0 - 1.5
        });
        for shape in [[0, 4], [4, 0]] {
            let empty = known(&device, dtype, &shape).tensor;
            check(&device, ops::layer_norm(&device, &empty, 1, 1, 0, 1e-5), &shape, |_| f64::NAN);
        }
    }
    let [x, half, whole] = [DType::F32, DType::F16, DType::I32].map(|dtype| known(&device, dtype, &[2, 2]));
    check(&device, ops::layer_norm(&device, &half.tensor, 1, 3, &half.tensor, 0.0), &[2, 2], |at| {
        3.0 * (half.at(at) - half.at(&[at[0], 1 - at[1]])).signum() + half.at(at)
    });
    let (x, wide) = (&x.tensor, x.tensor.view().reshape(&[4])?);
    for (result, message) in [
        (ops::layer_norm(&device, x, 2, 1, 0, 0.1), "a tensor of rank 2 has no axis 2"),
        (ops::layer_norm(&device, &whole.tensor, 1, 1, 0, 0.1), "expected floats, but got int32"),
        (ops::layer_norm(&device, x, 1, &half.tensor, 0, 0.1), "expected a scale of float32, but got float16"),
        (ops::layer_norm(&device, x, 1, 1, wide, 0.1), "an axis of size 4 cannot be broadcast to size 2"),
        (ops::layer_norm(&device, x, 1, 1, 0, -1.0), "expected a finite epsilon of 0 or more, but got -1.0"),
    ] {
        refused(result, &format!("layer_norm: {message}"));
    }
    Ok(())
}

#[test]
fn windows() {
    let device = device();
    let (x, weights) = (known(&device, DType::F32, &[2, 6, 9, 8]), known(&device, DType::F32, &[4, 3, 3, 2]));
    let window = Window::default().strides(&[2, 1]).dilations(&[1, 2]).padding(&[1, 0], &[1, 1]).groups(2);
    // The taps of an output pixel that lie inside the image: (tap row, tap column, value).
    let taps = |at: &[usize], channel: usize| -> Vec<_> {
        let positions =
            (0..6).map(|tap| (tap / 2, tap % 2, (2 * at[2] + tap / 2).wrapping_sub(1), at[3] + 2 * (tap % 2)));
        positions
            .filter(|&(.., y, x)| y < 9 && x < 8)
            .map(|(i, j, row, column)| (i, j, x.at(&[at[0], channel, row, column])))
            .collect()
    };
    check(&device, ops::conv(&device, &x.tensor, &weights.tensor, &window), &[2, 4, 5, 7], |at| {
        let channel = |in_group: usize| {
            taps(at, at[1] / 2 * 3 + in_group)
                .iter()
                .map(|&(i, j, x)| x * weights.at(&[at[1], in_group, i, j]))
                .sum::<f64>()
        };
        (0..3).map(channel).sum()
    });
    let inside = |at: &[usize]| taps(at, at[1]).into_iter().map(|tap| tap.2);
    check(&device, ops::max_pool(&device, &x.tensor, &[3, 2], &window), &[2, 6, 5, 7], |at| {
        inside(at).fold(f64::MIN, f64::max)
    });
    check(&device, ops::mean_pool(&device, &x.tensor, &[3, 2], &window), &[2, 6, 5, 7], |at| {
        inside(at).sum::<f64>() / inside(at).len() as f64
    });
    check(&device, ops::lrn(&device, &x.tensor, 4, 0.1, 0.75, 2.0), &[2, 6, 9, 8], |at| {
        let squares: f64 =
            (at[1].saturating_sub(1)..6.min(at[1] + 3)).map(|near| x.at(&[at[0], near, at[2], at[3]]).powi(2)).sum();
        x.at(at) / (2.0 + 0.1 * squares / 4.0).powf(0.75)
    });
}

#[test]
fn dropout_depends_only_on_its_seed() {
    let device = device();
    let ones = SharedTensor::from_slice(&device, &[1.0f32; 40_000], &[200, 200]).unwrap();
    let run = |device: &Device, rate, seed| values(device, &ops::dropout(device, &ones, rate, seed).unwrap());
    let dropped = run(&device, 0.75, 1);
    assert!(dropped.iter().all(|&value| value == 0.0 || value == 4.0));
    assert!((dropped.iter().sum::<f64>() / 40_000.0 - 1.0).abs() < 0.03);
    assert!(
        dropped == run(&Device::builder("cpu").threads(1).open().unwrap(), 0.75, 1) && dropped != run(&device, 0.75, 2)
    );
    assert!(run(&device, 0.0, 1) == [1.0; 40_000]);
}

#[test]
fn blas_routines() -> Result<()> {
    let device = device();
    for dtype in [DType::F32, DType::F64] {
        let (x, b, before) =
            (known(&device, dtype, &[7, 13]), known(&device, dtype, &[5, 13]), known(&device, dtype, &[7, 5]));
        let squares: f64 = x.values.iter().map(|value| value * value).sum();
        check(&device, blas::asum(&device, &x.tensor), &[], |_| x.values.iter().map(|value| value.abs()).sum());
        check(&device, blas::dot(&device, &x.tensor, &x.tensor), &[], |_| squares);
        check(&device, blas::nrm2(&device, &x.tensor), &[], |_| squares.sqrt());

        let (mut y, mut other) = (SharedTensor::new(dtype, &[7, 13]), SharedTensor::new(dtype, &[7, 13]));
        blas::copy(&device, &x.tensor, &mut y)?;
        blas::scal(&device, -3.0, &mut y)?;
        blas::axpy(&device, 0.5, &x.tensor, &mut y)?;
        blas::swap(&mut y, &mut other)?;
        check(&device, Ok(other), &[7, 13], |at| -2.5 * x.at(at));
        assert_eq!(blas::scal(&device, 2.0, &mut y).unwrap_err().kind(), ErrorKind::Uninitialized);

        let product = |at: &[usize]| (0..13).map(|k| x.at(&[at[0], k]) * b.at(&[at[1], k])).sum::<f64>();
        for (beta, mut c) in [(0.0, SharedTensor::new(dtype, &[7, 5])), (-2.0, known(&device, dtype, &[7, 5]).tensor)] {
            blas::gemm(&device, 0.5, &x.tensor, b.tensor.view().transpose(&[1, 0])?, beta, &mut c)?;
            check(&device, Ok(c), &[7, 5], |at| 0.5 * product(at) + beta * before.at(at));
        }
    }
    for (scale, count) in [(1e30f32, 2), (1e-30, 2), (0.0, 2), (1.0, 0)] {
        let norm =
            blas::nrm2(&device, &SharedTensor::from_slice(&device, &[3.0 * scale, 4.0 * scale][..count], &[count])?)?;
        assert!((values(&device, &norm)[0] - 2.5 * count as f64 * f64::from(scale)).abs() <= 1e-5 * f64::from(scale));
    }
    Ok(())
}

#[test]
fn bad_arguments_are_named() {
    let device = device();
    let (x, whole) = (known(&device, DType::F32, &[2, 3]).tensor, known(&device, DType::I32, &[2]).tensor);
    let refusals = [
        (ops::add(&device, &x, &whole), "add: its inputs must have one type, but are float32 and int32"),
        (
            ops::add(&device, &x, x.view().transpose(&[1, 0]).unwrap()),
            "add: axes of size 3 and 2 cannot be broadcast together",
        ),
        (ops::matmul(&device, &x, &x), "matmul: cannot multiply a matrix of 3 columns by one of 2 rows"),
        (ops::exp(&device, &whole), "exp: Exp is not defined on int32"),
        (ops::sum(&device, &x, &[2]), "sum: a tensor of rank 2 has no axis 2"),
        (ops::transpose(&device, &x, &[0, 0]), "transpose: [0, 0] is not an order of 2 axes"),
        (ops::reshape(&device, &x, &[7]), "reshape: cannot reshape [2, 3] to [7]"),
        (
            ops::max_pool(&device, &x, &[2], &Window::default()),
            "max_pool: a 1-D window needs an input of rank 3, not 2",
        ),
        (ops::dropout(&device, &x, 1.0, 0), "dropout: expected a rate from 0 to below 1, but got 1"),
    ];
    for (result, message) in refusals {
        refused(result, message);
    }
}

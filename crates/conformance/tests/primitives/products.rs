//! Matmuls and convolutions of every kind of weight on a GPU, on seeded random cases whose sizes reach each tile, the
//! GEMV and split K.

use fastrand::Rng;
use tenstow_core::primitive::{Activation, BlockQuant, Epilogue, IntegerGemm, Lhs, Primitive, Window, WindowAxis};
use tenstow_core::{DType, Device, Layout, Operand, Packing, Scalar};

use crate::harness::{SMALL, case_count, gpus, pick};
use crate::launches::{Stored, launch};

/// A dense operand.
#[derive(Clone)]
struct Values {
    dtype: DType,
    shape: Vec<usize>,
    values: Vec<f64>,
}

impl Values {
    /// Any bytes, or eighths from -1 to 1, whose sums and products are exact.
    fn random(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Self {
        let value = |_| match dtype {
            DType::U8 => f64::from(rng.u8(..)),
            DType::I8 => f64::from(rng.i8(..)),
            _ => f64::from(rng.i8(-8..=8)) / 8.0,
        };
        Self { dtype, shape: shape.into(), values: (0..shape.iter().product::<usize>()).map(value).collect() }
    }

    /// The element of a matrix, which repeats along an axis of one.
    fn at(&self, row: usize, column: usize) -> f64 {
        self.values[row % self.shape[0] * self.shape[1] + column % self.shape[1]]
    }

    fn bytes(&self, values: impl Iterator<Item = f64>) -> Vec<u8> {
        let mut bytes = Vec::new();
        values.for_each(|value| Scalar::Float(value).write(self.dtype, &mut bytes));
        bytes
    }

    fn dense(&self) -> Stored {
        let operand = Operand::strided(self.dtype, Layout::dense(&self.shape));
        Stored { operand, bytes: self.bytes(self.values.iter().copied()) }
    }

    fn scattered(&self, rng: &mut Rng) -> Stored {
        Stored::of_bytes(rng, self.dtype, &self.shape, &self.dense().bytes)
    }

    fn packed(&self, packing: Packing) -> Stored {
        let Packing::Panels { width, batch_axes, .. } = packing else { return self.dense() };
        let (batch, columns) = (self.shape[..batch_axes].iter().product::<usize>(), self.shape[self.shape.len() - 1]);
        let (rows, panels) = (self.values.len() / batch / columns, columns.div_ceil(width));
        let value = |at: usize| {
            let (panel, row) = (at / width / rows, at / width % rows);
            let column = panel % panels * width + at % width;
            if column < columns { self.values[(panel / panels * rows + row) * columns + column] } else { 0.0 }
        };
        let bytes = self.bytes((0..batch * panels * rows * width).map(value));
        Stored { operand: Operand { packing, ..self.dense().operand }, bytes }
    }
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Float(DType, Lhs),
    Blocks(BlockQuant),
    Integer { scales: usize },
}

/// A convolution of `[images, size, size, groups * channels]` with a square window. A matmul is the same with one tap.
#[derive(Clone, Copy, Debug)]
struct Sizes {
    images: usize,
    size: usize,
    groups: usize,
    channels: usize,
    features: usize,
    /// The window along each axis and its padding, if this is a convolution.
    window: Option<(WindowAxis, usize)>,
}

impl Sizes {
    fn random(rng: &mut Rng, is_conv: bool) -> Self {
        let budget = if SMALL.as_deref().is_some_and(|name| name != "cuda") { 60_000 } else { 40_000_000 };
        loop {
            let axis =
                WindowAxis { size: pick(rng, &[1, 2, 3, 3]), stride: rng.usize(1..3), dilation: rng.usize(1..3) };
            let sizes = Self {
                images: pick(rng, &[1, 1, 2, 3]),
                size: pick(rng, &[1, 1, 1, 2, 3, 7, 12, 45, 90]),
                groups: if is_conv { pick(rng, &[1, 1, 2]) } else { 1 },
                channels: pick(rng, &[3, 16, 37, 64, 192, 576, 1001, 9216]),
                features: pick(rng, &[1, 5, 24, 64, 130, 700, 9001]),
                window: is_conv.then(|| (axis, rng.usize(..axis.size))),
            };
            let (WindowAxis { size, dilation, .. }, padding) = sizes.axis();
            let depth = sizes.groups * size * size * sizes.channels;
            if sizes.size + 2 * padding > (size - 1) * dilation
                && (sizes.images * sizes.size.pow(2)).max(12) * depth.max(20) * sizes.features.max(12) <= budget
            {
                return sizes;
            }
        }
    }

    fn axis(self) -> (WindowAxis, usize) {
        self.window.unwrap_or((WindowAxis { size: 1, stride: 1, dilation: 1 }, 0))
    }

    fn outputs(self) -> usize {
        let (WindowAxis { size, stride, dilation }, padding) = self.axis();
        (self.size + 2 * padding - (size - 1) * dilation - 1) / stride + 1
    }

    /// The input pixel under each tap of an output pixel, unless that is padding.
    fn taps(self, pixel: usize) -> impl Iterator<Item = Option<usize>> {
        let ((WindowAxis { size, stride, dilation }, padding), outputs) = (self.axis(), self.outputs());
        let along = move |output: usize, tap: usize| {
            (output % outputs * stride + tap * dilation).checked_sub(padding).filter(|&at| at < self.size)
        };
        let image = pixel / outputs / outputs * self.size;
        (0..size * size)
            .map(move |tap| Some((image + along(pixel / outputs, tap / size)?) * self.size + along(pixel, tap % size)?))
    }
}

fn check(devices: &[(String, Device)], seed: u64) {
    use DType::{BF16, F16, F32, I8, I32, U8};
    let rng = &mut Rng::with_seed(seed);
    let bits = pick(rng, &[4, 4, 8, 2]);
    let kind = match seed % 4 {
        0 => Kind::Float(F32, Lhs::Exact),
        1 => Kind::Float(pick(rng, &[F16, BF16]), pick(rng, &[Lhs::Exact, Lhs::Half])),
        2 => Kind::Blocks(BlockQuant { bits, rows: pick(rng, &[4, 16, 24, 32, 32, 128, 9216]), int8_lhs: false }),
        _ => Kind::Integer { scales: rng.usize(..3) },
    };
    let is_conv = !matches!(kind, Kind::Blocks(_)) && rng.bool();
    let sizes @ Sizes { images, size, groups, channels, features, window } = Sizes::random(rng, is_conv);
    let activation = rng.bool().then_some(Activation::Clamp(-3.0, f32::INFINITY));
    let mut epilogue = Epilogue { bias: rng.bool(), residual: rng.bool(), activation };
    let window = window.map(|(axis, _)| Window { axes: vec![axis; 2] });
    let (primitive, [lhs_type, rhs_type, out_type], per_byte) = match (kind, window) {
        (Kind::Float(dtype, lhs), None) => (Primitive::MatMul(epilogue, lhs), [F32, dtype, F32], 1),
        (Kind::Float(dtype, lhs), Some(window)) => (Primitive::Conv(window, epilogue, lhs), [F32, dtype, F32], 1),
        (Kind::Blocks(blocks), _) => {
            let dtype = if bits == 8 { pick(rng, &[U8, I8]) } else { U8 };
            (Primitive::BlockQuantMatMul(blocks, epilogue), [F32, dtype, F32], 8 / bits)
        }
        (Kind::Integer { scales }, window) => {
            epilogue = if scales == 0 { Epilogue::default() } else { epilogue };
            let types = [pick(rng, &[U8, I8]), pick(rng, &[U8, I8]), if scales == 0 { I32 } else { F32 }];
            (Primitive::IntegerGemm(IntegerGemm { window, scales, epilogue, ..IntegerGemm::default() }), types, 1)
        }
    };

    let (taps, width) = (sizes.axis().0.size, groups * features);
    let lhs = Values::random(rng, lhs_type, &[images, size, size, groups * channels]);
    let rhs_shape = if is_conv {
        vec![groups, taps, taps, channels, features]
    } else {
        vec![channels.div_ceil(per_byte), features]
    };
    let (rhs, out_shape) =
        (Values::random(rng, rhs_type, &rhs_shape), [images, sizes.outputs(), sizes.outputs(), width]);
    let (bias, residual) = (Values::random(rng, F32, &[width]), Values::random(rng, F32, &out_shape));
    let mut varying = |dtype, rows: usize| {
        let shape = if rng.u8(..3) == 0 { [1, 1] } else { [rows, features] };
        Values::random(rng, dtype, &shape)
    };
    let parameters = match kind {
        Kind::Float(..) => Vec::new(),
        Kind::Blocks(BlockQuant { rows, .. }) => {
            let (count, zeros) = (channels.div_ceil(rows), [rhs_type, F32][seed as usize / 4 % 2]);
            let zero_rows = if zeros == F32 { count } else { count.div_ceil(per_byte) };
            vec![varying([F32, F16][seed as usize / 8 % 2], count), varying(zeros, zero_rows)]
        }
        Kind::Integer { scales } => {
            let zeros =
                [Values { shape: vec![1, 1], values: vec![lhs.values[0]], ..lhs.clone() }, varying(rhs_type, groups)];
            zeros.into_iter().chain((0..scales).map(|_| varying(F32, groups))).collect()
        }
    };

    // Value `index` of those that a byte holds.
    let unpacked = |byte: f64, index: usize| match per_byte {
        1 => byte,
        _ => f64::from(byte as u8 >> (index % per_byte * bits) & ((1 << bits) - 1)),
    };
    let weight = |group: usize, k: usize, column: usize| {
        let stored = rhs.values[(group * taps * taps * channels + k / per_byte) * features + column];
        match (kind, &parameters[..]) {
            (Kind::Blocks(BlockQuant { rows, .. }), [scales, zeros]) => {
                let zero = match zeros.dtype {
                    F32 => zeros.at(k / rows, column),
                    _ => unpacked(zeros.at(k / rows / per_byte, column), k / rows),
                };
                (unpacked(stored, k) - zero) * scales.at(k / rows, column)
            }
            (Kind::Integer { .. }, [_, zeros, scales @ ..]) => {
                (stored - zeros.at(group, column)) * scales.iter().map(|scale| scale.at(group, column)).product::<f64>()
            }
            _ => stored,
        }
    };
    let lhs_zero = if matches!(kind, Kind::Integer { .. }) { lhs.values[0] } else { 0.0 };
    // An element, and the sum of the sizes of its terms.
    let expected = |at: usize| {
        let (group, column, mut sum, mut size) = (at % width / features, at % features, 0.0, 1.0);
        for (tap, pixel) in sizes.taps(at / width).enumerate().filter_map(|(tap, pixel)| Some((tap, pixel?))) {
            for (channel, x) in lhs.values[(pixel * groups + group) * channels..][..channels].iter().enumerate() {
                let term = (x - lhs_zero) * weight(group, tap * channels + channel, column);
                (sum, size) = (sum + term, size + term.abs());
            }
        }
        sum += f64::from(epilogue.bias) * bias.values[at % width] + f64::from(epilogue.residual) * residual.values[at];
        (if epilogue.activation.is_some() { sum.max(-3.0) } else { sum }, size)
    };
    let count = residual.values.len();
    let samples = (0..60).map(|_| rng.usize(..count)).chain([0, count - 1]);
    let wanted: Vec<_> = samples.map(|at| (at, expected(at))).collect();

    let is_constant = !matches!(rhs_type, F32 | U8 | I8) || matches!(kind, Kind::Blocks(_)) || rng.u8(..3) > 0;
    let left = if is_conv || rng.u8(..4) > 0 { lhs.dense() } else { lhs.scattered(rng) };
    let right = if is_conv || is_constant { rhs.dense() } else { rhs.scattered(rng) };
    let output =
        Stored { bytes: vec![0x7F; 4 * count], operand: Operand::strided(out_type, Layout::dense(&out_shape)) };
    let dims = vec![sizes.axis().1 as i64; if is_conv { 4 } else { 0 }];
    for (name, device) in devices {
        let packed =
            |position, of: &Values| of.packed(device.backend().packing(&primitive, position, of.dtype, &of.shape));
        let mut inputs = vec![left.clone(), if is_constant { packed(1, &rhs) } else { right.clone() }];
        inputs
            .extend(epilogue.bias.then(|| bias.dense()).into_iter().chain(epilogue.residual.then(|| residual.dense())));
        for each in &parameters {
            let is_packed = matches!(kind, Kind::Blocks(_)) && !each.shape.contains(&1);
            inputs.push(if is_packed { packed(inputs.len(), each) } else { each.dense() });
        }
        let context = format!("on {name}, seed {seed}: {primitive:?} {sizes:?}");
        let got = launch(device, (&primitive, &dims), &inputs, &output, false).expect(&context).bytes;
        assert!(got.chunks(4).all(|element| element != [0x7F; 4]), "an element is not written {context}");
        for &(at, (want, size)) in &wanted {
            let got = Scalar::read(out_type, &got[4 * at..][..4]).as_f64();
            let tolerance = if out_type == I32 { 0.0 } else { 1e-6 * size };
            assert!((got - want).abs() <= tolerance, "{got} is not {want} at {at} {context}");
        }
    }
}

#[test]
fn random_cases_on_a_gpu() {
    let devices = gpus();
    // Each case compiles a kernel, so the devices take them in turn.
    for seed in 0..case_count(if SMALL.is_some() { 24 } else { 40 }) {
        let turn = seed as usize / 4 % devices.len().max(1);
        check(devices.get(turn..=turn).unwrap_or_default(), seed);
    }
}

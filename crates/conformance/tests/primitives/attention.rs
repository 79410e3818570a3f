//! Attention with every kind of mask and of key, on seeded random cases, against the plain formula.

use fastrand::Rng;
use tenstow_core::primitive::{Masking, Primitive};
use tenstow_core::{DType, Device, Layout, Scalar};

use crate::harness::{SMALL, case_count, cpus, gpus, pick};
use crate::launches::{Stored, launch};

/// What a GPU's kernel is compiled for.
#[derive(Clone, Copy, Debug)]
struct Variant {
    dtypes: [DType; 2],
    features: [usize; 2],
    /// Whether there are a bias, flags, offsets and lengths.
    operands: [bool; 4],
    softcap: f32,
}

impl Variant {
    fn random(rng: &mut Rng) -> Self {
        let mut dtypes = [pick(rng, &[DType::F32, DType::F16, DType::I8]); 2];
        let mut features = [pick(rng, &[1, 5, 8, 16, 16, 32, 36, 48, 64, 80, 112]); 2];
        if rng.u8(..4) == 0 {
            dtypes[1] = pick(rng, &[DType::F32, DType::F16, DType::I8]);
            features[0] = pick(rng, &[0, 3, 16, 24]);
        }
        Self {
            dtypes,
            features,
            operands: [(); 4].map(|()| rng.u8(..5) < 2),
            softcap: pick(rng, &[0.0, 0.0, 0.0, 1.5]),
        }
    }
}

/// The values of an operand `[batch, key heads, group, rows, columns]`, whose axes of one element are broadcast.
struct Values<T>(Layout, Vec<T>);

impl<T: Copy> Values<T> {
    /// Gives each axis of `shape` a chance of one in `rarity` to shrink to one element, or none if that is zero.
    fn new(
        rng: &mut Rng,
        shape: [usize; 5],
        rarity: [u8; 5],
        mut value: impl FnMut(&mut Rng, [usize; 2]) -> T,
    ) -> Self {
        let shape: [usize; 5] =
            std::array::from_fn(|axis| if rarity[axis] > 0 && rng.u8(..rarity[axis]) == 0 { 1 } else { shape[axis] });
        let values = (0..shape.iter().product()).map(|at: usize| value(rng, [at / shape[4] % shape[3], at % shape[4]]));
        Self(Layout::dense(&shape), values.collect())
    }

    fn position(&self, head: [usize; 3], row: usize) -> usize {
        let index = [head[0], head[1], head[2], row];
        (0..4).map(|axis| index[axis] % self.0.shape[axis] * self.0.strides[axis] as usize).sum()
    }

    fn row(&self, head: [usize; 3], row: usize) -> &[T] {
        &self.1[self.position(head, row)..][..self.0.shape[4]]
    }

    fn at(&self, head: [usize; 3], row: usize, column: usize) -> T {
        self.row(head, row)[column % self.0.shape[4]]
    }

    fn stored(&self, rng: &mut Rng, dtype: DType, scalar: impl Fn(T) -> Scalar) -> Stored {
        Stored::of(rng, dtype, &self.0.shape, self.1.iter().copied().map(scalar))
    }
}

/// Eighths from -1 to 1, whose products add up exactly.
fn eighths(rng: &mut Rng, _: [usize; 2]) -> f64 {
    f64::from(rng.i8(-8..=8)) / 8.0
}

/// Stores keys or values as rows of a KV cache.
fn kv_rows(rng: &mut Rng, rows: &Values<f64>, dtype: DType) -> Stored {
    if dtype != DType::I8 {
        return rows.stored(rng, dtype, Scalar::Float);
    }
    let (mut shape, mut bytes, features) = (rows.0.shape.clone(), Vec::new(), rows.0.shape[4]);
    for row in (0..shape[..4].iter().product()).map(|row: usize| &rows.1[row * features..][..features]) {
        let scale = if row.iter().any(|x| x.is_nan()) { f64::NAN } else { 1.0 / pick(rng, &[8.0, 16.0, 64.0]) };
        bytes.extend(row.iter().map(|x| ((x / scale) as i8).cast_unsigned()));
        bytes.extend((scale as f32).to_le_bytes());
    }
    shape[4] += size_of::<f32>();
    Stored::of_bytes(rng, dtype, &shape, &bytes)
}

struct Case {
    /// The output's.
    shape: [usize; 5],
    primitive: Primitive,
    dims: Vec<i64>,
    queries: Values<f64>,
    keys: Values<f64>,
    values: Values<f64>,
    bias: Option<Values<f64>>,
    flags: Option<Values<bool>>,
    offsets: Option<Values<i64>>,
    lengths: Option<Values<i64>>,
}

impl Case {
    /// A case that takes about `budget` multiplications at most.
    fn random(
        rng: &mut Rng,
        Variant { features: [depth, features], operands, softcap, .. }: Variant,
        budget: usize,
    ) -> Self {
        let [batch, key_heads, group, length, count] = loop {
            let choices = [&[1, 1, 2][..], &[1, 1, 3], &[1, 1, 2, 3, 4, 7], &[1, 1, 1, 2, 3, 5, 17, 40, 70, 150]];
            let [batch, key_heads, group, length] = choices.map(|choices| pick(rng, choices));
            let count = pick(rng, &[0, 1, 3, 16, 33, 70, 130, 200, 333, 700, 1500]);
            if batch * key_heads * group * length * (count + 16) * (depth + features + 30) <= budget {
                break [batch, key_heads, group, length, count];
            }
        };
        let of = |rows, columns| [batch, key_heads, group, rows, columns];
        let position = |rng: &mut Rng, usual: i64| match rng.u8(..12) {
            0 => pick(rng, &[i64::MIN, i64::MAX, -1, 0, 1 << 32]),
            1..=4 => rng.i64(-5..count as i64 + 5),
            _ => usual,
        };
        let (past, [has_bias, flags, offsets, lengths]) = (count as i64 - length as i64, operands);
        let masking = Masking {
            before: pick(rng, &[None, None, None, Some(0), Some(7), Some(100), Some(400), Some(usize::MAX)]),
            after: pick(rng, &[None, None, Some(0), Some(0), Some(0), Some(9), Some(usize::MAX)]),
            fill: pick(rng, &[f32::NEG_INFINITY, f32::NEG_INFINITY, f32::MIN, -1e9, -1e4, -150.0, -2.0]),
            replaces: rng.bool(),
            flags,
            offsets,
            lengths,
        };
        // The largest scale lets hidden scores outweigh a mild fill.
        let scale = pick(rng, &[0.25, 0.25, 1.0, -0.5, 64.0]);
        let edge = rng.usize(..=count);
        let (low, mode) = (pick(rng, &[f64::NEG_INFINITY, f32::MIN.into(), 0.0, 300.0]), rng.u8(..4));
        let is_cut = move |[row, key]: [usize; 2]| [key < edge, key >= edge, key > edge + row, false][mode as usize];
        let noise = pick(rng, &[0, 0, 4]);
        let bias = |rng: &mut Rng, at| if is_cut(at) { low } else { eighths(rng, at) * f64::from(noise) };
        let flag = |rng: &mut Rng, at| !is_cut(at) && rng.u8(..16) >= noise;
        let mut case = Self {
            shape: of(length, features),
            primitive: Primitive::Attention { scale, zero_nan_rows: rng.bool(), softcap, masking, allows_bf16: false },
            dims: (!offsets && rng.u8(..5) > 0).then(|| position(rng, past)).into_iter().collect(),
            queries: Values::new(rng, of(length, depth), [9, 9, 9, 20, 0], eighths),
            keys: Values::new(rng, [batch, key_heads, 1, count, depth], [9, 9, 0, 30, 0], eighths),
            values: Values::new(rng, [batch, key_heads, 1, count, features], [9, 9, 0, 0, 0], eighths),
            bias: has_bias.then(|| Values::new(rng, of(length, count), [3, 2, 2, 2, 15], bias)),
            flags: flags.then(|| Values::new(rng, of(length, count), [3, 2, 2, 2, 15], flag)),
            offsets: offsets.then(|| Values::new(rng, of(1, 1), [3, 2, 1, 0, 0], |rng, _| position(rng, past))),
            lengths: lengths.then(|| Values::new(rng, of(1, 1), [3, 2, 2, 0, 0], |rng, _| position(rng, edge as i64))),
        };
        case.spoil_unused_rows();
        case
    }

    fn heads(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [batch, key_heads, group, ..] = self.shape;
        (0..batch * key_heads * group)
            .map(move |head| [head / group / key_heads, head / group % key_heads, head % group])
    }

    fn length(&self, head: [usize; 3]) -> usize {
        let count = self.values.0.shape[3];
        self.lengths.as_ref().map_or(count, |lengths| lengths.at(head, 0, 0).clamp(0, count as i64) as usize)
    }

    /// Puts NaN in the keys and values that are past the length of every head that has them.
    fn spoil_unused_rows(&mut self) {
        let lengths: Vec<_> = self.heads().map(|head| (head, self.length(head))).collect();
        for rows in [&mut self.keys, &mut self.values] {
            let mut spoilt = vec![f64::NAN; rows.1.len()];
            for &(head, length) in &lengths {
                for key in 0..length {
                    spoilt[rows.position(head, key)..][..rows.0.shape[4]].copy_from_slice(rows.row(head, key));
                }
            }
            rows.1 = spoilt;
        }
    }

    /// One row of the output. Sums with a bias or a fill are rounded to `f32`, in which a large one absorbs the score.
    fn expected(&self, head: [usize; 3], query: usize) -> Vec<f64> {
        let Primitive::Attention { scale, zero_nan_rows, softcap, masking, .. } = self.primitive else {
            unreachable!()
        };
        let offset = self.offsets.as_ref().map_or(self.dims.first().copied().unwrap_or(0), |all| all.at(head, 0, 0));
        let (asked, softcap) = (self.queries.row(head, query), f64::from(softcap));
        let score = |key: usize| {
            let score = asked.iter().zip(self.keys.row(head, key)).map(|(a, b)| a * b).sum::<f64>() * f64::from(scale);
            let score = if softcap > 0.0 { softcap * (score / softcap).tanh() } else { score };
            let score = (score + self.bias.as_ref().map_or(0.0, |bias| bias.at(head, query, key))) as f32;
            let ahead = key as i128 - (query as i128 + i128::from(offset));
            let is_seen = masking.before.is_none_or(|before| -ahead <= before as i128)
                && masking.after.is_none_or(|after| ahead <= after as i128)
                && self.flags.as_ref().is_none_or(|flags| flags.at(head, query, key));
            let hidden = if masking.replaces { masking.fill } else { score + masking.fill };
            f64::from(if is_seen { score } else { hidden })
        };
        let scores: Vec<f64> = (0..self.length(head)).map(score).collect();
        let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let (sum, mut totals) = (scores.iter().map(|score| (score - max).exp()).sum::<f64>(), vec![0.0; self.shape[4]]);
        for (key, score) in scores.iter().enumerate().filter(|_| !(sum.is_nan() && zero_nan_rows)) {
            let weight = (score - max).exp() / sum;
            totals.iter_mut().zip(self.values.row(head, key)).for_each(|(total, value)| *total += weight * value);
        }
        totals
    }

    fn inputs(&self, rng: &mut Rng, [key_type, value_type]: [DType; 2]) -> Vec<Stored> {
        let queries = self.queries.stored(rng, DType::F32, Scalar::Float);
        let mut inputs = vec![queries, kv_rows(rng, &self.keys, key_type), kv_rows(rng, &self.values, value_type)];
        inputs.extend(self.bias.as_ref().map(|bias| bias.stored(rng, DType::F32, Scalar::Float)));
        inputs.extend(self.flags.as_ref().map(|flags| flags.stored(rng, DType::Bool, |flag| Scalar::Int(flag.into()))));
        for positions in self.offsets.iter().chain(&self.lengths) {
            inputs.push(positions.stored(rng, DType::I64, |position| Scalar::Int(position.into())));
        }
        inputs
    }
}

fn check(devices: &[(String, Device)], seed: u64, variant: Variant, budget: usize) {
    let rng = &mut Rng::with_seed(seed);
    let case = &Case::random(rng, variant, budget);
    let (inputs, output) = (case.inputs(rng, variant.dtypes), Stored::blank(rng, DType::F32, &case.shape));
    let rows = case.heads().flat_map(|head| (0..case.shape[3]).map(move |query| case.expected(head, query)));
    let wanted: Vec<f64> = rows.flatten().collect();
    // A capped score is not exact, so it may round either way when a fill or a bias is added.
    let tolerance = if matches!(case.primitive, Primitive::Attention { softcap: 0.0, .. }) { 1e-5 } else { 1e-3 };
    for (name, device) in devices {
        let got = launch(device, (&case.primitive, &case.dims), &inputs, &output, false).unwrap().dense();
        for (index, (got, &want)) in got.chunks(size_of::<f32>()).zip(&wanted).enumerate() {
            let got = Scalar::read(DType::F32, got).as_f64();
            assert!(
                (got - want).abs() <= tolerance || got.is_nan() && want.is_nan(),
                "{got} is not {want} at {index} of {:?} on {name}, seed {seed}: {:?} {:?} {variant:?}",
                case.shape,
                case.primitive,
                case.dims,
            );
        }
    }
}

#[test]
fn random_cases_on_each_instruction_set() {
    let devices = [1, 2, 7].map(cpus);
    for seed in (0..case_count(300)).filter(|_| SMALL.is_none()) {
        let budget = if seed % 8 == 0 { 6_000_000 } else { 500_000 };
        check(&devices[seed as usize % devices.len()], seed, Variant::random(&mut Rng::with_seed(!seed)), budget);
    }
}

#[test]
fn random_cases_on_a_gpu() {
    use DType::{F16, F32, I8};
    // Each variant takes seconds to compile, so a few go through many cases.
    let variants = [
        Variant { dtypes: [F16, F16], features: [8, 8], operands: [false, false, false, false], softcap: 0.0 },
        Variant { dtypes: [I8, I8], features: [5, 14], operands: [true, true, true, true], softcap: 1.5 },
        Variant { dtypes: [F32, I8], features: [16, 70], operands: [false, true, false, true], softcap: 0.0 },
    ];
    let (devices, (count, budget)) = (gpus(), if SMALL.is_some() { (8, 60_000) } else { (60, 400_000) });
    for (index, variant) in (0..).zip(variants) {
        for (seed, device) in (index * count..(index + 1) * count).zip(devices.chunks(1).cycle()) {
            check(device, seed, variant, budget);
        }
    }
}

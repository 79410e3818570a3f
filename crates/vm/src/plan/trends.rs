//! Whether a program's memory grows with a size that depends on data.
//!
//! It usually does. But the size may be where a slice starts, what is padded up to a length, or what decides a branch. So
//! the program's storages and conditions are evaluated at some values below the size's bound.

use tenstow_ir::bytecode::{DataSize, DataSizeKind, Executable, Instruction};
use tenstow_ir::expr::Evaluator;

/// The range of a size is sampled at so many steps.
const STEPS: i64 = 16;
/// A storage may be larger by this much between two ends than at either, as padding to a multiple is. An arena has more
/// than that to spare.
const NEGLIGIBLE_BYTES: i128 = 4096;

/// What a plan must do about the values of a size below its bound.
#[derive(Default)]
pub(super) struct Trend {
    /// The lower values that may need more memory than the bound does.
    pub also: Vec<i64>,
    /// Whether the most memory may be needed at some other value still.
    pub is_unknown: bool,
}

impl Trend {
    /// The trend of `size` up to `high`, where the other symbols have the values of `sizes`.
    pub fn of(program: &Executable, sizes: &mut Evaluator, size: &DataSize, high: i64) -> Self {
        let (before, is_real) = (sizes.get(size.symbol), size.kind == DataSizeKind::Real);
        let mut sample = |value: i64| {
            // Zero itself is no step and no scale.
            let real = if value == 0 { 1e-3 } else { value as f64 };
            sizes.begin();
            sizes.set(size.symbol, if is_real { real.to_bits() as i64 } else { value });
            let sample = Sample::of(program, sizes);
            sizes.set(size.symbol, before);
            sample
        };
        let steps = (0..=STEPS).map(|step| (i128::from(high) * i128::from(step) / i128::from(STEPS)) as i64);
        let mut values: Vec<_> = steps.chain([high.signum()]).collect();
        values.sort_by_key(|value| value.unsigned_abs());
        values.dedup();
        let samples: Vec<_> = values.iter().map(|&value| sample(value)).collect();

        let (mut trend, highest) = (Self::default(), &samples[samples.len() - 1]);
        // Each way that the branches go is planned at the last value that sends them there.
        for (pair, ends) in
            samples.windows(2).zip(values.windows(2)).filter(|(pair, _)| pair[0].conditions != pair[1].conditions)
        {
            let [mut last, mut beyond] = [ends[0], ends[1]];
            while last.abs_diff(beyond) > 1 {
                let middle = last.midpoint(beyond);
                *(if sample(middle).conditions == pair[0].conditions { &mut last } else { &mut beyond }) = middle;
            }
            trend.also.push(last);
        }
        for (storage, &at_bound) in highest.bytes.iter().enumerate() {
            let (position, most) = samples
                .iter()
                .map(|sample| sample.bytes[storage])
                .enumerate()
                .rev()
                .max_by_key(|&(_, bytes)| bytes)
                .expect("there are samples");
            if most > at_bound + NEGLIGIBLE_BYTES {
                trend.also.push(values[position]);
                trend.is_unknown |= is_real || position > 1;
            }
        }
        trend.also.sort_unstable();
        trend.also.dedup();
        trend
    }
}

/// The bytes of every storage of a program, and which of its conditions hold.
struct Sample {
    bytes: Vec<i128>,
    conditions: Vec<bool>,
}

impl Sample {
    fn of(program: &Executable, sizes: &mut Evaluator) -> Self {
        let (mut bytes, mut conditions) = (Vec::new(), Vec::new());
        let mut value = |size| sizes.value(&program.expressions, size);
        for instruction in &program.code {
            match instruction {
                Instruction::AllocStorage { dtype, shape, .. } => {
                    let lengths = shape.iter().map(|&size| value(size).max(0));
                    bytes.push(lengths.fold(dtype.size() as i64, i64::saturating_mul).into());
                }
                &Instruction::If { condition, .. } => conditions.push(value(condition) != 0),
                _ => {}
            }
        }
        Self { bytes, conditions }
    }
}

//! A peephole optimiser for elementwise programs.

use tenstow_core::DType;
use tenstow_core::primitive::{Binary, Op, Step};

use crate::elementwise::cast::keeps_bits;

/// A cheaper way to do one step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Peephole {
    /// The step is done as it stands.
    None,
    /// The step has the values of the given earlier step.
    Same(usize),
    /// The step has the values of step `x`, raised to `low` and then lowered to `high`.
    Clamp { x: usize, low: f32, high: f32 },
    /// The step is skipped, because the other peepholes leave nothing that reads it.
    Unread,
}

/// Finds the peephole of each step.
pub fn find(steps: &[Step]) -> Vec<Peephole> {
    let bound = |step: usize| match steps[step].op {
        Op::Constant(value) => Some(value.as_f64() as f32).filter(|bound| !bound.is_nan()),
        _ => None,
    };
    let mut peepholes: Vec<Peephole> = Vec::with_capacity(steps.len());
    for step in steps {
        let peephole = match step.op {
            Op::Cast(from) if keeps_bits(steps[from].dtype, step.dtype) => Some(Peephole::Same(from)),
            _ if step.dtype != DType::F32 => None,
            Op::Binary(Binary::Max, x, low) => bound(low).map(|low| Peephole::Clamp { x, low, high: f32::INFINITY }),
            Op::Binary(Binary::Min, x, high) => bound(high).map(|high| match peepholes[x] {
                Peephole::Clamp { x, low, high: earlier } => Peephole::Clamp { x, low, high: high.min(earlier) },
                _ => Peephole::Clamp { x, low: f32::NEG_INFINITY, high },
            }),
            _ => None,
        };
        peepholes.push(peephole.unwrap_or(Peephole::None));
    }
    let mut is_read = vec![false; steps.len()];
    for (index, step) in steps.iter().enumerate().rev() {
        match (peepholes[index], step.op) {
            _ if !is_read[index] && index + 1 < steps.len() => peepholes[index] = Peephole::Unread,
            (Peephole::Same(a) | Peephole::Clamp { x: a, .. }, _) | (_, Op::Cast(a) | Op::Unary(_, a)) => {
                is_read[a] = true
            }
            (_, Op::Binary(_, a, b)) => (is_read[a], is_read[b]) = (true, true),
            (_, Op::Select(condition, a, b)) => (is_read[condition], is_read[a], is_read[b]) = (true, true, true),
            (_, Op::Input(_) | Op::Constant(_)) => {}
        }
    }
    peepholes
}

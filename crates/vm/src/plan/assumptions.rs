//! Plans through sizes that depend on data, which a dry run takes at their bounds.
//!
//! Where a [lower value](super::trends) may need more, a size is taken at that too, and the plan is that of the worst corner.

use tenstow_core::index::IndexVec;
use tenstow_core::{ErrorKind, Result, WithContext, ensure, error, text};
use tenstow_ir::bytecode::{DataSizeId, DataSizeKind, Executable};
use tenstow_ir::expr::Evaluator;

use super::trends::Trend;
use crate::exec::Seen;

/// A plan that would have to try more corners than this is no upper bound.
const MAX_CORNERS: usize = 256;

/// The bounds that the user gives.
#[derive(Clone)]
pub(crate) struct Assumptions(IndexVec<DataSizeId, Option<i64>>);

impl Assumptions {
    pub fn new(program: &Executable, given: &[(&str, i64)]) -> Result<Self> {
        let mut bounds: IndexVec<DataSizeId, _> = vec![None; program.data_sizes.len()].into();
        let listed = || program.data_sizes.iter_enumerated().filter(|(_, size)| size.kind != DataSizeKind::Trips);
        for &(name, bound) in given {
            let (id, size) = listed().find(|(_, size)| size.name == name).ok_or_else(|| {
                let names = text::brief_list(listed().map(|(_, size)| format!("'{}'", size.name)));
                let known = if names.is_empty() { "it has none".into() } else { format!("it has {names}") };
                error!(InvalidInput, "the model has no size '{name}' that depends on data; {known}")
            })?;
            let may_be_negative = matches!(size.kind, DataSizeKind::Integer | DataSizeKind::Real);
            ensure!(bound >= 0 || may_be_negative, InvalidInput, "size '{name}' cannot be {bound}");
            ensure!(bounds[id].replace(bound).is_none(), InvalidInput, "size '{name}' was assumed twice");
        }
        Ok(Self(bounds))
    }

    /// The values that a run has seen, as bounds.
    pub fn seen(seen: &IndexVec<DataSizeId, Seen>) -> Self {
        Self(seen.iter().map(|seen| seen.value).collect())
    }

    /// Calls `run` for each corner that the program can reach, and returns the results of those that it accepts. Says too
    /// whether the worst of them is an upper bound.
    pub fn each_corner<T>(
        &self,
        program: &Executable,
        mut run: impl FnMut(&mut Corner<'_>) -> Result<T>,
    ) -> Result<(Vec<T>, bool)> {
        let (mut waiting, mut results, mut refusal) = (vec![Vec::<(DataSizeId, i64)>::new()], Vec::new(), None);
        let (mut has_highest, mut is_bound) = (false, true);
        for _ in 0..MAX_CORNERS {
            let Some(lowered) = waiting.pop() else { break };
            let mut corner =
                Corner { assumptions: self, lowered, taken: Vec::new(), sizes: None, has_changing_loop: false };
            let outcome = run(&mut corner);
            let Corner { lowered, taken, mut sizes, has_changing_loop, .. } = corner;
            let later =
                taken.iter().rev().take_while(|taken| Some(taken.size) != lowered.last().map(|&(size, _)| size));
            for &Taken { size, value, times } in later {
                let Some(sizes) = &mut sizes else { break };
                let Trend { also, is_unknown } = Trend::of(program, sizes, &program.data_sizes[size], value);
                // A corner has one value for all iterations, but a mixture could take a loop's state further.
                is_bound &= !is_unknown && (also.is_empty() || times == 1 || !has_changing_loop);
                waiting.extend(also.into_iter().map(|lower| [&lowered[..], &[(size, lower)]].concat()));
            }
            match outcome {
                Ok(result) => {
                    has_highest |= lowered.iter().all(|&(size, _)| program.data_sizes[size].kind == DataSizeKind::Flag);
                    results.push(result);
                }
                // No run gets through a corner that the model's checks refuse.
                Err(error) if error.kind() == ErrorKind::InvalidInput && !taken.is_empty() => {
                    let values = taken
                        .iter()
                        .rev()
                        .map(|taken| format!("{}={}", program.data_sizes[taken.size].name, taken.value));
                    refusal
                        .get_or_insert_with(|| Err(error).context(|| format!("assuming {}", text::brief_list(values))));
                }
                Err(error) => return Err(error),
            }
        }
        refusal.filter(|_| !has_highest).unwrap_or(Ok((results, is_bound && waiting.is_empty())))
    }
}

/// A size that a dry run has met, with its highest value and how often it was read.
struct Taken {
    size: DataSizeId,
    value: i64,
    times: usize,
}

/// The values that one dry run gives the sizes that it cannot know.
pub(crate) struct Corner<'a> {
    assumptions: &'a Assumptions,
    /// The sizes that are taken below their bounds, in the order in which the run meets them.
    lowered: Vec<(DataSizeId, i64)>,
    taken: Vec<Taken>,
    /// The symbols as the run left them.
    pub sizes: Option<Evaluator>,
    /// Whether the state of a loop has changed its shape.
    pub has_changing_loop: bool,
}

impl Corner<'_> {
    /// The most that a size can be, given the `bound` that the model sets.
    pub fn highest(&self, size: DataSizeId, bound: Option<i64>) -> Option<i64> {
        bound.into_iter().chain(self.assumptions.0[size]).min()
    }

    /// The value that the run gives a size, unless nothing bounds it.
    pub fn take(&mut self, size: DataSizeId, bound: Option<i64>) -> Option<i64> {
        let highest = self.highest(size, bound)?;
        let value = self.lowered.iter().find(|(lowered, _)| *lowered == size).map_or(highest, |&(_, value)| value);
        match self.taken.iter_mut().find(|taken| taken.size == size) {
            Some(taken) => (taken.value, taken.times) = (taken.value.max(value), taken.times + 1),
            None => self.taken.push(Taken { size, value, times: 1 }),
        }
        Some(value)
    }
}

//! Plans through sizes that depend on data, which a dry run takes at their bounds.
//!
//! Memory grows with a count, but any other size may as well be where a slice starts, or which way a branch goes. So each
//! of those is also taken at zero, and the plan is that of the worst corner.

use tenstow_core::index::IndexVec;
use tenstow_core::{ErrorKind, Result, WithContext, ensure, error, text};
use tenstow_ir::bytecode::{DataSizeId, DataSizeKind, Executable};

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

    /// Calls `run` for each corner that the program can reach, and returns the results of those that it accepts. Says too
    /// whether that was all of them.
    pub fn each_corner<T>(
        &self,
        program: &Executable,
        mut run: impl FnMut(&mut Corner<'_>) -> Result<T>,
    ) -> Result<(Vec<T>, bool)> {
        let (mut waiting, mut results, mut refusal) = (vec![Vec::<DataSizeId>::new()], Vec::new(), None);
        let mut has_highest = false;
        for _ in 0..MAX_CORNERS {
            let Some(zeros) = waiting.pop() else { break };
            let mut corner = Corner { assumptions: self, zeros, taken: Vec::new() };
            let outcome = run(&mut corner);
            let Corner { zeros, taken, .. } = corner;
            let later = taken.iter().rev().take_while(|(id, _)| Some(id) != zeros.last());
            let has_two_ends =
                |&&(id, value): &&(DataSizeId, i64)| value != 0 && program.data_sizes[id].kind.has_two_ends();
            waiting.extend(later.filter(has_two_ends).map(|&(id, _)| [&zeros[..], &[id]].concat()));
            match outcome {
                Ok(result) => {
                    has_highest |= zeros.iter().all(|&id| program.data_sizes[id].kind == DataSizeKind::Flag);
                    results.push(result);
                }
                // No run gets through a corner that the model's checks refuse.
                Err(error) if error.kind() == ErrorKind::InvalidInput && !taken.is_empty() => {
                    let values =
                        taken.iter().rev().map(|&(id, value)| format!("{}={value}", program.data_sizes[id].name));
                    refusal
                        .get_or_insert_with(|| Err(error).context(|| format!("assuming {}", text::brief_list(values))));
                }
                Err(error) => return Err(error),
            }
        }
        refusal.filter(|_| !has_highest).unwrap_or(Ok((results, waiting.is_empty())))
    }
}

/// The values that one dry run gives the sizes that it cannot know.
pub(crate) struct Corner<'a> {
    assumptions: &'a Assumptions,
    /// The sizes that are taken at zero, in the order in which the run meets them.
    zeros: Vec<DataSizeId>,
    /// The sizes that the run has met, each with its first value.
    taken: Vec<(DataSizeId, i64)>,
}

impl Corner<'_> {
    /// The most that a size can be, given the `bound` that the model sets.
    pub fn highest(&self, size: DataSizeId, bound: Option<i64>) -> Option<i64> {
        bound.into_iter().chain(self.assumptions.0[size]).min()
    }

    /// The value that the run gives a size, unless nothing bounds it.
    pub fn take(&mut self, size: DataSizeId, bound: Option<i64>) -> Option<i64> {
        let value = if self.zeros.contains(&size) { 0 } else { self.highest(size, bound)? };
        if self.taken.iter().all(|&(id, _)| id != size) {
            self.taken.push((size, value));
        }
        Some(value)
    }
}

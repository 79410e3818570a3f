//! A choice between two computations, whose results may differ in shape.

use tenstow_core::{Result, ensure};
use tenstow_ir::dim::{Dim, Range};

use super::Builder;
use crate::graph::{BasicBlockId, BlockArgument, BufferId, Contents, Jump, Target, Tensor, View};

/// The most elements of a constant result that an arm copies each time that it runs.
const LARGEST_COPIED_CONSTANT: i64 = 1024;

/// The results of one arm of a branch, or of the branch. A loop's state has the same parts.
#[derive(Clone, Default)]
pub struct Arm {
    /// The tensors. Where the arms give ranks that differ, the result has the higher, with leading axes of size 1.
    pub tensors: Vec<Tensor>,
    /// Sizes that are not negative.
    pub sizes: Vec<Dim>,
}

/// An arm that has been built.
struct Built {
    arm: Arm,
    /// For each tensor, a buffer that the arm can give away.
    buffers: Vec<BufferId>,
    /// For each tensor, its elements if they are known as sizes.
    elements: Vec<Option<Vec<Dim>>>,
}

impl Builder<'_> {
    /// What `build` makes for `true` where `condition` is 1, and for `false` where it is 0. If it fails, nothing is
    /// added.
    pub fn branch(&mut self, condition: &Dim, mut build: impl FnMut(&mut Self, bool) -> Result<Arm>) -> Result<Arm> {
        let joined = self.attempt(|graph| {
            graph.terminate(Vec::new(), Vec::new(), Jump::If(condition.clone()));
            let first = graph.arm(condition, true, &mut build)?;
            let between = graph.terminate(Vec::new(), Vec::new(), Jump::Else);
            let second = graph.arm(condition, false, &mut build)?;
            graph.join([first, second], between).map(Some)
        });
        Ok(joined?.expect("a branch is made or fails"))
    }

    fn arm(
        &mut self,
        condition: &Dim,
        taken: bool,
        build: impl FnOnce(&mut Self, bool) -> Result<Arm>,
    ) -> Result<Built> {
        self.inside(|graph| {
            graph.equalities.learn_zero(&(condition - i64::from(taken)));
            let arm = build(graph, taken)?;
            let elements = arm.tensors.iter().map(|tensor| graph.known_elements(tensor)).collect::<Result<_>>()?;
            let buffers =
                arm.tensors.iter().map(|tensor| Ok(graph.exclusive(tensor)?.buffer)).collect::<Result<_>>()?;
            Ok(Built { arm, buffers, elements })
        })
    }

    /// Ends a branch, and merges the results of its arms. `between` is the last basic block of the first arm.
    fn join(&mut self, arms: [Built; 2], between: BasicBlockId) -> Result<Arm> {
        let counts = arms.each_ref().map(|built| built.arm.tensors.len());
        ensure!(counts[0] == counts[1], InvalidModel, "its branches have {} and {} results", counts[0], counts[1]);
        let (mut arguments, mut sizes) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
        let mut merge = |graph: &mut Self, [first, second]: [&[Dim]; 2], range: Range| -> Vec<Dim> {
            let either = |(a, b): (&Dim, &Dim)| {
                if a == b {
                    return a.clone();
                }
                let (index, symbol) = graph.symbol(range);
                sizes.iter_mut().zip([a, b]).for_each(|(sizes, size)| sizes.push((index, size.clone())));
                symbol
            };
            first.iter().zip(second).map(either).collect()
        };
        let sizes_of_arms = arms.each_ref().map(|built| &built.arm.sizes[..]);
        let mut joined = Arm { tensors: Vec::new(), sizes: merge(self, sizes_of_arms, Range::Size) };
        let mut tables = Vec::new();
        for index in 0..counts[0] {
            let [a, b] = arms.each_ref().map(|built| &built.arm.tensors[index]);
            ensure!(
                a.dtype == b.dtype,
                InvalidModel,
                "its branches give {} and {} as result {index}",
                a.dtype,
                b.dtype
            );
            let rank = a.rank().max(b.rank());
            let shapes = [a, b].map(|tensor| [&vec![Dim::ONE; rank - tensor.rank()], tensor.shape()].concat());
            let shape = merge(self, [&shapes[0], &shapes[1]], Range::Size);
            if let Some(first_len) = self.first_len_of_large_constants([a, b]) {
                let offset = merge(self, [&[Dim::ZERO], &[Dim::of(first_len)]], Range::Size).remove(0);
                let dense = View::dense(&shape);
                tables.push((index, [a, b], View::new(dense.shape, dense.strides, offset)));
                joined.tensors.push(a.clone());
                continue;
            }
            let variable = self.buffer(Contents::Computed, a.dtype, View::dense(&shape))?;
            for (arguments, built) in arguments.iter_mut().zip(&arms) {
                arguments.push(BlockArgument { from: built.buffers[index], to: Target::Variable(variable.buffer) });
            }
            if let [Some(first), Some(second)] = arms.each_ref().map(|built| &built.elements[index])
                && shapes[0] == shapes[1]
            {
                let elements =
                    merge(self, [first, second], if a.dtype.is_integer() { Range::Any } else { Range::of(a.dtype) });
                self.scope().known.insert(variable.buffer, elements);
            }
            joined.tensors.push(variable);
        }
        let ([first_arguments, second_arguments], [first_sizes, second_sizes]) = (arguments, sizes);
        let terminator = &mut self.graph.terminators[between];
        (terminator.arguments, terminator.sizes) = (first_arguments, first_sizes);
        self.terminate(second_arguments, second_sizes, Jump::EndIf);
        // A choice between two large constants, such as tables of rotary angles, is a view into both. No run copies either.
        for (index, constants, view) in tables {
            let flat = constants.map(|constant| constant.viewed(View::dense(&[constant.view.len()])));
            joined.tensors[index] = self.concat(&flat, 0)?.viewed(view);
        }
        Ok(joined)
    }

    /// The length of the first of two tensors, if both are dense constants and one is large.
    fn first_len_of_large_constants(&self, tensors: [&Tensor; 2]) -> Option<i64> {
        let len = |tensor: &Tensor| {
            let is_plain = self.graph.source(tensor).is_some() && tensor.view == View::dense(tensor.shape());
            tensor.view.len().fixed().filter(|_| is_plain)
        };
        let (first, second) = (len(tensors[0])?, len(tensors[1])?);
        (first.max(second) > LARGEST_COPIED_CONSTANT).then_some(first)
    }
}

//! The tables of an ensemble of decision trees.

use crate::DType;

/// The layout of the `uint32` tables that [`Routine::Trees`](super::Routine::Trees) reads. A float takes one word, or two
/// with the lower first.
///
/// | Table | Each row holds |
/// |---|---|
/// | Roots | The row of a tree's first node, and the most branches on a path through the tree |
/// | Nodes | A feature, the row of the first of two adjacent children, and two floats: the bounds |
/// | Votes | A score's column, and a float: the weight |
///
/// A branch leads to its second child if the feature lies within the bounds, and otherwise, NaN included, to its first.
/// Children come before their parents. A leaf is its own first child, and its upper bound is NaN. With one score, its lower
/// bound is its weight. With more, the bits of that bound are the row of its first vote.
pub struct TreeTables;

impl TreeTables {
    /// The bit that is added to the column of a leaf's last vote.
    pub const LAST_VOTE: u32 = 1 << 31;

    /// The words in a row of the roots, the nodes and the votes, for floats of type `dtype`.
    pub fn row_words(dtype: DType) -> [usize; 3] {
        let float = dtype.size() / size_of::<u32>();
        [2, 2 + 2 * float, 1 + float]
    }
}

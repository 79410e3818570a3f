//! The mask of an attention node, with its operands by name.

use tenstow_core::primitive::{Masking, Primitive};
use tenstow_ir::dim::Dim;

use super::{Node, Tensor};

/// The position of the first query among the keys.
#[derive(Clone, Debug, PartialEq)]
pub enum QueryOffset {
    /// One position for all sequences.
    Size(Dim),
    /// A position for each sequence, as `int64` `[.., 1, 1]`.
    Each(Tensor),
}

/// What attention adds to its scores `[.., L, S]`, and which of them it hides. The fields mean what those of
/// [`Masking`] do, and the tensors broadcast.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionMask {
    /// The numbers that are added to the scores.
    pub bias: Option<Tensor>,
    /// Whether each score counts.
    pub flags: Option<Tensor>,
    /// How many positions before its own a query sees.
    pub before: Option<usize>,
    /// How many positions after its own a query sees.
    pub after: Option<usize>,
    /// Where the queries are among the keys.
    pub offset: QueryOffset,
    /// How many keys exist in each sequence, as `int64` `[.., 1, 1]`.
    pub lengths: Option<Tensor>,
    /// The number that is added to a hidden score.
    pub fill: f32,
    /// Whether `fill` replaces a hidden score and its bias instead.
    pub replaces: bool,
}

impl Default for AttentionMask {
    /// Changes no score.
    fn default() -> Self {
        let (bias, flags, before, after, lengths, replaces) = Default::default();
        let (offset, fill) = (QueryOffset::Size(Dim::ZERO), f32::NEG_INFINITY);
        Self { bias, flags, before, after, offset, lengths, fill, replaces }
    }
}

impl AttentionMask {
    /// Whether a query's position decides which keys it sees.
    pub fn has_band(&self) -> bool {
        self.before.or(self.after).is_some()
    }

    /// The mask with `change` applied to each of its tensors, unless that fails.
    pub fn try_map<E>(self, mut change: impl FnMut(&Tensor) -> Result<Tensor, E>) -> Result<Self, E> {
        let mut mask = self;
        let offsets = if let QueryOffset::Each(offsets) = &mut mask.offset { Some(offsets) } else { None };
        for tensor in [mask.bias.as_mut(), mask.flags.as_mut(), offsets, mask.lengths.as_mut()].into_iter().flatten() {
            *tensor = change(tensor)?;
        }
        Ok(mask)
    }

    /// The mask of `node`, if that is attention.
    pub(crate) fn of(node: &Node) -> Option<Self> {
        let Primitive::Attention { masking, .. } = node.primitive else { return None };
        let (Masking { before, after, fill, replaces, .. }, at) = (masking, masking.inputs(node.inputs.len())?);
        let [bias, flags, offsets, lengths] =
            [at.bias, at.flags, at.offsets, at.lengths].map(|input| Some(node.inputs[input?].clone()));
        let shared = QueryOffset::Size(node.dims.first().cloned().unwrap_or_default());
        Some(Self {
            bias,
            flags,
            before,
            after,
            offset: offsets.map_or(shared, QueryOffset::Each),
            lengths,
            fill,
            replaces,
        })
    }

    /// The settings, the inputs after the values, and the dimension values of a node that has this mask.
    pub(crate) fn into_parts(self) -> (Masking, Vec<Tensor>, Vec<Dim>) {
        let has_band = self.has_band();
        let Self { bias, flags, before, after, offset, lengths, fill, replaces } = self;
        let (offsets, dims) = match offset {
            QueryOffset::Each(offsets) if has_band => (Some(offsets), Vec::new()),
            QueryOffset::Size(offset) if has_band && !offset.is(0) => (None, vec![offset]),
            _ => (None, Vec::new()),
        };
        let [has_flags, has_offsets, has_lengths] = [&flags, &offsets, &lengths].map(Option::is_some);
        let masking =
            Masking { before, after, flags: has_flags, offsets: has_offsets, lengths: has_lengths, fill, replaces };
        (masking, [bias, flags, offsets, lengths].into_iter().flatten().collect(), dims)
    }
}

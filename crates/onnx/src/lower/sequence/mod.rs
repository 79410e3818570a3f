//! Sequences of tensors, which are called its pieces. The compiled program sees only the tensors that hold them.
//!
//! A sequence stays a list or a [`Cut`] for as long as it can, since those cost a run nothing. Whatever depends on the
//! run in any other way makes it [`Packed`].

mod cut;
mod packed;

pub(crate) use cut::Cut;
pub(crate) use packed::{Packed, Pieces};
use tenstow_compiler::{Arm, Builder, Tensor};
use tenstow_core::{Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::shape_values::{SizeTable, Value};

/// The most parts of a [`Cut`] that are listed one by one.
const MAX_LISTED: i64 = 256;

/// An ONNX sequence of tensors.
#[derive(Clone)]
pub(crate) enum Sequence {
    /// A sequence of a fixed length.
    List(Vec<Value>),
    Cut(Cut),
    Packed(Packed),
}

impl Sequence {
    pub fn len(&self) -> Dim {
        match self {
            Self::List(values) => values.len().into(),
            Self::Cut(cut) => cut.len(),
            Self::Packed(packed) => packed.len().clone(),
        }
    }

    /// The pieces, if their number is fixed and they are at hand one by one.
    pub fn listed(&self) -> Option<Vec<Value>> {
        match self {
            Self::List(values) => Some(values.clone()),
            Self::Cut(cut) => {
                let len = cut.len().fixed().filter(|&len| len <= MAX_LISTED)?;
                (0..len).map(|index| cut.view(&Dim::of(index)).map(Value::Tensor)).collect()
            }
            Self::Packed(_) => None,
        }
    }

    /// What the pieces have in common, unless there are none or they differ in type or rank.
    pub fn pieces(&self, builder: &mut Builder<'_>) -> Option<Pieces> {
        match self {
            Self::List(values) => {
                let mut each = values.iter().map(Pieces::like);
                let first = each.next()?;
                each.try_fold(first, |all, piece| all.join(&piece, builder))
            }
            Self::Cut(cut) => Some(cut.pieces()),
            Self::Packed(packed) => Some(packed.pieces()),
        }
    }

    /// The sequence in its packed form. `pieces` must be true of it.
    pub fn pack(&self, sizes: &SizeTable, builder: &mut Builder<'_>, pieces: &Pieces) -> Result<Packed> {
        let packed = match self {
            Self::List(values) => {
                let tensors = tensors(sizes, builder, values)?;
                return Packed::of_list(builder, &tensors, pieces);
            }
            Self::Cut(cut) => cut.pack(builder)?,
            Self::Packed(packed) => packed.clone(),
        };
        Ok(packed.known_as(pieces))
    }

    /// The piece at `position`, which must exist.
    pub fn at(&self, sizes: &SizeTable, builder: &mut Builder<'_>, position: &Dim) -> Result<Value> {
        let piece = match (self, position.fixed()) {
            (Self::List(values), Some(position)) => return Ok(values[position as usize].clone()),
            (Self::List(values), None) => {
                self.require_pieces(builder)?;
                choose(sizes, builder, values, position)?
            }
            (Self::Cut(cut), _) => cut.part(builder, position)?,
            (Self::Packed(packed), _) => packed.at(builder, position)?,
        };
        Ok(Value::Tensor(builder.refresh(&piece)))
    }

    /// The sequence with `piece` at `position`, which is at most its length.
    pub fn insert(&self, sizes: &SizeTable, builder: &mut Builder<'_>, position: &Dim, piece: Value) -> Result<Self> {
        // An empty sequence has only one position.
        let fixed = position.fixed().or(self.len().is(0).then_some(0));
        if let Some((mut values, position)) = self.listed().zip(fixed) {
            values.insert(position as usize, piece);
            return Ok(Self::List(values));
        }
        let before = self.require_pieces(builder)?;
        let Some(pieces) = before.join(&Pieces::like(&piece), builder) else {
            let [types, ranks] = [
                [before.dtype, piece.dtype()].map(|dtype| dtype.to_string()),
                [before.sizes.len(), piece.shape().len()].map(|rank| rank.to_string()),
            ];
            bail!(
                Unsupported,
                "it adds {} of rank {} to {} of rank {}, but {ALIKE}",
                types[1],
                ranks[1],
                types[0],
                ranks[0]
            );
        };
        let piece = sizes.tensor(builder, &piece)?;
        self.pack(sizes, builder, &pieces)?.insert(builder, position, &piece).map(Self::Packed)
    }

    /// The sequence without the piece at `position`, which must exist.
    pub fn erase(&self, sizes: &SizeTable, builder: &mut Builder<'_>, position: &Dim) -> Result<Self> {
        if let Some((mut values, position)) = self.listed().zip(position.fixed()) {
            values.remove(position as usize);
            return Ok(Self::List(values));
        }
        let pieces = self.require_pieces(builder)?;
        self.pack(sizes, builder, &pieces)?.erase(builder, position).map(Self::Packed)
    }

    /// The pieces joined along the axis that `axis` picks among those of the result. It is a new one if `stacks`.
    pub fn concat(
        &self,
        sizes: &SizeTable,
        builder: &mut Builder<'_>,
        axis: impl FnOnce(usize) -> Result<usize>,
        stacks: bool,
    ) -> Result<Tensor> {
        let pieces = self.require_pieces(builder)?;
        let axis = axis(pieces.sizes.len() + usize::from(stacks))?;
        let stack = match self {
            Self::Cut(cut) if !stacks && cut.is_whole_along(axis) => return Ok(builder.refresh(cut.whole())),
            Self::Cut(cut) if cut.is_even() => cut.stacked(),
            _ if stacks || pieces.sizes[axis].is_some() => self.pack(sizes, builder, &pieces)?.stacked(builder)?,
            _ => return self.pack(sizes, builder, &pieces)?.concat(builder, axis),
        };
        let stack = builder.refresh(&stack.move_axis(0, axis));
        if stacks {
            return Ok(stack);
        }
        let mut shape = stack.shape().to_vec();
        shape[axis] = shape.remove(axis) * &shape[axis];
        builder.reshape(&stack, &shape)
    }

    fn require_pieces(&self, builder: &mut Builder<'_>) -> Result<Pieces> {
        ensure!(!matches!(self, Self::List(values) if values.is_empty()), InvalidModel, "its sequence is empty");
        let Some(pieces) = self.pieces(builder) else {
            bail!(Unsupported, "the tensors of its sequence differ in type or rank, but {ALIKE}")
        };
        Ok(pieces)
    }
}

const ALIKE: &str = "they must be alike in both where a position or a length depends on the run";

fn tensors(sizes: &SizeTable, builder: &mut Builder<'_>, values: &[Value]) -> Result<Vec<Tensor>> {
    values.iter().map(|value| sizes.tensor(builder, value).map(|tensor| builder.refresh(&tensor))).collect()
}

/// The one of `values` at `position`, found by a binary search of branches so that no other is copied.
fn choose(sizes: &SizeTable, builder: &mut Builder<'_>, values: &[Value], position: &Dim) -> Result<Tensor> {
    if let [only] = values {
        return sizes.tensor(builder, only);
    }
    let (first, second) = values.split_at(values.len() / 2);
    let chosen = builder.branch(&position.less_than(&first.len().into()), |builder, is_first| {
        let (half, start) = if is_first { (first, 0) } else { (second, first.len() as i64) };
        Ok(Arm { tensors: vec![choose(sizes, builder, half, &(position - start))?], sizes: Vec::new() })
    });
    Ok(chosen?.tensors.remove(0))
}

//! What a name in an ONNX graph stands for while the graph is lowered.
//!
//! Sequences and optional values exist only here. The compiled program sees just the tensors that they hold.

use tenstow_compiler::{Builder, SubByte, Tensor};
use tenstow_core::{Error, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::shape_values::{SizeTable, Value};

/// What a name in the graph stands for.
#[derive(Clone)]
pub(crate) enum Item {
    Value(Value),
    /// A tensor of 2-bit or 4-bit integers, each of which has a byte to itself.
    SubByte(Tensor, SubByte),
    Sequence(Sequence),
    /// An empty optional value, or an input that is left out.
    Nothing,
    /// A model output whose rank depends on a branch. Only the last `rank` axes of `tensor` belong to it.
    Padded {
        tensor: Tensor,
        rank: Dim,
    },
    /// A value that could not be lowered, which is an error only if it is used.
    Unusable(Error),
}

impl Item {
    /// A tensor whose true type is `sub_byte`, if that is given.
    pub fn typed(tensor: Tensor, sub_byte: Option<SubByte>) -> Self {
        match sub_byte {
            Some(kind) => Self::SubByte(tensor, kind),
            None => tensor.into(),
        }
    }
}

impl From<Tensor> for Item {
    fn from(tensor: Tensor) -> Self {
        Self::Value(Value::Tensor(tensor))
    }
}

/// An ONNX sequence of tensors.
#[derive(Clone)]
pub(crate) enum Sequence {
    /// A sequence of a fixed length.
    List(Vec<Value>),
    /// The parts of a tensor, whose number may differ from run to run.
    Cut(Cut),
    /// A sequence inside a loop's body: whatever earlier iterations have appended, followed by these values.
    Growing(Vec<Value>),
}

/// A tensor seen as consecutive parts along one axis.
#[derive(Clone)]
pub(crate) struct Cut {
    pub whole: Tensor,
    pub axis: usize,
    /// The size of each part but the last, or `None` for single slices that lose the axis.
    pub size: Option<Dim>,
}

impl Cut {
    pub fn len(&self) -> Dim {
        let whole = &self.whole.shape()[self.axis];
        self.size.as_ref().map_or(whole.clone(), |size| (whole + size - 1).floor_div(size))
    }

    pub fn part(&self, index: &Dim) -> Tensor {
        let Some(size) = &self.size else {
            return self.whole.narrow(self.axis, index, &Dim::ONE).remove_axis(self.axis);
        };
        let start = index * size;
        self.whole.narrow(self.axis, &start, &(&self.whole.shape()[self.axis] - &start).at_most(size))
    }
}

impl Sequence {
    /// The sequence of the slices of `whole` along its first axis.
    pub fn rows(whole: Tensor) -> Self {
        Self::Cut(Cut { whole, axis: 0, size: None })
    }

    /// Stacks the sequence's tensors along a new first axis.
    pub fn stacked(&self, sizes: &SizeTable, builder: &mut Builder<'_>) -> Result<Tensor> {
        match self {
            Self::Cut(Cut { whole, axis, size: None }) => Ok(whole.move_axis(*axis, 0)),
            Self::Cut(cut @ Cut { whole, axis, size: Some(size) }) => {
                builder.require_equal(
                    &whole.shape()[*axis],
                    &(cut.len() * size),
                    "{} elements are not {} in equal parts",
                )?;
                Ok(whole.split_axis(*axis, &cut.len(), size).move_axis(*axis, 0))
            }
            _ => {
                let rows: Vec<_> = self.tensors(sizes, builder)?.iter().map(|row| row.insert_axis(0)).collect();
                builder.concat(&rows, 0)
            }
        }
    }

    pub fn len(&self) -> Result<Dim> {
        if let Self::Cut(cut) = self { Ok(cut.len()) } else { Ok(self.values()?.len().into()) }
    }

    /// The values of a sequence of a fixed length. Any other sequence is refused.
    pub fn values(&self) -> Result<&[Value]> {
        let Self::List(values) = self else { bail!(Unsupported, "it needs a sequence of a fixed length") };
        Ok(values)
    }

    /// The tensors of a sequence of a fixed length, which must not be empty.
    pub fn tensors(&self, sizes: &SizeTable, builder: &mut Builder<'_>) -> Result<Vec<Tensor>> {
        ensure!(!self.values()?.is_empty(), Unsupported, "its sequence is empty");
        self.values()?.iter().map(|value| sizes.tensor(builder, value)).collect()
    }
}

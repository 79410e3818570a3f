//! What a name in an ONNX graph stands for while the graph is lowered.
//!
//! Sequences and optional values exist only here. The compiled program sees just the tensors that they hold.

use tenstow_compiler::Tensor;
use tenstow_core::{Encoding, Error};
use tenstow_ir::dim::Dim;

use super::sequence::Sequence;
use super::shape_values::Value;
use crate::file::tensors::SmallType;

/// What a name in the graph stands for.
#[derive(Clone)]
pub(crate) enum Item {
    Value(Value),
    /// A tensor of a small type, each of whose elements has a byte to itself.
    Small(Tensor, SmallType),
    Strings(Strings),
    /// The result of a `ZipMap`: a matrix, and the keys of its columns.
    Maps(Tensor, Encoding),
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
    /// A tensor whose true type is `small`, if that is given.
    pub fn typed(tensor: Tensor, small: Option<SmallType>) -> Self {
        match small {
            Some(kind) => Self::Small(tensor, kind),
            None => tensor.into(),
        }
    }
}

impl From<Tensor> for Item {
    fn from(tensor: Tensor) -> Self {
        Self::Value(Value::Tensor(tensor))
    }
}

/// A tensor of strings.
#[derive(Clone)]
pub(crate) struct Strings {
    /// The position of each in the model's table of strings.
    pub positions: Value,
    /// Whether some may come from an input. Those that the table lacks all have the position -1.
    pub are_given: bool,
}

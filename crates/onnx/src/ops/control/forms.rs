//! How items cross the edge of a branch or a loop: as tensors and sizes, in a form that suits every way of getting there.

use tenstow_compiler::{Arm, Builder};
use tenstow_core::Result;

use crate::lower::item::Item;
use crate::lower::sequence::{Packed, Pieces, Sequence};
use crate::lower::shape_values::{SizeTable, Value};

/// The kind and the rank of one item.
#[derive(Clone, PartialEq)]
enum Form {
    Tensor {
        rank: usize,
    },
    /// An output of the model, of any rank.
    Output,
    /// A sequence of a fixed length. It has `pieces` if it could be packed.
    List {
        ranks: Vec<usize>,
        pieces: Option<Pieces>,
    },
    Packed(Pieces),
    Nothing,
}

/// The forms of the results of a branch, or of the state of a loop.
#[derive(Clone)]
pub(super) struct Forms(Vec<Form>);

impl Form {
    fn join(&self, other: &Self, builder: &mut Builder<'_>) -> Option<Self> {
        let mut both = || self.pieces()?.join(other.pieces()?, builder);
        match (self, other) {
            (Self::List { ranks, .. }, Self::List { ranks: others, .. }) if ranks == others => {
                Some(Self::List { ranks: ranks.clone(), pieces: both() })
            }
            (Self::List { ranks, .. }, rest) | (rest, Self::List { ranks, .. }) if ranks.is_empty() => {
                rest.pieces().cloned().map(Self::Packed)
            }
            (Self::List { .. } | Self::Packed(_), _) => both().map(Self::Packed),
            _ => (self == other).then(|| self.clone()),
        }
    }

    fn pieces(&self) -> Option<&Pieces> {
        match self {
            Self::List { pieces, .. } => pieces.as_ref(),
            Self::Packed(pieces) => Some(pieces),
            _ => None,
        }
    }
}

impl Forms {
    /// The forms of `items`, in terms of the sizes that were known at the [point](Builder::now) `start`, unless tensors
    /// cannot carry them. `are_outputs` is true if they are the model's outputs, whose ranks need not be fixed.
    pub fn of(builder: &mut Builder<'_>, items: &[Item], start: usize, are_outputs: bool) -> Option<Self> {
        let form = |item: &Item| match item {
            Item::Value(_) if are_outputs => Some(Form::Output),
            Item::Padded { .. } => Some(Form::Output),
            Item::Value(value) => Some(Form::Tensor { rank: value.shape().len() }),
            Item::Sequence(sequence) => {
                let pieces = sequence.pieces(builder).map(|pieces| pieces.known_at(start));
                match sequence.listed() {
                    Some(values) => {
                        Some(Form::List { ranks: values.iter().map(|value| value.shape().len()).collect(), pieces })
                    }
                    None => pieces.map(Form::Packed),
                }
            }
            Item::Nothing => Some(Form::Nothing),
            _ => None,
        };
        items.iter().map(form).collect::<Option<_>>().map(Self)
    }

    /// The forms that suit both these items and `other`, if there are any.
    pub fn join(&self, other: &Self, builder: &mut Builder<'_>) -> Option<Self> {
        let joined = self.0.iter().zip(&other.0).map(|(a, b)| a.join(b, builder)).collect::<Option<_>>();
        joined.filter(|_| self.0.len() == other.0.len()).map(Self)
    }

    /// Whether items are flattened in the same way under these forms and under a join of them.
    pub fn flatten_like(&self, joined: &Self) -> bool {
        self.0.iter().zip(&joined.0).all(|(a, b)| a == b || matches!((a, b), (Form::List { .. }, Form::List { .. })))
    }

    /// The tensors and sizes that hold `items`, which these forms must suit.
    pub fn flatten(&self, sizes: &SizeTable, builder: &mut Builder<'_>, items: &[Item]) -> Result<Arm> {
        let mut arm = Arm::default();
        for (form, item) in self.0.iter().zip(items) {
            match (form, item) {
                (_, Item::Value(value)) => {
                    arm.tensors.push(sizes.tensor(builder, value)?);
                    arm.sizes.extend((*form == Form::Output).then(|| value.shape().len().into()));
                }
                (_, Item::Padded { tensor, rank }) => {
                    arm.tensors.push(tensor.clone());
                    arm.sizes.push(rank.clone());
                }
                (Form::Packed(pieces), Item::Sequence(sequence)) => {
                    sequence.pack(sizes, builder, pieces)?.flatten(&mut arm)
                }
                (_, Item::Sequence(sequence)) => {
                    for value in sequence.listed().expect("its form is a list") {
                        arm.tensors.push(sizes.tensor(builder, &value)?);
                    }
                }
                _ => {}
            }
        }
        Ok(arm)
    }

    /// Reverses [`Forms::flatten`].
    pub fn unflatten(&self, arm: Arm) -> Vec<Item> {
        let (mut tensors, mut sizes) = (arm.tensors.into_iter(), arm.sizes.into_iter());
        let mut tensor = || tensors.next().expect("each form has its tensors");
        let mut size = || sizes.next().expect("each form has its sizes");
        let item = |form: &Form| match form {
            Form::Tensor { .. } => tensor().into(),
            Form::Output => Item::Padded { tensor: tensor(), rank: size() },
            Form::List { ranks, .. } => {
                Item::Sequence(Sequence::List(ranks.iter().map(|_| Value::Tensor(tensor())).collect()))
            }
            Form::Packed(pieces) => Item::Sequence(Sequence::Packed(Packed::unflatten(pieces, &mut tensor, &mut size))),
            Form::Nothing => Item::Nothing,
        };
        self.0.iter().map(item).collect()
    }
}

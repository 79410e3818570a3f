//! Recurrent layers: RNN, GRU and LSTM.

/// The settings of [`Primitive::Recurrent`](super::Primitive::Recurrent).
///
/// With `T` steps, `D` directions, `B` sequences, `G` gates and `H` hidden units, the inputs are:
///
/// 1. The input of each gate `[T, D, B, G * H]`, already projected and with its bias.
/// 2. The recurrent weights `[D, G, H, H]`, each the RHS of a product with the hidden state. They may be half floats, and
///    have any strides.
/// 3. The first hidden state `[D, B, H]`, and for an LSTM the first cell state.
/// 4. The [vectors](RecurrentCell::vectors) `[D, V * H]`, if the cell has any.
/// 5. The `int32` lengths `[B]`, if there are any. At steps past its length a sequence keeps its state and gives zeros.
///
/// The outputs are the hidden state after each step `[T, D, B, H]`, and the last of each state `[D, B, H]`. All else is
/// `float32`, and elements along the last axis are adjacent in the first input and in the vectors.
#[derive(Clone, Debug, PartialEq)]
pub struct Recurrence {
    /// What one step computes.
    pub cell: RecurrentCell,
    /// For each direction, whether it starts at the last step.
    pub backwards: Vec<bool>,
    /// The activations: of the gates; for a GRU or an LSTM also of the candidate; for an LSTM also of the cell state.
    pub functions: Vec<GateFunction>,
    /// The bound on the size of each activation's argument, other than the cell state. It may be infinite.
    pub clip: f32,
    /// Whether the sequences have lengths of their own.
    pub lengths: bool,
}

/// One step of a [`Recurrence`], as ONNX defines it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecurrentCell {
    /// The hidden state is the only gate.
    Rnn,
    /// The gates are update, reset and candidate.
    Gru {
        /// Whether the reset gate scales the candidate's product, to which a bias is added first, or else its LHS.
        resets_last: bool,
    },
    /// The gates are input, output, forget and candidate.
    Lstm {
        /// Whether the first three gates see the cell state, each times a vector.
        peepholes: bool,
        /// Whether the forget gate is one less the input gate.
        coupled: bool,
    },
}

/// An activation of a [`Recurrence`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum GateFunction {
    Sigmoid,
    Tanh,
    Relu,
    /// `slope * x + offset`, clamped between 0 and 1.
    HardSigmoid {
        slope: f32,
        offset: f32,
    },
}

/// The positions of the optional inputs of a [`Recurrence`].
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct RecurrenceInputs {
    pub vectors: Option<usize>,
    pub lengths: Option<usize>,
    /// The number of all the inputs.
    pub count: usize,
}

impl RecurrentCell {
    /// The number of gates, the candidate included.
    pub fn gates(self) -> usize {
        match self {
            Self::Rnn => 1,
            Self::Gru { .. } => 3,
            Self::Lstm { .. } => 4,
        }
    }

    /// The number of activations.
    pub fn functions(self) -> usize {
        self.gates().max(2) - 1
    }

    /// The number of states: the hidden state, and for an LSTM the cell state too.
    #[inline]
    pub fn states(self) -> usize {
        1 + usize::from(matches!(self, Self::Lstm { .. }))
    }

    /// The number of vectors in each direction: an LSTM's peepholes, or the bias of a GRU that resets last.
    pub fn vectors(self) -> usize {
        match self {
            Self::Gru { resets_last: true } => 1,
            Self::Lstm { peepholes: true, .. } => 3,
            _ => 0,
        }
    }

    /// The rounds of products in a step, each of which needs all of the round before.
    pub fn rounds(self) -> usize {
        1 + usize::from(self == Self::Gru { resets_last: false })
    }
}

impl Recurrence {
    /// The position of the first hidden state among the inputs.
    pub const FIRST_STATE: usize = 2;

    /// Where the optional inputs are.
    pub fn inputs(&self) -> RecurrenceInputs {
        let mut count = Self::FIRST_STATE + self.cell.states();
        let [vectors, lengths] = [self.cell.vectors() > 0, self.lengths].map(|is_there| {
            count += usize::from(is_there);
            is_there.then_some(count - 1)
        });
        RecurrenceInputs { vectors, lengths, count }
    }
}

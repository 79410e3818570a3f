//! The few operations that reach a back end. Every operator of a model is lowered to these.

mod attention;
mod gguf;
mod launch;
mod overlap;
mod program;
mod quantized;
mod random;
mod recurrent;
mod routines;
mod signature;
mod trees;
mod views;

pub use attention::{KV_SCALE_BYTES, MASKED, MaskInputs, Masking, kv_features};
pub use gguf::{GgufBlock, GgufFormat, GgufScaling};
pub use launch::{Launch, MAX_OPERANDS, Operand, Packing};
pub use program::{Binary, Op, Program, Step, Unary};
pub use quantized::{BlockQuant, IntegerGemm, Quantization, Requantization, byte_range};
pub use random::RandomStream;
pub use recurrent::{GateFunction, Recurrence, RecurrenceInputs, RecurrentCell};
pub use routines::Routine;
pub use trees::TreeTables;
pub use views::{AttentionViews, BlendAxis, BlendViews, GatherViews, matmul_views};

use crate::{DType, Scalar};

/// An operation on strided operands.
///
/// Each primitive overwrites all of its output views and uses nothing that they held, so outputs are never initialised.
/// Inputs may have any strides unless a variant says otherwise, but only `Copy` and `Cumulative` take negative ones.
/// "Broadcast" is NumPy's rule, applied once shapes are known.
#[derive(Clone, Debug, PartialEq)]
pub enum Primitive {
    /// Runs a program on each element. Inputs broadcast to the output.
    Map(Program),
    /// Copies its input, broadcast, to its output.
    Copy,
    /// Writes the launch's dimension values to a dense output: as `int64`, or as the bits of `float64`.
    Dims,
    /// Writes 0, 1, 2 and so on, as `int64`, to a dense output.
    Iota,
    /// Writes the stream's next draw, `float32` numbers that are uniform between 0 and 1, to a dense output.
    Random(RandomStream),
    /// Reduces the last `axes` axes of the input; the output has the others.
    Reduce {
        /// How elements combine.
        op: Reduction,
        /// How many trailing axes go.
        axes: usize,
    },
    /// The running total along the last axis.
    Cumulative {
        /// How elements combine: by its [combiner](Reduction::combiner).
        op: Reduction,
        /// Whether each element is left out of its own total.
        exclusive: bool,
    },
    /// The `int64` positions `[.., K]` of the first `K` elements of `[.., N]` in sorted order. Equal elements keep their
    /// order, and NaN is the largest.
    Sort {
        /// Whether the largest comes first.
        descending: bool,
    },
    /// Picks slices of a table. The inputs are the table `[B.., K.., I..]` and `int64` or `int32` indices
    /// `[B.., J.., k]`, where each row of `k` indices addresses the axes `K..`; negative ones count from the end. The
    /// output is `[B.., J.., I..]`. An index out of range is an error.
    Gather {
        /// How many leading axes the table and the indices share.
        batch_axes: usize,
    },
    /// The reverse of `Gather`: its table, with the slices that its indices address updated from a third input
    /// `[B.., J.., I..]`. The table's batch axes may be longer than those of the indices.
    Scatter {
        /// How many leading axes the table and the indices share.
        batch_axes: usize,
        /// How an element and its updates combine, in their order. If they don't, any one update stays.
        combine: Option<Binary>,
    },
    /// Weighted sums of the rows of a `float32` or `uint8` table `[.., K, I]`, which `int32` indices and `float32` weights
    /// `[.., J, T]` give for each row of the `float32` output `[.., J, I]`. An index outside the table adds nothing.
    ///
    /// With a second pair of indices and weights, the table is `[.., K1, K2, I]` and the output `[.., J1, J2, I]`. Each
    /// pair of taps is then a term, with the product of their weights.
    Blend {
        /// Whether the largest term, or minus infinity, stands for the sum. The table is then `float32`.
        largest: bool,
    },
    /// `[.., M, K]` times `[.., K, N]`, with the leading axes broadcast; then the epilogue's inputs. The weights of
    /// a `float32` product, here and in `Conv`, may be half floats if they are packed.
    MatMul(Epilogue, Lhs),
    /// A `MatMul` of `float32` by a constant matrix that is quantised in blocks of rows.
    BlockQuantMatMul(BlockQuant, Epilogue),
    /// A `MatMul` or `Conv` of 8-bit integers less their zero points, summed exactly in `int32`.
    IntegerGemm(IntegerGemm),
    /// Convolves `[N, S.., G * C]` with weights `[G, K.., C, M]` into `[N, O.., G * M]`; then come the epilogue's
    /// inputs. Channels are adjacent in the input, and the weights are dense or packed.
    Conv(Window, Epilogue, Lhs),
    /// Convolves each channel of `[N, S.., C]` alone, with dense weights `[K.., C]`; otherwise as `Conv`.
    DepthwiseConv(Window, Epilogue, Option<Requantization>),
    /// Pools `[N, S.., C]` into `[N, O.., C]`. Channels are adjacent in the input.
    Pool(Window, Pooling, Option<Requantization>),
    /// Softmax along the last axis, whose elements are adjacent in the input.
    Softmax {
        /// Whether to take the logarithm of the result.
        log: bool,
    },
    /// Scales the last axis, whose elements are adjacent in the input, to unit variance.
    Normalize(Normalization),
    /// `softmax(Q K' * scale + bias) V`, from Q `[.., L, D]`, K `[.., S, D]`, V `[.., S, E]`, an optional bias
    /// `[.., L, S]`, and the [other operands](MaskInputs) of its masking. All axes but D and E broadcast, so the heads of
    /// a group share their keys and values along an axis; V gives S. K and V may be [rows of a KV cache](kv_features).
    Attention {
        /// The factor on the scores.
        scale: f32,
        /// Whether a row whose softmax is NaN, as when all of it is masked, gives zeros.
        zero_nan_rows: bool,
        /// If this is above zero, a scaled score becomes `softcap * tanh(score / softcap)` before the bias is added.
        softcap: f32,
        /// The scores that are hidden, after the bias has been added.
        masking: Masking,
        /// Whether a back end may round the factors of both products to `bfloat16`.
        allows_bf16: bool,
    },
    /// Makes the [rows of a KV cache](kv_features) `[.., S, R]` from past rows `[.., P, R]` of the same type, new
    /// `float32` rows `[.., L, D]`, and optional `int64` starts that broadcast to `[.., 1, 1]` and are otherwise P. The
    /// output has the past rows before its start, the new rows from there, and zeros in any others. A start that leaves
    /// the new rows no room is an error. The past rows may be the first P of the output, which then cost nothing.
    KvAppend,
    /// A recurrent layer over a whole sequence.
    Recurrent(Recurrence),
    /// A rare operation, which every device but the host declines.
    Host(Routine),
}

impl Primitive {
    /// A short name for listings and profiles.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Map(_) => "map",
            Self::Copy => "copy",
            Self::Dims => "dims",
            Self::Iota => "iota",
            Self::Reduce { .. } => "reduce",
            Self::Random(_) => "random",
            Self::Cumulative { .. } => "cumulative",
            Self::Sort { .. } => "sort",
            Self::Scatter { .. } => "scatter",
            Self::Blend { .. } => "blend",
            Self::Host(_) => "host",
            Self::Gather { .. } => "gather",
            Self::MatMul(..) => "matmul",
            Self::BlockQuantMatMul(..) => "blocked_matmul",
            Self::IntegerGemm(IntegerGemm { window: None, .. }) => "integer_matmul",
            Self::IntegerGemm(_) => "integer_conv",
            Self::Conv(..) => "conv",
            Self::DepthwiseConv(..) => "depthwise",
            Self::Pool(..) => "pool",
            Self::Softmax { .. } => "softmax",
            Self::Normalize(_) => "normalize",
            Self::Attention { .. } => "attention",
            Self::KvAppend => "kv_append",
            Self::Recurrent(_) => "recurrent",
        }
    }

    /// The most outputs that a launch of the primitive has.
    fn max_outputs(&self) -> usize {
        match self {
            Self::Host(Routine::LinearAttention) => 2,
            Self::Recurrent(recurrence) => 1 + recurrence.cell.states(),
            _ => 1,
        }
    }

    /// What the primitive asks of the layout of each output.
    pub fn output_rule(&self) -> OutputRule {
        match self {
            Self::Map(_) | Self::Copy | Self::Reduce { .. } | Self::Cumulative { .. } => OutputRule::Any,
            Self::Sort { .. } | Self::Scatter { .. } | Self::Blend { .. } => OutputRule::Any,
            Self::Gather { .. } | Self::Attention { .. } | Self::KvAppend => OutputRule::Any,
            Self::MatMul(..) | Self::Softmax { .. } | Self::Normalize(_) | Self::Recurrent(_) => {
                OutputRule::AdjacentRows
            }
            Self::BlockQuantMatMul(..) | Self::IntegerGemm(IntegerGemm { window: None, .. }) => {
                OutputRule::AdjacentRows
            }
            Self::IntegerGemm(_) => OutputRule::Matrix,
            Self::Conv(..) | Self::DepthwiseConv(..) | Self::Pool(..) => OutputRule::Matrix,
            Self::Dims | Self::Iota | Self::Random(_) | Self::Host(_) => OutputRule::Dense,
        }
    }

    /// Whether the first output may be the very view that input `index` is, or for `KvAppend` start with that view.
    pub fn may_overwrite(&self, index: usize) -> bool {
        match self {
            Self::Map(_) => true,
            Self::Softmax { .. } | Self::Normalize(_) | Self::Scatter { .. } | Self::KvAppend => index == 0,
            _ => self.epilogue().is_some_and(|epilogue| epilogue.residual_input() == Some(index)),
        }
    }

    /// The epilogue, for the primitives that have one.
    pub fn epilogue(&self) -> Option<Epilogue> {
        match *self {
            Self::MatMul(epilogue, _) | Self::Conv(_, epilogue, _) | Self::DepthwiseConv(_, epilogue, _) => {
                Some(epilogue)
            }
            Self::BlockQuantMatMul(_, epilogue) | Self::IntegerGemm(IntegerGemm { epilogue, .. }) => Some(epilogue),
            _ => None,
        }
    }

    /// How the results of a product or a window become bytes, if they do.
    pub fn output_quantization(&self) -> Option<Quantization> {
        match self {
            Self::IntegerGemm(settings) => settings.output,
            Self::DepthwiseConv(.., requantization) | Self::Pool(.., requantization) => {
                requantization.map(|each| each.output)
            }
            _ => None,
        }
    }

    /// Whether a range of the output's last axis takes only the same range of each input after the first, or all of an
    /// input whose last axis has size 1. For a convolution that holds with one group.
    pub fn splits_by_columns(&self) -> bool {
        self.epilogue().is_some() && !matches!(self, Self::DepthwiseConv(..))
    }

    /// Replaces the epilogue, if there is one.
    pub fn set_epilogue(&mut self, new: Epilogue) {
        if let Self::MatMul(epilogue, _)
        | Self::Conv(_, epilogue, _)
        | Self::DepthwiseConv(_, epilogue, _)
        | Self::BlockQuantMatMul(_, epilogue)
        | Self::IntegerGemm(IntegerGemm { epilogue, .. }) = self
        {
            *epilogue = new;
        }
    }
}

/// How much of the `float32` LHS of a product counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Lhs {
    /// Every bit.
    #[default]
    Exact,
    /// The model multiplies half floats, so where the weights are stored as those, a back end may round it to their type.
    Half,
}

impl Lhs {
    /// What counts of a factor that the model has as `dtype`.
    pub fn of(dtype: DType) -> Self {
        if dtype.is_half() { Self::Half } else { Self::Exact }
    }
}

/// What a primitive asks of the layout of its output, and of a residual.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputRule {
    /// Any strides will do.
    Any,
    /// Elements along the last axis are adjacent.
    AdjacentRows,
    /// Elements along the last axis are adjacent, and the other axes merge into one.
    Matrix,
    /// The layout is row-major with no gaps.
    Dense,
}

/// How [`Primitive::Reduce`] combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Reduction {
    Sum,
    /// The mean of no elements is 0.
    Mean,
    Product,
    Max,
    Min,
    /// The logarithm of the sum of the exponentials of floats.
    LogSumExp,
    /// The `int64` index of the first largest element.
    ArgMax,
    /// The `int64` index of the first smallest element.
    ArgMin,
    /// The sum of the absolute values of `float32`s.
    L1Norm,
    /// The root of the sum of the squares of `float32`s, even where those squares are out of range.
    L2Norm,
    /// The sum of the squares of `float32`s.
    SumOfSquares,
}

impl Reduction {
    /// Whether it sums the absolute values or the squares of the elements.
    pub fn sums_magnitudes(self) -> bool {
        matches!(self, Self::L1Norm | Self::L2Norm | Self::SumOfSquares)
    }

    /// The function that combines elements of `dtype`, and the value that it starts from.
    pub fn combiner(self, dtype: DType) -> (Binary, Scalar) {
        let bits = 8 * dtype.size() as u32;
        let (lowest, highest) = match dtype {
            DType::Bool => (Scalar::Int(0), Scalar::Int(1)),
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => (Scalar::Int(0), Scalar::Int((1 << bits) - 1)),
            dtype if dtype.is_float() => (f64::NEG_INFINITY.into(), f64::INFINITY.into()),
            _ => (Scalar::Int(-1 << (bits - 1)), Scalar::Int((1 << (bits - 1)) - 1)),
        };
        match self {
            Self::Sum | Self::Mean | Self::L1Norm | Self::L2Norm | Self::SumOfSquares => (Binary::Add, Scalar::Int(0)),
            Self::LogSumExp => (Binary::LogAddExp, lowest),
            Self::Product => (Binary::Mul, Scalar::Int(1)),
            Self::Max | Self::ArgMax => (Binary::Max, lowest),
            Self::Min | Self::ArgMin => (Binary::Min, highest),
        }
    }
}

/// What happens to a product while its tile is still in cache: `activation(product + bias + residual)`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Epilogue {
    /// Whether a dense vector as long as the output's last axis follows the two factors.
    pub bias: bool,
    /// Whether a tensor of the output's shape comes next.
    pub residual: bool,
    /// The function applied at the end.
    pub activation: Option<Activation>,
}

impl Epilogue {
    /// The bias's position among the inputs.
    pub fn bias_input(&self) -> Option<usize> {
        self.bias.then_some(2)
    }

    /// The position of the first input after the factors and those of the epilogue.
    pub fn next_input(&self) -> usize {
        2 + usize::from(self.bias) + usize::from(self.residual)
    }

    /// The residual's position among the inputs.
    pub fn residual_input(&self) -> Option<usize> {
        self.residual.then_some(2 + usize::from(self.bias))
    }
}

/// The last step of an [`Epilogue`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// Raises to the first bound, then lowers to the second. ReLU is `Clamp(0, inf)`.
    Clamp(f32, f32),
    /// Any function of one float.
    Unary(Unary),
}

/// How a window slides along each of up to three spatial axes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Window {
    /// One entry for each spatial axis. The padding, which may depend on the input's size, is in the launch's
    /// dimension values: first before each axis, then after each.
    pub axes: Vec<WindowAxis>,
}

/// A [`Window`] along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowAxis {
    /// The number of taps.
    pub size: usize,
    /// The distance between windows.
    pub stride: usize,
    /// The distance between taps.
    pub dilation: usize,
}

/// How [`Primitive::Pool`] combines a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// The largest element.
    Max,
    /// The mean of the elements that lie inside the input.
    Mean,
    /// The mean, with padding counted as zeros.
    MeanWithPadding,
}

/// The settings of [`Primitive::Normalize`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalization {
    /// Added to the variance.
    pub epsilon: f32,
    /// Whether the mean is subtracted first (layer norm) or not (RMS norm).
    pub center: bool,
    /// Whether a dense vector to multiply each row by follows the input.
    pub scale: bool,
    /// Whether a dense vector to add to each row comes last.
    pub shift: bool,
}

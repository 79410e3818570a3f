//! Elementwise programs.

use std::fmt;

use crate::{DType, Scalar};

/// A function of one element; the result has the element's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Unary {
    Neg,
    Abs,
    Sign,
    /// Negation, which is logical on booleans and bitwise on integers.
    Not,
    Floor,
    Ceil,
    /// Rounds to the nearest integer, and ties to the even one.
    Round,
    Sqrt,
    Exp,
    Log,
    /// `exp(x) - 1`, precise near zero.
    Expm1,
    /// `log(1 + x)`, precise near zero.
    Log1p,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Asinh,
    Acosh,
    Atanh,
    Erf,
    Sigmoid,
    Softplus,
    Gelu,
    /// GELU's approximation through tanh.
    GeluTanh,
    /// `x * sigmoid(x)`.
    Silu,
    HardSwish,
}

impl Unary {
    /// Whether the function is defined on elements of `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Neg | Self::Abs | Self::Sign => dtype != DType::Bool,
            Self::Not => !dtype.is_float(),
            _ => dtype.is_float(),
        }
    }
}

/// A function of two elements of one type.
///
/// Integers wrap on overflow, and dividing one by zero gives zero. `Min` and `Max` propagate NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// The quotient, which for integers is rounded towards zero.
    Div,
    /// The remainder with the sign of the dividend.
    Rem,
    /// The remainder with the sign of the divisor.
    Mod,
    Pow,
    Min,
    Max,
    /// `log(exp(a) + exp(b))`, without overflow.
    LogAddExp,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    Equal,
    Less,
    LessOrEqual,
}

impl Binary {
    /// Whether the result is a boolean rather than of the arguments' type.
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Equal | Self::Less | Self::LessOrEqual)
    }

    /// Whether the function is defined on elements of `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::And | Self::Or | Self::Xor => !dtype.is_float(),
            Self::LogAddExp => dtype.is_float(),
            Self::ShiftLeft | Self::ShiftRight => dtype.is_integer(),
            Self::Min | Self::Max | Self::Equal | Self::Less | Self::LessOrEqual => true,
            _ => dtype != DType::Bool,
        }
    }
}

/// What a [`Step`] computes. Arguments are the indices of earlier steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    /// The element of the input with this index.
    Input(usize),
    /// A fixed value.
    Constant(Scalar),
    /// The argument in the step's type.
    Cast(usize),
    /// A function of one argument.
    Unary(Unary, usize),
    /// A function of two arguments.
    Binary(Binary, usize, usize),
    /// The second argument where the first is true, else the third.
    Select(usize, usize, usize),
}

impl Op {
    /// The same operation on other steps.
    pub fn with_arguments(self, rename: impl Fn(usize) -> usize) -> Self {
        match self {
            Self::Input(_) | Self::Constant(_) => self,
            Self::Cast(a) => Self::Cast(rename(a)),
            Self::Unary(op, a) => Self::Unary(op, rename(a)),
            Self::Binary(op, a, b) => Self::Binary(op, rename(a), rename(b)),
            Self::Select(condition, a, b) => Self::Select(rename(condition), rename(a), rename(b)),
        }
    }
}

/// One value of a [`Program`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    /// The operation that computes the step's value.
    pub op: Op,
    /// The type of the step's value.
    pub dtype: DType,
}

/// Straight-line code for one element. The last step is the result.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Program {
    /// The steps, each using only earlier ones.
    pub steps: Vec<Step>,
}

impl Program {
    /// The most steps that a back end must handle.
    pub const MAX_STEPS: usize = 32;

    /// Appends a step and returns its index.
    pub fn push(&mut self, op: Op, dtype: DType) -> usize {
        self.steps.push(Step { op, dtype });
        self.steps.len() - 1
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, step) in self.steps.iter().enumerate() {
            write!(f, "{}${index}=", if index == 0 { "" } else { " " })?;
            match step.op {
                Op::Input(input) => write!(f, "in{input}"),
                Op::Constant(value) => write!(f, "{value}"),
                Op::Cast(a) => write!(f, "{}(${a})", step.dtype),
                Op::Unary(op, a) => write!(f, "{op:?}(${a})"),
                Op::Binary(op, a, b) => write!(f, "{op:?}(${a},${b})"),
                Op::Select(condition, a, b) => write!(f, "Select(${condition},${a},${b})"),
            }?;
        }
        Ok(())
    }
}

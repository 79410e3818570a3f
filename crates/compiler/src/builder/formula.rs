//! Elementwise arithmetic written with Rust's operators: `graph.eval((&x - &mean) / 2.0)`.

use std::collections::HashMap;
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};
use std::rc::Rc;

use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Result, Scalar};
use tenstow_ir::dim::Dim;

use super::Builder;
use crate::graph::Tensor;

/// An expression over tensors, numbers and sizes. A number or a size takes the type of what it meets.
///
/// Half floats are computed as `float32` and rounded at the end, so that no number is narrowed and no step overflows.
#[derive(Clone)]
pub struct Formula(Rc<Term>);

enum Term {
    Tensor(Tensor),
    Number(Scalar),
    Size(Dim),
    Cast(Formula, DType),
    Unary(Unary, Formula),
    Binary(Binary, Formula, Formula),
    Select(Formula, Formula, Formula),
}

impl Term {
    fn into_formula(self) -> Formula {
        Formula(Rc::new(self))
    }
}

impl Formula {
    /// The type of the formula's value, or `None` if it takes the type of what it meets.
    fn dtype(&self) -> Option<DType> {
        match &*self.0 {
            Term::Tensor(tensor) => Some(tensor.dtype),
            Term::Number(_) | Term::Size(_) => None,
            Term::Cast(_, dtype) => Some(*dtype),
            Term::Unary(_, x) => x.dtype(),
            Term::Binary(op, ..) if op.is_comparison() => Some(DType::Bool),
            Term::Binary(_, a, b) | Term::Select(_, a, b) => a.dtype().or_else(|| b.dtype()),
        }
    }
}

/// The functions that have no operator, for tensors and formulas alike.
pub trait Arithmetic {
    /// The value as a formula.
    fn formula(&self) -> Formula;

    /// A function of each element.
    fn apply(&self, op: Unary) -> Formula {
        Term::Unary(op, self.formula()).into_formula()
    }

    /// A function of each pair of elements.
    fn combine(&self, op: Binary, other: impl Into<Formula>) -> Formula {
        Term::Binary(op, self.formula(), other.into()).into_formula()
    }

    /// The elements as another type.
    fn to(&self, dtype: DType) -> Formula {
        Term::Cast(self.formula(), dtype).into_formula()
    }

    /// `yes` where the condition `self` holds, and `no` elsewhere.
    fn choose(&self, yes: impl Into<Formula>, no: impl Into<Formula>) -> Formula {
        Term::Select(self.formula(), yes.into(), no.into()).into_formula()
    }

    /// The larger of each pair of elements.
    fn at_least(&self, other: impl Into<Formula>) -> Formula {
        self.combine(Binary::Max, other)
    }

    /// The smaller of each pair of elements.
    fn at_most(&self, other: impl Into<Formula>) -> Formula {
        self.combine(Binary::Min, other)
    }

    /// Whether the elements of each pair are equal.
    fn equals(&self, other: impl Into<Formula>) -> Formula {
        self.combine(Binary::Equal, other)
    }

    /// Whether each element is less than its counterpart.
    fn below(&self, other: impl Into<Formula>) -> Formula {
        self.combine(Binary::Less, other)
    }

    /// Whether each element is greater than its counterpart.
    fn above(&self, other: impl Into<Formula>) -> Formula {
        other.into().below(self.formula())
    }

    /// Whether each element lies from `low` to `high`, both included.
    fn within(&self, low: impl Into<Formula>, high: impl Into<Formula>) -> Formula {
        low.into().combine(Binary::LessOrEqual, self.formula()) & self.combine(Binary::LessOrEqual, high)
    }
}

impl Arithmetic for Formula {
    fn formula(&self) -> Formula {
        self.clone()
    }
}

impl Arithmetic for Tensor {
    fn formula(&self) -> Formula {
        self.into()
    }
}

macro_rules! conversions {
    ($($from:ty, |$value:ident| $term:expr;)*) => {$(
        impl From<$from> for Formula {
            fn from($value: $from) -> Self {
                $term.into_formula()
            }
        }
    )*};
}
conversions! {
    &Tensor, |tensor| Term::Tensor(tensor.clone());
    Tensor, |tensor| Term::Tensor(tensor);
    f64, |number| Term::Number(number.into());
    i64, |number| Term::Number(number.into());
    Scalar, |number| Term::Number(number);
    &Dim, |size| Term::Size(size.clone());
    Dim, |size| Term::Size(size);
}

impl From<&Self> for Formula {
    fn from(formula: &Self) -> Self {
        formula.clone()
    }
}

macro_rules! operators {
    ($($left:ty),*) => {$(
        operators!(@binary $left: Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand And, BitOr bitor Or);
        operators!(@unary $left: Neg neg, Not not);
    )*};
    (@binary $left:ty: $($operator:ident $method:ident $op:ident),*) => {$(
        impl<T: Into<Formula>> $operator<T> for $left {
            type Output = Formula;

            fn $method(self, other: T) -> Formula {
                self.combine(Binary::$op, other)
            }
        }

        impl $operator<$left> for f64 {
            type Output = Formula;

            fn $method(self, other: $left) -> Formula {
                Formula::from(self).combine(Binary::$op, other)
            }
        }
    )*};
    (@unary $left:ty: $($operator:ident $method:ident),*) => {$(
        impl $operator for $left {
            type Output = Formula;

            fn $method(self) -> Formula {
                self.apply(Unary::$operator)
            }
        }
    )*};
}
operators!(Formula, &Formula, Tensor, &Tensor);

/// The value of each part of a formula, by its address and type, so that a part that is used twice is computed once.
type Known = HashMap<(*const Term, DType), Tensor>;

impl Builder<'_> {
    /// Adds the operations of `formula`. Numbers and sizes that meet no tensor are `int64`.
    pub fn eval(&mut self, formula: impl Into<Formula>) -> Result<Tensor> {
        let formula = formula.into();
        let value = self.eval_as(&formula, DType::I64, &mut Known::new())?;
        self.cast(&value, formula.dtype().unwrap_or(DType::I64))
    }

    /// The value of `formula` as an operand, which is never a half float.
    fn operand(&mut self, formula: &Formula, default: DType, known: &mut Known) -> Result<Tensor> {
        let value = self.eval_as(formula, default, known)?;
        let wide = self.widen_half(&value)?;
        known.insert((Rc::as_ptr(&formula.0), formula.dtype().unwrap_or(default)), wide.clone());
        Ok(wide)
    }

    fn eval_as(&mut self, formula: &Formula, default: DType, known: &mut Known) -> Result<Tensor> {
        let dtype = formula.dtype().unwrap_or(default);
        if let Some(value) = known.get(&(Rc::as_ptr(&formula.0), dtype)) {
            return Ok(value.clone());
        }
        let wide = if dtype.is_half() { DType::F32 } else { dtype };
        let value = match &*formula.0 {
            Term::Tensor(tensor) => tensor.clone(),
            Term::Number(number) => self.scalar(wide, *number)?,
            Term::Size(size) => {
                let size = self.tensor_of_dims(std::slice::from_ref(size), &[], DType::I64)?;
                self.cast(&size, wide)?
            }
            Term::Cast(x, _) => self.eval_as(x, dtype, known).and_then(|x| self.cast(&x, dtype))?,
            Term::Unary(op, x) => self.operand(x, dtype, known).and_then(|x| self.unary(*op, &x))?,
            Term::Binary(op, a, b) => {
                let shared =
                    a.dtype().or_else(|| b.dtype()).unwrap_or(if op.is_comparison() { DType::I64 } else { dtype });
                let (a, b) = (self.operand(a, shared, known)?, self.operand(b, shared, known)?);
                self.binary(*op, &a, &b)?
            }
            Term::Select(condition, a, b) => {
                let condition = self.eval_as(condition, DType::Bool, known)?;
                let (a, b) = (self.operand(a, dtype, known)?, self.operand(b, dtype, known)?);
                self.select(&condition, &a, &b)?
            }
        };
        known.insert((Rc::as_ptr(&formula.0), dtype), value.clone());
        Ok(value)
    }
}

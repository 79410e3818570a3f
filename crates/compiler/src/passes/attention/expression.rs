//! A mask as an elementwise expression, which is simplified as it is built. Equal parts are one part.

use std::collections::BTreeSet;

use tenstow_core::primitive::{Binary, Op, Program, Step, Unary};
use tenstow_core::{DType, MAX_OPERANDS, Scalar};

use crate::graph::Tensor;
use crate::passes::additions::Additions;

/// A part of an [`Expression`], as the position of its step.
pub(super) type Value = usize;

/// What an expression is a function of.
#[derive(PartialEq)]
enum Leaf {
    Tensor(Tensor),
    /// A flag that the expression's user has given this number, and has to [decide](Expression::decide).
    Unknown(usize),
}

#[derive(Default)]
pub(super) struct Expression {
    steps: Vec<Step>,
    leaves: Vec<Leaf>,
}

impl Expression {
    pub fn step(&self, value: Value) -> Step {
        self.steps[value]
    }

    pub fn tensor(&mut self, tensor: &Tensor) -> Value {
        let leaf = intern(&mut self.leaves, Leaf::Tensor(tensor.clone()));
        self.push(Op::Input(leaf), tensor.dtype)
    }

    pub fn unknown(&mut self, number: usize) -> Value {
        let leaf = intern(&mut self.leaves, Leaf::Unknown(number));
        self.push(Op::Input(leaf), DType::Bool)
    }

    pub fn number(&mut self, number: impl Into<Scalar>, dtype: DType) -> Value {
        self.push(Op::Constant(number.into().cast(dtype)), dtype)
    }

    pub fn not(&mut self, flag: Value) -> Value {
        self.push(Op::Unary(Unary::Not, flag), DType::Bool)
    }

    pub fn and(&mut self, a: Value, b: Value) -> Value {
        self.push(Op::Binary(Binary::And, a, b), DType::Bool)
    }

    pub fn as_tensor(&self, value: Value) -> Option<&Tensor> {
        let Op::Input(leaf) = self.steps[value].op else { return None };
        if let Leaf::Tensor(tensor) = &self.leaves[leaf] { Some(tensor) } else { None }
    }

    pub fn as_number(&self, value: Value) -> Option<f64> {
        self.as_scalar(value).map(Scalar::as_f64)
    }

    fn as_scalar(&self, value: Value) -> Option<Scalar> {
        if let Op::Constant(number) = self.steps[value].op { Some(number) } else { None }
    }

    /// The value of `op`, whose arguments are values of this expression.
    pub fn push(&mut self, op: Op, dtype: DType) -> Value {
        if let Some(number) = self.fold(op, dtype) {
            return self.number(number, dtype);
        }
        self.same_as(op, dtype).unwrap_or_else(|| intern(&mut self.steps, Step { op, dtype }))
    }

    /// The result of `op`, if its arguments are numbers. It has yet to be rounded or wrapped.
    fn fold(&self, op: Op, dtype: DType) -> Option<Scalar> {
        use Binary::*;
        use Scalar::{Float, Int};
        let flag = |holds: bool| Int(holds.into());
        Some(match op {
            Op::Cast(a) => self.as_scalar(a).filter(|a| matches!(a, Int(_)) || !dtype.is_integer())?,
            Op::Unary(Unary::Not, a) if dtype == DType::Bool => flag(self.as_number(a)? == 0.0),
            Op::Unary(Unary::Neg, a) if dtype.is_float() => Float(-self.as_number(a)?),
            Op::Binary(op, a, b) => match (op, self.as_scalar(a)?, self.as_scalar(b)?) {
                (Equal, a, b) => flag(a == b),
                (Less, Int(a), Int(b)) => flag(a < b),
                (Less, Float(a), Float(b)) => flag(a < b),
                (LessOrEqual, Int(a), Int(b)) => flag(a <= b),
                (LessOrEqual, Float(a), Float(b)) => flag(a <= b),
                (Add, Int(a), Int(b)) => Int(a + b),
                (Add, Float(a), Float(b)) => Float(a + b),
                (Sub, Int(a), Int(b)) => Int(a - b),
                (Sub, Float(a), Float(b)) => Float(a - b),
                (Mul, Int(a), Int(b)) => Int(a.wrapping_mul(b)),
                (Mul, Float(a), Float(b)) => Float(a * b),
                (Xor, Int(a), Int(b)) => Int(a ^ b),
                _ => return None,
            },
            _ => return None,
        })
    }

    /// The earlier value that `op` is equal to, if there is one.
    fn same_as(&self, op: Op, dtype: DType) -> Option<Value> {
        match op {
            Op::Select(_, a, b) if a == b => Some(a),
            Op::Select(condition, a, b) => self.as_number(condition).map(|holds| if holds == 0.0 { b } else { a }),
            Op::Unary(Unary::Not, a) => match self.steps[a].op {
                Op::Unary(Unary::Not, twice) => Some(twice),
                _ => None,
            },
            Op::Binary(op, a, b) => [(a, b), (b, a)].into_iter().find_map(|(number, other)| {
                match (op, self.as_number(number)?, dtype == DType::Bool) {
                    (Binary::Add | Binary::Or, 0.0, _) | (Binary::Mul, 1.0, _) | (Binary::And, 1.0, true) => {
                        Some(other)
                    }
                    (Binary::And, 0.0, _) | (Binary::Or, 1.0, true) => Some(number),
                    (Binary::Mul, 0.0, _) => self.is_finite(other).then_some(number),
                    _ => None,
                }
            }),
            _ => None,
        }
    }

    fn is_finite(&self, value: Value) -> bool {
        match self.steps[value] {
            Step { op: Op::Cast(a), dtype } if dtype.is_float() => {
                self.steps[a].dtype == DType::Bool || dtype != DType::F16 && self.steps[a].dtype.is_integer()
            }
            Step { dtype, .. } => !dtype.is_float(),
        }
    }

    /// The parts that `value` is made of, with itself, each after its arguments.
    fn parts(&self, value: Value) -> BTreeSet<Value> {
        let (mut parts, mut pending) = (BTreeSet::new(), vec![value]);
        while let Some(part) = pending.pop() {
            match self.steps[part].op {
                _ if !parts.insert(part) => {}
                Op::Input(_) | Op::Constant(_) => {}
                Op::Cast(a) | Op::Unary(_, a) => pending.push(a),
                Op::Binary(_, a, b) => pending.extend([a, b]),
                Op::Select(condition, a, b) => pending.extend([condition, a, b]),
            }
        }
        parts
    }

    /// The tensors that `value` depends on.
    pub fn tensors(&self, value: Value) -> impl Iterator<Item = &Tensor> {
        self.parts(value).into_iter().filter_map(|part| self.as_tensor(part))
    }

    /// What `value` comes to if each unknown flag is as `holds` says of its number.
    pub fn decide(&mut self, value: Value, holds: impl Fn(usize) -> bool) -> Value {
        let mut decided: Vec<Value> = (0..=value).collect();
        for part in self.parts(value) {
            let Step { op, dtype } = self.steps[part];
            decided[part] = match op {
                Op::Input(leaf) => match self.leaves[leaf] {
                    Leaf::Unknown(number) => self.number(i64::from(holds(number)), dtype),
                    Leaf::Tensor(_) => part,
                },
                _ => self.push(op.with_arguments(|argument| decided[argument]), dtype),
            };
        }
        decided[value]
    }

    /// A sum as its terms that are not numbers, in a fixed order, and the total of those that are.
    pub fn terms(&self, value: Value) -> (Vec<Value>, f32) {
        let (mut terms, mut total, mut pending) = (Vec::new(), 0.0, vec![value]);
        // A sum that uses its parts many times over is left partly whole.
        let mut sums = 0..Program::MAX_STEPS;
        while let Some(part) = pending.pop() {
            match self.steps[part].op {
                Op::Binary(Binary::Add, a, b) if sums.next().is_some() => pending.extend([a, b]),
                Op::Constant(number) => total += number.as_f64() as f32,
                _ => terms.push(part),
            }
        }
        terms.sort_unstable();
        (terms, total)
    }

    /// `value` as an optional operand of attention, which is left out if it is the number `neutral`.
    pub fn operand(&self, value: Value, neutral: f64, additions: &mut Additions<'_>) -> Option<Option<Tensor>> {
        self.as_number(value)
            .map_or_else(|| self.compute(value, additions).map(Some), |it| (it == neutral).then_some(None))
    }

    /// A tensor that holds `value`, unless that is too much for one launch. It has size 1 wherever `value` only repeats.
    pub fn compute(&self, value: Value, additions: &mut Additions<'_>) -> Option<Tensor> {
        if let Some(tensor) = self.as_tensor(value) {
            return Some(tensor.without_repeats());
        }
        let (mut program, mut inputs, mut moved) = (Program::default(), Vec::new(), vec![0; value + 1]);
        for part in self.parts(value) {
            let Step { op, dtype } = self.steps[part];
            let op = match op {
                Op::Input(_) => Op::Input(intern(&mut inputs, self.as_tensor(part)?.without_repeats())),
                _ => op.with_arguments(|argument| moved[argument]),
            };
            moved[part] = program.push(op, dtype);
        }
        let fits = program.steps.len() <= Program::MAX_STEPS && (1..MAX_OPERANDS).contains(&inputs.len());
        fits.then(|| additions.map(program, inputs))
    }
}

/// The position of `item` among `items`, to which it is added if it is new.
pub(super) fn intern<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|known| *known == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}

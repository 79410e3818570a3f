//! Recognises GELU and SiLU that an exporter has spelt out.
//!
//! Exporters order the factors in many ways, so this multiplies each candidate out and compares the coefficients.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, SQRT_2};

use tenstow_core::primitive::{Binary, Op, Primitive, Program, Unary};
use tenstow_core::{DType, Scalar};

use super::patterns::{Argument, Matcher, Simple, rewrite_nodes};
use crate::graph::{Graph, Node, Tensor};

/// The longest chain of operations in any known spelling, with some room.
const DEPTH: usize = 10;

/// The weight of the cube in GELU's approximation through tanh.
const CUBE: f64 = 0.044_715;

/// A polynomial in x, lowest power first.
type Cubic = [f64; 4];
const X: Cubic = [0.0, 1.0, 0.0, 0.0];
const HALF_X: Cubic = [0.0, 0.5, 0.0, 0.0];

/// `plain(x) + factor(x) * function(inner(x))`.
#[derive(Clone, Copy, Default)]
struct Form {
    plain: Cubic,
    factor: Cubic,
    call: Option<(Unary, Cubic)>,
}

pub(super) fn run(graph: &mut Graph) {
    let slope = FRAC_2_PI.sqrt();
    let known = [
        (Unary::Gelu, HALF_X, HALF_X, Unary::Erf, [0.0, FRAC_1_SQRT_2, 0.0, 0.0]),
        (Unary::GeluTanh, HALF_X, HALF_X, Unary::Tanh, [0.0, slope, 0.0, slope * CUBE]),
        (Unary::Silu, [0.0; 4], X, Unary::Sigmoid, X),
    ];
    let close = |a: Cubic, b: Cubic| a.iter().zip(b).all(|(a, b)| (a - b).abs() <= 1e-6 * b.abs());
    rewrite_nodes(graph, |matcher, node| {
        let product @ Simple::Binary(Binary::Mul, ..) = Simple::of(node).filter(|_| node.output.dtype == DType::F32)?
        else {
            return None;
        };
        let precision = matcher.graph.widened.get(&node.output.buffer).copied().unwrap_or(DType::F32);
        // x itself is one of the factors, or a factor of one.
        let inner_factors =
            node.inputs.iter().filter_map(|input| matcher.producer(input)).flat_map(|node| &node.inputs);
        node.inputs.iter().chain(inner_factors).find_map(|x| {
            let form = expand(matcher, product, (x, precision), DEPTH)?;
            let (called, inner) = form.call?;
            let (op, ..) = known.into_iter().find(|&(_, plain, factor, function, argument)| {
                called == function && close(form.plain, plain) && close(form.factor, factor) && close(inner, argument)
            })?;
            let mut program = Program::default();
            let input = program.push(Op::Input(0), DType::F32);
            program.push(Op::Unary(op, input), DType::F32);
            Some(Node { primitive: Primitive::Map(program), inputs: vec![x.clone()], ..node.clone() })
        })
    });
}

/// The constant of GELU that `number` is as near to as `precision` allows, or else the number itself.
fn meant(number: f64, precision: DType) -> f64 {
    let is_meant = |exact: &f64| Scalar::Float(*exact).cast(precision).as_f64() == number;
    [SQRT_2, FRAC_1_SQRT_2, FRAC_2_PI.sqrt(), CUBE].into_iter().find(is_meant).unwrap_or(number)
}

/// The operation as a function of `x` alone, if it has the form. The model wrote its constants in `precision`.
fn expand(matcher: Matcher<'_>, simple: Simple<'_>, (x, precision): (&Tensor, DType), depth: usize) -> Option<Form> {
    let form = |argument| match argument {
        Argument::Number(number) => Some(Form::constant(meant(number, precision))),
        Argument::Tensor(tensor) if tensor == x => Some(Form { plain: X, ..Form::default() }),
        Argument::Tensor(tensor) => expand(matcher, matcher.simple(tensor)?, (x, precision), depth.checked_sub(1)?),
    };
    match simple {
        Simple::Unary(function, argument) => {
            let inner = form(argument).filter(|inner| inner.call.is_none())?.plain;
            Some(Form { plain: [0.0; 4], factor: Form::constant(1.0).plain, call: Some((function, inner)) })
        }
        Simple::Binary(Binary::Add, a, b) => form(a)?.plus(form(b)?),
        Simple::Binary(Binary::Mul, a, b) => form(a)?.times(form(b)?),
        Simple::Binary(Binary::Div, a, Argument::Number(divisor)) => {
            form(a)?.times(Form::constant(1.0 / meant(divisor, precision)))
        }
        Simple::Binary(Binary::Pow, a, Argument::Number(3.0)) => form(a).and_then(|base| base.times(base)?.times(base)),
        _ => None,
    }
}

impl Form {
    fn constant(number: f64) -> Self {
        Self { plain: [number, 0.0, 0.0, 0.0], ..Self::default() }
    }

    /// The form that may call a function, and the polynomial of the other; `None` if both call one.
    fn call_first(self, other: Self) -> Option<(Self, Cubic)> {
        [(self, other), (other, self)].into_iter().find(|(_, second)| second.call.is_none()).map(|(a, b)| (a, b.plain))
    }

    fn plus(self, other: Self) -> Option<Self> {
        let (form, addend) = self.call_first(other)?;
        Some(Self { plain: std::array::from_fn(|power| form.plain[power] + addend[power]), ..form })
    }

    fn times(self, other: Self) -> Option<Self> {
        let (form, by) = self.call_first(other)?;
        let multiply = |a: Cubic| {
            let mut product = [0.0; 7];
            (0..4).for_each(|i| (0..4).for_each(|j| product[i + j] += a[i] * by[j]));
            (product[4..] == [0.0; 3]).then(|| std::array::from_fn(|power| product[power]))
        };
        Some(Self { plain: multiply(form.plain)?, factor: multiply(form.factor)?, call: form.call })
    }
}

//! Works back from a mask through the nodes that made it, to an expression in the indices of a query and a key.
//!
//! Every tensor here is a view of the mask's shape, whose last two axes are the queries and the keys. The *distance* of
//! a score is its key's index less its query's. Comparisons of positions, and constants whose diagonals are each of one
//! value, become [limits](Limit) on that distance. The rest stays arithmetic on tensors.

use std::collections::BTreeSet;

use tenstow_core::primitive::{Binary, Op, Primitive, Unary};
use tenstow_core::{DType, Scalar};
use tenstow_ir::dim::Dim;

use super::expression::{Expression, Value, intern};
use crate::graph::{Jump, Node, Tensor, View};
use crate::passes::patterns::{Matcher, cast_of};

/// How many tensors and operations one trace looks at. It bounds the depth of the recursion too.
const EFFORT: usize = 400;
/// Positions stay below this, so that their arithmetic wraps in no integer type that is followed.
const MAX_POSITION: u64 = 1 << 30;
/// The most elements of a constant that is read to see whether it holds positions.
const MAX_POSITIONS: usize = 1 << 20;

/// An integer that depends on the query and the key only through multiples of their indices.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Affine {
    /// The factors on the index of the query and on that of the key.
    factors: [i64; 2],
    pub size: Dim,
    /// Further terms: tensors that are the same for all queries and keys, each with its factor.
    pub tensors: Vec<(Tensor, i64)>,
    /// For the query and the key, sizes of 0 or 1. Where one is 0, an axis has turned out to have a single element that
    /// is broadcast, and the index that the integer depends on stays 0.
    pub advances: [BTreeSet<Dim>; 2],
}

/// The greatest distance at which a flag holds. It depends on neither index.
pub(super) type Limit = Affine;

impl From<Dim> for Affine {
    fn from(size: Dim) -> Self {
        Self { size, ..Self::default() }
    }
}

impl Affine {
    /// The place in its buffer of each element of `view`.
    fn of_view(view: &View) -> Option<Self> {
        let (batch, strides) = view.strides.split_last_chunk::<2>()?;
        batch.iter().all(|stride| stride.is(0)).then_some(())?;
        let mut place = Self::from(view.offset.clone());
        for (axis, stride) in strides.iter().enumerate().filter(|(_, stride)| !stride.is(0)) {
            place.factors[axis] = stride.typical();
            let flag = stride.divide_exactly(&Dim::of(stride.typical())).filter(Dim::is_flag)?;
            let is_long = Dim::ONE.less_than(&view.shape[batch.len() + axis]);
            place.advances[axis].extend([flag, is_long].into_iter().filter(|flag| !flag.is(1)));
        }
        Some(place)
    }

    /// `self + other * factor`, unless that may be too large for a position.
    fn plus(mut self, other: &Self, factor: i64) -> Option<Self> {
        let small = |number: i64| Some(number).filter(|number| number.unsigned_abs() < MAX_POSITION);
        let add = |a: i64, b: i64| small(a.checked_add(b.checked_mul(factor)?)?);
        for axis in 0..2 {
            self.factors[axis] = add(self.factors[axis], other.factors[axis])?;
            self.advances[axis].extend(other.advances[axis].iter().cloned());
        }
        add(self.size.typical(), other.size.typical())?;
        self.size = self.size + &other.size * factor;
        for (tensor, times) in &other.tensors {
            let known = self.tensors.iter().position(|(known, _)| known == tensor);
            let earlier = known.map_or(0, |known| self.tensors.remove(known).1);
            self.tensors.extend(Some((tensor.clone(), add(earlier, *times)?)).filter(|term| term.1 != 0));
        }
        Some(self)
    }

    fn fixed(&self) -> Option<i64> {
        self.size.fixed().filter(|_| self.factors == [0; 2] && self.tensors.is_empty())
    }

    /// How far this limit lies beyond `other`, if that is a size.
    pub fn beyond(&self, other: &Self) -> Option<Dim> {
        (self.tensors == other.tensors).then(|| &self.size - &other.size)
    }
}

/// For the queries and the keys, whether the elements of `tensor` may differ along them.
pub(super) fn varies(tensor: &Tensor) -> [bool; 2] {
    [1, 0].map(|from_end| tensor.view.strides.iter().nth_back(from_end).is_some_and(|stride| !stride.is(0)))
}

pub(super) struct Trace<'a> {
    matcher: Matcher<'a>,
    pub expression: Expression,
    /// The limits that the unknown flags of the expression stand for, by their numbers.
    pub limits: Vec<Limit>,
    known: Vec<(Tensor, Value)>,
    effort: usize,
}

impl<'a> Trace<'a> {
    pub fn new(matcher: Matcher<'a>) -> Self {
        Self { matcher, expression: Expression::default(), limits: Vec::new(), known: Vec::new(), effort: EFFORT }
    }

    /// The flag that the distance is at most `limit`.
    pub fn within(&mut self, limit: Limit) -> Value {
        self.expression.unknown(intern(&mut self.limits, limit))
    }

    /// The elements of `tensor`, in terms of tensors that vary along only the queries or the keys, as far as possible.
    pub fn value(&mut self, tensor: &Tensor) -> Value {
        if let Some((_, value)) = self.known.iter().find(|(known, _)| known == tensor) {
            return *value;
        }
        let value = if varies(tensor) == [true; 2] {
            self.diagonals(tensor).or_else(|| self.open(tensor))
        } else {
            // That floats were integers shows that they are finite.
            let is_of_integers = |from: &Tensor| tensor.dtype.is_float() && !from.dtype.is_float();
            self.writer(tensor).and_then(cast_of).is_some_and(is_of_integers).then(|| self.open(tensor)).flatten()
        };
        let value = value.unwrap_or_else(|| self.expression.tensor(tensor));
        self.known.push((tensor.clone(), value));
        value
    }

    fn spend(&mut self) -> Option<()> {
        self.effort.checked_sub(1).map(|rest| self.effort = rest)
    }

    /// The one node that writes `tensor`. Without loops, what that read is still the same in a later basic block.
    fn writer(&self, tensor: &Tensor) -> Option<&'a Node> {
        let Matcher { graph, uses } = self.matcher;
        let has_loops = graph.terminators.iter().any(|terminator| matches!(terminator.jump, Jump::Repeat));
        graph.nodes.get(if has_loops { uses.writer(tensor) } else { uses.writer_anywhere(tensor) }?)
    }

    /// `tensor` in terms of the inputs of the copy or the elementwise node that writes it.
    fn open(&mut self, tensor: &Tensor) -> Option<Value> {
        let node = self.writer(tensor).filter(|node| matches!(node.primitive, Primitive::Map(_) | Primitive::Copy))?;
        self.spend()?;
        let follow = |input| self.matcher.follow(input, &node.output, tensor);
        let inputs = node.inputs.iter().map(follow).collect::<Option<Vec<_>>>()?;
        let Primitive::Map(program) = &node.primitive else { return Some(self.value(&inputs[0])) };
        let mut values: Vec<Value> = Vec::new();
        for step in &program.steps {
            values.push(match step.op.with_arguments(|argument| values[argument]) {
                Op::Input(input) => self.value(&inputs[input]),
                op => self.comparison(op).unwrap_or_else(|| self.expression.push(op, step.dtype)),
            });
        }
        values.pop()
    }

    /// `op` in terms of limits, if it compares the distance with something.
    fn comparison(&mut self, op: Op) -> Option<Value> {
        let Op::Binary(op @ (Binary::Less | Binary::LessOrEqual | Binary::Equal), a, b) = op else { return None };
        let difference = self.affine(a)?.plus(&self.affine(b)?, -1)?;
        match op {
            Binary::Less => self.at_most(&difference, -1),
            Binary::LessOrEqual => self.at_most(&difference, 0),
            _ => {
                let (is_at_most, is_less) = (self.at_most(&difference, 0)?, self.at_most(&difference, -1)?);
                let is_at_least = self.expression.not(is_less);
                Some(self.expression.and(is_at_most, is_at_least))
            }
        }
    }

    /// The flag that `integer` is at most `most`, if that is a limit on the distance or the opposite of one.
    fn at_most(&mut self, integer: &Affine, most: i64) -> Option<Value> {
        let rest = Affine { factors: [0; 2], ..integer.clone() };
        match integer.factors {
            [-1, 1] => Some(self.within(Affine::from(Dim::of(most)).plus(&rest, -1)?)),
            [1, -1] => {
                let is_nearer = self.within(Affine::from(Dim::of(-most - 1)).plus(&rest, 1)?);
                Some(self.expression.not(is_nearer))
            }
            _ => None,
        }
    }

    fn affine(&mut self, value: Value) -> Option<Affine> {
        let step = Some(self.expression.step(value)).filter(|step| matches!(step.dtype, DType::I64 | DType::I32))?;
        self.spend()?;
        match step.op {
            Op::Input(_) => {
                let tensor = self.expression.as_tensor(value)?.clone();
                let term = || Affine { tensors: vec![(tensor.clone(), 1)], ..Affine::default() };
                self.positions(&tensor).or_else(|| (varies(&tensor) == [false; 2]).then(term))
            }
            Op::Constant(number) => Affine::default().plus(&Dim::from(number).into(), 1),
            Op::Cast(a) => self.affine(a).filter(|a| step.dtype == DType::I64 || a.tensors.is_empty()),
            Op::Unary(Unary::Neg, a) => Affine::default().plus(&self.affine(a)?, -1),
            Op::Binary(Binary::Add, a, b) => self.affine(a)?.plus(&self.affine(b)?, 1),
            Op::Binary(Binary::Sub, a, b) => self.affine(a)?.plus(&self.affine(b)?, -1),
            Op::Binary(Binary::Mul, a, b) => {
                let (a, b) = (self.affine(a)?, self.affine(b)?);
                [(&a, &b), (&b, &a)].into_iter().find_map(|(term, by)| Affine::default().plus(term, by.fixed()?))
            }
            _ => None,
        }
    }

    /// A tensor of integers, if it is made of counting numbers and sizes.
    fn positions(&mut self, tensor: &Tensor) -> Option<Affine> {
        if self.matcher.graph.source(tensor).is_some() {
            let len = self.constant_len(tensor).filter(|len| (1..=MAX_POSITIONS).contains(len))?;
            let bytes = self.read(tensor, 0, len)?;
            let numbers = bytes.chunks(tensor.dtype.size()).map(|bytes| Scalar::read(tensor.dtype, bytes).as_i128());
            let numbers: Vec<i128> = numbers.collect();
            let step = numbers.get(1).map_or(0, |second| second - numbers[0]);
            numbers.windows(2).all(|pair| pair[1] - pair[0] == step).then_some(())?;
            let first = Affine::from(Dim::of(numbers[0] as i64));
            return first.plus(&Affine::of_view(&tensor.view)?, step.try_into().ok()?);
        }
        let node = self.writer(tensor)?;
        match node.primitive {
            Primitive::Iota => Affine::of_view(&tensor.view),
            Primitive::Dims => Some(node.dims.get(Affine::of_view(&tensor.view)?.fixed()? as usize)?.clone().into()),
            _ => self.open(tensor).and_then(|value| self.affine(value)),
        }
    }

    /// `tensor` in terms of limits, if it is part of a constant matrix with up to three bands of equal diagonals.
    fn diagonals(&mut self, tensor: &Tensor) -> Option<Value> {
        let (len, size) = (self.constant_len(tensor)?, tensor.dtype.size());
        let width = tensor.view.strides.iter().rev().take(2).map(Dim::typical).max()? as usize;
        let height = len.checked_div(width).filter(|height| height * width == len && len > 0)?;
        let matrix = View::dense(&[height.into(), width.into()]);
        let [row, column] = [[1, 0], [0, 1]].map(|strides| {
            let index = View::new(matrix.shape.clone(), strides.map(Dim::of).into(), Dim::ZERO);
            Affine::of_view(&matrix.follow(&index, &tensor.view)?)
        });
        let diagonal = column?.plus(&row?, -1)?;

        // The value of each diagonal, from the top right to the bottom left.
        let element = |bytes: &[u8]| Scalar::read(tensor.dtype, bytes);
        let mut above = self.read(tensor, 0, width)?;
        let mut values: Vec<Scalar> = above.chunks(size).rev().map(element).collect();
        for row in 1..height {
            let next = self.read(tensor, row * width, width)?;
            (next[size..] == above[..above.len() - size]).then_some(())?;
            values.push(element(&next[..size]));
            above = next;
        }
        let changes: Vec<_> = (1..values.len()).filter(|&index| values[index] != values[index - 1]).collect();
        let mut value = self.expression.number(values[0], tensor.dtype);
        for &index in Some(&changes).filter(|changes| changes.len() < 3)? {
            let is_below = self.at_most(&diagonal, width as i64 - 1 - index as i64)?;
            let below = self.expression.number(values[index], tensor.dtype);
            value = self.expression.push(Op::Select(is_below, below, value), tensor.dtype);
        }
        Some(value)
    }

    /// The number of elements in the buffer of `tensor`, if that is a constant.
    fn constant_len(&self, tensor: &Tensor) -> Option<usize> {
        self.matcher.graph.source(tensor)?;
        usize::try_from(Dim::product(&self.matcher.graph.buffers[tensor.buffer].shape).fixed()?).ok()
    }

    /// The bytes of `count` elements of a constant's buffer. If they cannot be read, loading the model says why.
    fn read(&self, tensor: &Tensor, first: usize, count: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; Some(count).filter(|&count| count <= MAX_POSITIONS)? * tensor.dtype.size()];
        self.matcher.graph.source(tensor)?.read(first * tensor.dtype.size(), &mut bytes).ok().map(|()| bytes)
    }
}

//! Works back from a mask through the nodes that made it, to an expression in the indices of a query and a key.
//!
//! Every tensor here is a view of the mask's shape, whose last two axes are the queries and the keys. The *distance* of
//! a score is its key's index less its query's. Comparisons of positions, and constants whose diagonals are each of one
//! value, become [limits](Limit) on that distance. The rest stays arithmetic on tensors.

use std::collections::BTreeSet;

use tenstow_core::primitive::{Binary, Op, Primitive, Unary};
use tenstow_core::{DType, Scalar};
use tenstow_ir::dim::Dim;

use super::affine::{Affine, Limit};
use super::expression::{Expression, Value, intern};
use crate::graph::{Jump, Node, Tensor, View};
use crate::passes::patterns::{Matcher, cast_of};

/// How many tensors and operations one trace looks at. It bounds the depth of the recursion too.
const EFFORT: usize = 400;
/// The most elements of a constant that is read to see whether it holds positions.
const MAX_POSITIONS: usize = 1 << 20;

/// About how many elements of a constant are read at a time.
const BAND_ELEMENTS: usize = 1 << 14;

/// For the queries and the keys, whether the elements of `tensor` may differ along them.
pub(super) fn varies(tensor: &Tensor) -> [bool; 2] {
    [1, 0].map(|from_end| tensor.view.strides.iter().nth_back(from_end).is_some_and(|stride| !stride.is(0)))
}

/// The keys that one part of a concatenation has. Inside it, the index of a key counts from the start of the part.
struct Part {
    start: Dim,
    count: Dim,
    /// Whether the index of the key advances along the whole concatenation, as in [`Affine::advances`].
    advances: BTreeSet<Dim>,
    /// Whether nothing inside the part may be broadcast along its keys.
    is_exact: bool,
}

pub(super) struct Trace<'a> {
    matcher: Matcher<'a>,
    pub expression: Expression,
    /// The limits that the unknown flags of the expression stand for, by their numbers.
    pub limits: Vec<Limit>,
    known: Vec<(Tensor, Value)>,
    /// The part of a concatenation that is being traced.
    part: Option<Part>,
    effort: usize,
}

impl<'a> Trace<'a> {
    pub fn new(matcher: Matcher<'a>) -> Self {
        let (expression, limits, known, part) = Default::default();
        Self { matcher, expression, limits, known, part, effort: EFFORT }
    }

    /// The flag that the distance is at most `limit`.
    pub fn within(&mut self, mut limit: Limit) -> Value {
        if let Some(part) = &mut self.part {
            let inner = std::mem::replace(&mut limit.advances[1], part.advances.clone());
            part.is_exact &= inner.iter().all(|flag| *flag == Dim::ONE.less_than(&part.count));
            limit.size = limit.size + &part.start;
        }
        self.expression.unknown(intern(&mut self.limits, limit))
    }

    /// The elements of `tensor`, in terms of tensors that vary along only the queries or the keys, as far as possible.
    pub fn value(&mut self, tensor: &Tensor) -> Value {
        if let Some((_, value)) = self.known.iter().find(|(known, _)| known == tensor) {
            return *value;
        }
        let value = if varies(tensor) == [true; 2] {
            self.diagonals(tensor).or_else(|| self.open(tensor)).or_else(|| self.concatenation(tensor))
        } else if varies(tensor) == [false; 2] && self.constant_len(tensor) == Some(1) {
            let number = self.read(tensor, 0, 1).map(|bytes| Scalar::read(tensor.dtype, &bytes));
            number.map(|number| self.expression.number(number, tensor.dtype))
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

    fn has_loops(&self) -> bool {
        self.matcher.graph.terminators.iter().any(|terminator| matches!(terminator.jump, Jump::Repeat))
    }

    /// The one node that writes `tensor`. Without loops, what that read is still the same in a later basic block.
    fn writer(&self, tensor: &Tensor) -> Option<&'a Node> {
        let Matcher { graph, uses } = self.matcher;
        graph.nodes.get(if self.has_loops() { uses.writer(tensor) } else { uses.writer_anywhere(tensor) }?)
    }

    /// All the nodes that write the buffer of `tensor`, or none in a graph with loops.
    fn writers(&self, tensor: &Tensor) -> Vec<&'a Node> {
        let graph = self.matcher.graph;
        graph.nodes.iter().filter(|node| node.output.buffer == tensor.buffer && !self.has_loops()).collect()
    }

    /// `tensor` in terms of the inputs of the node that writes it, if that copies them or works on each element.
    fn open(&mut self, tensor: &Tensor) -> Option<Value> {
        let node = self.writer(tensor)?;
        self.spend()?;
        let sources = match node.primitive {
            Primitive::Map(_) | Primitive::Copy => &node.inputs[..],
            Primitive::Scatter { batch_axes: 0, combine: None } if self.replaces_all(node) => &node.inputs[2..],
            _ => return None,
        };
        let follow = |input| self.matcher.follow(input, &node.output, tensor);
        let inputs = sources.iter().map(follow).collect::<Option<Vec<_>>>()?;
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

    /// Whether a scatter gives each element the update at its own place, as PyTorch's assignment to a whole slice does.
    fn replaces_all(&mut self, scatter: &Node) -> bool {
        let (indices, last) = (&scatter.inputs[1], scatter.inputs[1].rank() - 1);
        let mut counts_along = |axis: usize| {
            let mut index = indices.narrow(last, &axis.into(), &Dim::ONE);
            let writes_index = |node: &&Node| node.primitive == Primitive::Copy && node.output == index;
            if let Some(copy) = self.writers(indices).into_iter().find(writes_index) {
                index = copy.inputs[0].viewed(copy.inputs[0].view.expand(index.shape()));
            }
            let found = self.positions(&index.move_axis(axis, last))?;
            let size = &index.shape()[axis];
            let advances = found.advances[1].iter().all(|flag| *flag == Dim::ONE.less_than(size));
            let starts_at_zero = found.size.is(0) && found.tensors.is_empty();
            (advances && starts_at_zero && found.factors == [0, i64::from(!size.is(1))]).then_some(())
        };
        scatter.inputs[2].shape() == scatter.output.shape()
            && indices.shape()[last] == last.into()
            && (0..last).all(|axis| counts_along(axis).is_some())
    }

    /// `tensor` as a choice between two parts that are joined along the keys, if they have no tensor for each key.
    fn concatenation(&mut self, tensor: &Tensor) -> Option<Value> {
        let [first, second] = self.writers(tensor)[..] else { return None };
        let copies = [first, second].iter().all(|node| node.primitive == Primitive::Copy);
        (copies && self.part.is_none() && first.output.rank() == second.output.rank()).then_some(())?;
        let (mut whole, last) = (first.output.clone(), tensor.rank() - 1);
        let axis = whole.rank().checked_sub(1)?;
        let counts = [first, second].map(|node| node.output.shape()[axis].clone());
        let starts = [Dim::ZERO, counts[0].clone()];
        whole.view.shape[axis] = &counts[0] + &counts[1];
        whole.view.strides[axis] = Dim::ONE;
        let is_joined = [first, second]
            .iter()
            .enumerate()
            .all(|(n, node)| node.output == whole.narrow(axis, &starts[n], &counts[n]));
        (is_joined && self.matcher.graph.is_whole(&whole)).then_some(())?;
        let index = View::dense(&whole.shape()[axis..]).expand(whole.shape());
        let key = Affine::of_view(&whole.view.follow(&index, &tensor.view)?)?;
        (key.factors == [0, 1] && key.size.is(0)).then_some(())?;

        let mut parts = Vec::new();
        for ((node, start), count) in [first, second].into_iter().zip(starts).zip(counts.clone()) {
            let mut inner = tensor.view.clone();
            (inner.shape[last], inner.strides[last]) = (count.clone(), Dim::ONE);
            let source = &node.inputs[0];
            (!source.view.runs_backwards()).then_some(())?;
            let source = source.viewed(whole.view.follow(&source.view.expand(node.output.shape()), &inner)?);
            // What is known of a tensor holds for one start only.
            let known = std::mem::take(&mut self.known);
            self.part = Some(Part { start, count, advances: key.advances[1].clone(), is_exact: true });
            let value = self.value(&source);
            self.known = known;
            let is_exact = self.part.take()?.is_exact;
            parts.push((is_exact && self.expression.tensors(value).all(|tensor| !varies(tensor)[1])).then_some(value)?);
        }
        let is_first = self.within(Limit { factors: [-1, 0], size: &counts[0] - 1, ..key });
        Some(self.expression.push(Op::Select(is_first, parts[0], parts[1]), tensor.dtype))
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
            let number = |bytes: &[u8]| Scalar::read(tensor.dtype, bytes).as_i128();
            let leading: Vec<_> = self.read(tensor, 0, len.min(2))?.chunks(tensor.dtype.size()).map(number).collect();
            let step = leading[leading.len() - 1] - leading[0];
            for start in (0..len).step_by(BAND_ELEMENTS) {
                let bytes = self.read(tensor, start, BAND_ELEMENTS.min(len - start))?;
                let mut numbers = bytes.chunks(tensor.dtype.size()).map(number).zip(start as i128..);
                numbers.all(|(number, index)| number == leading[0] + index * step).then_some(())?;
            }
            let first = Affine::from(Dim::of(leading[0] as i64));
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
        // A folded constant is computed anew for each read, so many rows are read at once.
        let band = (BAND_ELEMENTS / width).max(1);
        for first in (1..height).step_by(band) {
            for next in self.read(tensor, first * width, band.min(height - first) * width)?.chunks(width * size) {
                (next[size..] == above[..above.len() - size]).then_some(())?;
                values.push(element(&next[..size]));
                above.copy_from_slice(next);
            }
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

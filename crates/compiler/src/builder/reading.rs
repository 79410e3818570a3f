//! Sizes that depend on data.
//!
//! Reading a tensor ends a region, and hides its elements from the compiler. So the builder first works back through the
//! copies and the integer arithmetic that made it, and reads only what it must. An input needs no region at all.

use tenstow_core::primitive::{Op, Primitive, Program};
use tenstow_core::{DType, Layout, Result, Scalar, bail};
use tenstow_ir::bytecode::{DataSizeKind, MAX_READ};
use tenstow_ir::dim::{Dim, Range, Symbol, SymbolId};

use super::Builder;
use crate::graph::{BlockArgument, Buffer, BufferId, Contents, DataSize, Jump, Node, Target, Tensor, View};

/// How many nodes the builder works back through.
const DEPTH: usize = 48;

/// How far a search for elements may go.
#[derive(Clone, Copy)]
struct Search {
    depth: usize,
    may_read: bool,
}

/// The number of elements, if a read can take them all.
pub(super) fn readable_len(shape: &[Dim]) -> Option<usize> {
    let len = shape.iter().try_fold(1i64, |len, size| len.checked_mul(size.fixed()?))?;
    usize::try_from(len).ok().filter(|&len| len <= MAX_READ)
}

impl Builder<'_> {
    /// The elements of `tensor` as sizes, [real](tenstow_ir::dim::Real) ones for floats, unless it is neither a
    /// constant nor of a short, fixed shape. Those that depend on data are read when the model runs.
    pub fn elements(&mut self, tensor: &Tensor) -> Result<Option<Vec<Dim>>> {
        let tensor = self.refresh(tensor);
        let elements = self.find_elements(&tensor, Search { depth: DEPTH, may_read: true })?;
        elements.map(|elements| self.as_sizes(&elements, tensor.dtype)).transpose()
    }

    /// The values of `elements`, which a model has computed in `dtype`, for use as [sizes](Dim::as_size).
    pub fn as_sizes(&mut self, elements: &[Dim], dtype: DType) -> Result<Vec<Dim>> {
        let mut overflows = Vec::new();
        let sizes: Vec<_> = elements.iter().map(|element| element.as_size(dtype, &mut overflows)).collect();
        for overflow in overflows {
            self.require_zero(&overflow, "the integer arithmetic that gives it a size or a condition overflows", &[])?;
        }
        Ok(sizes.iter().map(|size| self.simplify(size)).collect())
    }

    /// The one element of an integer tensor as a size, or zero if it is negative.
    pub fn read_size(&mut self, tensor: &Tensor) -> Result<Dim> {
        Ok(self.read_integer(tensor)?.at_least(&Dim::ZERO))
    }

    /// The one element of an integer tensor, which plans may take to be no more than `most`.
    pub fn read_bounded(&mut self, tensor: &Tensor, most: &Dim) -> Result<Dim> {
        let size = self.read_integer(tensor)?;
        self.bound_count(&size, most);
        Ok(size)
    }

    fn read_integer(&mut self, tensor: &Tensor) -> Result<Dim> {
        match self.elements(tensor)?.as_deref() {
            Some([size]) if !tensor.dtype.is_float() => Ok(size.saturated()),
            _ => bail!(InvalidModel, "a size must be a single integer"),
        }
    }

    /// The value of every element of `tensor`, if it is a view that repeats one constant.
    pub fn repeated_value(&self, tensor: &Tensor) -> Result<Option<Scalar>> {
        let single = tensor.without_repeats();
        Ok(if single.view.len().is(1) { self.values(&single)?.map(|values| values[0]) } else { None })
    }

    /// The elements of a tensor of integers, which may still have to [wrap](Dim::wrapped), if that takes no read.
    pub(super) fn known_elements(&mut self, tensor: &Tensor) -> Result<Option<Vec<Dim>>> {
        let is_short = readable_len(tensor.shape()).is_some() && !tensor.dtype.is_float();
        if is_short { self.find_elements(tensor, Search { depth: DEPTH, may_read: false }) } else { Ok(None) }
    }

    fn find_elements(&mut self, tensor: &Tensor, search: Search) -> Result<Option<Vec<Dim>>> {
        if let Some(values) = self.values(tensor)? {
            return Ok(Some(values.into_iter().map(Dim::from).collect()));
        }
        match readable_len(tensor.shape()) {
            None => return Ok(None),
            Some(0) => return Ok(Some(Vec::new())),
            Some(_) => {}
        }
        let len = self.buffer_len(tensor.buffer).filter(|_| self.graph.source(tensor).is_none());
        let inside = |layout: &Layout| layout.span().zip(len).is_some_and(|(span, len)| span.end <= len);
        if let Some(layout) = tensor.view.fixed().filter(inside) {
            let all = self.contents(tensor.buffer, search)?;
            let mut element = |all: &[Dim], index| self.equalities.simplify(&all[layout.position(index)]);
            return Ok(all.map(|all| (0..layout.len()).map(|index| element(&all, index)).collect()));
        }
        if !search.may_read {
            return Ok(None);
        }
        self.read_copy(tensor)
    }

    fn read_copy(&mut self, tensor: &Tensor) -> Result<Option<Vec<Dim>>> {
        let copy = self.dense_copy(tensor)?;
        self.contents(copy.buffer, Search { depth: 0, may_read: true })
    }

    /// The [readable length](readable_len) of a buffer, which may have become fixed only after the buffer was made.
    fn buffer_len(&mut self, buffer: BufferId) -> Option<usize> {
        let shape: Vec<_> =
            self.graph.buffers[buffer].shape.iter().map(|size| self.equalities.simplify(size)).collect();
        readable_len(&shape)
    }

    /// The nodes that write a buffer of a readable length.
    fn writers(&mut self, buffer: BufferId) -> Vec<Node> {
        let writes = |node: &&Node| node.output.buffer == buffer;
        let mut writers: Vec<Node> = match self.short_writers.get(&buffer) {
            Some(writers) => return self.graph.nodes[writers.clone()].to_vec(),
            None if readable_len(&self.graph.buffers[buffer].shape).is_some() => return Vec::new(),
            None => {
                self.graph.nodes.iter().rev().skip_while(|node| !writes(node)).take_while(writes).cloned().collect()
            }
        };
        writers.iter_mut().flat_map(Node::operands_mut).for_each(|operand| *operand = self.refresh(operand));
        writers
    }

    /// All the elements of a short buffer that is not a constant.
    fn contents(&mut self, buffer: BufferId, search: Search) -> Result<Option<Vec<Dim>>> {
        if let Some(known) = self.scopes.iter().find_map(|scope| scope.known.get(&buffer)) {
            return Ok(Some(known.clone()));
        }
        let Some(len) = self.buffer_len(buffer) else { return Ok(None) };
        let Buffer { ref contents, dtype, ref shape, .. } = self.graph.buffers[buffer];
        let (elements, scope) = match *contents {
            // Only an input of a fixed shape is read before the first region.
            Contents::Input(_) if search.may_read && readable_len(shape).is_none() => {
                let whole = Tensor { buffer, dtype, view: View::dense(&[len.into()]) };
                (self.read_copy(&whole)?.expect("the copy is short"), self.scopes.len() - 1)
            }
            Contents::Input(input) if search.may_read => {
                self.graph.read_inputs.push((buffer, self.graph.symbols.into()));
                (self.read_symbols(&self.graph.inputs[input].name.clone(), dtype, len, 0), 0)
            }
            _ => match self.work_back(buffer, len, search)? {
                Some(elements) => (elements, self.scopes.len() - 1),
                None if search.may_read => {
                    let to = Target::Symbols(self.graph.symbols.into());
                    let name = self.short_name().to_owned() + if dtype == DType::Bool { ".condition" } else { "" };
                    let elements = self.read_symbols(&name, dtype, len, self.basic_block().index() + 1);
                    self.terminate(vec![BlockArgument { from: buffer, to }], Vec::new(), Jump::None);
                    (elements, self.scopes.len() - 1)
                }
                None => return Ok(None),
            },
        };
        self.scopes[scope].known.insert(buffer, Vec::clone(&elements));
        Ok(Some(elements))
    }

    /// New symbols for the `len` elements of a tensor that is read, which become data sizes called after `name`.
    fn read_symbols(&mut self, name: &str, dtype: DType, len: usize, known_from: usize) -> Vec<Dim> {
        let (kind, bound) = match dtype {
            DType::Bool => (DataSizeKind::Flag, Some(Dim::ONE)),
            _ if dtype.is_float() => (DataSizeKind::Real, None),
            _ => (DataSizeKind::Integer, None),
        };
        let first = SymbolId::new(self.graph.symbols);
        self.graph.symbols += len;
        let add = |element: usize| {
            let symbol = Symbol { index: first + element, known_from, range: Range::of(dtype) };
            let name = if len == 1 { name.into() } else { format!("{name}[{element}]") };
            self.graph.data_sizes.push(DataSize { name, node: self.name.clone(), symbol, kind, bound: bound.clone() });
            symbol.into()
        };
        (0..len).map(add).collect()
    }

    /// What the model itself calls the present node: the part of its label that is in quotes.
    pub(super) fn short_name(&self) -> &str {
        self.name.split_once('\'').and_then(|(_, rest)| rest.rsplit_once('\'')).map_or(&self.name, |(name, _)| name)
    }

    /// Notes that `count` has been required to be at most `most`. If it is a size that was read, plans then know that.
    pub(super) fn bound_count(&mut self, count: &Dim, most: &Dim) {
        let is_count = |size: &DataSize| {
            let (symbol, is_free) = (Dim::from(size.symbol), size.kind == DataSizeKind::Integer);
            is_free
                && size.symbol.known_from == count.known_from()
                && [symbol.saturated().at_least(&Dim::ZERO), symbol.saturated(), symbol].contains(count)
        };
        let found = count.fixed().is_none().then(|| self.graph.data_sizes.iter().rposition(is_count)).flatten();
        let Some(position) = found else { return };
        let symbol = self.graph.data_sizes[position].symbol;
        if self.is_local(symbol) && most.known_from() < symbol.known_from.max(1) {
            let size = &mut self.graph.data_sizes[position];
            (size.kind, size.bound) = (DataSizeKind::Count, Some(most.clone()));
        }
    }

    /// The elements of a buffer from those that its writers read.
    fn work_back(&mut self, buffer: BufferId, len: usize, search: Search) -> Result<Option<Vec<Dim>>> {
        let Some(depth) = search.depth.checked_sub(1) else { return Ok(None) };
        let writers = self.writers(buffer);
        if writers.is_empty() || !writers.iter().all(is_transparent) {
            return Ok(None);
        }
        let mut elements = vec![Dim::ZERO; len];
        for node in writers {
            let mut columns = Vec::new();
            for input in &node.inputs {
                let spread = input.viewed(input.view.expand(node.output.shape()));
                let Some(column) = self.find_elements(&spread, Search { depth, ..search })? else { return Ok(None) };
                columns.push(column);
            }
            let layout = node.output.view.fixed().expect("a transparent node has a fixed output");
            for (index, position) in (0..layout.len()).map(|index| layout.position(index)).enumerate() {
                let element = match &node.primitive {
                    Primitive::Map(program) => evaluate(program, |input| columns[input][index].clone()),
                    Primitive::Dims => node.dims.get(index).cloned(),
                    _ => Some(columns[0][index].clone()),
                };
                let Some((element, slot)) = element.zip(elements.get_mut(position)) else {
                    return Ok(None);
                };
                *slot = element;
            }
        }
        Ok(Some(elements))
    }
}

fn is_transparent(node: &Node) -> bool {
    let is_simple = match &node.primitive {
        Primitive::Map(program) => evaluate(program, |_| Dim::ZERO).is_some(),
        primitive => matches!(primitive, Primitive::Copy | Primitive::Dims),
    };
    is_simple && node.output.view.fixed().is_some()
}

/// The result of a program as a size, if it only does what size expressions can.
fn evaluate(program: &Program, input: impl Fn(usize) -> Dim) -> Option<Dim> {
    let mut values: Vec<Dim> = Vec::new();
    for step in &program.steps {
        let dtype_of = |argument: usize| program.steps[argument].dtype;
        values.push(match step.op {
            _ if !matches!(step.dtype, DType::I64 | DType::I32 | DType::Bool) => return None,
            Op::Input(index) => input(index),
            Op::Constant(value) => value.into(),
            Op::Cast(a) => values[a].cast(dtype_of(a), step.dtype),
            Op::Unary(op, a) => values[a].unary(op, step.dtype)?,
            Op::Binary(op, a, b) => values[a].binary(op, &values[b], dtype_of(a))?,
            Op::Select(condition, a, b) => &values[condition] * (&values[a] - &values[b]) + &values[b],
        });
    }
    values.pop()
}

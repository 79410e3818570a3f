//! Lowers operators to primitives as they are added, choosing layouts and folding small constants on the way.

mod appending;
mod attention;
mod branches;
mod derived;
mod elementwise;
mod fold;
mod formula;
mod gguf;
mod host;
mod indexing;
mod lexical_scopes;
mod loops;
mod matmul;
mod quantized;
mod random;
mod reading;
mod recurrent;
mod reductions;
mod resampling;
mod routines;
mod scatter;
mod shapes;
mod sorting;
mod sub_byte;
mod transposed;
mod trees;
mod variants;
mod window_views;
mod windows;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

pub use attention::AttentionParams;
pub use branches::Arm;
pub use formula::{Arithmetic, Formula};
use lexical_scopes::LexicalScope;
pub use loops::Iteration;
pub use quantized::Quantized;
pub(crate) use quantized::{dequantization, has_narrow_groups, quantization};
pub use recurrent::RecurrentOperands;
pub(crate) use sub_byte::{shifts, unpacking};
use tenstow_core::primitive::Primitive;
use tenstow_core::{Backend, DType, Encoding, Result, Scalar, Source, bail, byte_size, ensure};
use tenstow_ir::bytecode::MAX_RANK;
use tenstow_ir::bytecode::{Axis, InputSpec, PlaceId, Strings};
use tenstow_ir::dim::SymbolId;
use tenstow_ir::dim::{Dim, Equalities};
pub use transposed::ConvTransposeParams;
pub use trees::{Ensemble, Subtree};
pub use windows::{Overhang, Padding, WindowParams};

use crate::graph::{Buffer, BufferId, Check, Contents, Graph, Node, Output, Tensor, View};

/// Builds a [`Graph`]. Its methods refuse what is provably wrong, and add a check for what depends on the inputs.
pub struct Builder<'a> {
    graph: Graph,
    /// A CPU back end, which computes constants from others. Without one, they are computed when the model runs.
    evaluator: Option<&'a dyn Backend>,
    equalities: Equalities,
    /// The lexical scopes that are open, outermost first.
    scopes: Vec<LexicalScope>,
    /// The buffers that have become an output or a variable.
    given_away: HashSet<BufferId>,
    appended: HashMap<BufferId, appending::Appended>,
    /// The nodes that write each buffer that is short enough to be read as sizes.
    short_writers: HashMap<BufferId, Range<usize>>,
    /// The buffers that are laid out as a product wrote them.
    products: HashSet<BufferId>,
    foldings: fold::Foldings,
    /// For each constant that is derived from others, how many derivations a read of it computes.
    derivations: HashMap<BufferId, usize>,
    /// The literals of a few bytes, by their type, shape and bytes. Equal ones are one tensor, so that the nodes which
    /// read them can be found to be equal.
    literals: HashMap<(DType, Vec<usize>, Vec<u8>), Tensor>,
    /// The size of each dynamic axis in the call for which this variant is built.
    sample: HashMap<SymbolId, i64>,
    name: Arc<str>,
}

impl<'a> Builder<'a> {
    /// An empty graph. `evaluator` must run on host memory.
    pub fn new(evaluator: &'a dyn Backend) -> Self {
        Self { evaluator: Some(evaluator), ..Self::without_folding() }
    }

    /// An empty graph, which will have no constants but those that it is given.
    pub fn without_folding() -> Self {
        let (graph, equalities, given_away, short_writers, products, derivations, literals) = Default::default();
        Self {
            graph,
            evaluator: None,
            equalities,
            scopes: vec![LexicalScope::outermost()],
            given_away,
            appended: HashMap::new(),
            short_writers,
            products,
            foldings: fold::Foldings::default(),
            derivations,
            literals,
            sample: HashMap::new(),
            name: "".into(),
        }
    }

    /// Sets the name that profiles and messages use for whatever is added next.
    pub fn set_name(&mut self, name: impl Into<Arc<str>>) {
        self.name = name.into();
    }

    /// A dynamic axis for [`Builder::input`]. Each is independent of all others, whatever its label.
    pub fn dynamic_axis(&mut self, label: &str) -> Axis {
        self.graph.symbols += 1;
        Axis::Dynamic { symbol: SymbolId::new(self.graph.symbols - 1), label: label.into() }
    }

    /// Adds an input.
    pub fn input(&mut self, name: &str, dtype: DType, axes: Vec<Axis>) -> Result<Tensor> {
        let size = |axis: &Axis| match *axis {
            Axis::Fixed(size) => Dim::from(size),
            Axis::Dynamic { symbol, .. } => Dim::symbol(symbol),
        };
        let view = View::dense(&axes.iter().map(size).collect::<Vec<_>>());
        let input = self.graph.inputs.push(InputSpec { name: name.into(), dtype, axes });
        self.buffer(Contents::Input(input), dtype, view)
    }

    /// Adds an output.
    pub fn output(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        self.output_of_rank(name, tensor, &tensor.rank().into())
    }

    /// Adds an output that has only the last `rank` axes of `tensor`. The others have size 1.
    pub fn output_of_rank(&mut self, name: &str, tensor: &Tensor, rank: &Dim) -> Result<()> {
        let tensor = self.exclusive(tensor)?;
        self.graph.outputs.push(Output {
            name: name.into(),
            tensor,
            rank: rank.clone(),
            labels: Vec::new(),
            encoding: None,
        });
        Ok(())
    }

    /// Notes what the file calls the axes of the output just added, unless it has their number wrong.
    pub fn label_last_output(&mut self, labels: Vec<String>) {
        if let Some(output) = self.graph.outputs.last_mut().filter(|output| output.tensor.rank() == labels.len()) {
            output.labels = labels;
        }
    }

    /// Notes what the numbers of the output just added stand for.
    pub fn encode_last_output(&mut self, encoding: Option<Encoding>) {
        if let Some(output) = self.graph.outputs.last_mut() {
            output.encoding = encoding;
        }
    }

    /// Notes the model's strings, and the inputs that take positions among them.
    pub fn set_strings(&mut self, strings: Strings) {
        self.graph.strings = strings;
    }

    /// Notes what the file says about the model.
    pub fn describe(&mut self, metadata: tenstow_core::Metadata) {
        self.graph.metadata = metadata;
    }

    /// Notes a weight that the file also lists as an input, so that a value for it is refused for the right reason.
    pub fn frozen_input(&mut self, name: &str) {
        self.graph.frozen_inputs.push(name.into());
    }

    /// A constant whose dense elements `source` holds. They are not read until they are needed.
    pub fn constant(&mut self, dtype: DType, shape: &[usize], source: Arc<dyn Source>) -> Result<Tensor> {
        let shape: Vec<Dim> = shape.iter().map(|&size| size.into()).collect();
        self.buffer(Contents::Constant(source), dtype, View::dense(&shape))
    }

    /// A constant of the given values, of which there are as many as `shape` holds.
    pub fn literal(
        &mut self,
        dtype: DType,
        shape: &[usize],
        values: impl IntoIterator<Item = Scalar>,
    ) -> Result<Tensor> {
        let mut bytes = Vec::with_capacity(byte_size(dtype, shape)?);
        values.into_iter().for_each(|value| value.write(dtype, &mut bytes));
        assert_eq!(bytes.len(), byte_size(dtype, shape)?);
        let key = (bytes.len() <= size_of::<u64>()).then(|| (dtype, shape.to_vec(), bytes.clone()));
        if let Some(known) = key.as_ref().and_then(|key| self.literals.get(key)) {
            return Ok(known.clone());
        }
        let literal = self.constant(dtype, shape, Arc::new(bytes))?;
        self.literals.extend(key.map(|key| (key, literal.clone())));
        Ok(literal)
    }

    /// A constant of rank 0.
    pub fn scalar(&mut self, dtype: DType, value: impl Into<Scalar>) -> Result<Tensor> {
        self.literal(dtype, &[], [value.into()])
    }

    /// Ends the building, and returns the graph.
    pub fn finish(mut self) -> Graph {
        self.close_frame();
        self.graph
    }

    /// `dim` in the light of the equalities required so far.
    pub fn simplify(&mut self, dim: &Dim) -> Dim {
        self.equalities.simplify(dim)
    }

    /// `tensor` with its sizes [simplified](Builder::simplify), so that more can be proved about them.
    pub fn refresh(&mut self, tensor: &Tensor) -> Tensor {
        tensor.viewed(tensor.view.map_dims(|dim| self.equalities.simplify(dim)))
    }

    /// Requires `zero` to be zero. Each `{}` in `message` stands for one of `values`.
    pub fn require_zero(&mut self, zero: &Dim, message: &str, values: &[Dim]) -> Result<()> {
        let zero = self.simplify(zero);
        if zero.fixed().is_some_and(|value| value != 0) {
            let fill = |text: String, value: &Dim| text.replacen("{}", &value.to_string(), 1);
            bail!(InvalidModel, "{}", values.iter().fold(message.to_owned(), fill));
        }
        if !zero.is(0) && !self.scopes.iter().any(|scope| scope.checked.contains(&zero)) {
            self.scope().checked.insert(zero.clone());
            // It is tested as early as it can be, so all of the lexical scope that knows its sizes may rely on it.
            let (node, basic_block) = (Arc::clone(&self.name), self.scope().first_to_know(&zero));
            self.graph.checks.push(Check { zero, node, message: message.into(), values: values.to_vec(), basic_block });
        }
        Ok(())
    }

    /// Requires `zero` to be zero, and relies on that from here on.
    pub fn assume(&mut self, zero: &Dim, message: &str) -> Result<()> {
        self.require_zero(zero, message, &[]).map(|()| self.equalities.learn_zero(zero))
    }

    /// Requires two sizes to be equal, and returns the simplest form of their value. `message` has a `{}` for each.
    pub fn require_equal(&mut self, a: &Dim, b: &Dim, message: &str) -> Result<Dim> {
        if a == b {
            return Ok(a.clone());
        }
        self.require_zero(&(a - b), message, &[a.clone(), b.clone()])?;
        self.equalities.learn_zero(&(a - b));
        Ok(self.simplify(if b.fixed().is_some() { b } else { a }))
    }

    /// Requires `size` to be `least` or more. `message` has a `{}` for each.
    pub fn require_at_least(&mut self, size: &Dim, least: &Dim, message: &str) -> Result<()> {
        self.require_zero(&size.less_than(least), message, &[size.clone(), least.clone()])
    }

    /// A new buffer, of which `view` is the whole.
    fn buffer(&mut self, contents: Contents, dtype: DType, view: View) -> Result<Tensor> {
        let rank = view.rank();
        ensure!(rank <= MAX_RANK, TooLarge, "a tensor would have rank {rank}, but the limit is {MAX_RANK}");
        let fixed = view.shape.iter().filter_map(Dim::fixed);
        if let Some(size) = fixed.clone().find(|&size| size < 0) {
            bail!(InvalidModel, "an axis would have size {size}");
        }
        byte_size(dtype, &fixed.map(|size| size as usize).collect::<Vec<_>>())?;
        let buffer = self.graph.buffers.push(Buffer {
            contents,
            dtype,
            shape: view.shape.clone(),
            place: PlaceId::global(0.into()),
        });
        Ok(Tensor { buffer, dtype, view })
    }

    fn node(&self, primitive: Primitive, inputs: Vec<Tensor>, output: Tensor) -> Node {
        let (name, basic_block) = (Arc::clone(&self.name), self.basic_block());
        Node {
            name,
            primitive,
            inputs,
            output,
            more_outputs: Vec::new(),
            dims: Vec::new(),
            changes_place: false,
            basic_block,
        }
    }

    /// Adds a node that writes a new buffer through `view`.
    fn compute(&mut self, primitive: Primitive, inputs: Vec<Tensor>, dtype: DType, view: View) -> Result<Tensor> {
        let output = self.buffer(Contents::Computed, dtype, view)?;
        self.products.extend(primitive.epilogue().map(|_| output.buffer));
        self.add_writers(vec![self.node(primitive, inputs, output.clone())])?;
        Ok(output)
    }

    /// Adds all the nodes that write one buffer, or one node that writes several. Constants are computed instead.
    fn add_writers(&mut self, nodes: Vec<Node>) -> Result<()> {
        let buffers: Vec<BufferId> = nodes[0].outputs().map(|output| output.buffer).collect();
        if let Some(sources) = self.fold(&nodes)? {
            for (buffer, source) in buffers.into_iter().zip(sources) {
                self.graph.buffers[buffer].contents = Contents::Constant(source);
            }
        } else if let Some(source) = self.derive(&nodes) {
            self.graph.buffers[buffers[0]].contents = Contents::Constant(source);
        } else {
            let (first, basic_block) = (self.graph.nodes.len(), self.basic_block());
            self.graph.nodes.extend(nodes.into_iter().map(|node| Node { basic_block, ..node }));
            let is_short = |buffer: &BufferId| reading::readable_len(&self.graph.buffers[*buffer].shape).is_some();
            let writers = first..self.graph.nodes.len();
            self.short_writers.extend(buffers.into_iter().filter(is_short).map(|buffer| (buffer, writers.clone())));
            return Ok(());
        }
        self.pass_bits_on(&nodes)
    }

    /// A dense copy.
    fn copy(&mut self, tensor: &Tensor) -> Result<Tensor> {
        self.compute(Primitive::Copy, vec![tensor.clone()], tensor.dtype, View::dense(tensor.shape()))
    }

    /// A dense copy that is made when the model runs, even of a constant.
    fn dense_copy(&mut self, tensor: &Tensor) -> Result<Tensor> {
        let tensor = self.refresh(tensor);
        let copy = self.buffer(Contents::Computed, tensor.dtype, View::dense(tensor.shape()))?;
        self.graph.nodes.push(self.node(Primitive::Copy, vec![tensor], copy.clone()));
        Ok(copy)
    }

    /// Whether `tensor` is a computed buffer, in row-major order.
    fn is_all_of_its_buffer(&mut self, tensor: &Tensor) -> bool {
        let len = self.simplify(&Dim::product(&self.graph.buffers[tensor.buffer].shape));
        let view = self.refresh(tensor).view;
        self.graph.is_computed(tensor) && view == View::dense(&view.shape) && view.len() == len
    }

    /// A computed buffer that holds just the elements of `tensor`, densely.
    fn whole_buffer(&mut self, tensor: &Tensor) -> Result<BufferId> {
        if self.is_all_of_its_buffer(tensor) { Ok(tensor.buffer) } else { Ok(self.dense_copy(tensor)?.buffer) }
    }

    /// The elements of `tensor`, densely, in a buffer that the present lexical scope can give away.
    fn exclusive(&mut self, tensor: &Tensor) -> Result<Tensor> {
        let is_local = tensor.buffer >= self.scope().first_buffer;
        match is_local && self.is_all_of_its_buffer(tensor) && self.given_away.insert(tensor.buffer) {
            true => Ok(self.refresh(tensor)),
            false => self.dense_copy(tensor),
        }
    }

    fn with_adjacent_rows(&mut self, tensor: &Tensor) -> Result<Tensor> {
        if tensor.view.has_adjacent_rows() { Ok(tensor.clone()) } else { self.copy(tensor) }
    }
}

//! What a language model takes and returns, and the inputs that a decoder makes for it.

use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, MAX_OPERANDS, Result, Scalar, Shape, bail, error};
use tenstow_ir::bytecode::{Axis, Executable, InputId, Instruction};
use tenstow_ir::decoder::{CacheType, DecoderInputs, Role, find_logits};
use tenstow_ir::expr::Entry;

use crate::exec::{Arguments, full_kv_shape};
use crate::module::{Loaded, Module};
use crate::plan::PlanRequest;
use crate::run::Input;

pub(super) struct Interface {
    inputs: DecoderInputs,
    /// The position of the logits among the outputs.
    pub logits: usize,
    pub vocabulary: usize,
    pub cache: CacheType,
    /// The most tokens that the model takes in one run.
    pub longest_piece: usize,
    /// How many positions the model has angles or embeddings for.
    pub positions: usize,
}

impl Interface {
    pub fn of(module: &Module) -> Result<Self> {
        let program = module.executable();
        let inputs = DecoderInputs::find(&program.inputs)?;
        inputs.require_caches(&program.inputs, program.kv_caches.iter().map(|spec| spec.input), !module.has_regions)?;
        let is_kv_cache = |output: usize| program.kv_caches.iter().any(|spec| spec.output == output);
        let logits = find_logits(program.outputs.iter().map(|spec| &spec.name[..]), is_kv_cache)?;
        let spec = &program.outputs[logits];
        let (DType::F32, Some(&Some(vocabulary @ 1..))) = (spec.dtype, spec.shape.last()) else {
            bail!(Unsupported, "its output '{}' is no float32 logits; compile the model as a decoder", spec.name);
        };
        let dtype = program.inputs[program.kv_caches[0].input].dtype;
        let cache = [CacheType::F32, CacheType::F16, CacheType::Int8].into_iter().find(|cache| cache.dtype() == dtype);
        let cache = cache.ok_or_else(|| error!(Unsupported, "a decoder cannot keep a KV cache of {dtype}"))?;
        let is_single = program.inputs[inputs.tokens].axes.last() == Some(&Axis::Fixed(1));
        let positions = position_tables(module, &inputs).min().unwrap_or(usize::MAX);
        Ok(Self { inputs, logits, vocabulary, cache, longest_piece: if is_single { 1 } else { usize::MAX }, positions })
    }

    /// The request for the largest run: the `piece` of tokens that fills the context.
    pub fn request<'a>(&self, module: &'a Module, context: usize, piece: usize) -> Result<PlanRequest<'a>> {
        Ok(PlanRequest::for_decoder(module, self.arguments(module.executable(), context - piece, piece)?, context))
    }

    pub fn is_mask(&self, input: InputId) -> bool {
        self.inputs.roles.contains(&(input, Role::Mask))
    }

    /// The sizes of a run in which `count` tokens follow `past` others.
    pub fn arguments(&self, program: &Executable, past: usize, count: usize) -> Result<Arguments> {
        let mut arguments = Arguments::new(program);
        for &spec in &program.kv_caches {
            arguments.accept_at(program, spec.input, None, &full_kv_shape(program, spec, 1, past))?;
        }
        for &(input, role) in &self.inputs.roles {
            arguments.accept_at(program, input, None, &shape(program, input, role, past, count))?;
        }
        Ok(arguments)
    }
}

/// The number of rows in each table of weights that is looked up by position: by an input of positions itself, or by the
/// operator that appends to a KV cache.
fn position_tables(module: &Module, inputs: &DecoderInputs) -> impl Iterator<Item = usize> {
    let program = module.executable();
    let appends =
        program.code.iter().filter(|any| matches!(any, Instruction::Launch { primitive: Primitive::KvAppend, .. }));
    let appends: Vec<_> = appends.filter_map(Instruction::node).collect();
    let mut operands = [(None, None); MAX_OPERANDS];
    program.code.iter().filter_map(move |instruction| match instruction {
        Instruction::AllocTensor { to, storage, shape, .. } => {
            operands[to.index()] = (module.loaded[*storage], shape.first().map(|&rows| program.expressions[rows]));
            None
        }
        Instruction::Launch { primitive: Primitive::Gather { batch_axes: 0 }, node, .. } => {
            let [(Some(Loaded::Weight(_)), Some(rows)), (indices, _), ..] = operands else { return None };
            let are_positions = matches!(indices, Some(Loaded::Input { input, .. }) if inputs.roles.contains(&(input, Role::Positions)));
            (are_positions || appends.contains(&node)).then(|| most(program, rows))?
        }
        _ => None,
    })
}

/// The most that a size can be, if it is a positive constant or one that a branch chooses.
fn most(program: &Executable, size: Entry) -> Option<usize> {
    let fixed = |entry| if let Entry::Fixed(value @ 1..) = entry { Some(value as usize) } else { None };
    let Entry::Symbol(symbol) = size else { return fixed(size) };
    let sets =
        program.code.iter().flat_map(|any| if let Instruction::SetDims(values) = any { &values[..] } else { &[] });
    let values = sets.filter(|&&(set, _)| set == symbol).map(|&(_, value)| fixed(program.expressions[value]));
    values.collect::<Option<Vec<_>>>()?.into_iter().max()
}

/// The shape of an input when `count` tokens follow `past` others.
fn shape(program: &Executable, input: InputId, role: Role, past: usize, count: usize) -> Shape {
    let mut shape = program.inputs[input].shape(|_| 1);
    *shape.last_mut().expect("an input with a role has an axis") =
        if role == Role::Mask { past + count } else { count };
    shape
}

/// The data of one input that a decoder makes.
struct Filled {
    input: InputId,
    role: Role,
    dtype: DType,
    shape: Shape,
    /// The elements, in words so that they are aligned for any type.
    words: Vec<u64>,
    /// The bytes of `words` that hold elements.
    bytes: usize,
}

/// The tokens, masks and positions of a run. Their memory is reused from run to run.
pub(super) struct FilledInputs {
    inputs: Vec<Filled>,
    /// How many ones the masks start with.
    ones: usize,
    /// The elements that are being added to one input.
    encoded: Vec<u8>,
}

impl FilledInputs {
    pub fn new(program: &Executable, interface: &Interface) -> Self {
        let empty = |&(input, role): &(InputId, Role)| {
            let (dtype, shape) = (program.inputs[input].dtype, shape(program, input, role, 0, 0));
            Filled { input, role, dtype, shape, words: Vec::new(), bytes: 0 }
        };
        Self { inputs: interface.inputs.roles.iter().map(empty).collect(), ones: 0, encoded: Vec::new() }
    }

    /// Makes the inputs for `tokens` that follow `past` others. The masks go on with zeros up to `mask_length`.
    pub fn fill(&mut self, past: usize, tokens: &[u32], mask_length: usize) {
        let ones = past + tokens.len();
        let kept_ones = std::mem::replace(&mut self.ones, ones).min(ones);
        for Filled { role, dtype, shape, words, bytes, .. } in &mut self.inputs {
            let (length, others) = shape.split_last_mut().expect("an input with a role has an axis");
            *length = if *role == Role::Mask { mask_length } else { tokens.len() };
            let count = *length * others.iter().product::<usize>();
            // Writing a whole mask for each token would take time in proportion to the context.
            let kept = if *role == Role::Mask && count == *length { kept_ones } else { 0 };
            let value = |index: usize| match role {
                Role::Tokens => tokens[index] as usize,
                Role::Mask => (index % *length < ones).into(),
                Role::Positions => past + index % *length,
            };
            self.encoded.clear();
            (kept..count).for_each(|index| Scalar::Int(value(index) as i128).write(*dtype, &mut self.encoded));
            *bytes = count * dtype.size();
            words.resize(bytes.div_ceil(size_of::<u64>()), 0);
            bytemuck::cast_slice_mut(words)[kept * dtype.size()..*bytes].copy_from_slice(&self.encoded);
        }
    }

    /// The inputs as a run takes them.
    pub fn named<'a>(&'a self, program: &'a Executable) -> impl Iterator<Item = (&'a str, Input<'a>)> + Clone {
        self.inputs.iter().map(|Filled { input, dtype, shape, words, bytes, .. }| {
            (&program.inputs[*input].name[..], Input::Host(*dtype, &bytemuck::cast_slice(words)[..*bytes], shape))
        })
    }
}

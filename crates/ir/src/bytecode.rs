//! A compiled model: its instructions, and the tables that they index.
//!
//! A new instruction is a variant of [`Instruction`]. The verifier, the disassembler, the `.stow` schema, and the VM's
//! binder (inside a region) or driver (between regions) then each get an arm for it.

use std::fmt;
use std::sync::Arc;

use tenstow_core::index::IndexVec;
use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, DeviceId, Encoding, Metadata, Scope, Weight};

use crate::dim::SymbolId;
use crate::{Expr, Expressions};

/// The most axes that a tensor can have.
pub const MAX_RANK: usize = 64;
/// The most elements that one [`Instruction::ReadDims`] reads.
pub const MAX_READ: usize = 64;
/// What an [`Instruction::Append`] expects where the parts of a storage may differ in size.
pub const UNEVEN_PARTS: i64 = -1;

tenstow_core::index_types! {
    /// A register that holds a storage.
    pub struct StorageRegister;
    /// A register that holds a typed view of a storage, which is an operand of the next launch.
    pub struct TensorRegister;
    /// A position in [`Executable::inputs`].
    pub struct InputId;
    /// A position in [`Executable::outputs`].
    pub struct OutputId;
    /// A position in [`Executable::weights`].
    pub struct WeightId;
    /// A position in [`Executable::code`].
    pub struct InstructionId;
    /// A position in [`Executable::data_sizes`].
    pub struct DataSizeId;
}

/// A place as a program names it. Its device is a position, which loading binds to a real device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PlaceId {
    /// The device's position among those that the model is loaded on.
    pub device: DeviceId,
    /// The kind of memory.
    pub scope: Scope,
}

impl PlaceId {
    /// The ordinary memory of a device.
    pub fn global(device: DeviceId) -> Self {
        Self { device, scope: Scope::Global }
    }
}

/// The two ends of an [`Instruction::DeviceCopy`]. They are on one device, or one of them is on the host.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The place of the source.
    pub from: PlaceId,
    /// The place of the target.
    pub to: PlaceId,
}

/// A node that runs on the host because its device does not support it.
#[derive(Clone, Debug)]
pub struct HostFallback {
    /// The model's name for the node.
    pub node: Arc<str>,
    /// The device that cannot run the node.
    pub device: DeviceId,
    /// Why the device cannot run it.
    pub reason: String,
}

/// One axis of an input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Axis {
    /// Only this size is accepted.
    Fixed(usize),
    /// Any size is accepted, and becomes the value of a symbol.
    Dynamic {
        /// The symbol that gets the size.
        symbol: SymbolId,
        /// What the file calls the axis, for messages.
        label: String,
    },
}

impl Axis {
    /// The symbol of a dynamic axis.
    pub fn symbol(&self) -> Option<SymbolId> {
        if let Self::Dynamic { symbol, .. } = *self { Some(symbol) } else { None }
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Dynamic { label, .. } => f.write_str(if label.is_empty() { "?" } else { label }),
        }
    }
}

/// An input that a program takes.
#[derive(Clone, Debug)]
pub struct InputSpec {
    /// The input's name.
    pub name: String,
    /// The type of the input's elements.
    pub dtype: DType,
    /// The input's shape.
    pub axes: Vec<Axis>,
}

impl InputSpec {
    /// The input's shape when its dynamic axes have the sizes that `value` gives their symbols.
    pub fn shape(&self, mut value: impl FnMut(SymbolId) -> i64) -> tenstow_core::Shape {
        let size = |axis: &Axis| match *axis {
            Axis::Fixed(size) => size,
            Axis::Dynamic { symbol, .. } => value(symbol) as usize,
        };
        self.axes.iter().map(size).collect()
    }

    /// Whether the input has the same shape in every run.
    pub fn is_fixed(&self) -> bool {
        self.axes.iter().all(|axis| axis.symbol().is_none())
    }
}

/// An output that a program returns.
#[derive(Clone, Debug)]
pub struct OutputSpec {
    /// The output's name.
    pub name: String,
    /// The type of the output's elements.
    pub dtype: DType,
    /// The size of each axis, where that is the same in every run. If the rank varies, this has the highest.
    pub shape: Vec<Option<usize>>,
    /// What the file calls each axis. It is empty if the file names none.
    pub labels: Vec<String>,
    /// What the output's numbers stand for, unless that is themselves.
    pub encoding: Option<Encoding>,
}

/// The strings of a model. Its program knows them only by their positions here.
#[derive(Clone, Debug, Default)]
pub struct Strings {
    /// Each string that the model mentions, once.
    pub table: Vec<String>,
    /// The names of the inputs that take [strings](Encoding::Strings).
    pub inputs: Vec<String>,
}

/// What a model's file says of an input or an output, before a variant settles it.
#[derive(Clone, Debug)]
pub struct Declaration {
    /// The tensor's name.
    pub name: String,
    /// The type of the tensor's elements.
    pub dtype: DType,
    /// The size of each axis that has a fixed one, unless the file declares no rank.
    pub shape: Option<Vec<Option<usize>>>,
    /// What the file calls each axis.
    pub labels: Vec<String>,
    /// Whether the tensor is an initializer, which a run may override.
    pub has_default: bool,
}

/// How a program differs from the other *variants* of its model. A program has fixed ranks and fixed weights, so a model
/// whose ranks or weights depend on the call has one for each kind of call.
#[derive(Clone, Debug, Default)]
pub struct Variance {
    /// The model's inputs that have a default or no declared rank. The program's own inputs say how it takes them.
    pub inputs: Vec<Declaration>,
    /// The model's outputs, if some input that has no default declares no rank.
    pub outputs: Vec<Declaration>,
    /// A function of the inputs' sizes that is 0 where this variant is the right one. It only guides the choice; the
    /// program's checks refuse what it cannot run.
    pub guard: Option<Expr>,
}

impl Variance {
    /// Whether the model can have other variants.
    pub fn is_open(&self) -> bool {
        !self.inputs.is_empty() || self.guard.is_some()
    }

    /// The declaration of the input `name`, if variants differ in it.
    pub fn input(&self, name: &str) -> Option<&Declaration> {
        self.inputs.iter().find(|declared| declared.name == name)
    }
}

/// An output that is an input with something appended, which a session can keep as a KV cache. Only a program of one
/// region has any.
#[derive(Clone, Copy, Debug)]
pub struct KvCacheSpec {
    /// The input that holds the past positions.
    pub input: InputId,
    /// The output that holds the past and the new positions.
    pub output: OutputId,
    /// The axis along which the KV cache grows.
    pub axis: usize,
}

/// A symbol whose value depends on data, or that counts the iterations of a loop.
#[derive(Clone, Debug)]
pub struct DataSize {
    /// The name by which users bound the size. It comes from the model's own names, and no other size has it.
    pub name: String,
    /// The node of the model that first needs the size.
    pub node: Arc<str>,
    /// The symbol that holds the size.
    pub symbol: SymbolId,
    /// What the size is.
    pub kind: DataSizeKind,
    /// The most that the size can be, if the model says. It is known by the time that the size is.
    pub bound: Option<Expr>,
}

/// What a [`DataSize`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataSizeKind {
    /// Any integer that is read from a tensor.
    Integer,
    /// A float that is read from a tensor. Its symbol holds the bits of an `f64`.
    Real,
    /// A boolean that is read from a tensor.
    Flag,
    /// How many elements an operator keeps, which is also read from a tensor.
    Count,
    /// The iterations so far of a loop that may end early.
    Iterations,
    /// The iterations so far of a loop that makes all its trips, and so is no concern of the user's.
    Trips,
}

/// One output of an [`Instruction::Ret`].
#[derive(Clone, Debug)]
pub struct ReturnValue {
    /// The storage that holds the output, densely.
    pub storage: StorageRegister,
    /// The output's shape is the last `rank` of these sizes; any others are 1.
    pub sizes: Vec<Expr>,
    /// The number of the output's axes.
    pub rank: Expr,
}

/// One instruction of a program.
///
/// A program starts with its `LoadInput`s and `LoadConst`s. The rest runs in *regions*, each of which is bound and planned
/// as a whole. A region starts at any instruction that makes or uses a tensor or tests a size, and runs up to the next
/// `EndRegion` or `Ret`. `ReadDims` and `Append` occur only between regions, and so do jumps backwards.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Instruction {
    /// Refuses the inputs unless `zero` is zero. Each `{}` in the message stands for one of `values`.
    Check { zero: Expr, node: Arc<str>, message: String, values: Vec<Expr> },
    /// Makes an input available as a storage, bringing it to the place if it is not there.
    LoadInput { to: StorageRegister, input: InputId, place: PlaceId },
    /// Makes a weight available as a storage.
    LoadConst { to: StorageRegister, weight: WeightId, place: PlaceId },
    /// Starts the life of a storage of uninitialised elements. It is planned into the arena if its region kills it,
    /// and is otherwise a block of its own.
    AllocStorage { to: StorageRegister, dtype: DType, shape: Vec<Expr>, place: PlaceId },
    /// Makes a view of a storage, which is the next operand of the next launch.
    AllocTensor { to: TensorRegister, storage: StorageRegister, shape: Vec<Expr>, strides: Vec<Expr>, offset: Expr },
    /// Runs a primitive from `inputs` into `output` and then any `more_outputs`. If it can fail on data, `blame` lists
    /// the program's inputs that this data comes from.
    Launch {
        primitive: Primitive,
        inputs: Vec<TensorRegister>,
        output: TensorRegister,
        more_outputs: Vec<TensorRegister>,
        dims: Vec<Expr>,
        node: Arc<str>,
        blame: Vec<InputId>,
    },
    /// Copies a whole storage to one of the same shape in another place, on behalf of `node`.
    DeviceCopy { from: StorageRegister, to: StorageRegister, route: Route, node: Arc<str> },
    /// Ends the life of a storage, if the register holds one.
    Kill(StorageRegister),
    /// Kills `to`, and hands it the storage of `from`. Nothing is copied.
    Move { from: StorageRegister, to: StorageRegister },
    /// Copies a storage to the end of another on the same device, which grows. `expected` estimates how many such
    /// copies there will be, so that it grows once, or is [`UNEVEN_PARTS`].
    Append { from: StorageRegister, to: StorageRegister, expected: Expr, node: Arc<str> },
    /// Waits for a storage, and gives its elements to the symbols from `first_symbol` on.
    ReadDims { from: StorageRegister, first_symbol: SymbolId },
    /// Gives symbols new values, all of which are computed first.
    SetDims(Vec<(SymbolId, Expr)>),
    /// Continues at `otherwise` if the condition is zero.
    If { condition: Expr, otherwise: InstructionId },
    /// Continues at the given instruction.
    Goto(InstructionId),
    /// Ends a region.
    EndRegion,
    /// Ends the program.
    Ret(Vec<ReturnValue>),
}

impl Instruction {
    /// The instruction to which this one may jump.
    pub fn target_mut(&mut self) -> Option<&mut InstructionId> {
        match self {
            Self::If { otherwise: target, .. } | Self::Goto(target) => Some(target),
            _ => None,
        }
    }

    /// The node of the model on whose behalf the instruction works, if it names one.
    pub fn node(&self) -> Option<&Arc<str>> {
        match self {
            Self::Check { node, .. }
            | Self::Launch { node, .. }
            | Self::DeviceCopy { node, .. }
            | Self::Append { node, .. } => Some(node),
            _ => None,
        }
    }

    /// Whether the instruction is one of the loads with which a program starts.
    pub fn is_load(&self) -> bool {
        matches!(self, Self::LoadInput { .. } | Self::LoadConst { .. })
    }
}

/// A model as bytecode, for any input shapes. `W` describes a weight: by default as something that can be read.
#[derive(Clone)]
pub struct Executable<W = Weight> {
    /// How many devices the program's places can name.
    pub device_count: usize,
    /// Which of those devices is the host.
    pub host: DeviceId,
    /// The inputs that the program takes.
    pub inputs: IndexVec<InputId, InputSpec>,
    /// The names of the weights that the model's file also lists as inputs, but that no run can override.
    pub frozen_inputs: Vec<String>,
    /// The outputs that the program returns.
    pub outputs: IndexVec<OutputId, OutputSpec>,
    /// The strings that the inputs and outputs can stand for.
    pub strings: Strings,
    /// The outputs that a session can keep and append to in place.
    pub kv_caches: Vec<KvCacheSpec>,
    /// The sizes that the instructions use.
    pub expressions: Expressions,
    /// The program's constants.
    pub weights: IndexVec<WeightId, W>,
    /// The instructions.
    pub code: IndexVec<InstructionId, Instruction>,
    /// The nodes that run on the host in place of their device.
    pub fallbacks: Vec<HostFallback>,
    /// The number of storage registers.
    pub storage_registers: usize,
    /// The number of symbols.
    pub symbols: usize,
    /// What the model's file says about it.
    pub metadata: Metadata,
    /// Whether `ReadDims` gives integers as they are. Programs of format version 1 rely on its saturating them.
    pub reads_exactly: bool,
    /// The sizes that depend on data, in the order of their symbols. Programs of format version 1 list none.
    pub data_sizes: IndexVec<DataSizeId, DataSize>,
    /// Which calls the program serves, if its model has variants.
    pub variance: Variance,
}

impl<W> Executable<W> {
    /// The first instruction after the loads.
    pub fn entry(&self) -> InstructionId {
        InstructionId::new(self.code.iter().take_while(|instruction| instruction.is_load()).count())
    }

    /// The number of the inputs' dynamic axes, which are the first symbols.
    pub fn dynamic_axes(&self) -> usize {
        self.inputs.iter().flat_map(|input| &input.axes).filter_map(Axis::symbol).count()
    }

    /// The data size that a symbol holds, if it holds one.
    pub fn data_size(&self, symbol: SymbolId) -> Option<DataSizeId> {
        self.data_sizes.binary_search_by_key(&symbol, |size| size.symbol).ok()
    }

    /// The same program with other descriptions of its weights.
    pub fn with_weights<V>(self, weights: IndexVec<WeightId, V>) -> Executable<V> {
        Executable {
            device_count: self.device_count,
            host: self.host,
            inputs: self.inputs,
            frozen_inputs: self.frozen_inputs,
            strings: self.strings,
            outputs: self.outputs,
            kv_caches: self.kv_caches,
            expressions: self.expressions,
            weights,
            code: self.code,
            fallbacks: self.fallbacks,
            storage_registers: self.storage_registers,
            symbols: self.symbols,
            metadata: self.metadata,
            reads_exactly: self.reads_exactly,
            data_sizes: self.data_sizes,
            variance: self.variance,
        }
    }
}

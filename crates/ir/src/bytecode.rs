//! A compiled model.

use std::fmt;
use std::sync::Arc;

use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, Metadata, Scope, Weight};

use crate::{Expr, Expressions};

/// A register that holds a storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StorageRegister(pub usize);

/// A register that holds a typed view of a storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorRegister(pub usize);

/// A place as a program names it: the device is a role, which loading binds to a real one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Role {
    /// The device's position among those that the model is loaded on.
    pub device: usize,
    /// The kind of memory.
    pub scope: Scope,
}

impl Role {
    /// The ordinary memory of a device.
    pub fn global(device: usize) -> Self {
        Self { device, scope: Scope::Global }
    }
}

/// A node that runs on the host because its device cannot run it.
#[derive(Clone, Debug)]
pub struct Declined {
    /// What the model calls it.
    pub node: Arc<str>,
    /// The device that declined it.
    pub device: usize,
    /// Why.
    pub reason: String,
}

/// One axis of an input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Axis {
    /// Only this size is accepted.
    Fixed(usize),
    /// Any size is accepted, and becomes the value of a symbol.
    Dynamic {
        /// The number of the symbol.
        symbol: usize,
        /// What the file calls the axis, for messages.
        label: String,
    },
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Dynamic { label, .. } => f.write_str(if label.is_empty() { "?" } else { label }),
        }
    }
}

/// What a program takes.
#[derive(Clone, Debug)]
pub struct InputSpec {
    /// Its name.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// Its shape.
    pub axes: Vec<Axis>,
}

/// What a program returns.
#[derive(Clone, Debug)]
pub struct OutputSpec {
    /// Its name.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// The size of each axis, where that is the same in every run. If the rank varies, this has the highest.
    pub shape: Vec<Option<usize>>,
    /// What the file calls each axis, or none at all.
    pub labels: Vec<String>,
}

/// An output that is an input with something appended, in a program of one region.
#[derive(Clone, Copy, Debug)]
pub struct Cache {
    /// The position of the input.
    pub input: usize,
    /// The position of the output.
    pub output: usize,
    /// The axis along which it grows.
    pub axis: usize,
}

/// One output of a run.
#[derive(Clone, Debug)]
pub struct Returned {
    /// What holds it, densely.
    pub storage: StorageRegister,
    /// Its shape is the last `rank` of these sizes; any others are 1.
    pub sizes: Vec<Expr>,
    /// The number of its axes.
    pub rank: Expr,
}

/// One step of a program.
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
    LoadInput { to: StorageRegister, input: usize, place: Role },
    /// Makes a weight available as a storage.
    LoadConst { to: StorageRegister, weight: usize, place: Role },
    /// Starts the life of a storage of uninitialised elements. It is planned into the arena if its region kills it,
    /// and is otherwise a block of its own.
    AllocStorage { to: StorageRegister, dtype: DType, shape: Vec<Expr>, place: Role },
    /// Makes a view of a storage.
    AllocTensor { to: TensorRegister, storage: StorageRegister, shape: Vec<Expr>, strides: Vec<Expr>, offset: Expr },
    /// Runs a primitive. If it can fail on data, `blame` lists the program's inputs that this data comes from.
    Launch {
        primitive: Primitive,
        inputs: Vec<TensorRegister>,
        output: TensorRegister,
        dims: Vec<Expr>,
        node: Arc<str>,
        blame: Vec<usize>,
    },
    /// Copies a whole storage to one of the same shape in another place, for the node named. The places are on one
    /// device, or one of them is the host.
    DeviceCopy { from: StorageRegister, to: StorageRegister, places: [Role; 2], node: Arc<str> },
    /// Ends the life of a storage, if the register holds one.
    Kill(StorageRegister),
    /// Kills `to`, and hands it the storage of `from`. Nothing is copied.
    Move { from: StorageRegister, to: StorageRegister },
    /// Copies a storage to the end of another on the same device, which grows. About `expected` are to come in all.
    Append { from: StorageRegister, to: StorageRegister, expected: Expr, node: Arc<str> },
    /// Waits for a storage, and gives its elements to the symbols from `first_symbol` on.
    ReadDims { from: StorageRegister, first_symbol: usize },
    /// Gives symbols new values, all of which are computed first.
    SetDims(Vec<(usize, Expr)>),
    /// Continues at `otherwise` if the condition is zero.
    If { condition: Expr, otherwise: usize },
    /// Continues at this instruction.
    Goto(usize),
    /// Ends a region.
    EndRegion,
    /// Ends the program.
    Ret(Vec<Returned>),
}

impl Instruction {
    /// Where it may jump to.
    pub fn target_mut(&mut self) -> Option<&mut usize> {
        match self {
            Self::If { otherwise: target, .. } | Self::Goto(target) => Some(target),
            _ => None,
        }
    }
}

/// A model as bytecode, for any input shapes.
pub struct Executable {
    /// What it takes.
    pub inputs: Vec<InputSpec>,
    /// The weights that its file also lists as inputs.
    pub frozen_inputs: Vec<String>,
    /// What it returns.
    pub outputs: Vec<OutputSpec>,
    /// The outputs that a session can keep and append to in place.
    pub caches: Vec<Cache>,
    /// The sizes that its instructions use.
    pub expressions: Expressions,
    /// Its constants.
    pub weights: Vec<Weight>,
    /// Its instructions.
    pub code: Vec<Instruction>,
    /// The nodes that a device could not run.
    pub declined: Vec<Declined>,
    /// The number of storage registers.
    pub storage_registers: usize,
    /// The number of symbols.
    pub symbols: usize,
    /// What its file says about it.
    pub metadata: Metadata,
    /// Whether `ReadDims` gives integers as they are. Programs of format version 1 rely on its saturating them.
    pub reads_exactly: bool,
}

//! What the binder makes: everything about a region that depends only on sizes.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, LazyLock, Mutex};

use tenstow_alloc::Lifetime;
use tenstow_core::index::IndexVec;
use tenstow_core::memory::{Access, Image, Texture};
use tenstow_core::{DType, DeviceId, Kernel, Packing, PerDevice, Scope, Shape, Weight};
use tenstow_ir::bytecode::{InputId, InstructionId, OutputId, StorageRegister, WeightId};
use tenstow_ir::dim::SymbolId;

use super::kv_layout::{KvCacheId, Pitched};
use super::replay::Replay;
use crate::demand::Demand;
use crate::weights::{ChunkId, ResidencySnapshot, Rows};

/// Tiles are no smaller than this, since launches would outweigh their work. Tests set `TENSTOW_SMALLEST_TILE` to reach
/// them with small tensors.
pub(super) static SMALLEST_TILE: LazyLock<usize> = LazyLock::new(|| {
    std::env::var("TENSTOW_SMALLEST_TILE").ok().and_then(|bytes| bytes.parse().ok()).unwrap_or(256 << 10)
});

tenstow_core::index_types! {
    /// A position in [`Binding::storages`].
    pub(crate) struct StorageId;
    /// A position in [`Binding::slots`].
    pub(crate) struct SlotId;
    /// A position in [`DevicePart::images`].
    pub(crate) struct ImageId;
}

/// Which memory a storage is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Location {
    Input(InputId),
    Output(OutputId),
    /// A resident chunk of weights.
    Chunk(ChunkId),
    /// No memory: the storage stands for a weight that is not resident, which each launch must read first.
    Streamed(WeightId),
    /// A block of its own, for a storage that lives in more than one region.
    Slot(SlotId),
    KvCache(KvCacheId),
    Arena,
    Image(ImageId),
    /// Inside another storage, and `advance` bytes further on each time that its step is [repeated](Repeat).
    Part {
        whole: StorageId,
        advance: isize,
    },
    /// On the host, but in the unified memory of another device's storage, which each step that uses it maps.
    Mapped(StorageId),
    /// No memory: the storage stands for an output that the run does not ask for.
    Unwanted,
}

/// An input or an output that the caller has, or wants, in a texture of `device`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct TextureEdge {
    pub location: Location,
    pub device: DeviceId,
    pub scope: Scope,
}

/// Memory that views look into, for as long as a region runs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Storage {
    pub location: Location,
    pub device: DeviceId,
    /// Where the storage starts in its location.
    pub offset: usize,
    /// The size of the storage's elements when they are dense.
    pub bytes: usize,
    pub dtype: DType,
    pub packing: Packing,
    pub texture: Option<Texture>,
    /// How the storage lies in its KV cache, if it is in one.
    pub pitched: Option<Pitched>,
}

impl Storage {
    /// A plain buffer at the start of `location`.
    pub fn at(location: Location, Extent { device, dtype, bytes }: Extent) -> Self {
        Self { location, device, offset: 0, bytes, dtype, packing: Packing::Strided, texture: None, pitched: None }
    }

    /// A plain buffer in the arena, whose offset is assigned later.
    pub fn in_arena(device: DeviceId, dtype: DType, bytes: usize) -> Self {
        Self::at(Location::Arena, Extent { device, dtype, bytes })
    }

    pub fn extent(&self) -> Extent {
        Extent { device: self.device, dtype: self.dtype, bytes: self.bytes }
    }
}

/// All that a region needs to know about a storage that it inherits from an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub device: DeviceId,
    pub dtype: DType,
    pub bytes: usize,
}

/// A storage that lives in more than one region, and so is a block of its own.
pub(crate) struct Slot {
    pub extent: Extent,
    /// The register that holds the storage before the region, unless the region allocates it.
    pub from: Option<StorageRegister>,
    /// The register that holds the storage afterwards, unless the region kills it.
    pub to: Option<StorageRegister>,
}

/// One output of a region that returns.
pub(crate) struct Output {
    pub storage: StorageId,
    pub device: DeviceId,
    pub shape: Shape,
    /// `Location::Output`, unless an earlier region wrote the output or it is a KV cache.
    pub location: Location,
}

impl Output {
    /// Whether the region writes the output to new memory.
    pub fn is_fresh(&self) -> bool {
        matches!(self.location, Location::Output(_))
    }
}

/// An image that a region needs.
#[derive(Clone, Debug)]
pub(crate) struct ImageNeed {
    pub image: Image,
    /// The part of the image arena that the image lies over, if it has no memory of its own.
    pub over: Option<Range<usize>>,
}

/// What a step does.
pub(crate) enum Work {
    /// Launches a kernel, whose `operands` are `input_count` inputs and then its outputs.
    Kernel { kernel: Arc<dyn Kernel>, operands: Vec<StorageId>, input_count: usize, scratch: StorageId },
    /// Copies a whole storage between the host and the step's device, in either direction, unless one end maps the other.
    Transfer { from: StorageId, to: StorageId },
    /// Reads from a weight that is not resident.
    Read(Box<WeightRead>),
}

/// The operands of a step that streams a weight into the arena.
pub(crate) struct WeightRead {
    pub selection: Selection,
    pub target: StorageId,
    /// Host memory that is filled first and then uploaded, unless it maps the target. It is empty if the target is on the host.
    pub host_target: StorageId,
    /// The loader's staging, on the host.
    pub staging: StorageId,
}

/// Which part of a weight a [`WeightRead`] reads.
pub(crate) enum Selection {
    /// A slice that is known when the region is bound, which may be the whole weight.
    Slice(Weight),
    /// The rows of a table that `indices` pick. Unless those are on the host, they are read in `host_indices`.
    Rows { rows: Box<Rows>, indices: StorageId, host_indices: StorageId },
}

impl Work {
    /// The storages that the work leaves its results in.
    pub fn outputs(&self) -> &[StorageId] {
        match self {
            Self::Kernel { operands, input_count, .. } => &operands[*input_count..],
            Self::Transfer { to, .. } => std::slice::from_ref(to),
            Self::Read(read) => std::slice::from_ref(&read.target),
        }
    }

    /// The storages that the work reads.
    pub fn inputs(&self) -> impl Iterator<Item = StorageId> {
        let inputs = match self {
            Self::Kernel { operands, input_count, .. } => &operands[..*input_count],
            Self::Transfer { from, .. } => std::slice::from_ref(from),
            Self::Read(read) => match &read.selection {
                Selection::Slice(_) => &[],
                Selection::Rows { indices, .. } => std::slice::from_ref(indices),
            },
        };
        inputs.iter().copied()
    }

    /// Whether the work reads or writes `storage`, other than as scratch.
    pub fn uses(&self, storage: StorageId) -> bool {
        self.outputs().contains(&storage) || self.inputs().any(|input| input == storage)
    }

    /// The storages that the work uses only while it lasts.
    pub fn scratch(&self) -> Vec<StorageId> {
        match self {
            Self::Kernel { scratch, .. } => vec![*scratch],
            Self::Transfer { .. } => Vec::new(),
            Self::Read(read) => match read.selection {
                Selection::Slice(_) => vec![read.host_target, read.staging],
                Selection::Rows { host_indices, .. } => vec![read.host_target, read.staging, host_indices],
            },
        }
    }
}

/// One piece of work on one device. The lifetimes of an arena count in steps.
pub(crate) struct Step {
    pub work: Work,
    pub device: DeviceId,
    /// The instruction that the step comes from. One instruction may give several steps, or none.
    pub instruction: InstructionId,
    /// The part of [`Binding::allocated`] whose life starts with this step.
    pub allocated: Range<usize>,
    /// The shape of the step's first output.
    pub output_shape: Shape,
    /// The [mappings](Location::Mapped) that the step uses, with what it does to each.
    pub mapped: Box<[(StorageId, Access)]>,
}

/// Steps that run several times in a row, once for each of some tiles.
#[derive(Clone)]
pub(crate) struct Repeat {
    pub steps: Range<usize>,
    pub count: usize,
}

/// One device's part of a binding.
#[derive(Clone, Debug, Default)]
pub(crate) struct DevicePart {
    /// Each storage in the device's arena, with its size and its steps.
    pub arena: Vec<(StorageId, Lifetime)>,
    pub arena_bytes: usize,
    /// The most arena bytes that are live at one step, which is a lower bound on `arena_bytes`.
    pub arena_floor_bytes: usize,
    pub images: IndexVec<ImageId, ImageNeed>,
    /// The size of the arena that the images lie over, if they lie over one.
    pub image_arena_bytes: usize,
    /// The memory of the images, whether that is their arena or their own.
    pub texture_bytes: usize,
    /// The number of steps that launch a kernel, not counting their repeats.
    pub launches: usize,
    /// Whether a kernel on the device may report a bad index after its launch.
    pub needs_report: bool,
}

/// How much speed a binding gives up for memory. By default it gives up none.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Squeeze {
    /// The bytes of tensors that tiles are to bring the arenas down to, if there are to be any tiles.
    pub tile_target: Option<usize>,
    /// The scratch that each kernel is to keep within, if there is a bound.
    pub scratch_bytes: Option<usize>,
}

/// A region that is ready to run. It holds while its fields from `symbols` to `squeeze` stay as they are.
#[derive(Default)]
pub(crate) struct Binding {
    /// A number that no other binding has.
    pub serial: u64,
    /// The symbols that the binding depends on, with their values.
    pub symbols: Vec<(SymbolId, i64)>,
    /// The registers that the binding depends on, with what they held.
    pub inherited: Vec<(StorageRegister, Option<Extent>)>,
    pub residency: ResidencySnapshot,
    pub texture_edges: Vec<TextureEdge>,
    pub demand: Option<Arc<Demand>>,
    pub squeeze: Squeeze,
    /// Whether a run under a squeeze has settled on it. Otherwise it may only have been tried.
    pub is_settled: AtomicBool,
    /// The most scratch that any kernel has.
    pub scratch_bytes: usize,
    /// The most bytes of tensors that would be live in the arenas without tiles.
    pub untiled_bytes: usize,
    /// The most bytes of tensors that are live in them. Scratch and streamed weights come on top.
    pub tensor_bytes: usize,
    /// The symbols that the region sets, with their new values.
    pub sets: Vec<(SymbolId, i64)>,
    /// The instruction after the region, unless the region returns.
    pub next: Option<InstructionId>,
    pub slots: IndexVec<SlotId, Slot>,
    pub storages: IndexVec<StorageId, Storage>,
    /// The storages that the region allocates, in that order.
    pub allocated: Vec<StorageId>,
    pub steps: Vec<Step>,
    /// The steps that run more than once, in order.
    pub repeats: Vec<Repeat>,
    pub outputs: IndexVec<OutputId, Output>,
    pub devices: PerDevice<DevicePart>,
    /// What earlier runs have learnt of the steps.
    pub replay: Mutex<Replay>,
}

impl Binding {
    /// The bytes of the arenas and the textures on all the devices.
    pub fn bytes(&self) -> usize {
        self.devices.iter().flat_map(|part| [part.arena_bytes, part.texture_bytes]).fold(0, usize::saturating_add)
    }

    /// Whether `work` is a transfer between a storage and its own mapping, which has nothing to copy.
    pub fn is_idle(&self, work: &Work) -> bool {
        let maps = |a: StorageId, b| self.storages[a].location == Location::Mapped(b);
        matches!(*work, Work::Transfer { from, to } if maps(from, to) || maps(to, from))
    }

    /// Whether the tensors take more than the smallest tiles would.
    pub fn may_gain_by_tiles(&self) -> bool {
        self.untiled_bytes > *SMALLEST_TILE
    }

    /// The bytes of a device's storages at the locations that count.
    pub fn bytes_at(&self, device: DeviceId, counts: fn(Location) -> bool) -> usize {
        let storages = self.storages.iter().filter(|storage| storage.device == device && counts(storage.location));
        storages.map(|storage| storage.bytes).fold(0, usize::saturating_add)
    }
}

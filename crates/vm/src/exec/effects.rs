//! What the interpreter leaves to its caller: everything that a real run does and a dry run only notes.

use std::ops::Range;

use tenstow_core::memory::{Block, MemoryRange};
use tenstow_core::{DeviceId, Result};
use tenstow_ir::bytecode::{DataSizeId, InputId, InstructionId, OutputId};

use super::frame::Frame;
use super::workspace::{ArenaPolicy, LockedWorkspace};
use crate::bind::Binding;
use crate::weights::PinnedWeights;

/// What a `ReadDims` instruction reads.
pub(crate) enum ReadSource {
    Input(InputId),
    /// A storage that an earlier region has written.
    Storage(DeviceId, MemoryRange),
}

/// A region that has all its memory.
#[derive(Clone, Copy)]
pub(crate) struct ReadyRegion<'a, 'lock> {
    pub binding: &'a Binding,
    pub frame: &'a Frame,
    pub workspace: &'a LockedWorkspace<'lock>,
    pub weights: &'a PinnedWeights<'lock>,
}

/// A loop whose condition holds, before one of its iterations.
pub(crate) struct Loop {
    /// The size that counts the iterations.
    pub counter: DataSizeId,
    /// The most trips that the model allows.
    pub trips: i64,
    pub body: Range<InstructionId>,
}

/// Where a run goes from the head of a [`Loop`].
pub(crate) enum Passage {
    Iterate,
    Leave,
    /// The run cannot know when the loop ends, and ends here.
    Unknown,
}

/// The work of a run, and the memory of its outputs.
pub(crate) trait Effects {
    /// Whether the run goes on. The interpreter asks before each jump and each region.
    fn proceeds(&mut self) -> Result<bool>;

    /// Whether the run returns without waiting for its devices.
    fn is_queued(&self) -> bool {
        false
    }

    /// Fills `bytes` once the work so far has finished. Returns false if they cannot be known.
    fn read(&mut self, from: ReadSource, bytes: &mut [u8], workspace: &LockedWorkspace<'_>) -> Result<bool>;

    /// The value to go on with for a size that cannot be read, of which the model sets this `bound`.
    fn assume(&mut self, _size: DataSizeId, _bound: Option<i64>) -> Option<i64> {
        None
    }

    /// Whether some size so far has been taken at its bound, so that the run stands for those with smaller ones too.
    fn has_assumed(&self) -> bool {
        false
    }

    /// Decides whether a loop goes on. It may first advance `frame` past iterations that would change nothing.
    fn enter(&mut self, _head: Loop, _frame: &mut Frame) -> Passage {
        Passage::Iterate
    }

    /// Queues a copy within a device.
    fn copy(&mut self, device: DeviceId, from: MemoryRange, to: MemoryRange) -> Result<()>;

    /// Frees all the memory that the outputs have.
    fn release_outputs(&mut self);

    /// Frees the outputs' memory that is of no use to the region, if that is the last. It first refuses outputs that
    /// cannot go where the caller wants them.
    fn reset_outputs(&mut self, binding: &Binding) -> Result<()>;

    /// Gets memory for the outputs that the region writes. It may be called again after a failure.
    fn reserve_outputs(&mut self, binding: &Binding, policy: ArenaPolicy) -> Result<()>;

    /// Queues the steps of a region.
    fn execute(&mut self, region: ReadyRegion<'_, '_>) -> Result<()>;

    /// Waits for all the work or makes it pending on its memory, after which the outputs that the last region wrote
    /// hold data.
    fn finish(
        &mut self,
        binding: &Binding,
        frame: &Frame,
        weights: &PinnedWeights<'_>,
        workspace: &mut LockedWorkspace<'_>,
    ) -> Result<()>;

    /// Makes a block that an earlier region wrote the memory of an output.
    fn adopt(&mut self, binding: &Binding, output: OutputId, block: Block);

    /// Sends the outputs, which all hold data now, to where the caller wants them.
    fn deliver(&mut self, binding: &Binding) -> Result<()>;

    /// Notes the symbols as a run leaves them, however it ends.
    fn note_end(&mut self, _frame: &Frame) {}

    /// Cleans up after a run that ends early. When it returns, no kernel of the run is still running.
    fn abandon(&mut self);
}

//! Which launches of a binding repeat from run to run, and the recordings that replay them.
//!
//! A recording holds its kernels' arguments, so it serves only while each of its steps keeps its kernel and its memory. The
//! steps that keep changing, such as attention over a growing KV cache or the writing of a new output, are launched by
//! themselves between the recordings.

use std::ops::Range;
use std::sync::Arc;

use tenstow_core::memory::MemoryRange;
use tenstow_core::{DeviceId, Kernel, Recording};

/// The fewest steps that are worth a recording.
pub(crate) const SHORTEST: usize = 4;

/// The replays after which a recording has paid for its making.
const PAID: u32 = 16;

/// All that a launch's arguments depend on.
pub(crate) struct Fingerprint<'a> {
    pub device: DeviceId,
    pub kernel: &'a Arc<dyn Kernel>,
    /// The operands, the scratch and the report.
    pub ranges: &'a [MemoryRange],
}

#[derive(Default)]
struct History {
    /// The last launch, if it could be recorded. The kernel is held, so that no other can get its address.
    last: Option<(DeviceId, Arc<dyn Kernel>, Vec<MemoryRange>)>,
    /// How many runs in a row have repeated that launch.
    repeats: u32,
    /// How often the step has spoilt a recording that had not paid. Each time doubles the repeats that it needs.
    spoilt: u32,
}

impl History {
    fn is_steady(&self) -> bool {
        self.repeats >> self.spoilt > 0
    }

    fn device(&self) -> Option<DeviceId> {
        self.last.as_ref().map(|&(device, ..)| device)
    }
}

struct Recorded {
    steps: Range<usize>,
    recording: Box<dyn Recording>,
    replays: u32,
}

/// What to do with the next steps of a run.
pub(crate) enum Stretch<'a> {
    /// Launch one step.
    Launch,
    /// Record the steps before this one, and ask again.
    Record(usize),
    /// Replay the steps before this one.
    Replay(usize, &'a dyn Recording),
}

#[derive(Default)]
pub(crate) struct Replay {
    /// The recording that starts at each step, if any. They come first, so that they are dropped before their kernels.
    recorded: Vec<Option<Recorded>>,
    steps: Vec<History>,
}

impl Replay {
    /// Makes room for the steps, and says whether this is their first run.
    pub fn begin(&mut self, steps: usize) -> bool {
        let is_first = self.steps.is_empty();
        self.steps.resize_with(steps, History::default);
        self.recorded.resize_with(steps, || None);
        is_first
    }

    /// Notes this run's launch of a step, or that it cannot be recorded. Each step is noted before any is asked about.
    pub fn note(&mut self, step: usize, launch: Option<Fingerprint<'_>>) {
        let history = &mut self.steps[step];
        let is_same = launch
            .as_ref()
            .zip(history.last.as_ref())
            .is_some_and(|(new, (_, kernel, ranges))| Arc::ptr_eq(new.kernel, kernel) && new.ranges == ranges);
        if is_same {
            history.repeats = history.repeats.saturating_add(1);
        } else {
            history.repeats = 0;
            history.last = launch.map(|new| (new.device, Arc::clone(new.kernel), new.ranges.to_vec()));
        }
    }

    /// What to do from step `first` on.
    pub fn next(&mut self, first: usize) -> Stretch<'_> {
        let has_changed = |history: &History| history.repeats == 0;
        let is_spoilt = |recorded: &mut Recorded| self.steps[recorded.steps.clone()].iter().any(has_changed);
        if let Some(Recorded { steps, replays: ..PAID, .. }) = self.recorded[first].take_if(is_spoilt) {
            self.steps[steps].iter_mut().filter(|history| has_changed(history)).for_each(Self::distrust);
        }
        if self.recorded[first].is_none() {
            let device = self.steps[first].device();
            let joins = |&step: &usize| {
                self.steps[step].is_steady() && self.steps[step].device() == device && self.recorded[step].is_none()
            };
            let count = (first..self.steps.len()).take_while(joins).count();
            return if count < SHORTEST { Stretch::Launch } else { Stretch::Record(first + count) };
        }
        let recorded = self.recorded[first].as_mut().expect("there is a recording");
        recorded.replays = recorded.replays.saturating_add(1);
        Stretch::Replay(recorded.steps.end, &*recorded.recording)
    }

    /// Keeps the recording of `steps`, or if it could not be made, waits longer before the next try.
    pub fn keep(&mut self, steps: Range<usize>, recording: Option<Box<dyn Recording>>) {
        match recording {
            Some(recording) => {
                self.recorded[steps.start] = Some(Recorded { steps: steps.clone(), recording, replays: 0 })
            }
            None => self.steps[steps].iter_mut().for_each(Self::distrust),
        }
    }

    /// Forgets every recording, after a run that has not asked about all the steps that it noted.
    pub fn forget(&mut self) {
        self.recorded.fill_with(|| None);
    }

    fn distrust(history: &mut History) {
        (history.repeats, history.spoilt) = (0, (history.spoilt + 1).min(u32::BITS - 1));
    }
}

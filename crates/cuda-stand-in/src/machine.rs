//! The state of the pretend cards.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::audit::{self, Meter};
use crate::cubin::Cubin;
use crate::cublas::{Descriptor, Gemm};

/// Device addresses start here, where the host faults if it touches them.
const FIRST_DEVICE_ADDRESS: usize = 1 << 56;

/// A command on a stream.
#[derive(Clone)]
pub enum Work {
    Allocate(usize),
    Free(usize),
    Upload {
        from: usize,
        to: usize,
        bytes: usize,
    },
    Download {
        from: usize,
        to: usize,
        bytes: usize,
    },
    Copy {
        from: usize,
        to: usize,
        bytes: usize,
    },
    Fill {
        to: usize,
        pattern: Vec<u8>,
        pitch: usize,
        count: usize,
    },
    Launch {
        module: usize,
        blocks: u32,
        threads: u32,
        arguments: Vec<Vec<u8>>,
    },
    Gemm(Box<Gemm>),
    /// Waits until another stream has reached a position.
    Wait(StreamPosition),
}

/// A place in the order of a stream's work.
#[derive(Clone, Copy)]
pub struct StreamPosition {
    /// The index of the stream.
    pub stream: usize,
    /// How many of the stream's commands come before the place.
    pub count: usize,
}

pub struct Event {
    pub context: usize,
    /// Where the event was last recorded, if it has been.
    pub recorded: Option<StreamPosition>,
}

/// A loaded kernel.
pub struct Module {
    pub context: usize,
    pub cubin: Arc<Cubin>,
}

#[derive(Default)]
pub struct Stream {
    pub context: usize,
    pub queued: VecDeque<Work>,
    pub done: usize,
    pub destroyed: bool,
    /// The commands that have gone into a graph instead, while the stream is captured.
    pub captured: Option<Vec<Work>>,
}

pub struct DeviceBlock {
    pub bytes: Vec<u8>,
    pub context: usize,
    /// Whether the memory may be used. That of a stream-ordered allocation may not until its stream reaches it.
    pub exists: bool,
    pub is_ordered: bool,
}

/// The state of both cards and of their driver.
pub struct Machine {
    pub streams: Vec<Stream>,
    pub events: BTreeMap<usize, Event>,
    pub device: BTreeMap<usize, DeviceBlock>,
    pub pinned: BTreeMap<usize, Box<[u128]>>,
    pub modules: BTreeMap<usize, Module>,
    /// The commands of each graph, and of each instance of one.
    pub graphs: BTreeMap<usize, Vec<Work>>,
    pub descriptors: BTreeMap<usize, Descriptor>,
    /// How many more calls that can fail succeed, before one fails.
    pub calls_until_failure: usize,
    pub retained: usize,
    pub faults: usize,
    pub pageable_copies: usize,
    pub gemms: usize,
    /// How often the host has queued a kernel, a GEMM or a graph.
    pub launches: usize,
    /// The largest allocation that the stream-ordered allocator gives.
    pub ordered_bytes: usize,
    /// How often the host has waited for a stream or an event.
    pub synchronizations: usize,
    /// Whether a kernel or a GEMM has run during this call, which has therefore waited for the card.
    pub has_computed: bool,
    /// How many more allocations succeed.
    pub allowance: usize,
    next: usize,
}

pub fn machine() -> MutexGuard<'static, Machine> {
    static MACHINE: Mutex<Machine> = Mutex::new(Machine {
        streams: Vec::new(),
        events: BTreeMap::new(),
        device: BTreeMap::new(),
        pinned: BTreeMap::new(),
        modules: BTreeMap::new(),
        calls_until_failure: usize::MAX,
        retained: 0,
        faults: 0,
        pageable_copies: 0,
        gemms: 0,
        synchronizations: 0,
        has_computed: false,
        graphs: BTreeMap::new(),
        launches: 0,
        ordered_bytes: usize::MAX,
        descriptors: BTreeMap::new(),
        allowance: usize::MAX,
        next: FIRST_DEVICE_ADDRESS,
    });
    MACHINE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Machine {
    pub fn fault(&mut self, what: &str) {
        eprintln!("CUDA stand-in: {what}");
        self.faults += 1;
    }

    /// An aligned number that has not been used, for a handle or for the address of `bytes` bytes.
    pub fn fresh_address(&mut self, bytes: usize) -> usize {
        let address = self.next;
        self.next += (bytes + 1).next_multiple_of(256);
        address
    }

    pub fn may_allocate(&mut self) -> bool {
        self.allowance.checked_sub(1).map(|rest| self.allowance = rest).is_some()
    }

    pub fn end_of(&self, stream: usize) -> StreamPosition {
        StreamPosition { stream, count: self.streams[stream].done + self.streams[stream].queued.len() }
    }

    pub fn is_pinned(&self, address: usize, bytes: usize) -> bool {
        let block = self.pinned.range(..=address).next_back();
        block.is_some_and(|(start, block)| address + bytes <= start + size_of_val(&**block))
    }

    /// Whether any queued copy uses the pinned block at `start`.
    pub fn is_awaited(&self, start: usize) -> bool {
        let range = start..start + self.pinned.get(&start).map_or(0, |block| size_of_val(&**block));
        self.streams.iter().flat_map(|stream| &stream.queued).any(|work| match work {
            Work::Upload { from: host, .. } | Work::Download { to: host, .. } => range.contains(host),
            _ => false,
        })
    }

    /// Does the work that reaching `position` depends on, and no other.
    pub fn run_until(&mut self, StreamPosition { stream, count }: StreamPosition) {
        while self.streams[stream].done < count {
            let work = self.streams[stream].queued.pop_front().expect("a position lies within its stream");
            self.perform(work, self.streams[stream].context);
            self.streams[stream].done += 1;
        }
    }

    fn perform(&mut self, work: Work, context: usize) {
        self.has_computed |= matches!(work, Work::Launch { .. } | Work::Gemm(_));
        let done = match work {
            Work::Allocate(address) => self.device.get_mut(&address).map(|block| block.exists = true),
            Work::Free(address) => {
                self.device.remove(&address).filter(|block| block.exists && block.is_ordered).map(drop)
            }
            Work::Launch { module, blocks, threads, arguments } => {
                self.launch(context, module, blocks, threads, arguments)
            }
            Work::Gemm(gemm) => gemm.compute(self, context).map(|()| audit::note("cublas", "")),
            Work::Wait(position) => return self.run_until(position),
            Work::Copy { from, to, bytes } => {
                let data = self.bytes(context, from, bytes).map(|from| from.to_vec());
                data.and_then(|data| self.bytes(context, to, bytes).map(|to| to.copy_from_slice(&data)))
            }
            Work::Fill { to, pattern, pitch, count } => {
                let bytes = self.bytes(context, to, (count - 1) * pitch + pattern.len());
                bytes
                    .map(|bytes| bytes.chunks_mut(pitch).for_each(|row| row[..pattern.len()].copy_from_slice(&pattern)))
            }
            // SAFETY: the caller of the copy promised that the host memory lasts until now.
            Work::Upload { from, to, bytes } => self.bytes(context, to, bytes).map(|to| unsafe {
                to.as_mut_ptr().copy_from(std::ptr::with_exposed_provenance(from), bytes);
            }),
            // SAFETY: the caller of the copy promised that the host memory lasts until now.
            Work::Download { from, to, bytes } => self.bytes(context, from, bytes).map(|from| unsafe {
                from.as_ptr().copy_to(std::ptr::with_exposed_provenance_mut(to), bytes);
            }),
        };
        if done.is_none() {
            self.fault("work ran on device memory that is not allocated at that point, or is another card's");
        }
    }

    fn launch(
        &mut self,
        context: usize,
        module: usize,
        blocks: u32,
        threads: u32,
        mut arguments: Vec<Vec<u8>>,
    ) -> Option<()> {
        let (cubin, mut meter) = (Arc::clone(&self.modules.get(&module)?.cubin), Meter::default());
        // The last argument is the struct of sizes. Among the others, only addresses are this large.
        for argument in arguments.split_last_mut()?.1 {
            let word = argument[..].try_into().map_or(0, usize::from_ne_bytes);
            if word >= FIRST_DEVICE_ADDRESS {
                *argument = self.bytes(context, word, 0)?.as_mut_ptr().expose_provenance().to_ne_bytes().into();
                let whole = self.device.range(..=word).next_back()?.1.bytes.as_ptr_range();
                meter.allocations.push(whole.start.addr()..whole.end.addr());
            }
        }
        // SAFETY: the arguments are those that the kernel was launched with, and their allocations are live.
        if let Err(cause) = unsafe { crate::kernels::run(&cubin, blocks, threads, &arguments, meter) } {
            self.fault(&cause);
        }
        Some(())
    }

    pub fn bytes(&mut self, context: usize, address: usize, len: usize) -> Option<&mut [u8]> {
        let (start, block) = self.device.range_mut(..=address).next_back()?;
        (block.exists && block.context == context)
            .then(|| block.bytes.get_mut(address - start..address - start + len))?
    }
}

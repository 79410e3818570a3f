//! A card's properties, and the context and streams of an opened card.

use std::ffi::{CStr, c_int};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tenstow_core::memory::{Limits, Stream};
use tenstow_core::{DeviceInfo, Result, lock};

use super::driver::{Cuda, FORK_GUARD};
use super::libraries::{call, fetch};

/// The values of `CUdevice_attribute` that are used.
enum Attribute {
    Multiprocessors = 16,
    MajorVersion = 75,
    MinorVersion = 76,
    HasMemoryPools = 115,
}

/// `CU_STREAM_NON_BLOCKING`. Such a stream does not wait for the default stream, which other libraries may be using.
const NON_BLOCKING: u32 = 1;

/// Held while a stream is captured. It has one user at a time, and nobody may wait for its whole context meanwhile.
pub(super) static CAPTURE: Mutex<()> = Mutex::new(());

/// Waits for all work that the process has queued on a card, other libraries' too.
pub fn wait_for_cuda_card(index: usize) -> Result<()> {
    let (card, _no_capture) = (Card::get(index)?, lock(&CAPTURE));
    // SAFETY: a context is current.
    card.in_context(|cuda| unsafe { call!(cuda, cuCtxSynchronize()) })
}

/// The memory of a card that no process holds.
pub fn free_bytes(index: usize) -> Result<usize> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: a context is current, and both pointers are to live sizes.
    Card::get(index)?.in_context(|cuda| unsafe { call!(cuda, cuMemGetInfo_v2(&raw mut free, &raw mut total)) })?;
    Ok(free)
}

/// A card that has not been opened.
#[derive(Clone, Copy)]
pub(super) struct Card {
    cuda: &'static Cuda,
    number: c_int,
}

impl Card {
    pub fn get(index: usize) -> Result<Self> {
        let cuda = Cuda::get()?;
        // SAFETY: the driver is initialised, and refuses an index that is out of range.
        unsafe { fetch!(cuda, cuDeviceGet(index as c_int)) }.map(|number| Self { cuda, number })
    }

    /// Runs `work` with the card's primary context current on this thread.
    fn in_context(self, work: impl FnOnce(&Cuda) -> Result<()>) -> Result<()> {
        let Self { cuda, number } = self;
        // SAFETY: the device is valid, its context stays retained while it is current, and each step is undone.
        unsafe {
            let context = fetch!(cuda, cuDevicePrimaryCtxRetain(number))?;
            let done = call!(cuda, cuCtxPushCurrent_v2(context))
                .and_then(|()| work(cuda).and(fetch!(cuda, cuCtxPopCurrent_v2()).map(drop)));
            done.and(call!(cuda, cuDevicePrimaryCtxRelease_v2(number)))
        }
    }

    fn attribute(self, attribute: Attribute) -> Result<c_int> {
        // SAFETY: the device is valid, and the call needs no context.
        unsafe { fetch!(self.cuda, cuDeviceGetAttribute(attribute as u32, self.number)) }
    }

    /// The compute capability, such as 90.
    fn architecture(self) -> Result<c_int> {
        Ok(10 * self.attribute(Attribute::MajorVersion)? + self.attribute(Attribute::MinorVersion)?)
    }

    pub fn describe(self, index: usize) -> Result<DeviceInfo> {
        let mut name = [0u8; 256];
        // SAFETY: the device is valid, neither call needs a context, and the name is given its buffer's length.
        let total_bytes = unsafe {
            call!(self.cuda, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, self.number))?;
            fetch!(self.cuda, cuDeviceTotalMem_v2(self.number))?
        };
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        Ok(DeviceInfo {
            name: format!("cuda:{index}"),
            description: format!("{name} (sm_{})", self.architecture()?),
            compute_units: self.attribute(Attribute::Multiprocessors)? as usize,
            // The driver aligns every allocation to this, and cuBLAS asks it of its workspace.
            limits: Limits { total_bytes, largest_allocation: total_bytes, alignment: 256, shares_pages: true },
        })
    }
}

/// An opened card: its primary context, which other CUDA libraries in the process share, and our streams.
pub(super) struct CudaDevice {
    pub cuda: &'static Cuda,
    number: c_int,
    /// The compute capability, such as 90.
    pub architecture: c_int,
    pub context: usize,
    streams: StreamHandles,
    pub has_stream_ordered_allocation: bool,
    /// Whether memory has been freed on the direct stream since the last wait for that.
    has_queued_frees: AtomicBool,
    pub limits: Limits,
}

/// The streams of an opened card. A handle is 0 until its stream has been made.
#[derive(Default)]
struct StreamHandles {
    compute: usize,
    copy: usize,
    deferred: usize,
    direct: usize,
    recording: usize,
}

impl CudaDevice {
    /// Retains the card's primary context, and makes the streams.
    pub fn open(card: Card, limits: Limits) -> Result<Self> {
        let Card { cuda, number } = card;
        let architecture = card.architecture()?;
        let has_stream_ordered_allocation = card.attribute(Attribute::HasMemoryPools)? != 0;
        // SAFETY: the device is valid, and dropping `device` releases the context.
        let context = unsafe { fetch!(cuda, cuDevicePrimaryCtxRetain(number)) }?;
        let (streams, has_queued_frees) = Default::default();
        let mut device = Self {
            cuda,
            number,
            architecture,
            context,
            streams,
            has_stream_ordered_allocation,
            has_queued_frees,
            limits,
        };
        device.streams.compute = device.create_stream()?;
        device.streams.copy = device.create_stream()?;
        device.streams.deferred = device.create_stream()?;
        device.streams.direct = device.create_stream()?;
        device.streams.recording = device.create_stream()?;
        Ok(device)
    }

    fn create_stream(&self) -> Result<usize> {
        // SAFETY: a context is current, and the stream belongs to it.
        self.enter(|cuda| unsafe { fetch!(cuda, cuStreamCreate(NON_BLOCKING)) })
    }

    pub fn stream(&self, stream: Stream) -> usize {
        match stream {
            Stream::Compute => self.streams.compute,
            Stream::Copy => self.streams.copy,
            Stream::Deferred => self.streams.deferred,
            Stream::Direct => self.streams.direct,
            Stream::Recording => self.streams.recording,
        }
    }

    /// Notes that a free has been queued on the direct stream.
    pub fn note_queued_free(&self) {
        self.has_queued_frees.store(true, SeqCst);
    }

    /// Waits for the frees that are queued, and says whether there were any. Until a synchronisation, the driver keeps
    /// their memory for this process.
    pub fn finish_frees(&self) -> Result<bool> {
        if !self.has_queued_frees.swap(false, SeqCst) {
            return Ok(false);
        }
        // SAFETY: the stream is live.
        self.enter(|cuda| unsafe { call!(cuda, cuStreamSynchronize(self.streams.direct)) }).map(|()| true)
    }

    /// Waits for the compute stream, and then runs `destroy` on something that its kernels use. A drop has nobody to tell of
    /// a failure.
    pub fn destroy_after_kernels(&self, destroy: impl FnOnce(&Cuda) -> Result<()>) {
        let _ = self.enter(|cuda| {
            // SAFETY: the stream is live.
            let _ = unsafe { call!(cuda, cuStreamSynchronize(self.streams.compute)) };
            destroy(cuda)
        });
    }

    /// Runs `work` with the context current on this thread, and then restores the context that was current before.
    pub fn enter<T>(&self, work: impl FnOnce(&Cuda) -> Result<T>) -> Result<T> {
        struct Leave(&'static Cuda);
        impl Drop for Leave {
            fn drop(&mut self) {
                // SAFETY: each thread has its own stack of contexts, whose top is what was pushed below.
                let _ = unsafe { fetch!(self.0, cuCtxPopCurrent_v2()) };
            }
        }
        FORK_GUARD.check()?;
        // SAFETY: the context stays retained for as long as `self` lives, and may be current on several threads.
        unsafe { call!(self.cuda, cuCtxPushCurrent_v2(self.context)) }?;
        let _leave = Leave(self.cuda);
        work(self.cuda)
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        let _ = self.finish_frees();
        let StreamHandles { compute, copy, deferred, direct, recording } = self.streams;
        // SAFETY: every allocation, event and module holds `self`, so none is left. The driver lets a destroyed stream
        // finish its work, and the release matches the one retain.
        unsafe {
            for stream in [compute, copy, deferred, direct, recording].into_iter().filter(|&stream| stream != 0) {
                let _ = self.enter(|cuda| call!(cuda, cuStreamDestroy_v2(stream)));
            }
            let _ = call!(self.cuda, cuDevicePrimaryCtxRelease_v2(self.number));
        }
    }
}

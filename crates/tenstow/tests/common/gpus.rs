//! The GPUs of the tests, and a user's own kernels on them.

use std::ffi::c_void;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use opencl3::command_queue as cl;
use opencl3::event::{self, CL_COMPLETE, Event};
use tenstow::{Device, Raw, SharedTensor};

/// A missing device is a failure, not a skip.
pub fn open(name: &str) -> Device {
    Device::builder(name).open().unwrap_or_else(|error| panic!("{error}; scripts/test sets up two OpenCL devices"))
}

static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    let path = std::env::current_exe().unwrap().with_file_name("libtenstow_cuda_stand_in.so");
    // SAFETY: the library is ours, and has no initialisers. Being global makes it the process's cuBLAS too.
    unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) }.unwrap()
});

/// The stand-in if that has been loaded, and else NVIDIA's driver.
// SAFETY: this runs only the library's own initialisers.
pub static CUDA: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());

/// Whether `TENSTOW_TEST_DEVICE=cuda` asks for the machine's own CUDA driver.
pub fn has_card() -> bool {
    std::env::var("TENSTOW_TEST_DEVICE").is_ok_and(|name| name == "cuda")
}

/// Whether OpenCL's devices have been made to work as a phone's GPU does, in unified memory.
pub fn has_unified_memory() -> bool {
    std::env::var("TENSTOW_OPENCL_QUIRKS").is_ok_and(|quirks| quirks == "unified-memory")
}

/// The names of two devices of a kind. A machine's only card, or a simulator's only device, is opened twice.
pub fn pair(kind: &str) -> [String; 2] {
    let second = format!("{kind}:1");
    let may_be_alone = has_card() || std::env::var_os("TENSTOW_TEST_SMALL").is_some();
    let is_alone = may_be_alone && Device::list().iter().flatten().all(|device| device.name != second);
    [format!("{kind}:0"), if is_alone { format!("{kind}:0") } else { second }]
}

/// A user's write of a tensor on OpenCL that holds up the compute stream until this is dropped.
pub struct HeldUp(Event);

impl HeldUp {
    pub fn new(gpu: &Device, tensor: &mut SharedTensor) -> Self {
        let mut guard = tensor.read_write(gpu).unwrap();
        // SAFETY: the closure queues only a barrier.
        let gate = unsafe {
            guard.with_raw(|raw| {
                let gate = Event::new(event::create_user_event(raw.context).unwrap());
                drop(Event::new(cl::enqueue_barrier_with_wait_list(raw.stream, 1, &gate.get()).unwrap()));
                gate
            })
        };
        Self(gate.unwrap())
    }
}

impl Drop for HeldUp {
    fn drop(&mut self) {
        event::set_user_event_status(self.0.get(), CL_COMPLETE).unwrap();
    }
}

/// Sole use of the stand-in for CUDA. When it is dropped, there must have been no fault and no leak.
pub struct StandIn {
    _alone: MutexGuard<'static, ()>,
    before: (usize, usize),
}

impl StandIn {
    pub fn take() -> Self {
        static LOCK: Mutex<()> = Mutex::new(());
        let _alone = LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        Self { _alone, before: (Self::count("stand_in_faults"), Self::count("stand_in_objects")) }
    }

    /// For a test that holds on a real card too.
    pub fn unless_there_is_a_card() -> Option<Self> {
        (!has_card()).then(Self::take)
    }

    pub fn queued(&self) -> usize {
        Self::count("stand_in_queued")
    }

    pub fn allow_allocations(&self, count: usize) {
        // SAFETY: that is the function's signature.
        unsafe { LIBRARY.get::<extern "C" fn(usize)>("stand_in_allow_allocations").unwrap()(count) }
    }

    /// Runs `job` with a driver call failing after `count` others, and says whether it came to that.
    pub fn with_failing_call<T>(&self, count: usize, job: impl FnOnce() -> T) -> (T, bool) {
        // SAFETY: that is the function's signature.
        let set = unsafe { LIBRARY.get::<extern "C" fn(usize) -> usize>("stand_in_fail_call").unwrap() };
        set(count);
        let result = job();
        (result, set(usize::MAX) > count)
    }

    /// Runs `job` with a stream-ordered allocator that gives no more than `bytes` at once, as on a Jetson.
    pub fn with_ordered_allocations_up_to<T>(&self, bytes: usize, job: impl FnOnce() -> T) -> T {
        // SAFETY: that is the function's signature.
        let set = unsafe { LIBRARY.get::<extern "C" fn(usize)>("stand_in_limit_ordered_allocations").unwrap() };
        set(bytes);
        let result = job();
        set(usize::MAX);
        result
    }

    /// For a test that leaks on purpose.
    pub fn accept_leaks(&mut self) {
        self.before.1 = Self::count("stand_in_objects");
    }

    pub fn count(function: &str) -> usize {
        // SAFETY: each counter has this signature.
        unsafe { LIBRARY.get::<extern "C" fn() -> usize>(function).unwrap()() }
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.allow_allocations(usize::MAX);
        let now = (Self::count("stand_in_faults"), Self::count("stand_in_objects"));
        assert!(
            std::thread::panicking() || now == self.before,
            "faults and objects went from {:?} to {now:?}",
            self.before
        );
    }
}

/// Queues a write of `value` to the first four bytes, and does not wait for it.
///
/// # Safety
/// `raw` is of `device`, has four bytes, and may be written.
pub unsafe fn poke(device: &Device, raw: Raw, value: u32) {
    // SAFETY: by the contract above; the signature is that of the driver's function.
    unsafe {
        if raw.stream.is_null() {
            raw.memory.cast::<u32>().write(value);
        } else if device.name().starts_with("opencl") {
            let pattern = (&raw const value).cast();
            Event::new(
                cl::enqueue_fill_buffer(raw.stream, raw.memory, pattern, 4, raw.offset, 4, 0, std::ptr::null())
                    .unwrap(),
            );
        } else {
            let memset =
                CUDA.get::<extern "C" fn(*mut c_void, u32, usize, *mut c_void) -> u32>("cuMemsetD32Async").unwrap();
            assert_eq!(memset(raw.memory, value, 1, raw.stream), 0);
        }
    }
}

/// Reads the memory through its stream, behind the runtime's back.
///
/// # Safety
/// `raw` is of `device`, is not empty, and is initialised.
pub unsafe fn peek(device: &Device, raw: Raw) -> Vec<u32> {
    let mut values = vec![0u32; raw.bytes / 4];
    let to = values.as_mut_ptr().cast::<c_void>();
    // SAFETY: by the contract above. Each copy is waited for.
    unsafe {
        if raw.stream.is_null() {
            to.copy_from(raw.memory, raw.bytes);
        } else if device.name().starts_with("opencl") {
            Event::new(
                cl::enqueue_read_buffer(raw.stream, raw.memory, 1, raw.offset, raw.bytes, to, 0, std::ptr::null())
                    .unwrap(),
            );
        } else {
            let copy =
                CUDA.get::<extern "C" fn(*mut c_void, *mut c_void, usize, *mut c_void) -> u32>("cuMemcpyDtoHAsync_v2");
            assert_eq!(copy.unwrap()(to, raw.memory, raw.bytes, raw.stream), 0);
            assert_eq!(CUDA.get::<extern "C" fn(*mut c_void) -> u32>("cuStreamSynchronize").unwrap()(raw.stream), 0);
        }
    }
    values
}

//! OpenCL's library: finding it, calling it, and owning what it makes.
//!
//! The crates that wrap OpenCL cannot be told where a phone's maker has put the library, so only their declarations are used.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::LazyLock;

use bytemuck::Pod;
use opencl_sys::cl_function_types as types;
use opencl_sys::{self as cl, cl_device_id, cl_device_info, cl_int};
use tenstow_core::sys::libraries::{self, GET_OPENCL, OPENCL};
use tenstow_core::{Error, ErrorKind, Result, bail};

/// Takes the `Option` off the type that the headers give a function.
pub(super) trait Nullable {
    type Function;
}

impl<F> Nullable for Option<F> {
    type Function = F;
}

macro_rules! functions {
    ($($function:ident: $type:ident,)*) => {
        /// The functions of `cl.h` that are used. All are in OpenCL 1.2.
        #[allow(non_snake_case)]
        pub(super) struct Functions {
            $(pub $function: <types::$type as Nullable>::Function,)*
        }

        impl Functions {
            /// Looks each function up by its name and a NUL, or names one that is missing.
            ///
            /// # Safety
            /// `address` gives null, or the OpenCL function of that name, which is never unloaded.
            unsafe fn bind(address: impl Fn(&str) -> *mut c_void) -> Result<Self, &'static str> {
                Ok(Self {$($function: {
                    let address = address(concat!(stringify!($function), "\0"));
                    // SAFETY: by the contract above, and the type is the header's.
                    unsafe { std::mem::transmute::<*mut c_void, types::$type>(address) }.ok_or(stringify!($function))?
                },)*})
            }
        }
    };
}

functions! {
    clBuildProgram: clBuildProgram_t,
    clCreateBuffer: clCreateBuffer_t,
    clCreateCommandQueue: clCreateCommandQueue_t,
    clCreateContext: clCreateContext_t,
    clCreateImage: clCreateImage_t,
    clCreateKernel: clCreateKernel_t,
    clCreateProgramWithBinary: clCreateProgramWithBinary_t,
    clCreateProgramWithSource: clCreateProgramWithSource_t,
    clCreateSubBuffer: clCreateSubBuffer_t,
    clEnqueueBarrierWithWaitList: clEnqueueBarrierWithWaitList_t,
    clEnqueueFillBuffer: clEnqueueFillBuffer_t,
    clEnqueueFillImage: clEnqueueFillImage_t,
    clEnqueueMapBuffer: clEnqueueMapBuffer_t,
    clEnqueueMarkerWithWaitList: clEnqueueMarkerWithWaitList_t,
    clEnqueueNDRangeKernel: clEnqueueNDRangeKernel_t,
    clEnqueueReadBuffer: clEnqueueReadBuffer_t,
    clEnqueueUnmapMemObject: clEnqueueUnmapMemObject_t,
    clEnqueueWriteBuffer: clEnqueueWriteBuffer_t,
    clEnqueueWriteImage: clEnqueueWriteImage_t,
    clFinish: clFinish_t,
    clFlush: clFlush_t,
    clGetDeviceIDs: clGetDeviceIDs_t,
    clGetDeviceInfo: clGetDeviceInfo_t,
    clGetEventInfo: clGetEventInfo_t,
    clGetKernelWorkGroupInfo: clGetKernelWorkGroupInfo_t,
    clGetPlatformIDs: clGetPlatformIDs_t,
    clGetProgramBuildInfo: clGetProgramBuildInfo_t,
    clGetProgramInfo: clGetProgramInfo_t,
    clReleaseCommandQueue: clReleaseCommandQueue_t,
    clReleaseContext: clReleaseContext_t,
    clReleaseEvent: clReleaseEvent_t,
    clReleaseKernel: clReleaseKernel_t,
    clReleaseMemObject: clReleaseMemObject_t,
    clReleaseProgram: clReleaseProgram_t,
    clSetKernelArg: clSetKernelArg_t,
    clWaitForEvents: clWaitForEvents_t,
}

impl Functions {
    /// The process's one binding of the library, which the first call loads. That starts no driver.
    pub fn get() -> Result<&'static Self> {
        static FUNCTIONS: LazyLock<Result<Functions>> = LazyLock::new(Functions::find);
        FUNCTIONS.as_ref().map_err(Clone::clone)
    }

    fn find() -> Result<Self> {
        // The `opencl3` crate reads this variable too, so a program's own kernels reach the same library.
        let chosen = std::env::var("OPENCL_DYLIB_PATH").unwrap_or_default();
        let mut rejection = None;
        for path in chosen.split_terminator(';').chain(OPENCL.iter().copied()).map(PathBuf::from) {
            match Self::load(&path) {
                Some(Ok(functions)) => return Ok(functions),
                Some(Err(missing)) => rejection = rejection.or(Some(format!("{} has no {missing}", path.display()))),
                None => {}
            }
        }
        match rejection {
            Some(cause) => bail!(Device, "OpenCL 1.2 is needed, but {cause}; {GET_OPENCL}"),
            None => bail!(Device, "{} was not found; {GET_OPENCL}", OPENCL[0]),
        }
    }

    /// Binds the library at `path`, if there is one.
    fn load(path: &Path) -> Option<Result<Self, &'static str>> {
        // SAFETY: loading an OpenCL library runs only its own initialisers, and it is never unloaded. The two functions
        // by which a Pixel's library hands out the others have these signatures, and a name ends in NUL.
        unsafe {
            let library = std::mem::ManuallyDrop::new(libraries::load(path)?);
            let enable = library.get::<unsafe extern "C" fn()>("enableOpenCL");
            let look_up = library.get::<unsafe extern "C" fn(*const c_char) -> *mut c_void>("loadOpenCLPointer");
            Some(match (enable, look_up) {
                (Ok(enable), Ok(look_up)) => {
                    enable();
                    Self::bind(|name| look_up(name.as_ptr().cast()))
                }
                _ => Self::bind(|name| library.get(name).map_or(null_mut(), |address| *address)),
            })
        }
    }
}

/// Calls a function that returns a status, and turns that into a result.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        match $crate::opencl::api::Functions::get() {
            Ok(functions) => $crate::opencl::api::check((functions.$function)($($argument),*), stringify!($function)),
            Err(error) => Err(error),
        }
    };
}

/// Calls a function that writes its status through one more argument, and returns its result.
macro_rules! create {
    ($function:ident($($argument:expr),* $(,)?)) => {
        match $crate::opencl::api::Functions::get() {
            Ok(functions) => {
                let mut status = 0;
                let result = (functions.$function)($($argument,)* &mut status);
                $crate::opencl::api::check(status, stringify!($function)).map(|()| result)
            }
            Err(error) => Err(error),
        }
    };
}

/// Calls a `clGet…Info` function, given all but its last three arguments, for a number of the query's type.
macro_rules! info {
    ($function:ident($($argument:expr),*) -> $type:ty) => {{
        let mut value: $type = bytemuck::Zeroable::zeroed();
        let (bytes, to) = (size_of_val(&value), (&raw mut value).cast());
        $crate::opencl::api::call!($function($($argument,)* bytes, to, std::ptr::null_mut())).map(|()| value)
    }};
}

/// As [`info`], for a text.
macro_rules! text {
    ($function:ident($($argument:expr),*)) => {{
        let mut length = 0;
        $crate::opencl::api::call!($function($($argument,)* 0, std::ptr::null_mut(), &mut length)).and_then(|()| {
            let mut bytes = vec![0u8; length + 1];
            $crate::opencl::api::call!($function($($argument,)* length, bytes.as_mut_ptr().cast(), std::ptr::null_mut()))?;
            Ok($crate::opencl::api::until_nul(&bytes))
        })
    }};
}
pub(super) use {call, create, info, text};

pub(super) fn until_nul(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}

/// Turns the status that `function` returned into a result.
#[inline]
pub(super) fn check(status: cl_int, function: &str) -> Result<()> {
    if status == cl::CL_SUCCESS { Ok(()) } else { Err(failure(status, function)) }
}

#[cold]
fn failure(status: cl_int, function: &str) -> Error {
    macro_rules! name_among {
        ($($name:ident)*) => { match status { $(cl::$name => stringify!($name),)* _ => "an error" } };
    }
    let name = name_among! {
        CL_DEVICE_NOT_FOUND CL_DEVICE_NOT_AVAILABLE CL_COMPILER_NOT_AVAILABLE CL_MEM_OBJECT_ALLOCATION_FAILURE
        CL_OUT_OF_RESOURCES CL_OUT_OF_HOST_MEMORY CL_IMAGE_FORMAT_NOT_SUPPORTED CL_BUILD_PROGRAM_FAILURE CL_MAP_FAILURE
        CL_MISALIGNED_SUB_BUFFER_OFFSET CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST CL_INVALID_VALUE
        CL_INVALID_PLATFORM CL_INVALID_DEVICE CL_INVALID_CONTEXT CL_INVALID_COMMAND_QUEUE CL_INVALID_HOST_PTR
        CL_INVALID_MEM_OBJECT CL_INVALID_IMAGE_FORMAT_DESCRIPTOR CL_INVALID_IMAGE_SIZE CL_INVALID_BINARY
        CL_INVALID_BUILD_OPTIONS CL_INVALID_PROGRAM CL_INVALID_PROGRAM_EXECUTABLE CL_INVALID_KERNEL_NAME
        CL_INVALID_KERNEL CL_INVALID_ARG_INDEX CL_INVALID_ARG_VALUE CL_INVALID_ARG_SIZE CL_INVALID_KERNEL_ARGS
        CL_INVALID_WORK_GROUP_SIZE CL_INVALID_WORK_ITEM_SIZE CL_INVALID_EVENT_WAIT_LIST CL_INVALID_EVENT
        CL_INVALID_OPERATION CL_INVALID_BUFFER_SIZE CL_INVALID_GLOBAL_WORK_SIZE CL_INVALID_IMAGE_DESCRIPTOR
    };
    let full = [cl::CL_MEM_OBJECT_ALLOCATION_FAILURE, cl::CL_OUT_OF_HOST_MEMORY, cl::CL_OUT_OF_RESOURCES];
    let kind = if full.contains(&status) { ErrorKind::DeviceFull } else { ErrorKind::Device };
    Error::new(kind, format!("OpenCL's {function} failed with {name} ({status})"))
}

/// Turns a handle that was kept as a number back into OpenCL's pointer.
pub(super) fn handle(number: usize) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(number)
}

macro_rules! objects {
    ($($(#[$documentation:meta])* $name:ident, $release:ident;)*) => {$(
        $(#[$documentation])*
        pub(super) struct $name(usize);

        impl $name {
            /// # Safety
            /// `object` is live and of this kind, and the caller hands over a reference to it.
            pub unsafe fn own(object: *mut c_void) -> Self {
                Self(object.expose_provenance())
            }

            pub fn get(&self) -> *mut c_void {
                handle(self.0)
            }
        }

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: this is the reference that `own` was given.
                let _ = unsafe { call!($release(self.get())) };
            }
        }
    )*};
}

objects! {
    Context, clReleaseContext;
    Event, clReleaseEvent;
    Kernel, clReleaseKernel;
    /// A buffer, a sub-buffer or an image.
    Memory, clReleaseMemObject;
    Program, clReleaseProgram;
    Queue, clReleaseCommandQueue;
}

impl Context {
    pub fn new(device: Device) -> Result<Self> {
        // SAFETY: the list has one device, and there are no properties and no callback.
        unsafe { Ok(Self::own(create!(clCreateContext(std::ptr::null(), 1, &device.get(), None, null_mut()))?)) }
    }
}

impl Queue {
    /// A queue that runs in order.
    pub fn new(context: &Context, device: Device) -> Result<Self> {
        // SAFETY: both objects are live. The call that replaces this one needs OpenCL 2.0.
        unsafe { Ok(Self::own(create!(clCreateCommandQueue(context.get(), device.get(), 0))?)) }
    }

    pub fn flush(&self) -> Result<()> {
        // SAFETY: the queue is live.
        unsafe { call!(clFlush(self.get())) }
    }

    pub fn finish(&self) -> Result<()> {
        // SAFETY: the queue is live.
        unsafe { call!(clFinish(self.get())) }
    }
}

impl Event {
    /// The event of the command that `enqueue` queues.
    ///
    /// # Safety
    /// If `enqueue` succeeds, it has written a new event through its argument.
    pub unsafe fn of(enqueue: impl FnOnce(*mut cl::cl_event) -> Result<()>) -> Result<Self> {
        let mut event = null_mut();
        // SAFETY: by the contract above.
        enqueue(&mut event).map(|()| unsafe { Self::own(event) })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the list has one live event.
        unsafe { call!(clWaitForEvents(1, &self.get())) }
    }

    pub fn is_complete(&self) -> bool {
        // SAFETY: the event is live.
        let status = unsafe { info!(clGetEventInfo(self.get(), cl::CL_EVENT_COMMAND_EXECUTION_STATUS) -> cl_int) };
        status.is_ok_and(|status| status == cl::CL_COMPLETE)
    }
}

/// A device, which lives as long as the process.
#[derive(Clone, Copy)]
pub(super) struct Device(usize);

impl Device {
    /// Every device of every platform. A platform that fails has none.
    pub fn all() -> Result<Vec<Self>> {
        let functions = Functions::get()?;
        // SAFETY: `list` gives each call room for as many handles as it says, and the platforms are OpenCL's own.
        unsafe {
            let platforms = match list(|room, to, count| (functions.clGetPlatformIDs)(room, to, count)) {
                Err(cl::CL_PLATFORM_NOT_FOUND_KHR) => Vec::new(),
                platforms => platforms.map_err(|status| failure(status, "clGetPlatformIDs"))?,
            };
            let devices = platforms.into_iter().flat_map(|platform| {
                list(|room, to, count| (functions.clGetDeviceIDs)(platform, cl::CL_DEVICE_TYPE_ALL, room, to, count))
            });
            Ok(devices.flatten().map(|device| Self(device.expose_provenance())).collect())
        }
    }

    pub fn get(self) -> cl_device_id {
        handle(self.0)
    }

    /// The answer to a query whose type is `T`.
    pub fn number<T: Pod>(self, query: cl_device_info) -> Result<T> {
        // SAFETY: the device is live, the driver writes no more than the size of `T`, and any bytes are a `T`.
        unsafe { info!(clGetDeviceInfo(self.get(), query) -> T) }
    }

    /// The answer to a query for a text, without the spaces that some drivers pad it with.
    pub fn text(self, query: cl_device_info) -> Result<String> {
        // SAFETY: the device is live.
        unsafe { text!(clGetDeviceInfo(self.get(), query)) }.map(|text| text.trim().to_owned())
    }

    /// Whether a query for a `cl_bool` succeeds and says yes.
    pub fn says(self, query: cl_device_info) -> bool {
        self.number::<cl::cl_bool>(query).is_ok_and(|answer| answer != cl::CL_FALSE)
    }

    /// Whether the device is of a type such as `CL_DEVICE_TYPE_GPU`.
    pub fn is(self, kind: cl::cl_device_type) -> bool {
        self.number::<cl::cl_device_type>(cl::CL_DEVICE_TYPE).is_ok_and(|kinds| kinds & kind != 0)
    }
}

/// Asks `query` how many handles it has, and then for them.
fn list(query: impl Fn(u32, *mut *mut c_void, *mut u32) -> cl_int) -> Result<Vec<*mut c_void>, cl_int> {
    let checked = |status| if status == cl::CL_SUCCESS { Ok(()) } else { Err(status) };
    let mut count = 0;
    checked(query(0, null_mut(), &mut count))?;
    let mut handles = vec![null_mut(); count as usize];
    if count > 0 {
        checked(query(count, handles.as_mut_ptr(), null_mut()))?;
    }
    Ok(handles)
}

//! A tensor runtime that says how much memory a model needs before it runs, keeps to the limit that you set, and
//! moves data between devices only when it must.
//!
//! ```
//! use tenstow::{Device, Input, Model};
//!
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
//! let cpu = Device::cpu();
//! let model = Model::load("examples/digits/model.onnx", &cpu)?;
//! let plan = model.plan(&[("image", &[1, 8, 8])])?;
//! println!("one image needs {} bytes", plan.devices[0].peak_bytes);
//!
//! let mut session = model.session()?;
//! let stroke = [0.0f32, 0.0, 0.0, 16.0, 16.0, 0.0, 0.0, 0.0].repeat(8);
//! let outputs = session.run(&[("image", Input::from_slice(&stroke, &[1, 8, 8]))])?;
//! assert_eq!(outputs["digit"].read(&cpu)?.as_slice::<i64>()?, [1]);
//! # Ok::<(), tenstow::Error>(())
//! ```
//!
//! [`Model`] and [`Session`] run ONNX models, and [`Decoder`] language models. [`SharedTensor`], [`Pool`] and [`ops`] are the same memory and kernels as
//! a library.
//!
//! # Debug builds
//!
//! Add this to your workspace's `Cargo.toml`, or the kernels of a debug build are over 100 times slower:
//!
//! ```toml
//! [profile.dev.package.tenstow-cpu]
//! opt-level = 2
//! debug-assertions = false
//! ```
//!
//! # Queued work
//!
//! On a GPU, each of the [`ops`] and [`Session::enqueue`] queue their work and return. The host waits when it reads a
//! tensor, and then only for the work that the tensor depends on.
//!
//! An error that only a kernel finds, such as an index out of range, stays with the result and with all that is
//! computed from it. Each read of those on the host fails with it. If none has, the next [`Device::synchronize`] does.
//!
//! # Your own kernels
//!
//! Build a kernel once, with the handles from [`Device::raw_context`].
//!
//! A tensor's guards and a [`Buffer`] have `with_raw`, which calls a closure with the driver's handles ([`Raw`]). Tenstow
//! orders what the closure queues after the work that is pending on that memory, and whatever comes later after that.
//! So the closure need not wait, and the tensor may be dropped at once. Nest the calls to reach several tensors. In
//! return, the closure must:
//!
//! - touch only the `bytes` bytes at `offset` in `memory`, or the image that it is, and nothing if there are no bytes;
//! - queue its work on `stream`; or else, on a stream of its own, wait for `stream` first and finish before it returns;
//! - not release the handles, nor use them after it returns, nor use that tensor through Tenstow meanwhile.
//!
//! # Tracing
//!
//! Tenstow reports its work as [`tracing`](https://docs.rs/tracing) spans, which cost next to nothing without a subscriber.
//! Their names and fields may change.
//!
//! | Level | Spans |
//! |---|---|
//! | `INFO` | `load`, `import`, `optimise`, `weights`, `save`, and `build` for a GPU kernel |
//! | `DEBUG` | `plan`, `run`, `bind` for each new set of shapes, and `grow` for a new length of a KV cache |
//! | `TRACE` | `launch`, with its node |
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `opencl`, `cuda` | That driver, which is loaded at run time. Building needs no SDK |
//! | `pinned-memory` | The `pinned` module, `Device::pinned`, and pinned staging |
//! | `cuda-pinned-memory` | `cuda` with `pinned-memory` |
//! | `ndarray` | Arrays of `ndarray` 0.17 as inputs and tensors, and guards as array views |
//! | `log` | `log_from_environment`, which prints the spans as the command does |
//!
//! All but `ndarray` and `log` are on by default.

mod adopt;
mod borrow;
mod cancel;
mod decoder;
mod device;
mod guards;
mod input;
mod limit;
mod loaded_files;
mod loading;
#[cfg(feature = "log")]
mod log;
mod model;
#[cfg(feature = "ndarray")]
mod ndarray;
pub mod ops;
mod output;
#[cfg(feature = "pinned-memory")]
pub mod pinned;
mod plan;
mod pool;
mod raw_context;
mod session;
mod shared_devices;
mod tensor;
mod textures;

pub use cancel::{CancelFlag, CancelHandle};
pub use decoder::{Decoder, DecoderBuilder, DecoderPlan};
pub use device::{Device, DeviceBuilder, DeviceInfo, MemoryStats};
pub use guards::{ReadGuard, ReadWriteGuard, WriteOnlyGuard};
pub use half::{bf16, f16};
pub use input::Input;
pub use limit::MemoryLimit;
#[cfg(feature = "log")]
pub use log::log_from_environment;
pub use model::{Model, TensorInfo};
pub use output::{Output, Outputs};
pub use plan::{DataSize, DevicePlan, Fallback, Plan};
pub use pool::{Buffer, Place, Pool};
pub use raw_context::RawContext;
pub use session::{NodeTime, Session, Usage};
pub use tensor::SharedTensor;
pub use tenstow_core::memory::{PoolStats, Raw};
pub use tenstow_core::{DType, Element, Encoding, Error, ErrorKind, Metadata, Precision, Result, Traffic};
pub use tenstow_ir::decoder::CacheType;
pub use textures::TextureScope;

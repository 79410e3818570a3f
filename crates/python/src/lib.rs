//! The native half of the Python package. `python/tenstow` holds the API, and `_native.pyi` there describes this module.
//!
//! This crate is internal to Tenstow and has no stable API.

mod array;
mod bound;
mod decoder;
mod detach;
mod device;
mod dlpack;
mod errors;
mod fork;
mod inputs;
mod model;
mod stop;
mod tensor;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        array::Array,
        decoder::Decoder,
        device::{Device, has_driver, limit_from_environment, list_devices, parse_limit, wait_for_cuda_card},
        dlpack::describe_dlpack,
        fork::{after_fork_in_child, after_fork_in_parent, before_fork},
        model::{Model, Runner},
        stop::Stop,
        tensor::Tensor,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn start(module: &Bound<'_, PyModule>) -> PyResult<()> {
        // An environment that is not activated shows nowhere else.
        let path = module.py().import("sys")?.getattr("path")?;
        tenstow_gpu::add_python_packages(path.try_iter()?.filter_map(|folder| folder.ok()?.extract().ok()));
        tenstow::log_from_environment();
        Ok(())
    }

    #[pyfunction]
    fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| tenstow_cli::main(arguments))
    }
}

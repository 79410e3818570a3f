//! Opened devices.

use pyo3::prelude::*;

use crate::detach::detached;
use crate::errors::InvalidInput;

#[pyclass(frozen)]
pub struct Device(pub tenstow::Device);

#[pymethods]
impl Device {
    #[new]
    #[allow(clippy::too_many_arguments)]
    fn new(
        py: Python<'_>,
        name: &str,
        memory_limit: Option<usize>,
        threads: Option<usize>,
        textures: Option<bool>,
        tf32: bool,
        map_weights: bool,
        winograd: bool,
        precision: &str,
        cuda_graphs: bool,
    ) -> PyResult<Self> {
        let mut builder = tenstow::Device::builder(name).tf32(tf32).map_weights(map_weights).winograd(winograd);
        builder = builder.cuda_graphs(cuda_graphs);
        if let Some(bytes) = memory_limit {
            builder = builder.memory_limit(bytes);
        }
        if let Some(count) = threads {
            builder = builder.threads(count);
        }
        if let Some(wanted) = textures {
            builder = builder.textures(wanted);
        }
        detached(py, || builder.precision(precision.parse()?).open().map(Self))
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn memory(&self) -> (usize, usize, Option<usize>) {
        let stats = self.0.memory();
        (stats.reserved_bytes, stats.peak_bytes, stats.limit_bytes)
    }

    fn traffic(&self) -> (u64, u64) {
        let traffic = self.0.traffic();
        (traffic.uploaded_bytes, traffic.downloaded_bytes)
    }

    fn trim(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || {
            self.0.trim();
            Ok(())
        })
    }
}

#[pyfunction]
pub fn list_devices(py: Python<'_>) -> PyResult<Vec<String>> {
    detached(py, || Ok(tenstow::Device::list().into_iter().flatten().map(|device| device.name).collect()))
}

#[pyfunction]
pub fn parse_size(text: &str) -> PyResult<usize> {
    tenstow_core::text::byte_count(text).map_err(|wanted| InvalidInput::new_err(format!("{wanted}, but got '{text}'")))
}

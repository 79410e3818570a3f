//! Opened devices.

use pyo3::prelude::*;
use tenstow::MemoryLimit;

use crate::detach::detached;
use crate::errors::raise;

/// A limit as Python holds it: bytes, or text such as `auto`.
#[derive(FromPyObject, IntoPyObject)]
pub enum Limit {
    Bytes(usize),
    Text(String),
}

impl Limit {
    fn parse(self) -> PyResult<MemoryLimit> {
        match self {
            Self::Bytes(bytes) => Ok(MemoryLimit::Bytes(bytes)),
            Self::Text(text) => text.parse().map_err(raise),
        }
    }
}

impl From<MemoryLimit> for Limit {
    fn from(limit: MemoryLimit) -> Self {
        if let MemoryLimit::Bytes(bytes) = limit { Self::Bytes(bytes) } else { Self::Text("auto".into()) }
    }
}

#[pyclass(frozen)]
pub struct Device(pub tenstow::Device);

#[pymethods]
impl Device {
    #[new]
    #[allow(clippy::too_many_arguments)]
    fn new(
        py: Python<'_>,
        name: &str,
        memory_limit: Option<Limit>,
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
        if let Some(limit) = memory_limit {
            builder = builder.limit(limit.parse()?);
        }
        if let Some(count) = threads {
            builder = builder.threads(count);
        }
        if let Some(wanted) = textures {
            builder = builder.textures(wanted);
        }
        detached(py, || builder.precision(precision.parse()?).open().map(Self))
    }

    #[staticmethod]
    fn shared(
        py: Python<'_>,
        name: &str,
        memory_limit: Option<Limit>,
        threads: Option<usize>,
        tf32: bool,
    ) -> PyResult<Self> {
        let mut builder = tenstow::Device::builder(name).tf32(tf32);
        if let Some(limit) = memory_limit {
            builder = builder.limit(limit.parse()?);
        }
        if let Some(count) = threads {
            builder = builder.threads(count);
        }
        detached(py, || builder.open_shared().map(Self))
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

    /// The handle of the stream on which the device runs kernels.
    fn stream(&self, py: Python<'_>) -> PyResult<usize> {
        detached(py, || self.0.raw_context().map(|handles| handles.stream.addr()))
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.synchronize())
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
pub fn has_driver(py: Python<'_>, kind: &str) -> PyResult<bool> {
    detached(py, || Ok(tenstow::Device::has_driver(kind)))
}

#[pyfunction]
pub fn parse_limit(text: String) -> PyResult<Limit> {
    Limit::Text(text).parse().map(Limit::from)
}

#[pyfunction]
pub fn limit_from_environment() -> PyResult<Option<Limit>> {
    Ok(MemoryLimit::from_environment().map_err(raise)?.map(Limit::from))
}

/// Waits for all work that the process has queued on a card, other libraries' too.
#[pyfunction]
pub fn wait_for_cuda_card(py: Python<'_>, index: usize) -> PyResult<()> {
    detached(py, || tenstow_gpu::wait_for_cuda_card(index))
}

//! A decoder, which threads use in turn.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use tenstow::CacheType;
use tenstow_cli::model_folder::model_file;
use tenstow_core::lock;

use crate::array::Array;
use crate::detach::{detached, interruptible};
use crate::device::Device;

/// A shorter feed ends soon enough by itself, and would notice the cost of starting a thread.
const MIN_INTERRUPTIBLE_TOKENS: usize = 16;

/// The mutex is only ever taken under a fork's ticket and without the interpreter's lock.
#[pyclass(frozen)]
pub struct Decoder(Arc<Mutex<tenstow::Decoder>>);

#[pymethods]
impl Decoder {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, context: usize, cache: Option<&str>, device: &Device) -> PyResult<Self> {
        detached(py, || {
            let mut builder = tenstow::Decoder::builder(model_file(&path)?, context);
            if let Some(name) = cache {
                builder = builder.cache(name.parse::<CacheType>()?);
            }
            Ok(Self(Arc::new(Mutex::new(builder.open(&device.0)?))))
        })
    }

    fn describe(&self, py: Python<'_>) -> PyResult<(usize, usize, String)> {
        detached(py, || {
            let decoder = lock(&self.0);
            Ok((decoder.context(), decoder.vocab_size(), decoder.cache().to_string()))
        })
    }

    fn feed(&self, py: Python<'_>, tokens: Vec<u32>) -> PyResult<Array> {
        if tokens.len() < MIN_INTERRUPTIBLE_TOKENS {
            return detached(py, || Ok(Array::vector(lock(&self.0).feed(&tokens)?.to_vec())));
        }
        let shared = Arc::clone(&self.0);
        interruptible(py, move |stop| {
            let mut decoder = lock(&shared);
            let len = decoder.len();
            let logits = stop.watch(decoder.cancel_handle(), || decoder.feed(&tokens).map(<[f32]>::to_vec));
            // The caller gets an exception even if the feed was too far on to be stopped.
            if stop.is_set() {
                decoder.truncate(len);
            }
            logits.map(Array::vector)
        })
    }

    fn truncate(&self, py: Python<'_>, len: usize) -> PyResult<()> {
        detached(py, || {
            lock(&self.0).truncate(len);
            Ok(())
        })
    }

    fn len(&self, py: Python<'_>) -> PyResult<usize> {
        detached(py, || Ok(lock(&self.0).len()))
    }
}

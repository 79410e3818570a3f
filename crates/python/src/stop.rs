//! The flag behind `RunOptions.terminate`.

use pyo3::prelude::*;
use tenstow::CancelFlag;

#[pyclass(frozen)]
#[derive(Default)]
pub struct Stop(pub CancelFlag);

#[pymethods]
impl Stop {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn get(&self) -> bool {
        self.0.is_set()
    }

    fn set(&self, wanted: bool) {
        if wanted { self.0.set() } else { self.0.clear() }
    }
}

//! The crate's entry point, which takes a model from its file to a graph of primitives.

use std::collections::BTreeSet;
use std::path::Path;

use tenstow_compiler::Graph;
use tenstow_core::{Backend, Result, WithContext};

use crate::file::tensors::Origin;
use crate::file::{self, proto};
use crate::{lower, ops};

/// A parsed ONNX model.
pub struct OnnxFile {
    model: proto::Model,
    origin: Origin,
}

impl OnnxFile {
    /// Parses the file at `path`. Its weights stay there until a device needs them.
    pub fn open(path: &Path) -> Result<Self> {
        let (model, origin) = file::parse_file(path).context(|| path.display())?;
        Ok(Self { model, origin })
    }

    /// Parses a model that is in memory. Such a model cannot have external data.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Self> {
        Ok(Self { model: file::parse_bytes(bytes)?, origin: Origin::default() })
    }

    /// The model's protobuf message.
    pub fn model(&self) -> &proto::Model {
        &self.model
    }

    /// The external data files that the model names, relative to its folder.
    pub fn data_locations(&self) -> BTreeSet<&str> {
        file::external::locations(&self.model)
    }

    /// Lowers the model to primitives. `evaluator` is a CPU back end, which folds small constants.
    pub fn import(mut self, evaluator: &dyn Backend) -> Result<Graph> {
        let graph = lower::model::lower(self.model, &mut self.origin, ops::find, evaluator);
        match self.origin.path() {
            Some(path) => graph.context(|| path.display()),
            None => graph,
        }
    }
}

//! Parses a model without reading its weights.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use prost::Message;
use tenstow_compiler::Graph;
use tenstow_core::sys::MappedFile;
use tenstow_core::{Backend, Error, Result, WithContext, ensure, error};

use crate::tensors::Origin;
use crate::{import, limits, proto};

/// A parsed ONNX model.
pub struct OnnxFile {
    model: proto::Model,
    origin: Origin,
}

impl OnnxFile {
    /// Parses the file at `path`. Its weights stay there until a device needs them.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let file = File::open(path).context(|| "cannot open the model")?;
            let metadata = file.metadata().context(|| "cannot open the model")?;
            ensure!(metadata.is_file(), Io, "expected an ONNX file, but this is a folder or a device");
            let map = Arc::new(MappedFile::new(&file).context(|| "cannot map the model")?);
            let bytes = Bytes::from_owner(Mapping(Arc::clone(&map)));
            let model = parse(&bytes, Cursor { rest: bytes.clone(), map: &map, released_at: bytes.len() })?;
            map.release();
            Ok(Self { model, origin: Origin::file(Arc::new((file, path.into())), bytes.as_ptr().addr()) })
        };
        open().context(|| path.display())
    }

    /// Parses a model that is in memory. It cannot have external data.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        let bytes = Bytes::from(bytes);
        Ok(Self { model: parse(&bytes, bytes.clone())?, origin: Origin::default() })
    }

    /// What the file holds.
    pub fn model(&self) -> &proto::Model {
        &self.model
    }

    /// Lowers the model to primitives. `evaluator` is a CPU back end, which folds small constants.
    pub fn import(mut self, evaluator: &dyn Backend) -> Result<Graph> {
        let graph = import::import(self.model, &mut self.origin, evaluator);
        match self.origin.path() {
            Some(path) => graph.context(|| path.display()),
            None => graph,
        }
    }
}

struct Mapping(Arc<MappedFile>);

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

/// Walks a mapped file and lets go of the pages behind it. The kernel maps up to megabytes around each byte that is
/// read, so the few bytes between the weights would otherwise make the whole file resident.
struct Cursor<'a> {
    rest: Bytes,
    map: &'a MappedFile,
    released_at: usize,
}

impl Buf for Cursor<'_> {
    fn remaining(&self) -> usize {
        self.rest.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.rest
    }

    fn advance(&mut self, count: usize) {
        self.rest.advance(count);
        if self.released_at - self.rest.len() > 1 << 20 {
            self.map.release();
            self.released_at = self.rest.len();
        }
    }

    fn copy_to_bytes(&mut self, len: usize) -> Bytes {
        let bytes = self.rest.slice(..len);
        self.advance(len);
        bytes
    }
}

fn parse(bytes: &[u8], cursor: impl Buf) -> Result<proto::Model> {
    match proto::Model::decode(cursor) {
        Ok(model) if model.graph.is_some() && !model.opset_import.is_empty() => Ok(model),
        Ok(model) if model.graph.is_some() => Err(diagnose(bytes, "it ends before it names its operator sets")),
        Ok(_) => Err(diagnose(bytes, "it holds no graph")),
        Err(cause) if cause.to_string().ends_with("recursion limit reached") => {
            Err(error!(TooLarge, "subgraphs nest more than {} deep", limits::MAX_NESTED))
        }
        Err(cause) => Err(diagnose(bytes, &cause.to_string())),
    }
}

/// Says what a file that doesn't parse is instead.
fn diagnose(bytes: &[u8], cause: &str) -> Error {
    let text = bytes[..bytes.len().min(256)].trim_ascii_start().to_ascii_lowercase();
    let kind = match bytes {
        [] => "an empty file",
        _ if text.starts_with(b"version https://git-lfs") => "a Git LFS pointer; run `git lfs pull` to fetch the model",
        _ if text.starts_with(b"<") => "an HTML or XML page, as a failed download leaves",
        [b'P', b'K', 3, 4, ..] => "a zip archive, such as a PyTorch checkpoint or an .npz file",
        [0x80, 2..=5, ..] => "a Python pickle, such as a PyTorch checkpoint",
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "a NumPy array",
        [b'G', b'G', b'U', b'F', ..] => "a GGUF file",
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => "a TensorFlow Lite model",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "a safetensors file, which holds weights but no graph",
        // A model starts with its IR version.
        [0x08, ..] => {
            return match declared_length(bytes).filter(|&length| length > bytes.len() as u64) {
                Some(length) => error!(
                    InvalidModel,
                    "the file is truncated: expected at least {length} bytes, but it has {}",
                    bytes.len()
                ),
                None => error!(InvalidModel, "the ONNX file is truncated or damaged: {cause}"),
            };
        }
        _ => &format!("something else, which starts with \"{}\"", bytes[..bytes.len().min(16)].escape_ascii()),
    };
    error!(InvalidModel, "expected an ONNX model, but this is {kind}")
}

/// Where the model's own fields say that the file ends.
fn declared_length(bytes: &[u8]) -> Option<u64> {
    let mut rest = bytes;
    while !rest.is_empty() {
        let key = prost::decode_length_delimiter(&mut rest).ok()?;
        let value = prost::decode_length_delimiter(&mut rest).ok()?;
        match (key & 7, rest.get(value..)) {
            (0, _) => {}
            (2, Some(after)) => rest = after,
            (2, None) => return ((bytes.len() - rest.len()) as u64).checked_add(value as u64),
            _ => return None,
        }
    }
    Some(bytes.len() as u64)
}

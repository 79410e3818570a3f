//! The ONNX file format: parses a model without reading its weights, and finds those weights later.

pub(crate) mod external;
pub(crate) mod limits;
pub mod proto;
mod sniff;
pub(crate) mod sparse;
pub(crate) mod strings;
pub(crate) mod tensors;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use prost::Message;
use tenstow_core::sys::MappedFile;
use tenstow_core::{DType, Result, Source, WithContext, ensure, error};

use self::external::DataFile;
use self::sniff::diagnose;
use self::tensors::{Home, Origin};

/// Maps and parses the model at `path`. The [`Origin`] locates its weights, which stay in the file.
pub(crate) fn parse_file(path: &Path) -> Result<(proto::Model, Origin)> {
    let file = File::open(path).context(|| "cannot open the model")?;
    let metadata = file.metadata().context(|| "cannot open the model")?;
    ensure!(metadata.is_file(), Io, "expected an ONNX file, but this is a folder or a device");
    let mut origin = Origin::new(Home::File { file: DataFile::new(file, path.into())?, mapped_at: 0 });
    parse_again(&mut origin).map(|model| (model, origin))
}

/// Parses a model that is in memory. Its raw tensors are slices of `bytes`, not copies.
pub(crate) fn parse_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<(proto::Model, Origin)> {
    let mut origin = Origin::new(Home::Memory(Bytes::from_owner(bytes)));
    parse_again(&mut origin).map(|model| (model, origin))
}

/// Parses the model of `origin`, which then locates the tensors of the result and of no earlier one.
pub(crate) fn parse_again(origin: &mut Origin) -> Result<proto::Model> {
    origin.require_unchanged()?;
    match &mut origin.home {
        Home::Memory(bytes) => parse(bytes, bytes.clone()),
        Home::File { file, mapped_at } => parse_mapped(file, mapped_at, |bytes, cursor| parse(bytes, cursor)),
    }
}

/// Maps `file`, notes where, and has `decode` take a message from a cursor over its bytes.
fn parse_mapped<M>(file: &DataFile, mapped_at: &mut usize, decode: fn(&[u8], Cursor<'_>) -> Result<M>) -> Result<M> {
    let map = Arc::new(MappedFile::new(&file.file.0).context(|| "cannot map the file")?);
    let bytes = Bytes::from_owner(Mapping(Arc::clone(&map)));
    let message = decode(&bytes, Cursor { rest: bytes.clone(), map: &map, released_at: bytes.len() })?;
    map.release();
    *mapped_at = bytes.as_ptr().addr();
    Ok(message)
}

/// A `.pb` file of ONNX's test data, whose elements have not been read.
pub struct TensorFile {
    /// The tensor's name, which may be empty.
    pub name: String,
    /// The type of the tensor's elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// The tensor's elements, dense and little-endian.
    pub source: Arc<dyn Source>,
}

impl TensorFile {
    /// Parses the regular `file`, which was opened at `path`.
    pub fn open(file: File, path: &Path) -> Result<Self> {
        let (file, mut mapped_at) = (DataFile::new(file, path.into())?, 0);
        let tensor = parse_mapped(&file, &mut mapped_at, |_, cursor| {
            proto::Stored::decode(cursor).map_err(|cause| error!(InvalidInput, "expected an ONNX tensor: {cause}"))
        })?;
        let dtype = tensors::dtype_of(tensor.data_type.into())?;
        let tensors::Located { shape, source, .. } = Origin::new(Home::File { file, mapped_at }).locate(&tensor)?;
        Ok(Self { name: tensor.name.clone(), dtype, shape, source })
    }
}

/// Keeps a file mapped for as long as any [`Bytes`] points into it.
struct Mapping(Arc<MappedFile>);

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

/// A reader of a mapped file that releases the pages behind it. The operating system maps up to megabytes around each
/// byte that is read, so the few bytes between the weights would otherwise make the whole file resident.
struct Cursor<'a> {
    rest: Bytes,
    map: &'a MappedFile,
    /// How many bytes remained when pages were last released.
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

/// Decodes a model through `cursor`, which reads `bytes`, and requires it to have a graph and operator sets.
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

//! Reads and writes files of tensors, and tells their formats apart.

pub mod npy;
mod npy_header;
pub mod npz;

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read, Seek};
use std::path::Path;

use safetensors::{Dtype, SafeTensors};
use tenstow_core::{DType, Result, WithContext, bail, ensure, error};
/// A tensor in host memory. Its name is empty if its file gives none.
pub use tenstow_onnx::NamedTensor as Array;

use crate::out_of_memory;

const FORMATS: &str = "an .npy, .npz, .safetensors or .pb file";

/// Reads the arrays in a file, or in a folder of ONNX test data. An error names the path.
pub fn read(path: &Path) -> Result<Vec<Array>> {
    if !path.is_dir() {
        return out_of_memory::blame(path.display(), || read_file(path)).context(|| path.display());
    }
    let files = (0..).map(|index| path.join(format!("input_{index}.pb"))).take_while(|file| file.exists());
    let arrays: Vec<_> = files.map(|file| read(&file)).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
    let folder = path.display();
    ensure!(
        !arrays.is_empty(),
        InvalidInput,
        "{folder}: expected files such as input_0.pb in this folder, but there are none"
    );
    Ok(arrays)
}

fn read_file(path: &Path) -> Result<Vec<Array>> {
    let file = File::open(path).context(|| "cannot open the file")?;
    if path.extension().is_some_and(|extension| extension == "pb") {
        return Ok(vec![tenstow_onnx::decode_tensor(&whole(file)?)?]);
    }
    // An archive is read from its end, which a pipe does not allow.
    match file.metadata().is_ok_and(|metadata| metadata.is_file()) {
        true => parse(BufReader::new(file)),
        false => parse(Cursor::new(whole(file)?)),
    }
}

/// Reads the arrays in a file, whose format is told from its first bytes.
pub fn parse(mut file: impl BufRead + Seek) -> Result<Vec<Array>> {
    match file.fill_buf().context(|| "cannot read the file")? {
        [b'P', b'K', ..] => npz::read(file),
        [0x93, b'N', ..] => Ok(vec![npy::read(file)?]),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => read_safetensors(&whole(file)?),
        [] => bail!(InvalidInput, "expected {FORMATS}, but this one is empty"),
        [0x89, b'P', b'N', b'G', ..] | [0xFF, 0xD8, 0xFF, ..] => {
            bail!(InvalidInput, "expected {FORMATS}, but this is a picture; save its pixels with numpy.save")
        }
        start => {
            let start = start[..start.len().min(32)].escape_ascii();
            bail!(InvalidInput, "expected {FORMATS}, but this one starts with \"{start}\"")
        }
    }
}

fn whole(mut file: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).context(|| "cannot read the file").map(|_| bytes)
}

fn read_safetensors(bytes: &[u8]) -> Result<Vec<Array>> {
    let file = SafeTensors::deserialize(bytes)
        .map_err(|cause| error!(InvalidInput, "the safetensors file is damaged: {cause}"))?;
    let mut arrays = Vec::new();
    for (name, view) in file.iter() {
        let dtype = match view.dtype() {
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::F32 => DType::F32,
            Dtype::F64 => DType::F64,
            Dtype::I8 => DType::I8,
            Dtype::I16 => DType::I16,
            Dtype::I32 => DType::I32,
            Dtype::I64 => DType::I64,
            Dtype::U8 => DType::U8,
            Dtype::U16 => DType::U16,
            Dtype::U32 => DType::U32,
            Dtype::U64 => DType::U64,
            Dtype::BOOL => DType::Bool,
            other => bail!(Unsupported, "'{name}' has the unsupported type {other}"),
        };
        arrays.push(Array { name: name.into(), dtype, shape: view.shape().into(), bytes: view.data().into() });
    }
    arrays.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(arrays)
}

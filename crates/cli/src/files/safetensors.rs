//! The safetensors format: the length of a header, that header in JSON, and the arrays' bytes.

use std::io::{BufReader, Read};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tenstow_core::{DType, Result, WithContext, bail, ensure, error};

use super::contents::Contents;
use super::{Array, Data, Entry};

/// The longest header that the format allows.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const DAMAGED: &str = "the safetensors file is damaged";

/// The arrays of a file, in the order of their names.
pub fn open(contents: &Contents) -> Result<Vec<Entry>> {
    let mut length = [0; 8];
    contents.at(0).read_exact(&mut length).context(|| "cannot read the file")?;
    let (length, found) = (u64::from_le_bytes(length), contents.len);
    let most = MAX_HEADER_BYTES.min(found - 8);
    ensure!(length <= most, InvalidInput, "{DAMAGED}: its header claims {length} bytes, but may have {most}");
    let header: Metadata = serde_json::from_reader(BufReader::new(contents.at(8).take(length)))
        .map_err(|cause| error!(InvalidInput, "{DAMAGED}: {cause}"))?;
    let expected = (8 + length).saturating_add(header.data_len() as u64);
    ensure!(expected == found, InvalidInput, "{DAMAGED}: expected {expected} bytes, but it has {found}");

    let entry = |(name, info): (String, &TensorInfo)| {
        let data = Data::Stream(Box::new(contents.at(8 + length + info.data_offsets.0 as u64)));
        let array = dtype_of(&name, info.dtype).map(|dtype| Array::new(name.clone(), dtype, info.shape.clone(), data));
        Entry { name, array }
    };
    let mut entries: Vec<_> = header.tensors().into_iter().map(entry).collect();
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}

fn dtype_of(name: &str, dtype: Dtype) -> Result<DType> {
    Ok(match dtype {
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
    })
}

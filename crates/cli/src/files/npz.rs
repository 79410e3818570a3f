//! NumPy's zip archives of named arrays.

use std::collections::HashSet;
use std::io::{self, BufWriter, Read, Seek, Write};

use tenstow_core::{DType, Result, WithContext, error};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{Array, npy};

pub fn read(reader: impl Read + Seek) -> Result<Vec<Array>> {
    let damaged = |cause| error!(InvalidInput, "the .npz file is truncated or damaged: {cause}");
    let mut archive = ZipArchive::new(reader).map_err(damaged)?;
    let members = 0..archive.len();
    let member = |index| {
        let member = archive.by_index(index).map_err(damaged)?;
        let name = String::from_utf8_lossy(member.name_raw()).into_owned();
        let name = name.strip_suffix(".npy").unwrap_or(&name);
        Ok(Array { name: name.into(), ..npy::read(member).context(|| format!("'{name}'"))? })
    };
    members.map(member).collect()
}

/// An array to write, borrowed from its tensor.
pub struct Member<'a> {
    pub name: &'a str,
    pub dtype: DType,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

/// Writes the arrays as an uncompressed archive. Their names are only ever names in the archive, never paths.
pub fn write(writer: impl Write, arrays: &[Member<'_>]) -> io::Result<()> {
    let (mut archive, mut written) = (ZipWriter::new_stream(BufWriter::new(writer)), HashSet::new());
    // A model may list one output twice, but an archive cannot.
    for &Member { name, dtype, shape, bytes } in arrays.iter().filter(|array| written.insert(array.name)) {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        archive.start_file(format!("{name}.npy"), options.large_file(bytes.len() >= 1 << 30))?;
        npy::write(&mut archive, dtype, shape, bytes)?;
    }
    archive.finish()?.flush()
}

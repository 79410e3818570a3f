//! NumPy's zip archives of named arrays.

use std::collections::HashSet;
use std::io::{self, BufWriter, Read, Write};

use tenstow_core::{DType, Error, Result, WithContext, error};
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::npy_header::Header;
use super::{Array, Contents, Data, Entry, npy};

/// The most bytes that one byte of a deflated stream can stand for.
const MAX_INFLATION: u64 = 1032;

fn damaged(cause: ZipError) -> Error {
    error!(InvalidInput, "the .npz file is truncated or damaged: {cause}")
}

pub fn open(contents: Contents) -> Result<Vec<Entry>> {
    let (len, mut archive) = (contents.len, ZipArchive::new(contents).map_err(damaged)?);
    let members = 0..archive.len();
    let entry = |index| {
        let name = String::from_utf8_lossy(archive.by_index_raw(index).map_err(damaged)?.name_raw()).into_owned();
        let name = name.strip_suffix(".npy").unwrap_or(&name);
        let array = describe(&mut archive, index, len).context(|| format!("'{name}'")).map(|array| {
            let (origin, data) = (format!(": '{name}'"), Data::Member(archive.clone(), index));
            Array { name: name.into(), origin, data, ..array }
        });
        Ok(Entry { name: name.into(), array })
    };
    members.map(entry).collect()
}

/// The array at `index` of an archive of `archive_len` bytes, with no data yet.
fn describe(archive: &mut ZipArchive<Contents>, index: usize, archive_len: u64) -> Result<Array> {
    let mut member = archive.by_index(index).map_err(damaged)?;
    let inflation = if member.compression() == CompressionMethod::Stored { 1 } else { MAX_INFLATION };
    let mut len = member.size();
    // A size that cannot be true must not decide how much memory is asked for.
    if len > member.compressed_size().min(archive_len).saturating_mul(inflation) {
        len = io::copy(&mut member, &mut io::sink()).context(|| "cannot read the array")?;
    }
    drop(member);
    npy::describe(archive.by_index(index).map_err(damaged)?, len)
}

/// A reader of the elements of the array at `index`.
pub(super) fn elements(archive: &mut ZipArchive<Contents>, index: usize) -> Result<impl Read> {
    let mut member = archive.by_index(index).map_err(damaged)?;
    Header::read(&mut member).map(|_| member)
}

/// An array to write, borrowed from its tensor.
pub struct Member<'a> {
    pub name: &'a str,
    pub dtype: DType,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
    /// The strings that the elements stand for, which are written in their place.
    pub strings: Option<Vec<&'a str>>,
}

/// Writes the arrays as an uncompressed archive. Their names are only ever names in the archive, never paths.
pub fn write(writer: impl Write, arrays: &[Member<'_>]) -> io::Result<()> {
    let (mut archive, mut written) = (ZipWriter::new_stream(BufWriter::new(writer)), HashSet::new());
    // A model may list one output twice, but an archive cannot.
    for &Member { name, dtype, shape, bytes, ref strings } in arrays.iter().filter(|array| written.insert(array.name)) {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        archive.start_file(format!("{name}.npy"), options.large_file(bytes.len() >= 1 << 30 || strings.is_some()))?;
        match strings {
            Some(strings) => npy::write_strings(&mut archive, shape, strings)?,
            None => npy::write(&mut archive, dtype, shape, bytes)?,
        }
    }
    archive.finish()?.flush()
}

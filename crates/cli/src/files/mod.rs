//! Opens and writes files of tensors, and tells their formats apart. Opening reads only headers.

mod array;
mod contents;
pub mod npy;
mod npy_header;
pub mod npz;
mod safetensors;

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;

use tenstow_core::{Result, WithContext, bail, byte_size, ensure};
use tenstow_onnx::{NamedTensor, TensorFile};

pub use self::array::{Array, Data};
pub use self::contents::Contents;
use crate::out_of_memory;

const FORMATS: &str = "an .npy, .npz, .safetensors or .pb file";
/// A pipe that ends within this many bytes is held in memory.
const HELD_PIPE_BYTES: u64 = 1 << 20;

/// One of the arrays in a file. A fault in it matters only if it is used.
pub struct Entry {
    pub name: String,
    pub array: Result<Array>,
}

impl From<Array> for Entry {
    fn from(array: Array) -> Self {
        Self { name: array.name.clone(), array: Ok(array) }
    }
}

/// Finds the arrays in a file, or in a folder of ONNX test data. An error names the path, now or when an array is read.
///
/// Only a pipe that `is_last` to be opened is left unread, since its writer may be that of the next one too.
pub fn open(path: &Path, is_last: bool) -> Result<Vec<Entry>> {
    let subject = path.display();
    if !path.is_dir() {
        let entries = out_of_memory::blame(&subject, || open_file(path, is_last)).context(|| &subject)?;
        let locate = |array: Array| Array { origin: format!("{subject}{}", array.origin), ..array };
        let named = |entry: Entry| Entry { array: entry.array.map(locate).context(|| &subject), ..entry };
        return Ok(entries.into_iter().map(named).collect());
    }
    let files = (0..).map(|index| path.join(format!("input_{index}.pb"))).take_while(|file| file.exists());
    let entries = files.map(|file| open(&file, false)).collect::<Result<Vec<_>>>()?;
    ensure!(
        !entries.is_empty(),
        InvalidInput,
        "{subject}: expected files such as input_0.pb in this folder, but there are none"
    );
    Ok(entries.into_iter().flatten().collect())
}

fn open_file(path: &Path, is_last: bool) -> Result<Vec<Entry>> {
    let mut file = File::open(path).context(|| "cannot open the file")?;
    let is_protobuf = path.extension().is_some_and(|extension| extension == "pb");
    if !file.metadata().is_ok_and(|metadata| metadata.is_file()) {
        let mut head = Vec::new();
        if fill(&mut head, &file, HELD_PIPE_BYTES)? < HELD_PIPE_BYTES {
            return in_memory(head, is_protobuf);
        }
        match (!is_protobuf).then(|| Format::of(&head)).transpose()? {
            Some(Format::Npy) if is_last => {
                return Ok(vec![npy::open(Cursor::new(head).chain(file), u64::MAX)?.into()]);
            }
            // The other formats are not read from front to back.
            _ => match tempfile::tempfile() {
                Ok(mut copy) => {
                    io::copy(&mut head.chain(file), &mut copy)
                        .context(|| "cannot copy the pipe to a temporary file")?;
                    file = copy;
                }
                Err(_) => return fill(&mut head, &file, u64::MAX).and_then(|_| in_memory(head, is_protobuf)),
            },
        }
    }
    if !is_protobuf {
        return parse(Contents::of_file(file, path)?);
    }
    let TensorFile { name, dtype, shape, source } = TensorFile::open(file, path)?;
    let elements = Contents::new(source, byte_size(dtype, &shape)? as u64);
    Ok(vec![Array::new(name, dtype, shape, Data::Stream(Box::new(elements))).into()])
}

fn in_memory(bytes: Vec<u8>, is_protobuf: bool) -> Result<Vec<Entry>> {
    if !is_protobuf {
        return parse(bytes.into());
    }
    let NamedTensor { name, dtype, shape, bytes } = tenstow_onnx::decode_tensor(&bytes)?;
    Ok(vec![Array::new(name, dtype, shape, Data::Stream(Box::new(Cursor::new(bytes)))).into()])
}

/// Appends up to `most` bytes of `file`, and says how many there were.
fn fill(bytes: &mut Vec<u8>, file: impl Read, most: u64) -> Result<u64> {
    file.take(most).read_to_end(bytes).map(|count| count as u64).context(|| "cannot read the file")
}

/// Finds the arrays in a file that is not protobuf.
pub fn parse(contents: Contents) -> Result<Vec<Entry>> {
    let mut head = Vec::new();
    fill(&mut head, contents.clone(), 32)?;
    match Format::of(&head)? {
        Format::Npz => npz::open(contents),
        Format::Npy => Ok(vec![npy::open(contents.clone(), contents.len)?.into()]),
        Format::Safetensors => safetensors::open(&contents),
    }
}

/// The formats that can be told from a file's first bytes.
enum Format {
    Npy,
    Npz,
    Safetensors,
}

impl Format {
    fn of(head: &[u8]) -> Result<Self> {
        match head {
            [b'P', b'K', ..] => Ok(Self::Npz),
            [0x93, b'N', ..] => Ok(Self::Npy),
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Ok(Self::Safetensors),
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
}

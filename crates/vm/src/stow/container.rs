//! The parts of a file: a header, the description of the program, the weights, and the checksums of those.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tenstow_core::index::IndexVec;
use tenstow_core::{Layout, Result, Source, ensure};
use tenstow_ir::bytecode::WeightId;

use super::schema::StoredWeight;
use crate::weights::{CHECKSUM_BYTES, Section, WeightFile, has_checksum};

/// What every file starts with. Like PNG's, it shows if a transfer has treated the file as text.
pub const MAGIC: [u8; 8] = *b"\x89STOW\r\n\x1a";
/// The newest version of the format.
pub const VERSION: u32 = 2;

pub(super) const HEADER_BYTES: usize = 48;
pub(super) const PAGE: u64 = 4096;
/// What the offset of a weight is a multiple of.
pub(super) const ALIGNMENT: u64 = 64;

/// The lengths of the parts that follow the header.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub description: u64,
    pub weights: u64,
    /// The number of the weights' checksums.
    pub checksums: u64,
    pub description_checksum: u32,
}

impl Header {
    pub fn encode(self) -> Vec<u8> {
        let lengths = [self.description, self.weights, self.checksums].map(u64::to_le_bytes).concat();
        let checksum = self.description_checksum.to_le_bytes();
        let fields = [&MAGIC[..], &VERSION.to_le_bytes(), &[0; 4], &lengths, &checksum].concat();
        [&fields[..], &crc32fast::hash(&fields).to_le_bytes()].concat()
    }

    fn decode(bytes: &[u8; HEADER_BYTES]) -> Result<Self> {
        let word = |at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().expect("a word has four bytes"));
        let length = |at: usize| u64::from(word(at)) | u64::from(word(at + 4)) << 32;
        ensure!(bytes.starts_with(&MAGIC), InvalidModel, "this is not a .stow file");
        let version = word(8);
        ensure!(
            version <= VERSION,
            Unsupported,
            "the file has format version {version}, but this release of Tenstow reads up to version {VERSION}; use a newer one"
        );
        ensure!(
            version > 0 && has_checksum(&bytes[..44], word(44)),
            InvalidModel,
            "the file is damaged: its header is wrong"
        );
        Ok(Self { description: length(16), weights: length(24), checksums: length(32), description_checksum: word(40) })
    }

    /// Where the weights start, where their checksums do, and where the file ends.
    pub fn offsets(self) -> Option<[u64; 3]> {
        let weights = self.description.checked_add(HEADER_BYTES as u64)?.checked_next_multiple_of(PAGE)?;
        let checksums = weights.checked_add(self.weights)?;
        Some([weights, checksums, checksums.checked_add(self.checksums.checked_mul(4)?)?])
    }
}

/// A file whose header and description match their checksums.
pub(super) struct Container {
    /// The encoded programs.
    pub description: Vec<u8>,
    pub weights: WeightFile,
}

impl Container {
    /// Reads all but the weights of a file of `len` bytes. `file` is `None` if the bytes are in memory.
    pub fn open(bytes: Arc<dyn Source>, len: u64, file: Option<Arc<(File, PathBuf)>>) -> Result<Self> {
        let require_len = |expected: u64| {
            let fault = if len < expected { "truncated" } else { "damaged" };
            ensure!(len == expected, InvalidModel, "the file is {fault}: expected {expected} bytes, but it has {len}");
            Ok(())
        };
        let read = |start: u64, end: u64| {
            let mut part = vec![0; (end - start) as usize];
            bytes.read(start as usize, &mut part).map(|()| part)
        };
        require_len(len.max(HEADER_BYTES as u64))?;
        let header = Header::decode(&read(0, HEADER_BYTES as u64)?.try_into().expect("it is as long as a header"))?;
        let [weights, checksums, end] = header.offsets().unwrap_or([u64::MAX; 3]);
        require_len(end)?;
        let description = read(HEADER_BYTES as u64, HEADER_BYTES as u64 + header.description)?;
        let is_whole = has_checksum(&description, header.description_checksum);
        ensure!(is_whole, InvalidModel, "the file is damaged: its program does not match its checksum");
        let table = read(checksums, end)?;
        let table =
            table.as_chunks().0.iter().map(|&word| (u32::from_le_bytes(word), AtomicBool::new(false))).collect();
        Ok(Self { description, weights: WeightFile { bytes, file, weights: weights..checksums, checksums: table } })
    }
}

/// The section of each of `weights`. The file has their checksums in the order of their offsets.
pub(super) fn sections(
    file: WeightFile,
    weights: &IndexVec<WeightId, StoredWeight>,
) -> Result<IndexVec<WeightId, Arc<Section>>> {
    let (file, mut order) = (Arc::new(file), weights.iter_enumerated().collect::<Vec<_>>());
    order.sort_by_key(|(_, weight)| weight.offset);
    let (mut sections, mut first_checksum) = (Vec::new(), 0);
    for (id, weight) in order {
        let bytes = weight.with_source(Arc::new([]), Layout::dense(&weight.shape)).bytes()?;
        let room = file.weights.end - file.weights.start;
        let is_inside = weight.offset.checked_add(bytes as u64).is_some_and(|end| end <= room);
        ensure!(is_inside && weight.offset % ALIGNMENT == 0, InvalidModel, "weight {id} lies outside its place");
        let start = file.weights.start + weight.offset;
        sections.push((id, Arc::new(Section { file: Arc::clone(&file), start, bytes, first_checksum })));
        first_checksum += bytes.div_ceil(CHECKSUM_BYTES);
    }
    ensure!(first_checksum == file.checksums.len(), InvalidModel, "its checksums do not match its weights");
    sections.sort_by_key(|&(id, _)| id);
    Ok(sections.into_iter().map(|(_, section)| section).collect())
}

//! The parts of a file, and their checksums: a header, the description, the weights, and a checksum for each block of those.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tenstow_core::memory::Allocation;
use tenstow_core::{Layout, Result, Source, Weight, WithContext, ensure, error, sys};

use super::schema::StoredWeight;

/// What every file starts with. Like PNG's, it shows if a transfer has treated the file as text.
pub const MAGIC: [u8; 8] = *b"\x89STOW\r\n\x1a";
/// The newest version of the format.
pub const VERSION: u32 = 2;

pub(super) const HEADER_BYTES: usize = 48;
pub(super) const PAGE: u64 = 4096;
/// What the offset of a weight is a multiple of.
pub(super) const ALIGNMENT: u64 = 64;
/// Each weight has a checksum for every so many bytes.
pub(super) const BLOCK: usize = 64 << 10;

fn matches(bytes: &[u8], checksum: u32) -> bool {
    // A fuzzer cannot guess checksums.
    cfg!(fuzzing) || crc32fast::hash(bytes) == checksum
}

/// The lengths of the parts that follow the header.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub description: u64,
    pub weights: u64,
    /// The number of checksums.
    pub blocks: u64,
    pub description_checksum: u32,
}

impl Header {
    pub fn encode(self) -> Vec<u8> {
        let lengths = [self.description, self.weights, self.blocks].map(u64::to_le_bytes).concat();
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
            version > 0 && matches(&bytes[..44], word(44)),
            InvalidModel,
            "the file is damaged: its header is wrong"
        );
        Ok(Self { description: length(16), weights: length(24), blocks: length(32), description_checksum: word(40) })
    }

    /// Where the weights start, where their checksums do, and where the file ends.
    pub fn offsets(self) -> Option<[u64; 3]> {
        let weights = self.description.checked_add(HEADER_BYTES as u64)?.checked_next_multiple_of(PAGE)?;
        let checksums = weights.checked_add(self.weights)?;
        Some([weights, checksums, checksums.checked_add(self.blocks.checked_mul(4)?)?])
    }
}

pub(super) struct Container {
    bytes: Arc<dyn Source>,
    /// The file, unless it is in memory.
    file: Option<Arc<(File, PathBuf)>>,
    /// Where the weights start and end.
    weights: [u64; 2],
    /// Each block's, and whether the block has been seen to match it.
    checksums: Vec<(u32, AtomicBool)>,
}

impl Container {
    /// Returns the description too.
    pub fn open(bytes: Arc<dyn Source>, len: u64, file: Option<Arc<(File, PathBuf)>>) -> Result<(Self, Vec<u8>)> {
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
        let is_whole = matches(&description, header.description_checksum);
        ensure!(is_whole, InvalidModel, "the file is damaged: its program does not match its checksum");
        let table = read(checksums, end)?;
        let table =
            table.as_chunks().0.iter().map(|&word| (u32::from_le_bytes(word), AtomicBool::new(false))).collect();
        Ok((Self { bytes, file, weights: [weights, checksums], checksums: table }, description))
    }

    /// One for each weight. Their checksums are in the order of their offsets.
    pub fn into_sections(self, weights: &[StoredWeight]) -> Result<Vec<Arc<Section>>> {
        let (container, mut order) = (Arc::new(self), (0..weights.len()).collect::<Vec<_>>());
        order.sort_by_key(|&weight| weights[weight].offset);
        let (mut sections, mut first_block) = (Vec::new(), 0);
        for index in order {
            let (weight, [start, end]) = (&weights[index], container.weights);
            let bytes = weight.with_source(Arc::new([]), Layout::dense(&weight.shape)).bytes()?;
            let is_inside = weight.offset.checked_add(bytes as u64).is_some_and(|own| own <= end - start);
            ensure!(is_inside && weight.offset % ALIGNMENT == 0, InvalidModel, "weight {index} lies outside its place");
            let container = Arc::clone(&container);
            sections.push((index, Arc::new(Section { container, start: start + weight.offset, bytes, first_block })));
            first_block += bytes.div_ceil(BLOCK);
        }
        ensure!(first_block == container.checksums.len(), InvalidModel, "its checksums do not match its weights");
        sections.sort_by_key(|&(index, _)| index);
        Ok(sections.into_iter().map(|(_, section)| section).collect())
    }
}

impl StoredWeight {
    pub(super) fn with_source(&self, source: Arc<dyn Source>, layout: Layout) -> Weight {
        Weight { source, dtype: self.dtype, layout, packing: self.packing }
    }
}

/// The bytes of one weight. Each block is verified when it is first used.
pub(crate) struct Section {
    container: Arc<Container>,
    /// Its position in the file.
    pub start: u64,
    pub bytes: usize,
    first_block: usize,
}

impl Section {
    pub fn can_be_mapped(&self) -> bool {
        self.container.file.is_some()
    }

    /// Maps `bytes` bytes of the file from the section's start on. None of them has been verified yet.
    pub fn map(&self, bytes: usize) -> Result<Allocation> {
        let (file, path) = &**self.container.file.as_ref().expect("the section can be mapped");
        let is_whole = file.metadata().context(|| path.display())?.len() >= self.container.weights[1];
        ensure!(is_whole, Io, "{}: the file has been cut short since it was opened", path.display());
        let mapping =
            sys::MappedFile::part(file, self.start, bytes).context(|| format!("cannot map {}", path.display()))?;
        Ok(Allocation::new(mapping.bytes().as_ptr().expose_provenance(), bytes, mapping))
    }

    /// Verifies the block that starts at `offset`, whose contents are `bytes`.
    pub fn verify(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (checksum, is_verified) = &self.container.checksums[self.first_block + offset / BLOCK];
        if !is_verified.load(Relaxed) && !matches(bytes, *checksum) {
            let at = self.start + offset as u64;
            let fault =
                error!(InvalidModel, "the file is damaged: the weights from byte {at} on do not match their checksum");
            return match &self.container.file {
                Some(file) => Err(fault).context(|| file.1.display()),
                None => Err(fault),
            };
        }
        is_verified.store(true, Relaxed);
        Ok(())
    }

    /// The range of each block that `offset..end` touches.
    pub fn blocks(&self, offset: usize, end: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
        (offset / BLOCK..end.div_ceil(BLOCK)).map(|block| block * BLOCK..self.bytes.min((block + 1) * BLOCK))
    }

    fn read_unverified(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.container.bytes.read(self.start as usize + offset, bytes)
    }
}

impl Source for Section {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.read_unverified(offset, bytes)?;
        for block in self.blocks(offset, offset + bytes.len()).filter(|_| !bytes.is_empty()) {
            match block.start.checked_sub(offset).and_then(|start| bytes.get(start..start + block.len())) {
                Some(whole) => self.verify(block.start, whole)?,
                None if self.container.checksums[self.first_block + block.start / BLOCK].1.load(Relaxed) => {}
                None => {
                    let mut whole = vec![0; block.len()];
                    self.read_unverified(block.start, &mut whole).and_then(|()| self.verify(block.start, &whole))?;
                }
            }
        }
        Ok(())
    }
}

//! What a launch needs to know of a compiled kernel.

use std::collections::BTreeMap;

const SECTION_HEADER_BYTES: usize = 64;

/// A cubin with one kernel.
pub struct Cubin {
    /// The file up to its table of sections.
    pub contents: Vec<u8>,
    /// The compute capability that the kernel was compiled for.
    pub architecture: u8,
    pub parameter_sizes: Vec<usize>,
    /// The shared memory that the kernel declares.
    pub shared_bytes: usize,
}

/// The little-endian number in `width` bytes at `at`.
fn field(bytes: &[u8], at: usize, width: usize) -> usize {
    bytes[at..at + width].iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte))
}

impl Cubin {
    /// Parses a cubin, or returns `None` if `image` is no ELF file.
    ///
    /// # Safety
    /// `image` points to a whole ELF file, or to four bytes that don't start one.
    pub unsafe fn read(image: *const u8) -> Option<Self> {
        // SAFETY: by the contract above. The table of sections lies after their contents, and the header says where.
        let (contents, table) = unsafe {
            (image.cast::<[u8; 4]>().read() == *b"\x7fELF").then_some(())?;
            let header = std::slice::from_raw_parts(image, 64);
            let (start, count) = (field(header, 0x28, 8), field(header, 0x3C, 2));
            std::slice::from_raw_parts(image, start + count * SECTION_HEADER_BYTES).split_at(start)
        };
        let names = &contents[field(table, field(contents, 0x3E, 2) * SECTION_HEADER_BYTES + 0x18, 8)..];
        let mut sections = table.chunks(SECTION_HEADER_BYTES);
        let shared = sections.find(|section| names[field(section, 0, 4)..].starts_with(b".nv.shared.run\0"));

        // Each parameter has a record of twelve bytes, which holds its position and its size.
        let records = contents.windows(16).filter(|record| record.starts_with(&[0x04, 0x17, 12, 0, 0, 0, 0, 0]));
        let sizes: BTreeMap<_, _> = records.map(|record| (field(record, 8, 2), field(record, 14, 2) >> 2)).collect();
        (!sizes.is_empty()).then(|| Self {
            contents: contents.into(),
            // Its place among the flags depends on the version of the ABI.
            architecture: contents[if contents[8] < 8 { 0x30 } else { 0x31 }],
            parameter_sizes: sizes.into_values().collect(),
            shared_bytes: shared.map_or(0, |section| field(section, 0x20, 8)),
        })
    }
}

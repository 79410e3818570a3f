//! An array of which only the header has been read.

use std::io::Read;

use tenstow_core::{DType, Error, Result, WithContext, byte_size, error, text};
use zip::ZipArchive;

use super::contents::Contents;
use super::npz;

/// Elements are read this many at a time.
const PIECE_ELEMENTS: usize = 16 << 10;

pub struct Array {
    /// It is empty if the file gives none.
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// For an array of strings, the characters of each. Those are its `uint32` elements, with zeros at the end of a shorter one.
    pub characters: Option<usize>,
    pub is_big_endian: bool,
    pub is_fortran_order: bool,
    /// The file and the member that an error in reading names.
    pub origin: String,
    pub data: Data,
}

/// Where the elements of an array are.
pub enum Data {
    /// In memory, little-endian and in row-major order.
    Held(Vec<u8>),
    /// They are all this one.
    Repeated(Vec<u8>),
    /// Next in a file or a pipe.
    Stream(Box<dyn Read>),
    /// In the `.npy` file at an index of an archive.
    Member(ZipArchive<Contents>, usize),
}

impl Array {
    /// A little-endian array in row-major order.
    pub fn new(name: String, dtype: DType, shape: Vec<usize>, data: Data) -> Self {
        Self {
            name,
            dtype,
            shape,
            characters: None,
            is_big_endian: false,
            is_fortran_order: false,
            origin: String::new(),
            data,
        }
    }

    /// Refuses the array if it takes more than the `found` bytes that its file has for it.
    pub(super) fn expect_within(&self, found: u64) -> Result<()> {
        let wanted = byte_size(self.dtype, &self.shape)?;
        if found < wanted as u64 { Err(truncated(self.dtype, &self.shape, wanted, found)) } else { Ok(()) }
    }

    /// Gives `take` all the elements, little-endian, in pieces and in the order in which they are stored.
    pub fn read(mut self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let (size, wanted, origin) = (self.dtype.size(), byte_size(self.dtype, &self.shape)?, || &self.origin);
        let (most, is_member) = (PIECE_ELEMENTS * size, matches!(self.data, Data::Member(..)));
        let lengths = (0..wanted).step_by(most).map(|start| (start, most.min(wanted - start)));
        let mut reader: Box<dyn Read> = match &mut self.data {
            Data::Held(bytes) => Box::new(&bytes[..]),
            Data::Stream(reader) => Box::new(reader),
            Data::Member(archive, index) => Box::new(npz::elements(archive, *index).context(origin)?),
            Data::Repeated(element) => {
                let piece = element.repeat(most.min(wanted) / size);
                return lengths.into_iter().try_for_each(|(_, len)| take(&piece[..len]));
            }
        };
        let mut piece = Vec::with_capacity(most.min(wanted));
        let mut next = |piece: &mut Vec<u8>, len: usize| {
            piece.clear();
            reader.by_ref().take(len as u64).read_to_end(piece).context(|| "cannot read the array").context(origin)
        };
        for (start, len) in lengths {
            if next(&mut piece, len)? < len {
                return Err(truncated(self.dtype, &self.shape, wanted, (start + piece.len()) as u64)).context(origin);
            }
            if self.is_big_endian {
                piece.chunks_exact_mut(size).for_each(<[u8]>::reverse);
            }
            take(&piece)?;
        }
        // A member is compared with its checksum when its end is met.
        next(&mut piece, is_member.into()).map(drop)
    }
}

fn truncated(dtype: DType, shape: &[usize], wanted: usize, found: u64) -> Error {
    let shape = text::shape(shape);
    error!(InvalidInput, "the array is truncated: {dtype} {shape} takes {wanted} bytes, but it has {found}")
}

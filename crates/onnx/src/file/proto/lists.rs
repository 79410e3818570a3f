//! Repeated fields of numbers that may be as large as a weight. They are checked as they are parsed, but stay in the file.

use std::ops::{Deref, DerefMut};

use bytes::{Buf, BufMut, Bytes};
use prost::encoding::{DecodeContext, WireType, check_wire_type, decode_varint, skip_field};
use prost::{DecodeError, Message};

/// About the most bytes of a run that must be decoded from its start.
const RUN_BYTES: usize = 32 << 10;

/// How one number of a list is written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Fixed32,
    Fixed64,
    Varint,
}

impl Encoding {
    fn wire_type(self) -> WireType {
        match self {
            Self::Fixed32 => WireType::ThirtyTwoBit,
            Self::Fixed64 => WireType::SixtyFourBit,
            Self::Varint => WireType::Varint,
        }
    }

    /// The bytes that each number takes, if all take the same.
    pub(crate) fn width(self) -> Option<usize> {
        match self {
            Self::Fixed32 => Some(4),
            Self::Fixed64 => Some(8),
            Self::Varint => None,
        }
    }

    /// Takes the bits of one number from the start of `bytes`, unless it is damaged.
    #[inline]
    pub(crate) fn take(self, bytes: &mut &[u8]) -> Option<u64> {
        match self {
            Self::Fixed32 => bytes.try_get_u32_le().ok().map(u64::from),
            Self::Fixed64 => bytes.try_get_u64_le().ok(),
            Self::Varint => decode_varint(bytes).ok(),
        }
    }
}

/// Neighbouring numbers of one list.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Run {
    /// The number of the list's field.
    pub tag: u32,
    pub encoding: Encoding,
    /// Whether a byte, the field's key, lies between each two numbers, as it does in a list that is not packed.
    pub has_keys: bool,
    pub count: usize,
    pub bytes: Bytes,
}

impl Run {
    /// The bits of each number. This makes the run's part of a mapped file resident.
    pub fn numbers(&self) -> impl Iterator<Item = u64> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let number = self.encoding.take(&mut rest)?;
            rest = rest.get(usize::from(self.has_keys)..).unwrap_or_default();
            Some(number)
        })
    }
}

/// A message in which some lists are not decoded.
pub trait HasLists {
    /// The encoding of the field `tag`, if that is such a list, going by the fields that came before it.
    fn list(&self, tag: u32) -> Option<Encoding>;
}

/// A message, and where its [lists](HasLists) lie. Those are left out if it is encoded again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listed<M> {
    fields: M,
    pub(crate) runs: Vec<Run>,
}

impl<M> From<M> for Listed<M> {
    fn from(fields: M) -> Self {
        Self { fields, runs: Vec::new() }
    }
}

impl<M> Deref for Listed<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.fields
    }
}

impl<M> DerefMut for Listed<M> {
    fn deref_mut(&mut self) -> &mut M {
        &mut self.fields
    }
}

impl<M> Listed<M> {
    /// The runs of the list in the field `tag`.
    pub(crate) fn runs_of(&self, tag: u32) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(move |run| run.tag == tag)
    }

    fn add(&mut self, run: Run) {
        // Most lists are one short run.
        self.runs.reserve_exact(usize::from(self.runs.is_empty()));
        self.runs.push(run);
    }

    /// Notes a packed list of `len` bytes. Varints go a run at a time, so that the pages behind them can be released.
    fn merge_packed(
        &mut self,
        tag: u32,
        encoding: Encoding,
        mut len: usize,
        from: &mut impl Buf,
    ) -> Result<(), DecodeError> {
        while len > 0 {
            let (mut rest, mut count) = (&from.chunk()[..len], 0);
            match encoding.width() {
                Some(width) if len < width => {
                    return skip_field(encoding.wire_type(), tag, &mut rest, DecodeContext::default());
                }
                Some(width) => (rest, count) = (&rest[len - len % width..], len / width),
                None => {
                    while !rest.is_empty() && len - rest.len() < RUN_BYTES {
                        decode_varint(&mut rest)?;
                        count += 1;
                    }
                }
            }
            let taken = len - rest.len();
            self.add(Run { tag, encoding, has_keys: false, count, bytes: from.copy_to_bytes(taken) });
            len -= taken;
        }
        Ok(())
    }
}

/// The bytes and the count of the numbers at the start of `bytes` that have the key `key` between them.
fn unpacked_run(bytes: &[u8], key: u8, encoding: Encoding) -> Option<(usize, usize)> {
    let mut rest = bytes;
    encoding.take(&mut rest)?;
    let (mut found, mut taken) = ((bytes.len() - rest.len(), 1), None);
    while found.0 < RUN_BYTES && rest.split_off_first() == Some(&key) && encoding.take(&mut rest).is_some() {
        // The message's end is not known here, and a field of one around it may have the same key. So the last is left.
        (taken, found) = (Some(found), (bytes.len() - rest.len(), found.1 + 1));
    }
    taken.or(Some(found))
}

impl<M: Message + HasLists> Message for Listed<M> {
    /// `from` must be contiguous.
    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        from: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        let Some(encoding) = self.list(tag) else { return self.fields.merge_field(tag, wire_type, from, context) };
        if wire_type == WireType::LengthDelimited {
            let mut rest = from.chunk();
            if let Some(len) = usize::try_from(decode_varint(&mut rest)?).ok().filter(|&len| len <= rest.len()) {
                decode_varint(from)?;
                return self.merge_packed(tag, encoding, len, from);
            }
        } else {
            check_wire_type(encoding.wire_type(), wire_type)?;
            if let Some((len, count)) = unpacked_run(from.chunk(), (tag << 3) as u8 | wire_type as u8, encoding) {
                self.add(Run { tag, encoding, has_keys: true, count, bytes: from.copy_to_bytes(len) });
                return Ok(());
            }
        }
        // The field is damaged, and skipping it says how.
        skip_field(wire_type, tag, from, context)
    }

    fn encode_raw(&self, bytes: &mut impl BufMut) {
        self.fields.encode_raw(bytes);
    }

    fn encoded_len(&self) -> usize {
        self.fields.encoded_len()
    }

    fn clear(&mut self) {
        self.fields.clear();
        self.runs.clear();
    }
}

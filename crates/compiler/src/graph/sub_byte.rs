//! Integers of 2 or 4 bits. In the graph each has a byte to itself, so views and folding treat them as any others.
//! Their constants are unpacked only as they are read, and passes have them packed again in the order that a launch wants.

use std::fmt;
use std::sync::Arc;

use tenstow_core::{DType, Identity, Result, Source};
use tenstow_ir::dim::Dim;

use super::{BufferId, Graph, Tensor, View};

/// The most values that are read at once, which stay in the cache between being unpacked and packed.
const PIECE: usize = 1 << 16;

/// An integer type of fewer bits than a byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SubByte {
    /// The type that holds a value in the graph: `int8` or `uint8`.
    pub dtype: DType,
    /// The bits of a value: 2 or 4.
    pub bits: usize,
}

impl SubByte {
    /// The number of values that a byte can hold.
    pub fn per_byte(self) -> usize {
        8 / self.bits
    }

    /// The bits that a value takes, as the lowest of a byte.
    pub(crate) fn mask(self) -> u8 {
        (1 << self.bits) - 1
    }

    /// What must be added to the lowest value to make it zero.
    pub(crate) fn bias(self) -> u8 {
        if self.dtype == DType::I8 { 1 << (self.bits - 1) } else { 0 }
    }
}

impl fmt::Display for SubByte {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}int{}", if self.dtype == DType::I8 { "" } else { "u" }, self.bits)
    }
}

/// A byte for each of the values that `source` holds from the lowest bits of its bytes up, in two's complement.
pub(crate) struct Unpacked {
    pub source: Arc<dyn Source>,
    pub kind: SubByte,
}

impl Unpacked {
    fn read_each<const PER_BYTE: usize>(&self, offset: usize, values: &mut [u8]) -> Result<()> {
        let mut packed = vec![0; (offset + values.len()).div_ceil(PER_BYTE) - offset / PER_BYTE];
        self.source.read(offset / PER_BYTE, &mut packed)?;
        let (mask, bias) = (self.kind.mask(), self.kind.bias());
        let spread = |byte: u8| -> [u8; PER_BYTE] {
            std::array::from_fn(|lane| (byte >> (lane * 8 / PER_BYTE) & mask ^ bias).wrapping_sub(bias))
        };
        let (head, rest) = values.split_at_mut((offset.next_multiple_of(PER_BYTE) - offset).min(values.len()));
        let (whole, tail) = rest.as_chunks_mut::<PER_BYTE>();
        head.copy_from_slice(&spread(packed[0])[offset % PER_BYTE..][..head.len()]);
        whole.iter_mut().zip(&packed[usize::from(!head.is_empty())..]).for_each(|(to, &byte)| *to = spread(byte));
        tail.copy_from_slice(&spread(packed[packed.len() - 1])[..tail.len()]);
        Ok(())
    }
}

impl Source for Unpacked {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let read = if self.kind.bits == 4 { Self::read_each::<2> } else { Self::read_each::<4> };
        bytes.chunks_mut(PIECE).enumerate().try_for_each(|(index, piece)| read(self, offset + index * PIECE, piece))
    }

    fn identify(&self, identity: &mut Identity) {
        identity.add_source(("unpacked", self.kind), &self.source);
    }
}

/// A view of a constant as `[outer, size, inner]`, around the axis that is packed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Slabs {
    buffer: BufferId,
    start: usize,
    outer: usize,
    /// The stride of the outer axis. The other two axes are dense.
    pitch: usize,
    size: usize,
    inner: usize,
}

/// The bytes `[outer, ceil(size / per_byte), inner]` that hold the [biased](SubByte::bias) values of some slabs.
struct Packed {
    source: Arc<dyn Source>,
    kind: SubByte,
    slabs: Slabs,
}

/// The byte that has the lowest bits of each of `values`. Working on one word lets a loop of these use vectors.
fn join<const PER_BYTE: usize>(values: [u8; PER_BYTE]) -> u8 {
    if let [low, high] = values[..] {
        let pair = u16::from_le_bytes([low, high]) & 0x0F0F;
        return (pair | pair >> 4) as u8;
    }
    values.iter().rfold(0, |byte, value| byte << 2 | value & 3)
}

impl Packed {
    fn read_each<const PER_BYTE: usize>(&self, mut offset: usize, mut bytes: &mut [u8]) -> Result<()> {
        let (Slabs { start, pitch, size, inner, .. }, bias) = (self.slabs, self.kind.bias());
        let (rows, signs) = (size.div_ceil(PER_BYTE), join([bias; PER_BYTE]));
        let field = |value: u8, lane| value.wrapping_add(bias) << (lane * 8 / PER_BYTE);
        // Where the first value of a byte lies, and how many values the axis has from that one on.
        let locate = |byte: usize| {
            let (slab, index) = (byte / inner / rows, byte / inner % rows * PER_BYTE);
            (start + slab * pitch + index * inner + byte % inner, size - index)
        };
        let (last, left) = locate(offset + bytes.len() - 1);
        let mut values = ReadAhead::new(&*self.source, last + (left.min(PER_BYTE) - 1) * inner + 1);
        while !bytes.is_empty() {
            let (at, left) = locate(offset);
            let is_adjacent = inner == 1 && left >= PER_BYTE;
            let len = if is_adjacent { left.min(PIECE) / PER_BYTE } else { inner - offset % inner };
            let run = bytes.split_off_mut(..len.min(bytes.len())).expect("it is no longer");
            offset += run.len();
            if is_adjacent {
                let groups = values.get(at, run.len() * PER_BYTE)?.as_chunks::<PER_BYTE>().0;
                run.iter_mut().zip(groups).for_each(|(byte, &group)| *byte = join(group) ^ signs);
                continue;
            }
            run.fill(0);
            for lane in 0..left.min(PER_BYTE) {
                for (index, piece) in run.chunks_mut(PIECE).enumerate() {
                    let row = values.get(at + lane * inner + index * PIECE, piece.len())?;
                    piece.iter_mut().zip(row).for_each(|(byte, &value)| *byte |= field(value, lane));
                }
            }
        }
        Ok(())
    }
}

impl Source for Packed {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        match self.kind.bits {
            _ if bytes.is_empty() => Ok(()),
            4 => self.read_each::<2>(offset, bytes),
            _ => self.read_each::<4>(offset, bytes),
        }
    }

    fn identify(&self, identity: &mut Identity) {
        let Slabs { buffer: _, start, outer, pitch, size, inner } = self.slabs;
        identity.add_source(("packed", self.kind, [start, outer, pitch, size, inner]), &self.source);
    }
}

/// Serves many short reads, in rising order, with few long ones.
struct ReadAhead<'a> {
    source: &'a dyn Source,
    /// Where the last read will end.
    end: usize,
    start: usize,
    held: Vec<u8>,
}

impl<'a> ReadAhead<'a> {
    fn new(source: &'a dyn Source, end: usize) -> Self {
        Self { source, end, start: 0, held: Vec::new() }
    }

    /// `len` is at most [`PIECE`].
    fn get(&mut self, at: usize, len: usize) -> Result<&[u8]> {
        if at + len > self.start + self.held.len() {
            self.start = at;
            self.held.resize(PIECE.min(self.end - at), 0);
            self.source.read(at, &mut self.held)?;
        }
        Ok(&self.held[at - self.start..][..len])
    }
}

impl Graph {
    /// The type of fewer bits than a byte that holds all the values of `tensor`, if it is a constant that has one.
    pub(crate) fn sub_byte(&self, tensor: &Tensor) -> Option<SubByte> {
        self.sub_byte_bits.get(&tensor.buffer).map(|&bits| SubByte { dtype: tensor.dtype, bits })
    }

    /// A [sub-byte](Graph::sub_byte) constant as `uint8`, with the [biased](SubByte::bias) values of neighbours along
    /// `axis` in each byte, from its lowest bits up. Views that differ only in the order of their axes share one buffer.
    /// Gives `None` if the view repeats elements, or has gaps other than at the end of `axis`.
    pub(crate) fn packed(&mut self, tensor: &Tensor, axis: usize) -> Option<Tensor> {
        let (kind, order) = (self.sub_byte(tensor)?, tensor.view.order());
        let (before, after) = order.split_at(order.iter().position(|&each| each == axis)?);
        let merged = |axes: &[usize]| {
            let view = tensor.view.select(axes.iter().copied());
            let layout = view.reshape(&[view.len()])?.fixed().filter(|layout| !layout.is_empty())?;
            Some((layout.shape[0], usize::try_from(layout.strides[0]).ok()?))
        };
        let ((outer, pitch), (len, step), (size, _)) = (merged(before)?, merged(after)?, merged(&[axis])?);
        if len > 1 && step != 1 || outer > 1 && pitch < len {
            return None;
        }
        let start = tensor.view.fixed()?.offset;
        let slabs = Slabs { buffer: tensor.buffer, start, outer, pitch, size, inner: len / size };
        let mut shape = tensor.shape().to_vec();
        shape[axis] = Dim::from(size.div_ceil(kind.per_byte()));
        let source = Packed { source: Arc::clone(self.source(tensor)?), kind, slabs };
        let known = self.packed_buffers.get(&slabs).copied();
        let buffer = known.unwrap_or_else(|| self.add_buffer(Some(Arc::new(source)), DType::U8, &shape).buffer);
        self.packed_buffers.insert(slabs, buffer);
        Some(Tensor { buffer, dtype: DType::U8, view: View::dense_in_order(&shape, &order) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_range_of_repacked_values_is_right(
            (bits, is_signed) in (prop_oneof![Just(2), Just(4)], any::<bool>()),
            (start, outer, size, gap) in (0..5usize, 1..4usize, 1..12usize, 0..3usize),
            inner in prop_oneof![20 => 1..6usize, 1 => Just(PIECE / 8 + 1)],
            ends in any::<[prop::sample::Index; 2]>(),
        ) {
            let kind = SubByte { dtype: if is_signed { DType::I8 } else { DType::U8 }, bits };
            let (per_byte, pitch) = (kind.per_byte(), size * inner + gap);
            let len = (start + outer * pitch - gap).div_ceil(per_byte);
            let stored: Vec<u8> = (0..len).map(|index| (index * 167 + index / 251) as u8).collect();
            let biased = |at: usize| stored[at / per_byte] >> (at % per_byte * bits) & kind.mask() ^ kind.bias();
            let mut expected = vec![0; outer * size.div_ceil(per_byte) * inner];
            for (slab, index) in (0..outer).flat_map(|slab| (0..size).map(move |index| (slab, index))) {
                let row = &mut expected[(slab * size.div_ceil(per_byte) + index / per_byte) * inner..][..inner];
                for (column, byte) in row.iter_mut().enumerate() {
                    *byte |= biased(start + slab * pitch + index * inner + column) << (index % per_byte * bits);
                }
            }

            let slabs = Slabs { buffer: BufferId::new(0), start, outer, pitch, size, inner };
            let packed = Packed { source: Arc::new(Unpacked { source: Arc::new(stored), kind }), kind, slabs };
            let [a, b] = ends.map(|end| end.index(expected.len() + 1));
            let mut read = vec![0xAA; a.abs_diff(b)];
            packed.read(a.min(b), &mut read).unwrap();
            prop_assert!(read == expected[a.min(b)..a.max(b)]);
        }
    }
}

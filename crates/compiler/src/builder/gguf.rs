//! Tensors in the quantisation blocks of GGUF files.

use std::sync::Arc;

use tenstow_core::primitive::{GgufBlock, GgufFormat, GgufScaling, Routine};
use tenstow_core::{DType, Identity, Result, Scalar, Source, byte_size, ensure, text};
use tenstow_ir::dim::Dim;

use super::{Builder, fold};
use crate::graph::Tensor;

/// The most blocks that are read at once.
const BATCH: usize = 1024;

/// One of the three tensors that an ordinary dequantisation takes.
#[derive(Clone, Copy)]
enum Part {
    Codes,
    Scales,
    Zeros,
}

/// A part of the blocks that lie in `source` from `start` on.
struct Transcoded {
    source: Arc<dyn Source>,
    start: usize,
    format: GgufFormat,
    part: Part,
}

impl Builder<'_> {
    /// The `float32` tensor of `shape` whose blocks are the vector `bytes`.
    ///
    /// A large constant becomes codes, scales and zero points as it is loaded, so it fuses as other quantised weights do.
    pub fn dequantize_gguf(&mut self, bytes: &Tensor, format: GgufFormat, shape: &[usize]) -> Result<Tensor> {
        let (block, len) = (format.block(), byte_size(DType::F32, shape)? / size_of::<f32>());
        let (rank, dtype) = (bytes.rank(), bytes.dtype);
        ensure!(
            (rank, dtype) == (1, DType::U8),
            InvalidModel,
            "it takes a vector of uint8, not {dtype} of rank {rank}"
        );
        ensure!(
            shape.last().is_some_and(|size| size % block.values == 0),
            InvalidModel,
            "the last axis of the shape {} must be whole blocks of {}",
            text::shape(shape),
            block.values
        );
        let [count, size, values] = [len / block.values, block.bytes, block.values].map(Dim::from);
        self.require_equal(&bytes.shape()[0], &(&count * &size), "its input has {} bytes, but its shape takes {}")?;

        let layout = bytes.view.fixed().filter(|layout| layout.strides[0] == 1 && len > fold::MAX_ELEMENTS);
        let result = match self.graph.source(bytes).cloned().zip(layout) {
            Some((source, layout)) => {
                let mut constant = |part: Part, width: usize| {
                    let source = Transcoded { source: Arc::clone(&source), start: layout.offset, format, part };
                    self.constant(part.dtype(block), &[len / block.group, width], Arc::new(source))
                };
                let (codes, scales) = (constant(Part::Codes, block.group)?, constant(Part::Scales, 1)?);
                let zeros = match block.scaling {
                    GgufScaling::Affine => constant(Part::Zeros, 1)?,
                    _ => self.scalar(DType::F32, f64::from(block.zero))?,
                };
                self.note_bits(&codes, block.bits);
                self.scale_from_zero(&codes, &zeros, &scales)?
            }
            None => {
                let blocks = bytes.split_axis(0, &count, &size);
                self.on_host(Routine::Dequantize(format), vec![blocks], DType::F32, &[count, values])?
            }
        };
        self.reshape(&result, &shape.iter().map(|&size| size.into()).collect::<Vec<_>>())
    }
}

impl Part {
    fn dtype(self, block: GgufBlock) -> DType {
        match (self, block.scaling) {
            (Self::Codes, _) => DType::U8,
            (_, GgufScaling::Half) => DType::F16,
            _ => DType::F32,
        }
    }
}

/// The scale and the zero point that stand for a scale and an offset.
fn with_zero_point([scale, offset]: [f32; 2]) -> [f32; 2] {
    /// So far from any code that subtracting it leaves nothing of the code.
    const FAR: f32 = (1u64 << 40) as f32;
    if scale == 0.0 { [offset / FAR, -FAR] } else { [scale, -offset / scale] }
}

impl Source for Transcoded {
    fn read(&self, offset: usize, mut bytes: &mut [u8]) -> Result<()> {
        let (format, block) = (self.format, self.format.block());
        let (dtype, groups) = (self.part.dtype(block), &mut [[0.0; 2]; GgufBlock::MAX_GROUPS][..]);
        let groups = &mut groups[..block.values / block.group];
        let each = if let Part::Codes = self.part { block.values } else { groups.len() * dtype.size() };
        let (mut first, mut skipped, mut stored, mut made) = (offset / each, offset % each, Vec::new(), Vec::new());
        while !bytes.is_empty() {
            let count = (skipped + bytes.len()).div_ceil(each).min(BATCH);
            stored.resize(count * block.bytes, 0);
            self.source.read(self.start + first * block.bytes, &mut stored)?;
            if let Part::Codes = self.part {
                made.resize(count * each, 0);
                let pairs = stored.chunks_exact(block.bytes).zip(made.chunks_exact_mut(each));
                pairs.for_each(|(stored, codes)| format.codes(stored, codes));
            } else {
                made.clear();
                for stored in stored.chunks_exact(block.bytes) {
                    format.scales(stored, groups);
                    for &group in &*groups {
                        let [scale, zero] = with_zero_point(group);
                        let value = if let Part::Scales = self.part { scale } else { zero };
                        Scalar::Float(value.into()).write(dtype, &mut made);
                    }
                }
            }
            let filled = bytes.split_off_mut(..bytes.len().min(made.len() - skipped)).expect("it is no longer");
            filled.copy_from_slice(&made[skipped..][..filled.len()]);
            (first, skipped) = (first + count, 0);
        }
        Ok(())
    }

    fn identify(&self, identity: &mut Identity) {
        identity.add_source(("transcoded", self.start, self.format as u8, self.part as u8), &self.source);
    }
}

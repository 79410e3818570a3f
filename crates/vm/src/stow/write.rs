//! Writes a module as a file, a piece of a weight at a time.

#![allow(unsafe_code)]

use std::io::{self, Read, Write};

use tenstow_core::memory::Access;
use tenstow_core::{Result, WithContext};

use super::container::{ALIGNMENT, BLOCK, HEADER_BYTES, Header, PAGE};
use super::schema::{Description, StoredWeight};
use super::wire::Wire;
use crate::Module;
use crate::pieces::pieces;

const PIECE_BYTES: usize = 2 << 20;

/// Counts what it writes.
struct Sink<W> {
    inner: W,
    position: u64,
}

impl<W: Write> Sink<W> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.position += bytes.len() as u64;
        self.inner.write_all(bytes).context(|| "cannot write the model")
    }

    fn pad_to(&mut self, position: u64) -> Result<()> {
        let count = position - std::mem::replace(&mut self.position, position);
        io::copy(&mut io::repeat(0).take(count), &mut self.inner).map(drop).context(|| "cannot write the model")
    }
}

impl Module {
    /// Writes the `.stow` file of the program, with its weights as its devices hold them.
    pub fn write(&self, to: impl Write) -> Result<()> {
        let (program, mut order) = (self.executable(), Vec::new());
        // Weights that become resident together lie together, from the start of a page on.
        let (mut offsets, mut end, mut blocks) = (vec![0; program.weights.len()], 0u64, 0);
        for chunk in (0..self.devices().all().len()).flat_map(|device| self.weights().chunks(device)) {
            end = end.next_multiple_of(PAGE);
            for &weight in &chunk.weights {
                let bytes = self.weights().storage(weight).bytes;
                (offsets[weight], blocks) = (end, blocks + bytes.div_ceil(BLOCK) as u64);
                end += (bytes as u64).next_multiple_of(ALIGNMENT);
                order.push(weight);
            }
        }
        let _span = tracing::info_span!("save", bytes = end).entered();
        let mut description = Vec::new();
        self.description(&offsets).write(&mut description);
        let description_checksum = crc32fast::hash(&description);
        let header = Header { description: description.len() as u64, weights: end, blocks, description_checksum };
        let [start, end, _] = header.offsets().expect("the weights have been counted");

        let (mut sink, mut checksums) = (Sink { inner: io::BufWriter::new(to), position: 0 }, Vec::new());
        sink.write(&header.encode())?;
        debug_assert_eq!(sink.position, HEADER_BYTES as u64);
        sink.write(&description)?;
        for weight in order {
            sink.pad_to(start + offsets[weight])?;
            self.write_weight(weight, &mut sink, &mut checksums)?;
        }
        sink.pad_to(end)?;
        checksums.into_iter().try_for_each(|checksum| sink.write(&checksum.finalize().to_le_bytes()))?;
        sink.inner.flush().context(|| "cannot write the model")
    }

    fn description(&self, offsets: &[u64]) -> Description {
        let program = self.executable();
        let stored = |(weight, &offset): (&tenstow_core::Weight, _)| StoredWeight {
            dtype: weight.dtype,
            shape: weight.layout.shape.to_vec(),
            packing: weight.packing,
            offset,
        };
        // A launch that takes a detour here is still its device's in the code.
        let detours = self.stowage().map_or(0, |stowage| stowage.detours.len());
        Description {
            devices: self.devices().all().len(),
            host: self.devices().host(),
            storage_registers: program.storage_registers,
            symbols: program.symbols,
            inputs: program.inputs.clone(),
            frozen_inputs: program.frozen_inputs.clone(),
            outputs: program.outputs.clone(),
            caches: program.caches.clone(),
            expressions: program.expressions.0.clone(),
            weights: program.weights.iter().zip(offsets).map(stored).collect(),
            code: program.code.clone(),
            declined: program.declined[..program.declined.len() - detours].to_vec(),
            metadata: program.metadata.clone(),
            reads_exactly: program.reads_exactly,
        }
    }

    fn write_weight(
        &self,
        weight: usize,
        sink: &mut Sink<impl Write>,
        checksums: &mut Vec<crc32fast::Hasher>,
    ) -> Result<()> {
        let (pool, mut done) = (self.devices()[self.devices().host()].pool(), 0);
        for piece in pieces(&self.readable(weight), PIECE_BYTES) {
            let (target, piece) = (pool.reserve(piece.bytes()?)?, [piece]);
            let staging = pool.reserve(self.loader().staging_bytes(&piece))?;
            [&target, &staging].into_iter().try_for_each(|block| block.wait(Access::Write))?;
            // SAFETY: both blocks are host memory that is ours alone, and the loader fills all of the first.
            let mut bytes: &[u8] = unsafe {
                self.loader().load(&piece, &[target.range()], staging.range())?;
                &*target.range().host_bytes()
            };
            sink.write(bytes)?;
            while let Some(part) =
                bytes.split_off(..bytes.len().min(BLOCK - done % BLOCK)).filter(|part| !part.is_empty())
            {
                checksums.extend((done % BLOCK == 0).then(crc32fast::Hasher::new));
                checksums.last_mut().expect("a block has been begun").update(part);
                done += part.len();
            }
        }
        Ok(())
    }
}

//! Writes a module as a file, a slice of a weight at a time.

#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::sync::Arc;

use tenstow_core::index::IndexVec;
use tenstow_core::memory::Access;
use tenstow_core::{Result, Weight, WithContext};
use tenstow_ir::bytecode::WeightId;

use super::container::{ALIGNMENT, HEADER_BYTES, Header, PAGE};
use super::schema::{StoredProgram, StoredWeight};
use super::wire::Wire;
use crate::module::Module;
use crate::weights::CHECKSUM_BYTES;
use crate::weights::slices::slices;

const SLICE_BYTES: usize = 2 << 20;

/// A writer that knows its position.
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

/// Writes the `.stow` file of a model's `variants`, in the order in which they were made, with the weights as its devices
/// hold them.
pub fn write(variants: &[Arc<Module>], to: impl Write) -> Result<()> {
    let module = variants.last().expect("a file has a variant");
    let mut offsets: IndexVec<WeightId, u64> = vec![0; module.executable().weights.len()].into();
    let (mut order, mut end, mut checksum_count) = (Vec::new(), 0u64, 0);
    // Weights that become resident together lie together, from the start of a page on.
    for chunk in module.devices().all().indices().flat_map(|device| module.weights.chunks(device)) {
        end = end.next_multiple_of(PAGE);
        for &weight in &chunk.weights {
            let bytes = module.weights.slot(weight).bytes;
            offsets[weight] = end;
            checksum_count += bytes.div_ceil(CHECKSUM_BYTES) as u64;
            end += (bytes as u64).next_multiple_of(ALIGNMENT);
            order.push(weight);
        }
    }
    let _span = tracing::info_span!("save", bytes = end).entered();
    let (mut description, mut written) = (Vec::new(), 0);
    for variant in variants {
        stored_program(variant, &offsets, written).write(&mut description);
        written = variant.weights.count();
    }
    let description_checksum = crc32fast::hash(&description);
    let header =
        Header { description: description.len() as u64, weights: end, checksums: checksum_count, description_checksum };
    let [start, end, _] = header.offsets().expect("the weights have been counted");

    let (mut sink, mut checksums) = (Sink { inner: io::BufWriter::new(to), position: 0 }, Vec::new());
    sink.write(&header.encode())?;
    debug_assert_eq!(sink.position, HEADER_BYTES as u64);
    sink.write(&description)?;
    for weight in order {
        sink.pad_to(start + offsets[weight])?;
        write_weight(module, weight, &mut sink, &mut checksums)?;
    }
    sink.pad_to(end)?;
    checksums.into_iter().try_for_each(|checksum| sink.write(&checksum.finalize().to_le_bytes()))?;
    sink.inner.flush().context(|| "cannot write the model")
}

/// The program of `module`, without the first so many weights, which earlier variants have `written`.
fn stored_program(module: &Module, offsets: &IndexVec<WeightId, u64>, written: usize) -> StoredProgram {
    let mut program = module.executable().clone();
    // A launch that falls back to the host only on these devices is still its own device's in the code.
    program.fallbacks.truncate(program.fallbacks.len() - module.host_launches().len());
    let stored = |(weight, &offset): (&Weight, _)| StoredWeight {
        dtype: weight.dtype,
        shape: weight.layout.shape.to_vec(),
        packing: weight.packing,
        offset,
    };
    let weights = program.weights.iter().zip(offsets).skip(written).map(stored).collect();
    program.with_weights(weights)
}

fn write_weight(
    module: &Module,
    weight: WeightId,
    sink: &mut Sink<impl Write>,
    checksums: &mut Vec<crc32fast::Hasher>,
) -> Result<()> {
    let (pool, loader, mut done) = (module.devices()[module.devices().host()].pool(), module.weights.loader(), 0);
    for slice in slices(module.weights.readable(weight), SLICE_BYTES) {
        let slice = [slice];
        // Saving holds memory for a while as a run does, so runs on the same limit must be able to wait for it.
        module.residency.pools.limited.request().run(|lease| {
            let (target, staging) = (pool.reserve(slice[0].bytes()?)?, pool.reserve(loader.staging_bytes(&slice))?);
            lease.start();
            [&target, &staging].into_iter().try_for_each(|block| block.wait(Access::Write))?;
            // SAFETY: both blocks are host memory that is ours alone, and the loader fills all of the first.
            let bytes = unsafe {
                loader.load(&slice, &[target.range()], staging.range())?;
                &*target.range().host_bytes()
            };
            add_to_checksums(checksums, done, bytes);
            done += bytes.len();
            sink.write(bytes)
        })?;
    }
    Ok(())
}

/// Adds `bytes`, which start at `offset` of their weight, to the last checksum, and begins a new one at each unit.
fn add_to_checksums(checksums: &mut Vec<crc32fast::Hasher>, mut offset: usize, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let (part, rest) = bytes.split_at(bytes.len().min(CHECKSUM_BYTES - offset % CHECKSUM_BYTES));
        checksums.extend(offset.is_multiple_of(CHECKSUM_BYTES).then(crc32fast::Hasher::new));
        checksums.last_mut().expect("a checksum has been begun").update(part);
        (bytes, offset) = (rest, offset + part.len());
    }
}

//! The loader, which reads weights from their sources and packs them, a cache-sized chunk at a time.

use std::sync::OnceLock;

use tenstow_core::{Layout, PROGRESS, Packing, Result, Weight};

use crate::cells::{ByteCells, fill};
use crate::context::{Context, CpuKernel};
use crate::elementwise::subnormals;
use crate::simd::Isa;
use crate::view::Tiles;

const CHUNK_BYTES: usize = 256 << 10;

/// Loads each weight into the output at the same position, with the scratch as staging.
pub struct Load<'a>(pub &'a [Weight]);

/// Part of one weight, as two views of one shape.
struct Chunk {
    weight: usize,
    /// The view of the weight's storage.
    to: Layout,
    /// The view of the weight's source.
    from: Layout,
}

impl Chunk {
    fn narrow(&self, axis: usize, range: std::ops::Range<usize>) -> Self {
        Self { weight: self.weight, to: self.to.narrow(axis, range.clone()), from: self.from.narrow(axis, range) }
    }
}

fn span_bytes(layout: &Layout, size: usize) -> usize {
    layout.span().map_or(0, |span| span.len() * size)
}

/// The bytes of staging that each thread needs to load these weights.
pub fn staging_per_thread(weights: &[Weight]) -> usize {
    let largest = weights.iter().map(|weight| span_bytes(&weight.layout, weight.dtype.size())).max();
    largest.unwrap_or(0).min(CHUNK_BYTES).next_multiple_of(64)
}

// SAFETY: the chunks of a weight cover disjoint elements of its output, each goes to one task, and a thread stages in
// its own scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Load<'_> {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        let (Self(weights), mut chunks) = (self, Vec::new());
        for (index, weight) in weights.iter().enumerate().filter(|(_, weight)| !weight.layout.is_empty()) {
            for chunk in arrange(index, weight, context.outputs[index]) {
                cut(chunk, weight.dtype.size(), &mut chunks);
            }
        }
        let failure = OnceLock::new();
        let bytes: usize = context.outputs.iter().map(|output| output.len()).sum();
        context.parallel_for(chunks.len(), bytes / chunks.len().max(1), |context, range, thread| {
            for chunk in chunks[range].iter().take_while(|_| failure.get().is_none()) {
                let (weight, output) = (&weights[chunk.weight], context.outputs[chunk.weight]);
                if let Err(error) = transfer(context.isa, weight, chunk, output, context.thread_scratch(thread)) {
                    let _ = failure.set(error);
                }
                tracing::trace!(target: PROGRESS, bytes = chunk.to.len() * weight.dtype.size());
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}

/// Returns the chunks whose copies make up a weight, and zeroes the panels that have padding.
fn arrange(index: usize, weight: &Weight, output: ByteCells<'_>) -> Vec<Chunk> {
    let source = &weight.layout;
    let Packing::Panels { width, batch_axes } = weight.packing else {
        return vec![Chunk { weight: index, to: Layout::dense(&source.shape), from: source.clone() }];
    };
    let last = source.rank() - 1;
    let (full, rest) = (source.shape[last] / width, source.shape[last] % width);
    let mut from = source.clone();
    from.shape[last] = width;
    from.shape.insert(batch_axes, full + usize::from(rest > 0));
    from.strides.insert(batch_axes, source.strides[last] * width as isize);
    let whole = Chunk { weight: index, to: Layout::dense(&from.shape), from };

    let mut chunks = vec![whole.narrow(batch_axes, 0..full)];
    if rest > 0 {
        let partial = whole.narrow(batch_axes, full..full + 1);
        let (starts, size) = (partial.to.select_axes(0..batch_axes), weight.dtype.size());
        for batch in 0..starts.len() {
            let panel = output.part(starts.position(batch) * size, partial.to.len() / starts.len() * size);
            fill(panel.of::<u8>(), 0);
        }
        chunks.push(partial.narrow(last + 1, 0..rest));
    }
    chunks.retain(|chunk| !chunk.to.is_empty());
    chunks
}

/// Cuts a chunk along the source's outermost axis until the bytes that each part spans there fit the staging.
fn cut(chunk: Chunk, size: usize, chunks: &mut Vec<Chunk>) {
    let from = &chunk.from;
    let long_axes = (0..from.rank()).filter(|&axis| from.shape[axis] > 1);
    let outermost = long_axes.max_by_key(|&axis| from.strides[axis].unsigned_abs());
    let Some(axis) = outermost.filter(|_| span_bytes(from, size) > CHUNK_BYTES) else {
        return chunks.push(chunk);
    };
    let room = CHUNK_BYTES.saturating_sub(span_bytes(&from.narrow(axis, 0..1), size));
    let step = room / (from.strides[axis].unsigned_abs() * size) + 1;
    // Whole vectors transpose faster.
    let step = if step > 16 { step - step % 16 } else { step };
    for start in (0..from.shape[axis]).step_by(step) {
        cut(chunk.narrow(axis, start..from.shape[axis].min(start + step)), size, chunks);
    }
}

/// Reads one chunk into `output`, through `staging` unless it is contiguous on both sides.
fn transfer(isa: Isa, weight: &Weight, chunk: &Chunk, output: ByteCells<'_>, staging: ByteCells<'_>) -> Result<()> {
    let size = weight.dtype.size();
    let span = chunk.from.span().expect("the binder checks a weight's view");
    let mut views = [chunk.to.clone(), chunk.from.clone()];
    Layout::merge_axes(&mut views, 1);
    let [to, mut from] = views;
    let is_direct = to.strides[..] == [1] && from.strides[..] == [1];
    let read =
        if is_direct { output.part(to.offset * size, span.len() * size) } else { staging.part(0, span.len() * size) };
    read.read_from(&*weight.source, span.start * size)?;
    // Panels that are not whole vectors wide are for a GPU.
    let is_cpu_rhs = matches!(weight.packing, Packing::Panels { width, .. } if width.is_multiple_of(isa.lanes()));
    if is_cpu_rhs && subnormals::are_flushed(isa) {
        subnormals::flush_weights(isa, weight.dtype, read);
    }
    if is_direct {
        return Ok(());
    }
    from.offset -= span.start;
    let tiles = Tiles::for_copy(to, from);
    (0..tiles.count()).for_each(|tile| tiles.copy(isa, tile, size, (output, 0), (staging, 0)));
    Ok(())
}

//! The loader, which reads weights from their sources and packs them, a cache-sized chunk at a time.

use std::sync::OnceLock;

use tenstow_core::{Layout, PROGRESS, Packing, Result, Weight};

use crate::cells::{ByteCells, fill};
use crate::context::{Context, CpuKernel};
use crate::elementwise::subnormals;
use crate::gemm::interleave;
use crate::simd::Isa;
use crate::view::Tiles;

const CHUNK_BYTES: usize = 256 << 10;
/// The least to which chunks are cut so that every thread has some.
const MIN_CHUNK_BYTES: usize = 32 << 10;

/// Loads each weight into the output at the same position, with the scratch as staging.
pub struct Load<'a> {
    pub weights: &'a [Weight],
    /// It uses only as many threads as this has room for.
    pub staging_bytes: usize,
}

/// Part of one weight, as two views of one shape.
#[derive(Clone)]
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

/// The bytes of staging that a chunk of `weight` may need. Of a weight that is read as it lies, only a lone element is staged.
fn staged_bytes(weight: &Weight) -> usize {
    let (layout, size) = (&weight.layout, weight.dtype.size());
    let dense = Layout { offset: layout.offset, ..Layout::dense(&layout.shape) };
    let is_direct = weight.packing == Packing::Strided && layout.same_elements(&dense);
    span_bytes(layout, size).min(if is_direct { size } else { CHUNK_BYTES })
}

// SAFETY: the chunks of a weight cover disjoint elements of its output, each goes to one task, and a thread stages in
// its own scratch. Afterwards each task interleaves its own rows.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Load<'_> {
    fn scratch_per_thread(&self) -> usize {
        self.weights.iter().map(staged_bytes).max().unwrap_or(0).next_multiple_of(64)
    }

    fn max_threads(&self) -> usize {
        self.staging_bytes.checked_div(self.scratch_per_thread()).unwrap_or(usize::MAX)
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let (weights, mut chunks) = (self.weights, Vec::new());
        let bytes: usize = context.outputs.iter().map(|output| output.len()).sum();
        let most = (bytes / (4 * context.thread_count())).clamp(MIN_CHUNK_BYTES, CHUNK_BYTES);
        for (index, weight) in weights.iter().enumerate().filter(|(_, weight)| !weight.layout.is_empty()) {
            for chunk in arrange(index, weight, context.outputs[index]) {
                cut(chunk, weight.dtype.size(), most, &mut chunks);
            }
        }
        let failure = OnceLock::new();
        context.parallel_for(chunks.len(), bytes / chunks.len().max(1), |context, range, thread| {
            for chunk in chunks[range].iter().take_while(|_| failure.get().is_none()) {
                let (weight, output) = (&weights[chunk.weight], context.outputs[chunk.weight]);
                if let Err(error) = transfer(context.isa, weight, chunk, output, context.thread_scratch(thread)) {
                    let _ = failure.set(error);
                }
                tracing::trace!(target: PROGRESS, bytes = chunk.to.len() * weight.dtype.size());
            }
        });
        for (output, weight) in weights.iter().enumerate() {
            if let Some(width) = interleaved_later(weight) {
                let (row_bytes, size) = (4 * width, weight.dtype.size());
                context.parallel_for(weight.bytes()? / row_bytes, width / 4, |context, rows, _| {
                    let rows = context.outputs[output].part(rows.start * row_bytes, rows.len() * row_bytes);
                    interleave(context.isa, size, width, rows);
                });
            }
        }
        failure.into_inner().map_or(Ok(()), Err)
    }
}

/// The width of a weight's panels, if their rows are interleaved in place once they are loaded. That is so unless the
/// source has the rows of each word side by side already.
fn interleaved_later(weight: &Weight) -> Option<usize> {
    let (Packing::Panels { width, batch_axes, .. }, source) = (weight.packing, &weight.layout) else { return None };
    let has_words = || {
        let rows = source.rank() - 2;
        source.strides[rows] == 1 && source.shape[batch_axes..rows].iter().all(|&size| size == 1)
    };
    (weight.packing.adjacent_rows(weight.dtype) > 1 && !source.is_empty() && !has_words()).then_some(width)
}

/// Returns the chunks whose copies make up a weight, and zeroes the padding of its panels.
fn arrange(index: usize, weight: &Weight, output: ByteCells<'_>) -> Vec<Chunk> {
    let source = &weight.layout;
    let Packing::Panels { width, batch_axes, .. } = weight.packing else {
        return vec![Chunk { weight: index, to: Layout::dense(&source.shape), from: source.clone() }];
    };
    let (last, group) = (source.rank() - 1, weight.packing.adjacent_rows(weight.dtype));
    let (mut from, is_interleaved_later) = (source.clone(), interleaved_later(weight).is_some());
    // Each axis that is cut into parts: its size, the axis that counts the parts, and the axis within one.
    let mut splits = vec![(source.shape[last], batch_axes, last + 1)];
    from.shape[last] = width;
    from.shape.insert(batch_axes, source.shape[last].div_ceil(width));
    from.strides.insert(batch_axes, source.strides[last] * width as isize);
    if group > 1 && !is_interleaved_later {
        splits.push((source.shape[last - 1], last, last + 2));
        (from.shape[last], from.strides[last]) =
            (from.shape[last].div_ceil(group), from.strides[last] * group as isize);
        from.shape.push(group);
        from.strides.push(source.strides[last - 1]);
    }
    let mut whole = Chunk { weight: index, to: Layout::dense(&from.shape), from };
    let depth: usize = source.shape[batch_axes..last].iter().product();
    if is_interleaved_later && !depth.is_multiple_of(group) {
        let padded = depth.next_multiple_of(group);
        whole.to.strides[..=batch_axes]
            .iter_mut()
            .for_each(|stride| *stride = *stride / depth as isize * padded as isize);
        let row_bytes = width * weight.dtype.size();
        for panel in 0..whole.to.shape[..=batch_axes].iter().product() {
            fill(output.part((panel * padded + depth) * row_bytes, (padded - depth) * row_bytes).of::<u8>(), 0);
        }
    }

    let padded = splits.into_iter().filter(|&(size, _, within)| size % whole.to.shape[within] > 0);
    let mut chunks = vec![whole.clone()];
    for (size, parts, within) in padded {
        let (full, rest) = (size / whole.to.shape[within], size % whole.to.shape[within]);
        let starts = whole.to.narrow(parts, full..full + 1).select_axes(0..parts);
        let [element, part] = [1, whole.to.strides[parts] as usize].map(|count| count * weight.dtype.size());
        (0..starts.len()).for_each(|start| fill(output.part(starts.position(start) * element, part).of::<u8>(), 0));
        let split =
            |chunk: &Chunk| [chunk.narrow(parts, 0..full), chunk.narrow(parts, full..full + 1).narrow(within, 0..rest)];
        chunks = chunks.iter().flat_map(split).collect();
    }
    chunks.retain(|chunk| !chunk.to.is_empty());
    chunks
}

/// Cuts a chunk along the source's outermost axis until each part spans at most `most` bytes there.
fn cut(chunk: Chunk, size: usize, most: usize, chunks: &mut Vec<Chunk>) {
    let from = &chunk.from;
    let long_axes = (0..from.rank()).filter(|&axis| from.shape[axis] > 1);
    let outermost = long_axes.max_by_key(|&axis| from.strides[axis].unsigned_abs());
    let Some(axis) = outermost.filter(|_| span_bytes(from, size) > most) else {
        return chunks.push(chunk);
    };
    let room = most.saturating_sub(span_bytes(&from.narrow(axis, 0..1), size));
    let step = room / (from.strides[axis].unsigned_abs() * size) + 1;
    // Whole vectors transpose faster.
    let step = if step > 16 { step - step % 16 } else { step };
    for start in (0..from.shape[axis]).step_by(step) {
        // A single panel or row is cut further only to fit the staging, since narrow parts transpose slowly.
        cut(chunk.narrow(axis, start..from.shape[axis].min(start + step)), size, CHUNK_BYTES, chunks);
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
    let ([to, from], size) = as_words([to.clone(), from.clone()], size).map_or(([to, from], size), |words| (words, 4));
    let tiles = Tiles::for_copy(to, from, size);
    tiles.copy(isa, 0..tiles.count(), size, output, staging);
    Ok(())
}

/// The same views with elements of 32 bits, which transpose as vectors, if their last axis is such a word in both.
fn as_words(views: [Layout; 2], size: usize) -> Option<[Layout; 2]> {
    let [to, from] = views.map(|view| {
        let (last, per_word) = (view.rank() - 1, 4 / size);
        let is_aligned = |count: usize| count.is_multiple_of(per_word);
        let is_word = (view.shape[last], view.strides[last]) == (per_word, 1) && is_aligned(view.offset);
        let mut words = view.select_axes(0..last);
        (is_word && words.strides.iter().all(|stride| is_aligned(stride.unsigned_abs()))).then(|| {
            words.offset /= per_word;
            words.strides.iter_mut().for_each(|stride| *stride /= per_word as isize);
            words
        })
    });
    Some([to?, from?])
}

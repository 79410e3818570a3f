//! A launch's operands, taken apart in the way that every back end needs.

use super::{KV_SCALE_BYTES, Masking};
use crate::{DType, Launch, Layout, Operand, Packing, Result, Shape};

/// `view` broadcast to `[batch.., rows, columns]`.
fn matrices(view: &Layout, batch: &[usize], rows: usize, columns: usize) -> Result<Layout> {
    view.broadcast_to(&batch.iter().copied().chain([rows, columns]).collect::<Shape>())
}

/// The LHS and the RHS of a [`MatMul`](super::Primitive::MatMul), its output, and its residual (or the output
/// again), all broadcast to the output's batch.
pub fn matmul_views(launch: Launch<'_>) -> Result<[Layout; 4]> {
    let (left, out) = (&launch.inputs[0].layout, &launch.output().layout);
    let (batch, &[rows, columns]) = out.shape.split_last_chunk().expect("a product has two axes");
    let (depth, right) = (left.shape[left.rank() - 1], &launch.inputs[1].layout);
    let residual = launch.primitive.epilogue().and_then(|epilogue| epilogue.residual_input());
    Ok([
        matrices(left, batch, rows, depth)?,
        matrices(right, batch, right.shape[right.rank() - 2], columns)?,
        out.clone(),
        residual.map_or(out, |input| &launch.inputs[input].layout).broadcast_to(&out.shape)?,
    ])
}

/// The inputs of one [`Attention`](super::Primitive::Attention), broadcast to the output's batch. An optional one
/// comes with its position among the inputs.
pub struct AttentionViews {
    /// The queries, `[.., L, D]`.
    pub queries: Layout,
    /// The keys, `[.., S, D]`. The scale of an `int8` row lies past the end of the view's row.
    pub keys: Layout,
    /// The values, `[.., S, E]`, with scales as for the keys.
    pub values: Layout,
    /// The bias, `[.., L, S]`.
    pub bias: Option<(usize, Layout)>,
    /// The flags, `[.., L, S]`.
    pub flags: Option<(usize, Layout)>,
    /// The offsets, `[.., 1, 1]`.
    pub offsets: Option<(usize, Layout)>,
    /// The lengths, `[.., 1, 1]`.
    pub lengths: Option<(usize, Layout)>,
    /// The position of the first query among the keys, unless there are offsets.
    pub offset: i64,
}

impl AttentionViews {
    /// The views for a launch with this masking.
    pub fn new(masking: &Masking, launch: Launch<'_>) -> Result<Self> {
        let (batch, &[length, features]) =
            launch.output().layout.shape.split_last_chunk().expect("attention has two axes");
        let [queries, values] = [0, 2].map(|input| &launch.inputs[input].layout);
        let (depth, key_count) = (queries.shape[queries.rank() - 1], values.shape[values.rank() - 2]);
        let kv_rows = |rows: &Operand, features: usize| {
            let scale = if rows.dtype == DType::I8 { KV_SCALE_BYTES } else { 0 };
            Result::Ok(matrices(&rows.layout, batch, key_count, features + scale)?.narrow(batch.len() + 1, 0..features))
        };
        let optional = |input: Option<usize>, rows, columns| {
            let view =
                |input: usize| Result::Ok((input, matrices(&launch.inputs[input].layout, batch, rows, columns)?));
            input.map(view).transpose()
        };
        let inputs = masking.inputs(launch.inputs.len()).expect("attention has the inputs of its masking");
        Ok(Self {
            queries: matrices(queries, batch, length, depth)?,
            keys: kv_rows(&launch.inputs[1], depth)?,
            values: kv_rows(&launch.inputs[2], features)?,
            bias: optional(inputs.bias, length, key_count)?,
            flags: optional(inputs.flags, length, key_count)?,
            offsets: optional(inputs.offsets, 1, 1)?,
            lengths: optional(inputs.lengths, 1, 1)?,
            offset: launch.dims.first().copied().unwrap_or(0),
        })
    }
}

/// The views of one [`Gather`](super::Primitive::Gather).
pub struct GatherViews {
    /// For each look-up, where these start: its output slice, its row of indices, and its batch of the table.
    pub starts: [Layout; 3],
    /// The table's indexed axes.
    pub indexed: Layout,
    /// The distance between the indices of one look-up.
    pub index_stride: usize,
    /// If the table is the transpose of a packed matmul weight, the width of its panels. Row `i` then starts at
    /// `i / width * width * length + i % width * g`, where `g` is its [adjacent rows](Packing::adjacent_rows).
    pub panel_width: Option<usize>,
    /// One slice of the output and of the table, from where it starts.
    pub slice: [Layout; 2],
}

impl GatherViews {
    /// The views of the gather that would read a [`Scatter`](super::Primitive::Scatter)'s updates back from its output.
    pub fn of_scatter(batch_axes: usize, launch: Launch<'_>) -> Self {
        let inputs = &[launch.output().clone(), launch.inputs[1].clone()];
        Self::new(batch_axes, Launch { inputs, outputs: &launch.inputs[2..3], ..launch })
    }

    /// The views for a launch.
    pub fn new(batch_axes: usize, launch: Launch<'_>) -> Self {
        let (table, indices, output) = (&launch.inputs[0].layout, &launch.inputs[1].layout, &launch.output().layout);
        let outer = indices.rank() - 1;
        let inner = batch_axes + indices.shape[outer];
        let mut batches = Layout { offset: table.offset, ..indices.select_axes(0..outer) };
        batches.strides.fill(0);
        batches.strides[..batch_axes].copy_from_slice(&table.strides[..batch_axes]);
        let mut starts = [output.select_axes(0..outer), indices.select_axes(0..outer), batches];
        Layout::merge_axes(&mut starts, 0);

        let mut slice = [(output, outer), (table, inner)]
            .map(|(view, first)| Layout { offset: 0, ..view.select_axes(first..view.rank()) });
        let panel_width = if let Packing::Panels { width, .. } = launch.inputs[0].packing { Some(width) } else { None };
        if let Some(width) = panel_width {
            let group = launch.inputs[0].packing.adjacent_rows(launch.inputs[0].dtype);
            let (shape, step) = ([slice[0].len() / group, group], slice[0].strides[0]);
            slice = [[step * group as isize, step], [(width * group) as isize, 1]].map(|strides| Layout {
                shape: shape[..].into(),
                strides: strides[..].into(),
                offset: 0,
            });
        }
        Self {
            starts,
            indexed: table.select_axes(batch_axes..inner),
            index_stride: indices.strides[outer] as usize,
            panel_width,
            slice,
        }
    }
}

/// An axis of the table along which a [`Blend`](super::Primitive::Blend) takes its terms.
#[derive(Clone, Copy)]
pub struct BlendAxis {
    /// The position of its indices among the inputs. Its weights come next.
    pub input: usize,
    /// Its size in the table.
    pub size: usize,
    /// Its stride in the table.
    pub stride: usize,
    /// The number of taps that each result has along it.
    pub taps: usize,
    /// The distance between taps, in the indices and in the weights.
    pub steps: [usize; 2],
}

/// The views of one [`Blend`](super::Primitive::Blend).
pub struct BlendViews {
    /// For each row of the output, where these start: its table, the row itself, its outer indices and weights (or
    /// zeros), and its inner ones.
    pub starts: [Layout; 6],
    /// The first axis, if there are two.
    pub outer: Option<BlendAxis>,
    /// The last or only axis.
    pub inner: BlendAxis,
    /// The length of a row.
    pub width: usize,
    /// The distance between a row's elements, in the table and in the output.
    pub steps: [usize; 2],
}

impl BlendViews {
    /// The views for a launch.
    pub fn new(launch: Launch<'_>) -> Self {
        let (table, out, count) = (&launch.inputs[0].layout, &launch.output().layout, launch.inputs.len() / 2);
        let (last, batch) = (out.rank() - 1, out.rank() - 1 - count);
        let rows = out.select_axes(0..last);
        let mut starts: [Layout; 6] = std::array::from_fn(|_| Layout { offset: 0, ..rows.clone() });
        starts.iter_mut().for_each(|view| view.strides.fill(0));
        starts[0].strides[..batch].copy_from_slice(&table.strides[..batch]);
        (starts[0].offset, starts[1]) = (table.offset, rows);
        let mut axis = |index: usize| {
            let (input, axis) = (1 + 2 * index, batch + index);
            let views = [input, input + 1].map(|input| &launch.inputs[input].layout);
            for (start, view) in starts[6 - 2 * (count - index)..].iter_mut().zip(views) {
                start.strides[..batch].copy_from_slice(&view.strides[..batch]);
                (start.offset, start.strides[axis]) = (view.offset, view.strides[batch]);
            }
            let (taps, steps) = (views[0].shape[batch + 1], views.map(|view| view.strides[batch + 1] as usize));
            BlendAxis { input, size: table.shape[axis], stride: table.strides[axis] as usize, taps, steps }
        };
        let (outer, inner) = ((count == 2).then(|| axis(0)), axis(count - 1));
        Self {
            starts,
            outer,
            inner,
            width: out.shape[last],
            steps: [table, out].map(|view| view.strides[last] as usize),
        }
    }
}

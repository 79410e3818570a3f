//! A matmul or a convolution as a batch of matrix products.

use tenstow_core::primitive::{Epilogue, IntegerGemm, Primitive, Window, matmul_views};
use tenstow_core::{Launch, Layout, Operand, Packing, Result};

use crate::kernels::call::has_aligned_rows;

/// A launch as matrices. A convolution has its groups as the first axis, and its pixels as rows.
pub struct Matrices<'a> {
    /// The LHS, the RHS as it lies in memory, the output, and the residual or the output again. They share all but
    /// their last two axes. The RHS counts elements, which may hold several values.
    pub views: [Layout; 4],
    /// The window of a convolution whose rows are not simply pixels. The LHS's view then has only the first tap's
    /// channels, and does not say where a row is.
    pub window: Option<&'a Window>,
    /// The number of groups, each of which has its own part of the bias.
    pub groups: usize,
}

/// The view of a matrix, or of a batch of them, as its elements lie in memory.
pub fn as_stored(operand: &Operand, mut view: Layout) -> Layout {
    if let (Packing::Panels { .. }, [.., down, across]) = (operand.packing, &mut view.strides[..]) {
        (*down, *across) = (1, view.shape[view.shape.len() - 2] as isize);
    }
    view
}

impl<'a> Matrices<'a> {
    /// Takes a launch whose RHS is not packed, or lies in panels of one column.
    pub fn new(launch: Launch<'a>) -> Result<Self> {
        match launch.primitive {
            Primitive::Conv(window, ..) | Primitive::IntegerGemm(IntegerGemm { window: Some(window), .. }) => {
                Self::of_conv(window, launch)
            }
            _ => {
                let [lhs, rhs, out, residual] = matmul_views(launch)?;
                Ok(Self { views: [lhs, as_stored(&launch.inputs[1], rhs), out, residual], window: None, groups: 1 })
            }
        }
    }

    fn of_conv(window: &'a Window, launch: Launch<'a>) -> Result<Self> {
        let (input, weights, out) = (&launch.inputs[0].layout, &launch.inputs[1], &launch.output().layout);
        let [groups, .., channels, features] = weights.layout.shape[..] else {
            unreachable!("weights have three axes or more")
        };
        let grouped = |view: &Layout, width: usize| {
            let mut view = view.clone();
            *view.shape.last_mut().expect("there is an axis of channels") = width;
            *view.strides.last_mut().expect("there is an axis of channels") = 1;
            view.shape.insert(0, groups);
            view.strides.insert(0, width as isize);
            view
        };
        let mut lhs = Layout { shape: out.shape.clone(), ..input.clone() };
        let mut is_pointwise = launch.dims.iter().all(|&padding| padding == 0);
        for (axis, along) in (1..).zip(&window.axes) {
            is_pointwise &= along.size == 1 && (out.shape[axis] - 1) * along.stride < input.shape[axis];
        }
        for (axis, along) in (1..).zip(&window.axes).filter(|_| is_pointwise) {
            lhs.strides[axis] *= along.stride as isize;
        }

        let k_size = window.axes.iter().map(|axis| axis.size).product::<usize>() * channels;
        let ones = vec![1; out.rank() - 2];
        let rhs = Layout {
            offset: weights.layout.offset,
            ..Layout::dense(&[&[groups], &ones[..], &[k_size, features]].concat())
        };
        let batch = [&[groups], &out.shape[..out.rank() - 2], &[k_size, features]].concat();
        let residual = launch.primitive.epilogue().and_then(|epilogue| epilogue.residual_input());
        let residual = residual.map_or(out, |position| &launch.inputs[position].layout);
        let views = [
            grouped(&lhs, channels),
            as_stored(weights, rhs.broadcast_to(&batch)?),
            grouped(out, features),
            grouped(residual, features),
        ];
        Ok(Self { views, window: (!is_pointwise).then_some(window), groups })
    }
}

/// A launch as `batch` products of `[rows, k_size]` by `[k_size, columns]`. All axes along which the RHS repeats count as rows.
pub struct Product<'a> {
    pub launch: Launch<'a>,
    pub epilogue: Epilogue,
    pub window: Option<&'a Window>,
    pub batch: usize,
    pub rows: usize,
    pub k_size: usize,
    pub columns: usize,
    /// The LHS and the RHS, as in [`Matrices::views`].
    pub lhs: Layout,
    pub rhs: Layout,
    /// For each product, where its LHS, RHS, output and residual start, and the number of its group.
    pub batch_starts: [Layout; 5],
    /// For each row, where it starts in the LHS, the output and the residual of its product.
    pub row_starts: [Layout; 3],
}

impl<'a> Product<'a> {
    pub fn new(launch: Launch<'a>) -> Result<Self> {
        let Matrices { views: [lhs, rhs, out, residual], window, groups } = Matrices::new(launch)?;
        let row_axis = out.rank() - 2;
        let is_row = |&axis: &usize| axis == row_axis || rhs.strides[axis] == 0 && (axis > 0 || groups == 1);
        let (row_axes, batch_axes): (Vec<_>, Vec<_>) = (0..=row_axis).partition(is_row);
        let mut group = Layout { offset: 0, ..out.clone() };
        group.strides.fill(0);
        group.strides[0] = (groups > 1).into();
        let batch_starts =
            [&lhs, &rhs, &out, &residual, &group].map(|view| view.select_axes(batch_axes.iter().copied()));
        let row_starts =
            [&lhs, &out, &residual].map(|view| Layout { offset: 0, ..view.select_axes(row_axes.iter().copied()) });
        Ok(Self {
            launch,
            epilogue: launch.primitive.epilogue().unwrap_or_default(),
            window,
            batch: batch_starts[0].len(),
            rows: row_starts[0].len(),
            k_size: if window.is_some() { rhs.shape[row_axis] } else { lhs.shape[row_axis + 1] },
            columns: out.shape[row_axis + 1],
            lhs,
            rhs,
            batch_starts,
            row_starts,
        })
    }

    /// Whether the factors are bytes, whose products are summed in `int32`.
    pub fn is_integer(&self) -> bool {
        matches!(self.launch.primitive, Primitive::IntegerGemm(_))
    }

    /// The elements of the LHS in a word of 32 bits.
    pub fn per_word(&self) -> usize {
        if self.is_integer() { 4 } else { 1 }
    }

    /// Whether the layout of the LHS lets it be loaded four words at a time.
    pub fn has_wide_lhs(&self) -> bool {
        let is_aligned = |view| has_aligned_rows(view, 4 * self.per_word());
        is_aligned(&self.lhs) && (self.window.is_none() || is_aligned(&self.launch.inputs[0].layout))
    }

    /// The RHS with K as its last axis.
    pub fn rhs_by_columns(&self) -> Layout {
        let row_axis = self.rhs.rank() - 2;
        self.rhs.select_axes((0..row_axis).chain([row_axis + 1, row_axis]))
    }

    pub fn has_contiguous_columns(&self) -> bool {
        self.rhs_by_columns().strides.last() == Some(&1)
    }
}

//! A sequence whose length, or whose pieces' shapes, depend on the run.
//!
//! It is a vector of all the elements, which only grows, and a table with a row for each piece. So an insertion copies
//! just the new piece, and an erasure frees nothing. Where nothing looks a piece up, the table is dead code.

use tenstow_compiler::{Arm, Builder, Tensor};
use tenstow_core::primitive::{Binary, Reduction};
use tenstow_core::{DType, Result};
use tenstow_ir::dim::Dim;

use crate::lower::shape_values::Value;

/// What is known of all the pieces of a sequence as the model is compiled.
#[derive(Clone, PartialEq)]
pub(crate) struct Pieces {
    pub dtype: DType,
    /// For each axis, the size that they share, if they do.
    pub sizes: Vec<Option<Dim>>,
    /// Whether their elements follow each other, with nothing before, between or after.
    pub is_in_order: bool,
    /// Whether each [`Extent::Uneven`] is exact, rather than a bound.
    pub is_measured: bool,
}

impl Pieces {
    pub fn like(piece: &Value) -> Self {
        Self::of_shape(piece.dtype(), piece.shape())
    }

    fn of_shape(dtype: DType, shape: &[Dim]) -> Self {
        Self { dtype, sizes: shape.iter().cloned().map(Some).collect(), is_in_order: true, is_measured: true }
    }

    /// What is true of both these pieces and `other`, unless they differ in type or rank.
    pub fn join(&self, other: &Self, builder: &mut Builder<'_>) -> Option<Self> {
        let shared = |(a, b): (&Option<Dim>, &Option<Dim>)| {
            let (a, b) = a.as_ref().zip(b.as_ref())?;
            (a == b || builder.simplify(a) == builder.simplify(b)).then(|| a.clone())
        };
        (self.dtype == other.dtype && self.sizes.len() == other.sizes.len()).then(|| Self {
            dtype: self.dtype,
            sizes: self.sizes.iter().zip(&other.sizes).map(shared).collect(),
            is_in_order: self.is_in_order && other.is_in_order,
            is_measured: self.is_measured && other.is_measured,
        })
    }

    /// What can be said of them with the sizes that were known at the [point](Builder::now) `start`.
    pub fn known_at(mut self, start: usize) -> Self {
        self.sizes.iter_mut().for_each(|size| drop(size.take_if(|size| size.known_from() > start)));
        self
    }
}

/// The pieces' sizes along one axis.
#[derive(Clone)]
enum Extent {
    Even(Dim),
    /// Their sum and the largest of them.
    Uneven {
        total: Dim,
        most: Dim,
    },
}

#[derive(Clone)]
pub(crate) struct Packed {
    /// The elements of each piece, in row-major order.
    elements: Tensor,
    /// For each piece, the position of its first element and then its shape.
    table: Tensor,
    extents: Vec<Extent>,
    is_in_order: bool,
    is_measured: bool,
}

impl Packed {
    /// The sequence of `tensors`, of which `pieces` is true.
    pub fn of_list(builder: &mut Builder<'_>, tensors: &[Tensor], pieces: &Pieces) -> Result<Self> {
        let mut elements = vec![builder.full(pieces.dtype, 0, &[Dim::ZERO])?];
        let mut rows = vec![builder.full(DType::I64, 0, &[Dim::ZERO, (1 + pieces.sizes.len()).into()])?];
        let none = || Extent::Uneven { total: Dim::ZERO, most: Dim::ZERO };
        let mut extents: Vec<_> =
            pieces.sizes.iter().map(|size| size.clone().map_or_else(none, Extent::Even)).collect();
        let mut start = Dim::ZERO;
        for tensor in tensors {
            elements.push(builder.flatten_from(tensor, 0)?);
            rows.push(row(builder, &start, tensor)?);
            extend(&mut extents, tensor);
            start = start.running_total(&Dim::product(tensor.shape()));
        }
        let [elements, table] = [elements, rows].map(|mut parts| match parts.len() {
            1 | 2 => Ok(parts.swap_remove(parts.len() - 1)),
            _ => builder.concat(&parts[1..], 0),
        });
        let Pieces { is_in_order, is_measured, .. } = *pieces;
        Ok(Self { elements: elements?, table: table?, extents, is_in_order, is_measured })
    }

    /// The sequence of the slices of `stack` along its first axis.
    pub fn of_stack(builder: &mut Builder<'_>, stack: &Tensor) -> Result<Self> {
        let (count, shape) = stack.shape().split_first().expect("a stack has an axis");
        let starts = builder.iota(count).and_then(|index| builder.eval(index * Dim::product(shape)))?;
        let sizes = shape.iter().map(|size| builder.eval(size)).collect::<Result<Vec<_>>>()?;
        let (elements, table) = (builder.flatten_from(stack, 0)?, table_of(builder, &starts, &sizes)?);
        let extents = shape.iter().cloned().map(Extent::Even).collect();
        Ok(Self { elements, table, extents, is_in_order: true, is_measured: true })
    }

    /// The sequence of the parts of `whole` along `axis`, which have `sizes` of up to `most`.
    pub fn of_parts(
        builder: &mut Builder<'_>,
        whole: &Tensor,
        axis: usize,
        sizes: &Tensor,
        most: Dim,
        pieces: &Pieces,
    ) -> Result<Self> {
        let [outer, total, inner] = around(whole.shape(), axis);
        let before = builder.cumulative(Reduction::Sum, sizes, 0, true, false)?;
        let mut rows = builder.reshape(whole, &[outer.clone(), total.clone(), inner.clone()])?;
        if !outer.is(1) {
            let starts = builder.eval(&before * &outer)?;
            let positions = row_positions(builder, &starts, sizes, [&outer, &total, &Dim::ONE])?.insert_axis(2);
            let blank = builder.full(whole.dtype(), 0, &[&outer * &total, inner.clone()])?;
            rows = builder.scatter_tuples([&blank, &positions, &rows], 0, None)?;
        }
        let mut columns = whole.shape().iter().map(|size| builder.eval(size)).collect::<Result<Vec<_>>>()?;
        let mut extents: Vec<_> = whole.shape().iter().cloned().map(Extent::Even).collect();
        (columns[axis], extents[axis]) = (sizes.clone(), Extent::Uneven { total, most });
        let starts = builder.eval(before * (outer * inner))?;
        let (elements, table) = (builder.flatten_from(&rows, 0)?, table_of(builder, &starts, &columns)?);
        Ok(Self { elements, table, extents, is_in_order: true, is_measured: pieces.is_measured })
    }

    pub fn len(&self) -> &Dim {
        &self.table.shape()[0]
    }

    pub fn pieces(&self) -> Pieces {
        let size = |extent: &Extent| if let Extent::Even(size) = extent { Some(size.clone()) } else { None };
        let (dtype, sizes) = (self.elements.dtype(), self.extents.iter().map(size).collect());
        Pieces { dtype, sizes, is_in_order: self.is_in_order, is_measured: self.is_measured }
    }

    /// The same sequence, of which no more is known than `pieces` says.
    pub fn known_as(mut self, pieces: &Pieces) -> Self {
        let count = self.len().clone();
        for (extent, shared) in self.extents.iter_mut().zip(&pieces.sizes) {
            if let (Extent::Even(size), None) = (&*extent, shared) {
                *extent = Extent::Uneven { total: size * &count, most: size * count.at_most(&Dim::ONE) };
            }
        }
        Self { is_in_order: pieces.is_in_order, is_measured: pieces.is_measured, ..self }
    }

    /// Adds the tensors and sizes that hold the sequence to `arm`.
    pub fn flatten(self, arm: &mut Arm) {
        arm.tensors.extend([self.elements, self.table]);
        for extent in self.extents {
            if let Extent::Uneven { total, most } = extent {
                arm.sizes.extend([total, most]);
            }
        }
    }

    /// Reverses [`Packed::flatten`] for a sequence of `pieces`.
    pub fn unflatten(pieces: &Pieces, mut tensor: impl FnMut() -> Tensor, mut size: impl FnMut() -> Dim) -> Self {
        let mut uneven = || Extent::Uneven { total: size(), most: size() };
        let extents = pieces.sizes.iter().map(|size| size.clone().map_or_else(&mut uneven, Extent::Even)).collect();
        let Pieces { is_in_order, is_measured, .. } = *pieces;
        Self { elements: tensor(), table: tensor(), extents, is_in_order, is_measured }
    }

    pub fn at(&self, builder: &mut Builder<'_>, position: &Dim) -> Result<Tensor> {
        let index = builder.eval(position)?;
        let row = builder.gather(&self.table, &index, 0)?;
        let size = |(axis, extent): (usize, &Extent)| match extent {
            Extent::Even(size) => Ok(size.clone()),
            Extent::Uneven { most, .. } => Ok(builder.read_bounded(&row.at(0, 1 + axis), most)?.at_least(&Dim::ZERO)),
        };
        let shape = self.extents.iter().enumerate().map(size).collect::<Result<Vec<_>>>()?;
        let len = Dim::product(&shape);
        let elements = match self.is_in_order && self.extents.iter().all(|extent| matches!(extent, Extent::Even(_))) {
            true => self.elements.narrow(0, &(position * &len), &len),
            false => runs_at(builder, &self.elements, 0, &row.at(0, 0), &len)?,
        };
        builder.reshape(&elements, &shape)
    }

    /// The sequence with `piece`, which has the sizes that the others are known to share, at `position`.
    pub fn insert(mut self, builder: &mut Builder<'_>, position: &Dim, piece: &Tensor) -> Result<Self> {
        let (elements, row) = (builder.flatten_from(piece, 0)?, row(builder, &self.elements.shape()[0], piece)?);
        extend(&mut self.extents, piece);
        if builder.simplify(&(position - self.len())).is(0) {
            [self.elements, self.table] = builder.append([[&self.elements, &elements], [&self.table, &row]])?;
        } else {
            let [before, after] = self.rows_around(position, 0);
            (self.table, self.is_in_order) = (builder.concat(&[before, row, after], 0)?, false);
            [self.elements] = builder.append([[&self.elements, &elements]])?;
        }
        Ok(self)
    }

    /// The sequence without the piece at `position`. Its sizes stay in the extents, which so remain bounds that a plan
    /// can rely on.
    pub fn erase(self, builder: &mut Builder<'_>, position: &Dim) -> Result<Self> {
        let table = builder.concat(&self.rows_around(position, 1), 0)?;
        Ok(Self { table, is_in_order: false, is_measured: false, ..self })
    }

    /// The pieces, which must have one shape, along a new first axis.
    pub fn stacked(&self, builder: &mut Builder<'_>) -> Result<Tensor> {
        let shape = (0..self.extents.len()).map(|axis| self.shared_size(builder, axis)).collect::<Result<Vec<_>>>()?;
        let (len, shape) = (Dim::product(&shape), [std::slice::from_ref(self.len()), &shape].concat());
        let elements = match self.is_a_view() {
            true => self.elements.narrow(0, &Dim::ZERO, &Dim::product(&shape)),
            false => runs_at(builder, &self.elements, 0, &self.table.at(1, 0), &len)?,
        };
        builder.reshape(&elements, &shape)
    }

    /// The pieces joined along `axis`. They must have the same sizes along the others.
    pub fn concat(&self, builder: &mut Builder<'_>, axis: usize) -> Result<Tensor> {
        let sizes = self.table.at(1, 1 + axis);
        let size = |(index, extent): (usize, &Extent)| match extent {
            Extent::Uneven { total, .. } if index == axis && self.is_measured => Ok(total.clone()),
            Extent::Uneven { total, .. } if index == axis => {
                let sum = builder.reduce(Reduction::Sum, &sizes, &[0])?;
                Ok(builder.read_bounded(&sum, total)?.at_least(&Dim::ZERO))
            }
            _ => self.shared_size(builder, index),
        };
        let shape = self.extents.iter().enumerate().map(size).collect::<Result<Vec<_>>>()?;
        let [outer, total, inner] = around(&shape, axis);
        let elements = if self.is_a_view() && outer.is(1) {
            self.elements.narrow(0, &Dim::ZERO, &Dim::product(&shape))
        } else {
            let positions = row_positions(builder, &self.table.at(1, 0), &sizes, [&outer, &total, &inner])?;
            runs_at(builder, &self.elements, 0, &positions, &inner)?
        };
        builder.reshape(&elements, &shape)
    }

    /// Whether the vector is just the pieces in order, and its length follows from the extents.
    fn is_a_view(&self) -> bool {
        self.is_in_order && self.is_measured
    }

    /// The size along `axis`, which all the pieces are required to share. It is 0 if it depends on pieces and there are
    /// none.
    fn shared_size(&self, builder: &mut Builder<'_>, axis: usize) -> Result<Dim> {
        let (most, difference) = match &self.extents[axis] {
            Extent::Even(size) => return Ok(size.clone()),
            Extent::Uneven { total, most } if self.is_measured => (most.clone(), most * self.len() - total),
            Extent::Uneven { most: bound, .. } => {
                let sizes = self.table.at(1, 1 + axis);
                let [most, least] = [Reduction::Max, Reduction::Min].map(|op| builder.reduce(op, &sizes, &[0]));
                let ends = builder.concat(&[most?, least?], 0)?;
                let most = builder.read_bounded(&ends.at(0, 0), bound)?.at_least(&Dim::ZERO);
                let least = builder.read_bounded(&ends.at(0, 1), bound)?;
                (most.clone(), least.less_than(&most))
            }
        };
        let message = format!("cannot join tensors whose axis {axis} has size {{}} in some and less in others");
        builder.require_zero(&difference, &message, std::slice::from_ref(&most))?;
        Ok(most)
    }

    /// The rows of the table before `position`, and those that follow once `skipped` are left out.
    fn rows_around(&self, position: &Dim, skipped: i64) -> [Tensor; 2] {
        let next = position + skipped;
        [self.table.narrow(0, &Dim::ZERO, position), self.table.narrow(0, &next, &(self.len() - &next))]
    }
}

fn extend(extents: &mut [Extent], piece: &Tensor) {
    for (extent, size) in extents.iter_mut().zip(piece.shape()) {
        if let Extent::Uneven { total, most } = extent {
            (*total, *most) = (total.running_total(size), most.at_least(size));
        }
    }
}

/// The table of one piece, whose elements lie from `start` on.
fn row(builder: &mut Builder<'_>, start: &Dim, piece: &Tensor) -> Result<Tensor> {
    let entries = [std::slice::from_ref(start), piece.shape()].concat();
    builder.tensor_of_dims(&entries, &[1, entries.len()], DType::I64)
}

/// The table of pieces with these `starts`. Each of `sizes` is a vector, or a scalar that they share.
fn table_of(builder: &mut Builder<'_>, starts: &Tensor, sizes: &[Tensor]) -> Result<Tensor> {
    let column = |entries| Ok(builder.broadcast_to(entries, starts.shape())?.insert_axis(1));
    let columns = [starts].into_iter().chain(sizes).map(column).collect::<Result<Vec<_>>>()?;
    builder.concat(&columns, 1)
}

/// The product of the sizes before `axis`, its own size, and the product of those after it.
fn around(shape: &[Dim], axis: usize) -> [Dim; 3] {
    [Dim::product(&shape[..axis]), shape[axis].clone(), Dim::product(&shape[axis + 1..])]
}

/// For each of `starts`, the `len` slices of `x` along `axis` from there on. A look-up, unlike a view, needs no read of
/// the starts.
pub(super) fn runs_at(
    builder: &mut Builder<'_>,
    x: &Tensor,
    axis: usize,
    starts: &Tensor,
    len: &Dim,
) -> Result<Tensor> {
    let count = (&x.shape()[axis] - len + 1).at_least(&Dim::ZERO);
    builder.gather(&x.windows(axis, &count, &Dim::ONE, len, &Dim::ONE), starts, axis)
}

/// Where each row of a concatenation `[outer, total, inner]` lies among pieces `[outer, size, inner]`, which have these
/// `starts` and `sizes`. The result has the shape `[outer, total]`.
fn row_positions(
    builder: &mut Builder<'_>,
    starts: &Tensor,
    sizes: &Tensor,
    [outer, total, inner]: [&Dim; 3],
) -> Result<Tensor> {
    // A row's piece is the number of pieces that end before it.
    let ends = builder.cumulative(Reduction::Sum, sizes, 0, false, false)?;
    let (zeros, ones) = (builder.full(DType::I64, 0, &[total + 1])?, builder.full(DType::I64, 1, sizes.shape())?);
    let endings = builder.scatter_elements([&zeros, &ends, &ones], 0, Some(Binary::Add))?;
    let owners = builder.cumulative(Reduction::Sum, &endings.narrow(0, &Dim::ZERO, total), 0, false, false)?;

    let origins = builder.eval(starts - (ends - sizes) * inner)?;
    let [origins, sizes] = [&origins, sizes].map(|values| builder.gather(values, &owners, 0));
    let (across, along) = (builder.iota(outer)?.insert_axis(1), builder.iota(total)?);
    builder.eval((across * sizes? + along) * inner + origins?)
}

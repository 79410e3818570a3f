//! Operations that only move elements.

use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, Layout, Result, Scalar, ensure, text};
use tenstow_ir::dim::Dim;

use super::Builder;
use crate::graph::{Contents, Node, Tensor, View, inverse};

impl Tensor {
    /// The tensor at `index` of `axis`, which must exist, without that axis.
    pub fn at(&self, axis: usize, index: usize) -> Self {
        self.narrow(axis, &index.into(), &Dim::ONE).remove_axis(axis)
    }

    /// A vector as a tensor of rank `rank` that varies along `axis`.
    pub fn along(&self, axis: usize, rank: usize) -> Self {
        (0..rank).filter(|&other| other != axis).fold(self.clone(), |tensor, other| tensor.insert_axis(other))
    }

    /// The tensor with `axis` as two axes, the product of whose sizes must be its size.
    pub fn split_axis(&self, axis: usize, outer: &Dim, inner: &Dim) -> Self {
        self.windows(axis, outer, inner, inner, &Dim::ONE)
    }

    /// The tensor with `axis` as two: `count` windows that start `step` apart, of `size` elements `dilation` apart, all
    /// of which must exist.
    pub fn windows(&self, axis: usize, count: &Dim, step: &Dim, size: &Dim, dilation: &Dim) -> Self {
        let View { mut shape, mut strides, offset, .. } = self.view.clone();
        shape.splice(axis..=axis, [count.clone(), size.clone()]);
        strides.splice(axis..=axis, [step, dilation].map(|distance| distance * &self.view.strides[axis]));
        self.viewed(View::new(shape, strides, offset))
    }

    /// Undoes [`Tensor::permute`].
    pub fn unpermute(&self, order: &[usize]) -> Self {
        self.permute(inverse(order))
    }
}

impl Builder<'_> {
    /// The shape that `shapes` broadcast to.
    pub fn broadcast_shapes<'s>(&mut self, shapes: impl IntoIterator<Item = &'s [Dim]>) -> Result<Vec<Dim>> {
        let mut result: Vec<Dim> = Vec::new();
        for shape in shapes {
            result.splice(0..0, std::iter::repeat_n(Dim::ONE, shape.len().saturating_sub(result.len())));
            for (so_far, size) in
                result.iter_mut().rev().zip(shape.iter().rev()).filter(|(so_far, size)| *so_far != *size)
            {
                let mismatch = (&*so_far - 1) * (size - 1) * (&*so_far - size);
                let message = "axes of size {} and {} cannot be broadcast together";
                self.require_zero(&mismatch, message, &[so_far.clone(), size.clone()])?;
                *so_far = self.simplify(&so_far.broadcast(size));
            }
        }
        Ok(result)
    }

    /// `tensor` broadcast against `shape`.
    pub fn expand(&mut self, tensor: &Tensor, shape: &[Dim]) -> Result<Tensor> {
        shape.iter().try_for_each(|size| self.require_size(size))?;
        let shape = self.broadcast_shapes([tensor.shape(), shape])?;
        Ok(tensor.viewed(tensor.view.expand(&shape)))
    }

    /// `tensor` broadcast to exactly `shape`.
    pub fn broadcast_to(&mut self, tensor: &Tensor, shape: &[Dim]) -> Result<Tensor> {
        let ranks = (tensor.rank(), shape.len());
        ensure!(
            ranks.0 <= ranks.1,
            InvalidModel,
            "a tensor of rank {} cannot be broadcast to rank {}",
            ranks.0,
            ranks.1
        );
        for (actual, size) in tensor.shape().iter().rev().zip(shape.iter().rev()) {
            let message = "an axis of size {} cannot be broadcast to size {}";
            self.require_zero(&((actual - 1) * (actual - size)), message, &[actual.clone(), size.clone()])?;
        }
        Ok(tensor.viewed(tensor.view.expand(shape)))
    }

    /// Requires `tensor`, which messages call `name`, to have `shape`.
    pub fn require_shape(&mut self, name: &str, tensor: &Tensor, shape: &[Dim]) -> Result<()> {
        ensure!(
            tensor.rank() == shape.len(),
            InvalidModel,
            "{name} must have rank {}, not {}",
            shape.len(),
            tensor.rank()
        );
        for (axis, (actual, size)) in tensor.shape().iter().zip(shape).enumerate() {
            self.require_equal(actual, size, &format!("axis {axis} of {name} has size {{}}, but must have size {{}}"))?;
        }
        Ok(())
    }

    /// A view that repeats one number.
    pub fn full(&mut self, dtype: DType, value: impl Into<Scalar>, shape: &[Dim]) -> Result<Tensor> {
        self.scalar(dtype, value).and_then(|value| self.expand(&value, shape))
    }

    /// The same elements in another shape; a view where possible, and otherwise a copy.
    pub fn reshape(&mut self, tensor: &Tensor, shape: &[Dim]) -> Result<Tensor> {
        shape.iter().try_for_each(|size| self.require_size(size))?;
        let (from, to) = uncommon_products(tensor.shape(), shape);
        let placeholders = |shape: &[Dim]| text::shape(shape.iter().map(|_| "{}"));
        let message = format!("cannot reshape {} to {}", placeholders(tensor.shape()), placeholders(shape));
        let sizes = [tensor.shape(), shape].concat();
        // Where only fixed sizes differ, the tensor can still be reshaped if it is empty.
        if (&from - &to).fixed().is_some() {
            self.require_zero(&(tensor.view.len() - Dim::product(shape)), &message, &sizes)?;
        } else {
            self.require_zero(&(&from - &to), &message, &sizes)?;
            self.equalities.learn_zero(&(from - to));
        }
        let (mut tensor, shape) =
            (self.refresh(tensor), shape.iter().map(|size| self.simplify(size)).collect::<Vec<_>>());
        if tensor.view.reshape(&shape).is_none() {
            tensor = self.copy(&with_sizes_of(&tensor, &shape))?;
        }
        let view = tensor.view.reshape(&shape).expect("a dense view takes any shape");
        Ok(tensor.viewed(view))
    }

    /// The size that, beside `others`, holds all the elements of `tensor`.
    pub fn remaining_size(&self, tensor: &Tensor, others: &[Dim]) -> Dim {
        let (dividend, divisor) = uncommon_products(tensor.shape(), others);
        dividend.divide_exactly(&divisor).unwrap_or_else(|| {
            // Beside an empty axis any size would do. PyTorch means the one that results if empty axes are left out.
            let filled =
                |shape: &[Dim]| shape.iter().fold(Dim::ONE, |product, size| product * size.at_least(&Dim::ONE));
            dividend.floor_div(&divisor)
                + divisor.equals(&Dim::ZERO) * filled(tensor.shape()).floor_div(&filled(others))
        })
    }

    /// `count` elements along `axis`, from `start` on and `step` apart, all of which must exist.
    pub fn slice(&mut self, tensor: &Tensor, axis: usize, start: &Dim, count: &Dim, step: i64) -> Result<Tensor> {
        let sliced = tensor.viewed(tensor.view.slice(axis, start, count, step));
        if step < 0 { self.copy(&sliced) } else { Ok(sliced) }
    }

    /// The view `layout` of the elements of `whole`, which is dense and holds all that the layout reaches.
    pub fn strided(&mut self, whole: &Tensor, layout: &Layout) -> Result<Tensor> {
        let shape = layout.shape.iter().map(|&size| size.into()).collect();
        let strides = layout.strides.iter().map(|&stride| Dim::of(stride as i64)).collect();
        let tensor = whole.viewed(View::new(shape, strides, layout.offset.into()));
        if tensor.view.runs_backwards() { self.copy(&tensor) } else { Ok(tensor) }
    }

    /// The parts of these sizes that `tensor` is made of along `axis`.
    pub fn split(&mut self, tensor: &Tensor, axis: usize, sizes: &[Dim]) -> Result<Vec<Tensor>> {
        let (mut start, mut parts) = (Dim::ZERO, Vec::new());
        for size in sizes {
            self.require_at_least(size, &Dim::ZERO, "a part would have size {}, which is less than {}")?;
            parts.push(tensor.narrow(axis, &start, size));
            start = start.running_total(size);
        }
        self.require_equal(&start, &tensor.shape()[axis], "its parts add up to {}, but the axis has size {}")?;
        Ok(parts)
    }

    /// The tensors one after another along `axis`. There is at least one.
    pub fn concat(&mut self, parts: &[Tensor], axis: usize) -> Result<Tensor> {
        let mut shape = parts[0].shape().to_vec();
        for part in &parts[1..] {
            Self::require_same_type(&parts[0], part)?;
            let ranks = (shape.len(), part.rank());
            ensure!(ranks.0 == ranks.1, InvalidModel, "cannot join tensors of rank {} and {}", ranks.0, ranks.1);
            for (index, (size, part_size)) in shape.iter_mut().zip(part.shape()).enumerate() {
                let message = || format!("cannot join tensors whose axis {index} has sizes {{}} and {{}}");
                *size = if index == axis {
                    size.running_total(part_size)
                } else {
                    self.require_equal(size, part_size, &message())?
                };
            }
        }
        let shape: Vec<_> = shape.iter().map(|size| self.simplify(size)).collect();
        let whole = self.buffer(Contents::Computed, parts[0].dtype, self.layout_after(parts, &shape))?;
        let (mut start, mut nodes) = (Dim::ZERO, Vec::new());
        for part in parts {
            let part = self.refresh(part);
            let slot = whole.narrow(axis, &start, &part.shape()[axis]);
            start = start.running_total(&part.shape()[axis]);
            nodes.push(self.node(Primitive::Copy, vec![part], slot));
        }
        self.add_writers(nodes)?;
        Ok(whole)
    }

    /// The tensor of `shape` that `parts` fill between them, each from the given indices on. It is laid out as the first.
    pub fn assemble(&mut self, shape: &[Dim], parts: &[(Vec<Dim>, Tensor)]) -> Result<Tensor> {
        let first = &parts[0].1;
        let whole =
            self.buffer(Contents::Computed, first.dtype, self.layout_after(std::slice::from_ref(first), shape))?;
        let copy = |(starts, part): &(Vec<Dim>, Tensor)| {
            let ranges = starts.iter().zip(part.shape()).enumerate();
            let slot = ranges.fold(whole.clone(), |slot, (axis, (start, size))| slot.narrow(axis, start, size));
            self.node(Primitive::Copy, vec![part.clone()], slot)
        };
        self.add_writers(parts.iter().map(copy).collect())?;
        Ok(whole)
    }

    /// `tensor` with so many copies of the scalar `value` before and after each axis.
    pub fn pad(&mut self, tensor: &Tensor, margins: &[[Dim; 2]], value: &Tensor) -> Result<Tensor> {
        Self::require_same_type(tensor, value)?;
        if margins.as_flattened().iter().all(|width| width.is(0)) {
            return Ok(tensor.clone());
        }
        let sizes = tensor.shape().iter().zip(margins);
        let shape: Vec<_> = sizes.clone().map(|(size, [before, after])| before + size + after).collect();
        let view = self.layout_after(std::slice::from_ref(tensor), &shape);
        let whole = self.buffer(Contents::Computed, tensor.dtype, view)?;
        let (mut inner, mut nodes) = (whole.clone(), Vec::new());
        for (axis, (size, [before, after])) in sizes.enumerate() {
            for (start, width) in [(Dim::ZERO, before), (before + size, after)].into_iter().filter(|side| !side.1.is(0))
            {
                let margin = inner.narrow(axis, &start, width);
                nodes.push(self.node(Primitive::Copy, vec![value.viewed(value.view.expand(margin.shape()))], margin));
            }
            inner = inner.narrow(axis, before, size);
        }
        nodes.push(self.node(Primitive::Copy, vec![tensor.clone()], inner));
        self.add_writers(nodes)?;
        Ok(whole)
    }

    /// The elements whose indices are equal along `axis` and `later`, without the later axis.
    pub fn diagonal(&mut self, tensor: &Tensor, axis: usize, later: usize) -> Result<Tensor> {
        self.require_equal(&tensor.shape()[axis], &tensor.shape()[later], "axes of size {} and {} have no diagonal")?;
        let mut view = tensor.view.clone();
        view.strides[axis] = &view.strides[axis] + &view.strides[later];
        Ok(tensor.viewed(view).remove_axis(later))
    }

    /// The integers from 0 up to `count`, as `int64`.
    pub fn iota(&mut self, count: &Dim) -> Result<Tensor> {
        self.compute(Primitive::Iota, Vec::new(), DType::I64, View::dense(std::slice::from_ref(count)))
    }

    /// Sizes as a tensor of a shape that holds as many. `dtype` is `int64`, or `float64` for real sizes.
    pub fn tensor_of_dims(&mut self, dims: &[Dim], shape: &[usize], dtype: DType) -> Result<Tensor> {
        let view = View::dense(&shape.iter().map(|&size| size.into()).collect::<Vec<_>>());
        let output = self.buffer(Contents::Computed, dtype, view)?;
        self.add_writers(vec![Node { dims: dims.to_vec(), ..self.node(Primitive::Dims, Vec::new(), output.clone()) }])?;
        Ok(output)
    }

    /// A dense view of `shape` with its axes in the order of the first of `inputs` that shows the most of one. This is
    /// how a layout, such as channels last, carries through a model without copies.
    pub(super) fn layout_after(&self, inputs: &[Tensor], shape: &[Dim]) -> View {
        let evidence = |input: &&Tensor| {
            (input.view.strides.iter().filter(|stride| !stride.is(0)).count(), self.graph.source(input).is_none())
        };
        match inputs.iter().rev().max_by_key(evidence).filter(|input| input.rank() == shape.len()) {
            Some(leader) => View::dense_in_order(shape, &leader.view.order()),
            None => View::dense(shape),
        }
    }

    fn require_size(&mut self, size: &Dim) -> Result<()> {
        self.require_at_least(size, &Dim::ZERO, "an axis would have size {}, which is less than {}")
    }
}

/// The products of two shapes, without the dynamic sizes that they share.
fn uncommon_products(a: &[Dim], b: &[Dim]) -> (Dim, Dim) {
    let (mut product, mut rest) = (Dim::ONE, b.to_vec());
    for size in a {
        match rest.iter().position(|other| other == size && size.fixed().is_none()) {
            Some(position) => drop(rest.swap_remove(position)),
            None => product = product * size,
        }
    }
    (product, Dim::product(&rest))
}

/// `tensor`, which has as many elements as `shape`, in terms of the sizes of that where its own were broadcast from them.
/// Broadcasting can only have lengthened an axis, so if that accounts for all the elements it has lengthened none.
fn with_sizes_of(tensor: &Tensor, shape: &[Dim]) -> Tensor {
    let source = |size: &Dim| {
        let is_source = |other: &&Dim| other.fixed().is_none() && size.broadcast(other) == *size;
        shape.iter().find(is_source).filter(|_| size.fixed().is_none()).unwrap_or(size).clone()
    };
    let mut simpler = tensor.clone();
    simpler.view.shape = tensor.shape().iter().map(source).collect();
    if simpler.view.len() == Dim::product(shape) { simpler } else { tensor.clone() }
}

//! A primitive with the types and layouts of its operands, as a back end is given it.

use super::Primitive;
use crate::memory::Texture;
use crate::{DType, Layout};

/// The most operands of one launch, its outputs included.
pub const MAX_OPERANDS: usize = 12;

/// How a weight's elements are arranged on a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Packing {
    /// The elements lie as the operand's strides say.
    #[default]
    Strided,
    /// `[B.., K.., N]` is stored as `[B.., ceil(N / width), K.., width]`, with zeros after the last column.
    Panels {
        /// The number of columns in a panel.
        width: usize,
        /// The number of axes in `B..`.
        batch_axes: usize,
        /// Whether neighbouring rows share words of 32 bits, with `K..` taken as one axis. With `g` of them to a word, a
        /// panel is `[ceil(K / g), width, g]`, with zeros after the last row.
        interleaved: bool,
    },
}

impl Packing {
    /// How many neighbouring rows of a column lie side by side, if the elements are of `dtype`.
    pub fn adjacent_rows(self, dtype: DType) -> usize {
        if matches!(self, Self::Panels { interleaved: true, .. }) { (4 / dtype.size()).max(1) } else { 1 }
    }
}

/// The type and layout of one operand of a launch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operand {
    /// The type of the operand's elements.
    pub dtype: DType,
    /// The operand's view. For a packed operand this is a dense layout of the unpacked shape, perhaps with its axes
    /// permuted.
    pub layout: Layout,
    /// How the operand's storage is arranged.
    pub packing: Packing,
    /// How the operand lies in its image, if its storage is one. The view is then of the whole storage. A packed weight
    /// has one panel in each row.
    pub texture: Option<Texture>,
}

impl Operand {
    /// An operand that is not packed.
    pub fn strided(dtype: DType, layout: Layout) -> Self {
        Self { dtype, layout, packing: Packing::Strided, texture: None }
    }
}

/// A primitive with the shapes of one binding.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// What to compute.
    pub primitive: &'a Primitive,
    /// The operands that the launch reads.
    pub inputs: &'a [Operand],
    /// The operands that the launch writes. There is at least one element among them.
    pub outputs: &'a [Operand],
    /// Sizes that the primitive takes as arguments.
    pub dims: &'a [i64],
}

impl<'a> Launch<'a> {
    /// The first output, which for most primitives is the only one.
    pub fn output(&self) -> &'a Operand {
        &self.outputs[0]
    }
}

//! The choices that fit a launch to a device. The compiler makes them for a new program, and the loader of a `.stow`
//! file makes them again for the devices that it is given, so both ask here.

use std::sync::Arc;

use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, Device, DeviceId, Devices, Layout, Packing, Scope};

use crate::bytecode::HostFallback;

/// A weight as one launch reads it.
#[derive(Clone, Copy)]
pub struct WeightUse<'a> {
    /// The primitive of the launch.
    pub primitive: &'a Primitive,
    /// The weight's position among the inputs of the launch.
    pub position: usize,
    /// The type of the weight's elements.
    pub dtype: DType,
    /// The launch's view of the weight.
    pub view: &'a Layout,
}

/// How a device holds a weight that it does not read where it lies.
pub struct PackedWeight {
    /// The view of the weight that is made dense and then packed.
    pub held: Layout,
    /// The arrangement of those elements.
    pub packing: Packing,
    /// `TextureWeight` if the weight can be an image, and otherwise `Global`.
    pub scope: Scope,
    /// The order in which the axes of the launch's view lie in `held`, if that is not their own.
    pub axis_order: Option<[usize; 2]>,
}

impl<'a> WeightUse<'a> {
    /// How `device` wants the weight packed, or `None` if the launch reads it where it lies.
    ///
    /// `product_of` gives the primitive and the position of a use that [can be tied](Self::can_be_tied), if a view of
    /// the weight has one. A tied embedding table is gathered from that use's copy, so that the device holds it once.
    /// That serves only a gather of whole rows.
    pub fn packing(
        self,
        device: &Device,
        product_of: impl FnOnce(&Layout) -> Option<(&'a Primitive, usize)>,
    ) -> Option<PackedWeight> {
        let Self { primitive, position, dtype, view } = self;
        if *primitive == (Primitive::Gather { batch_axes: 0 }) && position == 0 && view.rank() == 2 {
            let transposed = view.select_axes([1, 0]);
            let (primitive, position) = product_of(&transposed)?;
            let packed = WeightUse { primitive, position, dtype, view: &transposed }.in_product(device)?;
            let has_whole_words = view.shape[1].is_multiple_of(packed.packing.adjacent_rows(dtype));
            return has_whole_words.then_some(PackedWeight { axis_order: Some([1, 0]), ..packed });
        }
        self.in_product(device)
    }

    /// Whether a gather can share the copy of this use, which is a matrix on the right of a matmul.
    pub fn can_be_tied(self) -> bool {
        let is_matmul = matches!(self.primitive, Primitive::MatMul(..) | Primitive::BlockQuantMatMul(..));
        is_matmul && self.view.rank() == 2 && (self.position == 1 || self.is_block_parameter())
    }

    /// Whether the weight is the scales or the zero points of block-quantised weights, and varies along both axes.
    fn is_block_parameter(self) -> bool {
        let Primitive::BlockQuantMatMul(_, epilogue) = self.primitive else { return false };
        let varies = self.view.shape.iter().all(|&size| size > 1) && !self.view.strides.contains(&0);
        self.position >= epilogue.next_input() && self.view.rank() == 2 && varies
    }

    /// The packing of the RHS of a product or of its block parameters, or `None` for any other operand.
    fn in_product(self, device: &Device) -> Option<PackedWeight> {
        let Self { primitive, position, dtype, view } = self;
        let multiplies = primitive.epilogue().is_some() || matches!(primitive, Primitive::Recurrent(_));
        let is_rhs = position == 1 && multiplies && view.rank() >= 2;
        if !is_rhs && !self.is_block_parameter() {
            return None;
        }
        let packing = device.backend().packing(primitive, position, dtype, &view.shape);
        // A matmul and block parameters take any strides. Other weights must be dense, even where they are not packed.
        if packing == Packing::Strided && (!is_rhs || matches!(primitive, Primitive::MatMul(..))) {
            return None;
        }
        let is_image = matches!(primitive, Primitive::Conv(..) | Primitive::DepthwiseConv(..))
            && matches!(dtype, DType::F32 | DType::F16)
            && matches!(packing, Packing::Panels { width: 4, .. })
            && device.textures().is_some();
        let scope = if is_image { Scope::TextureWeight } else { Scope::Global };
        Some(PackedWeight { held: view.clone(), packing, scope, axis_order: None })
    }
}

/// The device that runs a launch of `node`: the `wanted` one, or the host if that does not support it. A fallback to
/// the host is added to `fallbacks`. `operands` gives the type and the rank of each operand.
pub fn device_for(
    devices: &Devices,
    wanted: DeviceId,
    node: &Arc<str>,
    primitive: &Primitive,
    operands: impl Iterator<Item = (DType, usize)>,
    fallbacks: &mut Vec<HostFallback>,
) -> DeviceId {
    let (dtypes, ranks): (Vec<_>, Vec<_>) = operands.unzip();
    let rank = ranks.into_iter().max().unwrap_or(0);
    let Some(reason) = devices[wanted].backend().declines(primitive, &dtypes, rank) else { return wanted };
    fallbacks.push(HostFallback { node: Arc::clone(node), device: wanted, reason });
    devices.host()
}

//! The choices that fit a launch to a device. The compiler makes them for a new program, and the loader of a `.stow`
//! file makes them again for the devices that it is given, so both ask here.

use std::sync::Arc;

use tenstow_core::primitive::{Epilogue, Primitive};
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

impl WeightUse<'_> {
    /// How `device` wants the weight packed, or `None` if the launch reads it where it lies.
    ///
    /// `is_matmul_weight` says whether a view of the weight is also the packed RHS of a matmul. A tied embedding table
    /// is gathered from that copy, so that the device holds it once.
    pub fn packing(self, device: &Device, is_matmul_weight: impl FnOnce(&Layout) -> bool) -> Option<PackedWeight> {
        let Self { primitive, position, dtype, view } = self;
        if *primitive == (Primitive::Gather { batch_axes: 0 }) && position == 0 && view.rank() == 2 {
            let transposed = Some(view.select_axes([1, 0])).filter(|transposed| is_matmul_weight(transposed))?;
            let matmul = &Primitive::MatMul(Epilogue::default());
            let packed = WeightUse { primitive: matmul, position: 1, dtype, view: &transposed }.as_rhs(device)?;
            return Some(PackedWeight { axis_order: Some([1, 0]), ..packed });
        }
        self.as_rhs(device)
    }

    /// The packing of the RHS of a matmul or a convolution, or `None` for any other operand.
    fn as_rhs(self, device: &Device) -> Option<PackedWeight> {
        let Self { primitive, position, dtype, view } = self;
        if position != 1 || primitive.epilogue().is_none() || view.rank() < 2 {
            return None;
        }
        let packing = device.backend().packing(primitive, dtype, &view.shape);
        // A matmul takes any strides. The other primitives need their weights dense, even where they are not packed.
        if packing == Packing::Strided && matches!(primitive, Primitive::MatMul(_)) {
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

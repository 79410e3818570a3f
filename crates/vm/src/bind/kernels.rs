//! The kernels of one binding's products. A model's layers repeat the same few, which then share a kernel.

use std::collections::HashMap;
use std::sync::Arc;

use tenstow_core::primitive::Primitive;
use tenstow_core::{DeviceId, Kernel, Launch, Layout, Operand, Result};

struct Prepared {
    primitive: Primitive,
    inputs: Vec<Operand>,
    output: Operand,
    dims: Vec<i64>,
    kernel: Arc<dyn Kernel>,
}

/// The kernels so far, by their device and the views of their factors.
#[derive(Default)]
pub(super) struct Kernels(HashMap<(DeviceId, [Layout; 2]), Vec<Prepared>>);

/// The most kernels that are kept for one pair of factors. They differ in their epilogues and outputs.
const MAX_ALIKE: usize = 4;

impl Kernels {
    /// The kernel for `launch` on `device`, which `prepare` makes unless there is one already.
    pub fn get_or_prepare(
        &mut self,
        device: DeviceId,
        launch: Launch<'_>,
        prepare: impl FnOnce() -> Result<Box<dyn Kernel>>,
    ) -> Result<Arc<dyn Kernel>> {
        let (Some(_), [lhs, rhs, ..]) = (launch.primitive.epilogue(), launch.inputs) else {
            return prepare().map(Into::into);
        };
        let alike = self.0.entry((device, [lhs.layout.clone(), rhs.layout.clone()])).or_default();
        let is_same = |known: &&Prepared| {
            (&known.primitive, &known.inputs[..], &known.output, &known.dims[..])
                == (launch.primitive, launch.inputs, launch.output(), launch.dims)
        };
        if let Some(known) = alike.iter().find(is_same) {
            return Ok(Arc::clone(&known.kernel));
        }
        let kernel: Arc<dyn Kernel> = prepare()?.into();
        let (primitive, inputs, output) = (launch.primitive.clone(), launch.inputs.into(), launch.output().clone());
        alike.truncate(MAX_ALIKE - 1);
        alike.insert(0, Prepared { primitive, inputs, output, dims: launch.dims.into(), kernel: Arc::clone(&kernel) });
        Ok(kernel)
    }
}

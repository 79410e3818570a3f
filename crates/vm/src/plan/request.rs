//! The inputs for which a run is planned.

use tenstow_core::{DType, DeviceId, Result, WithContext, byte_size};
use tenstow_ir::bytecode::InputId;

use super::assumptions::Assumptions;
use super::dry_run::{InputData, TensorBlock};
use crate::exec::Arguments;
use crate::module::Module;
use crate::pools::Pools;

/// What a plan knows of one input.
#[derive(Clone, Copy)]
pub struct PlannedInput<'a> {
    /// The input's name.
    pub name: &'a str,
    /// The input's shape.
    pub shape: &'a [usize],
    /// The input's type and bytes, which matter only if a size or a branch depends on them directly.
    pub data: Option<(DType, &'a [u8])>,
}

impl<'a> PlannedInput<'a> {
    /// An input of which only the shape is known.
    pub fn shaped(name: &'a str, shape: &'a [usize]) -> Self {
        Self { name, shape, data: None }
    }
}

/// Which copies of the inputs a dry run counts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum InputCopies {
    /// No copy is counted, which gives a lower bound.
    None,
    /// The inputs are borrowed on the host, and only their copies on other devices are counted.
    Uploads,
    /// The inputs are borrowed on the host, and the outputs end there.
    UploadsAndDownloads,
    /// The inputs start as tensors on the host, and the outputs end there too.
    HostAndUploads,
}

/// A module with the inputs of a dry run.
pub(crate) struct PlanRequest<'a> {
    pub module: &'a Module,
    pub arguments: Arguments,
    pub(super) data: InputData<'a>,
    pub(super) copies: InputCopies,
    /// The positions that the KV caches have room for, if they are kept, for one sequence.
    pub kv_capacity: Option<usize>,
    /// The user's bounds, if the run is to go on past sizes that depend on data.
    pub(super) assumptions: Option<Assumptions>,
}

impl<'a> PlanRequest<'a> {
    /// A request for borrowed inputs whose data is unknown.
    pub fn for_shapes(module: &'a Module, arguments: Arguments) -> Self {
        Self {
            module,
            arguments,
            data: vec![None; module.executable().inputs.len()].into(),
            copies: InputCopies::Uploads,
            kv_capacity: None,
            assumptions: None,
        }
    }

    /// A request for a decoder's run, whose KV caches have room for `context` positions.
    pub fn for_decoder(module: &'a Module, arguments: Arguments, context: usize) -> Self {
        Self {
            copies: InputCopies::UploadsAndDownloads,
            kv_capacity: Some(context),
            ..Self::for_shapes(module, arguments)
        }
    }

    /// A request for borrowed `inputs`. Those whose shape is fixed may be left out. With `bounds`, even if there are
    /// none, sizes that depend on data are taken at those or at the model's own.
    pub fn new<'i: 'a>(
        module: &'a Module,
        inputs: impl IntoIterator<Item = PlannedInput<'i>>,
        bounds: Option<&[(&str, i64)]>,
    ) -> Result<Self> {
        let program = module.executable();
        let mut request = Self::for_shapes(module, Arguments::new(program));
        request.assumptions = bounds.map(|bounds| Assumptions::new(program, bounds)).transpose()?;
        for input in inputs {
            let (dtype, bytes) = input.data.unzip();
            let id = request.arguments.accept(program, input.name, dtype, input.shape)?;
            request.data[id] = bytes;
        }
        request.arguments.expect_all(program, |spec| !spec.is_fixed()).map(|()| request)
    }

    /// Blocks for the caller's tensors on the host, if the request counts them.
    pub(super) fn reserve_host_inputs(&self, pools: &Pools) -> Result<Vec<TensorBlock>> {
        let inputs = self.module.executable().inputs.indices().filter(|_| self.copies == InputCopies::HostAndUploads);
        inputs.map(|input| self.reserve_input(pools, input, self.module.devices().host())).collect()
    }

    /// Blocks for the copies of the inputs on the other devices that read them, if the request counts them.
    pub(super) fn reserve_uploads(&self, pools: &Pools) -> Result<Vec<TensorBlock>> {
        let copies = self.module.readers.iter_enumerated().flat_map(|(input, readers)| {
            readers.iter().filter(|&&device| device != self.module.devices().host()).map(move |&device| (input, device))
        });
        let is_kept = |input| {
            self.kv_capacity.is_some() && self.module.executable().kv_caches.iter().any(|spec| spec.input == input)
        };
        copies
            .filter(|&(input, _)| self.copies != InputCopies::None && !is_kept(input))
            .map(|(input, device)| self.reserve_input(pools, input, device))
            .collect()
    }

    fn reserve_input(&self, pools: &Pools, input: InputId, device: DeviceId) -> Result<TensorBlock> {
        let spec = &self.module.executable().inputs[input];
        let bytes = byte_size(spec.dtype, &self.arguments.shape(spec))?;
        Ok(TensorBlock { device, block: pools[device].reserve(bytes).context(|| format!("input '{}'", spec.name))? })
    }
}

//! Takes the caller's inputs: first their names and shapes, and then, under the run's lease, their data.

use tenstow_core::index::IndexVec;
use tenstow_core::memory::{Access, Block, MemoryRange};
use tenstow_core::{DType, Device, DeviceId, PerDevice, Result, SharedTensor, WithContext};
use tenstow_core::{bail, byte_size, ensure, text};
use tenstow_ir::bytecode::InputId;

use crate::exec::{Arguments, KvCaches};
use crate::module::Module;
use crate::plan::PlannedInput;

/// The data of one input.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    /// A tensor, which is brought to the device if it isn't there.
    Tensor(&'a SharedTensor),
    /// The bytes of a slice of elements of the given type, and their shape.
    Host(DType, &'a [u8], &'a [usize]),
    /// A shape alone, which only a plan takes.
    Placeholder(&'a [usize]),
    /// The present data of the only output, which is then updated where it lies. The program must write that output in
    /// one elementwise launch, its last.
    Output,
}

impl<'a> Input<'a> {
    /// What a plan can know of the input without any transfer.
    pub fn planned(self, name: &'a str) -> PlannedInput<'a> {
        match self {
            Self::Tensor(tensor) => {
                let bytes = tensor.read_on_any_host().and_then(|guard| guard.as_bytes().ok());
                PlannedInput { name, shape: tensor.shape(), data: bytes.map(|bytes| (tensor.dtype(), bytes)) }
            }
            Self::Host(dtype, bytes, shape) => PlannedInput { name, shape, data: Some((dtype, bytes)) },
            Self::Placeholder(shape) => PlannedInput::shaped(name, shape),
            Self::Output => unreachable!("only eager operations update their output, and they make no plan"),
        }
    }
}

/// Checks a call's inputs against the program, and notes their sizes in `arguments` and their order in `order`.
///
/// `output` is the tensor that an [`Input::Output`] stands for.
pub(super) fn accept<'a>(
    module: &Module,
    kv_caches: &KvCaches,
    inputs: impl IntoIterator<Item = (&'a str, Input<'a>)>,
    output: Option<&SharedTensor>,
    arguments: &mut Arguments,
    order: &mut Vec<InputId>,
) -> Result<()> {
    let program = module.executable();
    arguments.clear();
    order.clear();
    for (input, shape) in kv_caches.inputs() {
        arguments.accept_at(program, input, None, &shape)?;
    }
    for (name, input) in inputs {
        let is_kv_cache = kv_caches.layouts.iter().any(|layout| program.inputs[layout.spec.input].name == name);
        ensure!(!is_kv_cache, InvalidInput, "input '{name}' must be left out, since the session keeps it");
        let (dtype, shape) = match input {
            Input::Tensor(tensor) => (tensor.dtype(), tensor.shape()),
            Input::Host(dtype, _, shape) => (dtype, shape),
            Input::Placeholder(_) => bail!(InvalidInput, "input '{name}' is a placeholder, but a run needs data"),
            Input::Output => output.map(|tensor| (tensor.dtype(), tensor.shape())).expect("there is an output"),
        };
        order.push(arguments.accept(program, name, Some(dtype), shape)?);
        if let Input::Host(_, bytes, _) = input {
            let [wanted, given] = [byte_size(dtype, shape)?, bytes.len()].map(|bytes| bytes / dtype.size());
            ensure!(
                wanted == given,
                InvalidInput,
                "input '{name}' of shape {} needs {wanted} elements, but has {given}",
                text::shape(shape)
            );
            assert!(bytes.is_empty() || bytes.as_ptr().addr().is_multiple_of(dtype.size()));
        }
    }
    arguments.expect_all(program, |_| true)
}

/// The memory of a run's inputs. It is reused from run to run, so that a run allocates nothing for it.
pub(super) struct InputMemory {
    /// The range of each input on each device that reads it.
    ranges: PerDevice<IndexVec<InputId, MemoryRange>>,
    /// The devices' copies of inputs that are borrowed slices.
    uploads: Vec<Block>,
    /// The memory of the only output, if the run has an [`Input::Output`].
    pub updated_output: Option<MemoryRange>,
}

impl InputMemory {
    pub fn new(module: &Module) -> Self {
        let ranges = module.devices().map(|_| vec![MemoryRange::default(); module.executable().inputs.len()].into());
        Self { ranges, uploads: Vec::new(), updated_output: None }
    }

    pub fn range(&self, device: DeviceId, input: InputId) -> MemoryRange {
        self.ranges[device][input]
    }

    /// Brings [accepted](accept) inputs to the devices that read them. The ranges last as long as the inputs' borrows.
    pub fn bring<'a>(
        &mut self,
        module: &Module,
        inputs: impl Iterator<Item = (InputId, Input<'a>)>,
        mut output: Option<&mut SharedTensor>,
    ) -> Result<()> {
        self.updated_output = None;
        for (id, input) in inputs {
            for &device in &module.readers[id] {
                let range = self.bring_one(&module.devices()[device], input, output.as_deref_mut());
                self.ranges[device][id] =
                    range.context(|| format!("input '{}'", module.executable().inputs[id].name))?;
            }
        }
        Ok(())
    }

    /// Frees the uploaded copies, which no budget could evict.
    pub fn release(&mut self) {
        self.uploads.clear();
    }

    fn bring_one(
        &mut self,
        device: &Device,
        input: Input<'_>,
        output: Option<&mut SharedTensor>,
    ) -> Result<MemoryRange> {
        let ready = |block: &Block, access| block.prepare_for_kernels(access).map(|()| block.range());
        match input {
            Input::Tensor(tensor) => ready(tensor.read(device.global())?.block(), Access::Read),
            Input::Host(_, bytes, _) if device.global().is_host() => Ok(MemoryRange::of_host(bytes)),
            Input::Host(_, bytes, _) => {
                self.uploads.push(device.upload(bytes)?);
                ready(&self.uploads[self.uploads.len() - 1], Access::Read)
            }
            Input::Output => {
                let guard = output.expect("there is an output").read_write(device.global())?;
                Ok(*self.updated_output.insert(ready(guard.block(), Access::Write)?))
            }
            Input::Placeholder(_) => unreachable!("a placeholder has been refused"),
        }
    }
}

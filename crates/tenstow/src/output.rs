//! Results: where the caller wants one, and all those of a run.

use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use tenstow_core::{DType, Element, Result};
use tenstow_vm::Target;

use crate::input::expect_elements;
use crate::{Place, SharedTensor};

/// Where one result of a [run](crate::Session::run_to) or of an [operation](crate::ops) goes: a [`SharedTensor`],
/// through `into`; a tensor [at a place](Output::at); or [a slice](Output::from_slice).
///
/// A tensor takes on the result's type and shape, and its memory is reused if the size allows. Through `into`, the
/// result stays on the device that computed it.
///
/// ```
/// use tenstow::{DType, Device, Input, Model, Output, SharedTensor};
///
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
/// let cpu = Device::cpu();
/// let mut session = Model::load("examples/digits/model.onnx", &cpu)?.session()?;
/// let stroke = [0.0f32, 0.0, 0.0, 16.0, 16.0, 0.0, 0.0, 0.0].repeat(8);
/// let (mut digit, mut probabilities) = ([0i64], SharedTensor::new(DType::F32, &[1, 10]));
/// session.run_to(
///     &[("image", Input::from_slice(&stroke, &[1, 8, 8]))],
///     &mut [("digit", Output::from_slice(&mut digit, &[1])), ("probabilities", Output::from(&mut probabilities))],
/// )?;
/// assert!(digit == [1] && probabilities.to_vec::<f32>()?[1] > 0.5);
/// # Ok::<(), tenstow::Error>(())
/// ```
pub struct Output<'a> {
    /// The caller's tensor, unless the result goes to a slice.
    pub(crate) tensor: Option<&'a mut SharedTensor>,
    pub(crate) target: Target<'a>,
}

impl<'a> Output<'a> {
    /// An output that is current at `place` afterwards.
    ///
    /// A CPU writes any host memory directly. A GPU writes its own textures directly where its last kernel can, and
    /// otherwise writes its own memory and queues the copy, as [`SharedTensor::prefetch`] does.
    pub fn at(place: impl Into<Place<'a>>, tensor: &'a mut SharedTensor) -> Self {
        Self { tensor: Some(tensor), target: Target::Place(place.into().0) }
    }

    /// An output that overwrites `values`, in row-major order. The result must have their type and this shape.
    ///
    /// A CPU writes the slice directly. For a GPU the call waits, since the slice is only borrowed. After an error its
    /// values are arbitrary.
    #[allow(unsafe_code)]
    pub fn from_slice<T: Element>(values: &'a mut [T], shape: &'a [usize]) -> Self {
        // SAFETY: elements have no padding, and any bytes are valid ones but for booleans, which the run checks before
        // it writes them here.
        let bytes = unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(values)) };
        Self { tensor: None, target: Target::Host(T::DTYPE, bytes, shape) }
    }

    /// An output that overwrites the bytes of elements whose type is known only at run time, as
    /// [`from_slice`](Self::from_slice) does. The bytes must be aligned for that type.
    pub fn from_bytes(dtype: DType, bytes: &'a mut [u8], shape: &'a [usize]) -> Result<Self> {
        expect_elements(dtype, bytes)?;
        Ok(Self { tensor: None, target: Target::Host(dtype, bytes, shape) })
    }
}

impl<'a> From<&'a mut SharedTensor> for Output<'a> {
    fn from(tensor: &'a mut SharedTensor) -> Self {
        Self { tensor: Some(tensor), target: Target::Device }
    }
}

impl fmt::Debug for Output<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.target {
            Target::Device | Target::Unwanted => f.write_str("Output(a tensor)"),
            Target::Place(place) => write!(f, "Output(a tensor at {place})"),
            Target::Host(dtype, _, shape) => write!(f, "Output(a slice of {dtype} {shape:?})"),
        }
    }
}

/// The results of a run, in the model's order. Index them by name or by position. Each holds only its own memory, and
/// may outlive its session.
#[derive(Default)]
pub struct Outputs {
    pub(crate) names: Arc<[String]>,
    pub(crate) tensors: Vec<SharedTensor>,
}

impl Outputs {
    /// The output called `name`.
    pub fn get(&self, name: &str) -> Option<&SharedTensor> {
        self.iter().find(|&(output, _)| output == name).map(|(_, tensor)| tensor)
    }

    /// Takes the output called `name`. A tensor of its type and shape stays in its place, with no data.
    pub fn take(&mut self, name: &str) -> Option<SharedTensor> {
        let tensor = &mut self.tensors[self.names.iter().position(|output| output == name)?];
        Some(std::mem::replace(tensor, SharedTensor::new(tensor.dtype(), tensor.shape())))
    }

    /// Each output with its name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &SharedTensor)> {
        self.names.iter().map(String::as_str).zip(&self.tensors)
    }

    /// The tensors alone, to keep some and drop the others.
    pub fn into_tensors(self) -> Vec<SharedTensor> {
        self.tensors
    }
}

impl Index<usize> for Outputs {
    type Output = SharedTensor;

    fn index(&self, position: usize) -> &SharedTensor {
        &self.tensors[position]
    }
}

/// Indexing by name panics if there is no such output; [`Outputs::get`] does not.
impl Index<&str> for Outputs {
    type Output = SharedTensor;

    fn index(&self, name: &str) -> &SharedTensor {
        self.get(name).unwrap_or_else(|| panic!("there is no output '{name}' among {:?}", self.names))
    }
}

impl fmt::Debug for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

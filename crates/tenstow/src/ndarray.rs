//! Conversions to and from `ndarray`.

use ndarray::{ArrayBase, ArrayRef, ArrayViewD, ArrayViewMutD, Data, Dimension, ShapeError};
use tenstow_core::{Element, Error, Result, error, text};

use crate::{Input, Place, ReadGuard, ReadWriteGuard, SharedTensor};

/// Borrows an array or a view with no copy. It is an error if its layout is not the standard one: row-major and dense.
///
/// ```
/// use ndarray::{Array3, s};
/// use tenstow::{Device, Input, Model};
///
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
/// let cpu = Device::cpu();
/// let mut session = Model::load("examples/digits/model.onnx", &cpu)?.session()?;
/// let mut image = Array3::<f32>::zeros((1, 8, 8));
/// image.slice_mut(s![.., .., 3..5]).fill(16.0);
///
/// let outputs = session.run(&[("image", Input::try_from(&image)?)])?;
/// assert_eq!(outputs["digit"].read(&cpu)?.as_array::<i64>()?[0], 1);
/// assert!(Input::try_from(&image.t()).is_err());
/// # Ok::<(), tenstow::Error>(())
/// ```
impl<'a, T: Element, S: Data<Elem = T>, D: Dimension> TryFrom<&'a ArrayBase<S, D>> for Input<'a> {
    type Error = Error;

    fn try_from(array: &'a ArrayBase<S, D>) -> Result<Self> {
        Self::try_from(&**array)
    }
}

/// Borrows an [`ArrayRef`] with no copy, for a function that takes any array. It is an error unless the array is
/// row-major and dense.
impl<'a, T: Element, D: Dimension> TryFrom<&'a ArrayRef<T, D>> for Input<'a> {
    type Error = Error;

    fn try_from(array: &'a ArrayRef<T, D>) -> Result<Self> {
        let values = array.as_slice().ok_or_else(|| {
            error!(
                InvalidInput,
                "an array of shape {} with strides {:?} is not in standard layout, so it cannot be borrowed; \
                 copy it with as_standard_layout or SharedTensor::from_array",
                text::shape(array.shape()),
                array.strides()
            )
        })?;
        Ok(Self::from_slice(values, array.shape()))
    }
}

impl SharedTensor {
    /// A tensor at `place` that holds a copy of `array`, whatever its layout. It needs the `ndarray` feature.
    ///
    /// ```
    /// use tenstow::{Device, SharedTensor};
    ///
    /// let cpu = Device::cpu();
    /// let tensor = SharedTensor::from_array(&cpu, &ndarray::array![[1, 2, 3], [4, 5, 6]].t())?;
    /// assert_eq!(tensor.shape(), [3, 2]);
    /// assert_eq!(tensor.read(&cpu)?.as_slice::<i32>()?, [1, 4, 2, 5, 3, 6]);
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    pub fn from_array<'p, T: Element, D: Dimension>(
        place: impl Into<Place<'p>>,
        array: &ArrayRef<T, D>,
    ) -> Result<Self> {
        let mut tensor = Self::new(T::DTYPE, array.shape());
        // The memory is reserved first, so that a vast broadcast view is refused before it is spelt out.
        let guard = tensor.write_only(place)?;
        match array.as_slice() {
            Some(values) => guard.copy_from_slice(values)?,
            None => guard.copy_from_slice(&array.iter().copied().collect::<Vec<_>>())?,
        }
        Ok(tensor)
    }
}

impl<'a> ReadGuard<'a> {
    /// The elements as an array of the tensor's shape. It fails where [`as_slice`](Self::as_slice) does, and needs the
    /// `ndarray` feature.
    ///
    /// ```
    /// use tenstow::{Device, SharedTensor};
    ///
    /// let cpu = Device::cpu();
    /// let tensor = SharedTensor::from_slice(&cpu, &[1, 2, 3, 4, 5, 6], &[2, 3])?;
    /// assert_eq!(tensor.read(&cpu)?.as_array::<i32>()?[[1, 0]], 4);
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    pub fn as_array<T: Element>(&self) -> Result<ArrayViewD<'a, T>> {
        ArrayViewD::from_shape(self.shape, self.as_slice()?).map_err(|cause| unfit(self.shape, &cause))
    }
}

impl<'a> ReadWriteGuard<'a> {
    /// The elements as a mutable array of the tensor's shape. It fails where [`into_slice`](Self::into_slice) does, and
    /// needs the `ndarray` feature.
    ///
    /// ```
    /// use tenstow::{Device, SharedTensor};
    ///
    /// let cpu = Device::cpu();
    /// let mut tensor = SharedTensor::from_slice(&cpu, &[1, 2, 3, 4], &[2, 2])?;
    /// tensor.read_write(&cpu)?.into_array::<i32>()?.diag_mut().fill(0);
    /// assert_eq!(tensor.read(&cpu)?.as_slice::<i32>()?, [0, 2, 3, 0]);
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    pub fn into_array<T: Element>(self) -> Result<ArrayViewMutD<'a, T>> {
        ArrayViewMutD::from_shape(&self.shape[..], self.copy.into_slice()?).map_err(|cause| unfit(&self.shape, &cause))
    }
}

fn unfit(shape: &[usize], cause: &ShapeError) -> Error {
    error!(InvalidInput, "an array cannot have the shape {}: {cause}", text::shape(shape))
}

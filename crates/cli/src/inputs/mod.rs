//! Gathers a command's inputs from its files and flags. All but the smallest stay in their files until they have a place.

mod conversion;
mod mismatch;
mod placement;
mod strings;

use std::ffi::OsStr;
use std::path::Path;

use clap_lex::OsStrExt;
use tenstow::{DType, Device, Input, Model, Plan, Result, SharedTensor, TensorInfo};
use tenstow_core::{Scalar, WithContext, byte_size, error, text};

use crate::arguments::InputFiles;
use crate::files::{self, Array, Data};

/// An array of up to this many elements is read at once, since a size or a branch may follow from its values. A program
/// takes at most 64 from one tensor.
const MAX_HELD_ELEMENTS: usize = 256;

/// All that a run may be given: the model's inputs, and then the initializers that can be overridden.
fn accepted(model: &Model) -> Vec<TensorInfo> {
    [model.inputs(), model.overridable_initializers()].concat()
}

/// Finds the arrays in the given files, gives them the model's names, and checks their types and shapes.
pub fn open(files: &InputFiles, model: &Model) -> Result<Vec<Array>> {
    let (wanted, required) = (&accepted(model), model.inputs());
    let entries = files.bundle.as_deref().map(|path| files::open(path, files.singles.is_empty())).transpose()?;
    let mut arrays = entries.into_iter().flatten().map(|entry| entry.array).collect::<Result<Vec<_>>>()?;
    // Arrays that were saved without names are taken in the model's order.
    for (position, (array, info)) in arrays.iter_mut().zip(wanted).enumerate() {
        let is_numbered = array.name == format!("arr_{position}") && wanted.iter().all(|info| info.name != array.name);
        if array.name.is_empty() || is_numbered {
            array.name = info.name.clone();
        }
    }
    for (position, single) in files.singles.iter().enumerate() {
        let (name, path) = split_name(single, wanted, &required)?;
        arrays.push(open_one(&name, Path::new(path), position + 1 == files.singles.len())?);
    }
    let arrays = arrays.into_iter().map(|array| strings::encode(array, wanted, model)).collect::<Result<Vec<_>>>()?;
    mismatch::check(&arrays, wanted)?;
    arrays.into_iter().map(|array| hold_if_small(array, wanted)).collect()
}

/// Reads a small array, in the type of its input.
fn hold_if_small(array: Array, wanted: &[TensorInfo]) -> Result<Array> {
    let is_small = byte_size(array.dtype, &array.shape)? <= MAX_HELD_ELEMENTS * array.dtype.size();
    let Some(info) = wanted.iter().find(|info| is_small && info.name == array.name) else { return Ok(array) };
    let shape = array.shape.clone();
    Ok(Array::new(info.name.clone(), info.dtype, shape, Data::Held(placement::into_bytes(array, info.dtype)?)))
}

/// Splits `NAME=FILE`. Names and paths may both hold `=`, so the model's input names decide where the name ends. A
/// model's only input needs no name.
fn split_name<'a>(text: &'a OsStr, wanted: &[TensorInfo], required: &[TensorInfo]) -> Result<(String, &'a OsStr)> {
    let known =
        wanted.iter().filter_map(|info| Some((info.name.clone(), text.strip_prefix(&info.name)?.strip_prefix("=")?)));
    let unknown = text.split_once("=").map(|(name, path)| (name.to_string_lossy().into(), path));
    let only = if let [info] = required { Some((info.name.clone(), text)) } else { None };
    let other = if Path::new(text).exists() { only.or(unknown) } else { unknown.or(only) };
    let split = known.max_by_key(|(name, _)| name.len()).or(other);
    split.ok_or_else(|| error!(InvalidInput, "expected NAME=FILE after -i, but got '{}'", text.display()))
}

/// Finds the only array in a file, or else the array called `name`.
fn open_one(name: &str, path: &Path, is_last: bool) -> Result<Array> {
    let mut entries = files::open(path, is_last)?;
    match entries.iter().position(|entry| entries.len() == 1 || entry.name == name) {
        Some(position) => Ok(Array { name: name.into(), ..entries.swap_remove(position).array? }),
        None => {
            let names = text::shape(entries.iter().map(|entry| format!("'{}'", entry.name)));
            Err(error!(
                InvalidInput,
                "{}: expected one array or one called '{name}', but it has {names}",
                path.display()
            ))
        }
    }
}

/// Adds an array of ones for each of `shapes`, and for each input that has a fixed shape and no array yet. The value 1
/// is valid as a token, a position and a mask.
pub fn make_up(arrays: &mut Vec<Array>, shapes: &[(String, Vec<usize>)], model: &Model) -> Result<()> {
    let wanted = &accepted(model);
    let is_given = |name: &String| {
        arrays.iter().any(|array| array.name == *name) || shapes.iter().any(|(shaped, _)| shaped == name)
    };
    let absent = model.inputs().into_iter().filter(|info| info.has_rank && !is_given(&info.name));
    let fixed: Vec<_> = absent
        .filter_map(|info| Some((info.name.clone(), info.shape.iter().copied().collect::<Option<_>>()?)))
        .collect();
    for (name, shape) in shapes.iter().cloned().chain(fixed) {
        let dtype = wanted.iter().find(|info| info.name == name).map_or(DType::F32, |info| info.dtype);
        let mut one = Vec::new();
        Scalar::Int(1).write(dtype, &mut one);
        arrays.push(hold_if_small(Array::new(name, dtype, shape, Data::Repeated(one)), wanted)?);
    }
    Ok(())
}

/// The plan for these arrays, whose values may decide a size or a branch, and for inputs of which only `shapes` are known.
/// With `bounds` it goes on past the sizes that depend on data.
pub fn plan(
    model: &Model,
    arrays: &[Array],
    shapes: &[(String, Vec<usize>)],
    bounds: Option<&[(&str, i64)]>,
) -> Result<Plan> {
    let mut inputs: Vec<_> = shapes.iter().map(|(name, shape)| (&name[..], Input::placeholder(shape))).collect();
    for Array { name, dtype, shape, data, .. } in arrays {
        let input = match data {
            Data::Held(bytes) => Input::from_bytes(*dtype, bytes, shape).context(|| format!("input '{name}'"))?,
            _ => Input::placeholder(shape),
        };
        inputs.push((name, input));
    }
    bounds.map_or_else(|| model.plan_for(&inputs), |bounds| model.plan_assuming(&inputs, bounds))
}

/// Reads the arrays into tensors on the CPU `host`. They are allocated in the model's order, as they are in a plan.
pub fn read(model: &Model, mut arrays: Vec<Array>, host: &Device) -> Result<Vec<(String, SharedTensor)>> {
    let wanted = accepted(model);
    let position = |array: &Array| wanted.iter().position(|info| info.name == array.name);
    arrays.sort_by_cached_key(position);
    // A run would refuse any other names too, but only once all the arrays had been read.
    if !arrays.iter().map(position).eq((0..model.inputs().len()).map(Some)) {
        plan(model, &arrays, &[], None)?;
    }
    let tensor = |array: Array| {
        let dtype = position(&array).map_or(array.dtype, |position| wanted[position].dtype);
        Ok((array.name.clone(), placement::into_tensor(array, dtype, host)?))
    };
    arrays.into_iter().map(tensor).collect()
}

//! Gathers a command's inputs from its files and flags.

mod conversion;
mod mismatch;

use std::ffi::OsStr;
use std::path::Path;

use clap_lex::OsStrExt;
use tenstow::{DType, Device, Input, Model, Plan, Result, SharedTensor, TensorInfo};
use tenstow_core::{Scalar, WithContext, byte_size, error, text};

use crate::arguments::InputFiles;
use crate::files::{self, Array};
use crate::out_of_memory;

/// Reads the arrays in the given files, and gives them the model's names and, where a plain conversion can, its types.
pub fn read(files: &InputFiles, wanted: &[TensorInfo]) -> Result<Vec<Array>> {
    let mut arrays = files.bundle.as_deref().map(files::read).transpose()?.unwrap_or_default();
    // Arrays that were saved without names are taken in the model's order.
    for (position, (array, info)) in arrays.iter_mut().zip(wanted).enumerate() {
        let is_numbered = array.name == format!("arr_{position}") && wanted.iter().all(|info| info.name != array.name);
        if array.name.is_empty() || is_numbered {
            array.name = info.name.clone();
        }
    }
    for single in &files.singles {
        let (name, path) = split_name(single, wanted)?;
        arrays.push(read_one(&name, Path::new(path))?);
    }
    mismatch::check(&arrays, wanted)?;
    for array in &mut arrays {
        if let Some(info) = wanted.iter().find(|info| info.name == array.name) {
            out_of_memory::blame(format_args!("input '{}'", info.name), || conversion::convert(array, info.dtype))?;
        }
    }
    Ok(arrays)
}

/// Splits `NAME=FILE`. Names and paths may both hold `=`, so the model's input names decide where the name ends. A
/// model's only input needs no name.
fn split_name<'a>(text: &'a OsStr, wanted: &[TensorInfo]) -> Result<(String, &'a OsStr)> {
    let known =
        wanted.iter().filter_map(|info| Some((info.name.clone(), text.strip_prefix(&info.name)?.strip_prefix("=")?)));
    let unknown = text.split_once("=").map(|(name, path)| (name.to_string_lossy().into(), path));
    let only = if let [info] = wanted { Some((info.name.clone(), text)) } else { None };
    let other = if Path::new(text).exists() { only.or(unknown) } else { unknown.or(only) };
    let split = known.max_by_key(|(name, _)| name.len()).or(other);
    split.ok_or_else(|| error!(InvalidInput, "expected NAME=FILE after -i, but got '{}'", text.display()))
}

/// Reads the only array in a file, or else the array called `name`.
fn read_one(name: &str, path: &Path) -> Result<Array> {
    let mut arrays = files::read(path)?;
    match arrays.iter().position(|array| arrays.len() == 1 || array.name == name) {
        Some(position) => Ok(Array { name: name.into(), ..arrays.swap_remove(position) }),
        None => {
            let names = text::shape(arrays.iter().map(|array| format!("'{}'", array.name)));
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
pub fn make_up(arrays: &mut Vec<Array>, shapes: &[(String, Vec<usize>)], wanted: &[TensorInfo]) -> Result<()> {
    let is_given = |name: &String| {
        arrays.iter().any(|array| array.name == *name) || shapes.iter().any(|(shaped, _)| shaped == name)
    };
    let absent = wanted.iter().filter(|info| !is_given(&info.name));
    let fixed: Vec<_> = absent
        .filter_map(|info| Some((info.name.clone(), info.shape.iter().copied().collect::<Option<_>>()?)))
        .collect();
    for (name, shape) in shapes.iter().cloned().chain(fixed) {
        let dtype = wanted.iter().find(|info| info.name == name).map_or(DType::F32, |info| info.dtype);
        let (mut one, size) = (Vec::new(), byte_size(dtype, &shape)?);
        Scalar::Int(1).write(dtype, &mut one);
        let bytes = out_of_memory::blame(format_args!("input '{name}'"), || one.repeat(size / dtype.size()));
        arrays.push(Array { name, dtype, shape, bytes });
    }
    Ok(())
}

/// The plan for these arrays, whose values may decide a size or a branch, and for inputs of which only `shapes` are known.
pub fn plan(model: &Model, arrays: &[Array], shapes: &[(String, Vec<usize>)]) -> Result<Plan> {
    let mut inputs: Vec<_> = shapes.iter().map(|(name, shape)| (&name[..], Input::placeholder(shape))).collect();
    for Array { name, dtype, shape, bytes } in arrays {
        inputs.push((name, Input::from_bytes(*dtype, bytes, shape).context(|| format!("input '{name}'"))?));
    }
    model.plan_for(&inputs)
}

/// Copies the arrays into tensors on `device`.
pub fn upload(arrays: Vec<Array>, device: &Device) -> Result<Vec<(String, SharedTensor)>> {
    let tensor = |Array { name, dtype, shape, bytes }| {
        let mut tensor = SharedTensor::new(dtype, &shape);
        tensor
            .write_only(device)
            .and_then(|guard| guard.copy_from_bytes(&bytes))
            .context(|| format!("input '{name}'"))?;
        Ok((name, tensor))
    };
    arrays.into_iter().map(tensor).collect()
}

//! Refuses arrays that the model's inputs rule out. With all of them at hand, it can say what was probably meant.

use tenstow::TensorInfo;
use tenstow_core::{Result, error, text};

use super::conversion;
use crate::files::Array;
use crate::report::signature;

fn has_shape(info: &TensorInfo, shape: &[usize]) -> bool {
    let allows = |(wanted, size): (&Option<usize>, &usize)| wanted.is_none_or(|wanted| wanted == *size);
    !info.has_rank || info.shape.len() == shape.len() && info.shape.iter().zip(shape).all(allows)
}

fn fits(info: &TensorInfo, array: &Array) -> bool {
    has_shape(info, &array.shape) && conversion::is_possible(array.dtype, info.dtype)
}

/// Fails with a list of every array that does not fit its input. Unknown and missing names are left to the run.
pub fn check(arrays: &[Array], wanted: &[TensorInfo]) -> Result<()> {
    let pairs = arrays.iter().filter_map(|array| Some((wanted.iter().find(|info| info.name == array.name)?, array)));
    let pairs: Vec<_> = pairs.collect();
    let complaint = |&(info, array): &(&TensorInfo, &Array)| {
        let is_swapped = |(other, its_array): &&(&TensorInfo, &Array)| fits(other, array) && fits(info, its_array);
        let guess = match pairs.iter().find(is_swapped) {
            Some((other, _)) => Some(format!("are '{}' and '{}' swapped?", info.name, other.name)),
            None => guess(info, &array.shape).map(String::from),
        };
        let (given, guess) = (text::shape(&array.shape), guess.map(|guess| format!("; {guess}")).unwrap_or_default());
        format!("input '{}' must be {}, but it is {} {given}{guess}", info.name, signature(info), array.dtype)
    };
    let mut complaints = pairs.iter().filter(|(info, array)| !fits(info, array)).map(complaint);
    complaints.next().map_or(Ok(()), |first| Err(error!(InvalidInput, "{first}").with_lines(complaints)))
}

fn guess(info: &TensorInfo, shape: &[usize]) -> Option<&'static str> {
    let with_channels = |rotate: fn(&mut [usize], usize)| {
        let mut moved = shape.to_vec();
        moved.len() > 2 && {
            rotate(&mut moved[1..], 1);
            has_shape(info, &moved)
        }
    };
    match () {
        _ if has_shape(info, shape) => Some("scale and convert it as the model expects"),
        _ if with_channels(<[_]>::rotate_right) => Some("its channels seem to come last, and must come first (NCHW)"),
        _ if with_channels(<[_]>::rotate_left) => Some("its channels seem to come first, and must come last (NHWC)"),
        _ if has_shape(info, &[&[1], shape].concat()) => Some("it seems to lack the axis of the batch"),
        _ => None,
    }
}

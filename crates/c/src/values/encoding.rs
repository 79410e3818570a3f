//! The strings, maps and sequences for which a model's numbers stand.

use std::collections::HashMap;
use std::sync::Arc;

use tenstow::{DType, Encoding, Model, TensorInfo};

use super::tensor::Tensor;
use super::types::{Element, MapType, SequenceType, TensorType, Type};
use super::value::{Collection, Value};
use crate::status::{Result, c_string, item_at};

/// The type that a model declares for an input or an output. `fixed` gives the size of a named axis, if it has been fixed.
pub fn declared_type(info: &TensorInfo, fixed: impl Fn(&str) -> Option<i64>) -> Type {
    let tensor = |element: Element| {
        let size = |(size, name): (&Option<usize>, &String)| size.map(|size| size as i64).or_else(|| fixed(name));
        let sizes: Vec<_> = info.shape.iter().zip(&info.axis_names).map(size).collect();
        let name = |(size, name): (&Option<i64>, &String)| c_string(if size.is_some() { "" } else { name });
        Type::Tensor(TensorType {
            element: element.code(),
            axis_names: sizes.iter().zip(&info.axis_names).map(name).collect(),
            sizes: sizes.iter().map(|size| size.unwrap_or(-1)).collect(),
            has_rank: info.has_rank,
        })
    };
    match &info.encoding {
        Some(Encoding::Strings) => tensor(Element::String),
        Some(Encoding::IntegerMaps(_)) => sequence_of(map_type(Element::Number(DType::I64), info.dtype)),
        Some(Encoding::StringMaps(_)) => sequence_of(map_type(Element::String, info.dtype)),
        Some(Encoding::Sequence(_)) => sequence_of(any_tensor(info.dtype)),
        _ => tensor(Element::Number(info.dtype)),
    }
}

fn any_tensor(dtype: DType) -> Type {
    Type::Tensor(TensorType::without_rank(Element::Number(dtype).code()))
}

fn map_type(key: Element, value: DType) -> Type {
    Type::Map(MapType { key: key.code(), value: Box::new(any_tensor(value)) })
}

fn sequence_of(item: Type) -> Type {
    Type::Sequence(SequenceType { item: Box::new(item) })
}

/// The positions of the strings that a model mentions.
pub struct StringPositions(HashMap<Vec<u8>, i64>);

impl StringPositions {
    pub fn of(model: &Model) -> Self {
        Self(model.strings().iter().map(|string| string.as_bytes().into()).zip(0..).collect())
    }

    /// The position of each string of `tensor`, or -1 for one that the model does not know.
    pub fn encode(&self, tensor: &Tensor) -> Result<Vec<i64>> {
        tensor.with_strings(|strings| Ok(strings.iter().map(|string| *self.0.get(string).unwrap_or(&-1)).collect()))
    }
}

/// The value for which the `numbers` of one of `model`'s outputs stand.
pub fn decode(numbers: Tensor, encoding: &Encoding, model: &Model) -> Result<Value> {
    match encoding {
        Encoding::Strings => {
            let string = |&position| item_at(model.strings(), i64::from_ne_bytes(position) as usize, "string");
            let memory = numbers.memory()?;
            let strings = memory.bytes().as_chunks().0.iter().map(|position| Ok(string(position)?.clone().into()));
            Ok(Tensor::of_strings(numbers.shape, strings.collect::<Result<_>>()?).into())
        }
        Encoding::IntegerMaps(keys) => maps(numbers, keys, Element::Number(DType::I64), |keys| {
            let bytes: Vec<_> = keys.iter().flat_map(|key| key.to_ne_bytes()).collect();
            Tensor::copy_of(DType::I64, vec![keys.len()], &bytes)
        }),
        Encoding::StringMaps(keys) => maps(numbers, keys, Element::String, |keys| {
            Ok(Tensor::of_strings(vec![keys.len()], keys.iter().map(|key| key.clone().into()).collect()))
        }),
        Encoding::Sequence(sizes) => sequence(numbers, sizes),
        _ => Ok(numbers.into()),
    }
}

/// A map for each of the `rows`, sorted by key as ONNX Runtime's are.
fn maps<K: Ord + Clone + Send + Sync + 'static>(
    rows: Tensor,
    keys: &[K],
    key: Element,
    key_tensor: fn(&[K]) -> Result<Tensor>,
) -> Result<Value> {
    let (dtype, memory, width) = (rows.dtype()?, rows.memory()?, keys.len());
    // Of keys that repeat, the last counts.
    let sorted: std::collections::BTreeMap<_, _> = keys.iter().cloned().zip(0..).collect();
    let sorted: Arc<(Vec<K>, Vec<usize>)> = Arc::new(sorted.into_iter().unzip());
    let map = move |row: usize| {
        let (sorted, memory) = (Arc::clone(&sorted), Arc::clone(&memory));
        let part = move |part: usize| {
            let (keys, columns) = &*sorted;
            let element = |column: &usize| &memory.bytes()[(row * width + column) * dtype.size()..][..dtype.size()];
            let values = || columns.iter().flat_map(element).copied().collect::<Vec<_>>();
            Ok(if part == 0 { key_tensor(keys) } else { Tensor::copy_of(dtype, vec![keys.len()], &values()) }?.into())
        };
        Ok(Collection { declared: map_type(key, dtype), len: 2, item: Arc::new(part) }.into())
    };
    let len = rows.shape.iter().rev().skip(1).product();
    Ok(Collection { declared: sequence_of(map_type(key, dtype)), len, item: Arc::new(map) }.into())
}

/// The tensors that lie side by side along the last axis of `whole`.
fn sequence(whole: Tensor, sizes: &[usize]) -> Result<Value> {
    let (dtype, memory) = (whole.dtype()?, whole.memory()?);
    let parts = sizes.iter().scan(0, |end, &size| Some((std::mem::replace(end, *end + size), size)));
    let (parts, row_bytes): (Vec<_>, _) = (parts.collect(), sizes.iter().sum::<usize>() * dtype.size());
    let item = move |index: usize| {
        let ((start, size), mut shape) = (parts[index], whole.shape.clone());
        shape.last_mut().into_iter().for_each(|last| *last = size);
        let rows = memory.bytes().chunks_exact(row_bytes.max(1));
        let bytes = rows.map(|row| &row[start * dtype.size()..][..size * dtype.size()]).collect::<Vec<_>>().concat();
        Ok(Tensor::copy_of(dtype, shape, &bytes)?.into())
    };
    Ok(Collection { declared: sequence_of(any_tensor(dtype)), len: sizes.len(), item: Arc::new(item) }.into())
}

//! How tensors of numbers stand for a model's strings, maps and sequences.

/// What the numbers of an input or an output stand for, where the model declares something other than a tensor of numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Encoding {
    /// A tensor of strings. Each `int64` is a position in the model's `strings()`. An input has -1 for any other string.
    Strings,
    /// A map for each row of a matrix, from these keys to the row's elements, as ONNX's `ZipMap` makes.
    IntegerMaps(Vec<i64>),
    /// The same with strings as the keys.
    StringMaps(Vec<String>),
    /// A sequence of tensors, which lie side by side along the last axis and have these sizes there.
    Sequence(Vec<usize>),
}

//! The strings of a model. The graph holds each as its position in one table, which is an `int64`.

use std::collections::HashMap;

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::{DType, Result, Scalar, byte_size, ensure, error, text};

use super::proto::{self, Attribute};

/// ONNX's `TensorProto.DataType` of strings.
pub(crate) const STRING: i32 = 8;

/// What an encoder gives for an unknown key, unless its node says otherwise.
pub(crate) const DEFAULT_STRING: &[u8] = b"_Unused";

/// Each string that a model has as data. Its position does not depend on which nodes are lowered.
#[derive(Default)]
pub(crate) struct StringTable(HashMap<Vec<u8>, usize>);

impl StringTable {
    pub fn of(graph: &proto::Graph) -> Self {
        let (mut table, mut graphs) = (Self::default(), vec![graph]);
        while let Some(graph) = graphs.pop() {
            graph.initializer.iter().flat_map(|tensor| &tensor.string_data).for_each(|string| table.add(string));
            for node in &graph.node {
                graphs.extend(node.subgraphs());
                node.attribute.iter().flat_map(|attribute| data_of(attribute)).for_each(|string| table.add(string));
                if !table.0.is_empty() && matches!(&node.op_type[..], "CategoryMapper" | "LabelEncoder") {
                    table.add(DEFAULT_STRING);
                }
            }
        }
        table
    }

    fn add(&mut self, string: &[u8]) {
        let next = self.0.len();
        self.0.entry(string.to_vec()).or_insert(next);
    }

    pub fn position(&self, string: &[u8]) -> Result<i64> {
        let position = self.0.get(string).map(|&position| position as i64);
        position
            .ok_or_else(|| error!(Unsupported, "the string '{}' is not in the model", String::from_utf8_lossy(string)))
    }

    /// The positions of `strings`, as a constant of `shape`.
    pub fn constant(&self, graph: &mut Builder<'_>, shape: &[usize], strings: &[Vec<u8>]) -> Result<Tensor> {
        let count = strings.len();
        ensure!(
            byte_size(DType::U8, shape)? == count,
            InvalidModel,
            "{count} strings do not fill {}",
            text::shape(shape)
        );
        let positions = strings.iter().map(|string| self.position(string).map(Scalar::from));
        graph.literal(DType::I64, shape, positions.collect::<Result<Vec<_>>>()?)
    }

    /// The strings in the order of their positions.
    pub fn to_vec(&self) -> Vec<String> {
        let mut strings = vec![String::new(); self.0.len()];
        self.0.iter().for_each(|(string, &position)| strings[position] = String::from_utf8_lossy(string).into_owned());
        strings
    }
}

/// The strings that `attribute` holds as data. ONNX names those after their type, unlike settings such as modes.
pub(crate) fn data_of(attribute: &Attribute) -> &[Vec<u8>] {
    match &attribute.t {
        Some(tensor) => &tensor.string_data,
        None if attribute.name.ends_with("_strings") => &attribute.strings,
        None if attribute.name.ends_with("_string") => std::slice::from_ref(&attribute.s),
        None => &[],
    }
}

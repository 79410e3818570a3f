//! Follows strings from node to node. Lowerings see them as `int64` positions in the model's table of strings, so strings
//! can be moved, compared and looked up, but not made or taken apart.

use tenstow_core::{Result, bail, ensure};

use super::item::{Item, Strings};
use crate::file::proto;
use crate::file::strings::{STRING, data_of};

/// Which of a node's outputs are strings.
#[derive(Clone, Copy)]
pub(crate) struct StringOutputs {
    /// How many of the first outputs are.
    count: usize,
    are_given: bool,
}

impl StringOutputs {
    /// Refuses a node that has strings where its operator needs numbers, or the reverse.
    pub fn of(node: &proto::Node, inputs: &[Item]) -> Result<Self> {
        let input =
            |index: usize| if let Some(Item::Strings(strings)) = inputs.get(index) { Some(strings) } else { None };
        let has = |name: &str| node.find(name).is_some_and(|attribute| !data_of(attribute).is_empty());
        let is_tensor =
            |name: &str| node.find(name).and_then(|value| value.t.as_ref()).is_some_and(|t| t.data_type == STRING);
        let (first, all) = (input(0).is_some(), 0..inputs.len());
        let any = all.clone().any(|index| input(index).is_some());
        // The inputs that must be strings if `takes` holds, and whether the result is strings.
        let (data, takes, gives) = match &node.op_type[..] {
            "Identity" => return Ok(Self { count: 0, are_given: false }),
            "Constant" | "ConstantOfShape" => {
                (0..0, false, is_tensor("value") || node.find("value_string").or(node.find("value_strings")).is_some())
            }
            "Cast" => {
                let gives = node.find("to").is_some_and(|to| to.i == STRING.into());
                ensure!(first == gives, Unsupported, "a cast from a number to a string or back is not supported");
                (0..1, first, gives)
            }
            "ArrayFeatureExtractor"
            | "Compress"
            | "Expand"
            | "Flatten"
            | "Gather"
            | "GatherElements"
            | "GatherND"
            | "Reshape"
            | "Slice"
            | "Split"
            | "Squeeze"
            | "Tile"
            | "Transpose"
            | "Unsqueeze" => (0..1, first, first),
            "Concat" => (all.clone(), any, any),
            "Where" => (1..3, any, any),
            "Equal" => {
                let are_given = [0, 1].map(|index| input(index).is_some_and(|strings| strings.are_given));
                ensure!(
                    are_given != [true; 2],
                    Unsupported,
                    "an input's strings can be compared only with the model's own"
                );
                (0..2, any, false)
            }
            "Shape" | "Size" => (0..1, first, false),
            "LinearClassifier" | "SVMClassifier" | "TreeEnsembleClassifier" => {
                (0..0, false, has("classlabels_strings"))
            }
            "OneHotEncoder" => (0..1, has("cats_strings"), false),
            "LabelEncoder" if node.find("classes_strings").is_none() => (
                0..1,
                has("keys_strings") || is_tensor("keys_tensor"),
                has("values_strings") || is_tensor("values_tensor"),
            ),
            "CategoryMapper" | "LabelEncoder" => (0..1, first, !first),
            _ => (0..0, false, false),
        };
        for index in all.clone() {
            match (&inputs[index], takes && data.contains(&index)) {
                (Item::Maps(..), _) => bail!(Unsupported, "the maps of a ZipMap can only be an output of the model"),
                (Item::Strings(_), false) => bail!(Unsupported, "its input {index} cannot be strings"),
                (Item::Strings(_), true) | (_, false) => {}
                (_, true) => bail!(InvalidModel, "its input {index} must be strings"),
            }
        }
        let is_encoder = matches!(&node.op_type[..], "CategoryMapper" | "LabelEncoder");
        let count = if gives && node.op_type == "Split" { node.output.len() } else { gives.into() };
        Ok(Self { count, are_given: !is_encoder && all.filter_map(input).any(|strings| strings.are_given) })
    }

    /// Whether the node casts strings to strings, which changes nothing.
    pub fn is_cast(self, node: &proto::Node) -> bool {
        self.count > 0 && node.op_type == "Cast"
    }

    /// Marks those of the node's `results` that are strings.
    pub fn mark(self, mut results: Vec<Item>) -> Vec<Item> {
        for result in results.iter_mut().take(self.count) {
            if let Item::Value(positions) = result {
                *result = Item::Strings(Strings { positions: positions.clone(), are_given: self.are_given });
            }
        }
        results
    }
}

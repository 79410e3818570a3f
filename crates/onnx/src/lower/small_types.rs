//! Follows [small types](SmallType) from node to node. Lowerings see such tensors as `int8` or `uint8`.

use tenstow_core::{Result, bail};

use super::item::Item;
use crate::file::proto;
use crate::file::tensors::SmallType;

/// The true types of a node's tensors, where those are small ones.
#[derive(Clone, Copy)]
pub(crate) struct SmallTypes {
    pub first_input: Option<SmallType>,
    pub output: Option<SmallType>,
}

impl SmallTypes {
    /// Refuses a node whose operator does not take the types of its `inputs`.
    pub fn of(node: &proto::Node, inputs: &[Item]) -> Result<Self> {
        let input = |index: usize| if let Some(Item::Small(_, kind)) = inputs.get(index) { Some(*kind) } else { None };
        let asked = |name: &str| SmallType::of(node.find(name)?.i);
        let (taken, output): (&[usize], _) = match &node.op_type[..] {
            "Constant" | "ConstantOfShape" => {
                (&[], node.find("value").and_then(|value| SmallType::of(value.t.as_ref()?.data_type.into())))
            }
            "Cast" => (&[0], asked("to")),
            "CastLike" => (&[0, 1], input(1)),
            "QuantizeLinear" => (&[2], input(2).or(asked("output_dtype"))),
            "DequantizeLinear" => (&[0, 2], None),
            "GatherBlockQuantized" => (&[0, 3], None),
            "Shape" | "Size" => (&[0], None),
            "Flatten" | "Identity" | "Reshape" | "Squeeze" | "Transpose" | "Unsqueeze" => (&[0], input(0)),
            "Pad" => (&[0, 2], input(0)),
            _ => (&[], None),
        };
        let mut others = (0..inputs.len()).filter(|index| !taken.contains(index));
        if let Some((index, kind)) = others.find_map(|index| Some((index, input(index)?))) {
            bail!(Unsupported, "its input {index} cannot be {kind}");
        }
        Ok(Self { first_input: input(0), output })
    }
}

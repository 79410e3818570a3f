//! Rewrites the nodes of opsets 1 to 6 as the lowerings know them, which is from opset 7 on.

use tenstow_core::{Result, WithContext, ensure, error};

use crate::file::proto::{Attribute, Graph, Node};
use crate::file::tensors::{BOOL, INT64, code_of};

/// The first opset whose nodes need no rewriting.
const MODERN: i64 = 7;

/// Rewrites `graph` and its subgraphs, if `opset` is an old one.
pub(crate) fn upgrade(graph: &mut Graph, opset: i64) -> Result<()> {
    if opset < MODERN { Rewriter { opset, values: 0 }.graph(graph) } else { Ok(()) }
}

struct Rewriter {
    opset: i64,
    /// How many values have been added, which keeps their names apart.
    values: usize,
}

/// The nodes that are added for one old node.
struct Added<'a> {
    nodes: &'a mut Vec<Node>,
    values: &'a mut usize,
    /// The old node's name, which messages about the new ones give.
    name: String,
}

fn int(name: &str, i: i64) -> Attribute {
    Attribute { name: name.into(), i, ..Attribute::default() }
}

fn ints(name: &str, ints: Vec<i64>) -> Attribute {
    Attribute { name: name.into(), ints, ..Attribute::default() }
}

fn float(name: &str, f: f32) -> Attribute {
    Attribute { name: name.into(), f, ..Attribute::default() }
}

/// Removes the attribute `name` from `node`, and returns it.
fn take(node: &mut Node, name: &str) -> Option<Attribute> {
    let position = node.attribute.iter().position(|attribute| attribute.name == name)?;
    Some(std::mem::take(&mut *node.attribute.remove(position)))
}

/// Gives `node` the attribute, unless it has one of that name.
fn set_default(node: &mut Node, attribute: Attribute) {
    if node.find(&attribute.name).is_none() {
        node.attribute.push(attribute.into());
    }
}

impl Rewriter {
    fn graph(&mut self, graph: &mut Graph) -> Result<()> {
        for mut node in std::mem::take(&mut graph.node) {
            for inner in node.attribute.iter_mut().filter_map(|attribute| attribute.g.as_deref_mut()) {
                self.graph(inner)?;
            }
            if matches!(&node.domain[..], "" | "ai.onnx") {
                let mut added = Added { nodes: &mut graph.node, values: &mut self.values, name: node.name.clone() };
                rewrite(&mut node, self.opset, &mut added).context(|| node.label())?;
            }
            graph.node.push(node);
        }
        Ok(())
    }
}

impl Added<'_> {
    fn new_value(&mut self) -> String {
        *self.values += 1;
        format!("{}#{}", self.name, self.values)
    }

    /// Adds a node, and returns the name of its output.
    fn node(&mut self, op_type: &str, inputs: &[&str], attribute: Option<Attribute>) -> String {
        let output = self.new_value();
        self.nodes.push(Node {
            input: inputs.iter().map(|&input| input.into()).collect(),
            output: vec![output.clone()],
            name: self.name.clone(),
            op_type: op_type.into(),
            attribute: attribute.into_iter().map(Into::into).collect(),
            ..Node::default()
        });
        output
    }

    fn vector(&mut self, values: Vec<i64>) -> String {
        self.node("Constant", &[], Some(ints("value_ints", values)))
    }

    fn cast(&mut self, value: &str, code: i64) -> String {
        self.node("Cast", &[value], Some(int("to", code)))
    }
}

fn rewrite(node: &mut Node, opset: i64, added: &mut Added<'_>) -> Result<()> {
    take(node, "consumed_inputs");
    let is_training = take(node, "is_test").is_some_and(|flag| flag.i == 0);
    if take(node, "broadcast").is_some_and(|flag| flag.i != 0)
        && let Some(axis) = take(node, "axis").filter(|axis| axis.i >= 0)
    {
        return broadcast_from_axis(node, axis.i, added);
    }
    match (&node.op_type[..], opset) {
        ("BatchNormalization", _) if is_training && node.output.len() > 1 => set_default(node, int("training_mode", 1)),
        ("Cast", ..6) => {
            if let Some(to) = node.attribute.iter_mut().find(|to| to.name == "to" && !to.s.is_empty()) {
                let name = String::from_utf8_lossy(&to.s);
                to.i = code_of(&name).ok_or_else(|| error!(InvalidModel, "there is no element type '{name}'"))?;
            }
        }
        ("Concat", ..4) => set_default(node, int("axis", 1)),
        ("Dropout", _) if is_training => {
            let ratio = float("value_float", take(node, "ratio").map_or(0.5, |ratio| ratio.f));
            let yes = added.vector(vec![1]);
            node.input.extend([added.node("Constant", &[], Some(ratio)), added.cast(&yes, BOOL)]);
        }
        ("GlobalLpPool" | "LpPool", 1) => {
            if let Some(order) = node.attribute.iter_mut().find(|order| order.name == "p" && order.f != 0.0) {
                ensure!(order.f.fract() == 0.0, Unsupported, "its p must be a whole number, not {}", order.f);
                order.i = order.f as i64;
            }
        }
        ("Pad", 1) => {
            if let Some(paddings) = take(node, "paddings") {
                set_default(node, ints("pads", paddings.ints));
            }
        }
        ("Reshape", ..5) => {
            let shape = take(node, "shape").map(|shape| added.vector(shape.ints));
            node.input.extend(shape);
        }
        ("Selu", ..6) => {
            [float("alpha", 1.6732), float("gamma", 1.0507)].into_iter().for_each(|old| set_default(node, old))
        }
        ("Split", 1) if node.input.get(1).is_some_and(|sizes| !sizes.is_empty()) => {
            node.input[1] = added.cast(&node.input[1], INT64);
        }
        ("Tile", ..6) if node.input.len() == 3 => tile_one_axis(node, added),
        ("Upsample", _) => {
            if let [Some(height), Some(width)] = ["height_scale", "width_scale"].map(|name| take(node, name)) {
                let floats = vec![1.0, 1.0, height.f, width.f];
                set_default(node, Attribute { name: "scales".into(), floats, ..Attribute::default() });
            }
        }
        _ => {}
    }
    Ok(())
}

/// Lines the second operand up with the first from `axis` on. No rank is known yet, so both have their axes reversed,
/// which makes NumPy's rule line up their first axes. Those transposes are only views.
fn broadcast_from_axis(node: &mut Node, axis: i64, added: &mut Added<'_>) -> Result<()> {
    ensure!(node.input.len() == 2 && node.output.len() == 1, InvalidModel, "it needs two inputs and one output");
    ensure!(axis < tenstow_ir::bytecode::MAX_RANK as i64, InvalidModel, "no tensor has an axis {axis}");
    let shifted = added.node("Unsqueeze", &[&node.input[1]], Some(ints("axes", (0..axis).collect())));
    let [a, b] = [&node.input[0], &shifted].map(|operand| added.node("Transpose", &[operand], None));
    node.input = vec![added.node(&node.op_type, &[&a, &b], None)];
    node.op_type = "Transpose".into();
    Ok(())
}

/// Turns the inputs `tiles` and `axis` into a number of repeats for each axis.
fn tile_one_axis(node: &mut Node, added: &mut Added<'_>) {
    let one = added.vector(vec![1]);
    let rank = (0..2).fold(node.input[0].clone(), |x, _| added.node("Shape", &[&x], None));
    let ones = added.node("Expand", &[&one, &rank], None);
    let [tiles, axis] = [1, 2].map(|index| {
        let number = added.cast(&node.input[index], INT64);
        added.node("Reshape", &[&number, &one], None)
    });
    node.input.splice(1.., [added.node("ScatterElements", &[&ones, &axis, &tiles], None)]);
}

//! The walk over a graph and its subgraphs, which resolves names through nested scopes and lowers one node at a time.

use std::collections::HashMap;
use std::iter::repeat;
use std::rc::Rc;

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::{DType, ErrorKind, Result, WithContext, bail, ensure, error};
use tenstow_ir::dim::Dim;

use super::item::{Item, Strings};
use super::node::Node;
use super::operator::{FindOperator, Lowering, Operator};
use super::shape_values::{self, SizeTable, Value};
use super::small_types::SmallTypes;
use super::strings::StringOutputs;
use crate::file::strings::STRING;
use crate::file::tensors::{Origin, SmallType, only_inside};
use crate::file::{limits, proto, sparse};
use crate::prepare::toposort;

/// The result of lowering one node.
pub(crate) enum Outcome {
    /// The node's outputs.
    Results(Vec<Item>),
    /// The lowering has entered a subgraph, whose outputs will become the node's, or has [passed](Walk::pass) some nodes.
    Entered,
    /// The outputs of the innermost [`Walk::lower`], because the node's lowering took in all the nodes after it.
    Finished(Vec<Item>),
}

/// A graph or subgraph that is being lowered, with the names that it has defined so far.
#[derive(Clone)]
pub(crate) struct Scope<'m> {
    /// The graph's nodes, in topological order.
    nodes: Rc<[&'m proto::Node]>,
    /// How many of the nodes have been lowered.
    lowered: usize,
    items: HashMap<&'m str, Item>,
    outputs: &'m [proto::ValueInfo],
    /// The names that the graph's outputs get in the enclosing scope.
    results: &'m [String],
}

/// The state of the lowering of one model.
pub(crate) struct Walk<'m> {
    pub sizes: SizeTable,
    pub origin: &'m mut Origin,
    find_operator: FindOperator,
    /// The model's version of `ai.onnx`.
    pub opset: i64,
    /// The open scopes, outermost first.
    pub scopes: Vec<Scope<'m>>,
    /// The index of the scope whose outputs the innermost [`Walk::lower`] returns.
    pub base: usize,
    /// True while the error being returned is that the arms of an `If` differ in rank or in kind. An enclosing `If` can
    /// recover from that error.
    pub arms_differ: bool,
    /// How many nodes other than an `If` have duplicated the nodes that are being lowered.
    pub forks: usize,
    /// How many bodies of loops are open.
    pub loops: usize,
    /// How many more nodes may be lowered. Branches and loops are lowered again as their shapes become known, which
    /// could otherwise take exponential time.
    fuel: usize,
    /// The fuel that is kept for what a model cannot do without.
    reserve: usize,
}

impl<'m> Walk<'m> {
    /// Starts a walk over a model that has `nodes` nodes in all.
    pub fn new(origin: &'m mut Origin, find_operator: FindOperator, opset: i64, nodes: usize) -> Self {
        let fuel = 32 * nodes + (1 << 16);
        Self {
            sizes: SizeTable::default(),
            origin,
            find_operator,
            opset,
            scopes: Vec::new(),
            base: 0,
            arms_differ: false,
            forks: 0,
            loops: 0,
            reserve: fuel / 2,
            fuel,
        }
    }

    /// Opens a scope for `graph`, whose first inputs are `arguments` and whose outputs will get the names `results`.
    pub fn enter(
        &mut self,
        builder: &mut Builder<'_>,
        graph: &'m proto::Graph,
        arguments: impl IntoIterator<Item = (&'m str, Item)>,
        results: &'m [String],
    ) -> Result<()> {
        self.spend(1)?;
        let mut items = HashMap::new();
        let mut add = |name: &'m str, constant: Result<Item>| {
            let item = match constant.context(|| format!("tensor '{name}'")) {
                Err(error) if error.kind() == ErrorKind::Unsupported => Item::Unusable(error),
                constant => constant?,
            };
            items.insert(name, item);
            Ok(())
        };
        for tensor in &graph.initializer {
            let small = SmallType::of(tensor.data_type.into());
            let item = |constant| match tensor.data_type {
                STRING => Item::Strings(Strings { positions: Value::Tensor(constant), are_given: false }),
                _ => Item::typed(constant, small),
            };
            add(&tensor.name, self.origin.constant(builder, tensor).map(item))?;
        }
        for tensor in &graph.sparse_initializer {
            add(tensor.name(), sparse::constant(self.origin, builder, tensor).map(Item::from))?;
        }
        items.extend(arguments);
        let nodes = toposort::sorted(&graph.node)?.into();
        self.scopes.push(Scope { nodes, lowered: 0, items, outputs: &graph.output, results });
        Ok(())
    }

    /// Lowers the remaining nodes of the scopes from index `base` on, closes those scopes, and returns the outputs of
    /// scope `base`.
    pub fn lower(&mut self, builder: &mut Builder<'_>, base: usize) -> Result<Vec<Item>> {
        let outer = std::mem::replace(&mut self.base, base);
        let outputs = self.lower_scopes(builder);
        self.scopes.truncate(base);
        self.base = outer;
        outputs
    }

    /// Lowers `graph`, the body of a loop, with `arguments` as its inputs, and returns its outputs.
    pub fn apply(
        &mut self,
        builder: &mut Builder<'_>,
        graph: &'m proto::Graph,
        arguments: Vec<Item>,
    ) -> Result<Vec<Item>> {
        let weights = |info: &&proto::ValueInfo| graph.initializer.iter().any(|tensor| tensor.name == info.name);
        let (given, taken) = (arguments.len(), graph.input.len());
        let fits = given <= taken && graph.input[given..].iter().all(|info| weights(&info));
        ensure!(fits, InvalidModel, "its subgraph takes {taken} inputs, but gets {given}");
        self.enter(builder, graph, graph.input.iter().map(|info| &info.name[..]).zip(arguments), &[])?;
        self.loops += 1;
        let outputs = self.lower(builder, self.scopes.len() - 1);
        self.loops -= 1;
        // Tail duplication cannot cross the end of a loop's body, so no enclosing `If` can recover.
        self.arms_differ = false;
        outputs
    }

    fn lower_scopes(&mut self, builder: &mut Builder<'_>) -> Result<Vec<Item>> {
        loop {
            let scope = self.scopes.last_mut().expect("the base scope is open");
            let (names, items) = match scope.nodes.get(scope.lowered).copied() {
                Some(node) => {
                    scope.lowered += 1;
                    let label = node.label();
                    builder.set_name(&*label);
                    match self.lower_node(builder, node).context(|| &label)? {
                        Outcome::Results(items) => (&node.output[..], items),
                        Outcome::Entered => continue,
                        Outcome::Finished(items) => return Ok(items),
                    }
                }
                None => {
                    let (outputs, names) = (scope.outputs, scope.results);
                    let items = outputs.iter().map(|info| self.find(builder, &info.name)).collect::<Result<_>>()?;
                    self.scopes.pop();
                    if self.scopes.len() == self.base {
                        return Ok(items);
                    }
                    (names, items)
                }
            };
            self.define(names, items);
        }
    }

    /// Lowers the next `count` nodes, which have no subgraphs, without passing them. They follow a node that has given its
    /// `names` to `items`. Returns what the name `wanted` then stands for.
    pub fn look_ahead(
        &mut self,
        builder: &mut Builder<'_>,
        (names, items): (&'m [String], Vec<Item>),
        count: usize,
        wanted: &str,
    ) -> Result<Item> {
        let (scope, depth) = (self.scopes.last().expect("a scope is open"), self.scopes.len());
        let nodes = scope.remaining()[..count].to_vec();
        self.scopes.push(Scope { nodes: [].into(), lowered: 0, items: HashMap::new(), ..*scope });
        self.define(names, items);
        let lowered = nodes.into_iter().try_for_each(|node| {
            builder.set_name(node.label());
            let Outcome::Results(items) = self.lower_node(builder, node).context(|| node.label())? else {
                unreachable!("the node does not branch")
            };
            self.define(&node.output, items);
            Ok(())
        });
        let item = lowered.and_then(|()| self.find(builder, wanted));
        self.scopes.truncate(depth);
        item
    }

    /// Passes the next `count` nodes, of whose results only `name` is needed.
    pub fn pass(&mut self, count: usize, name: &'m String, items: Vec<Item>) {
        self.scopes.last_mut().expect("a scope is open").lowered += count;
        self.define(std::slice::from_ref(name), items);
    }

    /// Each number of nodes after `node`, up to `most` and short of any that branches, beyond which just one of their
    /// results and its own is read, with the name of that result.
    pub fn narrows(&self, node: &'m proto::Node, most: usize) -> Vec<(usize, &'m String)> {
        let scope = self.scopes.last().expect("a scope is open");
        let rest = scope.remaining();
        let reads = rest.iter().enumerate().flat_map(|(at, node)| toposort::needs(node).into_iter().zip(repeat(at)));
        let last_read: HashMap<_, _> =
            reads.chain(scope.outputs.iter().map(|info| (&info.name[..], rest.len()))).collect();
        let is_plain = |node: &&&proto::Node| {
            (self.find_operator)(node).is_some_and(|operator| !matches!(operator.lowering, Lowering::Subgraphs(_)))
        };
        let only_read = |count: usize| {
            let made = rest[..count].iter().chain([&node]).flat_map(|node| &node.output);
            let mut read = made.filter(|name| last_read.get(&name[..]).is_some_and(|&at| at >= count));
            read.next().filter(|_| read.next().is_none()).map(|name| (count, name))
        };
        (1..=rest.iter().take(most).take_while(is_plain).count()).filter_map(only_read).collect()
    }

    /// Gives `items` their `names` in the innermost scope.
    pub fn define(&mut self, names: &'m [String], items: Vec<Item>) {
        let (scope, mut items) = (self.scopes.last_mut().expect("the base scope is open"), items.into_iter());
        for name in names {
            let missing = || Item::Unusable(error!(Unsupported, "the output '{name}' is not supported"));
            scope.items.insert(name, items.next().unwrap_or_else(missing));
        }
    }

    fn lower_node(&mut self, builder: &mut Builder<'_>, proto: &'m proto::Node) -> Result<Outcome> {
        self.spend(1)?;
        let operator = (self.find_operator)(proto).expect("unsupported operators were refused");
        let items = proto.input.iter().map(|name| self.find(builder, name)).collect::<Result<Vec<_>>>()?;
        self.lower_as(builder, proto, operator, items)
    }

    /// Lowers a node whose inputs are `items` as `operator`.
    pub fn lower_as(
        &mut self,
        builder: &mut Builder<'_>,
        proto: &'m proto::Node,
        operator: &Operator,
        items: Vec<Item>,
    ) -> Result<Outcome> {
        let value = |item: &Item| match item {
            Item::Value(value) | Item::Strings(Strings { positions: value, .. }) => Some(value.clone()),
            Item::Small(tensor, _) => Some(Value::Tensor(tensor.clone())),
            _ => None,
        };
        let (inputs, opset, small) = (items.iter().map(value).collect(), self.opset, SmallTypes::of(proto, &items)?);
        let (sizes, graph_outputs) = (&mut self.sizes, self.scopes.last().expect("a scope is open").outputs);
        let mut node = Node { graph: builder, sizes, origin: self.origin, proto, opset, inputs, small, graph_outputs };
        let strings = StringOutputs::of(proto, &items)?;
        let results = match operator.lowering {
            Lowering::Subgraphs(lower) => return lower(self, builder, proto, items),
            Lowering::Items(lower) => vec![lower(&mut node, &items)?],
            _ if proto.op_type == "Identity" && !items.is_empty() || strings.is_cast(proto) => items,
            _ => {
                let sequence = items.iter().position(|item| matches!(item, Item::Sequence(_)));
                sequence
                    .map_or(Ok(()), |index| Err(error!(InvalidModel, "its input {index} must not be a sequence")))?;
                let values = shape_values::lower(&mut node, operator)?;
                values.iter().try_for_each(|value| limits::require_shape(value.shape()))?;
                let item = |value| match value {
                    Value::Tensor(tensor) => Item::typed(tensor, small.output),
                    sizes => Item::Value(sizes),
                };
                values.into_iter().map(item).collect()
            }
        };
        Ok(Outcome::Results(strings.mark(results)))
    }

    /// Looks `name` up, from the innermost scope outwards. An empty name is an input that is left out.
    fn find(&self, builder: &mut Builder<'_>, name: &str) -> Result<Item> {
        match self.scopes.iter().rev().find_map(|scope| scope.items.get(name)) {
            _ if name.is_empty() => Ok(Item::Nothing),
            Some(Item::Value(Value::Tensor(tensor))) => Ok(builder.refresh(tensor).into()),
            Some(Item::Small(tensor, kind)) => Ok(Item::Small(builder.refresh(tensor), *kind)),
            Some(Item::Unusable(error)) => Err(error.clone()),
            Some(item) => Ok(item.clone()),
            None => bail!(InvalidModel, "nothing in the graph makes '{name}'"),
        }
    }

    /// Converts `item` to a tensor, and refuses a sequence or an empty optional value.
    pub fn tensor(&self, builder: &mut Builder<'_>, item: &Item) -> Result<Tensor> {
        match item {
            Item::Value(value) => self.sizes.tensor(builder, value),
            Item::Small(_, kind) => Err(only_inside(*kind)),
            Item::Strings(_) | Item::Maps(..) => bail!(Unsupported, "strings and maps cannot leave a branch or a loop"),
            Item::Sequence(_) => bail!(Unsupported, "it is a sequence, and only a tensor is supported here"),
            _ => bail!(Unsupported, "it is an empty optional value, and only a tensor is supported here"),
        }
    }

    pub fn tensors(&self, builder: &mut Builder<'_>, items: &[Item]) -> Result<Vec<Tensor>> {
        items.iter().map(|item| self.tensor(builder, item)).collect()
    }

    /// Reads the single element of `item` as a size, or gives `default` if the item is left out.
    pub fn number(&self, builder: &mut Builder<'_>, item: Option<&Item>, default: i64) -> Result<Dim> {
        let Some(item) = item.filter(|item| !matches!(item, Item::Nothing)) else { return Ok(Dim::of(default)) };
        let value = match item {
            Item::Value(sizes @ Value::Sizes { .. }) => sizes.clone(),
            _ => Value::Tensor(self.tensor(builder, item).and_then(|tensor| builder.reshape(&tensor, &[]))?),
        };
        match self.sizes.read(builder, &value)?.as_deref() {
            Some([number]) if !value.dtype().is_float() => Ok(builder.simplify(number).saturated()),
            _ => bail!(InvalidModel, "a condition or a count must be a single boolean or integer"),
        }
    }

    /// Reads the single element of `item` as a size that is 0 or 1. A condition that is left out is 1.
    pub fn condition(&self, builder: &mut Builder<'_>, item: Option<&Item>) -> Result<Dim> {
        let number = self.number(builder, item, 1)?;
        let is_flag = matches!(item, Some(Item::Value(value)) if value.dtype() == DType::Bool);
        Ok(if is_flag { number } else { Dim::ONE - number.equals(&Dim::ZERO) })
    }

    /// Whether there is fuel for work that only makes the program serve more inputs.
    pub fn has_spare_fuel(&self) -> bool {
        self.fuel > self.reserve
    }

    /// Takes `work` from the fuel, and refuses the model when that runs out.
    pub fn spend(&mut self, work: usize) -> Result<()> {
        let left = self.fuel.checked_sub(work);
        self.fuel =
            left.ok_or_else(|| error!(TooLarge, "its branches and loops have too many combinations of shapes"))?;
        Ok(())
    }
}

impl<'m> Scope<'m> {
    fn remaining(&self) -> &[&'m proto::Node] {
        &self.nodes[self.lowered..]
    }

    /// The fuel that cloning this scope costs; see [`Walk::spend`].
    pub fn cost_of_copy(&self) -> usize {
        self.items.len() / 16
    }
}

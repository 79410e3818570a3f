//! Lowers the nodes of a graph and of its subgraphs, one after another.

use std::collections::HashMap;
use std::rc::Rc;

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::{Error, ErrorKind, Result, WithContext, bail, ensure, error};
use tenstow_ir::dim::Dim;

use crate::call::Call;
use crate::flow::Sequence;
use crate::ops::Lowering;
use crate::sizes::{self, SizeTable, Value};
use crate::tensors::Origin;
use crate::{limits, ops, order, proto};

/// What a name stands for.
#[derive(Clone)]
pub(crate) enum Item {
    Value(Value),
    Sequence(Sequence),
    /// An empty optional value, or an input that is left out.
    Nothing,
    /// An output of the model that has only so many of these axes, since its rank depends on a branch.
    Padded(Tensor, Dim),
    /// Something that is an error only if it is used.
    Unusable(Error),
}

impl From<Tensor> for Item {
    fn from(tensor: Tensor) -> Self {
        Self::Value(Value::Tensor(tensor))
    }
}

/// What lowering a node led to.
pub(crate) enum Outcome {
    Results(Vec<Item>),
    /// A scope has been entered whose outputs will be the node's.
    Entered,
    /// The node has lowered all that follows it too, and these are the outputs of the present [walk](Walk::lower).
    Finished(Vec<Item>),
}

/// A graph that is being lowered.
#[derive(Clone)]
pub(crate) struct Scope<'m> {
    nodes: Rc<[&'m proto::Node]>,
    lowered: usize,
    items: HashMap<&'m str, Item>,
    outputs: &'m [proto::ValueInfo],
    /// The names that its outputs get in the scope around it.
    results: &'m [String],
}

pub(crate) struct Walk<'m> {
    pub sizes: SizeTable,
    pub origin: &'m mut Origin,
    pub opset: i64,
    /// Outermost first.
    pub scopes: Vec<Scope<'m>>,
    /// The position of the scope whose outputs the present call of [`Walk::lower`] returns.
    pub floor: usize,
    /// Whether the error on its way up is that the arms of a branch give results of different kinds.
    pub arms_differ: bool,
    /// How many more nodes may be lowered. Branches and loops are lowered again as their shapes become known.
    allowance: usize,
}

impl<'m> Walk<'m> {
    pub fn new(origin: &'m mut Origin, opset: i64, nodes: usize) -> Self {
        let allowance = 32 * nodes + (1 << 16);
        Self { sizes: SizeTable::default(), origin, opset, scopes: Vec::new(), floor: 0, arms_differ: false, allowance }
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
        let mut add = |name: &'m str, constant: Result<Tensor>| {
            let item = match constant.context(|| format!("tensor '{name}'")) {
                Err(error) if error.kind() == ErrorKind::Unsupported => Item::Unusable(error),
                constant => constant?.into(),
            };
            items.insert(name, item);
            Ok(())
        };
        graph.initializer.iter().try_for_each(|tensor| add(&tensor.name, self.origin.constant(builder, tensor)))?;
        for sparse in &graph.sparse_initializer {
            add(sparse.name(), self.origin.sparse_constant(builder, sparse))?;
        }
        items.extend(arguments);
        let nodes = order::sorted(&graph.node)?.into();
        self.scopes.push(Scope { nodes, lowered: 0, items, outputs: &graph.output, results });
        Ok(())
    }

    /// Lowers what is left of the scopes from `floor` on, closes them, and returns the outputs of the one at `floor`.
    pub fn lower(&mut self, builder: &mut Builder<'_>, floor: usize) -> Result<Vec<Item>> {
        let outer = std::mem::replace(&mut self.floor, floor);
        let outputs = self.lower_scopes(builder);
        self.scopes.truncate(floor);
        self.floor = outer;
        outputs
    }

    /// The outputs of a subgraph for these arguments.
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
        self.lower(builder, self.scopes.len() - 1)
    }

    fn lower_scopes(&mut self, builder: &mut Builder<'_>) -> Result<Vec<Item>> {
        loop {
            let scope = self.scopes.last_mut().expect("the floor is a scope");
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
                    if self.scopes.len() == self.floor {
                        return Ok(items);
                    }
                    (names, items)
                }
            };
            let (scope, mut items) = (self.scopes.last_mut().expect("the floor is a scope"), items.into_iter());
            for name in names {
                let missing = || Item::Unusable(error!(Unsupported, "the output '{name}' is not supported"));
                scope.items.insert(name, items.next().unwrap_or_else(missing));
            }
        }
    }

    fn lower_node(&mut self, builder: &mut Builder<'_>, node: &'m proto::Node) -> Result<Outcome> {
        self.spend(1)?;
        let operator = ops::find(node).expect("unsupported operators were refused");
        let items = node.input.iter().map(|name| self.find(builder, name)).collect::<Result<Vec<_>>>()?;
        let value = |item: &Item| if let Item::Value(value) = item { Some(value.clone()) } else { None };
        let (inputs, opset) = (items.iter().map(value).collect(), self.opset);
        let mut call = Call { graph: builder, sizes: &mut self.sizes, origin: self.origin, node, opset, inputs };
        let results = match operator.lowering {
            Lowering::Subgraphs(lower) => return lower(self, builder, node, items),
            Lowering::Items(lower) => vec![lower(&mut call, &items)?],
            _ if node.op_type == "Identity" && !items.is_empty() => items,
            _ => {
                let sequence = items.iter().position(|item| matches!(item, Item::Sequence(_)));
                sequence
                    .map_or(Ok(()), |index| Err(error!(InvalidModel, "its input {index} must not be a sequence")))?;
                let values = sizes::lower(&mut call, operator)?;
                values.iter().try_for_each(|value| limits::require_shape(value.shape()))?;
                values.into_iter().map(Item::Value).collect()
            }
        };
        Ok(Outcome::Results(results))
    }

    fn find(&self, builder: &mut Builder<'_>, name: &str) -> Result<Item> {
        match self.scopes.iter().rev().find_map(|scope| scope.items.get(name)) {
            _ if name.is_empty() => Ok(Item::Nothing),
            Some(Item::Value(Value::Tensor(tensor))) => Ok(builder.refresh(tensor).into()),
            Some(Item::Unusable(error)) => Err(error.clone()),
            Some(item) => Ok(item.clone()),
            None => bail!(InvalidModel, "nothing in the graph makes '{name}'"),
        }
    }

    /// An item that must be a tensor.
    pub fn tensor(&self, builder: &mut Builder<'_>, item: &Item) -> Result<Tensor> {
        match item {
            Item::Value(value) => self.sizes.tensor(builder, value),
            _ => bail!(Unsupported, "expected a tensor, but found a sequence or nothing"),
        }
    }

    pub fn tensors(&self, builder: &mut Builder<'_>, items: &[Item]) -> Result<Vec<Tensor>> {
        items.iter().map(|item| self.tensor(builder, item)).collect()
    }

    /// The one element of an item as a size, which is `default` if the item is left out.
    pub fn number(&self, builder: &mut Builder<'_>, item: Option<&Item>, default: i64) -> Result<Dim> {
        let Some(item) = item.filter(|item| !matches!(item, Item::Nothing)) else { return Ok(Dim::of(default)) };
        let value = match item {
            Item::Value(sizes @ Value::Sizes(..)) => sizes.clone(),
            _ => Value::Tensor(self.tensor(builder, item).and_then(|tensor| builder.reshape(&tensor, &[]))?),
        };
        match self.sizes.read(builder, &value)?.as_deref() {
            Some([number]) if !value.dtype().is_float() => Ok(builder.simplify(number).saturated()),
            _ => bail!(InvalidModel, "a condition or a count must be a single boolean or integer"),
        }
    }

    /// The same as 0 or 1. One that is left out holds.
    pub fn condition(&self, builder: &mut Builder<'_>, item: Option<&Item>) -> Result<Dim> {
        let number = self.number(builder, item, 1)?;
        let is_flag = matches!(item, Some(Item::Value(value)) if value.dtype() == tenstow_core::DType::Bool);
        Ok(if is_flag { number } else { Dim::ONE - number.equals(&Dim::ZERO) })
    }

    pub fn spend(&mut self, work: usize) -> Result<()> {
        let left = self.allowance.checked_sub(work);
        self.allowance =
            left.ok_or_else(|| error!(TooLarge, "its branches and loops have too many combinations of shapes"))?;
        Ok(())
    }
}

impl Scope<'_> {
    /// What a copy costs, in the units of [`Walk::spend`].
    pub fn weight(&self) -> usize {
        self.items.len() / 16
    }
}

//! Replaces each call of a model-local function by the function's nodes.

use std::collections::HashMap;

use tenstow_core::{Result, bail, ensure};

use crate::file::limits::{MAX_NESTED, MAX_NODES};
use crate::file::proto::{Attribute, Function, Graph, Listed, Node};

/// The names by which a node refers to a function.
#[derive(PartialEq, Eq, Hash)]
struct Key<'a> {
    domain: &'a str,
    name: &'a str,
    overload: &'a str,
}

/// The functions that a model defines.
struct Library<'a> {
    functions: HashMap<Key<'a>, &'a Function>,
    /// How many calls have been inlined so far.
    calls: usize,
}

/// Inlines `functions` throughout `graph`.
pub(crate) fn inline(graph: &mut Graph, functions: &[Function]) -> Result<()> {
    let keyed = functions.iter().map(|function| {
        (Key { domain: &function.domain, name: &function.name, overload: &function.overload }, function)
    });
    let mut library = Library { functions: keyed.collect(), calls: 0 };
    // A few nested functions can stand for more nodes than there is memory, so they are counted first.
    let count = library.count(&graph.node, 0, &mut HashMap::new())?;
    ensure!(count <= MAX_NODES, TooLarge, "the model has more than {MAX_NODES} nodes, with those of its functions");
    if !functions.is_empty() {
        graph.node = library.expand(std::mem::take(&mut graph.node), 0)?;
    }
    Ok(())
}

fn require_depth(depth: usize) -> Result<()> {
    ensure!(depth <= MAX_NESTED, TooLarge, "subgraphs and functions nest more than {MAX_NESTED} deep");
    Ok(())
}

impl<'a> Library<'a> {
    fn find(&self, node: &Node) -> Option<&'a Function> {
        self.functions.get(&Key { domain: &node.domain, name: &node.op_type, overload: &node.overload }).copied()
    }

    /// Counts the nodes that `nodes` would expand to. `known` memoises that count for each function, and holds `None`
    /// while a function is being counted, which detects recursion.
    fn count(
        &self,
        nodes: &[Node],
        depth: usize,
        known: &mut HashMap<*const Function, Option<usize>>,
    ) -> Result<usize> {
        require_depth(depth)?;
        let mut total = nodes.len();
        for node in nodes {
            for graph in node.subgraphs() {
                total = total.saturating_add(self.count(&graph.node, depth + 1, known)?);
            }
            let Some(function) = self.find(node) else { continue };
            let in_body = match known.insert(function, None) {
                Some(Some(in_body)) => in_body,
                Some(None) => bail!(InvalidModel, "function '{}' calls itself", function.name),
                None => self.count(&function.node, depth + 1, known)?,
            };
            known.insert(function, Some(in_body));
            total = total.saturating_add(in_body);
        }
        Ok(total)
    }

    /// Replaces the calls among `nodes`, and in their subgraphs, by the bodies of their functions.
    fn expand(&mut self, nodes: Vec<Node>, depth: usize) -> Result<Vec<Node>> {
        require_depth(depth)?;
        let mut expanded = Vec::with_capacity(nodes.len());
        for mut node in nodes {
            if let Some(function) = self.find(&node) {
                self.calls += 1;
                ensure!(self.calls <= MAX_NODES, TooLarge, "the model has more than {MAX_NODES} function calls");
                let body = Instance { function, call: &node, number: self.calls }.nodes()?;
                expanded.extend(self.expand(body, depth + 1)?);
                continue;
            }
            for graph in node.attribute.iter_mut().filter_map(|attribute| attribute.g.as_deref_mut()) {
                graph.node = self.expand(std::mem::take(&mut graph.node), depth + 1)?;
            }
            expanded.push(node);
        }
        Ok(expanded)
    }
}

/// One call of a function.
struct Instance<'a> {
    function: &'a Function,
    call: &'a Node,
    /// The call's serial number, which keeps its local names apart from those of other calls.
    number: usize,
}

impl Instance<'_> {
    /// The function's body with this call's names and attributes, followed by an `Identity` for each output.
    fn nodes(&self) -> Result<Vec<Node>> {
        let Self { function, call, .. } = *self;
        ensure!(
            call.input.len() <= function.input.len() && call.output.len() <= function.output.len(),
            InvalidModel,
            "{}: it has more inputs or outputs than its function",
            call.label()
        );
        let mut nodes = function.node.clone();
        nodes.iter_mut().for_each(|node| self.adapt(node));
        for (inner, outer) in function.output.iter().zip(&call.output).filter(|(_, outer)| !outer.is_empty()) {
            let (input, output) = (vec![self.renamed(inner)], vec![outer.clone()]);
            nodes.push(Node { input, output, name: call.name.clone(), op_type: "Identity".into(), ..Node::default() });
        }
        Ok(nodes)
    }

    /// The name in the caller's graph of the value that the function's body calls `name`.
    fn renamed(&self, name: &str) -> String {
        match self.function.input.iter().position(|input| input == name) {
            _ if name.is_empty() => String::new(),
            Some(position) => self.call.input.get(position).cloned().unwrap_or_default(),
            None => format!("{}#{}/{name}", self.function.name, self.number),
        }
    }

    /// Gives one node of the function's body the names and attributes of this call.
    fn adapt(&self, node: &mut Node) {
        node.input.iter_mut().chain(&mut node.output).for_each(|name| *name = self.renamed(name));
        if !node.name.is_empty() && !self.call.name.is_empty() {
            node.name = format!("{}/{}", self.call.name, node.name);
        }
        node.attribute.retain_mut(|attribute| self.adapt_attribute(attribute));
    }

    /// Resolves an attribute that refers to one of the call's, or renames the values in its subgraph. Returns false if
    /// neither the call nor the function's defaults give it a value.
    fn adapt_attribute(&self, attribute: &mut Listed<Attribute>) -> bool {
        if !attribute.ref_attr_name.is_empty() {
            let mut given = self.call.attribute.iter().chain(&self.function.attribute_proto);
            let Some(given) = given.find(|given| given.name == attribute.ref_attr_name) else { return false };
            *attribute = given.renamed(std::mem::take(&mut attribute.name));
        } else if let Some(graph) = &mut attribute.g {
            graph.node.iter_mut().for_each(|node| self.adapt(node));
            let sparse = graph.sparse_initializer.iter_mut().filter_map(|sparse| sparse.values.as_mut());
            let tensors = graph.initializer.iter_mut().chain(sparse).map(|tensor| &mut tensor.name);
            let declared = graph.input.iter_mut().chain(&mut graph.output).map(|info| &mut info.name);
            tensors.chain(declared).for_each(|name| *name = self.renamed(name));
        }
        true
    }
}

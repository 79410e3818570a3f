//! Control flow. The nodes of a graph are one list, which controls cut into *stretches*: control `n` comes between
//! stretch `n` and stretch `n + 1`.

use std::sync::Arc;

use tenstow_ir::dim::{Dim, SymbolId};

use crate::graph::{Graph, Node};

/// What happens between two stretches: first its passes, then its sizes, and then its jump.
#[derive(Clone)]
pub(crate) struct Control {
    pub name: Arc<str>,
    pub passes: Vec<Pass>,
    /// Symbols with their new values.
    pub sizes: Vec<(SymbolId, Dim)>,
    pub jump: Jump,
}

/// The use of a whole computed buffer, which is dense, by a control.
#[derive(Clone)]
pub(crate) struct Pass {
    pub from: usize,
    pub to: Target,
}

/// A *variable* is a computed buffer that no node writes.
#[derive(Clone)]
pub(crate) enum Target {
    /// Its elements become the symbols from this one on.
    Symbols(SymbolId),
    /// Its memory becomes that of a variable. Nothing uses it afterwards.
    Variable(usize),
    /// It is copied to the end of a variable, to which about so many are to come.
    Stack(usize, Dim),
}

#[derive(Clone)]
pub(crate) enum Jump {
    None,
    /// What follows up to the `Else` runs if this is 1, and what follows that up to the `EndIf` if it is 0.
    If(Dim),
    Else,
    EndIf,
    /// What follows up to the `Repeat` runs while the condition is not 0. The stacks start empty.
    Loop {
        condition: Dim,
        stacks: Vec<usize>,
    },
    Repeat,
}

impl Pass {
    pub fn variable(&self) -> Option<usize> {
        match self.to {
            Target::Symbols(_) => None,
            Target::Variable(variable) | Target::Stack(variable, _) => Some(variable),
        }
    }
}

pub(crate) enum Step<'a> {
    Node(&'a Node),
    /// The passes and sizes of a control.
    Passes(&'a Control),
    /// Its jump, and the place that others jump to.
    Jump(&'a Control),
}

impl Graph {
    /// Everything in the order of the code.
    pub(crate) fn steps(&self) -> impl Iterator<Item = Step<'_>> {
        let mut rest = &self.nodes[..];
        (0..=self.controls.len()).flat_map(move |stretch| {
            let own = rest.split_off(..rest.partition_point(|node| node.stretch == stretch)).unwrap_or_default();
            let control = self.controls.get(stretch).map(|control| [Step::Passes(control), Step::Jump(control)]);
            own.iter().map(Step::Node).chain(control.into_iter().flatten())
        })
    }

    /// The position of a node among the [steps](Graph::steps).
    pub(crate) fn step_of(&self, node: usize) -> usize {
        node + 2 * self.nodes[node].stretch
    }

    /// For each buffer, the last step that needs it; for outputs, `usize::MAX`. What a branch or a loop uses from outside
    /// is needed up to its end.
    pub(crate) fn last_uses(&self) -> Vec<usize> {
        let (mut first, mut last) = (vec![usize::MAX; self.buffers.len()], vec![0; self.buffers.len()]);
        // Where each open branch or loop starts, and what it is the outermost to use from outside.
        let mut open: Vec<(usize, Vec<usize>)> = Vec::new();
        for (now, step) in self.steps().enumerate() {
            let mut touch = |buffer: usize| {
                (first[buffer], last[buffer]) = (first[buffer].min(now), now);
                if let Some((_, used)) = open.iter_mut().find(|(start, _)| *start >= first[buffer]) {
                    used.push(buffer);
                }
            };
            match step {
                Step::Node(node) => node.inputs.iter().chain([&node.output]).for_each(|tensor| touch(tensor.buffer)),
                Step::Passes(control) => control.passes.iter().for_each(|pass| touch(pass.from)),
                Step::Jump(control) => {
                    control.passes.iter().filter_map(Pass::variable).for_each(&mut touch);
                    match &control.jump {
                        Jump::If(_) | Jump::Loop { .. } => open.push((now, Vec::new())),
                        Jump::EndIf | Jump::Repeat => {
                            open.pop().into_iter().flat_map(|(_, used)| used).for_each(|buffer| last[buffer] = now)
                        }
                        Jump::None | Jump::Else => {}
                    }
                }
            }
        }
        self.outputs.iter().for_each(|output| last[output.tensor.buffer] = usize::MAX);
        last
    }
}

//! Loops, whose state may change shape from one iteration to the next.

use tenstow_core::primitive::Binary;
use tenstow_core::{DType, Result, ensure};
use tenstow_ir::bytecode::DataSizeKind;
use tenstow_ir::dim::{Dim, Range, Symbol, SymbolId};

use super::{Arm, Builder};
use crate::graph::{BasicBlockId, BlockArgument, BufferId, Contents, DataSize, Jump, Target, Tensor, View};

/// The deepest lexical scope in which a loop is built again for its invariant state. Each such level doubles the work.
const MAX_INVARIANT_DEPTH: usize = 6;

/// What one iteration gives.
pub struct Iteration {
    /// The state that the next iteration starts from.
    pub state: Vec<Tensor>,
    /// Tensors that are stacked along a new first axis.
    pub rows: Vec<Tensor>,
    /// 1 if the loop may go on, else 0.
    pub proceeds: Dim,
}

/// Builds an iteration from its number, as an `int64` scalar, and its state.
pub trait Body<'a>: FnMut(&mut Builder<'a>, &Tensor, &[Tensor]) -> Result<Iteration> {}

impl<'a, F: FnMut(&mut Builder<'a>, &Tensor, &[Tensor]) -> Result<Iteration>> Body<'a> for F {}

/// One tensor of a loop's state.
struct Carried {
    initial: Tensor,
    /// Which axes have been seen to change their size.
    varies: Vec<bool>,
    role: Role,
}

/// What is known of how the body treats one tensor of the state.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// It is a variable until the body is seen to hand it on unchanged.
    Untried,
    /// The body reads the initial tensor itself. So it is never copied, and a constant stays one, which is packed once.
    Invariant,
    Variable,
}

/// The variables and symbols of a loop, as its first and its last terminator set them.
#[derive(Default)]
struct Edge {
    arguments: Vec<BlockArgument>,
    sizes: Vec<(SymbolId, Dim)>,
}

/// The rows that a loop has stacked.
struct Stack {
    rows: Tensor,
    /// Whether the stack's memory may be larger than its rows, because their number was not known beforehand.
    has_spare_room: bool,
}

/// A loop whose body is being built.
struct Open {
    /// The basic block whose terminator enters the loop.
    head: BasicBlockId,
    count: (SymbolId, Dim),
    /// The position of the count among the graph's data sizes.
    data_size: usize,
    proceeds: SymbolId,
    /// A flag that is 0 in the first iteration.
    started: (SymbolId, Dim),
    state: Vec<Tensor>,
    /// The symbols that hold the sizes of the state.
    sizes: Vec<(SymbolId, Dim)>,
    /// For each tensor of the state that is a variable, and for each of its axes, the symbol if that varies.
    symbols: Vec<Option<Vec<Option<SymbolId>>>>,
}

impl<'a> Builder<'a> {
    /// Runs `body` on `initial` and then on its own results, at most `trips` times, and only while it `proceeds`.
    /// Returns the last state and the stacked rows.
    pub fn repeat(
        &mut self,
        initial: &[Tensor],
        trips: &Dim,
        proceeds: &Dim,
        mut body: impl Body<'a>,
    ) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
        if trips.is(1) && proceeds.is(1) {
            let zero = self.scalar(DType::I64, 0)?;
            let Iteration { state, rows, .. } = body(self, &zero, initial)?;
            return Ok((state, rows.iter().map(|row| row.insert_axis(0)).collect()));
        }
        let initial = Arm { tensors: initial.to_vec(), sizes: Vec::new() };
        let body =
            |graph: &mut Self, number: &Tensor, state: Arm| Ok((body(graph, number, &state.tensors)?, Vec::new()));
        self.repeat_with_sizes(&initial, trips, proceeds, body).map(|(state, rows)| (state.tensors, rows))
    }

    /// As [`Builder::repeat`], for a state that has sizes too, whose next values `body` gives beside its iteration. If it
    /// fails, nothing is added.
    pub fn repeat_with_sizes(
        &mut self,
        initial: &Arm,
        trips: &Dim,
        proceeds: &Dim,
        mut body: impl FnMut(&mut Self, &Tensor, Arm) -> Result<(Iteration, Vec<Dim>)>,
    ) -> Result<(Arm, Vec<Tensor>)> {
        let zero = self.scalar(DType::I64, 0)?;
        // The number is a tensor as well as a size, so that looking things up by it needs no new binding.
        let role = if self.scopes.len() <= MAX_INVARIANT_DEPTH { Role::Untried } else { Role::Variable };
        let carried =
            |tensor| Carried { varies: vec![false; Tensor::rank(tensor)], initial: self.refresh(tensor), role };
        let mut carried: Vec<_> = [&zero].into_iter().chain(&initial.tensors).map(carried).collect();
        // Each size is taken to stay as it is, until an attempt shows otherwise.
        loop {
            let made = self.attempt(|graph| {
                let open = graph.open_loop(&carried, &initial.sizes, trips, proceeds)?;
                let closing = graph.inside(|graph| {
                    graph.scope().known.insert(open.state[0].buffer, vec![open.count.1.clone()]);
                    let name = graph.name.clone();
                    let sizes = open.sizes.iter().map(|(_, size)| size.clone()).collect();
                    let state = Arm { tensors: open.state[1..].to_vec(), sizes };
                    let (mut iteration, sizes) = body(graph, &open.state[0], state)?;
                    graph.name = name;
                    iteration.state.insert(0, graph.binary_with(Binary::Add, &open.state[0], 1)?);
                    let holds = graph.shapes_hold(&open.state, &iteration.state, &mut carried)?
                        && graph.roles_hold(&open.state, &iteration.state, &mut carried);
                    if !holds {
                        return Ok(None);
                    }
                    let lens = graph.final_lengths(&open, &iteration, &carried, [trips, proceeds]);
                    graph.last_edge(&open, &iteration, sizes, trips).map(|(edge, stacks)| Some((edge, stacks, lens)))
                })?;
                closing.map(|(edge, stacks, lens)| graph.close_loop(&open, edge, &stacks, lens)).transpose()
            });
            match made {
                Ok(Some(results)) => return Ok(results),
                Ok(None) => {}
                // A constant that the body cannot take is an error only if an iteration runs.
                Err(_) if carried.iter().any(|tensor| tensor.role == Role::Invariant) => {
                    carried.iter_mut().for_each(|tensor| tensor.role = Role::Variable);
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn open_loop(&mut self, carried: &[Carried], initial_sizes: &[Dim], trips: &Dim, proceeds: &Dim) -> Result<Open> {
        let [count, going, started] = [Range::Size, Range::Flag, Range::Flag].map(|range| self.symbol(range));
        let (name, node, data_size) = (self.short_name().into(), self.name.clone(), self.graph.data_sizes.len());
        let symbol = Symbol { index: count.0, known_from: count.1.known_from(), range: Range::Size };
        self.graph.data_sizes.push(DataSize {
            name,
            node,
            symbol,
            kind: DataSizeKind::Trips,
            bound: Some(trips.clone()),
        });
        // The VM finds the count as the first of these.
        let sizes = vec![(count.0, Dim::ZERO), (going.0, proceeds.clone()), (started.0, Dim::ZERO)];
        let (mut edge, mut state, mut symbols) = (Edge { sizes, ..Edge::default() }, Vec::new(), Vec::new());
        for Carried { initial, varies, role } in carried {
            if *role == Role::Invariant {
                state.push(initial.clone());
                symbols.push(None);
                continue;
            }
            let from = self.dense_copy(initial)?.buffer;
            let (variable, axis_symbols) = self.hand_on(&mut edge, from, initial, |axis, _| varies[axis])?;
            state.push(variable);
            symbols.push(Some(axis_symbols));
        }
        let sizes = initial_sizes.iter().map(|size| self.rename(&mut edge, size)).collect();
        let jump = Jump::Loop { condition: going.1 * count.1.less_than(trips), stacks: Vec::new() };
        let head = self.terminate(edge.arguments, edge.sizes, jump);
        Ok(Open { head, count, data_size, proceeds: going.0, started, state, sizes, symbols })
    }

    /// Has `edge` give the value of `size` to a new symbol.
    fn rename(&mut self, edge: &mut Edge, size: &Dim) -> (SymbolId, Dim) {
        let (index, symbol) = self.symbol(Range::Size);
        edge.sizes.push((index, size.clone()));
        (index, symbol)
    }

    /// Has `edge` move the buffer `from` to a new variable of the shape of `like`, with new symbols for some axes.
    fn hand_on(
        &mut self,
        edge: &mut Edge,
        from: BufferId,
        like: &Tensor,
        is_renamed: impl Fn(usize, &Dim) -> bool,
    ) -> Result<(Tensor, Vec<Option<SymbolId>>)> {
        let (mut shape, mut symbols) = (like.shape().to_vec(), vec![None; like.rank()]);
        for (axis, size) in shape.iter_mut().enumerate().filter(|(axis, size)| is_renamed(*axis, size)) {
            let (index, symbol) = self.rename(edge, size);
            (symbols[axis], *size) = (Some(index), symbol);
        }
        let variable = self.buffer(Contents::Computed, like.dtype, View::dense(&shape))?;
        edge.arguments.push(BlockArgument { from, to: Target::Variable(variable.buffer) });
        Ok((variable, symbols))
    }

    /// Whether the state keeps the sizes that it was taken to keep. If not, `carried` is corrected.
    fn shapes_hold(&mut self, before: &[Tensor], after: &[Tensor], carried: &mut [Carried]) -> Result<bool> {
        let counts = [before, after].map(|state| state.len() - 1);
        ensure!(counts[0] == counts[1], InvalidModel, "its body takes {} values but gives {}", counts[0], counts[1]);
        let mut hold = true;
        for ((old, new), carried) in before.iter().zip(after).zip(carried) {
            ensure!(old.dtype == new.dtype, InvalidModel, "its body turns {} into {}", old.dtype, new.dtype);
            let ranks = (old.rank(), new.rank());
            ensure!(ranks.0 == ranks.1, Unsupported, "its body turns rank {} into rank {}", ranks.0, ranks.1);
            for ((old, new), varies) in old.shape().iter().zip(new.shape()).zip(&mut carried.varies) {
                if !*varies && self.simplify(old) != self.simplify(new) {
                    (*varies, hold) = (true, false);
                }
            }
        }
        Ok(hold)
    }

    /// Whether the body hands on unchanged just the state that was taken to be invariant. If not, `carried` is corrected.
    fn roles_hold(&mut self, before: &[Tensor], after: &[Tensor], carried: &mut [Carried]) -> bool {
        let mut hold = true;
        for ((old, new), Carried { role, .. }) in before.iter().zip(after).zip(carried) {
            let is_unchanged = old.buffer == new.buffer && self.refresh(old).view == self.refresh(new).view;
            (*role, hold) = match (*role, is_unchanged) {
                (Role::Untried, true) => (Role::Invariant, false),
                (Role::Invariant, false) => (Role::Variable, false),
                (role, _) => (role, hold),
            };
        }
        hold
    }

    /// For each tensor of the state, its size along the first axis after the loop, if it starts empty and each of a known
    /// number of iterations appends as many rows. Such a tensor gets its memory once, as a stack does.
    fn final_lengths(
        &mut self,
        open: &Open,
        iteration: &Iteration,
        carried: &[Carried],
        [trips, proceeds]: [&Dim; 2],
    ) -> Vec<Option<Dim>> {
        let is_counted = self.simplify(&iteration.proceeds).is(1);
        let length = |((before, after), carried): ((&Tensor, &Tensor), &Carried)| {
            carried.initial.shape().first().filter(|rows| is_counted && rows.is(0))?;
            Some(self.expect_appends([before, after], open.head, trips)? * (proceeds * trips.at_least(&Dim::ZERO)))
        };
        open.state.iter().zip(&iteration.state).zip(carried).map(length).collect()
    }

    /// What the end of an iteration hands to the next, and the stacks.
    fn last_edge(
        &mut self,
        open: &Open,
        iteration: &Iteration,
        next_sizes: Vec<Dim>,
        trips: &Dim,
    ) -> Result<(Edge, Vec<Stack>)> {
        let (count, proceeds) = (&open.count, self.simplify(&iteration.proceeds));
        if !proceeds.is(1) {
            self.graph.data_sizes[open.data_size].kind = DataSizeKind::Iterations;
        }
        let sizes = vec![(count.0, &count.1 + 1), (open.proceeds, proceeds.clone()), (open.started.0, Dim::ONE)];
        let (mut edge, mut stacks) = (Edge { sizes, ..Edge::default() }, Vec::new());
        edge.sizes.extend(open.sizes.iter().map(|&(symbol, _)| symbol).zip(next_sizes));
        for row in &iteration.rows {
            let mut shape = [std::slice::from_ref(&count.1), row.shape()].concat();
            for size in shape[1..].iter_mut().filter(|size| size.known_from() > open.head.index()) {
                let (index, first) = self.symbol_from(open.head, Range::Size);
                let message = "it stacks tensors whose sizes along one axis are {} and {}";
                self.require_zero(&(&open.started.1 * (&first - &*size)), message, &[first.clone(), size.clone()])?;
                self.graph.terminators[open.head].sizes.push((index, Dim::ZERO));
                edge.sizes.push((index, std::mem::replace(size, first)));
            }
            let stack = self.buffer(Contents::Computed, row.dtype, View::dense(&shape))?;
            let from = self.whole_buffer(row)?;
            let expected_rows = if proceeds.is(1) { trips.clone() } else { Dim::ZERO };
            edge.arguments.push(BlockArgument { from, to: Target::Stack { stack: stack.buffer, expected_rows } });
            stacks.push(Stack { rows: stack, has_spare_room: !proceeds.is(1) });
        }
        for ((new, variable), symbols) in iteration.state.iter().zip(&open.state).zip(&open.symbols) {
            let Some(symbols) = symbols else { continue };
            let sizes = symbols.iter().zip(new.shape()).filter_map(|(symbol, size)| Some(((*symbol)?, size.clone())));
            edge.sizes.extend(sizes);
            edge.arguments
                .push(BlockArgument { from: self.exclusive(new)?.buffer, to: Target::Variable(variable.buffer) });
        }
        Ok((edge, stacks))
    }

    fn close_loop(
        &mut self,
        open: &Open,
        last: Edge,
        stacks: &[Stack],
        lens: Vec<Option<Dim>>,
    ) -> Result<(Arm, Vec<Tensor>)> {
        if let Jump::Loop { stacks: started, .. } = &mut self.graph.terminators[open.head].jump {
            started.extend(stacks.iter().map(|stack| stack.rows.buffer));
        }
        self.terminate(last.arguments, last.sizes, Jump::Repeat);
        // The results get symbols of their own, since what is learnt about them later does not hold in the loop.
        let mut edge = Edge::default();
        let mut result = |tensor: &Tensor| {
            Ok(self.hand_on(&mut edge, tensor.buffer, tensor, |_, size| size.known_from() > open.head.index())?.0)
        };
        let last = |((tensor, symbols), len): ((&Tensor, &Option<_>), Option<Dim>)| match (symbols, len) {
            (None, _) => Ok(tensor.clone()),
            (_, Some(len)) => result(&tensor.narrow(0, &Dim::ZERO, &len)),
            _ => result(tensor),
        };
        let tensors = open.state.iter().zip(&open.symbols).zip(lens).skip(1).map(last).collect::<Result<_>>()?;
        let rows: Vec<Tensor> = stacks.iter().map(|stack| result(&stack.rows)).collect::<Result<_>>()?;
        let sizes = open.sizes.iter().map(|(_, size)| self.rename(&mut edge, size).1).collect();
        self.terminate(edge.arguments, edge.sizes, Jump::None);
        // An output must hold only its own bytes.
        self.given_away
            .extend(rows.iter().zip(stacks).filter(|(_, stack)| stack.has_spare_room).map(|(rows, _)| rows.buffer));
        Ok((Arm { tensors, sizes }, rows))
    }
}

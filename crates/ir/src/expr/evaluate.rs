//! The values of a run's symbols, and of the expressions over them.

use tenstow_core::index::IndexVec;

use super::{Entry, Expr, Expressions};
use crate::dim::SymbolId;

/// A value, and the round or the epoch in which it was last touched.
#[derive(Clone, Copy, Default)]
struct Stamped {
    value: i64,
    stamp: u64,
}

/// Evaluates expressions on demand, and notes which symbols that took: a binding holds for as long as those keep their
/// values.
#[derive(Clone, Default)]
pub struct Evaluator {
    /// Each symbol, stamped with the round in which it was last read or written.
    symbols: IndexVec<SymbolId, Stamped>,
    round: u64,
    consulted: Vec<(SymbolId, i64)>,
    /// Each expression, stamped with the epoch in which it was computed. A new epoch forgets them all at once.
    computed: IndexVec<Expr, Stamped>,
    epoch: u64,
    /// Expressions can nest as deeply as a model is long, so the evaluation has its own stack.
    stack: Vec<Expr>,
}

impl Evaluator {
    /// An evaluator for `table`, in which all `symbols` are zero.
    pub fn new(symbols: usize, table: &Expressions) -> Self {
        let zeros = |count| vec![Stamped::default(); count];
        Self { symbols: zeros(symbols).into(), computed: zeros(table.len()).into(), ..Self::default() }
    }

    /// Starts a round, in which no symbol has been consulted yet. It must precede any evaluation.
    #[inline]
    pub fn begin(&mut self) {
        self.round += 1;
        self.epoch += 1;
        self.consulted.clear();
    }

    /// The symbols that this round has read without having set them, with their values.
    pub fn consulted(&self) -> &[(SymbolId, i64)] {
        &self.consulted
    }

    /// The value of a symbol, which is not noted as consulted.
    #[inline]
    pub fn get(&self, symbol: SymbolId) -> i64 {
        self.symbols[symbol].value
    }

    /// Gives a symbol a new value.
    #[inline]
    pub fn set(&mut self, symbol: SymbolId, value: i64) {
        let old = std::mem::replace(&mut self.symbols[symbol], Stamped { value, stamp: self.round });
        self.epoch += u64::from(old.stamp == self.round);
    }

    /// The value of a symbol, which is noted as [consulted](Evaluator::consulted).
    pub fn consult(&mut self, symbol: SymbolId) -> i64 {
        let Stamped { value, stamp } = &mut self.symbols[symbol];
        if std::mem::replace(stamp, self.round) != self.round {
            self.consulted.push((symbol, *value));
        }
        *value
    }

    /// The value of an expression of `table`.
    #[inline]
    pub fn value(&mut self, table: &Expressions, expression: Expr) -> i64 {
        self.known(expression).unwrap_or_else(|| self.compute(table, expression))
    }

    #[inline]
    fn known(&self, expression: Expr) -> Option<i64> {
        let Stamped { value, stamp } = self.computed[expression];
        (stamp == self.epoch).then_some(value)
    }

    fn compute(&mut self, table: &Expressions, mut wanted: Expr) -> i64 {
        loop {
            let value = match table[wanted] {
                Entry::Fixed(value) => value,
                Entry::Symbol(symbol) => self.consult(symbol),
                Entry::Apply(function, a, b) => match (self.known(a), self.known(b)) {
                    (Some(a), Some(b)) => function.apply(a, b),
                    (first, _) => {
                        self.stack.push(wanted);
                        wanted = if first.is_none() { a } else { b };
                        continue;
                    }
                },
            };
            self.computed[wanted] = Stamped { value, stamp: self.epoch };
            let Some(waiting) = self.stack.pop() else { return value };
            wanted = waiting;
        }
    }
}

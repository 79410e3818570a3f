//! The values of a run's symbols, and of the expressions over them.

use crate::expr::Entry;
use crate::{Expr, Expressions};

/// Evaluates expressions on demand, and notes which symbols that took: a binding holds for as long as those keep their
/// values.
#[derive(Default)]
pub struct Sizes {
    /// Each value, and the round in which it was last read or written.
    symbols: Vec<(i64, u64)>,
    round: u64,
    consulted: Vec<(usize, i64)>,
    /// Each value, and the epoch in which it was computed.
    computed: Vec<(i64, u64)>,
    epoch: u64,
    /// Expressions can nest as deeply as a model is long, so the evaluation has its own stack.
    stack: Vec<Expr>,
}

impl Sizes {
    pub fn new(symbols: usize, table: &Expressions) -> Self {
        Self { symbols: vec![(0, 0); symbols], computed: vec![(0, 0); table.0.len()], ..Self::default() }
    }

    /// Starts a round, in which no symbol has been consulted yet. It must precede any evaluation.
    pub fn begin(&mut self) {
        self.round += 1;
        self.epoch += 1;
        self.consulted.clear();
    }

    /// The symbols that this round has read without having set them, with their values.
    pub fn consulted(&self) -> &[(usize, i64)] {
        &self.consulted
    }

    pub fn get(&self, symbol: usize) -> i64 {
        self.symbols[symbol].0
    }

    pub fn set(&mut self, symbol: usize, value: i64) {
        let (_, round) = std::mem::replace(&mut self.symbols[symbol], (value, self.round));
        self.epoch += u64::from(round == self.round);
    }

    pub fn consult(&mut self, symbol: usize) -> i64 {
        let (value, round) = &mut self.symbols[symbol];
        if std::mem::replace(round, self.round) != self.round {
            self.consulted.push((symbol, *value));
        }
        *value
    }

    #[inline]
    pub fn value(&mut self, table: &Expressions, expression: Expr) -> i64 {
        self.known(expression).unwrap_or_else(|| self.compute(table, expression))
    }

    #[inline]
    fn known(&self, expression: Expr) -> Option<i64> {
        let (value, epoch) = self.computed[expression.index()];
        (epoch == self.epoch).then_some(value)
    }

    fn compute(&mut self, table: &Expressions, mut wanted: Expr) -> i64 {
        loop {
            let value = match table.0[wanted.index()] {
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
            self.computed[wanted.index()] = (value, self.epoch);
            let Some(waiting) = self.stack.pop() else { return value };
            wanted = waiting;
        }
    }
}

//! Sizes as the bytecode holds them: one flat table of expressions.

mod evaluate;

use std::collections::HashMap;

use tenstow_core::DType;
use tenstow_core::index::IndexVec;

pub use self::evaluate::Evaluator;
use crate::dim::{Atom, Dim, Kind, LARGEST_SIZE, Real, SymbolId, floor_div};

// Instructions hold many of these, so each takes only 32 bits.
tenstow_core::index::define_index_type! {
    /// A position in an [`Expressions`] table, which stands for a size.
    pub struct Expr = u32;
}

/// A function of two 64-bit integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    /// The sum, which wraps.
    Add,
    /// The product, which wraps.
    Mul,
    /// The quotient, rounded down. It is 0 for a divisor of 0.
    FloorDiv,
    /// The smaller of the two.
    Min,
    /// The larger of the two.
    Max,
    /// The first, unless that is 1, and then the second.
    Broadcast,
    /// A function on the bits of `f64`s.
    Real(Real),
}

/// One expression in an [`Expressions`] table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Entry {
    /// A constant.
    Fixed(i64),
    /// The present value of a symbol.
    Symbol(SymbolId),
    /// A function of two earlier entries.
    Apply(Function, Expr, Expr),
}

/// Every size that a program needs. Entries refer only to earlier ones.
pub type Expressions = IndexVec<Expr, Entry>;

impl Function {
    /// The function's value. It cannot fail: the program's checks judge the results.
    fn apply(self, a: i64, b: i64) -> i64 {
        match self {
            Self::Add => a.wrapping_add(b),
            Self::Mul => a.wrapping_mul(b),
            Self::FloorDiv => floor_div(a, b),
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::Real(function) => function.evaluate(a, b),
            Self::Broadcast if a == 1 => b,
            Self::Broadcast => a,
        }
    }
}

/// Builds an [`Expressions`] table in which nothing is computed twice.
#[derive(Default)]
pub struct ExpressionsBuilder {
    table: Expressions,
    entries: HashMap<Entry, Expr>,
    atoms: HashMap<Atom, Expr>,
}

impl ExpressionsBuilder {
    /// The entry that computes `dim`.
    pub fn add(&mut self, dim: &Dim) -> Expr {
        let mut parts = Vec::new();
        for term in dim.terms() {
            let mut factors: Vec<_> = term.factors.iter().map(|atom| self.atom(atom)).collect();
            factors.extend((term.coefficient != 1).then(|| self.entry(Entry::Fixed(term.coefficient))));
            parts.push(self.fold(Function::Mul, factors));
        }
        if dim.constant != 0 || parts.is_empty() {
            parts.push(self.entry(Entry::Fixed(dim.constant)));
        }
        self.fold(Function::Add, parts)
    }

    /// Whether any entry so far depends on `symbol`.
    pub fn uses(&self, symbol: SymbolId) -> bool {
        self.entries.contains_key(&Entry::Symbol(symbol))
    }

    /// The finished table.
    pub fn finish(self) -> Expressions {
        self.table
    }

    fn atom(&mut self, atom: &Atom) -> Expr {
        if let Some(&known) = self.atoms.get(atom) {
            return known;
        }
        let result = match atom.kind() {
            Kind::Symbol(symbol) => return self.entry(Entry::Symbol(symbol.index)),
            Kind::FloorDiv(a, b) => self.apply(Function::FloorDiv, [a, b]),
            Kind::Min(a, b) => self.apply(Function::Min, [a, b]),
            Kind::Max(a, b) => self.apply(Function::Max, [a, b]),
            Kind::Product(a, b) => self.apply(Function::Mul, [a, b]),
            Kind::Real(function, a, b) => self.apply(Function::Real(*function), [a, b]),
            Kind::Broadcast(members) => self.apply(Function::Broadcast, members),
            // Shifting up drops the high bits, and shifting back extends the sign.
            Kind::Wrap(a, DType::I32) => self.apply(Function::FloorDiv, [&(a * (1 << 32)), &Dim::of(1 << 32)]),
            Kind::Sum(a) | Kind::Wrap(a, _) => self.add(a),
            Kind::Saturate(a) => {
                let raised = self.apply(Function::Max, [a, &Dim::of(-LARGEST_SIZE)]);
                let highest = self.entry(Entry::Fixed(LARGEST_SIZE));
                self.entry(Entry::Apply(Function::Min, raised, highest))
            }
        };
        self.atoms.insert(atom.clone(), result);
        result
    }

    fn apply<'a>(&mut self, function: Function, arguments: impl IntoIterator<Item = &'a Dim>) -> Expr {
        let arguments = arguments.into_iter().map(|dim| self.add(dim)).collect();
        self.fold(function, arguments)
    }

    fn fold(&mut self, function: Function, arguments: Vec<Expr>) -> Expr {
        arguments.into_iter().reduce(|a, b| self.entry(Entry::Apply(function, a, b))).expect("there is an argument")
    }

    fn entry(&mut self, entry: Entry) -> Expr {
        *self.entries.entry(entry).or_insert_with(|| self.table.push(entry))
    }
}

//! Sizes as the bytecode holds them: one flat table.

use std::collections::HashMap;

use tenstow_core::DType;

use crate::dim::{Atom, Dim, Kind, LARGEST_SIZE, Real, floor_div};

/// An entry of an [`Expressions`] table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Expr(pub u32);

impl Expr {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    Add,
    Mul,
    FloorDiv,
    Min,
    Max,
    Broadcast,
    Real(Real),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Entry {
    Fixed(i64),
    Symbol(usize),
    Apply(Function, Expr, Expr),
}

/// Every size that a program needs. Entries refer only to earlier ones.
#[derive(Debug, Default)]
pub struct Expressions(pub Vec<Entry>);

impl Function {
    /// It cannot fail: the program's checks judge the results.
    pub fn apply(self, a: i64, b: i64) -> i64 {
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

    /// The table.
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
            Kind::Wrap(a, _) => self.add(a),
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
        *self.entries.entry(entry).or_insert_with(|| {
            self.table.0.push(entry);
            Expr(self.table.0.len() as u32 - 1)
        })
    }
}

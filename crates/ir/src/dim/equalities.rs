//! What the checks of a graph teach about its sizes.

use std::collections::HashMap;

use super::{Atom, Dim, gcd};

/// Equalities that are checked before a run, and that the compiler may therefore rely on.
#[derive(Clone, Debug, Default)]
pub struct Equalities {
    rules: HashMap<Atom, Dim>,
    rewritten: HashMap<Atom, Dim>,
}

impl Equalities {
    /// How many equalities have been learnt.
    pub fn count(&self) -> usize {
        self.rules.len()
    }

    /// Learns that `difference` is zero, if that can be solved for the most deeply nested of the parts that are known
    /// last. So a size never comes to depend on a symbol that is known later than it was.
    pub fn learn_zero(&mut self, difference: &Dim) {
        let difference = self.simplify(difference);
        let Some(first) = difference.terms().first().and_then(|term| term.coefficient.checked_abs()) else { return };
        let common = difference.all_terms().fold(first, |common, term| gcd(common, term.coefficient));
        let difference = difference.divide_exactly(&Dim::of(common)).unwrap_or(difference);

        let rank = |atom: &Atom| (atom.known_from(), atom.depth());
        let highest = difference.atoms().map(rank).max();
        let solvable = difference.terms().iter().find(|term| match &term.factors[..] {
            [atom] if matches!(term.coefficient, 1 | -1) && Some(rank(atom)) == highest => {
                difference.atoms().filter(|&other| other == atom).count() == 1
            }
            _ => false,
        });
        if let Some(term) = solvable {
            let atom = term.factors[0].clone();
            self.rules.insert(atom.clone(), Dim::from(atom) - &difference * term.coefficient);
            self.rewritten.clear();
        }
    }

    /// An equal size, without the parts that have been solved for.
    pub fn simplify(&mut self, dim: &Dim) -> Dim {
        if self.rules.is_empty() || dim.fixed().is_some() {
            return dim.clone();
        }
        dim.map_atoms(|atom| self.simplify_atom(atom))
    }

    fn simplify_atom(&mut self, atom: &Atom) -> Dim {
        if let Some(known) = self.rewritten.get(atom) {
            return known.clone();
        }
        // Rules can lead back to the atom; there it stands for itself.
        let itself = Dim::from(atom.clone());
        self.rewritten.insert(atom.clone(), itself.clone());
        let next = self.rules.get(atom).cloned().unwrap_or_else(|| atom.rebuild(|argument| self.simplify(argument)));
        let result = if next == itself { next } else { self.simplify(&next) };
        self.rewritten.insert(atom.clone(), result.clone());
        result
    }
}

//! The program that a model compiles to.
//!
//! This crate is internal to Tenstow and has no stable API; use the `tenstow` crate.
#![allow(missing_docs)]

pub mod bytecode;
pub mod dim;
pub mod disassemble;
mod evaluate;
pub mod expr;

pub use evaluate::Sizes;
pub use expr::{Expr, Expressions, ExpressionsBuilder};

/// The most axes that a tensor can have.
pub const MAX_RANK: usize = 64;
/// The most elements that one `ReadDims` instruction reads.
pub const MAX_READ: usize = 64;

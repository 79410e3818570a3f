//! The program that a model compiles to. The compiler writes it, a `.stow` file stores it, and the VM runs it.
//!
//! | Module | Holds |
//! |---|---|
//! | [`dim`] | Symbolic sizes in a canonical form, with which the compiler reasons |
//! | [`expr`] | The same sizes as a flat table, and their evaluation at run time |
//! | [`bytecode`] | The instructions, and the [`Executable`](bytecode::Executable) around them |
//! | [`decoder`] | What the inputs of a language model mean, and the types of its KV cache |
//! | [`verify()`] | The checks of a program that need no sizes |
//! | [`target`] | How a device wants a weight packed, and which launches fall back to the host |
//! | [`disassemble`] | The program as text |
//!
//! This crate is internal to Tenstow and has no stable API; use the `tenstow` crate.

pub mod bytecode;
pub mod decoder;
pub mod dim;
pub mod disassemble;
pub mod expr;
pub mod target;
mod verify;

pub use expr::{Expr, Expressions, ExpressionsBuilder};
pub use verify::verify;

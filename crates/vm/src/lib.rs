//! The bytecode that models compile to, and the machine that binds it to shapes and runs it.
//!
//! This crate is internal to Tenstow and has no stable API; use the `tenstow` crate.

mod arguments;
mod arrange;
mod binder;
mod binding;
mod bindings;
mod cache;
mod execution;
mod frame;
mod interpreter;
mod launcher;
mod machine;
mod module;
mod pieces;
mod plan;
mod rehearsal;
mod residence;
mod rows;
pub mod stow;
mod tenants;
mod weights;
mod workspace;

pub use execution::{Timing, Usage};
pub use interpreter::{Input, Interpreter};
pub use module::Module;
pub use plan::{Given, Plan};
pub use rehearsal::Fallback;
pub use tenants::Tenant;

//! The virtual machine, which binds a program to shapes, gets its memory, and runs it or plans it.
//!
//! Each part imports only those above it.
//!
//! | Part | Job | Add here |
//! |---|---|---|
//! | `pools` | The pools and budgets of a program's devices | |
//! | `weights` | Lays weights out, loads them, and keeps as many resident as fit | A rule for evicting weights |
//! | `demand` | What a run leaves out when it asks for only some outputs | |
//! | `module` | A program on its devices | |
//! | [`stow`] | Reads and writes `.stow` files | The code of a new instruction or primitive |
//! | `bind` | Turns one region, at given sizes, into steps over packed arenas | An instruction that runs inside a region |
//! | `exec` | Walks from region to region, and gets each its memory | An instruction that runs between regions; a rule for evicting arenas |
//! | `plan` | Drives `exec` as a dry run, and reports its memory | A figure of the plan |
//! | `variants` | Chooses among a model's programs, and has more compiled | |
//! | `run` | Drives `exec` on real tensors, under a lease | A new kind of step |
//! | `decoder` | Feeds a language model tokens, and fits its context into the limits | A kind of input that a decoder fills |
//!
//! The instructions are declared in `tenstow-ir`. Kernels are the back ends': the VM knows them only through
//! [`Backend`](tenstow_core::Backend).
//!
//! This crate is internal to Tenstow and has no stable API; use the `tenstow` crate.

mod bind;
mod decoder;
mod demand;
mod exec;
mod module;
mod plan;
mod pools;
mod run;
pub mod stow;
mod variants;
mod weights;

pub use bind::ArenaAllocation;
pub use decoder::{Decoder, DecoderPlan, decoder_cache, plan_decoder};
pub use module::Module;
pub use plan::{Coverage, DataSize, Fallback, Plan, PlannedInput, plan};
pub use run::{Input, ModelSession, RunOptions, Session, Target, Timing, Usage};
pub use variants::{Compiler, Variant, Variants};

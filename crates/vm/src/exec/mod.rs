//! The interpreter, which walks a program from region to region and gets each region its memory.
//!
//! A real run and a dry run both go through it, and differ only in their [`Effects`], which is why a plan is exact.
//!
//! An instruction that runs between regions gets its arm in [`interpreter`]. [`acquire`] says what a run gives up when
//! memory is short, [`ladder`] how small its tiles and its scratch become, and [`workspace`] when a session's arenas are evicted or shrink.

mod acquire;
mod arguments;
mod effects;
mod frame;
mod interpreter;
mod kv_cache;
mod ladder;
mod refusal;
mod workspace;

pub(crate) use arguments::Arguments;
pub(crate) use effects::{Effects, Loop, Passage, ReadSource, ReadyRegion};
pub(crate) use frame::{Frame, Seen};
pub(crate) use interpreter::Interpreter;
pub(crate) use kv_cache::{KvCaches, full_kv_shape};
pub(crate) use refusal::advice;
pub(crate) use workspace::{ArenaPolicy, LockedWorkspace};

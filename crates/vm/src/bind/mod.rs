//! The binder, which turns one region of bytecode, at the present sizes, into a [`Binding`]: a list of steps with
//! prepared kernels, over storages that have their offsets in packed arenas.
//!
//! An instruction that runs inside a region gets its arm in [`binder`], which lists the region's [`operations`]. Where
//! memory is short, [`tiles`] rewrites that list, and [`steps`] goes through it. [`launch`] checks and prepares each launch, by way of [`streaming`] if
//! a weight is not resident and of [`host_fallback`] if the device does not support it.
//! [`textures`] puts in the caller's textures, [`unified`] takes out the copies that unified memory does without, [`arena`]
//! then assigns the offsets, and [`cache`] keeps the result for later runs. [`growth`] adapts that result as the KV caches grow,
//! and [`replay`] notes which of its launches repeat.

mod allocations;
mod arena;
mod binder;
mod binding;
mod cache;
mod growth;
mod host_fallback;
mod kernels;
mod kv_layout;
mod launch;
mod operations;
mod registers;
mod replay;
mod steps;
mod streaming;
mod textures;
mod tiles;
mod unified;

pub use allocations::ArenaAllocation;
pub(crate) use allocations::{arena_allocations, describe_step};
pub(crate) use binder::Env;
pub(crate) use binding::{
    Binding, DevicePart, Extent, ImageId, Location, Repeat, Selection, SlotId, Squeeze, Step, Storage, StorageId,
    TextureEdge, WeightRead, Work,
};
pub(crate) use cache::BindingCache;
pub(crate) use cache::Bindings;
pub(crate) use kv_layout::{KvCacheId, KvLayout};
pub(crate) use replay::{Fingerprint, Replay, SHORTEST, Stretch};

//! The binder, which turns one region of bytecode, at the present sizes, into a [`Binding`]: a list of steps with
//! prepared kernels, over storages that have their offsets in packed arenas.
//!
//! An instruction that runs inside a region gets its arm in [`binder`]. [`launch`] checks and prepares each launch, by
//! way of [`streaming`] if a weight is not resident and of [`host_fallback`] if the device does not support it.
//! [`textures`] puts in the caller's textures, [`arena`] then assigns the offsets, and [`cache`] keeps the result for
//! later runs. [`growth`] adapts that result as the KV caches grow, and [`replay`] notes which of its launches repeat.

mod arena;
mod binder;
mod binding;
mod cache;
mod growth;
mod host_fallback;
mod kv_layout;
mod launch;
mod registers;
mod replay;
mod streaming;
mod textures;

pub(crate) use binder::Env;
pub(crate) use binding::{
    Binding, DevicePart, Extent, ImageId, Location, Selection, SlotId, Step, StorageId, TextureEdge, WeightRead, Work,
};
pub(crate) use cache::BindingCache;
pub(crate) use kv_layout::{KvCacheId, KvLayout};
pub(crate) use replay::{Fingerprint, Replay, SHORTEST, Stretch};

//! Allocation as arithmetic: offsets and sizes, with no device behind them.
//!
//! | Module | Job |
//! |---|---|
//! | `classes` | The size classes of a pool |
//! | `lists` | Linked lists of page numbers |
//! | `slabs` | The slab allocator of a pool: which slots of which pages are free |
//! | `arena` | The planner, which gives offsets in one arena to buffers with known lifetimes |
//! | `planes` | The planner for textures, which share whole images instead |
//!
//! A new way to pack an arena is a module in `arena`. Whatever needs a driver or a lock belongs in `tenstow-core`.
//!
//! This crate is internal to Tenstow and has no stable API; use the `tenstow` crate.

#![forbid(unsafe_code)]

mod arena;
mod classes;
mod lists;
mod planes;
mod slabs;

pub use arena::{Arena, Lifetime, pack};
pub use classes::{Class, SizeClasses};
pub use planes::{Plane, share_images};
pub use slabs::{Slabs, Slot, UNSHARED_PAGES};

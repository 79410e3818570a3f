//! A program's weights: where they lie, how they are read, and which of them are on their devices now.
//!
//! Weights become resident, and are evicted, in chunks. [`layout`] orders the chunks by how much they deserve the memory,
//! and [`residency`] keeps the first so many, so a new rule for evicting weights goes into one of those two. A weight that
//! is not resident is streamed: each run reads it, whole, in [`slices`] or by [`rows`].

mod layout;
mod load;
mod residency;
mod rows;
mod section;
pub(crate) mod slices;
mod store;

pub(crate) use layout::{ChunkId, WeightSlot};
pub(crate) use load::Loading;
pub(crate) use residency::{Fill, MIN_SLICE_BYTES, PinnedWeights, Residency, ResidencySnapshot, SliceSize};
pub(crate) use rows::Rows;
pub(crate) use section::{CHECKSUM_BYTES, Section, Sections, WeightFile, has_checksum};
pub(crate) use store::Weights;

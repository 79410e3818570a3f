//! One file for each command.

pub mod bench;
pub mod compile;
pub mod completions;
mod data_sizes;
pub mod devices;
#[cfg(feature = "generate")]
pub mod generate;
pub mod inspect;
mod loaded;
pub mod plan;
pub mod run;

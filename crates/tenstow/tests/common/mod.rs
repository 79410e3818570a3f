//! What the tests share.

#![allow(dead_code, unused_imports, unsafe_code)]

pub mod coherence;
pub mod gpus;
mod models;
pub mod networks;

pub use models::*;

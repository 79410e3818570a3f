//! What the tests share.

#![allow(dead_code, unused_imports, unsafe_code)]

pub mod coherence;
pub mod gpus;
pub mod images;
mod models;
pub mod networks;
pub mod operations;
pub mod random_steps;

pub use models::*;

//! What the tests share. The GPUs and the models are also those of the `tenstow` crate's tests.

#![allow(dead_code, unsafe_code)]

pub mod drivers;
#[path = "../../../tenstow/tests/common/gpus.rs"]
pub mod gpus;
#[path = "../../../tenstow/tests/common/models.rs"]
pub mod models;

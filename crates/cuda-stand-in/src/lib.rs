//! A stand-in for NVIDIA's driver and for cuBLASLt, for tests only. It says nothing about speed.
//!
//! It does queued work as late as CUDA's rules allow: only when something waits for it, and only as much as that wait
//! covers. So a missing dependency gives wrong data, and memory that is freed too early is reported as a fault. Card 0
//! is an sm_90 with stream-ordered allocation, and card 1 an sm_75 without. Kernels and GEMMs are computed on the host.
//!
//! `STAND_IN_VERSION` and `STAND_IN_ARCHITECTURE` make it another driver, such as 11000, or card 0 another card.
//! `STAND_IN_MEBIBYTES` is the memory of each card, which is otherwise 256.
//!
//! | Module | Job |
//! |---|---|
//! | `driver`, `cublas` | The exported functions of `libcuda` and of cuBLASLt. A newly used function goes here |
//! | `controls` | The exported functions by which tests inject failures and count what happened |
//! | `export` | The macro that exports a function, and reports misuse |
//! | `machine` | The streams, events and memory of the two cards, and the queued work |
//! | `cubin`, `kernels` | Reads a compiled kernel's signature, and runs its source on the host |
//! | `audit` | Logs each launch and how its warps use memory, for `scripts/gpu-audit` |
//!
//! This crate is internal to Tenstow and has no stable API; use the `tenstow` crate.

#![allow(unsafe_code)]

mod audit;
mod controls;
mod cubin;
mod cublas;
mod driver;
mod export;
mod kernels;
mod machine;

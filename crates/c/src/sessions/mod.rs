//! Loading, describing and running models. Each module imports only those above it.
//!
//! | Module | Job |
//! |---|---|
//! | `signature` | What a model takes and returns |
//! | `feed` | From a value to a run's input |
//! | `queue` | The threads of `RunAsync` |
//! | `runner` | Runs a model from any number of threads, from values to values |
//! | `session` | `OrtSession`: loading, and what a model declares |
//! | `metadata` | What a model's file says about it |
//! | `run`, `binding` | `Run` and `RunAsync`, and I/O binding |

pub mod binding;
mod feed;
pub mod metadata;
mod queue;
pub mod run;
mod runner;
pub mod session;
mod signature;

//! What a program sets before it loads or runs a model. Each module imports only those above it.
//!
//! | Module | Job |
//! |---|---|
//! | `environment` | `OrtEnv`, and the threads that its sessions may share |
//! | `options` | The options of a session, and the device that they open |
//! | `providers` | Execution providers, as names for devices |
//! | `run_options` | The options of a run |

pub mod environment;
pub mod options;
pub mod providers;
pub mod run_options;

//! Real runs. A [`Session`] takes the caller's tensors and asks for a lease, [`execution`] gives the interpreter its
//! effects, and [`launch`] carries out each step of a binding on its device.

mod execution;
mod inputs;
mod launch;
mod session;

pub use execution::{Timing, Usage};
pub use inputs::Input;
pub use session::Session;

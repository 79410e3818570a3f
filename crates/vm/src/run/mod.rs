//! Real runs. A [`Session`] takes the caller's tensors and asks for a lease, [`real_run`] gives the interpreter its
//! effects, and [`steps`] carries out each step of a binding on its device.

mod inputs;
mod real_run;
mod session;
mod steps;

pub use inputs::Input;
pub use real_run::{Timing, Usage};
pub use session::Session;

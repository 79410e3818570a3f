//! Real runs. A [`Session`] takes the caller's tensors and asks for a lease, [`real_run`] gives the interpreter its
//! effects, and [`steps`] carries out each step of a binding on its device. [`inputs`] and [`outputs`] look after the
//! caller's memory, and [`switching`] takes each call to the session of its variant.

mod inputs;
mod outputs;
mod real_run;
mod session;
mod steps;
mod switching;

pub use inputs::Input;
pub use outputs::Target;
pub use real_run::{Timing, Usage};
pub use session::{RunOptions, Session};
pub use switching::ModelSession;

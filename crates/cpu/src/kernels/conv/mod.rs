//! Kernels that slide a window over channels-last images.
//!
//! `float` chooses a convolution's algorithm among `im2col`, `indirect` and `winograd`, which all end in a GEMM.
//! `depthwise_pool` needs no GEMM, and reads and writes through `channels`.
//! `planar` and `separable_pool` take over where the channels are too few for those. All of them find their taps through
//! `geometry`.

mod channels;
mod depthwise_pool;
mod float;
mod geometry;
mod global_mean;
mod im2col;
mod indirect;
mod planar;
mod separable_pool;
mod winograd;

pub use depthwise_pool::DepthwisePool;
pub use float::Conv;
pub use global_mean::GlobalMean;
pub use im2col::{Im2col, Origin};
pub use indirect::Indirect;
pub use planar::Planar;
pub use separable_pool::SeparablePool;

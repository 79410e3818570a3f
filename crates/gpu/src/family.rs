//! The families of kernels.

/// The two sets of kernels. They differ in their GEMM and their convolution, and in the size of all tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// For a card with many compute units and fast local memory, through which large work-groups share tiles.
    Discrete,
    /// For a phone's or an integrated GPU: tiles in 64 registers, work-groups of 64, and textures.
    Mobile,
}

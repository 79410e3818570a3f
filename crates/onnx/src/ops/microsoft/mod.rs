//! The larger families of `com.microsoft`, the domain of ONNX Runtime's contrib operators. They build on the lowerings
//! of the standard operators.

pub(super) mod attention;
mod block_gather;
pub(super) mod diffusion;
pub(super) mod embedding;
pub(super) mod group_query;
pub(super) mod quantized;
pub(super) mod rotary;
pub(super) mod weight_only;

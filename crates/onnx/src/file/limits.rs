//! Limits on what a file may ask for. They lie far above real models, and keep a damaged file from exhausting the stack
//! or the memory.

use tenstow_core::{Result, ensure};
use tenstow_ir::bytecode::MAX_RANK;
use tenstow_ir::dim::Dim;

/// How deeply subgraphs and function calls may nest. Protobuf's own limit of 100 messages allows no more.
pub(crate) const MAX_NESTED: usize = 30;

/// How many nodes a model may have once its functions are inlined.
pub(crate) const MAX_NODES: usize = 1 << 21;

/// How many operations that do not simplify may nest in one size.
const MAX_SIZE_DEPTH: usize = 400;

/// Refuses a shape that has too many axes, or whose size expressions nest too deeply.
pub(crate) fn require_shape(shape: &[Dim]) -> Result<()> {
    ensure!(shape.len() <= MAX_RANK, TooLarge, "a tensor would have rank {}, but the limit is {MAX_RANK}", shape.len());
    require_sizes(shape)
}

/// Refuses size expressions that nest too deeply.
pub(crate) fn require_sizes(sizes: &[Dim]) -> Result<()> {
    let is_shallow = sizes.iter().all(|size| size.depth() <= MAX_SIZE_DEPTH);
    ensure!(is_shallow, TooLarge, "a size would be an expression more than {MAX_SIZE_DEPTH} operations deep");
    Ok(())
}

//! Attention that never builds the whole score matrix, in the manner of flash attention, and the KV cache that it reads.
//!
//! The heads that share their keys and values make a *group*, and are computed together, so that those are read once.
//!
//! | Module | Holds |
//! |---|---|
//! | `scoring` | Bands, and what happens to a score between the product and the softmax |
//! | `kv_rows` | Keys and values in each of their types |
//! | `groups` | The operands of each group |
//! | `panels` | The kernel for many queries |
//! | `append` | The kernel that writes rows of a KV cache |

mod append;
mod groups;
mod kv_rows;
mod panels;
mod scoring;

pub use append::KvAppend;
pub use scoring::Scoring;
use tenstow_core::{Launch, Result};

use crate::context::{Cpu, CpuKernel};

/// Chooses the kernel for a launch of attention.
pub fn prepare(cpu: &Cpu, scoring: Scoring, launch: Launch<'_>) -> Result<Box<dyn CpuKernel>> {
    let groups = groups::Groups::new(scoring.masking, launch)?;
    Ok(Box::new(panels::PanelAttention::new(cpu, scoring, groups)))
}

//! Attention that never builds the whole score matrix, in the manner of flash attention, and the KV cache that it reads.
//!
//! The heads that share their keys and values make a *group*, and are computed together, so that those are read once.
//!
//! | Module | Holds |
//! |---|---|
//! | `scoring` | Bands, and what happens to a score between the product and the softmax |
//! | `kv_rows` | Keys and values in each of their types |
//! | `groups` | The operands of each group |
//! | `pairs` | Factors as pairs of `bfloat16` |
//! | `panels` | The kernel for many queries |
//! | `row_tiles`, `decoding` | The products of a few queries, and their kernel |
//! | `append` | The kernel that writes rows of a KV cache |

mod append;
mod decoding;
mod groups;
mod kv_rows;
mod pairs;
mod panels;
mod row_tiles;
mod scoring;

pub use append::KvAppend;
pub use scoring::Scoring;
use tenstow_core::{DType, Launch, Result};

use crate::context::{Cpu, CpuKernel};
use crate::simd::{Isa, MAX_LANES};

/// The fewest rows that go in a panel. With fewer, most lanes would be padding.
const MIN_PANEL_ROWS: usize = 4;

/// The most rows of a group that read a KV cache faster as they are than in a panel.
fn max_decoding_rows(isa: Isa) -> usize {
    if isa.lanes() == MAX_LANES { 24 } else { 16 }
}

/// Chooses the kernel for a launch of attention.
pub fn prepare(cpu: &Cpu, scoring: Scoring, allows_bf16: bool, launch: Launch<'_>) -> Result<Box<dyn CpuKernel>> {
    let groups = groups::Groups::new(scoring.masking, launch)?;
    let is_cache = groups.heads > 1 || groups.dtypes != [DType::F32; 2];
    Ok(if groups.rows() < MIN_PANEL_ROWS || (is_cache && groups.rows() <= max_decoding_rows(cpu.isa)) {
        Box::new(decoding::DecodingAttention::new(cpu, scoring, groups))
    } else {
        Box::new(panels::PanelAttention::new(cpu, scoring, groups, allows_bf16 && cpu.isa.multiplies_bf16()))
    })
}

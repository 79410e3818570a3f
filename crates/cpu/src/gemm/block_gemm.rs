//! The loops of a GEMM by block-quantised weights, and the choice of its microkernel.

use tenstow_core::Packing;
use tenstow_core::primitive::{Activation, BlockQuant};

use super::gemv::PREFETCH_DISTANCE;
use super::microkernel::{BlockInt8Microkernel, ByteProducts, DequantMicrokernel, QuantizedPanel};
use super::quantized_lhs::LhsQuantizer;
use super::{BlockQuantRhs, Blocking, Gemm, GemmOutput, GemmShape, Microkernel, Task};
use crate::context::Cpu;
use crate::elementwise::activate;
use crate::simd::{Isa, MAX_PANEL_WIDTH, prefetch};
use crate::view::Matrix;

/// The most rows for which weights become floats in registers. Each tile does that anew.
const MAX_DEQUANT_ROWS: usize = 8;

/// How block-quantised weights are multiplied.
#[derive(Clone, Copy)]
pub enum BlockMethod {
    /// As integers, by an LHS that is quantised first.
    Integers(LhsQuantizer),
    /// As floats that are made in registers.
    FloatsInRegisters,
    /// As floats that are made in scratch, a cache block at a time.
    FloatsInScratch,
}

impl BlockMethod {
    /// The arrangement of such weights, which suits any number of rows.
    pub fn packing(isa: Isa, blocks: BlockQuant, columns: usize) -> Packing {
        match LhsQuantizer::new(isa, blocks) {
            Some(_) => BlockInt8Microkernel::<4>::packing(isa, columns, 0),
            None => DequantMicrokernel::<4>::packing(isa, columns, 0),
        }
    }

    /// The method for GEMMs of this shape, and their cut into tasks.
    pub fn choose(cpu: &Cpu, blocks: BlockQuant, shape: GemmShape) -> (Self, Blocking) {
        match LhsQuantizer::new(cpu.isa, blocks) {
            Some(quantizer) => {
                let tile_rows = BlockInt8Microkernel::<4>::tile(cpu.isa).rows;
                (Self::Integers(quantizer), Blocking::for_block_int8(cpu, shape, tile_rows))
            }
            None if shape.rows <= MAX_DEQUANT_ROWS => (Self::FloatsInRegisters, Blocking::new(cpu, shape)),
            None => (Self::FloatsInScratch, Blocking::new(cpu, shape)),
        }
    }

    /// The bytes that one thread needs as the scratch of its [`Gemm`].
    pub fn scratch_bytes(self, blocking: &Blocking) -> usize {
        let floats = match self {
            Self::Integers(quantizer) => blocking.max_rows() * quantizer.row_length(blocking.k),
            Self::FloatsInRegisters => 0,
            Self::FloatsInScratch => blocking.k_block * blocking.width,
        };
        floats * size_of::<f32>()
    }

    /// Computes the task's part of the output of `gemm`, whose RHS is `rhs`.
    pub fn multiply(self, gemm: &Gemm<'_>, lhs: Matrix<'_>, rhs: &BlockQuantRhs<'_>, task: &Task) {
        let (isa, bits, rows) = (gemm.isa, rhs.blocks.bits, lhs.block(task.rows.clone(), 0..gemm.blocking.k));
        match self {
            Self::Integers(quantizer) => {
                let (lhs, mut is_quantized) = (quantizer.rows_in(rows.grid, gemm.scratch.of()), task.same_rows);
                by_panels(gemm, rhs, task, ByteProducts::of(isa).signed_weights, &mut |rhs, output| {
                    if !std::mem::replace(&mut is_quantized, true) {
                        quantizer.quantize(rows, if rhs.zeros.is_some() { 1.0 } else { rhs.common_zero }, lhs);
                    }
                    match bits {
                        4 => BlockInt8Microkernel::<4> { lhs, rhs, output }.run(isa),
                        _ => BlockInt8Microkernel::<8> { lhs, rhs, output }.run(isa),
                    }
                });
            }
            Self::FloatsInRegisters => by_panels(gemm, rhs, task, false, &mut |rhs, output| match bits {
                2 => DequantMicrokernel::<2> { lhs: rows, rhs, output }.run(isa),
                4 => DequantMicrokernel::<4> { lhs: rows, rhs, output }.run(isa),
                _ => DequantMicrokernel::<8> { lhs: rows, rhs, output }.run(isa),
            }),
            Self::FloatsInScratch => gemm.multiply(lhs, task),
        }
    }
}

/// Calls `microkernel` for each panel of the task over the whole of K, and then applies the epilogue's function.
fn by_panels(
    gemm: &Gemm<'_>,
    rhs: &BlockQuantRhs<'_>,
    task: &Task,
    as_signed: bool,
    microkernel: &mut dyn FnMut(QuantizedPanel<'_>, GemmOutput<'_>),
) {
    let (Gemm { isa, blocking, output, .. }, Task { rows, panels, .. }) = (*gemm, task);
    if !task.same_rows {
        // No earlier panel has asked for what the first one starts with.
        let [scales, zeros] = rhs.stored_parameters(blocking, panels.start);
        for bytes in [gemm.stored(panels.start, 0..blocking.k), scales, zeros] {
            bytes.iter().take(PREFETCH_DISTANCE).step_by(64).for_each(|byte| prefetch(byte.as_ptr()));
        }
    }
    let (blocks, mut bias_buffer) = (blocking.k.div_ceil(rhs.blocks.rows), [0.0; MAX_PANEL_WIDTH]);
    for panel in panels.clone() {
        let output = gemm.panel_output(rows.clone(), panel, &mut bias_buffer);
        microkernel(rhs.panel(isa, blocking, panel, 0..blocks, as_signed), output);
    }
    let function = output.activation.filter(|activation| !matches!(activation, Activation::Clamp(..)));
    let columns = panels.start * blocking.width..blocking.panel_columns(panels.end - 1).end;
    activate(isa, function, output.out.block(rows.clone(), columns));
}

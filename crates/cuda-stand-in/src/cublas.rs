//! cuBLASLt's functions, for sums in `float32`. An algorithm here relies on all that it was promised: it faults on a matrix that
//! is less aligned, and overwrites the whole workspace. Card 1 has none for a batch, and calls a large one invalid.

#![allow(non_snake_case, clippy::too_many_arguments)]

use std::collections::BTreeMap;

use half::{bf16, f16};

use crate::driver::context;
use crate::export::{REFUSED, Status, export, require};
use crate::machine::{Machine, Work};

const INVALID_VALUE: u32 = 7;
const REAL_32: u32 = 0;
const REAL_16: u32 = 2;
const REAL_BFLOAT: u32 = 14;
const COMPUTE_32: u32 = 68;
const COMPUTE_TF32: u32 = 77;

// The numbers of attributes and of epilogues, from `cublasLt.h`.
const BATCH_COUNT: u32 = 5;
const BATCH_STRIDE: u32 = 6;
const TRANSPOSE_A: u32 = 3;
const TRANSPOSE_B: u32 = 4;
const EPILOGUE: u32 = 7;
const BIAS_POINTER: u32 = 8;
const MAX_WORKSPACE: u32 = 1;
/// The attributes for the least alignments of `A`, `B`, `C` and `D`.
const ALIGNMENTS: [u32; 4] = [5, 6, 7, 8];
const EPILOGUE_DEFAULT: u64 = 1;
const EPILOGUE_BIAS: u64 = 4;

/// One attribute of a descriptor.
pub struct Attribute {
    /// The size of the attribute's C type, which a caller must give to set it.
    bytes: usize,
    value: u64,
}

/// A descriptor's attributes, by number.
type Attributes = BTreeMap<u32, Attribute>;

fn int32(number: u32, value: u64) -> (u32, Attribute) {
    (number, Attribute { bytes: 4, value })
}

fn int64(number: u32, value: u64) -> (u32, Attribute) {
    (number, Attribute { bytes: 8, value })
}

/// One of cuBLASLt's opaque objects.
pub enum Descriptor {
    Handle { context: usize },
    Layout { dtype: u32, rows: usize, columns: usize, leading: usize, attributes: Attributes },
    Operation { compute_type: u32, attributes: Attributes },
    Preference { attributes: Attributes },
}

#[derive(Clone, Copy, PartialEq)]
struct Matrix {
    dtype: u32,
    address: usize,
    /// The rows and the columns, after any transposition.
    shape: [usize; 2],
    strides: [usize; 2],
    batch_stride: usize,
    count: usize,
}

/// A call of `cublasLtMatmul`: `D = alpha * A * B + beta * C + bias`.
#[derive(Clone)]
pub struct Gemm {
    /// `A`, `B`, `C` and `D`.
    matrices: [Matrix; 4],
    bias: Option<usize>,
    alpha: f32,
    beta: f32,
    rounds_factors: bool,
    workspace: usize,
    workspace_bytes: usize,
}

impl Machine {
    fn describe(&mut self, descriptor: Descriptor) -> usize {
        let name = self.fresh_address(0);
        self.descriptors.insert(name, descriptor);
        name
    }

    fn forget(&mut self, name: usize) -> Status {
        self.descriptors.remove(&name).map(drop).ok_or(INVALID_VALUE)
    }

    fn set(&mut self, name: usize, attribute: u32, value: *const u8, size: usize) -> Status {
        use Descriptor::{Layout, Operation, Preference};
        let Some(Layout { attributes, .. } | Operation { attributes, .. } | Preference { attributes }) =
            self.descriptors.get_mut(&name)
        else {
            return Err(INVALID_VALUE);
        };
        let attribute =
            attributes.get_mut(&attribute).filter(|attribute| attribute.bytes == size).ok_or(INVALID_VALUE)?;
        let mut bytes = [0; 8];
        // SAFETY: the caller passes `size` bytes, and no attribute has more than eight.
        unsafe { bytes.as_mut_ptr().copy_from(value, size) };
        attribute.value = u64::from_le_bytes(bytes);
        Ok(())
    }

    /// The GEMM that the descriptors describe, if they agree. `matrices` has the address and the layout of each.
    fn gemm(&self, handle: usize, operation: usize, matrices: [(usize, usize); 4]) -> Option<Gemm> {
        matches!(self.descriptors.get(&handle)?, &Descriptor::Handle { context: owner } if context() == Ok(owner))
            .then_some(())?;
        let Descriptor::Operation { compute_type, attributes: options } = self.descriptors.get(&operation)? else {
            return None;
        };
        let matrix = |index: usize| {
            let (address, layout) = matrices[index];
            let Descriptor::Layout { dtype, rows, columns, leading, attributes: batch } =
                self.descriptors.get(&layout)?
            else {
                return None;
            };
            let (mut shape, mut strides) = ([*rows, *columns], [1, *leading]);
            if [TRANSPOSE_A, TRANSPOSE_B].get(index).is_some_and(|transpose| options[transpose].value == 1) {
                shape.reverse();
                strides.reverse();
            }
            let (count, batch_stride) = (batch[&BATCH_COUNT].value as usize, batch[&BATCH_STRIDE].value as usize);
            (leading >= rows && !shape.contains(&0)).then_some(Matrix {
                dtype: *dtype,
                address,
                shape,
                strides,
                batch_stride,
                count,
            })
        };
        let matrices @ [a, b, c, d] = [matrix(0)?, matrix(1)?, matrix(2)?, matrix(3)?];
        let agree = [a.shape[0], b.shape[1]] == d.shape && a.shape[1] == b.shape[0] && c.shape == d.shape;
        let counts_agree = matrices.iter().all(|matrix| matrix.count == d.count) && (1..=65_535).contains(&d.count);
        let bias = match options[&EPILOGUE].value {
            EPILOGUE_DEFAULT => None,
            EPILOGUE_BIAS => Some(options[&BIAS_POINTER].value as usize),
            _ => return None,
        };
        let rounds_factors = *compute_type == COMPUTE_TF32;
        let types_agree =
            a.dtype == b.dtype && [c.dtype, d.dtype] == [REAL_32; 2] && (a.dtype == REAL_32 || !rounds_factors);
        (agree && counts_agree && types_agree).then_some(Gemm {
            matrices,
            bias,
            alpha: 0.0,
            beta: 0.0,
            rounds_factors,
            workspace: 0,
            workspace_bytes: 0,
        })
    }
}

impl Matrix {
    fn position(&self, batch: usize, row: usize, column: usize) -> usize {
        batch * self.batch_stride + row * self.strides[0] + column * self.strides[1]
    }

    fn bytes(&self) -> usize {
        (if self.dtype == REAL_32 { 4 } else { 2 })
            * (self.position(self.count - 1, self.shape[0] - 1, self.shape[1] - 1) + 1)
    }
}

impl Gemm {
    /// Computes the GEMM on the host, or returns `None` if any of its memory is not allocated.
    pub fn compute(&self, machine: &mut Machine, context: usize) -> Option<()> {
        let Self { matrices: [a, b, c, d], alpha, beta, .. } = *self;
        machine.bytes(context, self.workspace, self.workspace_bytes)?.fill(0xFF);
        let mut read = |address, bytes, dtype, mask: u32| {
            let bytes = machine.bytes(context, address, bytes)?;
            let (words, halves) = (bytes.as_chunks().0.iter(), bytes.as_chunks().0.iter());
            Some(match dtype {
                REAL_16 => halves.map(|&half| f16::from_ne_bytes(half).to_f32()).collect(),
                REAL_BFLOAT => halves.map(|&half| bf16::from_ne_bytes(half).to_f32()).collect(),
                _ => words.map(|&word| f32::from_bits(u32::from_ne_bytes(word) & mask)).collect::<Vec<_>>(),
            })
        };
        let mask = if self.rounds_factors { u32::MAX << 13 } else { u32::MAX };
        let (a_values, b_values) =
            (read(a.address, a.bytes(), a.dtype, mask)?, read(b.address, b.bytes(), b.dtype, mask)?);
        let addend = read(c.address, c.bytes(), REAL_32, u32::MAX)?;
        let bias =
            self.bias.map_or(Some(vec![0.0; d.shape[0]]), |bias| read(bias, 4 * d.shape[0], REAL_32, u32::MAX))?;

        let out = machine.bytes(context, d.address, d.bytes())?.as_chunks_mut().0;
        for (batch, column) in (0..d.count).flat_map(|batch| (0..d.shape[1]).map(move |column| (batch, column))) {
            let mut sums = vec![0.0; d.shape[0]];
            for k in 0..a.shape[1] {
                let (factor, start) = (b_values[b.position(batch, k, column)], a.position(batch, 0, k));
                sums.iter_mut()
                    .zip(a_values[start..].iter().step_by(a.strides[0]))
                    .for_each(|(sum, x)| *sum += x * factor);
            }
            for (row, sum) in sums.into_iter().enumerate() {
                let added = if beta == 0.0 { 0.0 } else { beta * addend[c.position(batch, row, column)] };
                out[d.position(batch, row, column)] = (alpha * sum + added + bias[row]).to_ne_bytes();
            }
        }
        Some(())
    }
}

export! {
    cublasLtCreate(machine, handle: &mut usize) { *handle = machine.describe(Descriptor::Handle { context: context()? }) }
    cublasLtDestroy(machine, handle: usize) { context().and_then(|_| machine.forget(handle))? }

    cublasLtMatrixLayoutCreate(machine, layout: &mut usize, dtype: u32, rows: usize, columns: usize, leading: usize) {
        require([REAL_32, REAL_16, REAL_BFLOAT].contains(&dtype), INVALID_VALUE)?;
        let attributes = [int32(BATCH_COUNT, 1), int64(BATCH_STRIDE, 0)].into();
        *layout = machine.describe(Descriptor::Layout { dtype, rows, columns, leading, attributes });
    }
    cublasLtMatmulDescCreate(machine, operation: &mut usize, compute_type: u32, scale_type: u32) {
        require([COMPUTE_32, COMPUTE_TF32].contains(&compute_type) && scale_type == 0, INVALID_VALUE)?;
        let defaults =
            [int32(TRANSPOSE_A, 0), int32(TRANSPOSE_B, 0), int32(EPILOGUE, EPILOGUE_DEFAULT), int64(BIAS_POINTER, 0)];
        *operation = machine.describe(Descriptor::Operation { compute_type, attributes: defaults.into() });
    }
    cublasLtMatmulPreferenceCreate(machine, preference: &mut usize) {
        let alignments = ALIGNMENTS.into_iter().map(|attribute| int32(attribute, 256));
        let attributes = alignments.chain([int64(MAX_WORKSPACE, 0)]).collect();
        *preference = machine.describe(Descriptor::Preference { attributes });
    }
    cublasLtMatrixLayoutSetAttribute(machine, of: usize, key: u32, value: *const u8, size: usize) { machine.set(of, key, value, size)? }
    cublasLtMatmulDescSetAttribute(machine, of: usize, key: u32, value: *const u8, size: usize) { machine.set(of, key, value, size)? }
    cublasLtMatmulPreferenceSetAttribute(machine, of: usize, key: u32, value: *const u8, size: usize) { machine.set(of, key, value, size)? }
    cublasLtMatrixLayoutDestroy(machine, layout: usize) { machine.forget(layout)? }
    cublasLtMatmulDescDestroy(machine, operation: usize) { machine.forget(operation)? }
    cublasLtMatmulPreferenceDestroy(machine, preference: usize) { machine.forget(preference)? }

    cublasLtMatmulAlgoGetHeuristic(
        machine, handle: usize, operation: usize, a: usize, b: usize, c: usize, d: usize, preference: usize, wanted: i32,
        result: &mut [u64; 12], found: &mut i32
    ) {
        let gemm = machine.gemm(handle, operation, [a, b, c, d].map(|layout| (0, layout))).ok_or(INVALID_VALUE)?;
        let Some(Descriptor::Preference { attributes: limits }) = machine.descriptors.get(&preference) else {
            return Err(INVALID_VALUE);
        };
        require(wanted == 1, INVALID_VALUE)?;
        let [a, b, c, d] = ALIGNMENTS.map(|attribute| limits[&attribute].value);
        let workspace = limits[&MAX_WORKSPACE].value;
        // The first eight words are the opaque algorithm, in which the promises come back to `cublasLtMatmul`.
        *result = [a, b, c, d, workspace, 0, 0, 0, workspace, 0, 0, 0];
        // A program must expect this refusal, so it is no fault.
        require(context()? == 1 || gemm.matrices[3].count < 4, REFUSED | INVALID_VALUE)?;
        *found = (context()? == 1 || gemm.matrices[3].count == 1).into();
    }
    cublasLtMatmul(
        machine, handle: usize, operation: usize, alpha: &f32, a: usize, a_layout: usize, b: usize, b_layout: usize,
        beta: &f32, c: usize, c_layout: usize, d: usize, d_layout: usize, algorithm: &[usize; 8], workspace: usize,
        workspace_bytes: usize, stream: usize
    ) {
        let matrices = [(a, a_layout), (b, b_layout), (c, c_layout), (d, d_layout)];
        let gemm = machine.gemm(handle, operation, matrices).ok_or(INVALID_VALUE)?;
        let addresses = [a, b, c, d | gemm.bias.unwrap_or(0)];
        let is_aligned = addresses.iter().zip(algorithm).all(|(address, &alignment)| address.is_multiple_of(alignment));
        require(is_aligned && workspace.is_multiple_of(256) && workspace_bytes >= algorithm[4], INVALID_VALUE)?;
        require((c != d || c_layout == d_layout) && a != d && b != d, INVALID_VALUE)?;
        let gemm = Gemm { alpha: *alpha, beta: *beta, workspace, workspace_bytes, ..gemm };
        machine.queue(stream, Work::Gemm(Box::new(gemm)))?;
        machine.gemms += 1;
    }
}

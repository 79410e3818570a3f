//! Products of `float32` matrices through cuBLASLt. Unlike the classic interface, it takes its stream and its workspace
//! with each call, so threads can share a handle and a plan can count the workspace.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::{Arc, Mutex, OnceLock};

use tenstow_core::memory::{MemoryRange, Stream};
use tenstow_core::{Result, bail, lock};

use super::Shared;
use super::gemm::{Gemm, Matrix};
use super::libraries::{Status, call, candidates, fetch, functions, load, majors};
use super::memory::address;

const ALLOCATION_FAILED: Status = 3;
const ARCHITECTURE_MISMATCH: Status = 8;
const NOT_SUPPORTED: Status = 15;

const REAL_32: c_uint = 0;
const COMPUTE_32: c_uint = 68;
const COMPUTE_TF32: c_uint = 77;

const LAYOUT_BATCH_COUNT: c_uint = 5;
const LAYOUT_BATCH_STRIDE: c_uint = 6;
/// For `A`; the next is for `B`.
const OPERATION_TRANSPOSE: c_uint = 3;
const OPERATION_EPILOGUE: c_uint = 7;
const OPERATION_BIAS: c_uint = 8;
const EPILOGUE_BIAS: u32 = 4;
const PREFERENCE_WORKSPACE: c_uint = 1;
/// For `A`; the next are for `B`, `C` and `D`.
const PREFERENCE_ALIGNMENT: c_uint = 5;

type Algorithm = [u64; 8];

/// `cublasLtMatmulHeuristicResult_t`.
#[derive(Default)]
#[repr(C)]
struct Suggestion {
    algorithm: Algorithm,
    workspace_bytes: usize,
    status: Status,
    waves: f32,
    reserved: [c_int; 4],
}

functions! {
    /// From `cublasLt.h`.
    Functions {
        cublasLtCreate(*mut usize);
        cublasLtDestroy(usize);
        cublasLtMatmul(
            usize, usize, *const f32, usize, usize, usize, usize, *const f32, usize, usize, usize, usize,
            *const Algorithm, usize, usize, usize
        );
        cublasLtMatmulAlgoGetHeuristic(usize, usize, usize, usize, usize, usize, usize, c_int, *mut c_void, *mut c_int);
        cublasLtMatmulDescCreate(*mut usize, c_uint, c_uint);
        cublasLtMatmulDescDestroy(usize);
        cublasLtMatmulDescSetAttribute(usize, c_uint, *const c_void, usize);
        cublasLtMatmulPreferenceCreate(*mut usize);
        cublasLtMatmulPreferenceDestroy(usize);
        cublasLtMatmulPreferenceSetAttribute(usize, c_uint, *const c_void, usize);
        cublasLtMatrixLayoutCreate(*mut usize, c_uint, u64, u64, i64);
        cublasLtMatrixLayoutDestroy(usize);
        cublasLtMatrixLayoutSetAttribute(usize, c_uint, *const c_void, usize);
    }
}

/// Sets an attribute from a value, whose type must be the one that the header gives for it.
macro_rules! set {
    ($cublas:expr, $function:ident($descriptor:expr, $attribute:expr, $value:expr)) => {{
        let value = $value;
        call!($cublas, $function($descriptor.0, $attribute, (&raw const value).cast(), size_of_val(&value)))
    }};
}

/// A descriptor, which is host memory, and the function that destroys it.
struct Descriptor(usize, unsafe extern "C" fn(usize) -> Status);

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is live, and a call has finished with its descriptors when it returns.
        unsafe { self.1(self.0) };
    }
}

/// The memory of one product.
pub(super) struct Operands {
    /// The addresses of the first elements of `A`, `B`, `C` and `D`.
    pub matrices: [usize; 4],
    pub adds_c: bool,
    /// A vector to add to each column of `D`.
    pub bias: Option<usize>,
    pub workspace: MemoryRange,
}

/// What cuBLAS chose for one product, and for which alignments of its operands.
#[derive(Default)]
pub(super) struct Choice(OnceLock<([u32; 4], Option<Algorithm>)>);

/// cuBLAS on one card.
pub(super) struct Cublas {
    functions: Functions,
    device: Arc<Shared>,
    tf32: bool,
    /// Made at the first product, so that a plan makes none.
    handle: Mutex<Option<usize>>,
}

impl Cublas {
    /// A copy that the program has linked goes first; then one that the driver can run.
    pub fn find(device: &Arc<Shared>, tf32: bool) -> Option<Self> {
        // Version 13 has dropped the cards before sm_75.
        let majors = majors(device.cuda.version).filter(|&major| major < 13 || device.architecture >= 75);
        let installed = majors.flat_map(|major| candidates(format!("libcublasLt.so.{major}"))).filter_map(load);
        let mut libraries = std::iter::once(libloading::os::unix::Library::this().into()).chain(installed);
        let functions = libraries.find_map(|library| Functions::bind(library).ok())?;
        Some(Self { functions, device: Arc::clone(device), tf32, handle: Mutex::default() })
    }

    /// The workspace holds the partial results when the sums are split, so a small product has no use for all that NVIDIA
    /// advises. That is 4 MiB, and 32 MiB for the tensor cores of Hopper and later cards.
    pub fn workspace_bytes(&self, Gemm { matrices: [.., d], count }: &Gemm) -> usize {
        let advised = if self.tf32 && self.device.architecture >= 90 { 32 << 20 } else { 4 << 20 };
        (16 * size_of::<f32>() * d.rows * d.columns * count).clamp(64 << 10, advised).next_multiple_of(256)
    }

    fn check(&self, status: Status, function: &str) -> Result<()> {
        match status {
            0 => Ok(()),
            ALLOCATION_FAILED => bail!(DeviceFull, "{function} ran out of memory"),
            _ => bail!(Device, "{function} failed with status {status}; Tenstow also runs with cuBLAS turned off"),
        }
    }

    /// Whether a call succeeded, where it may also say that it has no kernel for this product or this card.
    fn is_supported(&self, status: Status, function: &str) -> Result<bool> {
        let lacks_kernel = [NOT_SUPPORTED, ARCHITECTURE_MISMATCH].contains(&status);
        if lacks_kernel { Ok(false) } else { self.check(status, function).map(|()| true) }
    }

    /// The card's context must be current.
    fn handle(&self) -> Result<usize> {
        let mut handle = lock(&self.handle);
        // SAFETY: a handle belongs to the context that is current when it is made.
        let made = handle.map_or_else(|| unsafe { fetch!(self, cublasLtCreate()) }, Ok)?;
        Ok(*handle.insert(made))
    }

    fn layout(&self, matrix: Matrix, count: usize) -> Result<Descriptor> {
        let (rows, columns, leading) = (matrix.rows as u64, matrix.columns as u64, matrix.leading as i64);
        // SAFETY: a layout is by columns unless it is told otherwise, and describes the matrix before any transposition.
        // The count is an `int32_t`, and the stride an `int64_t` of elements.
        unsafe {
            let layout = fetch!(self, cublasLtMatrixLayoutCreate(REAL_32, rows, columns, leading))?;
            let layout = Descriptor(layout, self.functions.cublasLtMatrixLayoutDestroy);
            if count > 1 {
                set!(self, cublasLtMatrixLayoutSetAttribute(layout, LAYOUT_BATCH_COUNT, count as i32))?;
                set!(self, cublasLtMatrixLayoutSetAttribute(layout, LAYOUT_BATCH_STRIDE, matrix.batch_stride as i64))?;
            }
            Ok(layout)
        }
    }

    fn operation(&self, gemm: &Gemm, bias: Option<usize>) -> Result<Descriptor> {
        // SAFETY: `CUBLAS_COMPUTE_32F` keeps every bit of the factors. A transposition is an `int32_t`, 1 for yes, and
        // the epilogue a `uint32_t`. The bias has one element for each row of `D`, and the whole batch shares it.
        unsafe {
            let precision = if self.tf32 { COMPUTE_TF32 } else { COMPUTE_32 };
            let operation = fetch!(self, cublasLtMatmulDescCreate(precision, REAL_32))?;
            let operation = Descriptor(operation, self.functions.cublasLtMatmulDescDestroy);
            for (attribute, factor) in (OPERATION_TRANSPOSE..).zip(&gemm.matrices[..2]) {
                set!(self, cublasLtMatmulDescSetAttribute(operation, attribute, i32::from(factor.transposed)))?;
            }
            if let Some(bias) = bias {
                set!(self, cublasLtMatmulDescSetAttribute(operation, OPERATION_EPILOGUE, EPILOGUE_BIAS))?;
                set!(self, cublasLtMatmulDescSetAttribute(operation, OPERATION_BIAS, bias))?;
            }
            Ok(operation)
        }
    }

    /// The algorithm that cuBLAS expects to be fastest for a handle, an operation and four layouts, if it has any.
    fn choose(&self, problem: [usize; 6], alignments: [u32; 4], workspace_bytes: usize) -> Result<Option<Algorithm>> {
        let ([handle, operation, a, b, c, d], mut best, mut found) = (problem, Suggestion::default(), 0);
        // SAFETY: the workspace's size is a `uint64_t` and each alignment a `uint32_t`; unless it is told, cuBLAS takes
        // every matrix to be aligned to 256 bytes. There is room for the one suggestion that is asked for.
        let status = unsafe {
            let limits = fetch!(self, cublasLtMatmulPreferenceCreate())?;
            let limits = Descriptor(limits, self.functions.cublasLtMatmulPreferenceDestroy);
            set!(self, cublasLtMatmulPreferenceSetAttribute(limits, PREFERENCE_WORKSPACE, workspace_bytes as u64))?;
            for (attribute, alignment) in (PREFERENCE_ALIGNMENT..).zip(alignments) {
                set!(self, cublasLtMatmulPreferenceSetAttribute(limits, attribute, alignment))?;
            }
            let suggest = self.functions.cublasLtMatmulAlgoGetHeuristic;
            suggest(handle, operation, a, b, c, d, limits.0, 1, (&raw mut best).cast(), &mut found)
        };
        let is_found = self.is_supported(status, "cublasLtMatmulAlgoGetHeuristic")? && found > 0 && best.status == 0;
        Ok(is_found.then_some(best.algorithm))
    }

    /// Queues the product on the compute stream, or says that cuBLAS has no kernel for it.
    ///
    /// # Safety
    /// The operands are memory of the card that `gemm` stays within, and last until the product has finished. Nothing
    /// overlaps `D` or the workspace, except that `C` may be `D` itself. `choice` has served no other product.
    pub unsafe fn multiply(&self, gemm: &Gemm, operands: &Operands, choice: &Choice) -> Result<bool> {
        let &Operands { matrices: [a, b, c, d], adds_c, bias, workspace } = operands;
        let layouts = gemm.matrices.map(|matrix| Matrix { offset: 0, ..matrix });
        let [a_layout, b_layout, d_layout] = [0, 1, 3].map(|index| self.layout(layouts[index], gemm.count));
        let (a_layout, b_layout, d_layout) = (a_layout?, b_layout?, d_layout?);
        let own_c_layout = (layouts[2] != layouts[3]).then(|| self.layout(layouts[2], gemm.count)).transpose()?;
        let (c_layout, operation) = (own_c_layout.as_ref().unwrap_or(&d_layout), self.operation(gemm, bias)?);

        // Every column of every matrix counts, and the bias is read as `D` is written.
        let alignments: [u32; 4] = std::array::from_fn(|index| {
            let distances = size_of::<f32>() * (layouts[index].leading | layouts[index].batch_stride);
            let bias = bias.filter(|_| index == 3).unwrap_or(0);
            1 << (operands.matrices[index] | distances | bias | 256).trailing_zeros()
        });
        self.device.enter(|_| {
            let handle = self.handle()?;
            let algorithm = match choice.0.get() {
                Some(&(chosen_for, algorithm)) if chosen_for == alignments => algorithm,
                _ => {
                    let problem = [handle, operation.0, a_layout.0, b_layout.0, c_layout.0, d_layout.0];
                    let algorithm = self.choose(problem, alignments, workspace.bytes)?;
                    choice.0.get_or_init(|| (alignments, algorithm));
                    algorithm
                }
            };
            let Some(algorithm) = algorithm else { return Ok(false) };
            let (alpha, beta, stream) = (1.0, f32::from(adds_c), self.device.stream(Stream::Compute));
            // SAFETY: the scalars are host memory, read before the call returns; with a `beta` of zero, `C` is not read.
            // `C` may be `D` if they have one descriptor. The workspace is aligned to 256 bytes and as large as the
            // algorithm was told. The handle's context is current, and the stream is of that context.
            #[rustfmt::skip]
            let status = unsafe {
                (self.functions.cublasLtMatmul)(
                    handle, operation.0, &alpha, a, a_layout.0, b, b_layout.0, &beta, c, c_layout.0, d, d_layout.0,
                    &algorithm, address(workspace), workspace.bytes, stream,
                )
            };
            self.is_supported(status, "cublasLtMatmul")
        })
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        if let Some(handle) = *lock(&self.handle) {
            // SAFETY: the handle is live, its context is current, and every run drains the compute stream.
            let _ = self.device.enter(|_| unsafe { call!(self, cublasLtDestroy(handle)) });
        }
    }
}

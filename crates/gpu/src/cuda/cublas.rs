//! GEMM through cuBLASLt. Unlike the classic interface, it takes its stream and its workspace with each call, so
//! threads can share a handle and a plan can count the workspace.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::{Arc, Mutex};

use tenstow_core::memory::{MemoryRange, Stream};
use tenstow_core::sys::libraries::{cublas, this_program};
use tenstow_core::{DType, Result, bail, lock};

use super::device::{CAPTURE, CudaDevice};
use super::gemm::{Gemm, Matrix};
use super::libraries::{Status, call, candidates, fetch, functions, load, majors};
use super::memory::address;

const ALLOCATION_FAILED: Status = 3;
const INVALID_VALUE: Status = 7;
const ARCHITECTURE_MISMATCH: Status = 8;
const NOT_SUPPORTED: Status = 15;

const REAL_32: c_uint = 0;
const REAL_16: c_uint = 2;
const REAL_BFLOAT: c_uint = 14;
const COMPUTE_32: c_uint = 68;
const COMPUTE_TF32: c_uint = 77;

const LAYOUT_BATCH_COUNT: c_uint = 5;
const LAYOUT_BATCH_STRIDE: c_uint = 6;
const OPERATION_TRANSPOSE_A: c_uint = 3;
const OPERATION_TRANSPOSE_B: c_uint = 4;
const OPERATION_EPILOGUE: c_uint = 7;
const OPERATION_BIAS: c_uint = 8;
const EPILOGUE_BIAS: u32 = 4;
const PREFERENCE_WORKSPACE: c_uint = 1;
const PREFERENCE_ALIGNMENTS: PerMatrix<c_uint> = PerMatrix { a: 5, b: 6, c: 7, d: 8 };

/// `cublasLtMatmulAlgo_t`, which is opaque.
type Algorithm = [u64; 8];

/// One value for each matrix of a [`Gemm`].
#[derive(Clone, Copy, PartialEq)]
pub(super) struct PerMatrix<T> {
    pub a: T,
    pub b: T,
    pub c: T,
    pub d: T,
}

/// `cublasLtMatmulHeuristicResult_t`.
#[derive(Default)]
#[repr(C)]
struct HeuristicResult {
    algorithm: Algorithm,
    workspace_bytes: usize,
    status: Status,
    waves: f32,
    reserved: [c_int; 4],
}

functions! {
    /// The functions of `cublasLt.h` that are used.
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
        call!($cublas, $function($descriptor.handle, $attribute, (&raw const value).cast(), size_of_val(&value)))
    }};
}

/// A descriptor, which is host memory, and the function that destroys it.
struct Descriptor {
    handle: usize,
    destroy: unsafe extern "C" fn(usize) -> Status,
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is live, and a call has finished with its descriptors when it returns.
        unsafe { (self.destroy)(self.handle) };
    }
}

/// The memory of one GEMM.
pub(super) struct Operands {
    /// The addresses of the first elements of `A`, `B`, `C` and `D`.
    pub addresses: PerMatrix<usize>,
    /// Whether `C` is added to the result.
    pub adds_c: bool,
    /// The address of a vector to add to each column of `D`.
    pub bias: Option<usize>,
    pub workspace: MemoryRange,
    pub stream: Stream,
}

/// One GEMM, and what cuBLAS is told of it. That is made at its first call, so that a plan makes none.
pub(super) struct Plan {
    pub gemm: Gemm,
    /// The type of `A` and `B`. The others are `float32`.
    pub factors: DType,
    described: Mutex<Option<Described>>,
}

struct Described {
    operation: Descriptor,
    /// The layouts of `A`, `B` and `D`, and that of `C` if it is not the same as `D`'s.
    layouts: ([Descriptor; 3], Option<Descriptor>),
    /// The alignments that the GEMM has run with, and for each the algorithm that cuBLAS chose, if it had any. They vary
    /// with the offsets of an eager operation's views.
    algorithms: Vec<(PerMatrix<u32>, Option<Algorithm>)>,
}

impl Plan {
    pub fn new(gemm: Gemm, factors: DType) -> Self {
        Self { gemm, factors, described: Mutex::default() }
    }
}

/// The alignment in bytes, up to 256, that every column has in a batch of matrices that starts at `address`.
fn alignment(address: usize, matrix: Matrix, dtype: DType) -> u32 {
    let distances = dtype.size() * (matrix.leading | matrix.batch_stride);
    1 << (address | distances | 256).trailing_zeros()
}

/// cuBLAS on one card.
pub(super) struct Cublas {
    functions: Functions,
    device: Arc<CudaDevice>,
    tf32: bool,
    /// The cuBLASLt handle. It is made at the first GEMM, so that a plan makes none.
    handle: Mutex<Option<usize>>,
}

impl Cublas {
    /// Finds cuBLASLt: a copy that the program has linked, or else an installed version that the driver can run.
    pub fn find(device: &Arc<CudaDevice>, tf32: bool) -> Option<Self> {
        // Version 13 has dropped the cards before sm_75.
        let majors = majors(device.cuda.version).filter(|&major| major < 13 || device.architecture >= 75);
        let installed = majors.flat_map(|major| candidates(cublas(major))).filter_map(load);
        let mut libraries = this_program().into_iter().chain(installed);
        let functions = libraries.find_map(|library| Functions::bind(library).ok())?;
        Some(Self { functions, device: Arc::clone(device), tf32, handle: Mutex::default() })
    }

    /// The size of the workspace for a GEMM. It holds the partial results of split-K, so a small GEMM has no use for
    /// all that NVIDIA advises. That is 4 MiB, and 32 MiB for the tensor cores of Hopper and later cards.
    pub fn workspace_bytes(&self, Plan { gemm: Gemm { d, batch_count, .. }, factors, .. }: &Plan) -> usize {
        let advised =
            if (self.tf32 || factors.is_half()) && self.device.architecture >= 90 { 32 << 20 } else { 4 << 20 };
        (16 * size_of::<f32>() * d.rows * d.columns * batch_count).clamp(64 << 10, advised).next_multiple_of(256)
    }

    fn check(&self, status: Status, function: &str) -> Result<()> {
        match status {
            0 => Ok(()),
            ALLOCATION_FAILED => bail!(DeviceFull, "{function} ran out of memory"),
            _ => bail!(Device, "{function} failed with status {status}; Tenstow also runs with cuBLAS turned off"),
        }
    }

    /// Whether a call succeeded. It is `false`, and no error, if cuBLAS has no kernel for this GEMM or this card. Some
    /// versions say so of an odd shape or alignment by calling a value invalid.
    fn is_supported(&self, status: Status, function: &str) -> Result<bool> {
        let lacks_kernel = [NOT_SUPPORTED, INVALID_VALUE, ARCHITECTURE_MISMATCH].contains(&status);
        if lacks_kernel { Ok(false) } else { self.check(status, function).map(|()| true) }
    }

    /// The cuBLASLt handle, which the first call makes. The card's context must be current.
    fn handle(&self) -> Result<usize> {
        let mut handle = lock(&self.handle);
        // SAFETY: a handle belongs to the context that is current when it is made.
        let made = handle.map_or_else(|| unsafe { fetch!(self, cublasLtCreate()) }, Ok)?;
        Ok(*handle.insert(made))
    }

    fn layout(&self, matrix: Matrix, dtype: DType, count: usize) -> Result<Descriptor> {
        let element = match dtype {
            DType::F16 => REAL_16,
            DType::BF16 => REAL_BFLOAT,
            _ => REAL_32,
        };
        let (rows, columns, leading) = (matrix.rows as u64, matrix.columns as u64, matrix.leading as i64);
        // SAFETY: a layout is by columns unless it is told otherwise, and describes the matrix before any transposition.
        // The count is an `int32_t`, and the stride an `int64_t` of elements.
        unsafe {
            let layout = fetch!(self, cublasLtMatrixLayoutCreate(element, rows, columns, leading))?;
            let layout = Descriptor { handle: layout, destroy: self.functions.cublasLtMatrixLayoutDestroy };
            if count > 1 {
                set!(self, cublasLtMatrixLayoutSetAttribute(layout, LAYOUT_BATCH_COUNT, count as i32))?;
                set!(self, cublasLtMatrixLayoutSetAttribute(layout, LAYOUT_BATCH_STRIDE, matrix.batch_stride as i64))?;
            }
            Ok(layout)
        }
    }

    fn operation(&self, Plan { gemm, factors, .. }: &Plan, has_bias: bool) -> Result<Descriptor> {
        // SAFETY: `CUBLAS_COMPUTE_32F` keeps every bit of the factors. A transposition is an `int32_t`, 1 for yes, and
        // the epilogue a `uint32_t`. The bias has one element for each row of `D`, and the whole batch shares it.
        unsafe {
            let precision = if self.tf32 && *factors == DType::F32 { COMPUTE_TF32 } else { COMPUTE_32 };
            let operation = fetch!(self, cublasLtMatmulDescCreate(precision, REAL_32))?;
            let operation = Descriptor { handle: operation, destroy: self.functions.cublasLtMatmulDescDestroy };
            for (attribute, factor) in [(OPERATION_TRANSPOSE_A, gemm.a), (OPERATION_TRANSPOSE_B, gemm.b)] {
                set!(self, cublasLtMatmulDescSetAttribute(operation, attribute, i32::from(factor.transposed)))?;
            }
            if has_bias {
                set!(self, cublasLtMatmulDescSetAttribute(operation, OPERATION_EPILOGUE, EPILOGUE_BIAS))?;
            }
            Ok(operation)
        }
    }

    fn describe(&self, plan: &Plan, has_bias: bool) -> Result<Described> {
        let Gemm { a, b, c, d, batch_count } = plan.gemm;
        let layout = |matrix, dtype| self.layout(matrix, dtype, batch_count);
        let c_differs = Matrix { offset: d.offset, ..c } != d;
        let layouts = (
            [layout(a, plan.factors)?, layout(b, plan.factors)?, layout(d, DType::F32)?],
            c_differs.then(|| layout(c, DType::F32)).transpose()?,
        );
        Ok(Described { operation: self.operation(plan, has_bias)?, layouts, algorithms: Vec::new() })
    }

    /// The algorithm that cuBLAS's heuristic expects to be fastest, if it has any.
    fn choose(
        &self,
        handle: usize,
        operation: usize,
        layouts: PerMatrix<usize>,
        alignments: PerMatrix<u32>,
        workspace_bytes: usize,
    ) -> Result<Option<Algorithm>> {
        let (PerMatrix { a, b, c, d }, mut best, mut found) = (layouts, HeuristicResult::default(), 0);
        // SAFETY: the workspace's size is a `uint64_t` and each alignment a `uint32_t`; unless it is told, cuBLAS takes
        // every matrix to be aligned to 256 bytes. There is room for the one suggestion that is asked for.
        let status = unsafe {
            let limits = fetch!(self, cublasLtMatmulPreferenceCreate())?;
            let limits = Descriptor { handle: limits, destroy: self.functions.cublasLtMatmulPreferenceDestroy };
            set!(self, cublasLtMatmulPreferenceSetAttribute(limits, PREFERENCE_WORKSPACE, workspace_bytes as u64))?;
            set!(self, cublasLtMatmulPreferenceSetAttribute(limits, PREFERENCE_ALIGNMENTS.a, alignments.a))?;
            set!(self, cublasLtMatmulPreferenceSetAttribute(limits, PREFERENCE_ALIGNMENTS.b, alignments.b))?;
            set!(self, cublasLtMatmulPreferenceSetAttribute(limits, PREFERENCE_ALIGNMENTS.c, alignments.c))?;
            set!(self, cublasLtMatmulPreferenceSetAttribute(limits, PREFERENCE_ALIGNMENTS.d, alignments.d))?;
            let suggest = self.functions.cublasLtMatmulAlgoGetHeuristic;
            suggest(handle, operation, a, b, c, d, limits.handle, 1, (&raw mut best).cast(), &mut found)
        };
        let is_found = self.is_supported(status, "cublasLtMatmulAlgoGetHeuristic")? && found > 0 && best.status == 0;
        Ok(is_found.then_some(best.algorithm))
    }

    /// Queues the GEMM. Returns `false` if cuBLAS has no kernel for it.
    ///
    /// # Safety
    /// The operands are memory of the card that the GEMM stays within, and last until it has finished. Nothing overlaps
    /// `D` or the workspace, except that `C` may be `D` itself. Each call of a plan has a bias if the first one has.
    pub unsafe fn multiply(&self, plan: &Plan, operands: &Operands) -> Result<bool> {
        let &Operands { addresses: PerMatrix { a, b, c, d }, adds_c, bias, workspace, stream } = operands;
        let (gemm, mut described) = (&plan.gemm, lock(&plan.described));
        let made = described.take().map_or_else(|| self.describe(plan, bias.is_some()), Ok)?;
        let Described { operation, layouts: ([a_layout, b_layout, d_layout], c_layout), algorithms } =
            described.insert(made);
        let layouts = PerMatrix {
            a: a_layout.handle,
            b: b_layout.handle,
            c: c_layout.as_ref().unwrap_or(d_layout).handle,
            d: d_layout.handle,
        };
        let alignments = PerMatrix {
            a: alignment(a, gemm.a, plan.factors),
            b: alignment(b, gemm.b, plan.factors),
            c: alignment(c, gemm.c, DType::F32),
            // The bias is read as `D` is written, so it must be as well aligned.
            d: alignment(d | bias.unwrap_or(0), gemm.d, DType::F32),
        };
        if let Some(bias) = bias {
            // SAFETY: the attribute is an address, and the lock keeps the descriptor to this call.
            unsafe { set!(self, cublasLtMatmulDescSetAttribute(operation, OPERATION_BIAS, bias)) }?;
        }
        self.device.enter(|_| {
            let handle = self.handle()?;
            let algorithm = match algorithms.iter().find(|(chosen_for, _)| *chosen_for == alignments) {
                Some(&(_, algorithm)) => algorithm,
                None => {
                    let algorithm = self.choose(handle, operation.handle, layouts, alignments, workspace.bytes)?;
                    algorithms.push((alignments, algorithm));
                    algorithm
                }
            };
            let Some(algorithm) = algorithm else { return Ok(false) };
            let (alpha, beta, stream) = (1.0, f32::from(adds_c), self.device.stream(stream));
            // SAFETY: the scalars are host memory, read before the call returns; with a `beta` of zero, `C` is not read.
            // `C` may be `D` if they have one descriptor. The workspace is aligned to 256 bytes and as large as the
            // algorithm was told. The handle's context is current, and the stream is of that context.
            #[rustfmt::skip]
            let status = unsafe {
                (self.functions.cublasLtMatmul)(
                    handle, operation.handle, &alpha, a, layouts.a, b, layouts.b, &beta, c, layouts.c, d, layouts.d,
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
            // This waits for the whole card, which would spoil another thread's recording.
            let _no_capture = lock(&CAPTURE);
            // SAFETY: the handle is live, its context is current, and the compute stream is drained of its work first.
            self.device.destroy_after_kernels(|_| unsafe { call!(self, cublasLtDestroy(handle)) });
        }
    }
}

//! Products by quantised and half-float weights on every instruction set, against their definition.

#![allow(unsafe_code)]

use std::sync::Arc;

use tenstow_core::memory::MemoryRange;
use tenstow_core::primitive::{Activation, BlockQuant, Epilogue, IntegerGemm, Lhs, Primitive};
use tenstow_core::{Backend, DType, Launch, Layout, Loader, Memory, Operand, Packing, Weight};
use tenstow_cpu::{CpuBackend, Isa};

/// Memory that is aligned for any element, and starts as NaN.
struct Buffer(Vec<u32>, usize);

impl Buffer {
    fn new(bytes: usize) -> Self {
        Self(vec![u32::MAX; bytes.div_ceil(8) * 2], bytes)
    }

    fn range(&mut self) -> MemoryRange {
        MemoryRange::of_host(std::ptr::slice_from_raw_parts_mut(self.0.as_mut_ptr().cast(), self.1))
    }
}

/// The bytes of an input, their type, and the view of them.
type Input = (Vec<u8>, DType, Layout);

/// Loads the inputs of a product, with its weights packed, and returns the bits of its output.
fn launch(isa: Isa, primitive: &Primitive, sources: Vec<Input>, output: Operand, packs_parameters: bool) -> Vec<u32> {
    let (backend, mut inputs, mut buffers) = (CpuBackend::new(isa, 2), Vec::new(), Vec::new());
    for (position, (bytes, dtype, layout)) in sources.into_iter().enumerate() {
        let is_packed = position == 1 || packs_parameters && position > 2 && layout.rank() == 2;
        let packing =
            if is_packed { backend.packing(primitive, position, dtype, &layout.shape) } else { Packing::Strided };
        inputs.push(Operand { packing, ..Operand::strided(dtype, Layout::dense(&layout.shape)) });
        let weight = [Weight { source: Arc::new(bytes), dtype, layout, packing }];
        let mut buffer = Buffer::new(weight[0].bytes().unwrap());
        let mut staging = Buffer::new(backend.staging_bytes(&weight));
        // SAFETY: both ranges are locals that nothing else uses during the call.
        unsafe { backend.load(&weight, &[buffer.range()], staging.range()) }.unwrap();
        buffers.push(buffer);
    }
    let (len, outputs) = (output.layout.len(), &[output]);
    let kernel = backend.prepare(Launch { primitive, inputs: &inputs, outputs, dims: &[] }).unwrap();
    let (mut result, mut scratch) = (Buffer::new(4 * len), Buffer::new(kernel.scratch_bytes()));
    let operands: Vec<_> = buffers.iter_mut().chain([&mut result]).map(Buffer::range).collect();
    // SAFETY: the ranges are distinct locals that nothing else uses during the call.
    unsafe { kernel.launch(Memory { operands: &operands, scratch: scratch.range(), ..Memory::default() }) }.unwrap();
    result.0[..len].to_vec()
}

/// A repeatable sequence of numbers.
struct Numbers(u32);

impl Numbers {
    fn byte(&mut self) -> u8 {
        self.0 = self.0.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (self.0 >> 24) as u8
    }

    fn bytes(&mut self, count: usize) -> Vec<u8> {
        (0..count).map(|_| self.byte()).collect()
    }

    /// Numbers between -1 and 1, which `float16` holds exactly.
    fn floats(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| (f32::from(self.byte()) - 127.5) / 128.0).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Zeros {
    Common,
    Packed,
    Floats,
}

/// A product whose weights and parameters lie by columns, as ONNX has them.
struct Case {
    blocks: BlockQuant,
    dtype: DType,
    scale_dtype: DType,
    zeros: Zeros,
    lhs: Vec<f32>,
    k: usize,
    columns: usize,
    weights: Vec<u8>,
    scales: Vec<f32>,
    zero_bytes: Vec<u8>,
    zero_floats: Vec<f32>,
    bias: Vec<f32>,
}

impl Case {
    fn new(blocks: BlockQuant, dtype: DType, zeros: Zeros, [rows, k, columns]: [usize; 3]) -> Self {
        let (mut numbers, count) = (Numbers((rows * k * columns) as u32), k.div_ceil(blocks.rows));
        Self {
            blocks,
            dtype,
            scale_dtype: if rows % 2 == 0 { DType::F16 } else { DType::F32 },
            zeros,
            lhs: numbers.floats(rows * k),
            k,
            columns,
            weights: numbers.bytes(columns * k.div_ceil(blocks.per_byte())),
            scales: numbers.floats(columns * count),
            zero_bytes: numbers.bytes(columns * count.div_ceil(blocks.per_byte())),
            zero_floats: numbers.floats(columns * count).iter().map(|zero| 4.0 * zero + 5.0).collect(),
            bias: numbers.floats(columns),
        }
    }

    /// Value `index` of a column of `bytes`.
    fn value(&self, bytes: &[u8], column: usize, index: usize) -> f64 {
        let (bits, start) = (self.blocks.bits, column * (bytes.len() / self.columns));
        let value = bytes[start + index * bits / 8] >> (index * bits % 8) & (u8::MAX >> (8 - bits));
        if self.dtype == DType::I8 { f64::from(value as i8) } else { value.into() }
    }

    fn expected(&self) -> Vec<f64> {
        let (count, mut results) = (self.k.div_ceil(self.blocks.rows), Vec::new());
        for row in self.lhs.chunks(self.k) {
            let quantizes = self.blocks.int8_lhs && self.blocks.bits > 2 && self.blocks.rows.is_multiple_of(16);
            let rounded = |block: &[f32]| -> Vec<f64> {
                let largest = block.iter().fold(0f32, |largest, x| largest.max(x.abs()));
                let round = |x: f32| f64::from((x * (127.0 / largest)).round_ties_even()) * f64::from(largest / 127.0);
                block.iter().map(|&x| if quantizes && largest > 0.0 { round(x) } else { x.into() }).collect()
            };
            let row: Vec<f64> = row.chunks(self.blocks.rows).flat_map(rounded).collect();
            results.extend((0..self.columns).map(|column| {
                let term = |(index, x): (usize, &f64)| {
                    let block = index / self.blocks.rows;
                    let zero = match self.zeros {
                        Zeros::Common => 3.0,
                        Zeros::Packed => self.value(&self.zero_bytes, column, block),
                        Zeros::Floats => self.zero_floats[column * count + block].into(),
                    };
                    x * (self.value(&self.weights, column, index) - zero)
                        * f64::from(self.scales[column * count + block])
                };
                (row.iter().enumerate().map(term).sum::<f64>() + f64::from(self.bias[column])).clamp(-1e30, 9.0)
            }));
        }
        results
    }

    fn run(&self, isa: Isa, packs_parameters: bool) -> Vec<f32> {
        let epilogue = Epilogue { bias: true, residual: false, activation: Some(Activation::Clamp(-1e30, 9.0)) };
        let primitive = &Primitive::BlockQuantMatMul(self.blocks, epilogue);
        let floats = |values: &[f32]| bytemuck::cast_slice::<f32, u8>(values).to_vec();
        let plain = |values: &[f32], shape: &[usize]| (floats(values), DType::F32, Layout::dense(shape));
        let by_columns = |bytes: Vec<u8>, dtype: DType| {
            let layout = Layout::dense(&[self.columns, bytes.len() / dtype.size() / self.columns]).select_axes([1, 0]);
            (bytes, dtype, layout)
        };
        let scales = match self.scale_dtype {
            DType::F16 => self.scales.iter().flat_map(|&scale| half::f16::from_f32(scale).to_le_bytes()).collect(),
            _ => floats(&self.scales),
        };
        let rows = self.lhs.len() / self.k;
        let sources = [
            plain(&self.lhs, &[rows, self.k]),
            by_columns(self.weights.clone(), self.dtype),
            plain(&self.bias, &[self.columns]),
            by_columns(scales, self.scale_dtype),
            match self.zeros {
                Zeros::Common => plain(&[3.0], &[]),
                Zeros::Packed => by_columns(self.zero_bytes.clone(), self.dtype),
                Zeros::Floats => by_columns(floats(&self.zero_floats), DType::F32),
            },
        ];
        let output = Operand::strided(DType::F32, Layout::dense(&[rows, self.columns]));
        launch(isa, primitive, sources.into(), output, packs_parameters).into_iter().map(f32::from_bits).collect()
    }

    fn check(&self) {
        let want = self.expected();
        let tolerance = 2e-6 * want.iter().fold(f64::from(1 << self.blocks.bits), |most, want| most.max(want.abs()));
        for (isa, packs_parameters) in Isa::available().into_iter().flat_map(|isa| [(isa, true), (isa, false)]) {
            for (index, (got, want)) in self.run(isa, packs_parameters).into_iter().zip(&want).enumerate() {
                let what =
                    (isa.name(), self.blocks, self.dtype, self.zeros, self.lhs.len() / self.k, self.k, self.columns);
                assert!((f64::from(got) - want).abs() <= tolerance, "{got} is not {want} at {index} of {what:?}");
            }
        }
    }
}

const CODES: [(usize, DType); 4] = [(4, DType::U8), (8, DType::U8), (8, DType::I8), (2, DType::U8)];

#[test]
fn every_code_block_size_and_kind_of_zero_point() {
    for ((bits, dtype), int8_lhs) in CODES.into_iter().flat_map(|code| [(code, true), (code, false)]) {
        for (index, (block, k)) in
            [(16, 77), (32, 96), (48, 100), (64, 3), (256, 601), (24, 50)].into_iter().enumerate()
        {
            for (zeros, rows) in
                [Zeros::Common, Zeros::Packed, Zeros::Floats].into_iter().zip([1, 2, 9].iter().cycle().skip(index))
            {
                Case::new(BlockQuant { bits, rows: block, int8_lhs }, dtype, zeros, [*rows, k, 69]).check();
            }
        }
    }
}

#[test]
fn every_shape_of_tile() {
    for ((bits, dtype), int8_lhs) in CODES.into_iter().flat_map(|code| [(code, true), (code, false)]) {
        for (rows, columns) in (1..=7).flat_map(|rows| [1, 7, 12, 16, 29, 40, 64].map(|columns| (rows, columns))) {
            Case::new(BlockQuant { bits, rows: 32, int8_lhs }, dtype, Zeros::Packed, [rows, 72, columns]).check();
        }
    }
}

#[test]
fn many_tasks_and_cache_blocks() {
    for (int8_lhs, shape) in
        [(true, [1, 900, 300]), (true, [301, 64, 70]), (true, [13, 900, 200]), (false, [13, 900, 70])]
    {
        Case::new(BlockQuant { bits: 4, rows: 32, int8_lhs }, DType::U8, Zeros::Packed, shape).check();
    }
}

#[test]
fn the_largest_products_do_not_saturate() {
    for ((bits, dtype), block) in CODES.into_iter().flat_map(|code| [(code, 32), (code, 256)]) {
        for (byte, x) in [0x00, 0x7F, 0x80, 0xFF].into_iter().flat_map(|byte| [(byte, 1.0), (byte, -1.0)]) {
            let mut case =
                Case::new(BlockQuant { bits, rows: block, int8_lhs: true }, dtype, Zeros::Common, [1, 256, 9]);
            case.weights.fill(byte);
            case.lhs.fill(x);
            case.check();
        }
    }
}

#[test]
fn zeros_add_nothing_and_what_is_not_finite_spoils_only_its_row() {
    let mut case = Case::new(BlockQuant { bits: 4, rows: 32, int8_lhs: true }, DType::U8, Zeros::Common, [5, 64, 20]);
    case.lhs[..64 + 32].fill(0.0);
    case.lhs[32..64].fill(1e-42);
    (case.lhs[2 * 64 + 5], case.lhs[3 * 64 + 63]) = (f32::NAN, f32::NEG_INFINITY);
    for isa in Isa::available() {
        let results = case.run(isa, true);
        let count_nan = |row: &[f32]| row.iter().filter(|x| x.is_nan()).count();
        assert_eq!(results[..20], case.bias);
        assert_eq!(results.chunks(20).map(count_nan).collect::<Vec<_>>(), [0, 0, 20, 20, 0], "{isa:?}");
    }
}

#[test]
fn products_of_bytes_are_exact() {
    let (mut numbers, primitive) = (Numbers(1), &Primitive::IntegerGemm(IntegerGemm::default()));
    let signs = [DType::U8, DType::I8].into_iter().flat_map(|left| [[left, DType::U8], [left, DType::I8]]);
    for ([rows, k, columns], [left, right]) in
        signs.flat_map(|signs| [[1, 301, 7], [8, 64, 16], [7, 32, 70], [13, 77, 90]].map(|sizes| (sizes, signs)))
    {
        let (lhs, rhs) = (numbers.bytes(rows * k), numbers.bytes(k * columns));
        let value = |byte: u8, dtype| if dtype == DType::I8 { i32::from(byte as i8) } else { byte.into() };
        let term = |at: usize, index: usize| {
            (value(lhs[at / columns * k + index], left) - 3) * (value(rhs[index * columns + at % columns], right) - 5)
        };
        let want: Vec<u32> =
            (0..rows * columns).map(|at| (0..k).map(|index| term(at, index)).sum::<i32>() as u32).collect();
        for isa in Isa::available() {
            let sources = vec![
                (lhs.clone(), left, Layout::dense(&[rows, k])),
                (rhs.clone(), right, Layout::dense(&[k, columns])),
                (vec![3], left, Layout::dense(&[])),
                (vec![5], right, Layout::dense(&[])),
            ];
            let output = Operand::strided(DType::I32, Layout::dense(&[rows, columns]));
            assert_eq!(launch(isa, primitive, sources, output, false), want, "{left} by {right} on {isa:?}");
        }
    }
}

#[test]
fn products_of_bfloat16_are_exact_where_nothing_is_rounded() {
    let (mut numbers, primitive) = (Numbers(2), &Primitive::MatMul(Epilogue::default(), Lhs::Half));
    for [rows, k, columns] in [[1, 301, 7], [8, 64, 16], [13, 1601, 90]] {
        let mut small =
            |count| numbers.bytes(count).into_iter().map(|byte| f32::from(byte % 15) - 7.0).collect::<Vec<_>>();
        let (lhs, rhs) = (small(rows * k), small(k * columns));
        let sum =
            |at: usize| (0..k).map(|index| lhs[at / columns * k + index] * rhs[index * columns + at % columns]).sum();
        let want: Vec<f32> = (0..rows * columns).map(sum).collect();
        let halves: Vec<u8> = rhs.iter().flat_map(|&weight| half::bf16::from_f32(weight).to_le_bytes()).collect();
        for isa in Isa::available() {
            let sources = vec![
                (bytemuck::cast_slice(&lhs).to_vec(), DType::F32, Layout::dense(&[rows, k])),
                (halves.clone(), DType::BF16, Layout::dense(&[k, columns])),
            ];
            let output = Operand::strided(DType::F32, Layout::dense(&[rows, columns]));
            assert_eq!(
                bytemuck::cast_slice::<_, f32>(&launch(isa, primitive, sources, output, false)),
                want,
                "{isa:?}"
            );
        }
    }
}

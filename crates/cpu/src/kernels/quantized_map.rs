//! The elementwise programs of quantised models, each in one pass: quantising, dequantising, adding or multiplying two
//! quantised tensors, and any function from a byte to a byte, which becomes a table.

use std::ops::Range;

use fearless_simd::prelude::*;
use tenstow_core::primitive::{Activation, Binary, Op, Program, Quantization, byte_range};
use tenstow_core::{DType, Launch, Layout, MAX_OPERANDS, Operand, Result};

use super::map::Map;
use crate::cells::{self, ByteCells};
use crate::context::{Context, Cpu, CpuKernel};
use crate::elementwise::quantization::{ByteReader, ByteWriter};
use crate::simd::bytes::look_up;
use crate::simd::lanes::{load_some, splat, store_some};
use crate::simd::{Native, inlined, vectorized};
use crate::view::{Matrix, Tiles};

const TILE_ELEMENTS: usize = 8192;
const TABLE: usize = 256;
/// The fewest elements that repay the making of a table.
const MIN_LOOK_UPS: usize = 4 * TABLE;

/// A value that is the same for every element.
#[derive(Clone, Copy)]
enum Number {
    Constant(f32),
    Input { input: usize, offset: usize, dtype: DType },
}

impl Number {
    fn get(self, context: &Context<'_>) -> f32 {
        match self {
            Self::Constant(value) => value,
            Self::Input { input, offset, dtype: DType::F32 } => context.floats(input)[offset].get(),
            Self::Input { input, offset, dtype: DType::I8 } => context.inputs[input].of::<i8>()[offset].get().into(),
            Self::Input { input, offset, .. } => context.inputs[input].of::<u8>()[offset].get().into(),
        }
    }
}

/// The type, the zero point and the scale of quantised bytes.
#[derive(Clone, Copy)]
struct Bytes {
    dtype: DType,
    zero: Number,
    scale: Number,
}

impl Bytes {
    fn get(self, context: &Context<'_>) -> Quantization {
        Quantization { scale: self.scale.get(context), zero: self.zero.get(context) as i32 }
    }

    fn reader(self, context: &Context<'_>) -> (ByteReader, f32) {
        let Quantization { scale, zero } = self.get(context);
        (ByteReader::new(self.dtype, zero), scale)
    }
}

enum Form {
    Quantize(Bytes),
    Dequantize(Bytes),
    /// A sum or a product, which may be clamped.
    Combine {
        op: Binary,
        from: [Bytes; 2],
        clamp: Activation,
        to: Bytes,
    },
    /// The table is made at each launch, by running the program on every byte.
    Table(Cpu, Box<Map>),
}

pub struct QuantizedMap {
    form: Form,
    /// The positions of the inputs that vary. There may be only one, twice.
    inputs: [usize; 2],
    /// The tiles of the output and of those inputs.
    tiles: Tiles,
}

/// Reads the parts of a program.
#[derive(Clone, Copy)]
struct Parser<'a> {
    program: &'a Program,
    launch: Launch<'a>,
}

impl Parser<'_> {
    fn op(self, step: usize) -> Op {
        self.program.steps[step].op
    }

    fn input(self, step: usize) -> Option<usize> {
        if let Op::Input(input) = self.op(step) { Some(input) } else { None }
    }

    fn number(self, step: usize) -> Option<Number> {
        let input = match self.op(step) {
            Op::Constant(value) => return Some(Number::Constant(value.as_f64() as f32)),
            Op::Cast(byte) => self.input(byte).filter(|_| byte_range(self.program.steps[byte].dtype).is_some())?,
            _ => self.input(step)?,
        };
        let Operand { dtype, ref layout, .. } = self.launch.inputs[input];
        is_uniform(layout).then_some(Number::Input { input, offset: layout.offset, dtype })
    }

    fn bytes(self, dtype: DType, zero: usize, scale: Number) -> Option<Bytes> {
        let zero = self.number(zero).filter(|&zero| match zero {
            Number::Constant(zero) => {
                zero.fract() == 0.0 && Quantization { scale: 1.0, zero: zero as i32 }.suits(dtype)
            }
            Number::Input { dtype: own, .. } => own == dtype,
        })?;
        Some(Bytes { dtype, zero, scale })
    }

    /// The input that `step` dequantises.
    fn dequantized(self, step: usize) -> Option<(usize, Bytes)> {
        let [byte, zero, scale] = self.program.dequantization_at(step)?;
        Some((self.input(byte)?, self.bytes(self.program.steps[byte].dtype, zero, self.number(scale)?)?))
    }

    /// The step that is clamped to give `step`, and the clamp, whose bounds may be infinite.
    fn unclamped(self, step: usize) -> (usize, Activation) {
        let bounded = |step, wanted, otherwise| match self.op(step) {
            Op::Binary(op, x, bound) if op == wanted => match self.number(bound) {
                Some(Number::Constant(bound)) if !bound.is_nan() => (x, bound),
                _ => (step, otherwise),
            },
            _ => (step, otherwise),
        };
        let (raised, high) = bounded(step, Binary::Min, f32::INFINITY);
        let (x, low) = bounded(raised, Binary::Max, f32::NEG_INFINITY);
        (x, Activation::Clamp(low, high))
    }

    fn arithmetic(self) -> Option<(Form, [usize; 2])> {
        let last = self.program.steps.len() - 1;
        if let Some((input, from)) = self.dequantized(last) {
            return Some((Form::Dequantize(from), [input; 2]));
        }
        let [steps, zero] = self.program.quantization_at(last)?;
        let (floats, scale) = match self.op(steps) {
            Op::Binary(Binary::Div, floats, scale) => (floats, self.number(scale)?),
            _ => (steps, Number::Constant(1.0)),
        };
        let to = self.bytes(self.launch.output().dtype, zero, scale)?;
        if let Some(input) = self.input(floats) {
            return Some((Form::Quantize(to), [input; 2]));
        }
        let (result, clamp) = self.unclamped(floats);
        let (Op::Binary(op @ (Binary::Add | Binary::Mul), a, b), Number::Constant(scale)) = (self.op(result), scale)
        else {
            return None;
        };
        let (a, b) = (self.dequantized(a)?, self.dequantized(b)?);
        let form = Form::Combine { op, from: [a.1, b.1], clamp, to };
        Quantization { scale, zero: 0 }.suits(to.dtype).then_some((form, [a.0, b.0]))
    }

    fn table(self, cpu: &Cpu) -> Option<(Form, [usize; 2])> {
        let Launch { inputs, outputs: [output], .. } = self.launch else { return None };
        let mut varying = (0..inputs.len()).filter(|&input| !is_uniform(&inputs[input].layout));
        let input =
            varying.next().filter(|&input| byte_range(inputs[input].dtype).is_some() && varying.next().is_none())?;
        let has_floats = self.program.steps.iter().any(|step| step.dtype.is_float());
        (has_floats && output.dtype.size() == 1 && output.layout.len() >= MIN_LOOK_UPS).then_some(())?;
        let entries = |dtype| Operand::strided(dtype, Layout::dense(&[TABLE]));
        let single =
            |of: &Operand| Operand::strided(of.dtype, Layout { offset: of.layout.offset, ..Layout::dense(&[1]) });
        let mut inputs: Vec<_> = inputs.iter().map(single).collect();
        inputs[input] = entries(inputs[input].dtype);
        let map = Map::new(self.program, Launch { inputs: &inputs, outputs: &[entries(output.dtype)], ..self.launch });
        Some((Form::Table(cpu.clone(), Box::new(map.ok()?)), [input; 2]))
    }
}

fn is_uniform(layout: &Layout) -> bool {
    layout.shape.iter().zip(&layout.strides).all(|(&size, &stride)| size == 1 || stride == 0)
}

impl QuantizedMap {
    /// The kernel for a launch of `program`, if that is of a form that it knows and runs along its operands' rows.
    pub fn new(cpu: &Cpu, program: &Program, launch: Launch<'_>) -> Option<Self> {
        let (parser, output) = (Parser { program, launch }, &launch.output().layout);
        let (form, inputs) = parser.table(cpu).or_else(|| parser.arithmetic())?;
        let [first, second] = inputs.map(|input| launch.inputs[input].layout.broadcast_to(&output.shape).ok());
        let tiles = Tiles::new(&mut [output.clone(), first?, second?], TILE_ELEMENTS);
        let has_rows = match [0, 1, 2].map(|view| tiles.get(0).of(view).grid.column_stride) {
            [1, 0 | 1, 0 | 1] if matches!(form, Form::Combine { .. }) => true,
            strides => strides == [1; 3],
        };
        has_rows.then_some(Self { form, inputs, tiles })
    }

    /// Calls `work(out, inputs)` for each tile, which takes about `cycles` for each vector.
    fn each_tile<To: bytemuck::Pod, From: bytemuck::Pod>(
        &self,
        context: &Context<'_>,
        cycles: usize,
        work: impl Fn(Matrix<'_, To>, [Matrix<'_, From>; 2]) + Sync,
    ) {
        let cycles = cycles * self.tiles.elements().div_ceil(context.isa.lanes());
        context.parallel_for(self.tiles.count(), cycles, |context, tiles, _| {
            for tile in tiles.map(|index| self.tiles.get(index)) {
                let inputs = [0, 1].map(|view| tile.of(1 + view).within(context.inputs[self.inputs[view]]).of());
                work(tile.of(0).within(context.output()).of(), inputs);
            }
        });
    }

    fn make_table(&self, context: &Context<'_>, cpu: &Cpu, map: &Map) -> Result<[u8; TABLE]> {
        let [bytes, table, scratch] = context.shared_scratch.split([TABLE, TABLE, cpu.scratch_bytes(map)]);
        bytes.of().iter().zip(0..=u8::MAX).for_each(|(cell, byte)| cell.set(byte));
        let mut inputs = [ByteCells::EMPTY; MAX_OPERANDS];
        inputs[..context.inputs.len()].copy_from_slice(context.inputs);
        inputs[self.inputs[0]] = bytes;
        cpu.run(map, &inputs[..context.inputs.len()], &[table], scratch)?;
        Ok(cells::read(table.of()))
    }
}

/// Calls `work(columns)` for the vectors of a row of `len` elements. Only the last may be short.
#[inline(always)]
fn by_vectors<S: Simd>(len: usize, work: impl Fn(Range<usize>)) {
    let lanes = S::f32s::LEN;
    for vector in 0..len / lanes {
        work(vector * lanes..vector * lanes + lanes);
    }
    if !len.is_multiple_of(lanes) {
        work(len - len % lanes..len);
    }
}

#[inline(always)]
fn quantize<S: Simd>(simd: S, from: Matrix<'_>, scale: f32, writer: ByteWriter, to: Matrix<'_, u8>) {
    for row in 0..to.grid.rows {
        let (from, to) = (&from.row(row)[..to.grid.columns], to.row(row));
        let each = inlined!(|columns: Range<usize>| {
            let steps = load_some(simd, &from[columns.clone()], 0.0) / scale;
            // As in any other program, NaN is cast to 0.
            writer.store(simd, steps.is_nan().select(splat(simd, -writer.zero), steps), &to[columns]);
        });
        by_vectors::<S>(to.len(), each);
    }
}

#[inline(always)]
fn dequantize<S: Native>(simd: S, from: Matrix<'_, u8>, (reader, scale): (ByteReader, f32), to: Matrix<'_>) {
    for row in 0..to.grid.rows {
        let (from, to) = (&from.row(row)[..to.grid.columns], to.row(row));
        let each = inlined!(|columns: Range<usize>| {
            store_some::<S>(reader.load(simd, &from[columns.clone()]) * scale, &to[columns]);
        });
        by_vectors::<S>(to.len(), each);
    }
}

/// Sets `to` to a `function` of the steps of two matrices, either of which may repeat an element along its rows.
#[inline(always)]
fn combine<S: Native>(
    simd: S,
    [(a, first), (b, second)]: [(Matrix<'_, u8>, ByteReader); 2],
    function: impl Fn(S::f32s, S::f32s) -> S::f32s,
    (to, writer): (Matrix<'_, u8>, ByteWriter),
) {
    for row in 0..to.grid.rows {
        let (to, len) = (to.row(row), to.grid.columns);
        if (a.grid.column_stride, b.grid.column_stride) == (1, 1) {
            let (a, b) = (&a.row(row)[..len], &b.row(row)[..len]);
            let each = inlined!(|columns: Range<usize>| {
                let steps = function(first.load(simd, &a[columns.clone()]), second.load(simd, &b[columns.clone()]));
                writer.store(simd, steps, &to[columns]);
            });
            by_vectors::<S>(len, each);
            continue;
        }
        let load = inlined!(|from: Matrix<'_, u8>, reader: ByteReader, columns: Range<usize>| {
            match &from.cells[from.position(row, 0)..] {
                cells if from.grid.column_stride == 1 => reader.load(simd, &cells[columns]),
                cells => splat(simd, reader.get(cells[0].get())),
            }
        });
        let each = inlined!(|columns: Range<usize>| {
            let steps = function(load(a, first, columns.clone()), load(b, second, columns.clone()));
            writer.store(simd, steps, &to[columns]);
        });
        by_vectors::<S>(len, each);
    }
}

#[inline(always)]
fn add_or_multiply<S: Native>(
    simd: S,
    op: Binary,
    from: [(Matrix<'_, u8>, ByteReader); 2],
    [first, second]: [f32; 2],
    to: (Matrix<'_, u8>, ByteWriter),
) {
    match op {
        Binary::Add => combine(simd, from, inlined!(|a: S::f32s, b: S::f32s| a.mul_add(first, b * second)), to),
        _ => combine(simd, from, inlined!(|a: S::f32s, b: S::f32s| a * b * first), to),
    }
}

// SAFETY: a task writes its own tiles of the output. An input that is the output is read only in those tiles, or before
// any task starts. The table is made in the shared scratch before then too.
#[allow(unsafe_code)]
unsafe impl CpuKernel for QuantizedMap {
    fn shared_scratch(&self) -> usize {
        if let Form::Table(cpu, map) = &self.form { 2 * TABLE + cpu.scratch_bytes(&**map) } else { 0 }
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let isa = context.isa;
        match self.form {
            Form::Quantize(to) => {
                let Quantization { scale, zero } = to.get(context);
                let writer = ByteWriter::new(to.dtype, Quantization { scale: 1.0, zero }, None);
                self.each_tile(context, 4, |to, [from, _]| {
                    vectorized!(isa, |simd| quantize(simd, from, scale, writer, to))
                });
            }
            Form::Dequantize(from) => {
                let reader = from.reader(context);
                self.each_tile(context, 2, |to, [from, _]| vectorized!(isa, |simd| dequantize(simd, from, reader, to)));
            }
            Form::Combine { op, from, clamp, to } => {
                let ([(first, a_scale), (second, b_scale)], output) =
                    (from.map(|each| each.reader(context)), to.get(context));
                let scales = if op == Binary::Add { [a_scale, b_scale] } else { [a_scale * b_scale; 2] };
                let factors = scales.map(|scale| scale / output.scale);
                let writer = ByteWriter::new(to.dtype, output, Some(clamp));
                self.each_tile(context, 4, |to, [a, b]| {
                    vectorized!(isa, |simd| add_or_multiply(
                        simd,
                        op,
                        [(a, first), (b, second)],
                        factors,
                        (to, writer)
                    ));
                });
            }
            Form::Table(ref cpu, ref map) => {
                let table = self.make_table(context, cpu, map)?;
                self.each_tile(context, 2, |to, [from, _]| {
                    vectorized!(isa, |simd| for row in 0..to.grid.rows {
                        look_up(simd, &table, from.row(row), to.row(row));
                    });
                });
            }
        }
        Ok(())
    }
}

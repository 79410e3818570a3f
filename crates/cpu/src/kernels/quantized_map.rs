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
use crate::view::{Matrix, Placement, Tile, Tiles};

const TILE_ELEMENTS: usize = 8192;
const TABLE: usize = 256;
/// The fewest elements that repay the making of a table.
const MIN_LOOK_UPS: usize = 4 * TABLE;
/// The shortest row that repays having a scale of its own.
const MIN_ROW: usize = 64;

/// A value that is the same along each row.
#[derive(Clone, Copy)]
enum Number {
    Constant(f32),
    Input(usize, DType),
}

/// One row of a tile.
#[derive(Clone, Copy)]
struct Row<'a> {
    context: &'a Context<'a>,
    tile: &'a Tile<'a>,
    row: usize,
}

impl Row<'_> {
    fn number(self, number: Number) -> f32 {
        let (input, dtype) = match number {
            Number::Constant(value) => return value,
            Number::Input(input, dtype) => (input, dtype),
        };
        let (Placement { grid, offset }, bytes) = (self.tile.of(1 + input), self.context.inputs[input]);
        let at = offset + self.row * grid.row_stride as usize;
        match dtype {
            DType::F32 => bytes.of::<f32>()[at].get(),
            DType::I8 => bytes.of::<i8>()[at].get().into(),
            _ => bytes.of::<u8>()[at].get().into(),
        }
    }

    fn quantization(self, bytes: Bytes) -> Quantization {
        Quantization { scale: self.number(bytes.scale), zero: self.number(bytes.zero) as i32 }
    }

    fn reader(self, bytes: Bytes) -> (ByteReader, f32) {
        let Quantization { scale, zero } = self.quantization(bytes);
        (ByteReader::new(bytes.dtype, zero), scale)
    }
}

/// The type, the zero point and the scale of quantised bytes.
#[derive(Clone, Copy)]
struct Bytes {
    dtype: DType,
    zero: Number,
    scale: Number,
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

impl Form {
    fn numbers(&self) -> impl Iterator<Item = Number> {
        let all = match *self {
            Self::Quantize(bytes) | Self::Dequantize(bytes) => Some([bytes; 3]),
            Self::Combine { from: [first, second], to, .. } => Some([first, second, to]),
            Self::Table(..) => None,
        };
        all.into_iter().flatten().flat_map(|bytes| [bytes.zero, bytes.scale])
    }
}

pub struct QuantizedMap {
    form: Form,
    /// The positions of the inputs that vary. There may be only one, twice.
    inputs: [usize; 2],
    /// The tiles of the output, and then of every input.
    tiles: Tiles,
    /// Whether a scale or a zero point changes from row to row.
    varies_by_row: bool,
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
        Some(Number::Input(input, self.launch.inputs[input].dtype))
    }

    fn bytes(self, dtype: DType, zero: usize, scale: Number) -> Option<Bytes> {
        let zero = self.number(zero).filter(|&zero| match zero {
            Number::Constant(zero) => {
                zero.fract() == 0.0 && Quantization { scale: 1.0, zero: zero as i32 }.suits(dtype)
            }
            Number::Input(_, own) => own == dtype,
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
        // A program such as `x / x` has an input that is both an element and a number.
        form.numbers()
            .all(|number| !matches!(number, Number::Input(input, _) if inputs.contains(&input)))
            .then_some(())?;
        let views = launch.inputs.iter().map(|input| input.layout.broadcast_to(&output.shape).ok());
        let tiles = Tiles::new(
            &mut [Some(output.clone())].into_iter().chain(views).collect::<Option<Vec<_>>>()?,
            TILE_ELEMENTS,
        );
        let (tile, mut varies_by_row) = (tiles.get(0), false);
        for input in 0..launch.inputs.len() {
            let (grid, is_number) = (tile.of(1 + input).grid, !inputs.contains(&input));
            let may_repeat = is_number || matches!(form, Form::Combine { .. });
            (grid.column_stride == 0 && may_repeat || grid.column_stride == 1 && !is_number).then_some(())?;
            varies_by_row |= is_number && grid.rows > 1 && grid.row_stride != 0;
        }
        let has_rows = tile.of(0).grid.column_stride == 1 && (!varies_by_row || tile.columns >= MIN_ROW);
        has_rows.then_some(Self { form, inputs, tiles, varies_by_row })
    }

    /// Calls `work(first_row, out, inputs)` for rows that have the same numbers. It takes about `cycles` for each vector.
    fn each_block<To: bytemuck::Pod, From: bytemuck::Pod>(
        &self,
        context: &Context<'_>,
        cycles: usize,
        work: impl Fn(Row<'_>, Matrix<'_, To>, [Matrix<'_, From>; 2]) + Sync,
    ) {
        let cycles = cycles * self.tiles.elements().div_ceil(context.isa.lanes());
        context.parallel_for(self.tiles.count(), cycles, |context, tiles, _| {
            for tile in tiles.map(|index| self.tiles.get(index)) {
                let inputs = self.inputs.map(|input| tile.of(1 + input).within(context.inputs[input]).of::<From>());
                let (out, count) =
                    (tile.of(0).within(context.output()).of(), if self.varies_by_row { 1 } else { tile.rows });
                for row in (0..tile.rows).step_by(count) {
                    let inputs = inputs.map(|input| input.block(row..row + count, 0..tile.columns));
                    work(Row { context, tile: &tile, row }, out.block(row..row + count, 0..tile.columns), inputs);
                }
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

// SAFETY: a task writes its own tiles of the output. An input that is the output is read only in those tiles. A
// table is made in the shared scratch before any task starts.
#[allow(unsafe_code)]
unsafe impl CpuKernel for QuantizedMap {
    fn shared_scratch(&self) -> usize {
        if let Form::Table(cpu, map) = &self.form { 2 * TABLE + cpu.scratch_bytes(&**map) } else { 0 }
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let isa = context.isa;
        match self.form {
            Form::Quantize(bytes) => self.each_block(context, 4, |row, to, [from, _]| {
                let Quantization { scale, zero } = row.quantization(bytes);
                let writer = ByteWriter::new(bytes.dtype, Quantization { scale: 1.0, zero }, None);
                vectorized!(isa, |simd| quantize(simd, from, scale, writer, to));
            }),
            Form::Dequantize(bytes) => self.each_block(context, 2, |row, to, [from, _]| {
                let reader = row.reader(bytes);
                vectorized!(isa, |simd| dequantize(simd, from, reader, to));
            }),
            Form::Combine { op, from, clamp, to: bytes } => self.each_block(context, 4, |row, to, [a, b]| {
                let ([(first, a_scale), (second, b_scale)], output) =
                    (from.map(|each| row.reader(each)), row.quantization(bytes));
                let scales = if op == Binary::Add { [a_scale, b_scale] } else { [a_scale * b_scale; 2] };
                let factors = scales.map(|scale| scale / output.scale);
                let writer = ByteWriter::new(bytes.dtype, output, Some(clamp));
                vectorized!(isa, |simd| add_or_multiply(simd, op, [(a, first), (b, second)], factors, (to, writer)));
            }),
            Form::Table(ref cpu, ref map) => {
                let table = self.make_table(context, cpu, map)?;
                self.each_block(context, 2, |_, to, [from, _]| {
                    vectorized!(isa, |simd| for row in 0..to.grid.rows {
                        look_up(simd, &table, from.row(row), to.row(row));
                    });
                });
            }
        }
        Ok(())
    }
}

//! Integers of 2 or 4 bits, which the graph holds in whole bytes.

use std::sync::Arc;

use tenstow_core::primitive::{Binary, Op, Primitive, Program};
use tenstow_core::{DType, Result, Scalar, Source};

use super::{Arithmetic, Builder};
use crate::graph::{Node, SubByte, Tensor, Unpacked, View};

/// The value that lies in a byte, which is input 0, above the number of bits in input 1. A signed value lies there
/// [biased](SubByte::bias).
pub(crate) fn unpacking(kind: SubByte) -> Program {
    let mut program = Program::default();
    let [byte, shift] = [0, 1].map(|input| program.push(Op::Input(input), DType::U8));
    let shifted = program.push(Op::Binary(Binary::ShiftRight, byte, shift), DType::U8);
    let mask = program.push(Op::Constant(Scalar::Int(kind.mask().into())), DType::U8);
    let field = program.push(Op::Binary(Binary::And, shifted, mask), DType::U8);
    if kind.dtype != DType::U8 {
        let signed = program.push(Op::Cast(field), kind.dtype);
        let bias = program.push(Op::Constant(Scalar::Int(kind.bias().into())), kind.dtype);
        program.push(Op::Binary(Binary::Sub, signed, bias), kind.dtype);
    }
    program
}

/// The shifts that [`unpacking`] needs to reach each value of a byte.
pub(crate) fn shifts(kind: SubByte) -> Arc<dyn Source> {
    Arc::new((0..8).step_by(kind.bits).collect::<Vec<u8>>())
}

impl Builder<'_> {
    /// A constant whose elements `source` holds from the lowest bits of each byte up. They take no more memory than that.
    pub fn sub_byte_constant(&mut self, kind: SubByte, shape: &[usize], source: Arc<dyn Source>) -> Result<Tensor> {
        let constant = self.constant(kind.dtype, shape, Arc::new(Unpacked { source, kind }))?;
        self.note_bits(&constant, kind.bits);
        Ok(constant)
    }

    /// The unsigned values of 2, 4 or 8 `bits` in each of `bytes`, from its lowest bits up, along a new last axis.
    pub fn unpack(&mut self, bytes: &Tensor, bits: usize) -> Result<Tensor> {
        let (kind, bytes) = (SubByte { dtype: DType::U8, bits }, bytes.insert_axis(bytes.rank()));
        if bits == 8 {
            return Ok(bytes);
        }
        let shifts = self.constant(DType::U8, &[kind.per_byte()], shifts(kind))?;
        let view = View::dense(&self.broadcast_shapes([bytes.shape(), shifts.shape()])?);
        self.compute(Primitive::Map(unpacking(kind)), vec![bytes, shifts], DType::U8, view)
    }

    /// The elements as a sub-byte type, which keeps their lowest bits. Floats are first rounded, with ties away from
    /// zero, as in ONNX Runtime.
    pub fn cast_to_sub_byte(&mut self, x: &Tensor, kind: SubByte) -> Result<Tensor> {
        let mut whole = x.formula();
        if x.dtype.is_float() {
            let doubled = (self.widen_half(x)? * 2.0).to(DType::I32);
            whole = &doubled - &doubled / 2;
        }
        let (mask, bias) = (i64::from(kind.mask()), i64::from(kind.bias()));
        let result = self.eval(((whole.to(kind.dtype) + bias) & mask) - bias)?;
        self.note_bits(&result, kind.bits);
        Ok(result)
    }

    /// Notes that every element of the buffer of `tensor` fits in `bits` bits, so that a constant can be held packed.
    pub(super) fn note_bits(&mut self, tensor: &Tensor, bits: usize) {
        if bits < 8 && self.graph.source(tensor).is_some() {
            self.graph.sub_byte_bits.insert(tensor.buffer, bits);
        }
    }

    /// Hands the bits of sub-byte constants on to what `nodes` write, if they only copy those and pad them with zeros.
    pub(super) fn pass_bits_on(&mut self, nodes: &[Node]) -> Result<()> {
        let inputs = || nodes.iter().flat_map(|node| &node.inputs);
        let widest = inputs().filter_map(|input| self.graph.sub_byte(input)).map(|kind| kind.bits).max();
        let Some(bits) = widest.filter(|_| nodes.iter().all(|node| node.primitive == Primitive::Copy)) else {
            return Ok(());
        };
        for other in inputs().filter(|input| self.graph.sub_byte(input).is_none()) {
            let is_uniform = other.view.strides.iter().all(|stride| stride.is(0));
            if !is_uniform || self.values(&other.permute([]))?.is_none_or(|values| values[0].as_i128() != 0) {
                return Ok(());
            }
        }
        self.note_bits(&nodes[0].output, bits);
        Ok(())
    }
}

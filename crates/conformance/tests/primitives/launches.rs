//! Runs one launch on a device's back end, without the compiler, on operands with random strides.

#![allow(unsafe_code)]

use fastrand::Rng;
use tenstow_core::memory::{Access, MemoryRange};
use tenstow_core::primitive::Primitive;
use tenstow_core::{BadIndex, DType, Device, Launch, Layout, Memory, Operand, Result, Scalar};

use crate::harness::expect_no_faults;

/// The byte between an operand's elements. Floats of it are NaN.
const GAP: u8 = 0xFF;

/// An operand and its storage.
#[derive(Clone)]
pub struct Stored {
    pub operand: Operand,
    pub bytes: Vec<u8>,
}

impl Stored {
    /// An operand that holds only gaps. Its axes are sometimes padded, and sometimes in another order.
    pub fn blank(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Self {
        let mut order: Vec<usize> = (0..shape.len()).collect();
        match rng.u8(..8) {
            0 => rng.shuffle(&mut order),
            1 | 2 => rng.shuffle(&mut order[..shape.len().saturating_sub(1)]),
            _ => {}
        }
        let (mut layout, mut stride) = (Layout { offset: rng.usize(..3), ..Layout::dense(shape) }, 1);
        for &axis in order.iter().rev() {
            layout.strides[axis] = stride as isize;
            stride *= shape[axis] + usize::from(rng.u8(..5) == 0);
        }
        let bytes = vec![GAP; layout.span().unwrap().end * dtype.size()];
        Self { operand: Operand::strided(dtype, layout), bytes }
    }

    /// An operand whose elements, in row-major order, are `dense`.
    pub fn of_bytes(rng: &mut Rng, dtype: DType, shape: &[usize], dense: &[u8]) -> Self {
        let mut stored = Self::blank(rng, dtype, shape);
        stored.set(dense);
        stored
    }

    pub fn of(rng: &mut Rng, dtype: DType, shape: &[usize], values: impl IntoIterator<Item = Scalar>) -> Self {
        let mut dense = Vec::new();
        values.into_iter().for_each(|value| value.write(dtype, &mut dense));
        Self::of_bytes(rng, dtype, shape, &dense)
    }

    pub fn set(&mut self, dense: &[u8]) {
        let size = self.operand.dtype.size();
        assert_eq!(dense.len(), self.operand.layout.len() * size);
        for (index, element) in dense.chunks(size).enumerate() {
            self.bytes[self.operand.layout.position(index) * size..][..size].copy_from_slice(element);
        }
    }

    /// The elements in row-major order. The gaps must be untouched.
    pub fn dense(&self) -> Vec<u8> {
        let (Operand { dtype, layout, .. }, mut rest) = (&self.operand, self.clone());
        let element = |index| &self.bytes[layout.position(index) * dtype.size()..][..dtype.size()];
        let dense: Vec<u8> = (0..layout.len()).flat_map(element).copied().collect();
        rest.set(&vec![GAP; dense.len()]);
        assert!(rest.bytes.iter().all(|&byte| byte == GAP), "a kernel wrote outside its output");
        dense
    }
}

/// Runs a launch and returns its output. With `in_place`, the first input is a view of the output's storage.
pub fn launch(
    device: &Device,
    (primitive, dims): (&Primitive, &[i64]),
    inputs: &[Stored],
    output: &Stored,
    in_place: bool,
) -> Result<Stored> {
    let operands: Vec<_> = inputs.iter().map(|input| input.operand.clone()).collect();
    let launch = Launch { primitive, inputs: &operands, outputs: std::slice::from_ref(&output.operand), dims };
    launch.check()?;
    launch.check_overlap(|input, _| in_place && input == 0)?;
    let kernel = device.backend().prepare(launch)?;

    let (scratch, report) = (vec![GAP; kernel.scratch_bytes()], [0; size_of::<BadIndex>()]);
    let contents = inputs.iter().chain([output]).map(|stored| &stored.bytes[..]).chain([&scratch[..], &report]);
    let blocks = contents.map(|bytes| device.upload(bytes)).collect::<Result<Vec<_>>>()?;
    blocks.iter().try_for_each(|block| block.prepare_for_kernels(Access::Write))?;
    let mut ranges: Vec<_> = blocks.iter().map(|block| block.range()).collect();
    if in_place {
        ranges[0] = ranges[inputs.len()];
    }
    let (operands, &[scratch, report]) = ranges.split_last_chunk().unwrap();
    let (mut result, mut bad) = (output.clone(), BadIndex::default());
    let bad_bytes = std::ptr::slice_from_raw_parts_mut((&raw mut bad).cast(), size_of::<BadIndex>());
    // SAFETY: the launch was checked, each range is its operand's own and initialised, and the copies wait for it.
    unsafe {
        kernel.launch(Memory { operands, scratch, report, ..Memory::default() })?;
        device.copy_to_host(operands[inputs.len()], MemoryRange::of_host(&raw mut result.bytes[..]))?;
        device.copy_to_host(report, MemoryRange::of_host(bad_bytes))?;
    }
    expect_no_faults(&primitive.name());
    if bad.step == 0 { Ok(result) } else { Err(bad.to_error()) }
}

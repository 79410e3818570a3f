//! Writes small programs from a `float32` vector `x` to a `float32` vector `y`, and plans and runs them on the CPU.

use std::sync::Arc;

use tenstow_core::primitive::{Binary, Op, Primitive, Program, Unary};
use tenstow_core::{DType, Device, DeviceOptions, ErrorKind, Layout, Result, SharedTensor, bytes_of};
use tenstow_cpu::{CpuBackend, Isa};
use tenstow_ir::Expr;
use tenstow_ir::bytecode::{Axis, Executable, InputSpec, Instruction, OutputSpec};
use tenstow_ir::bytecode::{PlaceId, ReturnValue, StorageRegister};
use tenstow_ir::expr::{Entry, Function};
use tenstow_vm::{Input, Module, Plan, PlannedInput, RunOptions, Session};

/// The register that holds the input.
pub const X: StorageRegister = StorageRegister::from_raw_unchecked(0);

/// A view of the storage in a register.
pub type View = (StorageRegister, Layout);

pub fn view(storage: StorageRegister, shape: &[usize], strides: &[isize], offset: usize) -> View {
    (storage, Layout { shape: shape.into(), strides: strides.into(), offset })
}

pub fn dense(storage: StorageRegister, shape: &[usize]) -> View {
    (storage, Layout::dense(shape))
}

/// The map that negates its input.
pub fn negate() -> Primitive {
    let mut program = Program::default();
    let input = program.push(Op::Input(0), DType::F32);
    program.push(Op::Unary(Unary::Neg, input), DType::F32);
    Primitive::Map(program)
}

/// The map that adds its two inputs.
pub fn add() -> Primitive {
    let mut program = Program::default();
    let [first, second] = [0, 1].map(|input| program.push(Op::Input(input), DType::F32));
    program.push(Op::Binary(Binary::Add, first, second), DType::F32);
    Primitive::Map(program)
}

/// The input of a given length, which is 1, 2, 3 and so on.
pub fn counting(length: usize) -> Vec<f32> {
    (1..=length).map(|value| value as f32).collect()
}

fn host() -> PlaceId {
    PlaceId::global(0.into())
}

/// A program that is being written. Its storages and views have fixed sizes, but the length of `x` is dynamic.
pub struct Assembler(Executable);

impl Assembler {
    pub fn new() -> Self {
        let axes = vec![Axis::Dynamic { symbol: 0.into(), label: "length".into() }];
        let output =
            OutputSpec { name: "y".into(), dtype: DType::F32, shape: vec![None], labels: Vec::new(), encoding: None };
        Self(Executable {
            device_count: 1,
            host: 0.into(),
            inputs: vec![InputSpec { name: "x".into(), dtype: DType::F32, axes }].into(),
            frozen_inputs: Vec::new(),
            strings: Default::default(),
            outputs: vec![output].into(),
            kv_caches: Vec::new(),
            expressions: Default::default(),
            weights: Default::default(),
            code: vec![Instruction::LoadInput { to: X, input: 0.into(), place: host() }].into(),
            fallbacks: Vec::new(),
            storage_registers: 1,
            symbols: 1,
            metadata: Default::default(),
            variance: Default::default(),
            reads_exactly: true,
            data_sizes: Default::default(),
        })
    }

    pub fn push(&mut self, instruction: Instruction) {
        self.0.code.push(instruction);
    }

    pub fn fixed(&mut self, value: i64) -> Expr {
        self.0.expressions.push(Entry::Fixed(value))
    }

    /// The length of `x` less `value`, which is zero only if `x` has that length.
    pub fn length_minus(&mut self, value: i64) -> Expr {
        let (length, negated) = (self.0.expressions.push(Entry::Symbol(0.into())), self.fixed(-value));
        self.0.expressions.push(Entry::Apply(Function::Add, length, negated))
    }

    /// Allocates a storage of `length` elements in a new register.
    pub fn alloc(&mut self, length: usize) -> StorageRegister {
        let register = self.0.storage_registers.into();
        self.0.storage_registers += 1;
        self.alloc_in(register, length as i64);
        register
    }

    pub fn alloc_in(&mut self, to: StorageRegister, length: i64) {
        let shape = vec![self.fixed(length)];
        self.push(Instruction::AllocStorage { to, dtype: DType::F32, shape, place: host() });
    }

    pub fn kill(&mut self, storage: StorageRegister) {
        self.push(Instruction::Kill(storage));
    }

    /// Adds a launch with its operands. Its node is named after its primitive.
    pub fn launch(&mut self, primitive: Primitive, inputs: &[View], output: View) {
        for (position, (storage, layout)) in inputs.iter().chain([&output]).enumerate() {
            let shape = layout.shape.iter().map(|&size| self.fixed(size as i64)).collect();
            let strides = layout.strides.iter().map(|&stride| self.fixed(stride as i64)).collect();
            let offset = self.fixed(layout.offset as i64);
            self.push(Instruction::AllocTensor { to: position.into(), storage: *storage, shape, strides, offset });
        }
        self.push(Instruction::Launch {
            node: primitive.name().into(),
            primitive,
            inputs: (0..inputs.len()).map(Into::into).collect(),
            output: inputs.len().into(),
            more_outputs: Vec::new(),
            dims: Vec::new(),
            blame: Vec::new(),
        });
    }

    /// Runs a primitive on the first `length` elements of each input, into a new storage.
    pub fn compute(&mut self, primitive: Primitive, inputs: &[StorageRegister], length: usize) -> StorageRegister {
        let inputs: Vec<_> = inputs.iter().map(|&input| dense(input, &[length])).collect();
        let output = self.alloc(length);
        self.launch(primitive, &inputs, dense(output, &[length]));
        output
    }

    /// Adds code that is skipped if `condition` is zero.
    pub fn unless_zero(&mut self, condition: Expr, body: impl FnOnce(&mut Self)) {
        let branch = self.0.code.push(Instruction::If { condition, otherwise: 0.into() });
        body(self);
        self.0.code[branch] = Instruction::If { condition, otherwise: self.0.code.next_idx() };
    }

    /// Declares the output to be the input with something appended.
    pub fn declare_kv_cache(&mut self) {
        self.0.kv_caches.push(tenstow_ir::bytecode::KvCacheSpec { input: 0.into(), output: 0.into(), axis: 0 });
    }

    /// Ends the program by returning a storage of `length` elements, and loads it on a new device.
    pub fn ret(mut self, storage: StorageRegister, length: usize) -> Loaded {
        let value = ReturnValue { storage, sizes: vec![self.fixed(length as i64)], rank: self.fixed(1) };
        self.push(Instruction::Ret(vec![value]));
        let device = Device::new(CpuBackend::new(Isa::available()[0], 2).into_hardware(), DeviceOptions::default());
        let module = Arc::new(Module::new(self.0, &(&device).into()).unwrap());
        Loaded { session: Session::new(&module).unwrap(), module, device }
    }
}

/// A program that has passed the verifier, with a session.
pub struct Loaded {
    pub device: Device,
    module: Arc<Module>,
    session: Session,
}

impl Loaded {
    pub fn plan(&self, length: usize) -> Result<Plan> {
        Ok(tenstow_vm::plan(&self.module, [PlannedInput::shaped("x", &[length])], None)?.0[0].clone())
    }

    /// Runs the program on the [`counting`] input of this length.
    pub fn run(&mut self, length: usize) -> Result<Vec<f32>> {
        let (x, shape, mut outputs) = (counting(length), [length], [SharedTensor::new(DType::F32, &[])]);
        self.session.run(
            [("x", Input::Host(DType::F32, bytes_of(&x), &shape))],
            &mut outputs,
            |tensor| tensor,
            RunOptions::default(),
        )?;
        Ok(outputs[0].read(self.device.global())?.as_slice()?.to_vec())
    }

    /// Runs the program on an empty KV cache of this capacity, and returns how many positions that then holds.
    pub fn run_with_kv_cache(&mut self, capacity: usize) -> Result<usize> {
        self.session.keep_kv_caches(1, capacity)?;
        self.session.run([], &mut [SharedTensor::new(DType::F32, &[])], |tensor| tensor, RunOptions::default())?;
        Ok(self.session.kv_length())
    }

    /// How many kernels the last run launched.
    pub fn launches(&self) -> usize {
        self.session.usage(0.into()).launches
    }

    /// Checks that both a plan and a run fail with a message that ends in `message`, and that nothing was launched.
    #[track_caller]
    pub fn assert_refused(&mut self, length: usize, kind: ErrorKind, message: &str) {
        for error in [self.plan(length).unwrap_err(), self.run(length).unwrap_err()] {
            assert!(error.kind() == kind && error.to_string().ends_with(message), "{:?}: {error}", error.kind());
        }
        assert_eq!(self.launches(), 0);
    }
}

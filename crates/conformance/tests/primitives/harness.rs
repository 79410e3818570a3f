//! Runs a small graph on every target, and compares its result with a formula.

use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use tenstow_compiler::{Builder, Options, Tensor, compile};
use tenstow_core::memory::Allocation;
use tenstow_core::{DType, Device, DeviceOptions, Devices, Layout, Result, Scalar, SharedTensor};
use tenstow_cpu::{CpuBackend, Isa};
use tenstow_gpu::{Family, GpuOptions};
use tenstow_ir::bytecode::Axis;
use tenstow_vm::{Input, Module, RunOptions, Session};

use crate::common;

pub static SMALL: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("TENSTOW_TEST_SMALL").ok());

pub type Target = (String, Devices);

pub static TARGETS: LazyLock<Vec<Target>> = LazyLock::new(|| {
    let cpu = |isa| Device::new(CpuBackend::new(isa, 2).into_hardware(), DeviceOptions::default());
    let cpus = Isa::available().into_iter().map(|isa| (isa.name().to_owned(), (&cpu(isa)).into()));
    let open = |name: &str, index, cublas, family| {
        let driver = tenstow_gpu::DRIVERS.iter().find(|driver| driver.name == name).unwrap();
        (driver.open)(index, &GpuOptions { cublas, family, ..GpuOptions::default() })
            .expect("a missing device is a failure, not a skip")
    };
    if is_stand_in() || common::gpus::has_card() {
        std::mem::forget(common::gpus::StandIn::unless_there_is_a_card());
        let card = |(index, cublas, family)| {
            let device = Device::new(open("cuda", index, cublas, Some(family)), DeviceOptions::default());
            let name = format!("cuda:{index}, cuBLAS {cublas}, {family:?}");
            (name, Devices::new(vec![device], || cpu(Isa::available()[0])))
        };
        // The stand-in's second card has few multiprocessors, and so takes the largest tiles at small sizes.
        let second = usize::from(is_stand_in());
        let discrete = [(0, false), (second, true), (0, true)].map(|(index, cublas)| (index, cublas, Family::Discrete));
        return discrete.into_iter().take(2 + second).chain([(0, false, Family::Mobile)]).map(card).collect();
    }
    let [mobile, discrete] = [Family::Mobile, Family::Discrete].map(|family| {
        let mut hardware = open("opencl", 0, false, Some(family));
        if SMALL.is_some() {
            // Oclgrind gives a new buffer the record of written bytes that a freed one had, so none is freed.
            hardware.memory = common::drivers::intercept(hardware.memory, |driver, bytes| {
                Ok(Allocation::new(std::mem::ManuallyDrop::new(driver.allocate(bytes)?).range().handle, bytes, ()))
            });
        }
        hardware
    });
    let gpus = [("buffers", &mobile), ("textures", &mobile), ("discrete", &discrete)].map(|(name, hardware)| {
        let options = DeviceOptions { textures: Some(name == "textures"), ..DeviceOptions::default() };
        (name.to_owned(), Devices::new(vec![Device::new(hardware.clone(), options)], || cpu(Isa::available()[0])))
    });
    let targets: Vec<_> = cpus.chain(gpus).filter(|(name, _)| SMALL.as_ref().is_none_or(|only| only == name)).collect();
    assert!(!targets.is_empty());
    targets
});

/// The targets for many cases: all but OpenCL, which takes most of a second to compile each, unless it is the only one.
pub fn quick_targets() -> &'static [Target] {
    &TARGETS[..TARGETS.iter().take_while(|(name, _)| name != "buffers").count().max(1)]
}

/// The CPU with each instruction set, unless the run is for a simulated device.
pub fn cpus(threads: usize) -> Vec<(String, Device)> {
    let cpu = |isa: Isa| {
        let device = Device::new(CpuBackend::new(isa, threads).into_hardware(), DeviceOptions::default());
        (format!("{} with {threads} threads", isa.name()), device)
    };
    Isa::available().into_iter().filter(|_| SMALL.is_none()).map(cpu).collect()
}

/// The GPUs, for launches that have no textures.
pub fn gpus() -> Vec<(String, Device)> {
    let first = TARGETS.iter().map(|(name, devices)| (name.clone(), devices.all()[0].clone()));
    first.filter(|(_, device)| !device.global().is_host() && device.textures().is_none()).collect()
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// The number of random cases: `usual`, unless `TENSTOW_TEST_CASES` gives another.
pub fn case_count(usual: u64) -> u64 {
    std::env::var("TENSTOW_TEST_CASES").map_or(usual, |count| count.parse().unwrap())
}

/// Fails if a kernel has broken a rule of the stand-in for CUDA.
pub fn expect_no_faults(context: &dyn std::fmt::Display) {
    if is_stand_in() {
        assert_eq!(common::gpus::StandIn::count("stand_in_faults"), 0, "{context}");
    }
}

fn is_stand_in() -> bool {
    SMALL.as_deref() == Some("cuda")
}

/// The cases to run: the odd and the empty ones, and the last, which is large.
pub fn sizes<T>(cases: &[T]) -> &[T] {
    &cases[..cases.len() - usize::from(SMALL.is_some())]
}

/// An operand with values that every type holds exactly.
pub struct Array {
    pub dtype: DType,
    pub layout: Layout,
    pub values: Vec<f64>,
    pub constant: bool,
    /// Whether the compiler is kept from knowing its sizes.
    pub dynamic: bool,
}

/// Integers from -8 to 8 (from 0 if unsigned), or for floats those over 8.
pub fn array(dtype: DType, shape: &[usize]) -> Array {
    let layout = Layout::dense(shape);
    let value = |index: usize| match (((index + layout.len()) as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40) as f64
        % 17.0
    {
        number if dtype.is_float() => (number - 8.0) / 8.0,
        number if matches!(dtype, DType::U8 | DType::U16 | DType::U32 | DType::U64) => number,
        number => number - 8.0,
    };
    Array { dtype, values: (0..layout.len()).map(value).collect(), layout, constant: false, dynamic: false }
}

pub fn floats(shape: &[usize]) -> Array {
    array(DType::F32, shape)
}

impl Array {
    pub fn constant(self, constant: bool) -> Self {
        Self { constant, ..self }
    }

    /// The element at `index`, with broadcasting.
    pub fn at(&self, index: &[usize]) -> f64 {
        let axes = self.layout.shape.iter().zip(&self.layout.strides).rev().zip(index.iter().rev());
        self.values[axes.map(|((&size, &stride), &at)| at % size * stride as usize).sum::<usize>()]
    }
}

/// [`check_on`] every target.
#[track_caller]
pub fn check<const N: usize>(
    operation: (&str, bool),
    arrays: [&Array; N],
    body: impl Fn(&mut Builder<'_>, [Tensor; N]) -> Result<Tensor>,
    shape: &[usize],
    expected: impl Fn(&[usize]) -> f64,
) {
    check_on(&TARGETS, operation, arrays, body, shape, expected);
}

/// Runs `body`, and compares each element with `expected`. The program must launch `operation`; if `in_textures`, it
/// must hold textures where it can.
#[track_caller]
pub fn check_on<const N: usize>(
    targets: &[Target],
    (operation, in_textures): (&str, bool),
    arrays: [&Array; N],
    body: impl Fn(&mut Builder<'_>, [Tensor; N]) -> Result<Tensor>,
    shape: &[usize],
    expected: impl Fn(&[usize]) -> f64,
) {
    let dense = Layout::dense(shape);
    let index = |position: usize| {
        shape.iter().zip(&dense.strides).map(|(&size, &stride)| position / stride as usize % size).collect::<Vec<_>>()
    };
    let wanted: Vec<f64> = (0..dense.len()).map(|position| expected(&index(position))).collect();
    let names = ["a", "b", "c", "d", "e"];
    let bytes = arrays.map(|array| {
        let mut bytes = Vec::new();
        array.values.iter().for_each(|&value| Scalar::Float(value).write(array.dtype, &mut bytes));
        bytes
    });
    for (target, devices) in targets {
        let evaluator = CpuBackend::new(Isa::available()[0], 1);
        let (mut graph, mut inputs) = (Builder::new(&evaluator), Vec::new());
        let operands = std::array::from_fn(|position| {
            let Array { dtype, layout, constant, dynamic, .. } = arrays[position];
            if *constant {
                return graph.constant(*dtype, &layout.shape, Arc::new(bytes[position].clone())).unwrap();
            }
            inputs.push((names[position], Input::Host(*dtype, &bytes[position], &layout.shape)));
            let axes = layout
                .shape
                .iter()
                .map(|&size| if *dynamic { graph.dynamic_axis("") } else { Axis::Fixed(size) })
                .collect();
            graph.input(names[position], *dtype, axes).unwrap()
        });
        body(&mut graph, operands).and_then(|result| graph.output("result", &result)).unwrap();
        let module = Arc::new(Module::new(compile(graph.finish(), devices, Options::default()), devices).unwrap());
        let (mut session, mut outputs) = (Session::new(&module).unwrap(), [SharedTensor::new(DType::F32, &[])]);
        session
            .run(inputs, &mut outputs, |tensor| tensor, RunOptions::default())
            .unwrap_or_else(|error| panic!("on {target}: {error}"));

        let (listing, dtype) = (module.executable().to_string(), outputs[0].dtype());
        let context = format!("{operation} of {:?} on {target}\n{listing}", arrays.map(|array| &array.layout.shape));
        assert_eq!(outputs[0].shape(), shape, "{context}");
        if !wanted.is_empty() {
            assert!(listing.contains(operation), "no {context}");
            let has_images = in_textures && devices.all()[0].textures().is_some();
            assert_eq!(session.usage(0.into()).texture_bytes > 0, has_images, "{context}");
        }
        expect_no_faults(&context);
        let tolerance = if dtype.is_float() { [1e-2, 2e-5, 1e-12][dtype.size().ilog2() as usize - 1] } else { 0.0 };
        let guard = outputs[0].read(devices[devices.host()].global()).unwrap();
        for (position, (element, &want)) in guard.as_bytes().unwrap().chunks(dtype.size()).zip(&wanted).enumerate() {
            let (got, want) = (Scalar::read(dtype, element).as_f64(), Scalar::Float(want).cast(dtype).as_f64());
            let close =
                got == want || (got - want).abs() <= tolerance * (1.0 + want.abs()) || got.is_nan() && want.is_nan();
            assert!(close, "{got} is not {want} at {:?} in {context}", index(position));
        }
    }
}

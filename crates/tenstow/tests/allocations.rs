//! A repeated run or operation allocates nothing. This has a process of its own, since it counts on every thread.

#![allow(unsafe_code)]

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tenstow::{DType, Device, Input, Model, Outputs, SharedTensor, ops};

struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, SeqCst);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The checks are one test, since the harness allocates when another ends.
#[test]
fn repeated_work_allocates_nothing() {
    a_repeated_run_into_makes_no_heap_and_no_driver_allocation();
    a_repeated_operation_makes_no_heap_allocation();
    a_repeated_run_of_a_variant_makes_no_heap_allocation();
}

fn allocations(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.load(SeqCst);
    work();
    ALLOCATIONS.load(SeqCst) - before
}

fn a_repeated_run_of_a_variant_makes_no_heap_allocation() {
    let onnx = common::Onnx::default().input("x", 1, &[-1, 4]).weight("w", &[4, 1]);
    let onnx = onnx.nodes("product = MatMul x w\n y = Squeeze product").finish(&["y"]);
    let model = Model::from_bytes(onnx, &Device::builder("cpu").threads(1).open().unwrap()).unwrap();
    let (mut session, mut outputs) = (model.session().unwrap(), Outputs::default());
    for (rows, rank) in [(1, 0), (3, 1), (1, 0)] {
        let (values, shape) = (vec![1.0f32; rows * 4], [rows, 4]);
        let mut run = || session.run_into(&[("x", Input::from_slice(&values, &shape))], &mut outputs).unwrap();
        run();
        assert_eq!((allocations(run), outputs["y"].shape().len()), (0, rank));
    }
}

fn a_repeated_operation_makes_no_heap_allocation() {
    let cpu = Device::builder("cpu").threads(1).open().unwrap();
    for dtype in [DType::F16, DType::F32, DType::F64] {
        common::operations::for_each(&cpu, dtype, |name, call, mut result| {
            call(&mut result).unwrap();
            assert_eq!(allocations(|| call(&mut result).unwrap()), 0, "{name} on {dtype}");
        });
    }
    let x = SharedTensor::from_slice(&cpu, &[1.0f32; 64], &[64]).unwrap();
    let add = |start: usize| drop(ops::add(&cpu, x.view().slice(0, start..start + 16, 1).unwrap(), 2).unwrap());
    add(0);
    assert_eq!(allocations(|| add(5)), 0);
}

fn a_repeated_run_into_makes_no_heap_and_no_driver_allocation() {
    let cpu = Device::builder("cpu").threads(3).open().unwrap();
    let model = Model::from_bytes(common::every_primitive(), &cpu).unwrap();
    let mut session = model.session().unwrap();
    let (ids, shape) = (vec![3i64; 4 * 200], [4, 200]);
    let image = SharedTensor::from_slice(&cpu, &vec![0.5f32; 4 * 3 * 40 * 40], &[4, 3, 40, 40]).unwrap();
    let inputs = [("ids", Input::from_slice(&ids, &shape)), ("image", (&image).into())];

    let mut outputs = Outputs::default();
    let profile = session.profile(&inputs, &mut outputs).unwrap();
    for primitive in
        "attention conv copy cumulative depthwise dims gather iota map matmul normalize pool reduce softmax".split(' ')
    {
        assert!(profile.iter().any(|time| time.operation.starts_with(primitive)), "the model has no {primitive}");
    }
    // A new thread allocates as it starts, which may be after the run that made it.
    common::wait_until_threads_sleep(2);

    let before = (ALLOCATIONS.load(SeqCst), cpu.pool().stats());
    for _ in 0..5 {
        session.run_into(&inputs, &mut outputs).unwrap();
    }
    assert_eq!((ALLOCATIONS.load(SeqCst), cpu.pool().stats()), before);
}

//! Tensors that take over vectors and buffers. This has a process of its own, since it replaces the allocator.

#![allow(unsafe_code)]

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tenstow::pinned::PinnedAllocator;
use tenstow::{DType, Device, ErrorKind, Input, Model, Output, SharedTensor, ops};

use crate::common::gpus::{StandIn, open, poke};
use crate::common::{FLOAT, Onnx};

/// The length of the vectors of bytes that get an odd address, as any allocator may give them.
const ODD_BYTES: usize = 4 * 7919;

/// How many such vectors are live.
static ODD_VECTORS: AtomicUsize = AtomicUsize::new(0);

struct Misaligning;

fn padded(layout: Layout) -> Option<Layout> {
    Layout::from_size_align(ODD_BYTES + 1, 2).ok().filter(|_| layout == Layout::new::<[u8; ODD_BYTES]>())
}

// SAFETY: every call is passed on to the system's allocator, some with a byte of room in front.
unsafe impl GlobalAlloc for Misaligning {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let shift = usize::from(padded(layout).is_some());
        ODD_VECTORS.fetch_add(shift, SeqCst);
        // SAFETY: the caller's contract is the same.
        let start = unsafe { System.alloc(padded(layout).unwrap_or(layout)) };
        if start.is_null() { start } else { start.wrapping_add(shift) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        let shift = usize::from(padded(layout).is_some());
        ODD_VECTORS.fetch_sub(shift, SeqCst);
        // SAFETY: this undoes what `alloc` did.
        unsafe { System.dealloc(pointer.wrapping_sub(shift), padded(layout).unwrap_or(layout)) }
    }
}

#[global_allocator]
static ALLOCATOR: Misaligning = Misaligning;

fn limited(bytes: usize) -> Device {
    Device::builder("cpu").threads(1).memory_limit(bytes).open().unwrap()
}

#[test]
fn a_vector_is_worked_on_where_it_lies_and_counts_against_the_limit() -> tenstow::Result<()> {
    let (cpu, mut values) = (limited(1 << 20), Vec::with_capacity(5));
    values.extend([1.0f32, 2.0, 3.0]);
    let address = values.as_ptr();
    let mut tensor = SharedTensor::from_vec(&cpu, values, &[3])?;
    let stats = cpu.pool().stats();
    assert_eq!((stats.in_use_bytes, stats.padding_bytes, cpu.memory().reserved_bytes), (12, 8, 20));
    ops::blas::scal(&cpu, 2.0, &mut tensor)?;
    let seen = tensor.read(&cpu)?.as_slice::<f32>()?;
    assert_eq!((seen, seen.as_ptr()), (&[2.0, 4.0, 6.0][..], address));
    drop(tensor);
    cpu.trim();
    assert_eq!((cpu.memory().reserved_bytes, cpu.pool().stats().padding_bytes), (0, 0));

    let mut mostly_empty = Vec::with_capacity(200_000);
    mostly_empty.push(1.0f32);
    let _tensor = SharedTensor::from_vec(&cpu, mostly_empty, &[1])?;
    assert_eq!(cpu.memory().reserved_bytes, 4);
    Ok(())
}

#[test]
fn a_vector_fits_if_its_elements_do_and_is_copied_to_other_places() -> tenstow::Result<()> {
    let (cpu, mut roomy) = (limited(1000), Vec::with_capacity(1500));
    roomy.resize(1000, 3u8);
    let tensor = SharedTensor::from_vec(&cpu, roomy, &[10, 100])?;
    assert_eq!((tensor.to_vec::<u8>()?, cpu.memory().reserved_bytes), (vec![3; 1000], 1000));
    let refusal = |values: Vec<u8>, shape| SharedTensor::from_vec(&cpu, values, shape).unwrap_err().kind();
    assert_eq!([refusal(vec![1], &[1]), refusal(vec![1], &[2])], [ErrorKind::OverLimit, ErrorKind::InvalidInput]);
    assert!(SharedTensor::from_vec(&cpu, Vec::<bool>::with_capacity(9), &[0, 2])?.to_vec::<bool>()?.is_empty());

    let gpu = open("opencl");
    for place in [(&gpu).into(), gpu.pinned()] {
        let tensor = SharedTensor::from_vec(place, vec![4i64, 5], &[2])?;
        assert!(tensor.is_current(place) && tensor.to_vec::<i64>()? == [4, 5]);
    }
    Ok(())
}

#[test]
fn a_vector_is_freed_with_its_copy_and_is_not_reused_for_a_type_that_it_is_not_aligned_for() -> tenstow::Result<()> {
    let (cpu, length) = (Device::cpu(), ODD_BYTES / 4);
    let adopt = || SharedTensor::from_vec(&cpu, vec![1u8; ODD_BYTES], &[ODD_BYTES]);
    let mut tensor = adopt()?;
    assert_eq!((tensor.read(&cpu)?.as_bytes()?.as_ptr().addr() % 2, ODD_VECTORS.load(SeqCst)), (1, 1));
    let gpu = open("opencl");
    tensor.prefetch(&gpu)?;
    // A vector that the upload was still reading would stay in the pool's cache.
    gpu.synchronize()?;
    tensor.drop_device(&cpu)?;
    assert_eq!(ODD_VECTORS.load(SeqCst), 0);
    assert!(tensor.read(&cpu)?.as_bytes()?.iter().all(|&byte| byte == 1));

    let model = Model::from_bytes(Onnx::default().input("x", FLOAT, &[-1]).nodes("y = Neg x").finish(&["y"]), &cpu)?;
    let (x, mut y) = (vec![2.0f32; length], adopt()?);
    model.session()?.run_to(&[("x", Input::from_slice(&x, &[length]))], &mut [("y", Output::from(&mut y))])?;
    assert!(y.read(&cpu)?.as_slice::<f32>()? == vec![-2.0; length]);
    Ok(())
}

#[test]
fn a_pinned_allocators_vector_becomes_a_pinned_copy() -> tenstow::Result<()> {
    let gpu = open("opencl");
    let (allocator, pool) = (PinnedAllocator::new(&gpu), gpu.pinned().pool());
    let mut values = allocator_api2::vec::Vec::new_in(allocator.clone());
    (0..100).for_each(|index| values.push(f64::from(index)));
    let address = values.as_ptr();
    let tensor = SharedTensor::from_pinned_vec(values, &[4, 25])?;
    let empty = SharedTensor::from_pinned_vec(allocator_api2::vec::Vec::<u8, _>::new_in(allocator.clone()), &[0])?;
    let refusal = SharedTensor::from_pinned_vec(allocator_api2::vec![in allocator; 1u8; 3], &[2]).unwrap_err();
    assert_eq!((refusal.kind(), pool.stats().in_use_bytes), (ErrorKind::InvalidInput, 800));

    assert!(tensor.is_current(gpu.pinned()) && empty.is_current(gpu.pinned()));
    let seen = tensor.read(&gpu.host())?.as_slice::<f64>()?;
    assert_eq!((seen[99], seen.as_ptr()), (99.0, address));
    drop(tensor);
    assert_eq!((pool.stats().in_use_bytes, pool.stats().padding_bytes), (0, 0));
    Ok(())
}

#[test]
fn a_buffer_becomes_a_tensor_with_its_queued_work_in_the_context_of_its_device() -> tenstow::Result<()> {
    let _stand_in = StandIn::take();
    for device in ["cpu", "opencl", "cuda"].map(open) {
        let (handles, mut buffer) = (device.raw_context()?, device.pool().reserve(100)?);
        assert_eq!(handles.context.is_null(), device.name() == "cpu");
        // SAFETY: the closure queues one write, which covers the tensor.
        let tensor = unsafe {
            let raw = buffer.with_raw(|raw| (poke(&device, raw, 9), raw).1)?;
            assert_eq!((raw.context, raw.stream), (handles.context, handles.stream));
            SharedTensor::from_buffer(&device, buffer, DType::U32, &[1])?
        };
        assert_eq!((device.pool().stats().in_use_bytes, tensor.to_vec::<u32>()?), (4, vec![9]));

        let other = Device::cpu();
        let misuses = [
            ((&device).into(), 26, "takes 104 bytes, but the buffer has 100"),
            ((&other).into(), 0, "not from the pool of cpu"),
            (device.pinned(), 0, "not from the pool of the pinned memory"),
            (device.texture(), 0, "a buffer cannot be"),
        ];
        for (place, length, cause) in misuses {
            // SAFETY: the tensor is refused, or has no bytes.
            let refusal =
                unsafe { SharedTensor::from_buffer(place, device.pool().reserve(100)?, DType::U32, &[length]) };
            assert!(
                refusal
                    .is_err_and(|error| error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause))
            );
        }
    }
    Ok(())
}

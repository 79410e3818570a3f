//! The caller's own tensors and buffers wait for runs and copies to give memory back.

use std::thread::scope;

use tenstow::pinned::{PinnedAllocator, PinnedVec};
use tenstow::{DType, Device, ErrorKind, Result, SharedTensor};

use crate::common::gpus::{HeldUp, open};
use crate::gates::Job;
use crate::{MIB, alone, outer_product, run_square, serial_cpu};

const LIMIT: usize = 5 * MIB;
/// The arena of the run that is in the way.
const HELD: usize = 4 * MIB;
/// The floats of a request that fits the limit twice, but not once beside that run.
const LENGTH: usize = 3 * MIB / 8;
const SHAPE: [usize; 4] = [1, 4, 384, LENGTH / 4 / 384];

/// Checks that `request` waits while a run holds most of `device`, and then succeeds.
#[track_caller]
fn waits<T>(device: &Device, request: impl FnOnce() -> Result<T> + Send) {
    let mut session = outer_product(device).session().unwrap();
    scope(|scope| {
        let run = Job::holding(scope, || run_square(&mut session, HELD).map(drop));
        let request = Job::waiting(scope, || request().map(drop));
        run.finish().unwrap();
        request.finish().unwrap();
    });
}

#[test]
fn each_way_to_get_memory_waits_for_a_run() {
    let (_alone, values) = (alone(), vec![1.0f32; LENGTH]);
    let (cpu, gpu) = (serial_cpu(LIMIT), Device::builder("opencl").memory_limit(LIMIT).open().unwrap());
    waits(&cpu, || cpu.pool().reserve(4 * LENGTH));
    waits(&cpu, || cpu.pool().alloc(4 * LENGTH));
    waits(&cpu, || SharedTensor::new(DType::F32, &SHAPE).write_only(&cpu)?.fill(0.0f32));
    waits(&cpu, || SharedTensor::from_vec(&cpu, values.clone(), &SHAPE));
    waits(&cpu, || {
        let mut tensor = SharedTensor::from_slice(&gpu.host(), &values, &SHAPE)?;
        tensor.read(&cpu)?;
        tensor.drop_device(&gpu.host())
    });

    let on_host = || SharedTensor::from_slice(&gpu.host(), &values, &SHAPE);
    waits(&gpu, || on_host()?.read(&gpu).map(drop));
    waits(&gpu, || on_host()?.read_write(&gpu).map(drop));
    waits(&gpu, || on_host()?.prefetch(gpu.pinned()));
    waits(&gpu, || on_host()?.copy_to(&gpu));
    waits(&gpu, || PinnedVec::from_slice(&gpu, &values));
    waits(&gpu, || PinnedVec::with_capacity(&gpu, 1)?.extend_from_slice(&values));
    waits(&gpu, || Ok(allocator_api2::vec![in PinnedAllocator::new(&gpu); 0.0f32; LENGTH]));
}

#[test]
fn the_buffer_that_a_texture_is_converted_through_waits_too() {
    let (_alone, values) = (alone(), vec![1.0f32; LENGTH]);
    let gpu = Device::builder("opencl").memory_limit(LIMIT + 4 * LENGTH).open().unwrap();
    let mut texture = SharedTensor::from_slice(gpu.texture(), &values, &SHAPE).unwrap();
    waits(&gpu, || texture.to_vec::<f32>());
    waits(&gpu, || texture.read(&gpu.host()).map(drop));
    waits(&gpu, || texture.write_only(gpu.texture())?.copy_from_slice(&values));
    waits(&gpu, || texture.reshape(&[LENGTH]));
}

#[test]
fn pinned_memory_waits_for_a_copy_whose_staging_holds_its_room() {
    let (_alone, other) = (alone(), open("opencl:1"));
    let gpu = Device::builder("opencl:0").pinned_limit(2 * MIB).open().unwrap();
    let requests: [&(dyn Fn() -> Result<()> + Sync); 3] =
        [&|| gpu.pinned().pool().reserve(64).map(drop), &|| gpu.pinned().pool().alloc(2 * MIB).map(drop), &|| {
            SharedTensor::from_slice(gpu.pinned(), &[1.0f32; 16], &[16]).map(drop)
        }];
    for request in requests {
        let mut tensor = SharedTensor::from_slice(&gpu, &[7u32; 16], &[16]).unwrap();
        let held_up = HeldUp::new(&gpu, &mut tensor);
        scope(|scope| {
            let copy = Job::waiting(scope, || tensor.copy_to(&other)?.to_vec::<u32>());
            assert_eq!(gpu.pinned().pool().stats().in_use_bytes, 2 * MIB);
            assert_eq!(gpu.pinned().pool().reserve(2 * MIB + 1).unwrap_err().kind(), ErrorKind::OverLimit);
            let request = Job::waiting(scope, request);
            drop(held_up);
            assert_eq!(copy.finish().unwrap(), [7; 16]);
            request.finish().unwrap();
        });
    }
}

#[test]
fn what_could_never_fit_is_refused_at_once_and_what_the_caller_is_in_the_way_of_after_the_run() {
    let (_alone, device) =
        (alone(), Device::builder("cpu").threads(1).memory_limit(LIMIT).pinned_limit(MIB).open().unwrap());
    let (mut session, _own) = (outer_product(&device).session().unwrap(), device.pool().alloc(1000).unwrap());
    scope(|scope| {
        let run = Job::holding(scope, || run_square(&mut session, HELD).map(drop));
        let refusals = [
            device.pool().reserve(LIMIT + 1).map(drop),
            device.pinned().pool().reserve(MIB + 1).map(drop),
            SharedTensor::new(DType::U8, &[LIMIT + 1]).write_only(&device).map(drop),
        ];
        assert_eq!(refusals.map(|refusal| refusal.unwrap_err().kind()), [ErrorKind::OverLimit; 3]);
        let blocked = Job::waiting(scope, || device.pool().reserve(LIMIT));
        run.finish().unwrap();
        assert_eq!(blocked.finish().unwrap_err().kind(), ErrorKind::OverLimit);
    });
}

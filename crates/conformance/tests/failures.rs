//! Whichever allocation the driver refuses, the result is an error, nothing leaks, and the next call succeeds.

mod common;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tenstow_compiler::{Options, compile};
use tenstow_core::memory::Driver;
use tenstow_core::{DType, Device, DeviceOptions, ErrorKind, Hardware, Result, SharedTensor, bytes_of, error};
use tenstow_cpu::{CpuBackend, Isa};
use tenstow_onnx::OnnxFile;
use tenstow_vm::{Input, Module, RunOptions, Session};

use crate::common::gpus::StandIn;

/// A driver that refuses once `allowance` has run out.
fn rationed(driver: Arc<dyn Driver>, allowance: Arc<AtomicUsize>) -> Arc<dyn Driver> {
    common::drivers::intercept(driver, move |driver, bytes| {
        let granted = allowance.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1));
        granted.map_err(|_| error!(DeviceFull, "refused")).and_then(|_| driver.allocate(bytes))
    })
}

fn cpu() -> CpuBackend {
    CpuBackend::new(Isa::available()[0], 2)
}

fn gpu(kind: &str, index: usize) -> Hardware {
    (tenstow_gpu::DRIVERS.iter().find(|driver| driver.name == kind).unwrap().open)(index, &Default::default()).unwrap()
}

/// For each k, lets k allocations succeed. `prepare` returns a job, which is run again with its state after it fails.
fn fail_each_allocation<Job: FnMut() -> Result<()>>(
    hardware: impl Fn() -> Vec<Hardware>,
    also_allow: impl Fn(usize) -> usize,
    prepare: impl Fn(Vec<Device>) -> Job,
) {
    for allowed in 0.. {
        let allowance = Arc::new(AtomicUsize::new(usize::MAX));
        let ration = |driver| rationed(driver, Arc::clone(&allowance));
        let open = |one: Hardware| {
            Device::new(
                Hardware { memory: ration(one.memory), pinned: ration(one.pinned), ..one },
                DeviceOptions::default(),
            )
        };
        let devices: Vec<_> = hardware().into_iter().map(open).collect();
        let mut job = prepare(devices.clone());
        allowance.store(also_allow(allowed), SeqCst);
        let outcome = job();
        allowance.store(also_allow(usize::MAX), SeqCst);
        job().unwrap();
        drop(job);
        for device in &devices {
            device.trim();
            assert_eq!((device.pool().budget().held(), device.pool().stats().in_use_bytes), (0, 0));
        }
        match outcome {
            Ok(()) => return assert!(allowed > 3, "the job is too small to test anything"),
            Err(error) => assert_eq!(error.kind(), ErrorKind::DeviceFull, "{error}"),
        }
    }
}

/// Takes a tensor through every place. Its data must survive a failure at any point.
fn tour(devices: Vec<Device>) -> impl FnMut() -> Result<()> {
    let values: Vec<u32> = (0..50_000).collect();
    let mut tensor = SharedTensor::new(DType::U32, &[values.len()]);
    tensor.write_only(devices[0].global()).unwrap().copy_from_slice(&values).unwrap();
    move || {
        let [cpu, first, second] = &devices[..] else { unreachable!() };
        for place in [first.global(), second.global(), first.pinned(), cpu.pinned(), second.pinned(), first.global()] {
            tensor.read_write(place)?;
        }
        assert!(tensor.read(cpu.global())?.as_slice::<u32>()? == values);
        Ok(())
    }
}

#[test]
fn moving_a_tensor_between_opencl_devices() {
    fail_each_allocation(|| vec![cpu().into_hardware(), gpu("opencl", 0), gpu("opencl", 1)], |count| count, tour);
}

#[test]
fn moving_a_tensor_between_cuda_devices() {
    let stand_in = StandIn::take();
    let refuse_in_the_driver = |count| {
        stand_in.allow_allocations(count);
        usize::MAX
    };
    fail_each_allocation(|| vec![cpu().into_hardware(), gpu("cuda", 0), gpu("cuda", 1)], refuse_in_the_driver, tour);
}

#[test]
fn loading_and_running_a_model() {
    let prepare = |devices: Vec<Device>| {
        let graph = OnnxFile::from_bytes(common::models::every_primitive()).unwrap().import(&cpu(), &[]).unwrap();
        let host = (&devices[0]).into();
        let module = Arc::new(Module::new(compile(graph, &host, Options::default()), &host).unwrap());
        let (mut session, mut outputs) = (None, [(); 4].map(|()| SharedTensor::new(DType::F32, &[])));
        move || {
            if session.is_none() {
                session = Some(Session::new(&module)?);
            }
            let ids = Input::Host(DType::I64, bytes_of(&[1i64; 40]), &[1, 40]);
            let inputs = [("ids", ids), ("image", Input::Host(DType::F32, bytes_of(&[0f32; 48]), &[1, 3, 4, 4]))];
            session.as_mut().unwrap().run(inputs, &mut outputs, |tensor| tensor, RunOptions::default())?;
            assert_eq!(outputs[3].read(devices[0].global())?.as_slice::<i64>()?, [1, 40]);
            Ok(())
        }
    };
    fail_each_allocation(|| vec![cpu().into_hardware()], |count| count, prepare);
}

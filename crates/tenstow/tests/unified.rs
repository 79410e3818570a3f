//! OpenCL devices that work as a phone's GPU does, in memory that they share with the host.

#![allow(unsafe_code)]

mod common;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tenstow::{DType, Device, Element, Model, Output, Result, SharedTensor, ops};

use crate::common::coherence::{self, Machine};
use crate::common::gpus::{HeldUp, open, pair};
use crate::common::{FLOAT, INT64, Onnx, random_steps};

/// Gives the devices that are opened from now on unified memory. Each test holds the result.
fn unified_memory() -> MutexGuard<'static, ()> {
    static ALONE: Mutex<()> = Mutex::new(());
    let alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: every test holds that lock, so no other thread is reading the environment.
    unsafe { std::env::set_var("TENSTOW_OPENCL_QUIRKS", "unified-memory") };
    alone
}

/// The bytes that have been uploaded and downloaded.
fn moved(gpu: &Device) -> [u64; 2] {
    [gpu.traffic().uploaded_bytes, gpu.traffic().downloaded_bytes]
}

fn waves(count: usize) -> Vec<f32> {
    (0..count).map(|index| (index as f32).sin()).collect()
}

/// Runs `model` once on its fresh `devices`, and compares its results with those of `onnx` on the CPU and its peaks with
/// its plan.
#[track_caller]
fn check<T: Element>(model: &Model, devices: &[&Device], onnx: &[u8], (name, values, shape): (&str, &[T], &[usize])) {
    let (host, plan) = (devices[0].host(), model.plan(&[]).unwrap());
    let input = SharedTensor::from_slice(&host, values, shape).unwrap();
    let on_cpu = Model::from_bytes(onnx.to_vec(), &Device::cpu()).unwrap();
    let [got, want] = [model, &on_cpu].map(|model| model.session().unwrap().run(&[(name, (&input).into())]).unwrap());
    for output in 0..want.iter().count() {
        let [a, b] = [&got, &want].map(|all| all[output].read(&host).unwrap().as_slice::<f32>().unwrap());
        assert!(a.len() == b.len() && a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-3), "{a:?} is not {b:?}");
    }
    let peaks: Vec<_> = devices.iter().chain([&&host]).map(|device| device.memory().peak_bytes).collect();
    assert_eq!(plan.devices.iter().map(|device| device.peak_bytes).collect::<Vec<_>>(), peaks);
}

#[test]
fn random_operations_match_a_plain_model() {
    let _alone = unified_memory();
    random_steps::match_a_plain_model(&Machine::with("opencl"));
}

#[test]
fn safety_does_not_rest_on_drop() {
    let (_alone, machine) = (unified_memory(), Machine::with("opencl"));
    coherence::forgotten_guards_and_abandoned_writes_are_harmless(&machine);
    coherence::memory_outlives_a_tensor_that_is_dropped_during_a_prefetch(&machine);
    coherence::every_type_and_size_makes_the_round_trip(&machine);
}

#[test]
fn the_host_writes_operands_and_reads_results_where_they_lie() -> Result<()> {
    let (_alone, cpu, gpu) = (unified_memory(), Device::cpu(), open("opencl"));
    let [mut x, mut y] = [(); 2].map(|()| SharedTensor::new(DType::F32, &[3]));
    let halfway = |index| if index < 2 { 0.0f32 } else { resume_unwind(Box::new("halfway")) };
    assert!(catch_unwind(AssertUnwindSafe(|| x.write_only(&gpu)?.fill_with(halfway))).is_err());
    for round in [0.0, 10.0] {
        x.write_only(&gpu)?.fill_with(|index| round + index as f32)?;
        ops::neg_into(&gpu, &x, Output::at(&cpu, &mut y))?;
        let read = y.read(&cpu)?.as_slice::<f32>()?;
        assert_eq!(read, [-round, -round - 1.0, -round - 2.0]);
        // A kernel may read what the host is reading.
        assert_eq!(ops::neg(&gpu, &y)?.read(&cpu)?.as_slice::<f32>()?[2], -read[2]);
    }
    assert_eq!((moved(&gpu), cpu.memory().peak_bytes), ([0, 0], 0));

    y.drop_device(&gpu)?;
    assert_eq!((y.read(&cpu)?.as_slice::<f32>()?[1], moved(&gpu)), (-11.0, [0, 12]));
    Ok(())
}

#[test]
fn readers_share_one_mapping_and_neither_its_start_nor_its_end_waits_for_a_kernel() -> Result<()> {
    let (_alone, gpu) = (unified_memory(), open("opencl"));
    let [mut x, mut y] = [7u32, 8].map(|value| SharedTensor::from_slice(&gpu, &[value; 64], &[64]).unwrap());
    let address = || x.read(&Device::cpu()).unwrap().as_bytes().unwrap().as_ptr().addr();
    let addresses = std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(address)).map(|one| one.join().unwrap()));
    assert_eq!(addresses, [addresses[0]; 4]);

    let held_up = [&mut x, &mut y].map(|tensor| HeldUp::new(&gpu, tensor));
    [&x, &y].into_iter().try_for_each(|tensor| tensor.prefetch(&gpu.host()))?;
    drop(y);
    drop(held_up);
    assert_eq!((x.read(&gpu.host())?.as_slice::<u32>()?, moved(&gpu)[1]), (&[7; 64][..], 0));
    Ok(())
}

#[test]
fn weights_are_read_into_the_device_whether_they_stay_or_are_streamed() -> Result<()> {
    let _alone = unified_memory();
    let weights = Onnx::default().input("ids", INT64, &[2]).weight("table", &[400, 16]).weight("first", &[16, 40]);
    let nodes = "rows = Gather table ids\n a = MatMul rows first\n y = MatMul a second";
    let onnx = weights.weight("second", &[40, 24]).nodes(nodes).finish(&["y"]);
    let least = Model::from_bytes(onnx.clone(), &open("opencl"))?.plan(&[])?.devices[0].minimum_limit_bytes;
    for limit in [usize::MAX, least] {
        let gpu = Device::builder("opencl").memory_limit(limit).open()?;
        let model = Model::from_bytes(onnx.clone(), &gpu)?;
        assert_eq!(model.plan(&[])?.devices[0].streamed_bytes > 0, limit == least);
        check(&model, &[&gpu], &onnx, ("ids", &[399i64, 5], &[2]));
        // Only the input moves, and the report of bad indices if a kernel does the look-up.
        let [uploaded, downloaded] = moved(&gpu);
        assert!(uploaded == 16 + downloaded && downloaded <= 32 && gpu.memory().peak_bytes <= limit);
    }
    Ok(())
}

#[test]
fn textures_work_beside_buffers_that_are_mapped() -> Result<()> {
    let _alone = unified_memory();
    let weights = Onnx::default().input("x", FLOAT, &[1, 3, 4, 4]).weight("w", &[8, 3, 3, 3]).weight("bias", &[8]);
    let onnx = weights.nodes("a = Conv x w bias\n y = MaxPool a kernel_shape=2,2").finish(&["y"]);
    let gpu = Device::builder("opencl").textures(true).open()?;
    let model = Model::from_bytes(onnx.clone(), &gpu)?;
    assert!(model.plan(&[])?.devices[0].texture_bytes > 0);
    check(&model, &[&gpu], &onnx, ("x", &waves(48), &[1, 3, 4, 4]));
    assert_eq!(moved(&gpu), [4 * 48, 0]);
    Ok(())
}

#[test]
fn host_fallbacks_work_in_the_memory_of_the_device() -> Result<()> {
    let (_alone, folder) = (unified_memory(), tempfile::tempdir().unwrap());
    // The host reads `a` while kernels do too, writes `b` for them and reads it again, and writes `c` in two parts.
    let nodes = "
        a = Softmax x
        b = Det a
        s = Softmax a
        wide = Add s shape
        c = Concat wide wide axis=12
        flat = Flatten c
        y = Softmax flat
        t = Softmax b
        u = Mul b shape
        v = Flatten u
        w = Add v t
        z = Softmax w";
    let inputs = Onnx::default().input("x", FLOAT, &[4, 3, 3]).floats("shape", &[1; 13], |_| 2.0);
    let (onnx, values) = (inputs.nodes(nodes).finish(&["y", "z"]), waves(36));
    let stored = folder.path().join("for_the_cpu.stow");
    Model::from_bytes(onnx.clone(), &Device::cpu())?.save(&stored)?;
    for is_stored in [false, true] {
        let gpu = open("opencl");
        let model = if is_stored { Model::load(&stored, &gpu) } else { Model::from_bytes(onnx.clone(), &gpu) }?;
        let fallbacks = model.plan(&[])?.devices.remove(0).fallbacks;
        assert!(!fallbacks.is_empty() && fallbacks.iter().all(|fallback| fallback.copied_bytes == 0), "{fallbacks:?}");
        check(&model, &[&gpu], &onnx, ("x", &values, &[4, 3, 3]));
        assert_eq!(moved(&gpu), [4 * 36, 0]);
    }
    Ok(())
}

#[test]
fn a_tensor_crosses_between_two_devices_in_one_copy() -> Result<()> {
    let (_alone, folder) = (unified_memory(), tempfile::tempdir().unwrap());
    let weights = Onnx::default().input("x", FLOAT, &[2, 8]).weight("first", &[8, 8]).weight("second", &[8, 8]);
    let onnx = weights.nodes("a = MatMul x first\n y = MatMul a second").finish(&["y"]);
    std::fs::write(folder.path().join("model.onnx"), &onnx).unwrap();
    let [first, second] = pair("opencl").map(|name| open(&name));
    let model = Model::load_split(folder.path().join("model.onnx"), &[&first, &second])?;
    check(&model, &[&first, &second], &onnx, ("x", &waves(16), &[2, 8]));
    assert_eq!([moved(&first), moved(&second)], [[64, 0], [64, 0]]);
    Ok(())
}

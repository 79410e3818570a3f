//! Queued runs and operations, on OpenCL and on the stand-in for CUDA: what waits, what does not, and where errors go.

#![allow(unsafe_code)]

mod common;

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc;
use std::time::Duration;

use tenstow::{DType, Device, ErrorKind, Input, Model, Output, Result, Session, SharedTensor, ops};

use crate::common::gpus::{CUDA, HeldUp, StandIn, open, poke};
use crate::common::networks::classifier;
use crate::common::{FLOAT, INT64, Onnx, every_primitive};

/// Runs `test` on each kind of GPU, alone and without poison, which puts a fill on the compute stream for each block.
fn on_each_gpu(test: impl Fn(&str) -> Result<()>) {
    let _stand_in = StandIn::take();
    // SAFETY: every test holds that lock, so no other thread is reading the environment.
    unsafe { std::env::remove_var("TENSTOW_POISON") };
    ["opencl", "cuda"].into_iter().for_each(|name| test(name).unwrap_or_else(|error| panic!("on {name}: {error}")));
}

/// Runs `job` while the compute stream is held up by a kernel of the user's, and fails if `job` waited for that.
fn behind_a_kernel<T>(gpu: &Device, job: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut busy = SharedTensor::from_slice(gpu, &[0u32; 16], &[16])?;
    if gpu.name().starts_with("cuda") {
        // The stand-in does no work until something waits for it.
        let mut event = 0usize;
        // SAFETY: the closures queue one write within the tensor, and make, query and destroy an event in its context.
        return unsafe {
            let call = |name: &str, a: usize, b: *mut c_void| {
                CUDA.get::<extern "C" fn(usize, *mut c_void) -> u32>(name).unwrap()(a, b)
            };
            busy.read_write(gpu)?.with_raw(|raw| {
                poke(gpu, raw, 1);
                assert_eq!(call("cuEventCreate", (&raw mut event).expose_provenance(), std::ptr::null_mut()), 0);
                assert_eq!(call("cuEventRecord", (&raw const event).read_volatile(), raw.stream), 0);
            })?;
            let outcome = job();
            let status = call("cuEventQuery", event, std::ptr::null_mut());
            call("cuEventDestroy_v2", event, std::ptr::null_mut());
            assert_ne!(status, 0, "the host waited for an unrelated kernel on CUDA");
            outcome
        };
    }
    let held_up = HeldUp::new(gpu, &mut busy);
    let ((done, is_done), was_stuck) = (mpsc::channel::<()>(), &AtomicBool::new(false));
    let outcome = std::thread::scope(|scope| {
        scope.spawn(move || {
            // The limit only turns a deadlock into a failure.
            let end = is_done.recv_timeout(Duration::from_secs(120));
            was_stuck.store(end == Err(mpsc::RecvTimeoutError::Timeout), SeqCst);
            drop(held_up);
        });
        let _done = done;
        job()
    });
    assert!(!was_stuck.load(SeqCst), "the host waited for an unrelated kernel on OpenCL");
    outcome
}

fn counting(device: &Device, count: usize) -> Result<SharedTensor> {
    let mut tensor = SharedTensor::new(DType::F32, &[count]);
    tensor.write_only(device)?.fill_with(|index| index as f32).map(|()| tensor)
}

/// Takes `ids [n]` below 5, and returns `y [n, 2]`.
fn look_up(device: &Device) -> Result<Session> {
    let model = Onnx::default().input("ids", INT64, &[-1]).weight("table", &[5, 2]).nodes("y = Gather table ids");
    Model::from_bytes(model.finish(&["y"]), device)?.session()
}

fn enqueue_look_up(session: &mut Session, ids: &[i64]) -> Result<SharedTensor> {
    Ok(session.enqueue(&[("ids", Input::from_slice(ids, &[ids.len()]))])?.take("y").unwrap())
}

#[test]
fn a_chain_of_operations_returns_before_any_has_run() {
    on_each_gpu(|name| {
        let (cpu, gpu) = (Device::cpu(), open(name));
        let chain = |device: &Device| {
            let mut kept = vec![SharedTensor::from_slice(device, &[0.01f32; 100 * 100], &[100, 100])?];
            for step in 0..8 {
                let on_host = SharedTensor::from_slice(&cpu, &[step as f32; 100], &[100])?;
                let product = ops::matmul(device, &kept[step], &kept[0])?;
                let mut sum = ops::add(device, &ops::softmax(device, &product, 1)?, &on_host)?;
                ops::blas::scal(device, 0.5, &mut sum)?;
                kept.push(sum);
            }
            Ok(kept)
        };
        let (got, want) =
            (behind_a_kernel(&gpu, || chain(&gpu))?[8].to_vec::<f32>()?, chain(&cpu)?[8].to_vec::<f32>()?);
        assert!(got.iter().zip(&want).all(|(a, b)| (a - b).abs() < 1e-4));
        Ok(())
    });
}

#[test]
fn a_read_waits_only_for_its_own_work() {
    on_each_gpu(|name| {
        let (cpu, gpu) = (Device::cpu(), open(name));
        for count in [16, 100_000] {
            let (x, values) = (counting(&gpu, count)?, counting(&cpu, count)?.to_vec::<f32>()?);
            let (finished, mut picture) = (ops::abs(&gpu, &x)?, x.copy_to(&gpu)?);
            picture.reshape(&[1, 4, 4, count / 16])?;
            picture.read_write(if name == "opencl" { gpu.texture() } else { (&gpu).into() })?;
            gpu.synchronize()?;
            let later = behind_a_kernel(&gpu, || {
                // Neither a kernel that reads the tensor nor a download that is held up is in the way.
                let later = ops::neg(&gpu, &finished)?;
                later.prefetch(gpu.pinned())?;
                assert!(finished.to_vec::<f32>()? == values && finished.read(&cpu)?.as_slice::<f32>()? == values);
                assert!(picture.to_vec::<f32>()? == values && counting(&gpu, count)?.to_vec::<f32>()? == values);
                Ok(later)
            })?;
            assert_eq!(later.read(&cpu)?.as_slice::<f32>()?[7], -7.0);
        }
        Ok(())
    });
}

#[test]
fn queued_runs_keep_their_memory_when_everything_else_is_dropped() {
    on_each_gpu(|name| {
        let (cpu, gpu) = (Device::cpu(), open(name));
        let runs = |device: &Device, session: &mut Session| {
            let mut results = Vec::new();
            for round in 0..4 {
                let (ids, mut image) = (vec![round as i64; 6], SharedTensor::new(DType::F32, &[2, 3, 4, 4]));
                image.write_only(device)?.fill_with(|index| ((index + round) as f32).sin())?;
                let [mut text, mut picture] = [(); 2].map(|()| SharedTensor::new(DType::F32, &[]));
                session.enqueue_to(
                    &[("ids", Input::from_slice(&ids, &[2, 3])), ("image", Input::from(&image))],
                    &mut [("picture", Output::at(device.pinned(), &mut picture)), ("text", Output::from(&mut text))],
                )?;
                results.extend([text, picture]);
            }
            Ok(results)
        };
        let [mut reference, mut session] =
            [&cpu, &gpu].map(|device| Model::from_bytes(every_primitive(), device).unwrap().session().unwrap());
        let got = behind_a_kernel(&gpu, || runs(&gpu, &mut session))?;
        drop((session, gpu));
        for (got, want) in got.iter().zip(runs(&cpu, &mut reference)?) {
            assert!(got.to_vec::<f32>()?.iter().zip(want.to_vec::<f32>()?).all(|(a, b)| (a - b).abs() < 1e-4));
        }
        Ok(())
    });
}

#[test]
fn a_late_error_stays_with_all_that_depends_on_it_and_with_nothing_else() {
    on_each_gpu(|name| {
        let (cpu, gpu) = (Device::cpu(), open(name));
        let (mut session, mut waiting) = (look_up(&gpu)?, Model::from_bytes(negation(), &gpu)?.session()?);
        let [before, mut bad, after] = behind_a_kernel(&gpu, || {
            Ok([
                enqueue_look_up(&mut session, &[1])?,
                enqueue_look_up(&mut session, &[0, 9])?,
                enqueue_look_up(&mut session, &[1])?,
            ])
        })?;
        let (derived, mut updated) = (ops::exp(&gpu, &bad)?, ops::abs(&gpu, &after)?);
        updated.reshape(&[2])?;
        ops::blas::axpy(&gpu, 1.0, &ops::sum(&gpu, &derived, &[0])?, &mut updated)?;
        assert_eq!(before.to_vec::<f32>()?, after.to_vec::<f32>()?);
        let failures = [
            derived.read(&cpu).map(drop),
            derived.read(&cpu).map(drop),
            updated.to_vec::<f32>().map(drop),
            bad.copy_to(gpu.pinned())?.read_write(&cpu).map(drop),
            ops::neg(&cpu, &bad).map(drop),
            waiting.run(&[("x", Input::from(&bad))]).map(drop),
        ];
        for error in failures.map(Result::unwrap_err) {
            let message = error.to_string();
            assert!(
                error.kind() == ErrorKind::InvalidInput
                    && message.contains("input 'ids'")
                    && message.contains("index 9"),
                "{error}"
            );
        }
        gpu.synchronize()?;
        bad.write_only(&gpu)?.fill(1.0f32)?;
        assert_eq!(bad.to_vec::<f32>()?, [1.0; 4]);

        // An error that nothing reads reaches `synchronize` once, however much is queued after it.
        drop(enqueue_look_up(&mut session, &[-6])?);
        (0..300).try_for_each(|_| enqueue_look_up(&mut session, &[2]).map(drop))?;
        gpu.trim();
        assert!(gpu.synchronize().unwrap_err().to_string().contains("index -6"));
        gpu.synchronize()
    });
}

fn negation() -> Vec<u8> {
    Onnx::default().input("x", FLOAT, &[-1, -1]).nodes("y = Neg x").finish(&["y"])
}

#[test]
fn queued_runs_fit_the_least_limit_and_their_queue_is_bounded() {
    on_each_gpu(|name| {
        let model = Onnx::default()
            .input("ids", INT64, &[3])
            .weight("table", &[5, 2])
            .nodes("y = Gather table ids")
            .finish(&["y"]);
        let least = Model::from_bytes(model, &open(name))?.plan(&[])?.devices[0].minimum_limit_bytes;
        let gpu = Device::builder(name).memory_limit(least).open()?;
        let (mut session, mut most_queued) = (look_up(&gpu)?, 0);
        (0..20).try_for_each(|_| enqueue_look_up(&mut session, &[1, 2, 3]).map(drop))?;
        gpu.synchronize()?;

        let gpu = open(name);
        let mut x = counting(&gpu, 4)?;
        for _ in 0..2001 {
            x = ops::neg(&gpu, &x)?;
            most_queued = most_queued.max(StandIn::count("stand_in_queued"));
        }
        assert!(most_queued < 1000 && x.to_vec::<f32>()? == [0.0, -1.0, -2.0, -3.0]);
        Ok(())
    });
}

#[test]
fn nothing_waits_behind_a_held_up_copy_or_on_a_recycled_block() {
    on_each_gpu(|name| {
        let (cpu, gpu) = (Device::cpu(), Device::builder(name).memory_limit(8 << 20).open()?);
        let (values, _most_of_the_limit) = (counting(&cpu, 4000)?.to_vec::<f32>()?, gpu.pool().alloc(4 << 20)?);
        let [first, second, mut third] = [(); 3].map(|()| counting(&gpu, 4000).unwrap());
        third.reshape(&[1, 4, 10, 100])?;
        third.read_write(if name == "opencl" { gpu.texture() } else { (&gpu).into() })?;
        let unused = look_up(&gpu)?;
        gpu.synchronize()?;
        behind_a_kernel(&gpu, || {
            ops::neg(&gpu, &first)?.prefetch(gpu.pinned())?;
            first.prefetch(gpu.pinned())?;
            assert!(first.read(&cpu)?.as_slice::<f32>()? == values && third.to_vec::<f32>()? == values);
            assert!(second.copy_to(gpu.pinned())?.to_vec::<f32>()? == values);

            let mut result = ops::neg(&gpu, &first)?;
            result.write_only(&gpu)?.copy_from_slice(&values)?;
            assert_eq!(result.to_vec::<f32>()?, values);
            drop(unused);
            Ok(())
        })
    });
}

#[test]
fn a_session_queues_runs_of_changing_shapes_in_its_reserved_memory() {
    on_each_gpu(|name| {
        let gpu = Device::builder(name).textures(true).open()?;
        let [mut session, mut reference] =
            [&gpu, &Device::cpu()].map(|device| Model::from_bytes(classifier(), device).unwrap().session().unwrap());
        session.reserve(&[("image", &[1, 3, 16, 16])])?;
        let pixels: Vec<f32> = (0..3 * 16 * 16).map(|index| (index as f32).sin()).collect();
        let runs = |session: &mut Session| -> Result<Vec<_>> {
            let run = |side| {
                session.enqueue(&[("image", Input::from_slice(&pixels[..3 * side * side], &[1, 3, side, side]))])
            };
            [16, 8, 16, 12].into_iter().map(run).collect()
        };
        for (got, want) in behind_a_kernel(&gpu, || runs(&mut session))?.iter().zip(runs(&mut reference)?) {
            assert!(got[0].to_vec::<f32>()?.iter().zip(want[0].to_vec::<f32>()?).all(|(a, b)| (a - b).abs() < 1e-4));
        }
        Ok(())
    });
}

#[test]
fn a_plan_does_not_swallow_a_late_error_and_synchronize_counts_the_others() {
    on_each_gpu(|name| {
        let gpu = open(name);
        let mut session = look_up(&gpu)?;
        let (bad, _worse) = (enqueue_look_up(&mut session, &[7])?, enqueue_look_up(&mut session, &[8])?);
        bad.prefetch(gpu.pinned())?;
        Model::from_bytes(negation(), &gpu)?.plan_for(&[("x", Input::from(&bad))])?;
        let message = gpu.synchronize().unwrap_err().to_string();
        assert!(message.contains("index 7") && message.contains("failed too: at least 1"), "{message}");
        gpu.synchronize()
    });
}

#[test]
fn an_adopted_vector_is_dropped_at_once_and_freed_after_its_upload() {
    on_each_gpu(|name| {
        let (cpu, gpu) = (Device::cpu(), open(name));
        let mut x = SharedTensor::from_vec(&cpu, vec![1f32; 16], &[16])?;
        let doubled = behind_a_kernel(&gpu, || {
            // The second upload follows a kernel that reads the first.
            ops::neg(&gpu, &x)?;
            x.read_write(&cpu)?.as_mut_slice::<f32>()?.fill(2.0);
            // CUDA stages the vector, for which the host waits.
            let doubled = (name == "opencl").then(|| ops::mul(&gpu, &x, 2)).transpose();
            drop(x);
            doubled
        })?;
        assert!(doubled.is_none_or(|doubled| doubled.to_vec::<f32>().unwrap() == [4.0; 16]));
        cpu.trim();
        assert_eq!(cpu.memory().reserved_bytes, 0);
        Ok(())
    });
}

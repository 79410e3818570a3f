//! Pools on GPUs: allocation that waits for no kernel, and memory that really comes back.

#![allow(unsafe_code)]

mod common;

use std::collections::HashSet;

use opencl3::command_queue::enqueue_barrier_with_wait_list;
use opencl3::event::{CL_COMPLETE, Event, create_user_event, set_user_event_status};
use tenstow::{Buffer, Device, ErrorKind, Input, Model, SharedTensor};

use crate::common::gpus::{StandIn, open, poke};
use crate::common::{FLOAT, Onnx};

const MIB: usize = 1 << 20;

/// A buffer with a write that the stand-in leaves queued until something waits for it.
fn busy(device: &Device, buffer: tenstow::Result<Buffer>) -> Buffer {
    let mut buffer = buffer.unwrap();
    // SAFETY: the closure queues one write within the buffer.
    unsafe { buffer.with_raw(|raw| poke(device, raw, 7)) }.unwrap();
    buffer
}

fn synchronizations() -> usize {
    StandIn::count("stand_in_synchronizations")
}

#[test]
fn cuda_allocates_and_frees_without_a_synchronisation() {
    let (_stand_in, gpu) = (StandIn::take(), open("cuda"));
    let before = synchronizations();
    // Each slot of a new page is used first by a stream that only the allocation's event orders.
    let sizes = [256; 70].into_iter().chain((1..30).map(|step| step * 40_000));
    let mut buffers: Vec<_> = sizes.map(|bytes| gpu.pool().reserve(bytes)).collect();
    buffers.push(gpu.pool().alloc(1000));
    let buffers: Vec<_> = buffers.into_iter().rev().map(|buffer| busy(&gpu, buffer)).collect();
    assert_eq!(synchronizations(), before);
    gpu.synchronize().unwrap();
    drop(buffers);

    let (before, calls) = (synchronizations(), gpu.pool().stats().driver_calls);
    (0..20).for_each(|_| drop(gpu.pool().alloc(1000).unwrap()));
    assert_eq!(gpu.pool().stats().driver_calls, calls + 20);
    // Poison is work, which must end before its memory is freed.
    let is_poisoned = std::env::var("TENSTOW_POISON").is_ok_and(|value| value == "1");
    assert_eq!(synchronizations() - before, if is_poisoned { 20 } else { 0 });
}

#[test]
fn cuda_really_gives_memory_back_on_trim_on_drop_and_when_the_card_is_full() {
    let (_stand_in, gpu) = (StandIn::take(), open("cuda"));
    let on_card = || StandIn::count("stand_in_card_bytes");
    let trims: [&dyn Fn(); 2] = [&|| gpu.trim(), &|| gpu.pool().trim()];
    for trim in trims {
        drop((busy(&gpu, gpu.pool().reserve(MIB)), gpu.pool().alloc(MIB)));
        trim();
        assert_eq!(on_card(), 0);
    }

    let model = Onnx::default().input("x", FLOAT, &[100]).weight("w", &[100]).nodes("a = Mul x w \n y = Softmax a");
    let model = Model::from_bytes(model.finish(&["y"]), &gpu).unwrap();
    drop(model.session().unwrap());
    assert!(on_card() > 0);
    drop(model);
    assert_eq!(on_card(), 0);

    drop(gpu.pool().alloc(130 * MIB).unwrap());
    drop(busy(&gpu, gpu.pool().reserve(128 * MIB)));
    let _held = gpu.pool().alloc(130 * MIB).unwrap();
    assert_eq!(gpu.pool().alloc(130 * MIB).unwrap_err().kind(), ErrorKind::DeviceFull);
}

#[test]
fn a_pool_grows_past_busy_pages_unless_a_limit_needs_their_room() {
    let _stand_in = StandIn::take();
    let (gpu, limited) = (open("cuda"), Device::builder("cuda").memory_limit(5 * MIB).open().unwrap());
    let rise = |device: &Device| (1..=4).for_each(|step| drop(busy(device, device.pool().reserve(step * MIB))));
    let before = synchronizations();
    rise(&gpu);
    assert_eq!((synchronizations(), gpu.memory().reserved_bytes), (before, 10 * MIB));
    gpu.synchronize().unwrap();
    let _larger = gpu.pool().reserve(5 * MIB).unwrap();
    assert_eq!(gpu.memory().reserved_bytes, 5 * MIB, "the pages go once their work has finished");

    rise(&limited);
    assert_eq!(limited.memory().reserved_bytes, 4 * MIB);
}

#[test]
fn a_plan_is_the_peak_although_the_run_frees_blocks_that_are_still_busy() {
    let (_stand_in, gpu) = (StandIn::take(), open("cuda"));
    // The state doubles on each trip, so no block of it is reused, and nothing waits between the trips.
    let body = Onnx::default().input("i", common::INT64, &[]).input("going", 9, &[]).input("h", FLOAT, &[-1]);
    let body = body.nodes("next = Concat h h axis=0").graph(&["going", "next"]);
    let model = Onnx::default().input("trips", common::INT64, &[]).input("x", FLOAT, &[-1]).nodes("y = Loop trips _ x");
    let model = Model::from_bytes(model.subgraph("body", body).finish(&["y"]), &gpu).unwrap();
    let x = vec![1.0f32; 10_000];
    let inputs = [("trips", Input::from_slice(&[5i64], &[])), ("x", Input::from_slice(&x, &[10_000]))];
    let plan = model.plan_for(&inputs).unwrap();
    assert_eq!(model.session().unwrap().run(&inputs).unwrap()[0].shape(), [320_000]);
    assert_eq!((plan.exact, plan.devices[0].peak_bytes), (true, gpu.memory().peak_bytes));
}

/// Holds an OpenCL device's compute stream back, as an endless kernel would, until it is dropped.
struct Stall(Event);

impl Stall {
    fn on(buffer: &mut Buffer) -> Self {
        // SAFETY: the closure touches no memory, and the event is of the stream's context.
        let stall = unsafe {
            buffer.with_raw(|raw| {
                let event = Event::new(create_user_event(raw.context).unwrap());
                Event::new(enqueue_barrier_with_wait_list(raw.stream, 1, &event.get()).unwrap());
                Self(event)
            })
        };
        stall.unwrap()
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        set_user_event_status(self.0.get(), CL_COMPLETE).unwrap();
    }
}

#[test]
fn opencl_allocates_while_its_compute_stream_is_stalled() {
    let gpu = open("opencl");
    let mut first = gpu.pool().reserve(MIB).unwrap();
    std::thread::scope(|scope| {
        let _stall = Stall::on(&mut first);
        drop(first);
        let (done, is_done) = std::sync::mpsc::channel();
        let gpu = &gpu;
        scope.spawn(move || {
            (2..=4).for_each(|step| drop(busy(gpu, gpu.pool().reserve(step * MIB))));
            done.send(())
        });
        is_done.recv_timeout(std::time::Duration::from_secs(120)).expect("an allocation waits for the stream");
        assert_eq!(gpu.memory().reserved_bytes, 10 * MIB);
    });
    gpu.trim();
    assert_eq!(gpu.memory().reserved_bytes, 0);
}

#[test]
fn small_opencl_tensors_have_a_buffer_each_and_are_still_pooled() {
    const COUNT: usize = 20_000;
    let gpu = open("opencl");
    for round in 0..2 {
        let mut tensors: Vec<_> = (0..COUNT).map(|_| SharedTensor::new(tenstow::DType::U32, &[4])).collect();
        // SAFETY: the closure touches no memory.
        let memory = |tensor: &mut SharedTensor| unsafe {
            tensor.write_only(&gpu).unwrap().with_raw(|raw| (raw.memory, raw.offset)).unwrap()
        };
        let (buffers, offsets): (HashSet<_>, HashSet<_>) = tensors.iter_mut().map(memory).unzip();
        assert_eq!((buffers.len(), offsets), (COUNT, [0].into()));
        assert_eq!((gpu.pool().stats().driver_calls, gpu.pool().stats().hits), (COUNT as u64, round * COUNT as u64));
    }
    gpu.trim();
    assert_eq!(gpu.memory().reserved_bytes, 0);
}

#[test]
fn a_cached_image_keeps_its_pending_work() -> tenstow::Result<()> {
    let gpu = open("opencl");
    let image = |height: usize| {
        let mut tensor = SharedTensor::new(tenstow::DType::F32, &[1, 4, height, 64]);
        // SAFETY: the closure touches no memory. It only leaves a point of the stream pending on the image.
        unsafe { tensor.write_only(gpu.texture())?.with_raw(drop) }.map(|()| tensor)
    };
    let (mut first, bytes) = (gpu.pool().reserve(0)?, |height: usize| height * 64 * 16);
    let stall = Stall::on(&mut first);
    drop(image(10)?);
    drop(image(20)?);
    assert_eq!(gpu.memory().reserved_bytes, bytes(30), "an image went to the driver under its work");
    drop(stall);
    gpu.synchronize()?;
    let _larger = image(40)?;
    assert_eq!(gpu.memory().reserved_bytes, bytes(40));
    Ok(())
}

//! Pools, coherence and transfers, each beside its peer: `cargo bench -p tenstow -- [MINILM.onnx]`.

#![allow(unsafe_code)]

mod timing;

use std::hint::black_box;
use std::sync::RwLock;

use opencl3::command_queue as cl;
use opencl3::event::Event;
use tenstow::{DType, Device, Result, SharedTensor, ops};
use tenstow_compiler::{Options, compile};
use tenstow_core::DeviceOptions;
use tenstow_cpu::{CpuBackend, Isa};

use crate::timing::race;

fn report(what: &str, peer: &str, [ours, theirs]: [f64; 2]) {
    let show = |seconds: f64| format!("{:.1?}", std::time::Duration::from_secs_f64(seconds));
    println!("{what:34} {:>9}   {peer:30} {:>9}   ratio {:.3}", show(ours), show(theirs), ours / theirs);
}

/// Each call frees one of 64 live blocks and takes another, of 256 bytes to 1 MiB.
fn pools(device: &Device) {
    let size = |call: usize| black_box((256 << (call * 7 % 13)) - call % 3 * 8);
    let pool = device.pool();
    let mut ours: [Option<_>; 64] = std::array::from_fn(|_| None);
    let mut reserve = |call: usize| {
        ours[call % 64] = None;
        ours[call % 64] = Some(pool.reserve(size(call % 64)).unwrap());
    };
    let (mut allocator, mut theirs) = (offset_allocator::Allocator::<u32>::new(1 << 30), [None; 64]);
    let offsets = |call: usize| {
        theirs[call % 64].take().into_iter().for_each(|block| allocator.free(block));
        theirs[call % 64] = allocator.allocate(size(call % 64) as u32);
    };
    let name = format!("{}: reserve and free", device.name());
    report(&name, "offset-allocator", race(100_000, &mut reserve, offsets));
    report(&name, "the driver's allocation", race(1_000, reserve, |call| drop(pool.alloc(size(call % 64)).unwrap())));
}

fn reads(cpu: &Device) -> Result<()> {
    let (tensor, lock) = (SharedTensor::from_slice(cpu, &[1.0f32], &[1])?, RwLock::new(vec![1.0f32]));
    let ours = |_| _ = black_box(black_box(&tensor).read(cpu).unwrap().as_slice::<f32>().unwrap()[0]);
    report(
        "read of a current copy",
        "RwLock::read",
        race(200_000, ours, |_| _ = black_box(black_box(&lock).read().unwrap()[0])),
    );
    Ok(())
}

fn outputs(cpu: &Device) -> Result<()> {
    for count in [1 << 16, 1 << 22] {
        let x = SharedTensor::from_slice(cpu, &vec![1.0f32; count], &[count])?;
        // The zeroed block goes back to the pool, from which the result takes it.
        let zeroed = |_| {
            SharedTensor::new(DType::F32, &[count]).write_only(cpu).unwrap().fill(0.0f32).unwrap();
            drop(ops::relu(cpu, &x).unwrap());
        };
        report(
            &format!("relu of {} KiB", count >> 8),
            "into a zeroed output",
            race(20, |_| drop(ops::relu(cpu, &x).unwrap()), zeroed),
        );
    }
    Ok(())
}

fn transfers(cpu: &Device, gpu: &Device) -> Result<()> {
    const BYTES: usize = 64 << 20;
    let tensor = std::cell::RefCell::new(SharedTensor::from_slice(cpu, &vec![1u8; BYTES], &[BYTES])?);
    let there_and_back = |_| {
        let mut tensor = tensor.borrow_mut();
        tensor.read_write(gpu).unwrap();
        tensor.read_write(cpu).unwrap();
    };
    // The raw calls use the same two blocks, so that both sides have the same pages.
    let raw_calls = |_| {
        let mut tensor = tensor.borrow_mut();
        let host = tensor.read_write(cpu).unwrap().into_slice::<u8>().unwrap().as_mut_ptr();
        // SAFETY: both copies block and stay within the tensor's two blocks, and they leave the host's as it was.
        unsafe {
            let mut guard = tensor.write_only(gpu).unwrap();
            let calls = |raw: tenstow::Raw| {
                let none = std::ptr::null();
                Event::new(
                    cl::enqueue_write_buffer(raw.stream, raw.memory, 1, raw.offset, BYTES, host.cast(), 0, none)
                        .unwrap(),
                );
                Event::new(
                    cl::enqueue_read_buffer(raw.stream, raw.memory, 1, raw.offset, BYTES, host.cast(), 0, none)
                        .unwrap(),
                );
            };
            guard.with_raw(calls).unwrap();
            tensor.write_only(cpu).unwrap().assume_init();
        }
    };
    report(
        &format!("64 MiB to {} and back", gpu.name()),
        "the driver's blocking calls",
        race(2, there_and_back, raw_calls),
    );
    Ok(())
}

/// Allocates and frees each tensor of 300 runs of random shape, one by one.
fn replay(path: &str) -> Result<()> {
    let backend = CpuBackend::new(Isa::available()[0], 2);
    let graph = tenstow_onnx::OnnxFile::open(path.as_ref())?.import(&backend, &[])?;
    let host = (&tenstow_core::Device::new(backend.into_hardware(), DeviceOptions::default())).into();
    let module = tenstow_vm::Module::new(compile(graph, &host, Options::default()), &host)?;
    let (cpu, mut random) = (Device::cpu(), 1u64);
    for _ in 0..300 {
        random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let shape = [1 + (random >> 61) as usize, 8 + (random >> 32) as usize % 505];
        let allocations = tenstow_vm::plan(
            &module,
            module.executable().inputs.iter().map(|input| tenstow_vm::PlannedInput::shaped(&input.name, &shape)),
            None,
        )?
        .0
        .remove(0.into())
        .allocations;
        let lifetimes: Vec<_> = allocations.iter().map(|allocation| allocation.lifetime).collect();
        let mut live = Vec::new();
        for step in 0..=lifetimes.iter().map(|lifetime| lifetime.last).max().unwrap_or(0) {
            for lifetime in lifetimes.iter().filter(|lifetime| lifetime.first == step) {
                live.push((lifetime.last, cpu.pool().reserve(lifetime.bytes)?));
            }
            live.retain(|&(last, _)| last > step);
        }
    }
    let stats = cpu.pool().stats();
    let [reserved, in_use] = [stats.peak_bytes, stats.peak_in_use_bytes].map(|bytes| bytes as f64 / f64::from(1 << 20));
    let reused = 100.0 * stats.hits as f64 / (stats.hits + stats.driver_calls) as f64;
    println!(
        "replay: {reserved:.1} MiB reserved at most, {in_use:.1} in use, ratio {:.3}; {reused:.0}% reused",
        reserved / in_use
    );
    Ok(())
}

fn main() -> Result<()> {
    let (cpu, gpu) = (Device::cpu(), Device::builder("opencl").open()?);
    pools(&cpu);
    pools(&gpu);
    reads(&cpu)?;
    outputs(&cpu)?;
    transfers(&cpu, &gpu)?;
    std::env::args().skip(1).find(|argument| !argument.starts_with("--")).map_or(Ok(()), |path| replay(&path))
}

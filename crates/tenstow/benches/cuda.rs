//! What `scripts/gpu-check` measures on a card. Each mode prints one line.
//!
//! - `transfers`: GB/s from pinned memory through Tenstow and through the driver alone, and the same two into it.
//! - `resnet50 BATCH`, and `transformer` or `half-transformer` with `BATCH LENGTH`: the median milliseconds of ResNet-50
//!   or of an encoder of MiniLM's size, from inputs on the host to outputs there.
//! - `token SIZE CONTEXT`: the same for one token of a 4-bit decoder of `135m` or `1b` weights, after so many others.
//!
//! A model fails unless its results are the CPU's.

#![allow(unsafe_code)]

#[path = "../tests/common/mod.rs"]
mod common;
mod timing;

use std::cell::RefCell;
use std::ffi::c_void;
use std::time::{Duration, Instant};

use tenstow::{Decoder, Device, Input, Model, Outputs, Raw, Result, SharedTensor, f16};

use crate::common::gpus::CUDA;
use crate::common::networks::{Encoder, Llama, resnet50};
use crate::timing::race;

const MINILM: Encoder = Encoder { vocabulary: 30_522, layers: 6, heads: 12, width: 384 };
const SMOLLM2: Llama = Llama { vocabulary: 49_152, layers: 30, heads: 9, kv_heads: 3, width: 576, hidden_width: 1536 };
const LLAMA_1B: Llama =
    Llama { vocabulary: 128_256, layers: 16, heads: 32, kv_heads: 8, width: 2048, hidden_width: 8192 };

fn transfers(gpu: &Device) -> Result<()> {
    const BYTES: usize = 64 << 20;
    let mut tensor = SharedTensor::from_slice(gpu.pinned(), &vec![1u8; BYTES], &[BYTES])?;
    let host = tensor.read_write(gpu.pinned())?.into_slice::<u8>()?.as_mut_ptr().cast::<c_void>();
    let tensor = RefCell::new(tensor);
    let upload = |_| {
        let mut tensor = tensor.borrow_mut();
        tensor.prefetch(gpu).unwrap();
        // This waits for the upload, and makes the card's copy stale again.
        tensor.read_write(gpu.pinned()).unwrap();
    };
    let download = |_| {
        let mut tensor = tensor.borrow_mut();
        tensor.read_write(gpu).unwrap();
        tensor.read(gpu.pinned()).unwrap();
    };

    // The driver's calls use the same two blocks, so that both sides have the same pages.
    type Copy = extern "C" fn(*mut c_void, *mut c_void, usize, *mut c_void) -> u32;
    // SAFETY: these are the functions' signatures. The handles stay valid while the tensor keeps its copies, and each
    // copy stays within those, leaves them equal, and is waited for before the tensor is used again.
    let (raw, up, down, wait) = unsafe {
        let copy = |name| *CUDA.get::<Copy>(name).unwrap();
        let raw: Raw = tensor.borrow().read(gpu)?.with_raw(|raw| raw)?;
        let wait = *CUDA.get::<extern "C" fn(*mut c_void) -> u32>("cuStreamSynchronize").unwrap();
        assert_eq!(CUDA.get::<extern "C" fn(*mut c_void) -> u32>("cuCtxPushCurrent_v2").unwrap()(raw.context), 0);
        (raw, copy("cuMemcpyHtoDAsync_v2"), copy("cuMemcpyDtoHAsync_v2"), wait)
    };
    tensor.borrow_mut().read_write(gpu.pinned())?;
    let raw_copy = |copy: Copy, to, from| assert_eq!([copy(to, from, BYTES, raw.stream), wait(raw.stream)], [0, 0]);
    let times =
        [race(2, upload, |_| raw_copy(up, raw.memory, host)), race(2, download, |_| raw_copy(down, host, raw.memory))];
    let rates: Vec<_> =
        times.as_flattened().iter().map(|seconds| format!("{:.2}", BYTES as f64 / seconds / 1e9)).collect();
    println!("{}", rates.join(" "));
    Ok(())
}

/// Prints the median time of `run`, which is first repeated until its launches have been recorded.
fn report(mut run: impl FnMut() -> Result<()>) -> Result<()> {
    (0..5).try_for_each(|_| run())?;
    let (mut times, began) = (Vec::new(), Instant::now());
    while began.elapsed() < Duration::from_secs(1) {
        let start = Instant::now();
        run()?;
        times.push(start.elapsed());
    }
    times.sort();
    // Tenstow's own kernel is slower, so the reader needs to know.
    let has_cublas = std::fs::read_to_string("/proc/self/maps").is_ok_and(|maps| maps.contains("libcublasLt"));
    let median = times[times.len() / 2].as_secs_f64() * 1e3;
    println!("{median:.3} ms{}", if has_cublas { " with cuBLAS" } else { "" });
    Ok(())
}

fn assert_close(got: &[f32], want: &[f32], tolerance: f32) {
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>().sqrt();
    let error = norm(&mut got.iter().zip(want).map(|(a, b)| a - b)) / norm(&mut want.iter().copied());
    assert!(got.len() == want.len() && error < tolerance, "the results differ from the CPU's by {error}");
}

fn model(gpu: &Device, bytes: Vec<u8>, inputs: &[(&str, Input<'_>)], tolerance: f32) -> Result<()> {
    let cpu = gpu.host();
    let expected = Model::from_bytes(bytes.clone(), &cpu)?.session()?.run(inputs)?;
    let (mut session, mut outputs) = (Model::from_bytes(bytes, gpu)?.session()?, Outputs::default());
    report(|| session.run_into(inputs, &mut outputs).and_then(|()| outputs[0].read(&cpu).map(drop)))?;
    assert_close(outputs[0].read(&cpu)?.as_slice()?, expected[0].read(&cpu)?.as_slice()?, tolerance);
    Ok(())
}

fn classifier(gpu: &Device, batch: usize) -> Result<()> {
    let shape = [batch, 3, 224, 224];
    let image: Vec<_> = (0..shape.iter().product()).map(|index: usize| (index as f32).sin()).collect();
    model(gpu, resnet50(), &[("image", Input::from_slice(&image, &shape))], 1e-4)
}

fn transformer(gpu: &Device, [batch, length]: [usize; 2], is_half: bool) -> Result<()> {
    let ids: Vec<i64> = (0..(batch * length) as i64).map(|index| index * 7919 % MINILM.vocabulary).collect();
    let (masks, shapes) =
        ((vec![0.0f32; ids.len()], vec![f16::ZERO; ids.len()]), ([batch, length], [batch, 1, 1, length]));
    let (bytes, mask, tolerance) = match is_half {
        true => (MINILM.build_in_half(), Input::from_slice(&masks.1, &shapes.1), 5e-3),
        false => (MINILM.build(), Input::from_slice(&masks.0, &shapes.1), 1e-4),
    };
    model(gpu, bytes, &[("ids", Input::from_slice(&ids, &shapes.0)), ("mask", mask)], tolerance)
}

fn token(gpu: &Device, sizes: Llama, context: usize) -> Result<()> {
    /// The tokens that are timed before the text is cut back, so that each has a length that the last had not.
    const TOKENS: usize = 64;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, sizes.build()).unwrap();
    let prompt: Vec<_> = (0..context as u32).map(|index| index * 7919 % sizes.vocabulary as u32).collect();
    let open = |device: &Device| -> Result<Decoder> {
        let mut decoder = Decoder::builder(&file, context + TOKENS).open(device)?;
        decoder.feed(&prompt)?;
        Ok(decoder)
    };
    let (mut on_cpu, mut decoder) = (open(&gpu.host())?, open(gpu)?);
    report(|| {
        decoder.truncate(if decoder.len() == context + TOKENS { context } else { usize::MAX });
        decoder.feed(&[1]).map(drop)
    })?;
    decoder.truncate(context);
    assert_close(decoder.feed(&[1])?, on_cpu.feed(&[1])?, 5e-3);
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    let (gpu, number) = (|| Device::builder("cuda").open(), |text: &str| text.parse().expect("a size is a number"));
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["transfers"] => transfers(&gpu()?),
        ["resnet50", batch] => classifier(&gpu()?, number(batch)),
        ["transformer", batch, length] => transformer(&gpu()?, [batch, length].map(number), false),
        ["half-transformer", batch, length] => transformer(&gpu()?, [batch, length].map(number), true),
        ["token", "135m", context] => token(&gpu()?, SMOLLM2, number(context)),
        ["token", "1b", context] => token(&gpu()?, LLAMA_1B, number(context)),
        _ => {
            eprintln!("cuda: give one of the modes that benches/cuda.rs lists to measure an NVIDIA card");
            Ok(())
        }
    }
}

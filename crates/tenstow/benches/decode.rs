//! What a new shape costs a decoder, and what keeping its cache saves.
//!
//! `cargo bench -p tenstow --bench decode -- MODEL.onnx`, for a model with `input_ids`, `attention_mask`, `position_ids`
//! and a key-value cache of `float32`.

use std::time::{Duration, Instant};

use tenstow::{Device, Input, Model, Outputs, Result, Session, SharedTensor};

const TOKENS: usize = 512;

/// Runs one token, and returns the time that its kernels took and the time between them.
fn step(
    session: &mut Session,
    position: usize,
    past: &[(&str, Input<'_>)],
    outputs: &mut Outputs,
) -> Result<[Duration; 2]> {
    let (token, mask, shape) = ([position as i64], vec![1i64; position + 1], [1, position + 1]);
    let one = Input::from_slice(&token, &[1, 1]);
    let present = [("input_ids", one), ("position_ids", one), ("attention_mask", Input::from_slice(&mask, &shape))];
    let (inputs, start) = ([&present, past].concat(), Instant::now());
    let kernels: Duration = session.profile(&inputs, outputs)?.iter().map(|time| time.duration).sum();
    Ok([kernels, start.elapsed() - kernels])
}

fn median(times: impl Iterator<Item = Duration>) -> f64 {
    let mut times: Vec<_> = times.collect();
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e3
}

fn main() -> Result<()> {
    let Some(path) = std::env::args().skip(1).find(|argument| !argument.starts_with("--")) else { return Ok(()) };
    let cpu = Device::cpu();
    let model = Model::load(path, &cpu)?;
    let [mut plain, mut keeping] = [model.session()?, model.session()?];
    keeping.keep_cache(1, TOKENS)?;
    let caches: Vec<_> = model.inputs().into_iter().filter(|input| input.shape.len() == 4).collect();
    let empty = |shape: &[Option<usize>]| [1, shape[1].unwrap_or(1), 0, shape[3].unwrap_or(1)];
    let past = caches.iter().map(|cache| SharedTensor::from_slice(&cpu, &[0.0f32; 0], &empty(&cache.shape)));
    let (mut past, mut kept_outputs) = (past.collect::<Result<Vec<_>>>()?, Outputs::default());

    let mut times = Vec::new();
    for position in 0..TOKENS {
        let named: Vec<_> = caches.iter().map(|cache| &cache.name[..]).zip(past.iter().map(Input::from)).collect();
        let mut outputs = Outputs::default();
        let passed = step(&mut plain, position, &named, &mut outputs)?;
        let kept = step(&mut keeping, position, &[], &mut kept_outputs)?;
        // The same token again has its binding, and all the other work between kernels.
        keeping.truncate_cache(position);
        times.push([passed, kept, step(&mut keeping, position, &[], &mut kept_outputs)?]);
        past = outputs.into_tensors().split_off(1);
    }
    let [passed, kept] = [0, 1].map(|run| median(times.iter().map(|token| token[run][0] + token[run][1])));
    let binding = median(times.iter().map(|token| token[1][1].saturating_sub(token[2][1])));
    println!("a token takes {passed:.2} ms with its cache passed in and out, and {kept:.2} ms with it kept");
    println!("binding its shapes takes {binding:.3} ms, {:.1}% of the latter", 100.0 * binding / kept);
    Ok(())
}

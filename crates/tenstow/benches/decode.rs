//! How much of a decoder's token goes on binding its shapes.
//!
//! `cargo bench -p tenstow --bench decode -- MODEL.onnx`

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tenstow::{Decoder, Device, Result};
use tracing::Id;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

const TOKENS: usize = 512;

/// Sums the time in the spans that it is given, which do not nest.
#[derive(Clone)]
struct Stopwatch(Arc<Mutex<(Instant, Duration)>>);

impl<S: tracing::Subscriber> Layer<S> for Stopwatch {
    fn on_enter(&self, _: &Id, _: Context<'_, S>) {
        self.0.lock().unwrap().0 = Instant::now();
    }

    fn on_exit(&self, _: &Id, _: Context<'_, S>) {
        let (start, total) = &mut *self.0.lock().unwrap();
        *total += start.elapsed();
    }
}

fn main() -> Result<()> {
    let Some(path) = std::env::args().skip(1).find(|argument| !argument.starts_with("--")) else { return Ok(()) };
    let mut decoder = Decoder::builder(path, TOKENS).open(&Device::cpu())?;
    let stopwatch = Stopwatch(Arc::new(Mutex::new((Instant::now(), Duration::ZERO))));
    let binds = filter_fn(|span| matches!(span.name(), "bind" | "grow"));
    let _guard = tracing::subscriber::set_default(tracing_subscriber::registry().with(stopwatch.clone()).with(binds));

    let (start, tokens) = (Instant::now(), decoder.context());
    for position in 0..tokens {
        decoder.feed(&[(position % decoder.vocab_size()) as u32])?;
    }
    let [token, binding] =
        [start.elapsed(), stopwatch.0.lock().unwrap().1].map(|sum| sum.as_secs_f64() * 1e3 / tokens as f64);
    println!(
        "a token takes {token:.2} ms on average, of which binding takes {binding:.3} ms, {:.1}%",
        100.0 * binding / token
    );
    Ok(())
}

//! Shows the innermost long span as a bar on the terminal. Work that is quick shows nothing.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use tenstow_core::{PROGRESS, lock};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

const PATIENCE: Duration = Duration::from_millis(300);
const REFRESH: Duration = Duration::from_millis(100);

static DISPLAY: Mutex<Display> = Mutex::new(Display { stages: Vec::new(), bar: None });

struct Display {
    /// The open spans, from the outermost on.
    stages: Vec<Stage>,
    bar: Option<ProgressBar>,
}

struct Stage {
    span: Id,
    label: &'static str,
    start: Instant,
    total: Amount,
    done: u64,
}

/// A unit and a count: the total work of a span, or the work that an event reports as done.
#[derive(Default)]
struct Amount(Option<(&'static str, u64)>);

impl Visit for Amount {
    fn record_u64(&mut self, field: &Field, count: u64) {
        if let unit @ ("bytes" | "runs") = field.name() {
            self.0 = Some((unit, count));
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}

pub fn start() {
    let filter = Targets::new().with_default(Level::INFO).with_target(PROGRESS, Level::TRACE);
    if tracing_subscriber::registry().with(Watcher).with(filter).try_init().is_ok() {
        // Without the thread there is no bar, and nothing else is lost.
        let _ = std::thread::Builder::new().name("progress".into()).spawn(|| {
            loop {
                std::thread::sleep(REFRESH);
                lock(&DISPLAY).draw();
            }
        });
    }
}

impl Display {
    fn draw(&mut self) {
        let [outermost, ..] = &self.stages[..] else { return };
        if outermost.start.elapsed() < PATIENCE {
            return;
        }
        let stage = &self.stages[self.stages.len() - 1];
        let template = match stage.total.0 {
            Some(("bytes", _)) => "{msg} [{bar:30}] {binary_bytes} of {binary_total_bytes}",
            Some(_) => "{msg} [{bar:30}] {pos} of {len} runs",
            None => "{msg} {spinner}",
        };
        let bar = self.bar.get_or_insert_with(ProgressBar::no_length);
        bar.set_style(ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> "));
        bar.update(|state| {
            state.set_len(stage.total.0.map_or(0, |(_, total)| total));
            state.set_pos(stage.done);
        });
        bar.set_message(stage.label);
    }
}

struct Watcher;

impl<S: Subscriber> tracing_subscriber::Layer<S> for Watcher {
    fn on_new_span(&self, attributes: &Attributes<'_>, span: &Id, _: Context<'_, S>) {
        let label = match attributes.metadata().name() {
            "load" | "import" => "reading the model",
            "optimise" => "optimising",
            "weights" => "loading weights",
            "save" => "writing",
            "build" => "compiling kernels",
            "prompt" => "reading the prompt",
            "bench" => "timing",
            "profile" => "profiling",
            _ => "running",
        };
        let mut total = Amount::default();
        attributes.record(&mut total);
        lock(&DISPLAY).stages.push(Stage { span: span.clone(), label, start: Instant::now(), total, done: 0 });
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut part = Amount::default();
        event.record(&mut part);
        if let Some(stage) = lock(&DISPLAY).stages.last_mut()
            && let Some(((unit, count), (own_unit, total))) = part.0.zip(stage.total.0)
            && unit == own_unit
        {
            stage.done = total.min(stage.done + count);
        }
    }

    fn on_close(&self, span: Id, _: Context<'_, S>) {
        let mut display = lock(&DISPLAY);
        display.stages.retain(|stage| stage.span != span);
        // Notes, errors and the report are all written between spans, and so to a clean line.
        if display.stages.is_empty()
            && let Some(bar) = display.bar.take()
        {
            bar.finish_and_clear();
        }
    }
}

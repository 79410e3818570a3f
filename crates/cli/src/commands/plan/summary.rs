//! What the tables and the page both say about a device.

use tenstow::{DecoderPlan, DevicePlan, Fallback};
use tenstow_core::text;
use tenstow_vm::ArenaAllocation;

const MAX_LISTED: usize = 5;

pub struct Summary<'a> {
    pub plan: &'a DevicePlan,
    limit: Option<usize>,
    /// The decoder that keeps its KV cache on this device.
    pub decoder: Option<&'a DecoderPlan>,
    /// The number of steps over which the arena is used.
    pub steps: usize,
    /// The first step at which the most bytes are live.
    pub fullest_step: usize,
    /// The largest tensors that are live at the fullest step.
    pub largest: Vec<&'a ArenaAllocation>,
    live_count: usize,
}

pub struct Row {
    pub label: &'static str,
    pub bytes: usize,
    pub note: String,
}

fn row(label: &'static str, bytes: usize, note: impl Into<String>) -> Row {
    Row { label, bytes, note: note.into() }
}

impl<'a> Summary<'a> {
    pub fn new(plan: &'a DevicePlan, limit: Option<usize>, decoder: Option<&'a DecoderPlan>) -> Self {
        let steps = plan.__allocations().iter().map(|allocation| allocation.lifetime.last + 1).max().unwrap_or(0);
        let (fullest_step, mut largest) = ArenaAllocation::at_fullest_step(plan.__allocations());
        let live_count = largest.len();
        largest.truncate(MAX_LISTED);
        Self { plan, limit, decoder, steps, fullest_step, largest, live_count }
    }

    /// The answer to "will it fit?".
    pub fn headline(&self) -> String {
        let verdict = match self.limit.map(|limit| (limit >= self.plan.minimum_limit_bytes, text::size(limit))) {
            Some((true, limit)) => format!("; it fits in {limit}"),
            Some((false, limit)) => format!("; it does not fit in {limit}"),
            None => String::new(),
        };
        format!("{}: {} at the peak{verdict}", self.plan.name, text::size(self.plan.peak_bytes))
    }

    /// What the peak is made of.
    pub fn parts(&self) -> Vec<Row> {
        let plan = self.plan;
        let mut parts = vec![
            row("weights", plan.weight_bytes - plan.streamed_bytes, ""),
            row("arena", plan.arena_bytes, format!("{} live at the fullest step", text::size(plan.arena_floor_bytes))),
            row("inputs", plan.input_bytes, ""),
            row("outputs", plan.output_bytes, ""),
        ];
        if let Some(DecoderPlan { context, cache, cache_bytes, piece, .. }) = self.decoder {
            parts[1].note = format!("for a prompt, whose tokens run {piece} at a time");
            parts.insert(1, row("KV cache", *cache_bytes, format!("{} in {cache}", super::decoder::tokens(*context))));
        }
        let rest = parts.iter().fold(plan.peak_bytes, |rest, part| rest.saturating_sub(part.bytes));
        parts.push(row("other", rest, "rounding, staging, and tensors outside the arena"));
        parts.retain(|part| part.bytes > 0);
        parts
    }

    pub fn totals(&self) -> Vec<Row> {
        let DevicePlan { peak_bytes, minimum_limit_bytes, texture_bytes, .. } = *self.plan;
        let mut totals = vec![row("peak", peak_bytes, format!("{peak_bytes} bytes"))];
        totals.extend((texture_bytes > 0).then(|| row("textures", texture_bytes, "of the peak")));
        let streamed = self.plan.streamed_bytes;
        totals.extend((streamed > 0).then(|| row("streamed", streamed, "of weights, read from the file in each run")));
        totals.push(row("least limit", minimum_limit_bytes, format!("{minimum_limit_bytes} bytes")));
        totals
    }

    /// The heading of [`Summary::largest`].
    pub fn fullest(&self) -> String {
        let which = match self.live_count {
            ..=MAX_LISTED => "Live".into(),
            count => format!("The largest of {count} live"),
        };
        format!("{which} at the fullest step, {} of {}", self.fullest_step + 1, self.steps)
    }

    pub fn fallbacks(&self) -> impl Iterator<Item = String> {
        self.plan.fallbacks.iter().map(|Fallback { node, reason, copied_bytes, .. }| {
            format!("{node} runs on the cpu, at the cost of copying {}: {reason}", text::size(*copied_bytes))
        })
    }
}

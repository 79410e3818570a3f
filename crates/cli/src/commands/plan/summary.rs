//! What the tables and the page both say about a device.

use tenstow::{DecoderPlan, DevicePlan, Fallback};
use tenstow_core::text;
use tenstow_vm::ArenaAllocation;

const MAX_LISTED: usize = 5;

pub const INEXACT: &str =
    "A size or a branch depends on data, and the plan ends there: a run needs at least this much.";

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

/// An allocation's type and shape, as far as it has any.
pub fn contents(allocation: &ArenaAllocation) -> String {
    match &allocation.shape {
        Some(shape) => format!("{} {}", allocation.dtype, text::shape(shape)),
        None if allocation.operation == "scratch" => "bytes".into(),
        None => allocation.dtype.to_string(),
    }
}

impl<'a> Summary<'a> {
    pub fn new(plan: &'a DevicePlan, limit: Option<usize>, decoder: Option<&'a DecoderPlan>) -> Self {
        let steps = plan.__allocations().iter().map(|allocation| allocation.lifetime.last + 1).max().unwrap_or(0);
        let mut changes = vec![0isize; steps + 1];
        for ArenaAllocation { lifetime, .. } in plan.__allocations() {
            changes[lifetime.first] += lifetime.bytes as isize;
            changes[lifetime.last + 1] -= lifetime.bytes as isize;
        }
        let live_bytes = changes.iter().scan(0, |live, change| Some(*live + change).inspect(|&sum| *live = sum));
        let fullest_step = live_bytes.enumerate().min_by_key(|&(_, bytes)| -bytes).map_or(0, |(step, _)| step);

        let is_live = |allocation: &&ArenaAllocation| {
            (allocation.lifetime.first..=allocation.lifetime.last).contains(&fullest_step)
        };
        let mut largest: Vec<_> = plan.__allocations().iter().filter(is_live).collect();
        let live_count = largest.len();
        largest.sort_by_key(|allocation| std::cmp::Reverse(allocation.lifetime.bytes));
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

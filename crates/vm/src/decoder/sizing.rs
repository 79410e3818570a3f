//! Fits a decoder into its devices' limits: how many tokens one run takes, and how long the context can be.

use tenstow_core::{DeviceId, Error, ErrorKind, PerDevice, Result, byte_size, ensure, text};
use tenstow_ir::bytecode::KvCacheSpec;
use tenstow_ir::decoder::CacheType;

use super::interface::Interface;
use crate::exec::full_kv_shape;
use crate::module::Module;
use crate::plan::{self, Plan};

/// The most tokens in one run. Longer pieces read the weights less often, but their activations leave the processor's caches.
const LONGEST_PIECE: usize = 256;
/// A piece is shortened down to this to keep weights resident, and further only if nothing else fits.
const SHORT_PIECE: usize = 64;
/// The search for the longest context ends here, for a model that has no bound of its own.
const LONGEST_CONTEXT: usize = 1 << 24;

/// The memory of a decoder.
pub struct DecoderPlan {
    /// The most tokens that the decoder holds.
    pub context: usize,
    /// The type of the KV caches.
    pub cache: CacheType,
    /// The size of the KV caches.
    pub cache_bytes: usize,
    /// The most tokens in one run.
    pub piece: usize,
    /// Whether the decoder fits its devices' limits.
    pub fits: bool,
    /// The longest context that fits, if a device has a limit.
    pub longest_context: Option<usize>,
    /// The plan of the largest run, on each device.
    pub devices: PerDevice<Plan>,
}

/// The memory of a decoder with room for `context` tokens, or for as many as the model has positions.
pub fn plan_decoder(module: &Module, context: usize) -> Result<DecoderPlan> {
    let interface = &Interface::of(module)?;
    let context = clamp(module, interface, context)?;
    let piece = piece(module, interface, context)?;
    let mut devices = plan::plan_request(&interface.request(module, context, piece.unwrap_or(1))?)?;
    // Under the least limit, a prompt goes one token at a time.
    for (plan, least) in devices.iter_mut().zip(plan::plan_request(&interface.request(module, context, 1)?)?) {
        plan.minimum_limit_bytes = least.minimum_limit_bytes;
    }
    Ok(DecoderPlan {
        context,
        cache: interface.cache,
        cache_bytes: cache_bytes(module, context)?,
        piece: piece.unwrap_or(1),
        fits: piece.is_some(),
        longest_context: is_limited(module).then(|| longest_context(module, interface)),
        devices,
    })
}

/// The most tokens that one run is to take. If not even one fits, the error says why, and what would.
pub(super) fn piece_or_refusal(module: &Module, interface: &Interface, context: usize) -> Result<usize> {
    if let Some(piece) = piece(module, interface, context)? {
        return Ok(piece);
    }
    let DecoderPlan { cache, cache_bytes, longest_context, devices, .. } = plan_decoder(module, context)?;
    let limit = |device: DeviceId| module.devices()[device].pool().budget().limit().unwrap_or(usize::MAX);
    let excess = |(device, plan): &(DeviceId, &Plan)| plan.minimum_limit_bytes.saturating_sub(limit(*device));
    let (device, plan) = devices.iter_enumerated().max_by_key(excess).expect("there is a device");
    let cause = format!(
        "a context of {context} needs {} on {}, but the limit is {}",
        text::exact_size(plan.minimum_limit_bytes),
        module.devices()[device].name(),
        text::size(limit(device))
    );
    let advice = match longest_context {
        Some(longest @ 1..) => format!("the longest context that fits is {longest}"),
        _ => "no context fits this limit".into(),
    };
    let share = format!("its {cache} KV cache takes {}", text::size(cache_bytes));
    Err(Error::new(ErrorKind::OverLimit, cause).with_lines([share, advice]))
}

/// The most tokens that one run is to take, or `None` if not even one fits.
fn piece(module: &Module, interface: &Interface, context: usize) -> Result<Option<usize>> {
    let longest = LONGEST_PIECE.min(interface.longest_piece).min(context);
    if !is_limited(module) {
        return Ok(Some(longest));
    }
    for piece in std::iter::successors(Some(longest), |&piece| (piece > 1).then_some(piece / 2)) {
        let Some(plans) = plan::within_limits(&interface.request(module, context, piece)?)? else { continue };
        // The arena takes room from the weights, which every token would then have to stream.
        if piece <= SHORT_PIECE || plans.iter().all(|plan| plan.streamed_bytes == 0) {
            return Ok(Some(piece));
        }
    }
    Ok(None)
}

/// The context that a decoder has when `context` is asked for: no more than the model has positions for.
pub(super) fn clamp(module: &Module, interface: &Interface, context: usize) -> Result<usize> {
    ensure!(context > 0, InvalidInput, "the context must have room for at least one token");
    let context = context.min(interface.positions);
    // A model that slices a table of positions refuses the sizes of a longer sequence.
    let unlimited = |context| interface.request(module, context, 1).and_then(|request| plan::without_limits(&request));
    match unlimited(context) {
        Err(error) if error.kind() == ErrorKind::InvalidInput => {
            Some(longest(context, |context| unlimited(context).is_ok())).filter(|&longest| longest > 0).ok_or(error)
        }
        _ => Ok(context),
    }
}

/// The longest context that fits. It is zero if none does.
fn longest_context(module: &Module, interface: &Interface) -> usize {
    let plans = |context| interface.request(module, context, 1).and_then(|request| plan::within_limits(&request));
    longest(LONGEST_CONTEXT.min(interface.positions), |context| matches!(plans(context), Ok(Some(_))))
}

/// The longest context up to `most` that `works`, by bisection, or else zero.
fn longest(most: usize, works: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, most);
    while low < high {
        let middle = high - (high - low) / 2;
        (low, high) = if works(middle) { (middle, high) } else { (low, middle - 1) };
    }
    low
}

fn cache_bytes(module: &Module, context: usize) -> Result<usize> {
    let program = module.executable();
    let size =
        |&spec: &KvCacheSpec| byte_size(program.inputs[spec.input].dtype, &full_kv_shape(program, spec, 1, context));
    program.kv_caches.iter().map(size).try_fold(0usize, |sum, bytes| Ok(sum.saturating_add(bytes?)))
}

fn is_limited(module: &Module) -> bool {
    !module.residency.pools.limited.is_empty()
}

//! The peak of a run under given conditions, and the search for the least limit.

use std::sync::Arc;

use tenstow_core::memory::PoolOptions;
use tenstow_core::{DeviceId, PerDevice, Result};

use super::assumptions::Corner;
use super::dry_run::{DryRun, Observed, TensorBlock};
use super::report::{Coverage, Plan};
use super::request::{InputCopies, PlanRequest};
use crate::bind::Bindings;
use crate::exec::{ArenaPolicy, Interpreter, KvCaches};
use crate::module::Module;
use crate::pools::Pools;
use crate::weights::{Fill, Loading, Residency};

/// How many lower limits the search for the minimum tries.
const MAX_TIGHTENINGS: usize = 16;
/// The device whose limit that search varies.
pub(super) const FIRST: DeviceId = DeviceId::from_raw_unchecked(0);

pub(crate) type Plans = PerDevice<Plan>;

/// The conditions of a dry run.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// No device has a limit.
    Unlimited,
    /// Each device has its own limit.
    Limited,
    /// The first device has this limit, and the others have none.
    Under(usize),
    /// Every weight is streamed, tiles are smallest, and nothing is held that the run can do without, padding included.
    Minimal,
}

/// Calls `run` for [each corner](super::Assumptions::each_corner) of the request's bounds, or once if it has none.
pub(super) fn each_corner<T>(
    request: &PlanRequest<'_>,
    mut run: impl FnMut(Option<&mut Corner<'_>>) -> Result<T>,
) -> Result<(Vec<T>, bool)> {
    match &request.assumptions {
        Some(assumptions) => assumptions.each_corner(request.module.executable(), |corner| run(Some(corner))),
        None => Ok((vec![run(None)?], true)),
    }
}

/// The plans with every weight streamed, or the `unlimited` ones for a model so tiny that streaming takes more room.
pub(super) fn least_of_extremes(request: &PlanRequest<'_>, unlimited: &Plans) -> Result<Plans> {
    let streamed = dry_run(request, Mode::Minimal)?;
    let mut named = unlimited.iter().zip(&streamed).take(request.module.devices().named());
    let is_tiny = named.all(|(unlimited, streamed)| unlimited.peak_bytes <= streamed.peak_bytes);
    Ok(if is_tiny { unlimited.clone() } else { streamed })
}

/// Tries lower limits than `least` needs until one fails. Keeping a few small weights can take less than streaming them.
pub(super) fn tighten(request: &PlanRequest<'_>, mut least: Plans) -> Plans {
    let under = |limit: usize| dry_run(request, Mode::Under(limit)).ok();
    let is_comparable = request.module.devices().named() == 1 && least[FIRST].coverage == Coverage::Exact;
    for _ in (0..MAX_TIGHTENINGS).filter(|_| is_comparable) {
        let lower = least[FIRST].peak_bytes.checked_sub(1).and_then(under);
        // A run must also work with just what it took under the higher limit.
        let Some(lower) = lower.and_then(|plans| under(plans[FIRST].peak_bytes)) else { break };
        least = lower;
    }
    least
}

/// For each device, the plan of the corner that needs most there.
pub(super) fn dry_run(request: &PlanRequest<'_>, mode: Mode) -> Result<Plans> {
    let (corners, is_all) = each_corner(request, |corner| dry_run_at(request, mode, corner))?;
    let coverage =
        corners.iter().map(|plans| plans[FIRST].coverage).min().filter(|_| is_all).unwrap_or(Coverage::Partial);
    let worse = |(a, b): (Plan, Plan)| if b.peak_bytes > a.peak_bytes { b } else { a };
    let worst = corners.into_iter().reduce(|a, b| a.into_iter().zip(b).map(worse).collect());
    Ok(worst.expect("a corner has been accepted").into_iter().map(|plan| Plan { coverage, ..plan }).collect())
}

/// Makes the allocations of one fresh session and one run, in their real order.
fn dry_run_at(request: &PlanRequest<'_>, mode: Mode, mut corner: Option<&mut Corner<'_>>) -> Result<Plans> {
    let (module, host) = (request.module, request.module.devices().host());
    let (loading, policy) = match mode {
        Mode::Minimal => (Loading::Never, ArenaPolicy::PerRegion),
        _ => (Loading::DryRun, ArenaPolicy::Evictable),
    };
    let residency = Arc::new(Residency::new(module.executable(), empty_pools(module, mode), loading));
    let (pools, mut interpreter) =
        (&residency.pools, Interpreter::new(module, &residency, policy, Bindings::default()));

    let mut inputs = request.reserve_host_inputs(pools)?;
    if let Some(capacity) = request.kv_capacity {
        interpreter.replace_kv_caches(|| KvCaches::new(module, pools, 1, capacity))?;
    }
    residency.fill(&module.weights, Fill::AllOrNone)?;
    inputs.extend(request.reserve_uploads(pools)?);
    let (coverage, mut outputs, observed) = module.lease_request(&pools.limited).run(|lease| {
        let mut effects = DryRun::new(module, pools, &request.data, corner.as_deref_mut());
        let has_ended = interpreter.run(module, &request.arguments, lease, &mut effects)?;
        let coverage = match (has_ended, effects.assumed) {
            (false, _) => Coverage::Partial,
            (true, 0) => Coverage::Exact,
            (true, _) => Coverage::UpperBound,
        };
        Ok((coverage, effects.outputs, effects.observed))
    })?;
    let downloads = matches!(request.copies, InputCopies::UploadsAndDownloads | InputCopies::HostAndUploads);
    let is_copied = |device: DeviceId| device != host && module.devices()[device].global().unified().is_none();
    let elsewhere = outputs.iter().filter(|output| downloads && is_copied(output.device));
    let download = |output: &TensorBlock| {
        Ok(TensorBlock { device: host, block: pools[host].reserve(output.block.range().bytes)? })
    };
    outputs.extend(elsewhere.map(download).collect::<Result<Vec<_>>>()?);

    let plan = |(device, observed): (DeviceId, Observed)| {
        let total = |tensors: &[TensorBlock]| {
            tensors.iter().filter(|tensor| tensor.device == device).map(|tensor| tensor.block.range().bytes).sum()
        };
        let peak_bytes = pools[device].budget().peak();
        Plan {
            coverage,
            peak_bytes,
            minimum_limit_bytes: peak_bytes,
            weight_bytes: module.weights.bytes_on(device, usize::MAX).total,
            streamed_bytes: observed.streamed_bytes,
            texture_bytes: observed.texture_bytes,
            arena_bytes: observed.arena_bytes,
            arena_floor_bytes: observed.arena_floor_bytes,
            input_bytes: total(&inputs),
            output_bytes: total(&outputs),
            allocations: observed.allocations,
            fallbacks: observed.fallbacks,
        }
    };
    Ok(observed.into_iter_enumerated().map(plan).collect())
}

/// Pools that behave as those of the module's devices would in `mode`, but have no memory behind them.
pub(super) fn empty_pools(module: &Module, mode: Mode) -> Pools {
    Pools::new(module.devices().map(|device| {
        let limit = match mode {
            Mode::Limited => device.pool().budget().limit(),
            Mode::Under(limit) => Some(limit).filter(|_| *device == module.devices()[FIRST]),
            Mode::Unlimited | Mode::Minimal => None,
        };
        device.dry_run_pool(limit, PoolOptions { no_cache: mode == Mode::Minimal, ..PoolOptions::default() })
    }))
}

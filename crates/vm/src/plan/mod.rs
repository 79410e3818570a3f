//! Plans: the memory of a run, found by a dry run that makes its allocations on pools with no memory behind them.
//!
//! The same dry run on a session's real pools [`reserve`]s its memory.

mod assumptions;
mod dry_run;
mod loops;
mod report;
mod request;

use std::sync::Arc;

use tenstow_core::index::IndexVec;
use tenstow_core::memory::{LeaseRequest, PoolOptions};
use tenstow_core::{Device, DeviceId, Error, ErrorKind, PerDevice, Result};
use tenstow_ir::bytecode::DataSizeId;

use self::assumptions::{Assumptions, Corner};
use self::dry_run::{DryRun, Observed, TensorBlock};
pub(crate) use self::report::data_sizes;
pub use self::report::{Coverage, DataSize, Fallback, Plan};
pub use self::request::PlannedInput;
pub(crate) use self::request::{InputCopies, PlanRequest};
use crate::bind::Bindings;
use crate::exec::{ArenaPolicy, Arguments, Interpreter, KvCaches, Seen};
use crate::module::Module;
use crate::pools::Pools;
use crate::weights::{Fill, Loading, Residency};

/// How many lower limits the search for the minimum tries.
const MAX_TIGHTENINGS: usize = 16;
/// The device whose limit that search varies.
const FIRST: DeviceId = DeviceId::from_raw_unchecked(0);

type Plans = PerDevice<Plan>;

/// The conditions of a dry run.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// No device has a limit.
    Unlimited,
    /// Each device has its own limit.
    Limited,
    /// The first device has this limit, and the others have none.
    Under(usize),
    /// Every weight is streamed, tiles are smallest, and nothing is held that the run can do without, padding included.
    Minimal,
}

/// One plan for each device, for a run whose inputs start on the host and whose outputs are read there. Inputs whose
/// shape is fixed may be left out. If the run does not fit the devices' limits, this is the plan that needs least.
///
/// With `bounds` it goes on past the sizes that depend on data. It lists those in any case.
pub fn plan<'a>(
    module: &Module,
    inputs: impl IntoIterator<Item = PlannedInput<'a>>,
    bounds: Option<&[(&str, i64)]>,
) -> Result<(PerDevice<Plan>, Vec<DataSize>)> {
    let request = PlanRequest { copies: InputCopies::HostAndUploads, ..PlanRequest::new(module, inputs, bounds)? };
    Ok((plan_request(&request)?, find_bounds(&request)?))
}

/// The sizes that depend on data, with the bounds that the model sets on those that a run within its bounds gets to.
fn find_bounds(request: &PlanRequest<'_>) -> Result<Vec<DataSize>> {
    let (module, program) = (request.module, request.module.executable());
    let mut found: IndexVec<DataSizeId, Seen> = vec![Seen::default(); program.data_sizes.len()].into();
    if !data_sizes(program, &found).is_empty() {
        let assumptions = request.assumptions.clone().map_or_else(|| Assumptions::new(program, &[]), Ok)?;
        let residency = Arc::new(Residency::new(program, empty_pools(module, Mode::Unlimited), Loading::Never));
        let mut interpreter = Interpreter::new(module, &residency, ArenaPolicy::Evictable, Bindings::default());
        // A run that is refused has still found the bounds before that.
        let _ = assumptions.each_corner(program, |corner| {
            let effects = &mut DryRun::new(module, &residency.pools, &request.data, Some(corner));
            let outcome = residency
                .pools
                .limited
                .request()
                .run(|lease| interpreter.run(module, &request.arguments, lease, effects));
            found
                .iter_mut()
                .zip(interpreter.seen())
                .for_each(|(found, seen)| found.bound = found.bound.max(seen.bound));
            outcome
        });
    }
    Ok(data_sizes(program, &found))
}

/// The [plans](plan) for a request.
pub(crate) fn plan_request(request: &PlanRequest<'_>) -> Result<Plans> {
    let unlimited = without_limits(request)?;
    let least = tighten(request, least_of_extremes(request, &unlimited)?);
    let mut plans = match request.module.residency.pools.limited.is_empty() {
        true => unlimited,
        false => within_limits(request)?.unwrap_or_else(|| least.clone()),
    };
    plans.iter_mut().zip(least).for_each(|(plan, least)| plan.minimum_limit_bytes = least.peak_bytes);
    Ok(plans)
}

/// The plans for a request if no device had a limit.
pub(crate) fn without_limits(request: &PlanRequest<'_>) -> Result<Plans> {
    dry_run(request, Mode::Unlimited)
}

/// The plans for a request under its devices' limits, if it fits them.
pub(crate) fn within_limits(request: &PlanRequest<'_>) -> Result<Option<Plans>> {
    match dry_run(request, Mode::Limited) {
        Err(error) if error.kind() == ErrorKind::OverLimit => Ok(None),
        plans => plans.map(Some),
    }
}

/// Refuses a run that cannot fit its devices' limits even alone, counting these `copies` of its inputs.
pub(crate) fn require_room(module: &Module, arguments: &Arguments, copies: InputCopies) -> Result<()> {
    require_room_for(&PlanRequest { copies, ..PlanRequest::for_shapes(module, arguments.clone()) })
}

fn require_room_for(request: &PlanRequest<'_>) -> Result<()> {
    let (module, limit) = (request.module, |device: &Device| device.pool().budget().limit().unwrap_or(usize::MAX));
    let refusal = |plans: &Plans| {
        let (plan, device) =
            plans.iter().zip(module.devices().all()).find(|(plan, device)| plan.peak_bytes > limit(device))?;
        Some(request.arguments.with_inputs(module.executable(), plan.refusal(device.name(), limit(device))))
    };
    let mut least = dry_run(request, Mode::Unlimited)?;
    if refusal(&least).is_some() {
        least = least_of_extremes(request, &least)?;
    }
    if limit(&module.devices()[FIRST]) < least[FIRST].peak_bytes {
        least = tighten(request, least);
    }
    refusal(&least).map_or(Ok(()), Err)
}

/// Has `interpreter` get the real memory for a run on such inputs, and keep its arenas. Says whether that covers the
/// whole run.
pub(crate) fn reserve(interpreter: &mut Interpreter, request: &PlanRequest<'_>) -> Result<bool> {
    let (module, pools) = (request.module, &request.module.residency.pools);
    let has_kv_caches = !interpreter.kv_caches().layouts.is_empty();
    let check = || if has_kv_caches { Ok(()) } else { require_room_for(request) };
    let lease_request = LeaseRequest { before_waiting: Some(&check), ..module.lease_request(&pools.limited) };
    let outcome = lease_request.run(|lease| {
        let _uploads = request.reserve_uploads(pools)?;
        let mut workspace = interpreter.workspace.lock();
        workspace.free_arenas()?;
        // The dry run must not give up an arena between regions, since the real runs will not.
        let old_policy = workspace.policy();
        workspace.set_policy(ArenaPolicy::Reserved);
        drop(workspace);
        let outcome = each_corner(request, |corner| {
            interpreter.run(module, &request.arguments, lease, &mut DryRun::new(module, pools, &request.data, corner))
        });
        let covers = outcome.map(|(ends, is_all)| is_all && ends.into_iter().all(|has_ended| has_ended));
        covers.inspect_err(|_| interpreter.workspace.lock().set_policy(old_policy))
    });
    outcome.map_err(|error| explain(error, check))
}

/// The refusal of `check`, which knows the limit that would do, in place of an `error` that was for want of room.
pub(crate) fn explain(error: Error, check: impl FnOnce() -> Result<()>) -> Error {
    let is_short = |error: &Error| error.kind() == ErrorKind::OverLimit;
    is_short(&error).then(check).and_then(Result::err).filter(is_short).unwrap_or(error)
}

/// Calls `run` for [each corner](Assumptions::each_corner) of the request's bounds, or once if it has none.
fn each_corner<T>(
    request: &PlanRequest<'_>,
    mut run: impl FnMut(Option<&mut Corner<'_>>) -> Result<T>,
) -> Result<(Vec<T>, bool)> {
    match &request.assumptions {
        Some(assumptions) => assumptions.each_corner(request.module.executable(), |corner| run(Some(corner))),
        None => Ok((vec![run(None)?], true)),
    }
}

/// The plans with every weight streamed, or the `unlimited` ones for a model so tiny that streaming takes more room.
fn least_of_extremes(request: &PlanRequest<'_>, unlimited: &Plans) -> Result<Plans> {
    let streamed = dry_run(request, Mode::Minimal)?;
    let mut named = unlimited.iter().zip(&streamed).take(request.module.devices().named());
    let is_tiny = named.all(|(unlimited, streamed)| unlimited.peak_bytes <= streamed.peak_bytes);
    Ok(if is_tiny { unlimited.clone() } else { streamed })
}

/// Tries lower limits than `least` needs until one fails. Keeping a few small weights can take less than streaming them.
fn tighten(request: &PlanRequest<'_>, mut least: Plans) -> Plans {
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
fn dry_run(request: &PlanRequest<'_>, mode: Mode) -> Result<Plans> {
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
    let (has_ended, mut outputs, observed) = module.lease_request(&pools.limited).run(|lease| {
        let mut effects = DryRun::new(module, pools, &request.data, corner.as_deref_mut());
        let has_ended = interpreter.run(module, &request.arguments, lease, &mut effects)?;
        Ok((has_ended, effects.outputs, effects.observed))
    })?;
    let coverage = match (has_ended, interpreter.has_assumed()) {
        (false, _) => Coverage::Partial,
        (true, true) => Coverage::UpperBound,
        (true, false) => Coverage::Exact,
    };
    let downloads = matches!(request.copies, InputCopies::UploadsAndDownloads | InputCopies::HostAndUploads);
    let elsewhere = outputs.iter().filter(|output| output.device != host && downloads);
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
fn empty_pools(module: &Module, mode: Mode) -> Pools {
    Pools::new(module.devices().map(|device| {
        let limit = match mode {
            Mode::Limited => device.pool().budget().limit(),
            Mode::Under(limit) => Some(limit).filter(|_| *device == module.devices()[FIRST]),
            Mode::Unlimited | Mode::Minimal => None,
        };
        device.dry_run_pool(limit, PoolOptions { no_cache: mode == Mode::Minimal, ..PoolOptions::default() })
    }))
}

//! Plans: the memory of a run, found by a dry run that makes its allocations on pools with no memory behind them.
//!
//! The same dry run on a session's real pools [`reserve`]s its memory.

mod assumptions;
mod dry_run;
mod loops;
mod peak;
mod report;
mod request;
mod trends;

use std::sync::Arc;

use tenstow_core::index::IndexVec;
use tenstow_core::memory::LeaseRequest;
use tenstow_core::{Device, Error, ErrorKind, PerDevice, Result};
use tenstow_ir::bytecode::DataSizeId;

use self::assumptions::Assumptions;
use self::dry_run::DryRun;
use self::peak::{FIRST, Mode, Plans, dry_run, each_corner, empty_pools, least_of_extremes, tighten};
pub(crate) use self::report::data_sizes;
pub use self::report::{Coverage, DataSize, Fallback, Plan};
pub use self::request::PlannedInput;
pub(crate) use self::request::{InputCopies, PlanRequest};
use crate::bind::Bindings;
use crate::exec::{ArenaPolicy, Arguments, Interpreter, Seen};
use crate::module::Module;
use crate::weights::{Loading, Residency};

/// The search for the model's own bounds follows loops for only this many jumps, since every plan makes it.
const JUMPS_FOR_BOUNDS: usize = 1 << 12;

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
            effects.jumps_left = JUMPS_FOR_BOUNDS;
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
        false => {
            within_limits(request)?.map_or_else(|| least.clone(), |plans| with_worst_peaks(plans, &unlimited, request))
        }
    };
    plans.iter_mut().zip(least).for_each(|(plan, least)| plan.minimum_limit_bytes = least.peak_bytes);
    Ok(plans)
}

/// Under a limit a run with smaller sizes may keep more weights, or have larger tiles, than one at the bounds. So only the
/// limit bounds its peak, unless it would keep within that anyway.
fn with_worst_peaks(mut plans: Plans, unlimited: &Plans, request: &PlanRequest<'_>) -> Plans {
    for ((plan, unlimited), device) in plans.iter_mut().zip(unlimited).zip(request.module.devices().all()) {
        if plan.coverage == Coverage::UpperBound {
            let worst = unlimited.peak_bytes.min(device.pool().budget().limit().unwrap_or(usize::MAX));
            plan.peak_bytes = plan.peak_bytes.max(worst);
        }
    }
    plans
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

/// Does [`require_room`] for the sizes that a run has `seen`. A loop that it was in the middle of may need more.
pub(crate) fn require_room_as_seen(
    module: &Module,
    arguments: &Arguments,
    copies: InputCopies,
    seen: &IndexVec<DataSizeId, Seen>,
) -> Result<()> {
    let assumptions = Some(Assumptions::seen(seen));
    require_room_for(&PlanRequest { copies, assumptions, ..PlanRequest::for_shapes(module, arguments.clone()) })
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

//! The memory of a run, found by making its allocations on pools that have no memory behind them.

use std::sync::Arc;

use tenstow_core::memory::{Block, Checks};
use tenstow_core::{DType, Device, ErrorKind, Result, WithContext, byte_size, ensure, text};

use crate::Module;
use crate::arguments::{self, Arguments};
use crate::binding::Share;
use crate::machine::Machine;
use crate::rehearsal::{Fallback, Rehearsal};
use crate::residence::{Filling, Residence};
use crate::tenants::Tenant;
use tenstow_ir::bytecode::Axis;

const MAX_TIGHTENINGS: usize = 16;

/// What a plan knows of one input.
#[derive(Clone, Copy)]
pub struct Given<'a> {
    /// Its name.
    pub name: &'a str,
    /// Its shape.
    pub shape: &'a [usize],
    /// Its type and its bytes, which matter only if a size or a branch depends on them directly.
    pub data: Option<(DType, &'a [u8])>,
}

impl<'a> Given<'a> {
    /// An input of which only the shape is known.
    pub fn shaped(name: &'a str, shape: &'a [usize]) -> Self {
        Self { name, shape, data: None }
    }
}

/// What one run takes on one fresh device.
#[derive(Clone, Debug)]
pub struct Plan {
    /// Whether it covers the whole run. If not, it ends at the first size or branch that depends on data.
    pub exact: bool,
    /// The budget's high-water mark.
    pub peak_bytes: usize,
    /// The least limit under which the run succeeds.
    pub least_bytes: usize,
    /// The weights, as the device holds them.
    pub weight_bytes: usize,
    /// Those of them that the limit leaves in their files.
    pub streamed_bytes: usize,
    /// The weights and intermediate tensors that are textures.
    pub texture_bytes: usize,
    /// The packed size of the arena, for the region that needs the largest.
    pub arena_bytes: usize,
    /// The most arena bytes that are live at one step.
    pub arena_floor_bytes: usize,
    /// The inputs, before any rounding.
    pub input_bytes: usize,
    /// The outputs, before any rounding.
    pub output_bytes: usize,
    /// Everything in the arena.
    pub tenants: Vec<Tenant>,
    /// What the device leaves to the host.
    pub fallbacks: Vec<Fallback>,
}

/// The inputs of a run that is rehearsed.
struct Situation<'a> {
    arguments: &'a Arguments,
    /// The bytes of each, where they are known.
    data: &'a [Option<&'a [u8]>],
    /// Whether they are tensors on the host, as are the outputs in the end.
    counts_host_copies: bool,
}

/// How a rehearsed run holds its weights.
#[derive(Clone, Copy, PartialEq)]
enum Regime {
    Unlimited,
    /// As its devices' limits make it.
    Limited,
    /// As this limit on the first device would make it.
    Under(usize),
    /// It streams them all, and holds nothing that it can do without.
    Least,
}

impl Module {
    /// One plan for each device, for a run whose inputs start on the host and whose outputs are read there. Inputs whose
    /// shape is fixed may be left out. If the run does not fit the devices' limits, this is the plan that needs least.
    pub fn plan<'a>(&self, inputs: impl IntoIterator<Item = Given<'a>>) -> Result<Vec<Plan>> {
        let (arguments, data) = self.take(inputs)?;
        let situation = Situation { arguments: &arguments, data: &data, counts_host_copies: true };
        let (whole, least) = self.extremes(&situation)?;
        let least = self.tighten(&situation, least);
        let has_limits = self.devices().all().iter().any(|device| device.pool().budget().limit().is_some());
        let mut plans = match has_limits.then(|| self.rehearse(&situation, Regime::Limited)) {
            None => whole,
            Some(Err(error)) if error.kind() == ErrorKind::OverLimit => least.clone(),
            Some(plans) => plans?,
        };
        plans.iter_mut().zip(least).for_each(|(plan, least)| plan.least_bytes = least.peak_bytes);
        Ok(plans)
    }

    /// Refuses a run that cannot fit its limits even with borrowed inputs.
    pub(crate) fn require_room(&self, arguments: &Arguments) -> Result<()> {
        let data = vec![None; self.executable().inputs.len()];
        let situation = Situation { arguments, data: &data, counts_host_copies: false };
        let (_, mut least) = self.extremes(&situation)?;
        if self.devices()[0].pool().budget().limit().is_some_and(|limit| limit < least[0].peak_bytes) {
            least = self.tighten(&situation, least);
        }
        for (plan, device) in least.iter().zip(self.devices().all()) {
            let limit = device.pool().budget().limit().unwrap_or(usize::MAX);
            let sizes = [plan.peak_bytes, plan.arena_bytes, plan.output_bytes, limit];
            let [needed, arena, outputs, allowed] = sizes.map(text::exact_size);
            ensure!(
                plan.peak_bytes <= limit,
                OverLimit,
                "{}: on {} it needs {needed}, with {arena} for its arena and {outputs} for its outputs, but the limit is {allowed}",
                arguments::refusal(&self.executable().inputs, &arguments.symbols),
                device.name()
            );
        }
        Ok(())
    }

    /// Has `machine` get the real memory for a run on such inputs, and keep its arenas. Says whether that covers the whole run.
    pub(crate) fn reserve<'a>(
        &self,
        machine: &mut Machine,
        inputs: impl IntoIterator<Item = Given<'a>>,
    ) -> Result<bool> {
        let (arguments, data) = self.take(inputs)?;
        let situation = Situation { arguments: &arguments, data: &data, counts_host_copies: false };
        let (residence, mut turn) = (self.residence(), self.residence().turn());
        let _inputs = turn.retry(|| self.bring_inputs(&situation, residence, false))?;
        // The rehearsal must not give up an arena between regions, since the runs will not.
        machine.workspace().shed()?;
        let was_reserved = std::mem::replace(&mut machine.workspace().is_reserved, true);
        let outcome = machine.run(self, &arguments, &mut turn, &mut Rehearsal::new(self, &residence.pools, &data));
        machine.workspace().is_reserved = was_reserved || outcome.is_ok();
        outcome
    }

    fn take<'a>(&self, inputs: impl IntoIterator<Item = Given<'a>>) -> Result<(Arguments, Vec<Option<&'a [u8]>>)> {
        let specs = &self.executable().inputs;
        let (mut arguments, mut data) = (Arguments::new(specs), vec![None; specs.len()]);
        for input in inputs {
            let (dtype, bytes) = input.data.unzip();
            data[arguments.accept(self.executable(), input.name, dtype, input.shape)?] = bytes;
        }
        arguments.expect_all(specs, |spec| spec.axes.iter().any(|axis| matches!(axis, Axis::Dynamic { .. })))?;
        Ok((arguments, data))
    }

    /// The plans with no limit, and those that need least. For a tiny model they are the same: streaming takes room too.
    fn extremes(&self, situation: &Situation<'_>) -> Result<(Vec<Plan>, Vec<Plan>)> {
        let (whole, streamed) =
            (self.rehearse(situation, Regime::Unlimited)?, self.rehearse(situation, Regime::Least)?);
        let mut named = whole.iter().zip(&streamed).take(self.devices().named());
        let is_tiny = named.all(|(whole, streamed)| whole.peak_bytes <= streamed.peak_bytes);
        Ok((whole.clone(), if is_tiny { whole } else { streamed }))
    }

    /// Keeping a few small weights can take less than streaming them, so this tries lower limits until one fails.
    fn tighten(&self, situation: &Situation<'_>, mut least: Vec<Plan>) -> Vec<Plan> {
        let under = |limit: usize| self.rehearse(situation, Regime::Under(limit)).ok();
        let is_comparable = self.devices().named() == 1 && least[0].exact;
        for _ in (0..MAX_TIGHTENINGS).filter(|_| is_comparable) {
            let lower = least[0].peak_bytes.checked_sub(1).and_then(under);
            // A run must also work with just what it took under the higher limit.
            let Some(lower) = lower.and_then(|plans| under(plans[0].peak_bytes)) else { break };
            least = lower;
        }
        least
    }

    /// Blocks for the inputs, with their devices: those on the host, or else the other devices' copies.
    fn bring_inputs(
        &self,
        situation: &Situation<'_>,
        residence: &Residence,
        on_host: bool,
    ) -> Result<Vec<(usize, Block)>> {
        let (host, mut blocks) = (self.devices().host(), Vec::new());
        for (input, spec) in self.executable().inputs.iter().enumerate() {
            let bytes = byte_size(spec.dtype, &arguments::shape_of(spec, &situation.arguments.symbols))?;
            let elsewhere = self.readers(input).iter().copied().filter(|&device| !on_host && device != host);
            for device in elsewhere.chain((on_host && situation.counts_host_copies).then_some(host)) {
                blocks.push((
                    device,
                    residence.pools[device].reserve(bytes).context(|| format!("input '{}'", spec.name))?,
                ));
            }
        }
        Ok(blocks)
    }

    fn rehearse(&self, situation: &Situation<'_>, regime: Regime) -> Result<Vec<Plan>> {
        let (is_least, host) = (regime == Regime::Least, self.devices().host());
        let pool = |device: &Device| {
            let limit = match regime {
                Regime::Limited => device.pool().budget().limit(),
                Regime::Under(limit) => Some(limit).filter(|_| *device == self.devices()[0]),
                Regime::Unlimited | Regime::Least => None,
            };
            device.rehearsal_pool(limit, Checks { no_cache: is_least, ..Checks::default() })
        };
        let filling = if is_least { Filling::Never } else { Filling::Rehearsed };
        let residence = Arc::new(Residence::new(self.devices().all().iter().map(pool).collect(), filling));
        let (pools, mut machine) = (&residence.pools, Machine::new(self, &residence));
        machine.is_frugal = is_least;
        machine.offer_arenas();

        let mut inputs = self.bring_inputs(situation, &residence, true)?;
        residence.fill(self, false)?;
        inputs.extend(self.bring_inputs(situation, &residence, false)?);
        let mut rehearsal = Rehearsal::new(self, pools, situation.data);
        let exact = machine.run(self, situation.arguments, &mut residence.turn(), &mut rehearsal)?;
        let Rehearsal { mut outputs, fullest, resident_bytes, texture_bytes, fallbacks, .. } = rehearsal;
        let elsewhere = outputs.iter().filter(|(device, _)| *device != host && situation.counts_host_copies);
        let downloads = elsewhere.map(|(_, block)| Ok((host, pools[host].reserve(block.range().bytes)?)));
        outputs.extend(downloads.collect::<Result<Vec<_>>>()?);

        let plan = |(device, (share, tenants)): (usize, (Share, _))| {
            let total = |blocks: &[(usize, Block)]| {
                blocks.iter().filter(|own| own.0 == device).map(|own| own.1.range().bytes).sum()
            };
            let ([weight_bytes, _], peak_bytes) =
                (self.weights().bytes_on(device, usize::MAX), pools[device].budget().peak());
            Plan {
                exact,
                peak_bytes,
                least_bytes: peak_bytes,
                weight_bytes,
                streamed_bytes: weight_bytes.saturating_sub(resident_bytes[device]),
                texture_bytes: texture_bytes[device],
                arena_bytes: share.arena_bytes,
                arena_floor_bytes: share.arena_floor_bytes,
                input_bytes: total(&inputs),
                output_bytes: total(&outputs),
                tenants,
                fallbacks: fallbacks.iter().filter(|own| own.0 == device).map(|own| own.1.clone()).collect(),
            }
        };
        Ok(fullest.into_iter().enumerate().map(plan).collect())
    }
}

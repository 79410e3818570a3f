//! A program on its devices, with the one copy of its weights.

use std::sync::Arc;

use tenstow_core::index::IndexVec;
use tenstow_core::memory::{LeaseRequest, LimitedBudgets};
use tenstow_core::primitive::Primitive;
use tenstow_core::{DeviceId, Devices, Result, WithContext, ensure};
use tenstow_ir::bytecode::{Executable, InputId, Instruction, InstructionId, StorageRegister, WeightId};

use crate::pools::Pools;
use crate::weights::{Loading, Residency, Sections, Weights};

/// The most variants that a model may have.
pub(crate) const MAX_VARIANTS: usize = 256;

/// What a register holds for the whole of every run.
#[derive(Clone, Copy)]
pub(crate) enum Loaded {
    Input { input: InputId, device: DeviceId },
    Weight(WeightId),
}

/// Where a module's program comes from.
pub(crate) enum Origin {
    /// The compiler has just made the program for these devices.
    Compiler,
    /// The program is from a `.stow` file. `host_launches` lists, in order, the launches that their device does not
    /// support although the one that it was compiled for did.
    File { host_launches: Vec<InstructionId> },
}

/// A verified program bound to devices. Its weights are read when the first session needs them.
pub struct Module {
    executable: Executable,
    pub(crate) origin: Origin,
    pub(crate) weights: Weights,
    pub(crate) residency: Arc<Residency>,
    /// For each input, the devices that read it.
    pub(crate) readers: IndexVec<InputId, Vec<DeviceId>>,
    /// For each register, the input or weight that it holds.
    pub(crate) loaded: IndexVec<StorageRegister, Option<Loaded>>,
    /// The first instruction after the loads.
    pub(crate) entry: InstructionId,
    /// Whether a run may have more than one region.
    pub(crate) has_regions: bool,
    /// Whether a run advances a seeded random stream, which cannot be undone.
    draws_from_seed: bool,
}

impl Module {
    /// Verifies a program that was compiled for `devices`, and lays out its weights. Nothing is read or allocated.
    pub fn new(executable: Executable, devices: &Devices) -> Result<Self> {
        Self::after(None, executable, devices)
    }

    /// Makes a [new](Module::new) module that shares what weights it can with `latest`, the last variant of its model so
    /// far. No other module may be made after that one.
    pub(crate) fn after(latest: Option<&Self>, executable: Executable, devices: &Devices) -> Result<Self> {
        let is_for_devices = (executable.device_count, executable.host) == (devices.all().len(), devices.host());
        ensure!(is_for_devices, InvalidModel, "the program was compiled for other devices");
        tenstow_ir::verify(&executable).context(|| "the compiled program is invalid")?;
        Self::of_verified(latest, executable, Origin::Compiler, Sections::new(), devices)
    }

    pub(crate) fn of_verified(
        latest: Option<&Self>,
        mut executable: Executable,
        origin: Origin,
        sections: Sections,
        devices: &Devices,
    ) -> Result<Self> {
        let latest = latest.filter(|latest| latest.weights.count() > 0);
        let weights = match latest {
            Some(latest) => latest.weights.extended(&latest.executable, &mut executable, sections)?,
            None => Weights::new(&executable, sections, devices)?,
        };
        let mut readers: IndexVec<InputId, _> = vec![Vec::new(); executable.inputs.len()].into();
        let mut loaded: IndexVec<StorageRegister, _> = vec![None; executable.storage_registers].into();
        let (mut has_regions, mut draws_from_seed) = (false, false);
        for instruction in &executable.code {
            match *instruction {
                Instruction::LoadInput { to, input, place } => {
                    readers[input].push(place.device);
                    loaded[to] = Some(Loaded::Input { input, device: place.device });
                }
                Instruction::LoadConst { to, weight, .. } => loaded[to] = Some(Loaded::Weight(weight)),
                // Sizes are read on the host, wherever else their input is needed.
                Instruction::ReadDims { from, .. } => {
                    if let Some(Loaded::Input { input, .. }) = loaded[from] {
                        readers[input].push(devices.host());
                    }
                }
                Instruction::Launch { primitive: Primitive::Random(ref stream), .. } => {
                    draws_from_seed |= stream.seed.is_some();
                }
                Instruction::EndRegion => has_regions = true,
                _ => {}
            }
        }
        for devices in &mut readers {
            devices.sort_unstable();
            devices.dedup();
        }
        let pools = || Pools::new(devices.map(|device| Arc::clone(device.pool())));
        let unshared = || Arc::new(Residency::new(&executable, pools(), Loading::Real));
        let (residency, entry) =
            (latest.map_or_else(unshared, |latest| Arc::clone(&latest.residency)), executable.entry());
        Ok(Self { executable, origin, weights, residency, readers, loaded, entry, has_regions, draws_from_seed })
    }

    /// The module's program.
    pub fn executable(&self) -> &Executable {
        &self.executable
    }

    /// The devices that the module runs on.
    pub fn devices(&self) -> &Devices {
        &self.weights.devices
    }

    /// Whether runs leave a mark on the program: a seeded random stream goes on from run to run.
    pub fn has_state(&self) -> bool {
        self.draws_from_seed
    }

    /// The launches that run on the host although the program has their operands elsewhere, in order.
    pub(crate) fn host_launches(&self) -> &[InstructionId] {
        match &self.origin {
            Origin::Compiler => &[],
            Origin::File { host_launches } => host_launches,
        }
    }

    /// The kind of lease that a run of this program needs on `budgets`.
    pub(crate) fn lease_request<'a>(&self, budgets: &'a LimitedBudgets) -> LeaseRequest<'a> {
        // A shared lease starts a run again if a later region falls short, and it would then draw other numbers.
        LeaseRequest { is_exclusive: self.has_regions && self.draws_from_seed, ..budgets.request() }
    }
}

//! A program on its devices, with the one copy of its weights.

use std::sync::Arc;

use tenstow_core::{Devices, Layout, Loader, Packing, Result, Weight};

use crate::pieces::outer_axis;
use crate::residence::{Filling, Residence};
use crate::stow::{Section, Stowage};
use crate::weights::Weights;
use tenstow_ir::bytecode::{Executable, Instruction, StorageRegister};

/// What a register holds for the whole of every run.
#[derive(Clone, Copy)]
pub(crate) enum Loaded {
    Input { input: usize, device: usize },
    Weight(usize),
}

/// A program bound to devices. Its weights are read when the first interpreter needs them.
pub struct Module {
    executable: Executable,
    devices: Devices,
    weights: Weights,
    residence: Arc<Residence>,
    /// For each input, the devices that read it.
    readers: Vec<Vec<usize>>,
    /// For each register.
    loaded: Vec<Option<Loaded>>,
    /// The first instruction after the loads.
    start: usize,
    has_regions: bool,
    stowage: Option<Stowage>,
}

impl Module {
    /// Lays out the weights. Nothing is read or allocated.
    pub fn new(executable: Executable, devices: &Devices) -> Result<Self> {
        Self::with_stowage(executable, None, devices)
    }

    pub(crate) fn with_stowage(executable: Executable, stowage: Option<Stowage>, devices: &Devices) -> Result<Self> {
        let mut readers = vec![Vec::new(); executable.inputs.len()];
        let (mut loaded, mut start) = (vec![None; executable.storage_registers], 0);
        for instruction in &executable.code {
            match *instruction {
                Instruction::LoadInput { to, input, place } => {
                    readers[input].push(place.device);
                    loaded[to.0] = Some(Loaded::Input { input, device: place.device });
                }
                Instruction::LoadConst { to, weight, .. } => loaded[to.0] = Some(Loaded::Weight(weight)),
                _ => break,
            }
            start += 1;
        }
        // Sizes are read on the host, wherever else their input is needed.
        for instruction in &executable.code {
            if let Instruction::ReadDims { from, .. } = instruction
                && let Some(Loaded::Input { input, .. }) = loaded[from.0]
            {
                readers[input].push(devices.host());
            }
        }
        readers.iter_mut().for_each(|readers| {
            readers.sort_unstable();
            readers.dedup();
        });
        let weights = Weights::lay_out(&executable, stowage.as_ref(), devices)?;
        let has_regions = executable.code.iter().any(|instruction| matches!(instruction, Instruction::EndRegion));
        let pools = devices.all().iter().map(|device| Arc::clone(device.pool())).collect();
        let residence = Arc::new(Residence::new(pools, Filling::Real));
        Ok(Self {
            executable,
            devices: devices.clone(),
            weights,
            residence,
            readers,
            loaded,
            start,
            has_regions,
            stowage,
        })
    }

    /// The program.
    pub fn executable(&self) -> &Executable {
        &self.executable
    }

    /// The devices that it runs on.
    pub fn devices(&self) -> &Devices {
        &self.devices
    }

    pub(crate) fn weights(&self) -> &Weights {
        &self.weights
    }

    pub(crate) fn loaded(&self, register: StorageRegister) -> Option<Loaded> {
        self.loaded[register.0]
    }

    pub(crate) fn start(&self) -> usize {
        self.start
    }

    /// Whether a run may have more than one region.
    pub(crate) fn has_regions(&self) -> bool {
        self.has_regions
    }

    pub(crate) fn readers(&self, input: usize) -> &[usize] {
        &self.readers[input]
    }

    pub(crate) fn stowage(&self) -> Option<&Stowage> {
        self.stowage.as_ref()
    }

    /// The bytes of a weight, if its file has them as its device wants them.
    pub(crate) fn section(&self, weight: usize) -> Option<&Arc<Section>> {
        self.stowage.as_ref()?.sections[weight].as_ref()
    }

    /// The quickest way to a weight's bytes. If they need no packing, it has a row for each step along the weight's
    /// [outer axis](outer_axis).
    pub(crate) fn readable(&self, weight: usize) -> Weight {
        let own = &self.executable.weights[weight];
        let Some(section) = self.section(weight).filter(|_| own.packing != Packing::Strided) else {
            return own.clone();
        };
        let (axis, unit) = outer_axis(own);
        let rows = own.layout.shape[axis].div_ceil(unit);
        let layout = Layout::dense(&[rows, section.bytes / own.dtype.size() / rows]);
        Weight { source: Arc::clone(section) as _, dtype: own.dtype, layout, packing: Packing::Strided }
    }

    pub(crate) fn residence(&self) -> &Arc<Residence> {
        &self.residence
    }

    pub(crate) fn loader(&self) -> &dyn Loader {
        self.devices[self.devices.host()].backend().loader().expect("a host has a loader")
    }
}

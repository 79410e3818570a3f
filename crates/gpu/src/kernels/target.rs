//! What the choice of kernels knows of a device.

use tenstow_core::{Result, bail};

use crate::family::Family;

/// The largest work-group of any kernel.
pub const LARGEST_WORK_GROUP: usize = 256;

/// The compute units that a device is taken to have when it stands in for a discrete GPU.
const TYPICAL_UNITS: usize = 128;

/// A device, as its kernels see it.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub family: Family,
    /// How many compute units a launch should keep busy. CUDA calls them multiprocessors.
    pub units: usize,
    /// The local memory of a work-group. PowerVR has only 4 KiB, which the mobile family must fit.
    pub local_bytes: usize,
    pub has_float64: bool,
    pub has_int64: bool,
    /// Whether register-tiled products of half floats use the preamble's `Half4`.
    pub multiplies_halves: bool,
}

impl Target {
    /// The target with the family that is `chosen`, or else that `TENSTOW_GPU_KERNELS` names, and so with the tiles that
    /// such a device would get.
    pub fn unless_forced(self, chosen: Option<Family>) -> Result<Self> {
        let named = match std::env::var("TENSTOW_GPU_KERNELS").unwrap_or_default().as_str() {
            "" => self.family,
            "mobile" => Family::Mobile,
            "discrete" => Family::Discrete,
            other => bail!(InvalidInput, "TENSTOW_GPU_KERNELS is '{other}', but must be discrete or mobile"),
        };
        let family = chosen.unwrap_or(named);
        let stands_in = (self.family, family) == (Family::Mobile, Family::Discrete);
        Ok(Self { family, units: if stands_in { TYPICAL_UNITS } else { self.units }, ..self })
    }

    pub(super) fn is_discrete(self) -> bool {
        self.family == Family::Discrete
    }

    /// The work-group of a kernel that has no reason to want another.
    pub(super) fn usual_work_group(self) -> usize {
        if self.is_discrete() { 128 } else { 64 }
    }
}

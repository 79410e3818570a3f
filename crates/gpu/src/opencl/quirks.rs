//! What sets one OpenCL device apart from another, beyond its sizes.
//!
//! `TENSTOW_OPENCL_QUIRKS` gives any device the quirks that it lists, so that a driver for the CPU can test them.

use opencl_sys as cl;
use tenstow_core::{Precision, Result, bail};

use super::api::Device;
use crate::Family;
use crate::kernels::{LARGEST_WORK_GROUP, Target};

/// The local memory that the discrete family's largest tile takes, at most.
const DISCRETE_LOCAL_BYTES: usize = 32 << 10;

/// How a device divides floats and takes their square roots.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Division {
    /// It rounds correctly when it is asked to.
    Exact,
    /// It may be 2.5 last places off, which OpenCL allows.
    Rough,
    /// It is made to multiply by the reciprocal, as GPUs do.
    ByReciprocal,
}

/// How a device multiplies half floats.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Halves {
    /// It widens them.
    Lacking,
    Native,
    /// It is made to round each result as a device with half arithmetic does.
    Emulated,
}

#[derive(Clone, Copy)]
pub(super) struct Quirks {
    pub is_cpu: bool,
    pub has_float64: bool,
    /// An embedded profile need not have 64-bit integers.
    pub has_int64: bool,
    pub division: Division,
    pub halves: Halves,
    /// Whether an image may lie over a sub-buffer.
    pub has_images_over_buffers: bool,
    /// Whether queued kernels start only at a flush, so that a long run would leave the device idle.
    pub waits_for_flush: bool,
    /// Whether the host maps buffers instead of copying them. A driver for the CPU serves to try programs that are
    /// meant for a card, so it copies as one does.
    pub has_unified_memory: bool,
    /// The largest work-group that any kernel is allowed.
    pub largest_work_group: usize,
}

/// Whether images over sub-buffers are known to crash this device or to give wrong results. TensorFlow Lite avoids them
/// on NVIDIA's cards, on PowerVR before the B series, and on Mali's Midgard and Bifrost.
fn spoils_images_over_buffers(vendor: &str, name: &str) -> bool {
    const BIFROST: [&str; 6] = ["G31", "G51", "G52", "G71", "G72", "G76"];
    let mut words = name.split([' ', '-']);
    match words.next() {
        Some("Mali") => words.next().is_none_or(|model| model.starts_with('T') || BIFROST.contains(&model)),
        Some("PowerVR") => !words.any(|word| ["BX", "CX", "DX"].iter().any(|series| word.starts_with(series))),
        _ => vendor.contains("NVIDIA"),
    }
}

impl Quirks {
    pub fn of(device: &Device, shares_host_memory: bool) -> Result<Self> {
        let [extensions, profile, vendor, name] =
            [cl::CL_DEVICE_EXTENSIONS, cl::CL_DEVICE_PROFILE, cl::CL_DEVICE_VENDOR, cl::CL_DEVICE_NAME]
                .map(|query| device.text(query).unwrap_or_default());
        let has = |extension: &str| extensions.split_whitespace().any(|each| each == extension);
        let floats = device.number::<cl::cl_device_fp_config>(cl::CL_DEVICE_SINGLE_FP_CONFIG);
        let rounds = floats.is_ok_and(|config| config & cl::CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT != 0);
        let mut quirks = Self {
            is_cpu: device.is(cl::CL_DEVICE_TYPE_CPU),
            has_float64: has("cl_khr_fp64"),
            has_int64: profile != "EMBEDDED_PROFILE" || has("cles_khr_int64"),
            division: if rounds { Division::Exact } else { Division::Rough },
            halves: if has("cl_khr_fp16") { Halves::Native } else { Halves::Lacking },
            has_images_over_buffers: has("cl_khr_image2d_from_buffer") && !spoils_images_over_buffers(&vendor, &name),
            waits_for_flush: ["Mali", "PowerVR"].iter().any(|make| name.starts_with(make)),
            has_unified_memory: shares_host_memory && device.is(cl::CL_DEVICE_TYPE_GPU),
            largest_work_group: device.number(cl::CL_DEVICE_MAX_WORK_GROUP_SIZE).unwrap_or(LARGEST_WORK_GROUP),
        };
        for forced in std::env::var("TENSTOW_OPENCL_QUIRKS").unwrap_or_default().split_terminator(',') {
            match forced {
                "rough-division" => quirks.division = Division::ByReciprocal,
                "emulated-halves" => quirks.halves = Halves::Emulated,
                "no-int64" => (quirks.has_int64, quirks.has_float64) = (false, false),
                "no-images-over-buffers" => quirks.has_images_over_buffers = false,
                "waits-for-flush" => quirks.waits_for_flush = true,
                "small-work-groups" => quirks.largest_work_group = 32,
                "unified-memory" => quirks.has_unified_memory = true,
                "no-unified-memory" => quirks.has_unified_memory = false,
                _ => bail!(
                    InvalidInput,
                    "TENSTOW_OPENCL_QUIRKS has '{forced}', but knows only rough-division, emulated-halves, no-int64, \
                    no-images-over-buffers, waits-for-flush, small-work-groups, unified-memory and no-unified-memory"
                ),
            }
        }
        Ok(quirks)
    }

    /// The device as its kernels see it. A GPU with memory of its own is discrete.
    pub fn target(self, device: &Device, shares_host_memory: bool, precision: Precision) -> Target {
        let local_bytes = device.number::<u64>(cl::CL_DEVICE_LOCAL_MEM_SIZE).map_or(0, |bytes| bytes as usize);
        let is_discrete = device.is(cl::CL_DEVICE_TYPE_GPU)
            && !shares_host_memory
            && self.largest_work_group >= LARGEST_WORK_GROUP
            && local_bytes >= DISCRETE_LOCAL_BYTES;
        Target {
            family: if is_discrete { Family::Discrete } else { Family::Mobile },
            units: device.number::<u32>(cl::CL_DEVICE_MAX_COMPUTE_UNITS).map_or(1, |units| units.max(1) as usize),
            local_bytes,
            has_float64: self.has_float64,
            has_int64: self.has_int64,
            multiplies_halves: precision == Precision::F16 && self.halves != Halves::Lacking,
        }
    }

    /// The macros that tell the preamble of these quirks.
    pub fn definitions(self) -> String {
        let division = match self.division {
            Division::Exact => "DIVIDES_EXACTLY",
            Division::Rough => "ROUGH_QUOTIENT(a, b) ((a) / (b))",
            Division::ByReciprocal => "ROUGH_QUOTIENT(a, b) ((a) * (1.0f / (b)))",
        };
        let halves = (self.halves == Halves::Native).then_some("HAS_HALVES");
        let names =
            [Some(division), halves, self.is_cpu.then_some("IS_CPU"), (!self.has_int64).then_some("LACKS_INT64")];
        names.into_iter().flatten().map(|name| format!("#define {name}\n")).collect()
    }

    /// The options of the compiler. None names a version of OpenCL C, since drivers disagree on those. Warnings are off,
    /// since some drivers print them.
    pub fn build_options(self) -> &'static str {
        if self.division == Division::Exact { "-w -cl-fp32-correctly-rounded-divide-sqrt" } else { "-w" }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn images_lie_over_buffers_only_where_that_is_known_to_work() {
        let spoilt = [
            ("ARM", "Mali-T880"),
            ("ARM", "Mali-G52 MC2"),
            ("ARM", "Mali-G76 r0p0"),
            ("Imagination Technologies", "PowerVR Rogue GE8320"),
            ("NVIDIA Corporation", "Tesla T4"),
        ];
        let sound = [
            ("ARM", "Mali-G57 MC2 r0p1"),
            ("ARM", "Mali-G710 r0p0"),
            ("ARM", "Mali-G720-Immortalis MC12"),
            ("Imagination Technologies", "PowerVR B-Series BXM-8-256"),
            ("QUALCOMM", "QUALCOMM Adreno(TM) 740"),
            ("Intel(R) Corporation", "Intel(R) Iris(R) Xe Graphics"),
        ];
        assert!(spoilt.iter().all(|(vendor, name)| spoils_images_over_buffers(vendor, name)));
        assert!(!sound.iter().any(|(vendor, name)| spoils_images_over_buffers(vendor, name)));
    }
}

//! The devices of one program.

use std::ops::Index;

use smallvec::SmallVec;

use super::Device;
use crate::index::{IndexSlice, IndexVec};
use crate::memory::{Access, Block, Event};

crate::index_types! {
    /// The position of a device among the [`Devices`] of a program.
    pub struct DeviceId;
}

/// One value for each of a program's [`Devices`].
pub type PerDevice<T> = IndexVec<DeviceId, T>;

/// The devices that the user named, and a host for loading weights and for the work that they cannot do.
#[derive(Clone, Debug)]
pub struct Devices {
    all: PerDevice<Device>,
    named: usize,
    host: DeviceId,
}

impl Devices {
    /// Lists the `named` devices, of which there is at least one. `spare_host` is called unless one of them is a host.
    pub fn new(named: Vec<Device>, spare_host: impl FnOnce() -> Device) -> Self {
        let (count, mut all) = (named.len(), PerDevice::from(named));
        let host = all.position(|device| device.global().is_host()).unwrap_or_else(|| all.push(spare_host()));
        Self { all, named: count, host }
    }

    /// The named devices in their order, and then the spare host if there is one.
    #[inline]
    pub fn all(&self) -> &IndexSlice<DeviceId, [Device]> {
        &self.all
    }

    /// How many devices the user named.
    pub fn named(&self) -> usize {
        self.named
    }

    /// Which of the devices is the host.
    pub fn host(&self) -> DeviceId {
        self.host
    }

    /// One value for each device.
    pub fn map<T>(&self, value: impl FnMut(&Device) -> T) -> PerDevice<T> {
        self.all.iter().map(value).collect()
    }

    /// Blocks until the kernels on all the devices have finished.
    #[inline]
    pub fn finish(&self) -> crate::Result<()> {
        self.all.iter().map(Device::finish).fold(Ok(()), Result::and)
    }

    /// Marks the end of a run that has been queued on the devices, instead of waiting for it.
    pub fn mark_run_end(&self) -> crate::Result<RunEnd> {
        self.all.iter().filter_map(|device| device.mark_run_end().transpose()).collect::<Result<_, _>>().map(RunEnd)
    }
}

/// The end of a queued run, on the compute stream of each of its devices that has one.
pub struct RunEnd(SmallVec<[Event; 2]>);

impl RunEnd {
    /// Makes the run pending on a block that it [was prepared](Block::prepare_for_kernels) to do `access` to. A block
    /// of host memory is left alone, since the run has finished with it.
    pub fn add_to(&self, block: &Block, access: Access) {
        if let Some(event) = self.0.iter().find(|event| block.streams().is_some_and(|streams| event.is_on(streams))) {
            block.add_pending(access, event.clone());
        }
    }
}

/// The list of a program that runs on a host alone.
impl From<&Device> for Devices {
    fn from(host: &Device) -> Self {
        Self::new(vec![host.clone()], || unreachable!("{host:?} is not a host"))
    }
}

impl Index<DeviceId> for Devices {
    type Output = Device;

    #[inline]
    fn index(&self, id: DeviceId) -> &Device {
        &self.all[id]
    }
}

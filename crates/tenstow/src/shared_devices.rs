//! The devices and budgets that parts of a process share without knowing of each other.

use std::sync::{Arc, Mutex, Weak};

use tenstow_core::memory::Budget;
use tenstow_core::{Result, lock};

use crate::{Device, DeviceBuilder};

/// The lock is held while a device opens, so that threads which ask at once get the same one.
static OPENED: Mutex<Vec<Opened>> = Mutex::new(Vec::new());

struct Opened {
    settings: DeviceBuilder,
    device: Weak<Device>,
    /// It outlives the device's handles for as long as a model or a tensor has memory there.
    budget: Weak<Budget>,
}

impl DeviceBuilder {
    /// Opens the device on a budget that all such calls share if they name the same device and the same limit, whatever
    /// their other settings. An [automatic](crate::MemoryLimit::Auto) limit is measured by the first.
    ///
    /// Calls whose settings are all equal get the very same device, as long as a clone of it lives. They then share its
    /// threads, and the weights of the files that they [load](crate::Model::load).
    ///
    /// This is how a library gives one limit to all the sessions whose makers have named none:
    ///
    /// ```
    /// use tenstow::{Device, MemoryLimit};
    ///
    /// let builder = Device::builder("cpu").threads(2);
    /// let device = match MemoryLimit::from_environment()? {
    ///     Some(limit) => builder.limit(limit).open_shared()?,
    ///     None => builder.open()?,
    /// };
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    pub fn open_shared(self) -> Result<Device> {
        // This also refuses a GPU in a forked child, which must not get its parent's.
        let settings = self.with_full_name()?;
        let mut all = lock(&OPENED);
        all.retain(|opened| opened.budget.strong_count() > 0);
        let same = all.iter().position(|opened| opened.settings.is_like(&settings));
        let device = match same.and_then(|position| all[position].device.upgrade()) {
            Some(device) => device,
            None => {
                let is_kin =
                    |opened: &&Opened| opened.settings.name == settings.name && opened.settings.limit == settings.limit;
                let budget = all.iter().filter(is_kin).find_map(|opened| opened.budget.upgrade());
                let device = Arc::new(settings.open_within(budget)?);
                same.map(|position| all.swap_remove(position));
                let budget = Arc::downgrade(device.core.pool().budget());
                all.push(Opened { settings, device: Arc::downgrade(&device), budget });
                device
            }
        };
        Ok(Device { _shared: Some(Arc::clone(&device)), ..Device::clone(&device) })
    }
}

//! Runs a launch of a stored program on the host, on mirrors of its storages, because its device does not support it.
//!
//! `tenstow_ir::target` decides which launches those are. A program that was compiled for its devices has none, since the
//! compiler puts their storages on the host in the first place.

use tenstow_core::{Result, ensure};

use super::binder::Binder;
use super::binding::{Storage, StorageId};
use super::launch::SizedLaunch;

/// A storage of another device, and its copy on the host.
struct Mirror {
    original: StorageId,
    on_host: StorageId,
}

impl Binder<'_> {
    pub fn launch_on_host(&mut self, mut launch: SizedLaunch<'_>) -> Result<()> {
        let (host, instruction) = (self.module.devices().host(), launch.instruction);
        let outputs = launch.storages[launch.input_count..].to_vec();
        // The outputs are downloaded too, since the launch may write only a part of them.
        let mut mirrors: Vec<Mirror> = Vec::new();
        for operand in &mut launch.storages {
            let (original, Storage { device, dtype, bytes, .. }) = (*operand, self.binding.storages[*operand]);
            if let Some(mirror) = mirrors.iter().find(|mirror| mirror.original == original) {
                *operand = mirror.on_host;
            } else if device != host {
                ensure!(self.streamed(original).is_none(), InvalidModel, "a weight is on the wrong device");
                *operand = self.begin_life(Storage::in_arena(host, dtype, bytes));
                self.add_transfer(instruction, original, *operand);
                mirrors.push(Mirror { original, on_host: *operand });
            }
        }
        self.check_signature(&launch)?;
        self.launch_on_device(launch)?;
        for mirror in mirrors.iter().filter(|mirror| outputs.contains(&mirror.original)) {
            self.add_transfer(instruction, mirror.on_host, mirror.original);
        }
        mirrors.iter().for_each(|mirror| self.end_life(mirror.on_host));
        Ok(())
    }
}

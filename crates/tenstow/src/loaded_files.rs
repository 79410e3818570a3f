//! The files whose programs are loaded on a device, so that loading one again shares its weights.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use tenstow_core::primitive::Primitive;
use tenstow_core::sys::FileStamp;
use tenstow_core::{Devices, Result, lock};
use tenstow_ir::bytecode::Instruction;
use tenstow_vm::Module;

/// For each file, the modules that were made from it. Each list is locked while its file loads, so threads that ask for
/// one file wait for the first, and those that ask for others do not.
#[derive(Default)]
pub(crate) struct LoadedFiles(Mutex<HashMap<FileStamp, Arc<Mutex<Vec<Loaded>>>>>);

struct Loaded {
    module: Weak<Module>,
    data: DataFiles,
}

/// The external data files of a model, as they were before they were opened.
#[derive(Default)]
pub(crate) struct DataFiles(Vec<(PathBuf, Option<FileStamp>)>);

impl DataFiles {
    /// The files at `locations`, which are relative to the folder of `model`.
    pub fn stamp<'a>(model: &Path, locations: impl IntoIterator<Item = &'a str>) -> Self {
        Self(locations.into_iter().map(|name| (name.into(), FileStamp::of(&model.with_file_name(name)))).collect())
    }

    /// Whether these very files lie beside `model`. Links to one model may have different data beside them.
    fn are_beside(&self, model: &Path) -> bool {
        self.0.iter().all(|(location, stamp)| FileStamp::of(&model.with_file_name(location)) == *stamp)
    }
}

impl LoadedFiles {
    /// The module of the file at `path` on `devices`: one that is in use if its files are unchanged, or else that of `load`.
    pub fn get_or_load(
        &self,
        path: &Path,
        devices: &Devices,
        load: impl FnOnce() -> Result<(Module, DataFiles)>,
    ) -> Result<Arc<Module>> {
        let Some(stamp) = FileStamp::of(path) else { return load().map(|(module, _)| Arc::new(module)) };
        let modules = self.modules_of(stamp);
        let mut modules = lock(&modules);
        modules.retain(|loaded| loaded.module.strong_count() > 0);
        let current = modules.iter().filter(|loaded| loaded.data.are_beside(path));
        let is_on_devices = |module: &Arc<Module>| {
            module.devices().all() == devices.all() && module.devices().named() == devices.named()
        };
        if let Some(module) = current.filter_map(|loaded| loaded.module.upgrade()).find(is_on_devices) {
            return Ok(module);
        }
        let (module, data) = load()?;
        let module = Arc::new(module);
        let is_settled = || data.0.iter().filter_map(|(_, stamp)| *stamp).chain([stamp]).all(|stamp| stamp.settle());
        if !has_state(&module) && is_settled() && FileStamp::of(path) == Some(stamp) {
            modules.push(Loaded { module: Arc::downgrade(&module), data });
        }
        Ok(module)
    }

    fn modules_of(&self, stamp: FileStamp) -> Arc<Mutex<Vec<Loaded>>> {
        let mut files = lock(&self.0);
        // A list that no thread holds is not locked.
        files.retain(|_, modules| {
            Arc::strong_count(modules) > 1 || lock(modules).iter().any(|loaded| loaded.module.strong_count() > 0)
        });
        Arc::clone(files.entry(stamp).or_default())
    }
}

/// Whether runs leave a mark on the program. A seeded random stream must start anew with each load.
fn has_state(module: &Module) -> bool {
    module.executable().code.iter().any(|instruction| {
        matches!(instruction, Instruction::Launch { primitive: Primitive::Random(stream), .. } if stream.seed.is_some())
    })
}

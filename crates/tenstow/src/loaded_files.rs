//! The files whose programs are loaded on a device, so that loading one again shares its weights.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use tenstow_core::sys::FileStamp;
use tenstow_core::{Devices, Result, lock};
use tenstow_vm::Variants;

/// For each file, the models that were made from it. Each list is locked while its file loads, so threads that ask for
/// one file wait for the first, and those that ask for others do not.
#[derive(Default)]
pub(crate) struct LoadedFiles(Mutex<HashMap<FileStamp, Arc<Mutex<Vec<Loaded>>>>>);

struct Loaded {
    model: Weak<Variants>,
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
    /// The model of the file at `path` on `devices`: one that is in use if its files are unchanged, or else that of `load`.
    pub fn get_or_load(
        &self,
        path: &Path,
        devices: &Devices,
        load: impl FnOnce() -> Result<(Variants, DataFiles)>,
    ) -> Result<Arc<Variants>> {
        let Some(stamp) = FileStamp::of(path) else { return load().map(|(model, _)| Arc::new(model)) };
        let models = self.models_of(stamp);
        let mut models = lock(&models);
        models.retain(|loaded| loaded.model.strong_count() > 0);
        let current = models.iter().filter(|loaded| loaded.data.are_beside(path));
        let is_on_devices = |model: &Arc<Variants>| {
            let own = model.description().devices();
            own.all() == devices.all() && own.named() == devices.named()
        };
        if let Some(model) = current.filter_map(|loaded| loaded.model.upgrade()).find(is_on_devices) {
            return Ok(model);
        }
        let (model, data) = load()?;
        let model = Arc::new(model);
        let is_settled = || data.0.iter().filter_map(|(_, stamp)| *stamp).chain([stamp]).all(|stamp| stamp.settle());
        // A seeded random stream must start anew with each load, and an outline cannot tell if there is one.
        let is_stateless = model.initial().is_some_and(|variant| !variant.module.has_state());
        if is_stateless && is_settled() && FileStamp::of(path) == Some(stamp) {
            models.push(Loaded { model: Arc::downgrade(&model), data });
        }
        Ok(model)
    }

    fn models_of(&self, stamp: FileStamp) -> Arc<Mutex<Vec<Loaded>>> {
        let mut files = lock(&self.0);
        // A list that no thread holds is not locked.
        files.retain(|_, models| {
            Arc::strong_count(models) > 1 || lock(models).iter().any(|loaded| loaded.model.strong_count() > 0)
        });
        Arc::clone(files.entry(stamp).or_default())
    }
}

//! External data: tensors whose bytes are in other files beside the model.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use tenstow_core::{FileRange, Result, WithContext, bail, ensure, error};

use super::proto;

/// An open file with its path, in the form that [`FileRange`] holds.
pub(super) type OpenFile = Arc<(File, PathBuf)>;

/// The external data files opened so far, by the `location` that the model gives for each.
#[derive(Default)]
pub(super) struct ExternalFiles(HashMap<String, DataFile>);

/// One of a model's files, with what it was like when it was opened.
pub(super) struct DataFile {
    pub file: OpenFile,
    len: u64,
    modified: SystemTime,
}

impl DataFile {
    pub fn new(file: File, path: PathBuf) -> Result<Self> {
        let (len, modified) = len_and_time(&file).context(|| path.display())?;
        Ok(Self { file: Arc::new((file, path)), len, modified })
    }

    /// Refuses a file that has been written since it was opened. One that was replaced or removed is still what it was.
    pub fn require_unchanged(&self) -> Result<()> {
        let (file, path) = &*self.file;
        let is_same = len_and_time(file).context(|| path.display())? == (self.len, self.modified);
        ensure!(is_same, Io, "{} has been rewritten since the model was loaded; load it again", path.display());
        Ok(())
    }
}

fn len_and_time(file: &File) -> std::io::Result<(u64, SystemTime)> {
    file.metadata().and_then(|metadata| Ok((metadata.len(), metadata.modified()?)))
}

impl ExternalFiles {
    /// The files that have been opened so far.
    pub fn opened(&self) -> impl Iterator<Item = &DataFile> {
        self.0.values()
    }

    /// Where the data of `tensor` starts, and its length in bytes, which is `wanted` unless the tensor gives one.
    /// `model` is the path of the model's file.
    pub fn locate(
        &mut self,
        model: Option<&Path>,
        tensor: &proto::Tensor,
        wanted: usize,
    ) -> Result<(FileRange, usize)> {
        let entry = |key: &str| tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| &entry.value);
        let number = |key: &str, default: u64| {
            entry(key).map_or(Ok(default), |text| {
                text.parse().map_err(|_| error!(InvalidModel, "its {key} is '{text}', not a number"))
            })
        };
        let location = entry("location").ok_or_else(|| error!(InvalidModel, "its external data names no file"))?;
        let (start, length) = (number("offset", 0)?, number("length", wanted as u64)?);
        if !self.0.contains_key(location) {
            let Some(model) = model else {
                bail!(Unsupported, "its data is in '{location}', so the model must be loaded from its path");
            };
            self.0.insert(location.clone(), open(model, location)?);
        }
        let DataFile { file, len, .. } = &self.0[location];
        let end = start.saturating_add(length);
        let path = file.1.display();
        ensure!(
            end <= *len,
            InvalidModel,
            "its external data {path} is truncated: expected at least {end} bytes, but it has {len}"
        );
        Ok((FileRange { file: Arc::clone(file), start }, length as usize))
    }
}

/// The `location` of every tensor in `model` that has one.
pub(crate) fn locations(model: &proto::Model) -> BTreeSet<&str> {
    fn of_nodes(nodes: &[proto::Node]) -> impl Iterator<Item = &proto::Listed<proto::Attribute>> {
        nodes.iter().flat_map(|node| &node.attribute)
    }
    let of_functions =
        model.functions.iter().flat_map(|function| of_nodes(&function.node).chain(&function.attribute_proto));
    let (mut graphs, mut attributes) = (Vec::from_iter(&model.graph), Vec::from_iter(of_functions));
    let (mut dense, mut sparse) = (Vec::new(), Vec::new());
    while !(graphs.is_empty() && attributes.is_empty()) {
        for graph in graphs.drain(..) {
            dense.extend(&graph.initializer);
            sparse.extend(&graph.sparse_initializer);
            attributes.extend(of_nodes(&graph.node));
        }
        for attribute in attributes.drain(..) {
            dense.extend(attribute.t.as_deref());
            sparse.extend(attribute.sparse_tensor.as_deref());
            graphs.extend(attribute.g.as_deref());
        }
    }
    dense.extend(sparse.iter().flat_map(|sparse| sparse.values.iter().chain(&sparse.indices)));
    let entries = dense.into_iter().flat_map(|tensor| &tensor.external_data);
    entries.filter(|entry| entry.key == "location").map(|entry| &entry.value[..]).collect()
}

/// Opens the external data at `location`, which must lie in the folder of `model`. A symbolic link may lead elsewhere
/// only to the folder of the model's real file, or to the `blobs` of a Hugging Face cache that the model is in.
fn open(model: &Path, location: &str) -> Result<DataFile> {
    let outside = || error!(InvalidModel, "its external data '{location}' lies outside the model's folder");
    if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let folder = model.parent().unwrap_or(Path::new(""));
    let path = folder.join(location);
    let subject = || format!("cannot open its external data {}", path.display());
    let [real, folder, model] = [&path, &folder.join("."), model].map(Path::canonicalize);
    let (real, folder, model) = (real.context(subject)?, folder.context(subject)?, model.context(subject)?);
    let mut blobs = folder.ancestors().map(|cache| cache.join("blobs"));
    if !(real.starts_with(&folder)
        || real.parent() == model.parent()
        || blobs.any(|blobs| real.parent() == Some(&blobs)))
    {
        return Err(outside());
    }
    // Opening a pipe would wait for ever.
    let metadata = real.metadata().context(subject)?;
    ensure!(metadata.is_file(), InvalidModel, "its external data {} is not a file", path.display());
    DataFile::new(File::open(real).context(subject)?, path)
}

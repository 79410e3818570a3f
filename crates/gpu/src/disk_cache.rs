//! The kernel cache on disk. It only saves time: a kernel whose entry is missing, damaged or unwritable is compiled.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};

use tenstow_core::sys;

/// The entry for one kernel on one driver.
pub struct CacheEntry<'a> {
    /// All that the binary depends on. The key is stored too, so that two keys with one hash cannot be confused.
    key: &'a str,
    path: Option<PathBuf>,
}

fn checksum(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    hasher.finish()
}

fn default_folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("TENSTOW_CACHE_DIR").filter(|value| !value.is_empty());
    chosen.map(PathBuf::from).or_else(|| Some(sys::cache_folder()?.join("tenstow")))
}

impl<'a> CacheEntry<'a> {
    /// The entry in `folder`, or in the default folder if that is missing or empty.
    pub fn new(folder: Option<&Path>, key: &'a str) -> Self {
        let folder = folder.filter(|folder| !folder.as_os_str().is_empty()).map(PathBuf::from).or_else(default_folder);
        Self { key, path: folder.map(|folder| folder.join(format!("{:016x}.kernel", checksum(key.as_bytes())))) }
    }

    /// Reads the binary, if it is there and whole. Drivers may crash on a damaged one, so its checksum is tested first.
    pub fn read(&self) -> Option<Vec<u8>> {
        let file = std::fs::read(self.path.as_ref()?).ok()?;
        let (_, rest) = file.split_first_chunk().filter(|(sum, rest)| u64::from_le_bytes(**sum) == checksum(rest))?;
        rest.strip_prefix(self.key.as_bytes()).map(Vec::from)
    }

    /// Replaces the entry in one step, since other processes may be reading it.
    pub fn write(&self, binary: &[u8]) -> Option<()> {
        let (path, contents) = (self.path.as_ref()?, [self.key.as_bytes(), binary].concat());
        std::fs::create_dir_all(path.parent()?).ok()?;
        let mut file = tempfile::NamedTempFile::new_in(path.parent()?).ok()?;
        file.write_all(&checksum(&contents).to_le_bytes()).and_then(|()| file.write_all(&contents)).ok()?;
        file.persist(path).ok().map(drop)
    }
}

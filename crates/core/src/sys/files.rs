//! Files without a name, devices, and the cache folder.

use std::fs::File;
use std::io;
use std::path::{Component, Path, PathBuf, Prefix};

use etcetera::base_strategy::{BaseStrategy, choose_native_strategy};

/// The path that discards what is written to it.
pub const NULL_DEVICE: &str = if cfg!(windows) { "NUL" } else { "/dev/null" };

/// Whether `path` leads to something that is no regular file, such as [`NULL_DEVICE`] or a pipe.
pub fn is_special(path: &Path) -> bool {
    // Windows has no metadata for its devices, but spells their full paths as `\\.\NAME`.
    let full = std::path::absolute(path).unwrap_or_default();
    matches!(full.components().next(), Some(Component::Prefix(prefix)) if matches!(prefix.kind(), Prefix::DeviceNS(_)))
        || path.metadata().is_ok_and(|metadata| !metadata.is_file())
}

/// The folder in which the user's programs keep their caches. On Android each app has its own, which only the app knows.
pub fn cache_folder() -> Option<PathBuf> {
    choose_native_strategy().ok().filter(|_| !cfg!(target_os = "android")).map(|folders| folders.cache_dir())
}

/// Where Linux shows the process's open files.
#[cfg(target_os = "linux")]
const OPEN_FILES: &str = "/proc/self/fd";

/// A new file in `folder` that vanishes with the process unless it is [given a name](give_name). Only Linux has such files,
/// and not on every file system.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn unnamed_file(folder: &Path) -> Option<File> {
    #[cfg(target_os = "linux")]
    if Path::new(OPEN_FILES).is_dir() {
        use rustix::fs::{Mode, OFlags};
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        return rustix::fs::open(folder, flags, Mode::from(0o666)).ok().map(File::from);
    }
    None
}

/// Puts an [`unnamed_file`] at `path`, where there must be none yet.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn give_name(file: &File, path: &Path) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{AtFlags, CWD};
        let link = format!("{OPEN_FILES}/{}", std::os::fd::AsRawFd::as_raw_fd(file));
        Ok(rustix::fs::linkat(CWD, link, CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }
    #[cfg(not(target_os = "linux"))]
    Err(io::ErrorKind::Unsupported.into())
}

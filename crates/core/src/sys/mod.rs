//! Every system call that the standard library does not make portable.

#![allow(unsafe_code)]

mod available;
pub mod libraries;
mod stamp;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use etcetera::base_strategy::{BaseStrategy, choose_native_strategy};
use memmap2::{Mmap, MmapOptions, MmapRaw, UncheckedAdvice};
use rustix::fs::{AtFlags, CWD};

pub use self::available::available_memory;
pub use self::stamp::FileStamp;

const HUGE_PAGE: usize = 2 << 20;

/// Fresh pages from the kernel. They take no real memory until they are touched, and go straight back on drop.
pub struct Pages {
    map: MmapRaw,
    start: usize,
}

impl Pages {
    /// Maps at least `bytes` bytes, which must not be zero.
    pub fn map(bytes: usize) -> io::Result<Self> {
        if bytes < HUGE_PAGE {
            return Ok(Self { map: MmapOptions::new().len(bytes).map_anon()?.into(), start: 0 });
        }
        // Huge pages save most page faults and TLB misses, but only aligned ranges get them. The slack is never
        // touched, and the advice stops short of the last partial page, so no more than `bytes` becomes resident.
        let map: MmapRaw = MmapOptions::new().len(bytes.saturating_add(HUGE_PAGE)).map_anon()?.into();
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, start, bytes / HUGE_PAGE * HUGE_PAGE);
        Ok(Self { map, start })
    }

    /// Maps `bytes` bytes, which must not be zero, and locks them into RAM.
    pub fn locked(bytes: usize) -> io::Result<Self> {
        let map: MmapRaw = MmapOptions::new().len(bytes).map_anon()?.into();
        map.lock()?;
        Ok(Self { map, start: 0 })
    }

    /// The address of the first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.start)
    }
}

/// Gives the system the pages of the heap that hold nothing, which glibc would otherwise keep resident.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        unsafe extern "C" {
            safe fn malloc_trim(keep: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}

/// A file mapped for reading. The file must not change while it is mapped.
pub struct MappedFile(Mmap);

impl MappedFile {
    /// Maps all of `file`.
    pub fn new(file: &File) -> io::Result<Self> {
        // SAFETY: the mapping is read-only, and the API documents that a model's files must not change during loading.
        unsafe { Mmap::map(file) }.map(Self)
    }

    /// Maps `bytes` bytes of `file` from `start` on.
    pub fn part(file: &File, start: u64, bytes: usize) -> io::Result<Self> {
        // SAFETY: the mapping is read-only, and the API documents that a mapped model's file must not change.
        unsafe { MmapOptions::new().offset(start).len(bytes).map(file) }.map(Self)
    }

    /// Lets go of the pages that reading has made resident. They come back if they are read again.
    pub fn release(&self) {
        // SAFETY: the pages of a shared read-only file mapping hold no state of their own, so no byte changes.
        let _ = unsafe { self.0.unchecked_advise(UncheckedAdvice::DontNeed) };
    }

    /// The mapped bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// Fills `bytes` from `offset` in `file`, without moving its cursor.
pub fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

/// Where the system shows the process's open files.
const OPEN_FILES: &str = "/proc/self/fd";

/// A new file in `folder` that vanishes with the process unless it is [given a name](give_name). Not every system or file
/// system has such files.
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
pub fn give_name(file: &File, path: &Path) -> io::Result<()> {
    let link = format!("{OPEN_FILES}/{}", file.as_raw_fd());
    Ok(rustix::fs::linkat(CWD, link, CWD, path, AtFlags::SYMLINK_FOLLOW)?)
}

fn system_fact(path: &str, key: &str) -> Option<String> {
    let text = std::fs::read_to_string(path).ok()?;
    let line = text.lines().find(|line| line.starts_with(key))?;
    Some(line.split_once(':')?.1.trim().to_owned())
}

/// The machine's memory in bytes, where the system tells.
pub fn physical_memory() -> Option<usize> {
    system_fact("/proc/meminfo", "MemTotal")?.strip_suffix(" kB")?.parse::<usize>().ok()?.checked_mul(1024)
}

/// The processor's name, where the system tells.
pub fn processor_name() -> Option<String> {
    system_fact("/proc/cpuinfo", "model name")
}

/// How many bytes this process may lock into RAM, where the system tells and has a limit.
pub fn lockable_memory() -> Option<usize> {
    let limits = std::fs::read_to_string("/proc/self/limits").ok()?;
    limits.lines().find_map(|line| line.strip_prefix("Max locked memory"))?.split_whitespace().next()?.parse().ok()
}

/// The folder in which the user's programs keep their caches. On Android each app has its own, which only the app knows.
pub fn cache_folder() -> Option<PathBuf> {
    choose_native_strategy().ok().filter(|_| !cfg!(target_os = "android")).map(|folders| folders.cache_dir())
}

//! The calls of Linux, Android and macOS.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use libloading::Library;
use memmap2::{Mmap, MmapRaw, UncheckedAdvice};
use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_gettime};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

/// The machine's total and its available memory, in bytes.
pub(super) fn memory() -> Option<[u64; 2]> {
    let facts = System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    // What macOS itself calls available includes the pages that programs are using.
    let (total, used) = (facts.total_memory(), facts.used_memory());
    (total > 0).then_some([total, total.saturating_sub(used)])
}

/// The processor's name, where the system tells.
pub fn processor_name() -> Option<String> {
    let facts = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    Some(facts.cpus().first()?.brand().trim().to_owned()).filter(|name| !name.is_empty())
}

/// Fills `bytes` from `offset` in `file`. Threads may do so at once, and the file's cursor may end up anywhere.
pub fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

/// For a regular file: its volume and its number there, its length, and when its contents and when anything about it last
/// changed, by [`file_clock`].
pub(super) fn file_facts(path: &Path) -> Option<([u128; 2], u64, [i128; 2])> {
    let file = path.metadata().ok().filter(|file| file.is_file())?;
    let times = [nanoseconds(file.mtime(), file.mtime_nsec()), nanoseconds(file.ctime(), file.ctime_nsec())];
    Some(([file.dev().into(), file.ino().into()], file.len(), times))
}

/// The time in nanoseconds on the clock that stamps files.
pub(super) fn file_clock() -> i128 {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    let now = clock_gettime(ClockId::RealtimeCoarse);
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    let now = clock_gettime(ClockId::Realtime);
    nanoseconds(now.tv_sec, now.tv_nsec)
}

fn nanoseconds(seconds: i64, rest: impl Into<i128>) -> i128 {
    i128::from(seconds) * 1_000_000_000 + rest.into()
}

/// Shows that a mapping is locked into RAM, which it is until it is unmapped.
pub(super) struct Lock;

impl Lock {
    pub(super) fn new(map: &MmapRaw) -> io::Result<Self> {
        map.lock().map(|()| Self)
    }
}

/// How many bytes this process may lock into RAM, if it has a limit.
pub fn lockable_memory() -> Option<usize> {
    getrlimit(Resource::Memlock).current?.try_into().ok()
}

/// Takes the pages of a file's read-only mapping out of the process's resident memory.
pub(super) fn release(map: &Mmap) {
    // SAFETY: the pages of a shared read-only file mapping hold no state of their own, so no byte changes.
    let _ = unsafe { map.unchecked_advise(UncheckedAdvice::DontNeed) };
}

/// Loads the library at `path`. The system's loader looks for a bare name.
///
/// # Safety
/// The library's initialisers must be safe to run.
pub unsafe fn load(path: &Path) -> Option<Library> {
    // SAFETY: by the contract above.
    unsafe { Library::new(path) }.ok()
}

/// The program itself, in which to look for functions that it has linked.
pub fn this_program() -> Option<Library> {
    Some(libloading::os::unix::Library::this().into())
}

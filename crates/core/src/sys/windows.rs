//! The calls of Windows.

use std::fs::File;
use std::io;
use std::os::windows::fs::{FileExt, OpenOptionsExt};
use std::os::windows::io::AsRawHandle;
use std::path::Path;
use std::sync::Mutex;

use libloading::Library;
use libloading::os::windows::{self as loader, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR};
use memmap2::{Mmap, MmapRaw};
use windows_sys::Win32::Foundation::FILETIME;
use windows_sys::Win32::Storage::FileSystem::{
    FILE_BASIC_INFO, FILE_ID_INFO, FILE_INFO_BY_HANDLE_CLASS, FileBasicInfo, FileIdInfo, GetFileInformationByHandleEx,
};
use windows_sys::Win32::System::Memory::{VirtualLock, VirtualUnlock};
use windows_sys::Win32::System::SystemInformation::{GetSystemTimeAsFileTime, GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, GetProcessWorkingSetSize, SetProcessWorkingSetSize};

/// The unit of a file's times, in nanoseconds.
const TICK: i128 = 100;
const PAGE: usize = 4 << 10;

fn check(succeeded: i32) -> io::Result<()> {
    if succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The machine's total and its available memory, in bytes.
pub(super) fn memory() -> Option<[u64; 2]> {
    let mut facts = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: it writes only `facts`, which tells its own size.
    check(unsafe { GlobalMemoryStatusEx(&mut facts) }).ok()?;
    // An allocation fails once the commit limit is reached, even if RAM is free.
    Some([facts.ullTotalPhys, facts.ullAvailPhys.min(facts.ullAvailPageFile)])
}

/// The processor's name, where the system tells.
pub fn processor_name() -> Option<String> {
    std::env::var("PROCESSOR_IDENTIFIER").ok()
}

/// Fills `bytes` from `offset` in `file`. Threads may do so at once, and the file's cursor may end up anywhere.
pub fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    let mut filled = 0;
    while filled < bytes.len() {
        match file.seek_read(&mut bytes[filled..], offset + filled as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => filled += count,
        }
    }
    Ok(())
}

/// For a regular file: its volume and its number there, its length, and when its contents and when anything about it last
/// changed, by [`file_clock`].
pub(super) fn file_facts(path: &Path) -> Option<([u128; 2], u64, [i128; 2])> {
    // Asking for no access gets in no other program's way.
    let file = File::options().access_mode(0).open(path).ok()?;
    let len = file.metadata().ok().filter(|file| file.is_file())?.len();
    // SAFETY: each class goes with its struct.
    let (id, times): (FILE_ID_INFO, FILE_BASIC_INFO) = unsafe { (ask(&file, FileIdInfo)?, ask(&file, FileBasicInfo)?) };
    let identity = [id.VolumeSerialNumber.into(), u128::from_le_bytes(id.FileId.Identifier)];
    // FAT does not record the second time.
    let times = [times.LastWriteTime, if times.ChangeTime == 0 { times.LastWriteTime } else { times.ChangeTime }];
    Some((identity, len, times.map(|time| i128::from(time) * TICK)))
}

/// # Safety
/// `T` is the struct that Windows fills for `class`.
unsafe fn ask<T: Default>(file: &File, class: FILE_INFO_BY_HANDLE_CLASS) -> Option<T> {
    let (mut answer, bytes) = (T::default(), size_of::<T>() as u32);
    // SAFETY: the file is open, and the buffer has the size that is given and the type that the class needs.
    check(unsafe { GetFileInformationByHandleEx(file.as_raw_handle(), class, (&raw mut answer).cast(), bytes) })
        .ok()?;
    Some(answer)
}

/// The time in nanoseconds on the clock that stamps files, which is coarser than that of `SystemTime`.
pub(super) fn file_clock() -> i128 {
    let mut now = FILETIME::default();
    // SAFETY: it writes only `now`.
    unsafe { GetSystemTimeAsFileTime(&mut now) };
    (i128::from(now.dwHighDateTime) << 32 | i128::from(now.dwLowDateTime)) * TICK
}

/// The room that a locked mapping has in the process's least working set. That bounds what may be locked, and starts at
/// only 200 KiB.
pub(super) struct Lock(isize);

impl Lock {
    pub(super) fn new(map: &MmapRaw) -> io::Result<Self> {
        let bytes = map.len().next_multiple_of(PAGE) as isize;
        let room = grow_working_set(bytes).map(|()| Self(bytes))?;
        // SAFETY: the range is mapped, and no byte changes.
        check(unsafe { VirtualLock(map.as_ptr().cast(), map.len()) }).map(|()| room)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = grow_working_set(-self.0);
    }
}

fn grow_working_set(bytes: isize) -> io::Result<()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let (_guard, mut least, mut most) = (crate::lock(&ONE_AT_A_TIME), 0, 0);
    // SAFETY: a process's handle to itself is always valid, and only the two numbers are written.
    unsafe {
        check(GetProcessWorkingSetSize(GetCurrentProcess(), &mut least, &mut most))?;
        let [least, most] = [least, most].map(|size| size.saturating_add_signed(bytes));
        check(SetProcessWorkingSetSize(GetCurrentProcess(), least, most))
    }
}

/// How many bytes this process may lock into RAM, if it has a limit.
pub fn lockable_memory() -> Option<usize> {
    None
}

/// Takes the pages of a file's read-only mapping out of the process's resident memory.
pub(super) fn release(map: &Mmap) {
    // SAFETY: no byte changes. For pages that are not locked the call does just this, and then reports an error.
    unsafe { VirtualUnlock(map.as_ptr().cast(), map.len()) };
}

/// Loads the library at `path`. A bare name is looked for beside the program and in the system's folder, but not in the
/// working folder.
///
/// # Safety
/// The library's initialisers must be safe to run.
pub unsafe fn load(path: &Path) -> Option<Library> {
    let beside_it = if path.is_absolute() { LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR } else { 0 };
    // SAFETY: by the contract above.
    unsafe { loader::Library::load_with_flags(path, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | beside_it) }.ok().map(Into::into)
}

/// The program itself, in which to look for functions that it has linked.
pub fn this_program() -> Option<Library> {
    loader::Library::this().ok().map(Into::into)
}

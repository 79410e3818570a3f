//! Mapped memory and mapped files. No size or offset here need be a multiple of the system's page, whatever that is.

use std::fs::File;
use std::io;

use memmap2::{Mmap, MmapOptions, MmapRaw};

use super::os;

/// Fresh pages from the kernel. They take no real memory until they are touched, and go straight back on drop.
pub struct Pages {
    map: MmapRaw,
    start: usize,
    /// Dropped after the mapping, which unlocks the pages.
    _lock: Option<os::Lock>,
}

impl Pages {
    /// Maps at least `bytes` bytes, which must not be zero.
    pub fn map(bytes: usize) -> io::Result<Self> {
        // Huge pages save most page faults and TLB misses, but only aligned ranges get them. The slack is never
        // touched, and the advice stops short of the last partial page, so no more than `bytes` becomes resident.
        #[cfg(target_os = "linux")]
        {
            const HUGE_PAGE: usize = 2 << 20;
            if bytes >= HUGE_PAGE {
                let map = anonymous(bytes.saturating_add(HUGE_PAGE))?;
                let start = map.as_ptr().align_offset(HUGE_PAGE);
                let _ = map.advise_range(memmap2::Advice::HugePage, start, bytes / HUGE_PAGE * HUGE_PAGE);
                return Ok(Self { map, start, _lock: None });
            }
        }
        Ok(Self { map: anonymous(bytes)?, start: 0, _lock: None })
    }

    /// Maps `bytes` bytes, which must not be zero, and locks them into RAM.
    pub fn locked(bytes: usize) -> io::Result<Self> {
        let map = anonymous(bytes)?;
        Ok(Self { _lock: Some(os::Lock::new(&map)?), map, start: 0 })
    }

    /// The address of the first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.start)
    }
}

fn anonymous(bytes: usize) -> io::Result<MmapRaw> {
    MmapOptions::new().len(bytes).map_anon().map(Into::into)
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
        os::release(&self.0);
    }

    /// The mapped bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn locked_pages_are_zeros_and_give_their_allowance_back() {
        const BYTES: usize = 30_000;
        // Together they are more than a process may usually lock.
        for _ in 0..300 {
            let pages = Pages::locked(BYTES).unwrap();
            // SAFETY: that many bytes are mapped, and nothing writes them.
            assert!(unsafe { std::slice::from_raw_parts(pages.as_ptr(), BYTES) } == [0; BYTES]);
        }
    }

    #[test]
    fn a_file_is_mapped_from_any_offset_and_reads_the_same_after_a_release() {
        let contents: Vec<u8> = (0..200_000u32).map(|index| (index % 251) as u8).collect();
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&contents).unwrap();
        // Around the sizes of pages, and the 64 KiB at which Windows starts a mapping.
        for start in [0, 64, 4 << 10, 20 << 10, 64 << 10, (68 << 10) + 64] {
            let part = MappedFile::part(&file, start as u64, 70_000).unwrap();
            assert!(part.bytes() == &contents[start..][..70_000] && part.bytes().as_ptr().addr().is_multiple_of(64));
            part.release();
            assert!(part.bytes() == &contents[start..][..70_000]);
        }
    }
}

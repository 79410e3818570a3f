//! Tells whether a file is still what it was, without reading it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

const SECOND: i128 = 1_000_000_000;
/// The longest tick of the clock that stamps files, with some slack.
const MAX_TICK_MS: i128 = 20;

/// A file's identity, its length, and the times of its last change in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileStamp {
    volume: u64,
    number: u64,
    len: u64,
    modified: i128,
    /// Unlike `modified`, a program cannot set this back.
    changed: i128,
}

impl FileStamp {
    /// The stamp of the regular file that `path` leads to.
    pub fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok().filter(|file| file.is_file())?;
        let (modified, changed) = (time(file.mtime(), file.mtime_nsec()), time(file.ctime(), file.ctime_nsec()));
        Some(Self { volume: file.dev(), number: file.ino(), len: file.len(), modified, changed })
    }

    /// Whether any change from now on gives the file another stamp. Two changes within one tick of the clock have the same
    /// time, so for a file that has only just been written this waits for the next tick.
    pub fn settle(&self) -> bool {
        #[cfg(target_os = "linux")]
        let clock = ClockId::RealtimeCoarse;
        #[cfg(not(target_os = "linux"))]
        let clock = ClockId::Realtime;
        let age = || {
            let now = clock_gettime(clock);
            time(now.tv_sec, now.tv_nsec) - self.changed
        };
        // Some file systems count in steps of up to two seconds, which is too long to wait.
        if self.changed % SECOND == 0 {
            return age().abs() > 2 * SECOND;
        }
        // A time further ahead is from another machine's clock.
        while (-MAX_TICK_MS * SECOND / 1000..=0).contains(&age()) {
            std::thread::sleep(Duration::from_micros(250));
        }
        true
    }
}

fn time(seconds: i64, nanoseconds: impl Into<i128>) -> i128 {
    i128::from(seconds) * SECOND + nanoseconds.into()
}

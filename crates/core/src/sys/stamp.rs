//! Tells whether a file is still what it was, without reading it.

use std::path::Path;
use std::time::Duration;

use super::os;

const SECOND: i128 = 1_000_000_000;
/// The longest tick of the clock that stamps files, with some slack.
const MAX_TICK_MS: i128 = 20;

/// A file's identity, its length, and the times of its last change in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileStamp {
    /// The volume, and the number of the file on it.
    identity: [u128; 2],
    len: u64,
    modified: i128,
    /// Unlike `modified`, copying a file's times does not set this back.
    changed: i128,
}

impl FileStamp {
    /// The stamp of the regular file that `path` leads to.
    pub fn of(path: &Path) -> Option<Self> {
        let (identity, len, [modified, changed]) = os::file_facts(path)?;
        Some(Self { identity, len, modified, changed })
    }

    /// Whether any change from now on gives the file another stamp. Two changes within one tick of the clock have the same
    /// time, so for a file that has only just been written this waits for the next tick.
    pub fn settle(&self) -> bool {
        let age = || os::file_clock() - self.changed;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_follows_the_file_and_not_its_name() {
        let folder = tempfile::tempdir().unwrap();
        let [path, link, twin] = ["file", "link", "twin"].map(|name| folder.path().join(name));
        [&path, &twin].iter().for_each(|path| std::fs::write(path, "one").unwrap());
        std::fs::hard_link(&path, &link).unwrap();
        let stamp = FileStamp::of(&path).unwrap();
        assert!(FileStamp::of(&link) == Some(stamp) && FileStamp::of(&twin).unwrap() != stamp);
        assert_eq!(FileStamp::of(folder.path()), None);

        let is_settled = stamp.settle();
        std::fs::write(&path, "two").unwrap();
        assert!(!is_settled || FileStamp::of(&path).unwrap() != stamp);
    }
}

//! How much memory the machine has, and how much of it the process can take.

use std::path::Path;

use super::{cgroups, os};

/// The machine's memory in bytes, where the system tells.
pub fn physical_memory() -> Option<usize> {
    os::memory().and_then(|[total, _]| total.try_into().ok())
}

/// How much more memory the process can take before it is swapped, throttled or killed, where the system tells: the least of
/// the machine's available memory and, on Linux, the room in each cgroup that the process is in.
pub fn available_memory() -> Option<usize> {
    let in_groups = cfg!(target_os = "linux").then(|| cgroups::room(Path::new("/"))).flatten();
    let least = os::memory().map(|[_, available]| available).into_iter().chain(in_groups).min();
    least.map(|bytes| bytes.try_into().unwrap_or(usize::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn some_of_the_memory_is_available() {
        assert!((1 << 20..physical_memory().unwrap()).contains(&available_memory().unwrap()));
    }
}

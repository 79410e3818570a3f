//! How much more memory Linux's cgroups let the process take before it is throttled or killed.
//!
//! The crates that report this take a cgroup's page cache for memory in use, so a container that has read its model would
//! seem full.

use std::path::{Path, PathBuf};

/// The least room in any cgroup that the process is in and that has a limit, by the files under `root`.
pub(super) fn room(root: &Path) -> Option<u64> {
    VERSIONS.iter().filter_map(|version| version.least_room(root)).min()
}

/// The names that one version of cgroups uses.
struct Version {
    file_system: &'static str,
    /// The controller that marks the hierarchy. Version 2 has only one, and leaves this empty.
    controller: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The keys in `memory.stat` of what the kernel frees before it gives up.
    reclaimable: &'static [&'static str],
}

const VERSIONS: [Version; 2] = [
    Version {
        file_system: "cgroup2",
        controller: "",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    },
    Version {
        file_system: "cgroup",
        controller: "memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        reclaimable: &["total_active_file", "total_inactive_file"],
    },
];

impl Version {
    /// The least room in the process's group and in those above it.
    fn least_room(&self, root: &Path) -> Option<u64> {
        let (groups, mounts) = (read(root, "proc/self/cgroup"), read(root, "proc/self/mountinfo"));
        let group = groups.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == self.controller).then_some(Path::new(group))
        })?;
        let room_in_mount = |(top, folder): (PathBuf, PathBuf)| {
            let folder = root.join(folder.strip_prefix("/").ok()?);
            group.strip_prefix(top).ok()?.ancestors().filter_map(|group| self.room(&folder.join(group))).min()
        };
        mounts.lines().filter_map(|line| self.mount(line)).filter_map(room_in_mount).min()
    }

    /// If a line of `mountinfo` is of this hierarchy, the group that is mounted and where. A container sees only its own.
    fn mount(&self, line: &str) -> Option<(PathBuf, PathBuf)> {
        let (place, kind) = line.split_once(" - ")?;
        let has_controller = self.controller.is_empty() || kind.split([' ', ',']).any(|name| name == self.controller);
        let mut paths = place.split(' ').skip(3).map(|path| path.replace(r"\040", " ").replace(r"\134", r"\").into());
        (kind.split(' ').next() == Some(self.file_system) && has_controller).then_some((paths.next()?, paths.next()?))
    }

    /// The room in one group, if it has a limit.
    fn room(&self, group: &Path) -> Option<u64> {
        let (number, stat) = (|name: &str| read(group, name).trim().parse::<u64>().ok(), read(group, "memory.stat"));
        // Version 1 also tells the limit of groups that are above the mount.
        let inherited = field(&stat, "hierarchical_memory_limit");
        let limit = self.limits.iter().filter_map(|name| number(name)).chain(inherited).min()?;
        let reclaimable = self.reclaimable.iter().filter_map(|key| field(&stat, key));
        Some(limit.saturating_sub(reclaimable.fold(number(self.usage).unwrap_or(0), u64::saturating_sub)))
    }
}

/// The text of a file, which is empty if there is none.
fn read(folder: &Path, name: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(folder.join(name)).unwrap_or_default()).into_owned()
}

/// The number after `key`, on the line that starts with that word.
fn field(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| if words.next()? == key { words.next()?.parse().ok() } else { None })
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    const UNIFIED: (&str, &str) = ("proc/self/mountinfo", "30 23 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw\n");

    fn available(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        room(root.path())
    }

    #[test]
    fn only_a_group_with_a_limit_counts() {
        assert_eq!(available(&[]), None);
        for (limit, room) in [("max\n", None), ("99999\n", Some(99999))] {
            assert_eq!(available(&[UNIFIED, ("proc/self/cgroup", "0::/\n"), ("cg/memory.max", limit)]), room);
        }
    }

    #[test]
    fn the_fullest_of_nested_groups_decides() {
        let mut files = vec![
            UNIFIED,
            ("proc/self/cgroup", "0::/pod/a:b/task\n"),
            ("cg/pod/memory.max", "5000\n"),
            ("cg/pod/memory.current", "4500\n"),
            ("cg/pod/memory.stat", "file 1500\nshmem 500\ninactive_file 700\nactive_file 300\nslab_reclaimable 20\n"),
            ("cg/pod/a:b/memory.max", "3000\n"),
            ("cg/pod/a:b/memory.current", "100\n"),
            ("cg/pod/a:b/task/memory.max", "max\n"),
            ("cg/pod/other/memory.max", "1\n"),
        ];
        assert_eq!(available(&files), Some(1520));
        files.push(("cg/pod/a:b/memory.high", "900\n"));
        assert_eq!(available(&files), Some(800));
        files.push(("cg/pod/a:b/memory.current", "901\n"));
        assert_eq!(available(&files), Some(0));
    }

    #[test]
    fn a_container_of_version_1_sees_its_group_as_the_top() {
        let mounts = "1 0 0:1 /docker/x /cg/cpu ro - cgroup cgroup rw,cpu\n\
                      2 0 0:2 /docker/x /cg/my\\040memory ro master:7 - cgroup cgroup rw,memory\n";
        let mut files = vec![
            ("proc/self/mountinfo", mounts),
            ("proc/self/cgroup", "5:cpu:/docker/x\n4:memory:/docker/x\n0::/\n"),
            ("cg/cpu/memory.limit_in_bytes", "1\n"),
            ("cg/my memory/memory.limit_in_bytes", "4000\n"),
            ("cg/my memory/memory.usage_in_bytes", "3000\n"),
            ("cg/my memory/memory.stat", "inactive_file 1\ntotal_inactive_file 600\ntotal_active_file 400\n"),
        ];
        assert_eq!(available(&files), Some(2000));
        files.push(("cg/my memory/memory.stat", "hierarchical_memory_limit 3500\n"));
        assert_eq!(available(&files), Some(500));
    }
}

//! The memory limits that containers, systemd and SLURM set on Linux. A process that passes one is
//! killed.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// The names that one version of cgroups uses.
struct Version {
    mount: &'static str,
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` that count the page cache.
    cache: [&'static str; 2],
}

const VERSIONS: [Version; 2] = [
    Version {
        mount: "sys/fs/cgroup",
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
    Version {
        mount: "sys/fs/cgroup/memory",
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
];

pub(super) struct ControlGroup {
    pub limit: usize,
    folder: PathBuf,
    version: &'static Version,
}

fn number(file: PathBuf) -> Option<usize> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

impl ControlGroup {
    /// Those with a limit, among this process's group and all above it.
    pub fn limiting(root: &Path) -> Vec<ControlGroup> {
        let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        let mut groups = Vec::new();
        for version in &VERSIONS {
            let own = memberships.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
                let is_named = controllers.split(',').any(|one| one == version.controller);
                is_named.then_some(path)
            });
            // In a container the path may be the host's, and then only the top exists.
            for path in Path::new(own.unwrap_or_default()).ancestors() {
                let folder = root.join(version.mount).join(path);
                if let Some(limit) = number(folder.join(version.limit)) {
                    groups.push(ControlGroup {
                        limit,
                        folder,
                        version,
                    });
                }
            }
        }
        groups
    }

    /// What all its processes may still take, given that the page cache makes way.
    pub fn room(&self) -> Option<usize> {
        let usage = number(self.folder.join(self.version.usage))?;
        let statistics = fs::read_to_string(self.folder.join("memory.stat")).ok()?;
        let figures = statistics.lines().filter_map(|line| line.split_once(' '));
        let cache = figures.filter(|(name, _)| self.version.cache.contains(name));
        let cache: usize = cache
            .filter_map(|(_, bytes)| bytes.parse::<usize>().ok())
            .sum();
        Some(self.limit.saturating_sub(usage.saturating_sub(cache)))
    }
}

#[cfg(test)]
mod tests {
    use std::panic::Location;

    use super::*;
    use crate::{
        error::ErrorKind,
        memory::{HostDriver, Place, Pool},
    };

    /// A file tree of `path=text` entries.
    fn tree(memberships: &str, files: &[&str]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        let files = files.iter().map(|file| file.split_once('=').unwrap());
        let files = files.map(|(path, text)| (root.path().join("sys/fs/cgroup").join(path), text));
        for (path, text) in files.chain([(root.path().join("proc/self/cgroup"), memberships)]) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        root
    }

    /// Each limiting group's limit and room.
    fn found(memberships: &str, files: &[&str]) -> Vec<(usize, Option<usize>)> {
        let root = tree(memberships, files);
        let groups = ControlGroup::limiting(root.path());
        Vec::from_iter(groups.iter().map(|group| (group.limit, group.room())))
    }

    #[test]
    fn memory_past_a_jobs_limit_is_an_error() {
        let files = [
            "job/memory.max=268435456",
            "job/memory.current=0",
            "job/memory.stat=anon 0",
        ];
        let root = tree("0::/job/step", &files);
        let driver = HostDriver::within(ControlGroup::limiting(root.path()));
        let pool = Pool::device(Place::Cpu, Box::new(driver), None).unwrap();
        let allocate = |bytes| pool.allocate(bytes, Location::caller()).map(drop);
        allocate(64 << 20).unwrap();
        assert_eq!(
            allocate(300 << 20).unwrap_err().kind(),
            ErrorKind::OutOfMemory
        );
    }

    #[test]
    fn a_limit_above_the_process_counts() {
        let files = [
            "slurm/job_7/step_0/memory.max=max",
            "slurm/job_7/memory.max=1000",
            "slurm/job_7/memory.current=900",
            "slurm/job_7/memory.stat=anon 400\nactive_file 200\ninactive_file 300",
            "slurm/job_8/memory.max=10",
        ];
        assert_eq!(found("0::/slurm/job_7/step_0", &files), [(1000, Some(600))]);
    }

    #[test]
    fn version_1_and_containers_count() {
        let files = [
            "memory/slurm/job_7/memory.limit_in_bytes=1000",
            "memory/memory.limit_in_bytes=2000",
        ];
        let memberships = "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7";
        assert_eq!(found(memberships, &files), [(1000, None), (2000, None)]);
        assert_eq!(found("4:memory:/docker/1f", &files), [(2000, None)]);
    }
}

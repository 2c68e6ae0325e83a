//! How much host memory this process can take before the kernel would kill something.

use std::fs::read_to_string;
use std::path::Path;

/// The memory that is free or reclaimable, within the limit of every cgroup above this process.
pub fn available() -> u64 {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> u64 {
    let text = |path: &Path| read_to_string(root.join(path)).unwrap_or_default();
    let ram = field(&text("proc/meminfo".as_ref()), "MemAvailable:").map(|kib| kib << 10);
    let mut room = ram.unwrap_or(u64::MAX);
    for line in text("proc/self/cgroup".as_ref()).lines() {
        let (mount, limit, used) = match line.split(':').nth(1) {
            Some("") => ("sys/fs/cgroup", "memory.max", ["anon", "shmem"]),
            Some("memory") => {
                ("sys/fs/cgroup/memory", "memory.limit_in_bytes", ["total_rss", "total_shmem"])
            }
            _ => continue,
        };
        let group = line.splitn(3, ':').nth(2).unwrap_or("").trim_start_matches('/');
        for folder in Path::new(group).ancestors().map(|group| Path::new(mount).join(group)) {
            if let Ok(limit) = text(&folder.join(limit)).trim().parse::<u64>() {
                let stat = text(&folder.join("memory.stat"));
                let used: u64 = used.iter().filter_map(|name| field(&stat, name)).sum();
                room = room.min(limit.saturating_sub(used));
            }
        }
    }
    room
}

/// The number after `name` on the line that starts with it.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|word| *word == name).and(words.next()?.parse().ok())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in
            [("proc/meminfo", "MemTotal: 9 kB\nMemAvailable: 8 kB\n")].iter().chain(files)
        {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        available_under(root.path())
    }

    #[test]
    fn the_tightest_of_ram_and_every_enclosing_cgroup_counts() {
        assert_eq!(available_with(&[]), 8192);
        let version_2 = [
            ("proc/self/cgroup", "0::/jobs/one\n"),
            ("sys/fs/cgroup/jobs/one/memory.max", "max\n"),
            ("sys/fs/cgroup/jobs/memory.max", "5000\n"),
            ("sys/fs/cgroup/jobs/memory.stat", "anon 700\nfile 4000\nshmem 300\n"),
        ];
        assert_eq!(available_with(&version_2), 4000);
        let version_1 = [
            ("proc/self/cgroup", "5:cpu:/a\n4:memory:/a\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "total_rss 1000\n"),
        ];
        assert_eq!(available_with(&version_1), 2000);
    }
}

//! How much host memory this process can take before the kernel would refuse, or kill something.

use std::fs::read_to_string;
use std::path::Path;

use crate::{Error, ErrorKind, Result, format_size};

/// The memory that is free or reclaimable, within the limit of every cgroup above this process.
pub fn available() -> u64 {
    available_under(Path::new("/"))
}

/// The machine's memory, or the tightest limit of a cgroup above this process.
pub fn total() -> Option<u64> {
    total_under(Path::new("/"))
}

fn available_under(root: &Path) -> u64 {
    let rooms = groups(root).into_iter().map(|(limit, used)| limit.saturating_sub(used));
    rooms.chain(ram(root, "MemAvailable:")).min().unwrap_or(u64::MAX)
}

fn total_under(root: &Path) -> Option<u64> {
    groups(root).into_iter().map(|(limit, _)| limit).chain(ram(root, "MemTotal:")).min()
}

fn ram(root: &Path, name: &str) -> Option<u64> {
    field(&read_to_string(root.join("proc/meminfo")).ok()?, name).map(|kib| kib << 10)
}

/// The limit of each enclosing cgroup that has one, and how much of it cannot be reclaimed.
fn groups(root: &Path) -> Vec<(u64, u64)> {
    let text = |path: &Path| read_to_string(root.join(path)).unwrap_or_default();
    let mut groups = Vec::new();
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
                groups.push((limit, used.iter().filter_map(|name| field(&stat, name)).sum()));
            }
        }
    }
    groups
}

/// The size of a reservation that buffers share: the usual one, unless its window on each device and
/// its two on the host would then take more than an eighth of `ulimit -v`.
pub fn arena_bytes(usual: u64, devices: usize) -> u64 {
    let share = ulimit(libc::RLIMIT_AS as _).map_or(usual, |all| all / 8 / (devices as u64 + 2));
    1 << share.clamp(1, usual).ilog2()
}

fn ulimit(resource: libc::c_int) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is a valid place for the result.
    unsafe { libc::getrlimit(resource as _, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

/// For the end of a message about memory or addresses that were refused: each `ulimit` on them.
pub fn limits_in_force() -> String {
    let limits = [
        ("addresses", 'v', ulimit(libc::RLIMIT_AS as _)),
        ("data", 'd', ulimit(libc::RLIMIT_DATA as _)),
    ];
    let name = |(what, flag, bytes): (_, _, Option<u64>)| {
        Some(format!("; `ulimit -{flag}` allows {} of {what}", format_size(bytes?)))
    };
    limits.into_iter().filter_map(name).collect()
}

/// The error for memory that the system did not give.
pub fn refused(bytes: u64, purpose: &str) -> Error {
    let message =
        format!("cannot allocate {} for {purpose}{}", format_size(bytes), limits_in_force());
    Error::new(ErrorKind::OutOfHostMemory, message)
}

/// An empty vector with room for `len` items, or an error where the allocator would end the process.
pub fn vec_for<T>(len: usize, purpose: &str) -> Result<Vec<T>> {
    let (mut items, bytes) = (Vec::new(), len.saturating_mul(size_of::<T>()));
    items.try_reserve_exact(len).map(|()| items).map_err(|_| refused(bytes as u64, purpose))
}

/// Whether `ulimit -v` or `-d` is set.
pub(crate) fn is_limited() -> bool {
    ulimit(libc::RLIMIT_AS as _).or_else(|| ulimit(libc::RLIMIT_DATA as _)).is_some()
}

/// Fails if `ulimit` leaves the process less than `bytes`, for allocations that cannot fail. A trial
/// allocation would not do: while it lasted, another thread's could end the process.
pub(crate) fn check_room(bytes: u64, purpose: &str) -> Result<()> {
    let sizes = read_to_string("/proc/self/statm").unwrap_or_default();
    // SAFETY: `sysconf` only reads a setting.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    let room = |(resource, column): (libc::c_int, usize)| {
        let pages: u64 = sizes.split(' ').nth(column)?.parse().ok()?;
        Some(ulimit(resource)?.saturating_sub(pages * page))
    };
    let limits = [(libc::RLIMIT_AS as _, 0), (libc::RLIMIT_DATA as _, 5)];
    match limits.into_iter().filter_map(room).any(|room| room < bytes) {
        true => Err(refused(bytes, purpose)),
        false => Ok(()),
    }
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

    fn memory_with(files: &[(&str, &str)]) -> (u64, Option<u64>) {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in
            [("proc/meminfo", "MemTotal: 9 kB\nMemAvailable: 8 kB\n")].iter().chain(files)
        {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        (available_under(root.path()), total_under(root.path()))
    }

    #[test]
    fn the_tightest_of_ram_and_every_enclosing_cgroup_counts() {
        assert_eq!(memory_with(&[]), (8192, Some(9216)));
        let version_2 = [
            ("proc/self/cgroup", "0::/jobs/one\n"),
            ("sys/fs/cgroup/jobs/one/memory.max", "max\n"),
            ("sys/fs/cgroup/jobs/memory.max", "5000\n"),
            ("sys/fs/cgroup/jobs/memory.stat", "anon 700\nfile 4000\nshmem 300\n"),
        ];
        assert_eq!(memory_with(&version_2), (4000, Some(5000)));
        let version_1 = [
            ("proc/self/cgroup", "5:cpu:/a\n4:memory:/a\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "total_rss 1000\n"),
        ];
        assert_eq!(memory_with(&version_1), (2000, Some(3000)));
    }
}

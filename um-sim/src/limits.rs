//! What this machine allows: its page size, its memory and its number of mappings.

use std::sync::OnceLock;

use um_core::host;

const DEFAULT_BUDGET: u64 = 1 << 30;
const USUAL_MAP_COUNT: u64 = 65_530;

fn read_number(path: &str) -> Option<u64> {
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

fn sysconf(name: libc::c_int) -> Option<u64> {
    // SAFETY: `sysconf` only reads a setting.
    u64::try_from(unsafe { libc::sysconf(name) }).ok()
}

pub(crate) fn os_page() -> usize {
    sysconf(libc::_SC_PAGESIZE).unwrap_or(4096) as usize
}

/// The value of `vm.max_map_count`.
pub(crate) fn map_count() -> u64 {
    static COUNT: OnceLock<u64> = OnceLock::new();
    *COUNT.get_or_init(|| read_number("/proc/sys/vm/max_map_count").unwrap_or(USUAL_MAP_COUNT))
}

/// How many mappings all simulators together may hold. The rest is the program's: at the limit it
/// could not even start a thread.
pub(crate) fn mappings() -> usize {
    (map_count() / 4 * 3) as usize
}

/// A frame between two holes costs two mappings, so this many take half of the process's.
pub(crate) fn frames() -> u64 {
    map_count().div_ceil(64) * 16
}

/// A fixed figure, so that runs agree between machines, unless the devices would then take more
/// than a quarter of the memory.
pub(crate) fn default_budget(devices: usize) -> u64 {
    let share = host::total().map_or(DEFAULT_BUDGET, |bytes| bytes / 4 / devices as u64);
    1 << share.clamp(1, DEFAULT_BUDGET).ilog2()
}

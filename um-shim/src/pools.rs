//! The pools of stream-ordered allocation. um serves the plain ones, and keeps their statistics.

use rustc_hash::FxHashMap;

use crate::abi::Handle;
use crate::driver::ask;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub bytes: u64,
    /// The most that was reserved, and that was used. Each can be reset.
    pub high: [u64; 2],
}

#[derive(Default)]
pub struct Pools {
    /// The device of each pool that the program made of ordinary device memory.
    pub plain: FxHashMap<Handle, i32>,
    pub usage: FxHashMap<Handle, Usage>,
}

impl Pools {
    /// Whether the pool is ordinary memory of this device.
    pub fn is_plain(&self, pool: Handle, device: i32) -> bool {
        self.plain.get(&pool) == Some(&device)
            || ask!(|out| cuDeviceGetDefaultMemPool(out, device)) == Ok(pool)
    }

    pub fn forget(&mut self, pool: Handle) {
        self.plain.remove(&pool);
        self.usage.remove(&pool);
    }

    pub fn allocated(&mut self, pool: Handle, bytes: u64) {
        let usage = self.usage.entry(pool).or_default();
        usage.bytes += bytes;
        usage.high = usage.high.map(|high| high.max(usage.bytes));
    }

    /// A pool that was destroyed has no usage, though its handle may come again.
    pub fn freed(&mut self, pool: Handle, bytes: u64) {
        self.usage.entry(pool).and_modify(|usage| usage.bytes = usage.bytes.saturating_sub(bytes));
    }
}

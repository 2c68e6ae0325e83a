//! A limit on bytes that several owners draw from.

use std::sync::Weak;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The keeper of a wider limit.
pub trait Lender: Send + Sync {
    /// Makes room for `bytes`, or returns false. It may wait.
    fn lend(&self, bytes: u64) -> bool;
}

/// A byte count that never passes its limit.
#[derive(Debug)]
pub struct Quota {
    limit: u64,
    used: AtomicU64,
    lender: Option<Weak<dyn Lender>>,
    /// Given back, and still on loan.
    returned: AtomicU64,
}

impl Quota {
    /// A quota with nothing used.
    pub fn new(limit: u64) -> Self {
        Self { limit, used: AtomicU64::new(0), lender: None, returned: AtomicU64::new(0) }
    }

    /// One whose bytes are also borrowed from `lender`.
    pub(crate) fn within(limit: u64, lender: Weak<dyn Lender>) -> Self {
        Self { lender: Some(lender), ..Self::new(limit) }
    }

    /// Takes `bytes`, or returns false and takes nothing.
    #[must_use]
    pub fn take(&self, bytes: u64) -> bool {
        if !self.add(bytes) {
            return false;
        }
        let lender = self.lender.as_ref().and_then(Weak::upgrade);
        let lent = lender.is_none_or(|lender| lender.lend(bytes));
        if !lent {
            self.remove(bytes);
        }
        lent
    }

    /// Returns bytes taken earlier.
    pub fn give_back(&self, bytes: u64) {
        self.remove(bytes);
        self.returned.fetch_add(bytes, Relaxed);
    }

    /// Like `take`, for bytes that the lender counts already.
    pub(crate) fn add(&self, bytes: u64) -> bool {
        let within = |used: u64| used.checked_add(bytes).filter(|sum| *sum <= self.limit);
        self.used.fetch_update(Relaxed, Relaxed, within).is_ok()
    }

    /// Undoes `add`.
    pub(crate) fn remove(&self, bytes: u64) {
        self.used.fetch_sub(bytes, Relaxed);
    }

    /// The bytes that the lender can have back.
    pub(crate) fn take_returned(&self) -> u64 {
        if self.returned.load(Relaxed) == 0 { 0 } else { self.returned.swap(0, Relaxed) }
    }

    /// The bytes taken.
    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// The limit.
    pub fn limit(&self) -> u64 {
        self.limit
    }
}

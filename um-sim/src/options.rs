//! The simulator's own settings.

use crate::keys::Keys;

/// How the simulator is set up. The budget, page size and policy are the manager's settings.
#[derive(Clone, Debug)]
pub struct SimOptions {
    pub(crate) devices: usize,
    pub(crate) protection_keys: bool,
    pub(crate) sample_hits: u32,
    pub(crate) decode_faults: bool,
}

impl Default for SimOptions {
    fn default() -> Self {
        Self { devices: 1, protection_keys: true, sample_hits: 0, decode_faults: true }
    }
}

impl SimOptions {
    /// How many devices to simulate, from 1 (the default) to 14. `um::Builder` sets it.
    #[doc(hidden)]
    #[must_use]
    pub fn devices(mut self, count: usize) -> Self {
        self.devices = count;
        self
    }

    /// Whether to use the CPU's memory protection keys where it has them (the default), for up to
    /// two devices. Without keys, data is just as safe, but a raw access may go uncounted while
    /// host code overlaps a kernel.
    #[must_use]
    pub fn protection_keys(mut self, on: bool) -> Self {
        self.protection_keys = on;
        self
    }

    /// Lets the policy see raw-pointer hits: after every `faults` faults, the next access to each
    /// page is reported to it. With 0, the default, it sees misses only.
    #[must_use]
    pub fn sample_hits(mut self, faults: u32) -> Self {
        self.sample_hits = faults;
        self
    }

    /// Tells reads from writes as on CPUs other than x86-64, so that tests can cover that path.
    #[doc(hidden)]
    #[must_use]
    pub fn portable_faults(mut self) -> Self {
        self.decode_faults = false;
        self
    }

    /// Whether a simulator with these options gets protection keys on this machine.
    pub fn uses_protection_keys(&self) -> bool {
        self.keys().is_some()
    }

    pub(crate) fn keys(&self) -> Option<&'static Keys> {
        (self.protection_keys && self.devices <= Keys::DEVICES).then(Keys::allocate).flatten()
    }
}

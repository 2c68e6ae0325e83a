//! Finding a lease from the address of a tensor that was made from it.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::detached;
use crate::lease::Held;

static EXPORTS: Mutex<Vec<(usize, Weak<Held>)>> = Mutex::new(Vec::new());

pub(crate) fn note(address: usize, lease: &Arc<Held>) {
    let mut exports = EXPORTS.lock();
    exports.retain(|(_, lease)| lease.strong_count() > 0);
    exports.push((address, Arc::downgrade(lease)));
}

/// Makes every open lease that was exported at `address` end after the work of a lasting stream.
#[pyfunction]
pub(crate) fn record_stream(py: Python<'_>, address: usize, handle: u64) -> PyResult<()> {
    detached(py, || {
        // Collected first, since a lease that ends here may wait for the device.
        let at_address =
            |(at, lease): &(usize, Weak<Held>)| (*at == address).then(|| lease.clone());
        let leases: Vec<_> = EXPORTS.lock().iter().filter_map(at_address).collect();
        leases.iter().filter_map(Weak::upgrade).try_for_each(|lease| lease.outlast(handle))
    })
}

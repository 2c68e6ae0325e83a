//! Launching kernels: closures that get their leases as slices.

use um_core::backend::Stream;
use um_core::{Error, Result};

use crate::stream::SimStream;

/// Queues `kernel` on a simulator stream.
pub fn launch(stream: &Stream, (): (), kernel: impl FnOnce(()) + Send + 'static) -> Result<()> {
    let queue = stream.downcast::<SimStream>();
    let queue = queue.ok_or_else(|| Error::invalid("closures run on the `sim` back end only"))?;
    queue.launch(move || kernel(()))
}

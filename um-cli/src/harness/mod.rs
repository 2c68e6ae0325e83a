//! What every workload stands on: the flags, a manager made from them, paged data, timed passes and
//! the report.

pub mod flags;
mod paged;
mod report;
mod session;

use std::ops::Range;

pub use paged::{Paged, Reach, check_fits};
pub use report::{Outcome, Report};
pub use session::{Origin, Session};
use um::{Error, ErrorKind, Result};

/// Fails unless the sum that kernels found is the one that the host worked out.
pub fn check_total(total: u64, expected: u64) -> Result<()> {
    if total != expected {
        let message = format!("wrong result: the sum is {total}, and should be {expected}");
        return Err(Error::new(ErrorKind::Kernel, message));
    }
    Ok(())
}

/// A computation made of passes over one range of bytes, which it takes a piece at a time, wherever
/// that piece is. `um run` feeds it from managed buffers, and `um bench` from its baselines too.
pub trait Job {
    /// Pieces must start and end at multiples of this many bytes.
    fn row_bytes(&self) -> usize;

    /// Whether it writes the data.
    fn writes(&self) -> bool {
        false
    }

    /// Starts a pass, whose pieces follow in order.
    fn begin(&mut self) -> Result<()> {
        Ok(())
    }

    /// Queues the work for one piece of the data.
    ///
    /// # Safety
    ///
    /// `address` must hold that piece, aligned to 16 bytes if the rows are, and for this job's use
    /// alone if it writes, until the work has ended on the job's device.
    unsafe fn launch(&mut self, address: u64, piece: Range<usize>) -> Result<()>;
}

//! Copies to the host, which make way for remaps.
//!
//! The driver writes page tables with the engine that copies to the host. A stream with more copies
//! ready keeps that engine for a millisecond at a time, and each remap then takes as long. So while
//! remaps are frequent, a copy goes in pieces on two streams in turn. Each piece waits for the one
//! before, and a stream that waits gives the engine up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cudarc::driver::sys::CUstream;
use um_core::Result;
use um_core::backend::Fence;

use crate::context::Context;
use crate::driver::cu;
use crate::stream::Lane;

/// A remap waits for one piece. Each costs the link a pause, and the host three calls.
const PIECE_BYTES: u64 = 4 << 20;

/// Bytes to copy between two addresses that the driver knows.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    pub to: u64,
    pub from: u64,
    pub bytes: u64,
}

impl Stretch {
    /// # Safety
    ///
    /// Both ends are mapped, and the stream has waited for their earlier users.
    pub unsafe fn queue(self, stream: CUstream) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cu!(cuMemcpyAsync(self.to, self.from, self.bytes as usize, stream)) }
    }

    fn pieces(self) -> impl Iterator<Item = Self> {
        (0..self.bytes).step_by(PIECE_BYTES as usize).map(move |at| Self {
            to: self.to + at,
            from: self.from + at,
            bytes: PIECE_BYTES.min(self.bytes - at),
        })
    }
}

pub(super) struct Outward {
    /// Every copy ends on this one.
    pub lane: Arc<Lane>,
    pub second: Arc<Lane>,
    /// Whether the second has a piece that the first does not wait for, as after a failure.
    apart: AtomicBool,
}

impl Outward {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self { lane: Lane::new(context)?, second: Lane::new(context)?, apart: false.into() })
    }

    /// Queues copies after some fences, making way for remaps if it `yields`.
    ///
    /// # Safety
    ///
    /// Both ends of each are mapped, and `after` has their earlier users.
    pub unsafe fn copy(
        &self,
        copies: &[Stretch],
        yields: bool,
        after: &[Fence],
    ) -> Result<Option<Fence>> {
        self.lane.run(after, |stream| {
            self.join()?;
            if !yields {
                // SAFETY: passed on from the caller.
                return copies.iter().try_for_each(|copy| unsafe { copy.queue(stream) });
            }
            for (index, piece) in copies.iter().flat_map(|copy| copy.pieces()).enumerate() {
                // SAFETY: likewise, and the second stream follows the first.
                unsafe {
                    if index % 2 == 1 {
                        piece.queue(stream)?;
                        continue;
                    }
                    self.second.follow_lane(&self.lane)?;
                    self.apart.store(true, Relaxed);
                    piece.queue(self.second.raw())?;
                }
                self.join()?;
            }
            Ok(())
        })
    }

    fn join(&self) -> Result<()> {
        if self.apart.load(Relaxed) {
            self.lane.follow_lane(&self.second)?;
            self.apart.store(false, Relaxed);
        }
        Ok(())
    }
}

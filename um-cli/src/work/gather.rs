//! Summing the words of picked rows.

use std::ops::Range;

use um::Result;

use super::Job;
use crate::device::{Device, Scratch};
use crate::kernel;

pub struct Gather {
    device: Device,
    picks: Scratch<u64>,
    pick_count: usize,
    total: Scratch<u64>,
}

impl Gather {
    pub const ROW_BYTES: u64 = kernel::Gather::ROW_BYTES;

    /// It can hold `capacity` picks at a time.
    pub fn new(device: &Device, capacity: usize) -> Result<Self> {
        let (picks, total) = (Scratch::new(device, capacity)?, Scratch::from_slice(device, &[0])?);
        Ok(Self { device: device.clone(), picks, pick_count: 0, total })
    }

    /// Sets the rows that later passes read.
    pub fn pick(&mut self, rows: &[u64]) -> Result<()> {
        self.picks.write(rows)?;
        self.pick_count = rows.len();
        Ok(())
    }

    /// Waits for the sum over all passes, modulo 2^64.
    pub fn total(&self) -> Result<u64> {
        Ok(self.total.read()?[0])
    }
}

impl Job for Gather {
    fn row_bytes(&self) -> usize {
        Self::ROW_BYTES as usize
    }

    unsafe fn launch(&mut self, rows: u64, piece: Range<usize>) -> Result<()> {
        let kernel = kernel::Gather {
            rows,
            first: piece.start as u64 / Self::ROW_BYTES,
            count: piece.len() as u64 / Self::ROW_BYTES,
            picks: self.picks.address(),
            pick_count: self.pick_count as u64,
            total: self.total.address(),
        };
        // SAFETY: the caller vouches for the rows, and our scratch outlives the stream's work.
        unsafe { self.device.launch(kernel) }
    }
}

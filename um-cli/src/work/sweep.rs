//! Summing every word, and perhaps adding to each.

use std::ops::Range;

use um::Result;

use super::Job;
use crate::device::{Device, Scratch};
use crate::kernel;

pub struct Sweep {
    device: Device,
    add: u32,
    total: Scratch<u64>,
}

impl Sweep {
    /// Each pass adds `add` to every word after summing it. With 0 it only reads.
    pub fn new(device: &Device, add: u32) -> Result<Self> {
        Ok(Self { device: device.clone(), add, total: Scratch::from_slice(device, &[0])? })
    }

    /// Waits for the sum over all passes, modulo 2^64.
    pub fn total(&self) -> Result<u64> {
        Ok(self.total.read()?[0])
    }
}

impl Job for Sweep {
    fn row_bytes(&self) -> usize {
        4
    }

    fn writes(&self) -> bool {
        self.add != 0
    }

    unsafe fn launch(&mut self, words: u64, piece: Range<usize>) -> Result<()> {
        let (count, add, total) = (piece.len() as u64 / 4, self.add.into(), self.total.address());
        // SAFETY: the caller vouches for the words, and `total` outlives the stream's work.
        unsafe { self.device.launch(kernel::Sweep { words, count, add, total }) }
    }
}

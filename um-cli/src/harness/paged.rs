//! Data in a managed buffer, and the ways that a job's kernels reach it.

use std::ops::Range;

use indicatif::ProgressBar;
use um::{Advice, Error, ErrorKind, Location, ManagedBuffer, Manager, Result, format_size};

use super::Job;
use crate::device::Device;
use crate::workloads::generate;

/// How a pass reaches the data.
#[derive(Clone, Copy)]
pub enum Reach {
    /// A lease for each chunk, of this size or the library's choice.
    Chunks(Option<u64>),
    /// One lease of it all, however large.
    Whole,
    /// The raw unified address, with no lease.
    Faults,
}

impl Reach {
    /// The same means, for a kernel that needs all the data at once.
    pub fn whole(self) -> Self {
        if let Self::Chunks(_) = self { Self::Whole } else { self }
    }
}

/// Refuses at once what would fail only after filling the host's memory.
pub fn check_fits(manager: &Manager, what: &str, bytes: u64) -> Result<()> {
    let limit = manager.host_limit();
    if bytes > limit {
        let (bytes, limit) = (format_size(bytes), format_size(limit));
        let message =
            format!("{what} would need {bytes} of host memory; this machine can give {limit}");
        return Err(Error::new(ErrorKind::OutOfHostMemory, message));
    }
    Ok(())
}

pub struct Paged {
    pub buffer: ManagedBuffer<u8>,
    device: Device,
    pub reach: Reach,
}

impl Paged {
    pub fn new(buffer: ManagedBuffer<u8>, device: &Device, reach: Reach) -> Self {
        Self { buffer, device: device.clone(), reach }
    }

    /// How much of it the host should view at a time: whole pages, and a small part of its limit.
    pub fn view_bytes(&self) -> usize {
        let manager = self.buffer.manager();
        (manager.host_limit() / 8).clamp(1, 512 << 20).next_multiple_of(manager.page_size())
            as usize
    }

    /// Sets each 32-bit word from the host, and returns their sum.
    pub fn fill(
        &mut self,
        word: &(impl Fn(u64) -> u32 + Sync),
        progress: &ProgressBar,
    ) -> Result<u64> {
        let (bytes, piece, mut sum) = (self.buffer.len(), self.view_bytes(), 0u64);
        for start in (0..bytes).step_by(piece) {
            let mut view = self.buffer.overwrite(start..bytes.min(start + piece))?;
            sum = sum.wrapping_add(generate::fill(&mut view, start as u64 / 4, word));
            progress.inc(view.len() as u64);
        }
        Ok(sum)
    }

    /// Like `fill`, for data that the host cannot hold: only the pages that are evicted reach it.
    pub fn fill_through_device(&mut self, word: &(impl Fn(u64) -> u32 + Sync)) -> Result<u64> {
        const PIECE: usize = 64 << 20;
        let (bytes, stream, mut sum) = (self.buffer.len(), self.device.stream(), 0u64);
        // Kernels read it in place, so it takes no frames and the policy sees the data alone.
        let mut staging = self.buffer.manager().alloc::<u8>(2 * PIECE)?;
        staging.advise(.., Advice::PreferredLocation(Location::Host))?;
        for (turn, start) in (0..bytes).step_by(PIECE).enumerate() {
            let len = PIECE.min(bytes - start);
            let mut half = staging.slice_mut(turn % 2 * PIECE..turn % 2 * PIECE + len)?;
            sum = sum.wrapping_add(generate::fill(&mut half.write(..)?, start as u64 / 4, word));
            self.buffer.slice_mut(start..start + len)?.copy_from(&half, stream)?;
        }
        Ok(sum)
    }

    /// How much a kernel should take at a time: what the user chose, or else what the library would.
    pub fn chunk_bytes(&self) -> Result<usize> {
        if let Reach::Chunks(Some(bytes)) = self.reach {
            return Ok(bytes as usize);
        }
        Ok(self.buffer.manager().chunk_size(self.device.stream().device())? as usize)
    }

    /// Gives `launch` the address of a piece, for kernels on our device to read.
    pub fn reading(
        &self,
        piece: Range<usize>,
        launch: impl FnOnce(u64) -> Result<()>,
    ) -> Result<()> {
        if let Reach::Faults = self.reach {
            return launch(self.buffer.slice(piece)?.unified_ptr()? as u64);
        }
        let lease = self.buffer.lease(piece, self.device.stream())?;
        launch(lease.as_ptr() as u64).and(lease.release())
    }

    /// Gives `launch` the address of a piece, for kernels on our device to read and write.
    pub fn writing(
        &mut self,
        piece: Range<usize>,
        launch: impl FnOnce(u64) -> Result<()>,
    ) -> Result<()> {
        if let Reach::Faults = self.reach {
            return self.reading(piece, launch);
        }
        let mut lease = self.buffer.lease_mut(piece, self.device.stream())?;
        launch(lease.as_mut_ptr() as u64).and(lease.release())
    }

    /// Queues one pass of a job that runs on our device.
    pub fn pass(&mut self, job: &mut dyn Job) -> Result<()> {
        let (stream, row_bytes, write) = (self.device.stream(), job.row_bytes(), job.writes());
        job.begin()?;
        // SAFETY: each piece is leased to the job's stream for the use that the job declares, or is
        // at the unified address. The stream ends before the buffer is used otherwise, or freed.
        let mut launch = |address: *const u8, piece| unsafe { job.launch(address as u64, piece) };
        let chunk_bytes = match self.reach {
            Reach::Faults => return launch(self.buffer.unified_ptr()?, 0..self.buffer.len()),
            Reach::Whole => Some(u64::MAX),
            Reach::Chunks(bytes) => bytes,
        };
        if write {
            let chunks = self.buffer.chunks_mut(row_bytes, stream)?;
            for lease in if let Some(bytes) = chunk_bytes { chunks.bytes(bytes) } else { chunks } {
                let mut lease = lease?;
                launch(lease.as_mut_ptr(), lease.range())?;
                lease.release()?;
            }
        } else {
            let chunks = self.buffer.chunks(row_bytes, stream)?;
            for lease in if let Some(bytes) = chunk_bytes { chunks.bytes(bytes) } else { chunks } {
                let lease = lease?;
                launch(lease.as_ptr(), lease.range())?;
                lease.release()?;
            }
        }
        Ok(())
    }
}

impl Drop for Paged {
    fn drop(&mut self) {
        // The manager does not know of kernels that use the unified address.
        let _ = self.device.stream().synchronize();
    }
}

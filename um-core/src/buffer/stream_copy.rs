//! Copies that are queued on a stream like a kernel, with no wait on the host.

use std::ops::Range;

use bytemuck::Pod;

use super::allocation::{OpenLease, Part};
use super::host_copy::check_lengths;
use super::slice::ManagedSlice;
use crate::backend::{Block, Stream};
use crate::{Access, Error, Result};

/// The shape of a two-dimensional copy, in items. See [`ManagedSlice::copy_2d`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pitched {
    /// The length of a row.
    pub width: usize,
    /// How many rows there are.
    pub rows: usize,
    /// The distance between the starts of the source's rows.
    pub from_pitch: usize,
    /// The distance between the starts of the destination's rows.
    pub to_pitch: usize,
}

impl<T: Pod> ManagedSlice<T> {
    /// Queues a copy of `source`, which has the same length.
    pub fn copy_from(&mut self, source: &ManagedSlice<T>, stream: &Stream) -> Result<()> {
        check_lengths(self.len(), source.len())?;
        self.copy_batch(source, &[(0..source.len(), 0)], stream)
    }

    /// Queues a copy of `items`, which have the same length and can be reused at once.
    pub fn copy_from_slice_async(&mut self, items: &[T], stream: &Stream) -> Result<()> {
        check_lengths(self.len(), items.len())?;
        let staged = self.manager().alloc_from_slice(items)?;
        self.copy_from(&staged, stream)
    }

    /// Queues many copies under one lease. Each is a range of `source` and the index that it goes
    /// to. Destinations that overlap are an error, and then nothing is copied.
    pub fn copy_batch(
        &mut self,
        source: &ManagedSlice<T>,
        copies: &[(Range<usize>, usize)],
        stream: &Stream,
    ) -> Result<()> {
        let mut parts = Vec::with_capacity(2 * copies.len());
        for (from, to) in copies {
            parts.push(source.part(from.clone(), Access::Read)?.0);
            // Overwriting saves copying whole pages in, but costs a zeroing for each range.
            let long = (from.len() * size_of::<T>()) as u64 >= self.manager().page_size();
            let access = if long { Access::Overwrite } else { Access::Write };
            parts.push(self.part(*to..to.saturating_add(from.len()), access)?.0);
        }
        self.queue_copies(&parts, stream, |from, to, bytes| Block {
            to,
            to_pitch: bytes,
            from,
            from_pitch: bytes,
            width: bytes,
            rows: 1,
        })
    }

    /// Queues a copy of a rectangle from the start of `source` to the start of these items. The
    /// items between the rows keep their values.
    pub fn copy_2d(
        &mut self,
        source: &ManagedSlice<T>,
        shape: Pitched,
        stream: &Stream,
    ) -> Result<()> {
        let Pitched { width, rows, from_pitch, to_pitch } = shape;
        if width > from_pitch.min(to_pitch) {
            return Err(Error::invalid(format!(
                "rows of {width} items are wider than their pitch"
            )));
        }
        if width == 0 || rows == 0 {
            return Ok(());
        }
        let extent = |pitch: usize| ..pitch.saturating_mul(rows - 1).saturating_add(width);
        let parts = [
            source.part(extent(from_pitch), Access::Read)?.0,
            self.part(extent(to_pitch), Access::Write)?.0,
        ];
        let bytes = |items: usize| (items as u64).saturating_mul(size_of::<T>() as u64);
        self.queue_copies(&parts, stream, |from, to, _| Block {
            to,
            to_pitch: bytes(to_pitch),
            from,
            from_pitch: bytes(from_pitch),
            width: bytes(width),
            rows: rows as u64,
        })
    }

    /// `parts` are pairs of a source and a destination. `block` gets their addresses and the
    /// source's size, and must stay within them.
    fn queue_copies(
        &self,
        parts: &[Part],
        stream: &Stream,
        block: impl Fn(u64, u64, u64) -> Block,
    ) -> Result<()> {
        let mut lease = OpenLease::new(self.manager(), parts.iter().cloned(), stream)?;
        let blocks: Vec<Block> = (parts.chunks_exact(2))
            .filter(|pair| !pair[0].span.is_empty())
            .map(|pair| block(lease.address(&pair[0]), lease.address(&pair[1]), pair[0].span.len()))
            .collect();
        // SAFETY: the lease covers every byte on this stream, and the engine has checked that no
        // written range overlaps another.
        let queued = unsafe { stream.queue().copy(&blocks) };
        queued.and(lease.close())
    }
}

//! Leasing a buffer a chunk at a time, which is the fast way through one that exceeds the budget.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use super::lease::{Lease, LeaseMut, Request, RequestMut};
use super::slice::ManagedSlice;
use crate::backend::Stream;
use crate::{Access, Device, Error, Manager, Result};

/// By default a chunk is this share of the budget, so that the few in flight cost little of it.
const CHUNKS_IN_BUDGET: u64 = 32;
/// By default a chunk is at most this large, which is enough work to fill a GPU.
const MAX_CHUNK_BYTES: u64 = 64 << 20;

/// Read leases on successive chunks of whole rows. See [`ManagedSlice::chunks`].
#[derive(Debug)]
#[must_use]
pub struct Chunks<'a, T> {
    slice: ManagedSlice<T>,
    stream: Stream,
    row_len: usize,
    chunk_bytes: u64,
    next: usize,
    _buffer: PhantomData<&'a [T]>,
}

/// Write leases on successive chunks of whole rows. See [`ManagedSlice::chunks_mut`].
#[derive(Debug)]
#[must_use]
pub struct ChunksMut<'a, T> {
    chunks: Chunks<'a, T>,
    access: Access,
    _buffer: PhantomData<&'a mut [T]>,
}

impl Manager {
    /// The default size of a chunk on a device, in bytes, for loops that take leases of their own.
    pub fn chunk_size(&self, device: Device) -> Result<u64> {
        let (page, share) = (self.page_size(), self.budget(device)? / CHUNKS_IN_BUDGET);
        Ok((share.min(MAX_CHUNK_BYTES) / page).max(1) * page)
    }
}

impl<T: Pod> ManagedSlice<T> {
    /// Leases the items for reading, a chunk of whole rows of `row_len` items at a time. Queue each
    /// chunk's kernel and drop its lease: later chunks are then copied in while earlier ones run.
    pub fn chunks(&self, row_len: usize, stream: &Stream) -> Result<Chunks<'_, T>> {
        self.count_rows(row_len)?;
        Ok(Chunks {
            slice: self.alias(),
            stream: stream.clone(),
            row_len,
            chunk_bytes: self.manager().chunk_size(stream.device())?,
            next: 0,
            _buffer: PhantomData,
        })
    }

    pub(super) fn count_rows(&self, row_len: usize) -> Result<usize> {
        let len = self.len();
        if row_len == 0 || !len.is_multiple_of(row_len) {
            return Err(Error::invalid(format!("{len} items are not whole rows of {row_len}")));
        }
        Ok(len / row_len)
    }

    /// Like [`chunks`](Self::chunks), for reading and writing.
    pub fn chunks_mut(&mut self, row_len: usize, stream: &Stream) -> Result<ChunksMut<'_, T>> {
        let chunks = self.chunks(row_len, stream)?;
        Ok(ChunksMut { chunks, access: Access::Write, _buffer: PhantomData })
    }
}

impl<T: Pod> Chunks<'_, T> {
    /// Sets the size of a chunk. Chunks end at the last row boundary before each multiple of it,
    /// and have at least one row.
    pub fn bytes(self, bytes: u64) -> Self {
        Self { chunk_bytes: bytes.max(1), ..self }
    }

    fn advance(&mut self) -> Option<Range<usize>> {
        let (start, len) = (self.next, self.slice.len());
        if start == len {
            return None;
        }
        let row_bytes = (self.row_len * size_of::<T>()) as u64;
        let first_row_end = (start / self.row_len + 1) as u64 * row_bytes;
        let boundary = first_row_end.checked_next_multiple_of(self.chunk_bytes).unwrap_or(u64::MAX);
        let rows = (boundary / row_bytes).min((len / self.row_len) as u64);
        self.next = rows as usize * self.row_len;
        Some(start..self.next)
    }
}

impl<T: Pod> ChunksMut<'_, T> {
    /// See [`Chunks::bytes`].
    pub fn bytes(self, bytes: u64) -> Self {
        Self { chunks: self.chunks.bytes(bytes), ..self }
    }

    /// Declares that each chunk will be replaced, so that nothing is copied in.
    pub fn overwrite(self) -> Self {
        Self { access: Access::Overwrite, ..self }
    }
}

impl<'a, T: Pod> Iterator for Chunks<'a, T> {
    type Item = Result<Lease<'a, T>>;

    fn next(&mut self) -> Option<Self::Item> {
        let range = self.advance()?;
        let request = Request::new(self.slice.part(range, Access::Read));
        Some(self.slice.manager().lease(request, &self.stream))
    }
}

impl<'a, T: Pod> Iterator for ChunksMut<'a, T> {
    type Item = Result<LeaseMut<'a, T>>;

    fn next(&mut self) -> Option<Self::Item> {
        let range = self.chunks.advance()?;
        let Chunks { slice, stream, .. } = &self.chunks;
        Some(slice.manager().lease(RequestMut::new(slice.part(range, self.access)), stream))
    }
}

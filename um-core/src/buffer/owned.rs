//! [`ManagedBuffer`]: the ways to make one, and growth.

use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::Arc;

use bytemuck::Pod;

use super::allocation::Allocation;
use super::host_copy::pieces;
use super::shared::SharedBuffer;
use super::slice::ManagedSlice;
use crate::backend::{FileRange, Home, Piece, Span};
use crate::disk::WritableFile;
use crate::engine::RegionKind;
use crate::manager::ALIGNMENT;
use crate::{Device, Error, ErrorKind, Manager, Result};

/// An owned array that may be larger than the device budget. It derefs to [`ManagedSlice`], which
/// has the views and leases, and it keeps its [`Manager`] alive.
///
/// Its addresses hold until it grows past its capacity. It may be dropped while kernels that
/// leased it are still running.
#[derive(Debug)]
pub struct ManagedBuffer<T>(ManagedSlice<T>);

/// The size of `len` items, which must be of a type that a buffer can hold.
fn bytes_of<T>(len: usize) -> Result<u64> {
    const {
        assert!(size_of::<T>() > 0, "a managed buffer cannot hold zero-sized items");
        assert!(align_of::<T>() as u64 <= ALIGNMENT, "items can be aligned to at most 256 bytes");
    }
    (len as u64).checked_mul(size_of::<T>() as u64).ok_or_else(|| {
        Error::invalid(format!("the size of {len} items of {} bytes overflows", size_of::<T>()))
    })
}

impl Manager {
    /// Makes a buffer of `len` zeros. It costs no memory until it is used.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<ManagedBuffer<T>> {
        let bytes = bytes_of::<T>(len)?;
        let allocation = Allocation::zeroed(self, bytes, self.shared().kind_for(bytes))?;
        Ok(ManagedBuffer::new(allocation, bytes))
    }

    /// Makes a buffer with a copy of `items`.
    pub fn alloc_from_slice<T: Pod>(&self, items: &[T]) -> Result<ManagedBuffer<T>> {
        let mut buffer = self.alloc(items.len())?;
        for piece in pieces::<T>(0..items.len()) {
            buffer.slice_mut(piece.clone())?.copy_from_slice(&items[piece])?;
        }
        Ok(buffer)
    }

    /// Makes a buffer with the items of an iterator.
    pub fn alloc_from_iter<T: Pod>(
        &self,
        items: impl IntoIterator<Item = T>,
    ) -> Result<ManagedBuffer<T>> {
        let mut buffer = self.alloc(0)?;
        buffer.extend(items)?;
        Ok(buffer)
    }

    /// Makes a buffer of `len` zeros that kernels on `device` may use with no lease, at
    /// [`device_ptr`](ManagedSlice::device_ptr). Its pages are on the device while the budget lasts
    /// and in place after that. Views, explicit moves and dropping it wait for the whole device.
    pub fn alloc_always_mapped<T: Pod>(
        &self,
        len: usize,
        device: Device,
    ) -> Result<ManagedBuffer<T>> {
        self.budget(device)?;
        let bytes = bytes_of::<T>(len)?;
        Ok(ManagedBuffer::new(
            Allocation::zeroed(self, bytes, RegionKind::AlwaysMapped(device))?,
            bytes,
        ))
    }

    /// Makes a read-only buffer of the `len` items at byte `offset` of a file. Pages are read from
    /// the file as devices need them, so it may be larger than RAM. If its size or modification
    /// time changes, those reads fail with [`ErrorKind::Io`].
    pub fn map_file<T: Pod>(
        &self,
        path: impl AsRef<Path>,
        offset: u64,
        len: usize,
    ) -> Result<ManagedBuffer<T>> {
        let bytes = bytes_of::<T>(len)?;
        self.map_pieces(&[Piece { path: path.as_ref().to_owned(), offset, bytes }])
    }

    /// Like [`map_file`](Self::map_file), for ranges of several files. For datasets.
    #[doc(hidden)]
    pub fn map_pieces<T: Pod>(&self, pieces: &[Piece]) -> Result<ManagedBuffer<T>> {
        pieces.iter().try_for_each(|piece| self.shared().check_flushed(&piece.path))?;
        let (file, bytes) = FileRange::join(pieces)?;
        let (file, bytes) =
            (Arc::new(file), bytes_of::<T>(bytes as usize / size_of::<T>().max(1))?);
        if bytes == 0 {
            return self.alloc(0);
        }
        let region = self.shared().attach(bytes, RegionKind::File, Home::File(file))?;
        Ok(ManagedBuffer::new(Allocation::new(self, region.clone(), region.span), bytes))
    }

    /// Makes a file of `header` and then `len` zeros, in place of any other at `path`, and a buffer
    /// of those items whose home it is. The buffer may be larger than RAM.
    ///
    /// Pages go to the file when the host needs room, and the rest at
    /// [`flush`](ManagedSlice::flush). Dropping the buffer flushes too, but cannot return an error.
    /// A crash before that leaves any mix of old and new bytes. `cuda-managed` has no such buffers.
    pub fn create_file<T: Pod>(
        &self,
        path: impl AsRef<Path>,
        header: &[u8],
        len: usize,
    ) -> Result<ManagedBuffer<T>> {
        let bytes = bytes_of::<T>(len)?;
        self.in_file(bytes, true, || WritableFile::create(path.as_ref(), header, bytes))
    }

    /// Like [`create_file`](Self::create_file), for the `len` items at byte `offset` of a file that
    /// exists. Its other bytes stay as they are. A file backs one writable buffer at a time.
    pub fn map_file_mut<T: Pod>(
        &self,
        path: impl AsRef<Path>,
        offset: u64,
        len: usize,
    ) -> Result<ManagedBuffer<T>> {
        let bytes = bytes_of::<T>(len)?;
        self.in_file(bytes, false, || WritableFile::open(path.as_ref(), offset, bytes))
    }

    fn in_file<T: Pod>(
        &self,
        bytes: u64,
        blank: bool,
        open: impl FnOnce() -> Result<WritableFile>,
    ) -> Result<ManagedBuffer<T>> {
        let Some(region) = self.shared().attach_writable(bytes, blank, open)? else {
            return self.alloc(0);
        };
        Ok(ManagedBuffer::new(Allocation::new(self, region.clone(), region.span), bytes))
    }

    /// Makes a buffer whose home is the memory of `items`, with no copy.
    /// [`into_vec`](ManagedBuffer::into_vec) gives it back. On failure it is given back at once.
    pub fn adopt<T: Pod + Send + Sync>(
        &self,
        mut items: Vec<T>,
    ) -> Result<ManagedBuffer<T>, (Error, Vec<T>)> {
        // SAFETY: the buffer owns the vector, whose memory does not move with it, and drops it only
        // after the region is released.
        match unsafe { self.adopt_with(items.as_mut_ptr(), items.len()) } {
            Ok((mut allocation, bytes)) => {
                allocation.adopted = (bytes > 0).then(|| Box::new(items) as _);
                Ok(ManagedBuffer::new(allocation, bytes))
            }
            Err(error) => Err((error, items)),
        }
    }

    /// Makes a buffer whose home is the `len` items at `start`, with no copy. `owner` is dropped
    /// once the devices have done with the memory. That memory holds the buffer's content only
    /// under a view: dropping the buffer copies nothing back.
    ///
    /// # Safety
    ///
    /// The memory must be aligned, initialised and writable, must live as long as `owner`, and
    /// until then must be used through the buffer alone.
    pub unsafe fn adopt_raw<T: Pod>(
        &self,
        start: *mut T,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<ManagedBuffer<T>> {
        // SAFETY: the caller vouches for the memory.
        let (mut allocation, bytes) = unsafe { self.adopt_with(start, len) }?;
        // The tuple keeps `into_vec` from taking this owner for the vector that is the home.
        allocation.adopted = Some(Box::new((owner,)));
        Ok(ManagedBuffer::new(allocation, bytes))
    }

    /// # Safety
    ///
    /// The memory must stay valid, and otherwise unused, until the allocation is freed.
    unsafe fn adopt_with<T>(&self, start: *mut T, len: usize) -> Result<(Allocation, u64)> {
        let bytes = bytes_of::<T>(len)?;
        if bytes == 0 {
            return Ok((Allocation::zeroed(self, 0, RegionKind::SmallBuffers)?, 0));
        }
        let region =
            self.shared().attach(bytes, RegionKind::Adopted, Home::Adopted(start as usize))?;
        Ok((Allocation::new(self, region.clone(), region.span), bytes))
    }
}

impl<T: Pod> ManagedBuffer<T> {
    fn new(allocation: Allocation, bytes: u64) -> Self {
        let start = allocation.span.start;
        Self(ManagedSlice::new(Arc::new(allocation), Span { start, end: start + bytes }))
    }

    /// How many items it can hold without moving.
    pub fn capacity(&self) -> usize {
        (self.0.allocation.span.end - self.0.span.start) as usize / size_of::<T>()
    }

    /// Makes room for `more` items. Past the capacity it moves, through the host, to new addresses.
    pub fn reserve(&mut self, more: usize) -> Result<()> {
        self.check_resizable()?;
        let needed = self.len().saturating_add(more);
        if needed > self.capacity() {
            *self = self.copied(needed.max(2 * self.capacity()))?;
        }
        Ok(())
    }

    /// Makes a buffer with a copy of the items. A copy of an always-mapped buffer is one too.
    pub fn try_clone(&self) -> Result<Self> {
        self.copied(self.len())
    }

    fn copied(&self, capacity: usize) -> Result<Self> {
        let mut copy = match self.0.allocation.region.kind {
            RegionKind::AlwaysMapped(device) => {
                self.manager().alloc_always_mapped(capacity, device)?
            }
            _ => self.manager().alloc(capacity)?,
        };
        copy.set_len(self.len());
        copy.copy_touched_from(self)?;
        Ok(copy)
    }

    fn check_resizable(&self) -> Result<()> {
        if self.is_read_only() {
            return Err(Error::new(ErrorKind::ReadOnly, "a file-backed buffer cannot be resized"));
        }
        if matches!(self.0.allocation.region.kind, RegionKind::WritableFile { .. }) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "a writable file's buffer cannot be resized",
            ));
        }
        Ok(())
    }

    fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity());
        self.0.span.end = self.0.span.start + (len * size_of::<T>()) as u64;
    }

    /// Adds `more` items, which `init` sets. On failure the length is as it was.
    fn grow(
        &mut self,
        more: usize,
        init: impl FnOnce(&mut ManagedSlice<T>) -> Result<()>,
    ) -> Result<()> {
        self.reserve(more)?;
        let len = self.len();
        self.set_len(len + more);
        let grown = self.slice_mut(len..).and_then(|mut added| init(&mut added));
        grown.inspect_err(|_| self.set_len(len))
    }

    /// Appends an item. Each call opens a view, so [`extend`](Self::extend) is faster for many.
    pub fn push(&mut self, item: T) -> Result<()> {
        self.extend_from_slice(&[item])
    }

    /// Appends a copy of `items`.
    pub fn extend_from_slice(&mut self, items: &[T]) -> Result<()> {
        self.grow(items.len(), |added| added.copy_from_slice(items))
    }

    /// Appends the items of an iterator.
    pub fn extend(&mut self, items: impl IntoIterator<Item = T>) -> Result<()> {
        let mut items = items.into_iter().fuse();
        self.reserve(items.size_hint().0)?;
        let mut batch = Vec::new();
        for piece in pieces::<T>(0..usize::MAX / 2) {
            batch.clear();
            batch.extend(items.by_ref().take(piece.len()));
            if batch.is_empty() {
                break;
            }
            self.extend_from_slice(&batch)?;
        }
        Ok(())
    }

    /// Changes the length, and fills any new items with `value`.
    pub fn resize(&mut self, len: usize, value: T) -> Result<()> {
        match len.checked_sub(self.len()) {
            Some(more) => self.grow(more, |added| added.fill(value)),
            None => self.truncate(len),
        }
    }

    /// Keeps the first `len` items, and frees the pages of the rest.
    pub fn truncate(&mut self, len: usize) -> Result<()> {
        if len < self.len() {
            self.check_resizable()?;
            self.discard(len..)?;
            self.set_len(len);
        }
        Ok(())
    }

    /// Gives the items as a `Vec`: with no copy if the buffer was [adopted](Manager::adopt) from one
    /// and has not moved since. On failure the buffer is given back.
    pub fn into_vec(mut self) -> Result<Vec<T>, (Error, Self)> {
        let (len, span) = (self.len(), self.0.span);
        let whole = |allocation: &mut Allocation| {
            allocation.span.start == span.start
                && allocation.adopted.as_ref().is_some_and(|a| a.is::<Vec<T>>())
        };
        if !Arc::get_mut(&mut self.0.allocation).is_some_and(whole) {
            return self.to_vec().map_err(|error| (error, self));
        }
        // After these the host has every byte, and no copy of them is under way.
        if let Err(error) = self.write(..).map(drop).and_then(|()| self.manager().synchronize()) {
            return Err((error, self));
        }
        let owner = Arc::get_mut(&mut self.0.allocation).and_then(|only| only.adopted.take());
        let mut items =
            *owner.and_then(|owner| owner.downcast::<Vec<T>>().ok()).expect("checked above");
        drop(self);
        items.truncate(len);
        Ok(items)
    }

    /// Reads the bytes as items of another type. On failure the buffer is given back.
    pub fn cast<U: Pod>(self) -> Result<ManagedBuffer<U>, (Error, Self)> {
        let size = bytes_of::<U>(1).unwrap_or(1);
        let (span, region) = (self.0.span, &self.0.allocation.region);
        let host_aligned = region.kind == RegionKind::File
            || (region.addresses.host + span.offset()).is_multiple_of(align_of::<U>() as u64);
        if span.len().is_multiple_of(size)
            && span.offset().is_multiple_of(align_of::<U>() as u64)
            && host_aligned
        {
            return Ok(ManagedBuffer(ManagedSlice::new(self.0.allocation, span)));
        }
        let name = std::any::type_name::<U>();
        Err((
            Error::invalid(format!(
                "these {} bytes are not whole, aligned items of {name}",
                span.len()
            )),
            self,
        ))
    }

    /// Turns it into a handle that can be cloned, whose conflicts are found at run time.
    pub fn into_shared(self) -> SharedBuffer<T> {
        SharedBuffer(self.0)
    }
}

impl<T> Deref for ManagedBuffer<T> {
    type Target = ManagedSlice<T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for ManagedBuffer<T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

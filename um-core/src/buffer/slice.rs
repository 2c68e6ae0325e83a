//! What can be done with a run of managed items, whoever owns them.
//!
//! The borrows in these signatures turn conflicts into compile errors. Soundness does not rest on
//! them: the engine checks every lease and view again.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Deref, DerefMut, Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::Pod;

use super::allocation::{Allocation, Part};
use super::lease::{Lease, LeaseMut, Request, RequestMut};
use super::view::{View, ViewMut};
use crate::backend::{Span, Stream};
use crate::engine::{Input, RegionKind};
use crate::{
    Access, Advice, Device, Error, ErrorKind, Location, Manager, Residence, Result, Stats,
};

/// A run of items in managed memory: to [`ManagedBuffer`](super::ManagedBuffer) what `[T]` is to
/// `Vec<T>`. Ranges count items, and one that is out of bounds is an error.
pub struct ManagedSlice<T> {
    pub(super) allocation: Arc<Allocation>,
    pub(super) span: Span,
    _items: PhantomData<T>,
}

/// A borrowed part of a buffer. It derefs to [`ManagedSlice`].
#[derive(Debug)]
pub struct SubSlice<'a, T>(ManagedSlice<T>, PhantomData<&'a [T]>);

/// An exclusively borrowed part of a buffer. It derefs to [`ManagedSlice`].
#[derive(Debug)]
pub struct SubSliceMut<'a, T>(ManagedSlice<T>, PhantomData<&'a mut [T]>);

impl<T: Pod> ManagedSlice<T> {
    pub(super) fn new(allocation: Arc<Allocation>, span: Span) -> Self {
        Self { allocation, span, _items: PhantomData }
    }

    pub(super) fn alias(&self) -> Self {
        Self::new(self.allocation.clone(), self.span)
    }

    pub(super) fn locate(&self, range: impl RangeBounds<usize>) -> Result<(Span, Range<usize>)> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        if start > end || end > self.len() {
            let message = format!("the range {start}..{end} is outside the {} items", self.len());
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        let at = |index: usize| self.span.start + (index * size_of::<T>()) as u64;
        Ok((Span { start: at(start), end: at(end) }, start..end))
    }

    pub(super) fn part(
        &self,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Result<(Part, Range<usize>)> {
        let (span, range) = self.locate(range)?;
        Ok((Part { allocation: self.allocation.clone(), span, access }, range))
    }

    /// How many items it has.
    pub fn len(&self) -> usize {
        self.span.len() as usize / size_of::<T>()
    }

    /// Whether it has no items.
    pub fn is_empty(&self) -> bool {
        self.span.is_empty()
    }

    /// The manager that it belongs to.
    pub fn manager(&self) -> &Manager {
        &self.allocation.manager
    }

    /// Whether it is backed by a read-only file.
    pub fn is_read_only(&self) -> bool {
        self.allocation.region.kind == RegionKind::File
    }

    /// Whether its pages can go to a disk, so that it may hold more than one view can.
    pub(super) fn has_disk(&self) -> bool {
        self.manager().shared().has_disk_for(&self.allocation.region)
    }

    /// Borrows a part.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<SubSlice<'_, T>> {
        Ok(SubSlice(Self::new(self.allocation.clone(), self.locate(range)?.0), PhantomData))
    }

    /// Borrows a part exclusively.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SubSliceMut<'_, T>> {
        Ok(SubSliceMut(self.slice(range)?.0, PhantomData))
    }

    /// Borrows the items before `mid` and the rest, for use at the same time by the host, by
    /// kernels or by both. The parts may share a page.
    pub fn split_at_mut(&mut self, mid: usize) -> Result<(SubSliceMut<'_, T>, SubSliceMut<'_, T>)> {
        let (front, back) = (self.slice(..mid)?.0, self.slice(mid..)?.0);
        Ok((SubSliceMut(front, PhantomData), SubSliceMut(back, PhantomData)))
    }

    /// Views a range on the host, after waiting for the kernels that write it. The view of a
    /// read-only file is a copy of the range, which counts against the host limit.
    pub fn read(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        View::open(self.part(range, Access::Read)?.0)
    }

    /// Like [`read`](Self::read), but views a file through its mapping, with no copy.
    ///
    /// # Safety
    ///
    /// Nothing may change or shorten the file while the view lives.
    pub unsafe fn read_mapped(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        // SAFETY: the caller vouches for the file.
        unsafe { View::open_mapped(self.part(range, Access::Read)?.0) }
    }

    /// Views a range on the host for writing, after waiting for the kernels that use it.
    pub fn write(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        ViewMut::open(self.part(range, Access::Write)?.0)
    }

    /// Like [`write`](Self::write), but the range starts as zeros and nothing is copied back.
    pub fn overwrite(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        ViewMut::open(self.part(range, Access::Overwrite)?.0)
    }

    /// Leases a range for kernels on `stream` to read. It may exceed the budget: the part that does
    /// not fit is mapped from host memory at the same address.
    pub fn lease(&self, range: impl RangeBounds<usize>, stream: &Stream) -> Result<Lease<'_, T>> {
        self.manager().lease(self.request(range), stream)
    }

    /// Leases a range for kernels on `stream` to read and write.
    pub fn lease_mut(
        &mut self,
        range: impl RangeBounds<usize>,
        stream: &Stream,
    ) -> Result<LeaseMut<'_, T>> {
        self.manager().lease(RequestMut::new(self.part(range, Access::Write)), stream)
    }

    /// Like [`lease_mut`](Self::lease_mut), but the range starts as zeros and nothing is copied in.
    pub fn lease_overwrite(
        &mut self,
        range: impl RangeBounds<usize>,
        stream: &Stream,
    ) -> Result<LeaseMut<'_, T>> {
        self.manager().lease(RequestMut::new(self.part(range, Access::Overwrite)), stream)
    }

    /// Names a range to read, for [`Manager::lease`].
    pub fn request(&self, range: impl RangeBounds<usize>) -> Request<'_, T> {
        Request::new(self.part(range, Access::Read))
    }

    /// Names a range to read and write, for [`Manager::lease`].
    pub fn request_mut(&mut self, range: impl RangeBounds<usize>) -> RequestMut<'_, T> {
        RequestMut::new(self.part(range, Access::Write))
    }

    /// Names a range to overwrite, for [`Manager::lease`].
    pub fn request_overwrite(&mut self, range: impl RangeBounds<usize>) -> RequestMut<'_, T> {
        RequestMut::new(self.part(range, Access::Overwrite))
    }

    /// Starts bringing a range to a location: to a device as much of it as the budget holds, and to
    /// the host whatever kernels have written. An always-mapped buffer moves there, after waiting
    /// for the device.
    pub fn prefetch(&self, range: impl RangeBounds<usize>, to: impl Into<Location>) -> Result<()> {
        let span = self.locate(range)?.0;
        self.manager().shared().command(span, &Input::Prefetch(span, to.into()))
    }

    /// Starts taking a range's pages off every device, apart from those leased or pinned.
    pub fn evict(&self, range: impl RangeBounds<usize>) -> Result<()> {
        let span = self.locate(range)?.0;
        self.manager().shared().command(span, &Input::Evict(span))
    }

    /// Makes a range read as zero with no copy, and frees the pages that it covers.
    pub fn discard(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        let (span, range) = self.locate(range)?;
        let shared = self.manager().shared();
        if shared.abilities.coherent && self.allocation.exposed.load(SeqCst) {
            // Raw pointers would not see zeros that are put off until the next lease or view.
            return self.overwrite(range).map(drop);
        }
        shared.command(span, &Input::Discard(span))
    }

    /// Returns when its [writable file](Manager::create_file) has all that was written to these
    /// items, by kernels too, and the disk has that. For any other buffer it does nothing.
    pub fn flush(&self) -> Result<()> {
        self.manager().shared().flush(&self.allocation.region, self.span)
    }

    /// Sets advice on a range.
    pub fn advise(&self, range: impl RangeBounds<usize>, advice: Advice) -> Result<()> {
        self.manager().shared().advise(self.locate(range)?.0, advice, true)
    }

    /// Unsets advice on a range.
    pub fn unadvise(&self, range: impl RangeBounds<usize>, advice: Advice) -> Result<()> {
        self.manager().shared().advise(self.locate(range)?.0, advice, false)
    }

    /// Where each of its pages is, as a device sees it. See [`Manager::is_exact`].
    pub fn residency(&self, device: Device) -> Result<Vec<Residence>> {
        self.manager().shared().residency(self.span, device)
    }

    /// The counters of the whole buffer. A page that buffers share counts for each of them.
    pub fn stats(&self) -> Stats {
        self.manager().shared().buffer_stats(self.allocation.span)
    }

    /// The first item's address on a device. Paging never changes it. A kernel may use it for the
    /// ranges that it has leased, or at any time if the buffer is always mapped.
    pub fn device_ptr(&self, device: Device) -> Result<*mut T> {
        let address = self.allocation.window(self.span, device);
        address.map(|address| address as *mut T).ok_or_else(|| {
            let count = self.manager().device_count();
            Error::invalid(format!("there is no {device}; the manager has {count}"))
        })
    }

    /// The one address that host code and kernels may both use with no view or lease, as in classic
    /// unified memory. Only `sim` and `cuda-managed` have one.
    ///
    /// Whoever uses it must keep clear of data races, with each other and with views and leases.
    pub fn unified_ptr(&self) -> Result<*mut T> {
        let (region, shared) = (&self.allocation.region, self.manager().shared());
        let unsupported = |why: String| Err(Error::new(ErrorKind::Unsupported, why));
        let Some(base) = region.addresses.unified else {
            return unsupported(format!(
                "this buffer has no unified address on the {} back end; use leases, an \
                 always-mapped buffer, or an ordinary buffer on sim or cuda-managed",
                shared.backend.name()
            ));
        };
        match region.kind {
            RegionKind::Paged | RegionKind::SmallBuffers | RegionKind::WritableFile { .. } => {}
            RegionKind::File if shared.abilities.faults => {}
            _ => return unsupported("only an ordinary buffer has a unified address".into()),
        }
        shared.expose()?;
        if shared.abilities.coherent && !self.allocation.exposed.load(SeqCst) {
            // No fault will tell us of the first touch, so the zeros are made now.
            let (allocation, span) = (self.allocation.clone(), self.allocation.span);
            drop(View::<u8>::open(Part { allocation, span, access: Access::Read })?);
            self.allocation.exposed.store(true, SeqCst);
        }
        Ok((base + self.span.offset()) as *mut T)
    }
}

impl<T> fmt::Debug for ManagedSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.span.len() as usize / size_of::<T>();
        write!(
            f,
            "[{}; {len}] on {}",
            std::any::type_name::<T>(),
            self.allocation.manager.backend()
        )
    }
}

impl<T> Deref for SubSlice<'_, T> {
    type Target = ManagedSlice<T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> Deref for SubSliceMut<'_, T> {
    type Target = ManagedSlice<T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for SubSliceMut<'_, T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<T> SubSliceMut<'static, T> {
    /// A part that borrows nothing, so that only the engine checks its uses.
    pub(super) fn unchecked(slice: ManagedSlice<T>) -> Self {
        Self(slice, PhantomData)
    }
}

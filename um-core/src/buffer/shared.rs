//! A buffer with several owners, for threads and for other languages.

use std::ops::{Deref, RangeBounds};

use bytemuck::Pod;

use super::lease::{Request, RequestMut};
use super::slice::{ManagedSlice, SubSliceMut};
use super::view::{View, ViewMut};
use crate::{Access, Result};

/// A buffer that can be cloned, and written through any clone. Its views and leases borrow nothing
/// and keep it alive; one that conflicts with another fails with
/// [`ErrorKind::Conflict`](crate::ErrorKind::Conflict). It derefs to [`ManagedSlice`].
#[derive(Debug)]
pub struct SharedBuffer<T>(pub(super) ManagedSlice<T>);

impl<T: Pod> SharedBuffer<T> {
    /// A handle to a part, which keeps the whole buffer alive.
    pub fn part(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self(ManagedSlice::new(self.0.allocation.clone(), self.0.locate(range)?.0)))
    }

    /// A part on which every method of [`ManagedSlice`] can be called.
    pub fn slice_mut(&self, range: impl RangeBounds<usize>) -> Result<SubSliceMut<'static, T>> {
        self.part(range).map(|part| SubSliceMut::unchecked(part.0))
    }

    /// Fails as a view to write all of it would, if it is read-only or in use.
    #[doc(hidden)]
    pub fn check_writable(&self) -> Result<()> {
        self.0.manager().shared().check_writable(self.0.span)
    }

    /// See [`ManagedSlice::read`].
    pub fn read(&self, range: impl RangeBounds<usize>) -> Result<View<'static, T>> {
        View::open(self.0.part(range, Access::Read)?.0)
    }

    /// See [`ManagedSlice::write`].
    pub fn write(&self, range: impl RangeBounds<usize>) -> Result<ViewMut<'static, T>> {
        ViewMut::open(self.0.part(range, Access::Write)?.0)
    }

    /// See [`ManagedSlice::overwrite`].
    pub fn overwrite(&self, range: impl RangeBounds<usize>) -> Result<ViewMut<'static, T>> {
        ViewMut::open(self.0.part(range, Access::Overwrite)?.0)
    }

    /// See [`ManagedSlice::request`].
    pub fn request(&self, range: impl RangeBounds<usize>) -> Request<'static, T> {
        Request::new(self.0.part(range, Access::Read))
    }

    /// See [`ManagedSlice::request_mut`].
    pub fn request_mut(&self, range: impl RangeBounds<usize>) -> RequestMut<'static, T> {
        RequestMut::new(self.0.part(range, Access::Write))
    }

    /// See [`ManagedSlice::request_overwrite`].
    pub fn request_overwrite(&self, range: impl RangeBounds<usize>) -> RequestMut<'static, T> {
        RequestMut::new(self.0.part(range, Access::Overwrite))
    }
}

impl<T: Pod> Clone for SharedBuffer<T> {
    fn clone(&self) -> Self {
        Self(self.0.alias())
    }
}

impl<T> Deref for SharedBuffer<T> {
    type Target = ManagedSlice<T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

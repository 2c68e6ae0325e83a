//! Leases: a stream's right to use a range on its device.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::sync::Arc;

use super::allocation::{OpenLease, Part};
use crate::backend::Stream;
use crate::{Manager, Result};

/// A stream's right to read a range on its device.
///
/// Taking it starts the copies and makes the stream wait for them. Queue the kernels, then drop it:
/// there is no need to wait, because its pages are reused only after the work queued by then.
#[must_use = "it ends when it is dropped"]
pub struct Lease<'a, T> {
    open: Arc<OpenLease>,
    address: u64,
    range: Range<usize>,
    _buffer: PhantomData<&'a [T]>,
}

/// A stream's right to read and write a range on its device. It derefs to [`Lease`].
#[must_use = "it ends when it is dropped"]
pub struct LeaseMut<'a, T>(Lease<'a, T>, PhantomData<&'a mut [T]>);

impl<T> Lease<'_, T> {
    /// A lease with the address of `whole`, which has `len` items.
    pub(super) fn of(open: OpenLease, whole: &Part, len: usize) -> Self {
        let address = open.address(whole);
        Self { open: Arc::new(open), address, range: 0..len, _buffer: PhantomData }
    }

    /// How many items it has.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether it has no items.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// Which items it has of the buffer or slice that it was taken from.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// The first item's address on the device, for work queued on [`stream`](Self::stream) while
    /// the lease is open.
    pub fn as_ptr(&self) -> *const T {
        self.address as *const T
    }

    /// The stream that it was taken for.
    pub fn stream(&self) -> &Stream {
        &self.open.stream
    }

    /// Ends the lease as dropping does, and reports a failure. Leases that were taken in one call
    /// end with the last of them.
    pub fn release(self) -> Result<()> {
        Arc::into_inner(self.open).map_or(Ok(()), |mut open| open.close())
    }
}

impl<'a, T> LeaseMut<'a, T> {
    /// `lease` must have been opened for writing.
    pub(super) fn new(lease: Lease<'a, T>) -> Self {
        Self(lease, PhantomData)
    }

    /// The first item's address on the device, for writing.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.0.address as *mut T
    }

    /// See [`Lease::release`].
    pub fn release(self) -> Result<()> {
        self.0.release()
    }
}

impl<'a, T> Deref for LeaseMut<'a, T> {
    type Target = Lease<'a, T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> fmt::Debug for Lease<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lease({:?} at {:#x})", self.range, self.address)
    }
}

impl<T> fmt::Debug for LeaseMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A range to read, for [`Manager::lease`].
#[must_use]
pub struct Request<'a, T> {
    part: Result<(Part, Range<usize>)>,
    _buffer: PhantomData<&'a [T]>,
}

/// A range to write or overwrite, for [`Manager::lease`].
#[must_use]
pub struct RequestMut<'a, T>(Request<'a, T>, PhantomData<&'a mut [T]>);

impl<T> Request<'_, T> {
    pub(super) fn new(part: Result<(Part, Range<usize>)>) -> Self {
        Self { part, _buffer: PhantomData }
    }
}

impl<T> RequestMut<'_, T> {
    pub(super) fn new(part: Result<(Part, Range<usize>)>) -> Self {
        Self(Request::new(part), PhantomData)
    }
}

impl<T> fmt::Debug for Request<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.part {
            Ok((part, range)) => write!(f, "Request({:?} {range:?})", part.access),
            Err(error) => write!(f, "Request({error})"),
        }
    }
}

impl<T> fmt::Debug for RequestMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

mod sealed {
    pub trait Sealed {}
}

/// What [`Manager::lease`] takes: a [`Request`] or a [`RequestMut`], or a tuple or a `Vec` of them.
pub trait Requests: sealed::Sealed {
    /// The leases, in the same shape.
    type Leases;

    #[doc(hidden)]
    fn list(&self, add: &mut dyn FnMut(Part)) -> Result<()>;

    #[doc(hidden)]
    fn grant(self, open: &Arc<OpenLease>) -> Result<Self::Leases>;
}

impl<T> sealed::Sealed for Request<'_, T> {}

impl<'a, T> Requests for Request<'a, T> {
    type Leases = Lease<'a, T>;

    fn list(&self, add: &mut dyn FnMut(Part)) -> Result<()> {
        self.part.clone().map(|(part, _)| add(part))
    }

    fn grant(self, open: &Arc<OpenLease>) -> Result<Self::Leases> {
        let (part, range) = self.part?;
        let address = open.address(&part);
        Ok(Lease { open: open.clone(), address, range, _buffer: PhantomData })
    }
}

impl<T> sealed::Sealed for RequestMut<'_, T> {}

impl<'a, T> Requests for RequestMut<'a, T> {
    type Leases = LeaseMut<'a, T>;

    fn list(&self, add: &mut dyn FnMut(Part)) -> Result<()> {
        self.0.list(add)
    }

    fn grant(self, open: &Arc<OpenLease>) -> Result<Self::Leases> {
        self.0.grant(open).map(LeaseMut::new)
    }
}

impl<R: Requests> sealed::Sealed for Vec<R> {}

impl<R: Requests> Requests for Vec<R> {
    type Leases = Vec<R::Leases>;

    fn list(&self, add: &mut dyn FnMut(Part)) -> Result<()> {
        self.iter().try_for_each(|request| request.list(add))
    }

    fn grant(self, open: &Arc<OpenLease>) -> Result<Self::Leases> {
        self.into_iter().map(|request| request.grant(open)).collect()
    }
}

macro_rules! tuple_requests {
    ($($name:ident $index:tt),+) => {
        impl<$($name: Requests),+> sealed::Sealed for ($($name,)+) {}

        impl<$($name: Requests),+> Requests for ($($name,)+) {
            type Leases = ($($name::Leases,)+);

            fn list(&self, add: &mut dyn FnMut(Part)) -> Result<()> {
                $(self.$index.list(add)?;)+
                Ok(())
            }

            fn grant(self, open: &Arc<OpenLease>) -> Result<Self::Leases> {
                Ok(($(self.$index.grant(open)?,)+))
            }
        }
    };
}

tuple_requests!(A 0, B 1);
tuple_requests!(A 0, B 1, C 2);
tuple_requests!(A 0, B 1, C 2, D 3);
tuple_requests!(A 0, B 1, C 2, D 3, E 4);
tuple_requests!(A 0, B 1, C 2, D 3, E 4, F 5);

impl Manager {
    /// Leases several ranges in one call, all or none. They end together, with the last of them.
    ///
    /// Prefer this to separate leases for one kernel: the ranges cannot evict each other, and if
    /// they exceed the budget, the small ones get the device first.
    pub fn lease<R: Requests>(&self, requests: R, stream: &Stream) -> Result<R::Leases> {
        let mut parts = smallvec::SmallVec::<[Part; 4]>::new();
        requests.list(&mut |part| parts.push(part))?;
        requests.grant(&Arc::new(OpenLease::new(self, parts, stream)?))
    }
}

//! Host views: guards that deref to slices.
//!
//! This is where addresses become references. While a view is open the engine refuses every
//! conflicting lease or view, issues no step that writes its host bytes, and keeps its host pages.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use bytemuck::Pod;

use super::allocation::Part;
use crate::backend::Home;
use crate::manager::Loan;
use crate::{Access, Error, ErrorKind, Result};

/// Host access to read a range. It derefs to `[T]`, and system calls can use it.
#[must_use = "it ends when it is dropped"]
pub struct View<'a, T> {
    items: NonNull<[T]>,
    part: Part,
    ticket: Option<u64>,
    /// Owns the items when they are a copy of a file's.
    _copy: (Vec<T>, Option<Loan>),
    _buffer: PhantomData<&'a [T]>,
}

/// Host access to read and write a range. It derefs to `[T]`, and system calls can use it.
#[must_use = "it ends when it is dropped"]
pub struct ViewMut<'a, T>(View<'a, T>, PhantomData<&'a mut [T]>);

// SAFETY: a view acts as a `&[T]`, or as a `&mut [T]` inside `ViewMut`, and any thread may end it.
unsafe impl<T: Send + Sync> Send for View<'_, T> {}
// SAFETY: a shared view gives only `&[T]`.
unsafe impl<T: Sync> Sync for View<'_, T> {}

impl<T: Pod> View<'_, T> {
    pub(super) fn open(part: Part) -> Result<Self> {
        if let (Home::File(file), Access::Read) = (&part.allocation.region.home, part.access) {
            // Another program can change the file, so safe code gets a copy.
            let loan = Loan::take(&part.allocation.manager, part.span.len())?;
            let mut copy = super::zeroed_vec(part.span.len() as usize / size_of::<T>())?;
            file.read(part.span.offset(), bytemuck::cast_slice_mut(&mut copy))?;
            let items = NonNull::slice_from_raw_parts(first(copy.as_mut_ptr() as u64)?, copy.len());
            return Ok(Self {
                items,
                part,
                ticket: None,
                _copy: (copy, loan),
                _buffer: PhantomData,
            });
        }
        let mut view = Self::at_home(part)?;
        let Part { allocation, span, access } = &view.part;
        view.ticket = Some(allocation.manager.shared().open_view(*span, *access)?);
        Ok(view)
    }

    /// A view of a file's own mapping, or an ordinary one of any other buffer.
    ///
    /// # Safety
    ///
    /// Nothing may change or shorten the file while the view lives.
    pub(super) unsafe fn open_mapped(part: Part) -> Result<Self> {
        match &part.allocation.region.home {
            Home::File(file) if file.can_be_mapped() => {
                file.check().and_then(|()| Self::at_home(part))
            }
            _ => Self::open(part),
        }
    }

    fn at_home(part: Part) -> Result<Self> {
        let start = first(part.allocation.region.addresses.host + part.span.offset())?;
        let items = NonNull::slice_from_raw_parts(start, part.span.len() as usize / size_of::<T>());
        Ok(Self { items, part, ticket: None, _copy: (Vec::new(), None), _buffer: PhantomData })
    }
}

fn first<T>(address: u64) -> Result<NonNull<T>> {
    NonNull::new(address as *mut T).filter(|start| start.is_aligned()).ok_or_else(|| {
        let message = format!(
            "the range is not aligned to {} bytes in its file; read a copy, or view it as bytes",
            align_of::<T>()
        );
        Error::new(ErrorKind::Unsupported, message)
    })
}

impl<T: Pod> ViewMut<'_, T> {
    pub(super) fn open(part: Part) -> Result<Self> {
        assert!(part.access.writes());
        View::open(part).map(|view| Self(view, PhantomData))
    }
}

impl<T> Drop for View<'_, T> {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        let shared = self.part.allocation.manager.shared();
        if let Err(error) = shared.close_view(ticket, self.part.span) {
            self.part.allocation.keep_if_in_policy();
            tracing::warn!(%error, "a view's bytes have not reached the device yet");
        }
        shared.flush_dropped();
    }
}

impl<T> Deref for View<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the items are aligned, initialised and of a type that any bytes are valid for. They
        // are our own copy, a file that the caller vouched for, or host bytes that the open ticket
        // keeps every writer from (see the module).
        unsafe { self.items.as_ref() }
    }
}

impl<T> Deref for ViewMut<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for ViewMut<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `View`, and a write ticket is the only user of its bytes. A read-only
        // file never gets one.
        unsafe { self.0.items.as_mut() }
    }
}

impl<T: fmt::Debug> fmt::Debug for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: fmt::Debug> fmt::Debug for ViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

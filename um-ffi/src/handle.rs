//! Handles: numbers in the shape of pointers, which are looked up and never dereferenced.
//!
//! All kinds draw on one counter that never repeats, so a stale handle or one of another kind is in
//! no table. An object is dropped outside its table's lock, since that may wait for a device.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use um::ProcessLock;

use crate::status::{Failure, Outcome, UM_ERROR_BAD_HANDLE};

/// No address of a process is this high, so a real pointer is never taken for a handle.
static NEXT: AtomicUsize = AtomicUsize::new(0x756d << 48);

/// The live objects `T` of one kind, whose handles point to `H`.
pub(crate) struct Table<H, T: 'static> {
    kind: &'static str,
    live: ProcessLock<BTreeMap<usize, T>>,
    _handle: PhantomData<fn(H)>,
}

impl<H, T> Table<H, T> {
    pub const fn new(kind: &'static str) -> Self {
        Self { kind, live: ProcessLock::new(), _handle: PhantomData }
    }

    pub fn insert(&self, object: T) -> *mut H {
        let id = NEXT.fetch_add(1, Relaxed);
        self.live.write().insert(id, object);
        std::ptr::without_provenance_mut(id)
    }

    pub fn get(&self, handle: *const H) -> Outcome<T>
    where
        T: Clone,
    {
        self.live.read().get(&handle.addr()).cloned().ok_or_else(|| self.bad(handle))
    }

    pub fn take(&self, handle: *const H) -> Outcome<T> {
        self.live.write().remove(&handle.addr()).ok_or_else(|| self.bad(handle))
    }

    fn bad(&self, handle: *const H) -> Failure {
        let kind = self.kind;
        let message = match handle.is_null() {
            true => format!("the {kind} is null"),
            false => format!("{handle:p} is not a live {kind}: it has ended, or never was one"),
        };
        Failure::new(UM_ERROR_BAD_HANDLE, message)
    }
}

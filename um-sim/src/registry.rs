//! The process-wide list of our address ranges, which the signal handler reads with no lock.
//!
//! Slots are reused and never freed. A reader that races a change may get a wrong mailbox, whose
//! service thread then finds no region there.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};

use crate::mailbox::Mailbox;
use um_core::host::Process;

#[derive(Default)]
struct Slot {
    taken: AtomicBool,
    start: AtomicUsize,
    /// 0 while the slot names nothing.
    end: AtomicUsize,
    process: AtomicU32,
    mailbox: AtomicPtr<Mailbox>,
    next: AtomicPtr<Slot>,
}

static FIRST: AtomicPtr<Slot> = AtomicPtr::new(ptr::null_mut());

fn slots() -> impl Iterator<Item = &'static Slot> {
    // SAFETY: a link is null or points to a leaked slot.
    let follow = |link: &AtomicPtr<Slot>| unsafe { link.load(SeqCst).as_ref() };
    std::iter::successors(follow(&FIRST), move |slot| follow(&slot.next))
}

/// Keeps a range in the list.
pub(crate) struct Registration(&'static Slot);

pub(crate) fn register(range: Range<usize>, mailbox: &'static Mailbox) -> Registration {
    let claim = |slot: &&Slot| !slot.taken.load(SeqCst) && !slot.taken.swap(true, SeqCst);
    let slot = slots().find(claim).unwrap_or_else(|| {
        let slot: &Slot = Box::leak(Box::new(Slot { taken: true.into(), ..Slot::default() }));
        let _ = FIRST.fetch_update(SeqCst, SeqCst, |first| {
            slot.next.store(first, SeqCst);
            Some(ptr::from_ref(slot).cast_mut())
        });
        slot
    });
    slot.mailbox.store(ptr::from_ref(mailbox).cast_mut(), SeqCst);
    slot.process.store(Process::current().0, SeqCst);
    slot.start.store(range.start, SeqCst);
    slot.end.store(range.end, SeqCst);
    Registration(slot)
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.end.store(0, SeqCst);
        self.0.taken.store(false, SeqCst);
    }
}

impl Slot {
    fn holds(&self, address: usize) -> bool {
        let end = self.end.load(SeqCst);
        address < end && self.start.load(SeqCst) <= address && self.end.load(SeqCst) == end
    }
}

/// Who serves faults at `address`.
pub(crate) fn find(address: usize) -> Option<&'static Mailbox> {
    for slot in slots() {
        if slot.holds(address) && Process(slot.process.load(SeqCst)).is_current() {
            // SAFETY: the pointer came from a `&'static Mailbox`.
            return unsafe { slot.mailbox.load(SeqCst).as_ref() };
        }
    }
    None
}

/// Whether `address` was managed by a process that this one was forked from.
pub(crate) fn is_inherited(address: usize) -> bool {
    slots().any(|slot| slot.holds(address) && !Process(slot.process.load(SeqCst)).is_current())
}

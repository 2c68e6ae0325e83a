//! Buffers with their shadow copies, and the claims that keep threads from racing on an item.
//!
//! Claims go by item, so threads do meet on one page, and readers on one item.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use um::{Device, SharedBuffer};

use crate::harness::{Random, assert_same};

/// The bytes before the items of a writable file.
pub const HEADER: usize = 13;

type Items = Arc<Mutex<Vec<u64>>>;

pub struct Shadowed {
    pub buffer: SharedBuffer<u64>,
    /// The device, if it is always mapped.
    pub only_on: Option<Device>,
    /// Its file, if it has a writable one.
    pub file: Option<Arc<File>>,
    items: Items,
    /// Each range, and whether it is written.
    claims: Mutex<Vec<(Range<usize>, bool)>>,
}

/// The right to use a range. It keeps the buffer alive.
pub struct Claim {
    pub of: Arc<Shadowed>,
    pub range: Range<usize>,
}

impl Shadowed {
    pub fn new(
        buffer: SharedBuffer<u64>,
        items: Vec<u64>,
        only_on: Option<Device>,
        file: Option<File>,
    ) -> Arc<Self> {
        let (file, items) = (file.map(Arc::new), Arc::new(Mutex::new(items)));
        Arc::new(Self { buffer, only_on, file, items, claims: Mutex::default() })
    }

    pub fn claim(self: Arc<Self>, range: Range<usize>, write: bool) -> Option<Claim> {
        if range.end > self.buffer.len() || write && self.buffer.is_read_only() {
            return None;
        }
        let mut claims = self.claims.lock();
        let clash = |(other, written): &(Range<usize>, bool)| {
            (write || *written) && other.start < range.end && range.start < other.end
        };
        if claims.iter().any(clash) {
            return None;
        }
        claims.push((range.clone(), write));
        drop(claims);
        Some(Claim { of: self, range })
    }
}

/// It maps the file, since the round's disk may fail a read.
#[track_caller]
pub fn assert_file_holds(file: &File, first: usize, expected: &[u64]) {
    // SAFETY: the file keeps its size, and no write of these items is under way.
    let mapped = unsafe { memmap2::Mmap::map(file) }.unwrap();
    let bytes = &mapped[HEADER + size_of::<u64>() * first..][..size_of_val(expected)];
    assert_same(&bytemuck::pod_collect_to_vec(bytes), expected);
}

impl Claim {
    pub fn shadow(&self) -> MappedMutexGuard<'_, [u64]> {
        MutexGuard::map(self.of.items.lock(), |items| &mut items[self.range.clone()])
    }

    pub fn part(&self) -> SharedBuffer<u64> {
        self.of.buffer.part(self.range.clone()).unwrap()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut claims = self.of.claims.lock();
        if let Some(own) = claims.iter().position(|(range, _)| *range == self.range) {
            claims.swap_remove(own);
        }
    }
}

/// The buffers of a round. One that is replaced is freed by its last user.
pub struct Pool {
    slots: Vec<Mutex<Option<Arc<Shadowed>>>>,
    /// The writable files of those that have been replaced.
    replaced: Mutex<Vec<(Arc<File>, Items)>>,
}

impl Pool {
    pub fn new(slots: usize) -> Self {
        Self { slots: (0..slots).map(|_| Mutex::default()).collect(), replaced: Mutex::default() }
    }

    pub fn pick(&self, random: &mut Random) -> Option<Arc<Shadowed>> {
        random.pick(&self.slots).lock().clone()
    }

    pub fn put(&self, new: Arc<Shadowed>, random: &mut Random) {
        let empty = self.slots.iter().find(|slot| slot.lock().is_none());
        let old = empty.unwrap_or_else(|| random.pick(&self.slots)).lock().replace(new);
        if let Some(Shadowed { file: Some(file), items, .. }) = old.as_deref() {
            self.replaced.lock().push((file.clone(), items.clone()));
        }
    }

    /// Their buffers were dropped with no flush, whatever else held the host at the time.
    pub fn check_replaced_files(&self) {
        for (file, items) in self.replaced.lock().iter() {
            assert_file_holds(file, 0, &items.lock());
        }
    }

    pub fn check_and_free(&self) {
        for held in self.slots.iter().filter_map(|slot| slot.lock().take()) {
            let Shadowed { buffer, file, items, .. } = Arc::into_inner(held).unwrap();
            assert_same(&buffer.slice(..).unwrap().to_vec().unwrap(), &items.lock());
            drop(buffer);
            file.iter().for_each(|file| assert_file_holds(file, 0, &items.lock()));
        }
    }
}

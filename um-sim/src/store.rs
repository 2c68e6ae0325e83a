//! The memory files that hold host pages and frames.
//!
//! A file is sparse: memory follows the bytes touched. Every part of one has a private read-write
//! *alias* that never faults into our handler, and steps touch nothing else.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use um_core::backend::Frame;
use um_core::{Error, ErrorKind, Result};

use crate::sys::{self, HUGE_PAGE, Protection, Reservation};

/// A place in a memory file, and the address of its alias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Memory {
    pub(crate) file: RawFd,
    pub(crate) offset: u64,
    pub(crate) alias: usize,
}

impl Memory {
    pub(crate) fn add(self, bytes: usize) -> Self {
        Self { file: self.file, offset: self.offset + bytes as u64, alias: self.alias + bytes }
    }

    /// Frees the memory of `bytes` from here, which then read as zero.
    pub(crate) fn discard(self, bytes: usize) -> Result<()> {
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: the call takes no pointer, and the file is one of our stores.
        sys::call("free", bytes, || unsafe {
            libc::fallocate(self.file, mode, self.offset as _, bytes as _) as isize
        })
        .map(drop)
    }
}

/// A memory file that grows by extents. Offsets are never reused.
pub(crate) struct Store {
    file: Arc<OwnedFd>,
    end: Mutex<u64>,
}

/// A part of a store with its alias. Dropping it frees both.
pub(crate) struct Extent {
    pub(crate) memory: Memory,
    bytes: usize,
    _alias: Reservation,
    _file: Arc<OwnedFd>,
}

impl Store {
    pub(crate) fn new(name: &str) -> Result<Self> {
        let file = memfd_create(name, MFdFlags::MFD_CLOEXEC).map_err(|cause| {
            let message = "the simulator cannot create a memory file";
            Error::with_source(ErrorKind::Unavailable, message, cause)
        })?;
        Ok(Self { file: Arc::new(file), end: Mutex::new(0) })
    }

    pub(crate) fn extend(&self, bytes: usize) -> Result<Extent> {
        let alias = Reservation::new(bytes)?;
        let file = self.file.as_raw_fd();
        let mut end = self.end.lock();
        let memory = Memory { file, offset: *end, alias: alias.start() };
        let new_end = *end + bytes.next_multiple_of(HUGE_PAGE) as u64;
        check_file_limit(new_end)?;
        // SAFETY: the file only grows, and the alias is a new reservation of this size.
        unsafe {
            sys::call("grow its store by", bytes, || libc::ftruncate(file, new_end as _) as isize)?;
            sys::attach(memory.alias, bytes, file, memory.offset)?;
            sys::protect(memory.alias, bytes, Protection::Write, None)?;
        }
        *end = new_end;
        Ok(Extent { memory, bytes, _alias: alias, _file: self.file.clone() })
    }
}

/// Growing a file past `ulimit -f` would end the process with `SIGXFSZ`.
fn check_file_limit(bytes: u64) -> Result<()> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is a valid place for the result.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    if bytes <= limit.rlim_cur {
        return Ok(());
    }
    let message = format!(
        "the simulator needs a sparse memory file of {bytes} bytes, and the file size limit is \
         {}; raise it with `ulimit -f unlimited`",
        limit.rlim_cur
    );
    Err(Error::new(ErrorKind::OutOfHostMemory, message))
}

impl Drop for Extent {
    fn drop(&mut self) {
        // After a failure the memory goes when the file is closed.
        let _ = self.memory.discard(self.bytes);
    }
}

/// The frames of one store.
pub(crate) struct Frames {
    store: Store,
    page: usize,
    slots: Mutex<Slots>,
}

#[derive(Default)]
struct Slots {
    extents: Vec<Extent>,
    free: Vec<Memory>,
    used: FxHashMap<u32, Memory>,
    /// The end of the part of the store that has ever been given memory.
    filled_to: u64,
    /// The frames that may have no memory. Creation runs under the manager's lock, so gives none.
    hollow: FxHashSet<u32>,
}

impl Frames {
    /// Each extent costs mappings, so it holds many frames.
    const PER_EXTENT: usize = 512;

    pub(crate) fn new(name: &str, page: usize) -> Result<Self> {
        Ok(Self { store: Store::new(name)?, page, slots: Mutex::default() })
    }

    pub(crate) fn create(&self, frame: Frame) -> Result<()> {
        let mut slots = self.slots.lock();
        let memory = loop {
            if let Some(memory) = slots.free.pop() {
                break memory;
            }
            let extent = self.store.extend(Self::PER_EXTENT * self.page)?;
            // Handed out in rising order, so that neighbours merge into one mapping.
            let frames = (0..Self::PER_EXTENT).rev().map(|n| extent.memory.add(n * self.page));
            slots.free.extend(frames);
            slots.extents.push(extent);
        };
        slots.used.insert(frame.id, memory);
        slots.hollow.insert(frame.id);
        Ok(())
    }

    /// Gives a frame its memory, before it is first mapped. Once the store is larger than a huge
    /// page it grows by whole ones, which cost a tenth as much to allocate.
    pub(crate) fn prepare(&self, frame: Frame) -> Result<()> {
        let memory = self.get(frame)?;
        let mut slots = self.slots.lock();
        if !slots.hollow.remove(&frame.id) {
            return Ok(());
        }
        let new = memory.offset >= slots.filled_to.max(HUGE_PAGE as u64);
        let grain = if new { HUGE_PAGE.max(self.page) } else { self.page };
        let within = memory.alias % grain.min(HUGE_PAGE);
        slots.filled_to = slots.filled_to.max(memory.offset + (grain - within) as u64);
        drop(slots);
        sys::prepare(memory.alias - within, grain);
        Ok(())
    }

    pub(crate) fn get(&self, frame: Frame) -> Result<Memory> {
        let memory = self.slots.lock().used.get(&frame.id).copied();
        memory.ok_or_else(|| Error::invalid(format!("the simulator has no {frame:?}")))
    }

    pub(crate) fn destroy(&self, frame: Frame) -> Result<()> {
        let memory = self.get(frame)?;
        memory.discard(self.page)?;
        let mut slots = self.slots.lock();
        slots.used.remove(&frame.id);
        slots.hollow.remove(&frame.id);
        slots.free.push(memory);
        Ok(())
    }
}

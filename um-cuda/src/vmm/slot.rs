//! The kinds of pinned host memory. The callers make a context current, for dropping too.
//!
//! Only the driver's own kind can be mapped in a window, but it is made at a ninth of the rate at
//! which huge pages are registered. A driver without it gets registered shared memory, which the
//! system can map a second time for views.

use std::io;
use std::sync::Arc;

use cudarc::driver::sys::{CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE};
use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED};
use libc::{PROT_NONE, PROT_READ, PROT_WRITE};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use um_core::{Error, ErrorKind, Result};

use super::memory::{Memory, Reservation, Rights};
use crate::driver::{cu, on_host, twice};

const HUGE_PAGE: u64 = 2 << 20;
const SMALL_PAGE: usize = 4096;
/// The driver's slots lie in order in reservations of this many, so that a copy can cover neighbours.
const BLOCK_SLOTS: u32 = 256;

/// One page of pinned memory, which the host and every device can use at its address.
pub(super) struct Slot {
    address: u64,
    bytes: u64,
    pinned: bool,
    kind: Kind,
}

enum Kind {
    Driver(Memory, Arc<Reservation>),
    Registered(Arc<Mapping>),
}

impl Slot {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn handle(&self) -> Option<u64> {
        match &self.kind {
            Kind::Driver(memory, _) => Some(memory.0),
            Kind::Registered(_) => None,
        }
    }

    /// Slots that one copy may cover have this in common. It may not cover two registrations.
    pub fn block(&self) -> u64 {
        match &self.kind {
            Kind::Driver(_, block) => block.base,
            Kind::Registered(_) => self.address,
        }
    }

    /// The part of freeing it that can fail. Nothing uses it.
    pub fn unpin(&mut self) -> Result<()> {
        if self.pinned {
            // SAFETY: this undoes what made the slot, and its users have ended.
            unsafe {
                match self.kind {
                    Kind::Driver(..) => cu!(cuMemUnmap(self.address, self.bytes as usize))?,
                    Kind::Registered(_) => cu!(cuMemHostUnregister(self.address as _))?,
                }
            }
        }
        self.pinned = false;
        Ok(())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if twice(|| self.unpin()).is_err() {
            // Addresses that are still mapped or registered must never be handed out again.
            match &self.kind {
                Kind::Driver(_, block) => std::mem::forget(block.clone()),
                Kind::Registered(mapping) => std::mem::forget(mapping.clone()),
            }
        }
    }
}

/// Anonymous memory, or addresses with no access.
pub(super) struct Mapping {
    start: u64,
    bytes: u64,
}

fn mapped(address: *mut libc::c_void) -> Result<u64> {
    if address == libc::MAP_FAILED {
        let cause = io::Error::last_os_error();
        return Err(Error::with_source(
            ErrorKind::OutOfHostMemory,
            format!("cannot map host memory{}", um_core::host::limits_in_force()),
            cause,
        ));
    }
    Ok(address as u64)
}

impl Mapping {
    fn new(bytes: u64, protection: i32, flags: i32) -> Result<Self> {
        let (anywhere, flags) = (std::ptr::null_mut(), flags | MAP_ANONYMOUS | MAP_NORESERVE);
        // SAFETY: the system chooses addresses that are free.
        let start = unsafe { libc::mmap(anywhere, bytes as usize, protection, flags, -1, 0) };
        Ok(Self { start: mapped(start)?, bytes })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the addresses are ours, and nothing uses them.
        unsafe { libc::munmap(self.start as _, self.bytes as usize) };
    }
}

/// A region's host addresses, where slots are shown.
pub(super) enum Gallery {
    Driver(Reservation),
    System(Mapping),
}

impl Gallery {
    pub fn address(&self) -> u64 {
        match self {
            Self::Driver(addresses) => addresses.base,
            Self::System(addresses) => addresses.start,
        }
    }
}

/// Makes slots, and maps them at other addresses.
#[derive(Default)]
pub(super) struct Maker {
    pub page_bytes: u64,
    /// If the driver has host memory that maps: its NUMA node, and who may use it.
    driver: Option<(i32, Rights)>,
    blocks: Mutex<FxHashMap<u32, Arc<Reservation>>>,
}

impl Maker {
    pub fn new(page_bytes: u64, driver: Option<(i32, Rights)>) -> Self {
        Self { page_bytes, driver, blocks: Mutex::default() }
    }

    pub fn gallery(&self, bytes: u64) -> Result<Gallery> {
        match self.driver {
            Some(_) => Reservation::new(bytes, self.page_bytes).map(Gallery::Driver),
            None => Mapping::new(bytes, PROT_NONE, MAP_PRIVATE).map(Gallery::System),
        }
    }

    pub fn make(&self, id: u32, mappable: bool) -> Result<Slot> {
        match self.driver {
            Some((node, _)) if mappable => self.in_driver(id, node),
            None if mappable => self.registered(MAP_SHARED, 1),
            _ => self.registered(MAP_PRIVATE, HUGE_PAGE.min(self.page_bytes)),
        }
    }

    fn in_driver(&self, id: u32, node: i32) -> Result<Slot> {
        let (bytes, mut blocks) = (self.page_bytes, self.blocks.lock());
        let block = match blocks.get(&(id / BLOCK_SLOTS)) {
            Some(block) => block.clone(),
            None => {
                let block = Reservation::new(u64::from(BLOCK_SLOTS) * bytes, bytes);
                blocks.entry(id / BLOCK_SLOTS).or_insert(block.map_err(on_host)?.into()).clone()
            }
        };
        drop(blocks);
        let address = block.base + u64::from(id % BLOCK_SLOTS) * bytes;
        let memory = Memory::host(bytes, node)?;
        // SAFETY: the address is reserved for this slot, which has no mapping yet.
        unsafe { self.show(0, Some(memory.0), address) }?;
        Ok(Slot { address, bytes, pinned: true, kind: Kind::Driver(memory, block) })
    }

    fn registered(&self, sharing: i32, alignment: u64) -> Result<Slot> {
        let bytes = self.page_bytes;
        let mapping = Mapping::new(bytes + alignment - 1, PROT_READ | PROT_WRITE, sharing)?;
        let address = mapping.start.next_multiple_of(alignment);
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the range lies in the new mapping, and is unregistered before that goes.
        unsafe {
            // A fork would copy all private memory that is pinned.
            for advice in [libc::MADV_HUGEPAGE, libc::MADV_DONTFORK] {
                libc::madvise(mapping.start as _, mapping.bytes as usize, advice);
            }
            // Touched first, or the driver would fault it in while it holds up every other thread.
            for page in (address..address + bytes).step_by(SMALL_PAGE) {
                (page as *mut u8).write_volatile(0);
            }
            cu!(cuMemHostRegister_v2(address as _, bytes as usize, flags)).map_err(on_host)?;
        }
        Ok(Slot { address, bytes, pinned: true, kind: Kind::Registered(mapping.into()) })
    }

    /// Maps a mappable slot, which has the address `own` and this handle, at `address` too.
    ///
    /// # Safety
    ///
    /// `address` must be a page of a gallery or a block, with no mapping.
    pub unsafe fn show(&self, own: u64, handle: Option<u64>, address: u64) -> Result<()> {
        let bytes = self.page_bytes as usize;
        let Some(((_, rights), handle)) = self.driver.as_ref().zip(handle) else {
            let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            // SAFETY: the caller vouches for the address. An old size of 0 leaves the old mapping.
            return mapped(unsafe { libc::mremap(own as _, 0, bytes, flags, address) }).map(drop);
        };
        // SAFETY: the caller vouches for the address.
        unsafe { cu!(cuMemMap(address, bytes, 0, handle, 0)) }.map_err(on_host)?;
        rights.grant(address, self.page_bytes).map_err(|error| {
            // SAFETY: the mapping was just made, and nothing has used it.
            let _ = twice(|| unsafe { self.hide(address) });
            on_host(error)
        })
    }

    /// Undoes [`show`](Self::show).
    ///
    /// # Safety
    ///
    /// A slot must be shown at `address`, and nothing may use it there.
    pub unsafe fn hide(&self, address: u64) -> Result<()> {
        let bytes = self.page_bytes as usize;
        let flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        // SAFETY: the caller vouches for the mapping, and its addresses stay reserved.
        unsafe {
            match self.driver {
                Some(_) => cu!(cuMemUnmap(address, bytes)),
                None => mapped(libc::mmap(address as _, bytes, PROT_NONE, flags, -1, 0)).map(drop),
            }
        }
    }
}

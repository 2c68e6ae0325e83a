//! A region's own host pages, pinned one at a time behind one permanent address.

use std::mem::ManuallyDrop;

use cudarc::driver::sys::CU_MEMHOSTREGISTER_PORTABLE;
use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use um_core::{Error, ErrorKind, Result};

use super::memory::{Memory, Reservation, Rights};
use crate::driver::{cu, on_host, twice};

/// The callers make a context current for every call here, dropping included.
pub(super) struct HostPages {
    page_bytes: u64,
    /// By offset. The memory is `None` for a registered page.
    pages: Mutex<FxHashMap<u64, Option<Memory>>>,
    /// Never freed while it has pages: such addresses must not be handed out again.
    space: ManuallyDrop<Space>,
}

enum Space {
    /// The driver's host memory, which can be mapped in a window too.
    Driver { addresses: Reservation, node: i32, rights: Rights },
    /// Ordinary memory that is registered, for drivers without the former.
    Registered(MmapRaw),
}

impl HostPages {
    pub fn in_driver(bytes: u64, page_bytes: u64, node: i32, rights: Rights) -> Result<Self> {
        let space = Space::Driver { addresses: Reservation::new(bytes, page_bytes)?, node, rights };
        Ok(Self { page_bytes, pages: Mutex::default(), space: ManuallyDrop::new(space) })
    }

    pub fn registered(bytes: u64, page_bytes: u64) -> Result<Self> {
        let mapping = MmapOptions::new().len(bytes as usize).no_reserve_swap().map_anon().map_err(
            |cause| {
                Error::with_source(
                    ErrorKind::OutOfHostMemory,
                    "cannot reserve host addresses",
                    cause,
                )
            },
        )?;
        Ok(Self {
            page_bytes,
            pages: Mutex::default(),
            space: ManuallyDrop::new(Space::Registered(mapping.into())),
        })
    }

    pub fn address(&self) -> u64 {
        match &*self.space {
            Space::Driver { addresses, .. } => addresses.base,
            Space::Registered(mapping) => mapping.as_ptr() as u64,
        }
    }

    /// Whether one copy may cover several pages. It may not cover several registrations.
    pub fn is_seamless(&self) -> bool {
        matches!(*self.space, Space::Driver { .. })
    }

    /// The driver's handle for a committed page.
    pub fn handle(&self, offset: u64) -> Option<u64> {
        Some(self.pages.lock().get(&offset)?.as_ref()?.0)
    }

    pub fn commit(&self, offset: u64) -> Result<()> {
        let (address, bytes) = (self.address() + offset, self.page_bytes as usize);
        let memory = match &*self.space {
            Space::Driver { node, rights, .. } => {
                let memory = Memory::host(self.page_bytes, *node)?;
                // SAFETY: the address is one of our reserved pages, and has no mapping.
                unsafe { cu!(cuMemMap(address, bytes, 0, memory.0, 0)) }.map_err(on_host)?;
                if let Err(error) = rights.grant(address, self.page_bytes) {
                    // SAFETY: the mapping was just made, and nothing has used it.
                    let _ = twice(|| unsafe { cu!(cuMemUnmap(address, bytes)) });
                    return Err(on_host(error));
                }
                Some(memory)
            }
            Space::Registered(_) => {
                // SAFETY: the page is part of our mapping, and is unregistered before that goes.
                unsafe {
                    cu!(cuMemHostRegister_v2(address as _, bytes, CU_MEMHOSTREGISTER_PORTABLE))
                }
                .map_err(on_host)?;
                None
            }
        };
        self.pages.lock().insert(offset, memory);
        Ok(())
    }

    /// Frees a page that nothing uses.
    pub fn decommit(&self, offset: u64) -> Result<()> {
        let (address, bytes) = (self.address() + offset, self.page_bytes as usize);
        // SAFETY: the page is committed, and no view, copy or kernel uses it.
        unsafe {
            match &*self.space {
                Space::Driver { .. } => cu!(cuMemUnmap(address, bytes))?,
                Space::Registered(mapping) => {
                    cu!(cuMemHostUnregister(address as _))?;
                    let _ = mapping.unchecked_advise_range(
                        UncheckedAdvice::DontNeed,
                        offset as usize,
                        bytes,
                    );
                }
            }
        }
        self.pages.lock().remove(&offset);
        Ok(())
    }
}

impl Drop for HostPages {
    fn drop(&mut self) {
        for offset in self.pages.get_mut().keys().copied().collect::<Vec<_>>() {
            let _ = twice(|| self.decommit(offset));
        }
        if self.pages.get_mut().is_empty() {
            // SAFETY: this is the field's last use.
            unsafe { ManuallyDrop::drop(&mut self.space) };
        }
    }
}

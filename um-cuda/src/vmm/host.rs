//! The slots of pinned host memory, and which page has each.
//!
//! Copies use a slot's own address, so it changes pages with no driver call. It is mapped at a
//! page's host address only for a view, and that mapping stays until either is needed for another.

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use um_core::backend::{HostSlots, RegionId, Span};
use um_core::{Error, Result};

use super::CudaBackend;
use super::slot::{Maker, Slot};

#[derive(Default)]
pub(super) struct HostPages {
    shown: Mutex<Shown>,
    table: Mutex<Table>,
    pub maker: Maker,
}

#[derive(Default)]
struct Table {
    slots: FxHashMap<u32, Slot>,
    /// By the engine's address of their page.
    attached: FxHashMap<u64, u32>,
}

/// The slots that are mapped at host addresses.
#[derive(Default)]
struct Shown {
    by_address: FxHashMap<u64, u32>,
    by_slot: FxHashMap<u32, (RegionId, u64)>,
}

impl HostPages {
    pub fn new(maker: Maker) -> Self {
        Self { maker, ..Self::default() }
    }

    fn with_slot<T>(&self, part: Span, read: impl FnOnce(&Slot) -> T) -> Option<T> {
        let table = self.table.lock();
        let page = part.start & !(self.maker.page_bytes - 1);
        table.slots.get(table.attached.get(&page)?).map(read)
    }

    /// The driver's handle for a page's memory, if it is mappable.
    pub fn handle(&self, page: Span) -> Option<u64> {
        self.with_slot(page, Slot::handle)?
    }

    /// Cuts `span` into the parts that one copy can cover, each with its address.
    pub fn parts(&self, span: Span) -> Result<SmallVec<[(Span, u64); 4]>> {
        let mut parts = SmallVec::<[(Span, u64); 4]>::new();
        let mut last_block = None;
        for part in span.split(self.maker.page_bytes) {
            let slot = self.with_slot(part, |slot| (slot.address(), slot.block()));
            let (start, block) =
                slot.ok_or_else(|| Error::invalid(format!("{part:?} has no host page")))?;
            let address = start + part.start % self.maker.page_bytes;
            match parts.last_mut() {
                Some((last, at)) if Some(block) == last_block && *at + last.len() == address => {
                    last.end = part.end;
                }
                _ => parts.push((part, address)),
            }
            last_block = Some(block);
        }
        Ok(parts)
    }

    pub fn detach(&self, page: Span) {
        self.table.lock().attached.remove(&page.start);
    }

    fn hide(&self, shown: &mut Shown, slot: u32) -> Result<()> {
        if let Some(&(_, address)) = shown.by_slot.get(&slot) {
            // SAFETY: the slot is shown there for a page that has lost it, so no view is open.
            unsafe { self.maker.hide(address) }?;
            shown.by_slot.remove(&slot);
            shown.by_address.remove(&address);
        }
        Ok(())
    }

    /// Detaches the slots of a region, and removes the mappings at its host addresses.
    pub fn forget(&self, region: RegionId) -> Result<()> {
        self.table.lock().attached.retain(|page, _| RegionId::of(*page) != region);
        let mut shown = self.shown.lock();
        let inside = shown.by_slot.iter().filter(|(_, (of, _))| *of == region);
        let slots: Vec<u32> = inside.map(|(slot, _)| *slot).collect();
        slots.into_iter().try_for_each(|slot| self.hide(&mut shown, slot))
    }
}

impl CudaBackend {
    /// Frees a slot's memory, or gives it back.
    fn free_slot(&self, id: u32, mut slot: Slot) -> Result<(), (Slot, Error)> {
        let mut free = || {
            self.host.hide(&mut self.host.shown.lock(), id)?;
            if let Some(handle) = slot.handle() {
                self.links.iter().try_for_each(|link| link.windows.lock().unmap_memory(handle))?;
            }
            slot.unpin()
        };
        free().map_err(|error| (slot, error))
    }
}

impl HostSlots for CudaBackend {
    fn create(&self, slot: u32, mappable: bool) -> Result<()> {
        let _current = self.enter()?;
        let made = self.host.maker.make(slot, mappable)?;
        self.host.table.lock().slots.insert(slot, made);
        Ok(())
    }

    fn destroy(&self, id: u32) -> Result<()> {
        let _current = self.enter()?;
        let Some(slot) = self.host.table.lock().slots.remove(&id) else { return Ok(()) };
        self.free_slot(id, slot).map_err(|(slot, error)| {
            self.host.table.lock().slots.insert(id, slot);
            error
        })
    }

    fn attach(&self, slot: u32, page: Span) {
        self.host.table.lock().attached.insert(page.start, slot);
    }

    fn address(&self, slot: u32) -> Option<u64> {
        self.host.table.lock().slots.get(&slot).map(Slot::address)
    }

    fn make_mappable(&self, id: u32) -> Result<()> {
        let _current = self.enter()?;
        let new = self.host.maker.make(id, true)?;
        let old = self.address(id);
        let old = old.ok_or_else(|| Error::invalid(format!("there is no host slot {id}")))?;
        let bytes = self.page_bytes as usize;
        // SAFETY: both are whole slots, and nothing else is using either.
        unsafe { std::ptr::copy_nonoverlapping(old as *const u8, new.address() as *mut u8, bytes) };
        let old = self.host.table.lock().slots.insert(id, new);
        drop(old);
        Ok(())
    }

    fn show(&self, id: u32, page: Span) -> Result<()> {
        let address = self.region(page)?.host.address() + page.offset();
        let (host, mut shown) = (&self.host, self.host.shown.lock());
        let earlier = shown.by_address.get(&address).copied();
        if earlier == Some(id) {
            return Ok(());
        }
        let _current = self.enter()?;
        earlier.into_iter().chain([id]).try_for_each(|slot| host.hide(&mut shown, slot))?;
        let slot = host.with_slot(page, |slot| (slot.address(), slot.handle()));
        let (own, handle) = slot.ok_or_else(|| Error::invalid("the page has no host slot"))?;
        // SAFETY: the address is a page of the region's host addresses, and has no mapping.
        unsafe { host.maker.show(own, handle, address) }?;
        shown.by_address.insert(address, id);
        shown.by_slot.insert(id, (page.region(), address));
        Ok(())
    }
}

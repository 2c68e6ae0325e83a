//! The host pages that exist: which page has each, the spare ones, and threads that make more.
//!
//! The engine is *promised* a page when it decides, so running out is a refusal. The page gets a
//! *slot* later, at the first step that touches its host side, and by then the steps that release
//! other pages have run. So a slot passes from page to page with no driver call, and nobody waits:
//! the slot's earlier users are among the fences of the steps that write to it.
//!
//! There are always as many slots as promises, or as the limit allows. The engine keeps to that limit.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use lru::LruCache;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use super::hazards::{Fences, wait_for};
use crate::backend::{Backend, RegionId, Span};
use crate::{Error, Result};

/// Spare slots beyond this much go back to the system, unless there is a program's heap.
const SPARE_BYTES: u64 = 256 << 20;
/// A program's first step sends data as fast as the link takes it. So with this much promised, a
/// heap's stock runs twice as far ahead, up to a limit, on several threads.
const AHEAD_FROM_BYTES: u64 = 32 << 20;
const HEAP_AHEAD_BYTES: u64 = 4 << 30;
const HEAP_MAKERS: usize = 4;

struct Slot {
    id: u32,
    mappable: bool,
    /// Those of its earlier pages that may not have ended.
    earlier_users: Fences,
}

pub(super) struct Stock {
    backend: Arc<dyn Backend>,
    page_bytes: u64,
    /// Locked last, and never while waiting for a fence.
    slots: Mutex<Slots>,
    /// Signals that a slot has been made, or could not be.
    made: Condvar,
}

struct Slots {
    page_bytes: u64,
    limit: u64,
    /// What of the limit is taken by other things.
    lent: u64,
    /// Pages that the engine has asked for, less those whose release has run.
    promised: usize,
    being_made: usize,
    /// By the address of their page.
    bound: FxHashMap<u64, Slot>,
    /// Oldest first. Each is still attached to its last page, which gets it back if it is in time.
    released: LruCache<Span, Slot>,
    unused: VecDeque<Slot>,
    vacant_ids: BTreeSet<u32>,
    next_id: u32,
    /// The region of a program's heap. Its pages are never viewed, and seldom mapped in place.
    heap: Option<RegionId>,
    /// The host address of each region that has host pages.
    regions: FxHashMap<RegionId, u64>,
    makers: Vec<JoinHandle<()>>,
    working_makers: usize,
    /// Set when making ahead has failed, until a slot is made on demand.
    exhausted: bool,
    closed: bool,
}

impl Slots {
    fn len(&self) -> usize {
        self.bound.len() + self.released.len() + self.unused.len()
    }

    /// A heap leaves room for one more, which a slot is copied to when it is made mappable.
    fn most(&self) -> usize {
        let pages = self.limit.saturating_sub(self.lent) / self.page_bytes;
        (pages as usize).saturating_sub(self.heap.is_some().into())
    }

    fn needed(&self) -> usize {
        self.promised.min(self.most())
    }
}

impl Stock {
    pub fn new(backend: Arc<dyn Backend>, page_bytes: u64, limit: u64) -> Arc<Self> {
        let slots = Mutex::new(Slots {
            page_bytes,
            limit,
            lent: 0,
            promised: 0,
            being_made: 0,
            bound: FxHashMap::default(),
            released: LruCache::unbounded(),
            unused: VecDeque::new(),
            vacant_ids: BTreeSet::new(),
            next_id: 0,
            heap: None,
            regions: FxHashMap::default(),
            makers: Vec::new(),
            working_makers: 0,
            exhausted: false,
            closed: false,
        });
        Arc::new(Self { backend, page_bytes, slots, made: Condvar::new() })
    }

    pub fn bytes(&self) -> u64 {
        self.slots.lock().len() as u64 * self.page_bytes
    }

    pub fn add_heap(&self, region: RegionId) {
        self.slots.lock().heap = Some(region);
    }

    pub fn add_region(&self, region: RegionId, host_address: u64) {
        self.slots.lock().regions.insert(region, host_address);
    }

    /// Takes bytes out of the limit. Returns false if there are too many slots for the rest, until
    /// queued releases have run and [`shrink`](Self::shrink) is called after their users.
    pub fn lend(&self, bytes: u64) -> bool {
        let mut slots = self.slots.lock();
        slots.lent += bytes;
        self.made.wait_while(&mut slots, |slots| {
            slots.being_made > 0 && slots.len() + slots.being_made > slots.most()
        });
        slots.promised <= slots.most()
            && self.trim(&mut slots).is_ok()
            && slots.len() <= slots.most()
    }

    pub fn take_back(&self, bytes: u64) {
        self.slots.lock().lent -= bytes;
    }

    pub fn users_of_spares(&self) -> Fences {
        let slots = self.slots.lock();
        let spares = slots.unused.iter().chain(slots.released.iter().map(|(_, slot)| slot));
        spares.flat_map(|slot| slot.earlier_users.iter().cloned()).collect()
    }

    pub fn shrink(&self) -> Result<()> {
        self.trim(&mut self.slots.lock())
    }

    /// Where the host can use a page that has a slot.
    pub fn address(&self, page: Span) -> Option<u64> {
        let slots = self.slots.lock();
        match self.backend.host_slots() {
            Some(backend) => backend.address(slots.bound.get(&page.start)?.id),
            None => Some(slots.regions.get(&page.region())? + page.offset()),
        }
    }

    fn pages(&self, bytes: u64) -> usize {
        (bytes / self.page_bytes) as usize
    }

    /// Makes sure that one more page will find a slot.
    pub fn promise(self: &Arc<Self>) -> Result<()> {
        let mut slots = self.slots.lock();
        slots.promised += 1;
        while slots.len() < slots.needed() {
            if slots.being_made > 0 {
                self.made.wait(&mut slots);
            } else {
                self.make_one(&mut slots).inspect_err(|_| slots.promised -= 1)?;
                slots.exhausted = false;
            }
        }
        self.start_makers(&mut slots);
        Ok(())
    }

    fn make_one(&self, slots: &mut MutexGuard<'_, Slots>) -> Result<()> {
        let id = slots.vacant_ids.pop_first().unwrap_or_else(|| {
            slots.next_id += 1;
            slots.next_id - 1
        });
        let Some(backend) = self.backend.host_slots() else {
            slots.unused.push_back(Slot { id, mappable: true, earlier_users: Fences::new() });
            return Ok(());
        };
        let mappable = slots.heap.is_none();
        slots.being_made += 1;
        let made = MutexGuard::unlocked(slots, || backend.create(id, mappable));
        slots.being_made -= 1;
        self.made.notify_all();
        made.inspect_err(|_| _ = slots.vacant_ids.insert(id))?;
        slots.unused.push_back(Slot { id, mappable, earlier_users: Fences::new() });
        Ok(())
    }

    /// How many more slots should be started now.
    fn lacking(&self, slots: &Slots) -> usize {
        if slots.heap.is_none()
            || slots.exhausted
            || slots.closed
            || slots.promised < self.pages(AHEAD_FROM_BYTES)
        {
            return 0;
        }
        let ahead = (2 * slots.promised).min(self.pages(HEAP_AHEAD_BYTES));
        (slots.promised + ahead).min(slots.most()).saturating_sub(slots.len() + slots.being_made)
    }

    fn start_makers(self: &Arc<Self>, slots: &mut Slots) {
        while self.backend.host_slots().is_some()
            && slots.working_makers < HEAP_MAKERS.min(self.lacking(slots))
        {
            let stock = self.clone();
            let maker = thread::Builder::new().name("um-stock".into());
            let Ok(maker) = maker.spawn(move || stock.make_ahead()) else { return };
            slots.makers.extract_if(.., |maker| maker.is_finished()).for_each(drop);
            slots.makers.push(maker);
            slots.working_makers += 1;
        }
    }

    fn make_ahead(&self) {
        let mut slots = self.slots.lock();
        while self.lacking(&slots) > 0 {
            if let Err(error) = self.make_one(&mut slots) {
                tracing::debug!(%error, "host pages will be made as they are needed");
                slots.exhausted = true;
            }
        }
        slots.working_makers -= 1;
    }

    /// Ends the threads that make slots.
    pub fn close(&self) {
        let mut slots = self.slots.lock();
        slots.closed = true;
        let makers = std::mem::take(&mut slots.makers);
        drop(slots);
        makers.into_iter().for_each(|maker| drop(maker.join()));
    }

    fn page_of(&self, part: Span) -> Span {
        let start = part.start & !(self.page_bytes - 1);
        Span { start, end: start + self.page_bytes }
    }

    /// Gives slots to the pages of `span` that have none, and adds their earlier users to `after`.
    /// Only the thread that runs steps calls it.
    pub fn bind(&self, span: Span, after: &mut Fences) -> Result<()> {
        for page in span.split(self.page_bytes).map(|part| self.page_of(part)) {
            let mut slots = self.slots.lock();
            if !slots.regions.contains_key(&page.region()) {
                break;
            }
            if !slots.bound.contains_key(&page.start) {
                self.attach(&mut slots, page)?;
            }
            let may_be_viewed =
                ![slots.heap, Some(RegionId::SHELVES)].contains(&Some(page.region()));
            let Some(slot) = slots.bound.get_mut(&page.start) else { continue };
            slot.earlier_users.retain(|user| !user.has_passed());
            after.extend(slot.earlier_users.iter().cloned());
            if may_be_viewed && !slot.mappable {
                drop(slots);
                self.make_mappable(page, after)?;
            }
        }
        Ok(())
    }

    fn attach(&self, slots: &mut MutexGuard<'_, Slots>, page: Span) -> Result<()> {
        // The promise was made while the room was still lent.
        while slots.len() == slots.bound.len() {
            if slots.being_made > 0 { self.made.wait(slots) } else { self.make_one(slots)? }
        }
        let slot = match slots.released.pop(&page) {
            Some(own) => own,
            None => {
                let slot = self.take_spare(slots)?;
                self.backend.host_slots().inspect(|backend| backend.attach(slot.id, page));
                slot
            }
        };
        slots.bound.insert(page.start, slot);
        Ok(())
    }

    /// The slot that has been idle for longest, taken from its last page.
    fn take_spare(&self, slots: &mut Slots) -> Result<Slot> {
        if let Some(slot) = slots.unused.pop_front() {
            return Ok(slot);
        }
        slots.released.peek_lru().map_or(Ok(()), |(page, _)| self.backend.decommit(*page))?;
        let oldest = slots.released.pop_lru().map(|(_, slot)| slot);
        oldest.ok_or_else(|| Error::invalid("there is no spare host page"))
    }

    /// Lets the slots of `span` be mapped in place. For one that cannot be yet, it waits for `users`.
    pub fn make_mappable(&self, span: Span, users: &Fences) -> Result<()> {
        let Some(backend) = self.backend.host_slots() else { return Ok(()) };
        for page in span.split(self.page_bytes) {
            let slots = self.slots.lock();
            let slot = slots.bound.get(&page.start).filter(|slot| !slot.mappable);
            let Some(id) = slot.map(|slot| slot.id) else { continue };
            drop(slots);
            wait_for(users)?;
            backend.make_mappable(id)?;
            self.slots.lock().bound.entry(page.start).and_modify(|slot| slot.mappable = true);
        }
        Ok(())
    }

    /// Makes the pages of `span`, which have slots, usable at their host address.
    pub fn show(&self, span: Span) -> Result<()> {
        let Some(backend) = self.backend.host_slots() else { return Ok(()) };
        if !self.slots.lock().regions.contains_key(&span.region()) {
            return Ok(());
        }
        span.split(self.page_bytes).map(|part| self.page_of(part)).try_for_each(|page| {
            let id = self.slots.lock().bound.get(&page.start).map(|slot| slot.id);
            backend.show(id.ok_or_else(|| Error::invalid("the page has no host page"))?, page)
        })
    }

    /// Ends the promise of a page. Its slot is free for another, after `last_users`.
    pub fn release(&self, page: Span, last_users: &Fences) {
        let mut slots = self.slots.lock();
        slots.promised -= 1;
        if let Some(mut slot) = slots.bound.remove(&page.start) {
            // Without slots, memory never passes from one address to another.
            if self.backend.host_slots().is_some() {
                slot.earlier_users.retain(|user| !last_users.contains(user));
                slot.earlier_users.extend(last_users.iter().cloned());
            }
            slots.released.put(page, slot);
        }
        // A slot that cannot be freed now is tried again at the next release.
        let _ = self.trim(&mut slots);
    }

    /// Frees spare slots, oldest first, until there are few enough or one is still in use.
    fn trim(&self, slots: &mut Slots) -> Result<()> {
        let spare = if slots.heap.is_some() { usize::MAX } else { self.pages(SPARE_BYTES) };
        while slots.len() > slots.promised.saturating_add(spare).min(slots.most()) {
            let next = slots.unused.front().or(slots.released.peek_lru().map(|(_, slot)| slot));
            if !next.is_some_and(|slot| slot.earlier_users.iter().all(|user| user.has_passed())) {
                break;
            }
            self.destroy_spare(slots)?;
        }
        Ok(())
    }

    fn destroy_spare(&self, slots: &mut Slots) -> Result<()> {
        let slot = self.take_spare(slots)?;
        match self.backend.host_slots().map_or(Ok(()), |backend| backend.destroy(slot.id)) {
            Ok(()) => _ = slots.vacant_ids.insert(slot.id),
            Err(error) => {
                slots.unused.push_front(slot);
                return Err(error);
            }
        }
        Ok(())
    }

    /// Forgets a region that the back end is about to release. Its pages have all been released.
    pub fn forget(&self, region: RegionId) {
        let mut slots = self.slots.lock();
        let pages = slots.released.iter().map(|(page, _)| *page);
        for page in pages.filter(|page| page.region() == region).collect::<Vec<_>>() {
            let slot = slots.released.pop(&page);
            slots.unused.extend(slot);
        }
        slots.regions.remove(&region);
        slots.heap.take_if(|heap| *heap == region);
        let _ = self.trim(&mut slots);
    }
}

//! Which of the pages on the device have frames, and which are parked.
//!
//! A page is parked only when a frame is needed, so data that fits stays plain, and past the budget
//! no more is packed than it takes. The policy is asked for a victim only when nothing is left to
//! park. Pages that have been unpacked are *thawed*: they keep their heads, and take turns in a few
//! frames. Each gets the frame that it had last time, so a steady pass makes no mapping call.
//!
//! A page that is used far more often than those that cross the link stays plain, since unpacking
//! it each time would cost more than its room is worth.

use lru::LruCache;
use rustc_hash::{FxBuildHasher, FxHashMap};

use smallvec::SmallVec;

use super::DEVICE;
use super::copies::PackedCopy;
use super::shelves::Cell;
use crate::engine::place::Place;
use crate::engine::pool::State;
use crate::engine::table::grown;
use crate::engine::{Engine, Ranges, RegionKind, Supply};
use crate::policy::Page;
use crate::{Access, EventKind};

/// Requests for a page that are closer together than this are one use.
const BURST: u32 = 8;
/// A page is hot if it is used this many times as often as those that cross the link.
const HOT: u32 = 4;
/// How many of the oldest plain pages are looked at for one to pack.
const SEARCH: usize = 8;

type Order = LruCache<Page, (), FxBuildHasher>;

#[derive(Clone, Copy, Default)]
struct Usage {
    /// The clock at its last request, or 0.
    used_at: u32,
    /// Its longest time between uses, fading. Two uses close together in each cycle do not make it hot.
    gap: u32,
    /// How often it has crossed the link since the host used it.
    loads: u8,
    host_used: bool,
    /// Whether its last lease was by index. Unpacking a page for a few rows would not pay.
    by_index: bool,
}

pub(super) struct Tier {
    /// Counts requests for pages.
    clock: u32,
    usage: Vec<Usage>,
    /// The pages with frames that the policy knows: by last use, and by when they were thawed.
    plain: Order,
    thawed: Order,
    /// The thawed page in each frame.
    holders: FxHashMap<u32, Page>,
    /// Their frames that hold none at present, the longest idle first.
    idle: Vec<u32>,
    /// A running mean of the gaps of pages that cross the link.
    link_gap: u32,
    /// The most thawed pages that leases have lately pinned at once, and the clock at that time.
    widest: (usize, u32),
}

impl Default for Tier {
    fn default() -> Self {
        Self {
            clock: 0,
            usage: Vec::new(),
            plain: Order::unbounded_with_hasher(FxBuildHasher),
            thawed: Order::unbounded_with_hasher(FxBuildHasher),
            holders: FxHashMap::default(),
            idle: Vec::new(),
            link_gap: 0,
            widest: (1, 0),
        }
    }
}

impl Tier {
    pub fn forget(&mut self, page: Page) {
        *grown(&mut self.usage, page) = Usage::default();
    }

    fn usage(&self, page: Page) -> Usage {
        self.usage.get(page.index()).copied().unwrap_or_default()
    }

    pub fn is_used_by_index(&self, page: Page) -> bool {
        self.usage(page).by_index
    }

    fn age(&self, page: Page) -> u32 {
        self.clock.wrapping_sub(self.usage(page).used_at)
    }

    /// How many requests apart the page's uses are thought to be.
    fn gap(&self, page: Page) -> u32 {
        if self.usage(page).gap == 0 { u32::MAX } else { self.usage(page).gap.max(self.age(page)) }
    }

    /// All that is used as often must fit the frames too, or such pages would take turns to be plain.
    fn is_hot(&self, page: Page, frames: usize) -> bool {
        self.gap(page) < (self.link_gap / HOT).min(frames as u32 / 2)
    }
}

impl Engine {
    fn may_park(&self, page: Page) -> bool {
        self.may_pack(page) && !self.is_in_heap(page)
    }

    /// Follows a lease's or a fault's request for a page, before the page is placed.
    pub(in crate::engine) fn note_request(&mut self, page: Page, by_index: bool) {
        if !self.settings.pack {
            return;
        }
        let (slot, tier) = (self.pools[DEVICE.0].slot(page), &mut self.packing.tier);
        tier.clock = tier.clock.wrapping_add(1);
        let usage = grown(&mut tier.usage, page);
        let gap = tier.clock.wrapping_sub(usage.used_at);
        if usage.used_at != 0 && gap >= BURST {
            usage.gap = gap.max(usage.gap - usage.gap / 8);
            if slot.prefetched || slot.state == State::Absent && !slot.parked {
                tier.link_gap = tier.link_gap - tier.link_gap / 16 + gap / 16;
            }
        }
        (usage.used_at, usage.by_index) = (tier.clock, by_index);
        if slot.state == State::Paged && !tier.thawed.contains(&page) {
            tier.plain.put(page, ());
        }
    }

    pub(in crate::engine) fn note_host_request(&mut self, page: Page) {
        if self.settings.pack {
            let usage = grown(&mut self.packing.tier.usage, page);
            (usage.loads, usage.host_used) = (0, true);
        }
    }

    /// Whether the page is likelier to come back to the device than to be wanted plain on the host.
    pub(super) fn streams(&self, page: Page) -> bool {
        let usage = self.packing.tier.usage(page);
        match self.region_of(page).kind {
            RegionKind::File => usage.loads >= 2 && !self.settings.files_stay,
            _ => usage.loads >= 2 || !usage.host_used,
        }
    }

    /// Gives a frame to a parked page. For the policy and the counts it has been there all along.
    pub(in crate::engine) fn thaw(&mut self, page: Page, frame: u32, state: State, demand: bool) {
        let pool = &mut self.pools[DEVICE.0];
        pool.edit(page, |slot| (slot.state, slot.frame, slot.parked) = (state, frame, false));
        if state != State::Paged {
            pool.consult(|policy, _| policy.remove(page));
        }
        if demand {
            self.hit(page, DEVICE);
        }
        self.note_frame(page, true);
    }

    /// Whether the page takes its turn in the frames of thawed pages.
    pub(in crate::engine) fn thaws(&self, page: Page) -> bool {
        self.has_packed_copy(page) && !self.is_in_heap(page)
    }

    /// Follows a page that has got a frame, from its own head if it `was_parked`.
    pub(in crate::engine) fn note_frame(&mut self, page: Page, was_parked: bool) {
        if !self.may_park(page) {
            return;
        }
        let (slot, packed) = (self.slot(page, DEVICE), self.has_packed_copy(page));
        let (pool, tier) = (&self.pools[DEVICE.0], &mut self.packing.tier);
        let loads = &mut grown(&mut tier.usage, page).loads;
        *loads = loads.saturating_add((!was_parked).into());
        if slot.state != State::Paged {
            return;
        }
        // A prefetched page may not even be mapped yet.
        if !packed || slot.prefetched && !was_parked {
            tier.plain.put(page, ());
            return;
        }
        tier.thawed.put(page, ());
        tier.holders.insert(slot.frame, page);
        let pinned = tier.thawed.iter().take_while(|(page, ())| pool.slot(**page).pins > 0).count();
        let (widest, since) = tier.widest;
        if pinned >= widest || tier.clock.wrapping_sub(since) as usize > 8 * pool.capacity {
            tier.widest = (pinned.max(widest / 2).max(1), tier.clock);
        }
        // The frame was one to spare, so one page fewer needs to be packed.
        if self.turning() > self.turning_frames()
            && !self.release_turning_frame()
            && let Some(oldest) = self.oldest_thawed().filter(|oldest| *oldest != page)
        {
            self.keep_plain(oldest);
        }
    }

    pub(in crate::engine) fn is_thawed(&self, page: Page) -> bool {
        self.settings.pack && self.packing.tier.thawed.contains(&page)
    }

    /// Follows a page that has lost its frame. Returns whether it is parked now.
    pub(in crate::engine) fn note_frame_lost(&mut self, page: Page, frame: u32) -> bool {
        if !self.settings.pack {
            return false;
        }
        let tier = &mut self.packing.tier;
        tier.plain.pop(&page);
        if tier.thawed.pop(&page).is_some() {
            tier.holders.remove(&frame);
        }
        self.has_cell(page)
    }

    /// Notes that a page is no longer on the device, if it was parked.
    pub(super) fn unpark(&mut self, page: Page) {
        let pool = &mut self.pools[DEVICE.0];
        let slot = pool.slot(page);
        if slot.parked {
            self.stats.prefetches_wasted += u64::from(slot.prefetched);
            pool.edit(page, |slot| (slot.parked, slot.prefetched) = (false, false));
            pool.consult(|policy, _| policy.remove(page));
        }
    }

    /// How many frames thawed pages take turns in: enough for a lease, and for unpacking to overlap it.
    fn turning_frames(&self) -> usize {
        let pool = &self.pools[DEVICE.0];
        self.packing.tier.widest.0 + pool.depth().min(pool.capacity / 32)
    }

    /// Whether a page may lose its frame to nothing more urgent than packing.
    fn can_park(&self, page: Page) -> bool {
        let slot = self.slot(page, DEVICE);
        slot.state == State::Paged && slot.pins == 0 && !self.last_faults.contains(&page)
    }

    fn oldest_thawed(&self) -> Option<Page> {
        self.packing
            .tier
            .thawed
            .iter()
            .rev()
            .map(|(page, ())| *page)
            .find(|page| self.can_park(*page))
    }

    /// Lets a thawed page keep its frame, and frees its cell.
    fn keep_plain(&mut self, page: Page) {
        let frame = self.slot(page, DEVICE).frame;
        if self.note_frame_lost(page, frame) {
            if self.copy_mut(page).on_host.is_empty() || self.overflows(page) {
                self.dissolve_copy(page, DEVICE.into());
            } else {
                let cell = self.take_own_cell(page);
                self.packing.on_device.recycle(cell);
            }
        }
        self.packing.tier.plain.put(page, ());
    }

    /// Whether the page has a head on the device that holds nearly all of what its frame does.
    fn has_good_head(&self, page: Page) -> bool {
        let fits = |copy: &PackedCopy| !copy.on_device.is_empty() && !self.overflows(page);
        self.copy_of(page).is_some_and(fits) && !self.is_dirty(self.page_span(page), DEVICE)
    }

    /// Takes a page's frame and leaves it on the device, packed anew unless its head will do.
    fn park(&mut self, page: Page, supply: &mut dyn Supply) -> bool {
        let anew = !self.has_good_head(page);
        if anew && !self.head_to_pack(page).is_some_and(|head| self.pack(page, head, supply)) {
            return false;
        }
        self.unmap(page, DEVICE);
        true
    }

    /// Parks a thawed page, unless it has earned its frame. Either way it is thawed no longer.
    fn park_thawed(&mut self, page: Page, supply: &mut dyn Supply) {
        let tier = &self.packing.tier;
        let coldest = tier.plain.peek_lru().map(|(coldest, ())| *coldest);
        let outranks = coldest.is_some_and(|coldest| {
            tier.gap(page) < tier.age(coldest) / 2
                && self.is_idle_plain(coldest)
                && self.head_to_pack(coldest).is_some()
        });
        if tier.is_hot(page, self.pools[DEVICE.0].capacity) || outranks {
            return self.keep_plain(page);
        }
        if let Some(head) = self.head_to_pack(page).filter(|_| !self.has_good_head(page)) {
            self.make_cells(head, 1, supply);
        }
        // It may have been a victim of that.
        if self.packing.tier.thawed.contains(&page) && !self.park(page, supply) {
            self.keep_plain(page);
        }
    }

    /// Whether a page is about to be dropped for its file again, so that packing it would be wasted.
    fn passes_through(&self, page: Page) -> bool {
        let (pool, kind) = (&self.pools[DEVICE.0], self.region_of(page).kind);
        self.settings.files_stay
            && kind == RegionKind::File
            && pool.slot(page).streamed
            && pool.is_recent(page)
    }

    /// Whether a plain page is out of the pipeline, and will stay on the device.
    fn is_idle_plain(&self, page: Page) -> bool {
        let (pool, slot) = (&self.pools[DEVICE.0], self.slot(page, DEVICE));
        self.can_park(page)
            && pool.idleness()(&slot)
            && !slot.prefetched
            && !self.passes_through(page)
    }

    /// Parks one of the plain pages that have been idle longest.
    fn park_plain(&mut self, supply: &mut dyn Supply) -> bool {
        if !self.packing.sizes.has_seen_packing || self.all_would_fit() {
            return false;
        }
        for _ in 0..SEARCH.min(self.packing.tier.plain.len()) {
            let (pool, tier) = (&self.pools[DEVICE.0], &self.packing.tier);
            let Some((&page, ())) = tier.plain.peek_lru() else { break };
            let idle = self.is_idle_plain(page);
            if idle
                && tier.age(page) >= BURST
                && !tier.is_hot(page, pool.capacity)
                && self.park(page, supply)
            {
                // The next page must find a cell with no spare frame at hand.
                let head = self.copy_mut(page).head;
                if !self.has_cells(head, 1) {
                    self.add_shelf();
                }
                return true;
            }
            if self.packing.starved {
                break;
            }
            self.packing.tier.plain.promote(&page);
        }
        false
    }

    /// Keeps the frame that has just become spare for the next thawed page, if those have too few.
    pub(in crate::engine) fn keep_turning_frame(&mut self) {
        if self.turning() < self.turning_frames() {
            let pool = &mut self.pools[DEVICE.0];
            self.packing.tier.idle.extend(pool.spare.pop());
            pool.for_packing += 1;
        }
    }

    fn take_turning_frame(&mut self, index: usize) {
        let pool = &mut self.pools[DEVICE.0];
        pool.spare.push(self.packing.tier.idle.remove(index));
        pool.for_packing -= 1;
    }

    /// Makes a spare frame of an idle one of the thawed pages, if there is one.
    pub(super) fn release_turning_frame(&mut self) -> bool {
        let any = !self.packing.tier.idle.is_empty();
        any.then(|| self.take_turning_frame(0)).is_some()
    }

    /// How many frames thawed pages have.
    fn turning(&self) -> usize {
        self.packing.tier.thawed.len() + self.packing.tier.idle.len()
    }

    /// Puts the frame that a packed page had last on top of the spare ones, if it still takes turns.
    fn recall_frame(&mut self, page: Page, supply: &mut dyn Supply) {
        let frame = self.slot(page, DEVICE).frame;
        let holder = self.packing.tier.holders.get(&frame).copied();
        if let Some(holder) = holder.filter(|holder| self.can_park(*holder)) {
            self.park_thawed(holder, supply);
        }
        if let Some(index) = self.packing.tier.idle.iter().position(|idle| *idle == frame) {
            self.take_turning_frame(index);
        }
    }

    /// Whether the budget has a frame for every page in use.
    fn all_would_fit(&self) -> bool {
        self.table.len() <= self.pools[DEVICE.0].capacity
    }

    /// Tries for a spare frame for `page`, with no page leaving the device that need not.
    pub(in crate::engine) fn squeeze(&mut self, page: Page, supply: &mut dyn Supply) {
        let thaws = self.thaws(page);
        let pool = &self.pools[DEVICE.0];
        if pool.for_packing > 0 && pool.spare.is_empty() && self.all_would_fit() {
            while let Some(thawed) = self.oldest_thawed() {
                self.keep_plain(thawed);
            }
            let _ = self.force_shelf_free(supply);
        }
        // Room that freed pages have left lets one more page stay plain.
        let roomy =
            self.packing.on_device.free >> self.page_shift > self.turning_frames() as u64 + 2;
        if self.pools[DEVICE.0].spare.is_empty() && !(roomy && self.free_shelf()) && thaws {
            self.recall_frame(page, supply);
        }
        while self.settings.pack && self.pools[DEVICE.0].spare.is_empty() {
            let turning = self.turning_frames();
            let enough = self.turning() + usize::from(thaws) > turning;
            if (thaws || enough) && self.release_turning_frame() {
                break;
            } else if let Some(page) = self.oldest_thawed().filter(|_| enough) {
                self.park_thawed(page, supply);
            } else if !self.park_plain(supply) {
                break;
            }
        }
    }

    /// Makes a spare frame of a shelf, if evictions have left room for that and one more page.
    pub(in crate::engine) fn free_spare_shelf(&mut self) -> bool {
        self.packing.on_device.free >= 2 * self.settings.page_bytes && self.free_shelf()
    }

    /// Follows an eviction for the sake of a frame: it may have freed a cell, or be needed for one.
    pub(in crate::engine) fn settle_shelves(&mut self) {
        if self.pools[DEVICE.0].spare.is_empty() {
            self.free_spare_shelf();
        } else if self.packing.starved {
            self.add_shelf();
        }
    }

    /// Whether `count` cells can be had.
    pub(super) fn has_cells(&mut self, head: u64, count: usize) -> bool {
        let cells: SmallVec<[Cell; 2]> = (0..count).map_while(|_| self.take_cell(head)).collect();
        let all = cells.len() == count;
        cells.into_iter().rev().for_each(|cell| self.packing.on_device.put_back(cell));
        all
    }

    /// Sees that `count` cells can be had, if that takes no page out of the pipeline.
    fn make_cells(&mut self, head: u64, count: usize, supply: &mut dyn Supply) -> bool {
        while !self.has_cells(head, count) {
            if self.add_frame(None, DEVICE, supply).is_ok() && self.add_shelf()
                || self.park_plain(supply)
            {
                continue;
            }
            let spared = self.last_faults.clone();
            let victim = self.pools[DEVICE.0].victim(false, &spared);
            if victim.is_none_or(|victim| self.evict(victim, DEVICE, supply).is_err()) {
                return false;
            }
        }
        true
    }

    /// Copies a page's head to the device, if it is only on the host and that is the best way in.
    fn stage(&mut self, page: Page, supply: &mut dyn Supply) -> bool {
        let Some(head) = self.head_to_fetch(page) else { return false };
        // The second is for the next page to be packed. Making room may have come to the host limit,
        // and so unpacked every page.
        let room = self.make_cells(head, 2, supply) && self.has_packed_copy(page);
        let Some(cell) = room.then(|| self.take_cell(head)).flatten() else { return false };
        self.copy_head_in(page, &cell);
        self.give_cell(page, cell);
        true
    }

    /// The length of a page's head, if it is only on the host and is shorter than what it stands for.
    pub(in crate::engine) fn head_to_fetch(&self, page: Page) -> Option<u64> {
        let head = self.copy_of(page).filter(|copy| copy.on_device.is_empty())?.head;
        let plain =
            self.written_bytes(page, |at| at.contains(Place::Packed) && !at.contains(DEVICE));
        (head < plain
            && !self.all_would_fit()
            && self.may_park(page)
            && self.standing(page, DEVICE) == State::Paged)
            .then_some(head)
    }

    /// Brings in the heads of the pages that a lease has given frames, unless it replaces them.
    pub(in crate::engine) fn stage_for_lease(
        &mut self,
        pages: impl Iterator<Item = Page>,
        ranges: &Ranges,
        supply: &mut dyn Supply,
    ) {
        if self.packing.copies.is_empty() {
            return;
        }
        for page in pages {
            let bytes = self.page_bytes(page);
            let replaced = ranges
                .iter()
                .any(|(span, access)| *access == Access::Overwrite && span.clip(bytes) == bytes);
            if !replaced && self.slot(page, DEVICE).state.is_resident() {
                self.stage(page, supply);
            }
        }
    }

    /// Prefetches a page's head alone, so that it takes no frame until it is used.
    pub(in crate::engine) fn prefetch_parked(
        &mut self,
        page: Page,
        supply: &mut dyn Supply,
    ) -> bool {
        if !self.stage(page, supply) {
            return false;
        }
        let pool = &mut self.pools[DEVICE.0];
        pool.loads = pool.loads.wrapping_add(1);
        let (loaded_at, kept_at) = (pool.loads, pool.turn);
        pool.edit(page, |slot| {
            (slot.parked, slot.prefetched, slot.loaded_at, slot.kept_at) =
                (true, true, loaded_at, kept_at);
        });
        pool.reconfigure();
        self.introduce(page, DEVICE, false);
        self.pools[DEVICE.0].consult(|policy, _| policy.prefetched(page));
        let loads = &mut grown(&mut self.packing.tier.usage, page).loads;
        *loads = loads.saturating_add(1);
        self.note(EventKind::Prefetch, DEVICE, self.page_span(page));
        true
    }
}

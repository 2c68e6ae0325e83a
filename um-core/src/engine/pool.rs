//! One device's frames: which page has which, who has pinned it, and which page should leave.
//!
//! The policy and the prefetcher are user code. They are only called through `consult` and
//! `call_prefetcher`, which survive a panic, and their answers are checked.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::heat::{Cooling, Heat};
use super::ring::Ring;
use super::spares::Spares;
use super::table::grown;
use crate::policy::{self, Page, Policy, Setting};
use crate::prefetch::Prefetcher;

/// How a page is mapped in a device's window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum State {
    #[default]
    Absent,
    /// Its host page is mapped.
    InPlace,
    /// It has a staged frame.
    Staged,
    /// It has a frame, and the policy knows of it.
    Paged,
    /// It has a frame, and the heap's plan says when it leaves.
    Planned,
    /// It has a frame, which it loses only when no `Paged` page can go.
    Preferred,
    /// It has a frame and keeps it: pinned by advice, or always mapped.
    Fixed,
}

impl State {
    /// Whether the page has a frame that counts against the budget.
    pub fn is_resident(self) -> bool {
        matches!(self, Self::Paged | Self::Planned | Self::Preferred | Self::Fixed)
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Slot {
    pub state: State,
    /// Its frame, or the last one that it had.
    pub frame: u32,
    /// Open leases, whatever the state.
    pub pins: u32,
    /// The pool's `loads` when the page got its frame.
    pub loaded_at: u32,
    /// The pool's `turn` when the page was last used or expected.
    pub kept_at: u32,
    pub prefetched: bool,
    /// Whether it lost its last frame soon after getting it.
    pub streamed: bool,
    pub heat: Heat,
    /// Set on the pages of the lease being opened, to find those that two ranges share.
    pub listed: bool,
    /// Whether its latest request writes it.
    pub writes: bool,
    /// Whether the policy knows its origin.
    pub located: bool,
    /// Whether the policy knows it as dirty, which only a `Paged` page can be.
    pub dirty: bool,
    /// Whether it is on the device packed, with no frame. The policy then knows of it.
    pub parked: bool,
}

impl Slot {
    /// Whether using it needs nothing from the host.
    pub fn is_on_device(&self) -> bool {
        self.state.is_resident() || self.parked
    }

    /// Whether the policy knows of it.
    fn is_managed(&self) -> bool {
        self.state == State::Paged || self.parked
    }

    pub fn is_held(&self) -> bool {
        self.state == State::Fixed || self.state.is_resident() && self.pins > 0
    }
}

pub(super) struct Pool {
    /// Frames that the budget allows.
    pub capacity: usize,
    /// Frames that exist and have no page.
    pub spare: Spares,
    pub resident: usize,
    pub parked: usize,
    /// Frames that hold packed pages, or wait for one to be unpacked.
    pub for_packing: usize,
    /// Resident pages that cannot be evicted.
    pub held: usize,
    /// Pages that the policy knows as dirty.
    pub dirty: usize,
    pub staged: BTreeSet<Page>,
    /// Counts pages that got a frame.
    pub loads: u32,
    /// Counts leases and faults.
    pub turn: u32,
    pub errors: u64,
    pub ring: Ring,
    pub cooling: Cooling,
    paged: usize,
    paged_and_free: usize,
    preferred_and_free: BTreeSet<Page>,
    slots: Vec<Slot>,
    wanted_depth: usize,
    setting: Setting,
    policy: Box<dyn Policy>,
    prefetcher: Option<Box<dyn Prefetcher>>,
    /// Where the search resumes when the policy gives no usable victim.
    hand: usize,
}

impl Pool {
    pub fn new(
        setting: Setting,
        page_bytes: u64,
        policy: Box<dyn Policy>,
        prefetcher: Box<dyn Prefetcher>,
    ) -> Self {
        let mut pool = Self {
            capacity: setting.capacity,
            spare: Spares::default(),
            resident: 0,
            parked: 0,
            for_packing: 0,
            held: 0,
            dirty: 0,
            staged: BTreeSet::new(),
            loads: 0,
            // A new slot's `kept_at` of 0 must not look recent.
            turn: 2,
            errors: 0,
            ring: Ring::default(),
            cooling: Cooling::default(),
            paged: 0,
            paged_and_free: 0,
            preferred_and_free: BTreeSet::new(),
            slots: Vec::new(),
            wanted_depth: setting.depth,
            setting: Setting { capacity: 0, ..setting },
            policy,
            prefetcher: Some(prefetcher),
            hand: 0,
        };
        pool.reconfigure();
        pool.call_prefetcher(|prefetcher| prefetcher.configure(page_bytes));
        pool
    }

    /// Frames that exist.
    pub fn frames(&self) -> usize {
        self.used() + self.spare.len()
    }

    /// Those of them that are not spare.
    pub fn used(&self) -> usize {
        self.resident + self.for_packing
    }

    pub fn depth(&self) -> usize {
        self.setting.depth
    }

    /// The most pages that a lease can have and still overlap the copies of its neighbours.
    pub fn pipelined_pages(&self) -> usize {
        if self.depth() == 0 { 0 } else { (self.capacity / 8).max(1) }
    }

    pub fn slot(&self, page: Page) -> Slot {
        self.slots.get(page.index()).copied().unwrap_or_default()
    }

    /// Changes a slot, and keeps the counts and sets that follow from slots.
    pub fn edit(&mut self, page: Page, change: impl FnOnce(&mut Slot)) {
        let slot = grown(&mut self.slots, page);
        let before = *slot;
        change(slot);
        slot.dirty &= slot.state == State::Paged;
        let after = *slot;
        self.dirty = self.dirty + usize::from(after.dirty) - usize::from(before.dirty);
        if (before.state, before.pins > 0, before.parked)
            != (after.state, after.pins > 0, after.parked)
        {
            self.tally(page, before, false);
            self.tally(page, after, true);
        }
    }

    fn tally(&mut self, page: Page, slot: Slot, add: bool) {
        let count = |total: &mut usize, applies: bool| {
            *total = if add { *total + applies as usize } else { *total - applies as usize };
        };
        count(&mut self.resident, slot.state.is_resident());
        count(&mut self.held, slot.is_held());
        count(&mut self.paged, slot.state == State::Paged);
        count(&mut self.parked, slot.parked);
        count(&mut self.paged_and_free, slot.is_managed() && slot.pins == 0);
        let set = match slot.state {
            State::Preferred if slot.pins == 0 => &mut self.preferred_and_free,
            State::Staged if slot.pins == 0 => &mut self.staged,
            _ => return,
        };
        if add {
            set.insert(page);
        } else {
            set.remove(&page);
        }
    }

    /// Tells the policy how many pages it has room for now, if that has changed.
    pub fn reconfigure(&mut self) {
        let capacity =
            (self.capacity + self.parked).saturating_sub(self.used() - self.paged).max(1);
        let depth = self.wanted_depth.min(self.capacity / 4);
        let setting = Setting { capacity, depth, ..self.setting };
        if setting != self.setting {
            self.setting = setting;
            self.consult(|policy, _| policy.configure(setting));
        }
    }

    /// Calls the policy. One that panics is replaced by LRU.
    pub fn consult<R>(&mut self, call: impl FnOnce(&mut dyn Policy, &[Slot]) -> R) -> Option<R> {
        let answer = catch_panic(|| call(&mut *self.policy, &self.slots));
        if answer.is_none() {
            self.errors += 1;
            if let Ok(mut lru) = policy::by_name("lru") {
                lru.configure(self.setting);
                let paged = self.slots.iter().zip(0..).filter(|(slot, _)| slot.is_managed());
                paged.for_each(|(_, index)| lru.insert(Page::new(index)));
                drop_quietly(std::mem::replace(&mut self.policy, lru));
            }
        }
        answer
    }

    /// Calls the prefetcher. One that panics is not called again.
    pub fn call_prefetcher<R>(&mut self, call: impl FnOnce(&mut dyn Prefetcher) -> R) -> Option<R> {
        let mut prefetcher = self.lend_prefetcher()?;
        let answer = catch_panic(|| call(&mut *prefetcher));
        self.return_prefetcher(prefetcher, answer.is_some());
        answer
    }

    pub fn lend_prefetcher(&mut self) -> Option<Box<dyn Prefetcher>> {
        self.prefetcher.take()
    }

    pub fn return_prefetcher(&mut self, prefetcher: Box<dyn Prefetcher>, sound: bool) {
        if sound {
            self.prefetcher = Some(prefetcher);
        } else {
            self.errors += 1;
            drop_quietly(prefetcher);
        }
    }

    /// The test for a page's being out of the pipeline.
    pub fn idleness(&self) -> impl Fn(&Slot) -> bool + use<> {
        let (depth, loads, turn) = (self.depth() as u32, self.loads, self.turn);
        move |slot| {
            loads.wrapping_sub(slot.loaded_at) >= depth && turn.wrapping_sub(slot.kept_at) > 1
        }
    }

    /// A page to evict, never one of `spared`. Pages in the pipeline (just loaded, just used or
    /// expected next) go only for an `urgent` need that nothing else can meet.
    pub fn victim(&mut self, urgent: bool, spared: &[Page]) -> Option<Page> {
        let is_idle = self.idleness();
        let free = |page: Page, slot: &Slot| {
            slot.is_managed() && slot.pins == 0 && !spared.contains(&page)
        };
        let idle = |page: Page, slot: &Slot| free(page, slot) && is_idle(slot);
        if self.paged_and_free > 0 {
            if let Some(page) = self.ask(&idle) {
                return Some(page);
            }
            if urgent && let Some(page) = self.ask(&free) {
                return Some(page);
            }
            if urgent && let Some(page) = self.search(&free) {
                self.errors += 1;
                return Some(page);
            }
        }
        let mut preferred = self.preferred_and_free.iter().rev().copied();
        preferred.find(|page| !spared.contains(page)).filter(|_| urgent)
    }

    fn ask(&mut self, allowed: &impl Fn(Page, &Slot) -> bool) -> Option<Page> {
        let (page, valid) = self.consult(|policy, slots| {
            let evictable = |page: Page| slots.get(page.index()).is_some_and(|s| allowed(page, s));
            policy.victim(&evictable).map(|page| (page, evictable(page)))
        })??;
        self.errors += u64::from(!valid);
        valid.then_some(page)
    }

    fn search(&mut self, allowed: &impl Fn(Page, &Slot) -> bool) -> Option<Page> {
        let index = (self.hand..self.slots.len())
            .chain(0..self.hand)
            .find(|&index| allowed(Page::new(index as u32), &self.slots[index]))?;
        self.hand = index + 1;
        Some(Page::new(index as u32))
    }
}

/// Drops user code that has panicked once and may do so again.
fn drop_quietly<T>(broken: T) {
    let _ = catch_unwind(AssertUnwindSafe(|| drop(broken))).map_err(std::mem::forget);
}

/// Calls user code, and gives `None` if it panics. Dropping what it threw runs user code too.
pub(super) fn catch_panic<R>(call: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(call)).map_err(drop_quietly).ok()
}

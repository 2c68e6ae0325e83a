//! Packed pages: fewer bytes on the device, on the link and on the host.
//!
//! A page has at most one *packed copy*, a snapshot of its frame. It is a [`Place`] like any other, so
//! its bytes go out of date one range at a time. Its size is known only later, so nothing depends
//! on that: the *head* is as long as the page is expected to come to, and whatever does not fit goes
//! to a *tail* on the host, which is given back once the size shows that it is empty. Packing
//! therefore cannot fail, and a frame is free as soon as its packing has been issued.
//!
//! A page with its head on the device and no frame is *parked*. To the policy and the prefetcher it
//! is resident, so they go on deciding what crosses the link, and [`tier`] decides only which of
//! their pages have frames. The pages of a program's heap are never parked, but travel packed.
//!
//! Invariants:
//! - Bytes are valid at [`Place::Packed`] only if their page has a copy, and a copy has such bytes.
//! - A head is on the device, on the host or on both.
//! - A page that is used in place has no copy.
//! - The host limit has room for every packed page to be unpacked.
//! - Frames and the device's shelves together keep to the budget.

mod copies;
mod limit;
mod room;
mod shelves;
mod sizes;
mod tier;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

use self::copies::PackedCopy;
use self::shelves::{Cell, Shelves};
use self::sizes::Sizes;
use self::tier::Tier;
use super::place::Place;
use super::{Engine, HeapInput, Input, RegionKind, Supply};
use crate::backend::Span;
use crate::policy::Page;
use crate::{Device, Location};

/// The device that packs.
const DEVICE: Device = Device(0);

pub(super) struct Packing {
    /// By page number.
    copies: BTreeMap<u64, PackedCopy>,
    on_device: Shelves,
    on_host: Shelves,
    /// The page whose head each piece on the device belongs to, by the piece's start.
    owners: BTreeMap<u64, Page>,
    /// Cells that are being copied to the host, each with the turn when that began. Whatever got one
    /// of them now would wait for the link.
    cooling: VecDeque<(Cell, u32)>,
    /// The shelves that heads pass through on their way in and out, when pages are not parked.
    staging: [VecDeque<Span>; 2],
    /// The frame of each of the device's shelves, by the shelf's start.
    frames: FxHashMap<u64, u32>,
    /// The shelf that each frame was last, whose mapping may still stand.
    last_shelves: FxHashMap<u32, Span>,
    /// Addresses that shelves have had, and how many there are in all.
    vacant: BTreeSet<Span>,
    addresses: u64,
    /// Whether a page could not be packed for want of a cell.
    starved: bool,
    /// Pages that have a copy and would need a host page without it.
    unhoused: usize,
    /// Host pages that packing leaves alone, since it has had to make way before.
    margin: usize,
    /// The numbers of the parked pages that have gone to the host for that, during this input.
    displaced: Vec<u64>,
    sizes: Sizes,
    tier: Tier,
}

impl Packing {
    pub fn new(page_bytes: u64) -> Self {
        Self {
            copies: BTreeMap::new(),
            on_device: Shelves::new(page_bytes),
            on_host: Shelves::new(page_bytes),
            owners: BTreeMap::new(),
            cooling: VecDeque::new(),
            staging: Default::default(),
            frames: FxHashMap::default(),
            last_shelves: FxHashMap::default(),
            vacant: BTreeSet::new(),
            addresses: 0,
            starved: false,
            unhoused: 0,
            margin: 0,
            displaced: Vec::new(),
            sizes: Sizes::default(),
            tier: Tier::default(),
        }
    }
}

impl Engine {
    /// Whether the page is of a kind that may be packed. Adopted memory and writable files are not,
    /// since their bytes must end up plain where they came from.
    fn may_pack(&self, page: Page) -> bool {
        use RegionKind::*;
        self.settings.pack && matches!(self.region_of(page).kind, Paged | SmallBuffers | File)
    }

    fn copy_of(&self, page: Page) -> Option<&PackedCopy> {
        self.packing.copies.get(&{ self.table[page].number })
    }

    pub(super) fn has_packed_copy(&self, page: Page) -> bool {
        self.copy_of(page).is_some()
    }

    /// Whether the page's head is on the device.
    pub(super) fn has_cell(&self, page: Page) -> bool {
        self.copy_of(page).is_some_and(|copy| !copy.on_device.is_empty())
    }

    /// Drops the copies in `span` that have no valid bytes left.
    pub(super) fn drop_dead_copies(&mut self, span: Span) {
        if self.packing.copies.is_empty() {
            return;
        }
        let is_dead = |number: &u64| {
            let mut runs = self.content.stored(self.span_of_number(*number));
            !runs.any(|(_, content)| content.at.contains(Place::Packed))
        };
        let numbers = self.packing.copies.range(self.numbers(span)).map(|(number, _)| *number);
        for number in numbers.filter(is_dead).collect::<Vec<_>>() {
            let page = self.table.touch(number);
            self.drop_copy(page);
        }
    }

    /// Forgets a page that has no data left.
    pub(super) fn forget_packing(&mut self, page: Page) {
        if self.settings.pack {
            self.drop_copy(page);
            self.packing.sizes.forget(self.table[page].number);
            self.packing.tier.forget(page);
        }
    }

    /// Ends an input, in an engine that packs.
    pub(super) fn finish_packing(&mut self, input: &Input, supply: &mut dyn Supply) {
        match input {
            Input::Free { .. } | Input::Unreserve(_) => self.release_empty_shelves(),
            Input::Discard(_) => self.release_empty_host_shelves(),
            Input::Open { at: Location::Host, ranges, .. } => self.follow_view(ranges),
            Input::Heap(HeapInput::End) if self.packing.sizes.has_seen_packing => {
                self.set_up_staging(supply)
            }
            _ => {}
        }
        self.return_displaced(supply);
        self.require_sizes();
    }

    /// How many fewer bytes than their pages the shelves take: on the device, and on the host.
    pub(super) fn room_saved(&self) -> [u64; 2] {
        let Packing { copies, on_device, on_host, .. } = &self.packing;
        let on_host_only = copies.iter().filter(|(number, copy)| {
            !copy.on_host.is_empty()
                && self.table.find(**number).is_some_and(|page| self.lacks_host_page(page))
        });
        [(self.pools[DEVICE.0].parked, on_device.count), (on_host_only.count(), on_host.count)]
            .map(|(pages, shelves)| (pages.saturating_sub(shelves) as u64) << self.page_shift)
    }
}

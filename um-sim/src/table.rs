//! What is mapped in the windows and at the unified address, and how many mappings that costs.
//!
//! Every change to those addresses goes through here, adjacent pages in one call. A failed change
//! can be repeated. Callers pass only addresses of live regions.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use um_core::Result;

use crate::keys::Keys;
use crate::limits;
use crate::store::Memory;
use crate::sys::{self, Protection, Reservation};

/// The mappings of every table in the process, since they share one limit.
static IN_PROCESS: AtomicUsize = AtomicUsize::new(0);
/// How many of them there may be.
static ALLOWED: LazyLock<AtomicUsize> = LazyLock::new(|| limits::mappings().into());
static STAMPS: AtomicU64 = AtomicU64::new(1);

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Mapping {
    pub(crate) memory: Memory,
    pub(crate) protection: Protection,
    pub(crate) key: Option<u8>,
}

impl Mapping {
    /// Stands for whatever a failed change left, and so equals nothing that is asked for.
    const UNKNOWN: Self = Self {
        memory: Memory { file: -1, offset: 0, alias: 0 },
        protection: Protection::None,
        key: None,
    };

    fn add(self, bytes: usize) -> Self {
        Self { memory: self.memory.add(bytes), ..self }
    }
}

pub(crate) struct Table {
    page: usize,
    /// Each mapped page, with a stamp that no other state of any page has had.
    pages: BTreeMap<usize, (Mapping, u64)>,
    /// How many times the kernel has had to split a mapping between two of our pages.
    splits: usize,
    /// Holds a few mappings to give up at the kernel's limit, where even unmapping needs one.
    ballast: Reservation,
}

impl Table {
    /// A table may always have this many, so that its faults make progress.
    pub(crate) const ALLOWANCE: usize = 128;

    const BALLAST_PAGES: usize = 8;

    pub(crate) fn new(page: usize) -> Result<Self> {
        let ballast = Reservation::new(Self::BALLAST_PAGES * limits::os_page())?;
        let table = Self { page, pages: BTreeMap::new(), splits: 0, ballast };
        table.set_ballast(Protection::Read)?;
        Ok(table)
    }

    fn set_ballast(&self, protection: Protection) -> Result<()> {
        let (start, page) = (self.ballast.start(), limits::os_page());
        // SAFETY: these pages lie in our reservation.
        let protect = |n: usize| unsafe { sys::protect(start + n * page, page, protection, None) };
        (1..Self::BALLAST_PAGES).step_by(2).try_for_each(protect)
    }

    /// After the kernel has refused a mapping: unmaps everything, and from now on leaves the rest of
    /// the program half of the room that we had.
    pub(crate) fn retreat(&mut self) -> Result<()> {
        if self.splits > Self::ALLOWANCE {
            ALLOWED.fetch_min(IN_PROCESS.load(Relaxed) / 2, Relaxed);
        }
        self.set_ballast(Protection::None)?;
        self.unmap_where(|_| true)?;
        self.set_ballast(Protection::Read)
    }

    pub(crate) fn get(&self, page: usize) -> Option<(Mapping, u64)> {
        self.pages.get(&page).copied()
    }

    pub(crate) fn mapped(&self, range: Range<usize>) -> impl Iterator<Item = (usize, Mapping)> {
        self.pages.range(range).map(|(page, (mapping, _))| (*page, *mapping))
    }

    pub(crate) fn splits(&self) -> usize {
        self.splits
    }

    /// Whether this table should give up mappings before it makes more.
    pub(crate) fn is_crowded(&self) -> bool {
        self.splits > Self::ALLOWANCE && IN_PROCESS.load(Relaxed) >= ALLOWED.load(Relaxed)
    }

    /// Groups pages, given in rising order, into runs that one call can map.
    pub(crate) fn runs(
        &self,
        pages: impl IntoIterator<Item = (usize, Mapping)>,
    ) -> Vec<(Range<usize>, Mapping)> {
        let mut runs: Vec<(Range<usize>, Mapping)> = Vec::new();
        for (page, mapping) in pages {
            match runs.last_mut() {
                Some((run, first)) if run.end == page && first.add(run.len()) == mapping => {
                    run.end += self.page;
                }
                _ => runs.push((page..page + self.page, mapping)),
            }
        }
        runs
    }

    /// Maps a run, of which `first` describes the first page.
    pub(crate) fn map(&mut self, run: Range<usize>, first: Mapping) -> Result<()> {
        let in_place = run.clone().step_by(self.page).all(|page| {
            self.get(page).is_some_and(|(old, _)| old.memory == first.memory.add(page - run.start))
        });
        let Mapping { memory, protection, key } = first;
        // SAFETY: the run lies in a live region. A new mapping loses its key and its fork advice,
        // and opens only once it has both again.
        let outcome = unsafe {
            let attach = || sys::attach(run.start, run.len(), memory.file, memory.offset);
            let attached = if in_place { Ok(()) } else { attach() };
            attached.and_then(|()| sys::protect(run.start, run.len(), protection, key))
        };
        if outcome.is_ok() && !in_place {
            // The kernel fills no page tables for a thread that could not read the pages.
            let populate = || sys::populate(run.start, run.len());
            match key.zip(Keys::allocated()) {
                Some((key, keys)) => keys.borrowing(key, populate),
                None => populate(),
            }
        }
        self.record(run, Some(if outcome.is_ok() { first } else { Mapping::UNKNOWN }));
        outcome
    }

    /// Unmaps whatever is mapped in `range`.
    pub(crate) fn unmap(&mut self, range: Range<usize>) -> Result<()> {
        let mut mapped = self.pages.range(range).map(|(page, _)| *page);
        let Some(first) = mapped.next() else { return Ok(()) };
        let run = first..mapped.next_back().unwrap_or(first) + self.page;
        // SAFETY: the range lies in a live region.
        unsafe { sys::detach(run.start, run.len())? };
        self.record(run, None);
        Ok(())
    }

    /// Unmaps the pages that `chosen` picks.
    pub(crate) fn unmap_where(&mut self, chosen: impl Fn(usize) -> bool) -> Result<()> {
        let pages: Vec<usize> = self.pages.keys().copied().filter(|page| chosen(*page)).collect();
        self.unmap_all(pages)
    }

    /// Unmaps pages, given in rising order.
    pub(crate) fn unmap_all(&mut self, pages: impl IntoIterator<Item = usize>) -> Result<()> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for page in pages {
            match runs.last_mut() {
                Some(run) if run.end == page => run.end += self.page,
                _ => runs.push(page..page + self.page),
            }
        }
        runs.into_iter().try_for_each(|run| self.unmap(run))
    }

    /// Drops the record of a region that is about to be unmapped whole.
    pub(crate) fn forget(&mut self, range: Range<usize>) {
        self.record(range, None);
    }

    fn record(&mut self, run: Range<usize>, first: Option<Mapping>) {
        let before = self.splits_around(&run);
        if let Some(first) = first {
            let stamp = STAMPS.fetch_add(1, Relaxed);
            for page in run.clone().step_by(self.page) {
                self.pages.insert(page, (first.add(page - run.start), stamp));
            }
        } else {
            remove_range(&mut self.pages, run.clone());
        }
        let change = self.splits_around(&run).wrapping_sub(before);
        self.splits = self.splits.wrapping_add(change);
        IN_PROCESS.fetch_add(change, Relaxed);
    }

    /// The splits within `run` and at its ends, plus a constant that depends on its neighbours.
    fn splits_around(&self, run: &Range<usize>) -> usize {
        let (mut splits, mut expected) = (0, None);
        for (&page, &(mapping, _)) in self.pages.range(run.start - self.page..=run.end) {
            splits += match expected {
                Some(next) if next == (page, mapping) => 0,
                Some((next, _)) if next == page => 1,
                _ => 2,
            };
            expected = Some((page + self.page, mapping.add(self.page)));
        }
        splits
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        IN_PROCESS.fetch_sub(self.splits, Relaxed);
    }
}

pub(crate) fn remove_range<V>(map: &mut BTreeMap<usize, V>, range: Range<usize>) {
    while let Some((&key, _)) = map.range(range.clone()).next() {
        map.remove(&key);
    }
}

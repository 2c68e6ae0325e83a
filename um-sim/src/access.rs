//! What the engine has granted at each page of the windows and the unified address.
//!
//! What is mapped never exceeds what is granted, but may fall short of it: mappings are shed to
//! stay under the kernel's limit, and without keys they are closed while another side runs. Such a
//! page is opened again at its next fault, and the engine never hears of it. A *withheld* grant is
//! one whose next use the engine must hear of.
//!
//! System calls do not fault, so the pages of open leases are *held*: they are not shed.
//!
//! A window's page that loses its grant may be *set aside*: closed to every access, but with its
//! page tables kept. A page that streams gets its old frame back, and then only has to be opened.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use um_core::backend::Locations;
use um_core::{Error, ErrorKind, Location, Result};

use crate::keys::Keys;
use crate::limits;
use crate::store::Memory;
use crate::sys::Protection;
use crate::table::{Mapping, Table, remove_range};

#[derive(Clone, Copy)]
pub(crate) struct Grant {
    pub(crate) memory: Memory,
    /// Who may use it; `None` in a window, which is open to any thread.
    pub(crate) users: Option<Locations>,
    pub(crate) protection: Protection,
    pub(crate) withheld: bool,
}

impl Grant {
    pub(crate) fn admits(&self, user: Location) -> bool {
        self.users.is_none_or(|users| users.contains(user))
    }
}

/// How many pages may be set aside for each that is granted. They count in the resident size.
const ASIDE_A_GRANT: usize = 2;
/// After this many times as many pages have found no room, those set aside are taken for unused.
const PATIENCE: usize = 4;

pub(crate) struct Access {
    table: Table,
    windows: BTreeMap<usize, Grant>,
    unified: BTreeMap<usize, Grant>,
    aside: BTreeSet<usize>,
    /// How many pages could not be set aside since one was last taken back.
    turned_away: usize,
    /// The addresses of open leases, and how many have each.
    held: FxHashMap<Range<usize>, usize>,
    /// How many mappings were left by the last shedding, if there has been one.
    left_by_shedding: Option<usize>,
    keys: Option<&'static Keys>,
    /// Without keys: the side that every open unified page admits, if there is one.
    side: Option<Location>,
}

impl Access {
    pub(crate) fn new(page: usize, keys: Option<&'static Keys>) -> Result<Self> {
        let (windows, unified, held, left_by_shedding) = Default::default();
        Ok(Self {
            table: Table::new(page)?,
            windows,
            unified,
            aside: BTreeSet::new(),
            turned_away: 0,
            held,
            left_by_shedding,
            keys,
            side: None,
        })
    }

    pub(crate) fn grant_at(&self, page: usize) -> Option<Grant> {
        self.windows.get(&page).or_else(|| self.unified.get(&page)).copied()
    }

    /// The stamp of a page's mapping, if it is as open as its grant allows.
    pub(crate) fn open_stamp(&self, page: usize) -> Option<u64> {
        let (mapping, stamp) = self.table.get(page)?;
        (mapping == self.mapping(self.grant_at(page)?)).then_some(stamp)
    }

    fn mapping(&self, grant: Grant) -> Mapping {
        let key = self.keys.zip(grant.users).map(|(keys, users)| keys.admitting(users));
        Mapping { memory: grant.memory, protection: grant.protection, key }
    }

    /// Grants pages, given in rising order, and opens those that are not withheld.
    pub(crate) fn grant(&mut self, pages: &[(usize, Grant)]) -> Result<()> {
        let open = pages.iter().filter(|(_, grant)| !grant.withheld);
        if self.side.is_some_and(|side| open.clone().any(|(_, grant)| !grant.admits(side))) {
            self.side = None;
        }
        for (run, first) in self.table.runs(open.map(|(page, grant)| (*page, self.mapping(*grant))))
        {
            if self.should_shed() {
                self.shed()?;
            }
            self.with_room(|table| table.map(run.clone(), first))?;
        }
        for &(page, grant) in pages {
            let grants = if grant.users.is_some() { &mut self.unified } else { &mut self.windows };
            grants.insert(page, grant);
            if self.aside.remove(&page) {
                self.turned_away = 0;
            }
        }
        Ok(())
    }

    /// Keeps the pages of a lease mapped until [`let_go`](Self::let_go), if there is room for that.
    pub(crate) fn hold(&mut self, leased: &[Range<usize>]) -> Result<()> {
        if self.table.is_crowded() {
            self.shed()?;
        }
        if self.table.is_crowded() {
            let message = format!(
                "the simulator cannot keep more scattered leases open: vm.max_map_count is {}; end \
                 some, or use larger pages",
                limits::map_count()
            );
            return Err(Error::new(ErrorKind::OutOfHostMemory, message));
        }
        leased.iter().for_each(|pages| *self.held.entry(pages.clone()).or_default() += 1);
        if self.left_by_shedding.is_none() {
            return Ok(());
        }
        let reopen = |pages: &Range<usize>| {
            let granted = self.windows.range(pages.clone()).map(|(page, grant)| (*page, *grant));
            let shed: Vec<_> =
                granted.filter(|(page, _)| self.table.get(*page).is_none()).collect();
            self.grant(&shed)
        };
        leased.iter().try_for_each(reopen).inspect_err(|_| self.let_go(leased))
    }

    pub(crate) fn let_go(&mut self, leased: &[Range<usize>]) {
        for pages in leased {
            if let Some(holders @ 2..) = self.held.remove(pages) {
                self.held.insert(pages.clone(), holders - 1);
            }
        }
    }

    /// Ends the grants in `range`.
    pub(crate) fn revoke(&mut self, range: Range<usize>) -> Result<()> {
        self.with_room(|table| table.unmap(range.clone()))?;
        self.forget(range);
        Ok(())
    }

    /// Ends the grants in a range of a window, and sets its pages aside if there is room.
    pub(crate) fn set_aside(&mut self, range: Range<usize>) -> Result<()> {
        let closed = |(page, mapping)| (page, Mapping { protection: Protection::None, ..mapping });
        let pages: Vec<_> = self.table.mapped(range.clone()).map(closed).collect();
        if self.turned_away > PATIENCE * self.aside.len() {
            let aside = std::mem::take(&mut self.aside);
            self.turned_away = 0;
            self.with_room(|table| table.unmap_all(aside.iter().copied()))?;
        }
        if self.aside.len() + pages.len() > ASIDE_A_GRANT * self.windows.len()
            || self.table.is_crowded()
        {
            self.turned_away += pages.len();
            return self.revoke(range);
        }
        for (run, first) in self.table.runs(pages.iter().copied()) {
            self.with_room(|table| table.map(run.clone(), first))?;
        }
        self.aside.extend(pages.iter().map(|(page, _)| *page));
        remove_range(&mut self.windows, range);
        Ok(())
    }

    /// Ends the grants of addresses that are about to be unmapped.
    pub(crate) fn forget(&mut self, range: Range<usize>) {
        self.table.forget(range.clone());
        remove_range(&mut self.windows, range.clone());
        while let Some(&page) = self.aside.range(range.clone()).next() {
            self.aside.remove(&page);
        }
        remove_range(&mut self.unified, range);
    }

    /// Closes a page until the engine grants it again.
    pub(crate) fn withhold(&mut self, page: usize) -> Result<()> {
        self.with_room(|table| table.unmap(page..page + 1))?;
        for grants in [&mut self.windows, &mut self.unified] {
            grants.entry(page).and_modify(|grant| grant.withheld = true);
        }
        Ok(())
    }

    /// Closes every unified page until the engine exposes it again.
    pub(crate) fn withhold_unified(&mut self) -> Result<()> {
        self.unified.values_mut().for_each(|grant| grant.withheld = true);
        self.reprotect(|_| false)
    }

    /// Without keys: opens the unified pages that admit `side`, and closes the rest.
    pub(crate) fn turn_to(&mut self, side: Location) -> Result<()> {
        if self.side != Some(side) {
            self.side = None;
            self.reprotect(|grant| !grant.withheld && grant.admits(side))?;
            self.side = Some(side);
        }
        Ok(())
    }

    /// Changes protections only, which keeps the page tables filled.
    fn reprotect(&mut self, open: impl Fn(&Grant) -> bool) -> Result<()> {
        let changes = self.unified.iter().filter_map(|(&page, grant)| {
            let protection = if open(grant) { grant.protection } else { Protection::None };
            let wanted = self.mapping(Grant { protection, ..*grant });
            let (present, _) = self.table.get(page)?;
            (present.memory == wanted.memory && present != wanted).then_some((page, wanted))
        });
        for (run, first) in self.table.runs(changes) {
            if self.should_shed() {
                return self.shed();
            }
            self.with_room(|table| table.map(run.clone(), first))?;
        }
        Ok(())
    }

    /// The rest of the program may have used up the mappings, so a refusal gets a second try.
    fn with_room(&mut self, change: impl Fn(&mut Table) -> Result<()>) -> Result<()> {
        match change(&mut self.table) {
            Err(error) if error.kind() == ErrorKind::OutOfHostMemory => {
                self.left_by_shedding = Some(0);
                self.table.retreat()?;
                change(&mut self.table)
            }
            outcome => outcome,
        }
    }

    /// Where leases hold most of the mappings, faults still get to make a few between sheddings.
    fn should_shed(&self) -> bool {
        self.table.is_crowded()
            && self.table.splits() > self.left_by_shedding.unwrap_or(0) + Table::ALLOWANCE
    }

    /// Gives up mappings: those set aside and of the unified address, and then those of windows that are not held.
    fn shed(&mut self) -> Result<()> {
        self.left_by_shedding = Some(0);
        self.table.unmap_where(|page| !self.windows.contains_key(&page))?;
        self.aside.clear();
        if self.table.is_crowded() {
            let held = self.held.keys().flat_map(|pages| self.windows.range(pages.clone()));
            let held: FxHashSet<usize> = held.map(|(page, _)| *page).collect();
            self.table.unmap_where(|page| !held.contains(&page))?;
        }
        self.left_by_shedding = Some(if self.table.is_crowded() { self.table.splits() } else { 0 });
        Ok(())
    }
}

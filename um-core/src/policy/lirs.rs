//! LIRS: pages with a short distance between their last two uses (LIR) fill 99% of the device, and
//! the others (HIR) pass through the rest.
//!
//! The published stack is not kept. A page is on it exactly if it was used after the least
//! recently used LIR page, so a time stamp for each page gives the same answers with one list
//! move a request and no pruning.

use super::list::{List, Nodes};
use super::{Page, Policy, Setting};

#[derive(Clone, Copy, Default, PartialEq)]
enum Kind {
    #[default]
    Absent,
    Lir,
    Hir,
    /// LIR, but not resident. It keeps its place, so removals do not change which pages are LIR.
    Away,
}

/// A page's kind in the low two bits, and above them the time of its last use, or 0.
#[derive(Clone, Copy, Default)]
struct Stamp(u64);

impl Stamp {
    fn new(time: u64, kind: Kind) -> Self {
        Self(time << 2 | kind as u64)
    }

    fn with(self, kind: Kind) -> Self {
        Self::new(self.time(), kind)
    }

    fn time(self) -> u64 {
        self.0 >> 2
    }

    fn kind(self) -> Kind {
        [Kind::Absent, Kind::Lir, Kind::Hir, Kind::Away][self.0 as usize & 3]
    }
}

#[derive(Default)]
pub(super) struct Lirs {
    nodes: Nodes<Stamp>,
    lir: List,
    hir: List,
    lir_size: usize,
    now: u64,
}

impl Lirs {
    /// A request for a page that is on neither list.
    #[inline]
    fn admit(&mut self, page: Page) {
        let last = self.nodes.entry(page).time();
        // An immediate repeat is the same use, as when two leases share a boundary page.
        let reused = last < self.now
            && self.lir.oldest().is_some_and(|bottom| last > self.nodes[bottom].time());
        self.now += 1;
        if reused || self.lir.len() < self.lir_size {
            self.enter(page, self.now, Kind::Lir);
            self.demote_excess();
        } else {
            self.enter(page, self.now, Kind::Hir);
        }
    }

    #[inline]
    fn enter(&mut self, page: Page, time: u64, kind: Kind) {
        let list = if kind == Kind::Lir { &mut self.lir } else { &mut self.hir };
        list.push(&mut self.nodes, page);
        self.nodes[page] = Stamp::new(time, kind);
    }

    /// Pages that are away lose their place here, so that no later search passes them again.
    #[cold]
    fn lir_victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        let mut next = self.lir.oldest();
        while let Some(page) = next {
            next = self.nodes.newer(page);
            if self.nodes[page].kind() == Kind::Away {
                self.lir.unlink(&mut self.nodes, page);
                self.nodes[page] = self.nodes[page].with(Kind::Absent);
            } else if evictable(page) {
                return Some(page);
            }
        }
        None
    }

    #[inline]
    fn demote_excess(&mut self) {
        while self.lir.len() > self.lir_size
            && let Some(bottom) = self.lir.oldest()
        {
            self.lir.unlink(&mut self.nodes, bottom);
            let stamp = self.nodes[bottom];
            match stamp.kind() {
                Kind::Away => self.nodes[bottom] = stamp.with(Kind::Absent),
                _ => self.enter(bottom, stamp.time(), Kind::Hir),
            }
        }
    }
}

impl Policy for Lirs {
    fn configure(&mut self, setting: Setting) {
        // Pages in flight are protected. Without room for them, each miss would take a LIR page.
        let hir_size = (setting.capacity / 100).max(1).saturating_add(setting.depth);
        self.lir_size = setting.capacity.saturating_sub(hir_size);
        self.demote_excess();
    }

    fn hit(&mut self, page: Page) {
        self.insert(page);
    }

    #[inline]
    fn insert(&mut self, page: Page) {
        match self.nodes.entry(page).kind() {
            Kind::Lir | Kind::Away => {
                self.now += 1;
                self.lir.renew(&mut self.nodes, page);
                self.nodes[page] = Stamp::new(self.now, Kind::Lir);
                return;
            }
            Kind::Hir => self.hir.unlink(&mut self.nodes, page),
            Kind::Absent => {}
        }
        self.admit(page);
    }

    fn prefetched(&mut self, page: Page) {
        let stamp = *self.nodes.entry(page);
        match stamp.kind() {
            Kind::Away => self.nodes[page] = stamp.with(Kind::Lir),
            _ => self.enter(page, stamp.time(), Kind::Hir),
        }
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.hir.oldest_where(&self.nodes, evictable).or_else(|| self.lir_victim(evictable))
    }

    fn remove(&mut self, page: Page) {
        let stamp = self.nodes[page];
        if stamp.kind() == Kind::Hir {
            self.hir.unlink(&mut self.nodes, page);
            self.nodes[page] = stamp.with(Kind::Absent);
        } else {
            self.nodes[page] = stamp.with(Kind::Away);
        }
    }

    fn forget(&mut self, page: Page) {
        if std::mem::take(self.nodes.entry(page)).kind() == Kind::Away {
            self.lir.unlink(&mut self.nodes, page);
        }
    }
}

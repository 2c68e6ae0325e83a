//! LIRS: pages with a short distance between their last two uses (LIR) fill 99% of the device, and
//! the others (HIR) pass through the rest.
//!
//! The published stack is not kept. A page is on it exactly if it was used after the least
//! recently used LIR page, so a time stamp for each page gives the same answers with one list
//! move a request and no pruning.

use super::list::{List, Nodes};
use super::parameters::{Parameters, Share};
use super::{Page, Policy, Setting};
use crate::Result;

const LAST_TIME: u32 = u32::MAX >> 2;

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
/// Time wraps, so a page unused for 2^30 requests may seem recent, which costs a poor choice.
#[derive(Clone, Copy, Default)]
struct Stamp(u32);

impl Stamp {
    fn new(time: u32, kind: Kind) -> Self {
        Self(time << 2 | kind as u32)
    }

    fn with(self, kind: Kind) -> Self {
        Self::new(self.time(), kind)
    }

    fn time(self) -> u32 {
        self.0 >> 2
    }

    fn kind(self) -> Kind {
        [Kind::Absent, Kind::Lir, Kind::Hir, Kind::Away][self.0 as usize & 3]
    }
}

pub(super) struct Lirs {
    nodes: Nodes<Stamp>,
    lir: List,
    hir: List,
    hir_share: Share,
    lir_size: usize,
    now: u32,
}

impl Default for Lirs {
    fn default() -> Self {
        let (nodes, lir, hir) = Default::default();
        Self { nodes, lir, hir, hir_share: Share::percent(1), lir_size: 0, now: 0 }
    }
}

impl Lirs {
    pub fn new(parameters: &mut Parameters<'_>) -> Result<Self> {
        let usual = Self::default();
        Ok(Self { hir_share: parameters.share("hir", 1.0)?.unwrap_or(usual.hir_share), ..usual })
    }

    /// A request for a page that is on neither list.
    #[inline]
    fn admit(&mut self, page: Page) {
        let stamp = self.nodes[page];
        let age = |stamp: Stamp| self.now.wrapping_sub(stamp.time()) & LAST_TIME;
        // An immediate repeat is the same use, as when two leases share a boundary page.
        let reused = stamp.time() != 0
            && age(stamp) > 0
            && self.lir.oldest().is_some_and(|bottom| age(stamp) < age(self.nodes[bottom]));
        self.now = (self.now + 1) & LAST_TIME;
        if reused || self.lir.len() < self.lir_size {
            self.enter(page, self.now, Kind::Lir);
            self.demote_excess();
        } else {
            self.enter(page, self.now, Kind::Hir);
        }
    }

    #[inline]
    fn enter(&mut self, page: Page, time: u32, kind: Kind) {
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
        let hir_size = self.hir_share.of(setting.capacity).max(1).saturating_add(setting.depth);
        self.lir_size = setting.capacity.saturating_sub(hir_size);
        self.demote_excess();
    }

    #[inline]
    fn hit(&mut self, page: Page) {
        self.insert(page);
    }

    #[inline]
    fn insert(&mut self, page: Page) {
        match self.nodes.entry(page).kind() {
            Kind::Lir | Kind::Away => {
                self.now = (self.now + 1) & LAST_TIME;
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

    #[inline]
    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.hir.oldest_where(&self.nodes, evictable).or_else(|| self.lir_victim(evictable))
    }

    #[inline]
    fn warm(&self, pages: &[Page]) {
        self.nodes.warm(pages);
    }

    #[inline]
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

//! Which models hold each page, and which pages the real device holds.
//!
//! The real pages lie on a list for each set of voters that hold them, so the page with the least
//! support is found at once. If one voter has all of the weight, a full device always has a page that
//! its model lacks, and evicting those gives that model's misses from then on.

use super::expert::{EXPERTS, Expert, Experts, VOTERS};
use crate::policy::Page;
use crate::policy::list::{List, Nodes};

const SETS: usize = 1 << VOTERS;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Real {
    #[default]
    Absent,
    /// Prefetched, and not yet requested.
    Early,
    Resident,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    holders: Experts,
    real: Real,
    /// The clock when it was prefetched.
    since: u16,
}

pub(super) struct Holdings {
    nodes: Nodes<Entry>,
    by_voters: [List; SETS],
    /// A bit for each of those lists that has a page.
    occupied: u64,
    early: List,
    held: [usize; EXPERTS],
    real: usize,
    /// Counts requests.
    clock: u16,
}

impl Default for Holdings {
    fn default() -> Self {
        let (nodes, early, held) = Default::default();
        Self {
            nodes,
            by_voters: [List::default(); SETS],
            occupied: 0,
            early,
            held,
            real: 0,
            clock: 0,
        }
    }
}

impl Holdings {
    pub fn add(&mut self, page: Page) {
        self.nodes.entry(page);
    }

    pub fn holders(&self, page: Page) -> Experts {
        self.nodes[page].holders
    }

    pub fn real(&self, page: Page) -> Real {
        self.nodes[page].real
    }

    pub fn held(&self, expert: Expert) -> usize {
        self.held[expert as usize]
    }

    /// No more pages than this are anywhere.
    pub fn total(&self) -> usize {
        self.held.iter().sum::<usize>() + self.real
    }

    /// For each voter, how many of its pages the real device lacks, going by their counts.
    pub fn lacking(&self) -> [usize; VOTERS] {
        let mut lacking: [usize; VOTERS] = std::array::from_fn(|voter| self.held[voter]);
        for set in members(self.occupied) {
            for (voter, lacking) in lacking.iter_mut().enumerate() {
                *lacking -= (set >> voter & 1) * self.by_voters[set].len();
            }
        }
        lacking
    }

    #[inline]
    fn change(&mut self, page: Page, after: Entry) {
        let before = std::mem::replace(&mut self.nodes[page], after);
        if before.real == Real::Resident {
            let set = before.holders.voters();
            self.by_voters[set].unlink(&mut self.nodes, page);
            self.occupied &= !(u64::from(self.by_voters[set].len() == 0) << set);
        }
        if after.real == Real::Resident {
            self.by_voters[after.holders.voters()].push(&mut self.nodes, page);
            self.occupied |= 1 << after.holders.voters();
        }
    }

    /// Says whether an expert's model holds the page, and returns whether it did.
    #[inline]
    pub fn set(&mut self, page: Page, expert: Expert, holds: bool) -> bool {
        let entry = self.nodes[page];
        let held = entry.holders.has(expert);
        if held != holds {
            let count = &mut self.held[expert as usize];
            *count = *count + usize::from(holds) - usize::from(held);
            self.change(page, Entry { holders: entry.holders.with(expert, holds), ..entry });
        }
        held
    }

    pub fn set_real(&mut self, page: Page, real: Real) {
        let entry = self.nodes[page];
        self.real =
            self.real + usize::from(real != Real::Absent) - usize::from(entry.real != Real::Absent);
        if entry.real == Real::Early {
            self.early.unlink(&mut self.nodes, page);
        }
        self.change(page, Entry { real, since: self.clock, ..entry });
        if real == Real::Early {
            self.early.push(&mut self.nodes, page);
        }
    }

    pub fn count_request(&mut self) {
        self.clock = self.clock.wrapping_add(1);
    }

    /// The real page whose holders have the least `support`, which is given for each set of voters.
    /// The models know nothing of prefetches, so such a page is kept for `patience` requests.
    pub fn victim(
        &self,
        support: impl Fn(usize) -> f32,
        patience: usize,
        evictable: &dyn Fn(Page) -> bool,
    ) -> Option<Page> {
        let waited = |page: &Page| usize::from(self.clock.wrapping_sub(self.nodes[*page].since));
        let mut wasted =
            self.early.oldest_first(&self.nodes).take_while(|page| waited(page) > patience);
        if let Some(page) = wasted.find(|page| evictable(*page)) {
            return Some(page);
        }
        let mut untried = self.occupied;
        while let Some((_, set)) = members(untried).map(|set| (support(set).to_bits(), set)).min() {
            if let Some(page) = self.by_voters[set].oldest_where(&self.nodes, evictable) {
                return Some(page);
            }
            untried &= !(1 << set);
        }
        self.early.oldest_where(&self.nodes, evictable)
    }
}

/// The places of the bits that are set.
fn members(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
}

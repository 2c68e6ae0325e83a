//! Predicts, at each request, the gap until that page's next request. Time counts requests.
//!
//! A request's context is its page and the two requested before it. In a program that repeats
//! itself the same context is followed by the same gap, however often a cycle uses the page. In a
//! new context the page's last gap stands in.

use crate::policy::Page;
use crate::policy::list::grown;

/// Longer gaps count as this long, which keeps every due time comparable on a wrapping clock.
const LONGEST: u32 = 1 << 29;
const CONTEXTS_PER_PAGE: usize = 32;
const MOST_CONTEXTS: usize = 1 << 17;

#[derive(Clone, Copy, Default)]
struct Record {
    last: u32,
    /// The gap that ended at `last`, or 0.
    gap: u32,
    /// The context at `last`; 0 for a page never requested.
    context: u32,
}

/// What one request showed.
pub(super) struct Seen {
    /// The gap that it ended.
    pub gap: Option<u32>,
    /// The gap predicted to follow it.
    pub next: Option<u32>,
}

#[derive(Default)]
pub(super) struct History {
    now: u32,
    recent: [u32; 2],
    records: Vec<Record>,
    /// Pairs of a context and the gap that followed it, in sets of two, the newer first.
    table: Vec<[(u32, u32); 2]>,
}

impl History {
    pub fn now(&self) -> u32 {
        self.now
    }

    /// The time since the last request for a page that has had one.
    pub fn age(&self, page: Page) -> u32 {
        self.records.get(page.index()).map_or(0, |record| self.now.wrapping_sub(record.last))
    }

    pub fn forget(&mut self, page: Page) {
        *grown(&mut self.records, page.index()) = Record::default();
    }

    /// Records a request. A single gap under `brief` is taken for part of one burst of uses,
    /// which says nothing about the next burst.
    pub fn request(&mut self, page: Page, brief: u32) -> Seen {
        self.now = self.now.wrapping_add(1);
        let mix = |hash: u64, page: u32| {
            (hash.rotate_left(23) ^ u64::from(page)).wrapping_mul(0x9E37_79B9_7F4A_7C15)
        };
        let context = (mix(self.recent.into_iter().fold(1, mix), page.0) >> 32) as u32 | 1;
        self.recent = [self.recent[1], page.0];

        let record = grown(&mut self.records, page.index());
        let before = *record;
        let gap = (before.context != 0).then(|| self.now.wrapping_sub(before.last).min(LONGEST));
        *record = Record { last: self.now, gap: gap.unwrap_or(0), context };
        let Some(gap) = gap else { return Seen { gap: None, next: None } };

        self.fit_table();
        self.learn(before.context, gap);
        let known = self.table[self.set_of(context)].into_iter().find(|entry| entry.0 == context);
        let telling = gap >= brief || (1..brief).contains(&before.gap);
        Seen { gap: Some(gap), next: known.map(|entry| entry.1).or(telling.then_some(gap)) }
    }

    fn set_of(&self, context: u32) -> usize {
        ((u64::from(context) * self.table.len() as u64) >> 32) as usize
    }

    fn learn(&mut self, context: u32, gap: u32) {
        let set = self.set_of(context);
        let set = &mut self.table[set];
        if set[0].0 != context {
            set[1] = set[0];
        }
        set[0] = (context, gap);
    }

    fn fit_table(&mut self) {
        let sets = (self.records.len() * CONTEXTS_PER_PAGE).min(MOST_CONTEXTS) / 2;
        if sets > self.table.len() {
            let larger = vec![Default::default(); sets.next_power_of_two()];
            for set in std::mem::replace(&mut self.table, larger) {
                for (context, gap) in set.into_iter().rev().filter(|entry| entry.0 != 0) {
                    self.learn(context, gap);
                }
            }
        }
    }
}

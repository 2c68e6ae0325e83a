//! A first guess at whether recency or LIRS suits the work, for the evictions that come before any
//! model has missed. It comes from two models of half the size, which fill sooner.

use crate::policy::lirs::Lirs;
use crate::policy::list::grown;
use crate::policy::lru::Lru;
use crate::policy::{Page, Policy, Setting};

/// This many misses prove half of what they seem to.
const DOUBT: f32 = 8.0;

#[derive(Default)]
struct Scout<P> {
    policy: P,
    holds: Vec<bool>,
    held: usize,
}

impl<P: Policy> Scout<P> {
    /// Returns whether it missed.
    fn request(&mut self, page: Page, capacity: usize) -> bool {
        if std::mem::replace(grown(&mut self.holds, page.index()), true) {
            self.policy.hit(page);
            return false;
        }
        self.held += 1;
        while self.held > capacity
            && let Some(victim) = self.policy.victim(&|_| true)
        {
            self.policy.remove(victim);
            (self.holds[victim.index()], self.held) = (false, self.held - 1);
        }
        self.policy.insert(page);
        true
    }
}

pub(super) struct Scouts {
    /// Until they are dismissed.
    pair: Option<(Scout<Lru>, Scout<Lirs>)>,
    capacity: usize,
    /// Requests that only LRU missed, and only LIRS.
    lost: [f32; 2],
    saw_reuse: bool,
}

impl Default for Scouts {
    fn default() -> Self {
        Self { pair: Some(Default::default()), capacity: 1, lost: [0.0; 2], saw_reuse: false }
    }
}

impl Scouts {
    pub fn configure(&mut self, capacity: usize) {
        self.capacity = capacity.div_ceil(2);
        if let Some((_, lirs)) = &mut self.pair {
            lirs.policy.configure(Setting::new(self.capacity));
        }
    }

    pub fn dismiss(&mut self) {
        self.pair = None;
    }

    #[inline]
    pub fn request(&mut self, page: Page) {
        if let Some((lru, lirs)) = &mut self.pair {
            let missed = [lru.request(page, self.capacity), lirs.request(page, self.capacity)];
            self.saw_reuse |= missed != [true; 2];
            if missed[0] != missed[1] {
                self.lost[usize::from(missed[1])] += 1.0;
            }
        }
    }

    /// Whether no request has hit, as in the first pass of a sweep.
    pub fn saw_no_reuse(&self) -> bool {
        !self.saw_reuse
    }

    /// How clearly LRU did better, from 0 to 1.
    pub fn recency(&self) -> f32 {
        let [lru, lirs] = self.lost;
        ((lirs - lru) / (lru + lirs + DOUBT)).max(0.0)
    }
}

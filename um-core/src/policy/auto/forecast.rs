//! The forecast expert: a [`History`], which always learns, and [`Plan`]s while they are wanted.
//!
//! A plan takes most of the time and memory, and is useless on random access. So plans are dropped
//! after a long time unwanted, and rebuilt from the history on demand. The real device has one
//! plan. The model devices share a history, and have a plan each.

use super::history::History;
use super::plan::Plan;
use crate::policy::lru::Lru;
use crate::policy::{Page, Setting};

/// Plans outlast this many capacities of requests unwanted, and this many requests more, so that
/// rebuilding them takes constant time a request.
const PATIENCE: (usize, usize) = (4, 4096);

pub(super) struct Forecast {
    history: History,
    /// `count` of them, or none.
    plans: Vec<Plan>,
    count: usize,
    capacity: usize,
    unwanted: usize,
}

impl Default for Forecast {
    fn default() -> Self {
        Self::new(1, 0)
    }
}

impl Forecast {
    /// A forecast for `count` devices, which sees one page in `2^thinning`.
    pub fn new(count: usize, thinning: u32) -> Self {
        let plans = (0..count).map(|_| Plan::default()).collect();
        Self { history: History::sampled(thinning), plans, count, capacity: 1, unwanted: 0 }
    }

    /// A forecast for a device that may hold pages already.
    pub fn without_plans() -> Self {
        Self { plans: Vec::new(), ..Self::default() }
    }

    pub fn configure(&mut self, setting: Setting) {
        self.capacity = setting.capacity;
        self.history.configure(setting);
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    pub fn has_plans(&self) -> bool {
        !self.plans.is_empty()
    }

    pub fn drop_plans(&mut self) {
        self.plans.clear();
    }

    /// Keeps the plans, or rebuilds them for the pages that `resident` holds.
    pub fn want_plans(&mut self, resident: &Lru) {
        self.unwanted = 0;
        let (history, count) = (&self.history, self.count);
        self.plans.resize_with(count, || Plan::rebuilt(history, resident.oldest_first()));
    }

    /// The page was requested, and is on every device from now on.
    pub fn request(&mut self, page: Page) {
        let seen = self.history.request(page);
        let lap = self.history.new_lap();
        for plan in &mut self.plans {
            plan.request(&self.history, page, &seen);
            if let Some(firsts) = &lap {
                self.history
                    .lap(firsts)
                    .for_each(|(page, wait)| plan.reschedule(&self.history, page, wait));
            }
        }
        self.unwanted = self.unwanted.saturating_add(1);
        if self.unwanted.saturating_sub(PATIENCE.1) / PATIENCE.0 > self.capacity {
            self.drop_plans();
        }
    }

    pub fn prefetched(&mut self, page: Page) {
        self.plans.iter_mut().for_each(|plan| plan.prefetched(page));
    }

    /// Names a victim on one device, for evenly spread misses or for the fewest. It needs plans.
    pub fn victim(
        &self,
        device: usize,
        spread: bool,
        evictable: &dyn Fn(Page) -> bool,
    ) -> Option<Page> {
        self.plans.get(device)?.victim(&self.history, spread, evictable)
    }

    pub fn remove(&mut self, device: usize, page: Page) {
        if let Some(plan) = self.plans.get_mut(device) {
            plan.remove(&self.history, page, self.capacity);
        }
    }

    pub fn forget(&mut self, page: Page) {
        self.history.forget(page);
    }
}

//! The experts for irregular work, LIRS and SIEVE, on the real device.
//!
//! They lead better for having watched from the start, so they normally do. Among very many pages
//! their memory counts for more: there they are dropped while unwanted, and rebuilt on demand.

use super::{Lirs, Lru, Sieve};
use crate::policy::{Page, Policy, Setting};

const MANY_PAGES: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Pair {
    pub lirs: Lirs,
    pub sieve: Sieve,
}

pub(super) struct Reserves {
    pair: Option<Pair>,
    setting: Setting,
    /// Requests that must pass unwanted before a drop, to pay for the last rebuilding.
    grace: usize,
    pages: usize,
}

impl Default for Reserves {
    fn default() -> Self {
        Self { pair: Some(Pair::default()), setting: Setting::new(1), grace: 0, pages: 0 }
    }
}

impl Reserves {
    pub fn configure(&mut self, setting: Setting) {
        self.setting = setting;
        self.tell(|expert| expert.configure(setting));
    }

    #[inline]
    pub fn tell(&mut self, news: impl Fn(&mut dyn Policy)) {
        if let Some(Pair { lirs, sieve }) = &mut self.pair {
            news(lirs);
            news(sieve);
        }
    }

    pub fn warm(&self, pages: &[Page]) {
        if let Some(Pair { lirs, sieve }) = &self.pair {
            lirs.warm(pages);
            sieve.warm(pages);
        }
    }

    pub fn are_dropped(&self) -> bool {
        self.pair.is_none()
    }

    /// The experts, rebuilt if need be for the pages that `resident` holds.
    pub fn want(&mut self, resident: &Lru) -> &mut Pair {
        self.grace = self.pages;
        self.pair.get_or_insert_with(|| {
            let mut pair = Pair::default();
            pair.lirs.configure(self.setting);
            for page in resident.oldest_first() {
                pair.lirs.insert(page);
                pair.sieve.insert(page);
            }
            pair
        })
    }

    /// Counts a request.
    pub fn request(&mut self, page: Page) {
        self.pages = self.pages.max(page.index());
        self.grace = self.grace.saturating_sub(1);
        if self.grace == 0 {
            self.drop_if_crowded();
        }
    }

    pub fn is_crowded(&self) -> bool {
        self.pages > MANY_PAGES
    }

    pub fn drop_if_crowded(&mut self) {
        if self.is_crowded() {
            self.pair = None;
        }
    }
}

//! A model device for each expert, under demand paging, to count the misses it would have had.
//!
//! A large device is modelled on a sample of the pages with its capacity cut in proportion, and
//! only so many pages are remembered. Time and memory are therefore bounded whatever the sizes.

use rustc_hash::FxHashMap;

use super::forecast::{Forecast, GOLDEN};
use super::history::Rhythm;
use super::{Expert, Lirs, Lru, Sieve};
use crate::policy::{Page, Policy, Setting};

/// A sample is chosen to keep the capacity within this, and kept until it is off by a factor of 2.
const LARGEST: usize = 1024;
const MOST_PAGES: usize = 16 * LARGEST;

/// A set of experts.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Experts(u8);

impl Experts {
    pub fn has(self, expert: Expert) -> bool {
        self.0 & 1 << expert as u8 != 0
    }

    fn set(&mut self, expert: Expert, member: bool) {
        self.0 = self.0 & !(1 << expert as u8) | u8::from(member) << expert as u8;
    }
}

#[derive(Default)]
struct Models {
    spread: Forecast,
    forecast: Forecast,
    lirs: Lirs,
    lru: Lru,
    sieve: Sieve,
}

impl Models {
    #[inline]
    fn each(&mut self, spreading: bool, mut visit: impl FnMut(Expert, &mut dyn Policy)) {
        if spreading {
            visit(Expert::Spread, &mut self.spread);
        }
        visit(Expert::Forecast, &mut self.forecast);
        visit(Expert::Lirs, &mut self.lirs);
        visit(Expert::Lru, &mut self.lru);
        visit(Expert::Sieve, &mut self.sieve);
    }
}

#[derive(Default)]
pub(super) struct Shadows {
    models: Models,
    /// The models' own numbers for the pages.
    aliases: FxHashMap<Page, Page>,
    /// By alias: the page, unless it was freed, and the models that hold it.
    slots: Vec<(Option<Page>, Experts)>,
    /// The alias to be reused next.
    hand: usize,
    held: [usize; Expert::ALL.len()],
    capacity: usize,
    /// One page in `2^thinning` is in the sample.
    thinning: u32,
    spreading: bool,
}

impl Shadows {
    /// Returns the setting of the models.
    pub fn configure(&mut self, setting: Setting) -> Setting {
        let capacity = setting.capacity.min(u32::MAX as usize);
        let thinning = capacity.div_ceil(LARGEST).next_power_of_two().ilog2();
        let spreading = setting.depth > 0;
        if self.slots.is_empty()
            || thinning.abs_diff(self.thinning) > 1
            || spreading != self.spreading
        {
            *self = Self { thinning, spreading, ..Self::default() };
            self.models.spread = Forecast::sampled(thinning);
            self.models.forecast = Forecast::sampled(thinning);
        }
        self.capacity = (capacity >> self.thinning).max(1);
        let plain = Setting::new(self.capacity);
        let modelled = Setting { depth: setting.depth, ..plain };
        self.models.each(false, |_, model| model.configure(plain));
        self.models.spread.configure(modelled);
        modelled
    }

    pub fn rhythm(&self) -> Rhythm {
        self.models.forecast.rhythm()
    }

    /// Serves a request in every model and returns those that missed, if the page is in the sample and not new.
    pub fn request(&mut self, page: Page) -> Option<Experts> {
        if page.0.wrapping_mul(GOLDEN).leading_zeros() < self.thinning {
            return None;
        }
        let known = self.aliases.get(&page).copied();
        let alias = known.unwrap_or_else(|| self.adopt(page));
        let mut missed = Experts::default();
        self.models.each(self.spreading, |expert, model| {
            if self.slots[alias.index()].1.has(expert) {
                return model.hit(alias);
            }
            missed.set(expert, true);
            let held = &mut self.held[expert as usize];
            while *held >= self.capacity
                && let Some(victim) = model.victim(&|_| true)
            {
                model.remove(victim);
                self.slots[victim.index()].1.set(expert, false);
                *held -= 1;
            }
            model.insert(alias);
            self.slots[alias.index()].1.set(expert, true);
            *held += 1;
        });
        known.map(|_| missed)
    }

    pub fn forget(&mut self, page: Page) {
        let Some(alias) = self.aliases.remove(&page) else { return };
        let (_, holders) = std::mem::take(&mut self.slots[alias.index()]);
        self.models.each(self.spreading, |expert, model| {
            if holders.has(expert) {
                model.remove(alias);
                self.held[expert as usize] -= 1;
            }
            model.forget(alias);
        });
    }

    fn adopt(&mut self, page: Page) -> Page {
        if self.slots.len() < MOST_PAGES {
            self.hand = self.slots.len();
            self.slots.push(Default::default());
        }
        // The five models together hold at most 10 * LARGEST pages, so this ends.
        while self.slots[self.hand].1 != Experts::default() {
            self.hand = (self.hand + 1) % MOST_PAGES;
        }
        let alias = Page(self.hand as u32);
        self.hand = (self.hand + 1) % MOST_PAGES;
        if let Some(earlier) = self.slots[alias.index()].0 {
            self.forget(earlier);
        }
        self.slots[alias.index()].0 = Some(page);
        self.aliases.insert(page, alias);
        alias
    }
}

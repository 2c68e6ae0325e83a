//! A model device for each expert, under demand paging, to count the misses it would have had.
//!
//! A large device is modelled on a sample of the pages with its capacity cut in proportion, and
//! only so many pages are remembered. Time and memory are therefore bounded whatever the sizes.

use rustc_hash::FxHashMap;

use super::forecast::Forecast;
use super::history::Rhythm;
use super::{Expert, GOLDEN, Lirs, Lru, Sieve};
use crate::policy::{Page, Policy, Setting};

/// A sample is chosen to keep the capacity within this, and kept until it is off by a factor of 2.
const LARGEST: usize = 1024;
const MOST_PAGES: usize = 14 * LARGEST;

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

/// Which models hold each page.
#[derive(Default)]
struct Devices {
    holders: Vec<Experts>,
    held: [usize; Expert::ALL.len()],
    capacity: usize,
}

impl Devices {
    /// Puts the page on an expert's device, and returns whether it was missing there.
    #[inline]
    fn admit(
        &mut self,
        expert: Expert,
        page: Page,
        mut evict: impl FnMut() -> Option<Page>,
    ) -> bool {
        if self.holders[page.index()].has(expert) {
            return false;
        }
        while self.held[expert as usize] >= self.capacity
            && let Some(victim) = evict()
        {
            self.release(expert, victim);
        }
        self.holders[page.index()].set(expert, true);
        self.held[expert as usize] += 1;
        true
    }

    #[inline]
    fn serve(&mut self, expert: Expert, policy: &mut impl Policy, page: Page) -> bool {
        let evict = || policy.victim(&|_| true).inspect(|&victim| policy.remove(victim));
        let missed = self.admit(expert, page, evict);
        if missed {
            policy.insert(page)
        } else {
            policy.hit(page)
        }
        missed
    }

    /// Takes the page off an expert's device, and returns whether it was there.
    #[inline]
    fn release(&mut self, expert: Expert, page: Page) -> bool {
        let held = self.holders[page.index()].has(expert);
        self.holders[page.index()].set(expert, false);
        self.held[expert as usize] -= usize::from(held);
        held
    }
}

/// The experts that share the forecast, by the number of their device in it.
fn forecasters(spreading: bool) -> impl Iterator<Item = (usize, Expert)> {
    std::iter::once(Expert::Forecast).chain(spreading.then_some(Expert::Spread)).enumerate()
}

#[derive(Default)]
pub(super) struct Shadows {
    forecast: Forecast,
    lirs: Lirs,
    lru: Lru,
    sieve: Sieve,
    devices: Devices,
    /// The models' own numbers for the pages.
    aliases: FxHashMap<Page, Page>,
    /// By alias: the page, unless it was freed.
    pages: Vec<Option<Page>>,
    /// The alias to be reused next.
    hand: usize,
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
        let leeway = u32::from(!self.pages.is_empty());
        if thinning.abs_diff(self.thinning) > leeway || spreading != self.spreading {
            let forecast = Forecast::new(forecasters(spreading).count(), thinning);
            *self = Self { forecast, thinning, spreading, ..Self::default() };
        }
        let capacity = (capacity >> self.thinning).max(1);
        self.devices.capacity = capacity;
        self.lirs.configure(Setting::new(capacity));
        self.forecast.configure(Setting { capacity, ..setting });
        Setting { capacity, ..setting }
    }

    pub fn rhythm(&self) -> Rhythm {
        self.forecast.history().rhythm()
    }

    /// Serves a request in every model and returns those that missed, if the page is in the sample
    /// and not new. Unless the forecast is `wanted`, its models come to rest.
    pub fn request(&mut self, page: Page, wanted: bool) -> Option<Experts> {
        if page.0.wrapping_mul(GOLDEN).leading_zeros() < self.thinning {
            return None;
        }
        if wanted {
            self.want_plans();
        }
        let known = self.aliases.get(&page).copied();
        let alias = known.unwrap_or_else(|| self.adopt(page));
        let Self { forecast, devices, .. } = self;
        let mut missed = Experts::default();
        missed.set(Expert::Lirs, devices.serve(Expert::Lirs, &mut self.lirs, alias));
        missed.set(Expert::Lru, devices.serve(Expert::Lru, &mut self.lru, alias));
        missed.set(Expert::Sieve, devices.serve(Expert::Sieve, &mut self.sieve, alias));
        for (device, expert) in forecasters(self.spreading) {
            if forecast.has_plans() {
                let evict = || {
                    let victim = forecast.victim(device, expert == Expert::Spread, &|_| true);
                    victim.inspect(|&victim| forecast.remove(device, victim))
                };
                missed.set(expert, devices.admit(expert, alias, evict));
            } else {
                // At rest it stands level with LRU, whose pages it will take over.
                missed.set(expert, missed.has(Expert::Lru));
            }
        }
        forecast.request(alias);
        known.map(|_| missed)
    }

    fn want_plans(&mut self) {
        if !self.forecast.has_plans() {
            let Devices { holders, held, .. } = &mut self.devices;
            for (_, expert) in forecasters(self.spreading) {
                holders.iter_mut().for_each(|set| set.set(expert, set.has(Expert::Lru)));
                held[expert as usize] = held[Expert::Lru as usize];
            }
        }
        self.forecast.want_plans(&self.lru);
    }

    pub fn forget(&mut self, page: Page) {
        let Some(alias) = self.aliases.remove(&page) else { return };
        self.pages[alias.index()] = None;
        for (expert, policy) in [
            (Expert::Lirs, &mut self.lirs as &mut dyn Policy),
            (Expert::Lru, &mut self.lru),
            (Expert::Sieve, &mut self.sieve),
        ] {
            if self.devices.release(expert, alias) {
                policy.remove(alias);
            }
            policy.forget(alias);
        }
        for (device, expert) in forecasters(self.spreading) {
            if self.devices.release(expert, alias) {
                self.forecast.remove(device, alias);
            }
        }
        self.forecast.forget(alias);
    }

    fn adopt(&mut self, page: Page) -> Page {
        if self.pages.len() < MOST_PAGES {
            self.hand = self.pages.len();
            self.pages.push(None);
            self.devices.holders.push(Experts::default());
        }
        // The five models together hold at most 10 * LARGEST pages, so this ends.
        while self.devices.holders[self.hand] != Experts::default() {
            self.hand = (self.hand + 1) % MOST_PAGES;
        }
        let alias = Page(self.hand as u32);
        self.hand = (self.hand + 1) % MOST_PAGES;
        if let Some(earlier) = self.pages[alias.index()] {
            self.forget(earlier);
        }
        self.pages[alias.index()] = Some(page);
        self.aliases.insert(page, alias);
        alias
    }
}

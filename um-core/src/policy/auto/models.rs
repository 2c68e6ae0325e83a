//! A model device for each expert, under demand paging, to count the misses it would have had.
//!
//! A large device is modelled on a sample of the pages with its capacity cut in proportion, and
//! only so many pages are remembered. Time and memory are therefore bounded whatever the sizes.

use rustc_hash::FxHashMap;

use super::GOLDEN;
use super::expert::{Expert, Experts};
use super::forecast::Forecast;
use super::history::History;
use super::holdings::{Holdings, Real};
use super::odds::Odds;
use super::scouts::Scouts;
use crate::policy::lirs::Lirs;
use crate::policy::lru::Lru;
use crate::policy::s3fifo::S3Fifo;
use crate::policy::wtinylfu::WTinyLfu;
use crate::policy::{Page, Policy, Setting};

/// A device of up to this many pages is modelled whole at depth 0, where the models are then all that
/// runs. At other depths the forecast runs on the real device too, and a sample saves its time.
const LARGEST_WHOLE: usize = 1 << 14;
/// A sample is chosen to keep the capacity within this.
const LARGEST_SAMPLE: usize = 1024;
/// How many pages are remembered, unless the models hold nearly as many.
const MOST_PAGES: usize = 1 << 14;

/// Who lacked a page that had been requested before.
#[derive(Clone, Copy)]
pub(super) struct Missed {
    pub models: Experts,
    pub really: bool,
}

/// The experts that share the forecast, by the number of their device in it.
fn forecasters(spreading: bool) -> impl Iterator<Item = (usize, Expert)> {
    std::iter::once(Expert::Forecast).chain(spreading.then_some(Expert::Spread)).enumerate()
}

#[derive(Default)]
pub(super) struct Models {
    forecast: Forecast,
    lru: Lru,
    lirs: Lirs,
    odds: Odds,
    tiny_lfu: WTinyLfu,
    s3fifo: S3Fifo,
    scouts: Scouts,
    holdings: Holdings,
    capacity: usize,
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

/// Puts the page on an expert's device, and returns whether it was missing there.
#[inline]
fn admit(
    (holdings, capacity): (&mut Holdings, usize),
    expert: Expert,
    page: Page,
    mut evict: impl FnMut() -> Option<Page>,
) -> bool {
    if holdings.holders(page).has(expert) {
        return false;
    }
    while holdings.held(expert) >= capacity
        && let Some(victim) = evict()
    {
        holdings.set(victim, expert, false);
    }
    holdings.set(page, expert, true);
    true
}

#[inline]
fn serve(device: (&mut Holdings, usize), expert: Expert, policy: &mut impl Policy, page: Page) {
    let evict = || policy.victim(&|_| true).inspect(|&victim| policy.remove(victim));
    if admit(device, expert, page, evict) { policy.insert(page) } else { policy.hit(page) }
}

impl Models {
    /// Returns the setting of the models. `resident` holds the pages of the real device.
    pub fn configure(&mut self, setting: Setting, resident: &Lru) -> Setting {
        let capacity = setting.capacity.min(u32::MAX as usize);
        let spreading = setting.depth > 0;
        let whole = if spreading { LARGEST_SAMPLE } else { LARGEST_WHOLE };
        // A sample is kept until it is off by a factor of 2.
        let suits = match (self.thinning, capacity >> self.thinning) {
            (0, _) => capacity <= 2 * whole,
            (_, sampled) => (LARGEST_SAMPLE / 4..=2 * LARGEST_SAMPLE).contains(&sampled),
        };
        let thinning = match capacity {
            _ if suits && !self.pages.is_empty() => self.thinning,
            _ if capacity <= whole => 0,
            _ => capacity.div_ceil(LARGEST_SAMPLE).next_power_of_two().ilog2(),
        };
        if (thinning, spreading) != (self.thinning, self.spreading) {
            let forecast = Forecast::new(forecasters(spreading).count(), thinning);
            *self = Self { forecast, thinning, spreading, ..Self::default() };
            resident.oldest_first().for_each(|page| self.set_real(page, Real::Resident));
        }
        self.capacity = (capacity >> self.thinning).max(1);
        let (modelled, plain) =
            (Setting { capacity: self.capacity, ..setting }, Setting::new(self.capacity));
        self.forecast.configure(modelled);
        self.scouts.configure(self.capacity);
        self.others().into_iter().for_each(|(_, policy)| policy.configure(plain));
        modelled
    }

    fn others(&mut self) -> [(Expert, &mut dyn Policy); 5] {
        [
            (Expert::Lru, &mut self.lru),
            (Expert::Lirs, &mut self.lirs),
            (Expert::Odds, &mut self.odds),
            (Expert::TinyLfu, &mut self.tiny_lfu),
            (Expert::S3Fifo, &mut self.s3fifo),
        ]
    }

    /// Whether every page is in the sample.
    pub fn are_whole(&self) -> bool {
        self.thinning == 0
    }

    pub fn history(&self) -> &History {
        self.forecast.history()
    }

    pub fn holdings(&self) -> &Holdings {
        &self.holdings
    }

    pub fn scouts(&self) -> &Scouts {
        &self.scouts
    }

    pub fn forecast_rests(&self) -> bool {
        !self.forecast.has_plans()
    }

    #[inline]
    fn is_sampled(&self, page: Page) -> bool {
        page.0.wrapping_mul(GOLDEN).leading_zeros() >= self.thinning
    }

    #[inline]
    fn alias(&mut self, page: Page) -> Page {
        self.aliases.get(&page).copied().unwrap_or_else(|| self.adopt(page))
    }

    #[inline]
    pub fn set_real(&mut self, page: Page, real: Real) {
        if self.is_sampled(page) {
            let alias = self.alias(page);
            self.holdings.set_real(alias, real);
        }
    }

    /// The real page that the voters' models support least. They must be whole.
    pub fn victim(
        &self,
        support: impl Fn(usize) -> f32,
        evictable: &dyn Fn(Page) -> bool,
    ) -> Option<Page> {
        let page = |alias: Page| self.pages[alias.index()];
        let evictable = |alias| page(alias).is_some_and(evictable);
        self.holdings.victim(support, self.capacity / 2, &evictable).and_then(page)
    }

    /// Serves a request in every model, and says who missed if the page is in the sample and not
    /// new. Unless the forecast is `wanted`, its models come to rest.
    #[inline]
    pub fn request(&mut self, page: Page, wanted: bool) -> Option<Missed> {
        self.is_sampled(page).then(|| self.serve_all(page, wanted))?
    }

    fn serve_all(&mut self, page: Page, wanted: bool) -> Option<Missed> {
        if wanted {
            self.want_plans();
        }
        let alias = self.alias(page);
        let Self { forecast, holdings, .. } = self;
        let (known, capacity) = (forecast.history().knows(alias), self.capacity);
        let (mut had, real) = (holdings.holders(alias), holdings.real(alias));
        holdings.count_request();
        self.scouts.request(alias);
        if holdings.held(Expert::Lru) >= capacity {
            self.scouts.dismiss();
        }
        serve((holdings, capacity), Expert::Lru, &mut self.lru, alias);
        serve((holdings, capacity), Expert::Lirs, &mut self.lirs, alias);
        serve((holdings, capacity), Expert::Odds, &mut self.odds, alias);
        serve((holdings, capacity), Expert::TinyLfu, &mut self.tiny_lfu, alias);
        serve((holdings, capacity), Expert::S3Fifo, &mut self.s3fifo, alias);
        had = had.with(Expert::Spread, had.has(Expert::Spread) || !self.spreading);
        for (device, expert) in forecasters(self.spreading) {
            if forecast.has_plans() {
                admit((holdings, capacity), expert, alias, || {
                    let victim = forecast.victim(device, expert == Expert::Spread, &|_| true);
                    victim.inspect(|&victim| forecast.remove(device, victim))
                });
            } else {
                // At rest it stands level with LRU, whose pages it will take over.
                had = had.with(expert, had.has(Expert::Lru));
            }
        }
        forecast.request(alias);
        if real == Real::Early {
            holdings.set_real(alias, Real::Resident);
        }
        known.then_some(Missed { models: had.others(), really: real != Real::Resident })
    }

    fn want_plans(&mut self) {
        if !self.forecast.has_plans() {
            for alias in (0..self.pages.len() as u32).map(Page) {
                let holds = self.holdings.holders(alias).has(Expert::Lru);
                for (_, expert) in forecasters(self.spreading) {
                    self.holdings.set(alias, expert, holds);
                }
            }
        }
        self.forecast.want_plans(&self.lru);
    }

    pub fn forget(&mut self, page: Page) {
        let Some(alias) = self.aliases.remove(&page) else { return };
        self.pages[alias.index()] = None;
        let holders = self.holdings.holders(alias);
        for (expert, policy) in self.others() {
            if holders.has(expert) {
                policy.remove(alias);
            }
            policy.forget(alias);
        }
        for (device, expert) in forecasters(self.spreading) {
            if holders.has(expert) {
                self.forecast.remove(device, alias);
            }
        }
        self.forecast.forget(alias);
        for expert in Expert::VOTERS.into_iter().chain([Expert::Spread]) {
            self.holdings.set(alias, expert, false);
        }
    }

    fn adopt(&mut self, page: Page) -> Page {
        // A good share of the aliases is then on no device, so the search below is short.
        if self.pages.len() < MOST_PAGES.max(self.holdings.total() / 4 * 5) {
            self.hand = self.pages.len();
            self.pages.push(None);
            self.holdings.add(Page(self.hand as u32));
        }
        let (alias, count) = (|hand: usize| Page(hand as u32), self.pages.len());
        while self.holdings.holders(alias(self.hand)) != Experts::default()
            || self.holdings.real(alias(self.hand)) != Real::Absent
        {
            self.hand = (self.hand + 1) % count;
        }
        let alias = alias(self.hand);
        self.hand = (self.hand + 1) % count;
        if let Some(earlier) = self.pages[alias.index()] {
            self.forget(earlier);
        }
        self.pages[alias.index()] = Some(page);
        self.aliases.insert(page, alias);
        alias
    }
}

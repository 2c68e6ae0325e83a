//! The default policy: several experts watch every request, and the one that has lately done best
//! on a small model of the device names the victims.
//!
//! Each expert is told of every insertion and removal, so a change of leader moves nothing by
//! itself. An expert that was dropped to save time or memory is rebuilt from LRU's list.

mod blind;
mod forecast;
mod heap;
mod history;
mod pacer;
mod plan;
mod race;
mod reserves;
mod shadows;

use self::blind::Blind;
use self::forecast::Forecast;
use self::history::Rhythm;
use self::race::Race;
use self::reserves::Reserves;
use self::shadows::Shadows;
use super::lirs::Lirs;
use super::lru::Lru;
use super::sieve::Sieve;
use super::{Page, Policy, Setting};

/// 2^32 over the golden ratio: its multiples fall evenly on the circle, however many are taken.
const GOLDEN: u32 = 0x9E37_79B9;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Expert {
    /// The forecast with its misses spread. It runs only at a depth above 0.
    Spread,
    Forecast,
    Lirs,
    #[default]
    Lru,
    Sieve,
}

impl Expert {
    const ALL: [Self; 5] = [Self::Spread, Self::Forecast, Self::Lirs, Self::Lru, Self::Sieve];

    fn forecasts(self) -> bool {
        matches!(self, Self::Spread | Self::Forecast)
    }
}

#[derive(Default)]
pub(super) struct Auto {
    lru: Lru,
    forecast: Forecast,
    reserves: Reserves,
    shadows: Shadows,
    race: Race,
    blind: Blind,
}

impl Auto {
    /// Tells every expert but the forecast.
    #[inline]
    fn tell(&mut self, news: impl Fn(&mut dyn Policy)) {
        news(&mut self.lru);
        self.reserves.tell(news);
    }

    /// Runs the models, and keeps those experts ready that lead or may come to.
    fn request(&mut self, page: Page) {
        let irregular = self.shadows.rhythm() == Rhythm::Irregular;
        let modelled = !irregular || self.race.leader().forecasts();
        if let Some(missed) = self.shadows.request(page, modelled) {
            self.race.score(missed, self.shadows.rhythm());
        }
        self.reserves.request(page);

        // Among very many pages there is room for the plans or the reserves, and the leader chooses.
        let (leader, roomy) = (self.race.leader(), !self.reserves.is_crowded());
        if leader.forecasts() {
            self.reserves.drop_if_crowded();
            self.forecast.want_plans(&self.lru);
        } else if leader != Expert::Lru {
            if !roomy {
                self.forecast.drop_plans();
            }
            self.reserves.want(&self.lru);
        }
        if irregular && (roomy || !self.forecast.has_plans()) {
            self.reserves.want(&self.lru);
        } else if !irregular && (roomy || self.reserves.are_dropped()) {
            self.forecast.want_plans(&self.lru);
        }
    }
}

impl Policy for Auto {
    fn configure(&mut self, setting: Setting) {
        self.blind.configure(setting);
        self.forecast.configure(setting);
        self.reserves.configure(setting);
        self.race.configure(self.shadows.configure(setting));
    }

    fn hit(&mut self, page: Page) {
        self.tell(|expert| expert.hit(page));
        self.blind.request(self.forecast.history(), page);
        self.forecast.request(page);
        self.request(page);
    }

    fn miss(&mut self, page: Page) {
        self.request(page);
    }

    fn insert(&mut self, page: Page) {
        self.tell(|expert| expert.insert(page));
        self.blind.loaded(page);
        self.blind.request(self.forecast.history(), page);
        self.forecast.request(page);
    }

    fn prefetched(&mut self, page: Page) {
        self.tell(|expert| expert.prefetched(page));
        self.blind.loaded(page);
        self.forecast.prefetched(page);
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        if self.blind.is_active() {
            return self.blind.victim(&mut self.lru, evictable);
        }
        match self.race.leader() {
            leader @ (Expert::Spread | Expert::Forecast) => {
                self.forecast.want_plans(&self.lru);
                self.forecast.victim(0, leader == Expert::Spread, evictable)
            }
            Expert::Lirs => self.reserves.want(&self.lru).lirs.victim(evictable),
            Expert::Sieve => self.reserves.want(&self.lru).sieve.victim(evictable),
            Expert::Lru => self.lru.victim(evictable),
        }
    }

    fn warm(&self, pages: &[Page]) {
        self.lru.warm(pages);
        self.reserves.warm(pages);
        self.forecast.history().warm(pages);
    }

    fn remove(&mut self, page: Page) {
        self.tell(|expert| expert.remove(page));
        self.forecast.remove(0, page);
    }

    fn forget(&mut self, page: Page) {
        self.tell(|expert| expert.forget(page));
        self.forecast.forget(page);
        self.shadows.forget(page);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg_attr(miri, ignore = "too slow")]
    fn among_very_many_pages_plans_and_reserves_take_turns() {
        let (mut auto, mut resident) = (Auto::default(), std::collections::BTreeSet::new());
        auto.configure(Setting::new(50));
        let (mut state, mut kept) = (1_u32, Vec::new());
        for turn in 0..24_000 {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let skewed = (state >> 24) * (state >> 16 & 255) / 256;
            let page = Page(100_000 + if turn / 8000 == 1 { skewed } else { turn % 70 });
            if resident.contains(&page) {
                auto.hit(page);
            } else {
                auto.miss(page);
                if resident.len() == 50 {
                    let victim = auto.victim(&|_| true).unwrap();
                    assert!(resident.remove(&victim));
                    auto.remove(victim);
                }
                auto.insert(page);
                resident.insert(page);
            }
            kept.push((auto.forecast.has_plans(), !auto.reserves.are_dropped()));
        }
        assert!(!kept.contains(&(true, true)));
        assert_eq!(
            [7999, 15_999, 23_999].map(|at| kept[at]),
            [(true, false), (false, true), (true, false)]
        );
    }
}

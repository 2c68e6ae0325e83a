//! The default policy: several experts each run a model of the device, and the real device follows
//! those that have missed least.
//!
//! While the models are whole they vote: the victim is the page whose holders have the least weight.
//! A larger device is modelled on a sample, which only picks a leader; that expert then runs on the
//! real device and names the victims. So does the forecast whenever it leads at a depth above 0,
//! where the order of the misses matters.

mod blind;
mod expert;
mod forecast;
mod heap;
mod history;
mod holdings;
mod models;
mod odds;
mod pacer;
mod plan;
mod race;
mod reserves;
mod scouts;
mod spread;

use self::blind::Blind;
use self::expert::Expert;
use self::forecast::Forecast;
use self::history::Predictability;
use self::holdings::Real;
use self::models::Models;
use self::race::Race;
use self::reserves::Reserves;
use super::lru::Lru;
use super::{Page, Policy, Setting};

/// 2^32 over the golden ratio: its multiples fall evenly on the circle, however many are taken.
const GOLDEN: u32 = 0x9E37_79B9;

#[derive(Default)]
pub(super) struct Auto {
    models: Models,
    race: Race,
    lru: Lru,
    /// The forecast on the real device, unless the vote decides everything.
    forecast: Option<Forecast>,
    reserves: Reserves,
    blind: Blind,
    /// The page of the last miss, until it is inserted.
    missing: Option<Page>,
}

impl Auto {
    /// Tells every expert on the real device but the forecast.
    #[inline]
    fn tell(&mut self, news: impl Fn(&mut dyn Policy)) {
        news(&mut self.lru);
        self.reserves.tell(news);
    }

    /// Tells the real device's forecast of a request for a page that is now resident.
    #[inline]
    fn used(&mut self, page: Page) {
        if let Some(forecast) = &mut self.forecast {
            self.blind.request(forecast.history(), page);
            forecast.request(page);
        }
    }

    /// Runs the models, and keeps those experts ready that lead or may come to.
    #[inline]
    fn request(&mut self, page: Page) {
        let regular = self.models.history().predictability() != Predictability::Irregular;
        let forecasts = self.race.leader() == Expert::Forecast;
        if let Some(missed) = self.models.request(page, regular || forecasts) {
            self.race.score(missed, &self.models);
        }
        let Some(forecast) = &mut self.forecast else { return };
        self.reserves.see(page);

        // Among very many pages there is room for the plans or for two reserves.
        let (leader, crowded) = (self.race.leader(), self.reserves.is_crowded());
        if leader == Expert::Forecast || regular && !crowded {
            forecast.want_plans(&self.lru);
        } else if crowded {
            forecast.drop_plans();
        }
        if crowded {
            let irregular = leader != Expert::Forecast;
            self.reserves.keep_only(|kept| kept == leader || irregular && kept == Expert::Odds);
        }
    }
}

impl Policy for Auto {
    fn configure(&mut self, setting: Setting) {
        self.race.configure(self.models.configure(setting, &self.lru));
        self.blind.configure(setting);
        self.reserves.configure(setting);
        if self.models.are_whole() {
            self.reserves.keep_only(|_| false);
        } else if !self.reserves.is_crowded() {
            Expert::VOTERS.into_iter().for_each(|expert| _ = self.reserves.want(expert, &self.lru));
        }
        if self.models.are_whole() && setting.depth == 0 {
            self.forecast = None;
        } else {
            self.forecast.get_or_insert_with(Forecast::without_plans).configure(setting);
        }
    }

    fn hit(&mut self, page: Page) {
        self.tell(|expert| expert.hit(page));
        self.used(page);
        self.request(page);
    }

    fn miss(&mut self, page: Page) {
        self.missing = Some(page);
        self.request(page);
    }

    fn insert(&mut self, page: Page) {
        // A page that was kept by advice comes with no miss, and the models must hear of it.
        if self.missing.take() != Some(page) {
            self.request(page);
        }
        self.models.set_real(page, Real::Resident);
        self.tell(|expert| expert.insert(page));
        self.blind.loaded(page);
        self.used(page);
    }

    fn prefetched(&mut self, page: Page) {
        self.models.set_real(page, Real::Early);
        self.tell(|expert| expert.prefetched(page));
        self.blind.loaded(page);
        self.forecast.iter_mut().for_each(|forecast| forecast.prefetched(page));
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        if self.blind.is_active() {
            return self.blind.victim(&mut self.lru, evictable);
        }
        self.race.start(&self.models);
        match (self.race.leader(), &mut self.forecast) {
            (Expert::Forecast, Some(forecast)) => {
                forecast.want_plans(&self.lru);
                forecast.victim(0, self.race.spreads(), evictable)
            }
            _ if self.models.are_whole() => {
                self.models.victim(|voters| self.race.support(voters), evictable)
            }
            (leader, _) => match self.reserves.want(leader, &self.lru) {
                Some(expert) => expert.victim(evictable),
                None => self.lru.victim(evictable),
            },
        }
    }

    fn warm(&self, pages: &[Page]) {
        self.lru.warm(pages);
        self.reserves.each().for_each(|expert| expert.warm(pages));
        self.forecast.iter().for_each(|forecast| forecast.history().warm(pages));
    }

    fn warm_further(&self, pages: &[Page]) {
        self.reserves.each().for_each(|expert| expert.warm_further(pages));
    }

    fn remove(&mut self, page: Page) {
        self.models.set_real(page, Real::Absent);
        self.tell(|expert| expert.remove(page));
        self.forecast.iter_mut().for_each(|forecast| forecast.remove(0, page));
    }

    fn forget(&mut self, page: Page) {
        self.tell(|expert| expert.forget(page));
        self.forecast.iter_mut().for_each(|forecast| forecast.forget(page));
        self.models.forget(page);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg_attr(miri, ignore = "too slow")]
    fn among_very_many_pages_plans_and_reserves_take_turns() {
        const CAPACITY: usize = 1100;
        let (mut auto, mut resident) = (Auto::default(), std::collections::BTreeSet::new());
        auto.configure(Setting { depth: 1, ..Setting::new(CAPACITY) });
        let (mut state, mut kept) = (1_u32, Vec::new());
        for turn in 0..90_000 {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let skewed = (state >> 20) * (state >> 8 & 4095) / 4096;
            let page = Page(100_000 + if turn / 30_000 == 1 { skewed } else { turn % 1500 });
            if resident.contains(&page) {
                auto.hit(page);
            } else {
                auto.miss(page);
                if resident.len() == CAPACITY {
                    let victim = auto.victim(&|_| true).unwrap();
                    assert!(resident.remove(&victim));
                    auto.remove(victim);
                }
                auto.insert(page);
                resident.insert(page);
            }
            kept.push((auto.forecast.as_ref().unwrap().has_plans(), auto.reserves.each().count()));
        }
        assert!(kept.iter().all(|&(plans, reserves)| reserves <= if plans { 0 } else { 2 }));
        assert_eq!(
            [29_999, 59_999, 89_999].map(|at| (kept[at].0, kept[at].1 > 0)),
            [(true, false), (false, true), (true, false)]
        );
    }
}

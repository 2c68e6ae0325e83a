//! The default policy: several experts watch every request, and the one that has lately done best
//! on a small model of the device names the victims.
//!
//! Every expert is told of every insertion and removal, so each always knows what is resident and
//! a change of leader moves nothing by itself.

mod forecast;
mod heap;
mod history;
mod pacer;
mod race;
mod shadows;

use self::forecast::Forecast;
use self::race::Race;
use self::shadows::Shadows;
use super::lirs::Lirs;
use super::lru::Lru;
use super::sieve::Sieve;
use super::{Page, Policy, Setting};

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
}

#[derive(Default)]
pub(super) struct Auto {
    forecast: Forecast,
    lirs: Lirs,
    lru: Lru,
    sieve: Sieve,
    shadows: Shadows,
    race: Race,
}

impl Auto {
    #[inline]
    fn tell(&mut self, news: impl Fn(&mut dyn Policy)) {
        news(&mut self.lru);
        news(&mut self.sieve);
        news(&mut self.lirs);
        news(&mut self.forecast);
    }

    fn request(&mut self, page: Page) {
        if let Some(missed) = self.shadows.request(page) {
            self.race.score(missed, self.shadows.rhythm());
        }
    }
}

impl Policy for Auto {
    fn configure(&mut self, setting: Setting) {
        self.tell(|expert| expert.configure(setting));
        let modelled = self.shadows.configure(setting);
        self.race.configure(modelled);
    }

    fn hit(&mut self, page: Page) {
        self.tell(|expert| expert.hit(page));
        self.request(page);
    }

    fn miss(&mut self, page: Page) {
        self.request(page);
    }

    fn insert(&mut self, page: Page) {
        self.tell(|expert| expert.insert(page));
    }

    fn prefetched(&mut self, page: Page) {
        self.tell(|expert| expert.prefetched(page));
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        match self.race.leader() {
            Expert::Spread => self.forecast.choose(true, evictable),
            Expert::Forecast => self.forecast.choose(false, evictable),
            Expert::Lirs => self.lirs.victim(evictable),
            Expert::Lru => self.lru.victim(evictable),
            Expert::Sieve => self.sieve.victim(evictable),
        }
    }

    fn remove(&mut self, page: Page) {
        self.tell(|expert| expert.remove(page));
    }

    fn forget(&mut self, page: Page) {
        self.tell(|expert| expert.forget(page));
        self.shadows.forget(page);
    }
}

//! The experts for irregular work on a real device that is too large to be modelled whole.
//!
//! They lead better for having watched from the start, so they normally do. Among very many pages
//! their memory counts for more: there they are dropped while unwanted, and rebuilt on demand.

use super::expert::Expert;
use super::odds::Odds;
use crate::policy::lirs::Lirs;
use crate::policy::lru::Lru;
use crate::policy::s3fifo::S3Fifo;
use crate::policy::wtinylfu::WTinyLfu;
use crate::policy::{Page, Policy, Setting};

const MANY_PAGES: usize = 1 << 16;

pub(super) struct Reserves {
    experts: Vec<(Expert, Box<dyn Policy>)>,
    setting: Setting,
    pages: usize,
}

impl Default for Reserves {
    fn default() -> Self {
        Self { experts: Vec::new(), setting: Setting::new(1), pages: 0 }
    }
}

impl Reserves {
    pub fn configure(&mut self, setting: Setting) {
        self.setting = setting;
        self.tell(|expert| expert.configure(setting));
    }

    #[inline]
    pub fn tell(&mut self, news: impl Fn(&mut dyn Policy)) {
        self.experts.iter_mut().for_each(|(_, policy)| news(&mut **policy));
    }

    pub fn each(&self) -> impl Iterator<Item = &dyn Policy> {
        self.experts.iter().map(|(_, policy)| &**policy)
    }

    /// The expert, built if need be for the pages that `resident` holds. LRU and the forecast are
    /// not kept here.
    pub fn want(&mut self, expert: Expert, resident: &Lru) -> Option<&mut dyn Policy> {
        let at = self.experts.iter().position(|(kept, _)| *kept == expert);
        if at.is_none() {
            let mut policy: Box<dyn Policy> = match expert {
                Expert::Lirs => Box::<Lirs>::default(),
                Expert::Odds => Box::<Odds>::default(),
                Expert::TinyLfu => Box::<WTinyLfu>::default(),
                Expert::S3Fifo => Box::<S3Fifo>::default(),
                Expert::Lru | Expert::Forecast | Expert::Spread => return None,
            };
            policy.configure(self.setting);
            resident.oldest_first().for_each(|page| policy.insert(page));
            self.experts.push((expert, policy));
        }
        let at = at.unwrap_or(self.experts.len() - 1);
        Some(&mut *self.experts[at].1)
    }

    #[inline]
    pub fn keep_only(&mut self, keep: impl Fn(Expert) -> bool) {
        self.experts.retain(|(expert, _)| keep(*expert));
    }

    pub fn see(&mut self, page: Page) {
        self.pages = self.pages.max(page.index());
    }

    pub fn is_crowded(&self) -> bool {
        self.pages > MANY_PAGES
    }
}

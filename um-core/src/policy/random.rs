//! A uniform choice among the evictable pages, from the setting's seed.

use super::list::grown;
use super::{Page, Policy, Setting};

#[derive(Default)]
pub(super) struct Random {
    resident: Vec<Page>,
    /// Each resident page's place in `resident`.
    places: Vec<u32>,
    seed: u64,
    draws: u64,
}

impl Random {
    /// A number below `bound`, by SplitMix64.
    fn draw(&mut self, bound: usize) -> usize {
        self.draws += 1;
        let mut bits = self.seed.wrapping_add(self.draws.wrapping_mul(0x9E37_79B9_7F4A_7C15));
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        (((bits >> 32) * bound as u64) >> 32) as usize
    }

    fn swap(&mut self, a: usize, b: usize) {
        self.resident.swap(a, b);
        for place in [a, b] {
            self.places[self.resident[place].index()] = place as u32;
        }
    }
}

impl Policy for Random {
    fn configure(&mut self, setting: Setting) {
        self.seed = setting.seed;
    }

    fn insert(&mut self, page: Page) {
        *grown(&mut self.places, page.index()) = self.resident.len() as u32;
        self.resident.push(page);
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        // Rejected pages move to the end, so none is drawn twice.
        for last in (0..self.resident.len()).rev() {
            let drawn = self.draw(last + 1);
            if evictable(self.resident[drawn]) {
                return Some(self.resident[drawn]);
            }
            self.swap(drawn, last);
        }
        None
    }

    fn remove(&mut self, page: Page) {
        self.swap(self.places[page.index()] as usize, self.resident.len() - 1);
        self.resident.pop();
    }
}

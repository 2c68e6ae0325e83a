//! A bounded log of the order of requests, and a cursor that follows an earlier part of it.
//!
//! The cursor stays while the requests match, so a page that comes up many times in a cycle (an
//! accumulator, a tied weight) is told apart by its place. On a mismatch it jumps to the latest
//! place where the last three requests occurred, or failing that the last two, or the last one.
//! While its guesses keep failing, as on random access, it goes by three alone, which is much cheaper.

use crate::cache::warm;

/// The longest period that can be learned, in requests.
pub(crate) const LONGEST_LOG: usize = 1 << 17;
const LONGEST_CONTEXT: usize = 3;
/// A wrong guess adds 1 to the doubt and a right one takes off `RELIEF`. From half of the most, the
/// shorter contexts are left out.
const MOST_DOUBT: u32 = 512;
const RELIEF: u32 = 4;
/// In doubt, a context is looked up this many requests late, when its slot has reached the cache.
const LAG: usize = 2;

pub(crate) struct Order<T> {
    /// A ring, with request number `n` at `n & mask`.
    log: Vec<T>,
    mask: usize,
    count: usize,
    /// By a context's hash, the place in `log` where it last ended, below more bits of the hash.
    /// Those bits spare most false matches a look at the log.
    index: Vec<u32>,
    /// How far the cursor is behind the end of the log, or 0 if it is lost.
    period: usize,
    doubt: u32,
}

impl<T: Copy + Eq + Into<u64>> Order<T> {
    /// A log of up to `length` requests, a power of two.
    pub fn new(length: usize) -> Self {
        Self { log: Vec::new(), mask: length - 1, count: 0, index: Vec::new(), period: 0, doubt: 0 }
    }

    /// Where the request made `back` requests ago (from 1) lies in the ring, if it still does.
    pub fn place(&self, back: usize) -> Option<usize> {
        (1..=self.log.len()).contains(&back).then(|| (self.count - back) & self.mask)
    }

    fn ago(&self, back: usize) -> T {
        self.log[(self.count - back) & self.mask]
    }

    pub fn latest(&self) -> Option<T> {
        self.place(1).map(|place| self.log[place])
    }

    /// How many requests the cursor is behind, if it has a place to follow.
    pub fn period(&self) -> Option<usize> {
        (self.period > 0).then_some(self.period)
    }

    /// What came after the cursor, for one lap.
    pub fn upcoming(&self) -> impl Iterator<Item = T> {
        (1..=self.period).rev().map(|back| self.ago(back))
    }

    /// Logs a request, and returns whether the cursor foresaw it, or `None` if it was lost.
    pub fn observe(&mut self, page: T) -> Option<bool> {
        let foreseen = self.period().map(|period| self.ago(period) == page);
        let here = self.count & self.mask;
        if here == self.log.len() {
            self.log.push(page);
            self.fit_index();
        }
        self.log[here] = page;
        self.count += 1;

        let lost = foreseen != Some(true);
        if lost {
            self.period = 0;
        }
        self.doubt = match foreseen {
            Some(true) => self.doubt.saturating_sub(RELIEF),
            Some(false) => MOST_DOUBT.min(self.doubt + 1),
            None => self.doubt,
        };
        let (mut end, mut shortest) = (self.count, 0);
        if self.doubt >= MOST_DOUBT / 2 {
            (end, shortest) = (self.count - LAG, LONGEST_CONTEXT - 1);
            warm(&self.index, self.entries(self.count)[shortest].0);
        }
        for (shorter, &(slot, entry)) in self.entries(end).iter().enumerate().skip(shortest) {
            let earlier = std::mem::replace(&mut self.index[slot], entry);
            let period = entry.wrapping_sub(earlier) as usize & self.mask;
            if lost
                && (entry ^ earlier) as usize <= self.mask
                && (1..self.log.len().saturating_sub(shorter)).contains(&period)
                && (1..=shorter + 1).all(|back| self.ago(back) == self.ago(back + period))
            {
                self.period = period;
            }
        }
        foreseen
    }

    /// Index slots and entries for the contexts that end at request `count`, shortest first.
    #[inline]
    fn entries(&self, count: usize) -> [(usize, u32); LONGEST_CONTEXT] {
        let mut hash = 1_u64;
        std::array::from_fn(|back| {
            let page = count.checked_sub(back + 1).map_or(0, |n| self.log[n & self.mask].into());
            hash = (hash.rotate_left(23) ^ page).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            let entry = (hash >> 15) as usize & !self.mask | (count - 1) & self.mask;
            ((hash >> 47) as usize & (self.index.len() - 1), entry as u32)
        })
    }

    fn fit_index(&mut self) {
        let wanted = (self.log.len() * 8).max(1024).min(self.mask + 1);
        if wanted > self.index.len() {
            self.index = vec![0; wanted.next_power_of_two()];
            for place in 0..self.count {
                for (slot, entry) in self.entries(place + 1) {
                    self.index[slot] = entry;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_a_cycle_after_random_requests_and_stops_doubting() {
        let (mut order, mut state) = (Order::new(LONGEST_LOG), 1_u64);
        for _ in 0..1000 {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            order.observe((state >> 33) % 100);
        }
        assert!(order.doubt >= MOST_DOUBT / 2);
        let cycle = (0..600).map(|turn| order.observe(1000 + turn % 200));
        let foreseen = cycle.filter(|guess| *guess == Some(true)).count();
        assert_eq!((foreseen, order.doubt), (400 - LONGEST_CONTEXT - LAG, 0));
    }
}

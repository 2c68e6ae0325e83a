//! A bounded log of the order of requests, and a cursor that follows an earlier part of it.
//!
//! The cursor stays while the requests match, so a page that comes up many times in a cycle (an
//! accumulator, a tied weight) is told apart by its place. On a mismatch it jumps to the latest
//! place where the last three requests occurred, or failing that the last two, or the last one.

use super::{Lookahead, MOST_AHEAD};

const LONGEST_LOG: usize = 1 << 18;
const LONGEST_CONTEXT: usize = 3;

#[derive(Default)]
pub(super) struct Order {
    /// A ring: request number `n` is at `n % LONGEST_LOG`.
    log: Vec<u64>,
    count: usize,
    /// By a context's hash, the place in `log` where it last ended. Entries are checked on use.
    index: Vec<u32>,
    /// How far the cursor is behind the end of the log, or 0 if it is lost.
    period: usize,
}

impl Order {
    /// The request made `back` requests ago, from 1.
    fn ago(&self, back: usize) -> u64 {
        self.log[(self.count - back) % LONGEST_LOG]
    }

    /// Logs a request, and returns whether the cursor foresaw it, or `None` if it had no opinion.
    pub fn observe(&mut self, page: u64) -> Option<bool> {
        if self.count > 0 && self.ago(1) == page {
            return None;
        }
        let foreseen = (self.period > 0).then(|| self.ago(self.period) == page);
        if self.log.len() < LONGEST_LOG {
            self.log.push(page);
            self.fit_index();
        } else {
            self.log[self.count % LONGEST_LOG] = page;
        }
        self.count += 1;

        let lost = foreseen != Some(true);
        if lost {
            self.period = 0;
        }
        let here = (self.count - 1) % LONGEST_LOG;
        for (shorter, slot) in self.slots(self.count).into_iter().enumerate() {
            let there = std::mem::replace(&mut self.index[slot], here as u32) as usize;
            let period = (here + LONGEST_LOG - there) % LONGEST_LOG;
            if lost
                && (1..self.log.len().saturating_sub(shorter)).contains(&period)
                && (1..=shorter + 1).all(|back| self.ago(back) == self.ago(back + period))
            {
                self.period = period;
            }
        }
        foreseen
    }

    /// The index slots of the contexts that end with the first `count` requests, shortest first.
    fn slots(&self, count: usize) -> [usize; LONGEST_CONTEXT] {
        let mut hash = 1_u64;
        std::array::from_fn(|back| {
            let page = count.checked_sub(back + 1).map_or(0, |n| self.log[n % LONGEST_LOG]);
            hash = (hash.rotate_left(23) ^ page).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            (hash >> 32) as usize & (self.index.len() - 1)
        })
    }

    fn fit_index(&mut self) {
        let wanted = (self.log.len() * 8).clamp(1024, LONGEST_LOG * 2);
        if wanted > self.index.len() {
            self.index = vec![0; wanted.next_power_of_two()];
            for place in 0..self.count {
                for slot in self.slots(place + 1) {
                    self.index[slot] = place as u32;
                }
            }
        }
    }

    /// Whether the cursor has a place to follow.
    pub fn is_following(&self) -> bool {
        self.period > 0
    }

    /// Names what came after the cursor, for one lap at most.
    pub fn predict(&self, ahead: &mut dyn Lookahead) {
        for back in (1..=self.period).rev().take(MOST_AHEAD) {
            if !ahead.expect(self.ago(back)) {
                return;
            }
        }
    }
}

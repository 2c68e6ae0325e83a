//! Keeps a fading count of each expert's misses, and decides which one leads.
//!
//! Only misses on pages seen before count: first uses are the same for all. LRU leads at the
//! start, since nothing has done better until it has had such a miss.

use super::Expert;
use super::history::Rhythm;
use super::shadows::Experts;
use crate::policy::Setting;

/// Counts fade over this many capacities of misses, and this many misses more.
const MEMORY: (f32, f32) = (3.0, 64.0);
/// A challenger must be better by this share of the leader's misses, and this many more.
const MARGIN: (f32, f32) = (0.02, 4.0);
/// On a cycle, experts that are equally good miss at different times, so one can seem ahead by a
/// whole capacity. The forecast gets this many as a head start while its predictions come true.
const HEAD_START: f32 = 1.1;
/// Spread misses hide behind kernels, so each counts as this share of a miss.
const SPREAD_MISS: f32 = 0.8;

#[derive(Default)]
pub(super) struct Race {
    misses: [f32; Expert::ALL.len()],
    requests: f32,
    leader: Expert,
    capacity: f32,
    spreading: bool,
    regular: bool,
}

impl Race {
    pub fn configure(&mut self, modelled: Setting) {
        let spreading = modelled.depth > 0;
        if spreading != self.spreading {
            // The first pass of a sweep must already leave a spread set.
            let leader = if spreading { Expert::Spread } else { Expert::Lru };
            *self = Self { leader, spreading, ..Self::default() };
        }
        self.capacity = modelled.capacity as f32;
    }

    pub fn leader(&self) -> Expert {
        self.leader
    }

    /// Counts one request.
    pub fn score(&mut self, missed: Experts, rhythm: Rhythm) {
        let regular = rhythm != Rhythm::Irregular;
        if rhythm == Rhythm::Settled && self.spreading {
            // What spreading lost before the cycle was known, it will not lose again.
            let fewest = self.misses[Expert::Forecast as usize];
            self.misses[Expert::Spread as usize] = self.misses[Expert::Spread as usize].min(fewest);
        }
        self.requests += 1.0;
        if missed != Experts::default() {
            let fade = 1.0 - 1.0 / (MEMORY.0 * self.capacity + MEMORY.1);
            self.requests *= fade;
            for expert in Expert::ALL {
                let misses = &mut self.misses[expert as usize];
                *misses = *misses * fade + f32::from(missed.has(expert));
            }
        } else if regular == self.regular {
            return;
        }
        self.regular = regular;
        let misses = self.misses[self.leader as usize];
        let mut least = self.cost(self.leader) - MARGIN.0 * misses - MARGIN.1;
        for expert in Expert::ALL {
            if self.cost(expert) < least {
                (self.leader, least) = (expert, self.cost(expert));
            }
        }
    }

    fn cost(&self, expert: Expert) -> f32 {
        let misses = self.misses[expert as usize];
        let head_start = (HEAD_START * self.capacity).min(2.0 * self.misses[Expert::Lru as usize]);
        match expert {
            Expert::Spread if !self.spreading => f32::INFINITY,
            // A wrong forecast evicts pages in use, so it must show a gain to keep the lead.
            Expert::Spread | Expert::Forecast if !self.regular => misses + MARGIN.1 + 1.0,
            Expert::Spread => {
                // A fixed resident set costs a miss or two a lap more than the optimum.
                let laps = self.requests / self.capacity;
                SPREAD_MISS * misses - head_start - 2.0 * laps
            }
            Expert::Forecast => misses - head_start,
            Expert::Lirs | Expert::Lru | Expert::Sieve => misses,
        }
    }
}

//! Decides whether the forecast should spread its misses, by the recent misses of both its models.

use super::expert::{Expert, Experts};
use super::history::Predictability;

/// Counts fade over this many capacities of misses, and this many misses more.
const MEMORY: (f32, f32) = (3.0, 64.0);
/// A challenger must be better by this share of the leader's misses, and this many more.
const MARGIN: (f32, f32) = (0.02, 4.0);
/// Spread misses hide behind kernels, so each counts as this share of a miss.
const SPREAD_MISS: f32 = 0.8;

#[derive(Default)]
pub(super) struct SpreadTrial {
    spread: f32,
    plain: f32,
    requests: f32,
    lost: bool,
}

impl SpreadTrial {
    pub fn is_won(&self) -> bool {
        !self.lost
    }

    /// Counts one request.
    pub fn score(&mut self, missed: Experts, predictability: Predictability, capacity: f32) {
        if predictability == Predictability::Settled {
            // What spreading lost before the cycle was known, it will not lose again.
            self.spread = self.spread.min(self.plain);
        }
        self.requests += 1.0;
        if missed == Experts::default() {
            return;
        }
        let fade = 1.0 - 1.0 / (MEMORY.0 * capacity + MEMORY.1);
        self.requests *= fade;
        self.spread = self.spread * fade + f32::from(missed.has(Expert::Spread));
        self.plain = self.plain * fade + f32::from(missed.has(Expert::Forecast));
        let cost = match predictability {
            Predictability::Irregular => self.spread,
            // A fixed resident set costs a miss or two a lap more than the optimum.
            _ => SPREAD_MISS * self.spread - 2.0 * self.requests / capacity,
        };
        self.lost = match self.lost {
            true => cost >= self.plain * (1.0 - MARGIN.0) - MARGIN.1,
            false => self.plain < cost - MARGIN.0 * self.spread - MARGIN.1,
        };
    }
}

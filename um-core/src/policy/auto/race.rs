//! Keeps each expert's misses, and decides which one leads and what each one's vote weighs.
//!
//! Only misses on pages seen before count: first uses are the same for all.
//!
//! On a loop, experts that are equally good keep different parts of it, so they take turns to be
//! ahead. Whoever changes to the one that has just had its hits arrives in time for its misses, on
//! every lap. So the race remembers many laps, and a voter is charged for the pages that the device
//! would have to load to be like its model: the more, the more such changes have cost so far.

use super::expert::{Expert, Experts, VOTERS};
use super::history::Predictability;
use super::models::{Missed, Models};
use super::spread::SpreadTrial;
use crate::policy::Setting;

/// Counts fade over this many capacities of misses.
const MEMORY: f32 = 100.0;
/// No voter falls more capacities behind than this, so that it can catch up when the work changes.
const MOST_LAG: f32 = 3.0;
/// For those two, a capacity counts as this many pages more, for the sake of tiny devices.
const PADDING: f32 = 20.0;
/// The misses charged for each page to load: always, and for each capacity of misses by which the
/// real device is behind the best voter.
const CHARGE: (f32, f32) = (0.02, 0.7);
/// A forecast that comes true is nearly optimal, but can seem a whole capacity behind within a lap.
/// It gets up to this many as a head start.
const HEAD_START: f32 = 1.1;
const DECISIONS_PER_CAPACITY: f32 = 128.0;
/// Keeps a fading count from becoming a subnormal number, which is slow.
const TRACE: f32 = 1e-9;

#[derive(Default)]
pub(super) struct Race {
    /// A fading count of each voter's misses.
    misses: [f32; VOTERS],
    /// The same less the fewest, and within [`MOST_LAG`].
    lags: [f32; VOTERS],
    /// Fading counts of the real device's misses, and of requests that only some voters missed.
    real_misses: f32,
    splits: f32,
    fade: f32,
    /// Misses to go until the next decision.
    wait: usize,
    regular: bool,
    started: bool,
    leader: Expert,
    /// The weight of each set of the first three voters, and of the last three.
    weights: [[f32; 8]; 2],
    spread: Option<SpreadTrial>,
    capacity: f32,
}

fn least(counts: [f32; VOTERS]) -> f32 {
    counts.into_iter().fold(f32::MAX, f32::min)
}

impl Race {
    pub fn configure(&mut self, modelled: Setting) {
        let spreading = modelled.depth > 0;
        if spreading != self.spread.is_some() {
            *self = Self { spread: spreading.then(SpreadTrial::default), ..Self::default() };
        }
        self.capacity = modelled.capacity as f32;
        self.fade = 1.0 - 1.0 / (MEMORY * (self.capacity + PADDING));
    }

    /// Precedes each choice of a victim. Until the first, a change of leader costs nothing.
    #[inline]
    pub fn start(&mut self, models: &Models) {
        if !self.started {
            self.decide(models);
            self.started = true;
        }
    }

    pub fn leader(&self) -> Expert {
        self.leader
    }

    /// Whether the forecast should spread its misses.
    pub fn spreads(&self) -> bool {
        self.spread.as_ref().is_some_and(SpreadTrial::is_won)
    }

    /// The weight of a set of voters.
    #[inline]
    pub fn support(&self, voters: usize) -> f32 {
        self.weights[0][voters % 8] + self.weights[1][voters / 8 % 8]
    }

    /// Counts one request.
    pub fn score(&mut self, missed: Missed, models: &Models) {
        let predictability = models.history().predictability();
        if let Some(trial) = &mut self.spread {
            trial.score(missed.models, predictability, self.capacity);
        }
        if predictability == Predictability::Settled {
            // What the forecast lost before the cycle was known, it will not lose again.
            self.lags[Expert::Forecast as usize] = least(self.lags);
            (self.leader, self.wait) = (Expert::Forecast, 0);
        }
        let voters = missed.models.voters();
        if voters != 0 || missed.really {
            let fade = self.fade;
            let count =
                |total: &mut f32, more: bool| *total = (*total + f32::from(more) + TRACE) * fade;
            for voter in Expert::VOTERS {
                count(&mut self.misses[voter as usize], missed.models.has(voter));
                count(&mut self.lags[voter as usize], missed.models.has(voter));
            }
            count(&mut self.real_misses, missed.really);
            count(&mut self.splits, voters != 0 && voters != Experts::default().others().voters());
            self.wait = self.wait.saturating_sub(1);
        }
        if self.regular != (predictability != Predictability::Irregular) || self.wait == 0 {
            self.decide(models);
        }
    }

    fn decide(&mut self, models: &Models) {
        self.regular = models.history().predictability() != Predictability::Irregular;
        self.wait = 2 + (self.capacity / DECISIONS_PER_CAPACITY) as usize;
        let (fewest, most_lag) = (least(self.lags), MOST_LAG * (self.capacity + PADDING));
        self.lags = self.lags.map(|lag| (lag - fewest).min(most_lag));

        let cost = |voter: Expert| self.lags[voter as usize] + self.handicap(voter, models);
        let regret = (self.real_misses - least(self.misses)).max(0.0) / self.capacity;
        let (charge, lacking) =
            ((CHARGE.0 + CHARGE.1 * regret).min(1.0), models.holdings().lacking());
        let costs = Expert::VOTERS.map(|voter| match voter {
            Expert::Forecast if models.forecast_rests() => f32::INFINITY,
            _ => cost(voter) + charge * lacking[voter as usize] as f32,
        });

        // Leads of about this size come by chance.
        let chance = (self.splits + 1.0).sqrt() + self.capacity.sqrt() / 10.0;
        let best = least(costs);
        // A wrong forecast evicts pages in use, so it must show a gain to keep the lead.
        let secure = self.started && (self.regular || self.leader != Expert::Forecast);
        if !secure || best + chance < cost(self.leader) {
            self.leader = Expert::VOTERS[costs.iter().position(|cost| *cost == best).unwrap_or(0)];
        }
        for (voter, cost) in costs.into_iter().enumerate() {
            let root = 1.0 / (1.0 + (cost - best) / (4.0 * chance));
            let (weights, bit) = (&mut self.weights[voter / 3], 1 << (voter % 3));
            (0..bit).for_each(|set| weights[bit + set] = weights[set] + root * root * root * root);
        }
    }

    /// Misses that are added to a voter's own. But for the head start they are few, and only say
    /// whom to believe until there is evidence.
    fn handicap(&self, voter: Expert, models: &Models) -> f32 {
        let (history, scouts) = (models.history(), models.scouts());
        let few = self.capacity.sqrt();
        match voter {
            Expert::Forecast if self.regular => {
                // Until LRU misses or predictions come true, nothing shows that there is a cycle.
                let shown =
                    2.0 * self.misses[Expert::Lru as usize] + history.rights() as f32 / 10.0;
                let head_start = shown.min(HEAD_START * self.capacity * history.trust());
                // The first pass of a sweep must already leave a spread set.
                let sweeps = self.spread.is_some() || scouts.saw_no_reuse();
                few * if sweeps { -1.5 } else { 1.0 } - head_start
            }
            Expert::Forecast | Expert::Spread => few,
            Expert::Lirs => few * (1.5 * scouts.recency() - 0.5),
            Expert::Lru => few * -scouts.recency(),
            Expert::Odds => few * -0.5,
            Expert::TinyLfu | Expert::S3Fifo => 0.0,
        }
    }
}

//! What a recording of a whole program says whatever the budget: its kernels' times, and its step.

use std::ops::Range;

use rustc_hash::FxHashMap;
use um_core::engine::{Engine, HeapInput, Input, Settings, Unlimited};
use um_core::{Result, policy, prefetch};

use crate::script::Script;

/// The first step sets the program up, and the second is the first that a plan can learn from.
const UNSTEADY_STEPS: u64 = 2;
/// Periods that differ by less than one part in this many count as the same.
const SAME_PERIOD: u64 = 10;
/// A period is a step's if more than one of this many later launches have it.
const COMMON_SHARE: usize = 8;
const MOST_STEPS_BACK: u64 = 16;

/// Launches are counted from 0, as they end.
#[derive(Default)]
pub(crate) struct Program {
    /// In seconds, for the launches that were timed.
    kernel_times: FxHashMap<u64, f64>,
    pub steady: Option<Steady>,
}

/// The launches of the steady steps, and how many steps those are.
pub(crate) struct Steady {
    pub launches: Range<u64>,
    pub steps: u64,
}

impl Steady {
    /// The steady ones of the steps that end after these numbers of launches.
    pub fn marked(ends: &[u64]) -> Option<Self> {
        let skipped = ends.len().checked_sub(1)?.min(UNSTEADY_STEPS as usize).checked_sub(1)?;
        let launches = ends[skipped]..*ends.last()?;
        (!launches.is_empty())
            .then_some(Self { launches, steps: (ends.len() - 1 - skipped) as u64 })
    }
}

impl Program {
    /// Finds the period as a live run would, with a budget so small that it sees every launch.
    pub fn study(script: &dyn Script) -> Result<Self> {
        const PAGE_BYTES: u64 = 256 << 20;
        let advisers = || Ok((policy::by_name("fifo")?, prefetch::by_name("none")?));
        let mut engine = Engine::new(Settings::new(PAGE_BYTES, PAGE_BYTES), advisers)?;
        let (mut kernel_times, mut periods) = (FxHashMap::default(), Vec::new());
        script.each_record(&mut |record| {
            let _ = match record.input {
                Input::Heap(HeapInput::Begin { region, .. }) => {
                    let begin = HeapInput::Begin { region, host_limit: u64::MAX, planned: true };
                    let begun = engine.apply(&Input::Heap(begin), &mut Unlimited);
                    engine.start_paging();
                    begun
                }
                Input::Heap(HeapInput::KernelTime { launch, nanoseconds }) => {
                    kernel_times.insert(launch, nanoseconds as f64 / 1e9);
                    Ok(0)
                }
                Input::Heap(HeapInput::Pin(_)) => Ok(0),
                Input::Heap(_) | Input::Reserve { .. } => {
                    engine.apply(&record.input, &mut Unlimited)
                }
                _ => Ok(0),
            };
            if record.input == Input::Heap(HeapInput::End) {
                periods.push(engine.launch_period());
            }
            engine.steps().for_each(drop);
            Ok(())
        })?;
        Ok(Self { kernel_times, steady: steady_steps(&periods) })
    }

    pub fn kernel_seconds(&self, launch: u64) -> Option<f64> {
        self.kernel_times.get(&launch).copied()
    }
}

/// The steps at the period that most of the later launches had, up to the last launch that had it.
/// A launch may have been matched with one that is several steps back.
fn steady_steps(periods: &[Option<u64>]) -> Option<Steady> {
    let later = &periods[periods.len() / 2..];
    let mut known: Vec<u64> = later.iter().flatten().copied().collect();
    known.sort_unstable();
    let longer = *known.get(known.len() / 2)?;
    let has = |period: u64, other: &u64| other.abs_diff(period) <= period / SAME_PERIOD;
    let is_common = |period: &u64| {
        known.iter().filter(|other| has(*period, other)).count() > later.len() / COMMON_SHARE
    };
    let period = (1..=MOST_STEPS_BACK).rev().map(|steps| longer / steps).find(is_common)?;
    let is_multiple = |other: u64| {
        let steps = (other + period / 2) / period;
        (1..=MOST_STEPS_BACK).contains(&steps) && has(period, &(other / steps))
    };
    let is_like = |other: &Option<u64>| other.is_some_and(is_multiple);
    if later.iter().filter(|other| is_like(other)).count() * 2 <= later.len() {
        return None;
    }
    let end = periods.iter().rposition(is_like)? as u64 + 1;
    // A period shows once the second step has begun.
    let first = (periods.iter().position(is_like)? as u64).saturating_sub(period);
    let steps = ((end - first + period / 2) / period).saturating_sub(UNSTEADY_STEPS).max(1);
    Some(Steady { launches: end.checked_sub(steps * period)?..end, steps })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_found_though_most_launches_matched_several_steps_back() {
        let stretches =
            [(None, 110), (Some(100), 490), (Some(301), 250), (Some(200), 150), (Some(7), 9)];
        let periods: Vec<_> =
            stretches.into_iter().flat_map(|(period, count)| vec![period; count]).collect();
        let Steady { launches, steps } = steady_steps(&periods).unwrap();
        assert_eq!((launches, steps), (200..1000, 8));
        assert!(steady_steps(&[None; 9]).is_none());
    }
}

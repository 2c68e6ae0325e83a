//! Finding the past launch that the present one repeats.
//!
//! A few candidate periods are each charged for how the present launch differs from the one that
//! far back, and the cheapest leads. No candidate falls more than [`SWITCH`] behind, so a new phase
//! takes over within a few launches, and one odd launch changes nothing.
//!
//! A model's layers launch the same kernels. What tells them apart is which long-lived blocks they
//! name, and for how long their blocks have been idle. Sizes and addresses are not compared.

use std::hash::Hasher;

use rustc_hash::FxHasher;
use smallvec::SmallVec;

use super::log::{Log, Use};

const CANDIDATES: usize = 8;
const SWITCH: u32 = 8;
/// The charges: for another kernel, for other blocks, and for blocks with another past.
const OTHER_KEY: u32 = 2;
const OTHER_BLOCKS: u32 = 4;
const OTHER_PAST: u32 = 1;
/// How many of a block's earlier uses are tried as the one that is being repeated.
const EARLIER_USES: usize = 24;
/// How many launches may have been added or left out, for the neighbours of a period to be tried.
const SLIP: u64 = 2;
const SIGNATURES: usize = 1 << 16;

#[derive(Clone, Copy)]
struct Candidate {
    period: u64,
    /// How far it is behind the leader.
    behind: u32,
}

#[derive(Default)]
pub(super) struct Alignment {
    /// The leader first.
    candidates: SmallVec<[Candidate; 2 * CANDIDATES]>,
    /// The last launch with each hash of its kernel and its blocks' idle times.
    by_signature: Vec<u64>,
}

impl Alignment {
    pub fn period(&self) -> Option<u64> {
        self.candidates.first().map(|leader| leader.period)
    }

    /// Takes in the log's last launch.
    pub fn follow(&mut self, log: &Log) {
        let twin = self.exchange_signature(log);
        let mut leaders_charge = None;
        for (index, candidate) in self.candidates.iter_mut().enumerate() {
            let charge = difference(log, candidate.period);
            candidate.behind += charge;
            leaders_charge = if index == 0 { Some(charge) } else { leaders_charge };
        }
        match leaders_charge {
            Some(0) => self.candidates.retain(|candidate| candidate.behind < SWITCH),
            charge => self.propose(log, twin, charge.unwrap_or(u32::MAX)),
        }
        self.candidates.sort_by_key(|candidate| candidate.behind);
        self.candidates.truncate(CANDIDATES);
        let least = self.candidates.first().map_or(0, |leader| leader.behind);
        for candidate in &mut self.candidates {
            candidate.behind = (candidate.behind - least).min(SWITCH);
        }
    }

    /// Files the present launch, and returns how far back the last one like it was.
    fn exchange_signature(&mut self, log: &Log) -> Option<u64> {
        let (now, mut hasher) = (log.now(), FxHasher::default());
        hasher.write_u64(log.launch(now)?.key);
        log.uses(now).for_each(|present| hasher.write_u32(present.idle.wrapping_add(1)));
        self.by_signature.resize(SIGNATURES, 0);
        let last = &mut self.by_signature[hasher.finish() as usize % SIGNATURES];
        Some(std::mem::replace(last, now)).filter(|last| *last > 0).map(|last| now - last)
    }

    /// Adds the periods that explain the present launch better than the leader's.
    fn propose(&mut self, log: &Log, twin: Option<u64>, leaders_charge: u32) {
        let near = self.period().map_or(0..0, |lead| lead.saturating_sub(SLIP)..lead + SLIP + 1);
        let idlest = log.uses(log.now()).enumerate().max_by_key(|(_, present)| present.idle);
        let earlier = idlest.into_iter().flat_map(|(position, _)| log.earlier_uses(position));
        for period in near.clone().chain(twin).chain(earlier.take(EARLIER_USES)) {
            if period == 0 || self.candidates.iter().any(|known| known.period == period) {
                continue;
            }
            let charge = difference(log, period);
            if charge < leaders_charge && self.candidates.len() < 2 * CANDIDATES {
                let start = if near.contains(&period) { SWITCH / 2 } else { SWITCH - 1 };
                self.candidates.push(Candidate { period, behind: start + charge });
            }
        }
    }
}

/// Whether `present` could be to its launch what `past` was to the one `period` earlier.
fn corresponds(past: &Use, present: &Use, period: u64) -> bool {
    past.block == present.block || u64::from(present.age) <= period
}

/// The charge for explaining the present launch by the one `period` earlier.
fn difference(log: &Log, period: u64) -> u32 {
    let (now, then) = (log.now(), log.now().saturating_sub(period));
    let (Some(present), Some(past)) = (log.launch(now), log.launch(then)) else {
        return OTHER_KEY + OTHER_BLOCKS + OTHER_PAST;
    };
    let (mut blocks, mut pasts) = (past.uses != present.uses, past.uses != present.uses);
    for (past, present) in log.uses(then).zip(log.uses(now)) {
        blocks |= !corresponds(past, present, period);
        pasts |= past.idle != present.idle;
    }
    u32::from(past.key != present.key) * OTHER_KEY
        + u32::from(blocks) * OTHER_BLOCKS
        + u32::from(pasts) * OTHER_PAST
}

/// The use of launch `then` that the present launch's use at `position` repeats.
pub(super) fn counterpart<'a>(
    log: &'a Log,
    then: u64,
    position: usize,
    present: &Use,
) -> Option<&'a Use> {
    /// How far an argument may have moved.
    const REACH: usize = 8;
    let (launch, past_launch) = (log.launch(log.now())?, log.launch(then)?);
    let beside = log.uses(then).nth(position);
    if beside.is_some_and(|past| past.block == present.block) {
        return beside;
    }
    let mut around = log.uses(then).skip(position.saturating_sub(REACH)).take(2 * REACH + 1);
    let young = u64::from(present.age) <= log.now() - then;
    let same_block = if young { None } else { around.find(|past| past.block == present.block) };
    let alike = launch.uses == past_launch.uses || young && launch.key == past_launch.key;
    same_block.or(beside.filter(|_| alike))
}

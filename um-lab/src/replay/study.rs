//! The further runs that a report needs: every policy at the first capacity, curves over all
//! capacities, and two maps.

use rayon::prelude::*;
use um_core::{ErrorKind, Result, policy};

use super::run::{Candidate, Run, Watch};
use super::workload::Player;
use crate::capacity::Capacity;
use crate::outcome::Outcome;
use crate::report::{PageMap, Study};

const CURVE_PERCENTS: [u8; 14] = [2, 5, 10, 20, 30, 40, 50, 60, 70, 80, 85, 90, 95, 100];

/// `runs` are the ones that the user asked for, with their `outcomes`; the first is the subject.
pub(super) fn study(player: &Player<'_>, runs: &[Run<'_>], outcomes: &[Outcome]) -> Result<Study> {
    let subject = runs[0];
    let mut ids = player.workload.contents().ids.clone();
    ids.sort_unstable();

    let built_in = policy::names().chain(["belady"]).map(Candidate::built_in);
    let built_in = built_in.collect::<Result<Vec<_>>>()?;
    let at_subject = |policy| Run { policy, ..subject };
    let rivals = player.all(&built_in.iter().map(at_subject).collect::<Vec<_>>());
    let mut rivals = rivals.into_iter().collect::<Result<Vec<_>>>()?;
    let optimal = rivals.remove(built_in.len() - 1);
    let best = (0..rivals.len()).min_by_key(|at| rivals[*at].traffic()).unwrap_or(0);
    let best_is_better = rivals[best].traffic() < outcomes[0].traffic();
    let (best, belady) = (&built_in[best], &built_in[rivals.len()]);

    let mut policies: Vec<&Candidate> = Vec::new();
    for policy in
        runs.iter().map(|run| run.policy).chain(best_is_better.then_some(best)).chain([belady])
    {
        if policies.iter().all(|listed| listed.name != policy.name) {
            policies.push(policy);
        }
    }
    let share = |percent: u8| {
        Capacity::Percent(percent.into()).pages(subject.common.page_bytes, ids.len() as u64)
    };
    let mut capacities: Vec<u64> = CURVE_PERCENTS.into_iter().flat_map(share).collect();
    capacities.extend(runs.iter().map(|run| run.capacity));
    capacities.sort_unstable();
    capacities.dedup();
    let grid = policies.iter().flat_map(|policy| {
        capacities.iter().map(move |capacity| Run { policy, capacity: *capacity, ..subject })
    });
    let mut curves = Vec::new();
    for point in player.all(&grid.collect::<Vec<_>>()) {
        match point {
            Ok(outcome) => curves.push(outcome),
            // A recording cannot run under less than it pins, so its curve starts later.
            Err(error) if error.kind() == ErrorKind::OutOfDeviceMemory => {}
            Err(error) => return Err(error),
        }
    }

    let mut mapped = vec![subject.policy, if best_is_better { best } else { belady }];
    mapped.dedup_by_key(|policy| &policy.name);
    let maps = mapped.into_par_iter().map(|policy| {
        let mut map = PageMap::new(&ids, player.workload.contents().requests);
        let outcome =
            player.one(&at_subject(policy), Watch { map: Some(&mut map), ..Watch::default() })?;
        Ok((outcome, map))
    });
    let maps = maps.collect::<Result<_>>()?;
    Ok(Study {
        asked: outcomes.to_vec(),
        rivals,
        optimal,
        curves,
        maps,
        distinct: ids.len() as u64,
        warm_up: subject.common.warm_up,
    })
}

//! The sentence on what to change: the policy, the budget or nothing.
//!
//! It goes by the bytes copied. Prefetch can hide a miss, but not the link's time for it.

use um_core::format_size;

use super::Study;
use crate::outcome::Outcome;

/// The least saving, in percent, that is worth a change.
const WORTHWHILE: u64 = 10;

/// How much less than `from` the run `to` copies, in percent.
fn saving(from: &Outcome, to: &Outcome) -> u64 {
    let saved = u128::from(from.traffic().saturating_sub(to.traffic()));
    (saved * 100 / u128::from(from.traffic().max(1))) as u64
}

pub(super) fn advice(study: &Study) -> String {
    let subject = &study.asked[0];
    let (name, moved) = (&subject.policy, format_size(subject.traffic()));
    let budget = |outcome: &Outcome| format_size(outcome.budget_bytes());
    let best = study.rivals.iter().min_by_key(|rival| rival.traffic()).unwrap_or(subject);
    if saving(subject, best) >= WORTHWHILE {
        return format!(
            "Change the policy: with the same {}, {} copies {}% less than {name} ({} against {moved}), \
             and Belady's optimal policy copies {}.",
            budget(subject),
            best.policy,
            saving(subject, best),
            format_size(best.traffic()),
            format_size(study.optimal.traffic())
        );
    }

    let curve = || study.curves.iter().filter(|point| point.policy == *name);
    let ample = curve().next_back().unwrap_or(subject);
    if saving(subject, ample) < WORTHWHILE {
        let as_good = curve().find(|point| point.traffic() <= subject.traffic());
        let smaller = as_good.filter(|point| point.capacity < subject.capacity);
        let spare = smaller.map(|point| format!(", and {} would do as well", budget(point)));
        return format!(
            "Change nothing: {name} copies {moved}, no other policy or larger budget saves \
             {WORTHWHILE}% of that{}.",
            spare.unwrap_or_default()
        );
    }

    // The least budget that saves half of what any budget can.
    let goal = ample.traffic().midpoint(subject.traffic());
    let larger = curve().find(|point| point.capacity > subject.capacity && point.traffic() <= goal);
    let larger = larger.unwrap_or(ample);
    let foresight = match saving(subject, &study.optimal) {
        0 => "and neither does Belady's optimal policy".to_owned(),
        percent => format!("and only knowing the future would save {percent}%"),
    };
    format!(
        "Raise the budget: with {} instead of {}, {name} copies {}% less; no built-in policy saves \
         {WORTHWHILE}% at this budget, {foresight}.",
        budget(larger),
        budget(subject),
        saving(subject, larger)
    )
}

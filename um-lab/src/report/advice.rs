//! The sentence on what to change: the policy, the budget or nothing.
//!
//! It goes by the bytes copied. Prefetch can hide a miss, but not the link's time for it. For a
//! whole program, whose kernels were timed, it goes by the time of a step.

use um_core::format_size;

use super::Study;
use super::figure::duration;
use crate::outcome::Outcome;

/// The least saving, in percent, that is worth a change.
const WORTHWHILE: u64 = 10;

/// How much less than `from` the run `to` copies, in percent.
fn saving(from: &Outcome, to: &Outcome) -> u64 {
    let saved = u128::from(from.traffic().saturating_sub(to.traffic()));
    (saved * 100 / u128::from(from.traffic().max(1))) as u64
}

/// The advice for a program whose step takes `time` at the subject's budget.
fn for_steps(study: &Study, time: f64) -> String {
    let subject = &study.asked[0];
    let step = |outcome: &Outcome| outcome.step_seconds.unwrap_or(f64::INFINITY);
    let budget = |outcome: &Outcome| format_size(outcome.budget_bytes());
    let slack = 1.0 + WORTHWHILE as f64 / 100.0;
    let now = format!("with {}, a step takes {}", budget(subject), duration(time));
    let best = study.rivals.iter().min_by(|a, b| step(a).total_cmp(&step(b))).unwrap_or(subject);
    if step(best) * slack < time {
        let (name, time) = (&best.policy, duration(step(best)));
        return format!("Change the policy: {now}, and under {name} it takes {time}.");
    }
    let mut curve = study.curves.iter().filter(|point| point.policy == subject.policy);
    let plain = curve.clone().map(step).fold(time, f64::min);
    let enough = curve.find(|point| step(point) <= plain * slack).unwrap_or(subject);
    format!(
        "{}: {now}, against {} when everything fits; {} comes within {WORTHWHILE}% of that.",
        if time > plain * slack { "Raise the budget" } else { "Change nothing" },
        duration(plain),
        budget(enough)
    )
}

pub(super) fn advice(study: &Study) -> String {
    let subject = &study.asked[0];
    if let Some(time) = subject.step_seconds {
        return for_steps(study, time);
    }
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

//! Replay through the real engine: for recordings, and for any trace with prefetch or depth.

use rustc_hash::FxHashSet;
use um_core::backend::can_pack;
use um_core::engine::{Engine, HeapInput, Input, Settings, Unlimited};
use um_core::policy::Policy;
use um_core::record::Header;
use um_core::{Device, Error, ErrorKind, EventKind, Result};

use super::run::{Factory, Run, Watch};
use super::sizes::Sizes;
use crate::belady::Oracle;
use crate::cost::{Pace, Timeline};
use crate::outcome::Counts;
use crate::report::PageMap;
use crate::script::{Effect, Effects, Script};

/// Where each device's policy comes from.
pub(super) enum Chooser<'a> {
    Live(&'a Factory<dyn Policy>),
    Oracle(Oracle),
}

/// `recorded` is the header, if the script is a recording.
pub(super) fn play(
    script: &dyn Script,
    recorded: Option<&Header>,
    chooser: &Chooser<'_>,
    run: &Run<'_>,
    Watch { mut map, export }: Watch<'_>,
) -> Result<Counts> {
    let common = run.common;
    let budget = run.capacity * common.page_bytes;
    let mut settings =
        recorded.map_or(Settings::new(common.page_bytes, budget), |header| header.settings.clone());
    // Another capacity holds for every device and the whole run.
    let own_budget = settings.budgets[0] / common.page_bytes == run.capacity;
    if !own_budget {
        settings.budgets.fill(budget);
    }
    (settings.page_bytes, settings.depth, settings.seed) =
        (common.page_bytes, common.depth, common.seed);
    let packs = common.pack_ratio.map_or(settings.pack, |ratio| ratio < 1.0);
    settings.pack =
        packs && settings.budgets.len() == 1 && !settings.coherent && can_pack(common.page_bytes);
    // The machine's refusals are numbered by the engine's requests, so they fit no other run.
    let same_room = recorded
        .is_some_and(|header| own_budget && header.settings.page_bytes == settings.page_bytes);
    let as_recorded = recorded.is_some_and(|header| {
        header.settings == settings
            && (common.pack_ratio.is_none() || !settings.pack)
            && header.policy.eq_ignore_ascii_case(&run.policy.name)
            && header.prefetch.eq_ignore_ascii_case(&common.prefetch.name)
    });

    let recorded_page_bytes = recorded.map_or(1, |header| header.settings.page_bytes);
    let sizes = (settings.pack && !as_recorded)
        .then(|| Sizes::of(script, recorded_page_bytes, common.pack_ratio));
    let mut sizes = sizes.transpose()?;

    let mut devices = (0..).map(Device);
    let mut engine = Engine::new(settings, || {
        let policy = match chooser {
            Chooser::Live(make) => make()?,
            Chooser::Oracle(oracle) => oracle.policy(devices.next().unwrap_or_default()),
        };
        Ok((policy, (common.prefetch.make)()?))
    })?;
    script.origins().into_iter().for_each(|origins| engine.set_origins(origins));
    let pace = if recorded.is_some() { Pace::Ahead } else { Pace::Stalling };
    let mut timeline = Timeline::new(common.cost.clone(), pace, &engine, script.program(), export);
    let mut effects = Effects::new(common.page_bytes);
    let mut uncounted = (common.warm_up == 0).then(Counts::default);
    script.each_record(&mut |record| {
        let input = match record.input {
            // The run's policy holds, and a host limit only for the room that it was set for.
            Input::Heap(HeapInput::Begin { region, host_limit, .. }) => {
                let host_limit = if same_room { host_limit } else { u64::MAX };
                let planned = run.policy.name == "auto";
                &Input::Heap(HeapInput::Begin { region, host_limit, planned })
            }
            ref input => input,
        };
        if uncounted.is_none()
            && matches!(
                input,
                Input::Open { .. }
                    | Input::OpenRows { .. }
                    | Input::Fault(_)
                    | Input::Heap(HeapInput::Launch { .. })
            )
            && engine.stats().requests >= common.warm_up
        {
            uncounted = Some(counts(&engine, &timeline));
        }
        if let (Some(sizes), &Input::Packed { address, bytes, .. }) = (&mut sizes, input) {
            sizes.note(address, bytes);
        } else if own_budget || !matches!(input, Input::SetBudget(..)) {
            while let Some(size) = sizes.as_ref().and_then(|sizes| sizes.due(&engine, input)) {
                let answer = engine.apply(&size, &mut Unlimited);
                timeline.play(&size, answer.ok(), &mut engine);
            }
            let answer = match as_recorded {
                true => engine.apply(input, &mut record.supply()),
                false => engine.apply(input, &mut Unlimited),
            };
            // Any other failure was the recorded program's too, or only drops a hint.
            if let (
                Err(error),
                Input::Open { .. } | Input::OpenRows { .. } | Input::Allocate(_) | Input::Heap(_),
                false,
            ) = (&answer, input, same_room)
                && error.kind() == ErrorKind::OutOfDeviceMemory
            {
                let message = format!("the recording cannot run at capacity {}", run.capacity);
                return Err(Error::with_source(error.kind(), message, error.clone()));
            }
            if let Some(map) = &mut map {
                chart(map, effects.of(input), &engine);
            }
            timeline.play(input, answer.ok(), &mut engine);
        }
        if let Chooser::Oracle(oracle) = chooser {
            oracle.advance(&engine);
        }
        Ok(())
    })?;

    let all = counts(&engine, &timeline);
    Ok(all.since(uncounted.unwrap_or(all)))
}

fn counts(engine: &Engine, timeline: &Timeline<'_>) -> Counts {
    let stats = engine.stats();
    Counts {
        requests: stats.requests,
        misses: stats.faults,
        evictions: stats.evictions,
        bytes_to_device: stats.bytes_to_device,
        bytes_to_host: stats.bytes_to_host,
        prefetches: stats.prefetches,
        prefetches_used: stats.prefetches_used,
        prefetches_wasted: stats.prefetches_wasted,
        policy_errors: stats.policy_errors,
        remaps: timeline.remaps,
        seconds: timeline.seconds(),
        step_seconds: timeline.step_seconds(),
    }
}

/// Puts the last input's requests and evictions on the map.
fn chart(map: &mut PageMap, effects: Vec<(Effect, std::ops::Range<u64>)>, engine: &Engine) {
    let pages_of = |kind| {
        let events = engine.events().iter().filter(move |event| event.kind == kind);
        events.map(|event| event.address / engine.settings().page_bytes)
    };
    pages_of(EventKind::Evict).for_each(|page| map.evict(page));
    let mut missed: FxHashSet<u64> = pages_of(EventKind::Fault).collect();
    for (_, pages) in effects.into_iter().filter(|(effect, _)| matches!(effect, Effect::Request(_)))
    {
        pages.for_each(|page| map.request(page, missed.remove(&page)));
    }
}

//! The recording reader, and the engine under whatever inputs it yields.
//!
//! A changed recording seldom has the outcomes that its engine waits for. So with an odd seed in its
//! header they are made up, as a manager would give them, and no input may stay blocked.

#![no_main]

use um_core::engine::{Engine, Input, Subject};
use um_core::record::{Reader, Record};
use um_core::{Device, policy, prefetch};

/// Regions are cut to this many pages: the work for a legal input follows its size.
const MAX_PAGES: u64 = 256;
/// Each try of a blocked input gets further by a page at least.
const MAX_TRIES: u64 = 16 * MAX_PAGES;

fn apply(engine: &mut Engine, record: &Record) {
    let _ = engine.apply(&record.input, &mut record.supply());
    engine.steps().for_each(drop);
    let devices = (0..engine.settings().budgets.len()).map(Device);
    let budgets = devices.map(|device| u128::from(engine.budget(device).unwrap()));
    assert!(u128::from(engine.stats().resident_bytes) <= budgets.sum());
}

fn apply_patiently(engine: &mut Engine, record: &Record) {
    let (seed, page_bytes) = (engine.settings().seed, engine.settings().page_bytes);
    for _ in 0..MAX_TRIES {
        while let Some(due) = engine.due_before(&record.input) {
            let (ticket, luck) = (due.ticket, seed.rotate_right(due.ticket as u32 % 61 + 1));
            let input = if due.subject == Subject::Size {
                let bytes = page_bytes / 8 * (4 + luck % 8);
                Input::Packed { ticket, address: due.page.start, bytes }
            } else {
                Input::Outcome { ticket, value: (luck % 4 != 3).into() }
            };
            apply(engine, &Record { input, refusals: Vec::new() });
        }
        apply(engine, record);
        if !engine.is_blocked() {
            return;
        }
    }
    panic!("{record:?} is blocked for good");
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(reader) = Reader::new(input) else { return };
    let header = reader.header().clone();
    let advisers = || {
        let policy = policy::by_name(&header.policy).or_else(|_| policy::by_name("auto"))?;
        Ok((policy, prefetch::by_name(&header.prefetch).or_else(|_| prefetch::by_name("auto"))?))
    };
    let Ok(mut engine) = Engine::new(header.settings.clone(), advisers) else { return };
    let give = if header.settings.seed % 2 == 1 { apply_patiently } else { apply };
    for mut record in reader.map_while(Result::ok) {
        if let Input::Reserve { bytes, .. } = &mut record.input {
            *bytes = MAX_PAGES.saturating_mul(header.settings.page_bytes).min(*bytes);
        }
        give(&mut engine, &record);
    }
});

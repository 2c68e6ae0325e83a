//! The recording reader, and the engine under whatever inputs it yields.

#![no_main]

use um_core::engine::{Engine, Input};
use um_core::record::Reader;
use um_core::{Device, policy, prefetch};

/// Regions are kept to this many pages: the work for a legal input follows its size.
const MAX_PAGES: u64 = 256;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(reader) = Reader::new(input) else { return };
    let header = reader.header().clone();
    let page_bytes = header.settings.page_bytes;
    let advisers = || {
        let policy = policy::by_name(&header.policy).or_else(|_| policy::by_name("auto"))?;
        Ok((policy, prefetch::by_name(&header.prefetch).or_else(|_| prefetch::by_name("auto"))?))
    };
    let Ok(mut engine) = Engine::new(header.settings.clone(), advisers) else { return };
    for record in reader.map_while(Result::ok) {
        if matches!(record.input, Input::Reserve { bytes, .. } if bytes / page_bytes > MAX_PAGES) {
            continue;
        }
        let _ = engine.apply(&record.input, &mut record.supply());
        engine.steps().for_each(drop);
        let budgets = (0..header.settings.budgets.len()).map(|n| engine.budget(Device(n)).unwrap());
        assert!(u128::from(engine.stats().resident_bytes) <= budgets.map(u128::from).sum());
    }
});

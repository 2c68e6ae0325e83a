//! Every foreign trace format, detected or named by the first byte, through to a replay.

#![no_main]

use std::io::Cursor;

use um_lab::{Capacity, Format, Replay, Trace};

const FORMATS: [Format; 5] =
    [Format::Text, Format::Csv, Format::JsonLines, Format::OracleGeneral, Format::UvmEval];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [flags, content @ ..] = input else { return };
    if content.starts_with(um_core::record::MAGIC) {
        return;
    }
    let mut trace = Trace::from_reader("input", Cursor::new(content.to_vec()));
    if let Some(format) = FORMATS.get(usize::from(flags & 7)) {
        trace = trace.format(*format);
    }
    if flags & 8 != 0 {
        trace = trace.addresses();
    }
    if flags & 16 != 0 {
        trace = trace.column("2");
    }
    // Large pages keep a legal request for gigabytes from taking all of the fuzzer's time.
    let replay = Replay::new().policy("lru").capacity(Capacity::Pages(4)).page_size(1 << 30);
    if let Ok(results) = replay.run(trace) {
        let outcome = &results.outcomes[0];
        assert!(0 < outcome.misses && outcome.misses <= outcome.requests);
    }
});

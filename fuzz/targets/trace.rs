//! Every foreign trace format, detected or named by the first byte, through to a replay.

#![no_main]

use std::io::Cursor;

use um_lab::{Capacity, Replay, Trace};

const FORMATS: &str = "text csv jsonl oracleGeneral uvm-eval npy u32 u64 msr spc arc alibaba \
                       tencent twitter cachelib mooncake lackey pin";
/// Each is set by one bit of the second and third bytes.
const FLAGS: [(&str, &str); 16] = [
    ("keys", "addresses"),
    ("keys", "text"),
    ("column", "2"),
    ("column", "2,1"),
    ("base", "16"),
    ("unit", "512"),
    ("size", "3"),
    ("size-unit", "1KiB"),
    ("count", "3"),
    ("repeat", "4"),
    ("op", "1"),
    ("ops", "0=read,1=write,2=delete,*=skip"),
    ("ignore", "3"),
    ("header", "2"),
    ("separator", "none"),
    ("separator", ";"),
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [format, low, high, content @ ..] = input else { return };
    if content.starts_with(um_core::record::MAGIC) {
        return;
    }
    let mut trace = Trace::from_reader("input", Cursor::new(content.to_vec()));
    if let Some(format) = FORMATS.split(' ').nth(usize::from(*format)) {
        trace = trace.flag("format", format);
    }
    for (bit, (name, value)) in FLAGS.into_iter().enumerate() {
        if u16::from_le_bytes([*low, *high]) >> bit & 1 != 0 {
            trace = trace.flag(name, value);
        }
    }
    // Large pages keep a legal request for gigabytes from taking all of the fuzzer's time.
    let replay = Replay::new().policy("lru").capacity(Capacity::Pages(4)).page_size(1 << 30);
    if let Ok(results) = replay.run(trace) {
        let outcome = &results.outcomes[0];
        assert!(0 < outcome.misses && outcome.misses <= outcome.requests);
        assert!(!results.reading.contains(char::is_control));
    }
});

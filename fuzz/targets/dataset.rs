//! Dataset headers and sizes. The first byte picks the format, and the second how much data follows.

#![no_main]

use um::Dataset;

const NAMES: [&str; 7] =
    ["a.npy", "a.fvecs", "a.bvecs", "a.fbin", "a.safetensors", "a.npz", "a.i8bin"];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [format, more, header @ ..] = input else { return };
    let Some(name) = NAMES.get(usize::from(format & 7)) else {
        let _ = um::parse_size(&String::from_utf8_lossy(header));
        return;
    };
    let file_bytes =
        header.len() as u64 + if *more < 192 { u64::from(*more) } else { 1 << (more & 63) };
    let tensor = (format & 8 != 0).then_some("t");
    if let Ok(table) = Dataset::from_header(name.as_ref(), header, file_bytes, tensor) {
        assert!(table.rows() > 0 && table.columns() > 0);
        assert_eq!(
            table.row_bytes(),
            table.prefix_bytes() + table.columns() * table.element().bytes()
        );
        assert_eq!(table.bytes(), table.rows() as u64 * table.row_bytes() as u64);
        assert_eq!(table.shape().iter().product::<usize>(), table.rows() * table.columns());
        // A compressed array is larger than its file.
        assert!(table.offset() + table.bytes() <= file_bytes || name.ends_with("npz"));
    }
});

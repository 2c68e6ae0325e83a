//! The codec: any bytes come back, and no bytes make the reader panic.

#![no_main]

use um_pack::{TILE_BYTES, most_bytes, pack, unpack};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&[tiles, start, flip], bytes)) = input.split_first_chunk() else { return };
    let mut out = vec![0; usize::from(1 + tiles % 10) * TILE_BYTES];
    let _ = unpack(bytes, start.into(), &mut out);

    // Repeating a short input gives planes of few values, which are the ones that get codes.
    let page: Vec<u8> = bytes.iter().chain(&[flip]).copied().cycle().take(out.len()).collect();
    let mut packed = pack(&page);
    assert!(packed.len() <= most_bytes(page.len()));
    let start = usize::from(start) * page.len() / 257;
    unpack(&packed, start, &mut out[start..]).unwrap();
    assert!(out[start..] == page[start..]);

    let at = input.len() % packed.len();
    packed[at] ^= flip;
    let _ = unpack(&packed, 0, &mut out);
});

//! The codec's round trips and sizes, and the kernels' source against it.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use um_pack::samples::Kind;
use um_pack::{Damaged, TILE_BYTES, directory_bytes, estimate, most_bytes, pack, unpack};

fn unpacked(packed: &[u8], offset: usize, bytes: usize) -> Result<Vec<u8>, Damaged> {
    let mut out = vec![0xEE; bytes];
    unpack(packed, offset, &mut out).map(|()| out)
}

/// Pages of every kind, with some bytes replaced.
fn pages() -> impl Strategy<Value = Vec<u8>> {
    let changes = vec(any::<(usize, u8)>(), 0..40);
    (0..Kind::ALL.len(), 1..20usize, any::<u64>(), changes).prop_map(
        |(kind, tiles, seed, changes)| {
            let mut page = Kind::ALL[kind].generate(tiles * TILE_BYTES, seed);
            changes.into_iter().for_each(|(at, byte)| page[at % (tiles * TILE_BYTES)] = byte);
            page
        },
    )
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

    #[test]
    fn any_range_of_any_page_comes_back(page in pages(), a: usize, b: usize) {
        let packed = pack(&page);
        prop_assert!(packed.len() <= most_bytes(page.len()));
        prop_assert_eq!(estimate(&page), packed.len());
        prop_assert!(unpacked(&packed, 0, page.len()).unwrap() == page);
        let start = a % page.len();
        let bytes = b % (page.len() - start + 1);
        prop_assert!(unpacked(&packed, start, bytes).unwrap() == page[start..][..bytes]);
    }

    #[test]
    fn a_page_that_is_cut_short_is_refused(page in pages(), cut: usize) {
        let packed = pack(&page);
        prop_assume!(packed.len() > directory_bytes(page.len()));
        let kept = &packed[..cut % packed.len()];
        prop_assert_eq!(unpacked(kept, 0, page.len()).err(), Some(Damaged));
    }
}

#[test]
fn every_bf16_pattern_comes_back_among_ordinary_values() {
    let mut page = Kind::Bf16.generate(4 << 20, 0);
    for (pattern, place) in (0..=u16::MAX).zip(page.chunks_exact_mut(62)) {
        place[..2].copy_from_slice(&pattern.to_le_bytes());
    }
    let packed = pack(&page);
    assert!(packed.len() < page.len() * 4 / 5);
    assert!(unpacked(&packed, 0, page.len()).unwrap() == page);
}

#[test]
fn numbers_shrink_and_the_estimate_is_close() {
    let bytes = 1 << 20;
    for (kind, share) in
        [(Kind::Bf16, 0.707), (Kind::Fp32, 0.855), (Kind::Fp16, 0.890), (Kind::Random, 1.002)]
    {
        let page = kind.generate(bytes, 7);
        for size in [pack(&page).len(), estimate(&page)] {
            let found = size as f64 / bytes as f64;
            assert!((found - share).abs() < 0.003, "{kind:?}: {found}");
        }
    }
    assert_eq!(pack(&vec![0; bytes]).len(), directory_bytes(bytes));
}

#[test]
fn another_version_and_a_range_past_the_end_are_refused() {
    let mut packed = pack(&[1; TILE_BYTES]);
    assert_eq!(unpacked(&packed, TILE_BYTES - 1, 2), Err(Damaged));
    packed[3] = 2;
    assert_eq!(unpacked(&packed, 0, 1), Err(Damaged));
}

#[test]
fn the_sample_of_version_1_reads_and_is_what_is_written() {
    let packed = include_bytes!("mixed-v1.packed");
    let page = unpacked(packed, 0, 10 * TILE_BYTES).unwrap();
    let checksum =
        page.iter().fold(0u64, |sum, byte| sum.wrapping_mul(31).wrapping_add((*byte).into()));
    assert_eq!(checksum, 2949143625227743872);
    assert!(pack(&page) == packed);
}

#[test]
fn the_kernels_give_the_same_bytes_on_an_emulated_block() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("emulation");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/emulation.cpp");
    let flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-o"];
    assert!(Command::new("c++").args(flags).arg(&program).arg(source).status().unwrap().success());

    let cases = Kind::ALL.into_iter().zip([9, 8, 16, 1, 1]).chain([(Kind::Mixed, 37); 4]);
    for (seed, (kind, tiles)) in cases.enumerate() {
        let page = kind.generate(tiles * TILE_BYTES, seed as u64);
        let packed = pack(&page);
        let (start, end) = (seed % 3 * page.len() / 7, page.len() - seed % 4 * page.len() / 11);
        let mut pieces = vec![directory_bytes(page.len()) + 16 * seed, 16, 400, 1024 * seed + 32];
        pieces.push(most_bytes(page.len()));

        let mut child = Command::new(&program)
            .args([start, end].iter().chain(&pieces).map(usize::to_string))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(&page).unwrap();
        let found = child.wait_with_output().unwrap().stdout;

        let mut expected =
            [estimate(&page), packed.len()].map(|n| (n as u32).to_le_bytes()).concat();
        expected.extend(packed);
        expected.resize(8 + pieces.iter().sum::<usize>(), 0xA5);
        expected.extend(
            (0..page.len()).map(|at| if (start..end).contains(&at) { page[at] } else { 0xEE }),
        );
        let wrong = (0..expected.len()).find(|at| found.get(*at) != expected.get(*at));
        assert_eq!(wrong, None, "case {seed}");
    }
}

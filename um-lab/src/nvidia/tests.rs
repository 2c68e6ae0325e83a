//! Worked examples of the driver's rules, in 4 KiB pages.

use std::ops::RangeInclusive;

use super::*;

const PAGE: u64 = 4096;

fn driver(blocks: u64) -> Driver<'static> {
    Driver::new(blocks * 512, PAGE, true, None)
}

/// Serves one batch and returns the runs of pages that it brought into block 0.
fn batch(driver: &mut Driver<'_>, faults: &[u64]) -> Vec<RangeInclusive<usize>> {
    let resident =
        |driver: &Driver<'_>| driver.blocks.peek(&0).map_or(Mask::ZERO, |block| block.resident);
    let before = resident(driver);
    faults.iter().for_each(|page| driver.request(*page, true));
    driver.serve();
    let new: Vec<usize> = (resident(driver) & !before).iter_ones().collect();
    new.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..=run[run.len() - 1]).collect()
}

#[test]
fn one_fault_brings_its_64_kib_group() {
    assert_eq!(batch(&mut driver(1), &[5]), [0..=15]);
}

#[test]
fn a_sequential_scan_doubles_each_batch() {
    let mut driver = driver(1);
    for (fault, last) in [(0, 15), (16, 31), (32, 63), (64, 127), (128, 255), (256, 511)] {
        assert_eq!(batch(&mut driver, &[fault]), [fault as usize..=last]);
    }
    assert_eq!((driver.work.faults, driver.work.bytes_to_device), (6, 2 << 20));
}

#[test]
fn exactly_half_is_not_enough() {
    assert_eq!(batch(&mut driver(1), &[0, 32]), [0..=15, 32..=47]);
    assert_eq!(batch(&mut driver(1), &[0, 16, 32]), [0..=63]);
}

#[test]
fn chosen_ranges_do_not_cascade_within_a_batch() {
    assert_eq!(batch(&mut driver(1), &[0, 16, 32, 64]), [0..=79]);
}

#[test]
fn one_more_group_tips_a_half_full_block() {
    let mut driver = driver(1);
    let groups = |from: usize| (from..512).step_by(32).map(|at| at..=at + 15).collect::<Vec<_>>();
    assert_eq!(batch(&mut driver, &(0..512).step_by(32).collect::<Vec<_>>()), groups(0));
    assert_eq!(batch(&mut driver, &[16]), groups(16));
}

#[test]
fn ranges_are_clipped_to_a_short_block() {
    let mut driver = driver(1);
    driver.apply(Effect::Reserve { blank: false }, 0..96);
    for (fault, last) in [(0, 15), (16, 31), (32, 63), (64, 95)] {
        assert_eq!(batch(&mut driver, &[fault]), [fault as usize..=last]);
    }
}

#[test]
fn the_lowest_threshold_takes_the_whole_block() {
    let mut driver = driver(1);
    driver.density = Some(Density { group: 16, threshold: 1 });
    assert_eq!(batch(&mut driver, &[5]), [0..=511]);
}

#[test]
fn first_touch_at_the_preferred_location_populates_the_block() {
    let mut driver = driver(1);
    driver.apply(Effect::Reserve { blank: true }, 0..512);
    driver.apply(Effect::Prefer(true), 0..512);
    assert_eq!(batch(&mut driver, &[5]), [0..=511]);
    assert_eq!(driver.work.bytes_to_device, 0);
}

#[test]
fn a_failing_level_does_not_end_the_climb() {
    let mut driver = driver(1);
    assert_eq!(batch(&mut driver, &(256..512).collect::<Vec<_>>()), [256..=511]);
    assert_eq!(batch(&mut driver, &[0]), [0..=255]);
}

#[test]
fn hits_refresh_nothing_and_clean_blocks_are_copied_back_whole() {
    let mut driver = driver(2);
    for page in [0, 512, 1, 1024, 513, 2] {
        driver.request(page, false);
    }
    let counts = driver.finish(&CostModel::h200());
    // Block 0 leaves for block 2 despite its hit, and then block 1 for block 0.
    assert_eq!((counts.misses, counts.evictions, counts.bytes_to_host), (4, 32, 32 * PAGE));
    assert_eq!((counts.prefetches, counts.prefetches_used, counts.prefetches_wasted), (60, 2, 28));
}

#[test]
fn a_served_fault_does_refresh_its_block() {
    let mut driver = driver(2);
    for page in [0, 512, 100, 1024, 0] {
        driver.request(page, false);
    }
    assert_eq!(driver.finish(&CostModel::h200()).misses, 4);
}

#[test]
fn the_host_takes_pages_back_and_freeing_copies_nothing() {
    let mut driver = driver(2);
    driver.apply(Effect::Reserve { blank: true }, 0..1024);
    driver.apply(Effect::Host, 0..100);
    driver.apply(Effect::Fetch, 0..1024);
    driver.apply(Effect::Leave, 510..513);
    driver.apply(Effect::End, 0..1024);
    assert!(driver.blocks.is_empty());
    let counts = driver.finish(&CostModel::h200());
    assert_eq!((counts.bytes_to_device, counts.bytes_to_host), (100 * PAGE, 3 * PAGE));
}

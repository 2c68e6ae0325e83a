//! Through the real engine, `auto` moves little more than it must and hides it behind kernels.

use crate::pipeline::{Lease, Pipeline, sweep};
use crate::workloads::{Rng, zipf};

/// The five frames in flight at depth 4, one for a boundary page and one for rounding.
const RING: u64 = 7;
const ELSEWHERE: u64 = 900_000;
const SIZES: [(u64, u64); 4] = [(128, 141), (96, 144), (64, 128), (40, 160)];

/// Repeats the leases with kernels as long as the least possible copies, the case in which uneven
/// misses would double the time. From pass `settled` on, counting from 1, the link must be busy.
fn check(name: &str, pipeline: &mut Pipeline, leases: &[Lease], least: u64, settled: usize) {
    let passes = Vec::from_iter((1..settled + 6).map(|_| pipeline.run(leases, least as f64)));
    for (pass, number) in passes.iter().zip(1..).skip(settled - 1) {
        let context = format!("{name}, least {least}, pass {number}: {} loads", pass.loads);
        // A pass in which the ring forms or moves loads its pages twice.
        assert!(pass.loads <= least + 2 * RING, "{context}");
        assert!(pass.time <= 1.15 * pass.loads as f64, "{context} took {}", pass.time);
        // Where the cycle starts again, the pages of one ring may wait for their old frames.
        assert!(number == settled || pass.faults < RING, "{context}, {} late", pass.faults);
    }
    let steady: u64 = passes.iter().rev().take(4).map(|pass| pass.loads).sum();
    assert!(steady <= 4 * (least + RING), "{name}, least {least}: {steady} loads in four passes");
    assert_eq!(pipeline.engine.stats().policy_errors, 0);
}

#[test]
fn a_sweep_is_spread_from_its_second_pass() {
    for (capacity, pages) in SIZES {
        let plain = sweep(0..pages, 1);
        let hot = &sweep(ELSEWHERE..ELSEWHERE + 1, 1)[0];
        let with_hot = plain.iter().map(|lease| [&lease[..], hot].concat());
        let overlapping = (1..pages).flat_map(|page| sweep(page - 1..page + 1, 2));
        let thrice = plain.iter().flat_map(|lease| [lease; 3]).cloned();
        for (name, leases, extra) in [
            ("plain", plain.clone(), 0),
            ("accumulator", with_hot.collect(), 1),
            ("boundary pages", overlapping.collect(), 0),
            ("three kernels a page", thrice.collect(), 0),
        ] {
            check(name, &mut Pipeline::new(capacity, "auto"), &leases, pages + extra - capacity, 2);
        }
    }
}

#[test]
fn a_sweep_is_spread_on_a_device_too_large_to_model_whole() {
    check("large", &mut Pipeline::new(2200, "auto"), &sweep(0..2600, 1), 400, 2);
}

#[test]
fn wide_leases_tied_weights_and_turns_are_spread() {
    let pipeline = || Pipeline::new(256, "auto");
    let plain = sweep(0..300, 1);
    check("wide", &mut pipeline(), &sweep(0..300, 4), 44, 3);
    check("tied", &mut pipeline(), &[&plain[..], &plain[..20]].concat(), 44, 3);
    let there_and_back = Vec::from_iter(plain.iter().chain(plain.iter().rev()).cloned());
    check("there and back", &mut pipeline(), &there_and_back, 88, 4);
}

#[test]
fn spreading_returns_after_other_work() {
    for (capacity, pages) in SIZES {
        let leases = sweep(0..pages, 1);
        let other = sweep(ELSEWHERE..ELSEWHERE + capacity * 5 / 4, 1);
        let order = Rng(1).shuffled(pages as u32);
        let shuffled = Vec::from_iter(order.iter().map(|&page| leases[page as usize].clone()));
        for (name, before) in [
            ("set-up", other.clone()),
            ("another cycle", [&other[..]; 4].concat()),
            ("another order", [&shuffled[..]; 4].concat()),
        ] {
            let mut pipeline = Pipeline::new(capacity, "auto");
            pipeline.run(&before, 1.0);
            check(name, &mut pipeline, &leases, pages - capacity, 6);
        }
    }
}

#[test]
fn traffic_is_as_low_without_prefetching() {
    for (capacity, pages) in SIZES {
        let mut pipeline = Pipeline::new(capacity, "none");
        let loads = [(); 8].map(|()| pipeline.run(&sweep(0..pages, 1), 1.0).loads);
        assert!(loads[1..].iter().sum::<u64>() <= 7 * (pages - capacity + RING), "{loads:?}");
    }
}

#[test]
fn prefetching_adds_little_traffic_to_random_access() {
    let pages = zipf(600, 0.8, 5000, &mut Rng(9)).into_iter().map(u64::from);
    let leases = Vec::from_iter(pages.flat_map(|page| sweep(page..page + 1, 1)));
    let [with, without] =
        ["auto", "none"].map(|name| Pipeline::new(128, name).run(&leases, 1.0).loads);
    assert!(with * 100 <= without * 102, "{with} loads against {without}");
}

#[test]
fn under_faults_alone_it_keeps_part_of_a_sweep_and_follows_a_move() {
    let mut pipeline = Pipeline::new(256, "auto");
    for first in [0, 1000] {
        let pass = Vec::from_iter(first..first + 384);
        pipeline.touch(&pass.repeat(8));
        let loads = pipeline.touch(&pass.repeat(5));
        assert!(loads <= 5 * 128 * 5 / 4, "{loads} loads from page {first}");
    }
}

#[test]
fn a_steady_sweep_gives_each_page_its_old_frame() {
    for (capacity, pages, width) in [(128, 141, 1), (256, 320, 1), (512, 640, 4), (512, 1024, 4)] {
        let (mut pipeline, leases) = (Pipeline::new(capacity, "auto"), sweep(0..pages, width));
        let passes = Vec::from_iter((0..8).map(|_| pipeline.run(&leases, 1.0)));
        assert!(passes[1].remaps > 0 && passes[7].loads >= pages - capacity);
        assert_eq!(passes[7].remaps, 0, "{pages} pages in {capacity}");
    }
}

//! Through the real engine, `auto` moves little more than it must and hides it behind kernels.

use crate::pipeline::{Lease, Pipeline, sweep};
use crate::workloads::{Rng, zipf};

const ELSEWHERE: u64 = 900_000;
const SIZES: [(u64, u64); 4] = [(128, 141), (96, 144), (64, 128), (40, 160)];

/// Repeats the leases with kernels as long as the least possible copies, the case in which uneven
/// misses would double the time. From pass `settled` on, counting from 1, the link must be busy.
///
/// For six passes from there, it returns the loads above the least, each with a `!` for every page
/// that came late. Five are the frames in flight at depth 4, and a pass in which they move has more.
fn extra_loads(pipeline: &mut Pipeline, leases: &[Lease], least: u64, settled: usize) -> String {
    let passes = Vec::from_iter((1..settled + 6).map(|_| pipeline.run(leases, least as f64)));
    assert_eq!(pipeline.engine.stats().policy_errors, 0);
    let extra = passes[settled - 1..].iter().map(|pass| {
        assert!(pass.time <= 1.15 * pass.loads as f64, "{} loads took {}", pass.loads, pass.time);
        format!("{}{}", pass.loads - least, "!".repeat(pass.faults as usize))
    });
    Vec::from_iter(extra).join(" ")
}

#[test]
fn a_sweep_is_spread_from_its_second_pass() {
    let counts = SIZES.map(|(capacity, pages)| {
        let plain = sweep(0..pages, 1);
        let hot = &sweep(ELSEWHERE..ELSEWHERE + 1, 1)[0];
        let with_hot = plain.iter().map(|lease| [&lease[..], hot].concat());
        let overlapping = (1..pages).flat_map(|page| sweep(page - 1..page + 1, 2));
        let thrice = plain.iter().flat_map(|lease| [lease; 3]).cloned();
        [
            (plain.clone(), 0),
            (with_hot.collect(), 1),
            (overlapping.collect(), 0),
            (thrice.collect(), 0),
        ]
        .map(|(leases, hot)| {
            extra_loads(&mut Pipeline::new(capacity, "auto"), &leases, pages + hot - capacity, 2)
        })
    });
    // Plain, with an accumulator, with boundary pages, and with three kernels a page.
    let expected = [
        ["9 5 5 5 5 5", "8 5 5 5 5 5", "9 5 5 5 5 5", "9 5 5 5 5 5"],
        ["6 5 5 5 5 5", "9! 5 5 5 5 5", "10! 4 8! 5 5 5", "9 5 5 5 5 5"],
        ["10!! 5! 5! 5! 5! 5!", "11!!! 5! 5 5 5 5", "10! 5!! 6! 5 6 5", "10! 6 5 5 5 5"],
        ["11!! 5! 5! 5! 5! 5!", "11!!!! 6 5 5 5 5", "11!! 6!!! 5 8!!! 6 6", "11!!! 5 5 5 5 5"],
    ];
    assert_eq!(counts, expected);
}

#[test]
fn a_sweep_is_spread_on_a_device_too_large_to_model_whole() {
    let counts = extra_loads(&mut Pipeline::new(2200, "auto"), &sweep(0..2600, 1), 400, 2);
    assert_eq!(counts, "6 5 5 5 5 5");
}

#[test]
fn wide_leases_tied_weights_and_turns_are_spread() {
    let pipeline = || Pipeline::new(256, "auto");
    let plain = sweep(0..300, 1);
    assert_eq!(extra_loads(&mut pipeline(), &sweep(0..300, 4), 44, 3), "4! 5! 6! 5 5 5");
    let tied = [&plain[..], &plain[..20]].concat();
    assert_eq!(extra_loads(&mut pipeline(), &tied, 44, 3), "5 5 5 5 5 5");
    let there_and_back = Vec::from_iter(plain.iter().chain(plain.iter().rev()).cloned());
    assert_eq!(extra_loads(&mut pipeline(), &there_and_back, 88, 4), "3 3 4 4 4 4");
}

#[test]
fn spreading_returns_after_other_work() {
    let counts = SIZES.map(|(capacity, pages)| {
        let leases = sweep(0..pages, 1);
        let other = sweep(ELSEWHERE..ELSEWHERE + capacity * 5 / 4, 1);
        let order = Rng(1).shuffled(pages as u32);
        let shuffled = Vec::from_iter(order.iter().map(|&page| leases[page as usize].clone()));
        [other.clone(), [&other[..]; 4].concat(), [&shuffled[..]; 4].concat()].map(|before| {
            let mut pipeline = Pipeline::new(capacity, "auto");
            pipeline.run(&before, 1.0);
            extra_loads(&mut pipeline, &leases, pages - capacity, 6)
        })
    });
    // After a set-up on other pages, after another cycle, and after another order.
    let expected = [
        ["6 5 5 5 5 5", "5 5 5 5 5 5", "6 5 5 5 5 5"],
        ["8 7 6 6 5 5", "5 5 5 5 5 5", "6 6 6 7 7 7"],
        ["5 7 6 5 6 6", "5 5 5 5 5 5", "6 7 5 6 6 6"],
        ["6 5 5 6 6 5", "5 5 5 5 5 5", "4 5 5 5 5 5"],
    ];
    assert_eq!(counts, expected);
}

#[test]
fn traffic_is_as_low_without_prefetching() {
    let counts = SIZES.map(|(capacity, pages)| {
        let mut pipeline = Pipeline::new(capacity, "none");
        pipeline.run(&sweep(0..pages, 1), 1.0);
        [(); 7].map(|()| pipeline.run(&sweep(0..pages, 1), 1.0).loads - (pages - capacity))
    });
    assert_eq!(
        counts,
        [[0, 5, 5, 5, 5, 5, 5], [0, 5, 6, 5, 5, 5, 5], [3, 5, 5, 5, 5, 5, 5], [5; 7]]
    );
}

#[test]
fn prefetching_adds_no_traffic_to_random_access() {
    let pages = zipf(600, 0.8, 5000, &mut Rng(9)).into_iter().map(u64::from);
    let leases = Vec::from_iter(pages.flat_map(|page| sweep(page..page + 1, 1)));
    let [with, without] =
        ["auto", "none"].map(|name| Pipeline::new(128, name).run(&leases, 1.0).loads);
    assert_eq!((with, without), (2076, 2076));
}

#[test]
fn under_faults_alone_it_keeps_part_of_a_sweep_and_follows_a_move() {
    let mut pipeline = Pipeline::new(256, "auto");
    // The least possible is 640.
    for (first, loads) in [(0, 695), (1000, 703)] {
        let pass = Vec::from_iter(first..first + 384);
        pipeline.touch(&pass.repeat(8));
        assert_eq!(pipeline.touch(&pass.repeat(5)), loads);
    }
}

#[test]
fn a_steady_sweep_gives_each_page_its_old_frame() {
    for (capacity, pages, width, remaps) in [
        (128, 141, 1, [144, 17, 0, 0, 0, 0]),
        (256, 320, 1, [323, 65, 0, 0, 0, 0]),
        (512, 640, 4, [644, 136, 67, 44, 0, 0]),
        (512, 1024, 4, [1028, 518, 119, 0, 0, 0]),
    ] {
        let (mut pipeline, leases) = (Pipeline::new(capacity, "auto"), sweep(0..pages, width));
        assert_eq!(remaps.map(|_| pipeline.run(&leases, 1.0).remaps), remaps);
    }
}

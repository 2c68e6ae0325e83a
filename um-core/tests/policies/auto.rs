//! `auto` against Belady's optimum and against the other policies, under demand paging.

use crate::workloads::*;

#[test]
fn stays_near_the_optimum_on_repeating_work() {
    for (name, trace, capacities) in [
        ("cycle", cycle(70, 20), &[16, 35, 63][..]),
        ("sampled cycle", cycle(3000, 6), &[2400]),
        ("there and back", there_and_back(90, 10), &[30, 80]),
        ("training", training(12, 5, 1, 20), &[60, 120, 200]),
        ("accumulated gradients", training(8, 5, 4, 15), &[50, 100, 140]),
        ("matmul", matmul(16, 2), &[24, 128, 240, 450]),
        ("stencil", stencil(150, 15), &[100, 250]),
    ] {
        let trace = dense(&trace);
        for &capacity in capacities {
            let ratio =
                misses("auto", &trace, capacity) as f64 / fewest_misses(&trace, capacity) as f64;
            assert!((1.0..=1.1).contains(&ratio), "{name} at {capacity}: {ratio}");
        }
    }
}

#[test]
fn stays_near_the_best_policy_on_other_work() {
    let rng = &mut Rng(11);
    for (name, trace, capacity) in [
        ("zipf", zipf(2000, 0.9, 15_000, rng), 200),
        ("hot and scan", hot_and_scan(150, 400, 15, rng), 180),
        ("drift", drift(150, 15_000, rng), 120),
        ("phases", phases(80, 8, rng), 80),
    ] {
        let trace = dense(&trace);
        let others = ["lru", "sieve", "lfu", "arc", "lirs", "s3fifo", "2q", "wtinylfu"];
        let best = others.map(|other| misses(other, &trace, capacity)).into_iter().min().unwrap();
        let ratio = misses("auto", &trace, capacity) as f64 / best as f64;
        assert!(ratio <= 1.05, "{name}: {ratio}");
    }
}

/// Long enough to wrap the order's log and to reuse the models' page numbers.
#[test]
fn learns_a_cycle_after_a_long_and_varied_run() {
    let mut trace = phases(500, 20, &mut Rng(5));
    let before = misses("auto", &dense(&trace), 500);
    trace.extend(cycle(600, 30));
    let during = misses("auto", &dense(&trace), 500) - before;
    let fewest = fewest_misses(&dense(&cycle(600, 30)), 500);
    assert!(during * 10 <= fewest * 13, "{during} misses against {fewest}");
}

/// Among this many pages, the experts that are not wanted are dropped, and must come back.
#[test]
fn follows_a_change_of_work_among_many_pages() {
    let scan = Vec::from_iter(10_000..80_000);
    let skewed = zipf(2000, 0.9, 20_000, &mut Rng(6));
    let [auto, lru] = ["auto", "lru"]
        .map(|name| misses(name, &dense(&[&scan[..], &skewed].concat()), 200) - scan.len());
    assert!(auto * 100 <= lru * 95, "{auto} misses against {lru}");
}

/// Experts that keep different parts of the loop take turns to be ahead. Following each in turn
/// would lose on every lap.
#[test]
fn its_loss_does_not_grow_on_a_loop_with_a_hot_set() {
    let rng = &mut Rng(4);
    let mut step = |at: u32| [at % 300, 1000 + rng.below(80)];
    let trace = dense(&Vec::from_iter((0..30_000).flat_map(&mut step)));
    for capacity in [130, 230] {
        let in_second_half = |name| {
            misses(name, &trace, capacity) - misses(name, &trace[..trace.len() / 2], capacity)
        };
        let best = ["lirs", "wtinylfu"].map(in_second_half).into_iter().min().unwrap();
        let auto = in_second_half("auto");
        assert!(auto * 100 <= best * 102, "at {capacity}: {auto} misses against {best}");
    }
}

#[test]
fn a_device_that_is_modelled_on_a_sample_follows_the_best_expert() {
    let trace = dense(&zipf(60_000, 0.7, 150_000, &mut Rng(8)));
    let [auto, lirs, lru] = ["auto", "lirs", "lru"].map(|name| misses(name, &trace, 16_500));
    assert!(auto < lru && auto * 100 <= lirs * 102, "{auto} misses against {lirs} and {lru}");
}

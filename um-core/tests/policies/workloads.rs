//! Seeded request streams, and the miss counts of a policy and of Belady's optimum on them.

use std::collections::{BinaryHeap, HashMap};

use um_core::policy::{self, Page, Setting};

pub struct Rng(pub u64);

impl Rng {
    pub fn below(&mut self, bound: u32) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let bits = (self.0 ^ (self.0 >> 29)).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 32;
        ((bits * u64::from(bound)) >> 32) as u32
    }

    pub fn shuffled(&mut self, pages: u32) -> Vec<u32> {
        let mut order: Vec<u32> = (0..pages).collect();
        for last in 1..pages {
            order.swap(last as usize, self.below(last + 1) as usize);
        }
        order
    }
}

pub fn cycle(pages: u32, passes: usize) -> Vec<u32> {
    Vec::from_iter(0..pages).repeat(passes)
}

pub fn there_and_back(pages: u32, trips: usize) -> Vec<u32> {
    Vec::from_iter((0..pages).chain((0..pages).rev())).repeat(trips)
}

/// Steps of forward and backward passes over `batches` batches, then an optimiser pass. Each layer
/// has weights, activations, gradients and optimiser state of `width` pages each.
pub fn training(layers: u32, width: u32, batches: usize, steps: usize) -> Vec<u32> {
    let parts = move |layer: u32, parts: &'static [u32]| {
        parts.iter().flat_map(move |part| (0..width).map(move |i| (layer * 4 + part) * width + i))
    };
    let forward = (0..layers).flat_map(|layer| parts(layer, &[0, 1]));
    let backward = (0..layers).rev().flat_map(|layer| parts(layer, &[1, 0, 2]));
    let mut step = Vec::from_iter(forward.chain(backward)).repeat(batches);
    step.extend((0..layers).flat_map(|layer| parts(layer, &[2, 3, 0])));
    step.repeat(steps)
}

/// Products of square matrices of `n` by `n` tiles.
pub fn matmul(n: u32, products: usize) -> Vec<u32> {
    let tile = move |i, j| {
        (0..n).flat_map(move |k| [i * n + k, (n + k) * n + j]).chain([(2 * n + i) * n + j])
    };
    Vec::from_iter((0..n * n).flat_map(|at| tile(at / n, at % n))).repeat(products)
}

/// Sweeps in which each row reads its neighbours and writes a second grid; the grids then swap.
pub fn stencil(rows: u32, rounds: usize) -> Vec<u32> {
    let sweep =
        |from, to| (1..rows - 1).flat_map(move |r| [from + r - 1, from + r, from + r + 1, to + r]);
    Vec::from_iter(sweep(0, rows).chain(sweep(rows, 0))).repeat(rounds)
}

pub fn zipf(pages: u32, skew: f64, requests: usize, rng: &mut Rng) -> Vec<u32> {
    let mut total = 0.0;
    let cumulative = Vec::from_iter((1..=pages).map(|rank| {
        total += f64::from(rank).powf(-skew);
        total
    }));
    let mut draw = || total * f64::from(rng.below(u32::MAX)) / f64::from(u32::MAX);
    (0..requests)
        .map(|_| draw())
        .map(|x| cumulative.partition_point(|&sum| sum < x) as u32)
        .collect()
}

/// Random use of a hot set, interrupted by scans of pages that never return.
pub fn hot_and_scan(hot: u32, scan: u32, rounds: u32, rng: &mut Rng) -> Vec<u32> {
    let round = |round| {
        let first = hot + round * scan;
        zipf(hot, 0.5, 3 * hot as usize, rng).into_iter().chain(first..first + scan)
    };
    (0..rounds).flat_map(round).collect()
}

/// Random use of a window of pages that slides along: recency is all that counts.
pub fn drift(window: u32, requests: u32, rng: &mut Rng) -> Vec<u32> {
    (0..requests).map(|at| at / 12 + rng.below(window).max(rng.below(window))).collect()
}

/// Phases of different kinds, each on pages of its own, sized to overflow `capacity`.
pub fn phases(capacity: u32, count: u32, rng: &mut Rng) -> Vec<u32> {
    let phase = |phase| {
        let requests = match phase % 4 {
            0 => cycle(capacity * 3 / 2, 10),
            1 => zipf(capacity * 4, 0.9, capacity as usize * 15, rng),
            2 => there_and_back(capacity * 5 / 4, 6),
            _ => drift(capacity, capacity * 15, rng),
        };
        requests.into_iter().map(move |page| page + phase * capacity * 4)
    };
    (0..count).flat_map(phase).collect()
}

/// Numbers the pages in order of first use, as the engine does.
pub fn dense(trace: &[u32]) -> Vec<Page> {
    let mut numbers = HashMap::new();
    let number = |page| {
        let next = Page::new(numbers.len() as u32);
        *numbers.entry(page).or_insert(next)
    };
    trace.iter().map(number).collect()
}

/// Demand paging from a cold start, at depth 0.
pub fn misses(name: &str, trace: &[Page], capacity: usize) -> usize {
    let mut policy = policy::by_name(name).unwrap();
    policy.configure(Setting::new(capacity));
    let mut resident = vec![false; trace.len()];
    let mut misses = 0;
    for &page in trace {
        if resident[page.index()] {
            policy.hit(page);
            continue;
        }
        policy.miss(page);
        misses += 1;
        if misses > capacity {
            let victim = policy.victim(&|_| true).unwrap();
            assert!(std::mem::take(&mut resident[victim.index()]));
            policy.remove(victim);
        }
        policy.insert(page);
        resident[page.index()] = true;
    }
    misses
}

pub fn fewest_misses(trace: &[Page], capacity: usize) -> usize {
    let mut upcoming = vec![usize::MAX; trace.len()];
    let mut next_use = vec![0; trace.len()];
    for (at, page) in trace.iter().enumerate().rev() {
        next_use[at] = std::mem::replace(&mut upcoming[page.index()], at);
    }
    // Outdated entries lie in the past, so they never come to the top.
    let mut latest = BinaryHeap::<(usize, Page)>::new();
    let mut resident = vec![false; trace.len()];
    let mut misses = 0;
    for (&page, next) in trace.iter().zip(next_use) {
        if !std::mem::replace(&mut resident[page.index()], true) {
            misses += 1;
            if misses > capacity {
                resident[latest.pop().unwrap().1.index()] = false;
            }
        }
        latest.push((next, page));
    }
    misses
}

//! What each prefetcher predicts, and when it keeps quiet.

use std::collections::BTreeSet;
use std::ops::Range;

use um_core::prefetch::{self, Lookahead, Prefetcher};

use crate::workloads::{Rng, training, zipf};

#[derive(Default)]
struct Listener {
    resident: BTreeSet<u64>,
    named: Vec<u64>,
    wanted: usize,
}

impl Lookahead for Listener {
    fn is_resident(&self, page: u64) -> bool {
        self.resident.contains(&page)
    }

    fn expect(&mut self, page: u64) -> bool {
        assert!(self.named.len() < self.wanted, "named a page after being told to stop");
        self.named.push(page);
        self.named.len() < self.wanted
    }
}

type Leases = Vec<Vec<u64>>;

fn singly(pages: impl IntoIterator<Item = impl Into<u64>>) -> Leases {
    pages.into_iter().map(|page| vec![page.into()]).collect()
}

fn make(name: &str, page_bytes: u64) -> Box<dyn Prefetcher> {
    let mut prefetcher = prefetch::by_name(name).unwrap();
    prefetcher.configure(page_bytes);
    prefetcher
}

/// The next `wanted` pages predicted after each lease.
fn predictions(name: &str, leases: &[Vec<u64>], wanted: usize) -> Leases {
    let mut prefetcher = make(name, 4096);
    let predict = |lease: &Vec<u64>| {
        lease.iter().for_each(|&page| prefetcher.observe(page, true));
        let mut listener = Listener { wanted, ..Listener::default() };
        prefetcher.predict(&mut listener);
        listener.named
    };
    leases.iter().map(predict).collect()
}

/// How many leases, from number `from` on, are not followed by the three pages predicted.
fn mistakes(name: &str, leases: &[Vec<u64>], from: usize) -> usize {
    let predicted = predictions(name, leases, 3);
    let wrong = |&at: &usize| {
        let mut next = Vec::from_iter(leases[at].last().copied());
        next.extend(leases[at + 1..].iter().take(8).flatten());
        next.dedup();
        let mut seen = BTreeSet::new();
        !next[1..].iter().filter(|&&page| seen.insert(page)).take(3).eq(&predicted[at])
    };
    (from..leases.len() - 8).filter(wrong).count()
}

#[test]
fn sequential_follows_several_runs_past_a_hot_page() {
    let leases = singly((0..20_u64).flat_map(|at| [100 + at, 7, 500 + at]));
    assert_eq!(predictions("sequential", &leases, 4).pop().unwrap(), [120, 520, 121, 521]);
}

#[test]
fn sequential_goes_on_when_it_sees_only_faults() {
    let predicted = predictions("sequential", &singly([0_u64, 1, 5]), 3);
    assert_eq!(predicted, [vec![], vec![2, 3, 4], vec![6, 7, 8]]);
}

#[test]
fn strides_are_followed_on_the_first_pass() {
    for name in ["stride", "auto"] {
        for leases in [
            singly((0..60_u64).map(|at| at * 7)),
            singly((0..60_u64).rev()),
            singly((0..40_u64).flat_map(|at| [at * 3, 9999, 5000 - at])),
            (0..60).rev().map(|at| Vec::from_iter(at * 10..at * 10 + 4)).collect(),
        ] {
            assert_eq!(mistakes(name, &leases, 9), 0, "{name} on {:?}", &leases[..3]);
        }
    }
}

#[test]
fn the_learned_order_is_exact_once_it_has_repeated() {
    let order = Vec::from_iter(Rng(1).shuffled(50).into_iter().map(|page| u64::from(page) * 20));
    let back = order.iter().rev();
    let laps: [Leases; 7] = [
        singly(order.clone()),
        singly(order.iter().flat_map(|&page| [page, 5])),
        singly(order.iter().chain(back).flat_map(|&page| [page, 5])),
        singly([&order[..], &order[..3], &[1, 2]].concat()),
        order.windows(2).map(<[u64]>::to_vec).collect(),
        order.iter().map(|&page| Vec::from_iter(page..=page + page / 20 % 16)).collect(),
        singly(training(5, 6, 1, 1)),
    ];
    for lap in laps {
        let leases = [&lap[..]; 4].concat();
        assert_eq!(mistakes("learned", &leases, lap.len() + 16), 0, "{:?}", &lap[..4]);
    }
    let lap = singly(training(5, 6, 3, 1));
    assert_eq!(mistakes("learned", &[&lap[..]; 4].concat(), 2 * lap.len()), 0);
}

#[test]
fn the_learned_order_recovers_from_skipped_and_swapped_parts() {
    let lap = singly(Rng(2).shuffled(100));
    let odd = [&lap[..20], &lap[30..50], &lap[70..90], &lap[50..70], &lap[90..]].concat();
    let leases = [&lap[..], &lap, &odd, &lap, &lap, &lap].concat();
    // Each of the four jumps spoils three predictions, and three more when the log replays it.
    assert!(mistakes("auto", &leases, 110) <= 24);
    assert_eq!(mistakes("auto", &leases, 420), 0);
}

#[test]
fn the_learned_order_survives_a_full_log() {
    let lap = singly(Rng(3).shuffled(1000));
    let leases = [vec![Vec::from_iter(5000..135_000)], lap.clone(), lap.clone(), lap].concat();
    assert_eq!(mistakes("auto", &leases, 1010), 0);
}

#[test]
fn random_access_gets_almost_no_predictions() {
    let rng = &mut Rng(4);
    let mut draws = |pages, skew| zipf(pages, skew, 3000, rng).into_iter().map(u64::from);
    for (kind, leases) in [
        ("uniform", singly(draws(100, 0.0))),
        ("zipf", singly(draws(2000, 1.0))),
        ("hot pages", singly(draws(300, 0.0).flat_map(|page| [page, 1000, 2000]))),
        ("long leases", draws(200, 0.0).map(|at| Vec::from_iter(at * 8..at * 8 + 8)).collect()),
    ] {
        let guesses = predictions("auto", &leases, 3).iter().filter(|p| !p.is_empty()).count();
        assert!(guesses * 50 <= leases.len(), "{kind}: {guesses} of {}", leases.len());
    }
}

#[test]
fn predictions_end_at_the_ends_of_the_address_space() {
    let leases = singly((0..9).rev().chain(u64::MAX - 9..=u64::MAX).chain(0..9));
    for name in prefetch::names() {
        let predicted = predictions(name, &leases, usize::MAX);
        assert!(predicted.iter().all(|pages| pages.len() <= 1024), "{name}");
    }
}

/// The pages that each batch of faults brings in.
fn tree(page_bytes: u64, resident: Range<u64>, batches: &[&[u64]]) -> Vec<Vec<u64>> {
    let mut prefetcher = make("tree", page_bytes);
    let mut listener = Listener { resident: resident.collect(), named: Vec::new(), wanted: 1024 };
    let serve = |batch: &&[u64]| {
        batch.iter().for_each(|&page| prefetcher.observe(page, true));
        listener.resident.extend(*batch);
        prefetcher.predict(&mut listener);
        listener.resident.extend(&listener.named);
        let brought = BTreeSet::from_iter(listener.named.drain(..).chain(batch.iter().copied()));
        Vec::from_iter(brought)
    };
    batches.iter().map(serve).collect()
}

#[test]
fn tree_follows_the_drivers_density_rule() {
    let pages = Vec::from_iter;
    assert_eq!(tree(4096, 0..0, &[&[5]]), [pages(0..16)]);
    assert_eq!(
        tree(4096, 0..0, &[&[0], &[16], &[32], &[64], &[128], &[256]]),
        [0..16, 16..32, 32..64, 64..128, 128..256, 256..512].map(pages)
    );
    assert_eq!(tree(4096, 0..0, &[&[0, 32]]), [[pages(0..16), pages(32..48)].concat()]);
    assert_eq!(tree(4096, 0..0, &[&[0, 16, 32]]), [pages(0..64)]);
    assert_eq!(tree(4096, 0..0, &[&[0, 16, 32, 64]]), [pages(0..80)]);
    assert_eq!(tree(4096, 256..512, &[&[0]]), [pages(0..256)]);
    let even_groups = Vec::from_iter((0..512).step_by(32));
    let sizes = tree(4096, 0..0, &[&even_groups, &[16]]).into_iter().map(|pages| pages.len());
    assert_eq!(Vec::from_iter(sizes), [256, 256]);
}

#[test]
fn tree_stays_within_two_mebibytes_at_any_page_size() {
    assert_eq!(tree(4096, 0..512, &[&[512]]), [Vec::from_iter(512..528)]);
    assert_eq!(tree(512 << 10, 4..6, &[&[6]]), [[6, 7]]);
    assert_eq!(tree(8 << 20, 0..3, &[&[3]]), [[3]]);
}

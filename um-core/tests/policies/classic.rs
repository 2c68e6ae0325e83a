//! The textbook policies evict in the textbook order.

use um_core::policy::{self, Page, Setting};

use crate::workloads::{cycle, dense, misses};

/// The victims for a script of requests (`a`) and prefetches (`A`).
fn victims(name: &str, capacity: usize, script: &str) -> String {
    let mut policy = policy::by_name(name).unwrap();
    policy.configure(Setting::new(capacity));
    let (mut resident, mut victims) = (Vec::new(), String::new());
    for letter in script.bytes() {
        let page = Page::new((letter.to_ascii_lowercase() - b'a').into());
        if resident.contains(&page) {
            policy.hit(page);
            continue;
        }
        let prefetch = letter.is_ascii_uppercase();
        if !prefetch {
            policy.miss(page);
        }
        if resident.len() == capacity {
            let victim = policy.victim(&|_| true).unwrap();
            policy.remove(victim);
            resident.retain(|&page| page != victim);
            victims.push((b'a' + victim.index() as u8).into());
        }
        if prefetch {
            policy.prefetched(page)
        } else {
            policy.insert(page)
        }
        resident.push(page);
    }
    victims
}

#[test]
fn each_policy_evicts_in_its_own_order() {
    for (name, script, expected) in [
        ("fifo", "abcadef", "abc"),
        ("lru", "abcadef", "bca"),
        ("mru", "abcadef", "ade"),
        ("clock", "abcbadef", "cab"),
        ("sieve", "abcadefg", "bcde"),
        ("lfu", "abcaabdcde", "cdcd"),
        ("lfu", "abccbad", "c"),
        // The return of b from its ghost enlarges the share of pages used once.
        ("arc", "abcadbe", "bca"),
        ("lirs", "abcdede", "cdea"),
        ("s3fifo", "abcdedf", "adeb"),
        ("s3fifo", "abcaad", "b"),
    ] {
        assert_eq!(victims(name, 3, script), expected, "{name} on {script}");
    }
}

#[test]
fn the_first_use_of_a_prefetched_page_is_no_reuse() {
    for name in ["clock", "sieve", "lfu", "arc", "lirs", "s3fifo"] {
        let demanded = victims(name, 3, "abcadeffghabi");
        assert_eq!(victims(name, 3, "abcaDdEeFffGgHhabi"), demanded, "{name}");
    }
}

#[test]
fn scan_resistant_policies_keep_part_of_a_cycle_at_small_capacities() {
    for capacity in 3..=100 {
        let trace = dense(&cycle(capacity as u32 * 2, 6));
        assert_eq!(misses("lru", &trace, capacity), trace.len());
        for name in ["mru", "lirs", "s3fifo", "auto"] {
            assert!(misses(name, &trace, capacity) < trace.len(), "{name} at {capacity}");
        }
    }
}

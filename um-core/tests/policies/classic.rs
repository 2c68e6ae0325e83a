//! The textbook policies evict in the textbook order.

use um_core::policy::{self, Page, Setting};

use crate::workloads::{Rng, cycle, dense, misses, zipf};

/// The victims for a script of requests (`a`) and prefetches (`A`). After a page, `+` says that
/// it became dirty and `-` that it became clean.
fn victims(name: &str, capacity: usize, script: &str) -> String {
    let mut policy = policy::by_name(name).unwrap();
    policy.configure(Setting::new(capacity));
    let (mut resident, mut victims) = (Vec::new(), String::new());
    let mut page = Page::new(0);
    for letter in script.bytes() {
        if !letter.is_ascii_alphabetic() {
            policy.mark_dirty(page, letter == b'+');
            continue;
        }
        page = Page::new((letter.to_ascii_lowercase() - b'a').into());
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
        // The hit on a does not save it, but its return from its ghost does.
        ("2q", "abcadaefg", "abcde"),
        // d is refused at first, and admitted once it has been requested more often than a.
        ("wtinylfu", "abcdedf", "cdea"),
        ("cflru:window=0.67", "a+bcde", "bc"),
        ("cflru:window=0.67", "a+b+cd", "a"),
        ("cflru:window=0.67", "a+-bcd", "a"),
        ("cflru:window=1", "a+b+cda+e", "cd"),
    ] {
        assert_eq!(victims(name, 3, script), expected, "{name} on {script}");
    }
}

#[test]
fn the_first_use_of_a_prefetched_page_is_no_reuse() {
    for name in ["clock", "sieve", "lfu", "arc", "lirs", "s3fifo", "2q", "wtinylfu"] {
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

#[test]
fn parameters_change_a_policy_and_their_defaults_do_not() {
    let trace = dense(&zipf(1000, 0.8, 6000, &mut Rng(2)));
    let count = |name: &str| misses(name, &trace, 100);
    for (name, defaults, others) in [
        ("s3fifo", "small=0.1:ghost=0.9:hits=2", &["small=0.3", "ghost=3", "hits=1"][..]),
        ("lirs", "hir=0.01", &["hir=0.3"]),
        ("2q", "in=0.25:out=0.5", &["in=0.05", "out=2"]),
        (
            "wtinylfu",
            " Window = 1e-2 :protected=.8:sample=10",
            &["window=.5", "protected=0", "sample=2"],
        ),
    ] {
        assert_eq!(count(&format!("{name}:{defaults}")), count(name), "{name}");
        for other in others {
            assert_ne!(count(&format!("{name}:{other}")), count(name), "{name}:{other}");
        }
    }
    for like_lru in ["cflru", "cflru:window=1", "wtinylfu:window=1"] {
        assert_eq!(count(like_lru), count("lru"), "{like_lru}");
    }
    assert_eq!(count("2q:out=0"), count("fifo"));
}

#[test]
fn a_wrong_parameter_is_refused_with_the_cause() {
    for (name, cause) in [
        ("s3fifo:smal=0.2", "s3fifo has no parameter \"smal\"; it takes small, ghost, hits"),
        ("lru:small=0.2", "lru has no parameter \"small\"; it takes none"),
        ("s3fifo:small=20", "s3fifo's small must be a number from 0 to 1, not \"20\""),
        ("s3fifo:small=NaN", "from 0 to 1, not \"NaN\""),
        ("s3fifo:hits=1.5", "a whole number from 1 to 3"),
        ("s3fifo:small=0.1:SMALL=0.2", "given twice"),
        ("s3fifo:0.2", "write s3fifo:NAME=VALUE"),
        ("s3fifo:small=0.2,hits=1", "with a colon before each"),
    ] {
        let message = policy::by_name(name).err().unwrap().to_string();
        assert!(message.contains(cause), "{name}: {message}");
    }
}

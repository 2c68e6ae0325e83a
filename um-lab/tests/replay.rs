//! Sweeps, users' policies, the report and the timeline, on traces made in memory.

use std::io::Cursor;

use serde_json::Value;
use um_core::policy::{Page, Policy};
use um_core::{Error, ErrorKind};
use um_lab::{Capacity, Replay, Trace, WarmUp, policy_names};

fn cycle(pages: u64, passes: u64) -> Trace {
    Trace::from_pages((0..pages * passes).map(|n| n % pages))
}

fn scattered(pages: u64, requests: u64) -> Trace {
    let mix = |n: u64| {
        // Multiplying alone would leave regular gaps, which `auto` learns.
        let bits = n.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (bits ^ bits >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40
    };
    Trace::from_pages((0..requests).map(|n| mix(n) % pages))
}

fn at(capacity: u64) -> Replay {
    Replay::new().capacity(Capacity::Pages(capacity))
}

#[test]
fn every_policy_works_at_every_capacity_and_none_beats_belady() {
    let replay = policy_names().fold(Replay::new(), Replay::policy);
    let replay = (1..=100).map(Capacity::Pages).fold(replay, Replay::capacity);
    let results = replay.run(scattered(80, 400)).unwrap();
    let curves: Vec<_> = results.outcomes.chunks(100).collect();
    assert!(curves.iter().map(|curve| curve[0].policy.as_str()).eq(policy_names()));
    for curve in &curves {
        for ((outcome, optimal), capacity) in curve.iter().zip(curves[curves.len() - 1]).zip(1..) {
            assert_eq!((outcome.capacity, outcome.requests), (capacity, 400));
            assert!(outcome.misses >= optimal.misses, "{outcome:?}");
            assert_eq!(outcome.misses - outcome.evictions, results.distinct_pages.min(capacity));
            assert!(capacity < 15 || outcome.misses < 380, "{outcome:?}");
        }
    }
}

#[test]
fn a_warm_up_takes_away_the_counts_of_its_own_requests() {
    let counts = |replay: Replay, requests| -> Vec<[u64; 4]> {
        let outcomes = replay.run(scattered(80, requests)).unwrap().outcomes;
        let row = |o: &um_lab::Outcome| [o.requests, o.misses, o.evictions, o.bytes_to_device];
        outcomes.iter().map(row).collect()
    };
    let several = || at(30).policy("arc").policy("nvidia");
    for replay in [at(30).policy("lru"), several(), several().prefetch("auto").depth(2)] {
        let (whole, start) = (counts(replay.clone(), 9000), counts(replay.clone(), 8550));
        let rest = whole.iter().zip(start).map(|(a, b)| std::array::from_fn(|at| a[at] - b[at]));
        let rest: Vec<[u64; 4]> = rest.collect();
        for warm_up in [WarmUp::Requests(8550), "95%".parse().unwrap()] {
            assert_eq!(counts(replay.clone().warm_up(warm_up), 9000), rest);
        }
        for warm_up in [WarmUp::Requests(40), WarmUp::Percent(100.0), WarmUp::Percent(f64::NAN)] {
            let error = replay.clone().warm_up(warm_up).run(cycle(4, 10)).unwrap_err();
            assert!(error.to_string().contains("--warm-up"), "{error}");
        }
    }
}

#[test]
fn a_trace_longer_than_memory_holds_gives_the_streamed_counts() {
    let streamed = at(300).policy("fifo").run(scattered(600, 150_001)).unwrap();
    let kept = Replay::new().policy("fifo").run(scattered(600, 150_001)).unwrap();
    assert_eq!(streamed.outcomes, kept.outcomes);
}

#[test]
fn a_hit_on_a_prefetched_page_is_no_miss() {
    let scan = || Trace::from_pages((0..100).map(|n| u64::MAX - 99 + n));
    let outcome = &at(20).policy("lru").prefetch("Sequential").run(scan()).unwrap().outcomes[0];
    assert!(outcome.misses <= 3, "{outcome:?}");
    assert_eq!(outcome.misses + outcome.prefetches_used, 100);
    assert_eq!(outcome.bytes_to_device, 100 * outcome.page_bytes);
}

#[test]
fn nvidia_with_tree_takes_six_faults_a_block_and_copies_clean_pages_back() {
    let replay = at(1024).page_size(4096).policy("nvidia").prefetch("tree");
    let outcome = &replay.run(cycle(1536, 2)).unwrap().outcomes[0];
    assert_eq!(
        (outcome.misses, outcome.bytes_to_device, outcome.bytes_to_host),
        (36, 12 << 20, 8 << 20)
    );
}

type Answer = fn() -> Option<Page>;

struct Hostile(Answer);

impl Policy for Hostile {
    fn insert(&mut self, _page: Page) {}
    fn remove(&mut self, _page: Page) {}
    fn victim(&mut self, _evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        (self.0)()
    }
}

#[test]
fn a_hostile_policy_gives_an_error_or_costs_time() {
    let cases: [(Answer, &str); 4] = [
        (|| None, "named no page"),
        (|| Some(Page::new(u32::MAX)), "not resident"),
        (|| Some(Page::new(0)), "page 0, which is not resident"),
        (|| panic!("on purpose"), "panicked: on purpose"),
    ];
    for (answer, problem) in cases {
        let replay = at(4).custom_policy("hostile", move || Hostile(answer));
        for replay in [replay.clone(), replay.clone().policy("lru")] {
            let error = replay.run(cycle(10, 2)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Policy);
            assert!(
                error.to_string().contains(problem) && error.to_string().contains("hostile"),
                "{error}"
            );
        }
        let results = replay.depth(1).run(cycle(10, 2)).unwrap();
        assert_eq!(results.outcomes[0].requests, 20);
        assert!(results.warnings[0].contains("worked around"));
    }
    let unmade =
        at(4).try_custom_policy("unmade", || Err(Error::new(ErrorKind::Policy, "no such class")));
    assert!(unmade.run(cycle(10, 2)).unwrap_err().to_string().contains("no such class"));
}

#[test]
fn bad_settings_are_refused_with_what_would_work() {
    for (replay, remedy) in [
        (at(4).policy("lur"), "nvidia, belady"),
        (at(4).prefetch("all"), "sequential"),
        (at(0), "at least 1"),
        (at(4).page_size(1000), "power of two"),
        (at(4).depth(usize::MAX), "at most 4096"),
        (at(4).report("/no/such/folder/report.html"), "a folder that exists"),
        (at(4).policy("nvidia").timeline("unwritten.json"), "put another first"),
    ] {
        let error = replay.run(cycle(10, 2)).unwrap_err();
        assert!(error.is_bad_input() && error.to_string().contains(remedy), "{error}");
    }
}

#[test]
fn the_report_says_whether_the_policy_or_the_budget_is_at_fault() {
    let folder = tempfile::tempdir().unwrap();
    let advice = |replay: Replay, trace| {
        replay.report(folder.path().join("r.html")).run(trace).unwrap().advice.unwrap()
    };
    let looping = advice(at(40).policy("lru"), cycle(50, 10));
    assert!(looping.starts_with("Change the policy: with the same 80 MiB"), "{looping}");
    let random = advice(at(10).policy("lru"), scattered(50, 1500));
    assert!(
        random.starts_with("Raise the budget") && random.contains("instead of 20 MiB"),
        "{random}"
    );
    let fitting = advice(at(64).policy("lru"), cycle(50, 4));
    assert!(
        fitting.starts_with("Change nothing") && fitting.contains("100 MiB would do"),
        "{fitting}"
    );
}

#[test]
fn the_report_stands_alone_and_keeps_names_as_text() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("r.html");
    let trace = Trace::from_reader("<img src='x'>", Cursor::new("1\n2\n3\n1\n2\n3\n"));
    let replay = at(2).try_custom_policy("<script>", || um_lab::policy::by_name("lru"));
    replay.report(&path).run(trace).unwrap();
    let html = std::fs::read_to_string(path).unwrap();
    for forbidden in ["<script", "<img", "<link", "http", "url(", "NaN"] {
        assert!(!html.contains(forbidden), "{forbidden}");
    }
    assert!(
        html.contains("&lt;script&gt; at 4 MiB: 6 misses")
            && html.contains("belady at 4 MiB: 4 misses")
    );
    assert_eq!(html.matches("<svg").count(), 6);
}

#[test]
fn the_timeline_holds_every_byte_and_no_overlap() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t.json");
    let writes = (0..60).map(|n| format!("{},w\n", n % 20)).collect::<String>();
    let replay = at(16).policy("lru").prefetch("sequential").depth(4).timeline(&path);
    let outcome =
        &replay.run(Trace::from_reader("writes", Cursor::new(writes))).unwrap().outcomes[0];
    let json: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let named = |name: &'static str| {
        json["traceEvents"].as_array().unwrap().iter().filter(move |event| event["name"] == name)
    };
    for (name, bytes) in [
        ("copy in", outcome.bytes_to_device),
        ("copy out", outcome.bytes_to_host),
        ("kernel", 60 << 21),
    ] {
        assert_eq!(
            named(name).map(|event| event["args"]["bytes"].as_u64().unwrap()).sum::<u64>(),
            bytes
        );
        named(name).fold(0.0, |free, event| {
            let start = event["ts"].as_f64().unwrap();
            assert!(start >= free - 1e-6, "{event}");
            start + event["dur"].as_f64().unwrap()
        });
    }
}

#[test]
fn a_pack_ratio_that_would_change_nothing_is_refused() {
    let error = Replay::new().pack_ratio(0.5).run(Trace::from_pages([1, 2, 1])).unwrap_err();
    assert!(error.to_string().contains("needs a recording"), "{error}");
}

//! `um bench` on the simulator: what it reports, never how fast.

use crate::{Place, number};

const QUICK: &str = "bench --budget 1MiB --passes 1";

#[test]
fn cases_report_their_traffic_beside_a_floor() {
    let report =
        Place::new().json(&format!("{QUICK} --only read-2,WRITE-2,file-ring,fits,lease,alloc"));
    for rate in ["to_device", "to_host", "both_ways", "in_place", "device"] {
        assert!(report["link"][rate].as_f64().unwrap() > 0.0, "{rate}");
    }
    let cases = report["cases"].as_array().unwrap();
    let [read, write, file, fits, lease, alloc] = cases.as_slice() else { panic!("{report}") };
    for case in [read, write, file] {
        assert!((1 << 20..=2 << 20).contains(&number(&case["bytes_to_device"])), "{case}");
        assert_eq!(number(&case["bytes_to_host"]) > 0, case == write, "{case}");
        assert!(case["floor_seconds"].as_f64() >= case["baseline_seconds"]["resident"].as_f64());
    }
    assert_eq!(fits["bytes_to_device"], 0);
    assert!(lease["seconds"].is_f64() && alloc["seconds"].is_f64());
}

#[test]
fn a_failing_case_does_not_stop_the_others() {
    let output = Place::new().um(&format!("{QUICK} --only file-ring,fits --dir missing"));
    let table = String::from_utf8(output.stdout).unwrap();
    let row = |name| table.lines().find(|line| line.starts_with(name)).unwrap();
    assert!(row("file-ring").contains("FAILED: cannot write 2 MiB in missing"), "{table}");
    assert!(row("fits").contains("768 KiB"), "{table}");
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn bad_flags_are_refused_before_any_case() {
    let place = Place::new();
    place.refuses("bench --only everything", &["read-1.25"]);
    place.refuses("bench --budget 1000", &["whole MiB"]);
    place.refuses("bench --budget 1PiB", &["budget"]);
    place.refuses("bench --only beyond-card --size 1PiB", &["this machine"]);
    place.refuses("bench --policy best", &["lru"]);
}

#[test]
fn replay_takes_a_calibration_and_repeats_a_recorded_run() {
    let place = Place::new();
    place.write("link.json", place.json(&format!("{QUICK} --only fits")).to_string());
    let run = place.run("sweep --size 1MiB --budget 80% --write --record run.trace");
    let replay = place.json("replay run.trace --calibration link.json");
    assert_eq!(replay[0]["misses"], run["stats"]["faults"]);
    for count in ["evictions", "bytes_to_device", "bytes_to_host"] {
        assert_eq!(number(&replay[0][count]), number(&run["stats"][count]), "{count}");
    }
}

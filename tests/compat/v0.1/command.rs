//! A script written against release 0.1 of the command. It is frozen: every later release must pass
//! it as it is.

use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};

const SMALL: &str = "--backend sim --budget 64KiB --page-size 4KiB";

fn um(folder: &Path, line: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_um"));
    command.args(line.split_whitespace()).current_dir(folder).env_clear();
    command.env("CUDA_VISIBLE_DEVICES", "").output().unwrap()
}

#[track_caller]
fn report(folder: &Path, line: &str) -> Value {
    let output = um(folder, &format!("{line} --json"));
    assert!(output.status.success(), "{line}: {output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_all(object: &Value, fields: &str, has_type: fn(&Value) -> bool) {
    for field in fields.split(' ') {
        assert!(has_type(&object[field]), "{field} in {object}");
    }
}

#[test]
fn a_run_is_recorded_and_replayed() {
    let folder = tempfile::tempdir().unwrap();
    let sweep = "run sweep --size 128KiB --passes 2 --write --policy lru --prefetch none --depth 0";
    let run = report(folder.path(), &format!("{sweep} {SMALL} --seed 1 --record t.umtrace"));
    let words = 32768u64;
    assert_eq!(run["result"]["checksum"], words * (words - 1) + words);
    assert_eq!((&run["backend"], &run["policy"]), (&json!("sim"), &json!("lru")));
    assert_eq!((&run["budget_bytes"], &run["page_bytes"]), (&json!(65536), &json!(4096)));
    assert!(run["seconds"].is_f64() && run["pass_seconds"][1].is_f64());
    let counts = "faults evictions bytes_to_device bytes_to_host peak_resident_bytes";
    assert_all(&run["stats"], counts, Value::is_u64);

    let replay = report(folder.path(), "replay t.umtrace");
    assert_eq!(replay[0]["misses"], run["stats"]["faults"]);
}

#[test]
fn workloads_keep_their_results() {
    let folder = tempfile::tempdir().unwrap();
    let rows = [0u8, 10, 1, 12].map(|value| [1, 0, 0, 0, value]).concat();
    std::fs::write(folder.path().join("rows.bvecs"), rows).unwrap();
    let result = |line| report(folder.path(), &format!("run {line} {SMALL}"))["result"].take();

    let knn = result("knn --data rows.bvecs --queries rows.bvecs -k 2");
    assert_eq!(knn["neighbors"], json!([[0, 2], [1, 3], [2, 0], [3, 1]]));
    let kmeans = result("kmeans --data rows.bvecs -k 2 --iters 2");
    assert_eq!((&kmeans["counts"], &kmeans["inertia"]), (&json!([2, 2]), &json!(2.5)));
    // These follow from the formulas for generated data in docs/cli.md.
    assert_eq!(
        result("gather --size 128KiB --rows 100 --zipf 0 --access fault")["checksum"],
        212_592_384
    );
    assert_eq!(result("matmul --n 16 --seed 3")["checksum"], 237_804);
}

#[test]
fn replay_lists_each_capacity_within_each_policy() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("t.csv"), "at,n\n0,1\n4096,2\n8192,3\n0,4\n").unwrap();
    let trace = "t.csv --format csv --column at --addresses --page-size 4KiB";
    let line = format!("replay {trace} --policy lru,belady --capacity 2,100% --report r.html");
    let outcomes = report(folder.path(), &line);
    let outcomes = outcomes.as_array().unwrap();
    let row = |each: &Value| json!([each["policy"], each["capacity"], each["misses"]]);
    let expected = json!([["lru", 2, 4], ["lru", 3, 3], ["belady", 2, 3], ["belady", 3, 3]]);
    assert_eq!(Value::from_iter(outcomes.iter().map(row)), expected);
    assert_all(&outcomes[0], "requests evictions bytes_to_device bytes_to_host", Value::is_u64);
    assert!(outcomes[0]["modelled_seconds"].is_f64() && folder.path().join("r.html").exists());
}

#[test]
fn doctor_and_bench_describe_the_machine() {
    let folder = tempfile::tempdir().unwrap();
    let doctor = report(folder.path(), "doctor");
    assert_eq!(doctor["selected_backend"], "sim");
    let mut backends = doctor["backends"].as_array().unwrap().iter();
    let cuda = backends.find(|backend| backend["name"] == "cuda").unwrap();
    assert!(cuda["available"] == false && cuda["reason"].is_string());
    assert_eq!(report(folder.path(), "doctor --check sim")["passed"], true);

    let bench = report(folder.path(), "bench --backend sim --budget 1MiB --only fits --passes 1");
    assert_all(&bench["link"], "to_device to_host both_ways in_place device", Value::is_f64);
    assert_eq!(bench["cases"][0]["name"], "fits");
    assert_all(&bench["cases"][0], "seconds floor_seconds over_floor", Value::is_f64);
}

#[test]
fn the_exit_status_tells_bad_input_from_failure() {
    let folder = tempfile::tempdir().unwrap();
    for (line, status) in [
        ("run sweep --backend sim --budget 1 --json", 2),
        ("replay missing --json", 2),
        ("run sweep --backend cuda --json", 1),
    ] {
        let output = um(folder.path(), line);
        assert_eq!(output.status.code(), Some(status), "{line}");
        assert!(output.stdout.is_empty() && !output.stderr.is_empty(), "{line}");
    }
}

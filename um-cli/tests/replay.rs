//! `um replay` as scripts use it: flags, output and exit status.

use std::io::Write;
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};

const LOOP: &str = "1\n2\n3\n4\n1\n2\n3\n4\n";

fn replay(args: &[&str], stdin: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_um"));
    command
        .arg("replay")
        .args(args)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    // A refusal may come before the input is read.
    let _ = child.stdin.take().unwrap().write_all(stdin.as_bytes());
    child.wait_with_output().unwrap()
}

fn entries(output: Output) -> Vec<Value> {
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn json_has_an_entry_for_each_policy_and_within_it_each_capacity() {
    let args = [
        "-",
        "--policy",
        "LRU, Belady",
        "--capacity",
        "75%,4,8KiB",
        "--page-size",
        "4 kib",
        "--json",
    ];
    let entries = entries(replay(&args, LOOP));
    let counts: Value = entries
        .iter()
        .map(|entry| json!([entry["policy"], entry["capacity"], entry["misses"]]))
        .collect();
    let expected = json!([
        ["lru", 3, 8],
        ["lru", 4, 4],
        ["lru", 2, 8],
        ["belady", 3, 5],
        ["belady", 4, 4],
        ["belady", 2, 6]
    ]);
    assert_eq!(counts, expected);
    for (key, value) in
        [("requests", 8), ("evictions", 5), ("bytes_to_device", 8 * 4096), ("bytes_to_host", 0)]
    {
        assert_eq!(entries[0][key], value, "{key}");
    }
}

#[test]
fn people_get_a_table_and_the_reports_advice() {
    let folder = tempfile::tempdir().unwrap();
    let (trace, report) =
        (folder.path().join("my trace.TXT"), folder.path().join("my report.html"));
    std::fs::write(&trace, LOOP).unwrap();
    let [trace, report] = [&trace, &report].map(|path| path.to_str().unwrap());
    let output = replay(&[trace, "--policy", "lru,all", "--capacity", "3", "--report", report], "");
    let table = String::from_utf8(output.stdout).unwrap();
    assert!(table.starts_with("8 requests for 4 distinct pages of 2 MiB"), "{table}");
    assert!(
        table.contains("\nnvidia ")
            && table.contains("100.00%")
            && table.contains("\nChange the policy")
    );
    assert!(std::fs::read_to_string(report).unwrap().contains("my trace.TXT"));

    assert_eq!(replay(&[trace, "--report", trace], "").status.code(), Some(2));
    assert_eq!(std::fs::read_to_string(trace).unwrap(), LOOP);
}

#[test]
fn a_calibration_and_a_compute_rate_set_the_modelled_time() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let link = json!({"to_device": 1024, "to_host": 1, "both_ways": 1024, "in_place": 1, "device": 1,
        "copy_seconds": 0, "remap_seconds": 10, "launch_seconds": 0, "fault_seconds": 0});
    std::fs::write(&file, json!({"link": link}).to_string()).unwrap();
    let path = file.path().to_str().unwrap();
    let args = [
        "-",
        "--capacity=4",
        "--page-size=1KiB",
        "--calibration",
        path,
        "--compute-rate=2KiB/s",
        "--json",
    ];
    assert_eq!(entries(replay(&args, LOOP))[0]["modelled_seconds"], 4.0 * 11.0 + 8.0 * 0.5);
}

#[test]
fn times_are_shown_only_for_pages_that_a_card_has() {
    let table = |size| String::from_utf8(replay(&["-", "--page-size", size], LOOP).stdout).unwrap();
    assert!(table("2MiB").contains("remaps  ") && table("2MiB").contains(" modelled"));
    assert!(!table("1MiB").contains(" modelled") && table("1MiB").contains("No times are shown"));
    let json = replay(&["-", "--page-size=1MiB", "--json"], LOOP);
    assert!(String::from_utf8_lossy(&json.stderr).contains("no card's time"));
}

#[test]
fn a_warm_up_is_left_out_of_the_counts() {
    let entries = entries(replay(&["-", "--capacity=4", "--warm-up=3", "--json"], LOOP));
    assert_eq!(json!([entries[0]["requests"], entries[0]["misses"]]), json!([5, 1]));
}

#[test]
fn bad_input_exits_2_with_the_cause_and_prints_no_result() {
    for (args, stdin, cause) in [
        (&["-"][..], "1\n2\nthree\n", "standard input: line 3"),
        (&["-"], "", "empty"),
        (&["-"], "1,2\n3,4\n", "--column"),
        (&["no-such-trace"], "", "no-such-trace"),
        (&["."], "", "folder"),
        (&["-", "--policy", "best"], LOOP, "choose from auto"),
        (&["-", "--capacity", "0"], LOOP, "holds no page"),
        (&["-", "--capacity", "lots"], LOOP, "not a capacity"),
        (&["-", "--warm-up", "100%"], LOOP, "not a warm-up"),
        (&["-", "--format", "xml"], LOOP, "oracleGeneral"),
        (&["-", "--compute-rate", "nan"], LOOP, "compute rate"),
        (&["-", "--calibration", "no-such-file"], LOOP, "no-such-file"),
    ] {
        let output = replay(args, stdin);
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0), "{args:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}

#[test]
fn tables_that_outgrow_an_address_limit_give_an_error_that_names_it() {
    let script = "ulimit -v 200000; seq 100000000 | \"$0\" replay - --policy lru --capacity 9";
    let mut shell = std::process::Command::new("sh");
    let output = shell.args(["-c", script, env!("CARGO_BIN_EXE_um")]).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(2) && message.contains("`ulimit -v` allows"), "{message}");
}

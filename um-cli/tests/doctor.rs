//! `um doctor` as a user runs it, over the stand-in driver and a mock of NVML.

use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};

fn doctor(args: &[&str], settings: &str, variables: &[(&str, &str)]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_um"))
        .arg("doctor")
        .args(args)
        .env_clear()
        .env("LD_LIBRARY_PATH", um_standin::library_dir())
        .env("UM_STANDIN", format!("memory=8MiB,{settings}"))
        .envs(variables.iter().copied())
        .output()
        .unwrap()
}

fn report(settings: &str, variables: &[(&str, &str)]) -> Value {
    let output = doctor(&["--json"], settings, variables);
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn available(report: &Value) -> Vec<&str> {
    let backends = report["backends"].as_array().unwrap().iter();
    backends
        .filter(|entry| entry["available"] == true)
        .map(|entry| entry["name"].as_str().unwrap())
        .collect()
}

#[track_caller]
fn assert_mentions(value: impl ToString, phrases: &[&str]) {
    let text = value.to_string();
    assert!(phrases.iter().all(|phrase| text.contains(phrase)), "{phrases:?} in {text}");
}

fn with_nvml(folder: &Path) -> String {
    std::fs::write(folder.join("nvml.c"), include_str!("nvml.c")).unwrap();
    let args = ["-shared", "-fPIC", "-o", "libnvidia-ml.so.1", "nvml.c"];
    assert!(Command::new("cc").args(args).current_dir(folder).status().unwrap().success());
    format!("{}:{}", um_standin::library_dir().display(), folder.display())
}

#[test]
fn it_describes_each_device_and_advises() {
    let folder = tempfile::tempdir().unwrap();
    let path = with_nvml(folder.path());
    let variables = [("LD_LIBRARY_PATH", path.as_str())];
    let report = report("mps=1,pageable=1", &variables);
    assert_eq!(report["selected_backend"], "cuda");
    assert_eq!(available(&report), ["cuda", "cuda-managed", "sim"]);
    let (driver, devices) = (&report["driver"], &report["devices"]);
    assert_eq!([&driver["version"], &driver["cuda_version"]], ["580.1", "13.0"]);
    assert!(driver["init_seconds"].is_f64() && devices[0]["context_seconds"].is_f64());
    for (field, value) in [
        ("total_bytes", json!(8 << 20)),
        ("peers", json!([1])),
        ("mps", json!(true)),
        ("mig", json!(true)),
        ("persistence_mode", json!(false)),
        ("power_state", json!(2)),
        ("pcie", json!({"generation": 4, "width": 8, "max_generation": 5, "max_width": 16})),
    ] {
        assert_eq!(devices[0][field], value, "{field}");
    }
    assert_eq!(devices[0]["capabilities"]["pageable_memory_access"], true);
    assert_eq!(devices[1]["persistence_mode"], Value::Null);
    assert_mentions(&report["advice"], &["nvidia-persistenced", "8 of its 16", "MIG", "MPS"]);

    let text = String::from_utf8(doctor(&[], "", &variables).stdout).unwrap();
    assert_mentions(text, &["Back end: cuda", "um stand-in GPU 1", "P2, 75 of 700 W"]);
}

#[test]
fn without_a_usable_gpu_it_says_why_and_succeeds() {
    for (settings, why) in
        [("devices=0", "NO_DEVICE"), ("version=11080", "11.8"), ("fail=cuInit:1+:803", "MISMATCH")]
    {
        let report = report(settings, &[]);
        assert_eq!(report["selected_backend"], "sim");
        assert_eq!(available(&report), ["sim"]);
        assert_mentions(&report["selected_because"], &[why]);
        assert_mentions(&report["advice"], &["535"]);
    }
    let busy = report("fail=cuDevicePrimaryCtxRetain:1+:46", &[]);
    assert_mentions(&busy["devices"][1]["error"], &["UNAVAILABLE"]);

    let lacking = um_standin::library_dir_without(&["cuDeviceGetName"]);
    let report = report("", &[("LD_LIBRARY_PATH", lacking.to_str().unwrap())]);
    assert_mentions(&report["driver"]["error"], &["cuDeviceGetName"]);
}

#[test]
fn it_points_to_managed_memory_only_where_that_is_allowed() {
    let allowed = report("vmm=0,concurrent=0", &[]);
    assert_eq!(allowed["selected_backend"], "sim");
    assert_mentions(&allowed["advice"], &["UM_BACKEND=cuda-managed", "must fit on the card"]);

    let forbidden = report("vmm=0", &[("UM_NO_MANAGED", "1")]);
    assert_eq!(available(&forbidden), ["sim"]);
    assert_mentions(&forbidden["backends"][1]["reason"], &["UM_NO_MANAGED"]);
}

#[test]
fn it_reports_the_variables_and_spares_a_recording() {
    let recording = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&recording, "kept").unwrap();
    let named =
        report("", &[("UM_BACKEND", "sim"), ("UM_RECORD", recording.path().to_str().unwrap())]);
    assert_eq!(
        [&named["selected_backend"], &named["selected_because"]],
        ["sim", "UM_BACKEND names it"]
    );
    assert_eq!(std::fs::read(&recording).unwrap(), b"kept");

    let mistaken = report("", &[("UM_BUDGET", "plenty")]);
    assert_eq!(mistaken["selected_backend"], Value::Null);
    assert_eq!(available(&mistaken).len(), 3);
    assert_mentions(&mistaken["advice"], &["UM_BUDGET"]);
}

#[test]
fn a_check_exits_by_its_outcome() {
    let passed = doctor(&["--check", "SIM", "--json"], "", &[]);
    assert!(passed.status.success(), "{passed:?}");
    let checked: Value = serde_json::from_slice(&passed.stdout).unwrap();
    assert!(checked["checks"].as_array().unwrap().iter().all(|check| check["outcome"] == "passed"));

    let refused = doctor(&["--check", "cuda-managed"], "", &[("UM_NO_MANAGED", "1")]);
    assert_eq!(refused.status.code(), Some(1));
    assert_mentions(String::from_utf8(refused.stderr).unwrap(), &["UM_NO_MANAGED"]);
    assert_eq!(doctor(&["--check", "metal"], "", &[]).status.code(), Some(2));
}

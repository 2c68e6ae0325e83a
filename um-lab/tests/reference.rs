//! Miss counts against libCacheSim's, and real files of each foreign format.
//!
//! The traces are not part of the project. They are looked for in `../shared/traces` beside the
//! repository, and without them these tests are reported as ignored.

use std::path::{Path, PathBuf};

use libtest_mimic::{Arguments, Failed, Trial};
use um_lab::{Capacity, Outcome, Replay, Trace};

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/traces")
}

fn replay(file: &str, policy: &str, capacity: u64) -> Result<Outcome, Failed> {
    let replay = Replay::new().policy(policy).capacity(Capacity::Pages(capacity));
    Ok(replay.run(Trace::open(folder().join(file))?)?.outcomes.remove(0))
}

/// Each trace is read once, for all of its rows.
fn miss_counts() -> Result<(), Failed> {
    const POLICIES: [&str; 8] = ["fifo", "lru", "clock", "sieve", "lfu", "arc", "s3fifo", "belady"];
    let table = std::fs::read_to_string(folder().join("expected.tsv"))?;
    let rows: Vec<Vec<&str>> =
        table.lines().skip(1).map(|line| line.split('\t').collect()).collect();
    let mut checked = 0;
    for rows in rows.chunk_by(|a, b| a[0] == b[0]) {
        let mut replay = POLICIES.into_iter().fold(Replay::new(), Replay::policy);
        for row in rows.iter().filter(|row| row[2] == "lru") {
            replay = replay.capacity(row[1].parse()?);
        }
        let trace = Trace::open(folder().join(format!("{}.txt.gz", rows[0][0])))?;
        for outcome in replay.run(trace)?.outcomes {
            let case = |row: &&Vec<&str>| {
                row[1] == outcome.capacity.to_string() && row[2] == outcome.policy
            };
            let row = rows.iter().find(case).ok_or("a case has no reference")?;
            let (requests, misses): (u64, u64) = (row[3].parse()?, row[4].parse()?);
            // Implementations of S3-FIFO differ in small things.
            let tolerance = if outcome.policy == "s3fifo" { misses * 3 / 100 } else { 0 };
            assert_eq!(outcome.requests, requests, "{row:?}");
            assert!(outcome.misses.abs_diff(misses) <= tolerance, "{row:?}: {}", outcome.misses);
            checked += 1;
        }
    }
    assert_eq!(checked, 37 * POLICIES.len());
    Ok(())
}

fn other_formats() -> Result<(), Failed> {
    for (file, text) in [
        ("formats/lirs_cpp.oracleGeneral.bin", "lirs_cpp.txt.gz"),
        ("formats/lirs_cs.trc", "lirs_cs.txt.gz"),
    ] {
        assert_eq!(replay(file, "belady", 122)?, replay(text, "belady", 122)?);
    }
    let faults = replay("formats/uvm_eval_abc_1.klog", "lru", 10)?;
    assert_eq!((faults.requests, faults.misses, faults.page_bytes), (96, 96, 4096));
    Ok(())
}

fn main() {
    let absent = !folder().is_dir();
    let trials = vec![
        Trial::test("miss_counts_match_libcachesim", miss_counts).with_ignored_flag(absent),
        Trial::test("real_files_of_other_formats_are_read", other_formats)
            .with_ignored_flag(absent),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

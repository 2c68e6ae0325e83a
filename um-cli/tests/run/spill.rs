//! `--host-limit` and `--spill-dir`, on a real folder.

use std::process::{Command, Stdio};

use super::{Place, number};

const SWEEP: &str = "sweep --write --size 16MiB --budget 2MiB --page-size 128KiB --host-limit 2MiB";

fn sweep_in(place: &Place, passes: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_um"));
    command.arg("run").args(SWEEP.split(' ')).args(["--backend", "sim", "--passes", passes]);
    command.env("UM_SPILL_DIR", place.0.path()).stdout(Stdio::null());
    command
}

#[test]
fn a_sweep_spills_what_the_limits_do_not_hold() {
    let place = Place::new();
    let report = place.run(&format!("{SWEEP} --passes 2 --spill-dir . --record run"));
    assert!(number(&report["stats"]["bytes_from_disk"]) >= 24 << 20, "{report}");
    assert!(report["waits"]["host_seconds"].as_f64().unwrap() > 0.0);
    let replayed = place.json("replay run");
    assert_eq!(replayed[0]["bytes_to_device"], report["stats"]["bytes_to_device"]);
    // Under other settings there is no limit, and every request is still made once.
    let other = place.json("replay run --policy lru");
    assert_eq!(other[0]["requests"], report["stats"]["requests"]);

    place.refuses(&format!("run {SWEEP}"), &["16 MiB", "2 MiB", "--spill-dir"]);
    place.refuses(&format!("run {SWEEP} --spill-dir absent"), &["absent", "No such file"]);
}

#[test]
fn a_killed_run_leaves_no_file() {
    let place = Place::new();
    let mut child = sweep_in(&place, "100000").spawn().unwrap();
    let has_spilled = || {
        let files = std::fs::read_dir(format!("/proc/{}/fd", child.id())).unwrap().flatten();
        let mut inside =
            files.filter(|fd| fd.path().read_link().is_ok_and(|to| to.starts_with(&place.0)));
        inside.any(|fd| fd.path().metadata().is_ok_and(|file| file.len() > 0))
    };
    let mut spilled = false;
    for _ in 0..6000 {
        spilled = has_spilled();
        if spilled {
            break;
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(spilled);
    assert_eq!(std::fs::read_dir(&place.0).unwrap().count(), 0);
}

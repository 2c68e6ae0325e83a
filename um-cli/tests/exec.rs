//! `um exec` on the stand-in driver, with the C programs of `tests/exec/driver` and
//! `tests/exec/torture`.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use serde_json::Value;

const STOPPED: i32 = 125;
const RESET: &str = "reset_and_go_on";
const STRAYS: [&str; 2] = ["stray_first", "stray_later"];

fn programs() -> PathBuf {
    um_standin::compile_c(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/exec/driver"), &[])
}

/// `um exec FLAGS --`, on a stand-in with these settings.
fn exec(settings: &str, flags: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_um"));
    command.env("LD_LIBRARY_PATH", um_standin::library_dir()).env("UM_STANDIN", settings);
    command.env("TMPDIR", env!("CARGO_TARGET_TMPDIR")).env_remove("UM_NO_MANAGED");
    command.arg("exec").args(flags).arg("--");
    command
}

struct Ran {
    status: Option<i32>,
    out: String,
    err: String,
}

impl Ran {
    fn of(command: &mut Command) -> Self {
        let Output { status, stdout, stderr } = command.output().unwrap();
        let [out, err] = [stdout, stderr].map(|text| String::from_utf8(text).unwrap());
        Self { status: status.code(), out, err }
    }

    #[track_caller]
    fn ended(self, status: i32, mentions: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "{}{}", self.out, self.err);
        mentions.iter().for_each(|text| assert!(self.err.contains(text), "{text}: {}", self.err));
        self
    }
}

/// Runs programs under a budget that each of them exceeds.
fn paged(settings: &str, flags: &[&str], arguments: &[&str]) -> Ran {
    Ran::of(
        exec(settings, &[&["--budget", "4MiB"], flags].concat()).arg(programs()).args(arguments),
    )
}

fn stats(path: &Path) -> Value {
    serde_json::from_str::<Value>(&std::fs::read_to_string(path).unwrap()).unwrap()["stats"].take()
}

fn all_pass(settings: &str, flags: &[&str], way: &str, strays: bool) -> Value {
    let listed = Ran::of(Command::new(programs()).arg("--list")).out;
    // A reset ends the statistics.
    let wanted = |name: &&str| *name != RESET && (strays || !STRAYS.contains(name));
    let names: Vec<_> = listed.lines().filter(wanted).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    let flags = [flags, &["--stats", file.path().to_str().unwrap()]].concat();
    let ran = paged(settings, &flags, &[&["--by", way], &names[..]].concat()).ended(0, &["peak"]);
    assert_eq!(ran.out.matches(": ok\n").count(), names.len(), "{}", ran.out);
    stats(file.path())
}

fn assert_paged(stats: &Value) {
    assert!(stats["evictions"].as_u64().unwrap() > 1000, "{stats}");
    assert!(stats["peak_resident_bytes"].as_u64().unwrap() <= 4 << 20, "{stats}");
}

#[test]
fn every_program_is_right_when_each_launch_is_vetted() {
    assert_paged(&all_pass("", &["--check"], "name", false));
}

#[test]
fn every_program_is_right_with_per_thread_streams_and_a_random_schedule() {
    assert_paged(&all_pass("seed=1", &[], "lookup-per-thread", false));
}

#[test]
fn every_program_is_right_under_another_policy() {
    assert_paged(&all_pass("seed=2", &["--policy", "lru"], "lookup", false));
}

#[test]
fn every_program_is_right_on_managed_memory_strays_too() {
    all_pass("", &["--backend", "cuda-managed"], "name-per-thread", true);
}

/// The torture program with this seed, which is the schedule's too, and sizes for 64 pages of 8 KiB.
fn tortured(seed: u64, settings: &str, flags: &[&str], arguments: &[&str]) -> Ran {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/exec/torture");
    let schedule = if seed % 4 == 1 { "none".into() } else { seed.to_string() };
    let settings = format!("granularity=8KiB,packing=1,seed={schedule},{settings}");
    let mut command = exec(&settings, flags);
    command.arg(um_standin::compile_c(folder, &[]));
    Ran::of(command.args(["--budget-kib", "512", "--seed", &seed.to_string()]).args(arguments))
}

#[test]
fn random_use_loses_no_byte() {
    const ROUND_OPERATIONS: u64 = 1000;
    const FLAGS: [&str; 7] = [
        "--budget 512KiB --pack on",
        "--budget 512KiB --pack off",
        // It fits, so the shim alone orders the reuse of memory.
        "--budget 3MiB",
        "--budget 512KiB --pack on --host-limit 768KiB",
        "--budget 512KiB --pack on --policy lru",
        "--budget 512KiB --pack off --host-limit 512KiB",
        "--budget 1MiB --pack on",
    ];
    let variable = |name| Some(std::env::var(name).ok()?.replace('_', "").parse::<u64>().unwrap());
    let first = variable("UM_TORTURE_SEED").unwrap_or(1);
    let rounds = variable("UM_TORTURE_OPERATIONS").map_or(3, |all| all.div_ceil(ROUND_OPERATIONS));
    let (file, operations) =
        (tempfile::NamedTempFile::new().unwrap(), ROUND_OPERATIONS.to_string());
    for seed in first..first + rounds {
        let mut flags = Vec::from_iter(FLAGS[(seed as usize + 6) % FLAGS.len()].split(' '));
        flags.extend(["--stats", file.path().to_str().unwrap()]);
        let threads = if seed.is_multiple_of(3) { "2" } else { "1" };
        let ran = tortured(seed, "", &flags, &["--operations", &operations, "--threads", threads]);
        assert_eq!(ran.status, Some(0), "UM_TORTURE_SEED={seed}: {}{}", ran.out, ran.err);
        let stats = stats(file.path());
        assert!(seed != 1 || stats["evictions"] != 0 && stats["unpacks"] != 0, "{stats}");
    }
}

/// The program makes a failed call again. It must end with every word right, unless um stops it.
#[test]
fn each_driver_call_fails_in_turn() {
    let run = |settings: &str| {
        tortured(
            2,
            settings,
            &["--budget", "512KiB", "--pack", "on"],
            &["--operations", "100", "--retry"],
        )
    };
    let mut counts = BTreeMap::<String, usize>::new();
    for line in run("trace=1").ended(0, &[]).err.lines() {
        let call = line.strip_prefix("stand-in driver: ").and_then(|call| call.split_once('['));
        call.into_iter().for_each(|(name, _)| *counts.entry(name.into()).or_default() += 1);
    }
    let (every, mut wrong, mut recovered) =
        (std::env::var_os("UM_INJECT_ALL").is_some(), vec![], 0);
    // Those that are called only a few times are those of the start.
    for (function, count) in counts.into_iter().filter(|(_, count)| every || *count > 20) {
        let stride = if every { 1 } else { count };
        for nth in (stride.div_ceil(2)..=count).step_by(stride) {
            let ran = run(&format!("fail={function}:{nth}:999"));
            match ran.status {
                Some(0) => recovered += 1,
                Some(STOPPED) if !ran.err.contains("violation") => {}
                // The command itself asks this, and then does not start the program.
                Some(1) if function == "cuDriverGetVersion" && ran.out.is_empty() => {}
                status => wrong.push(format!("call {nth} of {function}: {status:?} {}", ran.out)),
            }
        }
    }
    assert!(wrong.is_empty() && recovered > 0, "{wrong:#?}");
}

#[test]
fn a_failed_query_hides_no_argument_of_a_kernel() {
    paged("fail=cuFuncGetParamInfo:1:999", &[], &["plain"]).ended(0, &[]);
}

#[test]
fn nothing_moves_while_it_fits_and_reuse_is_still_ordered() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for seed in ["none", "3"] {
        let flags = ["--budget", "64MiB", "--stats", file.path().to_str().unwrap()];
        let names = ["unordered_reuse", "stream_ordered", "threads", "stray_first"];
        Ran::of(exec(&format!("seed={seed}"), &flags).arg(programs()).args(names)).ended(0, &[]);
        let stats = stats(file.path());
        assert_eq!((&stats["bytes_to_host"], &stats["evictions"]), (&0.into(), &0.into()));
    }
}

#[test]
fn a_stray_access_stops_the_program_and_the_flag_that_it_names_cures_it() {
    let message = ["the kernel follow_disguised touched", "add --touches-all follow_disguised"];
    assert_eq!(paged("", &[], &["stray_first"]).ended(STOPPED, &message).out, "");
    assert_eq!(paged("", &["--check"], &["stray_later"]).ended(STOPPED, &message).out, "");
    paged("", &["--check", "--touches-all", "disguised"], &STRAYS).ended(0, &[]);
}

#[test]
fn paging_starts_anew_after_a_reset() {
    for backend in ["cuda", "cuda-managed"] {
        paged("", &["--backend", backend], &[RESET]).ended(0, &["peak"]);
    }
}

#[test]
fn the_summary_says_what_to_change() {
    let advice = ["fill ran partly from host memory", "raise --budget above 10 MiB", "cuMemMap"];
    paged("", &[], &["past_the_budget", "own_mappings"]).ended(0, &advice);
}

#[test]
fn past_the_host_limit_the_program_is_out_of_memory() {
    let ran = paged("", &["--host-limit", "1MiB"], &["plain"]).ended(1, &["--host-limit 1 MiB"]);
    assert!(ran.out.contains("cuMemAlloc") && ran.out.contains("gave 2"), "{}", ran.out);
}

#[test]
fn each_process_has_files_of_its_own_and_a_recording_replays_with_its_counts() {
    let folder = tempfile::tempdir().unwrap();
    let flags = ["--budget", "4MiB", "--stats", "stats.json", "--record", "run.umtrace"];
    let script = ["sh", "-c", r#"cd / && "$0" plain && "$0" streams"#];
    let mut command = exec("", &flags);
    Ran::of(command.current_dir(&folder).args(script).arg(programs())).ended(0, &["um exec ["]);

    let names = std::fs::read_dir(&folder).unwrap().map(|file| file.unwrap().file_name());
    let names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    let endings: Vec<_> = names.iter().filter_map(|name| name.strip_prefix("stats.json")).collect();
    assert!(names.len() == 4 && endings.len() == 2 && endings.contains(&""), "{names:?}");
    for ending in endings {
        let mut replay = Command::new(env!("CARGO_BIN_EXE_um"));
        replay.current_dir(&folder).args(["replay", &format!("run.umtrace{ending}"), "--json"]);
        let replayed: Value =
            serde_json::from_str(&Ran::of(&mut replay).ended(0, &[]).out).unwrap();
        let live = stats(&folder.path().join(format!("stats.json{ending}")));
        assert!(live["bytes_to_host"].as_u64().unwrap() > 0);
        for field in ["evictions", "bytes_to_device", "bytes_to_host"] {
            assert_eq!(replayed[0][field], live[field], "{field} in {replayed}");
        }
    }
}

#[test]
fn arguments_streams_statuses_and_signals_pass_through_with_or_without_a_driver() {
    for has_driver in [true, false] {
        let shell = |script: &str| {
            let mut command = exec("", &[]);
            if !has_driver {
                command.env_remove("LD_LIBRARY_PATH");
            }
            command.args(["sh", "-c", script, "--help", "a b", ""]);
            command
        };
        let input =
            std::fs::File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")).unwrap();
        let mut echo = shell(r#"head -n 1; printf '[%s]' "$0" "$@"; echo said >&2; exit 7"#);
        let ran = Ran::of(echo.stdin(Stdio::from(input))).ended(7, &["said"]);
        assert_eq!(ran.out, "[package]\n[--help][a b][]");
        assert_eq!(shell("kill -TERM $$").output().unwrap().status.signal(), Some(15));
        assert_eq!(shell("kill -PIPE $$").output().unwrap().status.signal(), Some(13));
    }
}

#[test]
fn allocators_are_chosen_unless_the_user_has_chosen() {
    let shown = |set: &[(&str, &str)]| {
        let script = "echo $PYTORCH_CUDA_ALLOC_CONF/$XLA_PYTHON_CLIENT_ALLOCATOR";
        Ran::of(exec("", &[]).envs(set.iter().copied()).args(["sh", "-c", script]))
            .ended(0, &[])
            .out
    };
    assert_eq!(shown(&[]), "backend:cudaMallocAsync/cuda_async\n");
    let own = [("PYTORCH_ALLOC_CONF", "backend:native"), ("XLA_PYTHON_CLIENT_ALLOCATOR", "bfc")];
    assert_eq!(shown(&own), "/bfc\n");
}

#[test]
fn a_program_that_cannot_be_paged_is_told_why() {
    Ran::of(exec("", &[]).arg("no such program")).ended(127, &["cannot run \"no such program\""]);
    Ran::of(exec("", &[]).arg("/")).ended(126, &["cannot run"]);
    Ran::of(exec("version=12020", &[]).arg("true")).ended(1, &["CUDA 12.2", "needs 12.4"]);
    Ran::of(exec("", &["--policy", "lur"]).arg("true")).ended(2, &["lur"]);
    Ran::of(exec("", &["--stats", "/no/folder/s"]).arg("true")).ended(2, &["/no/folder/s"]);
    Ran::of(exec("", &["--budget", "1KiB"]).arg(programs()).arg("plain"))
        .ended(STOPPED, &["too small"]);
    let mut managed = exec("", &["--backend", "cuda-managed"]);
    Ran::of(managed.env("UM_NO_MANAGED", "1").arg("true")).ended(2, &["UM_NO_MANAGED"]);
}

#[test]
fn an_output_never_replaces_a_file_that_the_program_is_given() {
    let script = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&script, "true").unwrap();
    let path = script.path().to_str().unwrap();
    Ran::of(exec("", &["--record", path]).args(["sh", path])).ended(2, &["name another file"]);
    assert_eq!(std::fs::read_to_string(path).unwrap(), "true");
}

#[test]
fn a_recording_that_is_being_written_is_left_to_its_writer() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let writer = um::Builder::new().backend(um::Backend::Sim).record(&path).build().unwrap();
    paged("", &["--record", path.to_str().unwrap()], &["plain"]).ended(0, &[]);
    drop(writer.alloc::<u8>(1).unwrap().lease(.., &writer.stream().unwrap()).unwrap());
    writer.finish_recording().unwrap();
    let mut names: Vec<_> = folder.path().read_dir().unwrap().map(|f| f.unwrap().path()).collect();
    names.sort();
    let moved = names.iter().map(|name| {
        let mut replay = Command::new(env!("CARGO_BIN_EXE_um"));
        let ran = Ran::of(replay.arg("replay").arg(name).arg("--json")).ended(0, &[]);
        serde_json::from_str::<Value>(&ran.out).unwrap()[0]["bytes_to_host"].as_u64().unwrap() > 0
    });
    assert_eq!(moved.collect::<Vec<_>>(), [false, true]);
}

#[test]
fn statistics_on_a_standard_stream_are_added_to_what_it_holds() {
    let log = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&log, "earlier\n").unwrap();
    let appending = std::fs::File::options().append(true).open(&log).unwrap();
    let mut command = exec("", &["--stats", "/dev/stdout"]);
    Ran::of(command.arg(programs()).arg("plain").stdout(appending)).ended(0, &[]);
    let text = std::fs::read_to_string(&log).unwrap();
    assert!(text.starts_with("earlier\nplain: ok\n{") && text.contains("\"stats\""), "{text}");
}

#[test]
fn a_program_that_loads_the_driver_by_its_path_is_reported() {
    let driver = um_standin::library_dir().join("libcuda.so.1");
    Ran::of(exec("", &[]).arg(programs()).arg("plain").env("DRIVER", driver))
        .ended(0, &["bypassed um"]);
    assert_eq!(Ran::of(exec("", &[]).arg("true")).ended(0, &[]).err, "");
}

//! A script that uses what release 0.2 added to the command. It is frozen: every later release must
//! pass it as it is.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

const SMALL: &str = "--backend sim --budget 1MiB --page-size 64KiB";

fn um(folder: &Path, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_um"));
    command.args(line.split_whitespace()).current_dir(folder).env_clear();
    command.env("CUDA_VISIBLE_DEVICES", "");
    command
}

#[track_caller]
fn report(folder: &Path, line: &str) -> Value {
    let output = um(folder, &format!("{line} --json")).output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_has_counts_and_waits(run: &Value) {
    let counts = "bytes_to_disk bytes_from_disk packs unpacks bytes_saved_on_link \
                  bytes_saved_on_device bytes_saved_on_host";
    assert!(counts.split(' ').all(|field| run["stats"][field].is_u64()), "{run}");
    assert!(run["waits"]["host_seconds"].is_f64() && run["waits"]["device_seconds"].is_f64());
}

#[test]
fn spilling_packing_and_access_change_no_result() {
    let folder = tempfile::tempdir().unwrap();
    let sweep = |flags: &str| {
        let line = format!("run sweep --size 4MiB --passes 2 --write {SMALL} {flags}");
        let (mut run, words) = (report(folder.path(), &line), 1u64 << 20);
        assert_eq!(run["result"]["checksum"], words * (words - 1) + words, "{flags}");
        assert_has_counts_and_waits(&run);
        run["stats"].take()
    };
    let spilled = sweep("--pack off --host-limit 1MiB --spill-dir .");
    assert!(spilled["bytes_to_disk"] != 0 && spilled["bytes_from_disk"] != 0);
    assert!(spilled["packs"] == 0 && sweep("--pack on")["packs"] != 0);
    assert_eq!(sweep("--pack auto --access in-place")["bytes_to_device"], 0);
}

#[test]
fn the_new_workloads_keep_their_results() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("edges"), "1 2\n2 3\n2 4\n5 1\n").unwrap();
    let result = |line| report(folder.path(), &format!("run {line} {SMALL}"))["result"].take();

    let bfs = result("bfs --data edges --source 1,3");
    assert_eq!((&bfs["vertices"], &bfs["edges"]), (&json!(5), &json!(4)));
    let search = |found: &Value| json!([found["source"], found["reached"], found["levels"]]);
    let searches = Value::from_iter(bfs["searches"].as_array().unwrap().iter().map(search));
    assert_eq!(searches, json!([[1, 4, [1, 1, 2]], [3, 1, [1]]]));
    let both_ways = result("bfs --data edges --undirected --source 3 --chunk 64KiB");
    assert_eq!(search(&both_ways["searches"][0]), json!([3, 5, [1, 1, 2, 1]]));

    // These follow from the formulas for generated data in docs/cli.md.
    let generated = result("bfs --size 128KiB --searches 2 --seed 1");
    assert!(generated["edges"] == 32768 && generated["searches"].as_array().unwrap().len() == 2);
    assert_eq!(result("stencil --size 16KiB --iters 2 --seed 3")["checksum"], 4_326_095_955_516u64);
    let gather = result("gather --size 128KiB --rows 100 --zipf 0 --batch 30 --copy");
    assert_eq!(gather["checksum"], 212_592_384);
}

#[test]
fn cosine_results_are_saved() {
    let folder = tempfile::tempdir().unwrap();
    let rows = [[1u8, 0], [0, 1], [90, 0], [0, 80]].map(|[x, y]| [2, 0, 0, 0, x, y]).concat();
    std::fs::write(folder.path().join("rows.bvecs"), rows).unwrap();
    let result = |line| {
        let line = format!("run {line} --data rows.bvecs -k 2 --metric cosine {SMALL}");
        report(folder.path(), &line)["result"].take()
    };
    let knn = result("knn --queries rows.bvecs --output near.npy");
    assert_eq!(knn["neighbors"], json!([[0, 2], [1, 3], [0, 2], [1, 3]]));
    let saved = std::fs::read(folder.path().join("near.npy")).unwrap();
    let neighbors = [0i64, 2, 1, 3, 0, 2, 1, 3].map(i64::to_le_bytes).concat();
    assert!(saved.starts_with(b"\x93NUMPY") && saved.ends_with(&neighbors));

    assert_eq!(result("kmeans --iters 2 --output clusters.npz")["counts"], json!([2, 2]));
    assert!(std::fs::read(folder.path().join("clusters.npz")).unwrap().starts_with(b"PK"));
}

#[test]
fn tables_are_read_as_their_flags_say() {
    let folder = tempfile::tempdir().unwrap();
    let cases = [
        ("layer,expert\n1,5\n2,5\n1,5\n", "--column layer,expert --keys ids", [3, 2]),
        ("name\nab\ncd\nab\n", "--column name --keys text", [3, 2]),
        ("at\n1000\n1800\n2000\n", "--column at --keys addresses --base 16", [3, 2]),
        ("at,n\n0,16\n8,1\n", "--column at --unit 512 --size n --size-unit 512", [3, 2]),
        ("at,n,m\n1,2,3\n", "--column at --count n --repeat m", [6, 2]),
        ("at,o\n1,a\n2,b\n1,c\n1,a\n", "--column at --op o --ops a=read,b=skip,c=delete", [2, 2]),
        ("1|7\n2|7\n1|8\n", "--header 0 --separator | --column 1 --ignore 2", [3, 2]),
        ("1\n2\n1\n3\n", "--warm-up 2", [2, 1]),
        ("1\n2\n1\n3\n", "--warm-up 50% --pack-ratio 1", [2, 1]),
    ];
    for (text, flags, counts) in cases {
        std::fs::write(folder.path().join("t"), text).unwrap();
        let line = format!("replay t --policy lru --capacity 8 --page-size 4KiB {flags}");
        let outcome = report(folder.path(), &line)[0].take();
        assert_eq!(json!([outcome["requests"], outcome["misses"]]), json!(counts), "{flags}");
        assert!(outcome["remaps"].is_u64());
    }
}

#[test]
fn bench_compares_packed_pages_with_plain_ones() {
    let folder = tempfile::tempdir().unwrap();
    let line = "bench --backend sim --budget 1MiB --only bf16-fits --pack auto --passes 1";
    let case = report(folder.path(), line)["cases"][0].take();
    assert!(case["name"] == "bf16-fits" && case["baseline_seconds"]["unpacked"].is_f64(), "{case}");
}

#[test]
fn exec_pages_an_unchanged_program() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("job.c"), include_str!("job.c")).unwrap();
    let built = Command::new("cc").args(["job.c", "-ojob", "-ldl"]).current_dir(&folder).status();
    assert!(built.unwrap().success());
    let flags = "--budget 16MiB --host-limit 64MiB --backend cuda --policy lru --pack off --check \
                 --touches-all nothing --record job.umtrace --stats stats.json";
    let mut exec = um(folder.path(), &format!("exec {flags} -- ./job"));
    exec.env_remove("CUDA_VISIBLE_DEVICES").env("LD_LIBRARY_PATH", um_standin::library_dir());
    let output = exec.env("TMPDIR", folder.path()).output().unwrap();
    assert_eq!((output.status.code(), &*output.stdout), (Some(7), &b"right\n"[..]), "{output:?}");

    let run = std::fs::read(folder.path().join("stats.json")).unwrap();
    let run: Value = serde_json::from_slice(&run).unwrap();
    assert_has_counts_and_waits(&run);
    assert!(run["budget_bytes"] == 16 << 20 && run["page_bytes"].is_u64(), "{run}");
    assert!(run["data_bytes"].as_u64() >= Some(32 << 20) && run["stats"]["evictions"] != 0);
    let replay = report(folder.path(), "replay job.umtrace");
    assert_eq!(replay[0]["bytes_to_host"], run["stats"]["bytes_to_host"]);

    let missing = um(folder.path(), "exec -- ./missing").env("TMPDIR", folder.path()).output();
    assert_eq!(missing.unwrap().status.code(), Some(127));
}

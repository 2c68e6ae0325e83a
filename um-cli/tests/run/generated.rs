//! The workloads over generated data, against the formulas of `docs/cli.md`.

use crate::reference::{assert_kmeans, r, table};
use crate::{Place, TIGHT, number};

/// Settings that must not change a result.
pub fn settings() -> [String; 4] {
    [
        TIGHT.into(),
        format!("{TIGHT} --access fault"),
        format!("{TIGHT} --policy LRU --prefetch none --depth 0 --chunk 5000"),
        "--budget 4MiB".into(),
    ]
}

fn assert_checksum(workload: &str, expected: u64) {
    for settings in settings() {
        let report = Place::new().run(&format!("{workload} {settings}"));
        assert_eq!(report["result"]["checksum"], expected, "{workload} {settings}");
    }
}

#[test]
fn sweep_sums_every_word_of_every_pass() {
    let pass = |added: u64| (0..75_000).map(|word| word + added).sum::<u64>();
    assert_checksum("sweep --size 300003 --passes 3", 3 * pass(0));
    assert_checksum("sweep --size 300003 --passes 3 --write", pass(0) + pass(1) + pass(2));
}

#[test]
fn gather_sums_the_picked_rows() {
    for alpha in [0.0, 0.8, 1.0] {
        let row = |index| {
            let (u, top, power) = ((r(5, index) >> 11) as f64 / 2f64.powi(53), 513f64, 1.0 - alpha);
            let curve = || (1.0 + u * (top.powf(power) - 1.0)).powf(1.0 / power);
            (if alpha == 1.0 { top.powf(u) } else { curve() }) as u64 - 1
        };
        let expected = (0..300).map(row).flat_map(|row| 128 * row..128 * (row + 1)).sum();
        assert_checksum(
            &format!("gather --size 256KiB --rows 300 --zipf {alpha} --seed 5"),
            expected,
        );
        let line = format!("gather --size 256KiB --rows 300 --zipf {alpha} --seed 5 --batch 128");
        for how in ["", " --copy"] {
            let report = Place::new().run(&format!("{line} {TIGHT}{how}"));
            assert_eq!(report["result"]["checksum"], expected, "{line}{how}");
            assert_eq!(report["pass_seconds"].as_array().unwrap().len(), 3);
        }
    }
}

#[test]
fn matmul_sums_the_product() {
    let matrix = |seed| Vec::from_iter((0..70 * 70).map(|index| r(seed, index) % 16));
    let (a, b) = (matrix(9), matrix(10));
    let element =
        |at: usize| (0..70).map(|k| a[at / 70 * 70 + k] * b[k * 70 + at % 70]).sum::<u64>();
    assert_checksum("matmul --n 70 --seed 9", (0..70 * 70).map(element).sum());
}

#[test]
fn kmeans_clusters_the_documented_blobs() {
    let data = table(1024, 32, |row, column| {
        let corner = r(5, 32 * (r(4, row) % 16) + column) % 16;
        corner as f64 + (r(3, 32 * row + column) % 4096) as f64 / 256.0
    });
    let results = settings().map(|settings| {
        Place::new().run(&format!("kmeans --size 128KiB -k 5 --iters 3 --seed 3 {settings}"))["result"].take()
    });
    assert_kmeans(&results[0], &data, 5, 3);
    assert!(results.iter().all(|result| *result == results[0]));
}

#[test]
fn counts_are_those_of_the_data_alone() {
    let run = |more| {
        let line = "sweep --size 256KiB --passes 3 --page-size 4KiB --prefetch none --depth 0";
        Place::new().run(&format!("{line} --policy lru {more}"))
    };
    let counts = |report: &serde_json::Value| {
        ["faults", "evictions", "bytes_to_device", "bytes_to_host"]
            .map(|name| number(&report["stats"][name]))
    };
    assert_eq!(counts(&run("--budget 100%")), [64, 0, 256 << 10, 0]);
    assert_eq!(counts(&run("--budget 50%")), [192, 160, 768 << 10, 0]);
    let written = run("--budget 50% --write");
    assert_eq!(counts(&written), [192, 160, 768 << 10, 160 << 12]);
    assert_eq!((&written["budget_bytes"], &written["page_bytes"]), (&131_072.into(), &4096.into()));
    assert_eq!((&written["backend"], &written["policy"]), (&"sim".into(), &"lru".into()));
    assert_eq!(written["pass_seconds"].as_array().unwrap().len(), 3);
}

#[test]
fn with_no_size_the_data_exceeds_the_budget_and_auto_says_where_it_runs() {
    let output = Place::new().um("run kmeans -k 1 --iters 1 --backend auto");
    assert!(String::from_utf8_lossy(&output.stderr).contains("runs on `sim`"));
    let table = String::from_utf8(output.stdout).unwrap();
    let value = |name| table.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
    assert_eq!([value("data"), value("budget"), value("counts")], ["32 MiB", "16 MiB", "262144"]);
    assert_ne!(value("evictions"), "0");
}

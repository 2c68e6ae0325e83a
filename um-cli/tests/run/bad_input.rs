//! Whatever is wrong with the input ends in exit status 2 and a message that names it.

use crate::Place;
use crate::reference::{self, npy, table};

#[test]
fn bad_flags() {
    let place = Place::new();
    for (line, cause) in [
        ("sweep --size 0", "above 0"),
        ("sweep --size 3", "the least is 4 B"),
        ("sweep --size lots", "not a size"),
        ("sweep --size 99999999999999999999", "overflows"),
        ("sweep --size 1PiB", "this machine"),
        ("sweep --size 15EiB --budget 1MiB", "this machine"),
        ("sweep --size 1PiB --budget 50%", "this machine"),
        ("sweep --passes 0", "--passes"),
        ("sweep --passes 0", "a whole number from 1 up"),
        ("sweep --budget 1", "budget"),
        ("sweep --budget 1PiB", "a budget of 1 PiB is more than `sim` can hold"),
        ("sweep --budget 15EiB --page-size 4GiB", "a budget of 15 EiB is more than"),
        ("sweep --budget 0%", "above 0"),
        ("sweep --budget nan%", "above 0"),
        ("sweep --size 1KiB --budget 50%", "the data has 1 KiB"),
        ("sweep --page-size 5000", "power of two"),
        ("sweep --policy best", "lru"),
        ("sweep --policy belady", "belady"),
        ("sweep --prefetch psychic", "sequential"),
        ("sweep --backend tpu", "sim"),
        ("sweep --access magic", "lease"),
        ("sweep --record no/such/folder/trace", "no/such/folder"),
        ("gather --size 511", "the least is 512 B"),
        ("gather --zipf -1", "from 0 up"),
        ("gather --zipf nan", "from 0 up"),
        ("matmul --n 0", "--n"),
        ("matmul --n 16000000", "this machine"),
        ("stencil --size 35", "the least is 36 B"),
        ("stencil --size 15EiB", "this machine"),
        ("stencil --iters 0", "--iters"),
        ("bfs --size 1PiB", "this machine"),
        ("bfs --size 1KiB --source 99", "--source 99: the graph has no such vertex"),
        ("bfs --undirected", "--data"),
        ("bfs --data none.txt", "none.txt"),
        ("kmeans -k 0", "-k"),
        ("kmeans --iters 0", "--iters"),
        ("kmeans --size 1KiB -k 9", "the most it can be is 8"),
        ("kmeans --size 1MiB --data a.npy", "cannot be used with"),
        ("kmeans --tensor t", "--data"),
        ("knn --data a.npy", "--queries"),
    ] {
        place.refuses(&format!("run {line}"), &[cause]);
    }
}

#[test]
fn bad_files() {
    let (place, good) = (Place::new(), table(300, 4, |row, column| (row + column) as f64));
    let with = |row: usize, value| {
        let mut table = good.clone();
        table[row][2] = value;
        table
    };
    let mut ragged = reference::vecs(&good, "f4");
    ragged[200 * 20] = 9;
    place.write("good.npy", npy(&good, "f4"));
    for (name, bytes, cause) in [
        ("empty.npy", vec![], "empty"),
        ("cut.npy", npy(&good, "f4")[..1000].to_vec(), "truncated"),
        ("text.npy", npy(&good, "U2"), "not supported"),
        ("a.txt", b"1 2 3".to_vec(), ".fvecs"),
        ("two.safetensors", reference::safetensors(&good), "big [300, 4] BF16"),
        ("ragged.fvecs", ragged, "row 200"),
        ("first.npy", npy(&with(1, f64::NAN), "f4"), "row 1 holds NaN"),
        ("last.npy", npy(&with(299, f64::NAN), "f2"), "row 299 holds NaN"),
        ("infinite.npy", npy(&with(50, f64::NEG_INFINITY), "f4"), "row 50"),
        ("huge.npy", npy(&with(60, 1e200), "f8"), "row 60"),
    ] {
        place.write(name, bytes);
        place.refuses(&format!("run kmeans --data {name} -k 2"), &[name, cause]);
        place.refuses(&format!("run knn --data {name} --queries good.npy"), &[name, cause]);
        place.refuses(&format!("run knn --data good.npy --queries {name}"), &[name, cause]);
    }

    place.write("wide.npy", npy(&table(1, 5, |_, _| 0.0), "f4"));
    place.refuses("run knn --data good.npy --queries wide.npy", &["have 5 columns", "has 4"]);
    place.refuses("run knn --data good.npy --queries good.npy -k 301", &["can be is 300"]);
    place.refuses("run kmeans --data good.npy -k 301", &["can be is 300"]);
    place.refuses("run kmeans --data two.safetensors --tensor x", &["no tensor \"x\"", "big"]);
    place.refuses("run kmeans --data missing.npy", &["missing.npy"]);
    place.refuses("run kmeans --data .", &["has both .fvecs and .npy"]);
    place.refuses("run kmeans --data good.npy wide.npy", &["disagree", "wide.npy", "good.npy"]);
    for metric in ["l2", "cosine"] {
        let shards = format!("--data good.npy infinite.npy --metric {metric}");
        place.refuses(&format!("run kmeans {shards}"), &["infinite.npy: row 50"]);
        place.refuses(&format!("run knn {shards} --queries good.npy"), &["infinite.npy: row 50"]);
    }
    let knn = "run knn --data good.npy --queries good.npy --output";
    place.refuses(&format!("{knn} ./good.npy"), &["--output would overwrite good.npy"]);
    place.refuses(&format!("{knn} a.csv"), &[".npz or .npy"]);
    place.refuses(&format!("{knn} no/a.npy"), &["cannot write no/a.npy"]);
    place.refuses("run kmeans --output a.npy", &["ends in .npz"]);
}

#[test]
fn a_recording_never_replaces_an_input() {
    let (place, file) = (Place::new(), npy(&table(9, 2, |row, _| row as f64), "f4"));
    place.write("a.npy", &file);
    place.write("q.npy", &file);
    place.refuses("run kmeans --data a.npy --record ./a.npy", &["--record"]);
    place.refuses("run knn --data a.npy --queries q.npy -k 1 --record q.npy", &["--record"]);
    for name in ["a.npy", "q.npy"] {
        assert_eq!(std::fs::read(place.0.path().join(name)).unwrap(), file);
    }
}

//! k-NN and k-means over files.

use crate::reference::{self, Table, assert_kmeans, assert_knn, npy, r, table};
use crate::{Place, TIGHT, number};

/// Small integers: exact in every type, and full of ties.
fn integers(seed: u64, rows: u64, columns: u64) -> Table {
    table(rows, columns, |row, column| (r(seed, row * columns + column) % 5) as f64)
}

#[test]
fn every_format_gives_the_same_answers_while_evicting() {
    let (place, data, queries) = (Place::new(), integers(1, 2100, 37), integers(2, 3, 37));
    place.write("q.npy", npy(&queries, "f8"));
    let mut first = None;
    for (name, bytes) in [
        ("u8.npy", npy(&data, "u1")),
        ("f16.npy", npy(&data, "f2")),
        ("my~data.NPY", npy(&data, "f4")),
        ("f64.npy", npy(&data, "f8")),
        ("a.fvecs", reference::vecs(&data, "f4")),
        ("a.BVECS", reference::vecs(&data, "u1")),
        ("a.fbin", reference::fbin(&data)),
        ("a.safetensors --tensor big", reference::safetensors(&data)),
    ] {
        place.write(&name.split(' ').next().unwrap().replace('~', " "), bytes);
        let knn = place.run(&format!("knn --data {name} --queries q.npy -k 7 {TIGHT}"));
        let kmeans = place.run(&format!("kmeans --data {name} -k 3 --iters 2 {TIGHT}"));
        assert!(number(&kmeans["stats"]["evictions"]) > 0, "{name}");
        assert_eq!(kmeans["stats"]["bytes_to_host"], 0, "{name}");
        let results = [knn["result"].clone(), kmeans["result"].clone()];
        assert_eq!(*first.get_or_insert(results.clone()), results, "{name}");
    }
    let [knn, kmeans] = first.unwrap();
    assert_knn(&knn, &data, &queries, 7);
    assert_kmeans(&kmeans, &data, 3, 2);
}

#[test]
fn data_far_from_the_origin_loses_nothing_by_lease_or_by_fault() {
    let place = Place::new();
    let far = |row, column| 1e12 * (1 + row % 2) as f64 + (r(row, column) % 1000) as f64 / 64.0;
    let data = table(1500, 9, far);
    let queries = data[700..703].to_vec();
    place.write("a.npy", npy(&data, "f8"));
    place.write("q.npy", npy(&queries, "f8"));
    for access in ["lease", "fault"] {
        let common = format!("--data a.npy -k 4 --access {access} {TIGHT}");
        assert_knn(
            &place.run(&format!("knn {common} --queries q.npy"))["result"],
            &data,
            &queries,
            4,
        );
        assert_kmeans(&place.run(&format!("kmeans {common} --iters 3"))["result"], &data, 4, 3);
    }
}

#[test]
fn an_empty_cluster_keeps_its_centre() {
    // Centre 1 loses every tie to its twin, and gets the 5s only after centre 0 has moved away.
    let place = Place::new();
    place.write("a.npy", npy(&[5.0, 5.0, 20.0, 30.0].map(|value| vec![value]).to_vec(), "f4"));
    let after =
        |iters| place.run(&format!("kmeans --data a.npy -k 2 --iters {iters}"))["result"].clone();
    assert_eq!(after(1), serde_json::json!({"counts": [4, 0], "inertia": 850.0}));
    assert_eq!(after(2), serde_json::json!({"counts": [2, 2], "inertia": 250.0}));
}

#[test]
fn many_queries_a_large_k_and_rows_larger_than_the_budget() {
    let place = Place::new();
    for (rows, columns, count, k) in [(20, 2, 1100, 3), (900, 2, 2, 900), (5, 20_000, 1, 5)] {
        let (data, queries) = (integers(3, rows, columns), integers(4, count, columns));
        place.write("a.npy", npy(&data, "f4"));
        place.write("q.npy", npy(&queries, "u1"));
        let report = place.run(&format!("knn --data a.npy --queries q.npy -k {k} {TIGHT}"));
        assert_knn(&report["result"], &data, &queries, k);
    }
}

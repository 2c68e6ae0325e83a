//! k-NN and k-means over files.

use um::Dataset;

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
        ("a.fbin", reference::bin(&data, "f4")),
        ("a.u8bin", reference::bin(&data, "u1")),
        ("u16.npy", npy(&data, "u2")),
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

fn signed(seed: u64, rows: u64, columns: u64) -> Table {
    table(rows, columns, |row, column| (r(seed, row * columns + column) % 201) as f64 - 100.0)
}

/// An array that a run has saved, by rows.
fn saved(place: &Place, file: &str, name: Option<&str>) -> Table {
    let array = Dataset::open(place.0.path().join(file), name).unwrap();
    array.read_rows(0..array.rows()).unwrap().chunks(array.columns()).map(Vec::from).collect()
}

#[test]
fn shards_of_signed_integers_and_a_single_vector_as_the_query() {
    let (place, data) = (Place::new(), signed(5, 2400, 35));
    let mut vector = npy(&data[2000..2001].to_vec(), "f4");
    let shape = vector.windows(7).position(|text| text == b"(1, 35)").unwrap();
    vector[shape..shape + 7].copy_from_slice(b"(35,)  ");
    place.write("q.npy", vector);
    for element in ["i1", "i2", "i4", "i8"] {
        for (rows, number) in data.chunks(800).zip(8..) {
            place.write(&format!("{element}_{number}.npy"), npy(&rows.to_vec(), element));
        }
    }
    place.write("a.i8bin", reference::bin(&data, "i1"));
    for data_flag in
        ["a.i8bin", "i1_*", "i2_10.npy i2_8.npy i2_9.npy", "i4_*.npy --access fault", "i8_*"]
    {
        let report = place.run(&format!("knn --queries q.npy -k 4 {TIGHT} --data {data_flag}"));
        assert_knn(&report["result"], &data, &data[2000..2001].to_vec(), 4);
    }
}

#[test]
fn the_cosine_ignores_lengths_and_results_are_saved() {
    let (place, mut data, queries) = (Place::new(), signed(6, 900, 21), signed(7, 3, 21));
    let unit = |row: &Vec<f64>| {
        let length = row.iter().map(|value| value * value).sum::<f64>().sqrt();
        Vec::from_iter(row.iter().map(|value| value / length))
    };
    let units = Table::from_iter(data.iter().map(unit));
    data.iter_mut().step_by(3).flatten().for_each(|value| *value *= 1024.0);
    place.write("a.npy", npy(&data, "f4"));
    place.write("q.npy", npy(&queries, "f8"));

    // Between vectors of the length 1, the squared distance is twice the cosine distance.
    let knn = format!("knn --data a.npy --queries q.npy -k 5 --metric cosine {TIGHT}");
    place.run(&format!("{knn} --output out.npz"));
    place.run(&format!("{knn} --output out.npy"));
    let [rows, distances] =
        ["neighbors", "distances"].map(|name| saved(&place, "out.npz", Some(name)));
    assert_eq!(saved(&place, "out.npy", None), rows);
    for (query, (rows, distances)) in queries.iter().zip(rows.iter().zip(distances)) {
        for (at, (row, squared)) in reference::ranked(&unit(query), &units)[..5].iter().enumerate()
        {
            assert!(rows[at] == *row as f64 && (distances[at] - squared / 2.0).abs() < 1e-12);
        }
    }

    let kmeans = format!("kmeans --data a.npy -k 3 --metric cosine {TIGHT} --output out.npz");
    let after = |iters| {
        let report = place.run(&format!("{kmeans} --iters {iters}"));
        let [centres, labels] =
            ["centers", "labels"].map(|name| saved(&place, "out.npz", Some(name)));
        let nearest = Vec::from_iter(units.iter().map(|row| reference::ranked(row, &centres)[0]));
        assert_eq!(labels.concat(), Vec::from_iter(nearest.iter().map(|found| found.0 as f64)));
        let inertia: f64 = nearest.iter().map(|found| found.1 / 2.0).sum();
        assert!((report["result"]["inertia"].as_f64().unwrap() - inertia).abs() < 1e-9);
        (centres, labels.concat())
    };
    let ((_, labels), (centres, _)) = (after(1), after(2));
    let members = || units.iter().zip(&labels).filter(|(_, label)| **label == 1.0);
    let sum = Vec::from_iter((0..21).map(|column| members().map(|(row, _)| row[column]).sum()));
    assert!(matches!(reference::ranked(&unit(&sum), &centres)[0], (1, ..1e-20)));
}

#[test]
fn a_zero_vector_is_at_a_right_angle_to_all() {
    let place = Place::new();
    place.write("a.npy", npy(&vec![vec![0.0, 0.0], vec![-3.0, 0.0], vec![2.0, 0.0]], "f4"));
    let result =
        place.run("knn --data a.npy --queries a.npy -k 3 --metric cosine")["result"].take();
    assert_eq!(result["distances"][0], serde_json::json!([1.0, 1.0, 1.0]));
    assert_eq!(result["distances"][2], serde_json::json!([0.0, 1.0, 2.0]));
}

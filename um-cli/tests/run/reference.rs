//! The formulas of `docs/cli.md` and the textbook algorithms, written as plainly as possible, and
//! writers for each file format.

use serde_json::Value;

pub type Table = Vec<Vec<f64>>;

pub fn r(seed: u64, index: u64) -> u64 {
    let state = seed.wrapping_add(0x9e3779b97f4a7c15u64.wrapping_mul(index + 1));
    let rounds = [(30, 0xbf58476d1ce4e5b9), (27, 0x94d049bb133111eb), (31, 1)];
    rounds.into_iter().fold(state, |z, (shift, factor)| (z ^ z >> shift).wrapping_mul(factor))
}

pub fn table(rows: u64, columns: u64, value: impl Fn(u64, u64) -> f64) -> Table {
    (0..rows).map(|row| (0..columns).map(|column| value(row, column)).collect()).collect()
}

/// Indices and squared distances, nearest first, with ties to the lower index.
pub fn ranked(point: &[f64], among: &Table) -> Vec<(usize, f64)> {
    let distance = |other: &Vec<f64>| other.iter().zip(point).map(|(a, b)| (a - b).powi(2)).sum();
    let mut ranked: Vec<(usize, f64)> = among.iter().map(distance).enumerate().collect();
    ranked.sort_by(|a, b| a.1.total_cmp(&b.1));
    ranked
}

#[track_caller]
pub fn assert_knn(result: &Value, data: &Table, queries: &Table, k: usize) {
    assert_eq!(result["neighbors"].as_array().unwrap().len(), queries.len());
    for (index, query) in queries.iter().enumerate() {
        let (rows, distances): (Vec<_>, Vec<_>) = ranked(query, data).into_iter().take(k).unzip();
        assert_eq!(result["neighbors"][index], Value::from(rows), "query {index}");
        assert_close(&result["distances"][index][k - 1], distances[k - 1]);
    }
}

#[track_caller]
pub fn assert_kmeans(result: &Value, data: &Table, k: usize, iterations: usize) {
    let mut centres = data[..k].to_vec();
    let (mut clusters, mut inertia) = (Vec::new(), 0.0);
    for _ in 0..iterations {
        (clusters, inertia) = (vec![Vec::new(); k], 0.0);
        for row in data {
            let (nearest, distance) = ranked(row, &centres)[0];
            clusters[nearest].push(row);
            inertia += distance;
        }
        for (centre, rows) in centres.iter_mut().zip(&clusters).filter(|pair| !pair.1.is_empty()) {
            for (column, mean) in centre.iter_mut().enumerate() {
                *mean = rows.iter().map(|row| row[column]).sum::<f64>() / rows.len() as f64;
            }
        }
    }
    assert_eq!(result["counts"], Value::from_iter(clusters.iter().map(Vec::len)));
    assert_close(&result["inertia"], inertia);
}

#[track_caller]
fn assert_close(found: &Value, expected: f64) {
    let found = found.as_f64().unwrap();
    assert!((found - expected).abs() <= 1e-9 * expected, "{found} is not {expected}");
}

fn encode(row: &[f64], element: &str) -> Vec<u8> {
    let encode = |&value: &f64| match element {
        "u1" => vec![value as u8],
        "f2" => half::f16::from_f64(value).to_le_bytes().to_vec(),
        "BF16" => half::bf16::from_f64(value).to_le_bytes().to_vec(),
        "i1" | "i2" | "u2" | "i4" | "u4" | "i8" | "u8" => {
            (value as i64).to_le_bytes()[..element[1..].parse().unwrap()].to_vec()
        }
        "f4" => (value as f32).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    };
    row.iter().flat_map(encode).collect()
}

pub fn npy(table: &Table, element: &str) -> Vec<u8> {
    let shape = (table.len(), table[0].len());
    let header = format!("{{'descr': '<{element}', 'fortran_order': False, 'shape': {shape:?}}}");
    let header = format!("{header:117}\n");
    [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), &encode(&table.concat(), element)].concat()
}

pub fn vecs(table: &Table, element: &str) -> Vec<u8> {
    let row = |row: &Vec<f64>| [(row.len() as u32).to_le_bytes().to_vec(), encode(row, element)];
    table.iter().flat_map(row).flatten().collect()
}

pub fn bin(table: &Table, element: &str) -> Vec<u8> {
    let shape = [table.len() as u32, table[0].len() as u32].map(u32::to_le_bytes).concat();
    [shape, encode(&table.concat(), element)].concat()
}

/// The table as `big`, at an odd offset, after a tensor named `small`.
pub fn safetensors(table: &Table) -> Vec<u8> {
    let data = encode(&table.concat(), "BF16");
    let header = serde_json::json!({
        "small": {"dtype": "U8", "shape": [1, 3], "data_offsets": [0, 3]},
        "big": {"dtype": "BF16", "shape": [table.len(), table[0].len()], "data_offsets": [3, 3 + data.len()]},
    });
    let header = format!("{:256}", header.to_string());
    [&256u64.to_le_bytes(), header.as_bytes(), &[1, 2, 3], &data].concat()
}

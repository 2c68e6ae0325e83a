//! `bfs` and `stencil`, against the formulas of `docs/cli.md` and plain versions of both.

use std::collections::VecDeque;
use std::io::Write;

use serde_json::{Value, json};

use crate::generated::settings;
use crate::reference::r;
use crate::{Place, TIGHT, number};

#[test]
fn stencil_is_red_black_gauss_seidel() {
    for (side, iters) in [(3, 1), (4, 2), (151, 3)] {
        let first = |cell| (r(7, cell as u64) >> 40) as f32 / 16_777_216.0;
        let mut grid = Vec::from_iter((0..side * side).map(first));
        for colour in (0..2 * iters).map(|step| step % 2) {
            let inside = (1..side - 1).flat_map(|i| (1..side - 1).map(move |j| (i, j)));
            for at in inside.filter(|(i, j)| (i + j) % 2 == colour).map(|(i, j)| i * side + j) {
                grid[at] =
                    ((grid[at - side] + grid[at + side]) + (grid[at - 1] + grid[at + 1])) / 4.0;
            }
        }
        let expected: u64 = grid.iter().map(|cell| u64::from(cell.to_bits())).sum();
        for settings in settings().into_iter().chain([format!("{TIGHT} --chunk 100")]) {
            let size = 4 * side * side + 3;
            let line = format!("stencil --size {size} --iters {iters} --seed 7 {settings}");
            assert_eq!(Place::new().run(&line)["result"]["checksum"], expected, "{line}");
        }
    }
}

#[test]
fn stencil_moves_little_more_than_what_exceeds_the_budget() {
    let moved = |iters| {
        let line = format!("stencil --size 2MiB --budget 1MiB --page-size 4KiB --iters {iters}");
        let stats = Place::new().run(&line)["stats"].take();
        ["bytes_to_device", "bytes_to_host"].map(|name| number(&stats[name]))
    };
    for (before, after) in moved(3).into_iter().zip(moved(7)) {
        let budgets = (after - before) as f64 / f64::from(4 << 20);
        assert!((0.99..1.15).contains(&budgets), "{budgets}");
    }
}

fn searched(lists: &[Vec<usize>], source: usize) -> Value {
    let (mut seen, mut levels) = (vec![false; lists.len()], Vec::new());
    let mut queue = VecDeque::from([(source, 0)]);
    while let Some((vertex, level)) = queue.pop_front() {
        if !std::mem::replace(&mut seen[vertex], true) {
            levels.resize(level + 1, 0);
            levels[level] += 1;
            queue.extend(lists[vertex].iter().map(|&next| (next, level + 1)));
        }
    }
    json!({"source": source, "reached": levels.iter().sum::<u64>(), "levels": levels})
}

#[test]
fn bfs_searches_the_documented_graph() {
    const EDGES: u64 = 50_001;
    let mut offsets = vec![0];
    while offsets[offsets.len() - 1] < EDGES {
        let vertex = offsets.len() - 1;
        let u = ((r(4, vertex as u64) >> 32) + 1) as f64 / 2f64.powi(32);
        offsets.push(EDGES.min(offsets[vertex] + (16.0 / u.sqrt()) as u64));
    }
    let vertices = offsets.len() as u64 - 1;
    let target = |edge| ((((r(3, edge) >> 32).pow(2) >> 32) * vertices) >> 32) as usize;
    let lists = Vec::from_iter(offsets.windows(2).map(|o| (o[0]..o[1]).map(target).collect()));
    let source = |search| offsets.iter().rposition(|&first| first <= r(5, search) % EDGES).unwrap();
    let searches = Vec::from_iter((0..2).map(|search| searched(&lists, source(search))));
    for settings in settings() {
        let line = format!("bfs --size {} --searches 2 --seed 3 {settings}", 4 * EDGES);
        let report = Place::new().run(&line);
        let expected = json!({"vertices": vertices, "edges": EDGES, "searches": searches});
        assert_eq!(report["result"], expected, "{line}");
        assert_eq!(report["pass_seconds"].as_array().unwrap().len(), 2);
    }
}

#[test]
fn bfs_follows_hubs_long_paths_and_dead_ends() {
    let mut lists = vec![Vec::new(); 3300];
    lists[1500] = (0..3000).collect();
    (2999..3299).for_each(|vertex| lists[vertex].push(vertex + 1));
    let lines = lists
        .iter()
        .enumerate()
        .flat_map(|(from, list)| list.iter().map(move |to| format!("{from} {to}\n")));
    let place = Place::new();
    place.write("graph.txt", String::from_iter(lines.rev()));
    for settings in settings() {
        let report = place.run(&format!("bfs --data graph.txt --source 1500,7,3100 {settings}"));
        assert_eq!(
            report["result"]["searches"],
            json!([1500, 7, 3100].map(|v| searched(&lists, v)))
        );
    }
}

#[test]
fn in_place_access_moves_nothing() {
    for workload in ["bfs", "stencil", "sweep --write"] {
        let line = format!("run {workload} --size 128KiB {TIGHT}");
        let [paged, in_place] =
            ["lease", "in-place"].map(|how| Place::new().json(&format!("{line} --access {how}")));
        assert_eq!(in_place["result"], paged["result"]);
        assert_eq!(in_place["stats"]["bytes_to_device"], 0);
    }
}

#[test]
fn edge_lists_are_read_as_they_are_published() {
    let place = Place::new();
    let levels = |name: &str, bytes: &[u8], flags: &str| {
        place.write(name, bytes);
        place.run(&format!("bfs --data {name} --source 20{flags}"))["result"]["searches"][0]["levels"].take()
    };
    let snap = "# Directed graph: a.txt\n# Nodes: 4 Edges: 3\n# FromNodeId\tToNodeId\n10\t20\n20\t5\n5\t7\n";
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    zipped.write_all(snap.as_bytes()).unwrap();
    assert_eq!(levels("a.txt.gz", &zipped.finish().unwrap(), ""), json!([1, 1, 1]));
    for text in [
        snap,
        "\u{feff}10 20\r\n\r\n  20   5 \r\n5 7",
        "id_1,id_2\n10,20\n20, 5\n,\n\"5\",\"7\"\n",
        "10 20 1082040961\n20 5 1082155839\n5 7 1082414391\n",
        "10 20\n20 116374117927631468606\n116374117927631468606 7\n",
    ] {
        assert_eq!(levels("a.txt", text.as_bytes(), ""), json!([1, 1, 1]), "{text}");
        assert_eq!(levels("a.txt", text.as_bytes(), " --undirected"), json!([1, 2, 1]), "{text}");
    }
    assert_eq!(
        levels("a.txt", snap.replace("Directed", "Undirected").as_bytes(), ""),
        json!([1, 2, 1])
    );
}

#[test]
fn bad_edge_lists() {
    let place = Place::new();
    for (text, cause) in [
        ("# nothing\n", "has no edges"),
        ("1 2\n3\n", "line 2: \"3\" is not an edge"),
        ("1 2\n3 -4\n", "line 2: \"-4\" is not a vertex number"),
        ("ann bob\nbob cy\n", "line 2: \"bob\" is not a vertex number"),
        (",from,to\n0,5,6\n", "line 1: \"\" is not a vertex number"),
        ("1,2\n#N/A,3\n", "line 2: \"#N/A\" is not a vertex number"),
        ("1 2\n2 3 4 5\n", "line 2: it has 4 fields"),
        ("%%MatrixMarket matrix coordinate real general\n3 3 1\n1 2 1\n", "Matrix Market"),
        (&"7".repeat(70_000), "64 KiB"),
    ] {
        place.write("graph.txt", text);
        place.refuses("run bfs --data graph.txt", &["graph.txt", cause]);
    }
    place.write("graph.txt", "1 2\n");
    place.refuses("run bfs --data graph.txt --source 3", &["--source 3", "no such vertex"]);
    place.refuses("run bfs --data graph.txt --record graph.txt", &["would overwrite"]);
    place.write("graph.gz", "1 2\n");
    place.refuses("run bfs --data graph.gz", &["cannot read graph.gz"]);
}

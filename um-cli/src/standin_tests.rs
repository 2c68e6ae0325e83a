//! The CUDA paths of `um run` and `um bench`, on the stand-in driver. It runs each kernel's
//! simulator version, over memory that it checks is mapped and up to date.

use clap::Parser;
use serde_json::Value;
use um_standin::{Fault, Launch};

use crate::commands::{Cli, Command, bench, doctor, run};
use crate::device::kernel::{self, Kernel, PTX};
use crate::workloads::bfs::kernels::{Expand, Search, Start};
use crate::workloads::gather::SumRows;
use crate::workloads::generate::random;
use crate::workloads::kmeans::{Assign, Update};
use crate::workloads::knn::{Distances, Select};
use crate::workloads::matmul::Matmul;
use crate::workloads::stencil::Relax;
use crate::workloads::sweep::SumWords;
use crate::workloads::table::Rows;

/// A field that holds an address, the bytes there, and whether the kernel writes them.
type Use<'a> = (&'a mut u64, u64, bool);

/// Runs the kernel on copies of what `uses` names, and stores the written ones.
fn register<K: Kernel>(uses: fn(&mut K) -> Vec<Use>) {
    let parameter = format!(".align 8 .b8 {}_param_0[{}]", K::NAME, size_of::<K>());
    assert!(PTX.contains(&parameter), "the PTX does not take the struct that we pass: {parameter}");
    um_standin::register_kernel(K::NAME, &[size_of::<K>()], move |launch: &Launch| {
        let (mut arguments, mut copies) = (launch.param::<K>(0), Vec::new());
        for (field, bytes, written) in uses(&mut arguments) {
            let mut copy = vec![0u64; bytes.div_ceil(8) as usize];
            let read = launch.read::<u8>(*field, bytes as usize)?;
            bytemuck::cast_slice_mut(&mut copy)[..read.len()].copy_from_slice(&read);
            let address = std::mem::replace(field, copy.as_mut_ptr() as u64);
            copies.push((address, read.len(), written, copy));
        }
        // SAFETY: every address now names an aligned copy of the right size.
        unsafe { kernel::simulate(&arguments) };
        for (address, bytes, _, copy) in copies.iter().filter(|copy| copy.2) {
            launch.write::<u8>(*address, &bytemuck::cast_slice(copy)[..*bytes])?;
        }
        Ok::<_, Fault>(())
    });
}

fn with_rows<'a>(rows: &'a mut Rows, others: [Use<'a>; 2]) -> Vec<Use<'a>> {
    let own = [(&mut rows.bytes, rows.count * rows.stride, false), (&mut rows.flaws, 16, true)];
    own.into_iter().chain(others).collect()
}

fn search(search: &mut Search) -> Vec<Use<'_>> {
    vec![
        (&mut search.offsets, 8 * (search.vertex_count + 1), false),
        (&mut search.owners, 4 * (search.tile_count + 1), false),
        (&mut search.levels, 4 * search.vertex_count, true),
        (&mut search.tiles, 2 * search.tile_count, true),
        (&mut search.chunks, search.chunk_count, true),
    ]
}

fn driver(settings: &str) -> um_standin::Session {
    let session = um_standin::session(settings);
    register::<SumWords>(|a| {
        vec![(&mut a.words, 4 * a.count, a.add != 0), (&mut a.total, 8, true)]
    });
    register::<SumRows>(|a| {
        let picks = (&mut a.picks, 8 * a.pick_count, false);
        vec![(&mut a.rows, 512 * a.count, false), picks, (&mut a.total, 8, true)]
    });
    register::<Matmul>(|a| {
        let tile = 4 * a.side * a.side;
        vec![(&mut a.left, tile, false), (&mut a.right, tile, false), (&mut a.product, tile, true)]
    });
    register::<Assign>(|a| {
        let row = 8 * a.rows.columns;
        with_rows(
            &mut a.rows,
            [(&mut a.centres, a.k * row, false), (&mut a.sums, a.k * (row + 16), true)],
        )
    });
    register::<Update>(|a| {
        let row = 8 * a.columns;
        vec![(&mut a.centres, a.k * row, true), (&mut a.sums, a.k * (row + 16), true)]
    });
    register::<Distances>(|a| {
        let queries = (&mut a.queries, 8 * a.query_count * a.rows.columns, false);
        let out = (&mut a.out, 8 * a.query_count * a.rows.count, true);
        with_rows(&mut a.rows, [queries, out])
    });
    register::<Select>(|a| {
        let distances = (&mut a.distances, 8 * a.query_count * a.count, false);
        vec![distances, (&mut a.nearest, 16 * a.query_count * a.k, true)]
    });
    register::<Start>(|a| search(&mut a.search));
    register::<Expand>(|a| {
        search(&mut a.search).into_iter().chain([(&mut a.targets, 4 * a.count, false)]).collect()
    });
    register::<Relax>(|a| vec![(&mut a.cells, 4 * (a.rows + 2) * a.width, true)]);
    session
}

const BACKENDS: [&str; 2] = ["cuda", "cuda-managed"];

fn um(line: &str) -> um::Result<Value> {
    let json = match Cli::try_parse_from(line.split(' ')).unwrap().command {
        Command::Run(args) => serde_json::to_value(run::report(&args)?),
        Command::Bench(args) => serde_json::to_value(bench::report(&args, |_| Ok(()))?),
        _ => panic!("not a command with kernels: {line}"),
    };
    Ok(json.unwrap())
}

#[test]
fn every_workload_gives_the_simulators_result() {
    let driver = driver("devices=1");
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, rows: u64| {
        let path = folder.path().join(name);
        let values = |row| (0..99).map(move |column| random(row, column) as u8);
        let bytes = (0..rows).flat_map(|row| 99u32.to_le_bytes().into_iter().chain(values(row)));
        std::fs::write(&path, Vec::from_iter(bytes)).unwrap();
        path.display().to_string()
    };
    let (data, queries) = (write("data.bvecs", 12_000), write("queries.bvecs", 2));
    for workload in [
        "sweep --size 2MiB --passes 3 --write",
        "gather --size 2MiB --rows 500",
        "matmul --n 100",
        "bfs --size 1.5MiB --searches 1",
        "stencil --size 1.5MiB --iters 2",
        "kmeans --size 1.5MiB -k 2 --iters 2",
        &format!("knn --data {data} --queries {queries} -k 3"),
    ] {
        let on = |backend| {
            let line =
                format!("um run {workload} --budget 1MiB --page-size 64KiB --backend {backend}");
            um(&line).unwrap_or_else(|error| panic!("{line}: {error}"))
        };
        let sim = on("sim");
        for backend in BACKENDS {
            let report = on(backend);
            assert_eq!(report["result"], sim["result"], "{workload} on {backend}");
            if backend == "cuda" {
                assert_eq!(report["stats"], sim["stats"], "{workload}");
            }
        }
    }
    driver.assert_clean();
}

#[test]
fn faults_are_refused_where_kernels_cannot_fault() {
    let _driver = driver("devices=1");
    let error = um("um run sweep --size 1MiB --backend cuda --access fault").unwrap_err();
    assert!(error.is_bad_input() && error.to_string().contains("--access lease"), "{error}");
}

#[test]
fn benchmarks_run_beside_their_baselines() {
    for backend in BACKENDS {
        let driver = driver("devices=1");
        let cases = "kmeans-1.25,write-1.25,one-kernel-1.25,gather-zipf,file-registered";
        let settings = "--budget 1MiB --page-size 64KiB --warm-up 1 --passes 1";
        let report =
            um(&format!("um bench --backend {backend} {settings} --only {cases}")).unwrap();
        for case in report["cases"].as_array().unwrap() {
            let baselines = &case["baseline_seconds"];
            assert!(
                baselines["double_buffered"].is_f64() && baselines["in_place"].is_f64(),
                "{case}"
            );
            assert_eq!(baselines["demand_paged"].is_f64(), backend == "cuda-managed", "{case}");
        }
        if backend == "cuda" {
            assert!(driver.calls_of("cuMemAllocManaged").is_empty());
        }
        driver.assert_clean();
    }
}

#[test]
fn the_doctor_measures_the_link_without_managed_memory() {
    let driver = driver("memory=8MiB");
    let report = doctor::Report::gather();
    let link = report.link.unwrap_or_else(|| panic!("{:?}", report.link_error));
    assert!(link.to_device > 0.0 && link.to_host > 0.0 && link.both_ways > 0.0);
    assert!(report.text().contains("GB/s"));
    assert_eq!(driver.calls_of("cuMemAllocManaged"), []);
    driver.assert_clean();
}

#[test]
fn the_self_test_passes_and_skips_only_what_the_platform_lacks() {
    for (backend, settings, skipped) in [
        ("cuda", "", &["raw pointers"][..]),
        ("cuda", "host_handles=0", &["oversize lease", "raw pointers"]),
        ("cuda-managed", "", &[]),
        ("cuda-managed", "version=12020,concurrent=0", &[]),
    ] {
        let driver = driver(settings);
        let checked = serde_json::to_value(doctor::check::run(backend.parse().unwrap())).unwrap();
        let checks = checked["checks"].as_array().unwrap().iter();
        let others: Vec<_> = checks
            .filter(|check| check["outcome"] != "passed")
            .map(|check| check["name"].as_str().unwrap())
            .collect();
        assert!(checked["passed"] == true && others == skipped, "{checked}");
        assert_eq!(driver.calls_of("cuMemAllocManaged").is_empty(), backend == "cuda");
        driver.assert_clean();
    }
}

#[test]
fn the_self_test_notices_a_kernel_that_does_nothing() {
    let _driver = driver("");
    um_standin::register_kernel(SumWords::NAME, &[size_of::<SumWords>()], |_| Ok(()));
    let checked = doctor::check::run(um::Backend::Cuda);
    assert!(checked.first_failure().unwrap().contains("wrong result"));
}

#[test]
fn the_host_notices_a_search_or_a_stencil_that_does_nothing() {
    let _driver = driver("devices=1");
    um_standin::register_kernel(Expand::NAME, &[size_of::<Expand>()], |_| Ok(()));
    um_standin::register_kernel(Relax::NAME, &[size_of::<Relax>()], |_| Ok(()));
    for workload in ["bfs", "stencil"] {
        let line = format!("um run {workload} --size 64KiB --budget 1MiB --page-size 64KiB");
        let error = um(&format!("{line} --backend cuda")).unwrap_err();
        assert!(error.to_string().contains("wrong result"), "{error}");
    }
}

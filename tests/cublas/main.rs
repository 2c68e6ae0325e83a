//! Runs the cuBLAS example on the stand-in driver, with a stand-in for cuBLAS too.

use std::ffi::CString;
use std::process::Command;

#[path = "../../examples/cublas.rs"]
#[expect(dead_code, reason = "its `main`")]
mod example;

/// The loader answers cudarc with a loaded library of the same soname before it searches.
fn load_cublas() {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("libcublas.so");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-Wl,-soname,libcublas.so", "-o"]).arg(&library);
    cc.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cublas/cublas.c"));
    assert!(cc.arg(um_standin::library_dir().join("libcuda.so")).status().unwrap().success());
    let path = CString::new(library.to_str().unwrap()).unwrap();
    // SAFETY: the library runs no code when it is loaded.
    assert!(!unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) }.is_null());
}

#[test]
fn a_kernel_and_cublas_at_twice_the_budget_match_the_resident_run() {
    let driver = um_standin::session("devices=1");
    load_cublas();
    um_standin::register_kernel("add_one", &[8, 4], |launch| {
        let mut x = launch.read::<f32>(launch.param(0), launch.param::<u32>(1) as usize)?;
        x.iter_mut().for_each(|value| *value += 1.0);
        launch.write(launch.param(0), &x)
    });
    um_standin::register_kernel("sgemm", &[8, 8, 8, 4, 4, 4], |launch| {
        let [m, n, k] = [3, 4, 5].map(|index| launch.param::<u32>(index) as usize);
        let read = |index, len| launch.read::<f32>(launch.param(index), len);
        let (a, b, mut c) = (read(0, m * k)?, read(1, k * n)?, read(2, m * n)?);
        for (index, sum) in c.iter_mut().enumerate() {
            let (row, column) = (index % m, &b[index / m * k..][..k]);
            *sum += (0..k).map(|i| a[i * m + row] * column[i]).sum::<f32>();
        }
        launch.write(launch.param(2), &c)
    });

    let stats = example::compare(1 << 20).unwrap();
    assert!(stats.evictions > 0 && stats.in_place_maps > 0 && stats.peak_resident_bytes <= 1 << 20);
    driver.assert_clean();
}

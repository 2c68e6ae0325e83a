//! Refusals, old drivers, and platforms without concurrent managed access, such as WSL2.

use std::process::Command;

use um::{Advice, Device, ErrorKind};

use crate::*;

fn refusal() -> String {
    let error = builder(2).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    error.to_string()
}

/// In the parent: runs a test again in a process of its own, and returns false.
fn is_child(test: &str, variables: &[(&str, &str)]) -> bool {
    if std::env::var_os("UM_TEST_CHILD").is_some() {
        return true;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.arg(test).env("UM_TEST_CHILD", "1").envs(variables.iter().copied());
    let output = child.output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    false
}

#[test]
fn no_managed_refuses_before_the_driver_is_loaded() {
    let directory = um_standin::library_dir();
    let variables = [("UM_NO_MANAGED", "1"), ("LD_LIBRARY_PATH", directory.to_str().unwrap())];
    if is_child("no_managed_refuses", &variables) {
        assert!(refusal().contains("UM_NO_MANAGED"));
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda"));
    }
}

#[test]
fn a_missing_symbol_is_named() {
    if is_child("a_missing_symbol", &[]) {
        um_standin::install_without(&["cuMemAdvise_v2"]);
        assert!(refusal().contains("cuMemAdvise_v2"));
    }
}

#[test]
fn drivers_and_devices_that_cannot_are_refused_with_the_reason() {
    for (settings, reason) in [("version=12000", "12.2"), ("managed=0", "no managed memory")] {
        let _driver = driver(settings);
        assert!(refusal().contains(reason));
    }
}

#[test]
fn auto_never_chooses_it_but_points_to_it() {
    let driver = driver("vmm=0");
    let (manager, why) = builder(16).backend(Backend::Auto).build_explained().unwrap();
    assert_eq!(manager.backend(), "sim");
    assert!(why.unwrap().to_string().contains("cuda-managed"));
    assert_eq!(driver.calls_of("cuMemAllocManaged"), []);
    assert_all(&ones(&builder(2).build().unwrap(), 1).read(..).unwrap(), 1);
}

#[test]
fn without_concurrent_access_hints_are_counted_and_views_wait() {
    let driver = driver("concurrent=0,memory=64MiB");
    let manager = builder(2).build().unwrap();
    let (mut buffer, stream) = (ones(&manager, 4), manager.stream().unwrap());
    buffer.advise(.., Advice::ReadMostly).unwrap();
    buffer.prefetch(pages(0..1), Device(0)).unwrap();
    manager.synchronize().unwrap();
    assert_eq!(manager.stats().ignored_hints, 2);

    increment_pages(&mut buffer, 0..4, &stream);
    assert_all(&buffer.read(..).unwrap(), 2);
    assert_eq!(driver.calls_of("cuMemPrefetchAsync"), []);
    assert_eq!(driver.calls_of("cuMemAdvise"), []);

    let lease = buffer.lease(pages(0..1), &stream).unwrap();
    assert_eq!(buffer.read(pages(1..2)).unwrap_err().kind(), ErrorKind::Conflict);
    drop(lease);
    let too_large = manager.alloc::<u8>(65 << 20).unwrap_err();
    assert!(too_large.to_string().contains("fit on the card"), "{too_large}");
}

/// The stand-in, like the platform, kills a process that touches the memory out of turn.
#[test]
fn without_concurrent_access_a_view_survives_kernels_that_others_launch() {
    let driver = driver("concurrent=0");
    {
        let manager = builder(2).build().unwrap();
        let (buffer, stream) = (ones(&manager, 4), manager.stream().unwrap());
        let fresh = manager.alloc::<u8>(4 * PAGE).unwrap();
        let view = buffer.read(..).unwrap();
        increment(&stream, std::ptr::null_mut(), 0);
        assert_all(&view, 1);
        fresh.prefetch(.., Device(0)).unwrap();
        assert_all(&fresh.read(..).unwrap(), 0);
        drop(view);

        let attachments = driver.calls_of("cuStreamAttachMemAsync");
        let flags: Vec<u64> = attachments.iter().map(|call| call.args[3]).collect();
        assert_eq!(flags, [2, 1, 2, 1], "to the host while there are views, and then global");
    }
    driver.assert_clean();
}

//! Tests of what a process shares: keys, mappings, memory files and forks. Each runs in a child.

use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::mpsc::channel;

use um_core::{Config, Device, ErrorKind, ManagedBuffer};
use um_sim::launch;

use crate::rig::{FRAMES, Mode, PAGE, Raw, WORDS, config, manager, on};
use crate::{Case, cases};

pub const CHILDREN: &[Case<fn(Mode)>] = cases![
    a_thread_older_than_the_simulator_can_use_it,
    many_managers_share_the_keys_and_leak_nothing,
    the_device_store_holds_no_more_than_the_budget,
    a_forked_child_cannot_reach_its_parents_data,
    scattered_pages_leave_mappings_for_the_program,
    the_simulator_retreats_when_the_program_takes_the_mappings,
    open_leases_work_in_system_calls_or_are_refused,
];

fn a_thread_older_than_the_simulator_can_use_it(mode: Mode) {
    let (tell, told) = channel::<Raw>();
    let elder = std::thread::spawn(move || told.recv().unwrap().get(0));
    let manager = mode.manager();
    let buffer = manager.alloc(WORDS).unwrap();
    Raw::of(&buffer).set(0, 8);
    let faults = manager.stats().host_faults;
    tell.send(Raw::of(&buffer)).unwrap();
    assert_eq!((elder.join().unwrap(), manager.stats().host_faults), (8, faults));
}

/// The bytes that each of our memory files with this name holds.
fn stores(name: &str) -> Vec<u64> {
    let files = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let named =
        |path: &_| std::fs::read_link(path).is_ok_and(|to| format!("{to:?}").contains(name));
    files.filter(named).map(|path| path.metadata().unwrap().blocks() * 512).collect()
}

fn mappings() -> String {
    std::fs::read_to_string("/proc/self/maps").unwrap()
}

fn many_managers_share_the_keys_and_leak_nothing(mode: Mode) {
    let make = |_| mode.manager().alloc(WORDS).unwrap();
    let buffers: Vec<ManagedBuffer<u64>> = (0..20).map(make).collect();
    assert!(mode.is_available());
    let all: Vec<Raw> = buffers.iter().map(|buffer| Raw::of(buffer)).collect();
    // To every manager but its own, a kernel is host code.
    on(&buffers[0].manager().stream().unwrap(), move || all.iter().for_each(|raw| raw.set(0, 1)));
    let faults: Vec<u64> = buffers.iter().map(|buffer| buffer.manager().stats().faults).collect();
    assert_eq!((faults[0], faults.iter().sum()), (1, 1u64));
    assert!(buffers.iter().all(|buffer| Raw::of(buffer).get(0) == 1));
    assert_eq!(stores("memfd:um-").len(), 60);
    drop(buffers);
    assert_eq!(stores("memfd:um-"), []);
    assert!(!mappings().contains("memfd:um-"));
}

fn the_device_store_holds_no_more_than_the_budget(mode: Mode) {
    let budget = (2 * FRAMES * PAGE) as u64;
    let manager = manager(mode.options(), Config { budget: Some(budget), ..config() });
    let buffer = manager.alloc(1 << 37).unwrap();
    let raw = Raw::of(&buffer);
    on(&manager.stream().unwrap(), move || (0..100).for_each(|n| raw.set(n << 30, n as u64)));
    assert_eq!((stores("um-device"), stores("um-host")), (vec![budget], vec![68 * PAGE as u64]));
    manager.set_budget(Device(0), budget / 2).unwrap();
    assert_eq!(stores("um-device"), [budget / 2]);
    assert!((0..100).all(|n| raw.get(n << 30) == n as u64));
}

/// Runs `body` in a fork, and gives its wait status.
fn forked(body: impl FnOnce()) -> i32 {
    // SAFETY: the other threads are idle, so the child finds no lock held.
    unsafe {
        let (child, mut status) = (libc::fork(), 0);
        if child == 0 {
            libc::alarm(20);
            body();
            libc::_exit(0);
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        status
    }
}

fn a_forked_child_cannot_reach_its_parents_data(mode: Mode) {
    let manager = mode.manager();
    let mut buffer = manager.alloc_from_iter(std::iter::repeat_n(1u64, 4 * WORDS)).unwrap();
    let (raw, stream) = (Raw::of(&buffer), manager.stream().unwrap());
    raw.set(0, 1);
    on(&stream, move || raw.set(WORDS, 1));
    let host = Raw(buffer.write(2 * WORDS..).unwrap().as_mut_ptr() as usize);
    let window = Raw(buffer.lease_mut(3 * WORDS.., &stream).unwrap().as_mut_ptr() as usize);
    manager.synchronize().unwrap();
    std::thread::sleep(std::time::Duration::from_millis(20));

    for target in [raw, Raw(raw.at(WORDS) as usize), host, window] {
        assert_eq!(libc::WTERMSIG(forked(|| target.set(0, 2))), libc::SIGSEGV);
    }
    let mut inherited = Some(buffer);
    let status = forked(|| {
        let mut buffer = inherited.take().unwrap();
        assert_eq!(launch(&stream, (), |()| ()).unwrap_err().kind(), ErrorKind::DeviceLost);
        // This page is on the host already, so its view needs no step.
        let refusal = buffer.write(2 * WORDS..2 * WORDS + 1).unwrap_err();
        assert!(refusal.to_string().contains("forked"), "{refusal}");
        drop(buffer);
        let own = mode.manager().alloc(WORDS).unwrap();
        Raw::of(&own).set(0, 2);
        assert_eq!(own.to_vec().unwrap()[0], 2);
    });
    assert_eq!(status, 0);
    assert!(inherited.unwrap().to_vec().unwrap().iter().all(|word| *word == 1));
    // A child that exits normally drops the manager, whose threads it does not have.
    let mut last = Some((manager, stream));
    assert_eq!(forked(|| drop(last.take())), 0);
}

fn mapping_limit() -> usize {
    std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap().trim().parse().unwrap()
}

fn scattered_pages_leave_mappings_for_the_program(mode: Mode) {
    // The modes differ in nothing that counts here, so one of them pays for the full limit.
    let pages = if mode == Mode::Flips { (mapping_limit() * 2 / 5).min(30_000) } else { 1000 };
    let manager = manager(mode.options(), Config { page_bytes: None, ..config() });
    let stride = 2 * manager.page_size() as usize / 8;
    let buffer = manager.alloc(pages * stride).unwrap();
    let raw = Raw::of(&buffer);
    (0..pages).for_each(|n| raw.set(n * stride, n as u64));
    assert!(mappings().lines().count() < mapping_limit() * 3 / 4);
    assert!((0..pages).step_by(100).all(|n| raw.get(n * stride) == n as u64));
}

fn the_simulator_retreats_when_the_program_takes_the_mappings(mode: Mode) {
    const PAGES: usize = 1000;
    let manager = mode.manager();
    let buffer = manager.alloc(2 * PAGES * WORDS).unwrap();
    let raw = Raw::of(&buffer);
    raw.set(0, 0);
    let taken = mapping_limit() - mappings().lines().count() - PAGES;
    // SAFETY: the mappings are new, and are never used.
    unsafe {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let base = libc::mmap(std::ptr::null_mut(), taken * PAGE, libc::PROT_NONE, flags, -1, 0);
        for n in (1..taken).step_by(2) {
            assert_eq!(libc::mprotect(base.add(n * PAGE), PAGE, libc::PROT_READ), 0);
        }
    }
    (0..PAGES).for_each(|n| raw.set(2 * n * WORDS, n as u64));
    let faults = manager.stats().host_faults;
    for n in 0..PAGES {
        assert_eq!(raw.get(2 * n * WORDS), n as u64);
        if n % 10 == 0 {
            std::thread::Builder::new()
                .stack_size((n + 64) << 12)
                .spawn(|| ())
                .unwrap()
                .join()
                .unwrap();
        }
    }
    assert_eq!(manager.stats().host_faults, faults, "a shed mapping reached the engine");
}

fn open_leases_work_in_system_calls_or_are_refused(mode: Mode) {
    // One mode pays for it, and only where the limit is the usual one.
    if mode != Mode::Flips || mapping_limit() > 100_000 {
        return;
    }
    let small_pages =
        Config { page_bytes: Some(4096), budget: Some(FRAMES as u64 * 4096), ..config() };
    let (manager, count) = (manager(mode.options(), small_pages), mapping_limit() / 2);
    let (buffer, stream) =
        (manager.alloc::<u64>(2 * count * 512).unwrap(), manager.stream().unwrap());
    let lease = |n: usize| buffer.lease(2 * n * 512..(2 * n + 1) * 512, &stream);
    let sink = tempfile::tempfile().unwrap();
    // SAFETY: the system checks the address.
    let is_readable =
        |at: *const u64| unsafe { libc::pwrite(sink.as_raw_fd(), at.cast(), 1, 0) } == 1;
    let open: Vec<_> = (0..count).map_while(|n| lease(n).ok()).collect();
    assert!(open.len() > count / 2 && open.iter().all(|lease| is_readable(lease.as_ptr())));
    assert!(lease(open.len()).unwrap_err().to_string().contains("vm.max_map_count"));

    // The next lease sheds their mappings, and a later one gets its own back.
    let next = open.len();
    drop(open);
    assert!([next, FRAMES + 1].into_iter().all(|n| is_readable(lease(n).unwrap().as_ptr())));
}

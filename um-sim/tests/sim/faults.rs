//! Raw pointers, one access after another.

use std::io::{Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::mpsc::channel;

use um_core::policy::{Page, Policy};
use um_core::{Advice, Device, Residence};
use um_sim::launch;

use crate::rig::{FRAMES, Mode, Newest, PAGE, Raw, WORDS, config, manager, on, with_policy};
use crate::{Case, cases};

pub const TESTS: &[Case<fn(Mode)>] = cases![
    a_page_follows_the_side_that_touches_it,
    only_written_pages_are_copied_back,
    pointers_in_the_data_work_on_every_side,
    readers_share_a_read_mostly_page_until_one_writes,
    system_calls_work_on_a_view_while_kernels_fault,
    managed_memory_can_be_the_source_of_a_copy,
    other_signals_wait_until_a_fault_is_served,
    a_policy_may_allocate_and_panic,
    a_file_is_read_through_faults,
    sampling_shows_hits_to_the_policy,
    three_devices_need_no_keys,
    freed_and_discarded_bytes_read_as_zero_at_once,
];

pub const KEY_TESTS: &[Case<fn(Mode)>] =
    cases![counts_are_exact_while_a_kernel_runs, page_tables_are_filled_as_they_are_without_keys];

fn page_tables_are_filled_as_they_are_without_keys(mode: Mode) {
    fn minor_faults() -> i64 {
        // SAFETY: all zeros is a valid result, and the call only fills it in.
        unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            usage.ru_minflt
        }
    }
    let [with, without] = [mode, Mode::Flips].map(|mode| {
        let manager = mode.manager();
        let buffer = manager.alloc::<u64>(WORDS).unwrap();
        let raw = Raw::of(&buffer);
        on(&manager.stream().unwrap(), move || {
            raw.set(0, 1);
            let before = minor_faults();
            (0..WORDS).step_by(512).for_each(|index| raw.set(index, 1));
            minor_faults() - before
        })
    });
    assert!(with <= without + 4, "{with} minor faults with keys, and {without} without");
}

fn a_page_follows_the_side_that_touches_it(mode: Mode) {
    let manager = mode.manager();
    let (buffer, stream) = (manager.alloc::<u64>(WORDS).unwrap(), manager.stream().unwrap());
    let raw = Raw::of(&buffer);
    raw.set(5, 77);
    let before = manager.stats();
    for _ in 0..50 {
        assert_eq!(on(&stream, move || raw.get(5)), 77);
        assert_eq!(on(&stream, move || raw.get(5)), 77);
        assert_eq!(buffer.residency(Device(0)).unwrap(), [Residence::Resident]);
        assert_eq!(raw.get(5), 77);
        assert_eq!(buffer.residency(Device(0)).unwrap(), [Residence::Elsewhere]);
    }
    let stats = manager.stats();
    assert_eq!((stats.faults, stats.host_faults - before.host_faults), (50, 50));
    assert_eq!((stats.bytes_to_device, stats.bytes_to_host), (50 * PAGE as u64, 0));
}

/// The stream starts after this thread has the host's rights, and so inherits them.
fn counts_are_exact_while_a_kernel_runs(mode: Mode) {
    let manager = mode.manager();
    let buffer = manager.alloc::<u64>(WORDS).unwrap();
    let raw = Raw::of(&buffer);
    raw.set(0, 3);
    let stream = manager.stream().unwrap();
    let ((ask, asked), (tell, told)) = (channel::<()>(), channel());
    launch(&stream, (), move |()| asked.iter().for_each(|()| tell.send(raw.get(0)).unwrap()))
        .unwrap();
    for _ in 0..200 {
        ask.send(()).unwrap();
        assert_eq!((told.recv().unwrap(), raw.get(0)), (3, 3));
    }
    drop(ask);
    stream.synchronize().unwrap();
    assert_eq!((manager.stats().faults, manager.stats().host_faults), (200, 201));
}

fn only_written_pages_are_copied_back(mode: Mode) {
    let manager = mode.manager();
    let buffer = manager.alloc_from_iter(0..(3 * FRAMES * WORDS) as u64).unwrap();
    let (raw, stream) = (Raw::of(&buffer), manager.stream().unwrap());
    on(&stream, move || {
        for page in 0..3 * FRAMES {
            assert_eq!(raw.get(page * WORDS), (page * WORDS) as u64);
            if page % 4 == 0 {
                raw.set(page * WORDS, 1);
            }
        }
    });
    let view = buffer.read(..).unwrap();
    assert_eq!(view.iter().step_by(WORDS).filter(|word| **word == 1).count(), 12);
    let stats = manager.stats();
    assert_eq!((stats.faults, stats.evictions, stats.bytes_to_host), (48, 32, 12 * PAGE as u64));
}

fn pointers_in_the_data_work_on_every_side(mode: Mode) {
    const NODES: usize = 101;
    let manager = manager(mode.options().devices(2), config());
    let buffer = manager.alloc::<u64>(NODES * WORDS / 2).unwrap();
    let raw = Raw::of(&buffer);
    let node = |index: usize| index * 37 % NODES * WORDS / 2;
    for index in 0..NODES - 1 {
        raw.set(node(index), raw.at(node(index + 1)) as u64);
    }
    let walk = move || {
        let next = |node: &Raw| Some(Raw(node.get(0) as usize)).filter(|next| next.0 != 0);
        let visit = |node: Raw| (node.set(1, node.get(1) + 1), node.get(1)).1;
        std::iter::successors(Some(raw), next).map(visit).sum::<u64>()
    };
    for (round, device) in [(1, 0), (2, 1), (3, 0)] {
        assert_eq!(on(&manager.stream_on(Device(device)).unwrap(), walk), round * NODES as u64);
    }
    assert_eq!(walk(), 4 * NODES as u64);
    let stats = manager.stats();
    assert!(stats.evictions > 0 && stats.bytes_between_devices > 0, "{stats:?}");
}

fn readers_share_a_read_mostly_page_until_one_writes(mode: Mode) {
    let manager = manager(mode.options().devices(2), config());
    let buffer = manager.alloc_from_iter(0..WORDS as u64).unwrap();
    buffer.advise(.., Advice::ReadMostly).unwrap();
    let (raw, streams) = (Raw::of(&buffer), [0, 1].map(|n| manager.stream_on(Device(n)).unwrap()));
    let everyone_reads = |value| {
        for _ in 0..5 {
            streams.iter().for_each(|stream| assert_eq!(on(stream, move || raw.get(9)), value));
            assert_eq!(raw.get(9), value);
        }
    };
    everyone_reads(9);
    assert_eq!(manager.stats().faults, 2);
    on(&streams[1], move || raw.set(9, 10));
    everyone_reads(10);
    assert_eq!(manager.stats().faults, 3);
}

fn system_calls_work_on_a_view_while_kernels_fault(mode: Mode) {
    let manager = mode.manager();
    let mut buffer = manager.alloc::<u64>(2 * WORDS).unwrap();
    let (raw, stream) = (Raw::of(&buffer), manager.stream().unwrap());
    on(&stream, move || (0..2 * WORDS).for_each(|index| raw.set(index, index as u64)));
    let mut file = tempfile::tempfile().unwrap();
    // SAFETY: the kernel checks the pointer.
    assert_eq!(unsafe { libc::write(file.as_raw_fd(), raw.at(0).cast(), 8) }, -1);

    let mut view = buffer.write(1..).unwrap();
    on(&stream, move || raw.set(0, 99));
    file.write_all(bytemuck::cast_slice(&view)).unwrap();
    view.fill(0);
    file.rewind().unwrap();
    assert_eq!(file.read(bytemuck::cast_slice_mut(&mut view)).unwrap(), 2 * PAGE - 8);
    drop(view);
    assert!(buffer.to_vec().unwrap().into_iter().eq([99].into_iter().chain(1..2 * WORDS as u64)));
}

/// A fault under the manager's lock would never be served.
fn managed_memory_can_be_the_source_of_a_copy(mode: Mode) {
    let manager = mode.manager();
    let source = manager.alloc::<u64>(4 * WORDS).unwrap();
    let (raw, stream) = (Raw::of(&source), manager.stream().unwrap());
    let on_device = |value| {
        on(&stream, move || (0..4).for_each(|page| raw.set(page * WORDS, value)));
        // SAFETY: nothing writes to the source while a slice is in use.
        unsafe { std::slice::from_raw_parts(raw.at(0), 4 * WORDS) }
    };
    let mut copy = manager.alloc_from_slice(on_device(1)).unwrap();
    assert_eq!(copy.to_vec().unwrap().iter().sum::<u64>(), 4);
    copy.copy_from_slice(on_device(2)).unwrap();
    copy.extend_from_slice(on_device(3)).unwrap();
    assert_eq!(copy.to_vec().unwrap().iter().sum::<u64>(), 20);
}

/// Their handlers would have to run on what is left of the small signal stack.
fn other_signals_wait_until_a_fault_is_served(mode: Mode) {
    thread_local!(static HANDLED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
    extern "C" fn roomy(_: i32) {
        HANDLED.set(std::hint::black_box([true; 64 << 10])[0]);
    }
    let (tell, told) = channel::<libc::pthread_t>();
    let told = Arc::new(std::sync::Mutex::new(told));
    let interrupting = move || {
        let told = told.clone();
        Newest::calling(move || {
            let thread = told.lock().unwrap().recv().unwrap();
            // SAFETY: that thread is waiting for this fault.
            unsafe { libc::pthread_kill(thread, libc::SIGUSR1) };
        })
    };
    // SAFETY: the handler only sets a flag.
    unsafe { libc::signal(libc::SIGUSR1, roomy as *const () as usize) };
    let manager = manager(mode.options(), with_policy(interrupting));
    let buffer = manager.alloc::<u64>(WORDS).unwrap();
    let raw = Raw::of(&buffer);
    assert!(on(&manager.stream().unwrap(), move || {
        // SAFETY: the call has no argument.
        tell.send(unsafe { libc::pthread_self() }).unwrap();
        raw.set(0, 1);
        HANDLED.get()
    }));
}

fn a_policy_may_allocate_and_panic(mode: Mode) {
    let failing = || {
        let mut hoard = Vec::new();
        Newest::calling(move || match hoard.len() {
            20 => std::panic::resume_unwind(Box::new("a bug")),
            _ => hoard.push(vec![1u8; 1 << 20]),
        })
    };
    let manager = manager(mode.options(), with_policy(failing));
    let buffer = manager.alloc::<u64>(40 * WORDS).unwrap();
    let raw = Raw::of(&buffer);
    on(&manager.stream().unwrap(), move || (0..40).for_each(|n| raw.set(n * WORDS, n as u64)));
    assert!((0..40).all(|n| raw.get(n * WORDS) == n as u64));
    assert_eq!(manager.stats().policy_errors, 1);
}

fn a_file_is_read_through_faults(mode: Mode) {
    let len = 20 * WORDS + 3;
    let words: Vec<u64> = (0..len as u64).collect();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&[b"odd", bytemuck::cast_slice(&words)].concat()).unwrap();
    let manager = mode.manager();
    let buffer = manager.map_file::<u64>(file.path(), 3, len).unwrap();
    let raw = Raw::of(&buffer);
    let matches = move || (0..len).rev().step_by(61).all(|index| raw.get(index) == index as u64);
    assert!(on(&manager.stream().unwrap(), matches) && matches());
}

struct CountingHits(Newest, Arc<AtomicU32>);

impl Policy for CountingHits {
    fn hit(&mut self, _: Page) {
        self.1.fetch_add(1, SeqCst);
    }

    fn insert(&mut self, page: Page) {
        self.0.insert(page);
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.0.victim(evictable)
    }

    fn remove(&mut self, page: Page) {
        self.0.remove(page);
    }
}

fn sampling_shows_hits_to_the_policy(mode: Mode) {
    for (period, expected) in [(0, 0), (1, 11), (4, 3)] {
        let hits = Arc::new(AtomicU32::new(0));
        let counter = hits.clone();
        let policy = move || CountingHits(Newest::calling(|| ()), counter.clone());
        let manager = manager(mode.options().sample_hits(period), with_policy(policy));
        let buffer = manager.alloc::<u64>(12 * WORDS).unwrap();
        let raw = Raw::of(&buffer);
        let hot_and_cold = move || (0..12).map(|page| raw.get(page * WORDS) + raw.get(0)).sum();
        assert_eq!(on::<u64>(&manager.stream().unwrap(), hot_and_cold), 0);
        assert_eq!((hits.load(SeqCst), manager.stats().faults), (expected, 12));
    }
}

fn three_devices_need_no_keys(mode: Mode) {
    let manager = manager(mode.options().devices(3), config());
    let buffer = manager.alloc::<u64>(WORDS).unwrap();
    let raw = Raw::of(&buffer);
    for device in (0..3).map(Device) {
        on(&manager.stream_on(device).unwrap(), move || raw.set(0, raw.get(0) + 1));
        assert_eq!(buffer.residency(device).unwrap(), [Residence::Resident]);
    }
    assert_eq!((raw.get(0), manager.stats().bytes_between_devices), (3, 2 * PAGE as u64));
}

fn freed_and_discarded_bytes_read_as_zero_at_once(mode: Mode) {
    let manager = mode.manager();
    for len in [100, WORDS].repeat(20) {
        let mut buffer = manager.alloc::<u64>(len).unwrap();
        let raw = Raw::of(&buffer);
        assert_eq!(raw.get(0), 0);
        raw.set(0, 1);
        buffer.discard(..).unwrap();
        assert_eq!(raw.get(0), 0);
        raw.set(0, 2);
    }
}

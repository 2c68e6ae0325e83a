//! Faults that meet other faults, migrations and leases.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::channel;
use std::time::Duration;

use um_core::{Device, Location, Manager};
use um_sim::launch;

use crate::rig::{FRAMES, Mode, Newest, Raw, WORDS, manager, on, with_policy};
use crate::{Case, cases};

pub const TESTS: &[Case<fn(Mode)>] = cases![
    one_instruction_gets_four_pages,
    threads_do_not_steal_each_others_pages_for_ever,
    migration_tears_no_read_and_loses_no_write,
    a_leased_kernel_may_fault_while_its_pages_are_evicted,
    a_kernel_keeps_a_freed_buffer_when_faults_begin,
];

/// Copies the 8 bytes that straddle the start of one page to the start of another.
fn straddling_copy(raw: Raw, from: usize, to: usize) {
    let (from, to) = (raw.at(from * WORDS) as usize - 4, raw.at(to * WORDS) as usize - 4);
    // SAFETY: both places lie within the buffer, and belong to this thread.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("movsq", inout("rsi") from => _, inout("rdi") to => _);
        #[cfg(not(target_arch = "x86_64"))]
        (to as *mut u64).write_unaligned((from as *const u64).read_unaligned());
    }
}

/// Each thread copies across its own 40 pages, under the worst policy for it. Returns the faults.
fn straddle_in_threads(mode: Mode, threads: usize) -> u64 {
    let manager = manager(mode.options(), with_policy(|| Newest::calling(|| ())));
    let mut buffer = manager.alloc::<u64>(threads * 40 * WORDS).unwrap();
    for group in 0..threads * 10 {
        buffer.write((4 * group + 1) * WORDS..).unwrap()[0] = group as u64 + 1;
    }
    let raw = Raw::of(&buffer);
    let together = Arc::new(std::sync::Barrier::new(threads));
    for thread in 0..threads {
        let together = together.clone();
        launch(&manager.stream().unwrap(), (), move |()| {
            together.wait();
            (thread * 10..thread * 10 + 10)
                .for_each(|n| straddling_copy(raw, 4 * n + 1, 4 * n + 3));
        })
        .unwrap();
    }
    manager.synchronize().unwrap();
    assert!((0..threads * 10).all(|n| raw.get((4 * n + 3) * WORDS) == n as u64 + 1));
    manager.stats().faults
}

fn one_instruction_gets_four_pages(mode: Mode) {
    assert_eq!(straddle_in_threads(mode, 1), 40);
}

fn threads_do_not_steal_each_others_pages_for_ever(mode: Mode) {
    let faults = straddle_in_threads(mode, 6);
    assert!(faults < 8 * 240, "{faults} faults for 240 pages");
}

fn migration_tears_no_read_and_loses_no_write(mode: Mode) {
    let manager = mode.manager();
    let buffer = manager.alloc_from_iter(std::iter::repeat_n(7u64, WORDS)).unwrap();
    let other = manager.alloc_from_iter(std::iter::repeat_n(8u64, WORDS)).unwrap();
    let (raw, stop) = (Raw::of(&buffer), Arc::new(AtomicBool::new(false)));
    let (stopped, (tell, told)) = (stop.clone(), channel());
    launch(&manager.stream().unwrap(), (), move |()| {
        let mut count = 7;
        while !stopped.load(SeqCst) {
            assert_eq!((raw.get(0), raw.get(WORDS - 1)), (count, 7));
            count += 1;
            raw.set(0, count);
            if count % 512 == 0 {
                std::thread::yield_now();
            }
        }
        tell.send(count).unwrap();
    })
    .unwrap();
    // The other buffer leaves different bytes in the frames.
    while manager.stats().bytes_to_host < 100 * 8 * WORDS as u64
        && told.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty)
    {
        buffer.evict(..).unwrap();
        other.prefetch(.., Device(0)).unwrap();
        other.evict(..).unwrap();
        buffer.prefetch(.., Location::Host).unwrap();
        std::thread::sleep(Duration::from_micros(200));
    }
    stop.store(true, SeqCst);
    manager.synchronize().unwrap();
    assert_eq!(raw.get(0), told.recv().unwrap());
}

fn a_leased_kernel_may_fault_while_its_pages_are_evicted(mode: Mode) {
    let manager = mode.manager();
    let mut leased = manager.alloc::<u64>(4 * WORDS).unwrap();
    let other = manager.alloc_from_iter(std::iter::repeat_n(1u64, 3 * FRAMES * WORDS)).unwrap();
    let (raw, stream) = (Raw::of(&other), manager.stream().unwrap());
    let mut lease = leased.lease_mut(.., &stream).unwrap();
    launch(&stream, &mut lease, move |words| {
        std::thread::sleep(Duration::from_millis(20));
        for page in 0..3 * FRAMES {
            words[page % 4 * WORDS] += raw.get(page * WORDS);
        }
    })
    .unwrap();
    drop(lease);
    // This waits for the kernel, whose first fault waits for this.
    drop(other.lease(..FRAMES * WORDS, &manager.stream().unwrap()).unwrap());
    assert!(leased.read(..).unwrap().iter().step_by(WORDS).all(|sum| *sum == 12));
}

fn sum_slowly_and_free(manager: &Manager) -> std::sync::mpsc::Receiver<u64> {
    let (stream, (tell, told)) = (manager.stream().unwrap(), channel());
    let buffer = manager.alloc_from_iter(std::iter::repeat_n(1u64, WORDS)).unwrap();
    launch(&stream, &buffer.lease(.., &stream).unwrap(), move |words| {
        std::thread::sleep(Duration::from_millis(50));
        tell.send(words.iter().sum()).unwrap();
    })
    .unwrap();
    told
}

/// The first buffer is freed before any raw pointer exists, and the second after.
fn a_kernel_keeps_a_freed_buffer_when_faults_begin(mode: Mode) {
    let manager = mode.manager();
    for _ in 0..2 {
        let sum = sum_slowly_and_free(&manager);
        let next = manager.alloc::<u64>(WORDS).unwrap();
        let raw = Raw::of(&next);
        on(&manager.stream().unwrap(), move || raw.set(0, 1000));
        assert_eq!(sum.recv().unwrap(), WORDS as u64);
    }
}

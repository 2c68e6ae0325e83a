//! Faults that are not ours, or cannot be served, end the process as usual.

use std::hint::black_box;
use std::sync::OnceLock;

use libc::{SIGABRT, SIGSEGV};
use um_core::{Config, ManagedBuffer};

use crate::child::run;
use crate::rig::{Mode, Newest, PAGE, Raw, WORDS, config, manager, on, with_policy};
use crate::{Case, cases};

pub const TESTS: &[Case<fn()>] = cases![
    foreign_faults_still_kill,
    earlier_handlers_get_foreign_faults,
    errno_and_the_mask_survive_faults,
    a_stack_overflow_is_still_reported,
    a_fault_that_cannot_be_served_says_why,
];

pub const CHILDREN: &[Case<fn(Mode)>] = cases![
    wild_pointer,
    wild_pointer_with_no_handler,
    raised,
    raised_with_no_handler,
    plain_handler,
    siginfo_handler,
    recovering_handler,
    overflow,
    overflow_in_a_kernel,
    past_the_end,
    write_to_a_file,
    shrunken_file,
    run_as_code,
    past_the_host_limit,
    policy_touches_managed_memory,
];

fn foreign_faults_still_kill() {
    for name in ["wild_pointer", "wild_pointer_with_no_handler", "raised", "raised_with_no_handler"]
    {
        run(name, Mode::Flips).assert_killed(SIGSEGV, "");
    }
}

fn earlier_handlers_get_foreign_faults() {
    assert_eq!(run("plain_handler", Mode::Flips).status.code(), Some(SIGSEGV));
    assert_eq!(run("siginfo_handler", Mode::Flips).status.code(), Some(WILD.0 as i32));
}

fn errno_and_the_mask_survive_faults() {
    run("recovering_handler", Mode::Flips).assert_success();
}

fn a_stack_overflow_is_still_reported() {
    for name in ["overflow", "overflow_in_a_kernel"] {
        run(name, Mode::Flips).assert_killed(SIGABRT, "has overflowed its stack");
    }
}

fn a_fault_that_cannot_be_served_says_why() {
    for mode in Mode::ALL.into_iter().filter(|mode| mode.is_available()) {
        for (name, message) in [
            ("past_the_end", "outside every buffer"),
            ("write_to_a_file", "a file-backed buffer was written"),
            ("shrunken_file", "changed while it backed a buffer"),
            ("run_as_code", "cannot be run as code"),
            ("past_the_host_limit", "host memory limit"),
            ("policy_touches_managed_memory", "policy"),
        ] {
            run(name, mode).assert_killed(SIGSEGV, message);
        }
    }
}

const WILD: Raw = Raw(64);

/// A buffer that has had a fault served.
fn served(mode: Mode) -> ManagedBuffer<u64> {
    let buffer = mode.manager().alloc(WORDS).unwrap();
    Raw::of(&buffer).set(0, 1);
    buffer
}

fn set_handler(handler: usize, flags: i32) {
    // SAFETY: callers give flags that fit the handler.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler, flags);
        assert_eq!(libc::sigaction(SIGSEGV, &action, std::ptr::null_mut()), 0);
    }
}

fn wild_pointer(mode: Mode) {
    let _buffer = served(mode);
    WILD.get(0);
}

fn wild_pointer_with_no_handler(mode: Mode) {
    set_handler(libc::SIG_DFL, 0);
    wild_pointer(mode);
}

fn raised(mode: Mode) {
    let _buffer = served(mode);
    // SAFETY: the call takes no pointer.
    unsafe { libc::raise(SIGSEGV) };
}

fn raised_with_no_handler(mode: Mode) {
    set_handler(libc::SIG_DFL, 0);
    raised(mode);
}

fn plain_handler(mode: Mode) {
    extern "C" fn handler(signal: i32) {
        // SAFETY: a handler may call it.
        unsafe { libc::_exit(signal) }
    }
    set_handler(handler as *const () as usize, 0);
    wild_pointer(mode);
}

fn siginfo_handler(mode: Mode) {
    extern "C" fn handler(_: i32, info: &libc::siginfo_t, _: usize) {
        // SAFETY: a fault has an address, and a handler may call `_exit`.
        unsafe { libc::_exit(info.si_addr() as i32) }
    }
    set_handler(handler as *const () as usize, libc::SA_SIGINFO);
    wild_pointer(mode);
}

fn recovering_handler(mode: Mode) {
    extern "C" fn handler(_: i32, info: &libc::siginfo_t, _: usize) {
        // SAFETY: a handler may make these calls, and the address is that of the page below.
        unsafe {
            let mut mask = std::mem::zeroed();
            libc::pthread_sigmask(libc::SIG_BLOCK, std::ptr::null(), &mut mask);
            if libc::sigismember(&mask, libc::SIGUSR1) == 1 {
                libc::_exit(1);
            }
            libc::mprotect(info.si_addr(), 1, libc::PROT_READ);
            libc::close(-1);
        }
    }
    set_handler(handler as *const () as usize, libc::SA_SIGINFO);
    let buffer = mode.manager().alloc(2 * WORDS).unwrap();
    let (raw, flags) = (Raw::of(&buffer), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the mapping is new, and errno is this thread's.
    unsafe {
        let foreign = Raw(libc::mmap(std::ptr::null_mut(), 1, 0, flags, -1, 0) as usize);
        libc::__errno_location().write_volatile(libc::ENOTTY);
        assert_eq!([raw.get(0), foreign.get(0), raw.get(WORDS)], [0; 3]);
        assert_eq!(libc::__errno_location().read_volatile(), libc::ENOTTY);
    }
}

fn recurse(depth: u64) -> u64 {
    let frame = black_box([depth; 64]);
    if frame[0] == u64::MAX { 0 } else { recurse(depth + 1) + frame[1] }
}

fn overflow(mode: Mode) {
    let _buffer = served(mode);
    std::thread::spawn(|| recurse(0)).join().unwrap();
}

fn overflow_in_a_kernel(mode: Mode) {
    on(&served(mode).manager().stream().unwrap(), || recurse(0));
}

fn file_buffer(mode: Mode) -> (std::fs::File, ManagedBuffer<u64>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(PAGE as u64).unwrap();
    let buffer = mode.manager().map_file(file.path(), 0, WORDS).unwrap();
    (file.into_file(), buffer)
}

fn past_the_end(mode: Mode) {
    let (_file, buffer) = file_buffer(mode);
    Raw::of(&buffer).get(WORDS);
}

fn write_to_a_file(mode: Mode) {
    let (_file, buffer) = file_buffer(mode);
    Raw::of(&buffer).set(0, 1);
}

fn shrunken_file(mode: Mode) {
    let (file, buffer) = file_buffer(mode);
    file.set_len(0).unwrap();
    Raw::of(&buffer).get(0);
}

fn run_as_code(mode: Mode) {
    let buffer = served(mode);
    // SAFETY: none; the call is meant to fault before it runs anything.
    unsafe { std::mem::transmute::<usize, extern "C" fn()>(Raw::of(&buffer).0)() };
}

fn past_the_host_limit(mode: Mode) {
    let manager = manager(mode.options(), Config { host_limit: 4 * PAGE as u64, ..config() });
    // A fault cannot be refused, so pages first make way by moving to frames.
    let pages = 5 + manager.budget(um_core::Device(0)).unwrap() as usize / PAGE;
    let buffer = manager.alloc(pages * WORDS).unwrap();
    (0..pages).for_each(|page| Raw::of(&buffer).set(page * WORDS, 1));
}

fn policy_touches_managed_memory(mode: Mode) {
    static TARGET: OnceLock<Raw> = OnceLock::new();
    let nosy = || Newest::calling(|| TARGET.wait().set(WORDS, 1));
    let manager = manager(mode.options(), with_policy(nosy));
    let buffer = manager.alloc(2 * WORDS).unwrap();
    let raw = *TARGET.get_or_init(|| Raw::of(&buffer));
    on(&manager.stream().unwrap(), move || raw.get(0));
}

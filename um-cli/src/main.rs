//! The `um` executable.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use um_core::host;

fn main() -> std::process::ExitCode {
    um_cli::main(std::env::args_os()).into()
}

/// The system's allocator. When a `ulimit` is hit, it says so and exits, where Rust would abort.
struct Explaining;

#[global_allocator]
static ALLOCATOR: Explaining = Explaining;

fn explained(memory: *mut u8, bytes: usize) -> *mut u8 {
    // The message needs a little memory too.
    static EXPLAINING: AtomicBool = AtomicBool::new(false);
    if memory.is_null() && !EXPLAINING.swap(true, Relaxed) {
        if !host::limits_in_force().is_empty() {
            eprintln!("um: {}", host::refused(bytes as u64, "its tables"));
            // SAFETY: it has no precondition. Exit handlers could need locks that this thread holds.
            unsafe { libc::_exit(2) }
        }
        EXPLAINING.store(false, Relaxed);
    }
    memory
}

// SAFETY: every call, with its caller's promises, is passed on to the system's allocator.
unsafe impl GlobalAlloc for Explaining {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        explained(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        explained(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as above.
        explained(unsafe { System.realloc(memory, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

//! The `SIGSEGV` handler. It posts our faults to their service thread and passes on all others.
//!
//! It runs on a signal stack with about 4 KiB to spare, so it takes no lock, allocates nothing and
//! keeps its frames small. It stays installed for the life of the process.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::{io, mem, ptr};

use libc::{SIG_DFL, SIG_IGN, SIGSEGV, c_int, c_void, siginfo_t, ucontext_t};
use um_core::{Device, Error, ErrorKind, Location, Result};

use crate::keys::Keys;
use crate::mailbox::{Mailbox, Touch};
use crate::{registry, sys};

/// What a thread is doing. A back end is named by its mailbox.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Host,
    Kernel(*const Mailbox, Device),
    Service(*const Mailbox),
}

thread_local! {
    pub(crate) static ROLE: Cell<Role> = const { Cell::new(Role::Host) };
    /// The address of this thread's last fault, and the stamp that it was answered with.
    static LAST: Cell<(usize, u64)> = const { Cell::new((0, 0)) };
}

static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// Installs the handler, the first time.
pub(crate) fn install() -> Result<()> {
    static OUTCOME: OnceLock<Result<()>> = OnceLock::new();
    let install = || {
        PREVIOUS.get_or_init(current_action);
        // A stack overflow can only be reported from the alternate stack.
        set_action(on_signal as Handler as usize, libc::SA_SIGINFO | libc::SA_ONSTACK)
    };
    let explain = |cause: io::Error| {
        Error::with_source(ErrorKind::Unavailable, "the simulator cannot handle SIGSEGV", cause)
    };
    OUTCOME.get_or_init(|| install().map_err(explain)).clone()
}

fn current_action() -> libc::sigaction {
    // SAFETY: all zeros is a valid action, and the call only fills it in.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(SIGSEGV, ptr::null(), &mut action);
        action
    }
}

fn set_action(handler: usize, flags: c_int) -> io::Result<()> {
    // SAFETY: all zeros is a valid action, and both callers give flags that fit their handler.
    let result = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler, flags);
        // Another handler would have to share what is left of the small signal stack.
        libc::sigfillset(&mut action.sa_mask);
        libc::sigaction(SIGSEGV, &action, ptr::null_mut())
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

unsafe extern "C" fn on_signal(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `info` and `context`, and errno is this thread's.
    unsafe {
        let errno = *libc::__errno_location();
        // A signal from `kill` or `raise` has a code of 0 or less, and no address.
        let sent = (*info).si_code <= 0;
        if sent || !serve(&*info, context.cast()) {
            pass_on(signal, info, context, sent);
        }
        *libc::__errno_location() = errno;
    }
}

/// Returns whether the access should be tried again.
///
/// # Safety
///
/// The arguments must be those of the running handler, for a real fault.
unsafe fn serve(info: &siginfo_t, context: *mut ucontext_t) -> bool {
    const SEGV_PKUERR: c_int = 4;
    // SAFETY: a real fault has an address.
    let address = unsafe { info.si_addr() } as usize;
    let Some(mailbox) = registry::find(address) else {
        if registry::is_inherited(address) {
            sys::report("um: a forked process touched its parent's managed memory\n");
        }
        return false;
    };
    // In a shared library the first use of a thread-local may allocate. That is safe from here on:
    // the allocator never touches our addresses, so it is not what was interrupted.
    let by = match ROLE.get() {
        Role::Kernel(owner, device) if ptr::eq(owner, mailbox) => Location::Device(device),
        Role::Service(owner) if ptr::eq(owner, mailbox) => {
            sys::report("um: a policy, prefetcher or observer touched managed memory\n");
            return false;
        }
        _ => Location::Host,
    };
    if let Some(keys) = Keys::allocated().filter(|_| mailbox.keyed.load(SeqCst)) {
        // SAFETY: the caller's promise.
        if unsafe { keys.admit(context, by) } && info.si_code == SEGV_PKUERR {
            return true;
        }
    }
    // SAFETY: the caller's promise.
    let write = is_write(unsafe { &*context });
    let (last_address, last_stamp) = LAST.get();
    let last_stamp = if last_address == address { last_stamp } else { 0 };
    let thread = LAST.with(|last| last.as_ptr() as usize);
    let stamp = mailbox.ask(Touch { address, by, write, thread, last_stamp });
    LAST.set((address, stamp.unwrap_or(0)));
    stamp.is_some()
}

#[cfg(target_arch = "x86_64")]
fn is_write(context: &ucontext_t) -> Option<bool> {
    Some(context.uc_mcontext.gregs[libc::REG_ERR as usize] & 2 != 0)
}

#[cfg(not(target_arch = "x86_64"))]
fn is_write(_: &ucontext_t) -> Option<bool> {
    None
}

/// Does what would have happened without our handler.
///
/// # Safety
///
/// The arguments must be those of the running handler.
unsafe fn pass_on(signal: c_int, info: *mut siginfo_t, context: *mut c_void, sent: bool) {
    let Some(previous) = PREVIOUS.get() else { return };
    match (previous.sa_sigaction, previous.sa_flags) {
        (SIG_IGN, _) if sent => {}
        // The access is repeated when we return, and then ends the process.
        (SIG_DFL | SIG_IGN, _) => drop(set_action(SIG_DFL, 0)),
        // SAFETY: the flag says which of the two signatures the earlier handler has.
        (handler, flags) => unsafe {
            // It gets the mask that it asked for: if it jumps out, ours would stay in force.
            let mut mask = (*context.cast::<ucontext_t>()).uc_sigmask;
            if flags & libc::SA_NODEFER == 0 {
                libc::sigaddset(&mut mask, signal);
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
            libc::pthread_sigmask(libc::SIG_BLOCK, &previous.sa_mask, ptr::null_mut());
            if flags & libc::SA_RESETHAND != 0 {
                drop(set_action(SIG_DFL, 0));
            }
            if flags & libc::SA_SIGINFO != 0 {
                mem::transmute::<usize, Handler>(handler)(signal, info, context);
            } else {
                mem::transmute::<usize, unsafe extern "C" fn(c_int)>(handler)(signal);
            }
        },
    }
    // Rust's handler also restores the default and counts on a repeat. A sent signal has none, so
    // the process would live on, to die of its next managed fault.
    if sent && current_action().sa_sigaction == SIG_DFL {
        // SAFETY: `raise` may be called in a handler. The signal arrives when we return.
        unsafe { libc::raise(signal) };
    }
}

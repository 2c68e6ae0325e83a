//! The ends of streams and contexts, and captures.

use std::sync::atomic::Ordering::Relaxed;

use super::Call;
use crate::abi::{Handle, Outcome};
use crate::driver::{ask, real};
use crate::pager::Owner;
use crate::process::{self, INTERCEPTED};
use crate::summary::say;

/// Other modes forbid calls that um's own threads make meanwhile. This one only permits more.
const RELAXED: u32 = 2;

pub fn init(call: &Call) -> Outcome {
    INTERCEPTED.store(true, Relaxed);
    call.pass()
}

/// A capture mode to use in place of the program's. One that is not valid stays so.
pub fn relaxed(mode: u32) -> u32 {
    mode.max(RELAXED)
}

pub fn begin_relaxed(stream: Handle) -> Outcome {
    // SAFETY: the driver checks the handle.
    unsafe { real!(cuStreamBeginCapture_v2(Handle, u32))(stream, RELAXED) }.result()
}

pub fn change_capture(call: &Call, stream: Handle, issue: impl FnOnce() -> Outcome) -> Outcome {
    match process::lock() {
        Some(mut process) => process.streams.change_capture(call.stream(stream), issue),
        None => issue(),
    }
}

pub fn destroy_stream(call: &Call, stream: Handle) -> Outcome {
    if let Some(mut process) = process::lock() {
        // This fails only in a context that has failed, which the driver then reports.
        let _ = process.streams.destroy(stream);
    }
    call.pass()
}

pub fn destroy_context(call: &Call, context: Handle) -> Outcome {
    let Some(mut process) = process::lock() else { return call.pass() };
    // The driver refuses to destroy a primary context.
    if process.pager.as_ref().is_some_and(|pager| pager.context == context) {
        return call.pass();
    }
    process.streams.end_contexts(|lane| lane.context == context);
    call.pass()?;
    process.kernels.forget_all();
    let allocations = process.pager.iter_mut().flat_map(|pager| pager.allocations());
    let owned = allocations.filter(|allocation| allocation.owner == Owner::Context(context));
    let starts: Vec<_> = owned.map(|allocation| allocation.room.start).collect();
    starts.into_iter().try_for_each(|start| process.free(start, None))
}

pub fn destroy_green_context(call: &Call, green: Handle) -> Outcome {
    ask!(|out| cuCtxFromGreenCtx(out, green))
        .map_or_else(|_| call.pass(), |context| destroy_context(call, context))
}

/// A reset destroys the manager's streams with the program's, so paging ends. The next allocation
/// starts it anew.
pub fn reset_device(call: &Call, device: i32) -> Outcome {
    let Some(mut process) = process::lock() else { return call.pass() };
    if process.pager.as_ref().is_some_and(|pager| pager.device == device) {
        let _ = process.streams.wait_for_all(|| {});
        if let Some(pager) = &mut process.pager {
            let primary = Owner::Context(pager.context);
            if pager.allocations().any(|allocation| allocation.owner != primary) {
                say(
                    "the reset also frees the memory of pools and of other contexts, which CUDA keeps",
                );
            }
        }
        process.report();
        process.streams.end_contexts(|_| true);
        process.pager = None;
        (process.holders, process.graphs, process.pools.usage) = Default::default();
    }
    process.streams.end_contexts(|lane| lane.device == device);
    process.kernels.forget_all();
    call.pass()
}

/// The last release destroys a primary context, unless the manager holds it.
pub fn release_device(call: &Call, device: i32) -> Outcome {
    let Some(mut process) = process::lock() else { return call.pass() };
    if process.pager.as_ref().is_none_or(|pager| pager.device != device) {
        process.streams.end_contexts(|lane| lane.device == device);
    }
    call.pass()
}

pub fn enable_peer(call: &Call) -> Outcome {
    let text = "cuCtxEnablePeerAccess does not cover paged memory: a kernel on another device \
                fails if it touches any";
    call.then(|process| process.notes.say_once(call.name, text))
}

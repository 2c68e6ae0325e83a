//! Contexts, each thread's current one, and peer access between them.

use std::cell::RefCell;

use super::abi::Out;
use super::space::{Holder, Kind};
use super::{Driver, Outcome, State, queue};
use crate::Code;

pub(crate) struct Context {
    pub device: usize,
    pub primary: bool,
    /// The sticky error that every later call returns.
    pub lost: Option<Code>,
    /// A bit for each device whose plain allocations its kernels may use.
    pub peers: u32,
    retains: u64,
}

impl Context {
    fn new(device: usize, primary: bool) -> Self {
        Self { device, primary, lost: None, peers: 0, retains: 0 }
    }

    pub fn health(&self) -> Outcome {
        self.lost.map_or(Ok(()), Err)
    }

    pub fn survives_reset(&mut self) -> bool {
        (self.lost, self.peers) = (None, 0);
        self.primary
    }
}

thread_local!(static STACK: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) });
thread_local!(static CURRENT: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });

/// The calling thread's context, or 0. It still answers while the thread's destructors run.
pub(super) fn current() -> u64 {
    CURRENT.get()
}

/// A device's primary context has the same handle whenever it is alive.
fn primary_handle(device: usize) -> u64 {
    0x1000 + device as u64 * 16
}

impl State {
    /// The device of the current context, for calls that need one.
    pub(super) fn current_device(&self) -> usize {
        self.contexts[&current()].device
    }

    fn context(&mut self, handle: u64) -> Outcome<&mut Context> {
        if !self.contexts.contains_key(&handle) {
            return self.refuse(Code::INVALID_CONTEXT, format!("{handle:#x} is no live context"));
        }
        self.contexts.get_mut(&handle).ok_or(Code::INVALID_CONTEXT)
    }
}

pub(super) fn retain_primary(d: &mut Driver, out: Out<u64>, device: i32) -> Outcome {
    let device = d.device(device)?;
    out.put(primary_handle(device))?;
    d.contexts.entry(primary_handle(device)).or_insert(Context::new(device, true)).retains += 1;
    Ok(())
}

pub(super) fn release_primary(d: &mut Driver, device: i32) -> Outcome {
    let handle = primary_handle(d.device(device)?);
    if d.context(handle)?.retains == 1 {
        queue::finish_all(d, Some(handle));
    }
    let context = d.context(handle)?;
    context.retains -= 1;
    if context.retains == 0 {
        d.contexts.remove(&handle);
    }
    Ok(())
}

pub(super) fn primary_state(d: &mut Driver, device: i32, flags: Out<u32>, on: Out<i32>) -> Outcome {
    flags.put(0)?;
    on.put(d.contexts.contains_key(&primary_handle(d.device(device)?)).into())
}

pub(super) fn create(d: &mut Driver, out: Out<u64>, _flags: u32, device: i32) -> Outcome {
    let (device, handle) = (d.device(device)?, d.new_handle());
    out.put(handle)?;
    d.contexts.insert(handle, Context::new(device, false));
    push(d, handle)
}

pub(super) fn destroy(d: &mut Driver, handle: u64) -> Outcome {
    if d.context(handle)?.primary {
        return d.refuse(Code::INVALID_CONTEXT, "cuCtxDestroy of a primary context");
    }
    empty(d, handle);
    d.contexts.remove(&handle);
    if current() == handle {
        CURRENT.set(below());
    }
    Ok(())
}

pub(super) fn reset_primary(d: &mut Driver, device: i32) -> Outcome {
    let handle = primary_handle(d.device(device)?);
    empty(d, handle);
    d.contexts.entry(handle).and_modify(|context| _ = context.survives_reset());
    Ok(())
}

/// Ends all that a context owns. Pools' memory and mappings belong to the device, and stay.
fn empty(d: &mut Driver, context: u64) {
    queue::finish_all(d, Some(context));
    let outlives = |kind: &Kind| {
        matches!(kind, Kind::Mapped(_) | Kind::Device { holder: Holder::Pool(_), .. })
    };
    let areas =
        d.memory.areas.values().filter(|area| area.context == context && !outlives(&area.kind));
    for start in areas.map(|area| area.range.start).collect::<Vec<_>>() {
        d.memory.remove(start);
        d.variables.retain(|_, address| *address != start);
    }
    d.programs.unload_from(context);
    d.end_streams_and_events(context);
}

fn below() -> u64 {
    STACK.try_with(|stack| stack.borrow_mut().pop()).ok().flatten().unwrap_or(0)
}

pub(super) fn push(d: &mut Driver, handle: u64) -> Outcome {
    d.context(handle)?;
    let previous = CURRENT.replace(handle);
    // A thread that is ending has no stack left, and nothing to return to.
    let _ = STACK.try_with(|stack| stack.borrow_mut().push(previous));
    Ok(())
}

pub(super) fn pop(_: &mut Driver, out: Out<u64>) -> Outcome {
    if current() == 0 {
        return Err(Code::INVALID_CONTEXT);
    }
    // The pointer may be null.
    let _ = out.put(CURRENT.replace(below()));
    Ok(())
}

pub(super) fn set_current(d: &mut Driver, handle: u64) -> Outcome {
    // A released primary context is inactive, but its handle stays valid.
    if handle != 0 && !(0..d.config.devices).any(|device| primary_handle(device) == handle) {
        d.context(handle)?;
    }
    CURRENT.set(if handle == 0 { below() } else { handle });
    Ok(())
}

pub(super) fn get_current(_: &mut Driver, out: Out<u64>) -> Outcome {
    out.put(current())
}

/// A null handle means the current context.
pub(super) fn get_device(d: &mut Driver, out: Out<i32>, handle: u64) -> Outcome {
    let handle = if handle == 0 { current() } else { handle };
    out.put(d.contexts.get(&handle).ok_or(Code::INVALID_CONTEXT)?.device as i32)
}

/// A null handle means the current context.
pub(super) fn synchronize(d: &mut Driver, handle: u64) -> Outcome {
    let handle = if handle == 0 { current() } else { handle };
    d.require_no_capture_in(handle)?;
    queue::finish_all(d, Some(handle));
    d.context(handle)?.health()
}

pub(super) fn enable_peer(d: &mut Driver, peer: u64, flags: u32) -> Outcome {
    d.require(flags == 0, "cuCtxEnablePeerAccess with flags")?;
    let peer = d.context(peer)?.device;
    if !d.config.peer || peer == d.current_device() {
        return Err(Code::PEER_ACCESS_UNSUPPORTED);
    }
    let peers = &mut d.context(current())?.peers;
    let before = std::mem::replace(peers, *peers | 1 << peer);
    (before != *peers).then_some(()).ok_or(Code::PEER_ACCESS_ALREADY_ENABLED)
}

pub(super) fn disable_peer(d: &mut Driver, peer: u64) -> Outcome {
    let peer = d.context(peer)?.device;
    let peers = &mut d.context(current())?.peers;
    let before = std::mem::replace(peers, *peers & !(1 << peer));
    (before != *peers).then_some(()).ok_or(Code::PEER_ACCESS_NOT_ENABLED)
}

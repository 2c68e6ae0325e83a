//! Allocating and freeing.

use um::ErrorKind;

use super::Call;
use crate::abi::{Address, Code, Handle, Outcome};
use crate::driver::{self, ask};
use crate::pager::Owner;
use crate::process::{self, Process};
use crate::reach::Holder;
use crate::slabs::ALIGNMENT;
use crate::streams::LaneId;
use crate::summary::say;

const OTHER_DEVICE: &str = "memory on other devices than the first that was used";

impl Process {
    /// Whether `device` is the one that is paged.
    fn pages(&mut self, device: i32) -> Outcome<bool> {
        self.start(device)?;
        Ok(self.pager.as_ref().is_some_and(|pager| pager.device == device))
    }

    fn allocate(&mut self, bytes: u64, owner: Owner, on: Option<LaneId>) -> Outcome<Address> {
        let pager = self.pager.as_mut().expect("paging has started");
        let room = match pager.allocate(bytes, owner, &mut self.streams) {
            Ok(room) => room,
            Err(error) => {
                let out_of_memory = [ErrorKind::OutOfHostMemory, ErrorKind::OutOfDeviceMemory];
                if !out_of_memory.contains(&error.kind()) {
                    return Err(self.streams.failure(error));
                }
                let (bytes, limit) = (um::format_size(bytes), pager.manager.host_limit());
                let text = format_args!(
                    "out of memory for {bytes} more: {} is in use, with --budget {} and \
                     --host-limit {}",
                    um::format_size(pager.live_bytes),
                    um::format_size(pager.budget),
                    um::format_size(limit),
                );
                self.notes.say_once("out of memory", text);
                return Err(Code::OUT_OF_MEMORY);
            }
        };
        if let Owner::Pool(pool) = owner {
            self.pools.allocated(pool, bytes);
        }
        self.streams.reuse(room.clone(), on).map(|()| room.start)
    }

    /// Frees one of our allocations, in a lane's order or after all work so far.
    pub fn free(&mut self, start: Address, on: Option<LaneId>) -> Outcome {
        let freed =
            self.pager.as_mut().map_or(Ok(None), |pager| pager.free(start, &mut self.streams));
        let allocation =
            freed.map_err(|error| self.streams.failure(error))?.ok_or(Code::INVALID_VALUE)?;
        if let Owner::Pool(pool) = allocation.owner {
            self.pools.freed(pool, allocation.bytes);
        }
        self.holders.erase(allocation.room.clone());
        self.streams.freed(allocation.room, on)
    }

    /// Notes device memory that the driver gave.
    fn leave_unpaged(&mut self, what: &'static str, start: Address, bytes: u64) {
        self.holders.add(start, bytes, Holder::Device);
        *self.notes.unpaged.entry(what).or_default() += bytes;
    }

    pub fn holds(&self, address: Address) -> bool {
        self.pager.as_ref().is_some_and(|pager| pager.holds(address))
    }
}

/// Our address for an allocation in the current context, or `None` if it is for the driver.
fn in_context(process: &mut Process, bytes: u64) -> Outcome<Option<Address>> {
    let (context, device) = (driver::current_context()?, driver::current_device()?);
    let ours = process.pages(device)?;
    ours.then(|| process.allocate(bytes, Owner::Context(context), None)).transpose()
}

/// # Safety
///
/// For each function here, the pointers are null or valid, as the call requires.
pub unsafe fn plain(call: &Call, out: *mut Address, bytes: u64) -> Outcome {
    let Some(mut process) = process::lock().filter(|_| !out.is_null() && bytes > 0) else {
        return call.pass();
    };
    // SAFETY: the caller's promise.
    unsafe {
        match in_context(&mut process, bytes)? {
            Some(address) => *out = address,
            None => call.pass().map(|()| process.leave_unpaged(OTHER_DEVICE, *out, bytes))?,
        }
    }
    Ok(())
}

pub unsafe fn pitched(
    call: &Call,
    (out, out_pitch): (*mut Address, *mut u64),
    (width, height): (u64, u64),
    item_bytes: u32,
) -> Outcome {
    let valid = !out.is_null() && !out_pitch.is_null() && matches!(item_bytes, 4 | 8 | 16);
    let pitch = width.checked_next_multiple_of(ALIGNMENT).filter(|_| valid).unwrap_or(0);
    let bytes = pitch.checked_mul(height).unwrap_or(0);
    let Some(mut process) = process::lock().filter(|_| bytes > 0) else { return call.pass() };
    // SAFETY: the caller's promise.
    unsafe {
        match in_context(&mut process, bytes)? {
            Some(address) => (*out, *out_pitch) = (address, pitch),
            None => call.pass().map(|()| process.leave_unpaged(OTHER_DEVICE, *out, bytes))?,
        }
    }
    Ok(())
}

/// An allocation in a stream's order, from a pool or from the current pool of its device.
pub unsafe fn ordered(
    call: &Call,
    out: *mut Address,
    bytes: u64,
    pool: Option<Handle>,
    stream: Handle,
) -> Outcome {
    let Some(mut process) = process::lock().filter(|_| !out.is_null() && bytes > 0) else {
        return call.pass();
    };
    let stream = call.stream(stream);
    let what = if process.streams.is_capturing(stream) {
        "memory allocated inside graphs"
    } else {
        let lane = process.streams.enter(stream)?;
        let device = process.streams.lane(lane).device;
        let pool = pool.map_or_else(|| ask!(|out| cuDeviceGetMemPool(out, device)), Ok)?;
        if !process.pools.is_plain(pool, device) {
            "pools that are shared, limited or not of the stream's device"
        } else if !process.pages(device)? {
            OTHER_DEVICE
        } else {
            let address = process.allocate(bytes, Owner::Pool(pool), Some(lane))?;
            // SAFETY: the caller's promise.
            unsafe { *out = address };
            return process.streams.leave(lane);
        }
    };
    // SAFETY: the caller's promise.
    call.pass().map(|()| process.leave_unpaged(what, unsafe { *out }, bytes))
}

pub unsafe fn managed(call: &Call, out: *mut Address, bytes: u64) -> Outcome {
    if um_core::host::forbids_managed_memory() {
        return call.refuse("UM_NO_MANAGED is set");
    }
    // SAFETY: the caller's promise.
    call.then(|process| process.leave_unpaged("managed memory", unsafe { *out }, bytes))
}

/// Notes memory that the driver gives, as a place that may come to hold pointers.
pub unsafe fn holder(call: &Call, out: *const Address, bytes: u64, holder: Holder) -> Outcome {
    // Pinning takes long, so the call is made outside the lock.
    call.pass()?;
    // SAFETY: the caller's promise.
    process::lock()
        .into_iter()
        .for_each(|mut process| process.holders.add(unsafe { *out }, bytes, holder));
    Ok(())
}

pub fn end_holder(call: &Call, start: Address) -> Outcome {
    // The driver may wait for the device, so the call is made outside the lock.
    process::lock().into_iter().for_each(|mut process| process.holders.remove(start));
    call.pass()
}

pub fn own_mapping(bytes: u64) {
    if let Some(mut process) = process::lock() {
        let what = "the program's own mappings (cuMemMap)";
        // Such a program may never come to have a summary.
        if process.pager.is_none() {
            process.notes.say_once(what, format_args!("{what} are not paged"));
        }
        *process.notes.unpaged.entry(what).or_default() += bytes;
    }
}

/// Frees memory, in a stream's order if one is given.
pub fn free(call: &Call, start: Address, stream: Option<Handle>) -> Outcome {
    let Some(mut process) = process::lock().filter(|process| process.holds(start)) else {
        return end_holder(call, start);
    };
    let Some(stream) = stream.map(|stream| call.stream(stream)) else {
        return process.free(start, None);
    };
    if process.streams.is_capturing(stream) {
        say("a graph cannot free memory that was allocated outside it");
        return Err(Code::INVALID_VALUE);
    }
    let lane = process.streams.enter(stream)?;
    process.streams.leave(lane)?;
    process.free(start, Some(lane))
}

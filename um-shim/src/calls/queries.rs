//! Questions about memory, which the driver cannot answer for an address that is paged out.

use super::Call;
use crate::abi::{Address, Code, Handle, Outcome};
use crate::pager::{Allocation, Owner};
use crate::process::{self, SETTINGS};

/// An address at which nothing is allocated.
const NOWHERE: Address = 8;

const IS_MANAGED: u32 = 8;

/// The attributes that depend on the allocation. They all have 64 bits.
fn own_attribute(which: u32, address: Address, allocation: &Allocation) -> Option<u64> {
    Some(match (which, allocation.owner) {
        (1, Owner::Context(context)) => context as u64,
        (3, _) => address,
        (4, _) => 0,
        (7 | 20, _) => 1 << 62 | allocation.id,
        (11 | 19, _) => allocation.room.start,
        (12 | 18, _) => allocation.bytes,
        (17, Owner::Pool(pool)) => pool as u64,
        _ => return None,
    })
}

/// `ask` makes the call for another address. The driver answers for one that is resident, and
/// what differs between the two is then put right.
///
/// # Safety
///
/// For each function here, the pointers are null or valid, as the call requires.
pub unsafe fn attributes(
    call: &Call,
    (which, out): (&[u32], &[*mut u64]),
    address: Address,
    ask: impl Fn(Address) -> Code,
) -> Outcome {
    let mut process = process::lock().filter(|process| process.holds(address));
    let Some(pager) = process.as_mut().and_then(|process| process.pager.as_mut()) else {
        return call.pass();
    };
    let resident = pager.resident;
    let Some(allocation) = pager.find(address) else { return ask(NOWHERE).result() };
    ask(resident).result()?;
    for (&which, &out) in which.iter().zip(out).filter(|(_, out)| !out.is_null()) {
        // SAFETY: the caller's promise.
        unsafe {
            match own_attribute(which, address, allocation) {
                Some(value) => out.write_unaligned(value),
                // The program did not ask for managed memory, whichever back end it is on.
                None if which == IS_MANAGED => out.cast::<u8>().write(0),
                None => {}
            }
        }
    }
    Ok(())
}

/// Makes a call about an address with a resident one in its place, if it is paged.
pub fn by_proxy(call: &Call, address: Address, ask: impl Fn(Address) -> Code) -> Outcome {
    // SAFETY: there are no pointers.
    unsafe { attributes(call, (&[], &[]), address, ask) }
}

pub unsafe fn address_range(
    call: &Call,
    (start, bytes): (*mut Address, *mut u64),
    address: Address,
    ask: impl Fn(Address) -> Code,
) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe { attributes(call, (&[11, 12], &[start, bytes]), address, ask) }
}

/// The program has the budget and the host limit together.
pub unsafe fn memory_info(call: &Call, free: *mut u64, total: *mut u64) -> Outcome {
    call.pass()?;
    let Some(process) = process::lock() else { return Ok(()) };
    let device = crate::driver::current_device()?;
    let (manager, used) = match &process.pager {
        Some(pager) if pager.device != device => return Ok(()),
        Some(pager) => (Ok(pager.manager.clone()), pager.live_bytes),
        // Programs ask every device before they choose one, so this must not start the paging.
        None => (SETTINGS.builder(device as usize).build(), 0),
    };
    let room = |manager: um::Manager| {
        let both = manager.budget(um::Device(0))?.saturating_add(manager.host_limit());
        // What is reported as free can be had in one piece, whatever the pages in flight and in part.
        um::Result::Ok(both.saturating_sub(both / 32 + 8 * manager.page_size()))
    };
    // A device that is too full to be paged keeps the driver's figures.
    let Ok(room) = manager.and_then(room) else { return Ok(()) };
    for (out, value) in [(free, room.saturating_sub(used)), (total, room.max(used))] {
        // SAFETY: the caller's promise.
        unsafe { out.as_mut() }.into_iter().for_each(|out| *out = value);
    }
    Ok(())
}

/// Adds what um serves for a pool to the driver's figure.
pub unsafe fn pool_attribute(call: &Call, pool: Handle, which: u32, out: *mut u64) -> Outcome {
    call.then(|process| {
        let usage = process.pools.usage.get(&pool).copied().unwrap_or_default();
        let ours = match which {
            5 | 7 => usage.bytes,
            6 => usage.high[0],
            8 => usage.high[1],
            _ => return,
        };
        // SAFETY: the driver has written these 64 bits.
        unsafe { *out += ours };
    })
}

pub fn set_pool_attribute(call: &Call, pool: Handle, which: u32) -> Outcome {
    call.then(|process| {
        if let (6 | 8, Some(usage)) = (which, process.pools.usage.get_mut(&pool)) {
            usage.high[usize::from(which == 8)] = usage.bytes;
        }
    })
}

/// Passes on a call that cannot work on paged memory, unless that is what it names.
pub fn unless_paged(call: &Call, address: Address, why: &str) -> Outcome {
    let paged = process::lock().is_some_and(|process| process.holds(address));
    if paged { call.refuse(why) } else { call.pass() }
}

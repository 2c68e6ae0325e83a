//! Files and adopted memory as the host side of a region, for both back ends.
//!
//! They are registered with the driver if the pinned limit and the driver allow, and then copied at
//! the rate of the link. Otherwise a file goes through the ring, and adopted memory through a small
//! pinned buffer.

use std::sync::{Arc, Weak};

use cudarc::driver::sys::{CU_MEMHOSTREGISTER_PORTABLE, CU_MEMHOSTREGISTER_READ_ONLY};
use memmap2::{Mmap, MmapOptions};
use parking_lot::Mutex;
use um_core::backend::{Fence, FileRange, Quota};
use um_core::{Error, ErrorKind, Result};

use crate::context::Context;
use crate::driver::{cu, twice};
use crate::ring::{Pinned, Ring};
use crate::stream::Lane;

const BOUNCE_BYTES: u64 = 4 << 20;

/// What a back end's files and adopted memory share. Each part exists only while one needs it.
pub(crate) struct Homes {
    context: Arc<Context>,
    quota: Arc<Quota>,
    ring: Mutex<Weak<Ring>>,
    bounce: Mutex<Weak<Pinned>>,
}

/// The host side of one file-backed or adopted region.
pub(crate) struct OuterHome {
    pub address: u64,
    route: Route,
    file: Option<(Arc<FileRange>, Option<Mmap>)>,
}

enum Route {
    Direct(#[allow(dead_code, reason = "held for its drop")] Registration),
    Ring(Arc<Ring>),
    Bounce(Arc<Pinned>),
}

struct Registration {
    address: u64,
    bytes: u64,
    context: Arc<Context>,
    quota: Arc<Quota>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: we registered it, and its region's copies have ended.
        let _ = twice(|| unsafe { cu!(cuMemHostUnregister(self.address as _)) });
        self.quota.give_back(self.bytes);
    }
}

fn shared<T>(slot: &Mutex<Weak<T>>, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
    let mut slot = slot.lock();
    let item = slot.upgrade().map_or_else(|| make().map(Arc::new), Ok)?;
    *slot = Arc::downgrade(&item);
    Ok(item)
}

impl Homes {
    pub fn new(context: &Arc<Context>, quota: &Arc<Quota>) -> Self {
        Self {
            context: context.clone(),
            quota: quota.clone(),
            ring: Mutex::default(),
            bounce: Mutex::default(),
        }
    }

    pub fn file(&self, file: Arc<FileRange>, bytes: u64) -> Result<OuterHome> {
        let ring = || shared(&self.ring, || Ring::new(&self.context, &self.quota)).map(Route::Ring);
        if !file.can_be_mapped() {
            return Ok(OuterHome { address: 0, route: ring()?, file: Some((file, None)) });
        }
        // SAFETY: only the driver reads the mapping, and views whose callers vouch for the file.
        let mapping = unsafe {
            MmapOptions::new().offset(file.offset()).len(bytes as usize).map(file.file())
        }
        .map_err(|cause| Error::with_source(ErrorKind::Io, "cannot map the file", cause))?;
        let address = mapping.as_ptr() as u64;
        let route = match self.register(address, bytes, CU_MEMHOSTREGISTER_READ_ONLY) {
            Some(registration) => Route::Direct(registration),
            None => ring()?,
        };
        Ok(OuterHome { address, route, file: Some((file, Some(mapping))) })
    }

    pub fn adopted(&self, address: u64, bytes: u64) -> Result<OuterHome> {
        let route = match self.register(address, bytes, 0) {
            Some(registration) => Route::Direct(registration),
            None => Route::Bounce(shared(&self.bounce, || {
                Pinned::up_to(BOUNCE_BYTES, &self.context, &self.quota)
            })?),
        };
        Ok(OuterHome { address, route, file: None })
    }

    fn register(&self, address: u64, bytes: u64, flags: u32) -> Option<Registration> {
        // A sixteenth of the limit is left for the ring, which later files may need.
        let reserve = self.quota.limit() / 16;
        if !self.quota.take(bytes.saturating_add(reserve)) {
            return None;
        }
        self.quota.give_back(reserve);
        let flags = flags | CU_MEMHOSTREGISTER_PORTABLE;
        // SAFETY: the range is mapped until its region is released, which drops the registration first.
        let register =
            |_current| unsafe { cu!(cuMemHostRegister_v2(address as _, bytes as usize, flags)) };
        if let Err(error) = self.context.enter().and_then(register) {
            tracing::debug!(%error, "copies will be staged");
            self.quota.give_back(bytes);
            return None;
        }
        Some(Registration {
            address,
            bytes,
            context: self.context.clone(),
            quota: self.quota.clone(),
        })
    }
}

impl OuterHome {
    pub fn is_registered(&self) -> bool {
        matches!(self.route, Route::Direct(_))
    }

    /// Starts copying `bytes` at `offset` to the device address `to`.
    ///
    /// # Safety
    ///
    /// Both ranges must be valid, and nothing but the work before `after` may use them until the
    /// copy has ended.
    pub unsafe fn copy_in(
        &self,
        offset: u64,
        to: u64,
        bytes: u64,
        lane: &Arc<Lane>,
        after: &[Fence],
    ) -> Result<Option<Fence>> {
        let from = self.address + offset;
        match (&self.route, &self.file) {
            (Route::Ring(ring), Some((file, _))) => {
                lane.follow(after)?;
                // SAFETY: the caller vouches for the destination.
                Ok(Some(unsafe { ring.copy(file, offset, to, bytes, lane) }))
            }
            (Route::Bounce(bounce), _) => {
                in_turns(bounce, bytes, lane, after, |at, bytes| {
                    // SAFETY: the caller vouches for the ranges. Steps run one at a time and each
                    // turn waits for its copy, so the buffer is idle.
                    unsafe {
                        std::ptr::copy_nonoverlapping(
                            (from + at) as *const u8,
                            bounce.address as _,
                            bytes,
                        );
                        cu!(cuMemcpyAsync(to + at, bounce.address, bytes, lane.raw()))?;
                    }
                    lane.synchronize()
                })
            }
            (_, file) => {
                if let Some(Err(error)) = file.as_ref().map(|(file, _)| file.check()) {
                    after.iter().try_for_each(|fence| fence.wait())?;
                    return Ok(Some(Fence::failed(error)));
                }
                // SAFETY: the caller vouches for the ranges.
                lane.run(after, |stream| unsafe {
                    cu!(cuMemcpyAsync(to, from, bytes as usize, stream))
                })
            }
        }
    }

    /// Starts copying `bytes` at the device address `from` to `offset` of adopted memory.
    ///
    /// # Safety
    ///
    /// As for [`copy_in`](Self::copy_in).
    pub unsafe fn copy_out(
        &self,
        from: u64,
        offset: u64,
        bytes: u64,
        lane: &Lane,
        after: &[Fence],
    ) -> Result<Option<Fence>> {
        assert!(self.file.is_none(), "a file is never written");
        let to = self.address + offset;
        let Route::Bounce(bounce) = &self.route else {
            // SAFETY: the caller vouches for the ranges.
            return lane.run(after, |stream| unsafe {
                cu!(cuMemcpyAsync(to, from, bytes as usize, stream))
            });
        };
        in_turns(bounce, bytes, lane, after, |at, bytes| {
            // SAFETY: as in `copy_in`.
            unsafe {
                cu!(cuMemcpyAsync(bounce.address, from + at, bytes, lane.raw()))?;
                lane.synchronize()?;
                std::ptr::copy_nonoverlapping(bounce.address as *const u8, (to + at) as _, bytes);
            }
            Ok(())
        })
    }
}

/// Waits for `after`, then calls `turn` with each offset and length that fits the buffer.
fn in_turns(
    bounce: &Pinned,
    bytes: u64,
    lane: &Lane,
    after: &[Fence],
    mut turn: impl FnMut(u64, usize) -> Result<()>,
) -> Result<Option<Fence>> {
    let _current = lane.context.enter()?;
    lane.follow(after)?;
    // This also waits out a turn that an earlier, failed attempt left under way.
    lane.synchronize()?;
    (0..bytes)
        .step_by(bounce.bytes as usize)
        .try_for_each(|at| turn(at, bounce.bytes.min(bytes - at) as usize))?;
    Ok(None)
}

/// Sets host memory to zero, on several threads if it is long.
///
/// # Safety
///
/// The range must be writable, and nothing else may be using it.
pub(crate) unsafe fn zero_host(address: u64, bytes: u64) {
    const SHARE: u64 = 4 << 20;
    // SAFETY: the caller vouches for the range, and the threads have parts of it that are disjoint.
    let zero = |at: u64, bytes: u64| unsafe {
        std::ptr::write_bytes((address + at) as *mut u8, 0, bytes as usize)
    };
    if bytes <= SHARE {
        return zero(0, bytes);
    }
    let share = SHARE.max(bytes.div_ceil(8));
    std::thread::scope(|scope| {
        for at in (0..bytes).step_by(share as usize) {
            let part = move || zero(at, share.min(bytes - at));
            if std::thread::Builder::new().spawn_scoped(scope, part).is_err() {
                part();
            }
        }
    });
}

//! Host views on platforms without concurrent managed access.
//!
//! There the host faults on managed memory while any kernel runs, another library's included,
//! unless the memory is attached to the host. So a region is attached to the host while it has
//! views, and is global otherwise, for leases and raw pointers.

use cudarc::driver::sys::CUmemAttach_flags::{self, CU_MEM_ATTACH_GLOBAL, CU_MEM_ATTACH_HOST};
use um_core::backend::Span;
use um_core::{Device, Result};

use super::ManagedBackend;
use crate::driver::cu;

impl ManagedBackend {
    pub(super) fn count_view(&self, span: Span, opens: bool) -> Result<()> {
        let region = self.region(span)?;
        if region.home.is_some() {
            return Ok(());
        }
        let base = region.address(Device(0), span) - span.offset();
        // A failure may come after the attachment was queued, so only a second try gives a known state.
        let attach = |to| self.attach(base, to).or_else(|_| self.attach(base, to));
        let mut views = region.views.lock();
        match (*views, opens) {
            (0, true) => {
                attach(CU_MEM_ATTACH_HOST).inspect_err(|_| drop(attach(CU_MEM_ATTACH_GLOBAL)))?
            }
            (1, false) => attach(CU_MEM_ATTACH_GLOBAL)?,
            _ => {}
        }
        *views = if opens { *views + 1 } else { *views - 1 };
        Ok(())
    }

    /// Uses the stream that zeroes memory on these platforms, so that no memset is left running.
    fn attach(&self, base: u64, to: CUmemAttach_flags) -> Result<()> {
        let lane = &self.links[0].inward;
        let _current = lane.context.enter()?;
        // SAFETY: the address starts a managed allocation, and a length of 0 means all of it.
        unsafe { cu!(cuStreamAttachMemAsync(lane.raw(), base, 0, to as u32)) }?;
        lane.synchronize()
    }
}

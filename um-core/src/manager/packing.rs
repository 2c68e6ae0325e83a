//! Starting to pack, and reading packed sizes.

use super::shared::{Locked, Shared};
use crate::backend::{Backend, Home, RegionId, can_pack, shelves_bytes};
use crate::engine::{Due, Input, Settings};
use crate::{Error, ErrorKind, Pack, Result};

/// With fewer frames, those that pages are unpacked in take what packing the others would save.
const LEAST_FRAMES: u64 = 32;

/// Readies a back end that has been started, if it is to pack. Returns the shelves' host address.
pub(super) fn start(
    pack: Pack,
    settings: &Settings,
    backend: &mut dyn Backend,
) -> Result<Option<u64>> {
    let possible =
        settings.budgets.len() == 1 && !settings.coherent && can_pack(settings.page_bytes);
    // A simulated device takes longer to unpack a page than to copy it.
    let pays =
        !backend.capabilities().faults && settings.budgets[0] / settings.page_bytes >= LEAST_FRAMES;
    if !possible || pack == Pack::Off || pack == Pack::Auto && !pays {
        return Ok(None);
    }
    let bytes = shelves_bytes(settings.page_bytes);
    let started = backend.start_packing();
    let shelves = started.and_then(|()| backend.reserve(RegionId::SHELVES, bytes, Home::Pages));
    match shelves {
        Ok(addresses) => Ok(Some(addresses.host)),
        Err(cause) if pack == Pack::On => {
            let message =
                format!("{} cannot pack here; set packing to auto or off", backend.name());
            Err(Error::with_source(ErrorKind::Unsupported, message, cause))
        }
        Err(cause) => {
            tracing::info!(%cause, "pages will not be packed");
            Ok(None)
        }
    }
}

impl Shared {
    /// Gives the engine a size whose step has been started.
    pub(super) fn take_size(&self, state: &mut Locked<'_>, due: Due) -> Result<()> {
        let Due { ticket, page, .. } = due;
        self.wait_for(state, self.mover.fence_of_size(ticket).as_slice())?;
        // Another thread may have been first, and the size's place may then hold a later one.
        if state.engine.awaits(ticket) {
            let bytes = self.backend.packer().map_or(0, |packer| packer.size(ticket));
            self.apply(state, &Input::Packed { ticket, address: page.start, bytes })?;
            self.mover.forget_size(ticket);
        }
        Ok(())
    }
}

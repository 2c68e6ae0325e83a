//! Starting to pack, and reading packed sizes.

use super::shared::{Locked, Shared};
use crate::backend::{Backend, Home, RegionId, can_pack, shelves_bytes};
use crate::engine::{Due, Input, Settings};
use crate::{Error, ErrorKind, Pack, Result};

/// Readies a back end that has been started, if it is to pack. Returns the shelves' host address.
pub(super) fn start(
    pack: Pack,
    settings: &Settings,
    backend: &mut dyn Backend,
) -> Result<Option<u64>> {
    let possible =
        settings.budgets.len() == 1 && !settings.coherent && can_pack(settings.page_bytes);
    if !possible || pack != Pack::On {
        return Ok(None);
    }
    let bytes = shelves_bytes(settings.page_bytes);
    let started = backend.start_packing();
    let shelves = started.and_then(|()| backend.reserve(RegionId::SHELVES, bytes, Home::Pages));
    shelves.map(|addresses| Some(addresses.host)).map_err(|cause| {
        let message = format!("{} cannot pack here; set packing to auto or off", backend.name());
        Error::with_source(ErrorKind::Unsupported, message, cause)
    })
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

//! Passing the user's advice to the driver, taking it back, and asking what the driver holds.

use std::ops::RangeBounds;

use bytemuck::Pod;
use cudarc::driver::sys::CUmem_advise::*;
use cudarc::driver::sys::CUmem_range_attribute::{self, *};
use um_core::backend::{Locations, Span};
use um_core::{Advice, Device, Error, ErrorKind, Location, ManagedSlice, Result};

use super::ManagedBackend;
use super::region::{Region, Told};
use crate::driver::cu;

const CU_DEVICE_CPU: i32 = -1;

impl ManagedBackend {
    /// Returns false if the platform takes no advice.
    pub(super) fn pass_on(&self, span: Span, advice: Advice, set: bool) -> Result<bool> {
        let region = self.region(span)?;
        // The windows of files and adopted memory hold what the engine copies there and no more.
        if !self.concurrent || region.home.is_some() {
            return Ok(self.concurrent);
        }
        region.notes.lock().advised.insert(span.start);
        self.tell(&region, span, advice, set).map(|()| true)
    }

    /// Takes back the advice on a buffer that is being freed, since its memory will be reused.
    pub(super) fn withdraw(&self, buffer: Span) -> Result<()> {
        let region = self.region(buffer)?;
        let mut notes = region.notes.lock();
        let starts: Vec<u64> = notes.advised.range(buffer.start..buffer.end).copied().collect();
        starts.iter().for_each(|start| _ = notes.advised.remove(start));
        drop(notes);
        if starts.is_empty() {
            return Ok(());
        }
        [Advice::ReadMostly, Advice::PreferredLocation(Location::Host)]
            .into_iter()
            .chain((0..self.links.len()).map(Device).map(Advice::AccessedBy))
            .try_for_each(|advice| self.tell(&region, buffer, advice, false))
    }

    /// Restores the user's read-mostly advice on the `wanted` pages, or takes it back. While it holds,
    /// no prefetch takes a copy off a device, and a device makes one of whatever it reads.
    pub(super) fn duplicate(
        &self,
        region: &Region,
        span: Span,
        on: bool,
        wanted: impl Fn(Told) -> bool,
    ) -> Result<()> {
        let advice =
            if on { CU_MEM_ADVISE_SET_READ_MOSTLY } else { CU_MEM_ADVISE_UNSET_READ_MOSTLY };
        let page = self.page_bytes;
        let pages = Span { start: span.start / page * page, end: span.end.next_multiple_of(page) };
        for run in
            self.runs(region, pages, |told| told.read_mostly && told.single == on && wanted(told))
        {
            let _current = self.gpus.get(Device(0)).context.enter()?;
            let parts = region.notes.lock().read_mostly(run);
            for part in parts {
                self.calls.advise(region.extent(Device(0), part), advice, None)?;
            }
            self.note(region, run, |told| told.single = !on);
        }
        Ok(())
    }

    fn tell(&self, region: &Region, span: Span, advice: Advice, set: bool) -> Result<()> {
        let _current = self.gpus.get(Device(0)).context.enter()?;
        let give = |span, advice, at: Location| {
            self.calls.advise(region.extent(Device(0), span), advice, self.place(at))
        };
        match (advice, set) {
            (Advice::ReadMostly, true) => {
                region.notes.lock().set_read_mostly(span, self.page_bytes, true);
                let runs = self.runs(region, span, |told| !told.single);
                runs.into_iter()
                    .try_for_each(|run| give(run, CU_MEM_ADVISE_SET_READ_MOSTLY, Location::Host))?;
                self.duplicate(region, span, false, |told| told.in_place != Locations::NONE)
            }
            (Advice::ReadMostly, false) => {
                region.notes.lock().set_read_mostly(span, self.page_bytes, false);
                give(span, CU_MEM_ADVISE_UNSET_READ_MOSTLY, Location::Host)
            }
            (Advice::PreferredLocation(at), true) => {
                give(span, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, at)
            }
            (Advice::PreferredLocation(_), false) => {
                give(span, CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION, Location::Host)
            }
            (Advice::AccessedBy(device), _) => {
                let at = device.into();
                if set {
                    give(span, CU_MEM_ADVISE_SET_ACCESSED_BY, at)?;
                } else {
                    // Pages that are used in place keep it until they are unmapped.
                    for run in self.runs(region, span, |told| !told.in_place.contains(at)) {
                        give(run, CU_MEM_ADVISE_UNSET_ACCESSED_BY, at)?;
                    }
                }
                let change = if set { Locations::with } else { Locations::without };
                self.note(region, span, |told| told.accessed_by = change(told.accessed_by, at));
                Ok(())
            }
            // A pin is the engine's promise alone: the driver has none to make.
            _ => Ok(()),
        }
    }
}

/// What the driver holds for every page of a range of managed memory. It never tells residency.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RangeAttributes {
    /// Whether all of it is advised as read-mostly. A page that has been evicted, or is used in
    /// place, is not until it next gets a frame.
    pub read_mostly: bool,
    /// The preferred location that all of it shares.
    pub preferred: Option<Location>,
    /// The devices that map all of it where it lies, by advice or because a lease uses it in place.
    pub accessed_by: Vec<Device>,
    /// Where all of it was last asked to go. It need not have arrived, or have stayed.
    pub last_prefetch: Option<Location>,
}

/// Asks the driver about a range of a `cuda-managed` buffer. For a file-backed or adopted buffer
/// the answer is about the first device's copy.
pub fn range_attributes<T: Pod>(
    buffer: &ManagedSlice<T>,
    range: impl RangeBounds<usize>,
) -> Result<RangeAttributes> {
    let Some(backend) = buffer.manager().downcast_backend::<ManagedBackend>() else {
        let message =
            format!("the {} back end has no range attributes", buffer.manager().backend());
        return Err(Error::new(ErrorKind::Unsupported, message));
    };
    let part = buffer.slice(range)?;
    if part.is_empty() || !backend.concurrent {
        return Ok(RangeAttributes::default());
    }
    let (address, bytes) = (part.device_ptr(Device(0))? as u64, part.len() * size_of::<T>());
    let _current = backend.gpus.get(Device(0)).context.enter()?;
    let ask = |attribute: CUmem_range_attribute, count: usize| {
        let mut values = vec![0i32; count];
        let out = values.as_mut_ptr().cast();
        // SAFETY: the size is that of the vector, and the range is within a live buffer.
        unsafe { cu!(cuMemRangeGetAttribute(out, 4 * count, attribute, address, bytes)) }
            .map(|()| values)
    };
    let gpus = &backend.gpus.all;
    let device = |id: i32| gpus.iter().position(|gpu| gpu.ordinal as i32 == id).map(Device);
    let location = |attribute| {
        ask(attribute, 1).map(|ids| match ids[0] {
            CU_DEVICE_CPU => Some(Location::Host),
            id => device(id).map(Location::Device),
        })
    };
    let users = ask(CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY, gpus.len() + 1)?;
    let mut accessed_by: Vec<Device> = users.into_iter().filter_map(device).collect();
    accessed_by.sort_unstable();
    Ok(RangeAttributes {
        read_mostly: ask(CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, 1)?[0] != 0,
        preferred: location(CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION)?,
        accessed_by,
        last_prefetch: location(CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION)?,
    })
}

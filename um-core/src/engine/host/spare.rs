//! Keeping room to read back whatever was accepted.
//!
//! Reading a page on the host takes a host page. So a write is refused unless it leaves one page
//! *spare*: a host page that can be had, or a frame that another page can move to and free one.

use super::over_limit;
use super::ranks::Rank;
use crate::backend::Span;
use crate::engine::place::Place;
use crate::engine::placement::Need;
use crate::engine::pool::State;
use crate::engine::{Engine, Ranges, RegionKind, Supply};
use crate::policy::Page;
use crate::{Access, Device, Location, Result};

impl Engine {
    /// Whether writing these ranges needs room for a page that so far needs none.
    fn adds_data(&self, ranges: &Ranges) -> bool {
        let written = ranges.iter().filter(|(_, access)| access.writes());
        written.flat_map(|(span, _)| self.table.touched(self.numbers(*span))).any(|page| {
            let mut runs = self.content.stored(self.page_span(page));
            self.region_of(page).kind.has_host_pages()
                && !runs.any(|(_, content)| content.written && !content.at.contains(Place::Disk))
        })
    }

    /// Refuses a lease or a view, whose pages have their memory, if its writes would leave no spare.
    pub(in crate::engine) fn check_room_to_write(
        &mut self,
        at: Location,
        ranges: &Ranges,
    ) -> Result<()> {
        if self.free_host_pages() > 0 || !self.adds_data(ranges) {
            return Ok(());
        }
        let pages = |span: &_| self.table.touched(self.numbers(*span));
        if let Location::Device(device) = at {
            let gives_way = |page: Page| {
                self.table[page].has_host_page && self.slot(page, device).state.is_resident()
            };
            if ranges.iter().flat_map(|(span, _)| pages(span)).any(gives_way) {
                return Ok(());
            }
        }
        self.require_spare(ranges)
    }

    /// Fails unless there is a spare page, apart from the frames of `taken`.
    pub(in crate::engine) fn require_spare(&mut self, taken: &[(Span, Access)]) -> Result<()> {
        let is_taken = |engine: &Self, page| {
            let page = engine.page_span(page);
            taken.iter().any(|(span, access)| access.writes() && !span.clip(page).is_empty())
        };
        let spare = self.free_host_pages() > 0
            || self.first_of(&Rank::DROPPABLE).is_some()
            || self.host_capacity() == 0
            || self.devices().any(|device| {
                self.has_free_frame(device)
                    || self.idle_staged(device).is_some()
                    || self.clean_residents(device).any(|page| !is_taken(self, page))
            });
        if spare { Ok(()) } else { Err(self.short_of(1)) }
    }

    /// How many pages the limit leaves beside loans and always-mapped buffers. With none, nothing
    /// else could ever be read on the host, or written to disk.
    pub(crate) fn passing_host_pages(&self) -> usize {
        self.host_capacity().saturating_sub(self.host.always_in_place)
    }

    /// Refuses to let an always-mapped page take the last of those.
    pub(in crate::engine) fn check_room_in_place(&self, page: Page) -> Result<()> {
        let takes_last = self.is_always_mapped(page) && self.passing_host_pages() <= 1;
        self.host.limit.filter(|_| takes_last).map_or(Ok(()), |limit| Err(over_limit(limit)))
    }

    pub(in crate::engine) fn is_always_mapped(&self, page: Page) -> bool {
        matches!(self.region_of(page).kind, RegionKind::AlwaysMapped(_))
    }

    fn has_free_frame(&self, device: Device) -> bool {
        self.pools[device.0].resident < self.pools[device.0].capacity
    }

    /// The pages that could leave the device with no host page. It looks at every page.
    fn clean_residents(&self, device: Device) -> impl Iterator<Item = Page> {
        self.table.touched(0..u64::MAX).filter(move |&page| {
            matches!(self.slot(page, device).state, State::Paged | State::Preferred)
                && !(self.region_of(page).kind.has_host_pages()
                    && self.is_dirty(self.page_span(page), device))
        })
    }

    /// Like [`commit`](Self::commit), for reading: as a last resort another page moves to a frame.
    pub(in crate::engine) fn commit_to_read(
        &mut self,
        page: Page,
        supply: &mut dyn Supply,
    ) -> Result<()> {
        let refusal = match self.commit(page, supply) {
            Err(refusal) if self.host.shortage > 0 && !self.can_make_room_on_disk() => refusal,
            other => return other,
        };
        let Some(moved) = self.move_one_to_a_frame(supply)? else { return Err(refusal) };
        self.drop_host_page(moved);
        self.host.shortage = 0;
        self.commit(page, supply)
    }

    /// Fills the frame of a page that has one and a host page too, which it can then do without.
    pub(super) fn fill_one_frame(&mut self) -> Option<Page> {
        let kept = self.host.ranks.idle(&[Rank::Kept]);
        let (page, device) = kept
            .flat_map(|(_, page)| self.devices().map(move |d| (page, d)))
            .find(|&(page, device)| {
                self.slot(page, device).state.is_resident() && self.can_move(page)
            })?;
        self.conceal(page);
        self.fill(page, device.into());
        Some(page)
    }

    fn move_one_to_a_frame(&mut self, supply: &mut dyn Supply) -> Result<Option<Page>> {
        let mut kept = self.host.ranks.idle(&[Rank::Kept]).map(|(_, page)| page);
        let page = kept.find(|&page| self.can_move(page));
        drop(kept);
        let Some(page) = page else { return Ok(None) };
        for device in self.devices() {
            if !self.has_free_frame(device) {
                let idle = |page: &Page| self.slot(*page, device).pins == 0;
                let Some(victim) = self.clean_residents(device).find(idle) else { continue };
                self.evict(victim, device, supply)?;
            }
            if self.load(page, device, Need::Command, supply)? {
                self.map_and_fill(device, &[page]);
                return Ok(Some(page));
            }
        }
        Ok(None)
    }

    /// Whether a frame could take all that the page's host page holds.
    fn can_move(&self, page: Page) -> bool {
        let span = self.page_span(page);
        self.rank(page) == Some(Rank::Kept)
            && self.users.stored(span).next().is_none()
            && !self.is_partly_on_disk(span)
    }
}

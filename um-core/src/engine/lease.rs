//! Serving a lease: choosing for each page between a frame and host memory, and filling it.

use smallvec::SmallVec;

use super::outbox::MERGE_BYTES;
use super::placement::Need;
use super::pool::State;
use super::{Engine, Ranges, RegionKind, Supply};
use crate::policy::Page;
use crate::{Access, Device, Result};

/// One page of a lease.
struct Claim {
    page: Page,
    /// Whether it should have a frame.
    frame: bool,
    /// Whether nothing may move it: others have it pinned, or it is fixed or always mapped.
    stays: bool,
    /// Whether it comes from a range so small that it gets frames before the rest.
    small: bool,
    /// Whether it was placed by this lease, and is not yet mapped.
    placed: bool,
}

type Claims = SmallVec<[Claim; 8]>;

impl Engine {
    /// Pins the ranges on the device and makes them valid there. Returns the number of pages, if
    /// this is a lease that is worth prefetching after. One by index comes with what is `asked`.
    pub(super) fn lease(
        &mut self,
        ticket: u64,
        device: Device,
        ranges: &Ranges,
        asked: Option<&[(u64, u64)]>,
        supply: &mut dyn Supply,
    ) -> Result<Option<usize>> {
        match asked {
            // It has been counted, and must not undo what its first try did.
            _ if self.host.waiting_lease == Some(ticket) => {}
            Some(asked) => self.warm_rows(device, asked, supply)?,
            None => self.warm_ranges(device, ranges),
        }
        let by_index = asked.is_some();
        let mut claims = self.claims(device, ranges, by_index);
        let fits = self.fit_to_budget(device, &mut claims);
        if !fits && !self.settings.in_place {
            return Err(self.too_large_for_device(device));
        }
        let pool = &mut self.pools[device.0];
        pool.turn = pool.turn.wrapping_add(1);
        for &(span, _) in ranges {
            for page in self.table.touched(self.numbers(span)) {
                self.pools[device.0].edit(page, |slot| slot.pins += 1);
            }
        }

        let requests = self.stats.requests;
        let placed = self.place(device, &mut claims, by_index, supply);
        if let Err(error) = placed.and_then(|()| self.check_room_to_write(device.into(), ranges)) {
            let waits = self.is_waiting_for_host();
            for claim in claims.iter().filter(|claim| claim.placed) {
                // Once it is filled, it can give its host page to the rest at the next try.
                if waits && self.holds_data(self.page_span(claim.page)) {
                    self.map_and_fill(device, &[claim.page]);
                } else {
                    self.map(claim.page, device);
                }
            }
            if waits {
                self.host.got_further = claims.iter().any(|claim| claim.placed && claim.frame);
                (self.stats.requests, self.host.waiting_lease) = (requests, Some(ticket));
            }
            self.unpin(device, ranges);
            return Err(error);
        }
        if !by_index {
            let placed = claims.iter().filter(|claim| claim.placed).map(|claim| claim.page);
            self.stage_for_lease(placed, ranges, supply);
        }
        self.provide(device, ranges, &claims, by_index);
        let reads = ranges.iter().any(|(_, access)| *access != Access::Overwrite);
        Ok((fits && reads && !by_index).then_some(claims.len()))
    }

    pub(super) fn unpin(&mut self, device: Device, ranges: &Ranges) {
        let pages: u64 =
            ranges.iter().map(|(span, _)| self.numbers(*span)).map(|n| n.end - n.start).sum();
        for &(span, _) in ranges {
            let numbers = self.numbers(span);
            let pool = &mut self.pools[device.0];
            // Its kernel has not run yet, so a copy into its frames would have to wait.
            let kept_at = (pages <= pool.pipelined_pages() as u64).then_some(pool.turn);
            for page in self.table.touched(numbers) {
                pool.edit(page, |slot| {
                    slot.pins -= 1;
                    slot.kept_at = kept_at.unwrap_or(slot.kept_at);
                });
            }
            self.rank_all_again(span);
        }
    }

    /// Lists each page once, with the place that it would like.
    fn claims(&mut self, device: Device, ranges: &Ranges, by_index: bool) -> Claims {
        let mut claims = Claims::new();
        let small_pages = (self.pools[device.0].capacity as u64 / 8).max(1);
        for &(span, access) in ranges {
            let numbers = self.numbers(span);
            let small = numbers.end - numbers.start <= small_pages;
            let always = matches!(self.check_span(span), Ok(RegionKind::AlwaysMapped(_)));
            for number in numbers {
                let page = self.table.touch(number);
                let slot = self.slot(page, device);
                let writes = access.writes() || slot.listed && slot.writes;
                self.pools[device.0].edit(page, |slot| (slot.listed, slot.writes) = (true, writes));
                if slot.listed {
                    continue;
                }
                self.note_device_use(page, by_index);
                let stays = slot.state != State::Absent
                    && (slot.pins > 0 || always || slot.state == State::Fixed);
                let frame = slot.state.is_resident()
                    || !(stays
                        || self.belongs_in_place(page, device)
                        || by_index && self.can_stay_on_host(page, device)
                        || self.is_used_sparsely(page, device, span));
                claims.push(Claim { page, frame, stays, small, placed: false });
            }
        }
        for claim in &claims {
            self.pools[device.0].edit(claim.page, |slot| slot.listed = false);
        }
        claims
    }

    /// If the claims want more frames than there are, turns some down and returns false.
    ///
    /// Small ranges come first, as they tend to be the outputs. Resident pages come next, so that a
    /// repeated lease moves nothing. The rest of the frames are spread evenly over the other pages,
    /// so that a kernel keeps the link busy while it also reads device memory. The first page gets
    /// one, because tables tend to be sorted with their most used rows first.
    fn fit_to_budget(&self, device: Device, claims: &mut Claims) -> bool {
        let pool = &self.pools[device.0];
        let competes = |claim: &Claim| claim.frame && !claim.stays;
        let mut left = pool.capacity.saturating_sub(pool.held);
        if claims.iter().filter(|claim| competes(claim)).count() <= left {
            return true;
        }
        // One frame stays free for the small buffers of other leases that the kernel may need.
        if pool.depth() > 0 && !claims.iter().any(|claim| claim.small) {
            left = left.saturating_sub(1);
        }
        let rank = |claim: &Claim| (!claim.small, !pool.slot(claim.page).state.is_resident());
        for class in [(false, false), (false, true), (true, false), (true, true)] {
            let member = |claim: &Claim| competes(claim) && rank(claim) == class;
            let count = claims.iter().filter(|claim| member(claim)).count();
            let granted = count.min(left);
            left -= granted;
            for (index, claim) in claims.iter_mut().filter(|claim| member(claim)).enumerate() {
                claim.frame = index * granted % count < granted;
            }
        }
        false
    }

    /// Gets memory for every claim.
    fn place(
        &mut self,
        device: Device,
        claims: &mut Claims,
        by_index: bool,
        supply: &mut dyn Supply,
    ) -> Result<()> {
        let to_stage = claims.iter().filter(|claim| {
            !claim.frame
                && self.slot(claim.page, device).state != State::Staged
                && !self.region_of(claim.page).kind.has_host_pages()
        });
        let to_stage = to_stage.count().saturating_sub(self.pools[device.0].staged.len());
        self.make_way(to_stage, supply)?;
        self.clear_host(to_stage)?;
        // Resident pages that were turned down go first: their frames are counted on.
        for claim in claims.iter_mut().filter(|claim| !claim.frame) {
            let state = self.slot(claim.page, device).state;
            if state == State::Absent || state.is_resident() {
                self.leave_on_host(claim.page, device, supply)?;
                claim.placed = true;
            }
        }
        for claim in claims {
            let page = claim.page;
            let slot = self.slot(page, device);
            let state = slot.state;
            self.stats.requests += 1;
            self.conceal(page);
            self.prepare(page, device, supply)?;
            if state.is_resident() {
                self.hit(page, device);
            } else if claim.frame {
                if self.load(page, device, Need::Lease, supply)? {
                    claim.placed = true;
                } else if state == State::Absent {
                    self.leave_on_host(page, device, supply)?;
                    claim.placed = true;
                }
            }
            let number = self.table[page].number;
            if !by_index {
                self.pools[device.0]
                    .call_prefetcher(|ahead| ahead.observe(number, !slot.is_on_device()));
            }
        }
        Ok(())
    }

    /// Maps and fills the pages that were placed, and brings the ranges up to date on the others.
    fn provide(&mut self, device: Device, ranges: &Ranges, claims: &Claims, by_index: bool) {
        for &(span, _) in ranges.iter().filter(|(_, access)| *access == Access::Overwrite) {
            self.erase(span);
        }
        let placed: SmallVec<[Page; 8]> =
            claims.iter().filter(|claim| claim.placed).map(|claim| claim.page).collect();
        if by_index {
            // These pages have not earned their frames, so only the rows are copied.
            placed.iter().for_each(|&page| self.map(page, device));
        } else {
            self.map_and_fill(device, &placed);
        }

        for &(span, access) in ranges {
            for part in span.split(self.settings.page_bytes) {
                let page = self.table.touch(part.start >> self.page_shift);
                let at = self.mapped_at(page, device);
                self.make_valid(page, part, at);
                if access.writes() {
                    self.mark_written(part, at);
                }
                if self.pools.len() > 1 && part == self.page_bytes(page) {
                    self.take_from_others(page, device.into(), access.writes());
                }
            }
        }
    }

    /// Works in groups, so that the first copies start while later pages are still being mapped.
    /// Pages that only need unpacking are one group, and so share launches.
    pub(super) fn map_and_fill(&mut self, device: Device, pages: &[Page]) {
        let group = match pages.iter().all(|&page| self.has_cell(page)) {
            true => pages.len(),
            false => (MERGE_BYTES >> self.page_shift) as usize,
        };
        for group in pages.chunks(group.max(1)) {
            group.iter().for_each(|&page| self.map(page, device));
            for &page in group {
                if self.slot(page, device).state != State::InPlace {
                    self.fill(page, device.into());
                }
            }
        }
    }
}

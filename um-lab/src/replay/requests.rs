//! A trace of page requests from any format but ours, kept for many runs.

use std::sync::{Arc, OnceLock};

use um_core::backend::{RegionId, Span};
use um_core::engine::{Input, Origins, RegionKind};
use um_core::policy::Origin;
use um_core::record::Record;
use um_core::{Access, Device, Location, Result};

use super::run::Run;
use super::spool::{Spool, Stop};
use crate::belady::Future;
use crate::nvidia::Driver;
use crate::outcome::Counts;
use crate::script::{Effect, Script};
use crate::trace::{Contents, Reader, Request};

/// The part of each region that the pages of a trace are laid out in.
const REGION_BYTES: u64 = 1 << 43;
/// Longer gaps between ids, in pages, are shortened. Hashed ids would fit no address space.
const KEPT_GAP: u64 = 1 << 14;

pub(super) struct Requests {
    spool: Spool,
    pub contents: Contents,
    page_bytes: u64,
    origins: Option<Origins>,
    future: OnceLock<Result<Arc<Future>>>,
}

impl Requests {
    pub fn load(reader: Reader, page_bytes: u64, stop: &Stop) -> Result<Self> {
        let mut spool = Spool::new(stop);
        let contents =
            reader.read(page_bytes, &mut |block, _| spool.append(bytemuck::cast_slice(block)))?;
        Ok(Self { spool, contents, page_bytes, origins: None, future: OnceLock::new() })
    }

    pub fn each_block(&self, visit: impl FnMut(&[u32]) -> Result<()>) -> Result<()> {
        self.spool.each_block(visit)
    }

    /// Replaces each id with the number of a page of the engine's, which a [`Script`] needs. Order,
    /// neighbours and alignment are kept, for the prefetchers' sake.
    pub fn lay_out(&mut self) {
        let ids = &mut self.contents.ids;
        let per_region = REGION_BYTES / self.page_bytes;
        let room = per_region * u64::from(RegionId::COUNT) / ids.len() as u64;
        let kept = KEPT_GAP.min(1 << (room / 2).ilog2());
        let mut order: Vec<usize> = (0..ids.len()).collect();
        order.sort_unstable_by_key(|at| ids[*at]);
        let mut last: Option<(u64, u64)> = None;
        // The new number and the id of the first page, and of each page after a shortened gap.
        let mut anchors: Vec<(u64, u64)> = Vec::new();
        for at in order {
            let place = match last {
                None => ids[at] % kept,
                Some((id, place)) => place + (ids[at] - id).min(kept + (ids[at] - id) % kept),
            };
            last = Some((ids[at], place));
            let span =
                RegionId((place / per_region) as u32).span(place % per_region * self.page_bytes, 0);
            let number = span.start / self.page_bytes;
            if anchors.last().is_none_or(|(first, id)| ids[at] - id != number - first) {
                anchors.push((number, ids[at]));
            }
            ids[at] = number;
        }
        self.origins = Some(Arc::new(move |number| {
            let after = anchors.partition_point(|(first, _)| *first <= number);
            let (first, id) = anchors[after.saturating_sub(1)];
            Origin::new(0, id.wrapping_add(number).wrapping_sub(first))
        }));
    }

    pub fn future(&self) -> Result<Arc<Future>> {
        let make = || {
            Future::check_length(self.contents.requests, Future::MAX_REQUESTS)?;
            let mut pages = Vec::with_capacity(self.contents.requests as usize);
            // Each deleted page, and the position of the request that follows its deletion.
            let mut deletes = Vec::new();
            self.each_block(|block| {
                for request in block.iter().copied().map(Request) {
                    match request.is_delete() {
                        true => deletes.push((request.page().index(), pages.len())),
                        false => pages.push(request.page().index() as u32),
                    }
                }
                Ok(())
            })?;
            let mut future = Future::new(pages, self.contents.ids.len());
            future.delete(&deletes);
            Ok(Arc::new(future))
        };
        self.future.get_or_init(make).clone()
    }

    pub fn drive(&self, mut driver: Driver<'_>, run: &Run<'_>) -> Result<Counts> {
        let mut counting = false;
        self.each_block(|block| {
            for request in block.iter().copied().map(Request) {
                counting = counting || driver.end_warm_up(run.common.warm_up);
                let id = self.contents.ids[request.page().index()];
                match request.is_delete() {
                    true => driver.apply(Effect::End, id..id.saturating_add(1)),
                    false => driver.request(id, request.is_joined()),
                }
            }
            Ok(())
        })?;
        Ok(driver.finish(&run.common.cost))
    }
}

/// Every page holds data on the host, and each request is a lease of one whole page.
impl Script for Requests {
    fn origins(&self) -> Option<Origins> {
        self.origins.clone()
    }

    fn each_record(&self, visit: &mut dyn FnMut(&Record) -> Result<()>) -> Result<()> {
        let mut give = |input| visit(&Record { input, refusals: Vec::new() });
        let span = |id: u64| Span { start: id * self.page_bytes, end: (id + 1) * self.page_bytes };
        let last = span(self.contents.ids.iter().copied().max().unwrap_or(0));
        for region in (0..=last.region().0).map(RegionId) {
            let bytes =
                if region == last.region() { last.offset() + last.len() } else { REGION_BYTES };
            give(Input::Reserve { region, bytes, kind: RegionKind::Adopted })?;
        }
        self.each_block(|block| {
            block.iter().copied().map(Request).try_for_each(|request| {
                let page = span(self.contents.ids[request.page().index()]);
                let (at, access) = match request {
                    // The host fills it again, so that its next miss is a copy like any other.
                    _ if request.is_delete() => {
                        give(Input::Discard(page))?;
                        (Location::Host, Access::Overwrite)
                    }
                    _ if request.is_write() => (Device(0).into(), Access::Write),
                    _ => (Device(0).into(), Access::Read),
                };
                let ranges = std::iter::once((page, access)).collect();
                give(Input::Open { ticket: 0, at, ranges })?;
                give(Input::Close(0))
            })
        })
    }
}

//! Making packed copies, moving their heads over the link, unpacking them and dropping them.

use smallvec::SmallVec;

use super::DEVICE;
use super::shelves::{Cell, bytes_in};
use crate::backend::packing::{Piece, Pieces};
use crate::backend::{PackStep, Span};
use crate::engine::place::{Place, Places};
use crate::engine::pool::State;
use crate::engine::{Engine, Supply};
use crate::policy::Page;
use crate::{EventKind, Location, Result};

/// A page whose data is in more runs than this is not packed, since each run is unpacked alone.
const MOST_RUNS: usize = 16;
/// In `Packing::staging`.
pub(super) const INWARD: usize = 0;
pub(super) const OUTWARD: usize = 1;
const ON_DEVICE: Location = Location::Device(DEVICE);

#[derive(Default)]
pub(super) struct PackedCopy {
    /// The length of the head. Its cells may be a little longer.
    pub head: u64,
    pub on_device: Cell,
    pub on_host: Cell,
    tail: Cell,
    /// While the size is unknown: its ticket, and how often the tail has been read.
    awaited: Option<(u64, u64)>,
}

impl PackedCopy {
    /// How much is known to lie in the tail.
    pub fn overflow(&self) -> u64 {
        if self.awaited.is_some() { 0 } else { bytes_in(&self.tail) }
    }
}

/// Whether bytes at these places can be had at once only from the packed copy.
pub(super) fn alone(at: Places) -> bool {
    at.without(Place::Disk) == Places::only(Place::Packed)
}

/// The first `bytes` of a cell.
fn pieces(cell: &[Span], at: Location, mut bytes: u64) -> impl Iterator<Item = Piece> {
    cell.iter().map_while(move |piece| {
        let span = Span { start: piece.start, end: piece.start + bytes.min(piece.len()) };
        bytes -= span.len();
        (!span.is_empty()).then_some(Piece { span, at })
    })
}

/// The step that copies a head from one cell to another.
pub(super) fn move_head(
    from: (&[Span], Location),
    to: (&[Span], Location),
    bytes: u64,
) -> PackStep {
    let mut pairs = SmallVec::new();
    let mut targets = pieces(to.0, to.1, bytes);
    let mut target = targets.next();
    for mut source in pieces(from.0, from.1, bytes) {
        while let Some(rest) = target.as_mut().filter(|_| !source.span.is_empty()) {
            let bytes = source.span.len().min(rest.span.len());
            let cut = |piece: &mut Piece| {
                let span = Span { start: piece.span.start, end: piece.span.start + bytes };
                piece.span.start = span.end;
                Piece { span, ..*piece }
            };
            pairs.push((cut(&mut source), cut(rest)));
            if rest.span.is_empty() {
                target = targets.next();
            }
        }
    }
    PackStep::Move(pairs)
}

impl Engine {
    pub(super) fn copy_mut(&mut self, page: Page) -> &mut PackedCopy {
        self.packing.copies.get_mut(&{ self.table[page].number }).expect("the page has a copy")
    }

    /// Whether the page has a copy with so long a tail that it is better packed anew, or not at all.
    pub(super) fn overflows(&self, page: Page) -> bool {
        self.copy_of(page).is_some_and(|copy| copy.overflow() > self.settings.page_bytes / 64)
    }

    /// How many bytes of the page hold data, and are valid at places that pass the test.
    pub(super) fn written_bytes(&self, page: Page, test: impl Fn(Places) -> bool) -> u64 {
        let runs = self.content.stored(self.page_span(page));
        runs.filter(|(_, content)| content.written && test(content.at)).map(|run| run.0.len()).sum()
    }

    /// The length of head for a page that should be packed out of its frame.
    pub(super) fn head_to_pack(&self, page: Page) -> Option<u64> {
        let simple = || self.content.stored(self.page_span(page)).nth(MOST_RUNS).is_none();
        let idle = self.slot(page, DEVICE).pins == 0 && !self.packing.tier.is_used_by_index(page);
        self.head_for(page).filter(|_| idle && simple())
    }

    /// Packs a page from its frame into a cell on the device, in place of any earlier copy. The caller
    /// gives the new copy a head. Returns false, having done nothing, if the host has no room for a tail.
    fn pack_into(&mut self, page: Page, cell: &[Span], head: u64, supply: &mut dyn Supply) -> bool {
        let (span, most) = (self.page_span(page), self.settings.page_bytes + self.grain());
        let Some(tail) = self.host_cell(most - head, supply) else { return false };
        self.conceal(page);
        self.dissolve_copy(page, ON_DEVICE);
        let to = pieces(cell, ON_DEVICE, head).chain(pieces(&tail, Location::Host, most)).collect();
        // A heap's program may run far ahead of its device. A sweep seldom gains a whole pass on it.
        let patience =
            if self.is_in_heap(page) { u32::MAX } else { self.pools[DEVICE.0].capacity as u32 };
        let ticket =
            self.ask_size(page, patience, |ticket| PackStep::Pack { page: span, to, ticket });
        let copy = PackedCopy { head, tail, awaited: Some((ticket, 0)), ..PackedCopy::default() };
        self.packing.copies.insert(self.table[page].number, copy);
        self.packing.unhoused += usize::from(self.lacks_host_page(page));
        self.content.update(span, |content| {
            if content.written && content.at.contains(DEVICE) {
                content.at = content.at.with(Place::Packed);
            }
        });
        self.report_dirty(span, false);
        self.stats.packs += 1;
        true
    }

    /// Packs a page that has a frame, and keeps its head on the device. Returns whether it could.
    pub(super) fn pack(&mut self, page: Page, head: u64, supply: &mut dyn Supply) -> bool {
        if self.written_bytes(page, |at| at.contains(DEVICE)) == 0 {
            return false;
        }
        let Some(cell) = self.take_cell(head) else {
            self.packing.starved = true;
            return false;
        };
        let packed = self.pack_into(page, &cell, head, supply);
        match packed {
            true => self.give_cell(page, cell),
            false => self.packing.on_device.recycle(cell),
        }
        packed
    }

    /// Writes a page of the heap back packed, if that is the shorter way. It keeps its frame.
    pub(in crate::engine) fn save_packed(&mut self, page: Page, supply: &mut dyn Supply) {
        if !self.settings.pack {
            return;
        }
        let Some(&stage) = self.packing.staging[OUTWARD].front() else { return self.sample(page) };
        let dirty = self.written_bytes(page, |at| at == Places::only(DEVICE));
        let Some(head) = self.head_to_pack(page).filter(|head| *head < dirty) else {
            return self.sample(page);
        };
        let Some(cell) = self.host_cell(head, supply) else { return };
        if !self.pack_into(page, &[stage], head, supply) {
            return self.packing.on_host.recycle(cell);
        }
        self.packing.staging[OUTWARD].rotate_left(1);
        self.copy_head_out(page, &[stage], cell);
    }

    /// Puts a head in a cell on the device.
    pub(super) fn give_cell(&mut self, page: Page, cell: Cell) {
        self.packing.owners.extend(cell.iter().map(|piece| (piece.start, page)));
        self.copy_mut(page).on_device = cell;
    }

    /// Takes a head out of its cell on the device, and returns that.
    pub(super) fn take_own_cell(&mut self, page: Page) -> Cell {
        let cell = std::mem::take(&mut self.copy_mut(page).on_device);
        cell.iter().for_each(|piece| _ = self.packing.owners.remove(&piece.start));
        cell
    }

    fn note_crossing(&mut self, kind: EventKind, page: Page, bytes: u64, plain: u64) {
        let start = self.page_span(page).start;
        if bytes > 0 {
            self.note(kind, DEVICE, Span { start, end: start + bytes });
        }
        let saved = &mut self.stats.bytes_saved_on_link;
        *saved = saved.saturating_add(plain).saturating_sub(bytes);
    }

    /// Copies a head from the host to these pieces on the device.
    pub(super) fn copy_head_in(&mut self, page: Page, to: &[Span]) {
        let copy = self.copy_mut(page);
        let (head, step) =
            (copy.head, move_head((&copy.on_host, Location::Host), (to, ON_DEVICE), copy.head));
        self.issue(page, step.into());
        let plain = self.written_bytes(page, |at| at.contains(Place::Packed));
        self.note_crossing(EventKind::CopyToDevice, page, head, plain);
    }

    /// Copies a head from these pieces on the device to its new cell on the host, where it then takes
    /// the place of the plain page.
    fn copy_head_out(&mut self, page: Page, from: &[Span], cell: Cell) {
        let copy = self.copy_mut(page);
        let (head, step) =
            (copy.head, move_head((from, ON_DEVICE), (&cell, Location::Host), copy.head));
        copy.on_host = cell;
        self.issue(page, step.into());
        let plain =
            self.written_bytes(page, |at| at.contains(Place::Packed) && !at.contains(Place::Host));
        self.note_crossing(EventKind::CopyToHost, page, head, plain);

        let span = self.page_span(page);
        let plain_only =
            self.written_bytes(page, |at| at.contains(Place::Host) && !at.contains(Place::Packed));
        let viewed = self.users.stored(span).any(|(_, users)| users.views > 0);
        // A write to disk that has failed must still find the page.
        let needed = plain_only > 0 || viewed || self.is_in_transfer(page);
        if self.table[page].has_host_page && !needed {
            self.conceal(page);
            self.mark_absent(span, Location::Host);
            self.release_host_page(page);
        }
    }

    /// Takes a head off the device. It goes to the host if it is `wanted` there, or has bytes that no
    /// other place has; the frame is such a place only if it `stays`.
    pub(super) fn give_up_cell(
        &mut self,
        page: Page,
        wanted: bool,
        stays: bool,
        supply: &mut dyn Supply,
    ) -> Result<()> {
        let copy = self.copy_mut(page);
        let (head, on_host) = (copy.head, !copy.on_host.is_empty());
        let needed =
            self.written_bytes(page, |at| alone(at) || !stays && alone(at.without(DEVICE))) > 0;
        if on_host {
            let cell = self.take_own_cell(page);
            self.packing.on_device.recycle(cell);
        } else if let Some(to) = (needed || wanted).then(|| self.host_cell(head, supply)).flatten()
        {
            let cell = self.take_own_cell(page);
            self.copy_head_out(page, &cell, to);
            self.cool(cell);
        } else {
            if self.written_bytes(page, alone) > 0 {
                self.commit(page, supply)?;
            }
            self.dissolve_copy(page, Location::Host);
        }
        self.unpark(page);
        Ok(())
    }

    /// Whether bytes that are valid at these places are best got from the packed copy.
    pub(in crate::engine) fn prefers_packed(
        &self,
        page: Page,
        run: Span,
        at: Places,
        to: Location,
    ) -> bool {
        if !at.contains(Place::Packed) || at.contains(DEVICE) {
            return false;
        }
        let shorter = |copy: &PackedCopy| !copy.on_device.is_empty() || copy.head < run.len();
        !at.contains(Place::Host) || to != Location::Host && self.copy_of(page).is_some_and(shorter)
    }

    /// Issues the unpacking of bytes of a page. It needs no memory, since the kernel can read a head
    /// that is on the host in place.
    pub(in crate::engine) fn unpack(&mut self, page: Page, span: Span, to: Location) {
        let (page_bytes, framed) =
            (self.settings.page_bytes, self.slot(page, DEVICE).state.is_resident());
        let copy = self.copy_mut(page);
        let (head, overflow) = (copy.head, copy.overflow());
        let (on_device, on_host, tail) =
            (copy.on_device.clone(), copy.on_host.clone(), copy.tail.clone());
        if let Some((_, reads)) = &mut copy.awaited {
            *reads += 1;
        }
        let share = |bytes: u64| (bytes * span.len()).div_ceil(page_bytes);
        let stage = self.packing.staging[INWARD].front().copied();
        let mut from: Pieces = if !on_device.is_empty() {
            pieces(&on_device, ON_DEVICE, head).collect()
        } else if let Some(stage) = stage.filter(|_| span.len() > head) {
            self.packing.staging[INWARD].rotate_left(1);
            self.copy_head_in(page, &[stage]);
            pieces(&[stage], ON_DEVICE, head).collect()
        } else {
            let plain = if to == Location::Host { 0 } else { span.len() };
            self.note_crossing(EventKind::CopyToDevice, page, share(head), plain);
            pieces(&on_host, Location::Host, head).collect()
        };
        from.extend(pieces(&tail, Location::Host, u64::MAX));
        self.issue(page, PackStep::Unpack { span, from, to }.into());
        self.note_crossing(EventKind::CopyToDevice, page, share(overflow), 0);
        if to == Location::Host || !framed {
            self.note(EventKind::CopyToHost, DEVICE, span);
        }
        self.stats.unpacks += 1;
    }

    /// Gives back the room that a copy has turned out not to need.
    pub(super) fn fit_copy(&mut self, page: Page, ticket: u64, size: u64) {
        let (size, slack) = (size.next_multiple_of(self.grain()), self.settings.page_bytes / 64);
        let packing = &mut self.packing;
        let Some(copy) = packing.copies.get_mut(&{ self.table[page].number }) else { return };
        let Some((_, reads)) = copy.awaited.take_if(|(awaited, _)| *awaited == ticket) else {
            return;
        };
        let overflow = size.saturating_sub(copy.head);
        match overflow {
            0 => packing.on_host.recycle(std::mem::take(&mut copy.tail)),
            _ => packing.on_host.truncate(&mut copy.tail, overflow),
        }
        // Slivers would be of no use to anyone.
        if size + slack <= copy.head {
            copy.on_device.iter().for_each(|piece| _ = packing.owners.remove(&piece.start));
            packing.on_device.truncate(&mut copy.on_device, size);
            packing.on_host.truncate(&mut copy.on_host, size);
            packing.owners.extend(copy.on_device.iter().map(|piece| (piece.start, page)));
        }
        copy.head = copy.head.min(size);
        self.note_crossing(EventKind::CopyToHost, page, overflow, 0);
        self.note_crossing(EventKind::CopyToDevice, page, reads * overflow, 0);
    }

    /// Drops a page's copy, if it has one, after unpacking at `to` the bytes that only it has.
    pub(in crate::engine) fn dissolve_copy(&mut self, page: Page, to: Location) {
        if !self.has_packed_copy(page) {
            return;
        }
        let span = self.page_span(page);
        for (run, content) in self.content.cover(span) {
            if alone(content.at) {
                self.conceal(page);
                self.make_valid(page, run, to);
            }
        }
        self.content.update(span, |content| content.at = content.at.without(Place::Packed));
        self.drop_copy(page);
        self.rank_again(page);
        self.report_dirty(span, true);
    }

    /// Frees the room of a page's copy, if it has one. No byte may be valid there.
    pub(super) fn drop_copy(&mut self, page: Page) {
        if self.has_packed_copy(page) {
            let cell = self.take_own_cell(page);
            self.packing.on_device.recycle(cell);
            let copy = self.packing.copies.remove(&{ self.table[page].number }).unwrap_or_default();
            self.packing.unhoused -= usize::from(self.lacks_host_page(page));
            [copy.on_host, copy.tail]
                .into_iter()
                .for_each(|cell| self.packing.on_host.recycle(cell));
            self.unpark(page);
        }
    }

    /// Packs and sends off what is best packed of a page that is about to leave the device.
    pub(in crate::engine) fn send_off(
        &mut self,
        page: Page,
        supply: &mut dyn Supply,
    ) -> Result<()> {
        if !self.may_pack(page) {
            return Ok(());
        }
        let state = self.slot(page, DEVICE).state;
        if self.is_in_heap(page) {
            if state.is_resident() {
                self.save_packed(page, supply);
            }
            return Ok(());
        }
        let wanted = self.streams(page);
        if matches!(state, State::Paged | State::Preferred) {
            if self.overflows(page) && self.slot(page, DEVICE).pins == 0 {
                self.dissolve_copy(page, ON_DEVICE);
            }
            let moved =
                self.written_bytes(page, |at| at.contains(DEVICE) && !at.contains(Place::Packed));
            match self.head_to_pack(page) {
                Some(head) if wanted && head < moved => {
                    self.hasten_cooling(head);
                    self.pack(page, head, supply);
                }
                _ => self.sample(page),
            }
        }
        if self.has_cell(page) { self.give_up_cell(page, wanted, false, supply) } else { Ok(()) }
    }
}

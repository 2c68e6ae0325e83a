//! The time of the steps on packed pages.
//!
//! Packing and unpacking each have a stream. They share the card's memory with the program's
//! kernels, so a kernel that is running meanwhile ends that much later.

use rustc_hash::FxHashMap;
use um_core::backend::packing::Piece;
use um_core::backend::{PackStep, Span};
use um_core::{Device, Location};

use super::export::Track;
use super::timeline::Timeline;

const DEVICE: Device = Device(0);
/// What the kernels take, in passes of a plain kernel over the page.
const PACK_PASSES: f64 = 6.0;
const UNPACK_PASSES: f64 = 3.0;

#[derive(Default)]
pub(super) struct Codec {
    /// When the work on each stream ends.
    packing: f64,
    unpacking: f64,
    /// For each shelf: when the last use of some of its bytes ends.
    shelves: FxHashMap<u64, Vec<(Span, f64)>>,
    /// When each size that has not been asked for is known.
    pub sizes: FxHashMap<u64, f64>,
}

impl Timeline<'_> {
    fn pieces_idle<'p>(&mut self, pieces: impl IntoIterator<Item = &'p Piece>) -> f64 {
        let idle = |&Piece { span, .. }: &Piece| {
            let shelf = span.start / self.page_bytes;
            let mapped = self.mapping(DEVICE, shelf).ready;
            let uses = self.codec.shelves.get(&shelf).into_iter().flatten();
            let shared = uses.filter(|(used, _)| !used.clip(span).is_empty());
            shared.map(|(_, end)| *end).fold(mapped, f64::max)
        };
        pieces.into_iter().map(idle).fold(0.0, f64::max)
    }

    fn use_pieces<'p>(&mut self, pieces: impl IntoIterator<Item = &'p Piece>, end: f64) {
        for &Piece { span, .. } in pieces {
            let (shelf, now) = (span.start / self.page_bytes, self.mover);
            let used = &mut self.mapping(DEVICE, shelf).used;
            *used = used.max(end);
            let uses = self.codec.shelves.entry(shelf).or_default();
            uses.retain(|&(used, end)| end > now && used.clip(span) != used);
            uses.push((span, end));
        }
    }

    /// Runs a kernel over `span` on one of the codec's streams, and returns its start and its end.
    fn run_codec(&mut self, packs: bool, passes: f64, span: Span, pieces: &[Piece]) -> (f64, f64) {
        let link = self.cost.link;
        let stream = if packs { self.codec.packing } else { self.codec.unpacking };
        let start =
            self.pieces_idle(pieces).max(self.idle(DEVICE, span)).max(self.mover).max(stream);
        let seconds = passes * span.len() as f64 / link.device;
        let kernels = &mut self.cards[DEVICE.0].stream;
        *kernels += seconds.min(*kernels - start).max(0.0);
        self.mover += link.launch_seconds;
        (start, start + link.copy_seconds + seconds)
    }

    pub(super) fn pack_step(&mut self, step: &PackStep) {
        match *step {
            PackStep::Sample { page, ticket } => self.pack(page, &[], ticket, 1.0),
            PackStep::Pack { page, ref to, ticket } => {
                self.mover += self.cost.link.launch_seconds;
                self.pack(page, to, ticket, PACK_PASSES);
            }
            PackStep::Unpack { span, ref from, to } => self.unpack(span, from, to),
            PackStep::Move(ref pairs) => self.move_pieces(pairs),
        }
    }

    fn pack(&mut self, page: Span, to: &[Piece], ticket: u64, passes: f64) {
        let (start, end) = self.run_codec(true, passes, page, to);
        self.codec.packing = end;
        self.codec.sizes.insert(ticket, end);
        self.use_pieces(to, end);
        self.mapping(DEVICE, page.start / self.page_bytes).used = end;
        self.note(Track::Packing, if to.is_empty() { "sample" } else { "pack" }, start..end, page);
    }

    fn unpack(&mut self, span: Span, from: &[Piece], to: Location) {
        let (start, mut end) = self.run_codec(false, UNPACK_PASSES, span, from);
        let (link, page, bytes) = (self.cost.link, span.start / self.page_bytes, span.len() as f64);
        let card = &mut self.cards[DEVICE.0];
        if from.first().is_some_and(|head| head.at == Location::Host) {
            let packed: u64 = from.iter().map(|piece| piece.span.len()).sum();
            let read = bytes * (packed as f64 / self.page_bytes as f64).min(1.0);
            end = end.max(card.inward.carry(
                start,
                read,
                link.in_place,
                &card.outward,
                link.both_ways,
            ));
        }
        if to == Location::Host {
            end = end.max(card.outward.carry(
                start,
                bytes,
                link.in_place,
                &card.inward,
                link.both_ways,
            ));
            self.saved.insert(page, end);
        } else {
            self.mapping(DEVICE, page).ready = end;
        }
        self.codec.unpacking = end;
        self.use_pieces(from, end);
        self.note(Track::Unpacking, "unpack", start..end, span);
    }

    fn move_pieces(&mut self, pairs: &[(Piece, Piece)]) {
        let Some(&(from, to)) = pairs.first() else { return };
        let (link, pieces) = (self.cost.link, || pairs.iter().flat_map(|(from, to)| [from, to]));
        let bytes = pairs.iter().map(|(from, _)| from.span.len()).sum::<u64>() as f64;
        let (earliest, overhead) =
            (self.pieces_idle(pieces()).max(self.mover), pairs.len() as f64 * link.copy_seconds);
        let card = &mut self.cards[DEVICE.0];
        let crossing = match (from.at, to.at) {
            (Location::Host, _) => {
                Some((&mut card.inward, &card.outward, link.to_device, Track::Inward(DEVICE)))
            }
            (_, Location::Host) => {
                Some((&mut card.outward, &card.inward, link.to_host, Track::Outward(DEVICE)))
            }
            _ => None,
        };
        let (track, time) = match crossing {
            Some((lane, other, rate, track)) => {
                let start = earliest.max(lane.free);
                (track, start..lane.carry(start + overhead, bytes, rate, other, link.both_ways))
            }
            None => {
                let start = earliest.max(self.codec.packing);
                self.codec.packing = start + overhead + 2.0 * bytes / link.device;
                (Track::Packing, start..self.codec.packing)
            }
        };
        self.mover += overhead;
        self.use_pieces(pieces(), time.end);
        self.note(
            track,
            "copy packed",
            time,
            Span { end: from.span.start + bytes as u64, ..from.span },
        );
    }
}

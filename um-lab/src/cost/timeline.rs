//! Plays the engine's steps against clocks, as the `cuda` back end runs them.
//!
//! The program hands steps to a mover thread, which pays for each remap and for starting each
//! copy. Copies run on an inward and an outward lane. A lease's kernel runs on the device's stream
//! once its pages have arrived, and a frame is reused only after its last kernel and write-back.
//! The program waits for the mover to start a lease's steps, and for the device only in a view.
//! Its own computing takes no time here, because a recording does not show it.
//!
//! A whole program's launches take their recorded times. Its host is slower, and counts: it runs
//! only so far ahead, runs all steps itself, and remaps a page when a launch needs it.
//! On an H200 such a remap takes as long as a page's copy while write-backs are under way. The back
//! end makes some of them earlier, on another thread, which is not modelled.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;
use um_core::backend::{Backing, Frame, Span, Step};
use um_core::engine::{Engine, HeapInput, Input, Ranges};
use um_core::{Access, Device, EventKind, Location};

use super::CostModel;
use super::export::{Export, Track};
use super::lane::Lane;
use super::packing::Codec;
use crate::program::Program;

/// Mapping host memory for a GPU costs by its size: 0.65 ms for 32 MiB on an H200.
const IN_PLACE_MAP_RATE: f64 = 51.6e9;

/// The host time that a whole program is assumed to take for a launch, unless its kernel took less.
const PROGRAM_LAUNCH_SECONDS: f64 = 20e-6;
/// The driver makes the host wait when this many launches are queued.
const QUEUED_LAUNCHES: usize = 1024;

/// How a program's requests relate to the device's work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    /// Each lease is a launch, and the program runs ahead of its kernels.
    Ahead,
    /// Each lease is one access by a running kernel, and a miss is a fault that stalls it.
    Stalling,
}

/// A page in one device's window.
#[derive(Clone, Copy, Default)]
pub(super) struct Mapping {
    /// When its memory may be used: its last owner is done, and its data has arrived.
    pub ready: f64,
    /// When the last kernel or write-back that uses it ends.
    pub used: f64,
    /// What is mapped, or was last.
    memory: Option<Backing>,
    /// While a program's remap is put off: what is still mapped, and when that is idle.
    stale: Option<(Option<Backing>, f64)>,
}

impl Mapping {
    fn is_in_place(&self) -> bool {
        matches!(self.memory, Some(Backing::Host | Backing::Frame(Frame { staged: true, .. })))
    }
}

#[derive(Clone, Default)]
pub(super) struct Card {
    pub stream: f64,
    pub inward: Lane,
    pub outward: Lane,
    pages: FxHashMap<u64, Mapping>,
}

pub(crate) struct Timeline<'a> {
    pub(super) cost: CostModel,
    pace: Pace,
    pub(super) page_bytes: u64,
    host: f64,
    pub(super) mover: f64,
    /// How many steps the mover has started.
    steps: u64,
    pub remaps: u64,
    pub(super) cards: Vec<Card>,
    /// When each unmapped frame may be reused.
    frames: FxHashMap<u32, f64>,
    /// When the host's copy of each page that was written back is complete.
    pub(super) saved: FxHashMap<u64, f64>,
    pub(super) codec: Codec,
    leases: FxHashMap<u64, (Device, Ranges)>,
    /// Whether a lease was opened since the last launch. Leases that end together share one.
    launch_due: bool,
    program: Option<Launches<'a>>,
    export: Option<&'a mut Export>,
}

/// How far a whole program has come.
struct Launches<'a> {
    program: &'a Program,
    open: Ranges,
    count: u64,
    /// When the last launches end.
    ends: VecDeque<f64>,
    /// When the steady steps begin and end.
    steady: Range<f64>,
}

impl<'a> Timeline<'a> {
    pub fn new(
        cost: CostModel,
        pace: Pace,
        engine: &Engine,
        program: Option<&'a Program>,
        export: Option<&'a mut Export>,
    ) -> Self {
        Self {
            cost,
            pace,
            page_bytes: engine.settings().page_bytes,
            host: 0.0,
            mover: 0.0,
            steps: 0,
            remaps: 0,
            cards: vec![Card::default(); engine.settings().budgets.len()],
            frames: FxHashMap::default(),
            saved: FxHashMap::default(),
            codec: Codec::default(),
            leases: FxHashMap::default(),
            launch_due: false,
            program: program.map(|program| Launches {
                program,
                open: Ranges::new(),
                count: 0,
                ends: VecDeque::new(),
                steady: 0.0..0.0,
            }),
            export,
        }
    }

    /// When the program and its kernels are done. Prefetches still under way do not count.
    pub fn seconds(&self) -> f64 {
        self.cards.iter().map(|card| card.stream).fold(self.host, f64::max)
    }

    /// The time of one of a whole program's steady steps, if it has them.
    pub fn step_seconds(&self) -> Option<f64> {
        let Launches { program, steady, .. } = self.program.as_ref()?;
        Some((steady.end - steady.start) / program.steady.as_ref()?.steps as f64)
    }

    /// Plays an input that the engine has just applied. `needed` is its answer, unless it failed.
    pub fn play(&mut self, input: &Input, needed: Option<u64>, engine: &mut Engine) {
        let missed = engine.events().iter().find(|event| event.kind == EventKind::Fault);
        let fault = match (input, missed) {
            (Input::Fault(fault), _) if needed.is_some() => Some(fault.address),
            (Input::Open { .. }, Some(event)) if self.pace == Pace::Stalling => Some(event.address),
            _ => None,
        };
        let fault = fault.map(|address| address & !(self.page_bytes - 1));
        let fault = fault.map(|start| Span { start, end: start + self.page_bytes });
        if let Some(page) = fault {
            let start = self.seconds();
            self.host = start + self.cost.link.fault_seconds;
            self.note(Track::Host, "fault", start..self.host, page);
        }
        match (input, &mut self.program) {
            (Input::Heap(HeapInput::Launch { uses, .. }), Some(launches)) => {
                launches.open = Ranges::from_slice(uses);
            }
            (Input::Packed { ticket, .. }, _) => {
                self.host = self.codec.sizes.remove(ticket).into_iter().fold(self.host, f64::max);
            }
            // The steps of a launch's end follow its kernel.
            (Input::Heap(HeapInput::End), _) => self.launch(),
            _ => {}
        }
        let asked = self.host;
        for step in engine.steps() {
            self.mover = self.mover.max(asked);
            self.step(&step);
            self.steps += 1;
            if self.program.is_some() || needed.is_some_and(|needed| self.steps <= needed) {
                self.host = self.mover;
            }
        }
        if needed.is_none() {
            return;
        }
        match (input, fault) {
            (
                Input::Open { at: Location::Host, ranges, .. }
                | Input::OpenRows { at: Location::Host, ranges, .. },
                _,
            ) => {
                ranges.iter().for_each(|(span, _)| self.view(*span));
            }
            (
                Input::Open { ticket, at: Location::Device(device), ranges }
                | Input::OpenRows { ticket, at: Location::Device(device), ranges, .. },
                _,
            ) => {
                self.leases.insert(*ticket, (*device, ranges.clone()));
                self.launch_due = self.pace == Pace::Ahead;
            }
            (Input::Close(ticket), _) => {
                if let Some((device, ranges)) = self.leases.remove(ticket) {
                    self.kernel(device, &ranges, self.pace, None);
                }
            }
            (Input::Fault(fault), Some(page)) => match fault.by {
                Location::Host => self.view(page),
                Location::Device(device) => {
                    self.kernel(device, &[(page, Access::Read)], Pace::Stalling, None)
                }
            },
            _ => {}
        }
    }

    fn pages(&self, span: Span) -> Range<u64> {
        let first = span.start / self.page_bytes;
        first..if span.is_empty() { first } else { span.end.div_ceil(self.page_bytes) }
    }

    pub(super) fn mapping(&mut self, device: Device, page: u64) -> &mut Mapping {
        self.cards[device.0].pages.entry(page).or_default()
    }

    /// When nothing more is under way on the device for these pages.
    pub(super) fn idle(&self, device: Device, span: Span) -> f64 {
        let mappings = self.pages(span).filter_map(|page| self.cards[device.0].pages.get(&page));
        mappings.map(|mapping| mapping.ready.max(mapping.used)).fold(0.0, f64::max)
    }

    pub(super) fn note(&mut self, track: Track, name: &'static str, time: Range<f64>, span: Span) {
        if let Some(export) = &mut self.export {
            export.slice(track, name, time, span);
        }
    }

    fn step(&mut self, step: &Step) {
        match *step {
            Step::Map { device, span, ref backing } => self.map(device, span, backing),
            Step::Unmap { device, span, ref backing } => {
                for (page, backing) in self.pages(span).zip(backing) {
                    let Mapping { ready, used, .. } = *self.mapping(device, page);
                    if let Backing::Frame(frame) = backing {
                        self.frames.insert(frame.id, ready.max(used));
                    }
                }
            }
            Step::Copy { span, from, to: Location::Device(device) } => {
                let source = match from {
                    Location::Device(peer) => self.idle(peer, span),
                    Location::Host => self.saved_by(span),
                };
                self.fill(device, span, Some(source));
            }
            Step::Zero { span, at: Location::Device(device) } => self.fill(device, span, None),
            Step::Copy { span, from: Location::Device(device), .. } => {
                self.write_back(device, span)
            }
            Step::Packing(ref step) => self.pack_step(step),
            Step::DestroyFrame(frame) => _ = self.frames.remove(&frame.id),
            _ => {}
        }
    }

    fn saved_by(&self, span: Span) -> f64 {
        self.pages(span).filter_map(|page| self.saved.get(&page).copied()).fold(0.0, f64::max)
    }

    /// Unmapping is put off until now, so a remap waits for the address to be idle and pays for
    /// both. A leased page that gets the memory that it last had needs neither.
    fn map(&mut self, device: Device, span: Span, backing: &[Backing]) {
        let mut began = None;
        for (page, &memory) in self.pages(span).zip(backing) {
            let old = *self.mapping(device, page);
            let idle = old.ready.max(old.used);
            let free = match memory {
                Backing::Frame(frame) => self.frames.remove(&frame.id),
                Backing::Host => self.saved.get(&page).copied(),
            };
            let mut new = Mapping {
                ready: idle.max(free.unwrap_or(0.0)),
                used: 0.0,
                memory: Some(memory),
                stale: None,
            };
            let (shown, idle) = old.stale.unwrap_or((old.memory, idle));
            let remaps = shown != new.memory || self.pace == Pace::Stalling;
            if remaps && self.program.is_some() && !new.is_in_place() {
                new.stale = Some((shown, idle));
            }
            *self.mapping(device, page) = new;
            if remaps && new.stale.is_none() {
                let by_size = if new.is_in_place() {
                    self.page_bytes as f64 / IN_PLACE_MAP_RATE
                } else {
                    0.0
                };
                let start = self.mover.max(idle);
                self.mover = start + self.cost.link.remap_seconds.max(by_size);
                self.remaps += 1;
                began.get_or_insert(start);
            }
        }
        if let Some(start) = began {
            self.note(Track::Mover, "remap", start..self.mover, span);
        }
    }

    /// Copies in from a source that is ready at this time, or zeroes if there is none.
    fn fill(&mut self, device: Device, span: Span, source: Option<f64>) {
        let link = self.cost.link;
        let earliest = self.mover.max(self.idle(device, span)).max(source.unwrap_or(0.0));
        let Card { inward, outward, .. } = &mut self.cards[device.0];
        let start = earliest.max(inward.free);
        let (begun, bytes) = (start + link.copy_seconds, span.len() as f64);
        inward.free = match source {
            Some(_) => inward.carry(begun, bytes, link.to_device, outward, link.both_ways),
            None => begun + bytes / link.device,
        };
        let end = inward.free;
        self.mover += link.copy_seconds;
        self.pages(span).for_each(|page| self.mapping(device, page).ready = end);
        self.note(
            Track::Inward(device),
            if source.is_some() { "copy in" } else { "zero" },
            start..end,
            span,
        );
    }

    fn write_back(&mut self, device: Device, span: Span) {
        let link = self.cost.link;
        let earliest = self.mover.max(self.idle(device, span));
        let Card { inward, outward, .. } = &mut self.cards[device.0];
        let start = earliest.max(outward.free);
        let end = outward.carry(
            start + link.copy_seconds,
            span.len() as f64,
            link.to_host,
            inward,
            link.both_ways,
        );
        self.mover += link.copy_seconds;
        for page in self.pages(span) {
            self.mapping(device, page).used = end;
            self.saved.insert(page, end);
        }
        self.note(Track::Outward(device), "copy out", start..end, span);
    }

    fn view(&mut self, span: Span) {
        let start = self.host;
        let devices = (0..self.cards.len()).map(|device| self.idle(Device(device), span));
        self.host = devices.fold(start.max(self.saved_by(span)), f64::max);
        if self.host > start {
            self.note(Track::Host, "wait for a view", start..self.host, span);
        }
    }

    /// Runs a whole program's open launch.
    fn launch(&mut self) {
        let Some(mut launches) = self.program.take() else { return };
        for part in launches
            .open
            .iter()
            .flat_map(|(span, _)| span.split(self.page_bytes))
            .collect::<Vec<_>>()
        {
            if let Some((_, idle)) =
                self.mapping(Device(0), part.start / self.page_bytes).stale.take()
            {
                let start = self.host.max(idle);
                let link = self.cost.link;
                let crowded = (self.cards[0].outward.is_busy(start))
                    .then(|| self.page_bytes as f64 / link.to_host);
                self.host = start + link.remap_seconds.max(crowded.unwrap_or(0.0));
                self.remaps += 1;
                self.note(Track::Host, "remap", start..self.host, part);
            }
        }
        let seconds = launches.program.kernel_seconds(launches.count);
        self.host += seconds.unwrap_or(f64::INFINITY).min(PROGRAM_LAUNCH_SECONDS);
        if launches.ends.len() == QUEUED_LAUNCHES {
            self.host = launches.ends.pop_front().into_iter().fold(self.host, f64::max);
        }
        self.kernel(Device(0), &launches.open, Pace::Ahead, seconds);
        let end = self.cards[0].stream;
        launches.ends.push_back(end);
        launches.count += 1;
        match launches.program.steady.as_ref().map(|steady| &steady.launches) {
            Some(steady) if launches.count == steady.start => launches.steady.start = end,
            Some(steady) if launches.count == steady.end => launches.steady.end = end,
            _ => {}
        }
        self.program = Some(launches);
    }

    /// Runs a kernel that passes once over the ranges, in `seconds` if that is known.
    fn kernel(
        &mut self,
        device: Device,
        ranges: &[(Span, Access)],
        pace: Pace,
        seconds: Option<f64>,
    ) {
        let link = self.cost.link;
        let launch = if std::mem::take(&mut self.launch_due) { link.launch_seconds } else { 0.0 };
        let mut start = self.host.max(self.cards[device.0].stream);
        let (mut bytes, mut read_in_place, mut written_in_place) = (0.0, 0.0, 0.0);
        for &(span, access) in ranges {
            bytes += span.len() as f64;
            for part in span.split(self.page_bytes) {
                let mapping = *self.mapping(device, part.start / self.page_bytes);
                start = start.max(mapping.ready).max(mapping.used);
                let remote = if mapping.is_in_place() { part.len() as f64 } else { 0.0 };
                read_in_place += if access == Access::Overwrite { 0.0 } else { remote };
                written_in_place += if access == Access::Read { 0.0 } else { remote };
            }
        }
        let Card { stream, inward, outward, .. } = &mut self.cards[device.0];
        let mut end = start + launch + seconds.unwrap_or(self.cost.compute_seconds(bytes));
        if read_in_place > 0.0 {
            end =
                end.max(inward.carry(start, read_in_place, link.in_place, outward, link.both_ways));
        }
        if written_in_place > 0.0 {
            end = end.max(outward.carry(
                start,
                written_in_place,
                link.in_place,
                inward,
                link.both_ways,
            ));
        }
        *stream = end;
        self.host = if pace == Pace::Stalling { end } else { self.host + launch };
        for &(span, _) in ranges {
            self.pages(span).for_each(|page| self.mapping(device, page).used = end);
        }
        if let Some(&(span, _)) = ranges.iter().max_by_key(|(span, _)| span.len()) {
            self.note(Track::Kernels(device), "kernel", start..end, span);
        }
    }
}

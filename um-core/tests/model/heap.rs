//! A program's heap against the same model: a step that repeats, with a few calls left out each time.

use std::collections::HashMap;

use proptest::prelude::*;
use um_core::backend::{RegionId, Span};
use um_core::engine::{Engine, HeapInput, Input, Ranges, RegionKind, Settings};
use um_core::program::{Allocator, Block};
use um_core::record::{Header, Reader, Writer};
use um_core::{Access, Device, ErrorKind, Location, Result, policy, prefetch};

use crate::Recorded;
use crate::machine::{Machine, PAGE};

const HEAP: RegionId = RegionId(0);
const BUFFER: RegionId = RegionId(1);
const ON_DEVICE: Location = Location::Device(Device(0));
const NAMES: usize = 10;
/// The allocator deals in multiples of 512 bytes, and the machine's pages are smaller.
const SCALE: u64 = 512 / 4;

#[derive(Clone, Debug)]
enum Call {
    /// Frees the block of this name, if there is one, and makes one of this size unless it is 0.
    Renew(usize, u64),
    Pin(usize),
    /// Names, each with an access and how many bytes to leave out at its start.
    Launch(Vec<(usize, Access, u64)>, Option<usize>),
    /// An ordinary lease that shares the budget, on this page.
    Lease(u64),
    Budget(u64),
}

#[derive(Clone, Debug)]
pub struct Case {
    frames: u64,
    /// Without one there are also refusals, ordinary leases and new budgets.
    host_pages: Option<u64>,
    planned: bool,
    step: Vec<Call>,
    /// For each call in turn: 0 leaves it out, and 1 to 3 refuse it memory.
    accidents: Vec<u8>,
}

pub fn case() -> impl Strategy<Value = Case> {
    let access = prop::sample::select(&[Access::Read, Access::Write, Access::Overwrite]);
    let named = (0..NAMES, access, prop_oneof![3 => Just(0), 1 => 0..2 * PAGE]);
    let call = prop_oneof![
        10 => (0..NAMES, prop_oneof![Just(0), 1..PAGE, 1..4 * PAGE]).prop_map(|(name, bytes)| Call::Renew(name, bytes)),
        1 => (0..NAMES).prop_map(Call::Pin),
        24 => (prop::collection::vec(named, 0..4), prop::option::weighted(0.03, 0..NAMES))
            .prop_map(|(named, freed)| Call::Launch(named, freed)),
        1 => (0..4u64).prop_map(Call::Lease),
        1 => (2..12u64).prop_map(Call::Budget),
    ];
    let (step, accidents) =
        (prop::collection::vec(call, 5..60), prop::collection::vec(0..40u8, 97));
    (2..12u64, prop::option::of(2..14u64), prop::bool::weighted(0.7), step, accidents).prop_map(
        |(frames, host_pages, planned, step, accidents)| Case {
            frames,
            host_pages,
            planned,
            step,
            accidents,
        },
    )
}

impl Case {
    fn engine(&self) -> Engine {
        let settings = Settings { depth: 2, ..Settings::new(PAGE, self.frames * PAGE) };
        Engine::new(settings, || Ok((policy::by_name("arc")?, prefetch::by_name("auto")?))).unwrap()
    }
}

struct World {
    engine: Engine,
    machine: Machine,
    recording: Writer<Vec<u8>>,
    allocator: Allocator,
    /// The live blocks by name, and whether each is pinned.
    blocks: HashMap<usize, (Block, bool)>,
    /// The bytes that have been written.
    model: HashMap<u64, u8>,
    counter: u8,
    host_pages: Option<u64>,
}

fn span(block: Block) -> Span {
    HEAP.span(block.offset / SCALE, block.bytes / SCALE)
}

impl World {
    fn apply(&mut self, input: Input) -> Result<()> {
        let mut recorded = Recorded { machine: &mut self.machine, asked: 0, refusals: Vec::new() };
        let outcome = self.engine.apply(&input, &mut recorded);
        self.recording.record(&input, &recorded.refusals).unwrap();
        self.engine.steps().for_each(|step| self.machine.run(step));
        assert!(self.machine.frames_on(Device(0)) * PAGE <= self.engine.budget(Device(0)).unwrap());
        assert!(self.host_pages.is_none_or(|most| self.machine.pages_on_host() < most));
        outcome.map(drop)
    }

    fn heap(&mut self, input: HeapInput) -> Result<()> {
        self.apply(Input::Heap(input))
    }

    fn check(&mut self, span: Span) {
        for address in span.start..span.end {
            let seen = *self.machine.byte(ON_DEVICE, address);
            assert!(self.model.get(&address).is_none_or(|byte| *byte == seen), "{address:#x}");
        }
    }

    fn write(&mut self, span: Span) {
        for address in span.start..span.end {
            self.counter = self.counter.wrapping_add(1);
            self.model.insert(address, self.counter);
            *self.machine.byte(ON_DEVICE, address) = self.counter;
        }
    }

    fn erase(&mut self, span: Span) {
        self.model.retain(|address, _| !(span.start..span.end).contains(address));
    }

    fn free(&mut self, name: usize) {
        if let Some((block, _)) = self.blocks.remove(&name) {
            self.heap(HeapInput::Free(span(block))).unwrap();
            self.allocator.give_back(block);
            self.erase(span(block));
        }
    }

    fn launch(&mut self, uses: Vec<(Span, Access)>, freed: Option<usize>) {
        let key = uses.len() as u64;
        if let Err(error) = self.heap(HeapInput::Launch { key, uses: uses.clone() }) {
            assert!(self.host_pages.is_none(), "{error}");
            let replaced = uses.iter().filter(|(_, access)| *access == Access::Overwrite);
            return replaced.for_each(|(span, _)| self.erase(*span));
        }
        let read = uses.iter().filter(|(_, access)| *access != Access::Overwrite);
        read.for_each(|(span, _)| self.check(*span));
        let written = uses.iter().filter(|(_, access)| *access != Access::Read);
        written.for_each(|(span, _)| self.write(*span));
        freed.into_iter().for_each(|name| self.free(name));
        self.heap(HeapInput::End).unwrap();
    }

    fn run(&mut self, call: &Call) {
        match *call {
            Call::Renew(name, bytes) => {
                self.free(name);
                if let Some(block) =
                    (bytes > 0).then(|| self.allocator.take(bytes * SCALE).unwrap())
                {
                    match self.heap(HeapInput::Allocate(span(block))) {
                        Ok(()) => drop(self.blocks.insert(name, (block, false))),
                        Err(_) => self.allocator.give_back(block),
                    }
                }
            }
            Call::Pin(name) => {
                if let Some(&(block, _)) = self.blocks.get(&name)
                    && self.heap(HeapInput::Pin(span(block))).is_ok()
                {
                    self.blocks.insert(name, (block, true));
                }
            }
            Call::Launch(ref named, freed) => {
                let uses = named.iter().filter_map(|&(name, access, skipped)| {
                    let whole = span(self.blocks.get(&name)?.0);
                    Some((Span { start: whole.end.min(whole.start + skipped), ..whole }, access))
                });
                self.launch(uses.collect(), freed);
            }
            Call::Lease(page) if self.host_pages.is_none() => {
                let span = BUFFER.span(page * PAGE, PAGE);
                let ranges = Ranges::from_elem((span, Access::Write), 1);
                if self.apply(Input::Open { ticket: 0, at: ON_DEVICE, ranges }).is_ok() {
                    self.check(span);
                    self.write(span);
                    self.apply(Input::Close(0)).unwrap();
                }
            }
            Call::Budget(frames) if self.host_pages.is_none() => {
                let _ = self.apply(Input::SetBudget(Device(0), frames * PAGE));
            }
            _ => {}
        }
        // These may be used with no launch.
        for name in 0..NAMES {
            if let Some(&(block, pinned)) = self.blocks.get(&name)
                && (pinned || !self.engine.is_paging())
            {
                self.check(span(block));
                self.write(span(block));
            }
        }
    }
}

pub fn play(case: &Case) {
    let (engine, (backend, policy, prefetch)) = (case.engine(), Default::default());
    let header = Header { settings: engine.settings().clone(), backend, policy, prefetch };
    let mut world = World {
        engine,
        machine: Machine::default(),
        recording: Writer::new(Vec::new(), &header).unwrap(),
        allocator: Allocator::new(PAGE * SCALE, 256 * PAGE * SCALE),
        blocks: HashMap::new(),
        model: HashMap::new(),
        counter: 0,
        host_pages: case.host_pages,
    };
    for (region, kind) in [(HEAP, RegionKind::SmallBuffers), (BUFFER, RegionKind::Paged)] {
        world.apply(Input::Reserve { region, bytes: 256 * PAGE, kind }).unwrap();
    }
    let host_limit = case.host_pages.map_or(u64::MAX, |pages| pages * PAGE);
    world.heap(HeapInput::Begin { region: HEAP, host_limit, planned: case.planned }).unwrap();
    (0..NAMES).for_each(|name| world.run(&Call::Renew(name, name as u64 * 7)));

    let calls = case.step.iter().cycle().take(5 * case.step.len());
    for (call, &accident) in calls.zip(case.accidents.iter().cycle()).filter(|(_, n)| **n > 0) {
        let causes = [ErrorKind::OutOfDeviceMemory, ErrorKind::OutOfHostMemory, ErrorKind::Driver];
        let cause = causes.get(accident as usize - 1).filter(|_| case.host_pages.is_none());
        world.machine.refuse = cause.map(|cause| (accident % 2, *cause));
        world.run(call);
    }
    world.machine.refuse = None;
    world.launch(
        (0..NAMES)
            .filter_map(|name| world.blocks.get(&name))
            .map(|(block, _)| (span(*block), Access::Read))
            .collect(),
        None,
    );
    [HEAP, BUFFER].into_iter().for_each(|region| world.apply(Input::Unreserve(region)).unwrap());
    let stats = world.engine.stats();
    assert!(world.machine.holds_nothing() && stats.resident_bytes == 0);
    assert_eq!(stats.bytes_to_device, world.machine.bytes_to_device);
    assert_eq!(stats.bytes_to_host, world.machine.bytes_to_host);

    let (recording, mut replay) = (world.recording.finish().unwrap(), case.engine());
    for record in Reader::new(&recording[..]).unwrap().map(Result::unwrap) {
        let _ = replay.apply(&record.input, &mut record.supply());
    }
    assert_eq!(replay.stats(), stats);
}

//! The engine against a plain model: an array of the bytes that a program should see.
//!
//! Random inputs, refusals and policies drive the engine. Its steps run on a machine of vectors, and
//! after every input each open lease, view and raw mapping must show the model's bytes.

mod heap;
mod machine;
mod packing;

use std::collections::HashMap;

use machine::{Machine, PAGE};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use um_core::backend::{Backing, Fault, RegionId, Span};
use um_core::engine::{Engine, Input, Ranges, RegionKind, Settings, Subject};
use um_core::policy::{self, Page, Policy};
use um_core::record::{Header, Reader, Refusal, Writer};
use um_core::{Access, Advice, Device, ErrorKind, Location, Result, Stats, prefetch};

const REGION_BYTES: u64 = 9 * PAGE + 5;
const KINDS: [RegionKind; 6] = [
    RegionKind::Paged,
    RegionKind::SmallBuffers,
    RegionKind::File,
    RegionKind::Adopted,
    RegionKind::AlwaysMapped(Device(0)),
    RegionKind::WritableFile { blank: false },
];
const WRITABLE: RegionId = RegionId(5);
const ALWAYS: RegionId = RegionId(4);
const ALWAYS_BYTES: u64 = 2 * PAGE + 3;

/// Names pages at random, whether or not they are resident.
struct Liar(u32);

impl Policy for Liar {
    fn insert(&mut self, _page: Page) {}
    fn remove(&mut self, _page: Page) {}

    fn victim(&mut self, _evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.0 = self.0.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (self.0 >> 30 != 0).then(|| Page::new((self.0 >> 8) % 50))
    }
}

#[derive(Clone, Debug)]
enum Op {
    Open(Location, Vec<(Span, Access)>),
    /// Writes through the open lease or view with this index, and then closes it or not.
    Use(usize, bool),
    Raw(Location, u64, bool),
    /// A fault in the window of an open lease, which a back end may raise at any time.
    Refault(usize, bool),
    Free(Span),
    Other(Input),
}

fn span() -> impl Strategy<Value = Span> {
    let region = prop_oneof![4 => Just(0u32), 2 => Just(1), 3 => 2u32..5, 2 => Just(WRITABLE.0)];
    (region, 0..REGION_BYTES, prop_oneof![0..3u64, 0..2 * PAGE, 0..REGION_BYTES], any::<bool>())
        .prop_map(|(region, start, len, aligned)| {
            let size = if RegionId(region) == ALWAYS { ALWAYS_BYTES } else { REGION_BYTES };
            let round = |at: u64| if aligned { at / PAGE * PAGE } else { at };
            let start = round(start % size);
            RegionId(region).span(start, round(len).min(size - start))
        })
}

fn op() -> impl Strategy<Value = Op> {
    let device = || prop_oneof![3 => Just(Device(0)), 1 => Just(Device(1))];
    let location =
        move || prop_oneof![1 => Just(Location::Host), 2 => device().prop_map(Location::Device)];
    let access = prop_oneof![3 => Just(Access::Read), 3 => Just(Access::Write), 1 => Just(Access::Overwrite)];
    let advice = prop_oneof![
        Just(Advice::ReadMostly),
        location().prop_map(Advice::PreferredLocation),
        device().prop_map(Advice::AccessedBy),
        device().prop_map(Advice::Pin),
    ];
    let other = prop_oneof![
        (span(), location()).prop_map(|(span, to)| Input::Prefetch(span, to)),
        span().prop_map(Input::Evict),
        span().prop_map(Input::Flush),
        span().prop_map(Input::Discard),
        (span(), advice, any::<bool>())
            .prop_map(|(span, advice, set)| Input::Advise(span, advice, set)),
        (device(), 1..12u64).prop_map(|(device, pages)| Input::SetBudget(device, pages * PAGE)),
    ];
    prop_oneof![
        8 => (location(), prop::collection::vec((span(), access), 1..3)).prop_map(|(at, ranges)| Op::Open(at, ranges)),
        9 => (0..4usize, prop::bool::weighted(0.8)).prop_map(|(index, close)| Op::Use(index, close)),
        4 => (location(), span(), any::<bool>()).prop_map(|(by, span, write)| Op::Raw(by, span.start, write)),
        1 => (0..4usize, any::<bool>()).prop_map(|(index, write)| Op::Refault(index, write)),
        1 => span().prop_map(Op::Free),
        4 => other.prop_map(Op::Other),
    ]
}

#[derive(Clone, Debug)]
struct Case {
    settings: Settings,
    policy: usize,
    prefetch: usize,
    faults: bool,
    /// In pages.
    host_limit: u64,
    spill: bool,
    disk_failures: u32,
    ops: Vec<(Op, Option<(u8, ErrorKind)>)>,
}

fn case() -> impl Strategy<Value = Case> {
    let cause = prop_oneof![
        Just(ErrorKind::OutOfDeviceMemory),
        Just(ErrorKind::OutOfHostMemory),
        Just(ErrorKind::Driver)
    ];
    let ops = prop::collection::vec((op(), prop::option::weighted(0.1, (0..3u8, cause))), 1..120);
    (
        4..14u64,
        1..9u64,
        0..4usize,
        any::<[bool; 2]>(),
        prop::bool::weighted(0.85),
        any::<[u8; 2]>(),
        (
            prop_oneof![1 => Just(100), 3 => 4..16u64],
            any::<bool>(),
            prop_oneof![Just(0), Just(0x10101), any::<u32>(), Just(u32::MAX)],
        ),
        ops,
    )
        .prop_map(
            |(
                first,
                second,
                depth,
                [peer_copies, faults],
                in_place,
                [policy, prefetch],
                (host_limit, spill, disk_failures),
                ops,
            )| {
                Case {
                    settings: Settings {
                        budgets: vec![first * PAGE, second * PAGE],
                        depth,
                        peer_copies,
                        in_place,
                        ..Settings::new(PAGE, 0)
                    },
                    policy: policy.into(),
                    prefetch: prefetch.into(),
                    faults: faults && in_place,
                    host_limit,
                    spill,
                    disk_failures,
                    ops,
                }
            },
        )
}

impl Case {
    fn engine(&self) -> Engine {
        let advisers = || {
            let policy = match policy::names().nth(self.policy % (policy::names().count() + 2)) {
                Some(name) => policy::by_name(name)?,
                None => Box::new(Liar(self.policy as u32)),
            };
            Ok((
                policy,
                prefetch::by_name(
                    prefetch::names().nth(self.prefetch % prefetch::names().count()).unwrap(),
                )?,
            ))
        };
        Engine::new(self.settings.clone(), advisers).unwrap()
    }
}

struct World {
    engine: Engine,
    machine: Machine,
    model: HashMap<u64, u8>,
    open: Vec<(u64, Location, Ranges)>,
    recording: Writer<Vec<u8>>,
    counter: u64,
    /// Whether a fault has happened, after which every use of a window faults first.
    faulted: bool,
    host_limit: u64,
}

impl World {
    fn new(case: &Case) -> Self {
        let (backend, policy, prefetch) = Default::default();
        let header = Header { settings: case.settings.clone(), backend, policy, prefetch };
        let mut world = Self {
            engine: case.engine(),
            machine: Machine::default(),
            model: HashMap::new(),
            open: Vec::new(),
            recording: Writer::new(Vec::new(), &header).unwrap(),
            counter: 0,
            faulted: false,
            host_limit: case.host_limit,
        };
        world.machine.peer_copies = case.settings.peer_copies;
        world.machine.disk_failures = case.disk_failures;
        world.apply(Input::LimitHost { bytes: case.host_limit * PAGE, spill: case.spill }).unwrap();
        for address in (0..REGION_BYTES).map(|offset| WRITABLE.span(offset, 0).start) {
            world.machine.disk.insert(address, address as u8 | 2);
            world.model.insert(address, address as u8 | 2);
        }
        for (kind, region) in KINDS.into_iter().zip((0..).map(RegionId)) {
            world.apply(Input::Reserve { region, bytes: REGION_BYTES, kind }).unwrap();
            let span = region.span(0, REGION_BYTES);
            for address in (span.start..span.end)
                .filter(|_| matches!(kind, RegionKind::File | RegionKind::Adopted))
            {
                let byte = address as u8 | 1;
                world.machine.host.entry(address / PAGE).or_default().push(byte);
                world.model.insert(address, byte);
            }
        }
        world.apply(Input::Allocate(ALWAYS.span(0, ALWAYS_BYTES))).unwrap();
        world
    }

    /// Gives an input as the manager does: after the outcomes that are due, until it is not blocked.
    fn apply(&mut self, input: Input) -> Result<()> {
        for _ in 0..200 {
            while let Some(due) = self.engine.due_before(&input) {
                let (ticket, address, machine) = (due.ticket, due.page.start, &self.machine);
                let outcome = match due.subject {
                    Subject::Size => {
                        Input::Packed { ticket, address, bytes: machine.codec.sizes[&ticket] }
                    }
                    _ => Input::Outcome { ticket, value: machine.outcomes[&address].into() },
                };
                let planned = self.machine.refuse;
                self.apply_once(outcome).unwrap();
                self.machine.refuse = planned;
            }
            let outcome = self.apply_once(input.clone());
            if !self.engine.is_blocked() {
                return outcome.inspect_err(|_| self.apply_once(Input::RetryWrites).unwrap());
            }
        }
        panic!("{input:?} is blocked for good");
    }

    fn apply_once(&mut self, input: Input) -> Result<()> {
        let planned = self.machine.refuse;
        let mut recorded = Recorded { machine: &mut self.machine, asked: 0, refusals: Vec::new() };
        let outcome = self.engine.apply(&input, &mut recorded);
        self.recording.record(&input, &recorded.refusals).unwrap();
        if let Err(error) = &outcome {
            assert!(error.kind() != ErrorKind::Driver || planned.is_some(), "{error}");
        }
        self.machine.refuse = None;
        self.engine.steps().for_each(|step| self.machine.run(step));
        for device in (0..self.engine.settings().budgets.len()).map(Device) {
            assert!(self.machine.frames_on(device) * PAGE <= self.engine.budget(device).unwrap());
        }
        assert!(self.machine.pages_on_host() <= self.host_limit);
        outcome.map(drop)
    }

    fn expected(&self, address: u64) -> u8 {
        self.model.get(&address).copied().unwrap_or(0)
    }

    fn next_value(&mut self, address: u64) -> u8 {
        self.counter += 1;
        self.model.insert(address, self.counter as u8);
        self.counter as u8
    }

    fn erase(&mut self, span: Span) {
        self.model.retain(|address, _| !(span.start..span.end).contains(address));
    }

    fn users(&self, address: u64) -> impl Iterator<Item = Access> {
        let ranges = self.open.iter().flat_map(|(_, _, ranges)| ranges);
        ranges
            .filter(move |(span, _)| (span.start..span.end).contains(&address))
            .map(|(_, access)| *access)
    }

    fn fault(&mut self, address: u64, by: Location, write: bool, window: bool) -> Result<()> {
        self.faulted = true;
        self.apply(Input::Fault(Fault { address, by, write, window }))
    }

    /// Checks a range as its holder sees it, and writes to it if asked.
    fn touch(&mut self, at: Location, span: Span, write: bool) {
        for page in span.split(PAGE) {
            if self.faulted
                && at != Location::Host
                && let Err(error) = self.fault(page.start, at, write, true)
            {
                let of_disk = error.kind() == ErrorKind::Io && self.machine.disk_failures != 0;
                assert!(self.host_limit < 100 || of_disk, "{error}");
                continue;
            }
            for address in page.start..page.end {
                assert_eq!(
                    self.expected(address),
                    *self.machine.byte(at, address),
                    "{address:#x} at {at}"
                );
                if write && address % 3 != 0 {
                    *self.machine.byte(at, address) = self.next_value(address);
                }
            }
        }
    }

    fn run(&mut self, op: Op, faults: bool) {
        match op {
            Op::Open(at, ranges) => {
                self.counter += 1;
                let (ticket, ranges) = (self.counter, Ranges::from_vec(ranges));
                let clash = ranges.iter().any(|&(span, access)| {
                    let mut others = (span.start..span.end).flat_map(|address| self.users(address));
                    others.any(|other| other != Access::Read || access != Access::Read)
                });
                if self.apply(Input::Open { ticket, at, ranges: ranges.clone() }).is_ok() {
                    assert!(!clash, "conflicting uses are open at once");
                    ranges
                        .iter()
                        .filter(|range| range.1 == Access::Overwrite)
                        .for_each(|range| self.erase(range.0));
                    self.open.push((ticket, at, ranges));
                }
            }
            Op::Use(index, close) if !self.open.is_empty() => {
                self.machine.refuse = None;
                let index = index % self.open.len();
                let (ticket, at, ranges) = self.open[index].clone();
                ranges
                    .iter()
                    .for_each(|&(span, access)| self.touch(at, span, access != Access::Read));
                if close {
                    self.open.remove(index);
                    self.apply(Input::Close(ticket)).unwrap();
                }
            }
            Op::Raw(by, address, write)
                if faults
                    && (address >> 44 <= 2 - u64::from(write)
                        || RegionId::of(address) == WRITABLE) =>
            {
                let shown = self.machine.exposed.get(&(address / PAGE));
                let allowed =
                    shown.is_some_and(|(_, to, writable)| to.contains(by) && (*writable || !write));
                if !allowed && self.fault(address, by, write, false).is_err() {
                    return;
                }
                let (backing, to, writable) = self.machine.exposed[&(address / PAGE)];
                assert!(to.contains(by) && (writable || !write));
                if write && self.users(address).next().is_none() {
                    *self.machine.byte_in(backing, address) = self.next_value(address);
                }
            }
            Op::Refault(index, write) if faults => {
                if let Some((_, at @ Location::Device(_), ranges)) = self.open.get(index).cloned()
                    && let Some(&(span, access)) = ranges.iter().find(|(span, _)| !span.is_empty())
                {
                    let _ = self.fault(span.start, at, write && access != Access::Read, true);
                }
            }
            Op::Free(span) if span.region().0 < 2 => {
                let freed = self.apply(Input::Free { span, vacant: span });
                if freed.is_ok() {
                    self.erase(span);
                }
            }
            Op::Other(input) => match (self.apply(input.clone()), input) {
                (Ok(()), Input::Discard(span)) => self.erase(span),
                (Ok(()), Input::Flush(span)) => self.assert_in_file(span),
                _ => {}
            },
            _ => {}
        }
        self.machine.refuse = None;
    }

    fn assert_in_file(&self, span: Span) {
        for address in span.start..span.end {
            assert_eq!(self.expected(address), self.machine.disk[&address], "file {address:#x}");
        }
    }

    /// What must hold between inputs, with no help from the engine.
    fn check(&mut self) {
        for (_, at, ranges) in self.open.clone() {
            if at == Location::Host || !self.faulted {
                ranges.iter().for_each(|&(span, _)| self.touch(at, span, false));
            }
        }
        for (page, (backing, ..)) in self.machine.exposed.clone() {
            let bytes = Span { start: page * PAGE, end: (page + 1) * PAGE };
            let bytes = bytes.clip(bytes.region().span(0, REGION_BYTES));
            for address in bytes.start..bytes.end {
                assert_eq!(
                    self.expected(address),
                    *self.machine.byte_in(backing, address),
                    "raw {address:#x}"
                );
            }
        }
        // A kernel may use an always-mapped byte at any time, if no view has it.
        let address = ALWAYS.span(self.counter % ALWAYS_BYTES, 1).start;
        assert!(self.machine.is_mapped(Device(0), address));
        if self.users(address).next().is_none() {
            let backing: Backing = self.machine.backing(Device(0).into(), address);
            assert_eq!(
                self.expected(address),
                *self.machine.byte_in(backing, address),
                "always {address:#x}"
            );
            *self.machine.byte_in(backing, address) = self.next_value(address);
        }
    }

    fn finish(mut self, case: &Case) {
        for (ticket, ..) in std::mem::take(&mut self.open) {
            self.apply(Input::Close(ticket)).unwrap();
        }
        // Whatever was accepted can be read, even while no write to the disk succeeds. A fault cannot
        // be refused, so it may have taken the last spare page, and so may a pin.
        (self.machine.disk_failures, self.machine.only_reads) = (0, !self.faulted);
        let whole = |region: RegionId| {
            if region == ALWAYS {
                ALWAYS.span(0, ALWAYS_BYTES)
            } else {
                region.span(0, REGION_BYTES)
            }
        };
        let regions = (0..KINDS.len() as u32).map(RegionId);
        for (region, device) in regions.clone().flat_map(|region| [(region, 0), (region, 1)]) {
            let _ = self.apply(Input::Advise(whole(region), Advice::Pin(Device(device)), false));
        }
        for page in regions.clone().flat_map(|region| whole(region).split(PAGE)) {
            let ranges = Ranges::from_elem((page, Access::Read), 1);
            let open = Input::Open { ticket: 0, at: Location::Host, ranges };
            // The first try may meet a read that failed earlier.
            match self.apply(open.clone()).or_else(|_| self.apply(open)) {
                Err(error) => assert!(self.faulted && !case.spill, "{page:?}: {error}"),
                Ok(()) => {
                    self.touch(Location::Host, page, false);
                    self.apply(Input::Close(0)).unwrap();
                }
            }
        }
        self.machine.only_reads = false;
        for region in regions {
            if region == WRITABLE {
                let flush = Input::Flush(whole(region));
                self.apply(flush.clone()).or_else(|_| self.apply(flush)).unwrap();
                self.assert_in_file(whole(region));
            }
            self.apply(Input::Unreserve(region)).unwrap();
        }
        let stats = self.engine.stats();
        assert!(self.machine.holds_nothing() && stats.resident_bytes == 0);
        // The machine counts only plain copies.
        let copied = [self.machine.bytes_to_device, self.machine.bytes_to_host];
        assert!(stats.packs > 0 || copied == [stats.bytes_to_device, stats.bytes_to_host]);

        let recording = self.recording.finish().unwrap();
        let mut replay = case.engine();
        for record in Reader::new(&recording[..]).unwrap().map(Result::unwrap) {
            let _ = replay.apply(&record.input, &mut record.supply());
        }
        assert_eq!(replay.stats(), stats);
    }
}

struct Recorded<'a> {
    machine: &'a mut Machine,
    asked: u64,
    refusals: Vec<Refusal>,
}

impl Recorded<'_> {
    fn note(&mut self, answer: Result<()>) -> Result<()> {
        self.asked += 1;
        answer.inspect_err(|error| {
            self.refusals.push(Refusal { request: self.asked - 1, kind: error.kind() })
        })
    }
}

impl um_core::engine::Supply for Recorded<'_> {
    fn frame(&mut self, frame: um_core::backend::Frame) -> Result<()> {
        let answer = self.machine.frame(frame);
        self.note(answer)
    }

    fn host_page(&mut self, page: Span) -> Result<()> {
        let answer = self.machine.host_page(page);
        self.note(answer)
    }
}

/// `PROPTEST_CASES` makes it longer.
fn check_all<S: Strategy>(strategy: S, check: impl Fn(S::Value)) {
    let cases = std::env::var("PROPTEST_CASES").map_or(100, |cases| cases.parse().unwrap());
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let outcome = runner.run(&strategy, |case| {
        check(case);
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }
}

#[test]
fn a_programs_launches_see_its_bytes_within_both_limits_and_a_replay_agrees() {
    check_all(heap::case(), |case| heap::play(&case));
}

fn run_cases(cases: impl Strategy<Value = Case>, note: impl Fn(Stats)) {
    check_all(cases, |case| {
        let mut world = World::new(&case);
        for (op, refusal) in case.ops.clone() {
            world.machine.refuse = refusal;
            world.run(op, case.faults);
            world.check();
        }
        note(world.engine.stats());
        world.finish(&case);
    });
}

#[test]
fn every_holder_sees_the_models_bytes_within_the_budget_and_a_replay_agrees() {
    run_cases(case(), drop);
}

#[test]
fn the_same_holds_for_packed_pages() {
    let sweep = |access| {
        let pages = (0..3).flat_map(|region| RegionId(region).span(0, REGION_BYTES).split(PAGE));
        let lease = move |page| Op::Open(Device(0).into(), vec![(page, access)]);
        pages.flat_map(move |page| [lease(page), Op::Use(0, true)]).map(|op| (op, None))
    };
    let packed = (case(), 12..50u64).prop_map(move |(mut case, host_limit)| {
        (case.settings.pack, case.host_limit) = (true, case.host_limit.max(host_limit));
        case.settings.budgets.truncate(1);
        let sweeps = [Access::Write, Access::Read].into_iter().cycle().map(sweep);
        let turns = sweeps.zip(case.ops.chunks(40));
        case.ops = turns.flat_map(|(sweep, ops)| sweep.chain(ops.iter().cloned())).collect();
        case
    });
    let unpacks = std::cell::Cell::new(0);
    run_cases(packed, |stats| unpacks.set(unpacks.get() + stats.unpacks));
    assert!(unpacks.get() > 1000, "{unpacks:?}");
}

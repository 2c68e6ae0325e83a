//! Recordings: identical counts, changed settings, damage, and the modelled time.

use std::collections::BTreeSet;
use std::io::Cursor;

use um_core::backend::{Fault, RegionId, Span};
use um_core::engine::{Engine, Input, RegionKind, Settings, Unlimited};
use um_core::record::{Header, Reader, Refusal, Writer};
use um_core::{Access, Advice, Device, ErrorKind, Location, Stats, policy, prefetch};
use um_lab::{Capacity, CostModel, Outcome, Replay, Trace};

const PAGE: u64 = 16 << 20;
const GPU: Location = Location::Device(Device(0));

/// A program's inputs, to record and to run.
struct Program {
    header: Header,
    inputs: Vec<Input>,
}

fn pages(first: u64, count: u64) -> Span {
    RegionId(0).span(first * PAGE, count * PAGE)
}

impl Program {
    /// Starts with `data` pages that the host has filled.
    fn new(data: u64, frames: u64, depth: usize, policy: &str, prefetch: &str) -> Self {
        let settings = Settings { depth, ..Settings::new(PAGE, frames * PAGE) };
        let header = Header {
            settings,
            backend: "test".into(),
            policy: policy.into(),
            prefetch: prefetch.into(),
        };
        let inputs = vec![Input::Reserve {
            region: RegionId(0),
            bytes: data * PAGE,
            kind: RegionKind::Paged,
        }];
        Self { header, inputs }.using(Location::Host, pages(0, data), Access::Overwrite)
    }

    fn then(mut self, input: Input) -> Self {
        self.inputs.push(input);
        self
    }

    fn using(self, at: Location, span: Span, access: Access) -> Self {
        let ranges = std::iter::once((span, access)).collect();
        self.then(Input::Open { ticket: 1, at, ranges }).then(Input::Close(1))
    }

    fn sweep(self, data: u64, passes: u64, access: Access) -> Self {
        (0..data * passes).fold(self, |program, n| program.using(GPU, pages(n % data, 1), access))
    }

    fn bytes(&self) -> Vec<u8> {
        let mut writer = Writer::new(Vec::new(), &self.header).unwrap();
        self.inputs.iter().for_each(|input| writer.record(input, &[]).unwrap());
        writer.finish().unwrap()
    }

    fn replay(&self, replay: Replay) -> Vec<Outcome> {
        replay.run(trace(self.bytes())).unwrap().outcomes
    }

    fn live(&self) -> Stats {
        let Header { settings, policy, prefetch, .. } = &self.header;
        let advisers = || Ok((policy::by_name(policy)?, prefetch::by_name(prefetch)?));
        let mut engine = Engine::new(settings.clone(), advisers).unwrap();
        self.inputs.iter().for_each(|input| _ = engine.apply(input, &mut Unlimited));
        engine.stats()
    }
}

fn trace(bytes: Vec<u8>) -> Trace {
    Trace::from_reader("recording", Cursor::new(bytes))
}

/// Uses every kind of input that moves pages.
fn varied() -> Program {
    let fault =
        |page, by| Input::Fault(Fault { address: page * PAGE + 5, by, write: true, window: false });
    Program::new(24, 16, 4, "auto", "auto")
        .sweep(24, 2, Access::Write)
        .then(Input::Advise(pages(0, 2), Advice::Pin(Device(0)), true))
        .using(GPU, pages(0, 24), Access::Read)
        .using(Location::Host, pages(3, 5), Access::Write)
        .then(Input::SetBudget(Device(0), 10 * PAGE))
        .then(fault(4, GPU))
        .then(fault(4, Location::Host))
        .then(Input::Evict(pages(10, 10)))
        .then(Input::Prefetch(pages(12, 3), GPU))
        .then(Input::Discard(pages(20, 4)))
        .using(GPU, pages(20, 9), Access::Read)
        .sweep(24, 1, Access::Read)
        .then(Input::Unreserve(RegionId(0)))
}

#[test]
fn a_recording_replays_with_its_own_settings_and_identical_counts() {
    let (live, replayed) = (varied().live(), varied().replay(Replay::new()).remove(0));
    assert_eq!(
        (replayed.policy.as_str(), replayed.capacity, replayed.page_bytes),
        ("auto", 16, PAGE)
    );
    assert!(live.prefetches > 0 && live.bytes_to_host > 0);
    assert_eq!(
        [
            replayed.requests,
            replayed.misses,
            replayed.evictions,
            replayed.bytes_to_device,
            replayed.bytes_to_host
        ],
        [live.requests, live.faults, live.evictions, live.bytes_to_device, live.bytes_to_host]
    );
}

/// `um run kmeans --size 4MiB -k 4 --iters 3 --budget 2MiB --page-size 64KiB --policy lru
/// --prefetch none` on the simulator, with the counts that it printed.
#[test]
fn a_recording_of_format_version_1_still_replays() {
    let bytes = include_bytes!("data/kmeans-v1.umtrace");
    let outcome = Replay::new().run(trace(bytes.to_vec())).unwrap().outcomes.remove(0);
    assert_eq!((outcome.policy.as_str(), outcome.capacity, outcome.page_bytes), ("lru", 32, 65536));
    assert_eq!((outcome.misses, outcome.evictions, outcome.bytes_to_device), (192, 160, 12 << 20));
}

/// `um run sweep --size 3MiB --budget 1MiB --page-size 32KiB --policy lru --prefetch none --passes 3
/// --write --pack on` on the simulator, with the counts that it printed.
#[test]
fn a_packed_recording_of_format_version_2_still_replays() {
    let bytes = include_bytes!("data/packed-v2.umtrace");
    let outcome = Replay::new().run(trace(bytes.to_vec())).unwrap().outcomes.remove(0);
    assert_eq!((outcome.misses, outcome.evictions), (288, 224));
    assert_eq!((outcome.bytes_to_device, outcome.bytes_to_host), (5996544, 3319808));
}

/// The names of the inputs in a recording, which must be whole.
fn kinds_in(bytes: &[u8]) -> BTreeSet<String> {
    let mut reader = Reader::new(bytes).unwrap();
    let name = |input: Input| match input {
        Input::Heap(input) => format!("Heap{input:?}"),
        input => format!("{input:?}"),
    };
    let names = reader.by_ref().map(|record| name(record.unwrap().input));
    let kinds = names.map(|name| name.chars().take_while(char::is_ascii_alphabetic).collect());
    let kinds = kinds.collect();
    assert!(!reader.was_cut());
    kinds
}

/// A Python program on the simulator, with `lru`: it spills, leases rows, views a file, and flushes
/// a new one, at first in vain. The counts are those of its run.
#[test]
fn a_recording_of_format_version_2_with_a_disk_and_rows_still_replays() {
    let bytes = include_bytes!("data/disk-v2.umtrace");
    let kinds = "LimitHost BorrowHost RepayHost Outcome RetryWrites Flush OpenRows";
    let found = kinds_in(bytes);
    assert!(kinds.split(' ').all(|kind| found.contains(kind)), "{found:?}");
    let outcome = Replay::new().run(trace(bytes.to_vec())).unwrap().outcomes.remove(0);
    assert_eq!((outcome.misses, outcome.evictions), (144, 128));
    assert_eq!((outcome.bytes_to_device, outcome.bytes_to_host), (524288, 524288));
}

/// 300 operations of `tests/exec/torture` under `um exec --budget 512KiB --pack on --policy lru` on
/// the stand-in, with the counts that it wrote.
#[test]
fn a_recording_of_format_version_2_with_a_heap_still_replays() {
    let bytes = include_bytes!("data/heap-v2.umtrace");
    let heap = kinds_in(bytes).into_iter().filter(|kind| kind.starts_with("Heap"));
    assert_eq!(heap.count(), 7);
    let outcome = Replay::new().run(trace(bytes.to_vec())).unwrap().outcomes.remove(0);
    assert_eq!((outcome.misses, outcome.evictions), (734, 736));
    assert_eq!((outcome.bytes_to_device, outcome.bytes_to_host), (3005952, 3968384));
}

#[test]
fn memory_that_the_card_refused_is_refused_again_in_the_same_run_only() {
    let program = Program::new(4, 4, 0, "lru", "none").sweep(4, 2, Access::Read);
    let mut writer = Writer::new(Vec::new(), &program.header).unwrap();
    let refusal = [Refusal { request: 0, kind: ErrorKind::OutOfDeviceMemory }];
    let fourth_lease = 3 + 3 * 2;
    for (at, input) in program.inputs.iter().enumerate() {
        writer.record(input, if at == fourth_lease { &refusal } else { &[] }).unwrap();
    }
    let replay = Replay::new().policy("lru").policy("fifo");
    let outcomes = replay.run(trace(writer.finish().unwrap())).unwrap().outcomes;
    assert_eq!((outcomes[0].misses, outcomes[1].misses), (8, 4));
}

#[test]
fn belady_sees_each_devices_own_future() {
    let mut program = Program::new(40, 16, 0, "belady", "none");
    program.header.settings.budgets.push(16 * PAGE);
    for n in 0..100 {
        program = program.using(GPU, pages(n % 20, 1), Access::Read);
        program = program.using(Device(1).into(), pages(39 - n % 20, 1), Access::Read);
    }
    assert_eq!(program.replay(Replay::new())[0].misses, 2 * (20 + 4 * 4));
}

#[test]
fn changed_settings_give_the_counts_of_a_run_that_had_them() {
    let recorded = Program::new(20, 16, 4, "auto", "auto").sweep(20, 3, Access::Write);
    let mut other = Program::new(20, 5, 0, "sieve", "none").sweep(20, 3, Access::Write);
    other.header.settings.page_bytes = PAGE / 4;
    let changes = Replay::new().policy("sieve").prefetch("none").depth(0).page_size(PAGE / 4);
    let changed = recorded.replay(changes.capacity(Capacity::Percent(25.0)));
    assert_eq!(changed, other.replay(Replay::new()));
    assert_eq!((changed[0].requests, changed[0].misses), (240, other.live().faults));
}

#[test]
fn belady_is_optimal_from_a_recording() {
    let program = Program::new(20, 16, 0, "lru", "none").sweep(20, 5, Access::Read);
    let from_ids = Replay::new().policy("belady").capacity(Capacity::Pages(16));
    let from_ids = from_ids.run(Trace::from_pages((0..100).map(|n| n % 20))).unwrap();
    assert_eq!(
        program.replay(Replay::new().policy("belady"))[0].misses,
        from_ids.outcomes[0].misses
    );

    // Page 0 comes back soonest, but is discarded first, so keeping it would gain nothing.
    let read = |program: Program, page| program.using(GPU, pages(page, 1), Access::Read);
    let program = [0, 1, 2].into_iter().fold(Program::new(3, 2, 0, "lru", "none"), read);
    let program = [0, 1].into_iter().fold(program.then(Input::Discard(pages(0, 1))), read);
    assert_eq!(program.replay(Replay::new().policy("belady"))[0].misses, 4);
}

#[test]
fn every_policy_and_the_report_work_from_a_recording() {
    let folder = tempfile::tempdir().unwrap();
    let replay = um_lab::policy_names().fold(Replay::new(), Replay::policy);
    let replay = replay.report(folder.path().join("r.html")).timeline(folder.path().join("t.json"));
    for outcome in varied().replay(replay) {
        assert_eq!(
            (outcome.requests, outcome.policy_errors),
            (varied().live().requests, 0),
            "{outcome:?}"
        );
        assert!(
            outcome.bytes_to_device >= 24 * PAGE && outcome.modelled_seconds > 0.0,
            "{outcome:?}"
        );
    }
}

#[test]
fn a_recording_cut_anywhere_replays_up_to_the_cut() {
    let whole = Program::new(6, 4, 0, "lru", "none").sweep(6, 1, Access::Read).bytes();
    let mut requests = Vec::new();
    for length in 8..whole.len() {
        match Replay::new().run(trace(whole[..length].to_vec())) {
            Ok(results) => {
                assert!(results.warnings[0].contains("cut short"));
                requests.push(results.outcomes[0].requests);
            }
            Err(error) => {
                assert!(requests.is_empty() && error.to_string().contains("inside its header"))
            }
        }
    }
    assert!(requests.is_sorted());
    requests.dedup();
    assert_eq!(requests, [0, 1, 2, 3, 4, 5, 6]);
}

#[test]
fn a_damaged_recording_gives_counts_or_an_input_error() {
    let whole = varied().bytes();
    let replay = Replay::new().policy("lru").policy("belady").policy("nvidia").page_size(PAGE * 64);
    let replay = replay.capacity(Capacity::Pages(2));
    for at in (8..whole.len()).filter(|at| *at < 64 || at % 11 == 0) {
        let mut bytes = whole.clone();
        bytes[at] ^= 1 << (at % 8);
        for replay in [&replay, &Replay::new()] {
            if let Err(error) = replay.run(trace(bytes.clone())) {
                assert!(error.is_bad_input(), "byte {at}: {error}");
            }
        }
    }
}

#[test]
fn a_recording_past_the_limits_or_with_unknown_names_is_refused() {
    let refusal = |program: Program| {
        let error = Replay::new().run(trace(program.bytes())).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        error.to_string()
    };
    let mut huge = Program::new(500_000, 4, 0, "lru", "none");
    huge.header.settings.page_bytes = 1;
    assert!(refusal(huge).contains("limit of 4194304 pages"));
    let small = |depth, policy| Program::new(2, 4, depth, policy, "none").sweep(2, 1, Access::Read);
    assert!(refusal(small(1 << 40, "lru")).contains("depth"));
    assert!(
        refusal(small(0, "mine"))
            .contains("\"mine\", which is not built in; choose one with --policy")
    );
    assert!(refusal(Program::new(2, 4, 0, "lru", "none")).contains("empty"));
}

#[test]
fn a_vast_budget_allocates_nothing() {
    let program = Program::new(4, 1 << 38, 4, "auto", "auto").sweep(4, 2, Access::Read);
    for outcome in program.replay(um_lab::policy_names().fold(Replay::new(), Replay::policy)) {
        assert_eq!((outcome.evictions, outcome.bytes_to_device), (0, 4 * PAGE));
    }
}

/// The modelled time of a steady pass over 80 pages, and the bytes that it copies in.
fn steady_pass(frames: u64, access: Access, replay: Replay) -> (f64, f64) {
    let [short, long] = [4, 8].map(|passes| {
        Program::new(80, frames, 4, "auto", "auto")
            .sweep(80, passes, access)
            .replay(replay.clone())
            .remove(0)
    });
    (
        (long.modelled_seconds - short.modelled_seconds) / 4.0,
        (long.bytes_to_device - short.bytes_to_device) as f64 / 4.0,
    )
}

#[track_caller]
fn assert_just_above(seconds: f64, floor: f64) {
    assert!((0.99..1.1).contains(&(seconds / floor)), "{seconds} s against a floor of {floor} s");
}

#[test]
fn a_pipelined_sweep_is_modelled_at_the_speed_of_the_link() {
    let (seconds, bytes) = steady_pass(40, Access::Read, Replay::new());
    assert_just_above(seconds, bytes / 55e9);
    let (seconds, bytes) = steady_pass(40, Access::Write, Replay::new());
    assert_just_above(seconds, 2.0 * bytes / 99e9);
}

#[test]
fn compute_overlaps_copies_only_in_a_pipeline() {
    let slow = Replay::new().cost_model(CostModel::h200().compute_rate(50e9).unwrap());
    let compute = (80 * PAGE) as f64 / 50e9;
    assert_just_above(steady_pass(40, Access::Read, slow.clone()).0, compute);
    // Without depth, MRU reuses the frame of the kernel that was just launched.
    let (seconds, bytes) =
        steady_pass(40, Access::Read, slow.policy("mru").prefetch("none").depth(0));
    assert_just_above(seconds, compute + bytes / 55e9);
}

#[test]
fn pages_in_place_are_read_at_the_in_place_rate() {
    let [short, long] = [2, 3].map(|passes| {
        let whole = |program: Program, _| program.using(GPU, pages(0, 80), Access::Read);
        (0..passes)
            .fold(Program::new(80, 64, 0, "lru", "none"), whole)
            .replay(Replay::new())
            .remove(0)
    });
    assert_just_above(long.modelled_seconds - short.modelled_seconds, (16 * PAGE) as f64 / 51e9);
}

#[test]
fn a_page_that_gets_its_old_frame_back_is_not_remapped() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t.json");
    let program = Program::new(2, 1, 0, "lru", "none").sweep(2, 5, Access::Read);
    assert_eq!(program.replay(Replay::new().timeline(&path))[0].misses, 10);
    assert_eq!(std::fs::read_to_string(path).unwrap().matches("\"remap\"").count(), 2);
}

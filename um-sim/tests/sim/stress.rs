//! Threads mix raw pointers, leases, views and moves on shared pages, and check every word.
//!
//! `UM_SIM_ROUNDS` lengthens the run, and `UM_SIM_SEED` gives the first seed.

use std::ops::Range;

use um_core::{Advice, Choice, Config, Device, Location, SharedBuffer, Stream};
use um_sim::launch;

use crate::rig::{FRAMES, Mode, PAGE, Raw, WORDS, config, manager};
use crate::{Case, cases};

pub const TESTS: &[Case<fn(Mode)>] = cases![mixed_use_never_shows_a_wrong_word];

const WORKERS: usize = 3;
const SEGMENTS: usize = 24;
/// Not a whole number of pages, so that different workers' segments share them.
const SEGMENT: usize = WORDS * 5 / 8;
/// Only every so many words are used, to spend the time on paging.
const STRIDE: usize = 256;
const OPERATIONS: usize = 250;

fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

pub fn rounds() -> u64 {
    variable("UM_SIM_ROUNDS", 3)
}

fn mixed_use_never_shows_a_wrong_word(mode: Mode) {
    for seed in (variable("UM_SIM_SEED", 0)..).take(rounds() as usize) {
        let pick = |names: &[&'static str]| names[seed as usize % names.len()];
        let config = Config {
            policy: Choice::named(pick(&["auto", "lru"])),
            prefetch: Choice::named(pick(&["auto", "sequential", "none"])),
            depth: seed as usize % 5,
            ..config()
        };
        let manager =
            manager(mode.options().devices(2).sample_hits(seed as u32 % 7 / 6 * 9), config);
        let buffer = manager.alloc(WORKERS * SEGMENTS * SEGMENT).unwrap().into_shared();
        std::thread::scope(|scope| {
            for number in 0..WORKERS {
                let worker = Worker {
                    number,
                    random: seed * 100 + number as u64,
                    raw: Raw::of(&buffer),
                    buffer: buffer.clone(),
                    streams: [0, 0, 1].map(|n| manager.stream_on(Device(n)).unwrap()),
                    segments: [Segment::default(); SEGMENTS],
                };
                let thread = std::thread::Builder::new().name(format!("seed {seed}"));
                thread.spawn_scoped(scope, move || worker.run()).unwrap();
            }
        });
        let stats = manager.stats();
        assert!(stats.evictions > 100 && stats.host_faults > 10, "{stats:?}");
        assert!(stats.peak_resident_bytes <= (2 * (FRAMES + 3) * PAGE) as u64);
    }
}

/// The shadow of a segment.
#[derive(Clone, Copy, Default)]
struct Segment {
    /// Its words follow from this; 0 for zeros.
    version: u64,
    /// The streams whose kernels may be using it, as bits.
    busy: u8,
    /// Whether one of those has no lease, so that only we can order things after it.
    unleased: bool,
}

/// One use of a segment: it expects one version, and leaves another.
#[derive(Clone, Copy)]
struct Visit {
    start: usize,
    old: u64,
    new: u64,
    how: &'static str,
}

impl Visit {
    fn range(self) -> Range<usize> {
        self.start..self.start + SEGMENT
    }

    fn run(self, words: *const u64) {
        let (words, Self { how, start, old, .. }) = (Raw(words as usize), self);
        for index in (0..SEGMENT).step_by(STRIDE) {
            let value = |version: u64| version * (1 + self.start + index) as u64;
            let found = words.get(index);
            let version = found as f64 / value(1) as f64;
            assert_eq!(found, value(self.old), "{how} at {start} found {version}, not {old}");
            if self.new != self.old {
                words.set(index, value(self.new));
            }
            if (self.new as usize + index / STRIDE).is_multiple_of(16) {
                std::thread::yield_now();
            }
        }
    }
}

struct Worker {
    number: usize,
    random: u64,
    raw: Raw,
    buffer: SharedBuffer<u64>,
    streams: [Stream; 3],
    segments: [Segment; SEGMENTS],
}

impl Worker {
    fn below(&mut self, limit: usize) -> usize {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(99);
        (self.random >> 33) as usize % limit
    }

    fn run(mut self) {
        for _ in 0..OPERATIONS {
            // Half of the operations crowd on a few segments.
            let spread = [3, SEGMENTS][self.below(2)];
            let (segment, stream, write) = (self.below(spread), self.below(3), self.below(2) == 0);
            match self.below(10) {
                0 => self.on_host(segment, write),
                1 => self.view(segment, write),
                2..4 => {
                    let (visit, raw) = self.unleased(segment, stream, write);
                    launch(&self.streams[stream], (), move |()| visit.run(raw.at(0))).unwrap();
                }
                4..8 => self.leased(segment, stream, write),
                _ => self.command(segment),
            }
        }
        (0..SEGMENTS).for_each(|segment| self.on_host(segment, false));
        self.streams.iter().for_each(|stream| stream.synchronize().unwrap());
    }

    fn visit(&mut self, segment: usize, write: bool, how: &'static str) -> Visit {
        let old = self.segments[segment].version;
        let new = if write { 1 + self.below(1000) as u64 } else { old };
        self.segments[segment].version = new;
        Visit { start: (segment * WORKERS + self.number) * SEGMENT, old, new, how }
    }

    fn users(&self, segment: usize) -> impl Iterator<Item = &Stream> {
        let busy = self.segments[segment].busy;
        (0..3).filter(move |n| busy & 1 << n != 0).map(|n| &self.streams[n])
    }

    fn settle(&mut self, segment: usize) {
        self.users(segment).for_each(|stream| stream.synchronize().unwrap());
        self.segments[segment] = Segment { busy: 0, unleased: false, ..self.segments[segment] };
    }

    fn settle_unleased(&mut self, segment: usize) {
        if self.segments[segment].unleased {
            self.settle(segment);
        }
    }

    fn enter(&mut self, segment: usize, stream: usize, unleased: bool) {
        self.segments[segment].unleased |= unleased;
        if self.segments[segment].unleased {
            self.users(segment).for_each(|user| self.streams[stream].wait_for(user).unwrap());
        }
        self.segments[segment].busy |= 1 << stream;
    }

    fn on_host(&mut self, segment: usize, write: bool) {
        self.settle(segment);
        let visit = self.visit(segment, write, "a host pointer");
        visit.run(self.raw.at(visit.start));
    }

    fn view(&mut self, segment: usize, write: bool) {
        self.settle_unleased(segment);
        let visit = self.visit(segment, write, "a view");
        match write {
            true => visit.run(self.buffer.write(visit.range()).unwrap().as_mut_ptr()),
            false => visit.run(self.buffer.read(visit.range()).unwrap().as_ptr()),
        }
    }

    fn unleased(&mut self, segment: usize, stream: usize, write: bool) -> (Visit, Raw) {
        self.enter(segment, stream, true);
        let visit = self.visit(segment, write, "a kernel's pointer");
        (visit, Raw(self.raw.at(visit.start) as usize))
    }

    fn leased(&mut self, segment: usize, stream: usize, write: bool) {
        let overwrite = write && self.below(4) == 0;
        if overwrite {
            self.settle_unleased(segment);
            self.segments[segment].version = 0;
        }
        let (other, other_write) = (self.below(2 * SEGMENTS), self.below(2) == 0);
        let first = (other < SEGMENTS && other != segment)
            .then(|| self.unleased(other, stream, other_write));
        self.enter(segment, stream, false);
        let visit = self.visit(segment, write, if overwrite { "an overwrite" } else { "a lease" });
        let kernel = move |words: *const u64| {
            first.inspect(|(visit, raw)| visit.run(raw.at(0)));
            visit.run(words);
        };
        let linger = self.below(4) == 0;
        let (buffer, stream) = (&self.buffer, &self.streams[stream]);
        let linger = || linger.then(|| stream.synchronize().unwrap());
        if write {
            let request =
                if overwrite { SharedBuffer::request_overwrite } else { SharedBuffer::request_mut };
            let mut lease = buffer.manager().lease(request(buffer, visit.range()), stream).unwrap();
            launch(stream, &mut lease, move |words| kernel(words.as_mut_ptr())).unwrap();
            linger();
        } else {
            let lease = buffer.lease(visit.range(), stream).unwrap();
            launch(stream, &lease, move |words| kernel(words.as_ptr())).unwrap();
            linger();
        }
    }

    fn command(&mut self, segment: usize) {
        let range = self.visit(segment, false, "").range();
        let (device, buffer) = (Device(self.below(2)), self.buffer.clone());
        let advice = [
            Advice::ReadMostly,
            Advice::AccessedBy(device),
            Advice::PreferredLocation(device.into()),
            Advice::PreferredLocation(Location::Host),
        ];
        match self.below(10) {
            0..2 => buffer.prefetch(range, device),
            2 => buffer.prefetch(range, Location::Host),
            3..5 => buffer.evict(range),
            5 => buffer.advise(range, advice[self.below(4)]),
            6..8 => advice.into_iter().try_for_each(|one| buffer.unadvise(range.clone(), one)),
            8 => buffer.manager().set_budget(device, ((FRAMES + self.below(4)) * PAGE) as u64),
            _ => {
                self.settle_unleased(segment);
                self.segments[segment].version = 0;
                buffer.slice_mut(range).unwrap().discard(..)
            }
        }
        .unwrap();
    }
}

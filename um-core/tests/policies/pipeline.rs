//! Runs leases through the real engine, and times them on a model of a link and a kernel stream.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use um_core::backend::{Backing, Fault, RegionId, Step};
use um_core::engine::{Engine, Input, RegionKind, Settings, Unlimited};
use um_core::{Access, Device, EventKind, Location, policy, prefetch};

const PAGE: u64 = 4096;
const REGION: RegionId = RegionId(1);

/// The ranges of pages in one lease.
pub type Lease = Vec<Range<u64>>;

/// Leases of `width` pages over `pages`.
pub fn sweep(pages: Range<u64>, width: u64) -> Vec<Lease> {
    let lease = |first: u64| Vec::from_iter(Some(first..(first + width).min(pages.end)));
    pages.clone().step_by(width as usize).map(lease).collect()
}

pub struct Pass {
    pub loads: u64,
    /// Loads that no prefetch had started.
    pub faults: u64,
    /// Loads into another frame than the page had before.
    pub remaps: u64,
    /// In units of one page's copy.
    pub time: f64,
}

pub struct Pipeline {
    pub engine: Engine,
    /// When each page's last copy or kernel ends.
    busy_until: HashMap<u64, f64>,
    exposed: HashSet<u64>,
    mapped: HashMap<u64, Backing>,
    link: f64,
    kernels: f64,
}

impl Pipeline {
    pub fn new(capacity: u64, prefetcher: &str) -> Self {
        Self::with_policy(capacity, "auto", prefetcher)
    }

    /// A device at depth 4, over a file.
    pub fn with_policy(capacity: u64, policy: &str, prefetcher: &str) -> Self {
        let settings = Settings { depth: 4, ..Settings::new(PAGE, capacity * PAGE) };
        let advisers = || Ok((policy::by_name(policy)?, prefetch::by_name(prefetcher)?));
        let mut engine = Engine::new(settings, advisers).unwrap();
        let reserve = Input::Reserve { region: REGION, bytes: 1 << 36, kind: RegionKind::File };
        engine.apply(&reserve, &mut Unlimited).unwrap();
        Self {
            engine,
            busy_until: HashMap::new(),
            exposed: HashSet::new(),
            mapped: HashMap::new(),
            link: 0.0,
            kernels: 0.0,
        }
    }

    /// Reads pages through the raw address, which faults only on a page's first use after a load.
    /// Returns the number of loads.
    pub fn touch(&mut self, pages: &[u32]) -> u64 {
        let mut loads = 0;
        for &page in pages {
            let address = REGION.span(u64::from(page) * PAGE, 0).start;
            if self.exposed.insert(address) {
                let fault = Fault { address, by: Device(0).into(), write: false, window: false };
                self.engine.apply(&Input::Fault(fault), &mut Unlimited).unwrap();
                for event in self.engine.events() {
                    loads +=
                        u64::from(matches!(event.kind, EventKind::Fault | EventKind::Prefetch));
                    if event.kind == EventKind::Evict {
                        self.exposed.remove(&event.address);
                    }
                }
                self.engine.steps().for_each(drop);
            }
        }
        loads
    }

    /// Runs the leases, whose kernels take `compute` together. The host is slow: it takes a lease
    /// only when the last kernel has started, so that all overlap is the prefetcher's doing.
    pub fn run(&mut self, leases: &[Lease], compute: f64) -> Pass {
        let (before, start) = (self.engine.stats(), self.kernels);
        let each = compute / leases.len() as f64;
        let mut remaps = 0;
        for lease in leases {
            let span = |pages: &Range<u64>| {
                REGION.span(pages.start * PAGE, (pages.end - pages.start) * PAGE)
            };
            let ranges = lease.iter().map(|pages| (span(pages), Access::Read)).collect();
            let open = Input::Open { ticket: 0, at: Location::Device(Device(0)), ranges };
            self.engine.apply(&open, &mut Unlimited).unwrap();
            self.link = self.link.max(self.kernels - each);
            for event in self.engine.events() {
                let page = (event.address - REGION.span(0, 0).start) / PAGE;
                match event.kind {
                    EventKind::Evict => self.link = self.link.max(self.busy_until[&page]),
                    EventKind::Fault | EventKind::Prefetch => {
                        self.link += 1.0;
                        self.busy_until.insert(page, self.link);
                    }
                    _ => {}
                }
            }
            let pages = || lease.iter().cloned().flatten();
            let ready = pages().map(|page| self.busy_until[&page]).fold(self.kernels, f64::max);
            self.kernels = ready + each;
            self.busy_until.extend(pages().map(|page| (page, self.kernels)));
            self.engine.apply(&Input::Close(0), &mut Unlimited).unwrap();
            for step in self.engine.steps() {
                if let Step::Map { span, backing, .. } = step {
                    for (page, frame) in span.split(PAGE).zip(backing) {
                        remaps += u64::from(self.mapped.insert(page.start, frame) != Some(frame));
                    }
                }
            }
        }
        let after = self.engine.stats();
        let faults = after.faults - before.faults;
        Pass {
            loads: faults + after.prefetches - before.prefetches,
            faults,
            remaps,
            time: self.kernels - start,
        }
    }
}

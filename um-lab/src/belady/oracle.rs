//! Belady's policy inside the engine.
//!
//! There the calls on a policy depend on its own answers (pages used in place, prefetches), and so
//! do page numbers. The oracle therefore goes by address and by input: after each input it is told
//! how far the script has come and which page is which. Until then the pages of that input keep
//! their old rank, which does no harm, as the engine would not let them be evicted.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use um_core::engine::Engine;
use um_core::policy::{Page, Policy};
use um_core::{Device, Result};

use super::Future;
use crate::script::{Effect, Effects, Script};

/// A few bytes of a recording can stand for millions of requests, so the limit is lower here.
const MAX_POSITIONS: u64 = 1 << 27;

/// Every request of a script, and every end of a page's content.
pub(crate) struct Foresight {
    /// The future's own number for a page on a device.
    keys: BTreeMap<(u64, Device), u32>,
    future: Future,
    /// For each position, whether it is an end rather than a request.
    ends: Vec<bool>,
    /// For each input, the position after its last.
    progress: Vec<u32>,
}

impl Foresight {
    pub fn new(script: &dyn Script, page_bytes: u64) -> Result<Self> {
        let mut effects = Effects::new(page_bytes);
        let mut keys = BTreeMap::new();
        let (mut pages, mut ends, mut progress) = (Vec::new(), Vec::new(), Vec::new());
        script.each_record(&mut |record| {
            for (effect, range) in effects.of(&record.input) {
                match effect {
                    Effect::Request(device) => pages.extend(range.map(|page| {
                        let next = keys.len() as u32;
                        *keys.entry((page, device)).or_insert(next)
                    })),
                    Effect::End => {
                        let known = keys.range((range.start, Device(0))..(range.end, Device(0)));
                        pages.extend(known.map(|(_, key)| *key));
                    }
                    _ => {}
                }
                ends.resize(pages.len(), effect == Effect::End);
                Future::check_length(pages.len() as u64, MAX_POSITIONS)?;
            }
            progress.push(pages.len() as u32);
            Ok(())
        })?;
        Ok(Self { future: Future::new(pages, keys.len()), keys, ends, progress })
    }
}

/// The state that one run shares with the policy of each device.
#[derive(Clone)]
pub(crate) struct Oracle(Arc<Mutex<State>>);

struct State {
    foresight: Arc<Foresight>,
    /// How many inputs, and how many positions, have passed.
    inputs: usize,
    position: usize,
    /// By key: the position that comes next, and the page if it is resident.
    due: Vec<u32>,
    pages: Vec<Option<(Device, Page)>>,
    /// The key, if it has one, and the rank of each resident page.
    resident: FxHashMap<(Device, Page), (Option<u32>, u32)>,
    /// The resident pages of each device, the best victim last.
    order: BTreeSet<(Device, u32, Page)>,
    /// Pages that became resident during this input.
    arrivals: Vec<(Device, Page)>,
}

const NEVER: u32 = u32::MAX;

impl State {
    fn rank(&mut self, (device, page): (Device, Page), key: Option<u32>) {
        let due = key.map(|key| self.due[key as usize]);
        let request = due.filter(|due| self.foresight.ends.get(*due as usize) != Some(&true));
        let rank = request.unwrap_or(NEVER);
        if let Some((_, old)) = self.resident.insert((device, page), (key, rank)) {
            self.order.remove(&(device, old, page));
        }
        self.order.insert((device, rank, page));
    }
}

impl Oracle {
    pub fn new(foresight: Arc<Foresight>) -> Self {
        Self(Arc::new(Mutex::new(State {
            inputs: 0,
            position: 0,
            due: foresight.future.first.clone(),
            pages: vec![None; foresight.keys.len()],
            resident: FxHashMap::default(),
            order: BTreeSet::new(),
            arrivals: Vec::new(),
            foresight,
        })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn policy(&self, device: Device) -> Box<dyn Policy> {
        Box::new(DevicePolicy { oracle: self.clone(), device })
    }

    /// Takes note that the engine has applied the next input.
    pub fn advance(&self, engine: &Engine) {
        let state = &mut *self.state();
        let foresight = Arc::clone(&state.foresight);
        let passed = state.position..foresight.progress[state.inputs] as usize;
        (state.inputs, state.position) = (state.inputs + 1, passed.end);
        for &key in &foresight.future.pages[passed] {
            foresight.future.advance(&mut state.due[key as usize]);
            if let Some(page) = state.pages[key as usize] {
                state.rank(page, Some(key));
            }
        }
        while let Some((device, page)) = state.arrivals.pop() {
            if state.resident.contains_key(&(device, page)) {
                let key = foresight.keys.get(&(engine.page_number(page), device)).copied();
                key.into_iter().for_each(|key| state.pages[key as usize] = Some((device, page)));
                state.rank((device, page), key);
            }
        }
    }
}

struct DevicePolicy {
    oracle: Oracle,
    device: Device,
}

impl Policy for DevicePolicy {
    fn insert(&mut self, page: Page) {
        let mut state = self.oracle.state();
        state.resident.insert((self.device, page), (None, 0));
        state.order.insert((self.device, 0, page));
        state.arrivals.push((self.device, page));
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        let all = (self.device, 0, Page::new(0))..=(self.device, NEVER, Page::new(u32::MAX));
        let state = self.oracle.state();
        state.order.range(all).rev().map(|(_, _, page)| *page).find(|page| evictable(*page))
    }

    fn remove(&mut self, page: Page) {
        let mut state = self.oracle.state();
        if let Some((key, rank)) = state.resident.remove(&(self.device, page)) {
            state.order.remove(&(self.device, rank, page));
            key.into_iter().for_each(|key| state.pages[key as usize] = None);
        }
    }
}

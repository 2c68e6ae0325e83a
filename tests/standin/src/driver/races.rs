//! Finds work that uses the same bytes with nothing to order it, even where the schedule hid the harm.
//!
//! Bytes are known by where they are stored, so a handle that is mapped twice is one memory. The
//! CPU's own reads and writes are not seen.

use std::collections::BTreeMap;
use std::ops::Range;

use super::order::{Actor, Stamp};

#[derive(Clone)]
struct Stretch {
    end: u64,
    write: Option<Stamp>,
    /// Those since the write that no later one follows.
    reads: Vec<Stamp>,
}

/// The last users of each byte.
#[derive(Default)]
pub(super) struct Users(BTreeMap<u64, Stretch>);

impl Users {
    /// Notes an access, and returns earlier work that it races with.
    pub fn touch(&mut self, range: Range<u64>, actor: &Actor, write: bool) -> Option<Stamp> {
        self.cut(&range);
        let unordered = |stamp: &&Stamp| !actor.clock.covers(**stamp);
        let rival = self.0.range(range.clone()).find_map(|(_, stretch)| {
            let reads = if write { &stretch.reads[..] } else { &[] };
            stretch.write.iter().chain(reads).find(unordered).copied()
        });
        if write {
            self.forget(range.clone());
            let stretch = Stretch { end: range.end, write: Some(actor.stamp), reads: Vec::new() };
            self.0.insert(range.start, stretch);
            return rival;
        }
        let mut at = range.start;
        while at < range.end {
            let next = self.0.range(at..range.end).next().map_or(range.end, |(start, _)| *start);
            let gap = Stretch { end: next, write: None, reads: Vec::new() };
            let stretch = self.0.entry(at).or_insert(gap);
            stretch.reads.retain(|read| !actor.clock.covers(*read));
            stretch.reads.push(actor.stamp);
            at = stretch.end;
        }
        rival
    }

    pub fn forget(&mut self, range: Range<u64>) {
        self.cut(&range);
        while let Some((&start, _)) = self.0.range(range.clone()).next() {
            self.0.remove(&start);
        }
    }

    /// Splits the stretches that cross an end of the range.
    fn cut(&mut self, range: &Range<u64>) {
        for at in [range.start, range.end] {
            let before = self.0.range_mut(..at).next_back().map(|(_, stretch)| stretch);
            if let Some(crossing) = before.filter(|stretch| stretch.end > at) {
                let rest = crossing.clone();
                crossing.end = at;
                self.0.insert(at, rest);
            }
        }
    }
}

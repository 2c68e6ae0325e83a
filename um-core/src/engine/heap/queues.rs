//! The pages that are waiting: for a frame, or to give theirs up.

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

use crate::engine::table::grown;
use crate::policy::Page;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Queue {
    /// Pages with data and no frame, by the launch that will need them.
    Wanted,
    /// Frames with no data that are on offer, by the launch that will need them.
    Empty,
    /// Frames with no data that are kept for the launch that will need them, by that launch.
    Reserved,
    /// Frames whose data is on its way to the host, in the order that it gets there.
    Saved,
}

/// A page is in one queue at most, and in none while it is pinned or in an open launch.
#[derive(Default)]
pub(super) struct Queues {
    queues: [BTreeSet<(u64, Page)>; 4],
    places: Vec<Option<(Queue, u64)>>,
    saves: u64,
    /// The page that last had each frame.
    pub holders: FxHashMap<u32, Page>,
    /// Whether an empty frame has been offered since the wanted pages last looked for their own.
    pub has_news: bool,
    /// Pages to be saved unless they are used again soon, each with its last use.
    pub cooling: VecDeque<(u64, Page)>,
    /// How many frames to keep ready for needs that are not foreseen.
    pub cushion: usize,
}

impl Queues {
    /// The page's queue, and its key there.
    pub fn place(&self, page: Page) -> Option<(Queue, u64)> {
        self.places.get(page.index()).copied()?
    }

    pub fn of(&self, page: Page) -> Option<Queue> {
        Some(self.place(page)?.0)
    }

    pub fn insert(&mut self, queue: Queue, key: u64, page: Page) {
        self.remove(page);
        self.has_news |= queue == Queue::Empty;
        self.queues[queue as usize].insert((key, page));
        *grown(&mut self.places, page) = Some((queue, key));
    }

    pub fn push_saved(&mut self, page: Page) {
        self.saves += 1;
        self.insert(Queue::Saved, self.saves, page);
    }

    pub fn remove(&mut self, page: Page) {
        if let Some((queue, key)) = self.places.get_mut(page.index()).and_then(Option::take) {
            self.queues[queue as usize].remove(&(key, page));
        }
    }

    /// A page that has a block again is about to be used.
    pub fn note_tenant(&mut self, page: Page) {
        if matches!(self.of(page), Some(Queue::Empty | Queue::Reserved)) {
            self.remove(page);
        }
    }

    pub fn iter(&self, queue: Queue) -> impl DoubleEndedIterator<Item = (u64, Page)> {
        self.queues[queue as usize].iter().copied()
    }

    pub fn len(&self, queue: Queue) -> usize {
        self.queues[queue as usize].len()
    }
}

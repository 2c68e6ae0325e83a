//! Which work is known to follow which, whatever the schedule: vector clocks over the streams.
//!
//! Work follows the earlier work of its stream, the events that it waits for, and all that the host
//! had seen finish when it was queued. What one thread has seen counts for all, since the driver
//! cannot see their locks.

use std::collections::VecDeque;

/// For each slot, the logical time up to which its work has finished.
#[derive(Clone, Default)]
pub(super) struct Clock(Vec<u64>);

impl Clock {
    pub fn covers(&self, work: Stamp) -> bool {
        self.at(work.slot) >= work.time
    }

    fn at(&self, slot: usize) -> u64 {
        self.0.get(slot).copied().unwrap_or(0)
    }

    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (mine, theirs) in self.0.iter_mut().zip(&other.0) {
            *mine = (*mine).max(*theirs);
        }
    }
}

/// One piece of queued work.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    pub slot: usize,
    pub time: u64,
    pub name: &'static str,
}

/// A piece of work and all that it follows, itself included.
#[derive(Clone)]
pub(super) struct Actor {
    pub stamp: Stamp,
    pub clock: Clock,
}

/// A stream's place in the clocks.
#[derive(Default)]
struct Slot {
    taken: bool,
    last: u64,
    /// The times of the kernels that the host has not seen finish.
    kernels: VecDeque<u64>,
}

/// What is new to the host when it sees some work finish.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum News {
    #[default]
    Nothing,
    OtherWork,
    Kernel,
}

#[derive(Default)]
pub(super) struct Order {
    /// What the host has seen finish, and what has really started.
    pub host: Clock,
    pub ran: Clock,
    slots: Vec<Slot>,
}

impl Order {
    /// A slot is used again once the host has seen all its work finish, so clocks stay short.
    pub fn take_slot(&mut self) -> usize {
        let is_spare = |(n, slot): (usize, &Slot)| !slot.taken && self.host.at(n) >= slot.last;
        let spare = self.slots.iter().enumerate().position(is_spare).unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() - 1
        });
        self.slots[spare].taken = true;
        spare
    }

    pub fn return_slot(&mut self, slot: usize) {
        self.slots[slot].taken = false;
    }

    /// Moves a stream's clock on to new work.
    pub fn queue(&mut self, clock: &mut Clock, stamp: Stamp, is_kernel: bool) {
        clock.join(&self.host);
        clock.0.resize(self.slots.len(), 0);
        clock.0[stamp.slot] = stamp.time;
        let slot = &mut self.slots[stamp.slot];
        slot.last = stamp.time;
        slot.kernels.extend(is_kernel.then_some(stamp.time));
    }

    /// What the host would learn from seeing this work finish.
    pub fn news(&self, finished: &Clock) -> News {
        let slots = self.slots.iter().zip(&finished.0).enumerate();
        let news = slots.map(|(n, (slot, &time))| match slot.kernels.front() {
            Some(kernel) if *kernel <= time => News::Kernel,
            _ if time > self.host.at(n) => News::OtherWork,
            _ => News::Nothing,
        });
        news.max().unwrap_or_default()
    }

    pub fn learn(&mut self, finished: &Clock) {
        for (slot, &time) in self.slots.iter_mut().zip(&finished.0) {
            let seen = slot.kernels.partition_point(|kernel| *kernel <= time);
            slot.kernels.drain(..seen);
        }
        self.host.join(finished);
    }
}

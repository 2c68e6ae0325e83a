//! One direction of a card's link. Its copies run one after another, and share a two-way limit
//! with the other direction's.

use std::collections::VecDeque;

/// How many of a lane's stretches the other lane can still find itself overlapping.
const REMEMBERED: usize = 1024;

/// A time in which a lane moved this many bytes a second.
#[derive(Clone, Copy)]
struct Stretch {
    start: f64,
    end: f64,
    rate: f64,
}

#[derive(Clone, Default)]
pub(super) struct Lane {
    /// When its last copy ends.
    pub free: f64,
    stretches: VecDeque<Stretch>,
}

impl Lane {
    /// Whether one of the copies so far is under way at this time.
    pub fn is_busy(&self, time: f64) -> bool {
        let over = self.stretches.partition_point(|stretch| stretch.end <= time);
        self.stretches.get(over).is_some_and(|stretch| stretch.start <= time)
    }

    /// Moves bytes from `start` on, at `rate` or at what the other lane leaves of `both_ways`.
    /// Returns when they have arrived.
    pub fn carry(
        &mut self,
        start: f64,
        bytes: f64,
        rate: f64,
        other: &Lane,
        both_ways: f64,
    ) -> f64 {
        self.free = start.max(self.free);
        let mut left = bytes;
        let over = other.stretches.partition_point(|stretch| stretch.end <= self.free);
        for stretch in other.stretches.range(over..) {
            left = self.run(left, rate, stretch.start);
            left = self.run(left, (both_ways - stretch.rate).clamp(0.0, rate), stretch.end);
            if left == 0.0 {
                break;
            }
        }
        self.run(left, rate, f64::INFINITY);
        self.free
    }

    /// Moves bytes at a steady rate until they are gone or the time is up. Returns those left.
    fn run(&mut self, bytes: f64, rate: f64, until: f64) -> f64 {
        let start = self.free;
        if bytes == 0.0 || until <= start {
            return bytes;
        }
        let done = start + bytes / rate;
        self.free = done.min(until);
        match self.stretches.back_mut() {
            Some(last) if (last.end, last.rate) == (start, rate) => last.end = self.free,
            _ => self.stretches.push_back(Stretch { start, end: self.free, rate }),
        }
        if self.stretches.len() > REMEMBERED {
            self.stretches.pop_front();
        }
        if done <= until { 0.0 } else { (bytes - (until - start) * rate).max(0.0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_slows_only_while_the_other_lane_is_busy() {
        let (mut inward, mut outward) = (Lane::default(), Lane::default());
        assert_eq!(outward.carry(1.0, 20.0, 10.0, &inward, 15.0), 3.0);
        // 10 bytes alone, 10 beside the other copy, and 10 alone again.
        assert_eq!(inward.carry(0.0, 30.0, 10.0, &outward, 15.0), 4.0);
        assert_eq!(inward.carry(0.0, 10.0, 10.0, &outward, 15.0), 5.0);
    }

    #[test]
    fn two_busy_lanes_keep_to_the_two_way_limit() {
        let (mut inward, mut outward) = (Lane::default(), Lane::default());
        for _ in 0..1000 {
            outward.carry(0.0, 55.0, 55.0, &inward, 99.0);
            inward.carry(0.0, 55.0, 55.0, &outward, 99.0);
        }
        let rate = 110_000.0 / inward.free.max(outward.free);
        assert!((94.0..=99.5).contains(&rate), "{rate}");
    }
}

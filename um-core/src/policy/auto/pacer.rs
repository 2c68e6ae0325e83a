//! Picks the pages of a cycle that stream, at even distances.
//!
//! It measures the share of the last lap's visits that needed a load, and picks that share of
//! this lap's visits as Bresenham's algorithm picks the steps of a line. It leans to pages that
//! stream already, so an even set stays as it is.

#[derive(Default)]
pub(super) struct Pacer {
    /// When this lap began, and the longest gap seen in it.
    start: u32,
    length: u32,
    this: Lap,
    last: Lap,
    /// Picks owed, in units of one over `last.visits`.
    credit: i64,
}

#[derive(Clone, Copy, Default)]
struct Lap {
    visits: u32,
    loads: u32,
}

impl Pacer {
    /// Counts a request that ended a long gap, and whether the page had left meanwhile.
    pub fn arrive(&mut self, now: u32, gap: u32, loaded: bool) {
        self.length = self.length.max(gap);
        if self.this.visits == 0 {
            self.start = now;
        } else if now.wrapping_sub(self.start) >= self.length {
            self.credit = self.credit * i64::from(self.this.visits) / self.unit();
            self.last = std::mem::take(&mut self.this);
            (self.start, self.length) = (now, gap);
        }
        self.this.visits += 1;
        self.this.loads += u32::from(loaded);
    }

    /// Whether a page that begins a long gap should leave for it.
    pub fn pick(&mut self, streams_already: bool) -> bool {
        if self.last.loads == 0 {
            return streams_already;
        }
        let unit = self.unit();
        self.credit += i64::from(self.last.loads);
        let picked = self.credit >= if streams_already { unit / 2 } else { unit };
        if picked {
            self.credit -= unit;
        }
        picked
    }

    fn unit(&self) -> i64 {
        i64::from(self.last.visits.max(1))
    }
}

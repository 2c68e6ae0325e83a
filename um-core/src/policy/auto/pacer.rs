//! Picks the pages of a cycle that stream, at even distances.
//!
//! It measures how many loads the last lap needed, and picks as many in this lap, as Bresenham's
//! algorithm picks the steps of a line. It keeps the pages that stream already until it is some three
//! picks off that line, so a fairly even set stays as it is and its pages can keep their mappings.

#[derive(Default)]
pub(super) struct Pacer {
    /// When this lap began, and the longest gap seen lately.
    start: u32,
    length: u32,
    this: Lap,
    last: Lap,
    /// New pages, and evictions of such pages: what a first pass says about the second.
    first: Lap,
    /// Picks owed, in units of one over `last.chances`.
    credit: i64,
    last_gap: u32,
}

#[derive(Clone, Copy, Default)]
struct Lap {
    chances: u32,
    loads: u32,
}

impl Pacer {
    pub fn new_page(&mut self) {
        self.first.chances = self.first.chances.saturating_add(1);
    }

    pub fn new_page_left(&mut self) {
        self.first.loads = self.first.loads.saturating_add(1);
    }

    /// Counts a request that ended a long gap, and whether the page had left meanwhile.
    pub fn arrive(&mut self, now: u32, gap: u32, loaded: bool) {
        let first_pass_ended = self.first.chances > self.this.chances.max(gap / 64);
        if first_pass_ended || now.wrapping_sub(self.start) >= self.length.max(gap) {
            let before = self.unit();
            self.last = if first_pass_ended { self.first } else { self.this };
            self.credit = self.credit.min(before) * self.unit() / before;
            (self.this, self.first) = Default::default();
            (self.start, self.length) = (now, self.length / 4 * 3);
        }
        self.length = self.length.max(gap);
        self.this.loads += u32::from(loaded);
    }

    /// Whether a page that begins a long gap should leave for it.
    pub fn pick(&mut self, gap: u32, streams_already: bool) -> bool {
        // A stretch that is swept again within the lap (tied weights) would cost a load and free a
        // frame only briefly. Gaps that change steadily are the turn of a back-and-forth sweep,
        // where any page is as good as another.
        if std::mem::replace(&mut self.last_gap, gap) == gap && gap < self.length / 2 {
            return false;
        }
        self.this.chances = self.this.chances.saturating_add(1);
        if self.last.loads == 0 {
            return streams_already;
        }
        let unit = self.unit();
        self.credit += unit.min(self.last.loads.into());
        let picked = self.credit >= if streams_already { -5 * unit / 2 } else { 3 * unit };
        if picked {
            self.credit -= unit;
        }
        picked
    }

    fn unit(&self) -> i64 {
        self.last.chances.clamp(1, 1 << 30).into()
    }
}

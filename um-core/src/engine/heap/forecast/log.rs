//! The recent launches, the blocks that each used, and what became of each page afterwards.

use std::collections::VecDeque;

/// How much is remembered. A program with a longer period is treated as having none.
const LAUNCHES: usize = 1 << 18;
const USES: usize = 1 << 20;
const GAPS: usize = 1 << 22;

/// The last `N` items of a sequence, by their number in it.
struct Window<T, const N: usize> {
    items: VecDeque<T>,
    first: u64,
}

impl<T, const N: usize> Default for Window<T, N> {
    fn default() -> Self {
        Self { items: VecDeque::new(), first: 1 }
    }
}

impl<T, const N: usize> Window<T, N> {
    /// The number of the next item. None has the number 0.
    fn end(&self) -> u64 {
        self.first + self.items.len() as u64
    }

    fn push(&mut self, item: T) {
        if self.items.len() == N {
            self.items.pop_front();
            self.first += 1;
        }
        self.items.push_back(item);
    }

    fn get(&self, number: u64) -> Option<&T> {
        self.items.get(number.checked_sub(self.first)? as usize)
    }

    fn get_mut(&mut self, number: u64) -> Option<&mut T> {
        self.items.get_mut(number.checked_sub(self.first)? as usize)
    }
}

/// What a live block remembers.
pub(in crate::engine::heap) struct History {
    /// A number that no other block has had.
    pub block: u64,
    /// The last launch before its allocation.
    born: u64,
    /// The launch that used it last, and the number of that use; or 0.
    used: u64,
    last_use: u64,
}

impl History {
    pub(super) fn new(block: u64, born: u64) -> Self {
        Self { block, born, used: 0, last_use: 0 }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Launch {
    pub key: u64,
    first_use: u64,
    pub uses: u32,
}

/// One argument of a launch.
pub(super) struct Use {
    pub block: u64,
    pub start: u64,
    first_gap: u64,
    pub pages: u32,
    /// Launches since the block's allocation.
    pub age: u32,
    /// Launches since the block's last use, or 0 if it had none.
    pub idle: u32,
    /// How many uses back that one is.
    earlier: u32,
}

impl Use {
    /// Whether it has the same place in the same pages.
    pub fn lies_like(&self, other: &Self) -> bool {
        (self.start, self.pages) == (other.start, other.pages)
    }
}

/// Whether a page should keep its frame while it holds the data of a use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::engine::heap) enum Fate {
    /// It has been neither used nor freed since.
    #[default]
    Open,
    Stays,
    Leaves,
    /// An earlier argument of the launch has the page too, and its gap has the verdict.
    Repeated,
}

/// The time from a use of a page to the next.
#[derive(Clone, Copy, Default)]
pub(super) struct Gap {
    /// In launches, or 0 while it is open.
    length: u32,
    pub fate: Fate,
    pub freed_first: bool,
    pub refilled_soon: bool,
}

impl Gap {
    pub fn length(&self) -> Option<u64> {
        (self.length > 0).then_some(self.length.into())
    }

    /// The page has become empty. `kept` is the verdict until now.
    pub fn free(&mut self, kept: bool) {
        self.freed_first = true;
        self.fate = if kept { Fate::Stays } else { Fate::Leaves };
    }

    /// The page is used again. `kept` is the verdict since it became empty, or else on all of it.
    pub fn close(&mut self, length: u64, kept: bool) {
        self.length = saturated(length);
        match self.freed_first {
            true => self.refilled_soon = kept,
            false => self.fate = if kept { Fate::Stays } else { Fate::Leaves },
        }
    }
}

fn saturated(number: u64) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

#[derive(Default)]
pub(super) struct Log {
    launches: Window<Launch, LAUNCHES>,
    uses: Window<Use, USES>,
    gaps: Window<Gap, GAPS>,
    first_gap_of_launch: u64,
}

impl Log {
    pub fn now(&self) -> u64 {
        self.launches.end() - 1
    }

    pub fn push_launch(&mut self, key: u64) {
        self.launches.push(Launch { key, first_use: self.uses.end(), uses: 0 });
        self.first_gap_of_launch = self.gaps.end();
    }

    pub fn push_use(&mut self, history: &mut History, start: u64, pages: usize) {
        let (now, number) = (self.now(), self.uses.end());
        let since = |then: u64, now: u64| if then == 0 { 0 } else { saturated(now - then) };
        self.uses.push(Use {
            block: history.block,
            start,
            first_gap: self.gaps.end(),
            pages: saturated(pages as u64),
            age: saturated(now - history.born),
            idle: since(history.used, now),
            earlier: since(history.last_use, number),
        });
        if history.used != now {
            (history.used, history.last_use) = (now, number);
        }
        (0..pages).for_each(|_| self.gaps.push(Gap::default()));
        if let Some(launch) = self.launches.get_mut(now) {
            launch.uses += 1;
        }
    }

    /// The number of the gap that the present launch's first page opens. The others follow.
    pub fn first_gap_of_launch(&self) -> u64 {
        self.first_gap_of_launch
    }

    /// A launch, if it and its uses are still remembered.
    pub fn launch(&self, number: u64) -> Option<Launch> {
        self.launches.get(number).copied().filter(|launch| launch.first_use >= self.uses.first)
    }

    pub fn uses(&self, launch: u64) -> impl Iterator<Item = &Use> {
        let numbers = self.launch(launch).map_or(0..0, |launch| {
            let first = (launch.first_use - self.uses.first) as usize;
            first..first + launch.uses as usize
        });
        self.uses.items.range(numbers)
    }

    /// How many launches ago the block of one of the present uses was used, latest first.
    pub fn earlier_uses(&self, position: usize) -> impl Iterator<Item = u64> {
        let mut number = self.launch(self.now()).map_or(0, |now| now.first_use + position as u64);
        let mut distance = 0;
        std::iter::from_fn(move || {
            let later = self.uses.get(number).filter(|later| later.idle > 0)?;
            number -= u64::from(later.earlier);
            distance += u64::from(later.idle);
            Some(distance)
        })
    }

    pub fn edit_gap(&mut self, number: u64, change: impl FnOnce(&mut Gap)) {
        self.gaps.get_mut(number).map(change);
    }

    /// The gap of a past use that stands for a page of a present one.
    pub fn gap_like(&self, past: &Use, present: &Use, page: usize) -> Option<Gap> {
        let (mut page, pages) = (page as u64, u64::from(past.pages));
        if !past.lies_like(present) {
            // The first and last pages had other neighbours, which are not here now.
            let edge = u64::from(pages > 2);
            page = edge + page * (pages - 2 * edge) / u64::from(present.pages);
        }
        self.gaps.get(past.first_gap + page).copied().filter(|gap| gap.fate != Fate::Repeated)
    }
}

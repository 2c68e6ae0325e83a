//! The order in which pages give up their host page.
//!
//! A change to a page only marks it as unsorted. It is ranked again when room is short, so far from
//! the limit this costs next to nothing.

use std::collections::BTreeSet;

use crate::engine::table::grown;
use crate::policy::Page;

/// What it takes to give up a host page, cheapest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    /// It holds nothing but zeros and outdated bytes.
    Stale,
    /// Its bytes are also on a device, or on disk and not likely to be needed soon.
    CleanCold,
    CleanWarm,
    /// It was read from disk ahead of its use.
    Ahead,
    /// It must be written to disk first.
    DirtyCold,
    DirtyWarm,
    /// It has no disk, or could not be written.
    Kept,
}

impl Rank {
    pub const CLEAN: [Self; 3] = [Self::Stale, Self::CleanCold, Self::CleanWarm];
    pub const DROPPABLE: [Self; 4] = [Self::Stale, Self::CleanCold, Self::CleanWarm, Self::Ahead];
    pub const DIRTY: [Self; 2] = [Self::DirtyCold, Self::DirtyWarm];
}

#[derive(Clone, Copy, Default)]
pub(super) struct Standing {
    /// `None` while it is unsorted or in use, or has no host page.
    rank: Option<Rank>,
    unsorted: bool,
    /// Whether it goes before the pages that have been found on the host when they were needed.
    pub cold: bool,
    /// Whether it has been read from disk, and not used since.
    pub ahead: bool,
    /// The clock when its host page was last needed.
    touched_at: u64,
    /// The clock when a device or the host last asked for its bytes.
    asked_at: u64,
}

#[derive(Default)]
pub(super) struct Ranks {
    standings: Vec<Standing>,
    unsorted: Vec<Page>,
    /// For each rank, the page touched longest ago first.
    lists: [BTreeSet<(u64, Page)>; Rank::Kept as usize + 1],
    has_sorted: bool,
    clock: u64,
    input_began_at: u64,
}

impl Ranks {
    pub fn get(&self, page: Page) -> Standing {
        self.standings.get(page.index()).copied().unwrap_or_default()
    }

    pub fn edit(&mut self, page: Page) -> &mut Standing {
        self.unsort(page);
        &mut self.standings[page.index()]
    }

    /// Lets go of the pages that the last input touched.
    pub fn begin_input(&mut self) {
        self.input_began_at = self.clock;
    }

    /// Notes that the page's rank may have changed.
    pub fn unsort(&mut self, page: Page) {
        let standing = grown(&mut self.standings, page);
        if let Some(rank) = standing.rank.take() {
            self.lists[rank as usize].remove(&(standing.touched_at, page));
        }
        if !std::mem::replace(&mut standing.unsorted, true) {
            self.unsorted.push(page);
        }
    }

    /// Notes that the present input needs the host page, which therefore stays.
    pub fn touch(&mut self, page: Page) {
        self.clock += 1;
        self.edit(page).touched_at = self.clock;
    }

    /// Notes a request for the bytes of a host page. One that had to come from disk turns warm only
    /// if it is asked for more often than some warm page, so a long cycle keeps a fixed part here.
    pub fn ask(&mut self, page: Page, has_room: bool) {
        let firsts =
            [Rank::CleanWarm, Rank::DirtyWarm].map(|rank| self.lists[rank as usize].first());
        let oldest_warm = firsts.into_iter().flatten().map(|(touched_at, _)| *touched_at).min();
        let now = self.clock + 1;
        let standing = self.edit(page);
        standing.cold = std::mem::take(&mut standing.ahead)
            && !has_room
            && oldest_warm.is_some_and(|oldest| standing.asked_at < oldest);
        standing.asked_at = now;
        self.touch(page);
    }

    pub fn forget(&mut self, page: Page) {
        *self.edit(page) = Standing { unsorted: true, ..Standing::default() };
    }

    pub fn next_unsorted(&mut self) -> Option<Page> {
        self.has_sorted = true;
        self.unsorted.pop().inspect(|page| self.standings[page.index()].unsorted = false)
    }

    /// Ranks a page that [`next_unsorted`](Self::next_unsorted) gave.
    pub fn insert(&mut self, page: Page, rank: Rank) {
        let standing = &mut self.standings[page.index()];
        standing.rank = Some(rank);
        self.lists[rank as usize].insert((standing.touched_at, page));
    }

    /// Whether any page has left the unsorted ones, or been found in use.
    pub fn has_sorted(&self) -> bool {
        self.has_sorted
    }

    pub fn count(&self, ranks: &[Rank]) -> usize {
        ranks.iter().map(|rank| self.lists[*rank as usize].len()).sum()
    }

    /// The pages of these ranks that the present input has not touched, in the order to take them.
    pub fn idle(&self, ranks: &[Rank]) -> impl Iterator<Item = (Rank, Page)> {
        ranks.iter().flat_map(move |&rank| {
            let list = self.lists[rank as usize].iter();
            list.take_while(|(at, _)| *at <= self.input_began_at)
                .map(move |(_, page)| (rank, *page))
        })
    }
}

//! Learning from past launches when each page is needed next, and whether it should stay till then.
//!
//! The time from one use of a page to the next is a *gap*. When a gap closes, [`Occupancy`] says
//! whether Belady's policy would have kept the page through it, and the verdict goes in the log
//! beside the use that opened it. [`Alignment`] finds the launch of the last period that the
//! present one repeats, and the present pages take over its verdicts, argument by argument. So
//! there is no planning pause, and addresses and sizes need not repeat. Time is counted in launches.

mod alignment;
mod log;
mod occupancy;

use self::alignment::Alignment;
use self::log::{Gap, Log};
use self::occupancy::Occupancy;
use super::Argument;
use crate::engine::table::grown;
use crate::policy::Page;

pub(super) use self::log::{Fate, History};

/// A page that is empty for at most this many launches should keep its frame.
const SOON: u64 = 16;
/// A page that is this many launches late is no longer expected.
pub(super) const LATE: u64 = 16;
/// How many launches of the coming period are read at each launch.
const SCOUTED: u64 = 4;
/// The date of a page that is not expected.
pub(super) const UNKNOWN: u64 = u64::MAX;

/// What is expected of a page.
#[derive(Clone, Copy)]
pub(super) struct Outlook {
    /// The launch that uses it next.
    pub due: u64,
    pub fate: Fate,
    /// Whether its blocks are all freed before then.
    pub freed_first: bool,
    /// Whether it is then empty so briefly that it should keep its frame.
    pub refilled_soon: bool,
    /// Whether it may be shared with other blocks than its counterpart was.
    pub doubtful: bool,
}

impl Default for Outlook {
    fn default() -> Self {
        Self {
            due: UNKNOWN,
            fate: Fate::Open,
            freed_first: false,
            refilled_soon: false,
            doubtful: false,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Track {
    /// The launch that used it last, or 0.
    used: u64,
    /// Where in the log that use's gap is.
    gap: u64,
    /// The last launch before it became empty, if it has since that use.
    vacated: Option<u64>,
    outlook: Outlook,
    /// What was expected before that use, if it was still to come: another block's use.
    unmet: Option<Outlook>,
}

#[derive(Default)]
pub(super) struct Forecast {
    log: Log,
    alignment: Alignment,
    occupancy: Occupancy,
    tracks: Vec<Track>,
    blocks: u64,
    scout: Scout,
}

/// When the period changes, the launches before the change are read once more.
#[derive(Default)]
struct Scout {
    period: u64,
    /// The last launch that has been read, and the last to read.
    read: u64,
    end: u64,
}

impl Forecast {
    /// The number of the last launch. The first is 1.
    pub fn now(&self) -> u64 {
        self.log.now()
    }

    pub fn period(&self) -> Option<u64> {
        self.alignment.period()
    }

    fn track(&self, page: Page) -> Track {
        self.tracks.get(page.index()).copied().unwrap_or_default()
    }

    pub fn outlook(&self, page: Page) -> Outlook {
        self.track(page).outlook
    }

    pub fn last_use(&self, page: Page) -> u64 {
        self.track(page).used
    }

    pub fn distance(&self, page: Page) -> u64 {
        let Track { used, outlook, .. } = self.track(page);
        self.now().abs_diff(if outlook.due == UNKNOWN { used } else { outlook.due })
    }

    pub fn new_block(&mut self) -> History {
        self.blocks += 1;
        History::new(self.blocks, self.now())
    }

    pub fn begin_launch(&mut self, key: u64) {
        self.log.push_launch(key);
    }

    pub fn add_argument(&mut self, block: &mut History, start: u64, pages: usize) {
        self.log.push_use(block, start, pages);
    }

    /// Closes the gaps of the present launch's pages, opens their next ones, and aligns the launch.
    pub fn learn(&mut self, pages: &[Page], frames: usize) {
        let (now, mut distinct) = (self.now(), 0);
        let mut gap = self.log.first_gap_of_launch();
        // Neighbours mostly share their past, and are judged together.
        let mut rest = pages;
        while let Some(&first) = rest.first() {
            let Track { used, vacated, .. } = self.track(first);
            let alike = |page: &&Page| {
                let track = self.track(**page);
                (track.used, track.vacated) == (used, vacated)
            };
            let (run, later) = rest.split_at(rest.iter().take_while(alike).count());
            rest = later;
            let kept = match vacated {
                _ if used == now || used == 0 => 0,
                Some(since) if now - since > SOON => 0,
                since => self.occupancy.keep(since.unwrap_or(used) + 1, run.len(), frames),
            };
            for (index, &page) in run.iter().enumerate() {
                let track = grown(&mut self.tracks, page);
                if track.used == now {
                    self.log.edit_gap(gap, |gap| gap.fate = Fate::Repeated);
                } else {
                    if used > 0 {
                        let closed = |gap: &mut Gap| gap.close(now - used, index < kept);
                        self.log.edit_gap(track.gap, closed);
                    }
                    let unmet = Some(track.outlook)
                        .filter(|old| (now + 1..UNKNOWN).contains(&old.due) && !old.freed_first);
                    *track = Track { used: now, gap, unmet, ..Track::default() };
                    distinct += 1;
                }
                gap += 1;
            }
        }
        self.occupancy.push(now, distinct);
        self.alignment.follow(&self.log);
    }

    /// Judges a page's gap as far as its data goes: to the end of its last block.
    pub fn note_vacancy(&mut self, page: Page, frames: usize) {
        let now = self.now();
        let track = grown(&mut self.tracks, page);
        if track.used == 0 || track.vacated.is_some() {
            return;
        }
        track.vacated = Some(now);
        let kept = self.occupancy.keep(track.used + 1, 1, frames) == 1;
        self.log.edit_gap(track.gap, |gap| gap.free(kept));
    }

    /// Reads a little further into the coming period. Gives each block that is first used there, by
    /// its number, an address in it and its pages from there, with the launch that will use it.
    ///
    /// That dates the pages whose own last use had no counterpart, or a misleading one.
    pub fn scout(&mut self) -> impl Iterator<Item = (u64, u64, usize, u64)> {
        let (log, now, period) = (&self.log, self.now(), self.period().unwrap_or(0));
        let (then, scout) = (now - period, &mut self.scout);
        if period.abs_diff(scout.period) > LATE {
            (scout.read, scout.end) = (then, now);
        }
        let first = scout.read.max(then);
        // A block that is still alive half a period after its first use is here to stay.
        let last = scout.end.min(first + SCOUTED).min(then + period / 2);
        (scout.read, scout.period) = (first.max(last), period);
        (first + 1..=last).flat_map(move |launch| {
            let is_next = move |idle: u32| idle == 0 || u64::from(idle) >= launch - then;
            let next = log.uses(launch).filter(move |past| is_next(past.idle));
            next.map(move |past| (past.block, past.start, past.pages as usize, launch + period))
        })
    }

    /// Gives a page this date, unless it is expected by about then. Returns whether it did.
    pub fn expect(&mut self, page: Page, due: u64) -> bool {
        let now = self.now();
        let outlook = &mut grown(&mut self.tracks, page).outlook;
        let news = outlook.due > due + LATE || outlook.due + LATE < now;
        if news {
            (outlook.due, outlook.freed_first) = (due, false);
        }
        news
    }

    /// Gives the present launch's pages the outlook that their counterparts had.
    pub fn predict(&mut self, pages: &[Page], arguments: &[Argument], page_bytes: u64) {
        let Some(period) = self.period() else { return };
        let (log, now) = (&self.log, self.now());
        let mut pages = pages.iter();
        for (position, (present, argument)) in log.uses(now).zip(arguments).enumerate() {
            let past = alignment::counterpart(log, now - period, position, present);
            let parts = argument.span.split(page_bytes).zip(pages.by_ref());
            for (index, (part, page)) in parts.enumerate() {
                let Some(past) = past else { continue };
                let Some(gap) = log.gap_like(past, present, index) else { continue };
                let Gap { fate, freed_first, refilled_soon, .. } = gap;
                let due = gap.length().map_or(UNKNOWN, |length| now + length);
                let doubtful = part.len() < page_bytes && !past.lies_like(present);
                let track = &mut self.tracks[page.index()];
                let own = Outlook { due, fate, freed_first, refilled_soon, doubtful };
                let outlook = match track.unmet.filter(|_| doubtful) {
                    Some(other) if other.due < due || freed_first => Outlook { doubtful, ..other },
                    _ => own,
                };
                if track.outlook.fate == Fate::Open || outlook.due < track.outlook.due {
                    track.outlook = outlook;
                }
            }
        }
    }
}

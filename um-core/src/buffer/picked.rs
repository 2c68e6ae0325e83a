//! A list of row numbers, checked and summed up by the pages that it touches.
//!
//! Rows are counted in groups of at most a sixteenth of a page, so that a list of millions takes
//! one pass and no sorting, and becomes few ranges.

use std::num::NonZero;
use std::ops::Range;
use std::thread;

use parking_lot::Mutex;

use crate::backend::Span;
use crate::{Error, ErrorKind, Result, host};

const GROUPS_IN_PAGE: u64 = 16;
/// A thread is worth starting for this many rows to count.
const COUNTED_BY_THREAD: usize = 1 << 17;
const MAX_THREADS: usize = 8;
/// The most that the lists made from a list of rows take: for each row, and for each group.
const BYTES_A_ROW: usize = 64;
const BYTES_A_GROUP: usize = 256;
/// The lists for fewer rows are small.
const UNCHECKED_ROWS: usize = 4096;

/// How a slice is cut into rows.
#[derive(Clone, Copy)]
pub(super) struct Table {
    pub span: Span,
    pub row_bytes: u64,
    pub rows: usize,
    page_bytes: u64,
    /// A group has 2 to this power rows.
    shift: u32,
}

/// A group of rows, and how many times a list names one of them.
#[derive(Clone, Copy)]
pub(super) struct Group {
    pub number: usize,
    pub picks: u64,
}

impl Table {
    /// `span` holds `rows` rows of `row_bytes`, which is above 0.
    pub fn new(span: Span, rows: usize, row_bytes: u64, page_bytes: u64) -> Self {
        let shift = (page_bytes / GROUPS_IN_PAGE / row_bytes).max(1).ilog2();
        Self { span, row_bytes, rows, page_bytes, shift }
    }

    pub fn group_of(&self, row: usize) -> usize {
        row >> self.shift
    }

    pub fn span_of(&self, group: &Group) -> Span {
        let at = |group: usize| {
            self.span.start + (group << self.shift).min(self.rows) as u64 * self.row_bytes
        };
        Span { start: at(group.number), end: at(group.number + 1) }
    }

    /// Fails if one of `rows[part]` is not in the table.
    pub fn check(&self, rows: &[usize], part: Range<usize>) -> Result<()> {
        let Some(at) = part.into_iter().find(|&at| rows[at] >= self.rows) else { return Ok(()) };
        // Other languages' negative numbers arrive wrapped.
        let (row, count) = (rows[at] as isize, self.rows);
        let message = format!("there is no row {row} among {count}; it is index {at} of the list");
        Err(Error::new(ErrorKind::OutOfBounds, message))
    }

    /// Fails if `ulimit` has no room to sort and group this many rows.
    pub fn check_room_for(&self, rows: usize) -> Result<()> {
        if rows < UNCHECKED_ROWS || !host::is_limited() {
            return Ok(());
        }
        let groups = rows.min(self.group_of(self.rows) + 1);
        let bytes = rows * BYTES_A_ROW + groups * BYTES_A_GROUP;
        host::check_room(bytes as u64, "sorting so many rows")
    }

    /// The groups that `rows[part]` touches, in order.
    pub fn groups(&self, rows: &[usize], part: Range<usize>) -> Result<Vec<Group>> {
        let (list, group_count) = (&rows[part.clone()], self.group_of(self.rows) + 1);
        self.check_room_for(list.len())?;
        if list.len() < group_count / 4 {
            self.check(rows, part)?;
            let mut numbers = Vec::from_iter(list.iter().map(|&row| self.group_of(row)));
            numbers.sort_unstable();
            let group = |same: &[usize]| Group { number: same[0], picks: same.len() as u64 };
            return Ok(numbers.chunk_by(usize::eq).map(group).collect());
        }
        let tallies = in_parallel(list.chunks(share(list.len(), COUNTED_BY_THREAD)), |list| {
            let mut tally = vec![0u64; group_count];
            for &row in list {
                if row >= self.rows {
                    return None;
                }
                tally[self.group_of(row)] += 1;
            }
            Some(tally)
        });
        if tallies.contains(&None) {
            self.check(rows, part)?;
        }
        let picks = |number: usize| tallies.iter().flatten().map(|tally| tally[number]).sum();
        let groups = (0..group_count).map(|number| Group { number, picks: picks(number) });
        Ok(groups.filter(|group| group.picks > 0).collect())
    }

    /// An address in each page that the groups touch, and the bytes that they ask of it.
    pub fn asked(&self, groups: &[Group]) -> Vec<(u64, u64)> {
        let mut asked = Vec::<(u64, u64)>::new();
        for group in groups {
            let span = self.span_of(group);
            let rows = span.len() / self.row_bytes;
            for part in span.split(self.page_bytes) {
                let bytes = part.len().saturating_mul(group.picks).div_ceil(rows);
                match asked.last_mut() {
                    Some((last, sum)) if *last ^ part.start < self.page_bytes => {
                        *sum = sum.saturating_add(bytes);
                    }
                    _ => asked.push((part.start, bytes)),
                }
            }
        }
        asked
    }

    /// The fewest ranges that hold the groups, or all that the table has of their pages.
    pub fn spans(&self, groups: &[Group], whole_pages: bool) -> Vec<Span> {
        let grain = if whole_pages { self.page_bytes } else { 1 };
        let mut spans = Vec::<Span>::new();
        for Span { start, end } in groups.iter().map(|group| self.span_of(group)) {
            let span = Span { start: start & !(grain - 1), end: end.next_multiple_of(grain) };
            let span = span.clip(self.span);
            match spans.last_mut() {
                Some(last) if span.start <= last.end => last.end = span.end,
                _ => spans.push(span),
            }
        }
        spans
    }
}

/// How many of `len` items each thread should take, if it takes at least `least`.
pub(super) fn share(len: usize, least: usize) -> usize {
    if len < 2 * least {
        return len.max(1);
    }
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    len.div_ceil(cores.min(MAX_THREADS).min(len / least))
}

/// Does the jobs on a thread each, this one included, or on as many as the system will start. The
/// results come in any order.
pub(super) fn in_parallel<J, R: Send>(
    jobs: impl ExactSizeIterator<Item = J> + Send,
    work: impl Fn(J) -> R + Sync,
) -> Vec<R> {
    let (count, jobs, results) = (jobs.len(), Mutex::new(jobs), Mutex::new(Vec::new()));
    let worker = || {
        for result in std::iter::from_fn(|| jobs.lock().next()).map(&work) {
            results.lock().push(result);
        }
    };
    thread::scope(|scope| {
        (1..count).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, worker)));
        worker();
    });
    results.into_inner()
}

//! The free room on one side's shelves.
//!
//! A packed page takes a *cell* of a few pieces, so shelves need not be adjacent and holes of any
//! size are of use. Neighbouring pages come to about the same size, so a cell is kept whole for the next
//! page, and a stream of them does not break the room into ever smaller holes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use smallvec::SmallVec;

use crate::backend::Span;

/// A packed page has two cells at most, and the kernels take twice this many pieces.
const MOST_PIECES: usize = um_pack::kernels::MAX_PIECES / 2;

/// How many free cells are kept whole.
const WHOLE_CELLS: usize = 64;

pub(super) type Cell = SmallVec<[Span; MOST_PIECES]>;

pub(super) fn bytes_in(cell: &Cell) -> u64 {
    cell.iter().map(|piece| piece.len()).sum()
}

pub(super) struct Shelves {
    page_bytes: u64,
    pub count: usize,
    pub free: u64,
    /// The end of each hole, by its start. None spans two shelves.
    holes: BTreeMap<u64, u64>,
    /// Their lengths and starts.
    by_length: BTreeSet<(u64, u64)>,
    /// Free cells that are not among the holes, the oldest first.
    whole: VecDeque<Cell>,
}

impl Shelves {
    pub fn new(page_bytes: u64) -> Self {
        Self {
            page_bytes,
            count: 0,
            free: 0,
            holes: BTreeMap::new(),
            by_length: BTreeSet::new(),
            whole: VecDeque::new(),
        }
    }

    pub fn add(&mut self, shelf: Span) {
        self.count += 1;
        self.open(shelf);
    }

    /// Takes away a shelf that holds nothing.
    pub fn remove_empty(&mut self) -> Option<Span> {
        self.break_cells(0);
        let &(_, start) = self.by_length.last().filter(|(length, _)| *length == self.page_bytes)?;
        self.count -= 1;
        Some(self.close(start))
    }

    /// Finds a cell of this size, or a little more.
    pub fn take(&mut self, bytes: u64) -> Option<Cell> {
        let fits = |cell: &Cell| (bytes..=bytes + self.page_bytes / 64).contains(&bytes_in(cell));
        if let Some(index) = self.whole.iter().position(fits) {
            return self.whole.remove(index).inspect(|cell| self.free -= bytes_in(cell));
        }
        if self.free < bytes {
            return None;
        }
        self.carve(bytes).or_else(|| {
            self.break_cells(0);
            self.carve(bytes)
        })
    }

    /// Gives back a cell, which may be empty.
    pub fn recycle(&mut self, cell: Cell) {
        self.free += bytes_in(&cell);
        self.whole.extend(Some(cell).filter(|cell| !cell.is_empty()));
        self.break_cells(WHOLE_CELLS);
    }

    /// Undoes a [`take`](Self::take).
    pub fn put_back(&mut self, cell: Cell) {
        self.free += bytes_in(&cell);
        self.whole.push_front(cell);
    }

    /// Makes holes of all but the last `kept` free cells.
    fn break_cells(&mut self, kept: usize) {
        while self.whole.len() > kept
            && let Some(cell) = self.whole.pop_front()
        {
            self.free -= bytes_in(&cell);
            self.give_back(cell);
        }
    }

    /// It begins a new shelf only to finish what the largest holes cannot hold.
    fn carve(&mut self, bytes: u64) -> Option<Cell> {
        let (mut cell, mut left) = (Cell::new(), bytes);
        while left > 0 {
            let fitting = self.by_length.range((left, 0)..).next().copied();
            let smaller = self.by_length.range(..(left, 0)).next_back().copied();
            let smaller = smaller.filter(|_| cell.len() + 1 < MOST_PIECES);
            let begun = fitting.filter(|(length, _)| *length < self.page_bytes);
            let Some((length, start)) = begun.or(smaller).or(fitting) else {
                self.give_back(cell);
                return None;
            };
            let piece = Span { start, end: start + length.min(left) };
            let hole = self.close(start);
            self.open(Span { start: piece.end, ..hole });
            left -= piece.len();
            cell.push(piece);
        }
        Some(cell)
    }

    pub fn give_back(&mut self, pieces: impl IntoIterator<Item = Span>) {
        for mut piece in pieces {
            let inside = |address: u64| !address.is_multiple_of(self.page_bytes);
            let (joins_before, joins_after) = (inside(piece.start), inside(piece.end));
            let before = self.holes.range(..piece.start).next_back();
            if let Some((&start, _)) =
                before.filter(|(_, end)| joins_before && **end == piece.start)
            {
                piece.start = self.close(start).start;
            }
            if joins_after && self.holes.contains_key(&piece.end) {
                piece.end = self.close(piece.end).end;
            }
            self.open(piece);
        }
    }

    /// Gives back all but the first `bytes` of a cell.
    pub fn truncate(&mut self, cell: &mut Cell, mut bytes: u64) {
        cell.retain(|piece| {
            let end = piece.start + bytes.min(piece.len());
            bytes -= end - piece.start;
            self.give_back((end < piece.end).then_some(Span { start: end, ..*piece }));
            piece.end = end;
            !piece.is_empty()
        });
    }

    /// The shelf with the largest hole.
    pub fn emptiest(&mut self) -> Option<Span> {
        self.break_cells(0);
        let start = self.by_length.last()?.1 & !(self.page_bytes - 1);
        Some(Span { start, end: start + self.page_bytes })
    }

    /// Takes all the free room of one shelf.
    pub fn take_holes(&mut self, shelf: Span) -> Vec<Span> {
        let starts: Vec<u64> =
            self.holes.range(shelf.start..shelf.end).map(|hole| *hole.0).collect();
        starts.into_iter().map(|start| self.close(start)).collect()
    }

    fn open(&mut self, hole: Span) {
        if !hole.is_empty() {
            self.free += hole.len();
            self.holes.insert(hole.start, hole.end);
            self.by_length.insert((hole.len(), hole.start));
        }
    }

    fn close(&mut self, start: u64) -> Span {
        let hole = Span { start, end: self.holes.remove(&start).expect("a hole starts here") };
        self.free -= hole.len();
        self.by_length.remove(&(hole.len(), start));
        hole
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_shelves(count: u64) -> Shelves {
        let mut shelves = Shelves::new(256);
        (0..count).for_each(|n| shelves.add(Span { start: 256 * n, end: 256 * n + 256 }));
        shelves
    }

    #[test]
    fn equal_cells_fill_the_shelves_with_nothing_left_over() {
        let mut shelves = with_shelves(181);
        let cells: Vec<Cell> = std::iter::from_fn(|| shelves.take(181)).collect();
        assert_eq!((cells.len(), shelves.free), (256, 0));
        assert!(cells.iter().all(|cell| cell.len() <= 2));
    }

    #[test]
    fn cells_never_overlap_and_all_room_comes_back() {
        let (mut shelves, mut cells, mut state) = (with_shelves(8), Vec::<Cell>::new(), 1u64);
        for _ in 0..if cfg!(miri) { 50 } else { 2000 } {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let (bytes, other) = (1 + (state >> 33) % 256, (state >> 45) as usize);
            if let Some(mut cell) = shelves.take(bytes) {
                let bytes = bytes_in(&cell).max(bytes);
                shelves.truncate(&mut cell, other as u64 % 400);
                assert_eq!(bytes_in(&cell), bytes.min(other as u64 % 400));
                cells.push(cell);
            } else {
                shelves.recycle(cells.swap_remove(other % cells.len()));
            }
            let mut pieces = cells.concat();
            pieces.sort_unstable();
            assert!(pieces.windows(2).all(|pair| pair[0].end <= pair[1].start));
            assert!(pieces.iter().all(|piece| piece.split(256).count() == 1));
            assert_eq!(cells.iter().map(bytes_in).sum::<u64>() + shelves.free, 8 * 256);
        }
        shelves.give_back(cells.concat());
        assert_eq!(std::iter::from_fn(|| shelves.remove_empty()).count(), 8);
    }
}

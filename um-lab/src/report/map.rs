//! The page-by-time map: counts requests, misses and evictions on a grid, and draws it.

use std::fmt::{self, Write};

use super::figure::{Escaped, compact};

const COLUMNS: u64 = 230;
const ROWS: usize = 90;
/// The plot's size in the picture's units.
const WIDTH: f64 = 460.0;
const HEIGHT: f64 = 180.0;

#[derive(Clone, Copy, Default)]
struct Cell {
    requests: u64,
    misses: u64,
    evictions: u64,
}

/// Rows are equal shares of the pages in address order, and columns of the requests.
pub(crate) struct PageMap {
    /// The first page id of each row.
    rows: Vec<u64>,
    columns: usize,
    cells: Vec<Cell>,
    pages: u64,
    requests: u64,
    seen: u64,
}

impl PageMap {
    /// `ids` are the trace's distinct pages, in ascending order.
    pub fn new(ids: &[u64], requests: u64) -> Self {
        let count = ids.len().min(ROWS);
        let rows: Vec<u64> = (0..count).map(|row| ids[row * ids.len() / count]).collect();
        let columns = requests.clamp(1, COLUMNS) as usize;
        let cells = vec![Cell::default(); columns * count.max(1)];
        Self { rows, columns, cells, pages: ids.len() as u64, requests: requests.max(1), seen: 0 }
    }

    fn cell(&mut self, id: u64) -> &mut Cell {
        let row = self.rows.partition_point(|first| *first <= id).saturating_sub(1);
        let column = (self.seen * self.columns as u64 / self.requests) as usize;
        &mut self.cells[row * self.columns + column.min(self.columns - 1)]
    }

    pub fn request(&mut self, id: u64, missed: bool) {
        let cell = self.cell(id);
        cell.requests += 1;
        cell.misses += u64::from(missed);
        self.seen += 1;
    }

    pub fn evict(&mut self, id: u64) {
        self.cell(id).evictions += 1;
    }

    /// The most evictions in any cell.
    pub(super) fn peak(&self) -> u64 {
        self.cells.iter().map(|cell| cell.evictions).max().unwrap_or(0)
    }

    /// Shades each cell by the share of its requests that missed.
    pub(super) fn draw_requests(&self, out: &mut String, title: &str) -> fmt::Result {
        self.draw(out, title, "m", |cell| {
            (cell.requests > 0).then(|| (4 * cell.misses).div_ceil(cell.requests))
        })
    }

    /// Shades each cell by its evictions, darkest at `peak`.
    pub(super) fn draw_evictions(&self, out: &mut String, title: &str, peak: u64) -> fmt::Result {
        self.draw(out, title, "e", |cell| {
            (cell.evictions > 0).then(|| (4 * cell.evictions).div_ceil(peak))
        })
    }

    /// Draws one path for each shade from 0 to 4, with a stroke for each run of cells.
    fn draw(
        &self,
        out: &mut String,
        title: &str,
        class: &str,
        shade: impl Fn(&Cell) -> Option<u64>,
    ) -> fmt::Result {
        let rows = self.cells.len() / self.columns;
        let mut paths: [String; 5] = Default::default();
        for (row, cells) in self.cells.chunks(self.columns).enumerate() {
            let mut x = 0;
            for run in cells.chunk_by(|a, b| shade(a) == shade(b)) {
                if let Some(shade) = shade(&run[0]) {
                    write!(
                        paths[shade.min(4) as usize],
                        "M{x} {}.5h{}",
                        rows - 1 - row,
                        run.len()
                    )?;
                }
                x += run.len();
            }
        }
        let title = Escaped(title);
        write!(
            out,
            "<figure><figcaption>{title}</figcaption>\
             <svg viewBox='0 0 530 214' role='img' aria-label='{title}'>\
             <rect class='plot' x='58' y='6' width='{WIDTH}' height='{HEIGHT}'/>\
             <g class='cells' transform='translate(58 6) scale({:.4} {:.4})'>",
            WIDTH / self.columns as f64,
            HEIGHT / rows as f64
        )?;
        for (shade, path) in paths.iter().enumerate().filter(|(_, path)| !path.is_empty()) {
            write!(out, "<path class='{class}{shade}' d='{path}'/>")?;
        }
        write!(
            out,
            "</g><text class='end' x='52' y='15'>{}</text><text class='end' x='52' y='186'>1</text>\
             <text class='end' x='52' y='100'>pages</text><text x='58' y='204'>1</text>\
             <text class='mid' x='288' y='204'>requests, in order</text>\
             <text class='end' x='518' y='204'>{}</text></svg></figure>",
            compact(self.pages as f64),
            compact(self.requests as f64)
        )
    }
}

//! Exact nearest neighbours. A pass answers one batch of queries.

use std::ops::Range;

use um::Result;

use super::{Job, Table};
use crate::device::{Device, Scratch};
use crate::kernel::{Distances, Neighbor, Select};

/// The size of each piece of scratch memory, unless one query needs more.
const SCRATCH_BYTES: usize = 16 << 20;

/// With this many queries a pass computes for far longer than it copies, so more would gain nothing.
const MAX_BATCH: usize = 1024;

pub struct Knn {
    device: Device,
    table: Table,
    k: usize,
    batch: usize,
    query_count: usize,
    queries: Scratch<f64>,
    distances: Scratch<f64>,
    nearest: Scratch<Neighbor>,
}

impl Knn {
    /// For `queries` queries in all, and `k` neighbours of each. Both are above 0.
    pub fn new(device: &Device, table: Table, queries: usize, k: usize) -> Result<Self> {
        let per_query = (8 * table.columns()).max(size_of::<Neighbor>() * k);
        let batch = (SCRATCH_BYTES / per_query).clamp(1, MAX_BATCH.min(queries));
        Ok(Self {
            queries: Scratch::new(device, batch * table.columns())?,
            distances: Scratch::new(device, SCRATCH_BYTES / 8)?,
            nearest: Scratch::new(device, batch * k)?,
            device: device.clone(),
            table,
            k,
            batch,
            query_count: 0,
        })
    }

    /// The most queries that one pass answers.
    pub fn batch(&self) -> usize {
        self.batch
    }

    /// Sets the queries of the next pass.
    pub fn ask(&mut self, queries: &[f64]) -> Result<()> {
        self.queries.write(queries)?;
        self.query_count = queries.len() / self.table.columns();
        self.nearest.write(&vec![Neighbor::NONE; self.query_count * self.k])
    }

    /// Waits for the `k` neighbours of each query in turn, and fails if the data was bad.
    pub fn answers(&self) -> Result<Vec<Neighbor>> {
        self.table.check()?;
        let mut nearest = self.nearest.read()?;
        nearest.truncate(self.query_count * self.k);
        Ok(nearest)
    }
}

impl Job for Knn {
    fn row_bytes(&self) -> usize {
        self.table.row_bytes()
    }

    unsafe fn launch(&mut self, address: u64, piece: Range<usize>) -> Result<()> {
        let step = SCRATCH_BYTES / 8 / self.batch * self.row_bytes();
        let (query_count, k) = (self.query_count as u64, self.k as u64);
        let (queries, nearest) = (self.queries.address(), self.nearest.address());
        let distances = self.distances.address();
        for start in piece.clone().step_by(step) {
            let part = start..piece.end.min(start + step);
            let rows = self.table.rows(address + (start - piece.start) as u64, part);
            let (first, count) = (rows.first, rows.count);
            // SAFETY: the caller vouches for the rows. `step` makes their distances fit, and our
            // scratch outlives the stream's work.
            unsafe {
                self.device.launch(Distances { rows, queries, query_count, out: distances })?;
                self.device.launch(Select { distances, first, count, query_count, k, nearest })?;
            }
        }
        Ok(())
    }
}

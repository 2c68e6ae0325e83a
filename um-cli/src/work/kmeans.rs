//! Lloyd's method. A pass is one assignment, and the centres move on the device between passes, so
//! the host never has to wait.

use std::ops::Range;

use serde::Serialize;
use um::Result;

use super::{Job, Table};
use crate::device::{Device, Scratch};
use crate::kernel::{Assign, Update};

pub struct Kmeans {
    device: Device,
    table: Table,
    k: u64,
    centres: Scratch<f64>,
    sums: Scratch<f64>,
}

/// The outcome of one assignment.
#[derive(Clone, Debug, Serialize)]
pub struct Clusters {
    pub counts: Vec<u64>,
    pub inertia: f64,
}

impl Kmeans {
    /// `centres` holds one or more rows to start from.
    pub fn new(device: &Device, table: Table, centres: &[f64]) -> Result<Self> {
        let k = centres.len() / table.columns();
        let sums = Scratch::from_slice(device, &vec![0.0; k * (table.columns() + 2)])?;
        let centres = Scratch::from_slice(device, centres)?;
        Ok(Self { device: device.clone(), table, k: k as u64, centres, sums })
    }

    /// Waits for the last pass, and fails if the data was bad.
    pub fn clusters(&self) -> Result<Clusters> {
        self.table.check()?;
        let (sums, columns) = (self.sums.read()?, self.table.columns());
        let clusters = || sums.chunks_exact(columns + 2);
        Ok(Clusters {
            counts: clusters().map(|sums| sums[columns] as u64).collect(),
            inertia: clusters().map(|sums| sums[columns + 1]).sum(),
        })
    }
}

impl Job for Kmeans {
    fn row_bytes(&self) -> usize {
        self.table.row_bytes()
    }

    // Before the first pass every cluster is empty, and keeps its centre.
    fn begin(&mut self) -> Result<()> {
        let (centres, sums) = (self.centres.address(), self.sums.address());
        let columns = self.table.columns() as u64;
        // SAFETY: our scratch has these sizes, and outlives the stream's work.
        unsafe { self.device.launch(Update { centres, k: self.k, columns, sums }) }
    }

    unsafe fn launch(&mut self, address: u64, piece: Range<usize>) -> Result<()> {
        let (centres, sums) = (self.centres.address(), self.sums.address());
        let rows = self.table.rows(address, piece);
        // SAFETY: the caller vouches for the rows; the rest is as in `begin`.
        unsafe { self.device.launch(Assign { rows, centres, k: self.k, sums }) }
    }
}

//! Leases by index, and gathers: the ways to use a few rows of a table that exceeds the budget.

use std::ops::Range;

use bytemuck::Pod;
use rustc_hash::FxHashSet;

use super::allocation::{OpenLease, Part};
use super::lease::{Lease, LeaseMut};
use super::picked::{Group, Table, in_parallel, share};
use super::shared::SharedBuffer;
use super::slice::ManagedSlice;
use crate::backend::{Gather, Stream};
use crate::{Access, Error, ErrorKind, Residence, Result};

/// Rows of a file that lie closer than this are read in one call.
const NEAR_BYTES: u64 = 8 << 10;
/// A thread is worth starting for this many rows to read from a file.
const READ_BY_THREAD: usize = 512;

impl<T: Pod> ManagedSlice<T> {
    /// Leases some rows of `row_len` items, in any order and with any repeats, for kernels to read.
    ///
    /// The lease has the address and length of the whole slice, so kernels index it as usual, but
    /// they may touch only these rows. Pages of which little is asked are read in place, and move
    /// to the device once they are asked for more than those that are there. For conflicts, the
    /// lease counts as holding the other rows of the same pages too.
    pub fn lease_rows(&self, row_len: usize, rows: &[usize], on: &Stream) -> Result<Lease<'_, T>> {
        self.open_rows(row_len, rows, Access::Read, on)
    }

    /// Like [`lease_rows`](Self::lease_rows), for kernels that read and write the rows.
    pub fn lease_rows_mut(
        &mut self,
        row_len: usize,
        rows: &[usize],
        on: &Stream,
    ) -> Result<LeaseMut<'_, T>> {
        self.open_rows(row_len, rows, Access::Write, on).map(LeaseMut::new)
    }

    /// Queues a copy of some rows of `row_len` items to `out`, in the order given.
    ///
    /// The device sorts them first, which makes those in host memory much faster to read. Of a
    /// file, only the rows are read, apart from pages that are asked for often. After a bad
    /// argument `out` is as it was; after another failure it may be zero.
    pub fn gather(
        &self,
        row_len: usize,
        rows: &[usize],
        out: &mut ManagedSlice<T>,
        on: &Stream,
    ) -> Result<()> {
        let table = self.table(row_len)?;
        check_room(out.len(), row_len, rows)?;
        if out.span.start < self.span.end && self.span.start < out.span.end {
            return Err(Error::new(ErrorKind::Conflict, "a gather cannot write to its own table"));
        }
        let batches = self.batches(&table, rows, on)?;
        let out = out.part(.., Access::Overwrite)?.0;
        let mut lease = OpenLease::new(self.manager(), [out.clone()], on)?;
        // SAFETY: there is room for the rows under our lease, apart from the table.
        let queued = unsafe { self.queue_gather(&table, batches, lease.address(&out), on) };
        queued.and(lease.close())
    }

    /// Like [`gather`](Self::gather), to any memory of the stream's device.
    ///
    /// # Safety
    ///
    /// `out` must have room for the rows, apart from the table, and nothing else may use it until
    /// the work queued on the stream by this call has ended.
    pub unsafe fn gather_to_ptr(
        &self,
        row_len: usize,
        rows: &[usize],
        out: *mut T,
        on: &Stream,
    ) -> Result<()> {
        let table = self.table(row_len)?;
        // SAFETY: passed on from the caller.
        unsafe { self.queue_gather(&table, self.batches(&table, rows, on)?, out as u64, on) }
    }

    /// Copies some rows of `row_len` items to `out` on the host, in the order given, after waiting
    /// for the kernels that write them.
    pub fn read_rows(&self, row_len: usize, rows: &[usize], out: &mut [T]) -> Result<()> {
        let table = self.table(row_len)?;
        check_room(out.len(), row_len, rows)?;
        table.check(rows, 0..rows.len())?;
        self.copy_rows(&table, rows, bytemuck::cast_slice_mut(out))
    }

    fn table(&self, row_len: usize) -> Result<Table> {
        let (rows, row_bytes) = (self.count_rows(row_len)?, row_len.saturating_mul(size_of::<T>()));
        Ok(Table::new(self.span, rows, row_bytes as u64, self.manager().page_size()))
    }

    fn open_rows<'a>(
        &self,
        row_len: usize,
        rows: &[usize],
        access: Access,
        on: &Stream,
    ) -> Result<Lease<'a, T>> {
        let table = self.table(row_len)?;
        let groups = table.groups(rows, 0..rows.len())?;
        let open = self.open_groups(&table, &groups, &groups, access, on)?;
        Ok(Lease::of(open, &self.part(.., access)?.0, self.len()))
    }

    /// Leases the groups in `held`, and tells the engine that those in `asked` were wanted.
    fn open_groups(
        &self,
        table: &Table,
        asked: &[Group],
        held: &[Group],
        access: Access,
        on: &Stream,
    ) -> Result<OpenLease> {
        // Where a page cannot be used in place, a closer range saves copying the rest of it.
        let spans = table.spans(held, self.maps_in_place());
        let part = |span| Part { allocation: self.allocation.clone(), span, access };
        // An empty range keeps the buffer alive, and is refused if a longer one would be.
        let parts = spans.into_iter().map(part).chain([self.part(0..0, access)?.0]);
        OpenLease::by_index(self.manager(), parts, Some(&table.asked(asked)), on)
    }

    fn maps_in_place(&self) -> bool {
        self.allocation.region.kind.has_host_pages() && self.manager().shared().abilities.in_place
    }

    /// Whether a gather has the host read the rows that are not on the device, instead of moving
    /// their pages. That takes views, which some platforms refuse while a lease is open.
    fn gathers_through_host(&self) -> bool {
        !self.maps_in_place() && self.manager().shared().abilities.concurrent
    }

    /// Checks the rows, and cuts them into lists whose scratch memory is a chunk at most.
    fn batches<'a>(&self, table: &Table, rows: &'a [usize], on: &Stream) -> Result<Vec<Batch<'a>>> {
        let carried = if self.gathers_through_host() { table.row_bytes } else { 0 };
        let each = carried.saturating_add(Gather::SCRATCH_BYTES_A_ROW);
        let len = (self.manager().chunk_size(on.device())? / each).max(1) as usize;
        let batch = |start: usize| {
            let part = start..rows.len().min(start + len);
            Ok(Batch { rows: &rows[part.clone()], groups: table.groups(rows, part)?, each })
        };
        (0..rows.len()).step_by(len).map(batch).collect()
    }

    /// # Safety
    ///
    /// As for [`gather_to_ptr`](Self::gather_to_ptr).
    unsafe fn queue_gather(
        &self,
        table: &Table,
        batches: Vec<Batch>,
        mut to: u64,
        on: &Stream,
    ) -> Result<()> {
        let Some(Batch { rows, each, .. }) = batches.first() else { return Ok(()) };
        let mut scratch = self.manager().alloc::<u8>(rows.len() * *each as usize)?;
        for Batch { rows, groups, .. } in batches {
            // It comes first, so that the table has the frames that it leaves.
            let mut room = scratch.lease_overwrite(.., on)?;
            let split = self.gathers_through_host().then(|| self.split(table, rows, &groups, on));
            let split = split.transpose()?;
            let (held, picks, carried) = match &split {
                Some(Split { resident, picks, carried }) => (resident, &picks[..], &carried[..]),
                None => (&groups, rows, &[][..]),
            };
            let mut lease = self.open_groups(table, &groups, held, Access::Read, on)?;
            let gather = Gather {
                table: lease.address(&self.part(.., Access::Read)?.0),
                table_rows: table.rows as u64,
                row_bytes: table.row_bytes,
                picks,
                carried,
                to,
                scratch: room.as_mut_ptr() as u64,
            };
            // SAFETY: the picks are checked, and leased or carried. The scratch is leased, zero and
            // as large as it must be, and the caller vouches for `to`.
            let queued = unsafe { on.queue().gather(&gather) };
            queued.and(lease.close()).and(room.release())?;
            to += rows.len() as u64 * table.row_bytes;
        }
        Ok(())
    }

    /// Finds the groups that the device has, and reads the other rows.
    fn split(&self, table: &Table, rows: &[usize], groups: &[Group], on: &Stream) -> Result<Split> {
        let mut resident = Vec::new();
        for group in groups {
            let pages = self.manager().shared().residency(table.span_of(group), on.device())?;
            resident
                .extend(pages.iter().all(|page| *page == Residence::Resident).then_some(*group));
        }
        let numbers = FxHashSet::from_iter(resident.iter().map(|group| group.number));
        let mut others = Vec::new();
        let pick = |&row: &usize| {
            if numbers.contains(&table.group_of(row)) {
                return row;
            }
            others.push(row);
            Gather::CARRIED + others.len() - 1
        };
        let picks = rows.iter().map(pick).collect();
        let mut carried = super::zeroed_vec(others.len() * table.row_bytes as usize)?;
        self.copy_rows(table, &others, &mut carried)?;
        Ok(Split { resident, picks, carried })
    }

    /// Reads checked rows in the order of their addresses, neighbours through one view.
    fn copy_rows(&self, table: &Table, rows: &[usize], out: &mut [u8]) -> Result<()> {
        table.check_room_for(rows.len())?;
        let bytes = ManagedSlice::<u8>::new(self.allocation.clone(), self.span);
        let (row_bytes, from_file) = (table.row_bytes as usize, self.is_read_only());
        let at = |rows: Range<usize>| rows.start * row_bytes..rows.end * row_bytes;
        let together = |&(row, _): &(usize, usize), &(next, _): &(usize, usize)| {
            table.group_of(row) == table.group_of(next)
                && (!from_file || (next - row) as u64 * table.row_bytes <= NEAR_BYTES)
        };
        // A view of a read-only file is no input of the engine, so their order does not matter.
        let len = if from_file { share(rows.len(), READ_BY_THREAD) } else { rows.len().max(1) };
        let jobs = rows.chunks(len).zip(out.chunks_mut(len.saturating_mul(row_bytes)));
        let copied = in_parallel(jobs, |(rows, out)| {
            let mut sorted = Vec::from_iter(rows.iter().copied().zip(0..));
            sorted.sort_unstable();
            for run in sorted.chunk_by(together) {
                let first = run[0].0;
                let view = bytes.read(at(first..run[run.len() - 1].0 + 1))?;
                for &(row, place) in run {
                    out[at(place..place + 1)]
                        .copy_from_slice(&view[at(row - first..row - first + 1)]);
                }
            }
            Ok(())
        });
        copied.into_iter().collect()
    }
}

impl<T: Pod> SharedBuffer<T> {
    /// See [`ManagedSlice::lease_rows`].
    pub fn lease_rows(
        &self,
        row_len: usize,
        rows: &[usize],
        on: &Stream,
    ) -> Result<Lease<'static, T>> {
        self.open_rows(row_len, rows, Access::Read, on)
    }

    /// See [`ManagedSlice::lease_rows_mut`].
    pub fn lease_rows_mut(
        &self,
        row_len: usize,
        rows: &[usize],
        on: &Stream,
    ) -> Result<LeaseMut<'static, T>> {
        self.open_rows(row_len, rows, Access::Write, on).map(LeaseMut::new)
    }
}

/// The rows that one kernel gathers.
struct Batch<'a> {
    rows: &'a [usize],
    groups: Vec<Group>,
    /// The bytes of scratch memory for each row.
    each: u64,
}

/// A batch whose rows are partly on the device, and partly carried there. See [`Gather`].
struct Split {
    resident: Vec<Group>,
    picks: Vec<usize>,
    carried: Vec<u8>,
}

fn check_room(len: usize, row_len: usize, rows: &[usize]) -> Result<()> {
    if row_len.checked_mul(rows.len()) == Some(len) {
        return Ok(());
    }
    let count = rows.len();
    Err(Error::invalid(format!("the output has {len} items, not {count} rows of {row_len}")))
}

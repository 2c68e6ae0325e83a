//! A worker's operations by index: leases of rows, gathers, and reads of rows on the host.

use um::SharedBuffer;

use super::shadow::Claim;
use super::worker::Worker;
use crate::harness::*;

/// Enough for a gather to sort them, at times.
const MOST_ROWS: usize = 600;

/// The whole rows at the start of a claim, and a list of some.
struct Picks {
    table: SharedBuffer<u64>,
    row_len: usize,
    rows: Vec<usize>,
}

impl Picks {
    fn items(&self, claim: &Claim, rows: &[usize]) -> Vec<u64> {
        let shadow = claim.shadow();
        rows.iter().flat_map(|row| &shadow[row * self.row_len..][..self.row_len]).copied().collect()
    }
}

impl Worker<'_> {
    /// At most `most`, and at least as long as makes `most` no more than [`MOST_ROWS`] rows.
    fn row_len(&mut self, most: usize) -> usize {
        let longest = *self.random.pick(&[1, 4, self.round.page / 16, self.round.page * 3 / 2]);
        (1 + self.random.below(longest)).clamp(most.div_ceil(MOST_ROWS), most)
    }

    /// Half of the lists keep to a few rows, which makes their pages popular.
    fn pick_rows(&mut self, claim: &Claim, row_len: usize, count: usize) -> Outcome<Picks> {
        let all = claim.range.len() / row_len;
        let first = if self.random.one_in(2) { 0 } else { self.random.below(all) };
        let among = if first == 0 { all } else { (all - first).min(4) };
        let rows = (0..count).map(|_| first + self.random.below(among)).collect();
        Ok(Picks { table: claim.part().part(..all * row_len)?, row_len, rows })
    }

    fn pick_some_rows(&mut self, claim: &Claim) -> Outcome<Picks> {
        let (row_len, most) = (self.row_len(claim.range.len()), *self.random.pick(&[3, 3, 24]));
        let count = 1 + self.random.below(most);
        self.pick_rows(claim, row_len, count)
    }

    pub(super) fn write_rows(&mut self, claim: &Claim) -> Outcome {
        let (Picks { table, row_len, rows }, stream) =
            (self.pick_some_rows(claim)?, self.stream(claim));
        let lease = table.lease_rows_mut(row_len, &rows, &stream);
        let Some(mut lease) = self.unless_refused(lease)? else { return Ok(()) };
        self.round.by_index();
        self.meanwhile()?;
        self.perhaps_delay(&stream)?;
        for row in rows.into_iter().take(4) {
            let (at, amount) =
                (lease.as_mut_ptr().wrapping_add(row * row_len) as u64, self.amount());
            let arguments = [at, at, row_len as u64, amount];
            // SAFETY: the row is leased on this stream.
            unsafe { self.round.rig.kernels.launch(Kernel::Add, &stream, arguments) }?;
            add_to(&mut claim.shadow()[row * row_len..][..row_len], amount);
        }
        Ok(lease.release()?)
    }

    pub(super) fn read_rows_on_device(&mut self, claim: &Claim) -> Outcome {
        let (picks, stream) = (self.pick_some_rows(claim)?, self.stream(claim));
        let Some(sum) = self.next_sum() else { return self.disturb() };
        let Picks { ref table, row_len, ref rows } = picks;
        let leases = table.lease_rows(row_len, rows, &stream).and_then(|from| {
            self.round.manager.lease(sum.request_mut(..), &stream).map(|to| (from, to))
        });
        let Some((from, mut to)) = self.unless_refused(leases)? else { return Ok(()) };
        self.round.by_index();
        self.expected_sums.push(checksum(&picks.items(claim, &rows[..1])));
        self.meanwhile()?;
        self.perhaps_delay(&stream)?;
        let row = from.as_ptr().wrapping_add(rows[0] * row_len) as u64;
        let arguments = [to.as_mut_ptr() as u64, row, row_len as u64, 0];
        // SAFETY: both are leased on this stream.
        Ok(unsafe { self.round.rig.kernels.launch(Kernel::Checksum, &stream, arguments) }?)
    }

    pub(super) fn read_rows_on_host(&mut self, claim: &Claim) -> Outcome {
        let picks = self.pick_some_rows(claim)?;
        let mut found = vec![0; picks.rows.len() * picks.row_len];
        let read = picks.table.read_rows(picks.row_len, &picks.rows, &mut found);
        if self.unless_refused(read)?.is_some() {
            assert_same(&found, &picks.items(claim, &picks.rows));
        }
        Ok(())
    }

    pub(super) fn gather_into(&mut self, to: &Claim) -> Outcome {
        let (stream, row_len) = (self.stream(to), self.row_len(to.range.len()));
        let source = self.source_for(&stream).and_then(|source| {
            let range = self.wide_range(source.buffer.len());
            source.claim(range, false).filter(|from| from.range.len() >= row_len)
        });
        let Some(from) = source else { return self.write_on_device(to) };
        let picks = self.pick_rows(&from, row_len, to.range.len() / row_len)?;
        let items = picks.items(&from, &picks.rows);
        let mut out = to.part().slice_mut(..items.len())?;
        self.perhaps_delay(&stream)?;
        let gathered = picks.table.gather(row_len, &picks.rows, &mut out, &stream);
        if self.unless_refused(gathered)?.is_some() {
            self.round.by_index();
            to.shadow()[..items.len()].copy_from_slice(&items);
        } else {
            // It may have written a part.
            out.discard(..)?;
            to.shadow()[..items.len()].fill(0);
        }
        Ok(())
    }
}

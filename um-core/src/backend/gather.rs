//! A gather as a back end sees it.

/// Rows to copy, one after another, to a window address or any other of the device.
#[derive(Clone, Copy, Debug)]
pub struct Gather<'a> {
    /// The window address of row 0.
    pub table: u64,
    /// How many rows the table has; above 0.
    pub table_rows: u64,
    /// The length of a row; above 0.
    pub row_bytes: u64,
    /// At least one, and fewer than 2^32. Each is a row of the table, or [`CARRIED`](Self::CARRIED)
    /// plus a row of `carried`.
    pub picks: &'a [usize],
    /// Rows that the host has read.
    pub carried: &'a [u8],
    /// Where the first pick goes.
    pub to: u64,
    /// The window address of zeros for the back end's use, aligned to 16 bytes: as many as `carried`
    /// has, and [`SCRATCH_BYTES_A_ROW`](Self::SCRATCH_BYTES_A_ROW) for each pick.
    pub scratch: u64,
}

impl Gather<'_> {
    /// Marks a pick among the carried rows.
    pub const CARRIED: usize = 1 << 63;

    /// Room for a pick, its place in the sorted order and a counter.
    pub const SCRATCH_BYTES_A_ROW: u64 = 16;
}

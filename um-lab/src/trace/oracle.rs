//! libCacheSim's `oracleGeneral`: 24-byte little-endian records of time, id, size and next use.
//!
//! Next uses are wrong in a file that was cut, so replay ignores them and computes its own.

use std::io::Read;

use um_core::{Error, Result};

use super::requests::Collector;
use super::{Bytes, read_error};

const RECORD: usize = 24;

fn field<const N: usize>(record: &[u8; RECORD], at: usize) -> [u8; N] {
    std::array::from_fn(|n| record[at + n])
}

/// The format has no header, but a next use is a request's index or a mark for "never".
pub(super) fn is_plausible(head: &[u8]) -> bool {
    let next_use = |record| i64::from_le_bytes(field(record, 16));
    let records = head.as_chunks().0;
    records.iter().all(|record| matches!(next_use(record), -2..0x1_0000_0000_0000 | i64::MAX))
        && head.iter().any(|byte| *byte != 0)
}

pub(super) fn read(mut bytes: Bytes, addresses: bool, out: &mut Collector<'_>) -> Result<()> {
    const BLOCK: usize = RECORD << 12;
    let mut block = Vec::with_capacity(BLOCK);
    let mut offset = 0;
    loop {
        block.clear();
        let read = bytes.by_ref().take(BLOCK as u64).read_to_end(&mut block);
        read.map_err(|cause| read_error(offset + block.len() as u64, cause))?;
        let (records, rest) = block.as_chunks();
        for record in records {
            let id = u64::from_le_bytes(field(record, 4));
            if addresses {
                let size = u32::from_le_bytes(field(record, 12));
                let locate = |problem| Error::invalid(format!("byte offset {offset}: {problem}"));
                out.push_range(id, size.into(), false, locate)?;
            } else {
                out.push(id, false)?;
            }
            offset += RECORD as u64;
        }
        if !rest.is_empty() {
            return Err(Error::invalid(format!(
                "the oracleGeneral record at byte offset {offset} is truncated: it has {} of \
                 {RECORD} bytes; copy the file again, or cut it to {offset} bytes",
                rest.len()
            )));
        }
        if block.len() < BLOCK {
            return Ok(());
        }
    }
}

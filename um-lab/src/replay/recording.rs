//! A recording made by um: kept for many runs, and held to limits before an engine sees it.

use std::io::{BufReader, ErrorKind, Read};

use rustc_hash::FxHashSet;
use um_core::engine::Input;
use um_core::record::{Header, Reader, Record};
use um_core::{Error, Result};

use super::run::Run;
use super::spool::{Spool, Stop};
use crate::nvidia::Driver;
use crate::outcome::Counts;
use crate::program::Program;
use crate::script::{Effect, Effects, Script};
use crate::trace::{Contents, MAX_REQUEST_PAGES, empty, read_error};

/// The most pages that a recording may touch. The engine keeps far more for each than a policy.
const MAX_PAGES: usize = 1 << 24;
/// The longest record. A lease of a million ranges is shorter.
const MAX_RECORD_BYTES: u64 = 16 << 20;

pub(super) struct Recording {
    spool: Spool,
    pub header: Header,
    /// The pages that devices use, once it has been surveyed.
    pub contents: Contents,
    /// What the survey found, if it is of a whole program.
    pub program: Option<Program>,
}

impl Recording {
    pub fn load(mut bytes: impl Read, stop: &Stop) -> Result<Self> {
        let mut spool = Spool::new(stop);
        let mut block = vec![0; 1 << 16];
        let mut offset = 0;
        loop {
            match bytes.read(&mut block) {
                Ok(0) => break,
                Ok(count) => {
                    spool.append(&block[..count])?;
                    offset += count as u64;
                }
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                // Compression that was cut short leaves a recording that was.
                Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => break,
                Err(cause) => return Err(read_error(offset, cause)),
            }
        }
        Self::from_spool(spool)
    }

    pub fn from_spool(spool: Spool) -> Result<Self> {
        let header = Reader::new(BufReader::new(spool.reader()))?.header().clone();
        let contents = Contents { reading: "read as a recording".into(), ..Contents::default() };
        Ok(Self { spool, header, contents, program: None })
    }

    /// Checks every record against the limits at this page size, and finds the pages.
    pub fn survey(&mut self, page_bytes: u64) -> Result<()> {
        let allowance = std::cell::Cell::new(MAX_RECORD_BYTES);
        let mut reader = Reader::new(BufReader::new(Rationed(self.spool.reader(), &allowance)))?;
        let mut effects = Effects::new(page_bytes);
        let (mut touched, mut used) = (FxHashSet::default(), FxHashSet::default());
        let mut offset = reader.offset();
        let mut has_heap = false;
        while let Some(record) = reader.next() {
            let input = record?.input;
            has_heap |= matches!(input, Input::Heap(_));
            let over = |limit: String| {
                Err(Error::invalid(format!(
                    "the record at byte offset {offset} passes the limit of {limit}; pass a larger --page-size"
                )))
            };
            let mut pages = 0;
            for (effect, range) in effects.of(&input) {
                // These cost by the pages already touched, whatever their range.
                if matches!(
                    effect,
                    Effect::Reserve { .. } | Effect::End | Effect::Leave | Effect::Prefer(_)
                ) {
                    continue;
                }
                pages += range.end - range.start;
                if pages > MAX_REQUEST_PAGES {
                    return over(format!("{MAX_REQUEST_PAGES} pages for one request"));
                }
                if let Effect::Request(_) = effect {
                    self.contents.requests += range.end - range.start;
                }
                touched.extend(range.clone());
                if !matches!(effect, Effect::Host) {
                    used.extend(range);
                }
                if touched.len() > MAX_PAGES {
                    return over(format!("{MAX_PAGES} distinct pages"));
                }
            }
            offset = reader.offset();
            allowance.set(MAX_RECORD_BYTES);
        }
        if reader.was_cut() {
            self.contents.warnings.push(format!(
                "the recording was cut short; it replays up to byte offset {offset}, after {} requests",
                self.contents.requests
            ));
        } else if used.is_empty() {
            return Err(empty());
        }
        self.contents.ids = used.into_iter().collect();
        self.program = has_heap.then(|| Program::study(self)).transpose()?;
        Ok(())
    }

    pub fn drive(&self, mut driver: Driver<'_>, run: &Run<'_>) -> Result<Counts> {
        let mut effects = Effects::new(run.common.page_bytes);
        let mut counting = false;
        self.each_record(&mut |record| {
            counting = counting || driver.end_warm_up(run.common.warm_up);
            effects
                .of(&record.input)
                .into_iter()
                .for_each(|(effect, pages)| driver.apply(effect, pages));
            Ok(())
        })?;
        Ok(driver.finish(&run.common.cost))
    }
}

impl Script for Recording {
    fn program(&self) -> Option<&Program> {
        self.program.as_ref()
    }

    fn each_record(&self, visit: &mut dyn FnMut(&Record) -> Result<()>) -> Result<()> {
        Reader::new(BufReader::new(self.spool.reader()))?.try_for_each(|record| visit(&record?))
    }
}

/// Fails once it has given more bytes than the cell allows.
struct Rationed<'a, R>(R, &'a std::cell::Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        let count = self.0.read(out)?;
        let left = self.1.get().checked_sub(count as u64).ok_or_else(|| {
            std::io::Error::other(format!("a record is over the limit of {MAX_RECORD_BYTES} bytes"))
        })?;
        self.1.set(left);
        Ok(count)
    }
}

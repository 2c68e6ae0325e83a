//! One thread of the torture test, and the operations that it chooses from.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use tempfile::NamedTempFile;
use um::{Advice, Device, ErrorKind, Location, SharedBuffer, Stream};

use super::shadow::{Claim, Shadowed};
use super::{MOST_FRAMES, Round, least_frames};
use crate::harness::*;

/// Kernels' checksums are read this many at a time: a wait after each would hide missing fences.
const SUMS: usize = 48;
/// The bytes before the items of a writable file.
const HEADER: usize = 13;

pub(super) struct Worker<'a> {
    round: &'a Round<'a>,
    random: Random,
    streams: Vec<Stream>,
    sums: SharedBuffer<u64>,
    expected_sums: Vec<u64>,
    left: u64,
    /// How many views and leases it holds open around the current operation.
    depth: usize,
}

impl<'a> Worker<'a> {
    pub fn new(round: &'a Round<'a>, seed: u64) -> Outcome<Self> {
        let manager = &round.manager;
        let streams = (0..4).map(|n| manager.stream_on(Device(n % manager.device_count())));
        Ok(Self {
            round,
            random: Random(seed),
            streams: streams.collect::<um::Result<_>>()?,
            sums: manager.alloc(SUMS)?.into_shared(),
            expected_sums: Vec::new(),
            left: 0,
            depth: 0,
        })
    }

    pub fn work(mut self, operations: u64) -> Outcome {
        self.left = operations;
        while self.left > 0 && !self.round.ended.load(Relaxed) {
            self.operate()?;
        }
        self.check_sums();
        Ok(())
    }

    /// Tries one operation. It counts only if it reached the manager.
    fn operate(&mut self) -> Outcome {
        let Some(held) = self.round.pool.pick(&mut self.random).filter(|_| !self.random.one_in(60))
        else {
            self.count();
            return self.allocate();
        };
        let choice = self.random.below(100);
        let range = self.range(held.buffer.len());
        let Some(claim) = held.claim(range, choice < 45) else { return Ok(()) };
        self.count();
        match choice {
            0..14 => self.write_on_host(&claim),
            14..35 => self.write_on_device(&claim),
            35..43 => self.copy_into(&claim),
            43..45 => {
                claim.shadow().fill(0);
                Ok(claim.part().slice_mut(..)?.discard(..)?)
            }
            45..62 => {
                let view = self.unless_refused(claim.of.buffer.read(claim.range.clone()))?;
                let Some(view) = view else { return Ok(()) };
                self.meanwhile()?;
                assert_same(&view, &claim.shadow());
                Ok(())
            }
            62..66 if claim.of.file.is_some() => self.check_file(&claim),
            62..86 => self.read_on_device(&claim),
            86..98 => self.hint(claim),
            _ => self.disturb(),
        }
    }

    fn count(&mut self) {
        self.left = self.left.saturating_sub(1);
        self.round.rig.tick();
    }

    /// Now and then, runs other operations while the caller has a view or a lease open.
    fn meanwhile(&mut self) -> Outcome {
        self.depth += 1;
        while self.round.rig.has(needs::CONCURRENT)
            && self.depth < 4
            && self.left > 0
            && self.random.one_in(5)
        {
            self.operate()?;
        }
        self.depth -= 1;
        Ok(())
    }

    /// Mostly short, sometimes whole pages, and seldom more than the budget.
    fn range(&mut self, len: usize) -> Range<usize> {
        let (page, start) = (self.round.page, self.random.below(len));
        match self.random.below(200) {
            0 => 0..len,
            1..40 => start / page * page..len.min((start / page + 1 + self.random.below(2)) * page),
            40..60 => start..len.min(start + 1 + self.random.below(3 * page)),
            _ => start..len.min(start + 1 + self.random.below(page / 4)),
        }
    }

    fn device(&mut self, claim: &Claim) -> Device {
        let devices = self.round.manager.device_count();
        claim.of.only_on.unwrap_or_else(|| Device(self.random.below(devices)))
    }

    fn stream(&mut self, claim: &Claim) -> Stream {
        let first = self.device(claim).0;
        self.streams[first + 2 * self.random.below(2)].clone()
    }

    /// Passes over the refusals that the round's limits call for. They must change no data.
    #[track_caller]
    fn unless_refused<T>(&self, result: um::Result<T>) -> Outcome<Option<T>> {
        let is_due = |kind| match kind {
            ErrorKind::OutOfDeviceMemory => !self.round.rig.has(needs::IN_PLACE),
            ErrorKind::OutOfHostMemory => self.round.little_pinned || self.round.disk.is_some(),
            _ => false,
        };
        match result {
            Err(error) if is_due(error.kind()) => Ok(None),
            other => Ok(Some(other?)),
        }
    }

    fn allocate(&mut self) -> Outcome {
        let Round { rig, manager, page, .. } = self.round;
        let len = match self.random.below(8) {
            0..3 => 1 + self.random.below(page / 2),
            3 => page * (1 + self.random.below(4)),
            4 => 1 + self.random.below(40 * page),
            _ => 1 + self.random.below(10 * page),
        };
        let (kind, salt) = (self.random.below(10), self.random.next() >> 48);
        let only_on = (kind == 0).then(|| Device(self.random.below(manager.device_count())));
        let len = if kind == 0 { len.min(3 * page) } else { len };
        let items = if kind < 4 { vec![0; len] } else { pattern(len, salt) };
        let mut writable = None;
        let made = match kind {
            0..4 => only_on
                .map_or_else(|| manager.alloc(len), |on| manager.alloc_always_mapped(len, on)),
            4 => manager.adopt(items.clone()).map_err(|(error, _)| error),
            5 => {
                let offset = self.random.below(5000);
                manager.map_file(rig.file(offset, &items)?.path(), offset as u64, len)
            }
            6 | 7 if self.round.disk.is_some() => {
                let file =
                    self.round.disk.as_ref().map(Disk::path).map(NamedTempFile::new_in).unwrap()?;
                file.as_file().write_all_at(bytemuck::cast_slice(&items), HEADER as u64)?;
                let (file, path) = file.keep()?;
                writable = Some(file);
                manager.map_file_mut(path, HEADER as u64, len)
            }
            _ => manager.alloc_from_slice(&items),
        };
        if let Some(buffer) = self.unless_refused(made)? {
            self.round.pool.put(
                Shadowed::new(buffer.into_shared(), items, only_on, writable),
                &mut self.random,
            );
        }
        Ok(())
    }

    fn write_on_host(&mut self, claim: &Claim) -> Outcome {
        let (part, overwrite) = (claim.part(), self.random.one_in(3));
        let view = if overwrite { part.overwrite(..) } else { part.write(..) };
        let Some(mut view) = self.unless_refused(view)? else { return Ok(()) };
        if overwrite {
            claim.shadow().fill(0);
        }
        assert_same(&view, &claim.shadow());
        self.meanwhile()?;
        view.copy_from_slice(&pattern(claim.range.len(), self.random.next() >> 48));
        claim.shadow().copy_from_slice(&view);
        self.meanwhile()
    }

    fn check_file(&mut self, claim: &Claim) -> Outcome {
        let (Some(file), Some(())) = (&claim.of.file, self.unless_refused(claim.part().flush())?)
        else {
            return Ok(());
        };
        let mut found = vec![0u64; claim.range.len()];
        let offset = HEADER + size_of::<u64>() * claim.range.start;
        file.read_exact_at(bytemuck::cast_slice_mut(&mut found), offset as u64)?;
        assert_same(&found, &claim.shadow());
        Ok(())
    }

    fn perhaps_delay(&mut self, stream: &Stream) -> Outcome {
        let rig = self.round.rig;
        let (one_in, micros) = if rig.target.is_real() { (8, 1000) } else { (100, 300) };
        if self.random.one_in(one_in) {
            // SAFETY: it touches no memory.
            unsafe { rig.kernels.launch(Kernel::Delay, stream, [0, 0, 0, micros]) }?;
        }
        Ok(())
    }

    fn write_on_device(&mut self, claim: &Claim) -> Outcome {
        let (part, stream, overwrite) = (claim.part(), self.stream(claim), self.random.one_in(4));
        let request = if overwrite { part.request_overwrite(..) } else { part.request_mut(..) };
        let lease = self.round.manager.lease(request, &stream);
        let Some(mut lease) = self.unless_refused(lease)? else { return Ok(()) };
        self.meanwhile()?;
        self.perhaps_delay(&stream)?;
        let amount = self.random.next();
        self.round.rig.add(&mut lease, amount)?;
        if overwrite {
            claim.shadow().fill(0);
        }
        add_to(&mut claim.shadow(), amount);
        self.meanwhile()?;
        Ok(lease.release()?)
    }

    fn read_on_device(&mut self, claim: &Claim) -> Outcome {
        if self.expected_sums.len() == SUMS {
            if self.depth > 0 {
                // One of the sums may be under an open lease.
                return self.disturb();
            }
            self.check_sums();
        }
        let (stream, at) = (self.stream(claim), self.expected_sums.len());
        let requests = (claim.part().request(..), self.sums.request_mut(at..=at));
        let leases = self.round.manager.lease(requests, &stream);
        let Some((from, mut to)) = self.unless_refused(leases)? else { return Ok(()) };
        self.expected_sums.push(checksum(&claim.shadow()));
        self.meanwhile()?;
        self.perhaps_delay(&stream)?;
        Ok(self.round.rig.run(Kernel::Checksum, &mut to, &from)?)
    }

    fn check_sums(&mut self) {
        // Other threads' views and leases may hold all of a low host limit, for now.
        let found = loop {
            match self.sums.read(..self.expected_sums.len()) {
                Err(_) if self.round.disk.is_some() && !self.round.ended.load(Relaxed) => {
                    std::thread::yield_now()
                }
                other => break other.unwrap(),
            }
        };
        assert_eq!(*found, self.expected_sums, "a kernel read wrong bytes");
        self.expected_sums.clear();
    }

    fn copy_into(&mut self, to: &Claim) -> Outcome {
        let (stream, len) = (self.stream(to), to.range.len());
        let source = (self.round.pool.pick(&mut self.random))
            .filter(|source| source.only_on.is_none_or(|device| device == stream.device()))
            .and_then(|source| {
                let start = self.random.below(source.buffer.len().saturating_sub(len) + 1);
                source.claim(start..start + len, false)
            });
        let Some(from) = source else { return self.write_on_device(to) };
        let copied = to.part().slice_mut(..)?.copy_from(&from.part(), &stream);
        if self.unless_refused(copied)?.is_some() {
            let items = from.shadow().to_vec();
            to.shadow().copy_from_slice(&items);
        }
        Ok(())
    }

    fn hint(&mut self, claim: Claim) -> Outcome {
        let (part, device) = (claim.part(), self.device(&claim));
        let choices = if claim.of.only_on.is_some() { 5 } else { 9 };
        // Hints need no claim: they may meet other threads' writes.
        drop(claim);
        let advice = *self.random.pick(&[
            Advice::ReadMostly,
            Advice::PreferredLocation(device.into()),
            Advice::PreferredLocation(Location::Host),
            Advice::AccessedBy(device),
            Advice::Pin(device),
        ]);
        let outcome = match self.random.below(choices) {
            0..2 => part.prefetch(.., device),
            2 => part.prefetch(.., Location::Host),
            3..5 => part.evict(..),
            5..7 => part.unadvise(.., advice),
            _ => part.advise(.., advice).or_else(|error| match (advice, error.kind()) {
                (Advice::Pin(_), ErrorKind::OutOfDeviceMemory | ErrorKind::Conflict) => Ok(()),
                _ => Err(error),
            }),
        };
        self.unless_refused(outcome).map(drop)
    }

    fn disturb(&mut self) -> Outcome {
        let Round { rig, manager, budgets, .. } = self.round;
        let at = self.random.below(self.streams.len());
        let device = self.streams[at].device();
        match self.random.below(8) {
            0 => self.streams[at] = manager.stream_on(device)?,
            1 => self.streams[at].synchronize()?,
            2 => manager.synchronize()?,
            3..5 => {
                let least = least_frames(rig);
                let frames = least + self.random.below(MOST_FRAMES - least);
                let (mut budgets, bytes) = (budgets.lock(), frames as u64 * manager.page_size());
                match manager.set_budget(device, bytes) {
                    Err(error) if error.kind() == ErrorKind::OutOfDeviceMemory => {}
                    other => _ = self.unless_refused(other.map(|()| budgets[device.0] = bytes))?,
                }
            }
            _ => {}
        }
        self.round.check_budgets();
        Ok(())
    }
}

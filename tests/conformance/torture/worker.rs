//! One thread of the torture test, and the operations that it chooses from.

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;
use um::{Advice, Device, ErrorKind, Location, SharedBuffer, Stream};

use super::shadow::{Claim, HEADER, Shadowed, assert_file_holds};
use super::{MOST_FRAMES, Round, least_frames};
use crate::harness::*;

/// Kernels' checksums are read this many at a time: a wait after each would hide missing fences.
const SUMS: usize = 48;
/// Other threads hold nothing for this long.
const REFUSED_FOR_GOOD: Duration = Duration::from_secs(30);

pub(super) struct Worker<'a> {
    pub round: &'a Round<'a>,
    pub random: Random,
    streams: Vec<Stream>,
    sums: SharedBuffer<u64>,
    pub expected_sums: Vec<u64>,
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
        let choices = if self.round.rig.has(needs::PACKS) { 126 } else { 114 };
        let (choice, len) = (self.random.below(choices), held.buffer.len());
        let range = if choice < 103 { self.range(len) } else { self.wide_range(len) };
        let writes = matches!(choice, 0..45 | 100..107 | 114..120);
        let Some(claim) = held.claim(range, writes) else { return Ok(()) };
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
            98..100 => self.disturb(),
            100..103 => self.gather_into(&claim),
            103..106 => self.write_rows(&claim),
            106 | 114..120 => self.sweep(&claim, true),
            109..113 => self.read_rows_on_device(&claim),
            113 => self.read_rows_on_host(&claim),
            _ => self.sweep(&claim, false),
        }
    }

    fn count(&mut self) {
        self.left = self.left.saturating_sub(1);
        self.round.rig.tick();
    }

    /// Now and then, runs other operations while the caller has a view or a lease open.
    pub fn meanwhile(&mut self) -> Outcome {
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

    /// Several pages, where the buffer has them.
    pub fn wide_range(&mut self, len: usize) -> Range<usize> {
        let start = self.random.below(len.div_ceil(2));
        start..len.min(start + 1 + self.random.below(16 * self.round.page))
    }

    /// Its halves are equal, since the codec sees words of four bytes.
    pub fn amount(&mut self) -> u64 {
        (self.random.next() >> 32) * 0x1_0000_0001
    }

    /// Items that pack well, by half or not at all, so that a page's last size is a poor guess.
    fn new_items(&mut self, len: usize) -> Vec<u64> {
        let first = self.amount();
        let mut items = Vec::from_iter((0..len as u64).map(|at| first.wrapping_add(at)));
        let noisy = [0xffff_0000_ffff, u64::MAX].get(self.random.below(12));
        if let Some(noisy) = noisy {
            items.iter_mut().for_each(|item| *item ^= self.random.next() & noisy);
        }
        items
    }

    /// A buffer that work on the stream can use.
    pub fn source_for(&mut self, stream: &Stream) -> Option<Arc<Shadowed>> {
        let source = self.round.pool.pick(&mut self.random)?;
        source.only_on.is_none_or(|device| device == stream.device()).then_some(source)
    }

    fn device(&mut self, claim: &Claim) -> Device {
        let devices = self.round.manager.device_count();
        claim.of.only_on.unwrap_or_else(|| Device(self.random.below(devices)))
    }

    pub fn stream(&mut self, claim: &Claim) -> Stream {
        let first = self.device(claim).0;
        self.streams[first + 2 * self.random.below(2)].clone()
    }

    /// Passes over the refusals that the round's limits call for. They must change no data.
    #[track_caller]
    pub fn unless_refused<T>(&self, result: um::Result<T>) -> Outcome<Option<T>> {
        let is_due = |kind| match kind {
            ErrorKind::OutOfDeviceMemory => !self.round.rig.has(needs::IN_PLACE),
            ErrorKind::OutOfHostMemory => self.round.little_pinned || self.round.disk.is_some(),
            ErrorKind::Io => self.round.faulty_disk,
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
        // The last kind is the one that packs most.
        let kind = self.random.below(if rig.has(needs::PACKS) { 18 } else { 10 });
        let only_on = (kind == 0).then(|| Device(self.random.below(manager.device_count())));
        let len = if kind == 0 { len.min(3 * page) } else { len };
        let items = if kind < 4 { vec![0; len] } else { self.new_items(len) };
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
                let mut file =
                    self.round.disk.as_ref().map(Disk::path).map(NamedTempFile::new_in).unwrap()?;
                file.write_all(&[0; HEADER])?;
                file.write_all(bytemuck::cast_slice(&items))?;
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
        view.copy_from_slice(&self.new_items(claim.range.len()));
        claim.shadow().copy_from_slice(&view);
        self.meanwhile()
    }

    fn check_file(&mut self, claim: &Claim) -> Outcome {
        let (Some(file), Some(())) = (&claim.of.file, self.unless_refused(claim.part().flush())?)
        else {
            return Ok(());
        };
        assert_file_holds(file, claim.range.start, &claim.shadow());
        self.round.file_checks.fetch_add(1, Relaxed);
        Ok(())
    }

    pub fn perhaps_delay(&mut self, stream: &Stream) -> Outcome {
        let rig = self.round.rig;
        let (one_in, micros) = if rig.target.is_real() { (8, 1000) } else { (100, 300) };
        if self.random.one_in(one_in) {
            // SAFETY: it touches no memory.
            unsafe { rig.kernels.launch(Kernel::Delay, stream, [0, 0, 0, micros]) }?;
        }
        Ok(())
    }

    pub fn write_on_device(&mut self, claim: &Claim) -> Outcome {
        let (part, stream, overwrite) = (claim.part(), self.stream(claim), self.random.one_in(4));
        let request = if overwrite { part.request_overwrite(..) } else { part.request_mut(..) };
        let lease = self.round.manager.lease(request, &stream);
        let Some(mut lease) = self.unless_refused(lease)? else { return Ok(()) };
        self.meanwhile()?;
        self.perhaps_delay(&stream)?;
        let amount = self.amount();
        self.round.rig.add(&mut lease, amount)?;
        if overwrite {
            claim.shadow().fill(0);
        }
        add_to(&mut claim.shadow(), amount);
        self.meanwhile()?;
        Ok(lease.release()?)
    }

    /// Leases a page's worth at a time, twice over, which is what makes pages travel packed.
    fn sweep(&mut self, claim: &Claim, write: bool) -> Outcome {
        let (part, stream, page) = (claim.part(), self.stream(claim), self.round.page);
        let starts = [0; 2].into_iter().flat_map(|_| (0..part.len()).step_by(page));
        for (turn, start) in starts.enumerate() {
            if turn > 0 {
                self.count();
            }
            let (range, amount) = (start..part.len().min(start + page), self.amount());
            let manager = &self.round.manager;
            if !write {
                self.unless_refused(manager.lease(part.request(range), &stream))?;
            } else if let Some(mut lease) =
                self.unless_refused(manager.lease(part.request_mut(range.clone()), &stream))?
            {
                self.round.rig.add(&mut lease, amount)?;
                add_to(&mut claim.shadow()[range], amount);
            }
        }
        Ok(())
    }

    /// Where the next checksum goes, if there is room.
    pub fn next_sum(&mut self) -> Option<SharedBuffer<u64>> {
        // Otherwise one of the sums may be under an open lease.
        if self.expected_sums.len() == SUMS && self.depth == 0 {
            self.check_sums();
        }
        let at = self.expected_sums.len();
        self.sums.part(at..=at).ok()
    }

    fn read_on_device(&mut self, claim: &Claim) -> Outcome {
        let Some(sum) = self.next_sum() else { return self.disturb() };
        let stream = self.stream(claim);
        let requests = (claim.part().request(..), sum.request_mut(..));
        let leases = self.round.manager.lease(requests, &stream);
        let Some((from, mut to)) = self.unless_refused(leases)? else { return Ok(()) };
        self.expected_sums.push(checksum(&claim.shadow()));
        self.meanwhile()?;
        self.perhaps_delay(&stream)?;
        Ok(self.round.rig.run(Kernel::Checksum, &mut to, &from)?)
    }

    fn check_sums(&mut self) {
        // Other threads' views and leases may hold all of a low host limit, for now.
        let start = Instant::now();
        let found = loop {
            match self.sums.read(..self.expected_sums.len()) {
                Err(error) if self.round.disk.is_some() && !self.round.ended.load(Relaxed) => {
                    let stats = self.round.manager.stats();
                    assert!(start.elapsed() < REFUSED_FOR_GOOD, "{error}; {stats:?}");
                    std::thread::sleep(Duration::from_micros(200))
                }
                other => break other.unwrap(),
            }
        };
        assert_eq!(*found, self.expected_sums, "a kernel read wrong bytes");
        self.expected_sums.clear();
    }

    fn copy_into(&mut self, to: &Claim) -> Outcome {
        let (stream, len) = (self.stream(to), to.range.len());
        let source = self.source_for(&stream).and_then(|source| {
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

    pub fn disturb(&mut self) -> Outcome {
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
            _ if self.round.faulty_disk => {
                let mut disk = self.round.disk.as_ref().unwrap().behaviour();
                let soon = Some(disk.writes + 1 + self.random.below(4) as u64);
                (disk.failing_write, disk.lost_write) =
                    *self.random.pick(&[(soon, None), (None, soon)]);
                disk.short_read = Some(disk.reads + 1 + self.random.below(4) as u64);
            }
            _ => {}
        }
        self.round.check_budgets();
        Ok(())
    }
}

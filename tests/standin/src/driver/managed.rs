//! Managed memory: one store that both sides use, and a model of where a driver would keep each page.
//!
//! Without concurrent managed access the CPU is locked out while kernels are queued, as on such a
//! platform: touching the memory then is a segmentation fault.

use std::collections::BTreeMap;
use std::ops::Range;

use super::abi::{In, Location, Out};
use super::block::{Block, CPU_PAGE, READ_WRITE};
use super::copy::Transfer;
use super::queue::{Role, Work};
use super::space::{Area, Kind, span};
use super::{Driver, Outcome, State, supported};
use crate::{Code, POISON};

const CPU: i32 = -1;
const NOWHERE: i32 = -2;

/// Which kernels lock the CPU out.
#[derive(Clone, Copy)]
pub(super) enum Scope {
    Global,
    Host,
    Stream(u64),
}

#[derive(Clone, Copy, Default)]
struct Hints {
    read_mostly: bool,
    preferred: Option<i32>,
    /// Bit 0 is the CPU, and the devices follow.
    accessed_by: u32,
    prefetched: Option<i32>,
    /// Who has a copy, with the bits of `accessed_by`. The CPU's own accesses are not seen.
    copies: u32,
}

fn bit(processor: i32) -> u32 {
    1 << (processor + 1)
}

impl Hints {
    /// A prefetch of read-mostly memory takes no copy away.
    fn arrive(&mut self, at: i32) {
        self.copies = bit(at) | if self.read_mostly { self.copies } else { 0 };
    }

    /// Accessed-by advice keeps memory where it is, but does not say where it first appears.
    fn touch(&mut self, device: i32, write: bool) {
        let stays = self.accessed_by & bit(device) != 0 && self.preferred != Some(device);
        self.copies = match self.copies {
            copies if self.read_mostly => bit(device) | if write { 0 } else { copies },
            copies if copies != 0 && (stays || copies == bit(device)) => copies,
            _ => bit(self.preferred.unwrap_or(device)),
        };
    }

    /// Which copy outlives read-mostly advice is open, unless one is at the preferred location.
    fn keep_one_copy(&mut self) {
        let preferred = self.preferred.map_or(0, bit) & self.copies;
        let on_last_device = self.copies.checked_ilog2().map_or(0, |last| 1 << last);
        self.copies = if preferred == 0 { on_last_device } else { preferred };
    }
}

pub(super) struct Managed {
    scope: Scope,
    locked: bool,
    /// The hints from each address up to the next.
    hints: BTreeMap<u64, Hints>,
}

impl Managed {
    fn hints(&mut self, pages: Range<u64>) -> impl Iterator<Item = &mut Hints> {
        for cut in [pages.start, pages.end] {
            let before = self.hints.range(..=cut).next_back().map(|(_, hints)| *hints);
            self.hints.insert(cut, before.unwrap_or_default());
        }
        self.hints.range_mut(pages).map(|(_, hints)| hints)
    }
}

fn whole_pages(address: u64, bytes: u64) -> Range<u64> {
    address & !(CPU_PAGE - 1)..(address + bytes).next_multiple_of(CPU_PAGE)
}

impl State {
    /// The managed allocation that holds a range, which is not empty.
    fn managed(&mut self, call: &str, address: u64, bytes: u64) -> Outcome<&mut Managed> {
        let area = self.memory.area(address).filter(|area| matches!(area.kind, Kind::Managed(_)));
        let start = area.filter(|area| bytes > 0 && bytes <= area.range.end - address);
        let Some(start) = start.map(|area| area.range.start) else {
            let why = format!("{call} of {bytes} bytes at {address:#x}: not within managed memory");
            return self.refuse(Code::INVALID_VALUE, why);
        };
        match self.memory.areas.get_mut(&start).map(|area| &mut area.kind) {
            Some(Kind::Managed(managed)) => Ok(managed),
            _ => Err(Code::INVALID_VALUE),
        }
    }

    /// A location as the older calls name it. A device must have concurrent access.
    fn processor(&self, location: Location) -> Outcome<i32> {
        match location.kind {
            Location::DEVICE if !self.config.concurrent => Err(Code::INVALID_DEVICE),
            Location::DEVICE => self.device(location.id).map(|_| location.id),
            Location::HOST | Location::HOST_NUMA | Location::HOST_NUMA_CURRENT => Ok(CPU),
            _ => Err(Code::INVALID_VALUE),
        }
    }

    /// Changes the hints of a range, if it is managed memory.
    fn change_hints(&mut self, range: Range<u64>, change: impl FnMut(&mut Hints)) {
        let area = self.memory.areas.range_mut(..=range.start).next_back().map(|(_, area)| area);
        if let Some(Area { kind: Kind::Managed(managed), .. }) =
            area.filter(|area| area.range.contains(&range.start))
        {
            managed.hints(whole_pages(range.start, range.end - range.start)).for_each(change);
        }
    }

    /// Carries out a prefetch, or with no target a discard.
    pub(super) fn migrate(&mut self, range: Range<u64>, to: Option<i32>) {
        self.change_hints(range, |hints| match to {
            Some(to) => hints.arrive(to),
            None => hints.copies = 0,
        });
    }

    pub(super) fn touch_managed(&mut self, range: Range<u64>, device: usize, write: bool) {
        self.change_hints(range, |hints| hints.touch(device as i32, write));
    }

    /// The bytes of managed memory that have a copy on a device.
    pub(crate) fn managed_on(&self, device: usize) -> u64 {
        let on_device = |area: &Area| {
            let Kind::Managed(Managed { hints, .. }) = &area.kind else { return 0 };
            let runs = hints.iter().zip(hints.keys().skip(1));
            let held = runs.filter(|((_, hints), _)| hints.copies & bit(device as i32) != 0);
            held.map(|((start, _), end)| end - start).sum()
        };
        self.memory.areas.values().map(on_device).sum()
    }

    pub(super) fn attach(&mut self, address: u64, scope: Scope) {
        if let Ok(managed) = self.managed("cuStreamAttachMemAsync", address, 1) {
            managed.scope = scope;
        }
        self.guard_managed();
    }

    /// Locks the CPU out of the memory that queued kernels own, and lets it into the rest.
    pub(super) fn guard_managed(&mut self) {
        if self.config.concurrent {
            return;
        }
        let any_kernels = self.streams.values().any(|stream| stream.has_kernels());
        for area in self.memory.areas.values_mut() {
            let Kind::Managed(managed) = &mut area.kind else { continue };
            let locked = match managed.scope {
                Scope::Global => any_kernels,
                Scope::Host => false,
                Scope::Stream(id) => self.streams.get(&id).map_or(any_kernels, |s| s.has_kernels()),
            };
            if let [seen, _] = &area.blocks[..]
                && std::mem::replace(&mut managed.locked, locked) != locked
            {
                seen.protect(
                    seen.start,
                    seen.bytes,
                    if locked { libc::PROT_NONE } else { READ_WRITE },
                );
            }
        }
    }
}

/// The location that the older calls mean by a device number.
pub(super) fn ordinal(device: i32) -> Location {
    Location { kind: if device == CPU { Location::HOST } else { Location::DEVICE }, id: device }
}

pub(super) fn alloc(d: &mut Driver, out: Out<u64>, bytes: u64, flags: u32) -> Outcome {
    supported(d.config.managed)?;
    out.put(0)?;
    d.require(
        bytes > 0 && matches!(flags, 1 | 2),
        "cuMemAllocManaged of 0 bytes or with bad flags",
    )?;
    let blocks = if d.config.concurrent {
        vec![Block::private(bytes)?]
    } else {
        // Such platforms cannot oversubscribe.
        let managed = d.memory.areas.values().filter(|area| matches!(area.kind, Kind::Managed(_)));
        let held: u64 = managed.map(|area| area.range.end - area.range.start).sum();
        if bytes > d.config.memory.saturating_sub(held) {
            return Err(Code::OUT_OF_MEMORY);
        }
        let (seen, memory) = (Block::addresses(bytes)?, Block::shared(bytes)?);
        seen.show(seen.start, bytes, &memory)?;
        vec![seen, memory]
    };
    let (start, bytes_at) = (blocks[0].start, blocks[blocks.len() - 1].start);
    let scope = if flags == 1 { Scope::Global } else { Scope::Host };
    let managed = Managed { scope, locked: false, hints: BTreeMap::new() };
    d.add_area(span(start, bytes), bytes_at, Kind::Managed(managed), blocks);
    d.guard_managed();
    out.put(start)
}

pub(super) fn prefetch(
    d: &mut Driver,
    address: u64,
    bytes: u64,
    to: Location,
    flags: u32,
    stream: u64,
) -> Outcome {
    let stream = d.stream(stream)?;
    d.require(flags == 0, "cuMemPrefetchAsync with flags")?;
    d.require_no_capture(stream, "cuMemPrefetchAsync")?;
    if !d.config.concurrent {
        return Err(Code::INVALID_DEVICE);
    }
    let to = d.processor(to)?;
    let hints = d.managed("cuMemPrefetchAsync", address, bytes)?.hints(whole_pages(address, bytes));
    hints.for_each(|hints| hints.prefetched = Some(to));
    let range = span(address, bytes);
    d.enqueue(stream, Work::Migrate { range: range.clone(), to: Some(to) }, vec![range]);
    Ok(())
}

pub(super) fn advise(
    d: &mut Driver,
    address: u64,
    bytes: u64,
    advice: u32,
    at: Location,
) -> Outcome {
    d.require((1..=6).contains(&advice), "cuMemAdvise with unknown advice")?;
    let whole_side = matches!(at.kind, Location::DEVICE | Location::HOST);
    d.require(advice < 5 || whole_side, "accessed-by advice for a NUMA node")?;
    let at = if matches!(advice, 3 | 5 | 6) { d.processor(at)? } else { CPU };
    for hints in d.managed("cuMemAdvise", address, bytes)?.hints(whole_pages(address, bytes)) {
        match advice {
            1 => hints.read_mostly = true,
            2 => {
                hints.read_mostly = false;
                hints.keep_one_copy();
            }
            3 | 4 => hints.preferred = (advice == 3).then_some(at),
            5 => hints.accessed_by |= bit(at),
            _ => hints.accessed_by &= !bit(at),
        }
    }
    Ok(())
}

pub(super) fn attribute(
    d: &mut Driver,
    out: Out<i32>,
    size: u64,
    which: u32,
    address: u64,
    bytes: u64,
) -> Outcome {
    let sized = if which == 3 { size > 0 && size.is_multiple_of(4) } else { size == 4 };
    d.require(sized, "cuMemRangeGetAttribute with the wrong size")?;
    let managed = d.managed("cuMemRangeGetAttribute", address, bytes)?;
    let all: Vec<Hints> = managed.hints(whole_pages(address, bytes)).map(|hints| *hints).collect();
    let common = |field: fn(&Hints) -> Option<i32>| {
        field(&all[0]).filter(|first| all.iter().all(|hints| field(hints) == Some(*first)))
    };
    let (preferred, prefetched) =
        (common(|hints| hints.preferred), common(|hints| hints.prefetched));
    let kind = |at: Option<i32>| at.map_or(0, |at| ordinal(at).kind as i32);
    match which {
        1 => out.put(all.iter().all(|hints| hints.read_mostly).into()),
        2 | 6 => out.put(preferred.unwrap_or(NOWHERE)),
        3 => {
            let by = all.iter().fold(u32::MAX, |by, hints| by & hints.accessed_by);
            let mut processors = (0..31).filter(|bit| by & 1 << bit != 0).map(|bit| bit - 1);
            (0..size / 4)
                .try_for_each(|slot| out.put_at(slot, processors.next().unwrap_or(NOWHERE)))
        }
        4 | 8 => out.put(prefetched.unwrap_or(NOWHERE)),
        5 => out.put(kind(preferred)),
        7 => out.put(kind(prefetched)),
        _ => Err(Code::INVALID_VALUE),
    }
}

pub(super) fn attach(d: &mut Driver, stream: u64, address: u64, bytes: u64, flags: u32) -> Outcome {
    let stream = d.stream(stream)?;
    d.managed("cuStreamAttachMemAsync", address, 1)?;
    let range = d.memory.areas.get(&address).map(|area| area.range.clone());
    let whole = range.is_some_and(|range| bytes == 0 || range == span(address, bytes));
    d.require(whole, "cuStreamAttachMemAsync of part of an allocation")?;
    let scope = match flags {
        1 => Scope::Global,
        2 => Scope::Host,
        4 if d.streams[&stream].role != Role::Legacy => Scope::Stream(stream),
        _ => {
            return d.refuse(Code::INVALID_VALUE, "attaching with bad flags or to the null stream");
        }
    };
    d.enqueue(stream, Work::Attach { address, scope }, vec![span(address, 1)]);
    Ok(())
}

/// Checks what the batch calls share, and returns the stream and each address and size.
fn batch(
    d: &mut Driver,
    lists: (In<u64>, In<u64>),
    count: u64,
    flags: u64,
    stream: u64,
) -> Outcome<(u64, Vec<(u64, u64)>)> {
    let stream = d.stream(stream)?;
    let valid = count > 0 && flags == 0 && d.streams[&stream].role != Role::Legacy;
    d.require(valid, "a batch that is empty, has flags or is on the legacy stream")?;
    d.require_no_capture(stream, "a batch")?;
    supported(d.config.concurrent)?;
    let entries: Vec<_> = lists.0.list(count)?.into_iter().zip(lists.1.list(count)?).collect();
    for &(address, bytes) in &entries {
        d.managed("a batch", address, bytes)?;
    }
    Ok((stream, entries))
}

#[expect(clippy::too_many_arguments, reason = "the driver's signature")]
pub(super) fn prefetch_batch(
    d: &mut Driver,
    addresses: In<u64>,
    sizes: In<u64>,
    count: u64,
    locations: In<Location>,
    firsts: In<u64>,
    location_count: u64,
    flags: u64,
    stream: u64,
) -> Outcome {
    let (_, entries) = batch(d, (addresses, sizes), count, flags, stream)?;
    let (locations, firsts) = (locations.list(location_count)?, firsts.list(location_count)?);
    let ordered = firsts.is_sorted_by(|a, b| a < b) && firsts.last() < Some(&count);
    d.require(firsts.first() == Some(&0) && ordered, "a batch with bad location indices")?;
    for (index, (address, bytes)) in (0..).zip(entries) {
        let to = locations[firsts.partition_point(|first| *first <= index) - 1];
        prefetch(d, address, bytes, to, 0, stream)?;
        d.logged_entries.extend([address, bytes, to.word()]);
    }
    Ok(())
}

/// Poisons whole CPU pages, the most that a driver could lose.
pub(super) fn discard_batch(
    d: &mut Driver,
    addresses: In<u64>,
    sizes: In<u64>,
    count: u64,
    flags: u64,
    stream: u64,
) -> Outcome {
    let (stream, entries) = batch(d, (addresses, sizes), count, flags, stream)?;
    for (address, bytes) in entries {
        let mut pages = whole_pages(address, bytes);
        pages.end = d.memory.area(address).map_or(pages.end, |area| area.range.end.min(pages.end));
        let poison = Transfer::fill(d.stream_device(stream), pages.clone(), &[POISON]);
        d.enqueue(stream, Work::Transfer(poison), vec![pages.clone()]);
        d.enqueue(stream, Work::Migrate { range: pages, to: None }, Vec::new());
        d.logged_entries.extend([address, bytes]);
    }
    Ok(())
}

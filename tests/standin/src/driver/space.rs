//! The address space as the driver knows it: what lies where, who may use it, and what it costs.

use std::collections::BTreeMap;
use std::ops::Range;

use super::block::{self, Block};
use super::managed::Managed;
use super::order::{Actor, Clock, Stamp};
use super::races::Users;
use super::vmm::{Handle, Mapping, Reservation};
use super::{Outcome, State};
use crate::config::MAX_DEVICES;
use crate::{Code, Usage};

#[derive(Default)]
pub(crate) struct Space {
    pub device_use: [Usage; MAX_DEVICES],
    pub pinned_use: Usage,
    /// By first address. They never overlap.
    pub(super) areas: BTreeMap<u64, Area>,
    pub(super) reservations: BTreeMap<u64, Reservation>,
    pub(super) handles: BTreeMap<u64, Handle>,
    pub(super) users: Users,
}

pub(super) struct Area {
    pub range: Range<u64>,
    /// Where the driver itself reaches the first byte.
    pub bytes_at: u64,
    pub context: u64,
    /// The logical time at which it appeared.
    pub born: u64,
    pub kind: Kind,
    pub blocks: Vec<Block>,
    /// The last work of each stream that used it through these addresses.
    used_by: Vec<Stamp>,
}

/// Who is to free device memory.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Holder {
    Program,
    Pool(u64),
    /// It stays for every later launch of the graph.
    Graph,
    /// A module's variable, or memory whose free is queued.
    Driver,
}

pub(super) enum Kind {
    Device { device: usize, holder: Holder },
    Pinned,
    Registered { read_only: bool },
    Managed(Managed),
    Mapped(Mapping),
}

/// Who touches memory.
#[derive(Clone, Copy)]
pub(super) enum Agent {
    /// A copy or memset on this device.
    Engine(usize),
    /// A kernel that a real device could have started at the logical time `since`.
    Kernel { device: usize, peers: u32, since: u64 },
}

impl Agent {
    pub fn device(self) -> usize {
        let (Self::Engine(device) | Self::Kernel { device, .. }) = self;
        device
    }
}

impl Space {
    pub(super) fn area(&self, address: u64) -> Option<&Area> {
        self.overlapping(address..address.saturating_add(1))
    }

    pub(super) fn overlapping(&self, range: Range<u64>) -> Option<&Area> {
        let (_, area) = self.areas.range(..range.end).next_back()?;
        (area.range.end > range.start).then_some(area)
    }

    pub(super) fn reservation(&self, address: u64) -> Option<&Reservation> {
        let (_, reservation) = self.reservations.range(..=address).next_back()?;
        reservation.range.contains(&address).then_some(reservation)
    }

    /// Whether an address is ordinary host memory, unknown to the driver.
    pub(super) fn is_pageable(&self, address: u64) -> bool {
        self.area(address).is_none() && self.reservation(address).is_none()
    }

    /// The device whose memory lies at an area, or `None` for host and managed memory.
    pub(super) fn owner(&self, area: &Area) -> Option<usize> {
        match &area.kind {
            Kind::Device { device, .. } => Some(*device),
            Kind::Mapped(mapping) => self.handles[&mapping.handle].device,
            _ => None,
        }
    }

    pub(super) fn usage(&mut self, device: Option<usize>) -> &mut Usage {
        device.map_or(&mut self.pinned_use, |device| &mut self.device_use[device])
    }

    pub(super) fn remove(&mut self, address: u64) {
        let Some(area) = self.areas.remove(&address) else { return };
        let bytes = area.range.end - area.range.start;
        if !matches!(area.kind, Kind::Mapped(_)) {
            self.users.forget(span(area.bytes_at, bytes));
        }
        match area.kind {
            Kind::Device { device, .. } => self.device_use[device].current -= bytes,
            Kind::Pinned | Kind::Registered { .. } => self.pinned_use.current -= bytes,
            Kind::Managed(_) => {}
            Kind::Mapped(mapping) => self.drop_reference(mapping.handle),
        }
        drop(area.blocks);
    }

    pub(super) fn leaks(&self) -> impl Iterator<Item = String> {
        let leak = |what, range: &Range<u64>| {
            format!("leaked {what}: {} bytes at {:#x}", range.end - range.start, range.start)
        };
        let areas = self.areas.values().filter_map(move |area| {
            let what = match area.kind {
                Kind::Device { holder: Holder::Graph | Holder::Driver, .. } => return None,
                Kind::Device { .. } => "device memory",
                Kind::Pinned => "pinned memory",
                Kind::Registered { .. } => "registration",
                Kind::Managed(_) => "managed memory",
                Kind::Mapped(_) => "mapping",
            };
            Some(leak(what, &area.range))
        });
        let handles = self.handles.iter().filter(|(_, handle)| !handle.released);
        areas
            .chain(self.reservations.values().map(move |r| leak("reservation", &r.range)))
            .chain(handles.map(|(id, _)| format!("leaked memory handle {id:#x}")))
    }
}

impl State {
    /// Makes memory with `make`, if a device (or for `None` the pinned limit) has room for it.
    pub(super) fn charge<T>(
        &mut self,
        device: Option<usize>,
        bytes: u64,
        make: impl FnOnce() -> Outcome<T>,
    ) -> Outcome<T> {
        let limit = if device.is_some() { self.config.memory } else { self.config.pinned };
        let usage = self.memory.usage(device);
        let total = usage.current.checked_add(bytes).filter(|total| *total <= limit);
        let (total, made) = (total.ok_or(Code::OUT_OF_MEMORY)?, make()?);
        *usage = Usage { current: total, peak: usage.peak.max(total) };
        Ok(made)
    }

    pub(super) fn add_area(
        &mut self,
        range: Range<u64>,
        bytes_at: u64,
        kind: Kind,
        blocks: Vec<Block>,
    ) {
        let (context, born) = (super::context::current(), self.tick());
        let area = Area { range, bytes_at, context, born, kind, blocks, used_by: Vec::new() };
        self.memory.areas.insert(area.range.start, area);
    }

    /// The host addresses of the bytes in `range`, or why `agent` may not use them.
    pub(super) fn translate(
        &self,
        range: Range<u64>,
        agent: Agent,
        write: bool,
    ) -> Result<Vec<Range<u64>>, String> {
        let verb = if write { "write" } else { "read" };
        let denied = |at: u64, why| format!("{verb} at {at:#x}, which {why}");
        if !range.is_empty() && self.memory.is_pageable(range.start) {
            if matches!(agent, Agent::Kernel { .. }) && !self.config.pageable {
                return Err(denied(range.start, "is not memory that the device knows"));
            }
            let usable = block::cpu_can(range.start, write) && block::cpu_can(range.end - 1, write);
            return if usable { Ok(vec![range]) } else { Err(denied(range.start, "is invalid")) };
        }
        let (mut pieces, mut at) = (Vec::new(), range.start);
        while at < range.end {
            let area = self.memory.area(at).ok_or_else(|| denied(at, "is not mapped"))?;
            self.permits(area, agent, write).map_err(|why| denied(at, why))?;
            let end = area.range.end.min(range.end);
            if end < range.end && !matches!(area.kind, Kind::Mapped(_)) {
                return Err(denied(end, "is past the end of an allocation or registration"));
            }
            let host = area.bytes_at + (at - area.range.start);
            pieces.push(host..host + (end - at));
            at = end;
        }
        Ok(pieces)
    }

    fn permits(&self, area: &Area, agent: Agent, write: bool) -> Result<(), &'static str> {
        let mut usable_since = area.born;
        match (&area.kind, agent) {
            (Kind::Registered { read_only: true }, _) if write => {
                return Err("is registered read-only");
            }
            (Kind::Device { device: owner, .. }, Agent::Kernel { device, peers, .. })
                if *owner != device && peers & 1 << owner == 0 =>
            {
                return Err("is on another device, without peer access");
            }
            (Kind::Mapped(mapping), _) => {
                // The driver routes a copy through the device that owns the memory.
                let (device, owner) = match agent {
                    Agent::Engine(device) => (device, self.memory.owner(area)),
                    Agent::Kernel { device, .. } => (device, None),
                };
                let granted = |device| mapping.granted_since(device, write);
                usable_since = granted(device)
                    .or_else(|| granted(owner?))
                    .ok_or("cuMemSetAccess has not opened to this device")?;
            }
            _ => {}
        }
        match agent {
            Agent::Kernel { since, .. } if usable_since > since => {
                Err("was mapped or remapped after the kernel could have started")
            }
            _ => Ok(()),
        }
    }

    /// As [`translate`](Self::translate), and notes the access if queued work makes it.
    fn access(
        &mut self,
        range: Range<u64>,
        agent: Agent,
        actor: Option<&Actor>,
        write: bool,
    ) -> Result<Vec<Range<u64>>, String> {
        let pieces = self.translate(range.clone(), agent, write)?;
        self.touch_managed(range.clone(), agent.device(), write);
        let Some(actor) = actor.filter(|_| self.config.races) else { return Ok(pieces) };
        let mut at = range.start;
        for piece in &pieces {
            let Some(start) = self.memory.area(at).map(|area| area.range.start) else { break };
            let used_by = &mut self.memory.areas.get_mut(&start).expect("just found").used_by;
            used_by.retain(|earlier| !actor.clock.covers(*earlier));
            used_by.push(actor.stamp);
            if let Some(rival) = self.memory.users.touch(piece.clone(), actor, write)
                && std::mem::replace(&mut self.last_racer, actor.stamp.time) != actor.stamp.time
            {
                let (name, verb) = (actor.stamp.name, if write { "writes" } else { "reads" });
                self.violation(format_args!(
                    "a race: {name} {verb} {} bytes at {at:#x}, and nothing orders it with {} on \
                     another stream",
                    piece.end - piece.start,
                    rival.name
                ));
            }
            at += piece.end - piece.start;
        }
        Ok(pieces)
    }

    /// Reports work that has used the areas which start in `range`, and that `known` does not cover.
    pub(super) fn report_use(&mut self, call: &str, range: Range<u64>, known: &Clock) {
        let mut users = self.memory.areas.range(range.clone()).flat_map(|(_, area)| &area.used_by);
        if let Some(&Stamp { name, .. }) = users.find(|user| !known.covers(**user)) {
            let at = range.start;
            self.violation(format_args!("a race: {call} at {at:#x}, which {name} may still use"));
        }
    }

    pub(super) fn load(
        &mut self,
        address: u64,
        out: &mut [u8],
        agent: Agent,
        actor: Option<&Actor>,
    ) -> Result<(), String> {
        let mut to = out.as_mut_ptr();
        for piece in self.access(span(address, out.len() as u64), agent, actor, false)? {
            let bytes = (piece.end - piece.start) as usize;
            // SAFETY: the pieces are readable, and their sizes add up to that of `out`.
            unsafe {
                to.copy_from(piece.start as *const u8, bytes);
                to = to.add(bytes);
            }
        }
        Ok(())
    }

    pub(super) fn store(
        &mut self,
        address: u64,
        data: &[u8],
        agent: Agent,
        actor: Option<&Actor>,
    ) -> Result<(), String> {
        let mut from = data.as_ptr();
        for piece in self.access(span(address, data.len() as u64), agent, actor, true)? {
            let bytes = (piece.end - piece.start) as usize;
            // SAFETY: the pieces are writable, and their sizes add up to that of `data`.
            unsafe {
                from.copy_to(piece.start as *mut u8, bytes);
                from = from.add(bytes);
            }
        }
        Ok(())
    }
}

pub(super) fn span(address: u64, bytes: u64) -> Range<u64> {
    address..address.saturating_add(bytes)
}

//! The program's allocations on the device that is paged.

use std::collections::BTreeMap;
use std::ops::Range;

use um::{Device, Error, ErrorKind, Manager, Stream};
use um_core::program::{Block, Heap};
use um_exec::Outputs;

use crate::abi::{Address, Code, Handle, Outcome};
use crate::driver::{self, ask};
use crate::peephole::Peephole;
use crate::process::SETTINGS;
use crate::slabs::Slabs;
use crate::streams::Streams;
use crate::summary::{say, stop};
use crate::timer::Timer;

/// Who made an allocation, and so what ends it.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Context(Handle),
    Pool(Handle),
}

pub struct Allocation {
    /// Its addresses, which may be more than was asked for.
    pub room: Range<Address>,
    pub bytes: u64,
    pub id: u64,
    pub owner: Owner,
    /// `None` if it lies in a slab.
    block: Option<Block>,
    /// Whether it can leave the device, and so needs leases.
    pub paged: bool,
    /// The [`Pager::turn`] in which work first named it. Until then it holds no data.
    pub first_named: u64,
    pub last_named: u64,
}

pub struct Pager {
    pub timer: Option<Timer>,
    /// For the leases of calls that run nothing.
    pub own_stream: Stream,
    /// Made when paging begins, if the driver takes its kernel.
    pub peephole: Option<Peephole>,
    pub heap: Heap,
    pub manager: Manager,
    pub device: i32,
    /// The device's primary context, in which the manager works.
    pub context: Handle,
    pub addresses: Range<Address>,
    /// An address that is always mapped, and so known to the driver.
    pub resident: Address,
    pub budget: u64,
    /// Taken when they are written.
    pub outputs: Option<Outputs>,
    /// Counts the operations whose allocations were looked up.
    pub turn: u64,
    pub live_bytes: u64,
    /// The most that was live when work was queued. Libraries try huge sizes, and free them unused.
    pub peak_bytes: u64,
    pub frees: u64,
    allocations: BTreeMap<Address, Allocation>,
    made: u64,
    slabs: Slabs,
    paging: bool,
}

impl Pager {
    pub fn new(device: i32) -> Outcome<Self> {
        let context = ask!(|out| cuDevicePrimaryCtxRetain(out, device))?;
        let pager = Self::open(device, context).unwrap_or_else(|error| stop(&error));
        // SAFETY: this undoes the retain above. The manager has one of its own.
        unsafe { driver::cuDevicePrimaryCtxRelease_v2(device) }.map(|()| pager)
    }

    fn open(device: i32, context: Handle) -> um::Result<Self> {
        let outputs = SETTINGS.claim_outputs()?;
        let manager = outputs.recorded(SETTINGS.builder(device as usize)).build()?;
        let budget = manager.budget(Device(0))?;
        let heap = Heap::new(&manager)?;
        let resident = pinned_page(&heap, manager.page_size(), || Ok(()))?;
        Ok(Self {
            timer: SETTINGS.record.is_some().then(|| Timer::new(context)),
            addresses: heap.address()..heap.address() + heap.bytes(),
            slabs: Slabs::new(resident..resident + manager.page_size(), budget),
            own_stream: manager.stream()?,
            peephole: None,
            heap,
            manager,
            device,
            context,
            resident,
            budget,
            outputs: Some(outputs),
            turn: 0,
            live_bytes: 0,
            peak_bytes: 0,
            frees: 0,
            allocations: BTreeMap::new(),
            made: 0,
            paging: false,
        })
    }

    /// Whether operations must lease what they touch.
    pub fn is_leasing(&self) -> bool {
        self.paging || self.timer.is_some()
    }

    /// Whether an access with no lease could reach another page's bytes.
    pub fn is_guarding(&self) -> bool {
        self.paging && self.manager.is_exact()
    }

    /// Begins an operation's turn.
    pub fn next_turn(&mut self) {
        self.turn += 1;
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
    }

    pub fn holds(&self, address: Address) -> bool {
        self.addresses.contains(&address)
    }

    pub fn find(&mut self, address: Address) -> Option<&mut Allocation> {
        self.find_before(address).filter(|allocation| address < allocation.room.end)
    }

    /// The last allocation that starts at or before the address.
    pub fn find_before(&mut self, address: Address) -> Option<&mut Allocation> {
        self.allocations.range_mut(..=address).next_back().map(|(_, allocation)| allocation)
    }

    pub fn allocations(&mut self) -> impl Iterator<Item = &mut Allocation> {
        self.allocations.values_mut()
    }

    pub fn allocate(
        &mut self,
        bytes: u64,
        owner: Owner,
        streams: &mut Streams,
    ) -> um::Result<Range<Address>> {
        let mut wait = || wait_for_program(streams);
        let new_page = || pinned_page(&self.heap, self.manager.page_size(), &mut wait).ok();
        let taken = match self.slabs.take(bytes, new_page) {
            Some(room) => Ok((room, None)),
            None => self.heap.alloc(bytes, wait).map(|block| {
                let start = self.addresses.start + block.offset;
                (start..start + block.bytes, Some(block))
            }),
        };
        if !self.paging && self.heap.is_paging() {
            self.paging = true;
            self.peephole = driver::in_context(self.context, Peephole::new).ok();
            self.allocations().for_each(|allocation| allocation.first_named = 0);
        }
        let (room, block) = taken?;
        self.made += 1;
        self.live_bytes += bytes;
        let allocation = Allocation {
            room: room.clone(),
            bytes,
            id: self.made,
            owner,
            block,
            paged: block.is_some(),
            first_named: u64::MAX,
            last_named: 0,
        };
        self.allocations.insert(room.start, allocation);
        Ok(room)
    }

    /// Frees the allocation that starts at the address, if one does.
    pub fn free(
        &mut self,
        start: Address,
        streams: &mut Streams,
    ) -> um::Result<Option<Allocation>> {
        let Some(allocation) = self.allocations.remove(&start) else { return Ok(None) };
        self.live_bytes -= allocation.bytes;
        self.frees += u64::from(allocation.paged);
        match allocation.block {
            Some(block) if allocation.paged => self.heap.free(block)?,
            // The heap does not know the users of a block that is pinned.
            Some(block) => wait_for_program(streams).and_then(|()| self.heap.free(block))?,
            None => self.slabs.give_back(allocation.room.clone()),
        }
        Ok(Some(allocation))
    }

    /// Keeps the allocation at the address on the device until it is freed.
    pub fn pin(&mut self, address: Address) -> um::Result<()> {
        let paged = self.find(address).filter(|allocation| allocation.paged);
        if let Some(block) = paged.and_then(|allocation| allocation.block) {
            self.heap.pin(block)?;
            self.find(address).into_iter().for_each(|allocation| allocation.paged = false);
        }
        Ok(())
    }
}

impl Allocation {
    /// Notes that the operation of this turn touches it. Returns whether that is news.
    pub fn name(&mut self, turn: u64) -> bool {
        self.first_named = self.first_named.min(turn);
        std::mem::replace(&mut self.last_named, turn) != turn
    }
}

fn wait_for_program(streams: &mut Streams) -> um::Result<()> {
    let slow = "still waiting for the program's streams, to change what is paged. One that waits \
                for the host keeps that from happening";
    streams.wait_for_all(|| say(slow)).map_err(|Code(code)| {
        Error::new(
            ErrorKind::DeviceLost,
            format!("the program's kernels failed with CUDA error {code}"),
        )
    })
}

fn pinned_page(
    heap: &Heap,
    page_bytes: u64,
    wait: impl FnOnce() -> um::Result<()>,
) -> um::Result<Address> {
    let block = heap.alloc(page_bytes, wait)?;
    heap.pin(block).inspect_err(|_| drop(heap.free(block)))?;
    Ok(heap.address() + block.offset)
}

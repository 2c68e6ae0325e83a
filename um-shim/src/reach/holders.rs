//! The places outside a launch's arguments that hold pointers.
//!
//! | Place | How its pointers are known |
//! | --- | --- |
//! | Device memory that a copy filled | The copy is scanned as it passes |
//! | A module's variable | Likewise. Every launch counts as naming it |
//! | Pinned host memory | It is scanned at each launch that names it |
//! | A texture object | From the call that made it. Its handle counts as a pointer |
//! | Device memory that a kernel filled | It is read back: see [`Work`](crate::work::Work) |

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeMap;
use rustc_hash::FxHashMap;

use crate::abi::{Address, Handle};
use crate::driver::{self, MemoryKind};
use crate::pager::Pager;

/// Memory is scanned this much at a time, and only for as long as pointers turn up.
pub const WINDOW: u64 = 64 << 10;
/// No allocation lies outside these addresses.
const PLAUSIBLE: Range<u64> = 1 << 20..1 << 57;

/// Memory that the driver gave the program.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    Host,
    Device,
}

#[derive(Default)]
pub struct Holders {
    /// With their starts, which keeps neighbours apart.
    others: RangeMap<Address, (Address, Holder)>,
    /// The pointers in allocations, by where they are.
    stored: BTreeMap<Address, u64>,
    /// The pointers in module variables, by where they are.
    variables: BTreeMap<Address, u64>,
    pub textures: FxHashMap<u64, Address>,
    /// The memory that is bound to each texture reference, which any kernel may use.
    pub texture_references: FxHashMap<Handle, Address>,
}

/// Whether a table whose last pointer so far is at `last` may go on past `end`.
pub fn goes_on(last: Option<Address>, end: Address) -> bool {
    last.is_some_and(|last| end - last <= WINDOW / 4)
}

impl Holders {
    pub fn add(&mut self, start: Address, bytes: u64, holder: Holder) {
        if bytes > 0 {
            self.others.insert(start..start + bytes, (start, holder));
        }
    }

    pub fn remove(&mut self, start: Address) {
        if let Some((room, _)) = self.find(start).filter(|(room, _)| room.start == start) {
            self.others.remove(room.clone());
            self.erase(room);
        }
    }

    pub fn find(&self, address: Address) -> Option<(Range<Address>, Holder)> {
        self.others.get_key_value(&address).map(|(room, (_, holder))| (room.clone(), *holder))
    }

    /// The address that a word could stand for.
    pub fn address_of(&self, word: u64) -> Option<Address> {
        let texture = if self.textures.is_empty() { None } else { self.textures.get(&word) };
        texture.copied().or(PLAUSIBLE.contains(&word).then_some(word))
    }

    /// Whether the word lies in memory that a kernel could use. Handles of textures do not count:
    /// they are small numbers, which ordinary data is full of.
    pub fn is_address(&self, word: u64, pager: &Pager) -> bool {
        PLAUSIBLE.contains(&word) && (pager.holds(word) || self.others.contains_key(&word))
    }

    fn is_pointer(&self, word: u64, pager: &Pager) -> bool {
        self.address_of(word).is_some_and(|address| self.is_address(address, pager))
    }

    pub fn stored(&self, memory: Range<Address>) -> impl Iterator<Item = u64> {
        self.stored.range(memory).map(|(_, word)| *word)
    }

    /// The pointers that any kernel can reach.
    pub fn everywhere(&self) -> Vec<u64> {
        self.variables.values().chain(self.texture_references.values()).copied().collect()
    }

    /// Forgets the pointers in memory that was overwritten or freed.
    pub fn erase(&mut self, memory: Range<Address>) {
        for map in [&mut self.stored, &mut self.variables] {
            while let Some((&at, _)) = map.range(memory.clone()).next() {
                map.remove(&at);
            }
        }
    }

    /// Notes the pointers that a copy carries. Returns whether its source is known to be readable.
    pub fn copied(&mut self, to: Address, from: Address, bytes: u64, pager: &Pager) -> bool {
        let on_device = |address| {
            pager.holds(address) || self.find(address).is_some_and(|(_, is)| is == Holder::Device)
        };
        let known = |map: &BTreeMap<Address, u64>| -> Vec<(Address, u64)> {
            map.range(from..from + bytes).map(|(at, word)| (*at, *word)).collect()
        };
        let on_host = match on_device(from) {
            true => None,
            // The words that will be aligned when they arrive.
            false => self.pointers_on_host(from + to.wrapping_neg() % 8..from + bytes, pager),
        };
        let readable = pager.holds(from) || on_host.is_some();
        let pointers =
            on_host.unwrap_or_else(|| [known(&self.stored), known(&self.variables)].concat());
        let in_allocation = on_device(to);
        self.erase(to..to + bytes);
        let moved = pointers.iter().map(|(at, word)| (to + (at - from), *word));
        if in_allocation {
            self.stored.extend(moved);
        } else if !pointers.is_empty() && driver::memory_kind(to) == MemoryKind::Device {
            self.variables.extend(moved);
        }
        readable
    }

    /// The pointers at the start of host memory, and where they are. `None` if it cannot be read.
    pub fn pointers_on_host(
        &self,
        memory: Range<Address>,
        pager: &Pager,
    ) -> Option<Vec<(Address, u64)>> {
        let (mut pointers, mut start) = (Vec::new(), memory.start);
        loop {
            let words = read_words(start, memory.end.saturating_sub(start).min(WINDOW));
            if words.is_empty() {
                return (start > memory.start).then_some(pointers);
            }
            let placed = (start..).step_by(8).zip(words.iter().copied());
            pointers.extend(placed.filter(|(_, word)| self.is_pointer(*word, pager)));
            start += 8 * words.len() as u64;
            if !goes_on(pointers.last().map(|(at, _)| *at), start) {
                return Some(pointers);
            }
        }
    }
}

/// As many whole words of these bytes as can be read. The system call cannot fault on an address
/// that is not the host's, or that the program has unmapped.
fn read_words(start: Address, bytes: u64) -> Vec<u64> {
    let count = bytes as usize / 8;
    let mut words = Vec::<u64>::with_capacity(count);
    let local = libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len: 8 * count };
    let remote = libc::iovec { iov_base: start as _, iov_len: 8 * count };
    // SAFETY: the call writes at most the vector's capacity, and says how much it wrote.
    unsafe {
        let read = libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0);
        words.set_len(read.max(0) as usize / 8);
    }
    words
}

//! Finding the allocations that a launch can touch.
//!
//! Any aligned word of its arguments that lies in an allocation names that allocation. Pointers
//! also travel through memory, so whatever is named is searched in turn: see [`Holders`].

mod graphs;
mod holders;
mod kernels;

use std::ops::Range;

use rustc_hash::FxHashSet;
use um_core::program::Use;

pub use self::graphs::{Content, Graphs, Node};
pub use self::holders::{Holder, Holders, WINDOW, goes_on};
pub use self::kernels::{Conduct, Kernels, key_of};
use crate::abi::Address;
use crate::pager::Pager;

/// Ranges of the heap, as offsets.
pub type Uses = Vec<(Range<u64>, Use)>;

/// Device memory in which a kernel may have left pointers.
#[derive(Clone)]
pub struct Table {
    pub start: Address,
    /// The allocation that it is in.
    pub holder: Range<Address>,
}

/// The search for one launch.
#[derive(Default)]
pub struct Search {
    /// The paged allocations that were found.
    pub uses: Uses,
    /// Where to look for tables, if that is wanted.
    pub tables: Option<Vec<Table>>,
    seen: FxHashSet<Address>,
    pending: Vec<u64>,
}

impl Search {
    /// Follows each word that is a pointer, as far as is known without asking the device.
    pub fn follow(&mut self, words: &[u64], pager: &mut Pager, holders: &Holders) {
        for &word in words {
            self.name(word, pager, holders);
            while let Some(word) = self.pending.pop() {
                self.name(word, pager, holders);
            }
        }
    }

    fn name(&mut self, word: u64, pager: &mut Pager, holders: &Holders) {
        let Some(address) = holders.address_of(word) else { return };
        if pager.holds(address) {
            let (turn, base) = (pager.turn, pager.addresses.start);
            // A pointer just past the end counts, where no other allocation starts.
            let before = pager.find_before(address);
            let Some(allocation) = before.filter(|found| address <= found.room.end) else { return };
            let room = allocation.room.clone();
            if allocation.name(turn) {
                self.pending.extend(holders.stored(room.clone()));
                if allocation.paged {
                    self.uses.push((room.start - base..room.end - base, Use::Write));
                }
            }
            if allocation.first_named < turn {
                let holder = room.start..room.start + allocation.bytes;
                for start in [room.start, address] {
                    self.suspect(Table { start, holder: holder.clone() });
                }
            }
        } else if let Some((room, holder)) = holders.find(address) {
            if holder == Holder::Host {
                if self.seen.insert(address) {
                    let found = holders.pointers_on_host(address..room.end, pager);
                    self.pending.extend(found.into_iter().flatten().map(|(_, word)| word));
                }
                return;
            }
            // Set apart from the tables' starts, which are even.
            if self.seen.insert(room.start | 1) {
                self.pending.extend(holders.stored(room.clone()));
            }
            self.suspect(Table { start: address, holder: room });
        }
    }

    /// Adds a place to look, unless it has been added before.
    pub fn suspect(&mut self, mut table: Table) {
        let Some(tables) = &mut self.tables else { return };
        table.start = table.start.next_multiple_of(8);
        if table.start + 8 <= table.holder.end && self.seen.insert(table.start) {
            tables.push(table);
        }
    }
}

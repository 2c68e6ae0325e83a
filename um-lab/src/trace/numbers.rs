//! Numbers a trace's ids in the order of their first use.
//!
//! Replay waits mostly for the cache and TLB misses of this lookup. So small ids index an array,
//! the rest go through a hash table with one line to fetch for each, both lie in huge pages, and each
//! line is fetched some ids before it is needed. A `HashMap` allows none of it.

use std::hash::{BuildHasher, RandomState};

use memmap2::MmapMut;
use um_core::cache::warm;
use um_core::{Error, ErrorKind, Result};

/// A page's number and some flags, in the form that is kept between runs.
pub(crate) type Word = u32;

/// Ids below this index the array, which costs memory only where it is touched.
const SMALL_IDS: u64 = 1 << 23;
const GROUP: usize = 1024;
/// How many ids before its turn an id's line is fetched.
const NOTICE: usize = 64;

/// The halves of an id, then its number plus 1. All zeros is a vacant slot.
type Slot = [u32; 3];

pub(super) struct Numbers {
    /// The id of each number.
    pub ids: Vec<u64>,
    /// For each small id, its number plus 1, or 0.
    small: MmapMut,
    /// Open addressing with linear probing, at most half full.
    slots: MmapMut,
    hashed: usize,
    /// Random, so that no file can aim its ids at one slot. Numbers do not depend on it.
    seed: u64,
}

fn zeros<T>(count: usize) -> Result<MmapMut> {
    let memory = MmapMut::map_anon(count * size_of::<T>()).map_err(|cause| {
        Error::with_source(ErrorKind::OutOfHostMemory, "no memory for the table of pages", cause)
    })?;
    // Only a hint; some kernels have no huge pages.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

fn home(id: u64, seed: u64, slots: &[Slot]) -> usize {
    let fold = |a: u64, b: u64| {
        let product = u128::from(a) * u128::from(b);
        product as u64 ^ (product >> 64) as u64
    };
    let hash = fold(id ^ seed, 0x9e37_79b9_7f4a_7c15).wrapping_mul(0xd6e8_feb8_6659_fd93);
    // The high bits keep the slots' order when the table grows, so growing writes in sequence.
    (hash >> (u64::BITS - slots.len().trailing_zeros())) as usize
}

fn id_of(slot: &Slot) -> u64 {
    u64::from(slot[0]) | u64::from(slot[1]) << 32
}

/// The place of `id`'s number, searching from `at`. A vacant slot is claimed for it.
#[inline]
fn probe(slots: &mut [Slot], mut at: usize, id: u64) -> &mut u32 {
    while id_of(&slots[at]) != id {
        if slots[at][2] == 0 {
            slots[at] = [id as u32, (id >> 32) as u32, 0];
            break;
        }
        at = (at + 1) & (slots.len() - 1);
    }
    &mut slots[at][2]
}

impl Numbers {
    pub fn new() -> Result<Self> {
        let (small, slots) = (zeros::<u32>(SMALL_IDS as usize)?, zeros::<Slot>(8 * GROUP)?);
        Ok(Self { ids: Vec::new(), small, slots, hashed: 0, seed: RandomState::new().hash_one(0) })
    }

    /// Adds each id's number to its word.
    pub fn assign(&mut self, ids: &[u64], words: &mut [Word]) -> Result<()> {
        for (ids, words) in ids.chunks(GROUP).zip(words.chunks_mut(GROUP)) {
            if (self.hashed + GROUP) * 2 * size_of::<Slot>() > self.slots.len() {
                self.grow()?;
            }
            let small: &mut [u32] = bytemuck::cast_slice_mut(&mut self.small);
            let slots: &mut [Slot] = bytemuck::cast_slice_mut(&mut self.slots);
            let mut homes = [0; NOTICE];
            for turn in 0..ids.len() + NOTICE {
                let at = homes[turn % NOTICE];
                match ids.get(turn) {
                    Some(&id @ ..SMALL_IDS) => warm(small, id as usize),
                    Some(&id) => {
                        let at = home(id, self.seed, slots);
                        homes[turn % NOTICE] = at;
                        // A search often goes on into the next line.
                        warm(slots, at);
                        warm(slots, at + 2);
                    }
                    None => {}
                }
                let Some(due) = turn.checked_sub(NOTICE) else { continue };
                let id = ids[due];
                let number =
                    if id < SMALL_IDS { &mut small[id as usize] } else { probe(slots, at, id) };
                if *number == 0 {
                    self.ids.push(id);
                    self.hashed += usize::from(id >= SMALL_IDS);
                    *number = self.ids.len() as u32;
                }
                words[due] |= *number - 1;
            }
        }
        Ok(())
    }

    /// The number of an id, if it has one.
    pub fn find(&self, id: u64) -> Option<Word> {
        if id < SMALL_IDS {
            return bytemuck::cast_slice::<_, u32>(&self.small)[id as usize].checked_sub(1);
        }
        let slots: &[Slot] = bytemuck::cast_slice(&self.slots);
        let (before, after) = slots.split_at(home(id, self.seed, slots));
        after.iter().chain(before).find(|slot| id_of(slot) == id || slot[2] == 0)?[2].checked_sub(1)
    }

    fn grow(&mut self) -> Result<()> {
        let old: &[Slot] = bytemuck::cast_slice(&self.slots);
        // Fresh memory is slow to get, so small tables skip a size.
        let factor = if old.len() < 1 << 20 { 4 } else { 2 };
        let mut larger = zeros::<Slot>(old.len() * factor)?;
        let slots: &mut [Slot] = bytemuck::cast_slice_mut(&mut larger);
        for slot in old.iter().filter(|slot| slot[2] != 0) {
            *probe(slots, home(id_of(slot), self.seed, slots), id_of(slot)) = slot[2];
        }
        self.slots = larger;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_and_large_ids_keep_their_numbers_as_the_table_grows() {
        let edges = [SMALL_IDS - 1, SMALL_IDS, u64::MAX];
        let ids: Vec<u64> = (0..9000u64).map(|n| n << (n % 2 * 40)).chain(edges).collect();
        let mut numbers = Numbers::new().unwrap();
        for _ in 0..2 {
            let mut words = vec![0; ids.len()];
            numbers.assign(&ids, &mut words).unwrap();
            assert!(words.into_iter().eq(0..9003));
        }
        assert_eq!(numbers.ids, ids);
    }
}

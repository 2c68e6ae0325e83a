//! Items in the order of their keys, at little more than the items' own size.
//!
//! A `BTreeMap` with an entry for each item takes over twice as much, and must store the keys. Here
//! it only finds a leaf, a tight `Vec` of neighbours, and the caller says what an item's key is.
//! Each leaf is filed under a lower bound of its keys, and only the leaf under 0 may be empty.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

const LEAF: usize = 128;
/// Leaves grow, and are searched, by this many items at a time.
const STEP: usize = 8;

#[derive(Debug)]
pub(crate) struct Sorted<T> {
    leaves: BTreeMap<u64, Vec<T>>,
    len: usize,
}

impl<T> Default for Sorted<T> {
    fn default() -> Self {
        Self { leaves: BTreeMap::new(), len: 0 }
    }
}

impl<T> Sorted<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, key: u64, key_of: impl Fn(&T) -> u64) -> Option<&T> {
        let (bound, leaf) = self.leaves.range(..=key).next_back()?;
        search(*bound, leaf, key, key_of).ok().map(|at| &leaf[at])
    }

    /// The items whose keys are at least `key`, lowest first.
    pub fn up_from(&self, key: u64, key_of: impl Fn(&T) -> u64) -> impl Iterator<Item = &T> {
        let first = self.leaves.range(..=key).next_back().map_or(&[][..], |(bound, leaf)| {
            &leaf[search(*bound, leaf, key, key_of).unwrap_or_else(|at| at)..]
        });
        // Most callers stop within the first leaf.
        let later = std::iter::once_with(move || self.leaves.range((Excluded(key), Unbounded)));
        first.iter().chain(later.flatten().flat_map(|(_, leaf)| leaf))
    }

    /// The items whose keys are at most `key`, highest first.
    pub fn down_from(&self, key: u64, key_of: impl Fn(&T) -> u64) -> impl Iterator<Item = &T> {
        let mut leaves = self.leaves.range(..=key).rev();
        let last = leaves.next().map_or(&[][..], |(bound, leaf)| {
            &leaf[..search(*bound, leaf, key, key_of).map_or_else(|at| at, |at| at + 1)]
        });
        last.iter().rev().chain(leaves.flat_map(|(_, leaf)| leaf.iter().rev()))
    }

    /// Adds the item, in place of any with the same key.
    pub fn insert(&mut self, item: T, key_of: impl Fn(&T) -> u64) {
        let key = key_of(&item);
        let leaf = match self.leaves.range_mut(..=key).next_back() {
            Some((_, leaf)) => leaf,
            None => self.leaves.entry(0).or_default(),
        };
        let at = match leaf.binary_search_by_key(&key, &key_of) {
            Ok(at) => return leaf[at] = item,
            Err(at) => at,
        };
        if leaf.len() == leaf.capacity() {
            leaf.reserve_exact(STEP);
        }
        leaf.insert(at, item);
        self.len += 1;
        if leaf.len() == LEAF {
            let upper = leaf.split_off(LEAF / 2);
            leaf.shrink_to_fit();
            self.leaves.insert(key_of(&upper[0]), upper);
        }
    }

    /// Takes out the item with this key, if there is one.
    pub fn remove(&mut self, key: u64, key_of: impl Fn(&T) -> u64) {
        if let Some((&bound, leaf)) = self.leaves.range_mut(..=key).next_back()
            && let Ok(at) = leaf.binary_search_by_key(&key, key_of)
        {
            leaf.remove(at);
            self.len -= 1;
            if !tighten(bound, leaf) {
                self.leaves.remove(&bound);
            }
        }
    }

    /// Visits the items in order and drops those that `keep` refuses. It must not change a key.
    pub fn retain(&mut self, mut keep: impl FnMut(&mut T) -> bool) {
        self.len = 0;
        self.leaves.retain(|&bound, leaf| {
            leaf.retain_mut(&mut keep);
            self.len += leaf.len();
            tighten(bound, leaf)
        });
    }
}

/// The place in a leaf that has `key`, or else the place where it belongs.
fn search<T>(bound: u64, leaf: &[T], key: u64, key_of: impl Fn(&T) -> u64) -> Result<usize, usize> {
    // Consecutive keys, the usual case for pages, need no search.
    let guess = (key - bound) as usize;
    if leaf.get(guess).is_some_and(|item| key_of(item) == key) {
        return Ok(guess);
    }
    // These loads can all miss the cache at once, where those of a binary search take turns.
    let passed = leaf.chunks_exact(STEP).filter(|items| key_of(&items[STEP - 1]) < key).count();
    let (start, end) = (passed * STEP, leaf.len().min(passed * STEP + STEP));
    let found = leaf[start..end].binary_search_by_key(&key, key_of);
    found.map(|at| start + at).map_err(|at| start + at)
}

/// Frees a leaf's spare room, and returns whether the leaf is still needed.
fn tighten<T>(bound: u64, leaf: &mut Vec<T>) -> bool {
    if leaf.capacity() > leaf.len() + 2 * STEP {
        leaf.shrink_to(leaf.len() + STEP);
    }
    bound == 0 || !leaf.is_empty()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn agrees_with_a_set_as_leaves_split_and_empty() {
        let (mut sorted, mut set, own) = (Sorted::default(), BTreeSet::new(), |key: &u64| *key);
        let keys = if cfg!(miri) { 149 } else { 701 };
        // Filled, thinned, emptied and filled again, each time in another order.
        for (stride, kept_of_3) in [(1, 3), (37, 1), (keys - 1, 0), (101, 2)] {
            for key in (0..keys).map(|turn| turn * stride % keys) {
                if key % 3 < kept_of_3 {
                    sorted.insert(key, own);
                    set.insert(key);
                } else {
                    sorted.remove(key, own);
                    set.remove(&key);
                }
                let at = key * 7 % keys;
                assert_eq!((sorted.len(), sorted.get(at, own)), (set.len(), set.get(&at)));
                assert!(sorted.up_from(at, own).take(70).eq(set.range(at..).take(70)));
                assert!(sorted.down_from(at, own).take(70).eq(set.range(..=at).rev().take(70)));
            }
        }
        sorted.retain(|key| *key >= 140);
        assert!(sorted.up_from(0, own).eq(set.range(140..)));
        assert_eq!(sorted.len(), set.range(140..).count());
    }
}

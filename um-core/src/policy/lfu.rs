//! Least frequently used. Counts end at eviction, and ties go to the least recently used.
//!
//! Pages of equal count share a bucket, and the buckets that hold pages form a list in order of
//! count, so every call takes constant time.

use super::list::{List, Nodes};
use super::{Page, Policy};

const UNUSED: u32 = 1 << 31;

#[derive(Clone, Copy, Default)]
struct Bucket {
    count: u64,
    pages: List,
    lower: u32,
    higher: u32,
}

pub(super) struct Lfu {
    /// Each resident page's bucket, with [`UNUSED`] added until a prefetched page is requested.
    nodes: Nodes<u32>,
    /// A ring through bucket 0, which has count 0 and no pages.
    buckets: Vec<Bucket>,
    spare: Vec<u32>,
}

impl Default for Lfu {
    fn default() -> Self {
        Self { nodes: Nodes::default(), buckets: vec![Bucket::default()], spare: Vec::new() }
    }
}

impl Lfu {
    fn bucket(&mut self, id: u32) -> &mut Bucket {
        &mut self.buckets[id as usize]
    }

    /// The bucket whose count is one above that of `lower`, made if need be.
    fn above(&mut self, lower: u32) -> u32 {
        let Bucket { count, higher, .. } = *self.bucket(lower);
        if self.bucket(higher).count == count + 1 {
            return higher;
        }
        let id = self.spare.pop().unwrap_or_else(|| {
            self.buckets.push(Bucket::default());
            self.buckets.len() as u32 - 1
        });
        *self.bucket(id) = Bucket { count: count + 1, pages: List::default(), lower, higher };
        self.bucket(lower).higher = id;
        self.bucket(higher).lower = id;
        id
    }

    fn enter(&mut self, id: u32, page: Page) {
        self.buckets[id as usize].pages.push(&mut self.nodes, page);
        self.nodes[page] = id;
    }
}

impl Policy for Lfu {
    fn hit(&mut self, page: Page) {
        if self.nodes[page] & UNUSED != 0 {
            self.remove(page);
            return self.insert(page);
        }
        let id = self.above(self.nodes[page]);
        self.remove(page);
        self.enter(id, page);
    }

    fn insert(&mut self, page: Page) {
        let id = self.above(0);
        self.enter(id, page);
    }

    fn prefetched(&mut self, page: Page) {
        self.insert(page);
        self.nodes[page] |= UNUSED;
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        let next = |bucket: &&Bucket| Some(&self.buckets[bucket.higher as usize]);
        std::iter::successors(next(&&self.buckets[0]), next)
            .take_while(|bucket| bucket.count > 0)
            .find_map(|bucket| bucket.pages.oldest_where(&self.nodes, evictable))
    }

    fn remove(&mut self, page: Page) {
        let id = self.nodes[page] & !UNUSED;
        self.buckets[id as usize].pages.unlink(&mut self.nodes, page);
        let Bucket { pages, lower, higher, .. } = *self.bucket(id);
        if pages.len() == 0 {
            self.bucket(lower).higher = higher;
            self.bucket(higher).lower = lower;
            self.spare.push(id);
        }
    }
}

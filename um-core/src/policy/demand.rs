//! Plain demand paging of a trace: the calls that the engine would make on a policy, and no more.
//!
//! It lies here and not in the lab so that a method of [`Policy`] compiles it anew for each policy, with
//! that policy's calls inlined. It is not part of the stable interface.

use super::{Origin, Page, Policy};
use crate::{Error, ErrorKind, Result};

/// The policy hears of this many requests at a time, some groups before their turn.
const GROUP: usize = 12;

/// One use of one page, or its deletion: the page's number, below flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Request(pub u32);

impl Request {
    /// See [`is_write`](Self::is_write).
    pub const WRITE: u32 = 1 << 31;
    /// See [`is_joined`](Self::is_joined).
    pub const JOINED: u32 = 1 << 30;
    /// See [`is_delete`](Self::is_delete).
    pub const DELETE: u32 = 1 << 29;

    /// Its page.
    #[inline]
    pub fn page(self) -> Page {
        Page::new(self.0 & (Self::DELETE - 1))
    }

    /// Whether it writes the page.
    #[inline]
    pub fn is_write(self) -> bool {
        self.0 & Self::WRITE != 0
    }

    /// Whether the GPU reported it in the same batch of faults as the request before.
    #[inline]
    pub fn is_joined(self) -> bool {
        self.0 & Self::JOINED != 0
    }

    /// Whether the page's content ends here. That counts as no request.
    #[inline]
    pub fn is_delete(self) -> bool {
        self.0 & Self::DELETE != 0
    }
}

/// A bit for each page, so that a million pages stay in the processor's cache.
#[derive(Default)]
struct Bits(Vec<u64>);

impl Bits {
    #[inline]
    fn has(&self, page: Page) -> bool {
        self.0.get(page.index() / 64).is_some_and(|word| word >> (page.index() % 64) & 1 != 0)
    }

    #[inline]
    fn flip(&mut self, page: Page) {
        self.0[page.index() / 64] ^= 1 << (page.index() % 64);
    }
}

/// What some requests did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// Their number, without deletions.
    pub requests: u64,
    /// Those for pages that were not resident.
    pub misses: u64,
    /// Pages evicted.
    pub evictions: u64,
    /// Those of them that were dirty.
    pub write_backs: u64,
    /// The last of them.
    pub victim: Option<Page>,
}

/// The frames of a device.
#[derive(Default)]
pub struct Frames {
    free: u64,
    /// How many pages have been requested. They must be numbered in that order.
    known: usize,
    resident: Bits,
    /// Empty until the first write.
    dirty: Bits,
}

impl Frames {
    /// All of them free.
    pub fn new(capacity: u64) -> Self {
        Self { free: capacity, ..Self::default() }
    }

    /// Serves a block of [`Request`] words. `ids` has the trace's id of each page.
    #[inline]
    pub(crate) fn serve<P: Policy + ?Sized>(
        &mut self,
        policy: &mut P,
        block: &[u32],
        ids: &[u64],
    ) -> Result<Tally> {
        self.resident.0.resize(ids.len().div_ceil(64), 0);
        let mut tally = Tally { requests: block.len() as u64, ..Tally::default() };
        for (number, group) in block.chunks(GROUP).enumerate() {
            if let Some(coming) = block[number * GROUP..].first_chunk::<{ 3 * GROUP }>() {
                let pages = |nth: usize| -> [Page; GROUP] {
                    std::array::from_fn(|at| Request(coming[nth * GROUP + at]).page())
                };
                policy.warm_further(&pages(1));
                policy.warm(&pages(2));
            }
            for request in group.iter().copied().map(Request) {
                let page = request.page();
                if request.is_delete() {
                    tally.requests -= 1;
                    self.delete(policy, page);
                    continue;
                }
                if self.resident.has(page) {
                    if request.is_write() {
                        policy.will_write(page);
                    }
                    policy.hit(page);
                } else {
                    self.load(policy, request, ids, &mut tally)?;
                }
                if request.is_write() && !self.dirty.has(page) {
                    self.dirty.0.resize(self.resident.0.len(), 0);
                    self.dirty.flip(page);
                    policy.mark_dirty(page, true);
                }
            }
        }
        Ok(tally)
    }

    #[inline(always)]
    fn load<P: Policy + ?Sized>(
        &mut self,
        policy: &mut P,
        request: Request,
        ids: &[u64],
        tally: &mut Tally,
    ) -> Result<()> {
        let page = request.page();
        let new = page.index() == self.known;
        self.known += usize::from(new);
        // With no panic to keep, the branch vanishes for a policy that ignores the call.
        if new && let Some(&id) = ids.get(page.index()) {
            policy.locate(page, Origin::new(0, id));
        }
        if request.is_write() {
            policy.will_write(page);
        }
        tally.misses += 1;
        policy.miss(page);
        if self.free > 0 {
            self.free -= 1;
        } else {
            let resident = |page| self.resident.has(page);
            let answer = policy.victim(&resident);
            let victim =
                answer.filter(|page| resident(*page)).ok_or_else(|| wrong_victim(answer))?;
            policy.remove(victim);
            self.resident.flip(victim);
            if self.dirty.has(victim) {
                self.dirty.flip(victim);
                tally.write_backs += 1;
            }
            (tally.evictions, tally.victim) = (tally.evictions + 1, Some(victim));
        }
        self.resident.flip(page);
        policy.insert(page);
        Ok(())
    }

    /// Frees the page's frame, with nothing copied back.
    #[cold]
    fn delete<P: Policy + ?Sized>(&mut self, policy: &mut P, page: Page) {
        if self.resident.has(page) {
            policy.remove(page);
            self.resident.flip(page);
            self.free += 1;
        }
        if self.dirty.has(page) {
            self.dirty.flip(page);
        }
    }
}

#[cold]
fn wrong_victim(answer: Option<Page>) -> Error {
    let named = match answer {
        Some(page) => format!("page {}, which is not resident", page.index()),
        None => "no page, though the device is full".to_owned(),
    };
    Error::new(ErrorKind::Policy, format!("asked for a victim, it named {named}"))
}

//! Eviction when hits cannot be seen, as under raw access, where only a miss faults.
//!
//! Pages in use then look idle, which misleads every expert. What is left to choose is the end of
//! the load order to evict from: the newest keeps part of a cycle, and the oldest follows a moving
//! working set. Now and then it evicts one page from each, and the end whose page returns first
//! loses a point.

use bitvec::vec::BitVec;

use super::history::History;
use crate::policy::lru::Lru;
use crate::policy::{Page, Policy, Setting};

/// How many pages must return, with no hit between them, before hits are taken to be hidden.
const RETURNS: usize = 32;
const EVICTIONS_PER_DUEL: usize = 32;
const MOST_DUELS: usize = 16;
const MOST_POINTS: i32 = 3;

struct Duel {
    oldest: Page,
    newest: Page,
    /// The count of evictions when it began.
    began: usize,
}

#[derive(Default)]
pub(super) struct Blind {
    capacity: usize,
    /// At depth 0, as in the replay of a plain trace, the textbook behaviour stands.
    allowed: bool,
    /// Pages that were loaded and await their first request, which is seen even under faults.
    awaited: BitVec,
    has_seen_hit: bool,
    /// Pages that returned since the last hit.
    returns: usize,
    evictions: usize,
    /// The first page of a duel that lacks its second.
    challenger: Option<Page>,
    duels: Vec<Duel>,
    /// Above 0, the oldest pages go.
    points: i32,
}

impl Blind {
    pub fn configure(&mut self, setting: Setting) {
        (self.capacity, self.allowed) = (setting.capacity, setting.depth > 0);
    }

    pub fn is_active(&self) -> bool {
        let doubt = if self.has_seen_hit { self.capacity.saturating_mul(2) } else { 0 };
        self.allowed && self.returns.saturating_sub(RETURNS) > doubt
    }

    pub fn loaded(&mut self, page: Page) {
        if self.allowed {
            if page.index() >= self.awaited.len() {
                self.awaited.resize(page.index() + 1024, false);
            }
            self.awaited.set(page.index(), true);
        }
    }

    /// A request that `history` has not yet been told of.
    pub fn request(&mut self, history: &History, page: Page) {
        let awaited =
            page.index() < self.awaited.len() && self.awaited.replace(page.index(), false);
        if !history.knows(page) {
            return;
        }
        if awaited {
            self.returns = self.returns.saturating_add(1);
            if let Some(at) = self.duels.iter().position(|d| page == d.oldest || page == d.newest) {
                let point = if self.duels.swap_remove(at).newest == page { 1 } else { -1 };
                self.points = (self.points + point).clamp(-MOST_POINTS, MOST_POINTS);
            }
        } else if history.age(page) >= history.brief() {
            // Sooner than that, it may be a write that faults after a read.
            (self.has_seen_hit, self.returns) = (true, 0);
        }
    }

    pub fn victim(&mut self, order: &mut Lru, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        let (now, lifetime) = (self.evictions, self.capacity.saturating_mul(4));
        self.duels.retain(|duel| now - duel.began <= lifetime);
        let begins = now.is_multiple_of(EVICTIONS_PER_DUEL) && self.duels.len() < MOST_DUELS;
        let from_oldest = begins || self.challenger.is_none() && self.points > 0;
        let victim = if from_oldest { order.victim(evictable) } else { order.newest(evictable) }?;
        self.evictions += 1;
        if let Some(oldest) = std::mem::replace(&mut self.challenger, begins.then_some(victim)) {
            self.duels.push(Duel { oldest, newest: victim, began: now });
        }
        Some(victim)
    }
}

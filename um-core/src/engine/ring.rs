//! Giving a page that streams the frame that it had last time.
//!
//! The pages that stream through a cycle take turns in a few frames. A back end keeps an evicted
//! page's mapping, so a page that gets its old frame back costs no remapping, which on a GPU is
//! slow and holds up other threads' launches. The policy's victim is about to be followed out by the
//! other streaming pages anyway, so one of them can go in its place at no cost in misses.
//!
//! Where the cycle starts again, the old frame may still be in flight. The prefetch then waits for
//! it: one short gap a pass, instead of every page of the pass moving over by a frame.

use std::collections::VecDeque;

use super::pool::{Pool, State};
use crate::policy::Page;

/// A page streams if it leaves within this many times the depth in loads.
const STAY: usize = 8;

#[derive(Default)]
pub(super) struct Ring {
    /// The pages loaded last, the newest at the back.
    recent: VecDeque<Page>,
    /// The pool's `loads` when a prefetch last began to wait.
    waited_at: u32,
}

impl Pool {
    /// How many loads a streaming page stays for, at most.
    fn stay(&self) -> u32 {
        (STAY * self.depth()).min(self.capacity / 2) as u32
    }

    pub fn is_recent(&self, page: Page) -> bool {
        self.loads.wrapping_sub(self.slot(page).loaded_at) < self.stay()
    }

    pub fn note_load(&mut self, page: Page) {
        self.ring.recent.push_back(page);
        while self.ring.recent.len() > self.stay() as usize {
            self.ring.recent.pop_front();
        }
    }

    /// The page to evict for `page`, given the policy's `victim`. `None` puts a prefetch off.
    pub fn instead_of(&mut self, victim: Page, page: Page, urgent: bool) -> Option<Page> {
        let streaming = |page: Page| {
            let slot = self.slot(page);
            slot.streamed && slot.state == State::Paged && self.is_recent(page)
        };
        let wanted = self.slot(page);
        if !wanted.streamed || !streaming(victim) {
            return Some(victim);
        }
        let has_frame = |other: &Page| self.slot(*other).frame == wanted.frame && streaming(*other);
        let Some(holder) = self.ring.recent.iter().rev().copied().find(has_frame) else {
            return Some(victim);
        };
        let slot = self.slot(holder);
        if slot.pins == 0 && !slot.prefetched && (urgent || slot.kept_at != self.turn) {
            return Some(holder);
        }
        // One wait a lap is for the new start. More would mean that the ring is too small, and the
        // policy's choice lets it grow.
        let lap = self.loads.wrapping_sub(wanted.loaded_at);
        let since = self.loads.wrapping_sub(self.ring.waited_at);
        if urgent || (2 * self.depth() as u32..lap - lap / 4).contains(&since) {
            return Some(victim);
        }
        if since >= 2 * self.depth() as u32 {
            self.ring.waited_at = self.loads;
        }
        None
    }
}

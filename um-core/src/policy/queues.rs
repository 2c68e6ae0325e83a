//! A few numbered queues, with each page on at most one, for policies that move pages among them.
//!
//! A queue is a ring of pages, in which one that leaves from the middle leaves a hole. Unlike a
//! linked list, it shows which pages come next, so their state can be in the cache by then.
//! A queue never starts with a hole, and its holes are closed when they outnumber its pages well.

use std::collections::VecDeque;

use super::Page;
use super::list::grown;
use crate::cache::warm;

/// The queue of a page that is on none.
pub(super) const NONE: u8 = 0;

const QUEUE_BITS: u32 = 3;
const HOLE: Page = Page(u32::MAX);
/// How many places before its turn a page's state is fetched.
const NOTICE: usize = 12;

#[derive(Default)]
struct Queue {
    ring: VecDeque<Page>,
    /// The ticket of the ring's first place.
    first: u32,
    len: usize,
}

impl Queue {
    #[inline]
    fn ticket(&self, at: usize) -> u32 {
        self.first.wrapping_add((at as u32) << QUEUE_BITS)
    }

    #[inline]
    fn place(&self, ticket: u32) -> usize {
        (ticket.wrapping_sub(self.first) >> QUEUE_BITS) as usize
    }

    /// Moves the pages in the first `places` up to the last of those, over the holes between them.
    #[cold]
    fn close_holes(&mut self, places: usize, tickets: &mut [u32]) {
        let mut to = places;
        for from in (0..places).rev() {
            let page = self.ring[from];
            if page != HOLE {
                to -= 1;
                (self.ring[to], tickets[page.index()]) = (page, self.ticket(to));
            }
        }
        self.ring.drain(..to);
        self.first = self.ticket(to);
    }
}

pub(super) struct Queues {
    /// For each page, its queue in the low bits, and above them a wrapping count of its place.
    tickets: Vec<u32>,
    queues: [Queue; 1 << QUEUE_BITS],
}

impl Default for Queues {
    fn default() -> Self {
        let queue = |number| Queue { first: number as u32, ..Queue::default() };
        Self { tickets: Vec::new(), queues: std::array::from_fn(queue) }
    }
}

fn queue_of(ticket: u32) -> u8 {
    (ticket % (1 << QUEUE_BITS)) as u8
}

impl Queues {
    #[inline]
    pub fn warm(&self, pages: &[Page]) {
        pages.iter().for_each(|page| warm(&self.tickets, page.index()));
    }

    /// For pages that are about to move. It reads their tickets, which should be warm already.
    #[inline]
    pub fn warm_places(&self, pages: &[Page]) {
        for ticket in pages.iter().filter_map(|page| self.tickets.get(page.index())) {
            let queue = &self.queues[usize::from(queue_of(*ticket))];
            let (place, (front, back)) = (queue.place(*ticket), queue.ring.as_slices());
            let (part, skipped) =
                if place < front.len() { (front, 0) } else { (back, front.len()) };
            warm(part, (place - skipped).min(part.len()));
        }
    }

    #[inline]
    pub fn of(&self, page: Page) -> u8 {
        self.tickets.get(page.index()).map_or(NONE, |ticket| queue_of(*ticket))
    }

    #[inline]
    pub fn len(&self, queue: u8) -> usize {
        self.queues[usize::from(queue)].len
    }

    #[inline]
    pub fn oldest(&self, queue: u8) -> Option<Page> {
        self.queues[usize::from(queue)].ring.front().copied()
    }

    /// A page that will soon be the oldest, or none, to be warmed.
    #[inline]
    pub fn upcoming(&self, queue: u8) -> &[Page] {
        let page = self.queues[usize::from(queue)].ring.get(NOTICE);
        page.filter(|page| **page != HOLE).map_or(&[], std::slice::from_ref)
    }

    #[inline]
    pub fn oldest_where(&mut self, queue: u8, accept: &dyn Fn(Page) -> bool) -> Option<Page> {
        let oldest = self.oldest(queue)?;
        if accept(oldest) { Some(oldest) } else { self.search(queue, accept) }
    }

    /// Looks on from the second place.
    #[cold]
    fn search(&mut self, queue: u8, accept: &dyn Fn(Page) -> bool) -> Option<Page> {
        let queue = &mut self.queues[usize::from(queue)];
        let at = (1..queue.ring.len()).find(|&at| queue.ring[at] != HOLE && accept(queue.ring[at]));
        let found = at.map(|at| queue.ring[at]);
        if queue.ring.len() > queue.len {
            // Behind a page that cannot leave, every later search would pass the same holes.
            queue.close_holes(at.unwrap_or(queue.ring.len()), &mut self.tickets);
        }
        found
    }

    /// Takes the page off its queue and makes it the newest of `queue`; either may be [`NONE`].
    #[inline(always)]
    pub fn put(&mut self, page: Page, queue: u8) {
        let ticket = std::mem::take(grown(&mut self.tickets, page.index()));
        if queue_of(ticket) != NONE {
            let from = &mut self.queues[usize::from(queue_of(ticket))];
            from.len -= 1;
            if ticket == from.first {
                loop {
                    from.ring.pop_front();
                    from.first = from.ticket(1);
                    if let Some(page) = from.ring.get(NOTICE) {
                        warm(&self.tickets, page.index().min(self.tickets.len()));
                    }
                    if from.ring.front() != Some(&HOLE) {
                        break;
                    }
                }
            } else {
                let place = from.place(ticket);
                from.ring[place] = HOLE;
            }
        }
        if queue != NONE {
            let to = &mut self.queues[usize::from(queue)];
            if to.ring.len() > 4 * to.len + 64 {
                to.close_holes(to.ring.len(), &mut self.tickets);
            }
            self.tickets[page.index()] = to.ticket(to.ring.len());
            to.ring.push_back(page);
            to.len += 1;
        }
    }

    /// Drops the oldest pages of a queue until at most `len` are left.
    #[inline(always)]
    pub fn trim(&mut self, queue: u8, len: usize) {
        while self.len(queue) > len
            && let Some(page) = self.oldest(queue)
        {
            self.put(page, NONE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_survives_holes_and_a_wrap_of_the_tickets() {
        let (mut queues, mut plain) = (Queues::default(), [vec![], vec![], vec![]]);
        queues.queues[1].first = 1_u32.wrapping_sub(50 << QUEUE_BITS);
        for turn in 0..if cfg!(miri) { 400 } else { 4000_u32 } {
            let mixed = turn.wrapping_mul(turn).wrapping_mul(0x9E37_79B9) >> 8;
            // Page 0 stays at the old end, so that holes pile up behind it.
            let (page, queue) = match turn {
                0 => (Page(0), 1),
                _ => (Page(1 + mixed % 13), (mixed / 13 % 3) as u8),
            };
            queues.put(page, queue);
            plain.iter_mut().for_each(|pages| pages.retain(|other| *other != page));
            plain[usize::from(queue)].push(page);
            assert_eq!(queues.of(page), queue);
            assert_eq!(
                (queues.len(2), queues.oldest(2)),
                (plain[2].len(), plain[2].first().copied())
            );
            assert!(queues.queues[1].ring.len() <= 4 * 14 + 65);
            if turn % 1000 > 700 {
                let odd = |page: Page| page.0 % 2 == 1;
                let first_odd = plain[1].iter().copied().find(|page| odd(*page));
                assert_eq!(queues.oldest_where(1, &odd), first_odd);
            }
        }
    }
}

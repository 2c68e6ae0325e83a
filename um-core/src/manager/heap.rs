//! Carving buffers out of arenas: best fit, with free neighbours joined. It deals in addresses only.

use std::collections::{BTreeMap, BTreeSet};

use crate::backend::Span;

#[derive(Default)]
pub(crate) struct Heap {
    /// The end of each free stretch, by its start.
    by_start: BTreeMap<u64, u64>,
    /// The length and start of each.
    by_size: BTreeSet<(u64, u64)>,
    pub arenas: usize,
}

impl Heap {
    pub fn take(&mut self, bytes: u64) -> Option<Span> {
        let &(len, start) = self.by_size.range((bytes, 0)..).next()?;
        self.remove(Span { start, end: start + len });
        self.insert(Span { start: start + bytes, end: start + len });
        Some(Span { start, end: start + bytes })
    }

    /// The free stretch that `span` would be part of, were it given back.
    pub fn vacancy(&self, span: Span) -> Span {
        let before = self.by_start.range(..span.start).next_back();
        let start = before.filter(|(_, end)| **end == span.start).map_or(span.start, |b| *b.0);
        Span { start, end: self.by_start.get(&span.end).copied().unwrap_or(span.end) }
    }

    pub fn is_free(&self, span: Span) -> bool {
        self.by_start.get(&span.start) == Some(&span.end)
    }

    /// Frees `span`, whose vacancy is `vacant`.
    pub fn give_back(&mut self, span: Span, vacant: Span) {
        self.remove(Span { start: vacant.start, end: span.start });
        self.remove(Span { start: span.end, end: vacant.end });
        self.insert(vacant);
    }

    pub fn insert(&mut self, free: Span) {
        if !free.is_empty() {
            self.by_start.insert(free.start, free.end);
            self.by_size.insert((free.len(), free.start));
        }
    }

    pub fn remove(&mut self, free: Span) {
        if !free.is_empty() {
            self.by_start.remove(&free.start);
            self.by_size.remove(&(free.len(), free.start));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_tightest_hole_and_joins_neighbours() {
        let mut heap = Heap::default();
        heap.insert(Span { start: 0, end: 100 });
        let spans: Vec<Span> = [30, 10, 20, 40].map(|bytes| heap.take(bytes).unwrap()).into();
        assert_eq!(heap.take(1), None);
        for span in [spans[0], spans[2]] {
            assert_eq!(heap.vacancy(span), span);
            heap.give_back(span, span);
        }
        assert_eq!(heap.take(20), Some(spans[2]));
        heap.give_back(spans[2], spans[2]);
        let vacant = heap.vacancy(spans[1]);
        heap.give_back(spans[1], vacant);
        assert_eq!(heap.take(60), Some(Span { start: 0, end: 60 }));
    }
}

//! A value for every byte of the engine's address space, stored as runs.
//!
//! Only the edges are stored: the places where the value differs from that of the byte before. So
//! memory follows the number of boundaries, not the number of bytes.

use smallvec::SmallVec;

use crate::backend::Span;
use crate::sorted::Sorted;

pub(crate) type Runs<V> = SmallVec<[(Span, V); 4]>;

/// The value from `start` to the next edge. Before the first edge it is the default.
#[derive(Debug)]
struct Edge<V> {
    /// In bytes, so that a small value needs no padding.
    start: [u8; 8],
    value: V,
}

impl<V> Edge<V> {
    fn start(&self) -> u64 {
        u64::from_ne_bytes(self.start)
    }
}

#[derive(Debug, Default)]
pub(crate) struct SpanMap<V> {
    edges: Sorted<Edge<V>>,
}

impl<V: Clone + Default + PartialEq> SpanMap<V> {
    /// How many edges there are: one or two for each run.
    pub fn len(&self) -> usize {
        self.edges.len()
    }

    /// The runs in `span` that differ from the default, clipped to it, last first.
    pub fn stored(&self, span: Span) -> impl Iterator<Item = (Span, &V)> {
        let mut edges = self.edges.down_from(span.end.saturating_sub(1), Edge::start);
        let mut end = span.end;
        std::iter::from_fn(move || {
            while end > span.start {
                let edge = edges.next()?;
                let run = Span { start: edge.start().max(span.start), end };
                end = run.start;
                if edge.value != V::default() {
                    return Some((run, &edge.value));
                }
            }
            None
        })
    }

    /// All of `span` as runs, defaults included, in order.
    pub fn cover(&self, span: Span) -> Runs<V> {
        let mut runs = Runs::new();
        let mut end = span.end;
        for (run, value) in self.stored(span) {
            if run.end < end {
                runs.push((Span { start: run.end, end }, V::default()));
            }
            runs.push((run, value.clone()));
            end = run.start;
        }
        if span.start < end {
            runs.push((Span { start: span.start, end }, V::default()));
        }
        runs.reverse();
        runs
    }

    pub fn set(&mut self, span: Span, value: V) {
        self.update(span, |old| old.clone_from(&value));
    }

    pub fn clear(&mut self, span: Span) {
        if self.stored(span).next().is_some() {
            self.set(span, V::default());
        }
    }

    /// Applies `change` to every run in `span`, defaults included.
    pub fn update(&mut self, span: Span, mut change: impl FnMut(&mut V)) {
        if span.is_empty() {
            return;
        }
        // The edges from the span's end back to its start, and the value that comes before them.
        let mut edges = SmallVec::<[(u64, V); 4]>::new();
        let mut before = V::default();
        for edge in self.edges.down_from(span.end, Edge::start) {
            if edge.start() < span.start {
                before.clone_from(&edge.value);
                break;
            }
            edges.push((edge.start(), edge.value.clone()));
        }

        let (mut at, mut old, mut last) = (span.start, before.clone(), before);
        loop {
            let was_edge = edges.last().is_some_and(|edge| edge.0 == at);
            if was_edge && let Some((_, value)) = edges.pop() {
                old = value;
            }
            let mut value = old.clone();
            if at < span.end {
                change(&mut value);
            }
            if value != last {
                if !was_edge || value != old {
                    let edge = Edge { start: at.to_ne_bytes(), value: value.clone() };
                    self.edges.insert(edge, Edge::start);
                }
                last = value;
            } else if was_edge {
                self.edges.remove(at, Edge::start);
            }
            if at == span.end {
                return;
            }
            at = edges.last().map_or(span.end, |edge| edge.0);
        }
    }

    /// Applies `change` to every run that differs from the default.
    pub fn sweep(&mut self, mut change: impl FnMut(&mut V)) {
        let mut last = V::default();
        self.edges.retain(|Edge { value, .. }| {
            if *value != V::default() {
                change(value);
            }
            std::mem::replace(&mut last, value.clone()) != *value
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_an_array_and_stays_merged() {
        let mut state = 1u64;
        let mut next = |below: u64| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) % below
        };
        let mut map = SpanMap::<u8>::default();
        let mut plain = [0u8; 40];
        for _ in 0..if cfg!(miri) { 100 } else { 5000 } {
            let (a, b, add) = (next(41), next(41), next(3) as u8);
            let span = Span { start: a.min(b), end: a.max(b) };
            let reset = next(3) == 0;
            let change = |value: &mut u8| *value = if reset { add } else { (*value + add) % 3 };
            map.update(span, change);
            plain[span.start as usize..span.end as usize].iter_mut().for_each(change);

            if next(50) == 0 {
                map.sweep(|value| *value -= 1);
                plain = plain.map(|value| value.saturating_sub(1));
            }

            let window = Span { start: next(20), end: 20 + next(21) };
            let runs = map.cover(window);
            let seen: Vec<u8> =
                runs.iter().flat_map(|(run, value)| (run.start..run.end).map(|_| *value)).collect();
            assert_eq!(seen, plain[window.start as usize..window.end as usize]);
            assert!(runs.windows(2).all(|pair| pair[0].1 != pair[1].1));
        }
    }
}

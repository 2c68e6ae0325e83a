//! A value for every byte of the engine's address space, stored as runs.
//!
//! Runs are disjoint, equal neighbours are merged, and the default value is not stored. So memory
//! follows the number of boundaries, not the number of bytes.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use crate::backend::Span;

pub(crate) type Runs<V> = SmallVec<[(Span, V); 4]>;

#[derive(Debug, Default)]
pub(crate) struct SpanMap<V> {
    /// By start: the end and the value.
    runs: BTreeMap<u64, (u64, V)>,
}

impl<V: Clone + Default + PartialEq> SpanMap<V> {
    pub fn len(&self) -> usize {
        self.runs.len()
    }

    /// The runs in `span` that differ from the default, clipped to it, last first.
    pub fn stored(&self, span: Span) -> impl Iterator<Item = (Span, &V)> {
        self.runs
            .range(..span.end)
            .rev()
            .map(move |(&start, (end, value))| (Span { start, end: *end }.clip(span), value))
            .take_while(|(run, _)| !run.is_empty())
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
        // Neighbours that only touch the span come out too, so that they can merge with it.
        let mut taken = Runs::new();
        while let Some((&start, &(end, _))) = self.runs.range(..=span.end).next_back()
            && end >= span.start
            && let Some((_, value)) = self.runs.remove(&start)
        {
            taken.push((Span { start, end }, value));
        }

        let mut rebuilt = Runs::new();
        let mut put = |start: u64, end: u64, mut value: V, inside: bool| {
            if start >= end {
                return;
            }
            if inside {
                change(&mut value);
            }
            match rebuilt.last_mut() {
                Some((last, old)) if last.end == start && *old == value => last.end = end,
                _ => rebuilt.push((Span { start, end }, value)),
            }
        };
        let mut reached = span.start;
        for (run, value) in taken.into_iter().rev() {
            if run.start < span.start {
                put(run.start, span.start, value.clone(), false);
            }
            let inner = run.clip(span);
            put(reached, inner.start, V::default(), true);
            reached = inner.end;
            if run.end > span.end {
                put(inner.start, inner.end, value.clone(), true);
                put(span.end, run.end, value, false);
            } else {
                put(inner.start, inner.end, value, true);
            }
        }
        put(reached, span.end, V::default(), true);

        let default = V::default();
        for (run, value) in rebuilt.into_iter().filter(|(_, value)| *value != default) {
            self.runs.insert(run.start, (run.end, value));
        }
    }

    /// Applies `change` to every stored run, and drops those that become the default.
    pub fn sweep(&mut self, mut change: impl FnMut(&mut V)) {
        let default = V::default();
        self.runs.retain(|_, (_, value)| {
            change(value);
            *value != default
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

            let window = Span { start: next(20), end: 20 + next(21) };
            let runs = map.cover(window);
            let seen: Vec<u8> =
                runs.iter().flat_map(|(run, value)| (run.start..run.end).map(|_| *value)).collect();
            assert_eq!(seen, plain[window.start as usize..window.end as usize]);
            assert!(runs.windows(2).all(|pair| pair[0].1 != pair[1].1));
        }
    }
}

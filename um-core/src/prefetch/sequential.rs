//! Follows ascending runs of pages, several at once, and names the pages after each.

use super::{Lookahead, MOST_AHEAD, Prefetcher};

const STREAMS: usize = 16;
/// A stream that has not advanced while this many other leases opened or advanced one has ended.
const REST: u64 = 9;

#[derive(Clone, Copy, Default)]
struct Stream {
    /// The first page of its latest lease, and the last.
    first: u64,
    last: u64,
    /// The furthest page named for it. Under faults, those between may never be observed.
    frontier: u64,
    /// The lease in which it last advanced.
    lease: u64,
    /// How many later leases have continued it.
    steps: u32,
}

pub(super) struct Sequential {
    /// The one that advanced longest ago is first.
    streams: Vec<Stream>,
    /// Counts the leases that opened or advanced a stream.
    lease: u64,
    /// The steps that a stream must make before it is followed.
    proof: u32,
}

impl Sequential {
    pub fn new(proof: u32) -> Self {
        Self { streams: Vec::with_capacity(STREAMS), lease: 0, proof }
    }

    /// Ends a lease for which no prediction is wanted.
    pub fn end_lease(&mut self) {
        self.lease += u64::from(self.streams.last().is_some_and(|s| s.lease == self.lease));
        self.streams.retain(|stream| self.lease - stream.lease <= REST);
    }
}

impl Prefetcher for Sequential {
    fn observe(&mut self, page: u64, _missed: bool) {
        let lease = self.lease;
        let reaches = |s: &Stream| (s.first..=s.frontier.saturating_add(1)).contains(&page);
        let mut stream = match self.streams.iter().rposition(reaches) {
            Some(at) if page <= self.streams[at].last => return,
            Some(at) => self.streams.remove(at),
            None => Stream { first: page, lease, ..Stream::default() },
        };
        if stream.lease != lease {
            stream = Stream { first: page, lease, steps: stream.steps.saturating_add(1), ..stream };
        }
        if self.streams.len() == STREAMS {
            self.streams.remove(0);
        }
        self.streams.push(Stream { last: page, frontier: stream.frontier.max(page), ..stream });
    }

    fn predict(&mut self, ahead: &mut dyn Lookahead) {
        self.end_lease();
        let proof = self.proof;
        let active = |stream: &Stream| stream.steps >= proof;
        if !self.streams.iter().any(active) {
            return;
        }
        let mut named = 0;
        for round in 0..MOST_AHEAD as u64 {
            for stream in self.streams.iter_mut().filter(|stream| active(stream)) {
                let width = stream.last - stream.first + 1;
                for step in round * width + 1..=(round + 1) * width {
                    let Some(page) = stream.last.checked_add(step) else { return };
                    named += 1;
                    if !ahead.is_resident(page) {
                        stream.frontier = page;
                    }
                    if !ahead.expect(page) || named == MOST_AHEAD {
                        return;
                    }
                }
            }
        }
    }
}

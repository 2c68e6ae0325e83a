//! Unpacking a lease's pages on the lease's own stream, several in one launch.
//!
//! On another stream each page would cost the host a launch, an event and three waits. That is more
//! than the kernel takes, and a program that is held up by its host would pay all of it.

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::{Mover, Queue};
use crate::backend::{Fence, PackStep, Packer, Span, Step, Stream};
use crate::engine::Ranges;
use crate::manager::hazards::Fences;
use crate::manager::waits::Stopwatch;
use crate::{Location, Result};

/// A lease that is being opened by this thread.
pub(in crate::manager) struct Opening<'a> {
    pub ranges: &'a Ranges,
    pub stream: &'a Stream,
    pub stopwatch: &'a Stopwatch,
}

pub(super) type Unpackings = Vec<PackStep>;

/// The bytes that the steps read or write. Neighbouring pages mostly have neighbouring heads.
fn joined_spans(steps: &[PackStep]) -> SmallVec<[Span; 24]> {
    let mut spans: SmallVec<[Span; 24]> = steps.iter().flat_map(PackStep::spans).collect();
    spans.sort_unstable();
    spans.dedup_by(|next, last| {
        let touches = next.start <= last.end && next.region() == last.region();
        last.end = if touches { last.end.max(next.end) } else { last.end };
        touches
    });
    spans
}

impl Mover {
    /// The steps at the head of the queue that unpack the lease's pages, if its stream can do so.
    pub(super) fn unpackings_for(&self, lease: &Opening, queue: &Queue) -> Unpackings {
        let is_leased = |span: &Span| {
            let start = span.start / self.page_bytes * self.page_bytes;
            let page = Span { start, end: start + self.page_bytes };
            lease.ranges.iter().any(|(range, _)| !range.clip(page).is_empty())
        };
        let wanted = |step: &PackStep| {
            matches!(step, PackStep::Unpack { span, to, .. }
                if *to == Location::Device(lease.stream.device()) && is_leased(span))
        };
        let most = || self.backend.packer().map_or(0, |packer| packer.most_on(lease.stream));
        match queue.steps.front() {
            // A step that has failed may have left a kernel on the back end's own stream.
            Some(Step::Packing(_)) if !queue.stalled => {
                let steps = queue.steps.iter().take(most()).map_while(|step| match step {
                    Step::Packing(step) if wanted(step) => Some((**step).clone()),
                    _ => None,
                });
                steps.collect()
            }
            _ => Unpackings::new(),
        }
    }

    /// Runs those steps, which share one fence.
    pub(super) fn unpack_for(
        &self,
        lease: &Opening,
        steps: &[PackStep],
        queue: &mut MutexGuard<'_, Queue>,
    ) -> Result<()> {
        let first = queue.steps.pop_front().expect("the steps are in the queue");
        let (spans, mut after) = (joined_spans(steps), Fences::new());
        spans.iter().for_each(|span| queue.hazards.add_all(*span, &mut after));
        let mut launched = false;
        let outcome = self.as_running(queue, || {
            self.launch(self.packer()?, lease, steps, &after)?;
            launched = true;
            lease.stream.queue().record()
        });
        queue.unfenced = launched && outcome.is_err();
        let fence = outcome.inspect_err(|_| queue.steps.push_front(first))?;
        queue.steps.drain(..steps.len() - 1);
        queue.done += steps.len() as u64;
        spans.iter().for_each(|span| queue.hazards.stepped(*span, &fence, &after));
        Ok(())
    }

    fn launch(
        &self,
        packer: &dyn Packer,
        lease: &Opening,
        steps: &[PackStep],
        after: &[Fence],
    ) -> Result<()> {
        let (lane, mut after) = (lease.stream.queue().lane(), Fences::from(after));
        steps.iter().try_for_each(|step| self.prepare_host_pieces(step, &mut after))?;
        after.retain(|fence| fence.lane() != lane);
        if !after.is_empty() {
            lease.stopwatch.hold_up(lease.stream, &after)?;
        }
        // SAFETY: these steps are next, and the stream has waited for their earlier users.
        unsafe { packer.unpack_on(lease.stream, steps) }
    }
}

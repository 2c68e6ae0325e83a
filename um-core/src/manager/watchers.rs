//! Passing the engine's events on: to each buffer's counters, and to subscribers.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};

use super::allocator::Allocator;
use crate::backend::Span;
use crate::{Event, Stats};

#[derive(Default)]
pub(super) struct Watchers {
    /// By each buffer's start: its end, and its counters once it has any.
    buffers: BTreeMap<u64, (u64, Option<Box<Stats>>)>,
    subscribers: Vec<SyncSender<Event>>,
    /// Advice that the platform lacked.
    pub ignored_hints: u64,
}

impl Watchers {
    pub fn add(&mut self, buffer: Span) {
        self.buffers.insert(buffer.start, (buffer.end, None));
    }

    pub fn remove(&mut self, buffer: Span) {
        self.buffers.remove(&buffer.start);
    }

    pub fn stats(&self, buffer: Span) -> Stats {
        self.buffers
            .get(&buffer.start)
            .and_then(|(_, stats)| stats.as_deref().copied())
            .unwrap_or_default()
    }

    pub fn subscribe(&mut self, capacity: usize) -> Receiver<Event> {
        let (sender, receiver) = sync_channel(capacity);
        self.subscribers.push(sender);
        receiver
    }

    pub fn tell(&mut self, events: &[Event], allocator: &Allocator) {
        for event in events {
            tracing::trace!(kind = ?event.kind, device = event.device.0, event.address, event.bytes);
            let span = Span { start: event.address, end: event.address + event.bytes };
            let earlier = self.buffers.range_mut(..span.end).rev();
            for (&start, (end, stats)) in earlier.take_while(|(_, (end, _))| *end > span.start) {
                let shared = Span { start, end: *end }.clip(span);
                stats.get_or_insert_default().count(event.kind, shared.len());
            }
            if !self.subscribers.is_empty()
                && let Some(region) = allocator.region(span.region())
            {
                let address = region.addresses.windows[event.device.0] + span.offset();
                self.subscribers.retain(|subscriber| {
                    let sent = subscriber.try_send(Event { address, ..*event });
                    !matches!(sent, Err(TrySendError::Disconnected(_)))
                });
            }
        }
    }
}

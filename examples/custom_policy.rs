//! Defines a policy outside um, tries it on a recording, and then runs it live.
//!
//! The replay predicts the live run exactly. Run it with `cargo run --example custom_policy`.

use um::policy::{Page, Policy};
use um::{Backend, Builder, Stats, format_size};
use um_lab::{Replay, Trace};

/// Evicts the page that came last. The early pages of a loop stay for good, where LRU would lose
/// each just before its next use.
#[derive(Default)]
struct LastIn {
    arrivals: Vec<Page>,
}

impl Policy for LastIn {
    fn insert(&mut self, page: Page) {
        self.arrivals.push(page);
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.arrivals.iter().rev().copied().find(|page| evictable(*page))
    }

    fn remove(&mut self, page: Page) {
        if let Some(at) = self.arrivals.iter().rposition(|other| *other == page) {
            self.arrivals.remove(at);
        }
    }
}

/// Sums 10 MiB eight times under a budget of 8 MiB.
fn program(builder: Builder) -> um::Result<Stats> {
    const WORDS: usize = (10 << 20) / 8;
    let manager = builder.backend(Backend::Sim).budget(8 << 20).page_size(64 << 10).build()?;
    let stream = manager.stream()?;
    let data = manager.alloc_from_slice(&vec![1u64; WORDS])?;
    let mut total = manager.alloc::<u64>(1)?;
    for _ in 0..8 {
        for chunk in data.chunks(1, &stream)? {
            let (chunk, mut total) = (chunk?, total.lease_mut(.., &stream)?);
            um::sim::launch(&stream, (&chunk, &mut total), |(chunk, total)| {
                total[0] += chunk.iter().sum::<u64>();
            })?;
        }
    }
    assert_eq!(total.read(..)?[0], 8 * WORDS as u64);
    manager.finish_recording()?;
    Ok(manager.stats())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let recording = tempfile::NamedTempFile::new()?;
    program(Builder::new().policy("lru").record(recording.path()))?;

    let replayed = Replay::new()
        .custom_policy("last-in", LastIn::default)
        .policy("lru")
        .policy("belady")
        .run(Trace::open(recording.path())?)?
        .outcomes;
    for outcome in &replayed {
        println!("replay  {:8} {} copied in", outcome.policy, format_size(outcome.bytes_to_device));
    }

    let live = program(Builder::new().custom_policy("last-in", LastIn::default))?;
    println!("live    last-in  {} copied in", format_size(live.bytes_to_device));
    assert_eq!(
        (live.faults, live.bytes_to_device),
        (replayed[0].misses, replayed[0].bytes_to_device)
    );
    Ok(())
}

#[test]
fn the_replay_predicts_the_live_run() {
    main().unwrap();
}

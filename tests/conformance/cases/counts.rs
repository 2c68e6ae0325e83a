//! Statistics and events, and the rule that they depend on the order of calls alone.

use um::{Advice, Builder, EventKind, Stats};
use um_core::engine::Engine;
use um_core::record::Reader;

use crate::harness::*;

cases! {
    counts_equal_those_of_replay_and_of_sim: PLAIN | ANY,
    events_and_buffer_counters_add_up: PLAIN | ANY,
    an_unread_subscriber_holds_nothing_up: ANY,
    waits_grow_only_while_pages_move: EXACT,
}

/// Sweeps, scattered leases, views, advice, frees and a budget change. Returns the engine's counts.
fn workload(rig: &Rig, builder: Builder) -> Outcome<Stats> {
    let (manager, stream) = rig.start(builder)?;
    let (mut buffer, mut items) = rig.filled(&manager, 30)?;
    let mut random = Random(5);
    for pass in 0..4 {
        rig.sweep(&mut buffer, 1, &stream)?;
        add_to(&mut items, 1);
        let (scratch, _) = rig.filled(&manager, 3)?;
        for _ in 0..6 {
            let start = random.below(27 * rig.page);
            let range = start..start + random.below(3 * rig.page);
            drop(manager.lease((buffer.request(range.clone()), scratch.request(..9)), &stream)?);
            assert_same(&buffer.read(range.clone())?, &items[range]);
        }
        let rows = [0; 9].map(|_| random.below(items.len() / 512));
        drop(buffer.lease_rows(512, &rows, &stream)?);
        buffer.advise(rig.pages(pass..pass + 1), Advice::AccessedBy(FIRST))?;
        manager.set_budget(FIRST, rig.bytes(20 - pass))?;
    }
    if rig.has(needs::IN_PLACE) {
        rig.assert_kernels_see(&buffer, &items, 30, &stream);
    }
    drop(buffer);
    manager.finish_recording()?;
    let mut stats = manager.stats();
    (stats.host_bytes, stats.pinned_bytes, stats.ignored_hints) = (0, 0, 0);
    Ok(stats)
}

pub fn replay(path: &std::path::Path) -> Outcome<Stats> {
    let reader = Reader::new(std::io::BufReader::new(std::fs::File::open(path)?))?;
    let header = reader.header().clone();
    let mut engine = Engine::new(header.settings, || {
        Ok((um::policy::by_name(&header.policy)?, um::prefetch::by_name(&header.prefetch)?))
    })?;
    for record in reader {
        let record = record?;
        let applied = engine.apply(&record.input, &mut record.supply());
        applied.or_else(|error| if engine.is_blocked() { Ok(0) } else { Err(error) })?;
    }
    Ok(engine.stats())
}

fn counts_equal_those_of_replay_and_of_sim(rig: &Rig) -> Outcome {
    for (policy, prefetch) in [("auto", "auto"), ("random", "sequential")] {
        let builder = || rig.builder(20).policy(policy).prefetch(prefetch).seed(3);
        let file = rig.file(0, &[])?;
        let stats = workload(rig, builder().record(file.path()))?;
        assert!(stats.evictions > 30 && stats.prefetches > 0, "{stats:?}");
        assert_eq!(replay(file.path())?, stats);
        if rig.has(needs::EXACT | needs::IN_PLACE) {
            assert_eq!(workload(rig, builder().backend(um::Backend::Sim))?, stats);
        }
    }
    Ok(())
}

fn events_and_buffer_counters_add_up(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.textbook())?;
    let events = manager.events(1000);
    let ((read, _), (mut written, _)) = (rig.filled(&manager, 10)?, rig.filled(&manager, 20)?);
    rig.touch(&read, &stream)?;
    rig.sweep(&mut written, 1, &stream)?;
    let counts = |stats: Stats| {
        let pages = [stats.bytes_to_device, stats.bytes_to_host, stats.resident_bytes];
        (stats.faults, stats.evictions, pages.map(|bytes| bytes / rig.page_bytes))
    };
    assert_eq!(counts(read.stats()), (10, 10, [10, 0, 0]));
    assert_eq!(counts(written.stats()), (20, 4, [20, 4, 16]));
    assert_eq!(counts(manager.stats()), (30, 14, [30, 4, 16]));

    let events: Vec<_> = events.try_iter().collect();
    let of = |kind| events.iter().filter(move |event| event.kind == kind);
    assert_eq!([EventKind::Fault, EventKind::Evict].map(|kind| of(kind).count()), [30, 14]);
    let start = written.device_ptr(FIRST)? as u64;
    let saved: Vec<_> = of(EventKind::CopyToHost).map(|event| event.address - start).collect();
    assert_eq!(saved, [0, 1, 2, 3].map(|page| rig.bytes(page)));
    Ok(())
}

fn an_unread_subscriber_holds_nothing_up(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let events = manager.events(2);
    drop(manager.events(2));
    rig.touch(&*manager.alloc(20 * rig.page)?, &stream)?;
    assert_eq!(events.try_iter().count(), 2);
    Ok(())
}

fn waits_grow_only_while_pages_move(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.textbook())?;
    let waited = || manager.synchronize().map(|()| (manager.waits().host, manager.waits().device));
    assert_eq!(waited()?, Default::default());
    let (buffer, _) = rig.filled(&manager, 8)?;
    let before = waited()?;
    rig.touch(&buffer, &stream)?;
    let loaded = waited()?;
    assert!(loaded.0 > before.0, "{loaded:?}");
    rig.touch(&buffer, &stream)?;
    assert_eq!(waited()?, loaded);
    Ok(())
}

//! Packed pages: what they save, that every use works on them, and when they stay out of the way.

use um::{Advice, Builder, Location, ManagedBuffer, ManagedSlice, Manager, Pack, Stats, Stream};
use um_lab::{Capacity, Replay, Trace};
use um_pack::samples::Kind;
use um_standin::Failure;

use crate::harness::*;

cases! {
    data_a_little_past_the_budget_stops_crossing_the_link: PACKS,
    data_far_past_the_budget_crosses_and_rests_packed: PACKS,
    data_that_fits_is_never_packed: PACKS,
    a_packed_run_replays_with_its_counts_and_at_other_budgets: PACKS,
    a_file_under_the_default_setting_replays_with_its_counts: PACKS | CUDA,
    data_that_does_not_pack_moves_as_it_does_with_packing_off: PACKS,
    data_that_stops_packing_is_kept_and_goes_back_to_plain: PACKS,
    every_kind_of_use_works_on_packed_pages: PACKS,
    a_file_is_read_only_until_its_pages_are_packed: PACKS,
    a_file_takes_no_host_memory_unless_packing_is_asked_for: PACKS | STAND_IN,
    views_and_discards_give_packed_pages_back: PACKS,
    pages_used_twice_a_cycle_are_packed_once_despite_rare_misses: PACKS,
    pages_are_unpacked_when_the_budget_has_room_again: PACKS,
    a_tight_host_limit_accepts_as_much_as_with_packing_off: PACKS,
    a_steady_packed_pass_maps_nothing_and_never_waits: PACKS | STAND_IN,
    a_lease_unpacks_its_pages_in_one_launch_with_no_wait: PACKS | STAND_IN,
    no_page_of_a_read_write_sweep_streams_plain: PACKS | STAND_IN,
    an_unpacking_that_got_no_fence_ends_before_its_next_try: PACKS | STAND_IN,
    a_driver_call_that_fails_loses_no_packed_page: PACKS | STAND_IN,
    packing_stays_off_where_the_kernels_cannot_be_loaded: PACKS | STAND_IN,
}

const BUDGET: usize = 64;

/// Pages that are large enough for their directories not to count.
fn page_bytes(rig: &Rig) -> u64 {
    rig.page_bytes.max(32 << 10)
}

fn builder(rig: &Rig, pack: Pack) -> Builder {
    let budget = BUDGET as u64 * page_bytes(rig);
    rig.allow(budget);
    rig.builder(0).page_size(page_bytes(rig)).budget(budget).pack(pack)
}

/// Each page is the same sample, turned by another amount.
fn items(rig: &Rig, kind: Kind, pages: usize) -> Vec<u64> {
    let page: Vec<u64> = bytemuck::pod_collect_to_vec(&kind.generate(page_bytes(rig) as usize, 3));
    (0..pages).flat_map(|turn| [&page[turn..], &page[..turn]]).collect::<Vec<_>>().concat()
}

struct Swept<'a> {
    rig: &'a Rig,
    buffer: ManagedBuffer<u64>,
    expected: Vec<u64>,
    stream: Stream,
    manager: Manager,
}

impl<'a> Swept<'a> {
    fn new(rig: &'a Rig, builder: Builder, kind: Kind, pages: usize) -> Outcome<Self> {
        let ((manager, stream), expected) = (rig.start(builder)?, items(rig, kind, pages));
        Ok(Self { rig, buffer: manager.alloc_from_slice(&expected)?, expected, stream, manager })
    }

    /// Runs passes, and returns the bytes that the last one moved each way.
    fn passes(&mut self, count: usize, write: bool) -> Outcome<[f64; 2]> {
        let mut before = Stats::default();
        for _ in 0..count {
            before = self.manager.stats();
            pass(self.rig, &mut self.buffer, write, &self.stream)?;
            add_to(&mut self.expected, write.into());
        }
        Ok(pages_moved(self.rig, before, self.manager.stats()))
    }

    fn check(&self) {
        let pages = (page_bytes(self.rig) / self.rig.page_bytes) as usize;
        self.rig.assert_kernels_see(&self.buffer, &self.expected, pages, &self.stream);
        assert_holds(&self.buffer, &self.expected);
        assert!(self.manager.stats().peak_resident_bytes <= BUDGET as u64 * page_bytes(self.rig));
    }
}

fn pass(rig: &Rig, buffer: &mut ManagedSlice<u64>, write: bool, on: &Stream) -> um::Result<()> {
    rig.tick();
    if write {
        let mut chunks = buffer.chunks_mut(1, on)?.bytes(page_bytes(rig));
        return chunks.try_for_each(|lease| rig.add(&mut lease?, 1));
    }
    buffer.chunks(1, on)?.bytes(page_bytes(rig)).try_for_each(|lease| lease?.release())
}

fn pages_moved(rig: &Rig, before: Stats, after: Stats) -> [f64; 2] {
    [after.bytes_to_device - before.bytes_to_device, after.bytes_to_host - before.bytes_to_host]
        .map(|bytes| bytes as f64 / page_bytes(rig) as f64)
}

fn data_a_little_past_the_budget_stops_crossing_the_link(rig: &Rig) -> Outcome {
    for write in [false, true] {
        let mut data = Swept::new(rig, builder(rig, Pack::On), Kind::Bf16, 72)?;
        data.passes(3, write)?;
        let before = data.manager.stats();
        assert_eq!(data.passes(1, write)?, [0.0; 2]);
        let after = data.manager.stats();
        // Only as many are packed as it takes, and one that was only read is not packed again.
        let unpacks = after.unpacks - before.unpacks;
        assert!((27..=48).contains(&unpacks), "{unpacks}");
        assert_eq!(after.packs - before.packs, if write { unpacks } else { 0 });
        assert_eq!((after.faults, after.evictions), (before.faults, before.evictions));
        assert!(after.bytes_saved_on_device >= 8 * page_bytes(rig), "{after:?}");
        data.check();
    }
    Ok(())
}

fn data_far_past_the_budget_crosses_and_rests_packed(rig: &Rig) -> Outcome {
    // Plain pages would have to move 64 each way.
    for (kind, write, most) in
        [(Kind::Bf16, false, 36.0), (Kind::Bf16, true, 40.0), (Kind::Fp32, false, 56.0)]
    {
        let mut data = Swept::new(rig, builder(rig, Pack::On), kind, 128)?;
        let [inward, outward] = data.passes(6, write)?;
        assert!(inward < most && outward < if write { most } else { 2.0 }, "{inward}, {outward}");
        let stats = data.manager.stats();
        assert!(stats.bytes_saved_on_link > 0 && stats.bytes_saved_on_host > 0, "{stats:?}");
        data.check();
    }
    Ok(())
}

fn data_that_fits_is_never_packed(rig: &Rig) -> Outcome {
    let mut data = Swept::new(rig, builder(rig, Pack::On), Kind::Bf16, BUDGET)?;
    assert_eq!(data.passes(3, true)?, [0.0; 2]);
    assert_eq!(data.manager.stats().packs, 0);
    Ok(())
}

fn a_packed_run_replays_with_its_counts_and_at_other_budgets(rig: &Rig) -> Outcome {
    let file = tempfile::NamedTempFile::new()?;
    let mut data = Swept::new(rig, builder(rig, Pack::On).record(file.path()), Kind::Bf16, 96)?;
    data.passes(2, true)?;
    data.passes(4, false)?;
    let live = data.manager.stats();
    data.manager.finish_recording()?;
    let replayed = |replay: Replay| {
        Ok::<_, um::Error>(replay.run(Trace::open(file.path())?)?.outcomes.remove(0))
    };
    let same = replayed(Replay::new())?;
    assert_eq!(
        [same.misses, same.evictions, same.bytes_to_device, same.bytes_to_host],
        [live.faults, live.evictions, live.bytes_to_device, live.bytes_to_host]
    );
    // With these frames it all stays on the device, but only if it is packed.
    let larger = || Replay::new().capacity(Capacity::Pages(80));
    let pages_in = |replay| replayed(replay).map(|run| run.bytes_to_device / page_bytes(rig));
    assert!(pages_in(larger())? < 96 + 8 && pages_in(larger().pack_ratio(1.0))? >= 96 + 5 * 16);
    Ok(())
}

fn data_that_does_not_pack_moves_as_it_does_with_packing_off(rig: &Rig) -> Outcome {
    let counts = |pack| {
        let mut data = Swept::new(rig, builder(rig, pack), Kind::Random, 80)?;
        data.passes(2, true)?;
        data.passes(2, false)?;
        Ok::<_, Unexpected>(data.manager.stats())
    };
    assert_eq!(counts(Pack::On)?, counts(Pack::Off)?);
    Ok(())
}

fn data_that_stops_packing_is_kept_and_goes_back_to_plain(rig: &Rig) -> Outcome {
    let mut data = Swept::new(rig, builder(rig, Pack::On), Kind::Bf16, 96)?;
    data.passes(3, true)?;
    // These overflow heads that were sized for what the pages held before.
    data.expected = items(rig, Kind::Random, 96);
    let page = data.expected.len() / 96;
    for (index, items) in data.expected.chunks(page).enumerate() {
        let source = data.manager.alloc_from_slice(items)?;
        data.buffer
            .slice_mut(index * page..(index + 1) * page)?
            .copy_from(&source, &data.stream)?;
    }
    data.passes(5, false)?;
    let before = data.manager.stats();
    data.passes(1, false)?;
    assert_eq!(data.manager.stats().unpacks, before.unpacks);
    data.check();
    Ok(())
}

fn every_kind_of_use_works_on_packed_pages(rig: &Rig) -> Outcome {
    let mut data = Swept::new(rig, builder(rig, Pack::On), Kind::Mixed, 128)?;
    let page = data.expected.len() / 128;
    // Each part covers pages on the device and on the host, and starts and ends inside one.
    for (turn, start) in (0..8).map(|turn| (turn, turn * 15 * page + 7)) {
        data.passes(2, true)?;
        let part = start..start + 6 * page + 3;
        assert!(data.manager.stats().bytes_saved_on_device > 0 || turn > 5, "turn {turn}");
        let Swept { buffer, expected, stream, manager, .. } = &mut data;
        match turn {
            0 => add_to(&mut buffer.write(part.clone())?, 1),
            1 => buffer.overwrite(part.clone())?.fill(1),
            2 => buffer.discard(part.clone())?,
            3 => buffer.evict(part.clone())?,
            4 => buffer.advise(part.clone(), Advice::Pin(FIRST))?,
            5 => {
                buffer.advise(part.clone(), Advice::PreferredLocation(Location::Host))?;
                rig.add(&mut buffer.lease_mut(part.clone(), stream)?, 1)?;
            }
            6 => rig.add(&mut buffer.lease_mut(.., stream)?, 1)?,
            _ => manager.set_budget(FIRST, 20 * page_bytes(rig))?,
        }
        match turn {
            0 | 5 => add_to(&mut expected[part.clone()], 1),
            1 | 2 => expected[part.clone()].fill(2 - turn as u64),
            6 => add_to(expected, 1),
            _ => {}
        }
        assert_same(&buffer.read(part.clone())?, &expected[part]);
    }
    if rig.has(needs::UNIFIED) {
        data.passes(2, true)?;
        data.manager.synchronize()?;
        // SAFETY: the buffer lives on, and no kernel, lease or view uses it.
        let raw = unsafe { std::slice::from_raw_parts(data.buffer.unified_ptr()?, 128 * page) };
        assert_same(raw, &data.expected);
    }
    data.check();
    Ok(())
}

fn a_file_is_read_only_until_its_pages_are_packed(rig: &Rig) -> Outcome {
    let ((manager, stream), expected) =
        (rig.start(builder(rig, Pack::On))?, items(rig, Kind::Bf16, 72));
    let file = rig.file(24, &expected)?;
    let mut buffer = manager.map_file::<u64>(file.path(), 24, expected.len())?;
    (0..3).try_for_each(|_| pass(rig, &mut buffer, false, &stream))?;
    let before = manager.stats();
    pass(rig, &mut buffer, false, &stream)?;
    assert_eq!(pages_moved(rig, before, manager.stats()), [0.0; 2]);
    rig.assert_kernels_see(&buffer, &expected, 4, &stream);
    Ok(())
}

fn a_file_takes_no_host_memory_unless_packing_is_asked_for(rig: &Rig) -> Outcome {
    let expected = items(rig, Kind::Bf16, 192);
    let file = rig.file(0, &expected)?;
    for pack in [Pack::Auto, Pack::On] {
        let (manager, stream) = rig.start(builder(rig, pack))?;
        let mut buffer = manager.map_file::<u64>(file.path(), 0, expected.len())?;
        (0..5).try_for_each(|_| pass(rig, &mut buffer, false, &stream))?;
        let before = manager.stats();
        pass(rig, &mut buffer, false, &stream)?;
        let after = manager.stats();
        // Plain pages would have to move 128, and a few host pages hold tails.
        assert!(pages_moved(rig, before, after)[0] < 120.0 && after.packs - before.packs < 32);
        assert_eq!(after.host_bytes > 16 * page_bytes(rig), pack == Pack::On, "{after:?}");
        rig.assert_kernels_see(&buffer, &expected, 4, &stream);
    }
    Ok(())
}

fn pages_used_twice_a_cycle_are_packed_once_despite_rare_misses(rig: &Rig) -> Outcome {
    let data = Swept::new(rig, builder(rig, Pack::On), Kind::Bf16, 72)?;
    let cold = data.manager.alloc_from_slice(&items(rig, Kind::Bf16, 4))?;
    let page = data.expected.len() / 72;
    let touch = |buffer: &ManagedBuffer<u64>, index: usize| {
        buffer.lease(index * page..(index + 1) * page, &data.stream)?.release()
    };
    let mut packs = Vec::new();
    for cycle in 0..48 {
        for index in 0..72 {
            touch(&data.buffer, index)?;
            if index % 4 == 0 && index >= 12 {
                touch(&data.buffer, index - 12)?;
            }
        }
        if cycle % 8 == 0 {
            cold.evict(..)?;
            (0..4).try_for_each(|index| touch(&cold, index))?;
        }
        packs.push(data.manager.stats().packs);
    }
    assert_eq!(packs[47], packs[44], "{packs:?}");
    data.check();
    Ok(())
}

fn a_file_under_the_default_setting_replays_with_its_counts(rig: &Rig) -> Outcome {
    let (expected, recording) = (items(rig, Kind::Bf16, 128), tempfile::NamedTempFile::new()?);
    let (manager, stream) = rig.start(builder(rig, Pack::Auto).record(recording.path()))?;
    let file = rig.file(0, &expected)?;
    let mut buffer = manager.map_file::<u64>(file.path(), 0, expected.len())?;
    (0..4).try_for_each(|_| pass(rig, &mut buffer, false, &stream))?;
    let live = manager.stats();
    manager.finish_recording()?;
    let replayed = Replay::new().run(Trace::open(recording.path())?)?.outcomes.remove(0);
    assert!(live.packs > 0);
    assert_eq!(
        (replayed.bytes_to_device, replayed.bytes_to_host),
        (live.bytes_to_device, live.bytes_to_host)
    );
    Ok(())
}

fn views_and_discards_give_packed_pages_back(rig: &Rig) -> Outcome {
    for (discards, freed) in [(false, 48), (true, 192)] {
        let mut data = Swept::new(rig, builder(rig, Pack::On), Kind::Bf16, 192)?;
        data.passes(4, true)?;
        match discards {
            true => data.buffer.discard(..)?,
            false => assert!(*data.buffer.read(..)? == data.expected),
        }
        // Spare host pages count as held, so the sign is that new data needs no more.
        data.manager.synchronize()?;
        let held = data.manager.stats().host_bytes.max(freed as u64 * page_bytes(rig));
        let _other = data.manager.alloc_from_slice(&items(rig, Kind::Bf16, freed))?;
        assert!(data.manager.stats().host_bytes <= held, "after a discard: {discards}");
    }
    Ok(())
}

fn pages_are_unpacked_when_the_budget_has_room_again(rig: &Rig) -> Outcome {
    let mut data = Swept::new(rig, builder(rig, Pack::On), Kind::Bf16, 56)?;
    let mut other = data.manager.alloc_from_slice(&items(rig, Kind::Bf16, 20))?;
    for _ in 0..2 {
        data.passes(1, false)?;
        pass(rig, &mut other, false, &data.stream)?;
    }
    assert!(data.manager.stats().bytes_saved_on_device > 0);
    drop(other);
    data.passes(3, false)?;
    assert_eq!(pages_that_are(um::Residence::Resident, &data.buffer), 56);
    data.check();
    drop(data.buffer);
    assert_eq!(data.manager.stats().bytes_saved_on_host, 0);
    Ok(())
}

fn a_tight_host_limit_accepts_as_much_as_with_packing_off(rig: &Rig) -> Outcome {
    let accepted = |pack| {
        let limited = builder(rig, pack).host_limit(160 * page_bytes(rig));
        let mut data = Swept::new(rig, limited, Kind::Bf16, 80)?;
        data.passes(3, true)?;
        assert_eq!(data.manager.stats().packs > 0, pack == Pack::On);
        let (page, mut more) = (items(rig, Kind::Bf16, 1), Vec::new());
        while let Ok(buffer) = data.manager.alloc_from_slice(&page) {
            more.push(buffer);
        }
        let size = page.len();
        for (index, expected) in data.expected.chunks(size).enumerate() {
            assert_same(&data.buffer.read(index * size..(index + 1) * size)?, expected);
        }
        Ok::<_, Unexpected>(more.len())
    };
    assert_eq!(accepted(Pack::On)?, accepted(Pack::Off)?);
    Ok(())
}

fn a_steady_packed_pass_maps_nothing_and_never_waits(rig: &Rig) -> Outcome {
    for pages in [72, 128] {
        let mut data = Swept::new(rig, builder(rig, Pack::On), Kind::Bf16, pages)?;
        data.passes(8, false)?;
        data.manager.synchronize()?;
        rig.driver().clear_calls();
        let waits = rig.driver().host_waits().len();
        data.passes(1, false)?;
        assert_eq!(rig.driver().calls_of("cuMemMap").len(), 0, "{pages} pages");
        assert_eq!(rig.driver().host_waits().len(), waits, "{pages} pages");
    }
    Ok(())
}

/// Leases all of the data four pages at a time, with no kernel.
fn lease_by_fours(data: &mut Swept, write: bool) -> Outcome<Stats> {
    let (len, before) = (page_bytes(data.rig) as usize / 2, data.manager.stats());
    for range in (0..data.expected.len()).step_by(len).map(|start| start..start + len) {
        match write {
            true => data.buffer.lease_mut(range, &data.stream)?.release()?,
            false => data.buffer.lease(range, &data.stream)?.release()?,
        }
    }
    let mut stats = data.manager.stats();
    (stats.packs, stats.unpacks) = (stats.packs - before.packs, stats.unpacks - before.unpacks);
    Ok(stats)
}

fn a_lease_unpacks_its_pages_in_one_launch_with_no_wait(rig: &Rig) -> Outcome {
    let mut data = Swept::new(rig, builder(rig, Pack::On), Kind::Bf16, 72)?;
    (0..8).try_for_each(|_| lease_by_fours(&mut data, false).map(drop))?;
    data.manager.synchronize()?;
    rig.driver().clear_calls();
    let unpacks = lease_by_fours(&mut data, false)?.unpacks;
    let calls = |function| rig.driver().calls_of(function).len();
    assert!(unpacks > 2 * 18 && calls("cuLaunchKernel") <= 18, "{unpacks}");
    assert_eq!(calls("cuStreamWaitEvent"), 0);
    data.check();
    Ok(())
}

fn no_page_of_a_read_write_sweep_streams_plain(rig: &Rig) -> Outcome {
    let mut data = Swept::new(rig, builder(rig, Pack::On), Kind::Bf16, 128)?;
    (0..5).try_for_each(|_| lease_by_fours(&mut data, true).map(drop))?;
    let packs = lease_by_fours(&mut data, true)?.packs;
    assert!(packs >= 125, "{packs} of 128");
    data.check();
    Ok(())
}

fn an_unpacking_that_got_no_fence_ends_before_its_next_try(rig: &Rig) -> Outcome {
    let mut data = Swept::new(rig, builder(rig, Pack::On), Kind::Bf16, 72)?;
    (0..8).try_for_each(|_| lease_by_fours(&mut data, false).map(drop))?;
    let (other, page, mut failures) = (data.manager.stream()?, data.expected.len() / 72, 0);
    for range in (0..72).map(|index| index * page..(index + 1) * page) {
        rig.driver().fail(Failure::of("cuEventRecord"));
        let lease = data.buffer.lease(range.clone(), &data.stream);
        rig.driver().clear_failure();
        failures += usize::from(lease.is_err());
        drop(lease);
        data.buffer.lease(range, &other)?.release()?;
    }
    assert!(failures > 8, "{failures}");
    data.check();
    Ok(())
}

fn a_driver_call_that_fails_loses_no_packed_page(rig: &Rig) -> Outcome {
    let mut data = Swept::new(rig, builder(rig, Pack::On), Kind::Bf16, 96)?;
    for function in
        ["cuLaunchKernel", "cuMemcpyAsync", "cuEventRecord", "cuEventSynchronize", "cuMemMap"]
    {
        data.passes(1, true)?;
        let (page, mut failures) = (data.expected.len() / 96, 0);
        for index in 0..96 {
            rig.driver().fail(Failure::of(function).nth(1 + index as u64 % 3));
            let mut lease =
                || data.buffer.lease_mut(index * page..(index + 1) * page, &data.stream)?.release();
            let outcome = lease();
            let struck = rig.driver().clear_failure();
            outcome.or_else(|error| if struck { lease() } else { Err(error) })?;
            failures += usize::from(struck);
        }
        assert!(failures > 0 || function == "cuMemMap", "{function} never failed");
    }
    data.check();
    Ok(())
}

fn packing_stays_off_where_the_kernels_cannot_be_loaded(rig: &Rig) -> Outcome {
    rig.driver().set("packing=0");
    assert_fails(builder(rig, Pack::On).build(), um::ErrorKind::Unsupported, "cannot pack");
    let mut data = Swept::new(rig, builder(rig, Pack::Auto), Kind::Bf16, 72)?;
    assert!(data.passes(3, true)?[0] >= 8.0);
    assert_eq!(data.manager.stats().packs, 0);
    data.check();
    Ok(())
}

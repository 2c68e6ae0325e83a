//! Leases of each kind: what they move, what they exclude, and those that exceed the budget.

use um::{ErrorKind, Residence};

use crate::harness::*;

cases! {
    every_policy_and_prefetcher_keeps_the_data: ANY,
    clean_pages_are_dropped_and_dirty_ones_saved: PLAIN | EXACT,
    overwriting_copies_nothing_in_and_starts_as_zeros: ANY,
    paging_never_changes_an_address: ANY,
    several_ranges_are_leased_all_or_none: ANY,
    a_writer_is_alone_on_its_bytes: ANY,
    chunks_are_whole_rows_and_cover_the_buffer: ANY,
    an_oversize_lease_runs_one_kernel: IN_PLACE,
    with_everything_pinned_a_lease_is_in_place_or_refused: EXACT,
    tail_pages_are_evictable: EXACT,
    always_mapped_buffers_need_no_lease: IN_PLACE,
    small_always_mapped_buffers_keep_their_neighbours: ANY,
    forgotten_guards_leak_and_keep_excluding: CONCURRENT,
}

fn every_policy_and_prefetcher_keeps_the_data(rig: &Rig) -> Outcome {
    let prefetchers: Vec<_> = um::prefetch::names().collect();
    for (policy, prefetcher) in um::policy::names().zip(prefetchers.iter().cycle()) {
        let (manager, stream) =
            rig.start(rig.builder(FRAMES).policy(policy).prefetch(prefetcher))?;
        let (mut buffer, mut items) = rig.filled(&manager, 21)?;
        (0..2).try_for_each(|_| rig.sweep(&mut buffer, 1, &stream))?;
        add_to(&mut items, 2);
        assert_holds(&buffer, &items);
        let stats = manager.stats();
        assert!(
            stats.evictions + stats.packs >= 10 && stats.policy_errors == 0,
            "{policy}: {stats:?}"
        );
        assert!(stats.peak_resident_bytes <= rig.bytes(FRAMES), "{policy}: {stats:?}");
    }
    Ok(())
}

fn clean_pages_are_dropped_and_dirty_ones_saved(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.textbook())?;
    let (mut buffer, mut items) = rig.filled(&manager, 20)?;
    (0..2).try_for_each(|_| rig.touch(&buffer, &stream))?;
    let stats = manager.stats();
    assert_eq!((stats.faults, stats.evictions), (40, 24));
    assert_eq!((stats.bytes_to_device, stats.bytes_to_host), (rig.bytes(40), 0));

    rig.sweep(&mut buffer, 1, &stream)?;
    assert_eq!(manager.stats().bytes_to_host, rig.bytes(4));
    add_to(&mut items, 1);
    assert_holds(&buffer, &items);
    buffer.evict(..)?;
    assert_eq!((manager.stats().bytes_to_host, manager.stats().resident_bytes), (rig.bytes(20), 0));
    Ok(())
}

fn overwriting_copies_nothing_in_and_starts_as_zeros(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.textbook())?;
    let (mut buffer, mut items) = rig.filled(&manager, 8)?;
    rig.add(&mut buffer.lease_overwrite(rig.pages(1..3), &stream)?, 5)?;
    items[rig.pages(1..3)].fill(5);
    assert_eq!(manager.stats().bytes_to_device, 0);
    assert_same(&buffer.overwrite(rig.pages(2..3))?, &vec![0; rig.page]);
    items[rig.pages(2..3)].fill(0);
    assert_eq!(manager.stats().bytes_to_host, 0);

    let ragged = 4 * rig.page - 3..6 * rig.page + 3;
    rig.add(&mut buffer.lease_overwrite(ragged.clone(), &stream)?, 6)?;
    items[ragged].fill(6);
    assert_holds(&buffer, &items);
    Ok(())
}

fn paging_never_changes_an_address(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (buffer, _) = rig.filled(&manager, 24)?;
    let start = buffer.device_ptr(FIRST)?.cast_const();
    for page in (0..24).chain(0..24) {
        let lease = buffer.lease(rig.pages(page..page + 1), &stream)?;
        assert_eq!(lease.as_ptr(), start.wrapping_add(page * rig.page));
    }
    Ok(())
}

fn several_ranges_are_leased_all_or_none(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (source, from) = rig.filled(&manager, 4)?;
    let (target, to) = rig.filled(&manager, 4)?;
    let (source, target) = (source.into_shared(), target.into_shared());

    let blocker = manager.lease(source.request_mut(9..10), &stream)?;
    let both = || manager.lease((target.request_overwrite(..), source.request(..)), &stream);
    assert_fails(both(), ErrorKind::Conflict, "write lease");
    drop(blocker);
    let stray = (target.request_overwrite(..), source.request(..=source.len()));
    assert_fails(manager.lease(stray, &stream), ErrorKind::OutOfBounds, "outside");
    assert_holds(&target, &to);

    let (mut output, input) = both()?;
    rig.run(Kernel::Add, &mut output, &input)?;
    drop(output);
    assert_fails(target.read(..), ErrorKind::Conflict, "");
    input.release()?;
    assert_holds(&target, &from);
    Ok(())
}

fn a_writer_is_alone_on_its_bytes(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let buffer = manager.alloc_from_slice(&[1u64; 100])?.into_shared();
    let readers = (buffer.lease(10..20, &stream)?, buffer.lease(15..25, &stream)?);
    assert_fails(buffer.write(19..20), ErrorKind::Conflict, "");
    assert_fails(manager.lease(buffer.request_mut(..11), &stream), ErrorKind::Conflict, "lease");
    assert_fails(buffer.slice_mut(..)?.discard(..), ErrorKind::Conflict, "lease");
    assert_eq!(buffer.read(10..20).is_ok(), rig.has(needs::CONCURRENT));
    drop(readers);
    let writer = buffer.write(10..20)?;
    assert_fails(buffer.read(19..), ErrorKind::Conflict, "view");
    assert_fails(buffer.lease(..11, &stream), ErrorKind::Conflict, "view");
    drop((buffer.write(20..)?, writer));
    assert_holds(&buffer, &[1; 100]);
    Ok(())
}

fn chunks_are_whole_rows_and_cover_the_buffer(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let row = rig.page / 3 + 1;
    let mut items = pattern(61 * row, 0);
    let mut buffer = manager.alloc_from_slice(&items)?;
    let mut next = 0;
    for lease in buffer.chunks_mut(row, &stream)? {
        let mut lease = lease?;
        assert!(lease.range().start == next && lease.len() % row == 0 && lease.len() <= 4 * row);
        next = lease.range().end;
        rig.add(&mut lease, 1)?;
    }
    add_to(&mut items, 1);
    assert_holds(&buffer, &items);
    buffer.chunks_mut(row, &stream)?.overwrite().try_for_each(|lease| rig.add(&mut lease?, 8))?;
    assert_holds(&buffer, &vec![8; items.len()]);
    Ok(())
}

fn an_oversize_lease_runs_one_kernel(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (mut buffer, mut items) = rig.filled(&manager, 40)?;
    rig.add(&mut buffer.lease_mut(.., &stream)?, 1)?;
    let (first, resident) = (manager.stats(), pages_that_are(Residence::Resident, &buffer));
    assert!((FRAMES - 1..=FRAMES).contains(&resident), "{resident} pages are resident");
    assert_eq!(pages_that_are(Residence::InPlace, &buffer), 40 - resident);

    rig.add(&mut buffer.lease_mut(.., &stream)?, 1)?;
    let second = manager.stats();
    assert_eq!(
        (second.bytes_to_device, second.in_place_maps),
        (first.bytes_to_device, first.in_place_maps)
    );
    rig.sweep(&mut buffer, 1, &stream)?;
    add_to(&mut items, 3);
    rig.assert_kernels_see(&buffer, &items, 40, &stream);
    assert_holds(&buffer, &items);
    Ok(())
}

fn with_everything_pinned_a_lease_is_in_place_or_refused(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (hog, _) = rig.filled(&manager, FRAMES)?;
    let (mut buffer, mut items) = rig.filled(&manager, 2)?;
    let held = hog.lease(.., &stream)?;
    if rig.has(needs::IN_PLACE) {
        rig.add(&mut buffer.lease_mut(.., &stream)?, 1)?;
        add_to(&mut items, 1);
        assert_eq!(pages_that_are(Residence::InPlace, &buffer), 2);
    } else {
        assert_fails(buffer.lease_overwrite(.., &stream), ErrorKind::OutOfDeviceMemory, "chunks");
    }
    assert_eq!((pages_that_are(Residence::Resident, &hog), manager.stats().evictions), (FRAMES, 0));
    drop(held);
    rig.assert_kernels_see(&buffer, &items, 2, &stream);
    Ok(())
}

fn tail_pages_are_evictable(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.textbook())?;
    let len = 4 * rig.page + 1;
    let mut buffers = (0..20).map(|_| manager.alloc::<u64>(len)).collect::<um::Result<Vec<_>>>()?;
    for (amount, buffer) in (1..).zip(&mut buffers) {
        rig.add(&mut buffer.lease_mut(len - 1.., &stream)?, amount)?;
    }
    assert_eq!((manager.stats().evictions, manager.stats().in_place_maps), (4, 0));
    for (amount, buffer) in (1..).zip(&buffers) {
        assert_holds(&*buffer.slice(len - 2..)?, &[0, amount]);
    }
    Ok(())
}

fn add_unleased(rig: &Rig, always_mapped: &um::ManagedSlice<u64>, stream: &um::Stream) -> Outcome {
    let at = always_mapped.device_ptr(FIRST)? as u64;
    rig.delay(stream)?;
    // SAFETY: the buffer is always mapped, and has no view.
    Ok(unsafe { rig.kernels.launch(Kernel::Add, stream, [at, at, always_mapped.len() as u64, 1]) }?)
}

fn always_mapped_buffers_need_no_lease(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let mut buffer = manager.alloc_always_mapped::<u64>(24 * rig.page, FIRST)?;
    assert_eq!(pages_that_are(Residence::Resident, &buffer), FRAMES);
    add_unleased(rig, &buffer, &stream)?;
    assert_holds(&buffer, &vec![1; 24 * rig.page]);
    let mut items = pattern(24 * rig.page, 0);
    buffer.copy_from_slice(&items)?;
    add_unleased(rig, &buffer, &stream)?;
    buffer.evict(rig.pages(0..8))?;
    add_unleased(rig, &buffer, &stream)?;
    buffer.prefetch(rig.pages(16..24), FIRST)?;
    assert_eq!(pages_that_are(Residence::Resident, &*buffer.slice(rig.pages(8..24))?), FRAMES);
    add_unleased(rig, &buffer, &stream)?;
    add_to(&mut items, 3);
    assert_holds(&buffer, &items);
    add_unleased(rig, &buffer, &stream)?;
    drop(buffer);
    assert_eq!(manager.stats().resident_bytes, 0);
    Ok(stream.synchronize()?)
}

fn small_always_mapped_buffers_keep_their_neighbours(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let first = manager.alloc_always_mapped::<u64>(10, FIRST)?;
    add_unleased(rig, &first, &stream)?;
    for _ in 0..2 {
        let neighbour = manager.alloc_always_mapped::<u64>(10, FIRST)?;
        add_unleased(rig, &neighbour, &stream)?;
        assert_holds(&neighbour, &[1; 10]);
        add_unleased(rig, &first, &stream)?;
    }
    assert_holds(&first, &[3; 10]);
    Ok(())
}

fn forgotten_guards_leak_and_keep_excluding(rig: &Rig) -> Outcome {
    rig.expect_leaks();
    let (manager, stream) = rig.usual()?;
    let (mut buffer, items) = rig.filled(&manager, 4)?;
    let address = buffer.device_ptr(FIRST)?;
    std::mem::forget(buffer.lease_mut(..10, &stream)?);
    std::mem::forget(buffer.write(20..30)?);
    assert_fails(buffer.read(9..11), ErrorKind::Conflict, "lease");
    assert_fails(buffer.lease(29.., &stream), ErrorKind::Conflict, "view");
    assert_fails(buffer.reserve(1), ErrorKind::Conflict, "");
    assert_holds(&*buffer.slice(30..)?, &items[30..]);
    drop(buffer);
    assert_ne!(manager.alloc::<u64>(items.len())?.device_ptr(FIRST)?, address);
    assert_eq!(manager.stats().resident_bytes, rig.bytes(1));
    Ok(())
}

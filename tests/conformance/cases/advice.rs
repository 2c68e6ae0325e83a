//! Advice, explicit moves, and pages that settle in place by themselves.

use um::Residence::{Elsewhere, InPlace, Resident};
use um::{Advice, ErrorKind, Location};

use crate::harness::*;

cases! {
    prefetch_and_evict_move_pages: ANY,
    pinned_pages_stay_until_unpinned: ANY,
    preferred_pages_are_evicted_last: ANY,
    advised_pages_are_used_in_place_until_unset: IN_PLACE,
    discarded_bytes_are_zero_and_are_not_copied: ANY,
    a_host_write_collapses_read_mostly_copies: ANY,
    bouncing_pages_settle_in_place: IN_PLACE,
    sparse_gathers_run_in_place: IN_PLACE,
    advice_is_taken_or_counted_and_changes_no_data: ANY,
}

fn prefetch_and_evict_move_pages(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.textbook())?;
    let (mut buffer, mut items) = rig.filled(&manager, 24)?;
    buffer.prefetch(.., FIRST)?;
    assert_eq!(buffer.residency(FIRST)?, [vec![Resident; 16], vec![Elsewhere; 8]].concat());
    rig.add(&mut buffer.lease_mut(rig.pages(0..4), &stream)?, 1)?;
    let stats = manager.stats();
    assert_eq!((stats.faults, stats.prefetches, stats.prefetches_used), (0, 16, 4));

    buffer.prefetch(.., Location::Host)?;
    assert_eq!(manager.stats().bytes_to_host, rig.bytes(4));
    let held = buffer.lease(..1, &stream)?;
    buffer.evict(..)?;
    drop(held);
    assert_eq!((pages_that_are(Resident, &buffer), manager.stats().prefetches_wasted), (1, 12));
    add_to(&mut items[rig.pages(0..4)], 1);
    assert_holds(&buffer, &items);
    Ok(())
}

fn pinned_pages_stay_until_unpinned(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.textbook())?;
    let (buffer, items) = rig.filled(&manager, 4)?;
    let (crowd, _) = rig.filled(&manager, 20)?;
    buffer.advise(.., Advice::Pin(FIRST))?;
    let too_many = crowd.advise(rig.pages(0..13), Advice::Pin(FIRST));
    assert_fails(too_many, ErrorKind::OutOfDeviceMemory, "pin");
    rig.touch(&crowd, &stream)?;
    buffer.evict(..)?;
    assert_eq!(pages_that_are(Resident, &buffer), 4);
    buffer.unadvise(rig.pages(1..4), Advice::Pin(FIRST))?;
    rig.touch(&crowd, &stream)?;
    assert_eq!(buffer.residency(FIRST)?, [Resident, Elsewhere, Elsewhere, Elsewhere]);
    rig.assert_kernels_see(&buffer, &items, 1, &stream);
    Ok(())
}

fn preferred_pages_are_evicted_last(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.textbook())?;
    let ((buffer, _), (crowd, _)) = (rig.filled(&manager, 4)?, rig.filled(&manager, 20)?);
    let advice = Advice::PreferredLocation(FIRST.into());
    buffer.advise(.., advice)?;
    rig.touch(&buffer, &stream)?;
    rig.touch(&crowd, &stream)?;
    assert_eq!(pages_that_are(Resident, &buffer), 4);
    drop(crowd.lease(rig.pages(0..13), &stream)?);
    assert_eq!(pages_that_are(Resident, &buffer), 3);
    buffer.unadvise(.., advice)?;
    (0..2).try_for_each(|_| rig.touch(&crowd, &stream))?;
    assert_eq!(pages_that_are(Resident, &buffer), 0);
    Ok(())
}

fn advised_pages_are_used_in_place_until_unset(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    for advice in [Advice::AccessedBy(FIRST), Advice::PreferredLocation(Location::Host)] {
        let (mut buffer, mut items) = rig.filled(&manager, 4)?;
        buffer.advise(.., advice)?;
        for _ in 0..2 {
            rig.sweep(&mut buffer, 1, &stream)?;
            add_to(&mut items, 1);
            assert_holds(&buffer, &items);
        }
        let stats = buffer.stats();
        assert_eq!((stats.in_place_maps, stats.bytes_to_device, stats.bytes_to_host), (4, 0, 0));
        buffer.unadvise(rig.pages(0..2), advice)?;
        rig.assert_kernels_see(&buffer, &items, 1, &stream);
        assert_eq!(buffer.residency(FIRST)?, [Resident, Resident, InPlace, InPlace]);
    }
    Ok(())
}

fn discarded_bytes_are_zero_and_are_not_copied(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (mut buffer, mut items) = rig.filled(&manager, 6)?;
    rig.sweep(&mut buffer, 1, &stream)?;
    buffer.discard(rig.page - 2..4 * rig.page + 2)?;
    assert_eq!((pages_that_are(Resident, &buffer), manager.stats().bytes_to_host), (3, 0));
    add_to(&mut items, 1);
    items[rig.page - 2..4 * rig.page + 2].fill(0);
    rig.assert_kernels_see(&buffer, &items, 1, &stream);
    assert_holds(&buffer, &items);
    Ok(())
}

fn a_host_write_collapses_read_mostly_copies(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (mut buffer, mut items) = rig.filled(&manager, 4)?;
    buffer.advise(.., Advice::ReadMostly)?;
    for _ in 0..2 {
        rig.assert_kernels_see(&buffer, &items, 1, &stream);
        assert_holds(&buffer, &items);
    }
    assert_eq!((buffer.stats().bytes_to_device, buffer.stats().bytes_to_host), (rig.bytes(4), 0));
    add_to(&mut buffer.write(rig.pages(1..2))?, 1);
    assert_eq!(buffer.residency(FIRST)?, [Resident, Elsewhere, Resident, Resident]);
    add_to(&mut items[rig.pages(1..2)], 1);
    rig.assert_kernels_see(&buffer, &items, 1, &stream);
    Ok(())
}

fn bouncing_pages_settle_in_place(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (mut buffer, mut items) = rig.filled(&manager, 1)?;
    for _ in 0..12 {
        rig.sweep(&mut buffer, 1, &stream)?;
        add_to(&mut buffer.write(..)?, 1);
    }
    assert_eq!(buffer.residency(FIRST)?, [InPlace]);
    assert!(manager.stats().bytes_to_device <= rig.bytes(5));
    (0..5).try_for_each(|_| rig.sweep(&mut buffer, 1, &stream))?;
    assert_eq!(buffer.residency(FIRST)?, [Resident]);
    add_to(&mut items, 29);
    assert_holds(&buffer, &items);
    Ok(())
}

fn sparse_gathers_run_in_place(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.textbook())?;
    let (hot, _) = rig.filled(&manager, FRAMES - 1)?;
    let (table, items) = rig.filled(&manager, 24)?;
    let mut rows = manager.alloc::<u64>(48 * 4)?;
    rig.touch(&rows, &stream)?;
    rig.touch(&hot, &stream)?;
    let starts = (0..48).map(|row| row * 7 % 24 * rig.page + row);
    let copies: Vec<_> = starts.zip(0..).map(|(at, row)| (at..at + 4, 4 * row)).collect();
    copies.chunks(6).try_for_each(|batch| rows.copy_batch(&table, batch, &stream))?;
    let stats = table.stats();
    assert_eq!((stats.in_place_maps, stats.bytes_to_device, manager.stats().evictions), (24, 0, 0));
    let expected: Vec<u64> = copies.into_iter().flat_map(|(row, _)| items[row].to_vec()).collect();
    assert_holds(&rows, &expected);
    Ok(())
}

fn advice_is_taken_or_counted_and_changes_no_data(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (mut buffer, mut items) = rig.filled(&manager, 6)?;
    let preferred = [FIRST.into(), Location::Host].map(Advice::PreferredLocation);
    let others = [Advice::ReadMostly, Advice::AccessedBy(FIRST), Advice::Pin(FIRST)];
    for advice in preferred.into_iter().chain(others) {
        buffer.advise(3..5 * rig.page - 3, advice)?;
        rig.sweep(&mut buffer, 1, &stream)?;
        buffer.evict(..)?;
        buffer.unadvise(rig.page.., advice)?;
        rig.sweep(&mut buffer, 1, &stream)?;
        add_to(&mut items, 2);
        assert_holds(&buffer, &items);
    }
    assert_eq!(manager.stats().ignored_hints > 0, !rig.has(needs::CONCURRENT));
    Ok(())
}

//! Spilling to disk, on a disk that works and on one that does not.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, Instant};

use um::{Backend, Builder, ErrorKind, Location, ManagedSlice, Stream};

use crate::harness::*;

cases! {
    data_outgrows_the_budget_and_the_host: EXACT,
    a_steady_sweep_reads_ahead_and_keeps_part_on_the_host: EXACT,
    a_lease_may_exceed_the_host: EXACT,
    a_lease_of_resident_pages_with_parts_on_disk_may_exceed_the_host: EXACT,
    a_fault_beside_a_view_finds_the_rest_of_a_spilled_page: EXACT | UNIFIED,
    a_view_may_take_the_frame_of_its_own_spilled_page: EXACT,
    a_write_that_a_failed_read_held_up_is_tried_again: EXACT,
    a_spilling_run_replays_with_its_counts: EXACT,
    raw_pointers_reach_spilled_pages: EXACT | UNIFIED,
    the_file_is_private_and_has_no_name: EXACT,
    a_full_disk_loses_nothing_and_work_goes_on: EXACT,
    each_write_and_read_fails_in_turn: EXACT,
    a_page_that_is_packed_during_a_failed_write_is_written_again: PACKS,
    a_page_is_not_unpacked_under_its_own_write: PACKS,
    a_damaged_page_is_detected: EXACT,
    settings_that_cannot_spill_are_refused: ANY,
    the_simulator_spills_in_huge_pages_if_it_has_room_for_enough: EXACT | UNIFIED,
}

const HOST: usize = 24;
/// Four times the budget and the host together.
const PAGES: usize = 4 * (FRAMES + HOST);

fn spilling(rig: &Rig, disk: &Disk) -> Builder {
    rig.builder(FRAMES).host_limit(rig.bytes(HOST)).spill_dir(disk.path())
}

fn data_outgrows_the_budget_and_the_host(rig: &Rig) -> Outcome {
    let disk = Disk::new();
    let (manager, stream) = rig.start(spilling(rig, &disk))?;
    let (mut buffer, mut items) = rig.filled(&manager, PAGES)?;
    (0..2).try_for_each(|_| rig.sweep(&mut buffer, 1, &stream))?;
    add_to(&mut items, 2);
    rig.assert_kernels_see(&buffer, &items, 2, &stream);
    buffer.evict(..)?;
    buffer.prefetch(.., Location::Host)?;
    assert_same(&buffer.try_clone()?.to_vec()?, &items);
    assert!(manager.stats().host_bytes <= rig.bytes(HOST));
    if rig.has(needs::STAND_IN) {
        let for_packed_sizes = if rig.has(needs::PACKS) { 4096 } else { 0 };
        assert!(rig.driver().pinned_memory().peak <= rig.bytes(HOST) + for_packed_sizes);
    }
    drop(buffer);
    manager.synchronize()?;
    assert!(disk.spill_file().unwrap().metadata()?.blocks() * 512 <= rig.bytes(2));
    Ok(())
}

fn a_steady_sweep_reads_ahead_and_keeps_part_on_the_host(rig: &Rig) -> Outcome {
    let disk = Disk::new();
    let (manager, stream) = rig.start(spilling(rig, &disk))?;
    let (mut buffer, _) = rig.filled(&manager, PAGES)?;
    (0..4).try_for_each(|_| rig.sweep(&mut buffer, 1, &stream))?;
    let before = manager.stats();
    rig.sweep(&mut buffer, 1, &stream)?;
    let after = manager.stats();
    let most = rig.bytes(PAGES - FRAMES / 2 - HOST / 3);
    assert!(after.bytes_from_disk - before.bytes_from_disk <= most, "{before:?} {after:?}");
    assert!(after.bytes_to_disk - before.bytes_to_disk <= most, "{before:?} {after:?}");
    assert_eq!((after.requests - before.requests, after.faults), (PAGES as u64, before.faults));
    // What is only read is written no more.
    (0..2).try_for_each(|_| rig.touch(&buffer, &stream))?;
    let written = manager.stats().bytes_to_disk;
    rig.touch(&buffer, &stream)?;
    assert_eq!(manager.stats().bytes_to_disk, written);
    Ok(())
}

fn a_lease_may_exceed_the_host(rig: &Rig) -> Outcome {
    let disk = Disk::new();
    let (manager, stream) = rig.start(spilling(rig, &disk).host_limit(rig.bytes(4)))?;
    let (mut buffer, mut items) = rig.filled(&manager, 3 * FRAMES)?;
    for first in [0, FRAMES, 2 * FRAMES, 0] {
        let range = rig.pages(first..first + FRAMES);
        rig.add(&mut buffer.lease_mut(range.clone(), &stream)?, 1)?;
        add_to(&mut items[range], 1);
    }
    assert_fails(buffer.read(..), ErrorKind::OutOfHostMemory, "smaller ranges");
    assert_same(&buffer.to_vec()?, &items);
    Ok(())
}

fn a_lease_of_resident_pages_with_parts_on_disk_may_exceed_the_host(rig: &Rig) -> Outcome {
    let disk = Disk::new();
    let (manager, stream) = rig.start(spilling(rig, &disk).host_limit(rig.bytes(4)))?;
    let (mut buffer, mut items) = rig.filled(&manager, 12)?;
    rig.sweep(&mut buffer, 1, &stream)?;
    add_to(&mut items, 1);
    for at in (0..12).map(|page| page * rig.page) {
        (buffer.write(at..=at)?[0], items[at]) = (7, 7);
    }
    assert_eq!(pages_that_are(um::Residence::Resident, &buffer), 12);
    let before = manager.stats().bytes_from_disk;
    rig.assert_kernels_see(&buffer, &items, 12, &stream);
    assert!((8 * 8..=12 * 8).contains(&(manager.stats().bytes_from_disk - before)));
    Ok(())
}

fn a_fault_beside_a_view_finds_the_rest_of_a_spilled_page(rig: &Rig) -> Outcome {
    let disk = Disk::new();
    let (manager, stream) = rig.start(spilling(rig, &disk))?;
    let (buffer, mut items) = rig.filled(&manager, 1)?;
    drop(rig.filled(&manager, 2 * HOST)?);
    rig.touch(&buffer, &stream)?;
    // The page is then in a frame and on disk, and loses its host page.
    drop(rig.filled(&manager, 2 * HOST)?);
    let (view, last) = (buffer.read(..1)?, buffer.unified_ptr()?.wrapping_add(rig.page - 1) as u64);
    // SAFETY: nothing else uses that item until the kernel has ended.
    unsafe { rig.kernels.launch(Kernel::Add, &stream, [last, last, 1, 1]) }?;
    stream.synchronize()?;
    drop(view);
    items[rig.page - 1] += 1;
    assert_holds(&buffer, &items);
    Ok(())
}

fn a_view_may_take_the_frame_of_its_own_spilled_page(rig: &Rig) -> Outcome {
    let disk = Disk::new();
    let (manager, stream) = rig.start(spilling(rig, &disk).host_limit(rig.bytes(4)))?;
    let (buffer, items) = rig.filled(&manager, FRAMES + 4)?;
    buffer.lease(rig.pages(0..FRAMES), &stream)?.release()?;
    buffer.slice(rig.pages(FRAMES..FRAMES + 4))?.to_vec()?;
    // The host is then full of pages that can only move to a frame.
    disk.behaviour().full = true;
    let _kept = rig.filled(&manager, 4)?;
    assert_eq!(pages_that_are(um::Residence::Resident, &buffer), FRAMES);
    assert_same(&buffer.read(rig.pages(0..2))?, &items[rig.pages(0..2)]);
    Ok(())
}

fn a_write_that_a_failed_read_held_up_is_tried_again(rig: &Rig) -> Outcome {
    let disk = Disk::new();
    let (manager, _) = rig.start(spilling(rig, &disk).host_limit(rig.bytes(4)))?;
    let (mut buffer, mut items) = rig.filled(&manager, 2 * FRAMES)?;
    let always = manager.alloc_always_mapped::<u64>(FRAMES * rig.page, FIRST)?;
    assert_same(&buffer.to_vec()?, &items);
    // Each of these pages is written whole, so the rest of it must be read first.
    disk.behaviour().unreadable = true;
    let written = (0..FRAMES).map(|page| page * rig.page).take_while(|&at| {
        buffer.overwrite(at..=at).map(|mut view| (view[0], items[at]) = (7, 7)).is_ok()
    });
    assert!((1..=4).contains(&written.count()));
    disk.behaviour().unreadable = false;
    let last = rig.pages(FRAMES..FRAMES + 2);
    assert_same(&buffer.read(last.clone())?, &items[last]);
    drop(always);
    assert_same(&buffer.to_vec()?, &items);
    Ok(())
}

fn a_spilling_run_replays_with_its_counts(rig: &Rig) -> Outcome {
    let run = |builder: Builder| -> Outcome<um::Stats> {
        let (manager, stream) = rig.start(builder)?;
        let (mut buffer, _) = rig.filled(&manager, 2 * (FRAMES + HOST))?;
        (0..2).try_for_each(|_| rig.sweep(&mut buffer, 1, &stream))?;
        (0..HOST).try_for_each(|page| buffer.read(rig.pages(page..page + 1)).map(drop))?;
        manager.finish_recording()?;
        let mut stats = manager.stats();
        stats.host_bytes = 0;
        Ok(stats)
    };
    let (disk, recording) = (Disk::new(), rig.file(0, &[])?);
    let stats = run(spilling(rig, &disk).record(recording.path()))?;
    assert!(stats.bytes_from_disk > rig.bytes(HOST));
    assert_eq!(super::counts::replay(recording.path())?, stats);
    if !rig.target.is_real() {
        assert_eq!(run(spilling(rig, &disk).backend(um::Backend::Sim))?, stats);
    }
    Ok(())
}

fn raw_pointers_reach_spilled_pages(rig: &Rig) -> Outcome {
    let disk = Disk::new();
    let (manager, stream) = rig.start(spilling(rig, &disk))?;
    let (buffer, mut items) = rig.filled(&manager, PAGES)?;
    let (start, len) = (buffer.unified_ptr()?, buffer.len());
    // SAFETY: the kernel has ended before the host uses the buffer, and nothing else does.
    unsafe {
        rig.kernels.launch(Kernel::Add, &stream, [start as u64, start as u64, len as u64, 1])?;
        stream.synchronize()?;
        add_to(std::slice::from_raw_parts_mut(start, len), 2);
    }
    add_to(&mut items, 3);
    assert_same(&buffer.to_vec()?, &items);
    Ok(())
}

fn the_file_is_private_and_has_no_name(rig: &Rig) -> Outcome {
    let disk = Disk::new();
    let buffer = rig.filled(&spilling(rig, &disk).build()?, 2 * HOST)?;
    let found = disk.spill_file().unwrap().metadata()?;
    assert!(found.len() >= rig.bytes(HOST) && found.mode() & 0o777 == 0o600, "{found:?}");
    assert_eq!(std::fs::read_dir(disk.path())?.count(), 0);
    drop(buffer);
    assert!(disk.spill_file().is_none());
    Ok(())
}

/// Adds 1 to the pages from `first` on. Returns the page that failed, with the error.
fn sweep_from(
    rig: &Rig,
    buffer: &mut ManagedSlice<u64>,
    first: usize,
    stream: &Stream,
) -> Option<(usize, um::Error)> {
    (first..buffer.len() / rig.page).find_map(|page| {
        let lease = buffer.lease_mut(rig.pages(page..page + 1), stream);
        lease.and_then(|mut lease| rig.add(&mut lease, 1)).err().map(|error| (page, error))
    })
}

fn a_full_disk_loses_nothing_and_work_goes_on(rig: &Rig) -> Outcome {
    let disk = Disk::new();
    let (manager, stream) = rig.start(spilling(rig, &disk))?;
    let (mut other, mut other_items) = rig.filled(&manager, 1)?;
    let (old, old_items) = rig.filled(&manager, 2 * HOST)?;
    let mut buffer = manager.alloc::<u64>(PAGES * rig.page)?;
    rig.sweep(&mut other, 1, &stream)?;
    disk.behaviour().full = true;
    let (accepted, error) = sweep_from(rig, &mut buffer, 0, &stream).unwrap();
    assert_fails(Err::<(), _>(error.clone()), ErrorKind::Io, disk.name());
    assert!(error.to_string().contains("No space left"), "{error}");

    assert_same(&old.to_vec()?, &old_items);
    assert_same(&buffer.slice(rig.pages(0..accepted))?.to_vec()?, &vec![1; accepted * rig.page]);
    rig.sweep(&mut other, 1, &stream)?;
    disk.behaviour().full = false;
    assert!(sweep_from(rig, &mut buffer, accepted, &stream).is_none());
    assert_same(&buffer.to_vec()?, &vec![1; PAGES * rig.page]);
    add_to(&mut other_items, 2);
    assert_holds(&other, &other_items);
    Ok(())
}

/// One failure is hidden by a second try, for a spill file and for a writable one.
fn each_write_and_read_fails_in_turn(rig: &Rig) -> Outcome {
    const EACH: usize = 11;
    let scenario = |behaviour: Behaviour| -> Outcome<(u64, u64)> {
        let disk = Disk::new();
        let (manager, stream) = rig.start(spilling(rig, &disk).host_limit(rig.bytes(4)))?;
        let (path, mut items) = (disk.path().join("data"), pattern(EACH * rig.page, rig.tick()));
        let mut buffers =
            [manager.alloc(items.len())?, manager.create_file(&path, &[], items.len())?];
        *disk.behaviour() = behaviour;
        buffers.iter_mut().try_for_each(|buffer| buffer.copy_from_slice(&items))?;
        buffers.iter_mut().try_for_each(|buffer| rig.sweep(buffer, 1, &stream))?;
        add_to(&mut items, 1);
        buffers[1].flush()?;
        assert!(std::fs::read(&path)? == bytemuck::cast_slice::<_, u8>(&items));
        buffers
            .iter()
            .try_for_each(|buffer| buffer.to_vec().map(|found| assert_same(&found, &items)))?;
        drop((buffers, stream, manager));
        rig.assert_clean();
        let behaviour = disk.behaviour();
        Ok((behaviour.writes, behaviour.reads))
    };
    let (writes, reads) = scenario(Behaviour::default())?;
    assert!(writes > 2 * EACH as u64 && reads > EACH as u64);
    let every = rig.target.name == "sim" || std::env::var_os("UM_INJECT_ALL").is_some();
    let stride = if every { 1 } else { 9 };
    for nth in (1..=writes).step_by(stride).map(Some) {
        scenario(Behaviour { failing_write: nth, ..Behaviour::default() })?;
        scenario(Behaviour { lost_write: nth, ..Behaviour::default() })?;
    }
    for nth in (1..=reads).step_by(stride).map(Some) {
        scenario(Behaviour { short_read: nth, ..Behaviour::default() })?;
    }
    Ok(())
}

fn a_page_that_is_packed_during_a_failed_write_is_written_again(rig: &Rig) -> Outcome {
    let (disk, items) = (Disk::new(), packable(76 * rig.page));
    let (manager, stream) = rig.start(spilling(rig, &disk).host_limit(rig.bytes(96)))?;
    // The host is full enough for writes to start, and not for their outcomes to be needed.
    disk.behaviour().full = true;
    let buffer = manager.alloc_from_slice(&items)?;
    (0..4).try_for_each(|_| rig.touch(&buffer, &stream))?;
    let stats = manager.stats();
    assert!(stats.bytes_to_disk > 0 && stats.bytes_saved_on_host > 0, "{stats:?}");
    manager.synchronize()?;
    // Every write that was started must have met the full disk.
    while disk.behaviour().writes * rig.page_bytes < stats.bytes_to_disk {
        std::thread::yield_now();
    }
    disk.behaviour().full = false;
    let _crowd = rig.filled(&manager, 200)?;
    assert_same(&buffer.to_vec()?, &items);
    Ok(())
}

fn a_page_is_not_unpacked_under_its_own_write(rig: &Rig) -> Outcome {
    let (disk, mut items) = (Disk::new(), packable(76 * rig.page));
    let (manager, stream) = rig.start(spilling(rig, &disk).host_limit(rig.bytes(96)))?;
    disk.behaviour().busy_until = Some(Instant::now() + Duration::from_millis(500));
    let mut buffer = manager.alloc_from_slice(&items)?;
    buffer.discard(rig.pages(16..40))?;
    // The first pages are being written. The others' uses teach um that the data packs.
    let (written, others) = (rig.pages(0..4), rig.pages(40..76));
    (0..4).try_for_each(|_| rig.touch(&*buffer.slice(others.clone())?, &stream))?;
    // They are packed after their second fetch, when a wide lease takes their frames.
    for pass in 0..3 {
        if pass < 2 {
            rig.touch(&*buffer.slice(written.clone())?, &stream)?;
        } else {
            rig.sweep(&mut *buffer.slice_mut(written.clone())?, 1, &stream)?;
        }
        drop(buffer.lease(rig.pages(40..40 + FRAMES - 1), &stream)?);
    }
    add_to(&mut items[written.clone()], 1);
    let before = manager.stats();
    assert_same(&buffer.read(written.clone())?, &items[written]);
    assert!(before.bytes_to_disk > 0 && manager.stats().unpacks > before.unpacks);
    drop((buffer, stream, manager));
    assert_eq!(disk.behaviour().overtaken, 0);
    Ok(())
}

fn a_damaged_page_is_detected(rig: &Rig) -> Outcome {
    let disk = Disk::new();
    let (manager, stream) = rig.start(spilling(rig, &disk))?;
    let (mut buffer, items) = rig.filled(&manager, 3 * HOST)?;
    let (file, mut byte) = (disk.spill_file().unwrap(), [0]);
    file.read_exact_at(&mut byte, 100)?;
    file.write_all_at(&[byte[0] ^ 4], 100)?;
    let page =
        |buffer: &ManagedSlice<u64>, page: usize| buffer.slice(rig.pages(page..page + 1))?.to_vec();
    let damaged: Vec<usize> = (0..3 * HOST).filter(|at| page(&buffer, *at).is_err()).collect();
    let &[damaged] = &damaged[..] else { panic!("{damaged:?}") };
    assert_fails(page(&buffer, damaged), ErrorKind::Io, "is damaged");
    assert_fails(
        buffer.lease_mut(rig.pages(damaged..damaged + 1), &stream),
        ErrorKind::Io,
        disk.name(),
    );
    file.write_all_at(&byte, 100)?;
    assert_same(&buffer.to_vec()?, &items);
    file.set_len(0)?;
    assert_fails(buffer.to_vec(), ErrorKind::Io, "cannot read the spill file");
    // A page that is overwritten is not read.
    rig.add(&mut buffer.lease_overwrite(rig.pages(0..2), &stream)?, 5)?;
    assert_holds(&*buffer.slice(rig.pages(0..2))?, &vec![5; 2 * rig.page]);
    Ok(())
}

fn settings_that_cannot_spill_are_refused(rig: &Rig) -> Outcome {
    let disk = Disk::new();
    let missing = spilling(rig, &disk).spill_dir(disk.path().join("missing"));
    assert_fails(missing.build(), ErrorKind::InvalidInput, "missing");
    let cramped = spilling(rig, &disk).host_limit(rig.bytes(3)).build();
    let why = if rig.has(needs::EXACT) { "too small to spill" } else { "cannot spill" };
    assert_fails(cramped, ErrorKind::InvalidInput, why);
    Ok(())
}

fn the_simulator_spills_in_huge_pages_if_it_has_room_for_enough(_: &Rig) -> Outcome {
    let disk = Disk::new();
    let sim = |host: u64| Builder::new().backend(Backend::Sim).budget(32 << 20).host_limit(host);
    assert_eq!(sim(32 << 20).spill_dir(disk.path()).build()?.page_size(), 2 << 20);
    assert_eq!(sim(30 << 20).spill_dir(disk.path()).build()?.page_size(), 128 << 10);
    assert_eq!(sim(32 << 20).build()?.page_size(), 128 << 10);
    Ok(())
}

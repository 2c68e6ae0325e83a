//! The host as a pool: what gives way at its limit, what counts, and that data can be read back.

use um::{ErrorKind, Manager};

use crate::harness::*;

cases! {
    whatever_was_accepted_reads_back: ANY,
    a_host_that_was_filled_first_still_reads_back: ANY,
    staging_for_a_file_leaves_a_page_to_read_with: STAND_IN | EXACT,
    always_mapped_pages_leave_a_page_to_read_with: EXACT | IN_PLACE,
    zero_pages_give_way: EXACT,
    outdated_pages_give_way: EXACT,
    a_view_of_a_file_counts: ANY,
    pinned_memory_counts_and_follows_the_limit: IN_PLACE,
    an_ended_lease_frees_pinned_memory: STAND_IN | IN_PLACE | REGISTERS,
    small_buffers_stay_dense: EXACT,
    small_buffers_leave_in_a_few_copies: STAND_IN | EXACT,
}

#[track_caller]
fn assert_within_limit(manager: &Manager) {
    let stats = manager.stats();
    assert!(stats.host_bytes + stats.pinned_bytes <= manager.host_limit(), "{stats:?}");
}

/// Adds 1 to one page after another until that is refused. Returns how many were accepted.
fn fill_up(rig: &Rig, buffer: &mut um::ManagedSlice<u64>, stream: &um::Stream) -> Outcome<usize> {
    for page in 0.. {
        match buffer.lease_mut(rig.pages(page..page + 1), stream) {
            Ok(mut lease) => rig.add(&mut lease, 1)?,
            refused => {
                assert_fails(refused, ErrorKind::OutOfHostMemory, "host memory limit");
                return Ok(page);
            }
        }
    }
    unreachable!()
}

fn whatever_was_accepted_reads_back(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(FRAMES).host_limit(rig.bytes(10)))?;
    let mut buffer = manager.alloc::<u64>(40 * rig.page)?;
    let accepted = fill_up(rig, &mut buffer, &stream)?;
    assert_eq!(accepted, FRAMES + 10 - 1);
    let mut data = buffer.slice_mut(rig.pages(0..accepted))?;
    assert_same(&data.to_vec()?, &vec![1; accepted * rig.page]);
    rig.sweep(&mut data, 1, &stream)?;
    // One lease swaps several pages through the one that is spare.
    rig.add(&mut data.lease_mut(rig.pages(0..6), &stream)?, 1)?;
    assert_same(&data.slice(rig.pages(0..6))?.to_vec()?, &vec![3; 6 * rig.page]);
    assert_same(
        &data.slice(rig.pages(6..accepted))?.to_vec()?,
        &vec![2; (accepted - 6) * rig.page],
    );
    assert_within_limit(&manager);
    Ok(())
}

fn a_host_that_was_filled_first_still_reads_back(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.textbook().host_limit(rig.bytes(8)))?;
    let (ballast, items) = rig.filled(&manager, 8)?;
    let mut buffer = manager.alloc::<u64>(40 * rig.page)?;
    let accepted = fill_up(rig, &mut buffer, &stream)?;
    assert_eq!(accepted, FRAMES - 1);
    assert_same(&buffer.slice(rig.pages(0..accepted))?.to_vec()?, &vec![1; accepted * rig.page]);
    assert_same(&ballast.to_vec()?, &items);
    Ok(())
}

fn staging_for_a_file_leaves_a_page_to_read_with(rig: &Rig) -> Outcome {
    let builder = rig.builder(FRAMES).host_limit(rig.bytes(8)).pinned_limit(rig.bytes(16));
    let (manager, stream) = rig.start(builder)?;
    let mut buffer = manager.alloc::<u64>(2 * rig.page)?;
    rig.sweep(&mut buffer, 1, &stream)?;
    // It is too large to register, and its staging takes what it can get of the limit.
    let file = rig.file(0, &pattern(20 * rig.page, 0))?;
    let _mapped = manager.map_file::<u64>(file.path(), 0, 20 * rig.page)?;
    assert!(manager.stats().pinned_bytes >= rig.bytes(4));
    assert_same(&buffer.to_vec()?, &vec![1; 2 * rig.page]);
    Ok(())
}

fn always_mapped_pages_leave_a_page_to_read_with(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(FRAMES).host_limit(rig.bytes(4)))?;
    let mut buffer = manager.alloc::<u64>(2 * rig.page)?;
    rig.sweep(&mut buffer, 1, &stream)?;
    let always = manager.alloc_always_mapped::<u64>(4 * rig.page, FIRST)?;
    for _ in 0..2 {
        assert_fails(always.evict(..), ErrorKind::OutOfHostMemory, "host memory limit");
        assert_eq!(pages_that_are(um::Residence::InPlace, &always), 3);
        assert_same(&buffer.to_vec()?, &vec![1; 2 * rig.page]);
        always.prefetch(.., FIRST)?;
    }
    Ok(())
}

fn zero_pages_give_way(rig: &Rig) -> Outcome {
    let (manager, _) = rig.start(rig.builder(FRAMES).host_limit(rig.bytes(4)))?;
    let (kept, items) = rig.filled(&manager, 3)?;
    let blank = manager.alloc::<u64>(20 * rig.page)?;
    for page in 0..20 {
        assert_holds(&*blank.slice(rig.pages(page..page + 1))?, &vec![0; rig.page]);
    }
    assert_holds(&kept, &items);
    assert_eq!(manager.stats().bytes_to_device, 0);
    Ok(())
}

fn outdated_pages_give_way(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(FRAMES).host_limit(rig.bytes(8)))?;
    let (mut first, mut items) = rig.filled(&manager, 8)?;
    rig.sweep(&mut first, 1, &stream)?;
    let (second, second_items) = rig.filled(&manager, 8)?;
    assert_eq!(manager.stats().bytes_to_host, 0);
    add_to(&mut items, 1);
    assert_same(&first.to_vec()?, &items);
    assert_same(&second.to_vec()?, &second_items);
    Ok(())
}

fn a_view_of_a_file_counts(rig: &Rig) -> Outcome {
    let builder = rig.builder(FRAMES).host_limit(rig.bytes(12)).pinned_limit(rig.bytes(2));
    let (manager, _) = rig.start(builder)?;
    let items = pattern(20 * rig.page, 0);
    let file = rig.file(0, &items)?;
    let mapped = manager.map_file::<u64>(file.path(), 0, items.len())?;
    assert_fails(mapped.read(..), ErrorKind::OutOfHostMemory, "limit");
    let view = mapped.read(rig.pages(0..8))?;
    assert_eq!(manager.stats().host_bytes, rig.bytes(8));
    assert_fails(rig.filled(&manager, 8), ErrorKind::OutOfHostMemory, "limit");
    assert_within_limit(&manager);
    drop(view);
    drop(rig.filled(&manager, 8)?);
    // The spare pages of that buffer give way too.
    assert_same(&mapped.read(rig.pages(0..8))?, &items[..8 * rig.page]);
    assert_same(&mapped.to_vec()?, &items);
    Ok(())
}

fn pinned_memory_counts_and_follows_the_limit(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(FRAMES).host_limit(rig.bytes(32)))?;
    let items = pattern(60 * rig.page, 0);
    let file = rig.file(0, &items)?;
    let mapped = manager.map_file::<u64>(file.path(), 0, items.len())?;
    assert_fails(mapped.lease(.., &stream), ErrorKind::OutOfHostMemory, "limit");
    assert!(manager.stats().pinned_bytes <= rig.bytes(16));
    let lease = mapped.lease(rig.pages(0..FRAMES + 5), &stream)?;
    assert!(manager.stats().pinned_bytes >= rig.bytes(5));
    if rig.has(needs::CONCURRENT) {
        assert_fails(rig.filled(&manager, 28), ErrorKind::OutOfHostMemory, "limit");
        assert_within_limit(&manager);
    }
    drop(lease);
    // The frames that the lease staged give way.
    drop(rig.filled(&manager, 24)?);
    manager.synchronize()?;
    assert_within_limit(&manager);
    Ok(())
}

fn an_ended_lease_frees_pinned_memory(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(FRAMES).pinned_limit(rig.bytes(64)))?;
    let items = pattern(128 * rig.page, 0);
    let file = rig.file(0, &items)?;
    let first = manager.map_file::<u64>(file.path(), 0, 48 * rig.page)?;
    first.lease(rig.pages(0..31), &stream)?.release()?;
    assert_eq!(manager.stats().pinned_bytes, rig.bytes(64));
    let second = manager.map_file::<u64>(file.path(), 0, items.len())?;
    rig.assert_kernels_see(&second, &items, 4, &stream);
    Ok(())
}

fn small_buffers_stay_dense(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let pair =
        |_| Ok::<_, um::Error>((manager.alloc::<u64>(32)?, manager.alloc::<u64>(rig.page - 32)?));
    let pairs: Vec<_> = (0..32).map(pair).collect::<Result<_, _>>()?;
    let mut small: Vec<_> = pairs.into_iter().map(|(small, _)| small).collect();
    small.iter_mut().try_for_each(|buffer| rig.sweep(buffer, 1, &stream))?;
    assert_eq!((manager.stats().resident_bytes, manager.stats().evictions), (rig.bytes(1), 0));
    Ok(())
}

fn small_buffers_leave_in_a_few_copies(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let mut small: Vec<_> = (0..30).map(|_| manager.alloc::<u64>(9)).collect::<Result<_, _>>()?;
    small.iter_mut().try_for_each(|buffer| rig.sweep(buffer, 7, &stream))?;
    rig.driver().clear_calls();
    small[0].evict(..)?;
    small[0].prefetch(.., FIRST)?;
    manager.synchronize()?;
    assert_eq!(rig.driver().calls_of("cuMemcpyAsync").len(), 2);
    small.iter().for_each(|buffer| assert_holds(buffer, &[7; 9]));
    Ok(())
}

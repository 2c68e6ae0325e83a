//! Driver calls that fail. The outcome must be an error or success, with the data intact, nothing
//! leaked, and a retry that works.

use std::collections::BTreeMap;

use um::{Advice, ErrorKind, ManagedSlice, Stream};
use um_standin::{Code, Failure};

use crate::harness::*;

cases! {
    each_driver_call_fails_once: STAND_IN | TWO_DEVICES,
    each_driver_function_goes_on_failing: STAND_IN | TWO_DEVICES,
    each_driver_call_fails_once_beyond_memory: STAND_IN | PACKS,
    each_driver_function_goes_on_failing_beyond_memory: STAND_IN | PACKS,
    a_lease_that_cannot_be_fenced_ends_later: STAND_IN,
    a_lease_follows_an_unpacking_that_got_no_fence: STAND_IN | PACKS,
    a_buffer_that_cannot_be_freed_is_freed_later: STAND_IN,
    a_failed_prefetch_of_a_file_fails_no_later_lease: STAND_IN,
    pinned_memory_runs_out: PLAIN | STAND_IN | EXACT,
    a_card_with_no_memory_left_serves_in_place_or_refuses: STAND_IN | EXACT,
    a_pinned_limit_with_no_room_to_stage_is_an_error: STAND_IN,
    a_lost_context_is_reported_by_every_later_call: STAND_IN,
}

/// Makes a call. If it fails, mends the driver, and then it must succeed.
#[track_caller]
fn retry<T>(rig: &Rig, mut call: impl FnMut() -> um::Result<T>) -> Outcome<T> {
    match call() {
        Err(error) if rig.driver().clear_failure() && error.kind() != ErrorKind::Conflict => {
            Ok(call()?)
        }
        other => Ok(other?),
    }
}

/// Adds 1 to the items around the start of a page.
fn bump(rig: &Rig, buffer: &mut ManagedSlice<u64>, page: usize, stream: &Stream) -> Outcome {
    let around = (page * rig.page).saturating_sub(2)..page * rig.page + 2;
    let mut launched = false;
    retry(rig, || {
        let mut lease = buffer.lease_mut(around.clone(), stream)?;
        if !launched {
            rig.add(&mut lease, 1)?;
            launched = true;
        }
        lease.release()
    })
}

#[track_caller]
fn check(rig: &Rig, buffer: &ManagedSlice<u64>, expected: &[u64]) -> Outcome {
    assert_same(&retry(rig, || buffer.to_vec())?, expected);
    Ok(())
}

/// It calls its second argument before its manager starts, and after.
type Scenario = fn(&Rig, &dyn Fn(bool)) -> Outcome;

const INJECTED: [Code; 2] = [Code::UNKNOWN, Code::OUT_OF_MEMORY];
const PACKING_FRAMES: usize = 8;

/// Every kind of allocation and migration.
fn migrations(rig: &Rig, arm: &dyn Fn(bool)) -> Outcome {
    let items = &pattern(4 * rig.page, 0);
    let file = rig.file(0, items)?;
    arm(false);
    let builder = || rig.builder(0).budget(rig.bytes(3)).prefetch("sequential").devices([0, 1]);
    let manager = retry(rig, || builder().build())?;
    arm(true);
    let stream = retry(rig, || manager.stream())?;
    let mut expected = items.to_vec();
    let mut buffer = retry(rig, || manager.alloc_from_slice(items))?;
    for page in [1, 3, 0] {
        bump(rig, &mut buffer, page, &stream)?;
        add_to(&mut expected[(page * rig.page).saturating_sub(2)..page * rig.page + 2], 1);
    }
    let second = retry(rig, || manager.stream_on(SECOND))?;
    retry(rig, || buffer.lease(..2, &second)?.release())?;
    retry(rig, || manager.set_budget(FIRST, rig.bytes(2)))?;
    retry(rig, || buffer.advise(..1, Advice::ReadMostly))?;
    if rig.has(needs::IN_PLACE) {
        retry(rig, || buffer.lease(.., &stream)?.release())?;
    }

    let mapped = retry(rig, || manager.map_file::<u64>(file.path(), 0, 4))?;
    let mut adopted = retry(rig, || manager.adopt(vec![0; 4]).map_err(|(error, _)| error))?;
    retry(rig, || adopted.copy_from(&mapped, &stream))?;
    check(rig, &adopted, &items[..4])?;
    drop((mapped, adopted));
    let mut always = retry(rig, || manager.alloc_always_mapped(4, FIRST))?;
    bump(rig, &mut always, 0, &stream)?;
    check(rig, &always, &[1, 1, 0, 0])?;
    drop(always);
    check(rig, &buffer, &expected)?;
    drop(buffer);
    retry(rig, || manager.synchronize())?;
    assert_eq!((manager.stats().resident_bytes, manager.stats().pinned_bytes), (0, 0));
    Ok(())
}

/// Packing, use by index, a spill file and a writable file.
fn beyond_memory(rig: &Rig, arm: &dyn Fn(bool)) -> Outcome {
    let (disk, mut expected) = (Disk::new(), packable(12 * rig.page));
    let builder = || rig.builder(0).budget(rig.bytes(PACKING_FRAMES)).host_limit(rig.bytes(24));
    arm(false);
    let manager = retry(rig, || builder().spill_dir(disk.path()).build())?;
    arm(true);
    let stream = retry(rig, || manager.stream())?;
    let mut table = retry(rig, || manager.alloc_from_slice(&expected))?;
    for page in [0; 3].into_iter().flat_map(|_| 0..12) {
        bump(rig, &mut table, page, &stream)?;
        add_to(&mut expected[(page * rig.page).saturating_sub(2)..page * rig.page + 2], 1);
    }

    // So many that the device sorts them.
    let rows = Vec::from_iter((0..300).map(|n| n * 41 % expected.len()));
    let path = disk.path().join("rows");
    let mut out = retry(rig, || manager.create_file::<u64>(&path, &[], rows.len()))?;
    retry(rig, || table.lease_rows(1, &rows[..3], &stream)?.release())?;
    retry(rig, || table.gather(1, &rows, &mut out, &stream))?;
    let crowd = pattern(28 * rig.page, 1);
    let crowding = retry(rig, || manager.alloc_from_slice(&crowd))?;
    retry(rig, || table.lease_rows_mut(rig.page, &[9, 2], &stream)?.release())?;
    retry(rig, || out.flush())?;
    let gathered = Vec::from_iter(rows.iter().map(|row| expected[*row]));
    assert_same(&bytemuck::pod_collect_to_vec(&std::fs::read(&path)?), &gathered);
    check(rig, &table, &expected)?;
    check(rig, &crowding, &crowd)?;
    let stats = manager.stats();
    let undisturbed = rig.driver().calls().iter().all(|call| !INJECTED.contains(&call.result));
    assert!(!undisturbed || stats.unpacks.min(stats.bytes_from_disk) > 0, "{stats:?}");
    drop((table, out, crowding));
    retry(rig, || manager.synchronize())?;
    assert_eq!(manager.stats().resident_bytes, 0);
    Ok(())
}

/// Runs the scenario under a failure. Returns how many more things the driver holds after it.
///
/// A lasting failure begins after the start, or the driver would be taken to lack the function.
fn leaks_under(
    rig: &Rig,
    scenario: Scenario,
    lasting: bool,
    failure: Option<Failure>,
) -> Outcome<usize> {
    let (driver, before) = (rig.driver(), rig.driver().leaks().len());
    rig.tick();
    // The driver starts, and the kernels load, before anything fails.
    let (first, loaded) = rig.start(rig.builder(0).budget(rig.bytes(2)).devices([0, 1]))?;
    rig.delay(&loaded)?;
    let outcome = scenario(rig, &|started| {
        if started == lasting {
            driver.clear_calls();
            failure.iter().for_each(|failure| driver.fail(failure.clone()));
        }
    });
    driver.clear_failure();
    rig.kernels.unload();
    drop((loaded, first));
    driver.take_violations().first().map_or(outcome, |broken| Err(broken.into()))?;
    Ok(driver.leaks().len() - before)
}

/// How often the scenario calls each function.
fn census(rig: &Rig, scenario: Scenario, lasting: bool) -> Outcome<BTreeMap<&'static str, u64>> {
    assert_eq!(leaks_under(rig, scenario, lasting, None)?, 0);
    let mut counts = BTreeMap::new();
    rig.driver().calls().iter().for_each(|call| *counts.entry(call.name).or_default() += 1);
    Ok(counts)
}

/// Fails calls of each function: the middle one, or with `UM_INJECT_ALL` every one.
fn fail_in_turn(rig: &Rig, scenario: Scenario, frames: usize, lasting: bool) -> Outcome {
    let may_leak: &[&str] = match lasting {
        // cudarc destroys users' streams, and tries only once.
        false => &["StreamDestroy"],
        // Memory cannot be freed without these.
        true => &["Current", "Destroy", "Free", "Release", "Unmap", "Unregister"],
    };
    rig.allow(rig.bytes(frames));
    let (every, mut wrong) = (std::env::var_os("UM_INJECT_ALL").is_some(), Vec::new());
    for (function, count) in census(rig, scenario, lasting)? {
        let stride = if every { 1 } else { count };
        for nth in (stride.div_ceil(2)..=count).step_by(stride as usize) {
            let label = format!("call {nth} of {function}");
            rig.label.lock().clone_from(&label);
            // Running out lowers the budget, which the scenario then passes.
            let runs_out = nth % 3 == 0 && rig.has(needs::IN_PLACE);
            let failure = Failure::of(function).nth(nth).code(INJECTED[usize::from(runs_out)]);
            let failure = if lasting { failure.until_cleared() } else { failure };
            match leaks_under(rig, scenario, lasting, Some(failure)) {
                Ok(0) => {}
                Ok(_) if may_leak.iter().any(|name| function.contains(name)) => rig.expect_leaks(),
                Ok(leaks) => wrong.push(format!("{label}: {leaks} leaks")),
                Err(Unexpected(why)) => wrong.push(format!("{label}: {why}")),
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    Ok(())
}

fn each_driver_call_fails_once(rig: &Rig) -> Outcome {
    fail_in_turn(rig, migrations, 3, false)
}

fn each_driver_function_goes_on_failing(rig: &Rig) -> Outcome {
    fail_in_turn(rig, migrations, 3, true)
}

fn each_driver_call_fails_once_beyond_memory(rig: &Rig) -> Outcome {
    fail_in_turn(rig, beyond_memory, PACKING_FRAMES, false)
}

fn each_driver_function_goes_on_failing_beyond_memory(rig: &Rig) -> Outcome {
    fail_in_turn(rig, beyond_memory, PACKING_FRAMES, true)
}

fn a_lease_that_cannot_be_fenced_ends_later(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (mut buffer, mut items) = rig.filled(&manager, 2)?;
    let mut lease = buffer.lease_mut(.., &stream)?;
    rig.add(&mut lease, 1)?;
    rig.driver().fail(Failure::any().until_cleared());
    assert_fails(lease.release(), ErrorKind::Driver, "");
    assert_fails(buffer.read(..), ErrorKind::Driver, "");
    rig.driver().clear_failure();
    add_to(&mut items, 1);
    assert_holds(&buffer, &items);
    Ok(())
}

fn a_lease_follows_an_unpacking_that_got_no_fence(rig: &Rig) -> Outcome {
    let ((manager, stream), mut items) = (rig.usual()?, packable(20 * rig.page));
    let mut buffer = manager.alloc_from_slice(&items)?;
    (0..3).try_for_each(|_| rig.touch(&buffer, &stream))?;
    let mut failed_unpacks = 0;
    for range in (0..20).map(|page| rig.pages(page..page + 1)) {
        let before = manager.stats().unpacks;
        rig.driver().fail(Failure::of("cuEventRecord").until_cleared());
        let failed = buffer.prefetch(range.clone(), FIRST).and(manager.synchronize()).is_err();
        rig.driver().clear_failure();
        failed_unpacks += usize::from(failed && manager.stats().unpacks > before);
        rig.add(&mut buffer.lease_mut(range, &stream)?, 1)?;
    }
    assert!(failed_unpacks > 0);
    add_to(&mut items, 1);
    assert_holds(&buffer, &items);
    Ok(())
}

fn a_buffer_that_cannot_be_freed_is_freed_later(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let file = rig.file(0, &[1, 2])?;
    let mapped = manager.map_file::<u64>(file.path(), 0, 2)?;
    let always = manager.alloc_always_mapped::<u64>(2, FIRST)?;
    let ordinary = manager.alloc::<u64>(2)?.into_shared();
    rig.touch(&mapped, &stream)?;
    let lease = manager.lease(ordinary.request(..), &stream)?;
    rig.driver().fail(Failure::any().until_cleared());
    drop((mapped, always, ordinary, lease));
    rig.driver().clear_failure();
    manager.synchronize()?;
    assert_eq!((manager.stats().resident_bytes, manager.stats().pinned_bytes), (0, 0));
    Ok(())
}

fn a_failed_prefetch_of_a_file_fails_no_later_lease(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(FRAMES).pinned_limit(rig.bytes(4)))?;
    let items = pattern(6 * rig.page, 0);
    let file = rig.file(0, &items)?;
    let mapped = manager.map_file::<u64>(file.path(), 0, items.len())?;
    rig.driver().fail(Failure::of("cuMemcpyAsync"));
    mapped.prefetch(.., FIRST)?;
    rig.assert_kernels_see(&mapped, &items, 6, &stream);
    assert!(rig.driver().clear_failure());
    Ok(())
}

fn pinned_memory_runs_out(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.textbook())?;
    let mut buffer = manager.alloc::<u64>(24 * rig.page)?;
    rig.driver().set(&format!("pinned={}", rig.bytes(4)));
    assert_fails(rig.sweep(&mut buffer, 1, &stream), ErrorKind::OutOfHostMemory, "host memory");
    assert_fails(buffer.read(..), ErrorKind::OutOfHostMemory, "host memory");
    rig.driver().set("pinned=1GiB");
    rig.sweep(&mut *buffer.slice_mut(rig.pages(20..24))?, 1, &stream)?;
    assert_holds(&buffer, &vec![1; 24 * rig.page]);
    Ok(())
}

fn a_card_with_no_memory_left_serves_in_place_or_refuses(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (mut buffer, mut items) = rig.filled(&manager, 3)?;
    rig.driver().set("memory=0");
    if rig.has(needs::IN_PLACE) {
        rig.sweep(&mut buffer, 1, &stream)?;
        add_to(&mut items, 1);
    } else {
        assert_fails(rig.sweep(&mut buffer, 1, &stream), ErrorKind::OutOfDeviceMemory, "");
    }
    rig.driver().set("memory=1GiB");
    rig.sweep(&mut buffer, 1, &stream)?;
    add_to(&mut items, 1);
    assert_holds(&buffer, &items);
    assert!(manager.stats().faults > 0);
    Ok(())
}

fn a_pinned_limit_with_no_room_to_stage_is_an_error(rig: &Rig) -> Outcome {
    let (manager, _) = rig.start(rig.builder(FRAMES).pinned_limit(100))?;
    let items = pattern(rig.page, 0);
    let file = rig.file(0, &items)?;
    let mapped = manager.map_file::<u64>(file.path(), 0, items.len());
    assert_fails(mapped, ErrorKind::OutOfHostMemory, "pinned limit");
    let (error, returned) = manager.adopt(items.clone()).unwrap_err();
    assert_eq!((error.kind(), manager.stats().pinned_bytes), (ErrorKind::OutOfHostMemory, 0));
    assert_same(&returned, &items);
    Ok(())
}

fn a_lost_context_is_reported_by_every_later_call(rig: &Rig) -> Outcome {
    // Nothing can be freed in a lost context.
    rig.expect_leaks();
    let (manager, stream) = rig.start(rig.builder(FRAMES).pinned_limit(rig.bytes(8)))?;
    let (mut buffer, items) = rig.filled(&manager, 24)?;
    let file = rig.file(0, &items)?;
    let mapped = manager.map_file::<u64>(file.path(), 0, items.len())?;
    let always = manager.alloc_always_mapped::<u64>(9, FIRST)?;
    rig.sweep(&mut buffer, 1, &stream)?;
    let open = mapped.lease(..1, &stream)?;
    mapped.prefetch(.., FIRST)?;
    rig.driver().lose_contexts(Code::ILLEGAL_ADDRESS);

    assert_fails(open.release(), ErrorKind::DeviceLost, "lost");
    let outcomes = [
        buffer.read(..).map(drop),
        buffer.write(..1).map(drop),
        buffer.lease(..1, &stream).map(drop),
        mapped.lease(..1, &stream).map(drop),
        always.read(..).map(drop),
        buffer.prefetch(.., FIRST),
        buffer.evict(..),
        buffer.discard(..),
        buffer.advise(.., Advice::ReadMostly),
        manager.alloc::<u8>(1).map(drop),
        manager.map_file::<u8>(file.path(), 0, 1).map(drop),
        manager.stream().map(drop),
        manager.set_budget(FIRST, rig.bytes(20)),
        manager.synchronize(),
        stream.synchronize(),
    ];
    outcomes.into_iter().for_each(|outcome| assert_fails(outcome, ErrorKind::DeviceLost, "lost"));
    Ok(())
}

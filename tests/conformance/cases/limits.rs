//! The device budget and the host limit.

use um::{ErrorKind, Residence};

use crate::harness::*;

cases! {
    the_driver_sees_no_more_than_the_budget: CUDA | EXACT,
    the_budget_changes_while_running: ANY,
    the_budget_cannot_go_below_what_is_pinned: ANY,
    the_least_budget_works: CUDA,
    the_host_limit_gives_an_error_and_a_retry_works: ANY,
    a_full_host_stops_eviction_and_loses_nothing: EXACT,
    managers_keep_to_their_own_budgets: ANY,
    the_default_budget_leaves_room_for_others: STAND_IN | EXACT,
    we_shrink_when_others_take_the_card: STAND_IN | EXACT,
    a_forked_child_is_refused_and_frees_nothing: ANY,
    short_lived_streams_leave_no_events_behind: STAND_IN,
}

fn the_driver_sees_no_more_than_the_budget(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(64))?;
    let cuda = um::cuda::cudarc_stream(&stream)?;
    rig.delay(&stream)?;
    let free = || cuda.context().mem_get_info().map(|(free, _)| free as u64);
    // A real driver takes some memory for its page tables.
    let (before, slack) = (free()?, if rig.target.is_real() { rig.bytes(8) } else { 0 });
    let mut buffer = manager.alloc::<u64>(128 * rig.page)?;
    for frames in [64, 16, 32] {
        manager.set_budget(FIRST, rig.bytes(frames))?;
        rig.sweep(&mut buffer, 1, &stream)?;
        let held = before.saturating_sub(free()?);
        assert!(held.abs_diff(rig.bytes(frames)) <= slack, "{held} bytes for {frames} pages");
    }
    Ok(())
}

fn the_budget_changes_while_running(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(32))?;
    let (mut buffer, mut items) = rig.filled(&manager, 32)?;
    for frames in [32, 16, 24, 17, 32] {
        manager.set_budget(FIRST, rig.bytes(frames) + 1)?;
        assert_eq!(manager.budget(FIRST)?, rig.bytes(frames));
        assert!(manager.stats().resident_bytes <= rig.bytes(frames));
        rig.delay(&stream)?;
        rig.sweep(&mut buffer, 1, &stream)?;
    }
    assert_eq!(pages_that_are(Residence::Resident, &buffer), 32);
    add_to(&mut items, 5);
    assert_holds(&buffer, &items);
    Ok(())
}

fn the_budget_cannot_go_below_what_is_pinned(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(32))?;
    let (buffer, items) = rig.filled(&manager, 20)?;
    let lease = buffer.lease(.., &stream)?;
    assert_fails(manager.set_budget(FIRST, rig.bytes(19)), ErrorKind::OutOfDeviceMemory, "leased");
    assert_fails(manager.set_budget(FIRST, 0), ErrorKind::InvalidInput, "at least");
    assert_eq!(manager.budget(FIRST)?, rig.bytes(32));
    manager.set_budget(FIRST, rig.bytes(20))?;
    drop(lease);
    manager.set_budget(FIRST, rig.bytes(16))?;
    rig.assert_kernels_see(&buffer, &items, 1, &stream);
    Ok(())
}

fn the_least_budget_works(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(2))?;
    let (mut buffer, mut items) = rig.filled(&manager, 7)?;
    (0..3).try_for_each(|_| rig.sweep(&mut buffer, 1, &stream))?;
    add_to(&mut items, 3);
    rig.assert_kernels_see(&buffer, &items, 1, &stream);
    Ok(())
}

fn the_host_limit_gives_an_error_and_a_retry_works(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(FRAMES).host_limit(rig.bytes(10)))?;
    let (mut first, _) = rig.filled(&manager, 6)?;
    let (kept, items) = rig.filled(&manager, 2)?;
    assert_fails(rig.filled(&manager, 6), ErrorKind::OutOfHostMemory, "limit");
    let huge = manager.alloc::<u64>(10_000 * rig.page)?;
    assert_fails(huge.read(..), ErrorKind::OutOfHostMemory, "limit");
    assert_fails(huge.lease(.., &stream), ErrorKind::OutOfHostMemory, "limit");
    rig.delay(&stream)?;
    rig.sweep(&mut first, 1, &stream)?;
    drop(first);
    let (second, second_items) = rig.filled(&manager, 8)?;
    assert_holds(&second, &second_items);
    assert_holds(&kept, &items);
    assert_eq!(manager.stats().host_bytes, rig.bytes(10));
    Ok(())
}

fn a_full_host_stops_eviction_and_loses_nothing(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.textbook().host_limit(rig.bytes(8)))?;
    let (ballast, _) = rig.filled(&manager, 8)?;
    let mut buffer = manager.alloc::<u64>(20 * rig.page)?;
    assert_fails(rig.sweep(&mut buffer, 1, &stream), ErrorKind::OutOfHostMemory, "limit");
    drop(ballast);
    rig.sweep(&mut *buffer.slice_mut(rig.pages(16..20))?, 1, &stream)?;
    assert_holds(&*buffer.slice(rig.pages(0..6))?, &vec![1; 6 * rig.page]);
    assert_holds(&*buffer.slice(rig.pages(18..20))?, &vec![1; 2 * rig.page]);
    Ok(())
}

fn managers_keep_to_their_own_budgets(rig: &Rig) -> Outcome {
    let work = |frames| {
        let (manager, stream) = rig.start(rig.builder(frames)).unwrap();
        let (mut buffer, mut items) = rig.filled(&manager, 30).unwrap();
        (0..2).for_each(|_| rig.sweep(&mut buffer, 1, &stream).unwrap());
        add_to(&mut items, 2);
        assert_holds(&buffer, &items);
        assert_eq!(manager.stats().peak_resident_bytes, rig.bytes(frames));
        buffer
    };
    std::thread::scope(|scope| {
        let threads = [16, 20, 24].map(|frames| scope.spawn(move || work(frames)));
        drop(threads.map(|thread| thread.join().unwrap()));
    });
    Ok(())
}

fn the_default_budget_leaves_room_for_others(rig: &Rig) -> Outcome {
    rig.driver().set(&format!("memory={}", rig.bytes(64)));
    rig.allow(rig.bytes(64));
    let builder = um::Builder::new().backend(rig.target.backend).page_size(rig.page_bytes);
    let (manager, stream) = rig.start(builder)?;
    rig.sweep(&mut *manager.alloc(70 * rig.page)?, 1, &stream)?;
    assert_eq!(rig.driver().device_memory(0).current, manager.budget(FIRST)?);
    um::cuda::cudarc_stream(&stream)?.alloc_zeros::<u64>(4 * rig.page)?;
    Ok(manager.synchronize()?)
}

fn we_shrink_when_others_take_the_card(rig: &Rig) -> Outcome {
    for left in [10, 1] {
        let (manager, stream) = rig.start(rig.builder(32).devices([0, 1]))?;
        let (mut buffer, mut items) = rig.filled(&manager, 32)?;
        rig.driver().set(&format!("memory={}", rig.bytes(left)));
        rig.sweep(&mut buffer, 1, &stream)?;
        assert_eq!(manager.budget(FIRST)?, rig.bytes(left));
        manager.set_budget(SECOND, rig.bytes(20))?;
        rig.driver().set("memory=1GiB");
        manager.set_budget(FIRST, rig.bytes(32))?;
        rig.sweep(&mut buffer, 1, &stream)?;
        assert_eq!(pages_that_are(Residence::Resident, &buffer), 32);
        add_to(&mut items, 2);
        assert_holds(&buffer, &items);
    }
    Ok(())
}

fn a_forked_child_is_refused_and_frees_nothing(rig: &Rig) -> Outcome {
    let (buffer, items) = rig.filled(&rig.builder(FRAMES).build()?, 2)?;
    // SAFETY: the child takes no lock but the allocator's, which a fork keeps usable.
    let status = unsafe {
        let (child, mut status) = (libc::fork(), 0);
        if child == 0 {
            libc::alarm(20);
            let refused = buffer.read(..).is_err_and(|error| error.kind() == ErrorKind::DeviceLost);
            drop(buffer);
            // A panic would end the child's only thread, and that gives 0.
            libc::_exit(if refused { 7 } else { 1 });
        }
        assert!(child > 0 && libc::waitpid(child, &mut status, 0) == child);
        status
    };
    assert_eq!(libc::WEXITSTATUS(status), 7, "the wait status is {status}");
    assert_holds(&buffer, &items);
    Ok(())
}

fn short_lived_streams_leave_no_events_behind(rig: &Rig) -> Outcome {
    let (manager, _) = rig.usual()?;
    let (buffer, _) = rig.filled(&manager, 1)?;
    for _ in 0..200 {
        rig.touch(&buffer, &manager.stream()?)?;
        manager.synchronize()?;
    }
    let events = rig.driver().calls_of("cuEventCreate").len();
    assert!(events < 20, "{events} events");
    Ok(())
}

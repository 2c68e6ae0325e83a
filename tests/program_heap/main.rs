//! A program's heap on the CUDA back ends, on the stand-in driver and never on a real one.

mod rig;

use std::time::{Duration, Instant};

use rig::{PAGE, Program, Tensor, builder, driver};
use um::{Backend, ErrorKind};
use um_core::program::Use;

const BACKENDS: [Backend; 2] = [Backend::Cuda, Backend::CudaManaged];

fn weights(program: &mut Program, count: usize) -> Vec<Tensor> {
    (0..count).map(|_| program.filled(PAGE * 3 / 4)).collect()
}

#[test]
fn training_keeps_its_data_within_the_budget_under_every_kind_of_policy() {
    for (backend, policy) in BACKENDS.into_iter().flat_map(|b| [(b, "auto"), (b, "lru")]) {
        let driver = driver("");
        let mut program = Program::new(builder(backend, 40).policy(policy));
        let mut weights = weights(&mut program, 20);
        (0..4).for_each(|_| program.train(&mut weights, PAGE * 5 / 2));
        let stats = program.manager.stats();
        assert!(program.heap.is_paging() && stats.bytes_to_device > 0);
        assert!(stats.peak_resident_bytes <= 40 * PAGE && program.heap.peak_bytes() > 60 * PAGE);
        program.finish(&driver);
    }
}

#[test]
fn random_launches_on_two_streams_keep_their_data() {
    for seed in 0..12u64 {
        let driver = driver("");
        let mut state = seed;
        let mut below = |limit: u64| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) % limit
        };
        let policy = ["auto", "auto", "lru"][seed as usize % 3];
        let settings = builder(BACKENDS[usize::from(seed > 9)], 8);
        let mut program = Program::new(settings.policy(policy).host_limit(16 * PAGE));
        // Each stream has tensors of its own, so only the heap orders them.
        let (mut other, mut tensors) = (program.manager.stream().unwrap(), [vec![], vec![]]);
        drop(program.try_alloc(9 * PAGE).map(|tensor| program.free(tensor)));
        for _ in 0..300 {
            let own: &mut Vec<Tensor> = &mut tensors[0];
            match below(8) {
                0 | 1 => match program.try_alloc(1 + below(4) * below(2 * PAGE)) {
                    Ok(tensor) => own.push(tensor),
                    Err(error) => assert_eq!(error.kind(), ErrorKind::OutOfHostMemory),
                },
                2 if !own.is_empty() => program.free(own.remove(below(own.len() as u64) as usize)),
                3 => {
                    std::mem::swap(&mut program.stream, &mut other);
                    tensors.swap(0, 1);
                }
                kind => {
                    let hows = [Use::Read, Use::Write, Use::Replace];
                    let mut choose =
                        |tensor| (below(kind - 1) == 0).then(|| (tensor, hows[below(3) as usize]));
                    let mut named: Vec<_> = own.iter_mut().filter_map(&mut choose).collect();
                    program.run(kind, &mut named);
                }
            }
        }
        assert!(driver.pinned_memory().peak <= 16 * PAGE, "{:?}", driver.pinned_memory());
        drop(other);
        program.finish(&driver);
    }
}

#[test]
fn a_steady_step_that_fits_makes_no_mapping_call_and_no_wait() {
    for once_too_large in [false, true] {
        let driver = driver("");
        let mut program = Program::new(builder(Backend::Cuda, 80));
        let mut weights = weights(&mut program, 20);
        if once_too_large {
            let large = program.filled(70 * PAGE);
            program.free(large);
        }
        (0..4).for_each(|_| program.train(&mut weights, 2 * PAGE));
        driver.clear_calls();
        (0..2).for_each(|_| program.train(&mut weights, 2 * PAGE));
        let costly = |name: &&str| name.starts_with("cuMem") || name.ends_with("Synchronize");
        assert_eq!(driver.calls().iter().map(|call| call.name).find(costly), None);
        assert_eq!(program.heap.is_paging(), once_too_large);
        program.finish(&driver);
    }
}

#[test]
fn a_page_that_is_fetched_ahead_is_mapped_before_its_launch() {
    let driver = driver("");
    // A cycle that does not fit, so that the prefetcher gives pages other frames than they had.
    let mut program = Program::new(builder(Backend::Cuda, 16).policy("lru").prefetch("sequential"));
    let mut blocks = Vec::from_iter((0..41).map(|_| program.filled(PAGE)));
    blocks[..8].iter_mut().for_each(|block| program.run(1, &mut [(block, Use::Read)]));
    program.manager.synchronize().unwrap();
    let next = program.heap.address() + blocks[8].block.offset;
    let grants = || driver.calls_of("cuMemSetAccess").iter().filter(|c| c.args[0] == next).count();
    let deadline = Instant::now() + Duration::from_secs(60);
    while grants() < 2 {
        assert!(Instant::now() < deadline, "nothing mapped it");
        std::thread::sleep(Duration::from_millis(1));
    }
    program.run(1, &mut [(&mut blocks[8], Use::Read)]);
    assert_eq!(grants(), 2);
    program.finish(&driver);
}

#[test]
fn host_pages_change_hands_with_no_driver_call() {
    let driver = driver("");
    let mut program = Program::new(builder(Backend::Cuda, 40).host_limit(40 * PAGE));
    let mut weights = weights(&mut program, 20);
    (0..4).for_each(|_| program.train(&mut weights, PAGE * 5 / 2));
    let saved = program.manager.stats().bytes_to_host;
    (0..8).for_each(|_| program.train(&mut weights, PAGE * 5 / 2));
    assert!(program.manager.stats().bytes_to_host - saved > 4 * 40 * PAGE);
    assert!(driver.calls_of("cuMemHostRegister_v2").len() <= 40);
    assert_eq!(driver.calls_of("cuMemHostUnregister").len(), 0);
    program.finish(&driver);
}

#[test]
fn host_pages_are_made_ahead_of_need_and_within_the_limit() {
    const LARGE: u64 = 2 << 20;
    let driver = driver("");
    let settings = builder(Backend::Cuda, 0).page_size(LARGE).budget(4 * LARGE);
    let mut program = Program::new(settings.host_limit(31 * LARGE));
    let tensors: Vec<_> = (0..21).map(|_| program.filled(LARGE)).collect();
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(60);
    while program.manager.stats().host_bytes < 30 * LARGE {
        assert!(std::time::Instant::now() < deadline, "{:?}", program.manager.stats());
        std::thread::yield_now();
    }
    assert_eq!(driver.pinned_memory().peak, 30 * LARGE);
    for mut tensor in tensors {
        program.run(1, &mut [(&mut tensor, Use::Read)]);
    }
    program.finish(&driver);
}

#[test]
fn ordinary_buffers_that_come_and_go_make_no_mapping_call_and_no_wait() {
    let driver = driver("");
    let manager = builder(Backend::Cuda, 64).build().unwrap();
    let stream = manager.stream().unwrap();
    let used = |bytes: u64| {
        let mut buffer = manager.alloc::<u8>(bytes as usize).unwrap();
        drop(buffer.lease_mut(..8 * PAGE as usize, &stream).unwrap());
        buffer
    };
    for turn in 0..6 {
        if turn == 4 {
            driver.clear_calls();
        }
        // The third does not fit where the first was, and the last has an arena to itself.
        let (first, second) = (used(8 * PAGE), used(8 * PAGE));
        drop(first);
        let third = used(12 * PAGE);
        drop(second);
        drop((used(8 * PAGE), third));
        drop(used(65 << 30));
    }
    let costly =
        |name: &&str| ["cuMemMap", "cuMemUnmap"].contains(name) || name.ends_with("Synchronize");
    assert_eq!(driver.calls().iter().map(|call| call.name).find(costly), None);
}

#[test]
fn a_launch_larger_than_the_budget_runs_with_the_rest_in_place() {
    let driver = driver("");
    let mut program = Program::new(builder(Backend::Cuda, 8).host_limit(14 * PAGE));
    let mut large = program.filled(20 * PAGE);
    (0..3).for_each(|_| program.run(1, &mut [(&mut large, Use::Write)]));
    assert_eq!(program.manager.stats().in_place_maps, 12);
    let error = program.try_alloc(1).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::OutOfHostMemory);
    assert!(error.to_string().contains("limit of 896 KiB"), "{error}");
    program.finish(&driver);
}

#[test]
fn a_pinned_block_stays_usable_with_no_launch() {
    let driver = driver("");
    let mut program = Program::new(builder(Backend::Cuda, 8));
    let (early, late) = (program.filled(PAGE), program.filled(PAGE));
    program.heap.pin(early.block).unwrap();
    let mut weights = weights(&mut program, 20);
    program.heap.pin(late.block).unwrap();
    program.train(&mut weights, PAGE);
    [&early, &late].into_iter().for_each(|tensor| program.check_unreported(tensor));
    let large = program.try_alloc(7 * PAGE).unwrap();
    assert_eq!(program.heap.pin(large.block).unwrap_err().kind(), ErrorKind::OutOfDeviceMemory);
    program.finish(&driver);
}

#[test]
fn an_isolated_kernel_can_use_only_what_it_names() {
    for stray in [None, Some(0), Some(18)] {
        let driver = driver("");
        let mut program = Program::new(builder(Backend::Cuda, 8));
        let pinned = program.filled(PAGE);
        program.heap.pin(pinned.block).unwrap();
        let mut tensors: Vec<_> = (0..20).map(|_| program.filled(PAGE)).collect();
        let uses = [(tensors[19].range(), Use::Read)];
        let launch = program.heap.launch(9, &uses, &program.stream).unwrap();
        launch.isolate().unwrap();
        program.check_unreported(&tensors[19]);
        program.check_unreported(&pinned);
        stray.into_iter().for_each(|index| program.check_unreported(&tensors[index]));
        assert_eq!(program.stream.synchronize().is_err(), stray.is_some());
        drop(launch);
        assert_eq!(driver.take_violations().len(), usize::from(stray.is_some()));
        if stray.is_none() {
            program.train(&mut tensors, PAGE);
            program.finish(&driver);
        }
    }
}

#[test]
fn pages_of_a_failed_allocation_serve_a_later_one() {
    let driver = driver("");
    let mut program = Program::new(builder(Backend::Cuda, 8));
    driver.fail(um_standin::Failure::of("cuMemMap").nth(2));
    assert!(program.try_alloc(3 * PAGE).is_err());
    let _elsewhere = [program.filled(512), program.filled(3 * PAGE)];
    program.finish(&driver);
}

#[test]
fn a_failed_wait_at_the_start_of_paging_is_tried_again() {
    let driver = driver("");
    let mut program = Program::new(builder(Backend::Cuda, 8));
    let mut weights = weights(&mut program, 4);
    let failure = || Err(um::Error::new(ErrorKind::Driver, "busy"));
    assert!(program.heap.alloc(8 * PAGE, failure).is_err() && !program.heap.is_paging());
    program.train(&mut weights, 2 * PAGE);
    assert!(program.heap.is_paging());
    assert!(program.heap.free(um_core::program::Block { offset: 512, bytes: 512 }).is_err());
    program.finish(&driver);
}

#[test]
fn a_training_step_crosses_the_link_packed() {
    let moved = |pack, host_pages| {
        let driver = driver("packing=1,seed=3");
        let mut program =
            Program::new(builder(Backend::Cuda, 64).pack(pack).host_limit(host_pages * PAGE));
        let mut weights: Vec<_> = (0..12).map(|_| program.filled(3 * PAGE)).collect();
        (0..3).for_each(|_| program.train(&mut weights, 5 * PAGE));
        let before = program.manager.stats();
        program.train(&mut weights, 5 * PAGE);
        let after = program.manager.stats();
        assert!(after.peak_resident_bytes <= 64 * PAGE && after.host_bytes <= host_pages * PAGE);
        program.finish(&driver);
        after.bytes_to_device + after.bytes_to_host - before.bytes_to_device - before.bytes_to_host
    };
    // Half of the tiles of its pages are constant, and the others nearly so.
    assert!(2 * moved(um::Pack::Auto, 200) < moved(um::Pack::Off, 200));
    // This limit has just enough room for plain pages.
    assert!(moved(um::Pack::On, 44) > 0);
}

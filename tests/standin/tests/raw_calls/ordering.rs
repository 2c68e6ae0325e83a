//! Schedules, races and the host's waits.

use std::collections::BTreeSet;

use super::*;

#[test]
fn a_seed_picks_one_schedule_and_seeds_differ() {
    let progress = |seed: u32| {
        let driver = session(&format!("seed={seed}"));
        let _context = CudaContext::new(0).unwrap();
        let (memory, streams) =
            (made(|out| cu!(cuMemAlloc_v2(out, 2))), [new_stream(), new_stream()]);
        let queued_after = |n: u64| {
            ok(cu!(cuMemsetD8Async(memory + n % 2, 0, 1, streams[n as usize % 2])));
            driver.queued()
        };
        (0..600).map(queued_after).collect::<Vec<_>>()
    };
    let schedules: BTreeSet<_> = [1, 2, 3, 3, 4].map(progress).into();
    assert_eq!(schedules.len(), 4);
    assert!(schedules.iter().all(|queued| queued.windows(2).any(|pair| pair[1] <= pair[0])));
}

#[test]
fn unordered_use_of_a_handle_mapped_twice_is_a_race_under_any_schedule() {
    type Ordering = fn(u64, u64, u64);
    let orderings: [(Ordering, bool); 5] = [
        (|_, _, _| {}, true),
        (|_, _, second| ok(cu!(cuStreamSynchronize(second))), true),
        (|first, _, _| ok(cu!(cuStreamSynchronize(first))), false),
        (|_, event, _| ok(cu!(cuEventSynchronize(event))), false),
        (|_, event, second| ok(cu!(cuStreamWaitEvent(second, event, 0))), false),
    ];
    for seed in ["none", "1", "2", "3"] {
        for (order, races) in orderings {
            let driver = session(&format!("seed={seed}"));
            let _context = CudaContext::new(0).unwrap();
            let (base, memory) =
                (made(|out| cu!(cuMemAddressReserve(out, 2 * PAGE))), handle(DEVICE));
            for address in [base, base + PAGE] {
                ok(cu!(cuMemMap(address, PAGE, 0, memory)));
                ok(open(address, DEVICE));
            }
            let (first, event, second) = (new_stream(), new_event(), new_stream());
            ok(poke(base + 5, first));
            ok(cu!(cuEventRecord(event, first)));
            ok(cu!(cuMemsetD8Async(base + PAGE + 6, 0, 10, second)));
            order(first, event, second);
            ok(cu!(cuMemcpyAsync(base + PAGE + 100, base + PAGE, 6, second)));
            ok(cu!(cuCtxSynchronize()));
            let violations = driver.take_violations();
            assert_eq!(violations.len(), usize::from(races), "{violations:?}");
            assert!(violations.iter().all(|text| text.contains("race") && text.contains("poke")));
        }
    }
}

#[test]
fn freeing_needs_the_host_to_have_seen_the_last_user_finish() {
    let driver = session("seed=1");
    let _context = CudaContext::new(0).unwrap();
    let memory = made(|out| cu!(cuMemAlloc_v2(out, 1)));
    launch_poke(memory);
    while driver.queued() > 0 {
        made(|out| cu!(cuCtxGetCurrent(out)));
    }
    ok(cu!(cuMemFree_v2(memory)));
    assert!(driver.take_violations().concat().contains("which poke may still use"));
}

#[test]
fn only_calls_that_wait_for_unseen_work_count_as_waits() {
    let driver = session("");
    let _context = CudaContext::new(0).unwrap();
    let (memory, stream, event) =
        (made(|out| cu!(cuMemAlloc_v2(out, 1))), new_stream(), new_event());
    ok(cu!(cuMemsetD8Async(memory, 0, 1, stream)));
    ok(cu!(cuEventRecord(event, stream)));
    ok(poke(memory, stream));
    for _ in 0..2 {
        ok(cu!(cuEventSynchronize(event)));
        ok(cu!(cuStreamSynchronize(stream)));
    }
    let waits: Vec<_> = driver.host_waits().iter().map(|w| (w.call, w.for_kernel)).collect();
    assert_eq!(waits, [("cuEventSynchronize", false), ("cuStreamSynchronize", true)]);
}

#[test]
fn in_a_per_thread_form_the_null_stream_is_the_threads_own() {
    let _driver = session("");
    let _context = CudaContext::new(0).unwrap();
    let own = made(|out| cu!(cuStreamGetId(2, out)));
    assert_eq!(made(|out| cu!(cuStreamGetId_ptsz(0, out))), own);
    assert_ne!(made(|out| cu!(cuStreamGetId(0, out))), own);
}

//! Programs that change what they do: the cost must pass, and the results stay right.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::harness::*;

cases! {
    reordered_skipped_and_repeated_layers_cost_time_only: ANY,
    hits_recover_and_memory_stays_flat_over_changing_phases: PLAIN | EXACT,
    speed_returns_after_a_spike: IN_PLACE,
    threads_and_event_observers_allocate_lease_and_free: CONCURRENT,
}

fn reordered_skipped_and_repeated_layers_cost_time_only(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let layers = (0..6).map(|_| rig.filled(&manager, 4)).collect::<um::Result<Vec<_>>>()?;
    let usual = [0, 1, 2, 3, 4, 5];
    let orders = [usual, usual, usual, [5, 4, 3, 2, 1, 0], [0, 2, 2, 2, 5, 0], usual];
    let mut sums = manager.alloc(orders.as_flattened().len())?;
    for (step, &layer) in orders.as_flattened().iter().enumerate() {
        let requests = (layers[layer].0.request(..), sums.request_mut(step..=step));
        let (weights, mut sum) = manager.lease(requests, &stream)?;
        rig.run(Kernel::Checksum, &mut sum, &weights)?;
    }
    let of_layer: Vec<u64> = layers.iter().map(|(_, items)| checksum(items)).collect();
    let expected: Vec<u64> = orders.as_flattened().iter().map(|&layer| of_layer[layer]).collect();
    assert_holds(&sums, &expected);
    assert!(manager.stats().prefetches > 0);
    Ok(())
}

/// The bytes that one more pass over the buffer brings in, after some passes to settle.
fn steady_traffic(rig: &Rig, buffer: &um::ManagedSlice<u64>, stream: &um::Stream) -> Outcome<u64> {
    (0..7).try_for_each(|_| rig.touch(buffer, stream))?;
    let before = buffer.manager().stats().bytes_to_device;
    rig.touch(buffer, stream)?;
    Ok(buffer.manager().stats().bytes_to_device - before)
}

fn hits_recover_and_memory_stays_flat_over_changing_phases(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(32))?;
    let (buffer, _) = rig.filled(&manager, 64)?;
    let (mut random, mut held) = (Random(1), Vec::new());
    for phase in 0..6 {
        for page in (0..60).map(|_| random.below(64)) {
            buffer.lease(rig.pages(page..page + 1), &stream)?.release()?;
        }
        let (scratch, _) = rig.filled(&manager, 40)?;
        assert!(steady_traffic(rig, &scratch, &stream)? <= rig.bytes(24), "phase {phase}");
        drop(scratch);
        let hot = buffer.slice(rig.pages(phase * 7..phase * 7 + 24))?;
        assert_eq!(steady_traffic(rig, &hot, &stream)?, 0, "phase {phase}");
        manager.synchronize()?;
        held.push(manager.stats().host_bytes);
    }
    assert_eq!(held, [rig.bytes(104); 6]);
    Ok(())
}

fn speed_returns_after_a_spike(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(20))?;
    let (model, items) = rig.filled(&manager, 16)?;
    assert_eq!(steady_traffic(rig, &model, &stream)?, 0);
    let (batch, _) = rig.filled(&manager, 8)?;
    drop(manager.lease((model.request(..), batch.request(..)), &stream)?);
    assert!(manager.stats().in_place_maps >= 4);
    drop(batch);
    drop(model.lease(.., &stream)?);
    let before = manager.stats();
    rig.touch(&model, &stream)?;
    assert_eq!(manager.stats().bytes_to_device, before.bytes_to_device);
    assert_eq!(pages_that_are(um::Residence::Resident, &model), 16);
    rig.assert_kernels_see(&model, &items, 16, &stream);
    Ok(())
}

fn threads_and_event_observers_allocate_lease_and_free(rig: &Rig) -> Outcome {
    let (manager, _) = rig.usual()?;
    let (events, done) = (manager.events(4), AtomicBool::new(false));
    let churn = || {
        let (mut buffer, mut items) = rig.filled(&manager, 6).unwrap();
        rig.sweep(&mut buffer, 1, &manager.stream().unwrap()).unwrap();
        buffer.evict(rig.pages(0..3)).unwrap();
        add_to(&mut items, 1);
        assert_holds(&buffer, &items);
    };
    std::thread::scope(|scope| {
        let done = &done;
        scope.spawn(move || {
            events.iter().take(8).for_each(|_| {
                churn();
                done.store(true, Relaxed);
            })
        });
        (0..3).for_each(|_| drop(scope.spawn(|| (0..3).for_each(|_| churn()))));
    });
    assert!(done.into_inner());
    assert_eq!(manager.stats().resident_bytes, 0);
    Ok(())
}

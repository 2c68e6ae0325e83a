//! Fences. Each case makes one kernel late, and then does whatever must wait for it.

use um::Residence;

use crate::harness::*;

cases! {
    a_view_waits_for_the_writer: ANY,
    a_write_view_waits_for_readers: ANY,
    streams_follow_conflicting_leases: ANY,
    a_writer_waits_for_every_reader: ANY,
    eviction_from_another_stream_waits_for_a_slow_kernel: ANY,
    pinned_and_in_flight_pages_stay_under_every_policy: ANY,
    a_write_racing_a_prefetch_is_kept: CONCURRENT,
    erasing_waits_for_readers: ANY,
    one_page_is_used_from_both_sides: CONCURRENT,
    two_streams_write_one_page: ANY,
    synchronous_mode_leaves_nothing_queued: ANY,
}

/// Queues a late checksum of the buffer, and returns the buffer that gets it.
fn read_late(rig: &Rig, buffer: &um::ManagedSlice<u64>) -> Outcome<um::ManagedBuffer<u64>> {
    let (manager, stream) = (buffer.manager(), buffer.manager().stream()?);
    let mut sum = manager.alloc(1)?;
    let (from, mut to) = manager.lease((buffer.request(..), sum.request_mut(..)), &stream)?;
    rig.delay(&stream)?;
    rig.run(Kernel::Checksum, &mut to, &from)?;
    drop((from, to));
    Ok(sum)
}

fn add_late(rig: &Rig, buffer: &mut um::ManagedSlice<u64>, stream: &um::Stream) -> Outcome {
    let mut lease = buffer.lease_mut(.., stream)?;
    rig.delay(stream)?;
    Ok(rig.add(&mut lease, 1)?)
}

fn a_view_waits_for_the_writer(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (mut buffer, mut items) = rig.filled(&manager, 4)?;
    add_late(rig, &mut buffer, &stream)?;
    add_to(&mut items, 1);
    assert_holds(&buffer, &items);
    Ok(())
}

fn a_write_view_waits_for_readers(rig: &Rig) -> Outcome {
    let (manager, _) = rig.usual()?;
    for in_place in [false, true] {
        let (mut buffer, items) = rig.filled(&manager, 4)?;
        if in_place {
            buffer.advise(.., um::Advice::AccessedBy(FIRST))?;
        }
        let sum = read_late(rig, &buffer)?;
        buffer.write(..)?.fill(0);
        assert_holds(&sum, &[checksum(&items)]);
    }
    Ok(())
}

fn streams_follow_conflicting_leases(rig: &Rig) -> Outcome {
    let (manager, first) = rig.usual()?;
    let (second, third) = (manager.stream()?, manager.stream()?);
    let (mut buffer, mut items) = rig.filled(&manager, 4)?;
    add_late(rig, &mut buffer, &first)?;
    rig.add(&mut buffer.lease_overwrite(5..rig.page + 5, &second)?, 7)?;
    add_to(&mut items, 1);
    items[5..rig.page + 5].fill(7);
    rig.assert_kernels_see(&buffer, &items, 1, &third);
    Ok(())
}

fn a_writer_waits_for_every_reader(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (mut buffer, items) = rig.filled(&manager, 4)?;
    let sums = [read_late(rig, &buffer)?, read_late(rig, &buffer)?];
    rig.add(&mut buffer.lease_mut(.., &stream)?, 1)?;
    stream.synchronize()?;
    sums.iter().for_each(|sum| assert_holds(sum, &[checksum(&items)]));
    Ok(())
}

fn eviction_from_another_stream_waits_for_a_slow_kernel(rig: &Rig) -> Outcome {
    let (manager, slow) = rig.start(rig.textbook())?;
    let fast = manager.stream()?;
    let (weights, read) = rig.filled(&manager, 4)?;
    let (mut output, mut written) = rig.filled(&manager, 4)?;
    let (mut crowd, _) = rig.filled(&manager, 2 * FRAMES)?;
    let sum = read_late(rig, &weights)?;
    add_late(rig, &mut output, &slow)?;
    rig.sweep(&mut crowd, 9, &fast)?;
    fast.synchronize()?;
    assert_eq!([&weights, &output].map(|part| pages_that_are(Residence::Resident, part)), [0, 0]);
    assert_holds(&sum, &[checksum(&read)]);
    add_to(&mut written, 1);
    assert_holds(&output, &written);
    Ok(())
}

fn pinned_and_in_flight_pages_stay_under_every_policy(rig: &Rig) -> Outcome {
    let hostile = |panics| {
        let builder = rig.builder(FRAMES).custom_policy("hostile", move || Hostile::new(1, panics));
        builder.custom_prefetch("hostile", move || Hostile::new(2, panics))
    };
    let built_in = um::policy::names().map(|name| rig.builder(FRAMES).policy(name));
    for builder in built_in.chain([hostile(0), hostile(10)]) {
        let (manager, stream) = rig.start(builder)?;
        let (mut held, mut items) = rig.filled(&manager, 4)?;
        let (crowd, _) = rig.filled(&manager, FRAMES)?;
        let mut lease = held.lease_mut(.., &stream)?;
        rig.add(&mut lease, 1)?;
        rig.touch(&crowd, &manager.stream()?)?;
        rig.add(&mut lease, 1)?;
        drop(lease);
        assert_eq!(held.stats().evictions, 0);
        rig.touch(&crowd, &manager.stream()?)?;
        add_to(&mut items, 2);
        assert_holds(&held, &items);
        assert_eq!(manager.stats().policy_errors > 0, manager.policy() == "hostile");
    }
    Ok(())
}

fn a_write_racing_a_prefetch_is_kept(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (buffer, mut items) = rig.filled(&manager, 4)?;
    let buffer = buffer.into_shared();
    for prefetch_first in [true, false] {
        buffer.evict(..)?;
        if prefetch_first {
            buffer.prefetch(.., FIRST)?;
        }
        let mut view = buffer.write(3..2 * rig.page + 3)?;
        buffer.prefetch(.., FIRST)?;
        manager.synchronize()?;
        add_to(&mut view, 1);
        drop(view);
        add_to(&mut items[3..2 * rig.page + 3], 1);
        rig.assert_kernels_see(&buffer, &items, 4, &stream);
    }
    Ok(())
}

fn erasing_waits_for_readers(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    for way in ["discard", "overwrite", "free"] {
        let (mut buffer, items) = rig.filled(&manager, 4)?;
        let sum = read_late(rig, &buffer)?;
        match way {
            "discard" => buffer.discard(..)?,
            "overwrite" => drop(buffer.lease_overwrite(.., &stream)?),
            _ => {
                drop(buffer);
                buffer = manager.alloc(items.len())?;
            }
        }
        rig.add(&mut buffer.lease_mut(.., &stream)?, 1)?;
        assert_holds(&buffer, &vec![1; items.len()]);
        assert_holds(&sum, &[checksum(&items)]);
    }
    Ok(())
}

fn one_page_is_used_from_both_sides(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (mut whole, mut items) = rig.filled(&manager, 1)?;
    let mut small = [manager.alloc::<u64>(5)?, manager.alloc(5)?];
    for round in 0..6 {
        let (mut front, mut back) = whole.split_at_mut(101)?;
        let [left, right] = &mut small;
        for (one, other) in [(&mut *front, &mut *back), (&mut **left, &mut **right)] {
            let (host, device) = if round % 2 == 0 { (one, other) } else { (other, one) };
            let (mut view, mut lease) = if round % 3 == 0 {
                (host.write(..)?, device.lease_mut(.., &stream)?)
            } else {
                let lease = device.lease_mut(.., &stream)?;
                (host.write(..)?, lease)
            };
            rig.add(&mut lease, 1)?;
            add_to(&mut view, 1);
            drop(lease);
            device.evict(..if round > 3 { 1 } else { 0 })?;
            add_to(&mut view, 10);
        }
    }
    add_to(&mut items, 36);
    assert_holds(&whole, &items);
    small.iter().for_each(|buffer| assert_holds(buffer, &[36; 5]));
    Ok(())
}

fn two_streams_write_one_page(rig: &Rig) -> Outcome {
    let (manager, slow) = rig.usual()?;
    let (mut buffer, mut items) = rig.filled(&manager, 1)?;
    let (mut front, mut back) = buffer.split_at_mut(33)?;
    add_late(rig, &mut front, &slow)?;
    rig.add(&mut back.lease_mut(.., &manager.stream()?)?, 1)?;
    back.evict(..)?;
    add_to(&mut items, 1);
    assert_holds(&buffer, &items);
    Ok(())
}

fn synchronous_mode_leaves_nothing_queued(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(FRAMES).synchronous(true))?;
    let (mut buffer, mut items) = rig.filled(&manager, 20)?;
    rig.sweep(&mut buffer, 1, &stream)?;
    buffer.prefetch(.., FIRST)?;
    let mut lease = buffer.lease_mut(..1, &stream)?;
    rig.delay(&stream)?;
    rig.add(&mut lease, 1)?;
    if let Ok(stream) = um::cuda::cudarc_stream(&stream) {
        let event = stream.record_event(None)?;
        lease.release()?;
        assert!(!rig.has(needs::STAND_IN) || rig.driver().queued() == 0);
        assert!(event.is_complete());
    } else {
        let (sender, ran) = std::sync::mpsc::channel();
        um::sim::launch(&stream, (), move |()| sender.send(()).unwrap())?;
        lease.release()?;
        ran.try_recv()?;
    }
    add_to(&mut items, 1);
    items[0] += 1;
    assert_holds(&buffer, &items);
    Ok(())
}

//! Making, viewing, growing, copying and freeing buffers.

use um::{ErrorKind, Pitched, Residence};

use crate::harness::*;

cases! {
    untouched_pages_cost_nothing_and_read_as_zero: ANY,
    recycled_memory_never_shows_its_last_owner: ANY,
    filling_and_growing_on_the_host_move_nothing: ANY,
    growth_keeps_what_kernels_wrote: ANY,
    a_clone_is_independent: ANY,
    a_buffer_keeps_its_manager_alive: ANY,
    offsets_past_4_gib_work: CONCURRENT,
    small_buffers_share_pages: ANY,
    pooled_allocation_calls_no_driver: STAND_IN,
    stream_copies_follow_kernels: ANY,
    batched_and_pitched_copies_keep_the_gaps: ANY,
    bad_input_changes_nothing: ANY,
    host_and_kernels_share_the_unified_address: UNIFIED,
}

fn untouched_pages_cost_nothing_and_read_as_zero(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let buffer = manager.alloc::<u64>(1000 * rig.page)?;
    assert_eq!(pages_that_are(Residence::Untouched, &buffer), 1000);
    assert_eq!((manager.stats().host_bytes, manager.stats().resident_bytes), (0, 0));

    let zeros = vec![0; 2 * rig.page];
    assert_holds(&*buffer.slice(rig.pages(7..9))?, &zeros);
    rig.assert_kernels_see(&*buffer.slice(rig.pages(500..502))?, &zeros, 1, &stream);
    assert!(manager.stats().host_bytes <= rig.bytes(3));
    assert_eq!(buffer.stats().bytes_to_device, 0);
    Ok(())
}

fn recycled_memory_never_shows_its_last_owner(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    for len in [5, rig.page + 3, 20 * rig.page - 1] {
        for on_host in [true, false] {
            let mut first = manager.alloc_from_slice(&pattern(len, 1))?;
            rig.delay(&stream)?;
            rig.sweep(&mut first, 1, &stream)?;
            drop(first);
            let second = manager.alloc(len)?;
            if !on_host {
                rig.assert_kernels_see(&second, &vec![0; len], 1, &manager.stream()?);
            }
            assert_holds(&second, &vec![0; len]);
        }
    }
    Ok(())
}

fn filling_and_growing_on_the_host_move_nothing(rig: &Rig) -> Outcome {
    let (manager, _) = rig.usual()?;
    let mut buffer = manager.alloc_from_iter(0..100)?;
    buffer.fill(7)?;
    (0..300).try_for_each(|item| buffer.push(item))?;
    buffer.extend_from_slice(&pattern(5 * rig.page, 0))?;
    buffer.resize(buffer.len() + 9, 4)?;
    let parts = [vec![7; 100], (0..300).collect(), pattern(5 * rig.page, 0), vec![4; 9]];
    assert_same(&buffer.to_vec()?, &parts.concat());
    let stats = manager.stats();
    assert_eq!((stats.bytes_to_device, stats.bytes_to_host, stats.faults), (0, 0, 0));
    Ok(())
}

fn growth_keeps_what_kernels_wrote(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (mut buffer, mut items) = (manager.alloc::<u64>(3)?, vec![0; 3]);
    for len in [40, 41, rig.page + 1, 10, 6 * rig.page, 2 * rig.page - 1, 7 * rig.page] {
        let (address, capacity) = (buffer.device_ptr(FIRST)?, buffer.capacity());
        rig.add(&mut buffer.lease_mut(.., &stream)?, 5)?;
        add_to(&mut items, 5);
        buffer.resize(len, len as u64 % 2)?;
        items.resize(len, len as u64 % 2);
        assert_eq!(buffer.device_ptr(FIRST)? == address, len <= capacity);
    }
    assert_holds(&buffer, &items);
    Ok(())
}

fn a_clone_is_independent(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (mut buffer, mut items) = rig.filled(&manager, 5)?;
    rig.sweep(&mut buffer, 1, &stream)?;
    let clone = buffer.try_clone()?;
    rig.sweep(&mut buffer, 1, &stream)?;
    for held in [clone, buffer] {
        add_to(&mut items, 1);
        assert_holds(&held, &items);
    }
    Ok(())
}

fn a_buffer_keeps_its_manager_alive(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (mut buffer, mut items) = rig.filled(&manager, 20)?;
    drop(manager);
    rig.sweep(&mut buffer, 2, &stream)?;
    add_to(&mut items, 2);
    assert_holds(&buffer, &items);
    rig.delay(&stream)?;
    rig.sweep(&mut buffer, 2, &stream)?;
    drop(buffer);
    Ok(stream.synchronize()?)
}

fn offsets_past_4_gib_work(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let mut buffer = manager.alloc::<u64>(5 << 27)?;
    let far = (4 << 27) - 10..(4 << 27) + 10;
    buffer.write(far.clone())?.fill(3);
    rig.add(&mut buffer.lease_mut(far.clone(), &stream)?, 4)?;
    assert_holds(&*buffer.slice(far)?, &[7; 20]);
    assert_holds(&*buffer.slice(..20)?, &[0; 20]);
    assert_eq!(manager.stats().host_bytes, rig.bytes(3));
    Ok(())
}

fn small_buffers_share_pages(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let len = rig.page / 32;
    let buffers = (0..64).map(|salt| manager.alloc_from_slice(&pattern(len, salt)));
    let mut buffers = buffers.collect::<um::Result<Vec<_>>>()?;
    for buffer in buffers.iter_mut().step_by(2) {
        rig.add(&mut buffer.lease_mut(.., &stream)?, 1 << 40)?;
    }
    assert_eq!(manager.stats().host_bytes, rig.bytes(2));
    assert_eq!(manager.stats().resident_bytes, rig.bytes(2));
    for (salt, buffer) in (0..).zip(&buffers) {
        assert_holds(buffer, &pattern(len, salt | 1));
    }
    Ok(())
}

fn pooled_allocation_calls_no_driver(rig: &Rig) -> Outcome {
    let (manager, _) = rig.usual()?;
    let churn = || [1, 500, 9 * rig.page].map(|len| manager.alloc::<u64>(len).map(drop));
    churn().into_iter().collect::<um::Result<()>>()?;
    rig.driver().clear_calls();
    (0..100).flat_map(|_| churn()).collect::<um::Result<()>>()?;
    assert_eq!(rig.driver().calls(), []);
    Ok(())
}

fn stream_copies_follow_kernels(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let other = manager.stream()?;
    let (mut source, mut items) = rig.filled(&manager, 5)?;
    let (mut copy, _) = rig.filled(&manager, 5)?;
    rig.delay(&stream)?;
    rig.sweep(&mut source, 1, &stream)?;
    copy.copy_from(&source, &other)?;
    source.copy_from_slice_async(&pattern(5 * rig.page, 9), &stream)?;
    add_to(&mut items, 1);
    assert_holds(&copy, &items);
    assert_holds(&source, &pattern(5 * rig.page, 9));
    Ok(())
}

fn batched_and_pitched_copies_keep_the_gaps(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (source, from) = rig.filled(&manager, 4)?;
    let (mut target, mut to) = rig.filled(&manager, 4)?;
    let copies = [(3..10, 100), (5..5, 0), (7..2 * rig.page, rig.page + 1), (0..1, 107)];
    target.copy_batch(&source, &copies, &stream)?;
    for (range, at) in copies {
        to[at..][..range.len()].copy_from_slice(&from[range]);
    }
    let shape = Pitched { width: 5, rows: 9, from_pitch: rig.page / 3, to_pitch: rig.page / 4 + 1 };
    target.copy_2d(&source, shape, &stream)?;
    for row in 0..9 {
        to[row * shape.to_pitch..][..5].copy_from_slice(&from[row * shape.from_pitch..][..5]);
    }
    let overlapping = [(rig.pages(0..2), 0), (0..5, 3)];
    assert_fails(target.copy_batch(&source, &overlapping, &stream), ErrorKind::Conflict, "overlap");
    assert_holds(&target, &to);
    Ok(())
}

fn bad_input_changes_nothing(rig: &Rig) -> Outcome {
    use ErrorKind::{InvalidInput, OutOfBounds};
    let ((manager, stream), (foreign, foreign_stream)) = (rig.usual()?, rig.usual()?);
    let (mut buffer, items) = rig.filled(&manager, 2)?;
    let (len, absent) = (buffer.len(), um::Device(7));
    for range in [0..len + 1, len + 1..len + 1, len..len - 1, 1..usize::MAX] {
        assert_fails(buffer.overwrite(range.clone()), OutOfBounds, "outside");
        assert_fails(buffer.lease_overwrite(range.clone(), &stream), OutOfBounds, "outside");
        assert_fails(buffer.discard(range.clone()), OutOfBounds, "outside");
        assert_fails(buffer.prefetch(range.clone(), FIRST), OutOfBounds, "outside");
        assert_fails(buffer.advise(range, um::Advice::ReadMostly), OutOfBounds, "outside");
    }
    assert_fails(buffer.prefetch(.., absent), InvalidInput, "device 7");
    assert_fails(buffer.advise(.., um::Advice::Pin(absent)), InvalidInput, "device 7");
    assert_fails(buffer.residency(absent), InvalidInput, "device 7");
    assert_fails(manager.stream_on(absent), InvalidInput, "device 7");
    assert_fails(manager.set_budget(absent, 1 << 30), InvalidInput, "device 7");
    assert_fails(manager.alloc_always_mapped::<u8>(1, absent), InvalidInput, "device 7");
    assert_fails(buffer.lease_overwrite(.., &foreign_stream), InvalidInput, "stream");
    let request = buffer.request_overwrite(..);
    assert_fails(foreign.lease(request, &foreign_stream), InvalidInput, "another manager");
    assert_fails(buffer.copy_from(&*foreign.alloc(len)?, &stream), InvalidInput, "another manager");
    assert_fails(buffer.copy_from_slice(&[1]), InvalidInput, "lengths");
    assert_fails(buffer.chunks(7, &stream), InvalidInput, "whole rows");
    assert_fails(buffer.reserve(usize::MAX), InvalidInput, "overflows");
    assert_fails(manager.alloc::<u8>(usize::MAX), InvalidInput, "limit");
    assert_fails(rig.builder(0).budget(1).build(), InvalidInput, "at least");
    assert_fails(rig.builder(FRAMES).page_size(12_345).build(), InvalidInput, "power of two");
    assert_holds(&buffer, &items);

    let mut empty = manager.alloc::<u64>(0)?;
    assert!(empty.lease_mut(.., &stream)?.is_empty());
    assert!(buffer.lease_overwrite(len.., &stream)?.is_empty());
    assert!(empty.write(..)?.is_empty());
    assert_holds(&buffer, &items);
    Ok(())
}

fn host_and_kernels_share_the_unified_address(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (buffer, mut items) = rig.filled(&manager, 24)?;
    let start = buffer.unified_ptr()?;
    // SAFETY: the stream is idle whenever the host uses the buffer, which has no view or lease.
    unsafe {
        *start.add(5) = 1;
        rig.kernels.launch(
            Kernel::Add,
            &stream,
            [start as u64, start as u64, items.len() as u64, 2],
        )?;
        stream.synchronize()?;
        assert_eq!(*start.add(5), 3);
    }
    items[5] = 1;
    add_to(&mut items, 2);
    assert_holds(&buffer, &items);
    Ok(())
}

//! Buffers whose home is a file, or the user's own memory.

use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use um::ErrorKind;

use crate::harness::*;

cases! {
    a_file_is_read_at_any_offset_with_no_second_copy: PLAIN | ANY,
    a_file_within_the_pinned_limit_is_registered: REGISTERS,
    a_file_is_read_only: ANY,
    a_file_past_4_gib_is_read: CONCURRENT,
    an_oversize_file_lease_is_staged_up_to_the_limit: IN_PLACE | EXACT,
    a_file_that_changes_or_shrinks_gives_an_error: ANY,
    a_store_through_a_dirty_mapping_is_noticed: ANY,
    a_file_is_copied_to_a_unified_address: UNIFIED | CONCURRENT,
    adopted_memory_is_paged_and_given_back: ANY,
    an_oversize_lease_of_adopted_memory_is_written_back: IN_PLACE,
    an_overlapping_registration_falls_back_to_staging: STAND_IN | REGISTERS,
    freeing_a_home_leaves_the_view_at_the_next_address_alone: STAND_IN | EXACT,
}

fn a_file_is_read_at_any_offset_with_no_second_copy(rig: &Rig) -> Outcome {
    let items = pattern(24 * rig.page + 5, 0);
    // The larger limit lets the file be registered, and the smaller one forces the ring.
    for (offset, limit) in [(0, 100), (4099, 100), (0, 8), (13, 8)] {
        let file = rig.file(offset, &items)?;
        let (manager, stream) = rig.start(rig.builder(FRAMES).pinned_limit(rig.bytes(limit)))?;
        let buffer = manager.map_file(file.path(), offset as u64, items.len())?;
        (0..2).try_for_each(|_| rig.touch(&buffer, &stream))?;
        let stats = manager.stats();
        assert!(stats.pinned_bytes <= rig.bytes(limit) && stats.evictions > 0, "{stats:?}");
        assert_eq!((stats.host_bytes, stats.bytes_to_host), (0, 0));
        if rig.has(needs::STAND_IN) {
            assert_eq!(
                rig.driver().pinned_memory().current.div_ceil(16 << 10),
                stats.pinned_bytes.div_ceil(16 << 10)
            );
        }
        rig.assert_kernels_see(&buffer, &items, 3, &stream);
        assert_holds(&buffer, &items);
        drop(buffer);
        assert_eq!(manager.stats().pinned_bytes, 0);
    }
    Ok(())
}

fn a_file_within_the_pinned_limit_is_registered(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let items = pattern(4 * rig.page, 0);
    let file = rig.file(0, &items)?;
    let buffer = manager.map_file(file.path(), 0, items.len())?;
    rig.assert_kernels_see(&buffer, &items, 1, &stream);
    assert_eq!(manager.stats().pinned_bytes, rig.bytes(4));
    assert_eq!(rig.driver().calls_of("cuMemHostAlloc"), []);
    Ok(())
}

fn a_file_is_read_only(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let file = rig.file(8, &[1, 2, 3])?;
    assert_fails(manager.map_file::<u64>(file.path(), 8, 4), ErrorKind::InvalidInput, "too few");
    let mut buffer = manager.map_file::<u64>(file.path(), 8, 3)?;
    assert_fails(buffer.write(..), ErrorKind::ReadOnly, "file");
    assert_fails(buffer.lease_overwrite(.., &stream), ErrorKind::ReadOnly, "file");
    assert_fails(buffer.discard(..), ErrorKind::ReadOnly, "file");
    assert_fails(buffer.push(4), ErrorKind::ReadOnly, "file");
    // SAFETY: nothing changes the file.
    assert_same(&unsafe { buffer.read_mapped(..) }?, &[1, 2, 3]);
    let mut copy = buffer.try_clone()?;
    rig.sweep(&mut copy, 1, &stream)?;
    assert_holds(&copy, &[2, 3, 4]);
    rig.assert_kernels_see(&buffer, &[1, 2, 3], 1, &stream);
    Ok(())
}

fn a_file_past_4_gib_is_read(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(FRAMES).pinned_limit(rig.bytes(8)))?;
    let (file, items) = (rig.file(0, &[])?, pattern(rig.page, 0));
    file.as_file().write_all_at(bytemuck::cast_slice(&items), (4 << 30) + 24)?;
    let buffer = manager.map_file(file.path(), 16, (4 << 27) + 1 + rig.page)?;
    rig.assert_kernels_see(&*buffer.slice((4 << 27) + 1..)?, &items, 1, &stream);
    Ok(())
}

fn an_oversize_file_lease_is_staged_up_to_the_limit(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(FRAMES).pinned_limit(rig.bytes(20)))?;
    let items = pattern(48 * rig.page, 0);
    let file = rig.file(3, &items)?;
    let buffer = manager.map_file(file.path(), 3, items.len())?;
    for _ in 0..2 {
        rig.assert_kernels_see(&buffer, &items, 22, &stream);
        assert_fails(buffer.lease(.., &stream), ErrorKind::OutOfHostMemory, "chunks");
        assert!(manager.stats().pinned_bytes <= rig.bytes(20));
    }
    rig.assert_kernels_see(&buffer, &items, 1, &stream);
    Ok(())
}

fn a_file_that_changes_or_shrinks_gives_an_error(rig: &Rig) -> Outcome {
    let items = pattern(12 * rig.page, 0);
    for (shrinks, limit) in [(true, 100), (true, 8), (false, 100), (false, 8)] {
        let (manager, stream) = rig.start(rig.textbook().pinned_limit(rig.bytes(limit)))?;
        let file = rig.file(0, &items)?;
        file.as_file().set_modified(SystemTime::UNIX_EPOCH)?;
        let buffer = manager.map_file::<u64>(file.path(), 0, items.len())?;
        rig.assert_kernels_see(&*buffer.slice(..rig.page)?, &items[..rig.page], 1, &stream);
        if shrinks {
            file.as_file().set_len(rig.bytes(1))?;
        } else {
            file.as_file().write_all_at(b"new", rig.bytes(5))?;
        }
        buffer.prefetch(rig.pages(8..12), FIRST)?;
        for pages in [4..8, 4..8, 8..12] {
            assert_fails(buffer.lease(rig.pages(pages), &stream), ErrorKind::Io, "changed");
        }
        assert_fails(buffer.read(..), ErrorKind::Io, "changed");
        let (other, items) = rig.filled(&manager, 20)?;
        rig.assert_kernels_see(&other, &items, 1, &stream);
    }
    Ok(())
}

fn a_store_through_a_dirty_mapping_is_noticed(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.textbook().pinned_limit(rig.bytes(8)))?;
    // Not in the temporary folder, which may be a tmpfs.
    let file = tempfile::NamedTempFile::new_in(std::env::current_exe()?.with_file_name(""))?;
    file.as_file().set_len(rig.bytes(12))?;
    let mapping = memmap2::MmapRaw::map_raw(file.as_file())?;
    // SAFETY: the byte is within the mapping, and nothing else refers to it.
    let store =
        |value| unsafe { mapping.as_mut_ptr().add(rig.bytes(11) as usize).write_volatile(value) };
    store(1);
    let buffer = manager.map_file::<u64>(file.path(), 0, 12 * rig.page)?;
    drop(buffer.lease(rig.pages(0..1), &stream)?);
    store(2);
    assert_fails(buffer.lease(rig.pages(11..12), &stream), ErrorKind::Io, "changed");
    Ok(())
}

fn a_file_is_copied_to_a_unified_address(rig: &Rig) -> Outcome {
    let (manager, _) = rig.start(rig.builder(FRAMES))?;
    let items = pattern(9 * rig.page + 1, 0);
    let file = rig.file(0, &items)?;
    let (source, target) =
        (manager.map_file(file.path(), 0, items.len())?, manager.alloc::<u64>(items.len())?);
    // SAFETY: nothing else uses the target, and the host may use its unified address.
    source.copy_to_slice(unsafe {
        std::slice::from_raw_parts_mut(target.unified_ptr()?, items.len())
    })?;
    assert!(target.to_vec()? == items);
    Ok(())
}

fn adopted_memory_is_paged_and_given_back(rig: &Rig) -> Outcome {
    for (len, limit) in [(24 * rig.page + 5, 100), (24 * rig.page + 5, 4), (3, 100)] {
        let (manager, stream) = rig.start(rig.builder(FRAMES).pinned_limit(rig.bytes(limit)))?;
        let mut items = pattern(len, 0);
        let own = items.clone();
        let address = own.as_ptr();
        let mut buffer = manager.adopt(own).map_err(|(error, _)| error)?;
        rig.sweep(&mut buffer, 1, &stream)?;
        buffer.write(1..2)?[0] = 0;
        rig.delay(&stream)?;
        rig.sweep(&mut buffer, 1, &stream)?;
        assert_eq!(manager.stats().host_bytes, 0);
        let own = buffer.into_vec().map_err(|(error, _)| error)?;
        add_to(&mut items, 2);
        items[1] = 1;
        assert_same(&own, &items);
        assert_eq!((own.as_ptr(), manager.stats().pinned_bytes), (address, 0));
    }
    Ok(())
}

fn an_oversize_lease_of_adopted_memory_is_written_back(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let mut items = pattern(24 * rig.page - 1, 0);
    let mut buffer = manager.adopt(items.clone()).map_err(|(error, _)| error)?;
    for _ in 0..2 {
        rig.add(&mut buffer.lease_mut(.., &stream)?, 1)?;
        add_to(&mut items, 1);
        assert_holds(&buffer, &items);
    }
    Ok(())
}

fn an_overlapping_registration_falls_back_to_staging(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let mut own = pattern(20 * rig.page, 0);
    let (start, mut items) = (own.as_mut_ptr(), own.clone());
    let cuda = um::cuda::cudarc_stream(&stream)?;
    cuda.context().bind_to_thread()?;
    // SAFETY: the vector outlives its registration and the buffer, and is not used beside them.
    unsafe {
        cudarc::driver::sys::cuMemHostRegister_v2(start.cast(), 4096, 0).result()?;
        let mut buffer = manager.adopt_raw(start, items.len(), ())?;
        rig.sweep(&mut buffer, 1, &stream)?;
        add_to(&mut items, 1);
        assert_holds(&buffer, &items);
        drop(buffer);
        cudarc::driver::sys::cuMemHostUnregister(start.cast()).result()?;
    }
    assert_eq!(rig.driver().calls_of("cuMemHostAlloc").len(), 1);
    Ok(())
}

fn freeing_a_home_leaves_the_view_at_the_next_address_alone(rig: &Rig) -> Outcome {
    let (manager, _) = rig.usual()?;
    let (mut buffer, mut items) = rig.filled(&manager, 4)?;
    let mut view = buffer.write(..)?;
    // Only a view's own memory is sure to end right before one of its pages.
    let last = view[rig.page - 1..].as_mut_ptr();
    // SAFETY: the item stays valid, and unused, until the buffer has been dropped.
    drop(unsafe { manager.adopt_raw(last, 1, ()) }?);
    add_to(&mut view, 1);
    drop(view);
    add_to(&mut items, 1);
    assert_holds(&buffer, &items);
    Ok(())
}

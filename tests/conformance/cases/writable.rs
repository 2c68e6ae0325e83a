//! Buffers whose home is a file that they write.

use std::path::Path;
use std::time::Duration;

use um::{Advice, ErrorKind, Location};

use crate::harness::*;

cases! {
    a_new_file_holds_more_than_memory: EXACT,
    an_update_changes_only_its_range: EXACT,
    erased_and_untouched_items_are_zero_in_the_file: EXACT,
    a_full_disk_fails_a_flush_and_stalls_no_other_buffer: EXACT,
    a_buffer_dropped_with_the_host_full_is_flushed_once_there_is_room: EXACT,
    a_flush_that_a_lease_held_up_ends_with_no_further_call: EXACT | IN_PLACE,
    dropping_a_buffer_that_cannot_be_written_frees_its_memory_and_its_file: EXACT,
    a_change_by_others_is_reported: EXACT,
    misuse_is_refused_and_changes_no_file: ANY,
}

#[track_caller]
fn assert_file(path: &Path, header: &[u8], items: &[u64], trailer: &[u8]) {
    let bytes = std::fs::read(path).unwrap();
    assert_eq!(bytes.len(), header.len() + size_of_val(items) + trailer.len());
    assert!(bytes.starts_with(header) && bytes.ends_with(trailer));
    let middle = &bytes[header.len()..bytes.len() - trailer.len()];
    assert_same(&bytemuck::pod_collect_to_vec(middle), items);
}

fn a_new_file_holds_more_than_memory(rig: &Rig) -> Outcome {
    let (disk, len) = (Disk::new(), 4 * (FRAMES + 8) * rig.page + 3);
    let (manager, stream) = rig.start(rig.builder(FRAMES).host_limit(rig.bytes(8)))?;
    let path = disk.path().join("result");
    let mut buffer = manager.create_file::<u64>(&path, b"header", len)?;
    rig.sweep(&mut buffer, 1, &stream)?;
    assert_eq!(manager.stats().bytes_from_disk, 0);
    rig.delay(&stream)?;
    rig.sweep(&mut buffer, 2, &stream)?;
    buffer.flush()?;
    assert_file(&path, b"header", &vec![3; len], b"");
    assert!(manager.stats().host_bytes <= rig.bytes(8));
    let written = manager.stats().bytes_to_disk;
    rig.assert_kernels_see(&buffer, &vec![3; len], 2, &stream);
    buffer.flush()?;
    assert_eq!(manager.stats().bytes_to_disk, written);
    rig.sweep(&mut buffer, 4, &stream)?;
    drop(buffer);
    assert_file(&path, b"header", &vec![7; len], b"");
    Ok(())
}

fn an_update_changes_only_its_range(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let mut items = pattern(3 * rig.page + 2, 0);
    let file = rig.file(13, &items)?;
    let mut buffer = manager.map_file_mut::<u64>(file.path(), 13, items.len() - 1)?;
    let (on_device, on_host) = (rig.page - 2..rig.page + 5, 3 * rig.page..3 * rig.page + 1);
    rig.delay(&stream)?;
    rig.add(&mut buffer.lease_mut(on_device.clone(), &stream)?, 1)?;
    add_to(&mut buffer.write(on_host.clone())?, 2);
    buffer.flush()?;
    add_to(&mut items[on_device], 1);
    add_to(&mut items[on_host], 2);
    assert_file(file.path(), &[0xEE; 13], &items, b"");
    assert_eq!(manager.stats().bytes_to_disk, 8 * 8);
    Ok(())
}

fn erased_and_untouched_items_are_zero_in_the_file(rig: &Rig) -> Outcome {
    let (manager, _) = rig.start(rig.builder(FRAMES).host_limit(rig.bytes(2)))?;
    let mut items = pattern(9 * rig.page, 0);
    let file = rig.file(0, &items)?;
    let mut buffer = manager.map_file_mut::<u64>(file.path(), 0, items.len())?;
    buffer.discard(5..7 * rig.page)?;
    drop(buffer);
    items[5..7 * rig.page].fill(0);
    assert_file(file.path(), b"", &items, b"");
    let written = manager.stats().bytes_to_disk;
    manager.create_file::<u64>(file.path(), b"new", rig.page)?.flush()?;
    assert_file(file.path(), b"new", &vec![0; rig.page], b"");
    assert_eq!(manager.stats().bytes_to_disk, written);
    manager.create_file::<u64>(file.path(), b"empty", 0)?.flush()?;
    assert_file(file.path(), b"empty", &[], b"");
    Ok(())
}

fn a_full_disk_fails_a_flush_and_stalls_no_other_buffer(rig: &Rig) -> Outcome {
    let (full, roomy) = (Disk::new(), Disk::new());
    let builder = rig.builder(FRAMES).host_limit(rig.bytes(12)).spill_dir(roomy.path());
    let (manager, stream) = rig.start(builder)?;
    let path = full.path().join("result");
    let mut buffer = manager.create_file::<u64>(&path, &[], 6 * rig.page)?;
    rig.sweep(&mut buffer, 1, &stream)?;
    full.behaviour().full = true;
    assert_fails(buffer.flush(), ErrorKind::Io, path.to_str().unwrap());

    let (mut other, mut items) = rig.filled(&manager, 60)?;
    rig.sweep(&mut other, 1, &stream)?;
    add_to(&mut items, 1);
    assert_same(&other.to_vec()?, &items);
    assert_fails(buffer.flush(), ErrorKind::Io, "No space left");
    full.behaviour().full = false;
    buffer.flush()?;
    assert_file(&path, b"", &vec![1; 6 * rig.page], b"");
    Ok(())
}

fn a_buffer_dropped_with_the_host_full_is_flushed_once_there_is_room(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(FRAMES).host_limit(rig.bytes(2)))?;
    let (disk, items) = (Disk::new(), pattern(2 * rig.page, 0));
    let (path, file) = (disk.path().join("result"), rig.file(0, &items)?);
    let mut other = manager.alloc::<u64>(items.len())?;
    rig.sweep(&mut other, 1, &stream)?;
    // A view of a file is a copy. On `cuda` the file's pinned memory would leave no room for it.
    let copied = (!rig.has(needs::CUDA)).then(|| manager.map_file(file.path(), 0, items.len()));
    for full in [Some(other), copied.transpose()?].into_iter().flatten() {
        let mut buffer = manager.create_file::<u64>(&path, b"header", rig.page)?;
        rig.sweep(&mut buffer, 5, &stream)?;
        let view = full.read(..)?;
        drop(buffer);
        assert_file(&path, b"header", &vec![0; rig.page], b"");
        assert_fails(manager.create_file::<u64>(&path, &[], 1), ErrorKind::Conflict, "in use");
        assert_fails(manager.map_file::<u64>(&path, 6, 1), ErrorKind::Conflict, "still lacks");
        drop(view);
        assert_file(&path, b"header", &vec![5; rig.page], b"");
    }
    assert_eq!(manager.stats().resident_bytes, 0);
    Ok(())
}

fn a_flush_that_a_lease_held_up_ends_with_no_further_call(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(FRAMES).host_limit(rig.bytes(2)))?;
    let (disk, (other, _)) = (Disk::new(), rig.filled(&manager, 2)?);
    other.advise(.., Advice::PreferredLocation(Location::Host))?;
    let path = disk.path().join("result");
    let mut buffer = manager.create_file::<u64>(&path, &[], rig.page)?;
    rig.sweep(&mut buffer, 5, &stream)?;
    let in_place = other.lease(.., &stream)?;
    drop(buffer);
    assert_file(&path, b"", &vec![0; rig.page], b"");
    drop(in_place);
    while std::fs::read(&path)?[0] == 0 {
        std::thread::sleep(Duration::from_millis(5));
    }
    manager.synchronize()?;
    assert_file(&path, b"", &vec![5; rig.page], b"");
    Ok(())
}

fn dropping_a_buffer_that_cannot_be_written_frees_its_memory_and_its_file(rig: &Rig) -> Outcome {
    let ((manager, stream), disk) = (rig.usual()?, Disk::new());
    let path = disk.path().join("result");
    let mut buffer = manager.create_file::<u64>(&path, &[], 2 * rig.page)?;
    rig.sweep(&mut buffer, 1, &stream)?;
    disk.behaviour().full = true;
    drop(buffer);
    assert_eq!(manager.stats().resident_bytes, 0);
    assert_eq!(manager.map_file_mut::<u64>(&path, 0, 1)?.to_vec()?, [0]);
    Ok(())
}

fn a_change_by_others_is_reported(rig: &Rig) -> Outcome {
    let (manager, _) = rig.usual()?;
    let items = pattern(40 * rig.page, 0);
    let file = rig.file(0, &items)?;
    let mut buffer = manager.map_file_mut::<u64>(file.path(), 0, items.len())?;
    buffer.overwrite(..4)?.fill(9);
    buffer.flush()?;
    buffer.overwrite(..4)?.fill(8);
    let ours = file.as_file().metadata()?.modified()?;
    file.as_file().set_modified(std::time::UNIX_EPOCH)?;
    assert_fails(buffer.read(rig.pages(39..40)), ErrorKind::Io, "changed while");
    assert_fails(buffer.flush(), ErrorKind::Io, "changed while");
    file.as_file().set_modified(ours)?;
    assert_holds(&*buffer.slice(..5)?, &[8, 8, 8, 8, items[4]]);
    Ok(buffer.flush()?)
}

fn misuse_is_refused_and_changes_no_file(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (disk, file) = (Disk::new(), rig.file(0, &[1, 2, 3])?);
    let create = |path: &Path| manager.create_file::<u64>(path, &[], 9);
    let open = |path: &Path, len| manager.map_file_mut::<u64>(path, 0, len);
    if rig.has(needs::EXACT) {
        assert_fails(open(&disk.path().join("absent"), 1), ErrorKind::InvalidInput, "absent");
        assert_fails(create(&disk.path().join("no/folder")), ErrorKind::InvalidInput, "no/folder");
        assert_fails(create(disk.path()), ErrorKind::InvalidInput, "not a regular file");
        assert_fails(open(file.path(), 4), ErrorKind::InvalidInput, "too few");
        assert_fails(
            manager.create_file::<u64>(file.path(), &[], 1 << 60),
            ErrorKind::InvalidInput,
            "limit",
        );
        let mut buffer = open(file.path(), 3)?;
        assert_fails(create(file.path()), ErrorKind::Conflict, "in use");
        assert_fails(buffer.push(4), ErrorKind::Unsupported, "resized");
        assert_fails(buffer.truncate(1), ErrorKind::Unsupported, "resized");
        let shared = buffer.into_shared();
        let _lease = manager.lease(shared.request_mut(..1), &stream)?;
        assert_fails(shared.flush(), ErrorKind::Conflict, "open write lease");
    } else {
        assert_fails(create(file.path()), ErrorKind::Unsupported, "choose cuda or sim");
    }
    assert_file(file.path(), b"", &[1, 2, 3], b"");
    Ok(manager.alloc::<u64>(1)?.flush()?)
}

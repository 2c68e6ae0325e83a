//! Leases by index and gathers: the right rows, and how little moves for them.

use um::{ErrorKind, ManagedBuffer, ManagedSlice, Residence, Stream};

use crate::harness::*;

cases! {
    gathers_give_the_rows_in_the_order_asked: ANY,
    a_list_that_is_uploaded_in_parts_keeps_its_order: ANY,
    gathers_read_files_and_adopted_memory: ANY,
    kernels_write_leased_rows_at_their_usual_addresses: ANY,
    bad_lists_change_nothing: ANY,
    random_rows_move_nothing_and_popular_ones_move_in: EXACT | IN_PLACE,
    a_gather_from_a_file_moves_only_popular_pages: EXACT,
    a_lease_of_a_files_rows_copies_little_else: EXACT,
    small_ranges_add_up_by_page_and_fade: EXACT | IN_PLACE,
}

fn picked<T: Copy>(items: &[T], row_len: usize, rows: &[usize]) -> Vec<T> {
    rows.iter().flat_map(|row| &items[row * row_len..][..row_len]).copied().collect()
}

/// Gathers on the device and on the host.
#[track_caller]
fn assert_gathers<T: bytemuck::Pod + PartialEq>(
    table: &ManagedSlice<T>,
    items: &[T],
    row_len: usize,
    rows: &[usize],
    on: &Stream,
) {
    let expected = picked(items, row_len, rows);
    let mut out = table.manager().alloc::<T>(expected.len()).unwrap();
    table.gather(row_len, rows, &mut out, on).unwrap();
    assert!(out.to_vec().unwrap() == expected, "{} rows of {row_len}", rows.len());
    let mut on_host = vec![T::zeroed(); expected.len()];
    table.read_rows(row_len, rows, &mut on_host).unwrap();
    assert!(on_host == expected, "{} rows of {row_len}, on the host", rows.len());
}

fn gathers_give_the_rows_in_the_order_asked(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let items = pattern(2 * FRAMES * rig.page, 1);
    let (bytes, mut random) = (bytemuck::cast_slice::<u64, u8>(&items), Random(2));
    let buffer = manager.alloc_from_slice(bytes)?;
    let long = rig.page_bytes as usize * 3 / 2;
    for (skip, row_bytes, count) in
        [(0, 16, 700), (8, 24, 300), (4, 12, 5), (2, 6, 260), (1, 1, 600), (0, long, 2), (0, 8, 0)]
    {
        let rows = (bytes.len() - skip) / row_bytes;
        let table = buffer.slice(skip..skip + rows * row_bytes)?;
        let ends = [rows - 1, 0, 0].into_iter();
        let list = ends.chain(std::iter::repeat_with(|| random.below(rows))).take(count);
        assert_gathers(&table, &bytes[skip..], row_bytes, &Vec::from_iter(list), &stream);
    }
    Ok(())
}

fn a_list_that_is_uploaded_in_parts_keeps_its_order(rig: &Rig) -> Outcome {
    // A list is cut into batches whose scratch takes a 32nd of the budget.
    const BUDGET: u64 = 128 << 20;
    rig.allow(BUDGET);
    let (manager, stream) = rig.start(rig.builder(0).page_size(2 << 20).budget(BUDGET))?;
    let (items, mut random) = (pattern(1 << 16, 5), Random(7));
    let rows = Vec::from_iter((0..(1 << 17) + 3).map(|_| random.below(items.len())));
    let table = manager.alloc_from_slice(&items)?;
    assert_gathers(&table, &items, 1, &rows, &stream);
    Ok(())
}

fn gathers_read_files_and_adopted_memory(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (items, mut random) = (pattern(2 * FRAMES * rig.page, 3), Random(4));
    let file = rig.file(24, &items)?;
    let adopted = manager.adopt(items.clone()).map_err(|(error, _)| error)?;
    for table in [manager.map_file(file.path(), 24, items.len())?, adopted] {
        for count in [3, 40, 3] {
            let rows = Vec::from_iter((0..count).map(|_| random.below(6 * rig.page / 4)));
            assert_gathers(&table, &items, 4, &rows, &stream);
        }
    }
    Ok(())
}

fn kernels_write_leased_rows_at_their_usual_addresses(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (mut table, mut items) = rig.filled(&manager, 2 * FRAMES)?;
    let (row_len, mut random) = (rig.page / 8, Random(6));
    for _ in 0..3 * FRAMES {
        let rows = [0; 3].map(|_| random.below(items.len() / row_len));
        let mut lease = table.lease_rows_mut(row_len, &rows, &stream)?;
        for row in rows {
            let at = lease.as_mut_ptr().wrapping_add(row * row_len) as u64;
            // SAFETY: the row is leased on this stream.
            unsafe { rig.kernels.launch(Kernel::Add, &stream, [at, at, row_len as u64, 5]) }?;
            add_to(&mut items[row * row_len..][..row_len], 5);
        }
        lease.release()?;
        assert_gathers(&table, &items, row_len, &rows[1..], &stream);
    }
    assert_holds(&table, &items);
    Ok(())
}

fn bad_lists_change_nothing(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (table, items) = rig.filled(&manager, 2)?;
    let (table, rows) = (table.into_shared(), items.len() / 4);
    let mut out = manager.alloc_from_slice(&[7; 8])?;
    let beyond = table.gather(4, &[0, rows], &mut out, &stream).unwrap_err();
    assert_eq!(beyond.kind(), ErrorKind::OutOfBounds);
    assert!(beyond.to_string().contains(&format!("row {rows} among {rows}; it is index 1")));
    let long = [vec![0; 300_000], vec![usize::MAX]].concat();
    assert!(table.lease_rows(4, &long, &stream).unwrap_err().to_string().contains("300000"));
    for (row_len, list) in [(4, &[0][..]), (0, &[]), (7, &[0]), (usize::MAX, &[0, 0])] {
        assert!(table.gather(row_len, list, &mut out, &stream).unwrap_err().is_bad_input());
        assert!(table.read_rows(row_len, list, &mut [0; 8]).unwrap_err().is_bad_input());
    }
    let onto_itself = table.gather(4, &[5], &mut *table.slice_mut(..4)?, &stream);
    assert_eq!(onto_itself.unwrap_err().kind(), ErrorKind::Conflict);
    assert_holds(&out, &[7; 8]);
    assert_holds(&table, &items);
    Ok(())
}

fn random_rows_move_nothing_and_popular_ones_move_in(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let (table, _) = rig.filled(&manager, 2 * FRAMES)?;
    let (row_len, mut random) = (rig.page / 256, Random(8));
    // One lease touches every page, and the other touches few.
    let mut look_up = |pages: std::ops::Range<usize>, count: usize, times: usize| {
        let before = manager.stats().bytes_to_device;
        for _ in 0..times {
            let row = |_| 256 * pages.start + random.below(256 * pages.len());
            table.lease_rows(row_len, &Vec::from_iter((0..count).map(row)), &stream)?.release()?;
        }
        Ok::<_, um::Error>(manager.stats().bytes_to_device - before)
    };
    assert_eq!(look_up(0..2 * FRAMES, 40 * FRAMES, 1)?, rig.bytes(FRAMES));
    assert_eq!(look_up(0..2 * FRAMES, 40 * FRAMES, 50)? + look_up(0..2 * FRAMES, 3, 300)?, 0);

    let residency = table.residency(FIRST)?;
    let cold = residency.iter().position(|page| *page == Residence::InPlace).unwrap();
    assert_eq!(look_up(cold..cold + 1, 100, 40)?, rig.bytes(1));
    assert_eq!(table.residency(FIRST)?[cold], Residence::Resident);
    assert_eq!(manager.stats().prefetches_wasted, 0);
    Ok(())
}

type Buffer = ManagedBuffer<u64>;

/// A table in a file of four budgets, and a full device.
fn file_table(rig: &Rig) -> Outcome<(Buffer, Buffer, Vec<u64>, Stream)> {
    let (manager, stream) = rig.start(rig.textbook())?;
    let (other, _) = rig.filled(&manager, FRAMES)?;
    rig.touch(&other, &stream)?;
    let items = pattern(4 * FRAMES * rig.page, 9);
    let table = manager.map_file(rig.file(0, &items)?.path(), 0, items.len())?;
    Ok((table, other, items, stream))
}

fn a_gather_from_a_file_moves_only_popular_pages(rig: &Rig) -> Outcome {
    let (table, _other, items, stream) = file_table(rig)?;
    let row_len = rig.page / 64;
    let scattered = Vec::from_iter((0..4 * FRAMES).rev().map(|page| 64 * page + 9));
    assert_gathers(&table, &items, row_len, &scattered, &stream);
    let first = table.stats().bytes_to_device;
    assert!(first <= rig.bytes(2), "only frames that the gather has freed are filled");
    let mixed = [vec![64 * 7 + 1; 30], vec![64 * 20, 64 * 9]].concat();
    (0..8).for_each(|_| assert_gathers(&table, &items, row_len, &mixed, &stream));
    assert_eq!(table.residency(FIRST)?[7], Residence::Resident);
    assert!(table.stats().bytes_to_device <= first + rig.bytes(3));
    Ok(())
}

fn a_lease_of_a_files_rows_copies_little_else(rig: &Rig) -> Outcome {
    let (table, _other, items, stream) = file_table(rig)?;
    let (row_len, mut sum) = (rig.page / 4, table.manager().alloc::<u64>(1)?);
    for row in [9, 50, 10] {
        let lease = table.lease_rows(row_len, &[row], &stream)?;
        let mut out = sum.lease_mut(.., &stream)?;
        let from = lease.as_ptr().wrapping_add(row * row_len) as u64;
        let arguments = [out.as_mut_ptr() as u64, from, row_len as u64, 0];
        // SAFETY: both are leased on this stream.
        unsafe { rig.kernels.launch(Kernel::Checksum, &stream, arguments) }?;
        drop((lease, out));
        assert_holds(&sum, &[checksum(&picked(&items, row_len, &[row]))]);
    }
    assert_eq!(table.stats().bytes_to_device, rig.bytes(3) / 4);
    Ok(())
}

fn small_ranges_add_up_by_page_and_fade(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.textbook())?;
    let (buffer, _) = rig.filled(&manager, FRAMES + 2)?;
    let (busy, piece) = (buffer.slice(rig.pages(2..FRAMES + 2))?, rig.page / 16);
    rig.touch(&busy, &stream)?;
    for _ in 0..4 {
        (0..3).try_for_each(|_| buffer.lease(..piece, &stream)?.release())?;
        (0..17).try_for_each(|_| rig.touch(&busy, &stream))?;
    }
    let dense = (16..28).map(|at| buffer.request(at * piece..(at + 1) * piece));
    drop(manager.lease(Vec::from_iter(dense), &stream)?);
    assert_eq!(buffer.residency(FIRST)?[..2], [Residence::InPlace, Residence::Resident]);
    Ok(())
}

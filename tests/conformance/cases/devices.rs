//! Two devices in one manager.

use um::Advice;
use um::Residence::{Elsewhere, Resident};

use crate::harness::*;

cases! {
    pages_go_straight_between_peers_or_through_the_host: TWO_DEVICES,
    each_device_has_its_own_budget: TWO_DEVICES,
    readers_share_a_read_mostly_page_until_one_writes: TWO_DEVICES,
    two_devices_write_one_page: TWO_DEVICES,
}

fn start(rig: &Rig, builder: um::Builder) -> Outcome<(um::Manager, [um::Stream; 2])> {
    let (manager, first) = rig.start(builder.devices([0, 1]))?;
    let second = manager.stream_on(SECOND)?;
    Ok((manager, [first, second]))
}

fn pages_go_straight_between_peers_or_through_the_host(rig: &Rig) -> Outcome {
    let (manager, streams) = start(rig, rig.textbook())?;
    let (mut buffer, mut items) = rig.filled(&manager, 4)?;
    for stream in &streams {
        rig.delay(stream)?;
        rig.sweep(&mut buffer, 1, stream)?;
    }
    let stats = manager.stats();
    let expected = if rig.has(needs::PEERS) { [4, 0, 4] } else { [0, 4, 8] };
    let moved = [stats.bytes_between_devices, stats.bytes_to_host, stats.bytes_to_device];
    assert_eq!(moved, expected.map(|pages| rig.bytes(pages)));
    assert_eq!((buffer.residency(FIRST)?[0], buffer.residency(SECOND)?[0]), (Elsewhere, Resident));
    add_to(&mut items, 2);
    assert_holds(&buffer, &items);
    Ok(())
}

fn each_device_has_its_own_budget(rig: &Rig) -> Outcome {
    let (manager, streams) = start(rig, rig.builder(24).device_budget(SECOND, rig.bytes(16)))?;
    let (mut buffer, mut items) = rig.filled(&manager, 30)?;
    for (stream, frames) in streams.iter().zip([24, 16]).cycle().take(4) {
        rig.sweep(&mut buffer, 1, stream)?;
        let residency = buffer.residency(stream.device())?;
        assert_eq!(residency.iter().filter(|page| **page == Resident).count(), frames);
    }
    add_to(&mut items, 4);
    assert_holds(&buffer, &items);
    Ok(())
}

fn readers_share_a_read_mostly_page_until_one_writes(rig: &Rig) -> Outcome {
    let (manager, streams) = start(rig, rig.textbook())?;
    let (mut buffer, mut items) = rig.filled(&manager, 4)?;
    let read_by_both = |buffer: &um::ManagedSlice<u64>, items: &[u64]| {
        let before = buffer.stats().faults;
        for stream in streams.iter().chain(&streams) {
            rig.assert_kernels_see(buffer, items, 4, stream);
        }
        buffer.stats().faults - before
    };
    buffer.advise(.., Advice::ReadMostly)?;
    assert_eq!(read_by_both(&buffer, &items), 8);
    rig.sweep(&mut buffer, 1, &streams[1])?;
    add_to(&mut items, 1);
    assert_eq!(buffer.residency(FIRST)?, [Elsewhere; 4]);
    assert_eq!(read_by_both(&buffer, &items), 4);
    buffer.unadvise(.., Advice::ReadMostly)?;
    assert_eq!(read_by_both(&buffer, &items), 12);
    Ok(())
}

fn two_devices_write_one_page(rig: &Rig) -> Outcome {
    let (manager, streams) = start(rig, rig.builder(FRAMES))?;
    let (mut buffer, mut items) = rig.filled(&manager, 1)?;
    for turn in 0..4 {
        let (mut front, mut back) = buffer.split_at_mut(77 + turn)?;
        let mut front = front.lease_mut(.., &streams[turn % 2])?;
        let mut back = back.lease_mut(.., &streams[1 - turn % 2])?;
        rig.delay(front.stream())?;
        rig.add(&mut front, 1)?;
        rig.add(&mut back, 1)?;
    }
    add_to(&mut items, 4);
    assert_holds(&buffer, &items);
    Ok(())
}

//! The exact prefetch, advice and discard calls.

use um::cuda::range_attributes;
use um::{Advice, Device, ErrorKind, Location};

use crate::*;

const NONE: [&str; 0] = [];

#[test]
fn a_lease_is_one_prefetch_and_its_victims_go_to_the_host_once() {
    let driver = driver("");
    let manager = builder(4).build().unwrap();
    let (mut buffer, stream) = (ones(&manager, 8), manager.stream().unwrap());
    assert!(!manager.is_exact());
    assert_eq!(hints(&driver, &buffer), NONE);

    increment_pages(&mut buffer, 0..3, &stream);
    let lanes = driver.calls_of("cuMemPrefetchAsync");
    assert!(lanes.iter().all(|call| ![0, 1, 2, stream.handle()].contains(&call.args[4])));
    assert_eq!(hints(&driver, &buffer), ["0..3 to gpu0"]);
    drop(buffer.lease(pages(0..4), &stream).unwrap());
    assert_eq!(hints(&driver, &buffer), ["3..4 to gpu0"]);

    // Page 0 is dirty and page 3 is clean, and the driver must be told to move both.
    drop(buffer.lease(pages(1..3), &stream).unwrap());
    drop(buffer.lease(pages(4..6), &stream).unwrap());
    assert_eq!(hints(&driver, &buffer), ["0..1 to host", "3..4 to host", "4..6 to gpu0"]);
}

#[test]
fn a_host_read_takes_the_pages_unless_they_are_read_mostly() {
    let driver = driver("");
    let manager = builder(4).build().unwrap();
    let (mut buffer, stream) = (ones(&manager, 4), manager.stream().unwrap());
    increment_pages(&mut buffer, 0..4, &stream);
    buffer.advise(pages(2..4), Advice::ReadMostly).unwrap();
    assert_all(&buffer.read(..).unwrap(), 2);
    drop(buffer.lease(.., &stream).unwrap());
    let expected = ["0..4 to gpu0", "2..4 +read-mostly", "0..4 to host", "0..2 to gpu0"];
    assert_eq!(hints(&driver, &buffer), expected);
}

#[test]
fn scattered_victims_go_in_one_batch_where_the_driver_has_it() {
    let (batch, singly) = (["0..1 and 2..4 to host"], ["0..1 to host", "2..4 to host"]);
    for (settings, expected) in [("", &batch[..]), ("version=12020", &singly[..])] {
        let driver = driver(settings);
        let manager = builder(4).build().unwrap();
        let (mut buffer, stream) = (ones(&manager, 4), manager.stream().unwrap());
        drop(buffer.lease(.., &stream).unwrap());
        increment_pages(&mut buffer, 1..2, &stream);
        buffer.prefetch(.., Location::Host).unwrap();
        assert_eq!(hints(&driver, &buffer), ["0..4 to gpu0", "1..2 to host"]);
        buffer.evict(..).unwrap();
        assert_eq!(hints(&driver, &buffer), expected);
    }
}

#[test]
fn dead_pages_are_discarded_where_the_driver_can_and_then_zeroed() {
    for (settings, expected) in [("", "1..3 discard"), ("version=12020", "1..3 to host")] {
        let driver = driver(settings);
        let manager = builder(4).build().unwrap();
        let (mut buffer, stream) =
            (manager.alloc::<u8>(4 * PAGE).unwrap(), manager.stream().unwrap());
        increment_pages(&mut buffer, 0..4, &stream);
        buffer.discard(PAGE - 1..3 * PAGE).unwrap();
        assert_eq!(hints(&driver, &buffer), ["0..4 to gpu0", "0..4 zero", expected]);
        let bytes = buffer.to_vec().unwrap();
        assert_all(&bytes[..PAGE - 1], 1);
        assert_all(&bytes[PAGE - 1..3 * PAGE], 0);
        assert_all(&bytes[3 * PAGE..], 1);
    }
}

#[test]
fn what_passes_the_budget_is_accessed_in_place() {
    let driver = driver("");
    let manager = builder(2).build().unwrap();
    let (mut buffer, stream) = (ones(&manager, 4), manager.stream().unwrap());
    buffer.advise(pages(0..1), Advice::AccessedBy(Device(0))).unwrap();
    hints(&driver, &buffer);
    increment_pages(&mut buffer, 0..4, &stream);
    assert_eq!(
        hints(&driver, &buffer),
        [
            "0..1 +accessed-by gpu0",
            "2..3 +accessed-by gpu0",
            "0..1 and 2..3 to host",
            "1..2 to gpu0",
            "3..4 to gpu0"
        ]
    );
    buffer.evict(..).unwrap();
    assert_eq!(hints(&driver, &buffer), ["1..2 to host", "3..4 to host", "2..3 -accessed-by gpu0"]);
    assert_all(&buffer.read(..).unwrap(), 2);
}

#[test]
fn advice_reaches_the_driver_by_cuda_ordinal_and_ends_with_its_buffer() {
    let driver = driver("");
    let manager = builder(4).devices([1]).build().unwrap();
    let (buffer, gpu) = (ones(&manager, 4), Device(0));
    let all = [
        Advice::ReadMostly,
        Advice::PreferredLocation(gpu.into()),
        Advice::AccessedBy(gpu),
        Advice::Pin(gpu),
    ];
    all.iter().for_each(|advice| buffer.advise(pages(1..3), *advice).unwrap());
    let set =
        ["1..3 +read-mostly", "1..3 +preferred gpu1", "1..3 +accessed-by gpu1", "1..3 to gpu1"];
    assert_eq!(hints(&driver, &buffer), set);

    let held = range_attributes(&buffer, pages(1..3)).unwrap();
    assert!(held.read_mostly);
    assert_eq!([held.preferred, held.last_prefetch], [Some(gpu.into()); 2]);
    assert_eq!(held.accessed_by, [gpu]);
    assert_eq!(range_attributes(&buffer, ..).unwrap(), Default::default());
    assert_eq!(range_attributes(&buffer, pages(0..5)).unwrap_err().kind(), ErrorKind::OutOfBounds);

    all.iter().for_each(|advice| buffer.unadvise(pages(1..2), *advice).unwrap());
    assert!(buffer.advise(.., Advice::AccessedBy(Device(1))).is_err());
    let unset = ["1..2 -read-mostly", "1..2 -preferred", "1..2 -accessed-by gpu1"];
    assert_eq!(hints(&driver, &buffer), unset);

    let address = buffer.device_ptr(gpu).unwrap();
    drop(buffer);
    let next = ones(&manager, 4);
    assert_eq!(next.device_ptr(gpu).unwrap(), address);
    let held = range_attributes(&next, pages(2..3)).unwrap();
    assert!(!held.read_mostly && held.preferred.is_none() && held.accessed_by.is_empty());
}

#[test]
fn a_page_that_another_device_takes_is_not_called_back_to_the_host() {
    let through_host = ["0..1 to host", "0..1 to gpu1"];
    for (settings, expected) in [("", &through_host[1..]), ("peer=0", &through_host[..])] {
        let driver = driver(settings);
        let manager = builder(4).devices([0, 1]).build().unwrap();
        let mut buffer = ones(&manager, 4);
        increment_pages(&mut buffer, 0..1, &manager.stream_on(Device(0)).unwrap());
        assert_eq!(hints(&driver, &buffer), ["0..1 to gpu0"]);
        increment_pages(&mut buffer, 0..1, &manager.stream_on(Device(1)).unwrap());
        assert_eq!(hints(&driver, &buffer), expected);
        assert_all(&buffer.read(pages(0..1)).unwrap(), 3);
    }
}

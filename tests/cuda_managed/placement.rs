//! Where the hints leave the pages, by the driver's own rules.

use um::cuda::range_attributes;
use um::{Advice, Device};

use crate::*;

fn pages_on(driver: &Session, manager: &Manager, device: usize) -> usize {
    manager.synchronize().unwrap();
    (driver.managed_on_device(device) as usize).div_ceil(PAGE)
}

#[test]
fn evicting_read_mostly_pages_takes_their_copies_off_the_card() {
    let driver = driver("");
    let manager = builder(2).build().unwrap();
    let (mut buffer, stream) = (ones(&manager, 6), manager.stream().unwrap());
    buffer.advise(PAGE / 2..6 * PAGE, Advice::ReadMostly).unwrap();
    for page in 0..6 {
        match page % 2 {
            0 => drop(buffer.lease(pages(page..page + 1), &stream).unwrap()),
            _ => increment_pages(&mut buffer, page..page + 1, &stream),
        }
        assert_eq!(pages_on(&driver, &manager, 0), 2.min(page + 1));
    }
    buffer.evict(..).unwrap();
    assert_eq!(pages_on(&driver, &manager, 0), 0);

    // The advice is back with the page, for the bytes that had it and no others.
    drop(buffer.lease(pages(0..2), &stream).unwrap());
    assert!(range_attributes(&buffer, PAGE / 2..2 * PAGE).unwrap().read_mostly);
    assert!(!range_attributes(&buffer, 0..1).unwrap().read_mostly);
}

#[test]
fn a_read_mostly_page_that_one_device_evicts_stays_on_the_other() {
    for (evicts, keeps) in [(0, 1), (1, 0)] {
        let driver = driver("");
        let manager = builder(2).devices([0, 1]).build().unwrap();
        let (buffer, other) = (ones(&manager, 4), ones(&manager, 4));
        let streams = [0, 1].map(|device| manager.stream_on(Device(device)).unwrap());
        buffer.advise(.., Advice::ReadMostly).unwrap();
        streams.iter().for_each(|stream| drop(buffer.lease(pages(0..1), stream).unwrap()));
        assert_eq!([0, 1].map(|device| pages_on(&driver, &manager, device)), [1, 1]);
        drop(other.lease(pages(0..2), &streams[evicts]).unwrap());
        assert_eq!([evicts, keeps].map(|device| pages_on(&driver, &manager, device)), [2, 1]);
    }
}

#[test]
fn what_passes_the_budget_stays_on_the_host() {
    let driver = driver("");
    let manager = builder(2).build().unwrap();
    let stream = manager.stream().unwrap();
    let mut adopted = manager.adopt(vec![1_u8; 6 * PAGE]).map_err(|(error, _)| error).unwrap();
    let (mut untouched, mut advised) = (manager.alloc::<u8>(6 * PAGE).unwrap(), ones(&manager, 6));
    advised.advise(.., Advice::ReadMostly).unwrap();
    for buffer in [&mut adopted, &mut untouched, &mut advised] {
        for _ in 0..2 {
            increment_pages(buffer, 0..6, &stream);
            assert!(pages_on(&driver, &manager, 0) <= 2);
            buffer.discard(..).unwrap();
        }
    }
}

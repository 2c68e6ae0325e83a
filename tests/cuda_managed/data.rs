//! Bytes survive raw pointers, files, adopted memory and failing calls.

use um::{Device, ErrorKind};
use um_standin::{Code, Failure};

use crate::*;

#[test]
fn what_raw_pointers_write_is_never_zeroed_or_lost() {
    // The small buffer shares its page, and the large one does not fit.
    for len in [1000, 6 * PAGE] {
        let driver = driver("");
        {
            let manager = builder(2).build().unwrap();
            let stream = manager.stream().unwrap();
            let mut before = manager.alloc::<u8>(len).unwrap();
            increment(&stream, before.lease_mut(.., &stream).unwrap().as_mut_ptr(), 0);
            drop(before);

            let mut buffer = manager.alloc::<u8>(len).unwrap();
            let raw = buffer.unified_ptr().unwrap();
            // SAFETY: the buffer outlives each use, and no kernel is running then.
            let host = || unsafe { std::slice::from_raw_parts_mut(raw, len) };
            for _ in 0..2 {
                assert_all(host(), 0);
                host().fill(5);
                increment(&stream, raw, len);
                let mut lease = buffer.lease_mut(.., &stream).unwrap();
                increment(&stream, lease.as_mut_ptr(), len);
                drop(lease);
                manager.alloc::<u8>(100).unwrap().lease_overwrite(.., &stream).unwrap();
                buffer.evict(..).unwrap();
                manager.synchronize().unwrap();
                assert_all(host(), 7);
                assert_all(&buffer.read(..).unwrap(), 7);
                buffer.discard(..).unwrap();
            }
        }
        driver.assert_clean();
    }
}

#[test]
fn files_and_adopted_memory_are_really_copied() {
    let bytes: Vec<u8> = (0..5 * PAGE + 77).map(|n| (n % 251) as u8).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &bytes).unwrap();
    for settings in ["", "version=12020", "register=0", "peer=0", "concurrent=0"] {
        let driver = driver(settings);
        {
            let manager = builder(2).devices([0, 1]).build().unwrap();
            let streams = [0, 1].map(|n| manager.stream_on(Device(n)).unwrap());
            let mapped = manager.map_file::<u8>(&file, 3, bytes.len() - 3).unwrap();
            assert_eq!(mapped.unified_ptr().unwrap_err().kind(), ErrorKind::Unsupported);
            for range in [pages(0..2), pages(2..4), pages(0..1), 0..mapped.len()] {
                for stream in &streams {
                    use um::cuda::IntoCuda;
                    let lease = mapped.lease(range.clone(), stream).unwrap().into_cuda().unwrap();
                    let seen = um::cuda::cudarc_stream(stream).unwrap().clone_dtoh(&lease).unwrap();
                    assert!(seen == bytes[3..][range.clone()], "{settings} {range:?}");
                }
            }

            let mut adopted = manager.adopt(vec![1u8; 5 * PAGE]).map_err(|(why, _)| why).unwrap();
            for stream in &streams {
                (0..5).for_each(|page| increment_pages(&mut adopted, page..page + 1, stream));
                increment_pages(&mut adopted, 0..5, stream);
            }
            assert_all(&adopted.read(..).unwrap(), 5);
            assert_all(&adopted.overwrite(10..20).unwrap(), 0);
        }
        driver.assert_clean();
    }
}

#[test]
fn each_call_of_a_migration_can_fail_and_be_retried() {
    for settings in ["", "concurrent=0"] {
        let failures = (1..).take_while(|nth| {
            let driver = driver(settings);
            let manager = builder(2).build().unwrap();
            let (mut buffer, stream) = (ones(&manager, 4), manager.stream().unwrap());
            increment_pages(&mut buffer, 0..2, &stream);

            driver.fail(Failure::any().nth(*nth));
            let _ = buffer.lease(pages(1..4), &stream);
            let _ = buffer.read(..);
            let _ = manager.synchronize();
            let struck = driver.clear_failure();

            increment_pages(&mut buffer, 2..4, &stream);
            assert_all(&buffer.read(..).unwrap(), 2);
            drop((buffer, stream, manager));
            driver.assert_clean();
            struck
        });
        assert!(failures.count() > 10);
    }
}

#[test]
fn a_lost_context_is_reported_on_every_call() {
    let driver = driver("");
    let manager = builder(2).build().unwrap();
    let (buffer, stream) = (ones(&manager, 4), manager.stream().unwrap());
    driver.lose_contexts(Code::ILLEGAL_ADDRESS);
    assert_eq!(buffer.lease(.., &stream).unwrap_err().kind(), ErrorKind::DeviceLost);
    assert_eq!(buffer.to_vec().unwrap_err().kind(), ErrorKind::DeviceLost);
}

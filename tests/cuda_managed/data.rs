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
                drop(manager.alloc::<u8>(100).unwrap().lease_overwrite(.., &stream).unwrap());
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

#[test]
fn random_uses_agree_with_a_plain_copy() {
    for (seed, settings) in (1u64..).zip(["", "peer=0,version=12020", "concurrent=0"]) {
        let driver = driver(settings);
        {
            let manager = builder(4)
                .devices([0, 1])
                .policy("auto")
                .prefetch("auto")
                .depth(1)
                .build()
                .unwrap();
            let streams = [0, 0, 1].map(|n| manager.stream_on(Device(n)).unwrap());
            let fresh = |len| (manager.alloc::<u8>(len).unwrap(), vec![0u8; len]);
            let adopted = manager.adopt(vec![0u8; 3 * PAGE]).map_err(|(why, _)| why).unwrap();
            let mut all =
                [fresh(900), fresh(PAGE + 5), fresh(6 * PAGE), (adopted, vec![0; 3 * PAGE])];
            let mut state = seed;
            let mut below = |limit: usize| {
                state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                (state >> 33) as usize % limit
            };
            for turn in 0..600 {
                let (which, stream) = (below(4), &streams[below(3)]);
                let (buffer, plain) = &mut all[which];
                let start = below(plain.len());
                let range = start..start + below(plain.len() - start + 1);
                // Kernels are slow without optimisation, so they touch only the start of a lease.
                let head = start..range.end.min(start + 500);
                let bump = |bytes: &mut [u8]| bytes.iter_mut().for_each(|b| *b = b.wrapping_add(1));
                match below(10) {
                    0 | 1 => {
                        increment(
                            stream,
                            buffer.lease_mut(range, stream).unwrap().as_mut_ptr(),
                            head.len(),
                        );
                        bump(&mut plain[head]);
                    }
                    2 => {
                        drop(buffer.lease_overwrite(range.clone(), stream).unwrap());
                        plain[range].fill(0);
                    }
                    3 => [&mut *buffer.write(range.clone()).unwrap(), &mut plain[range]]
                        .into_iter()
                        .for_each(|bytes| bytes.fill(turn as u8)),
                    4 => buffer.prefetch(range, stream.device()).unwrap(),
                    5 => buffer.evict(range).unwrap(),
                    6 if which < 3 => {
                        buffer.discard(range.clone()).unwrap();
                        plain[range].fill(0);
                    }
                    7 if which < 3 => {
                        let raw = buffer.unified_ptr().unwrap().wrapping_add(start);
                        manager.synchronize().unwrap();
                        increment(stream, raw, head.len());
                        stream.synchronize().unwrap();
                        bump(&mut plain[head]);
                    }
                    8 if which < 3 => all[which] = fresh(plain.len()),
                    _ => assert!(*buffer.read(..).unwrap() == **plain, "seed {seed}, turn {turn}"),
                }
            }
        }
        driver.assert_clean();
    }
}

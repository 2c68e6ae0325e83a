//! Streams, leases and `launch`.

use std::io::Write;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use um_core::backend::Backend;
use um_core::{Config, Device, ErrorKind, Manager, Stream};
use um_sim::{SimBackend, SimOptions, launch};

use crate::rig::{FRAMES, Mode, PAGE, Raw, WORDS, config, manager, on};
use crate::{Case, cases};

pub const TESTS: &[Case<fn()>] = cases![
    leases_page_without_faults,
    streams_run_in_order_and_wait_for_each_other,
    a_panic_is_reported_once_and_the_stream_goes_on,
    a_lease_is_refused_on_another_stream,
    a_kernel_outlives_its_buffer_and_manager,
    a_kernel_may_hold_the_last_reference,
    a_forgotten_lease_keeps_its_range,
    an_immediate_stream_is_the_calling_thread,
    adopted_memory_and_files_may_end_within_a_page,
    a_changed_file_is_an_error,
    synchronous_launches_wait,
    too_many_or_too_few_frames_are_refused,
];

fn plain() -> (Manager, Stream) {
    let manager = Mode::Flips.manager();
    let stream = manager.stream().unwrap();
    (manager, stream)
}

fn pause() {
    std::thread::sleep(Duration::from_millis(20));
}

fn leases_page_without_faults() {
    let (manager, stream) = plain();
    let mut buffer = manager.alloc::<u64>(2 * FRAMES * WORDS).unwrap();
    for _ in 0..3 {
        for chunk in buffer.chunks_mut(1, &stream).unwrap().bytes(PAGE as u64) {
            launch(&stream, &mut chunk.unwrap(), |words| words[1] += 1).unwrap();
        }
    }
    let stats = manager.stats();
    assert_eq!((stats.requests, stats.faults, stats.evictions), (96, 96, 80));
    // A lease of twice the budget, which system calls can use: they would not survive a fault.
    let lease = buffer.lease(.., &stream).unwrap();
    launch(&stream, vec![&lease], |all| {
        let mut file = tempfile::tempfile().unwrap();
        assert_eq!(file.write(bytemuck::cast_slice(all[0])).unwrap(), 2 * FRAMES * PAGE);
        assert!(all[0].chunks(WORDS).all(|page| page[..3] == [0, 3, 0]));
    })
    .unwrap();
    stream.synchronize().unwrap();
}

fn streams_run_in_order_and_wait_for_each_other() {
    let ((manager, first), (tell, told)) = (plain(), channel());
    let second = manager.stream().unwrap();
    for (number, stream) in [(0, &first), (1, &first), (2, &second)] {
        second.wait_for(&first).unwrap();
        let tell = tell.clone();
        launch(stream, (), move |()| {
            (number..2).for_each(|_| pause());
            tell.send(number).unwrap();
        })
        .unwrap();
    }
    drop((first, second));
    manager.synchronize().unwrap();
    assert_eq!(told.try_iter().collect::<Vec<_>>(), [0, 1, 2]);
}

fn fail(stream: &Stream) {
    launch(stream, (), |()| std::panic::resume_unwind(Box::new("out of cheese"))).unwrap();
}

fn a_panic_is_reported_once_and_the_stream_goes_on() {
    let (manager, stream) = plain();
    fail(&stream);
    let error = stream.synchronize().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Kernel);
    assert_eq!(error.to_string(), "a kernel on device 0 panicked: out of cheese");
    assert_eq!(on(&stream, || 5), 5);
    fail(&manager.stream().unwrap());
    assert_eq!(manager.synchronize().unwrap_err().kind(), ErrorKind::Kernel);
    manager.synchronize().unwrap();
}

fn a_lease_is_refused_on_another_stream() {
    let ((manager, stream), (_other, foreign)) = (plain(), plain());
    let buffer = manager.alloc::<u64>(4).unwrap();
    let lease = buffer.lease(.., &stream).unwrap();
    for wrong in [&manager.stream().unwrap(), &foreign] {
        let error = launch(wrong, (&lease,), |_| unreachable!()).unwrap_err();
        assert!(error.to_string().contains("another stream"), "{error}");
    }
    assert_eq!(buffer.lease(.., &foreign).unwrap_err().kind(), ErrorKind::InvalidInput);
    launch(&stream.clone(), &lease, |words| assert_eq!(words, [0; 4])).unwrap();
    manager.synchronize().unwrap();
}

fn a_kernel_outlives_its_buffer_and_manager() {
    let ((manager, stream), (tell, told)) = (plain(), channel());
    let buffer = manager.alloc_from_slice(&[4u64; 100]).unwrap();
    launch(&stream, &buffer.lease(.., &stream).unwrap(), move |words| {
        pause();
        tell.send(words.iter().sum::<u64>()).unwrap();
    })
    .unwrap();
    drop(buffer);
    drop(manager.alloc_from_slice(&[9u64; 100]).unwrap());
    drop((manager, stream));
    assert_eq!(told.try_recv(), Ok(400));
}

fn a_kernel_may_hold_the_last_reference() {
    let ((manager, stream), (go, wait)) = (plain(), channel());
    let buffer = Arc::new(manager.alloc_from_slice(&[4u64; 100]).unwrap());
    let (held, raw) = (buffer.clone(), Raw::of(&buffer));
    launch(&stream, &buffer.lease(.., &stream).unwrap(), move |words| {
        wait.recv().unwrap();
        assert_eq!(raw.get(0), 4);
        drop(held);
        pause();
        assert_eq!(words, [4; 100]);
    })
    .unwrap();
    drop((buffer, manager));
    go.send(()).unwrap();
    stream.synchronize().unwrap();
}

fn a_forgotten_lease_keeps_its_range() {
    let (manager, stream) = plain();
    let mut buffer = manager.alloc::<u64>(100).unwrap();
    let mut lease = buffer.lease_mut(.., &stream).unwrap();
    launch(&stream, &mut lease, |words| (pause(), words.fill(1)).1).unwrap();
    std::mem::forget(lease);
    assert_eq!(buffer.read(..).unwrap_err().kind(), ErrorKind::Conflict);
    drop(buffer);
    let next = manager.alloc::<u64>(100).unwrap();
    stream.synchronize().unwrap();
    assert_eq!(next.to_vec().unwrap(), [0; 100]);
}

fn an_immediate_stream_is_the_calling_thread() {
    let (manager, stream) = plain();
    // SAFETY: the simulator ignores the handle.
    let immediate = unsafe { manager.stream_from_raw(Device(0), 0) }.unwrap();
    let mut buffer = manager.alloc::<u64>(WORDS).unwrap();
    let mut lease = buffer.lease_mut(.., &stream).unwrap();
    launch(&stream, &mut lease, |words| (pause(), words[0] = 6).1).unwrap();
    drop(lease);

    let mut lease = buffer.lease_mut(.., &immediate).unwrap();
    let window = Raw(lease.as_mut_ptr() as usize);
    assert_eq!(std::thread::spawn(move || window.get(0)).join().unwrap(), 6);
    launch(&immediate, &mut lease, |words| words[0] *= 7).unwrap();
    assert_eq!(window.get(0), 42);
}

fn adopted_memory_and_files_may_end_within_a_page() {
    let (manager, stream) = plain();
    let words: Vec<u64> = (0..((FRAMES + 3) * WORDS + 5) as u64).collect();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&[b"x", bytemuck::cast_slice(&words)].concat()).unwrap();
    let from_file = manager.map_file::<u64>(file.path(), 1, words.len()).unwrap();
    let mut adopted = manager.adopt(words.clone()).unwrap();
    let requests = (from_file.request(..), adopted.request_mut(..));
    let (a, mut b) = manager.lease(requests, &stream).unwrap();
    launch(&stream, (&a, &mut b), |(a, b)| b.iter_mut().zip(a).for_each(|(b, a)| *b += a)).unwrap();
    drop((a, b));
    assert!(adopted.into_vec().unwrap().into_iter().eq(words.iter().map(|word| 2 * word)));
}

fn a_changed_file_is_an_error() {
    let (manager, stream) = plain();
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(2 * PAGE as u64).unwrap();
    let buffer = manager.map_file::<u64>(file.path(), 0, 2 * WORDS).unwrap();
    file.as_file().set_len(10).unwrap();
    assert_eq!(buffer.lease(.., &stream).unwrap_err().kind(), ErrorKind::Io);
    assert_eq!(manager.alloc_from_slice(&[1u8]).unwrap().lease(.., &stream).unwrap().len(), 1);
}

fn synchronous_launches_wait() {
    let manager = manager(SimOptions::default(), Config { synchronous: true, ..config() });
    let kernel = |()| std::panic::resume_unwind(Box::new(()));
    let error = launch(&manager.stream().unwrap(), (), kernel).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Kernel);
}

fn too_many_or_too_few_frames_are_refused() {
    let (manager, _) = plain();
    let refusal = |bytes: usize| manager.set_budget(Device(0), bytes as u64).unwrap_err();
    assert!(refusal(15 * PAGE).to_string().contains("16 pages"));
    assert!(refusal(1 << 50).to_string().contains("give at most"));
    let frames = SimBackend::new(SimOptions::default()).unwrap().capabilities().max_frames;
    // On a machine with less memory than these frames, that limit is met first.
    let message = refusal((frames as usize + 1) * PAGE).to_string();
    assert!(message.contains("use larger pages") || message.contains("give at most"), "{message}");
}

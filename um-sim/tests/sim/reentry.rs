//! Kernels and policies are users' code that the manager waits for, and they can hold its handles.

use std::panic::resume_unwind;
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use um_core::{Config, Device, ErrorKind, ManagedBuffer, Manager};
use um_sim::{SimOptions, launch};

use crate::rig::{FRAMES, Mode, Newest, Raw, WORDS, config, manager, with_policy};
use crate::{Case, cases};

pub const TESTS: &[Case<fn()>] = cases![
    a_kernel_cannot_change_the_bytes_that_it_reads,
    a_kernel_drops_a_buffer_whose_eviction_waits_for_it,
    a_kernel_drops_the_manager_whose_eviction_waits_for_it,
    a_policy_that_calls_its_manager_is_refused,
    a_panic_that_panics_when_dropped_loses_nothing,
    a_policy_that_drops_guards_leaks_only_their_buffers,
    freeing_leaves_a_kernels_panic_to_be_reported,
    a_fault_does_not_wait_to_end_a_lease,
];

const PATIENCE: Duration = Duration::from_secs(30);

fn a_kernel_cannot_change_the_bytes_that_it_reads() {
    let (manager, (go, wait)) = (Mode::Flips.manager(), channel());
    let stream = manager.stream().unwrap();
    let buffer = manager.alloc_from_slice(&[4u64; 100]).unwrap().into_shared();
    let own = buffer.clone();
    launch(&stream, &buffer.lease(.., &stream).unwrap(), move |words| {
        wait.recv().unwrap();
        let erased = own.slice_mut(..).unwrap().discard(..);
        let _ = own.prefetch(.., Device(0)).and_then(|()| own.manager().synchronize());
        assert_eq!(words, [4; 100]);
        assert_eq!(erased.unwrap_err().kind(), ErrorKind::Conflict);
    })
    .unwrap();
    go.send(()).unwrap();
    stream.synchronize().unwrap();
}

/// Leaves `keep`'s result to a kernel, which drops it while the mover waits for that kernel.
fn drop_in_a_kernel<T: Send + 'static>(keep: impl FnOnce(ManagedBuffer<u64>) -> T, adopt: bool) {
    let (manager, (give, take), (tell, told)) = (Mode::Flips.manager(), channel(), channel());
    let stream = manager.stream().unwrap();
    let buffer = match adopt {
        true => manager.adopt(vec![4u64; WORDS]).unwrap(),
        false => manager.alloc_from_slice(&[4u64; WORDS]).unwrap(),
    };
    launch(&stream, &buffer.lease(.., &stream).unwrap(), move |words| {
        let kept: T = take.recv().unwrap();
        std::thread::sleep(Duration::from_millis(20));
        drop(kept);
        tell.send(words.iter().sum::<u64>()).unwrap();
    })
    .unwrap();
    buffer.evict(..).unwrap();
    drop(manager);
    assert!(give.send(keep(buffer)).is_ok());
    assert_eq!(told.recv_timeout(PATIENCE), Ok(4 * WORDS as u64));
}

fn a_kernel_drops_a_buffer_whose_eviction_waits_for_it() {
    drop_in_a_kernel(|buffer| buffer, true);
}

fn a_kernel_drops_the_manager_whose_eviction_waits_for_it() {
    drop_in_a_kernel(|buffer| buffer.manager().clone(), false);
}

/// Writes and checks twice the budget, which asks the policy for victims.
fn assert_pages_correctly(manager: &Manager) {
    let stream = manager.stream().unwrap();
    let words: Vec<u64> = (0..(2 * FRAMES * WORDS) as u64).collect();
    let mut buffer = manager.alloc_from_slice(&words).unwrap();
    for chunk in buffer.chunks_mut(1, &stream).unwrap() {
        launch(&stream, &mut chunk.unwrap(), |words| words.iter_mut().for_each(|word| *word += 1))
            .unwrap();
    }
    assert!(buffer.to_vec().unwrap().into_iter().eq(words.iter().map(|word| word + 1)));
}

fn a_policy_that_calls_its_manager_is_refused() {
    let (held, (tell, told)) = (Arc::new(Mutex::new(None::<ManagedBuffer<u64>>)), channel());
    let shared = held.clone();
    let manager = manager(
        SimOptions::default(),
        with_policy(move || {
            let (held, tell) = (shared.clone(), tell.clone());
            Newest::calling(move || {
                let buffer = held.lock().unwrap().take().unwrap();
                let manager = buffer.manager().clone();
                let errors = [buffer.read(..).err(), manager.budget(Device(0)).err()];
                drop(buffer);
                tell.send(errors.map(|error| error.map(|error| error.kind()))).unwrap();
                // This cannot return an error, so it panics, and the policy is replaced.
                manager.stats();
            })
        }),
    );
    *held.lock().unwrap() = Some(manager.adopt(vec![1; 10]).unwrap());
    let paging = std::thread::spawn(move || {
        assert_pages_correctly(&manager);
        manager.stats().policy_errors
    });
    assert_eq!(told.recv_timeout(PATIENCE), Ok([Some(ErrorKind::Conflict); 2]));
    assert_eq!(paging.join().unwrap(), 1);
}

fn a_panic_that_panics_when_dropped_loses_nothing() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            resume_unwind(Box::new(Bomb));
        }
    }
    let policy = || Newest::calling(|| resume_unwind(Box::new(Bomb)));
    let manager = manager(SimOptions::default(), with_policy(policy));
    let paged = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        assert_pages_correctly(&manager);
    }));
    assert!(paged.map_err(std::mem::forget).is_ok(), "the panic unwound through the engine");
    assert_eq!(manager.stats().policy_errors, 1);
}

fn a_policy_that_drops_guards_leaks_only_their_buffers() {
    let held = Arc::new(Mutex::new(None::<Box<dyn Send>>));
    let shared = held.clone();
    let policy = move || {
        let held = shared.clone();
        Newest::calling(move || drop(held.lock().unwrap().take()))
    };
    let manager = manager(SimOptions::default(), with_policy(policy));
    let buffer = || manager.alloc::<u64>(WORDS).unwrap().into_shared();
    let lease = manager.lease(buffer().request(..), &manager.stream().unwrap()).unwrap();
    let view = buffer().read(..).unwrap();
    *held.lock().unwrap() = Some(Box::new((lease, view)));
    assert_pages_correctly(&manager);
    assert!(held.lock().unwrap().is_none());
}

fn freeing_leaves_a_kernels_panic_to_be_reported() {
    let manager = Mode::Flips.manager();
    let (buffer, stream) = (manager.alloc_always_mapped::<u8>(1, Device(0)), manager.stream());
    launch(&stream.unwrap(), (), |()| resume_unwind(Box::new(()))).unwrap();
    drop(buffer.unwrap());
    assert_eq!(manager.synchronize().unwrap_err().kind(), ErrorKind::Kernel);
}

fn a_fault_does_not_wait_to_end_a_lease() {
    let manager = manager(SimOptions::default(), Config { synchronous: true, ..config() });
    let (buffer, stream) = (manager.alloc(WORDS).unwrap().into_shared(), manager.stream().unwrap());
    let other = manager.alloc_from_slice(&[7; WORDS]).unwrap();
    let (raw, lease) = (Raw::of(&other), manager.lease(buffer.request(..), &stream).unwrap());
    launch(&stream, (), move |()| {
        // A synchronous release waits for its stream, so this one is left to the next call.
        assert_eq!(lease.release().unwrap_err().kind(), ErrorKind::Conflict);
        assert_eq!(raw.get(0), 7);
    })
    .unwrap();
    buffer.write(..).unwrap().fill(1u64);
}

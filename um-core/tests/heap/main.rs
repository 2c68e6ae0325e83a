//! Every `unsafe` path of the buffers, on a back end that Miri can run:
//! `cargo +nightly miri test -p um-core --test heap`.

mod backend;

use backend::{Heap, PAGE};
use um_core::{Config, ErrorKind, LeaseMut, Manager, Pitched, Stream};

const WORDS: usize = PAGE as usize / 4;

fn manager() -> (Manager, Stream) {
    let manager = Manager::new(Box::<Heap>::default(), Config::default()).unwrap();
    let stream = manager.stream().unwrap();
    (manager, stream)
}

fn add(mut lease: LeaseMut<'_, u32>, amount: u32) {
    // SAFETY: the lease is open, and this thread is its stream.
    let words = unsafe { std::slice::from_raw_parts_mut(lease.as_mut_ptr(), lease.len()) };
    words.iter_mut().for_each(|word| *word += amount);
}

fn counting(from: usize, len: usize) -> Vec<u32> {
    (from as u32..).take(len).collect()
}

#[test]
fn a_sweep_past_the_budget_keeps_every_word() {
    let (manager, stream) = manager();
    let mut buffer = manager.alloc_from_slice(&counting(0, 12 * WORDS)).unwrap();
    for _ in 0..2 {
        buffer.chunks_mut(3, &stream).unwrap().for_each(|lease| add(lease.unwrap(), 1));
    }
    assert!(manager.stats().evictions > 0);
    assert_eq!(buffer.to_vec().unwrap(), counting(2, 12 * WORDS));
}

#[test]
fn a_view_stays_valid_while_the_rest_of_its_page_moves() {
    let (manager, stream) = manager();
    let mut buffer = manager.alloc::<u32>(WORDS).unwrap();
    let (mut front, mut back) = buffer.split_at_mut(5).unwrap();
    let mut view = front.write(..).unwrap();
    let words: &mut [u32] = &mut view;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            add(back.lease_mut(.., &stream).unwrap(), 7);
            back.evict(..).unwrap();
        });
        words.fill(3);
    });
    drop(view);
    assert_eq!(buffer.read(3..7).unwrap()[..], [3, 3, 7, 7]);
}

#[test]
fn adopted_memory_comes_back_with_the_kernels_writes() {
    let (manager, stream) = manager();
    let words = counting(0, 2 * WORDS + 1);
    let home = words.as_ptr();
    let mut buffer = manager.adopt(words).unwrap();
    add(buffer.lease_mut(.., &stream).unwrap(), 4);
    let words = buffer.into_vec().unwrap();
    assert_eq!((words.as_ptr(), &words), (home, &counting(4, 2 * WORDS + 1)));
}

#[test]
fn growth_casts_and_copies_keep_the_items() {
    let (manager, stream) = manager();
    let mut buffer = manager.alloc_from_iter(0..10u32).unwrap();
    buffer.extend(10..3 * WORDS as u32).unwrap();
    buffer.truncate(12).unwrap();
    buffer.resize(14, 0).unwrap();
    let mut corner = manager.alloc::<u32>(4).unwrap();
    let shape = Pitched { width: 2, rows: 2, from_pitch: 6, to_pitch: 2 };
    corner.copy_2d(&buffer.slice(5..).unwrap(), shape, &stream).unwrap();
    assert_eq!(corner.to_vec().unwrap(), [5, 6, 11, 0]);
    assert_eq!(corner.cast::<[u32; 2]>().unwrap().read(1..).unwrap()[0], [11, 0]);
}

#[test]
fn a_guard_outlives_its_buffer_and_manager_and_excludes_others() {
    let (manager, stream) = manager();
    let shared = manager.alloc_from_slice(&[1u32, 2, 3]).unwrap().into_shared();
    let mut view = shared.write(1..).unwrap();
    assert_eq!(shared.read(..2).unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(shared.lease(2.., &stream).unwrap_err().kind(), ErrorKind::Conflict);
    drop((shared, manager, stream));
    view[0] += 5;
    assert_eq!(view[..], [7, 3]);
}

//! Recordings outlive children and exits, and a forked child never waits for its parent's threads.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use um::{Device, Manager};
use um_core::record::Reader;

use super::*;

fn lease(manager: &Manager, times: usize) {
    let (buffer, stream) = (manager.alloc::<u8>(1).unwrap(), manager.stream().unwrap());
    (0..times).for_each(|_| drop(buffer.lease(.., &stream).unwrap()));
}

/// How many leases a recording has. It must be whole.
fn leases_in(path: &Path) -> usize {
    let mut reader =
        Reader::new(std::io::BufReader::new(std::fs::File::open(path).unwrap())).unwrap();
    let records = reader.by_ref().map(Result::unwrap);
    let leases = records
        .filter(|record| matches!(record.input, um_core::engine::Input::Open { .. }))
        .count();
    assert!(!reader.was_cut(), "{} is cut short", path.display());
    leases
}

#[test]
fn each_process_leaves_a_whole_recording_of_its_own() {
    match std::env::var(CHILD).as_deref() {
        Ok("parent") => {
            lease(um::global().unwrap(), 1000);
            pass(&mut again("child"));
            return lease(um::global().unwrap(), 1000);
        }
        Ok("finished parent") => {
            lease(&Builder::new().build().unwrap(), 2000);
            return pass(&mut again("child"));
        }
        Ok("named by both") => {
            let path = std::env::var_os("UM_RECORD").unwrap();
            let manager = Builder::new().record(path).build().unwrap();
            lease(&manager, 2000);
            return pass(&mut again("child"));
        }
        Ok(_) => {
            return [3, 5]
                .into_iter()
                .for_each(|times| lease(&Builder::new().build().unwrap(), times));
        }
        Err(_) => {}
    }
    for case in ["parent", "finished parent", "named by both"] {
        let folder = tempfile::tempdir().unwrap();
        pass(again(case).env("UM_BACKEND", "sim").env("UM_RECORD", folder.path().join("run")));
        let mut files: Vec<_> =
            folder.path().read_dir().unwrap().map(|file| file.unwrap().path()).collect();
        files.sort();
        assert_eq!(
            files.iter().map(|file| leases_in(file)).collect::<Vec<_>>(),
            [2000, 3, 5],
            "{files:?}"
        );
    }
}

#[test]
fn no_call_of_a_forked_child_waits_for_a_lock_of_its_parent() {
    let Ok(backend) = std::env::var(CHILD) else {
        return ["sim", "cuda"]
            .into_iter()
            .for_each(|name| in_child(&um_standin::library_dir(), "", name));
    };
    let builder = Builder::new().backend(backend.parse().unwrap()).page_size(64 << 10);
    let manager = builder.budget(1 << 20).build().unwrap();
    let (buffer, stream) = (manager.alloc::<u8>(8 << 20).unwrap(), manager.stream().unwrap());
    let refused_everywhere = || {
        let lost = |result: um::Result<()>| {
            result.is_err_and(|error| error.kind() == ErrorKind::DeviceLost)
        };
        let _ = (manager.stats(), manager.waits(), manager.events(1), buffer.stats());
        lost(manager.budget(Device(0)).map(drop))
            && lost(manager.finish_recording())
            && lost(buffer.residency(Device(0)).map(drop))
            && lost(buffer.lease(.., &stream).map(drop))
            && lost(buffer.read(..).map(drop))
    };
    let done = AtomicBool::new(false);
    let statuses = std::thread::scope(|threads| {
        threads.spawn(|| {
            while !done.load(Relaxed) {
                buffer.chunks(1, &stream).unwrap().for_each(drop);
            }
        });
        let statuses = [(); 20].map(|()| {
            let mut status = 0;
            // SAFETY: the child makes the calls under test, and ends without unwinding.
            unsafe {
                let child = libc::fork();
                if child == 0 {
                    libc::alarm(20);
                    libc::_exit((!refused_everywhere()).into());
                }
                libc::waitpid(child, &mut status, 0);
            }
            status
        });
        done.store(true, Relaxed);
        statuses
    });
    assert_eq!(statuses, [0; 20]);
}

//! Recordings outlive children and exits, and a forked child never waits for its parent's threads.

use std::io::Read;
use std::process::Stdio;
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

fn recording_to(path: &Path) -> um::Result<Manager> {
    Builder::new().backend(Backend::Sim).record(path).build()
}

#[test]
fn a_second_manager_gets_the_name_of_a_live_recording_which_stays_whole() {
    let folder = tempfile::tempdir().unwrap();
    let [path, link] = ["run", "link"].map(|name| folder.path().join(name));
    std::os::unix::fs::symlink(&path, &link).unwrap();
    let managers = [&path, &link, &path].map(|name| recording_to(name).unwrap());
    managers.into_iter().zip([2000, 3, 5]).for_each(|(manager, count)| lease(&manager, count));
    let files = [1, 2, 0].map(|refusals| um::Claim::name(&path, "pid", refusals));
    assert_eq!(files.map(|file| leases_in(&file)), [2000, 3, 5]);
    lease(&recording_to(&link).unwrap(), 7);
    assert_eq!(leases_in(&path), 7);
}

#[test]
fn a_hard_link_to_a_live_recording_does_not_empty_it() {
    let folder = tempfile::tempdir().unwrap();
    let [path, link] = ["run", "link"].map(|name| folder.path().join(name));
    let first = recording_to(&path).unwrap();
    lease(&first, 2000);
    std::fs::hard_link(&path, &link).unwrap();
    lease(&recording_to(&link).unwrap(), 3);
    first.finish_recording().unwrap();
    assert_eq!([leases_in(&path), leases_in(&link)], [2000, 3]);
}

#[test]
fn a_path_that_we_used_before_may_be_another_process_s_by_now() {
    if let Some(path) = std::env::var_os(CHILD) {
        let manager = recording_to(path.as_ref()).unwrap();
        lease(&manager, 2000);
        eprintln!("recording");
        return drop(std::io::read_to_string(std::io::stdin()));
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    lease(&recording_to(&path).unwrap(), 3);
    let mut other = again(path.to_str().unwrap());
    other.arg("--nocapture").stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut other = other.spawn().unwrap();
    other.stderr.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    lease(&recording_to(&path).unwrap(), 5);
    let own = folder.path().join(format!("run.pid{}", std::process::id()));
    let before_its_end = own.exists().then(|| leases_in(&own));
    assert!(other.wait().unwrap().success());
    assert_eq!((leases_in(&path), before_its_end), (2000, Some(5)));
}

#[test]
fn a_forked_child_does_not_keep_an_ended_recording_claimed() {
    if std::env::var(CHILD).is_err() {
        return pass(&mut again("forking"));
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let first = recording_to(file.path()).unwrap();
    // SAFETY: the child only sleeps, and ends with this thread at the latest.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::sleep(60);
            libc::_exit(0);
        }
        child
    };
    assert!(child > 0);
    drop(first);
    lease(&recording_to(file.path()).unwrap(), 3);
    // SAFETY: the process is our child.
    unsafe { libc::kill(child, libc::SIGKILL) };
    assert_eq!(leases_in(file.path()), 3);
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

//! A few threads that run jobs in the order given. They start with the first jobs.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{Error, ErrorKind, Result};

/// Each does one request at a time, and a disk needs several to reach its rate.
const THREADS: usize = 4;

#[derive(Default)]
struct Jobs {
    waiting: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: Vec<JoinHandle<()>>,
    closing: bool,
}

pub(super) struct Workers {
    name: &'static str,
    shared: Arc<(Mutex<Jobs>, Condvar)>,
}

impl Workers {
    pub fn new(name: &'static str) -> Self {
        Self { name, shared: Arc::default() }
    }

    pub fn run(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let (jobs, added) = &*self.shared;
        let mut jobs = jobs.lock();
        if jobs.threads.len() < THREADS {
            let shared = self.shared.clone();
            match thread::Builder::new().name(self.name.into()).spawn(move || work(&shared)) {
                Ok(thread) => jobs.threads.push(thread),
                Err(cause) if jobs.threads.is_empty() => {
                    return Err(Error::with_source(
                        ErrorKind::Driver,
                        "cannot start a thread",
                        cause,
                    ));
                }
                Err(_) => {}
            }
        }
        jobs.waiting.push_back(Box::new(job));
        added.notify_one();
        Ok(())
    }

    /// Finishes the jobs, and ends the threads.
    pub fn close(&self) {
        let (jobs, added) = &*self.shared;
        let mut jobs = jobs.lock();
        jobs.closing = true;
        let threads = std::mem::take(&mut jobs.threads);
        drop(jobs);
        added.notify_all();
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

fn work((jobs, added): &(Mutex<Jobs>, Condvar)) {
    // A write past `ulimit -f` then fails, and does not end the process.
    // SAFETY: the set is a local, and only this thread's mask changes.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&mut signals);
        libc::sigaddset(&mut signals, libc::SIGXFSZ);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
    }
    let mut jobs = jobs.lock();
    loop {
        match jobs.waiting.pop_front() {
            Some(job) => MutexGuard::unlocked(&mut jobs, job),
            None if jobs.closing => return,
            None => added.wait(&mut jobs),
        }
    }
}

//! How a faulting thread hands its fault to a service thread and waits for the answer.
//!
//! The faulting side runs in a signal handler, so it uses atomics and futexes only. A request lives
//! on that handler's stack until it is answered, and every request that was posted is answered.
//! Mailboxes are reused and never freed, because a handler may hold one at any time.

use std::collections::VecDeque;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use um_core::Location;

use crate::sys;

/// What the handler knows about a fault.
#[derive(Clone, Copy)]
pub(crate) struct Touch {
    pub(crate) address: usize,
    pub(crate) by: Location,
    /// `None` where the CPU does not say.
    pub(crate) write: Option<bool>,
    pub(crate) thread: usize,
    /// The answer to this thread's last fault, if that was at the same address; otherwise 0.
    pub(crate) last_stamp: u64,
}

struct Request {
    touch: Touch,
    next: AtomicPtr<Request>,
    stamp: AtomicU64,
    state: AtomicU32,
}

const WAITING: u32 = 0;
const ASLEEP: u32 = 1;
const SERVED: u32 = 2;
const REFUSED: u32 = 3;

/// Waking a thread on another core costs as much as serving a small page. So each side first spins
/// for a while, unless the other side was last seen on the same core and needs it.
const SPIN_FOR_ANSWER: Duration = Duration::from_micros(80);
const SPIN_FOR_REQUEST: Duration = Duration::from_micros(25);

/// The head of a mailbox that takes no more requests. No request has this address.
const CLOSED: *mut Request = ptr::dangling_mut();

#[derive(Default)]
pub(crate) struct Mailbox {
    /// The newest request.
    head: AtomicPtr<Request>,
    /// 1 while the service thread may be asleep.
    asleep: AtomicU32,
    stopping: AtomicBool,
    /// How many threads have been answered and have not woken yet.
    waking: AtomicU32,
    asker_core: AtomicI32,
    service_core: AtomicI32,
    /// Whether the back end uses protection keys.
    pub(crate) keyed: AtomicBool,
}

static SPARE: Mutex<Vec<&'static Mailbox>> = Mutex::new(Vec::new());

impl Mailbox {
    pub(crate) fn open(keyed: bool) -> &'static Self {
        // Never waits: in a forked child, the lock's holder may not exist.
        let spare = SPARE.try_lock().and_then(|mut spare| spare.pop());
        let mailbox = spare.unwrap_or_else(|| Box::leak(Box::default()));
        mailbox.keyed.store(keyed, SeqCst);
        mailbox.stopping.store(false, SeqCst);
        mailbox.head.store(ptr::null_mut(), SeqCst);
        mailbox
    }

    /// Offers it to the next back end. Its service thread and regions are gone.
    pub(crate) fn recycle(&'static self) {
        if let Some(mut spare) = SPARE.try_lock() {
            spare.push(self);
        }
    }

    /// Posts a fault and waits. Returns the stamp of the page's mapping, or `None` if refused.
    pub(crate) fn ask(&self, touch: Touch) -> Option<u64> {
        let request =
            Request { touch, next: AtomicPtr::default(), stamp: 0.into(), state: WAITING.into() };
        let link = |head| {
            request.next.store(head, SeqCst);
            (head != CLOSED).then_some(ptr::from_ref(&request).cast_mut())
        };
        self.head.fetch_update(SeqCst, SeqCst, link).ok()?;
        self.ring();
        let answered = || request.state.load(SeqCst) != WAITING;
        spin(&self.asker_core, &self.service_core, SPIN_FOR_ANSWER, answered);
        let _ = request.state.compare_exchange(WAITING, ASLEEP, SeqCst, SeqCst);
        while request.state.load(SeqCst) == ASLEEP {
            sys::futex_wait(&request.state, ASLEEP, None);
        }
        self.waking.fetch_sub(1, SeqCst);
        (request.state.load(SeqCst) == SERVED).then(|| request.stamp.load(SeqCst))
    }

    fn ring(&self) {
        if self.asleep.swap(0, SeqCst) == 1 {
            sys::futex_wake(&self.asleep);
        }
    }

    /// Asks the service thread to end.
    pub(crate) fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.ring();
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(SeqCst)
    }

    pub(crate) fn is_anyone_waking(&self) -> bool {
        self.waking.load(SeqCst) != 0
    }

    pub(crate) fn has_news(&self) -> bool {
        !self.head.load(SeqCst).is_null() || self.is_stopping()
    }

    /// Sleeps until there may be news. For the service thread.
    pub(crate) fn sleep(&self, limit: Option<Duration>) {
        let news = || self.has_news();
        spin(&self.service_core, &self.asker_core, SPIN_FOR_REQUEST, news);
        self.asleep.store(1, SeqCst);
        if !news() {
            sys::futex_wait(&self.asleep, 1, limit);
            self.service_core.store(sys::core(), SeqCst);
        }
        self.asleep.store(0, SeqCst);
    }

    /// Appends the new requests to `queue`, oldest first. For the service thread.
    pub(crate) fn collect(&'static self, queue: &mut VecDeque<Ticket>) {
        self.take(ptr::null_mut(), queue);
    }

    /// Refuses the requests that are left, and all later ones.
    pub(crate) fn close(&'static self) {
        self.take(CLOSED, &mut VecDeque::new());
    }

    fn take(&'static self, head: *mut Request, queue: &mut VecDeque<Ticket>) {
        let place = queue.len();
        let mut next = self.head.swap(head, SeqCst);
        while let Some(request) = NonNull::new(next).filter(|_| next != CLOSED) {
            let ticket = Ticket { request, mailbox: self, answer: REFUSED };
            next = ticket.request().next.load(SeqCst);
            queue.insert(place, ticket);
        }
    }
}

fn spin(own_core: &AtomicI32, other_core: &AtomicI32, limit: Duration, done: impl Fn() -> bool) {
    let (core, start) = (sys::core(), Instant::now());
    own_core.store(core, SeqCst);
    while !done() && other_core.load(SeqCst) != core && start.elapsed() < limit {
        std::hint::spin_loop();
    }
}

/// The duty to answer a request. Dropping it refuses the request, so not even a panic hangs one.
pub(crate) struct Ticket {
    request: NonNull<Request>,
    mailbox: &'static Mailbox,
    answer: u32,
}

impl Ticket {
    fn request(&self) -> &Request {
        // SAFETY: its thread stays in `ask` until this ticket, the only one for it, is dropped.
        unsafe { self.request.as_ref() }
    }

    pub(crate) fn touch(&self) -> Touch {
        self.request().touch
    }

    /// Lets the thread try its access again.
    pub(crate) fn resume(mut self, stamp: u64) {
        self.request().stamp.store(stamp, SeqCst);
        self.answer = SERVED;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.mailbox.waking.fetch_add(1, SeqCst);
        let state = &self.request().state;
        let word = ptr::from_ref(state);
        if state.swap(self.answer, SeqCst) == ASLEEP {
            sys::futex_wake(word);
        }
    }
}

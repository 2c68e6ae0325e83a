//! The service thread, which answers faults one at a time.
//!
//! The engine runs here and not in the handler, because users' policies may allocate and panic.
//! One instruction can need four pages at once, and under a fair queue threads would take each
//! other's pages for ever. So the thread last served keeps its turn for a few faults.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use um_core::backend::{Fault, FaultHandler};
use um_core::{Error, ErrorKind, Location, Result};

use crate::SimOptions;
use crate::backend::Machine;
use crate::mailbox::{Ticket, Touch};
use crate::signal::{ROLE, Role};
use crate::stream::describe;
use crate::sys::{self, Protection};

/// Enough for a read fault and a write fault on each of four pages.
const FAULTS_A_TURN: u32 = 8;
/// A turn ends when its thread has run for this long without a fault.
const IDLE: Duration = Duration::from_micros(100);
/// How long a turn waits for its thread to get a CPU at all.
const WAKING: Duration = Duration::from_millis(20);

pub(crate) struct Service {
    machine: Arc<Machine>,
    handler: Weak<dyn FaultHandler>,
    options: SimOptions,
    queue: VecDeque<Ticket>,
    turn: Turn,
    since_sample: u32,
    /// Whether the engine may have queued steps for a fault that nobody else will run.
    owes_steps: bool,
}

struct Turn {
    thread: usize,
    left: u32,
    answered: Instant,
    idle_since: Instant,
}

impl Service {
    pub(crate) fn run(machine: Arc<Machine>, handler: Weak<dyn FaultHandler>, options: SimOptions) {
        let mailbox = machine.layout.mailbox;
        ROLE.set(Role::Service(mailbox));
        let now = Instant::now();
        let turn = Turn { thread: 0, left: 0, answered: now, idle_since: now };
        let queue = VecDeque::new();
        let mut service =
            Self { machine, handler, options, queue, turn, since_sample: 0, owes_steps: false };
        while let Some(ticket) = service.next() {
            service.answer(ticket);
            service.work_ahead();
        }
        mailbox.close();
    }

    fn next(&mut self) -> Option<Ticket> {
        let mailbox = self.machine.layout.mailbox;
        while !mailbox.is_stopping() {
            mailbox.collect(&mut self.queue);
            let turn = &mut self.turn;
            let holder = self.queue.iter().position(|ticket| ticket.touch().thread == turn.thread);
            if let Some(place) = holder.filter(|_| turn.left > 0) {
                turn.left -= 1;
                return self.queue.remove(place);
            }
            if self.queue.is_empty() {
                mailbox.sleep(None);
                continue;
            }
            let now = Instant::now();
            if mailbox.is_anyone_waking() && now < turn.answered + WAKING {
                turn.idle_since = now;
            }
            if holder.is_none() && now < turn.idle_since + IDLE {
                mailbox.sleep(Some(turn.idle_since + IDLE - now));
                continue;
            }
            let ticket = self.queue.pop_front()?;
            (turn.thread, turn.left) = (ticket.touch().thread, FAULTS_A_TURN - 1);
            return Some(ticket);
        }
        None
    }

    fn answer(&mut self, ticket: Ticket) {
        let touch = ticket.touch();
        match self.serve(touch) {
            Ok(stamp) => ticket.resume(stamp),
            Err(error) => {
                let Touch { by, address, .. } = touch;
                sys::report(&format!("um: cannot serve a {by} access to {address:#x}: {error}\n"));
            }
        }
        self.turn.answered = Instant::now();
        self.turn.idle_since = self.turn.answered;
    }

    /// Prefetches until the next fault. A third thread for that would take a core from the other two.
    fn work_ahead(&mut self) {
        let is_idle = || self.queue.is_empty() && !self.machine.layout.mailbox.has_news();
        if let Some(handler) = self.handler.upgrade().filter(|_| self.owes_steps) {
            self.machine.progress.serving(|| handler.work_ahead(&is_idle));
            self.owes_steps = !is_idle();
        }
    }

    /// Opens the page. Returns the stamp of a mapping that admits the thread, or 0.
    fn serve(&mut self, touch: Touch) -> Result<u64> {
        let machine = self.machine.clone();
        let (address, window, page) = machine.locate(touch.address)?;
        let by = window.map_or(touch.by, Location::Device);
        let mut access = machine.access.lock();
        let grant = access.grant_at(page).filter(|grant| grant.admits(by));
        // The thread has now failed twice under one mapping.
        let repeated = access.open_stamp(page) == Some(touch.last_stamp);
        let write = touch.write.filter(|_| self.options.decode_faults).unwrap_or(repeated);
        let grant = grant.filter(|grant| grant.protection >= Protection::open(write));
        match grant {
            Some(_) if repeated => {
                return Err(Error::invalid("managed memory cannot be run as code"));
            }
            Some(grant) if !grant.withheld => {
                if access.open_stamp(page).is_none() {
                    access.grant(&[(page, grant)])?;
                }
            }
            _ => {
                // A sampled hit does not count, or sampling would feed itself.
                if grant.is_none() && self.sample_is_due() {
                    access.withhold_unified()?;
                }
                drop(access);
                self.owes_steps = true;
                let outcome =
                    self.run_engine(Fault { address, by, write, window: window.is_some() });
                access = machine.access.lock();
                // A file's read error shows after the page has opened. The access must still fail.
                outcome.inspect_err(|_| drop(access.withhold(page)))?;
            }
        }
        let admitted = access.grant_at(page).is_some_and(|grant| grant.admits(by));
        Ok(access.open_stamp(page).filter(|_| admitted).unwrap_or(0))
    }

    fn sample_is_due(&mut self) -> bool {
        let Some(count) = (self.since_sample + 1).checked_rem(self.options.sample_hits) else {
            return false;
        };
        self.since_sample = count;
        count == 0
    }

    fn run_engine(&self, fault: Fault) -> Result<()> {
        let run = || match self.handler.upgrade() {
            Some(handler) => handler.fault(fault),
            None => Err(Error::invalid("its manager has been dropped")),
        };
        self.machine.progress.serving(|| catch_unwind(AssertUnwindSafe(run))).unwrap_or_else(
            |panic| Err(Error::new(ErrorKind::Policy, format!("a panic: {}", describe(panic)))),
        )
    }
}

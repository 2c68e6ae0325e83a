//! Deferred work. Nothing runs until something waits, and then only what that wait depends on.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use parking_lot::{Condvar, MutexGuard};

use super::copy::Transfer;
use super::kernel::Launch;
use super::{Driver, Outcome, State};
use crate::Code;

static PROGRESS: Condvar = Condvar::new();
thread_local!(static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) });

pub(super) fn in_host_function() -> bool {
    IN_HOST_FUNCTION.get()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Legacy,
    PerThread(libc::pthread_t),
    Created { blocking: bool, destroyed: bool },
}

pub(crate) struct Stream {
    pub queue: VecDeque<Op>,
    pub(super) context: u64,
    pub(super) role: Role,
    /// The earliest logical time at which a real device could have reached the head of the queue.
    reached: u64,
    polls: u32,
}

impl Stream {
    pub(super) fn new(context: u64, role: Role) -> Self {
        Self { queue: VecDeque::new(), context, role, reached: 0, polls: 0 }
    }

    pub(super) fn is_owned(&self) -> bool {
        matches!(self.role, Role::Created { destroyed: false, .. })
    }

    pub(super) fn has_kernels(&self) -> bool {
        self.queue.iter().any(|op| op.is_kernel)
    }
}

/// The end of a stream's work that was queued up to a logical time.
#[derive(Clone, Copy)]
pub(super) struct Point {
    pub stream: u64,
    pub time: u64,
}

pub(crate) struct Op {
    time: u64,
    after: Vec<Point>,
    touches: Vec<Range<u64>>,
    is_kernel: bool,
    /// `None` while some thread runs it.
    work: Option<Work>,
}

pub(super) enum Work {
    Nothing,
    Stamp { event: u64 },
    Transfer(Transfer),
    Free(u64),
    Attach { address: u64, scope: super::managed::Scope },
    Kernel(Launch),
    HostFunction { function: extern "C" fn(u64), data: u64 },
}

impl State {
    pub(super) fn enqueue(&mut self, stream: u64, work: Work, touches: Vec<Range<u64>>) -> Point {
        self.enqueue_after(stream, work, touches, None)
    }

    pub(super) fn enqueue_after(
        &mut self,
        stream: u64,
        work: Work,
        touches: Vec<Range<u64>>,
        after: Option<Point>,
    ) -> Point {
        let time = self.tick();
        let after = self.implicit_waits(stream).into_iter().chain(after).collect();
        let is_kernel = matches!(work, Work::Kernel(_));
        let op = Op { time, after, touches, is_kernel, work: Some(work) };
        self.streams.get_mut(&stream).expect("a resolved stream").queue.push_back(op);
        if is_kernel {
            self.guard_managed();
        }
        Point { stream, time }
    }

    /// The legacy stream and the blocking streams of its context wait for each other.
    fn implicit_waits(&self, stream: u64) -> Vec<Point> {
        let this = &self.streams[&stream];
        let blocks =
            |stream: &Stream| !matches!(stream.role, Role::Created { blocking: false, .. });
        let joined = |other: &Stream| {
            other.context == this.context
                && blocks(other)
                && (other.role == Role::Legacy) != (this.role == Role::Legacy)
        };
        if !blocks(this) {
            return Vec::new();
        }
        let others = self.streams.iter().filter(|(_, other)| joined(other));
        others.map(|(&stream, _)| Point { stream, time: self.clock }).collect()
    }

    /// What synchronising with a stream waits for.
    pub(super) fn ends(&self, stream: u64) -> Vec<Point> {
        let legacy = self.streams[&stream].role == Role::Legacy;
        let mut ends = if legacy { self.implicit_waits(stream) } else { Vec::new() };
        ends.push(Point { stream, time: self.clock });
        ends
    }

    pub(super) fn has_passed(&self, point: Point) -> bool {
        let head = self.streams.get(&point.stream).and_then(|stream| stream.queue.front());
        head.is_none_or(|op| op.time > point.time)
    }

    /// Refuses to take away memory that a queued copy, memset or prefetch uses. What a kernel uses
    /// shows only when it runs.
    pub(super) fn require_unused(&mut self, call: &str, range: Range<u64>) -> Outcome {
        let ops = self.streams.values().flat_map(|stream| &stream.queue);
        let mut touched = ops.flat_map(|op| &op.touches);
        let busy = touched.any(|other| other.start < range.end && range.start < other.end);
        self.require(!busy, format_args!("{call} of {range:#x?}, which queued work uses"))
    }

    /// Records an access that kills a real context.
    pub(super) fn crash(&mut self, context: u64, code: Code, why: String) {
        self.violation(why);
        if let Some(context) = self.contexts.get_mut(&context) {
            context.lost.get_or_insert(code);
        }
    }

    pub(super) fn health(&self, context: u64) -> Outcome {
        self.contexts.get(&context).ok_or(Code::CONTEXT_IS_DESTROYED)?.health()
    }
}

/// Runs what `point` depends on.
pub(super) fn finish(d: &mut Driver, point: Point) {
    advance(d, point, true);
}

/// Runs the work of one context, or of all.
pub(crate) fn finish_all(d: &mut Driver, context: Option<u64>) {
    let streams = d.streams.iter().filter(|(_, s)| context.is_none_or(|c| c == s.context));
    let ends: Vec<_> = streams.map(|(&stream, _)| Point { stream, time: d.clock }).collect();
    ends.into_iter().for_each(|end| finish(d, end));
}

/// Answers a query. Every few fruitless queries of a stream let the work run, so polling ends.
pub(super) fn poll(d: &mut Driver, point: Point) -> Outcome {
    if !d.has_passed(point) {
        let patience = d.config.polls;
        let polls = &mut d.streams.get_mut(&point.stream).expect("it has work").polls;
        *polls += 1;
        if *polls >= patience {
            *polls = 0;
            advance(d, point, false);
        }
    }
    d.has_passed(point).then_some(()).ok_or(Code::NOT_READY)
}

pub(super) fn wait_until_idle(d: &mut Driver) {
    while d.streams.values().filter_map(|stream| stream.queue.front()).any(|op| op.work.is_none()) {
        PROGRESS.wait(d);
    }
}

fn advance(d: &mut Driver, target: Point, may_block: bool) {
    let mut wanted = vec![target];
    while let Some(&point) = wanted.last() {
        if d.has_passed(point) {
            wanted.pop();
            continue;
        }
        let head = &d.streams[&point.stream].queue[0];
        if let Some(earlier) = head.after.iter().find(|earlier| !d.has_passed(**earlier)) {
            wanted.push(*earlier);
            continue;
        }
        match head.work {
            None if may_block => PROGRESS.wait(d),
            None => return,
            // The caller's code may block, and a query must not.
            Some(Work::Kernel(_) | Work::HostFunction { .. }) if !may_block => {
                std::thread::spawn(move || finish(&mut super::lock(), target));
                return;
            }
            Some(_) => run_head(d, point.stream),
        }
    }
}

fn run_head(d: &mut Driver, id: u64) {
    let stream = &d.streams[&id];
    let (context, head) = (stream.context, &stream.queue[0]);
    // A stream that is gone may have ended at any time up to now.
    let waited = head.after.iter().map(|p| d.streams.get(&p.stream).map_or(d.clock, |s| s.reached));
    let (time, mut reached) = (head.time, waited.fold(stream.reached.max(head.time), u64::max));
    let work = d.streams.get_mut(&id).and_then(|stream| stream.queue[0].work.take());

    match work.filter(|_| d.health(context).is_ok()).unwrap_or(Work::Nothing) {
        Work::Nothing => {}
        Work::Stamp { event } => d.stamp(event, time, Instant::now()),
        Work::Transfer(transfer) => {
            if let Err(why) = transfer.run(d) {
                d.crash(context, Code::ILLEGAL_ADDRESS, why);
            }
        }
        Work::Free(address) => d.memory.remove(address),
        Work::Attach { address, scope } => d.attach(address, scope),
        Work::Kernel(launch) => {
            if let Err((code, why)) = MutexGuard::unlocked(d, || launch.run(reached)) {
                d.crash(context, code, why);
            }
        }
        Work::HostFunction { function, data } => {
            MutexGuard::unlocked(d, || {
                IN_HOST_FUNCTION.set(true);
                function(data);
                IN_HOST_FUNCTION.set(false);
            });
            reached = d.tick();
        }
    }

    let stream = d.streams.get_mut(&id).expect("a stream with work stays");
    let was_kernel = stream.queue.pop_front().is_some_and(|op| op.is_kernel);
    stream.reached = reached;
    d.forget_if_done(id);
    if was_kernel {
        d.guard_managed();
    }
    PROGRESS.notify_all();
}

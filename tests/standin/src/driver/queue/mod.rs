//! Deferred work. Nothing runs until something waits, and then only what that wait depends on. With
//! a seed, work that is ready also runs at random between calls.

mod schedule;

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, MutexGuard};

pub(super) use self::schedule::wander;
use super::copy::Transfer;
use super::kernel::Launch;
use super::order::{Actor, Clock, News, Stamp};
use super::space::Agent;
use super::{Driver, Outcome, State};
use crate::Code;

static PROGRESS: Condvar = Condvar::new();
thread_local!(static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) });
thread_local!(static WAITED_FOR: Cell<News> = const { Cell::new(News::Nothing) });

pub(super) fn in_host_function() -> bool {
    IN_HOST_FUNCTION.get()
}

/// What this thread has waited for since it last asked.
pub(super) fn take_waits() -> News {
    WAITED_FOR.take()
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
    slot: usize,
    /// That of its last work.
    clock: Clock,
    /// The earliest logical time at which a real device could have reached the head of the queue.
    reached: u64,
    polls: u32,
}

impl Stream {
    pub(super) fn is_owned(&self) -> bool {
        matches!(self.role, Role::Created { destroyed: false, .. })
    }

    pub(super) fn has_kernels(&self) -> bool {
        self.queue.iter().any(|op| op.is_kernel)
    }

    /// The legacy stream and the blocking streams of its context wait for each other.
    pub(super) fn is_tied_to(&self, other: &Self) -> bool {
        let blocks = |stream: &Self| !matches!(stream.role, Role::Created { blocking: false, .. });
        self.context == other.context
            && blocks(self)
            && blocks(other)
            && (self.role == Role::Legacy) != (other.role == Role::Legacy)
    }
}

/// The end of a stream's work that was queued up to a logical time.
#[derive(Clone, Copy)]
pub(super) struct Point {
    stream: u64,
    pub time: u64,
}

/// Something to wait for.
#[derive(Clone, Default)]
pub(super) struct End {
    pub points: Vec<Point>,
    clock: Clock,
}

impl End {
    fn join(&mut self, other: &Self) {
        self.points.extend(&other.points);
        self.clock.join(&other.clock);
    }
}

pub(crate) struct Op {
    actor: Actor,
    after: Vec<Point>,
    touches: Vec<Range<u64>>,
    is_kernel: bool,
    /// `None` while some thread runs it.
    work: Option<Work>,
}

/// `CUDA_HOST_NODE_PARAMS`
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct HostCall {
    pub function: u64,
    pub data: u64,
}

pub(super) enum Work {
    Nothing,
    Stamp { event: u64 },
    Transfer(Transfer),
    Free(u64),
    Attach { address: u64, scope: super::managed::Scope },
    Migrate { range: Range<u64>, to: Option<i32> },
    AwaitValue { address: u64, value: u32 },
    Kernel(Launch),
    HostFunction(HostCall),
}

impl State {
    pub(super) fn add_stream(&mut self, context: u64, role: Role) -> u64 {
        let (handle, slot) = (self.new_handle(), self.order.take_slot());
        let (queue, clock) = Default::default();
        let stream = Stream { queue, context, role, slot, clock, reached: 0, polls: 0 };
        self.streams.insert(handle, stream);
        handle
    }

    pub(super) fn forget_if_done(&mut self, id: u64) {
        let stream = &self.streams[&id];
        if stream.queue.is_empty() && matches!(stream.role, Role::Created { destroyed: true, .. }) {
            self.destroyed.entry(stream.context).or_default().join(&stream.clock);
            self.order.return_slot(stream.slot);
            self.streams.remove(&id);
        }
    }

    pub(super) fn enqueue(&mut self, stream: u64, work: Work, touches: Vec<Range<u64>>) {
        self.enqueue_after(stream, work, touches, &End::default());
    }

    pub(super) fn enqueue_after(
        &mut self,
        id: u64,
        work: Work,
        touches: Vec<Range<u64>>,
        after: &End,
    ) {
        let mut waits = self.implicit_waits(id);
        waits.join(after);
        let (time, is_kernel) = (self.tick(), matches!(work, Work::Kernel(_)));
        let name = match &work {
            Work::Kernel(launch) => launch.name(),
            Work::Free(_) => "cuMemFreeAsync",
            _ => "a copy or memset",
        };
        let stream = self.streams.get_mut(&id).expect("a resolved stream");
        let stamp = Stamp { slot: stream.slot, time, name };
        stream.clock.join(&waits.clock);
        self.order.queue(&mut stream.clock, stamp, is_kernel);
        let (actor, after) = (Actor { stamp, clock: stream.clock.clone() }, waits.points);
        stream.queue.push_back(Op { actor, after, touches, is_kernel, work: Some(work) });
        if is_kernel {
            self.guard_managed();
        }
    }

    /// The work so far of the streams that `wanted` picks.
    pub(super) fn end_of(&self, wanted: impl Fn(u64, &Stream) -> bool) -> End {
        let mut end = End::default();
        for (&id, stream) in self.streams.iter().filter(|(id, stream)| wanted(**id, stream)) {
            end.points.push(Point { stream: id, time: self.clock });
            end.clock.join(&stream.clock);
        }
        end
    }

    fn implicit_waits(&self, id: u64) -> End {
        let this = &self.streams[&id];
        self.end_of(|_, other| this.is_tied_to(other))
    }

    /// What synchronising with a stream waits for.
    pub(super) fn end(&self, id: u64) -> End {
        let this = &self.streams[&id];
        self.end_of(|n, other| n == id || this.role == Role::Legacy && this.is_tied_to(other))
    }

    fn has_passed(&self, point: Point) -> bool {
        let head = self.streams.get(&point.stream).and_then(|stream| stream.queue.front());
        head.is_none_or(|op| op.actor.stamp.time > point.time)
    }

    /// Refuses to take away memory that queued work uses, or that was used by work which the host
    /// has not seen finish. What a kernel uses shows only when it runs.
    pub(super) fn require_unused(&mut self, call: &str, range: Range<u64>) -> Outcome {
        let ops = self.streams.values().flat_map(|stream| &stream.queue);
        let mut touched = ops.flat_map(|op| &op.touches);
        let busy = touched.any(|other| other.start < range.end && range.start < other.end);
        self.require(!busy, format_args!("{call} of {range:#x?}, which queued work uses"))?;
        self.report_use(call, range, &self.order.host.clone());
        Ok(())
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

    pub(super) fn word_at(&self, address: u64, stream: u64) -> Option<u32> {
        let agent = Agent::Engine(self.stream_device(stream));
        let word = self.translate(address..address + 4, agent, false).ok()?.pop()?;
        // SAFETY: these four bytes are readable.
        Some(unsafe { (word.start as *const u32).read_volatile() })
    }

    /// Whether a stream's first work is a wait for a value that is not there yet.
    fn awaits_value(&self, id: u64) -> bool {
        let (stream, word) = (&self.streams[&id], |address| self.word_at(address, id));
        matches!(stream.queue[0].work, Some(Work::AwaitValue { address, value })
            if self.health(stream.context).is_ok() && word(address) != Some(value))
    }

    /// The streams whose first work could start now.
    fn ready_streams(&self) -> impl Iterator<Item = (u64, &Stream)> {
        let is_ready =
            |op: &Op| op.work.is_some() && op.after.iter().all(|point| self.has_passed(*point));
        let streams = self.streams.iter().map(|(id, stream)| (*id, stream));
        streams.filter(move |(id, stream)| {
            stream.queue.front().is_some_and(is_ready) && !self.awaits_value(*id)
        })
    }

    /// Puts what follows `work` after all that it may have waited for, by a way that we do not see.
    fn follow(&mut self, work: Stamp, awaited: &Clock) {
        for stream in self.streams.values_mut() {
            let queued = stream.queue.iter_mut().map(|op| &mut op.actor.clock);
            for clock in queued.chain([&mut stream.clock]).filter(|c| c.covers(work)) {
                clock.join(awaited);
            }
        }
    }
}

/// Runs what `end` depends on.
pub(super) fn finish(d: &mut Driver, end: &End) {
    // Running a host function would tell the host first.
    let news = d.order.news(&end.clock);
    WAITED_FOR.set(WAITED_FOR.get().max(news));
    end.points.iter().for_each(|point| advance(d, *point, true));
    d.order.learn(&end.clock);
}

/// Runs the work of one context, or of all.
pub(crate) fn finish_all(d: &mut Driver, context: Option<u64>) {
    let mut end = d.end_of(|_, stream| context.is_none_or(|c| c == stream.context));
    for (_, clock) in d.destroyed.iter().filter(|(of, _)| context.is_none_or(|c| c == **of)) {
        end.clock.join(clock);
    }
    finish(d, &end);
}

/// Answers a query. Every few fruitless queries of a stream let the work run, so polling ends.
pub(super) fn poll(d: &mut Driver, end: &End) -> Outcome {
    for &point in &end.points {
        if !d.has_passed(point) {
            let patience = d.config.polls;
            let polls = &mut d.streams.get_mut(&point.stream).expect("it has work").polls;
            *polls += 1;
            if *polls >= patience {
                *polls = 0;
                advance(d, point, false);
            }
        }
        d.has_passed(point).then_some(()).ok_or(Code::NOT_READY)?;
    }
    d.order.learn(&end.clock);
    Ok(())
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
            Some(_) if d.awaits_value(point.stream) => match may_block {
                true => bring_value(d, point.stream),
                false => {
                    return drop(std::thread::spawn(move || {
                        advance(&mut super::lock(), target, true)
                    }));
                }
            },
            None if may_block => PROGRESS.wait(d),
            None => return,
            // The caller's code may block, and a query must not.
            Some(Work::Kernel(_) | Work::HostFunction(_)) if !may_block => {
                std::thread::spawn(move || advance(&mut super::lock(), target, true));
                return;
            }
            Some(_) => run_head(d, point.stream),
        }
    }
}

/// Runs some other work, or waits for another thread to queue some or to write the value itself.
fn bring_value(d: &mut Driver, waiting: u64) {
    const PATIENCE: Duration = Duration::from_secs(20);
    let start = Instant::now();
    while d.streams.get(&waiting).is_some_and(|s| !s.queue.is_empty()) && d.awaits_value(waiting) {
        let ready = d.ready_streams().next().map(|(id, _)| id);
        match ready {
            Some(id) => return run_head(d, id),
            None if start.elapsed() < PATIENCE => {
                _ = PROGRESS.wait_for(d, Duration::from_millis(1))
            }
            None => {
                let context = d.streams[&waiting].context;
                d.crash(
                    context,
                    Code::LAUNCH_FAILED,
                    "a deadlock: an awaited value never comes".into(),
                );
            }
        }
    }
}

fn run_head(d: &mut Driver, id: u64) {
    let stream = &d.streams[&id];
    let (context, head) = (stream.context, &stream.queue[0]);
    let actor = head.actor.clone();
    // A stream that is gone may have ended at any time up to now.
    let waited = head.after.iter().map(|p| d.streams.get(&p.stream).map_or(d.clock, |s| s.reached));
    let mut reached = waited.fold(stream.reached.max(actor.stamp.time), u64::max);
    d.order.ran.join(&actor.clock);
    let work = d.streams.get_mut(&id).and_then(|stream| stream.queue[0].work.take());

    match work.filter(|_| d.health(context).is_ok()).unwrap_or(Work::Nothing) {
        Work::Nothing => {}
        Work::Stamp { event } => d.stamp(event, actor.stamp.time, Instant::now()),
        Work::Transfer(transfer) => {
            if let Err(why) = transfer.run(d, &actor) {
                d.crash(context, Code::ILLEGAL_ADDRESS, why);
            }
        }
        Work::Free(address) => {
            d.report_use("cuMemFreeAsync", address..address + 1, &actor.clock);
            d.memory.remove(address);
        }
        Work::Attach { address, scope } => d.attach(address, scope),
        Work::Migrate { range, to } => d.migrate(range, to),
        Work::AwaitValue { .. } => {
            let ran = d.order.ran.clone();
            d.follow(actor.stamp, &ran);
        }
        Work::Kernel(launch) => {
            if let Err((code, why)) = MutexGuard::unlocked(d, || launch.run(reached, actor)) {
                d.crash(context, code, why);
            }
        }
        Work::HostFunction(HostCall { function, data }) => {
            // SAFETY: the caller passed a `CUhostFn`, whose one pointer travels as this integer does.
            let function = unsafe { std::mem::transmute::<u64, extern "C" fn(u64)>(function) };
            // It may tell the host that it was reached.
            d.order.learn(&actor.clock);
            MutexGuard::unlocked(d, || {
                IN_HOST_FUNCTION.set(true);
                function(data);
                IN_HOST_FUNCTION.set(false);
            });
            let seen = d.order.host.clone();
            d.follow(actor.stamp, &seen);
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

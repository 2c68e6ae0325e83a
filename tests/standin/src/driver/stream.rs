//! The calls on streams and events.

use std::time::Instant;

use super::abi::Out;
use super::capture::Captured;
use super::graph::{self, Action};
use super::queue::{self, End, HostCall, Role, Work};
use super::{Driver, Outcome, State, context, table};
use crate::Code;

const LEGACY: u64 = 1;
const PER_THREAD: u64 = 2;

pub(super) struct Event {
    context: u64,
    timed: bool,
    recorded: Option<End>,
    captured: Option<Captured>,
    passed: Option<Instant>,
}

impl State {
    /// The stream that a handle means on this thread, if its context is healthy.
    pub(super) fn stream(&mut self, handle: u64) -> Outcome<u64> {
        let null = if table::in_per_thread_form() { PER_THREAD } else { LEGACY };
        let role = match if handle == 0 { null } else { handle } {
            LEGACY => Role::Legacy,
            // SAFETY: it has no precondition.
            PER_THREAD => Role::PerThread(unsafe { libc::pthread_self() }),
            _ => {
                let Some(stream) = self.streams.get(&handle).filter(|s| s.is_owned()) else {
                    return self.refuse(Code::INVALID_HANDLE, format!("{handle:#x} is no stream"));
                };
                return self.health(stream.context).map(|()| handle);
            }
        };
        let context = context::current();
        let known = self.streams.iter().find(|(_, s)| s.context == context && s.role == role);
        Ok(known.map(|(id, _)| *id).unwrap_or_else(|| self.add_stream(context, role)))
    }

    pub(super) fn stream_device(&self, stream: u64) -> usize {
        self.contexts[&self.streams[&stream].context].device
    }

    pub(super) fn end_streams_and_events(&mut self, context: u64) {
        self.events.retain(|_, event| event.context != context);
        let streams = self.streams.iter_mut().filter(|(_, stream)| stream.context == context);
        let end = |(id, stream): (&u64, &mut queue::Stream)| {
            stream.role = Role::Created { blocking: false, destroyed: true };
            *id
        };
        streams.map(end).collect::<Vec<_>>().into_iter().for_each(|id| self.forget_if_done(id));
    }

    fn event(&mut self, handle: u64) -> Outcome<&mut Event> {
        let Some(event) = self.events.get(&handle) else {
            return self.refuse(Code::INVALID_HANDLE, format!("{handle:#x} is no event"));
        };
        self.health(event.context)?;
        self.events.get_mut(&handle).ok_or(Code::INVALID_HANDLE)
    }

    /// An event's context and what it waits for, which the host may not ask of a captured one.
    fn awaited(&mut self, handle: u64) -> Outcome<(u64, End)> {
        let event = self.event(handle)?;
        match event.captured.clone() {
            Some(captured) => self.refuse_captured_event(&captured),
            None => Ok((event.context, event.recorded.clone().unwrap_or_default())),
        }
    }

    /// Notes when an event passed, unless it has been recorded again since.
    pub(super) fn stamp(&mut self, event: u64, recorded_at: u64, now: Instant) {
        let latest = |event: &&mut Event| {
            event.recorded.as_ref().is_some_and(|end| end.points[0].time == recorded_at)
        };
        if let Some(event) = self.events.get_mut(&event).filter(latest) {
            event.passed = Some(now);
        }
    }
}

pub(super) fn create(d: &mut Driver, out: Out<u64>, flags: u32) -> Outcome {
    d.require(flags <= 1, "cuStreamCreate with unknown flags")?;
    out.put(0)?;
    let role = Role::Created { blocking: flags == 0, destroyed: false };
    out.put(d.add_stream(context::current(), role))
}

pub(super) fn destroy(d: &mut Driver, handle: u64) -> Outcome {
    let id = d.stream(handle)?;
    match d.streams.get_mut(&id).map(|stream| &mut stream.role) {
        Some(Role::Created { destroyed, .. }) => *destroyed = true,
        _ => return d.refuse(Code::INVALID_HANDLE, "cuStreamDestroy of a default stream"),
    }
    d.forget_if_done(id);
    Ok(())
}

pub(super) fn id(d: &mut Driver, handle: u64, out: Out<u64>) -> Outcome {
    out.put(d.stream(handle)? / 16)
}

pub(super) fn get_context(d: &mut Driver, handle: u64, out: Out<u64>) -> Outcome {
    let id = d.stream(handle)?;
    out.put(d.streams[&id].context)
}

pub(super) fn get_device(d: &mut Driver, handle: u64, out: Out<i32>) -> Outcome {
    let id = d.stream(handle)?;
    out.put(d.stream_device(id) as i32)
}

pub(super) fn flags(d: &mut Driver, handle: u64, out: Out<u32>) -> Outcome {
    let id = d.stream(handle)?;
    out.put(matches!(d.streams[&id].role, Role::Created { blocking: false, .. }).into())
}

pub(super) fn synchronize(d: &mut Driver, handle: u64) -> Outcome {
    let id = d.stream(handle)?;
    drain(d, id)
}

pub(super) fn drain(d: &mut Driver, id: u64) -> Outcome {
    let context = d.streams[&id].context;
    d.require_no_capture(id, "a wait for the stream")?;
    let end = d.end(id);
    queue::finish(d, &end);
    d.health(context)
}

pub(super) fn query(d: &mut Driver, handle: u64) -> Outcome {
    let id = d.stream(handle)?;
    let context = d.streams[&id].context;
    d.require_no_capture(id, "cuStreamQuery")?;
    let end = d.end(id);
    let done = queue::poll(d, &end);
    d.health(context).and(done)
}

pub(super) fn wait_event(d: &mut Driver, handle: u64, event: u64, _flags: u32) -> Outcome {
    let (id, event) = (d.stream(handle)?, d.event(event)?);
    let recorded = event.recorded.clone();
    if let Some(captured) = event.captured.clone() {
        return d.join_capture(id, captured);
    }
    match (d.capturing(id)?, recorded) {
        (Some(graph), Some(_)) => return d.refuse_outside_event(graph),
        (Some(_), None) => {}
        (None, end) => d.enqueue_after(id, Work::Nothing, Vec::new(), &end.unwrap_or_default()),
    }
    Ok(())
}

pub(super) fn host_function(d: &mut Driver, handle: u64, function: u64, data: u64) -> Outcome {
    let id = d.stream(handle)?;
    d.require(function != 0, "cuLaunchHostFunc of a null function")?;
    graph::submit(d, id, Action::Host(HostCall { function, data }))
}

pub(super) fn wait_value(
    d: &mut Driver,
    handle: u64,
    address: u64,
    value: u32,
    flags: u32,
) -> Outcome {
    const EQUAL: u32 = 1;
    super::supported(flags == EQUAL)?;
    let id = d.stream(handle)?;
    d.require_no_capture(id, "cuStreamWaitValue32")?;
    let known = d.word_at(address, id).is_some() && address.is_multiple_of(4);
    d.require(known, "cuStreamWaitValue32 on memory that is not mapped")?;
    let word = address..address + 4;
    d.enqueue(id, Work::AwaitValue { address, value }, vec![word]);
    Ok(())
}

pub(super) fn create_event(d: &mut Driver, out: Out<u64>, flags: u32) -> Outcome {
    d.require(flags < 8, "cuEventCreate with unknown flags")?;
    let handle = d.new_handle();
    out.put(handle)?;
    let (context, timed) = (context::current(), flags & 2 == 0);
    d.events.insert(handle, Event { context, timed, recorded: None, captured: None, passed: None });
    Ok(())
}

pub(super) fn destroy_event(d: &mut Driver, event: u64) -> Outcome {
    d.event(event)?;
    d.events.remove(&event);
    Ok(())
}

pub(super) fn record(d: &mut Driver, event: u64, handle: u64) -> Outcome {
    let id = d.stream(handle)?;
    if d.event(event)?.context != d.streams[&id].context {
        return d.refuse(Code::INVALID_HANDLE, "cuEventRecord on a stream of another context");
    }
    let captured = d.capture_event(id)?;
    let recorded = captured.is_none().then(|| {
        d.enqueue(id, Work::Stamp { event }, Vec::new());
        d.end_of(|stream, _| stream == id)
    });
    let event = d.event(event)?;
    (event.recorded, event.captured, event.passed) = (recorded, captured, None);
    Ok(())
}

pub(super) fn query_event(d: &mut Driver, event: u64) -> Outcome {
    let (context, end) = d.awaited(event)?;
    let done = queue::poll(d, &end);
    d.health(context).and(done)
}

pub(super) fn synchronize_event(d: &mut Driver, event: u64) -> Outcome {
    let (context, end) = d.awaited(event)?;
    queue::finish(d, &end);
    d.health(context)
}

pub(super) fn elapsed(d: &mut Driver, milliseconds: Out<f32>, start: u64, end: u64) -> Outcome {
    let mut passed = |handle| match *d.event(handle)? {
        Event { timed: true, recorded: Some(_), passed, .. } => passed.ok_or(Code::NOT_READY),
        _ => d.refuse(Code::INVALID_HANDLE, "cuEventElapsedTime of an untimed or unrecorded event"),
    };
    let (start, end) = (passed(start)?, passed(end)?);
    milliseconds.put(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
}

//! Stream capture, and the calls that it forbids. Breaking a rule invalidates the capture.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::thread::{self, ThreadId};

use super::abi::{In, Out, Param};
use super::graph::Action;
use super::queue::Role;
use super::{Driver, Outcome, State};
use crate::Code;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local!(static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) });

/// One capture, known by the handle of the graph that it builds.
pub(super) struct Capture {
    origin: u64,
    mode: u32,
    thread: ThreadId,
    invalidated: bool,
    /// For each stream that takes part, the nodes that its next one depends on.
    tails: BTreeMap<u64, Vec<u64>>,
}

/// What an event stands for when it was recorded in a capture.
#[derive(Clone)]
pub(super) struct Captured {
    graph: u64,
    nodes: Vec<u64>,
}

impl State {
    fn capture_of(&self, stream: u64) -> Option<u64> {
        self.captures.iter().find(|(_, c)| c.tails.contains_key(&stream)).map(|(graph, _)| *graph)
    }

    /// The capture that work on the legacy stream would have to wait for.
    fn implicit_capture(&self, stream: u64) -> Option<u64> {
        let this = Some(&self.streams[&stream]).filter(|this| this.role == Role::Legacy)?;
        let tied = |id: &u64| self.streams.get(id).is_some_and(|other| this.is_tied_to(other));
        self.captures.iter().find(|(_, c)| c.tails.keys().any(tied)).map(|(graph, _)| *graph)
    }

    fn invalidate<T>(&mut self, graph: u64, code: Code, what: &str) -> Outcome<T> {
        self.captures.entry(graph).and_modify(|capture| capture.invalidated = true);
        self.refuse(code, format_args!("{what} during a capture"))
    }

    /// The graph that the stream's work goes to, if it is capturing.
    pub(super) fn capturing(&mut self, stream: u64) -> Outcome<Option<u64>> {
        if let Some(graph) = self.implicit_capture(stream) {
            return self.invalidate(graph, Code::STREAM_CAPTURE_IMPLICIT, "the legacy stream used");
        }
        match self.capture_of(stream) {
            Some(graph) if self.captures[&graph].invalidated => {
                Err(Code::STREAM_CAPTURE_INVALIDATED)
            }
            graph => Ok(graph),
        }
    }

    pub(super) fn require_no_capture(&mut self, stream: u64, what: &str) -> Outcome {
        let Some(graph) = self.capturing(stream)? else { return Ok(()) };
        self.invalidate(graph, Code::STREAM_CAPTURE_UNSUPPORTED, what)
    }

    pub(super) fn require_no_capture_in(&mut self, context: u64) -> Outcome {
        let inside =
            |c: &Capture| self.streams.get(&c.origin).is_some_and(|s| s.context == context);
        let Some((&graph, _)) = self.captures.iter().find(|(_, c)| inside(c)) else {
            return Ok(());
        };
        self.invalidate(graph, Code::STREAM_CAPTURE_UNSUPPORTED, "cuCtxSynchronize")
    }

    /// For the calls that `cuThreadExchangeStreamCaptureMode` calls potentially unsafe.
    pub(super) fn require_mode_allows(&mut self, call: &str) -> Outcome {
        let mode = THREAD_MODE.get();
        let forbids = |capture: &Capture| match capture.thread == thread::current().id() {
            true => mode != RELAXED && capture.mode != RELAXED,
            false => mode == GLOBAL && capture.mode == GLOBAL,
        };
        let Some((&graph, _)) = self.captures.iter().find(|(_, c)| forbids(c)) else {
            return Ok(());
        };
        self.invalidate(graph, Code::STREAM_CAPTURE_UNSUPPORTED, call)
    }

    fn tail(&mut self, graph: u64, stream: u64) -> &mut Vec<u64> {
        self.captures.get_mut(&graph).expect("a running capture").tails.entry(stream).or_default()
    }

    pub(super) fn capture(&mut self, graph: u64, stream: u64, action: Action) -> Outcome {
        let after = self.tail(graph, stream).clone();
        *self.tail(graph, stream) = vec![self.add_node(graph, after, action)?];
        Ok(())
    }

    /// What an event recorded now would stand for, if the stream is capturing.
    pub(super) fn capture_event(&mut self, stream: u64) -> Outcome<Option<Captured>> {
        let graph = self.capturing(stream)?;
        Ok(graph.map(|graph| Captured { graph, nodes: self.tail(graph, stream).clone() }))
    }

    /// Makes a stream wait for a captured event, and so take part in its capture.
    pub(super) fn join_capture(&mut self, stream: u64, event: Captured) -> Outcome {
        if !self.captures.contains_key(&event.graph) {
            return self.refuse(Code::INVALID_VALUE, "a wait for an event of an ended capture");
        }
        let other = self.capturing(stream)?.is_some_and(|graph| graph != event.graph);
        if other || self.streams[&stream].role == Role::Legacy {
            return self.invalidate(event.graph, Code::STREAM_CAPTURE_MERGE, "a foreign wait");
        }
        self.tail(event.graph, stream).extend(event.nodes);
        Ok(())
    }

    pub(super) fn refuse_outside_event(&mut self, graph: u64) -> Outcome {
        self.invalidate(graph, Code::STREAM_CAPTURE_ISOLATION, "a wait for an uncaptured event")
    }

    pub(super) fn refuse_captured_event<T>(&mut self, event: &Captured) -> Outcome<T> {
        self.invalidate(event.graph, Code::CAPTURED_EVENT, "a look at an event that was recorded")
    }
}

pub(super) fn begin(d: &mut Driver, stream: u64, mode: u32) -> Outcome {
    let origin = d.stream(stream)?;
    d.require(mode <= RELAXED, "cuStreamBeginCapture with an unknown mode")?;
    if d.streams[&origin].role == Role::Legacy {
        return d.refuse(Code::STREAM_CAPTURE_UNSUPPORTED, "a capture of the legacy stream");
    }
    if d.capture_of(origin).is_some() {
        return d.refuse(Code::ILLEGAL_STATE, "a capture of a stream that is capturing");
    }
    let (graph, thread, tails) = (d.new_graph(), thread::current().id(), [(origin, vec![])].into());
    d.captures.insert(graph, Capture { origin, mode, thread, invalidated: false, tails });
    Ok(())
}

pub(super) fn end(d: &mut Driver, stream: u64, out: Out<u64>) -> Outcome {
    let stream = d.stream(stream)?;
    out.put(0)?;
    let Some(graph) = d.capture_of(stream).filter(|graph| d.captures[graph].origin == stream)
    else {
        return d.refuse(Code::ILLEGAL_STATE, "cuStreamEndCapture on a stream that began none");
    };
    let capture = d.captures.remove(&graph).expect("just found");
    let result = if capture.invalidated {
        Err(Code::STREAM_CAPTURE_INVALIDATED)
    } else if capture.mode != RELAXED && capture.thread != thread::current().id() {
        d.refuse(Code::STREAM_CAPTURE_WRONG_THREAD, "a capture ended on another thread")
    } else if !d.all_lead_to(graph, &capture.tails[&stream]) {
        d.refuse(Code::STREAM_CAPTURE_UNJOINED, "a capture with a stream that was not joined")
    } else {
        return out.put(graph);
    };
    super::graph::destroy(d, graph).and(result)
}

pub(super) fn status(d: &mut Driver, stream: u64, out: Out<u32>) -> Outcome {
    let stream = d.stream(stream)?;
    if d.implicit_capture(stream).is_some() {
        return Err(Code::STREAM_CAPTURE_IMPLICIT);
    }
    out.put(d.capture_of(stream).map_or(0, |graph| 1 + u32::from(d.captures[&graph].invalidated)))
}

#[expect(clippy::too_many_arguments, reason = "the driver's signature")]
pub(super) fn info(
    d: &mut Driver,
    stream: u64,
    state: Out<u32>,
    id: Out<u64>,
    graph_out: Out<u64>,
    nodes: Out<*const u64>,
    edges: Out<u64>,
    count: Out<u64>,
) -> Outcome {
    status(d, stream, state)?;
    let stream = d.stream(stream)?;
    if let Some(graph) = d.capture_of(stream) {
        let tail = d.tail(graph, stream);
        // Each may be null.
        let _ = [id.put(graph / 16), graph_out.put(graph), nodes.put(tail.as_ptr())];
        let _ = [edges.put(0), count.put(tail.len() as u64)];
    }
    Ok(())
}

pub(super) fn exchange_mode(_: &mut Driver, mode: u64) -> Outcome {
    let new = Some(In::<u32>::from_word(mode).at(0)?).filter(|new| *new <= RELAXED);
    Out::from_word(mode).put(THREAD_MODE.replace(new.ok_or(Code::INVALID_VALUE)?))
}

//! The program's streams, and the order between the users of memory that is freed and reused.
//!
//! A free never waits. It notes how many operations each stream that may still use the memory has
//! had, and a stream that comes to use the memory again first waits for that many. A program with one
//! stream records no event for this. With more, one is recorded at the free: a later one could lie
//! behind work that waits for the other stream.

use std::ops::Range;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use rangemap::RangeMap;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::abi::{Address, Code, Handle, LEGACY_STREAM, Outcome, PER_THREAD_STREAM};
use crate::driver::{self, Event, ask};
use crate::lease_stream::LeaseStream;
use crate::summary::failure;

/// A wait this long may be for a kernel that waits for the program in turn.
const SLOW: Duration = Duration::from_secs(20);

/// Names a stream for good, which a handle does not.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LaneId(u64);

/// The handles of the default streams mean another stream in each context, or on each thread.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Name {
    Created(Handle),
    Legacy(Handle),
    PerThread(Handle, ThreadId),
}

/// One of the program's streams.
pub struct Lane {
    pub handle: Handle,
    pub context: Handle,
    pub device: i32,
    /// How the manager knows it.
    pub leased_on: Option<LeaseStream>,
    operations: u64,
    /// Passes after the first `marked` operations, unless it has become the seal.
    mark: Event,
    marked: u64,
    /// Passes after the first `sealed` operations. Other streams wait for this one.
    seal: Event,
    sealed: u64,
    /// The operations that may have used memory which has been freed.
    before_free: u64,
    /// The operations that every other stream must come after.
    barrier: u64,
    /// The `Streams::barriers` that it has come after.
    barriers: u64,
    followed: FxHashMap<LaneId, u64>,
}

impl Lane {
    fn mark(&mut self) -> Outcome {
        if self.marked < self.operations {
            self.mark.record(self.handle)?;
            self.marked = self.operations;
        }
        Ok(())
    }

    /// The event that was recorded last.
    fn latest(&self) -> &Event {
        if self.sealed == self.marked { &self.seal } else { &self.mark }
    }

    /// Makes the seal cover every free so far.
    pub fn seal(&mut self) -> Outcome {
        if self.sealed < self.before_free {
            self.mark()?;
            std::mem::swap(&mut self.mark, &mut self.seal);
            self.sealed = self.marked;
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Streams {
    names: FxHashMap<Name, LaneId>,
    /// A lane that is missing has finished its work.
    lanes: FxHashMap<LaneId, Lane>,
    made: u64,
    /// How many lanes were left when finished ones were last dropped.
    swept: usize,
    /// Counts changes to any lane's barrier.
    barriers: u64,
    /// Memory that was freed in a stream's order, and the operation that freed it.
    freed: RangeMap<Address, (LaneId, u64)>,
    /// The streams on which a capture began and has not ended.
    captures: FxHashSet<Name>,
}

fn name(stream: Handle) -> Outcome<Name> {
    Ok(match stream {
        LEGACY_STREAM => Name::Legacy(driver::current_context()?),
        PER_THREAD_STREAM => Name::PerThread(driver::current_context()?, thread::current().id()),
        _ => Name::Created(stream),
    })
}

impl Streams {
    pub fn lane(&mut self, id: LaneId) -> &mut Lane {
        self.lanes.get_mut(&id).expect("a lane lasts until the next one is entered")
    }

    /// Whether work on the stream goes into a graph, and does not run.
    pub fn is_capturing(&self, stream: Handle) -> bool {
        !self.captures.is_empty() && driver::is_capturing(stream)
    }

    /// Readies a stream for an operation, which [`leave`](Self::leave) then counts.
    pub fn enter(&mut self, stream: Handle) -> Outcome<LaneId> {
        let name = name(stream)?;
        let id = match self.names.get(&name) {
            Some(id) => *id,
            None => self.add(name, stream)?,
        };
        let barriers = self.barriers;
        if self.lane(id).barriers != barriers {
            let others = self.lanes.iter().filter(|(other, _)| **other != id);
            for point in others.map(|(other, lane)| (*other, lane.barrier)).collect::<Vec<_>>() {
                self.follow(id, point)?;
            }
            self.lane(id).barriers = barriers;
        }
        Ok(id)
    }

    pub fn leave(&mut self, id: LaneId) -> Outcome {
        let capturing = !self.captures.is_empty();
        let lane = self.lane(id);
        lane.operations += 1;
        // Later may be too late: no other thread can name this stream, or it may join a capture.
        if capturing || lane.handle == PER_THREAD_STREAM { lane.mark() } else { Ok(()) }
    }

    fn add(&mut self, name: Name, handle: Handle) -> Outcome<LaneId> {
        let context = ask!(|out| cuStreamGetCtx(handle, out))?;
        let device = driver::in_context(context, driver::current_device)?;
        let (mark, seal) = (Event::new(context, false)?, Event::new(context, false)?);
        if self.lanes.len() > 2 * self.swept + 16 {
            self.retain(|lane| lane.marked < lane.operations || lane.latest().query().is_err());
            self.swept = self.lanes.len();
        }
        self.made += 1;
        let id = LaneId(self.made);
        self.names.insert(name, id);
        let (leased_on, followed) = Default::default();
        let [operations, marked, sealed, before_free, barrier, barriers] = [0; 6];
        let lane = Lane {
            handle,
            context,
            device,
            leased_on,
            operations,
            mark,
            marked,
            seal,
            sealed,
            before_free,
            barrier,
            barriers,
            followed,
        };
        self.lanes.insert(id, lane);
        Ok(id)
    }

    fn retain(&mut self, keep: impl Fn(&Lane) -> bool) {
        self.lanes.retain(|_, lane| keep(lane));
        let left: FxHashSet<LaneId> = self.lanes.keys().copied().collect();
        self.names.retain(|_, id| left.contains(id));
        self.lanes.values_mut().for_each(|lane| lane.followed.retain(|id, _| left.contains(id)));
    }

    /// Makes a lane's later work wait for that many operations of another.
    fn follow(&mut self, id: LaneId, (other, operations): (LaneId, u64)) -> Outcome {
        if other == id {
            return Ok(());
        }
        let [Some(lane), Some(earlier)] = self.lanes.get_disjoint_mut([&id, &other]) else {
            return Ok(());
        };
        if lane.followed.get(&other).copied().unwrap_or(0) < operations {
            earlier.seal()?;
            earlier.seal.hold_back(lane.handle, lane.context)?;
            lane.followed.insert(other, earlier.sealed);
        }
        Ok(())
    }

    /// Notes a free in the order of a lane that has just been left, or after all work so far.
    pub fn freed(&mut self, memory: Range<Address>, on: Option<LaneId>) -> Outcome {
        let alone = self.lanes.len() == 1;
        let note = |lane: &mut Lane| {
            lane.before_free = lane.operations;
            if alone { Ok(()) } else { lane.seal() }
        };
        if let Some(id) = on {
            let operations = self.lane(id).operations;
            self.freed.insert(memory, (id, operations));
            return note(self.lane(id));
        }
        self.barriers += 1;
        self.lanes.values_mut().try_for_each(|lane| {
            lane.barrier = lane.operations;
            note(lane)
        })
    }

    /// Orders the use of new memory, by a lane or by all of them, after its earlier uses.
    pub fn reuse(&mut self, memory: Range<Address>, on: Option<LaneId>) -> Outcome {
        let frees = self.freed.overlapping(&memory).map(|(_, free)| *free);
        for free in frees.filter(|(lane, _)| Some(*lane) != on).collect::<Vec<_>>() {
            if let Some(id) = on {
                self.follow(id, free)?;
            } else if let Some(lane) = self.lanes.get_mut(&free.0) {
                lane.barrier = lane.barrier.max(free.1);
                self.barriers += 1;
            }
        }
        self.freed.remove(memory);
        Ok(())
    }

    /// Waits for all the work that has passed through here. Unlike synchronizing a context, this
    /// covers every context, and is allowed while a stream is capturing.
    pub fn wait_for_all(&mut self, if_slow: impl FnOnce()) -> Outcome {
        let (started, mut if_slow) = (Instant::now(), Some(if_slow));
        for lane in self.lanes.values_mut() {
            lane.mark()?;
            while lane.latest().query() == Err(Code::NOT_READY) {
                thread::sleep((started.elapsed() / 16).min(Duration::from_millis(10)));
                if_slow.take_if(|_| started.elapsed() > SLOW).into_iter().for_each(|say| say());
            }
            lane.latest().wait()?;
        }
        Ok(())
    }

    /// The error that ended a context, if one has.
    pub fn lasting_error(&self) -> Option<Code> {
        let mut errors = self.lanes.values().filter_map(|lane| lane.latest().query().err());
        errors.find(|code| *code != Code::NOT_READY)
    }

    /// What a failure of the manager means for the program.
    pub fn failure(&self, error: um::Error) -> Code {
        failure(error, self.lasting_error())
    }

    /// Makes a call that may begin or end a capture on the stream.
    pub fn change_capture(&mut self, stream: Handle, call: impl FnOnce() -> Outcome) -> Outcome {
        self.lanes.values_mut().try_for_each(Lane::mark)?;
        let outcome = call();
        if stream != LEGACY_STREAM
            && let Ok(name) = name(stream)
        {
            match ask!(|out| cuStreamIsCapturing(stream, out)) {
                Ok(1..) => self.captures.insert(name),
                _ => self.captures.remove(&name),
            };
        }
        outcome
    }

    /// Forgets the handle of a stream that is about to be destroyed. Its work may go on.
    pub fn destroy(&mut self, stream: Handle) -> Outcome {
        self.captures.remove(&Name::Created(stream));
        let Some(id) = self.names.remove(&Name::Created(stream)) else { return Ok(()) };
        self.lane(id).leased_on = None;
        self.lane(id).mark()
    }

    /// Waits for the streams of the contexts that are about to end, and forgets them.
    pub fn end_contexts(&mut self, ends: impl Fn(&Lane) -> bool) {
        for lane in self.lanes.values_mut().filter(|lane| ends(lane)) {
            // A context that has failed runs nothing more.
            let _ = lane.mark().and_then(|()| lane.latest().wait());
        }
        self.retain(|lane| !ends(lane));
    }
}

//! The stream on which the manager orders the leases of one of the program's streams.
//!
//! In the manager's own context that is the program's stream itself. A stream of another context
//! gets a stream of the manager's, tied to it by events, so that the manager holds nothing of a
//! context that the program may destroy.

use um::{Device, Stream};

use crate::abi::{Handle, Outcome};
use crate::driver::Event;
use crate::pager::Pager;

pub struct LeaseStream {
    pub stream: Stream,
    bridge: Option<Bridge>,
}

struct Bridge {
    /// The program's stream and context, and the manager's context.
    theirs: Handle,
    their_context: Handle,
    our_context: Handle,
    ready: Event,
    done: Event,
}

impl From<Stream> for LeaseStream {
    fn from(stream: Stream) -> Self {
        Self { stream, bridge: None }
    }
}

impl LeaseStream {
    pub fn new(pager: &Pager, handle: Handle, context: Handle) -> Outcome<um::Result<Self>> {
        if context == pager.context {
            // SAFETY: it is dropped before the stream is destroyed, or the device is reset.
            let stream = unsafe { pager.manager.stream_from_raw(Device(0), handle as u64) };
            return Ok(stream.map(Self::from));
        }
        let bridge = Bridge {
            theirs: handle,
            their_context: context,
            our_context: pager.context,
            ready: Event::new(pager.context, false)?,
            done: Event::new(context, false)?,
        };
        Ok(pager.manager.stream().map(|stream| Self { stream, bridge: Some(bridge) }))
    }

    /// Makes a call on the program's stream, as if it were on this one.
    pub fn issue(&self, call: impl FnOnce() -> Outcome) -> Outcome {
        let Some(bridge) = &self.bridge else { return call() };
        let ours = self.stream.handle() as Handle;
        bridge.ready.record(ours)?;
        bridge.ready.hold_back(bridge.theirs, bridge.their_context)?;
        let outcome = call();
        bridge.done.record(bridge.theirs)?;
        bridge.done.hold_back(ours, bridge.our_context).and(outcome)
    }
}

//! Writes a modelled run in the Trace Event Format, which Perfetto and `chrome://tracing` open.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;

use um_core::Device;
use um_core::backend::Span;

/// A row of the timeline.
#[derive(Clone, Copy)]
pub(super) enum Track {
    Host,
    Mover,
    Kernels(Device),
    Inward(Device),
    Outward(Device),
    Packing,
    Unpacking,
}

impl Track {
    /// Its process and thread, and their names.
    fn place(self) -> (usize, u8, &'static str) {
        match self {
            Self::Host => (0, 1, "program"),
            Self::Mover => (0, 2, "mover"),
            Self::Kernels(device) => (device.0 + 1, 1, "kernels"),
            Self::Inward(device) => (device.0 + 1, 2, "to the device"),
            Self::Outward(device) => (device.0 + 1, 3, "to the host"),
            Self::Packing => (1, 4, "packing"),
            Self::Unpacking => (1, 5, "unpacking"),
        }
    }
}

pub(crate) struct Export {
    out: BufWriter<File>,
    /// The process and thread of the tracks that have been named.
    named: Vec<(usize, u8)>,
    /// The first failure, which ends the writing.
    result: io::Result<()>,
}

impl Export {
    pub fn new(file: File) -> Self {
        let mut out = BufWriter::new(file);
        let result = out.write_all(
            br#"{"displayTimeUnit":"ms","traceEvents":[
{"ph":"M","name":"process_name","pid":0,"args":{"name":"host"}}"#,
        );
        Self { out, named: Vec::new(), result }
    }

    /// Adds a slice for work on `span` over a time in seconds.
    pub(super) fn slice(&mut self, track: Track, name: &'static str, time: Range<f64>, span: Span) {
        if self.result.is_ok() {
            self.result = self.write_slice(track, name, time, span);
        }
    }

    fn write_slice(
        &mut self,
        track: Track,
        name: &str,
        time: Range<f64>,
        span: Span,
    ) -> io::Result<()> {
        let (pid, thread, title) = track.place();
        let tid = pid * 10 + usize::from(thread);
        if !self.named.contains(&(pid, thread)) {
            if let Some(device) =
                pid.checked_sub(1).filter(|_| self.named.iter().all(|named| named.0 != pid))
            {
                write!(
                    self.out,
                    ",\n{{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":{pid},\"args\":{{\"name\":\"device {device}\"}}}}"
                )?;
            }
            write!(
                self.out,
                ",\n{{\"ph\":\"M\",\"name\":\"thread_name\",\"pid\":{pid},\"tid\":{tid},\"args\":{{\"name\":\"{title}\"}}}}"
            )?;
            self.named.push((pid, thread));
        }
        // Both ends are rounded alike, since viewers drop slices that overlap by a nanosecond.
        let [start, end] = [time.start, time.end].map(|seconds| (seconds * 1e9).round());
        write!(
            self.out,
            ",\n{{\"ph\":\"X\",\"name\":\"{name}\",\"pid\":{pid},\"tid\":{tid},\"ts\":{:.3},\"dur\":{:.3},\
             \"args\":{{\"region\":{},\"offset\":{},\"bytes\":{}}}}}",
            start / 1e3,
            (end - start) / 1e3,
            span.region().0,
            span.offset(),
            span.len()
        )
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.result?;
        self.out.write_all(b"\n]}\n")?;
        self.out.flush()
    }
}

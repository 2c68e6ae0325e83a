//! A manager's recording, if it has one. A failed write ends the recording, not the run.

use std::io::{self, Write};

use crate::record::{Header, Writer};
use crate::{Error, ErrorKind, Result};

type Output = Box<dyn Write + Send>;

pub(super) struct Recording(io::Result<Option<Writer<Output>>>);

impl Recording {
    pub fn start(out: Option<Output>, header: &Header) -> Result<Self> {
        let writer = out.map(|out| Writer::new(out, header)).transpose();
        Ok(Self(Ok(writer.map_err(unwritable)?)))
    }

    pub fn is_on(&self) -> bool {
        matches!(self.0, Ok(Some(_)))
    }

    pub fn write(&mut self, call: impl FnOnce(&mut Writer<Output>) -> io::Result<()>) {
        if let Ok(Some(writer)) = &mut self.0
            && let Err(cause) = call(writer)
        {
            tracing::warn!(%cause, "the recording has stopped");
            self.0 = Err(cause);
        }
    }

    pub fn finish(&mut self) -> Result<()> {
        let writer = std::mem::replace(&mut self.0, Ok(None));
        let finished = writer.and_then(|writer| writer.map(Writer::finish).transpose());
        finished.map(drop).map_err(unwritable)
    }
}

fn unwritable(cause: io::Error) -> Error {
    Error::with_source(ErrorKind::Io, "cannot write the recording", cause)
}

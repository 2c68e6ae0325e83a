//! Traces: where their bytes come from, and how each format becomes page requests.
//!
//! A trace is read once, front to back, so a pipe serves as well as a file. Every reader streams:
//! its memory follows the distinct pages and never the length. No line is passed over uncounted.

mod binary;
mod column;
mod decode;
mod flags;
mod header;
mod klog;
mod launches;
mod layouts;
mod lines;
mod numbers;
mod omitted;
mod reading;
mod requests;
mod rows;
mod source;
mod table;
mod values;

pub use flags::Format;
pub(crate) use launches::{Call, each_call};
pub(crate) use lines::{Bytes, empty, read_error};
pub(crate) use numbers::Word;
pub(crate) use requests::{Contents, MAX_PAGES, MAX_REQUEST_PAGES, Request};
pub use source::Trace;
pub(crate) use source::{Identified, Reader};

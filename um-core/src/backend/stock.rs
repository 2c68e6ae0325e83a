//! Host memory that is slow to make, and is therefore kept and moved from page to page.

use super::Span;
use crate::Result;

/// A back end's *slots*: pinned host memory of a page each, with an address of its own.
///
/// Only [`create`](Self::create) runs beside other calls on the same slots. None may wait for
/// kernels that are still running: the manager has waited for a slot's users where that is needed.
pub trait HostSlots: Sync {
    /// Makes a slot, of any content. One that need not be `mappable` may be made in a faster way.
    fn create(&self, slot: u32, mappable: bool) -> Result<()>;

    /// Frees a slot that no page has, and whose users have ended.
    fn destroy(&self, slot: u32) -> Result<()>;

    /// Makes the slot the host side of a page, until [`Backend::decommit`](super::Backend::decommit)
    /// or the end of its region. It calls no driver.
    fn attach(&self, slot: u32, page: Span);

    /// Where the host can use the slot.
    fn address(&self, slot: u32) -> Option<u64>;

    /// Makes a slot mappable, with the content that it has. Its users have ended.
    fn make_mappable(&self, slot: u32) -> Result<()>;

    /// Maps a mappable slot at the host address of the page that has it, for a view.
    fn show(&self, slot: u32, page: Span) -> Result<()>;
}

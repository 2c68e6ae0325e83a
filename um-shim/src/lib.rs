//! The `libcuda.so.1` that `um exec` puts in front of the driver.
//!
//! - [`calls`] has the table of the driver's calls, and what is done about each.
//! - [`pager`] gives the program its memory from a heap that the engine pages.
//! - [`reach`] finds the allocations that a kernel or a graph can touch.
//! - [`work`] leases them around the call, and vets a first launch.
//! - [`streams`] orders the reuse of freed memory.
//!
//! All state is one [`process::Process`] behind one lock, which is held from a lease's start to its
//! end. Until the budget is reached everything is resident, and a launch is only counted.

mod abi;
mod calls;
mod driver;
mod lease_stream;
mod pager;
mod peephole;
mod pools;
mod process;
mod reach;
mod slabs;
mod streams;
mod summary;
mod timer;
mod work;

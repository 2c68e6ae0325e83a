//! Programs that must not compile. Each differs from the first, which does, by its last lines.
//!
//! ```
//! # let manager = um::Builder::new().backend(um::Backend::Sim).build()?;
//! # let (stream, mut buffer) = (manager.stream()?, manager.alloc::<u32>(8)?);
//! let (view, lease) = (buffer.read(..)?, buffer.lease(.., &stream)?);
//! drop((view, lease));
//! buffer.lease_mut(.., &stream)?.as_mut_ptr();
//! # Ok::<(), um::Error>(())
//! ```
//!
//! A view under a write lease:
//!
//! ```compile_fail,E0502
//! # let manager = um::Builder::new().backend(um::Backend::Sim).build()?;
//! # let (stream, mut buffer) = (manager.stream()?, manager.alloc::<u32>(8)?);
//! let lease = buffer.lease_mut(.., &stream)?;
//! let view = buffer.read(..)?;
//! drop(lease);
//! # Ok::<(), um::Error>(())
//! ```
//!
//! A write view under a read lease:
//!
//! ```compile_fail,E0502
//! # let manager = um::Builder::new().backend(um::Backend::Sim).build()?;
//! # let (stream, mut buffer) = (manager.stream()?, manager.alloc::<u32>(8)?);
//! let lease = buffer.lease(.., &stream)?;
//! let view = buffer.write(..)?;
//! drop(lease);
//! # Ok::<(), um::Error>(())
//! ```
//!
//! A slice that outlives its view:
//!
//! ```compile_fail,E0505
//! # let manager = um::Builder::new().backend(um::Backend::Sim).build()?;
//! # let (stream, mut buffer) = (manager.stream()?, manager.alloc::<u32>(8)?);
//! let view = buffer.read(..)?;
//! let words: &[u32] = &view;
//! drop(view);
//! words.len();
//! # Ok::<(), um::Error>(())
//! ```
//!
//! Growth under a lease:
//!
//! ```compile_fail,E0502
//! # let manager = um::Builder::new().backend(um::Backend::Sim).build()?;
//! # let (stream, mut buffer) = (manager.stream()?, manager.alloc::<u32>(8)?);
//! let lease = buffer.lease(.., &stream)?;
//! buffer.push(1)?;
//! drop(lease);
//! # Ok::<(), um::Error>(())
//! ```
//!
//! A buffer dropped under a chunk:
//!
//! ```compile_fail,E0505
//! # let manager = um::Builder::new().backend(um::Backend::Sim).build()?;
//! # let (stream, mut buffer) = (manager.stream()?, manager.alloc::<u32>(8)?);
//! let chunk = buffer.chunks(1, &stream)?.next();
//! drop(buffer);
//! drop(chunk);
//! # Ok::<(), um::Error>(())
//! ```
//!
//! A mutable pointer from a read lease:
//!
//! ```compile_fail,E0599
//! # let manager = um::Builder::new().backend(um::Backend::Sim).build()?;
//! # let (stream, mut buffer) = (manager.stream()?, manager.alloc::<u32>(8)?);
//! buffer.lease(.., &stream)?.as_mut_ptr();
//! # Ok::<(), um::Error>(())
//! ```
//!
//! A write through a read view:
//!
//! ```compile_fail,E0594
//! # let manager = um::Builder::new().backend(um::Backend::Sim).build()?;
//! # let (stream, mut buffer) = (manager.stream()?, manager.alloc::<u32>(8)?);
//! buffer.read(..)?[0] = 1;
//! # Ok::<(), um::Error>(())
//! ```
//!
//! A simulator kernel that borrows:
//!
//! ```compile_fail,E0373
//! # let manager = um::Builder::new().backend(um::Backend::Sim).build()?;
//! # let (stream, mut buffer) = (manager.stream()?, manager.alloc::<u32>(8)?);
//! let mut count = 0;
//! um::sim::launch(&stream, &buffer.lease(.., &stream)?, |words: &[u32]| count += words.len())?;
//! # Ok::<(), um::Error>(())
//! ```
//!
//! A view of a file's mapping in safe code:
//!
//! ```compile_fail,E0133
//! # let manager = um::Builder::new().backend(um::Backend::Sim).build()?;
//! # let (stream, mut buffer) = (manager.stream()?, manager.alloc::<u32>(8)?);
//! buffer.read_mapped(..)?;
//! # Ok::<(), um::Error>(())
//! ```

//! Launching kernels: closures that get their leases as slices.
//!
//! A kernel runs after `launch` has returned, yet its slices stay valid and race with nothing:
//!
//! - Each lease is borrowed while the kernel is queued on the lease's own stream. So the fence that
//!   ends the lease comes after the kernel, and every conflicting use, or reuse of the memory by
//!   another buffer, waits for that fence. A forgotten lease never ends, and leaks its buffer.
//! - A back end keeps its addresses until its streams are idle, whoever drops it.
//! - Kernels of one stream run one at a time, and must accept slices of any lifetime, so they
//!   cannot keep them.

use std::slice;

use bytemuck::Pod;
use um_core::{Error, Lease, LeaseMut, Result, Stream};

use crate::stream::SimStream;

/// Queues `kernel` on a simulator stream, and gives it the leases in `args` as slices.
///
/// The leases may be dropped at once. With `()` for `args`, the kernel can use only
/// [unified pointers](um_core::ManagedSlice::unified_ptr). If it panics, the stream goes on, and the
/// next `synchronize` reports [`ErrorKind::Kernel`](um_core::ErrorKind::Kernel).
///
/// It fails if the stream is not the simulator's, or a lease was taken for another stream. As on a
/// GPU, a kernel cannot call its manager, which may be waiting for it: views, leases and moves fail
/// there with [`ErrorKind::Conflict`](um_core::ErrorKind::Conflict). It may drop buffers.
///
/// ```
/// # use um_core::{Config, Manager};
/// # use um_sim::{SimBackend, SimOptions, launch};
/// # let manager = Manager::new(Box::new(SimBackend::new(SimOptions::default())?), Config::default())?;
/// let stream = manager.stream()?;
/// let input = manager.alloc_from_slice(&[1.0f32, 2.0, 3.0])?;
/// let mut total = manager.alloc::<f32>(1)?;
///
/// let (a, mut b) = manager.lease((input.request(..), total.request_mut(..)), &stream)?;
/// launch(&stream, (&a, &mut b), |(a, b)| b[0] = a.iter().sum())?;
/// drop((a, b));
///
/// assert_eq!(total.read(..)?[0], 6.0);
/// # Ok::<(), um_core::Error>(())
/// ```
///
/// A slice cannot outlive its kernel:
///
/// ```compile_fail,E0521
/// # fn leak(stream: &um_core::Stream, lease: &um_core::Lease<'static, u8>) {
/// let (sender, _receiver) = std::sync::mpsc::channel::<&[u8]>();
/// # use um_sim::launch;
/// launch(stream, lease, move |bytes| sender.send(bytes).unwrap());
/// # }
/// ```
pub fn launch<A: KernelArgs>(
    stream: &Stream,
    args: A,
    kernel: impl for<'k> FnOnce(A::Slices<'k>) + Send + 'static,
) -> Result<()> {
    let queue = stream.downcast::<SimStream>();
    let queue = queue.ok_or_else(|| Error::invalid("closures run on the sim back end only"))?;
    let places = args.places(stream)?;
    // SAFETY: see the module. The leases are borrowed until this function returns.
    queue.launch(move || kernel(unsafe { A::slices(places) }))
}

mod sealed {
    pub trait Sealed {}
}

/// What [`launch`] passes to a kernel.
///
/// | Given | The kernel gets |
/// | --- | --- |
/// | `&Lease<T>` or `&LeaseMut<T>` | `&[T]` |
/// | `&mut LeaseMut<T>` | `&mut [T]` |
/// | a tuple or a `Vec` of these, or `()` | the same shape |
pub trait KernelArgs: sealed::Sealed {
    /// The slices, which live for one run of the kernel.
    type Slices<'k>;

    #[doc(hidden)]
    type Places: Send + 'static;

    #[doc(hidden)]
    fn places(self, stream: &Stream) -> Result<Self::Places>;

    /// # Safety
    ///
    /// Only the kernel that the places were taken for may have the result.
    #[doc(hidden)]
    unsafe fn slices<'k>(places: Self::Places) -> Self::Slices<'k>;
}

/// A lease's address and length.
fn place<T>(lease: &Lease<'_, T>, stream: &Stream) -> Result<(usize, usize)> {
    let lane = |stream: &Stream| stream.downcast::<SimStream>().map(|queue| queue.lane.id);
    if lane(lease.stream()) != lane(stream) {
        return Err(Error::invalid(
            "a lease was taken for another stream than the kernel's; launch it on `lease.stream()`",
        ));
    }
    Ok((lease.as_ptr() as usize, lease.len()))
}

macro_rules! lease_args {
    ($lease:ty => $slice:ty, $from_raw_parts:ident) => {
        impl<T: Pod> sealed::Sealed for $lease {}

        impl<T: Pod> KernelArgs for $lease {
            type Slices<'k> = $slice;
            type Places = (usize, usize);

            fn places(self, stream: &Stream) -> Result<Self::Places> {
                place(self, stream)
            }

            unsafe fn slices<'k>((address, len): Self::Places) -> Self::Slices<'k> {
                // SAFETY: the lease gives its stream this right to the items, and any bytes are a `T`.
                unsafe { slice::$from_raw_parts(address as _, len) }
            }
        }
    };
}

lease_args!(&Lease<'_, T> => &'k [T], from_raw_parts);
lease_args!(&LeaseMut<'_, T> => &'k [T], from_raw_parts);
lease_args!(&mut LeaseMut<'_, T> => &'k mut [T], from_raw_parts_mut);

impl<A: KernelArgs> sealed::Sealed for Vec<A> {}

impl<A: KernelArgs> KernelArgs for Vec<A> {
    type Slices<'k> = Vec<A::Slices<'k>>;
    type Places = Vec<A::Places>;

    fn places(self, stream: &Stream) -> Result<Self::Places> {
        self.into_iter().map(|arg| arg.places(stream)).collect()
    }

    unsafe fn slices<'k>(places: Self::Places) -> Self::Slices<'k> {
        // SAFETY: the caller's promise covers every element.
        places.into_iter().map(|place| unsafe { A::slices(place) }).collect()
    }
}

macro_rules! tuple_args {
    ($($name:ident $index:tt),*) => {
        impl<$($name: KernelArgs),*> sealed::Sealed for ($($name,)*) {}

        // The empty tuple uses neither parameter.
        #[allow(unused_variables, clippy::unused_unit)]
        impl<$($name: KernelArgs),*> KernelArgs for ($($name,)*) {
            type Slices<'k> = ($($name::Slices<'k>,)*);
            type Places = ($($name::Places,)*);

            fn places(self, stream: &Stream) -> Result<Self::Places> {
                Ok(($(self.$index.places(stream)?,)*))
            }

            unsafe fn slices<'k>(places: Self::Places) -> Self::Slices<'k> {
                // SAFETY: the caller's promise covers every element.
                ($(unsafe { $name::slices(places.$index) },)*)
            }
        }
    };
}

tuple_args!();
tuple_args!(A 0);
tuple_args!(A 0, B 1);
tuple_args!(A 0, B 1, C 2);
tuple_args!(A 0, B 1, C 2, D 3);
tuple_args!(A 0, B 1, C 2, D 3, E 4);
tuple_args!(A 0, B 1, C 2, D 3, E 4, F 5);

//! Kernels and their launches. A kernel is a function of the host, which reaches memory only
//! through checked reads and writes.

use std::ffi::{CStr, CString};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytemuck::Pod;

use super::abi::{In, Param};
use super::graph::{self, Action};
use super::order::Actor;
use super::queue::Work;
use super::space::Agent;
use super::{Driver, Outcome, State, context, packing};
use crate::Code;

type Body = dyn Fn(&Launch) -> Result<(), Fault> + Send + Sync;

pub(crate) struct Kernel {
    /// Callers keep it for as long as they like.
    pub name: &'static CStr,
    /// Where each parameter lies when they are packed.
    pub params: Vec<Range<usize>>,
    body: Box<Body>,
}

impl State {
    pub(crate) fn add_kernel(&mut self, name: &str, param_bytes: &[usize], body: Box<Body>) {
        let mut end = 0_usize;
        let place = |&bytes: &usize| {
            let start = end.next_multiple_of(1 << bytes.trailing_zeros().min(3));
            end = start + bytes;
            start..end
        };
        let params = param_bytes.iter().map(place).collect();
        let text = Box::leak(CString::new(name).expect("a name without NUL").into_boxed_c_str());
        self.programs.kernels.insert(name.into(), Arc::new(Kernel { name: text, params, body }));
    }
}

/// An access that would kill a real context. Return it from the kernel.
#[derive(Debug)]
pub struct Fault(String);

/// A copy of a launch's arguments, and the address of each.
struct Arguments {
    values: Vec<Vec<u8>>,
    addresses: Vec<u64>,
}

/// One launch of a kernel: its parameters, its shape, and its way to memory.
#[derive(Clone)]
pub struct Launch {
    /// Blocks in x, y and z.
    pub grid: [u32; 3],
    /// Threads of a block in x, y and z.
    pub block: [u32; 3],
    shared_bytes: u32,
    /// The handle that it was made with, and that handle's module.
    function: u64,
    module: u64,
    kernel: Arc<Kernel>,
    arguments: Arc<Arguments>,
    agent: Agent,
    actor: Option<Actor>,
}

impl Launch {
    /// A parameter, counting from 0. Panics unless `T` has the registered size.
    pub fn param<T: Pod>(&self, index: usize) -> T {
        bytemuck::pod_read_unaligned(&self.arguments.values[index])
    }

    /// Reads `count` values at a device address.
    pub fn read<T: Pod>(&self, address: u64, count: usize) -> Result<Vec<T>, Fault> {
        aligned::<T>(address)?;
        let mut values = vec![T::zeroed(); count];
        self.read_into(address, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    }

    pub(super) fn read_into(&self, address: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        super::lock().load(address, bytes, self.agent, self.actor.as_ref()).map_err(Fault)
    }

    /// Writes values at a device address.
    pub fn write<T: Pod>(&self, address: u64, values: &[T]) -> Result<(), Fault> {
        aligned::<T>(address)?;
        let bytes = bytemuck::cast_slice(values);
        super::lock().store(address, bytes, self.agent, self.actor.as_ref()).map_err(Fault)
    }

    /// The address of a variable of the kernel's module.
    pub(super) fn variable(&self, name: &str) -> Result<u64, Fault> {
        let found = super::lock().variable(self.module, self.agent.device(), name);
        found.map(|[address, _]| address).map_err(|_| Fault(format!("no variable {name}")))
    }

    /// The address of a texture's memory.
    pub(super) fn texture(&self, object: u64) -> Result<u64, Fault> {
        let found = super::lock().textures.get(&object).map(|resource| resource.address);
        found.ok_or_else(|| Fault(format!("{object} is no texture")))
    }

    pub(super) fn name(&self) -> &'static str {
        self.kernel.name.to_str().expect("it was a str")
    }

    pub(super) fn argument_addresses(&self) -> *const u64 {
        self.arguments.addresses.as_ptr()
    }

    pub(super) fn enqueue(mut self, d: &mut Driver, stream: u64) -> Outcome {
        let context = d.streams[&stream].context;
        let function = d.function(self.function);
        if function.is_none_or(|(function, _)| function.context.is_some_and(|c| c != context)) {
            return d
                .refuse(Code::INVALID_HANDLE, "a launch of no function of the stream's context");
        }
        let context::Context { device, peers, .. } = d.contexts[&context];
        // Poison would read as a page that does not pack, and so hide a size that is read too early.
        if let Some(size) = packing::size_address(&self) {
            let _ = d.store(size, &[0; 4], Agent::Engine(device), None);
        }
        self.agent = Agent::Kernel { device, peers, since: 0 };
        d.enqueue(stream, Work::Kernel(self), Vec::new());
        Ok(())
    }

    pub(super) fn run(mut self, earliest_start: u64, actor: Actor) -> Result<(), (Code, String)> {
        if let Agent::Kernel { since, .. } = &mut self.agent {
            *since = earliest_start;
        }
        self.actor = Some(actor);
        let name = self.name();
        catch_unwind(AssertUnwindSafe(|| (self.kernel.body)(&self)))
            .map_err(|_| (Code::LAUNCH_FAILED, format!("kernel {name} panicked")))?
            .map_err(|Fault(why)| (Code::ILLEGAL_ADDRESS, format!("kernel {name}: {why}")))
    }

    /// The parameters of a graph's node. A library's kernel is given in both its forms.
    pub(super) fn describe(&self, d: &mut Driver) -> Outcome<Request> {
        let (mut function, _) = d.function(self.function).ok_or(Code::INVALID_HANDLE)?;
        let kernel = if function.context.is_none() { self.function } else { 0 };
        let context = *function.context.get_or_insert(context::current());
        Ok(Request {
            function: d.handle_of(function),
            shape: Shape { grid: self.grid, block: self.block, shared_bytes: self.shared_bytes },
            params: self.argument_addresses() as u64,
            extra: 0,
            kernel,
            context,
        })
    }
}

fn aligned<T>(address: u64) -> Result<(), Fault> {
    let fits = address.is_multiple_of(align_of::<T>() as u64);
    fits.then_some(()).ok_or_else(|| Fault(format!("misaligned access at {address:#x}")))
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Shape {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
}

/// The start of `CUlaunchConfig`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Configuration {
    shape: Shape,
    stream: u64,
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Request {
    function: u64,
    shape: Shape,
    params: u64,
    extra: u64,
    kernel: u64,
    context: u64,
}

impl Request {
    pub fn resolve(self, d: &mut Driver) -> Outcome<Launch> {
        let function = if self.function == 0 { self.kernel } else { self.function };
        let Some((known, kernel)) = d.function(function) else {
            return d.refuse(Code::INVALID_HANDLE, "a launch of no function");
        };
        let Shape { grid, block, shared_bytes } = self.shape;
        let threads = block.into_iter().fold(1, u32::saturating_mul);
        let valid = (1..=1024).contains(&threads) && !grid.contains(&0);
        d.require(
            valid && grid[1].max(grid[2]) < 1 << 16,
            format_args!("a launch of {grid:?} blocks of {block:?} threads"),
        )?;
        d.require(self.params == 0 || self.extra == 0, "a launch with both forms of arguments")?;

        let packed = self.packed(kernel.params.last().map_or(0, |last| last.end))?;
        let copy = |(index, place): (u64, &Range<usize>)| {
            let address = match packed {
                Some(start) => start + place.start as u64,
                None => In::<u64>::from_word(self.params).at(index)?,
            };
            In::from_word(address).list(place.len() as u64)
        };
        let values: Vec<Vec<u8>> = (0..).zip(&kernel.params).map(copy).collect::<Outcome<_>>()?;
        let addresses = values.iter().map(|value| value.as_ptr() as u64).collect();
        Ok(Launch {
            grid,
            block,
            shared_bytes,
            function,
            module: known.module,
            kernel,
            arguments: Arc::new(Arguments { values, addresses }),
            agent: Agent::Engine(0),
            actor: None,
        })
    }

    /// The buffer that `extra` names, which must hold `bytes`.
    fn packed(&self, bytes: usize) -> Outcome<Option<u64>> {
        if self.extra == 0 {
            return Ok(None);
        }
        let (list, mut buffer, mut size) = (In::<u64>::from_word(self.extra), None, 0);
        for at in (0..).step_by(2) {
            match list.at(at)? {
                0 => break,
                1 => buffer = Some(list.at(at + 1)?),
                2 => size = In::<usize>::from_word(list.at(at + 1)?).at(0)?,
                _ => return Err(Code::INVALID_VALUE),
            }
        }
        buffer.filter(|_| size >= bytes).map(Some).ok_or(Code::INVALID_VALUE)
    }
}

fn start(d: &mut Driver, how: Configuration, function: u64, params: u64, extra: u64) -> Outcome {
    let stream = d.stream(how.stream)?;
    let request = Request { function, shape: how.shape, params, extra, kernel: 0, context: 0 };
    let launch = request.resolve(d)?;
    graph::submit(d, stream, Action::Kernel(launch))
}

#[expect(clippy::too_many_arguments, reason = "the driver's signature")]
pub(super) fn launch(
    d: &mut Driver,
    function: u64,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: u64,
    params: u64,
    extra: u64,
) -> Outcome {
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    let how = Configuration { shape: Shape { grid, block, shared_bytes }, stream };
    start(d, how, function, params, extra)
}

pub(super) fn launch_configured(
    d: &mut Driver,
    how: In<Configuration>,
    function: u64,
    params: u64,
    extra: u64,
) -> Outcome {
    start(d, how.at(0)?, function, params, extra)
}

//! Modules and kernels. A module's image is ignored: its kernels are the closures that tests
//! registered, which reach memory only through checked reads and writes.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytemuck::Pod;

use super::abi::{In, Out, Param};
use super::queue::Work;
use super::space::Agent;
use super::{Driver, Outcome, context};
use crate::Code;

type Body = dyn Fn(&Launch) -> Result<(), Fault> + Send + Sync;

pub(crate) struct Kernel {
    pub name: String,
    pub param_bytes: Vec<usize>,
    pub body: Box<Body>,
}

pub(super) struct Module {
    context: u64,
    /// The kernel name of each function handle.
    functions: BTreeMap<u64, String>,
}

/// An access that would kill a real context. Return it from the kernel.
#[derive(Debug)]
pub struct Fault(String);

/// One launch of a kernel: its parameters, its shape, and its way to memory.
pub struct Launch {
    /// Blocks in x, y and z.
    pub grid: [u32; 3],
    /// Threads of a block in x, y and z.
    pub block: [u32; 3],
    kernel: Arc<Kernel>,
    params: Vec<Vec<u8>>,
    agent: Agent,
}

impl Launch {
    /// A parameter, counting from 0. Panics unless `T` has the registered size.
    pub fn param<T: Pod>(&self, index: usize) -> T {
        bytemuck::pod_read_unaligned(&self.params[index])
    }

    /// Reads `count` values at a device address.
    pub fn read<T: Pod>(&self, address: u64, count: usize) -> Result<Vec<T>, Fault> {
        aligned::<T>(address)?;
        let mut values = vec![T::zeroed(); count];
        let bytes = bytemuck::cast_slice_mut(&mut values);
        super::lock().load(address, bytes, self.agent).map_err(Fault)?;
        Ok(values)
    }

    /// Writes values at a device address.
    pub fn write<T: Pod>(&self, address: u64, values: &[T]) -> Result<(), Fault> {
        aligned::<T>(address)?;
        super::lock().store(address, bytemuck::cast_slice(values), self.agent).map_err(Fault)
    }

    pub(super) fn run(mut self, earliest_start: u64) -> Result<(), (Code, String)> {
        if let Agent::Kernel { since, .. } = &mut self.agent {
            *since = earliest_start;
        }
        let name = &self.kernel.name;
        catch_unwind(AssertUnwindSafe(|| (self.kernel.body)(&self)))
            .map_err(|_| (Code::LAUNCH_FAILED, format!("kernel {name} panicked")))?
            .map_err(|Fault(why)| (Code::ILLEGAL_ADDRESS, format!("kernel {name}: {why}")))
    }
}

fn aligned<T>(address: u64) -> Result<(), Fault> {
    let fits = address.is_multiple_of(align_of::<T>() as u64);
    fits.then_some(()).ok_or_else(|| Fault(format!("misaligned access at {address:#x}")))
}

pub(super) fn load(d: &mut Driver, out: Out<u64>, image: In<u8>) -> Outcome {
    image.at(0)?;
    let handle = d.new_handle();
    out.put(handle)?;
    d.modules.insert(handle, Module { context: context::current(), functions: BTreeMap::new() });
    Ok(())
}

pub(super) fn unload(d: &mut Driver, module: u64) -> Outcome {
    let known = d.modules.remove(&module).is_some();
    d.require(known, "cuModuleUnload of no module")
}

pub(super) fn function(d: &mut Driver, out: Out<u64>, module: u64, name: In<u8>) -> Outcome {
    let (name, fresh) = (name.text()?, d.new_handle());
    if !d.kernels.contains_key(&name) {
        return Err(Code::NOT_FOUND);
    }
    let functions = &mut d.modules.get_mut(&module).ok_or(Code::INVALID_HANDLE)?.functions;
    let handle = functions.iter().find(|known| *known.1 == name).map_or(fresh, |known| *known.0);
    functions.insert(handle, name);
    out.put(handle)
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
    _shared_bytes: u32,
    stream: u64,
    params: In<u64>,
    extra: u64,
) -> Outcome {
    let stream = d.stream(stream)?;
    let context = d.streams[&stream].context;
    let mut modules = d.modules.values().filter(|module| module.context == context);
    let Some(name) = modules.find_map(|module| module.functions.get(&function)) else {
        return d.refuse(Code::INVALID_HANDLE, "a launch of no function of the stream's context");
    };
    let kernel = d.kernels[name].clone();
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    let threads = block.into_iter().fold(1, u32::saturating_mul);
    let valid = (1..=1024).contains(&threads) && !grid.contains(&0) && grid_y.max(grid_z) < 1 << 16;
    d.require(valid, format_args!("a launch of {grid:?} blocks of {block:?} threads"))?;
    super::supported(extra == 0)?;

    let copy = |(index, bytes): (u64, &usize)| In::from_word(params.at(index)?).list(*bytes as u64);
    let params = (0..).zip(&kernel.param_bytes).map(copy).collect::<Outcome<_>>()?;
    let context::Context { device, peers, .. } = d.contexts[&context];
    let agent = Agent::Kernel { device, peers, since: 0 };
    d.enqueue(stream, Work::Kernel(Launch { grid, block, kernel, params, agent }), Vec::new());
    Ok(())
}

//! Modules and libraries. An image is ignored: each has every kernel and variable that was
//! registered.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::Arc;

use super::abi::{In, Out};
use super::kernel::Kernel;
use super::space::{Agent, Holder};
use super::{Driver, Outcome, State, context, packing};
use crate::Code;

/// All that outlives a session.
#[derive(Default)]
pub(crate) struct Programs {
    pub kernels: BTreeMap<String, Arc<Kernel>>,
    /// The size of each variable.
    pub variables: BTreeMap<String, u64>,
    /// The context of each module. A library has none.
    modules: BTreeMap<u64, Option<u64>>,
    functions: BTreeMap<u64, Function>,
}

impl Programs {
    pub(super) fn unload_from(&mut self, context: u64) {
        self.modules.retain(|_, owner| *owner != Some(context));
        self.functions.retain(|_, function| function.context != Some(context));
    }
}

#[derive(Clone, PartialEq)]
pub(super) struct Function {
    pub module: u64,
    name: String,
    /// A `CUkernel` has none, and runs in any.
    pub context: Option<u64>,
}

/// Which of the two kinds of handle a call takes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// `CUmodule` and `CUfunction`
    InContext,
    /// `CUlibrary` and `CUkernel`
    Anywhere,
}

impl Form {
    fn fits(self, context: Option<u64>) -> bool {
        context.is_some() == (self == Self::InContext)
    }
}

impl State {
    pub(super) fn function(&self, handle: u64) -> Option<(Function, Arc<Kernel>)> {
        let function = self.programs.functions.get(&handle)?;
        Some((function.clone(), self.programs.kernels[&function.name].clone()))
    }

    /// Asking with the wrong kind of handle is how a caller tells the two apart.
    fn kernel(&self, handle: u64, form: Form) -> Outcome<Arc<Kernel>> {
        let found = self.function(handle).filter(|(function, _)| form.fits(function.context));
        found.map(|(_, kernel)| kernel).ok_or(Code::INVALID_HANDLE)
    }

    fn module(&self, handle: u64, form: Form) -> Outcome<Option<u64>> {
        let context = self.programs.modules.get(&handle).copied();
        context.filter(|context| form.fits(*context)).ok_or(Code::INVALID_HANDLE)
    }

    pub(super) fn handle_of(&mut self, function: Function) -> u64 {
        let known = self.programs.functions.iter().find(|known| *known.1 == function);
        known.map(|known| *known.0).unwrap_or_else(|| {
            let handle = self.new_handle();
            self.programs.functions.insert(handle, function);
            handle
        })
    }

    /// The address and size of a module's variable on a device.
    pub(super) fn variable(&mut self, module: u64, device: usize, name: &str) -> Outcome<[u64; 2]> {
        let bytes = *self.programs.variables.get(name).ok_or(Code::NOT_FOUND)?;
        let key = (module, device, name.to_owned());
        if !self.variables.contains_key(&key) {
            let address = self.allocate(device, bytes, Holder::Driver)?;
            // It is as old as its module, and so older than any kernel that uses it.
            self.memory.areas.entry(address).and_modify(|area| area.born = 0);
            let zeroed = self.store(address, &vec![0; bytes as usize], Agent::Engine(device), None);
            zeroed.expect("new memory is writable");
            self.variables.insert(key.clone(), address);
        }
        Ok([self.variables[&key], bytes])
    }
}

pub(super) fn load(d: &mut Driver, form: Form, out: Out<u64>, image: In<u8>) -> Outcome {
    image.at(0)?;
    let handle = d.new_handle();
    out.put(handle)?;
    d.programs.modules.insert(handle, (form == Form::InContext).then(context::current));
    Ok(())
}

pub(super) fn unload(d: &mut Driver, module: u64) -> Outcome {
    let known = d.programs.modules.remove(&module).is_some();
    d.programs.functions.retain(|_, function| function.module != module);
    d.require(known, "unloading what is no module or library")
}

pub(super) fn function(form: Form) -> impl Fn(&mut Driver, Out<u64>, u64, In<u8>) -> Outcome {
    move |d, out, module, name| {
        let (name, context) = (name.text()?, d.module(module, form)?);
        if !d.programs.kernels.contains_key(&name) || !d.config.packing && packing::has(&name) {
            return Err(Code::NOT_FOUND);
        }
        out.put(d.handle_of(Function { module, name, context }))
    }
}

pub(super) fn kernel_function(d: &mut Driver, out: Out<u64>, kernel: u64) -> Outcome {
    d.kernel(kernel, Form::Anywhere)?;
    let mut function = d.programs.functions[&kernel].clone();
    function.context = Some(context::current());
    out.put(d.handle_of(function))
}

pub(super) fn module_of(d: &mut Driver, out: Out<u64>, function: u64) -> Outcome {
    out.put(d.function(function).ok_or(Code::INVALID_HANDLE)?.0.module)
}

pub(super) fn variable(
    form: Form,
) -> impl Fn(&mut Driver, Out<u64>, Out<u64>, u64, In<u8>) -> Outcome {
    move |d, address, size, module, name| {
        d.module(module, form)?;
        let device = d.current_device();
        let [at, bytes] = d.variable(module, device, &name.text()?)?;
        // One of the two may be null.
        address.put(at).or(size.put(bytes))
    }
}

pub(super) fn name(form: Form) -> impl Fn(&mut Driver, Out<*const c_char>, u64) -> Outcome {
    move |d, out, handle| out.put(d.kernel(handle, form)?.name.as_ptr())
}

pub(super) fn parameter(
    form: Form,
) -> impl Fn(&mut Driver, u64, u64, Out<u64>, Out<u64>) -> Outcome {
    move |d, handle, index, offset, size| {
        let kernel = d.kernel(handle, form)?;
        let place = kernel.params.get(index as usize).ok_or(Code::INVALID_VALUE)?;
        // It may be null.
        let _ = size.put(place.len() as u64);
        offset.put(place.start as u64)
    }
}

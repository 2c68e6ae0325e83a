//! Kernels and variables that C code supplies, as `include/standin.h` describes them.

use std::cell::Cell;
use std::ffi::CString;

use super::abi::{In, Param};
use super::kernel::{Fault, Launch};
use super::{Outcome, State};
use crate::Code;

/// `um_standin_symbol`
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Symbol {
    name: In<u8>,
    body: Option<extern "C" fn(&View)>,
    sizes: [usize; 16],
}

/// `um_standin_launch`, and after it what C does not see.
#[repr(C)]
struct View<'a> {
    params: *const u64,
    grid: [u32; 3],
    block: [u32; 3],
    read: unsafe extern "C" fn(&View, u64, *mut u8, usize) -> u32,
    write: unsafe extern "C" fn(&View, u64, *const u8, usize) -> u32,
    variable: extern "C" fn(&View, u64) -> u64,
    texture: extern "C" fn(&View, u64) -> u64,
    launch: &'a Launch,
    first_fault: &'a Cell<Option<Fault>>,
}

impl View<'_> {
    /// A kernel that has faulted does nothing more.
    fn attempt<T>(&self, access: impl FnOnce() -> Result<T, Fault>) -> Option<T> {
        let result = self.first_fault.take().map_or_else(access, Err);
        result.map_err(|fault| self.first_fault.set(Some(fault))).ok()
    }

    fn code(&self, access: impl FnOnce() -> Result<(), Fault>) -> u32 {
        self.attempt(access).map_or(Code::ILLEGAL_ADDRESS, |()| Code::SUCCESS).0
    }
}

unsafe extern "C" fn read(view: &View, from: u64, to: *mut u8, bytes: usize) -> u32 {
    // SAFETY: the kernel passes that many bytes of its own.
    view.code(|| view.launch.read_into(from, unsafe { std::slice::from_raw_parts_mut(to, bytes) }))
}

unsafe extern "C" fn write(view: &View, to: u64, from: *const u8, bytes: usize) -> u32 {
    // SAFETY: the kernel passes that many bytes of its own.
    view.code(|| view.launch.write(to, unsafe { std::slice::from_raw_parts(from, bytes) }))
}

extern "C" fn variable(view: &View, name: u64) -> u64 {
    let name = In::from_word(name).text().unwrap_or_default();
    view.attempt(|| view.launch.variable(&name)).unwrap_or(0)
}

extern "C" fn texture(view: &View, object: u64) -> u64 {
    view.attempt(|| view.launch.texture(object)).unwrap_or(0)
}

fn run(body: extern "C" fn(&View), launch: &Launch) -> Result<(), Fault> {
    let (first_fault, params) = (&Cell::new(None), launch.argument_addresses());
    let Launch { grid, block, .. } = *launch;
    body(&View { params, grid, block, read, write, variable, texture, launch, first_fault });
    first_fault.take().map_or(Ok(()), Err)
}

impl State {
    pub(super) fn add_symbols(&mut self, symbols: In<Symbol>) -> Outcome {
        for index in 0.. {
            let Symbol { name, body, sizes } = symbols.at(index)?;
            let Ok(name) = name.text() else { break };
            let Some(body) = body else {
                self.programs.variables.insert(name, sizes[0] as u64);
                continue;
            };
            let sizes: Vec<_> = sizes.into_iter().take_while(|size| *size > 0).collect();
            self.add_kernel(&name, &sizes, Box::new(move |launch| run(body, launch)));
        }
        Ok(())
    }

    /// Adds the symbols of the library that the settings name, once.
    pub(super) fn load_symbols(&mut self) -> Outcome {
        let Some(path) = self.config.symbols.take() else { return Ok(()) };
        let name = CString::new(&*path).map_err(|_| Code::INVALID_VALUE)?;
        // SAFETY: the test vouches for the library, which stays loaded.
        let symbols = unsafe {
            let library = libc::dlopen(name.as_ptr(), libc::RTLD_NOW);
            if library.is_null() {
                library
            } else {
                libc::dlsym(library, c"um_standin_symbols".as_ptr())
            }
        };
        self.require(!symbols.is_null(), format_args!("{path} has no um_standin_symbols"))?;
        self.add_symbols(In::from_word(symbols as u64))
    }
}

//! What is known of each kernel: its name, the sizes of its arguments, and how it has behaved.

use std::ffi::CStr;
use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::abi::{Address, Arguments, Handle, Outcome, items};
use crate::driver::{self, ask};
use crate::process::SETTINGS;

/// How to treat the launches of a kernel or a graph.
#[derive(Clone, Default)]
pub struct Conduct {
    /// The kernel's name, or that of a graph's first kernel.
    pub name: String,
    /// The same in every run.
    pub key: u64,
    pub is_graph: bool,
    /// Whether it runs with every allocation mapped.
    pub touches_all: bool,
    /// Whether it has run with nothing accessible but what it named.
    pub vetted: bool,
    /// The size of the largest allocation in which the device had left pointers for it, or 0.
    pub table_holder_bytes: u64,
    /// Which words of its arguments have been addresses in the heap.
    pub were_pointers: Vec<bool>,
}

impl Conduct {
    /// The words that lie in the heap, at places where none did before.
    pub fn novel_pointers(&mut self, words: &[u64], heap: &Range<Address>) -> Vec<u64> {
        self.were_pointers.resize(words.len().max(self.were_pointers.len()), false);
        let places = words.iter().zip(&mut self.were_pointers);
        let novel = places.filter_map(|(word, was)| {
            (heap.contains(word) && !std::mem::replace(was, true)).then_some(*word)
        });
        novel.collect()
    }
}

pub struct Kernel {
    pub conduct: Conduct,
    argument_bytes: Vec<usize>,
}

/// By handle, which is a function's or a library kernel's.
#[derive(Default)]
pub struct Kernels(FxHashMap<Handle, Kernel>);

impl Kernels {
    pub fn get(&mut self, handle: Handle) -> Outcome<&mut Kernel> {
        use std::collections::hash_map::Entry;
        Ok(match self.0.entry(handle) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(Kernel::describe(handle)?),
        })
    }

    /// After a module is unloaded, its handles may come to mean other kernels.
    pub fn forget_all(&mut self) {
        self.0.clear();
    }
}

pub fn key_of(name: &str) -> u64 {
    FxBuildHasher.hash_one(name)
}

impl Kernel {
    fn describe(handle: Handle) -> Outcome<Self> {
        let of_function = ask!(|out| cuFuncGetName(out, handle));
        let name =
            of_function.or_else(|code| ask!(|out| cuKernelGetName(out, handle)).or(Err(code)))?;
        // SAFETY: the driver gives a C string that lasts as long as the kernel.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
        let argument = match of_function {
            Ok(_) => driver::cuFuncGetParamInfo,
            Err(_) => driver::cuKernelGetParamInfo,
        };
        let size_of = |index| {
            let (mut offset, mut bytes) = (0, 0);
            // SAFETY: the pointers are to locals. Past the last argument the call fails.
            let mut ask = || unsafe { argument(handle, index, &mut offset, &mut bytes) };
            // A failure that passes must not be taken for the end.
            ask().or_else(|_| ask()).ok().map(|()| bytes)
        };
        // NCCL's kernels take their buffers from queues that its threads fill.
        let touches_all = name.contains("nccl")
            || SETTINGS.touches_all.iter().any(|part| name.contains(part.as_str()));
        let conduct = Conduct { key: key_of(&name), name, touches_all, ..Conduct::default() };
        Ok(Self { conduct, argument_bytes: (0..).map_while(size_of).collect() })
    }

    /// The aligned words of a launch's arguments.
    ///
    /// # Safety
    ///
    /// The arguments are valid for this kernel, as the launch calls require.
    pub unsafe fn words(&self, arguments: Arguments) -> Vec<u64> {
        const BUFFER: usize = 1;
        const BUFFER_BYTES: usize = 2;
        let mut words = Vec::with_capacity(self.argument_bytes.iter().sum::<usize>() / 8);
        let mut add = |bytes: &[u8]| {
            words.extend(bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)));
        };
        // SAFETY: the caller's promise. The list of keys and values ends with a key of 0.
        unsafe {
            let each = items(arguments.each, self.argument_bytes.len());
            each.iter().zip(&self.argument_bytes).for_each(|(at, bytes)| add(items(*at, *bytes)));
            let (mut entry, mut buffer, mut bytes) = (arguments.extra, 0, 0);
            while let Some(&key @ 1..) = entry.as_ref() {
                match key {
                    BUFFER => buffer = *entry.add(1),
                    BUFFER_BYTES => {
                        bytes = (*entry.add(1) as *const usize).as_ref().map_or(0, |n| *n)
                    }
                    _ => {}
                }
                entry = entry.add(2);
            }
            add(items(buffer as *const u8, bytes));
        }
        words
    }
}

//! The table of functions: their versions, their per-thread-stream forms, and `cuGetProcAddress`.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CString, c_char};
use std::sync::{Arc, LazyLock, OnceLock};

use super::abi::{Handler, In, Out, Param};
use super::{Driver, Outcome, functions};
use crate::Code;

/// What must hold before a function can be called.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Needs {
    /// Nothing; and the call is neither logged nor failed on request.
    Unlogged,
    Nothing,
    Init,
    /// A current context that is not lost.
    Context,
}

type Run = dyn Fn(&mut Driver, &[u64]) -> Outcome + Send + Sync;

#[derive(Clone)]
pub(crate) struct Function {
    pub name: &'static str,
    /// For each parameter, the bits of its word that count.
    pub widths: Vec<u64>,
    pub since: u32,
    pub needs: Needs,
    /// Whether a capture's mode can forbid it.
    pub disturbs_capture: bool,
    /// Whether the null stream means the thread's own.
    per_thread: bool,
    run: Arc<Run>,
}

/// The header lists no such calls. These wait for the device, or get or give back memory.
const DISTURB_CAPTURE: &str = "cuEventQuery cuEventSynchronize cuStreamQuery cuStreamSynchronize \
    cuMemAlloc cuMemAllocPitch cuMemAllocManaged cuMemFree cuMemHostAlloc cuMemAllocHost \
    cuMemFreeHost cuMemHostRegister cuMemHostUnregister cuMemCreate cuMemRelease cuMemUnmap";

/// Gives the address of an exported function, or 0 for one that was left out.
pub(crate) static EXPORTS: OnceLock<extern "C" fn(*const c_char) -> u64> = OnceLock::new();

thread_local!(static PER_THREAD: Cell<bool> = const { Cell::new(false) });

pub(super) fn in_per_thread_form() -> bool {
    PER_THREAD.get()
}

impl Function {
    pub(super) fn run(&self, d: &mut Driver, words: &[u64]) -> Outcome {
        PER_THREAD.set(self.per_thread);
        (self.run)(d, words)
    }

    /// The same function with the thread's own stream as the default, if `cuda.h` has one.
    fn per_thread_form(&self) -> Option<Self> {
        let family = unversioned(self.name);
        let starts = |starts: &[&str]| starts.iter().any(|start| family.starts_with(start));
        let takes_stream = family.ends_with("Async")
            || starts(&["cuStream", "cuLaunch", "cuEventRecord", "cuGraphLaunch", "cuGraphUpload"])
                && !starts(&["cuStreamCreate", "cuStreamDestroy"])
            || family == "cuGraphInstantiateWithParams";
        let suffix = match takes_stream {
            true => "_ptsz",
            false => starts(&["cuMemcpy", "cuMemset"]).then_some("_ptds")?,
        };
        let name = format!("{}{suffix}", self.name).leak();
        Some(Self { name, per_thread: true, ..self.clone() })
    }
}

pub(crate) static FUNCTIONS: LazyLock<BTreeMap<&'static str, Function>> = LazyLock::new(|| {
    let mut table = Table { functions: BTreeMap::new(), needs: Needs::Unlogged };
    functions::list(&mut table);
    let forms: Vec<_> = table.functions.values().filter_map(Function::per_thread_form).collect();
    table.functions.extend(forms.into_iter().map(|form| (form.name, form)));
    table.functions
});

/// A name without its `_v2`, `_ptsz` or the like.
pub(crate) fn unversioned(name: &str) -> &str {
    name.split_once('_').filter(|_| name.starts_with("cu")).map_or(name, |(stem, _)| stem)
}

/// The unversioned name of a function that exists.
pub(crate) fn family(name: &str) -> Option<&'static str> {
    FUNCTIONS.keys().map(|known| unversioned(known)).find(|known| *known == unversioned(name))
}

pub(super) struct Table {
    functions: BTreeMap<&'static str, Function>,
    pub needs: Needs,
}

impl Table {
    pub fn add<P, H: Handler<P>>(&mut self, name: &'static str, handler: H) -> &mut Function {
        self.functions.entry(name).or_insert(Function {
            name,
            widths: H::masks(),
            since: 0,
            needs: self.needs,
            disturbs_capture: DISTURB_CAPTURE.split(' ').any(|call| call == unversioned(name)),
            per_thread: false,
            run: Arc::new(move |d: &mut Driver, words: &[u64]| handler.run(d, words)),
        })
    }
}

/// `cuGetProcAddress_v2`: the newest form that `version` has. Not finding one is no error.
pub(super) fn address(
    d: &mut Driver,
    name: In<u8>,
    out: Out<u64>,
    version: u32,
    flags: u64,
    status: Out<u32>,
) -> Outcome {
    let (name, per_thread) = (name.text()?, flags == 2);
    if version > d.config.version || flags > 2 {
        return Err(Code::INVALID_VALUE);
    }
    let forms = FUNCTIONS.values().filter(|form| unversioned(form.name) == name);
    let forms: Vec<_> = forms.filter(|form| form.since <= d.config.version).collect();
    let known = forms.iter().filter(|form| form.since <= version);
    let best = known.max_by_key(|form| (form.since, form.per_thread == per_thread));
    let export = EXPORTS.get().expect("the stubs have called");
    let found =
        best.and_then(|form| CString::new(form.name).ok()).map_or(0, |n| export(n.as_ptr()));
    let too_old = best.is_none() && !forms.is_empty();
    // It may be null.
    let _ = status.put(if too_old { 2 } else { (found == 0).into() });
    out.put(found)
}

/// The first `cuGetProcAddress`.
pub(super) fn address_or_error(
    d: &mut Driver,
    name: In<u8>,
    out: u64,
    version: u32,
    flags: u64,
) -> Outcome {
    address(d, name, Out::from_word(out), version, flags, Out::from_word(0))?;
    (In::<u64>::from_word(out).at(0)? != 0).then_some(()).ok_or(Code::NOT_FOUND)
}

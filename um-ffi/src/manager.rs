//! Managers: their settings, budgets and lifetime.

use std::ffi::{CStr, c_char, c_int};

use um::{Builder, Manager};

use crate::args::{self, Growing, filling, returning};
use crate::handle::Table;
use crate::hooks;
use crate::status::{Failure, Outcome, Status, guarded};

/// A budget on one or more devices, and the buffers that share it.
pub struct ManagerHandle {}

pub(crate) static MANAGERS: Table<ManagerHandle, Manager> = Table::new("manager");

/// For `um_options.depth`: no frames in flight, which gives the textbook miss counts.
pub const UM_DEPTH_NONE: i32 = -1;

/// More devices than any machine has. It bounds what is read before the back end checks the list.
const MAX_LISTED_DEVICES: usize = 1024;

/// A manager's settings. A field that is zero or null has its default.
#[repr(C)]
pub struct Options {
    /// `sizeof(um_options)`.
    size: usize,
    /// "auto", "sim", "cuda" or "cuda-managed". Default: `UM_BACKEND`, or "auto".
    backend: *const c_char,
    /// The most bytes to hold on each device. Default: `UM_BUDGET`, or what is free less headroom.
    budget: u64,
    /// A power of two. By default it follows from the budget.
    page_size: u64,
    /// The eviction policy's name. Default: "auto".
    policy: *const c_char,
    /// The prefetcher's name. Default: "auto".
    prefetch: *const c_char,
    /// The CUDA ordinals of device 0, device 1 and so on. Default: ordinal 0 alone.
    devices: *const c_int,
    /// The length of `devices`.
    device_count: usize,
    /// The most host memory to hold. By default it follows from RAM and cgroups.
    host_limit: u64,
    /// The most host memory to pin for files. Default: half of the host limit.
    pinned_limit: u64,
    /// For the policy's random choices.
    seed: u64,
    /// A file to record the run to, for `um replay`. Default: `UM_RECORD`, or none.
    record: *const c_char,
    /// How many frames to keep in flight, or `UM_DEPTH_NONE`. Default: 4.
    depth: i32,
    /// 1 makes every operation wait for the device, for debugging. Default: `UM_SYNCHRONOUS`.
    synchronous: i32,
    /// A folder for the pages that the host limit has no room for. Default: `UM_SPILL_DIR`, or none.
    spill_dir: *const c_char,
    /// Whether to pack the pages that do not fit: "auto", "on" or "off". Default: `UM_PACK`, or "auto".
    pack: *const c_char,
}

// SAFETY: whole words and two adjacent half words, all of them numbers or raw pointers.
unsafe impl Growing for Options {
    const NAME: &str = "um_options";
    const FIRST_SIZE: usize = 104;
}

impl Options {
    /// # Safety
    ///
    /// Its pointers are null or valid.
    unsafe fn builder(&self) -> Outcome<Builder> {
        // SAFETY: the caller's promise.
        let (names, [record, spill_dir]) = unsafe {
            let names = [self.backend, self.policy, self.prefetch, self.pack]
                .map(|name| args::string(name));
            (names, [self.record, self.spill_dir].map(|path| args::string(path)))
        };
        let [backend, policy, prefetch, pack] = names.map(|name| name.map(CStr::to_string_lossy));
        let set = |number: u64| (number != 0).then_some(number);
        let depth = match self.depth {
            0 => None,
            UM_DEPTH_NONE => Some(0),
            frames @ 1.. => Some(frames as usize),
            other => return Err(Failure::invalid(format!("a depth of {other} is negative"))),
        };

        let mut builder = Builder::new().seed(self.seed);
        builder = with(builder, backend.map(|name| name.parse()).transpose()?, Builder::backend);
        builder = with(builder, pack.map(|name| name.parse()).transpose()?, Builder::pack);
        builder = with(builder, policy.as_deref(), Builder::policy);
        builder = with(builder, prefetch.as_deref(), Builder::prefetch);
        builder = with(builder, record.map(args::path), Builder::record);
        builder = with(builder, spill_dir.map(args::path), Builder::spill_dir);
        builder = with(builder, set(self.budget), Builder::budget);
        builder = with(builder, set(self.page_size), Builder::page_size);
        builder = with(builder, set(self.host_limit), Builder::host_limit);
        builder = with(builder, set(self.pinned_limit), Builder::pinned_limit);
        builder = with(builder, depth, Builder::depth);
        builder = with(builder, (self.synchronous != 0).then_some(true), Builder::synchronous);
        // SAFETY: the caller's promise.
        Ok(with(builder, unsafe { self.ordinals() }?, Builder::devices))
    }

    /// # Safety
    ///
    /// `devices` is null or has `device_count` items.
    unsafe fn ordinals(&self) -> Outcome<Option<Vec<usize>>> {
        let count = self.device_count;
        if count == 0 && self.devices.is_null() {
            return Ok(None);
        }
        args::check_pointer(self.devices, "devices")?;
        if count > MAX_LISTED_DEVICES {
            return Err(Failure::invalid(format!(
                "{count} devices are more than a manager can have"
            )));
        }
        // SAFETY: the caller's promise.
        let listed = unsafe { std::slice::from_raw_parts(self.devices, count) };
        listed.iter().map(|ordinal| Ok(Some(args::device(*ordinal)?.0))).collect()
    }
}

fn with<T>(builder: Builder, value: Option<T>, set: fn(Builder, T) -> Builder) -> Builder {
    match value {
        Some(value) => set(builder, value),
        None => builder,
    }
}

/// What a manager settled on.
#[repr(C)]
pub struct Info {
    /// `sizeof(um_info)`.
    size: usize,
    /// "sim", "cuda" or "cuda-managed". The text is never freed.
    backend: *const c_char,
    /// In bytes.
    page_size: u64,
    /// The most host memory that it may hold.
    host_limit: u64,
    /// How many devices it has.
    device_count: i32,
    /// 0 where the driver also moves pages, so that the statistics are estimates.
    exact: i32,
}

// SAFETY: four words and two half words, all of them numbers or raw pointers.
unsafe impl Growing for Info {
    const NAME: &str = "um_info";
    const FIRST_SIZE: usize = 40;
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn um_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Makes a manager. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_manager_create(
    options: *const Options,
    manager: *mut *mut ManagerHandle,
) -> Status {
    // SAFETY: the header's contract.
    unsafe {
        returning(manager, "manager", || {
            let builder =
                if options.is_null() { Builder::new() } else { args::read(options)?.builder()? };
            Ok(MANAGERS.insert(builder.build()?))
        })
    }
}

/// Ends the handle. The manager lives on until its last buffer is freed.
#[unsafe(no_mangle)]
pub extern "C" fn um_manager_destroy(manager: *mut ManagerHandle) -> Status {
    guarded(|| MANAGERS.take(manager).map(drop))
}

/// Fills `info`, whose `size` the caller has set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_manager_info(manager: *mut ManagerHandle, info: *mut Info) -> Status {
    let describe = |manager: Manager| {
        let mut names = [c"sim", c"cuda", c"cuda-managed"].into_iter();
        let backend = names.find(|name| name.to_bytes() == manager.backend().as_bytes());
        Info {
            size: 0,
            backend: backend.unwrap_or_default().as_ptr(),
            page_size: manager.page_size(),
            host_limit: manager.host_limit(),
            device_count: manager.device_count() as i32,
            exact: manager.is_exact().into(),
        }
    };
    // SAFETY: the header's contract.
    unsafe { filling(info, || MANAGERS.get(manager).map(describe)) }
}

/// A device's budget in effect: whole pages, and less than was set if others have taken the card.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_get_budget(
    manager: *mut ManagerHandle,
    device: c_int,
    bytes: *mut u64,
) -> Status {
    let budget = || Ok(MANAGERS.get(manager)?.budget(args::device(device)?)?);
    // SAFETY: the header's contract.
    unsafe { returning(bytes, "bytes", budget) }
}

/// Changes a device's budget, and frees the memory beyond it. It cannot go below what is leased,
/// pinned or always mapped there.
#[unsafe(no_mangle)]
pub extern "C" fn um_set_budget(manager: *mut ManagerHandle, device: c_int, bytes: u64) -> Status {
    guarded(|| Ok(MANAGERS.get(manager)?.set_budget(args::device(device)?, bytes)?))
}

/// Waits for every migration, and for all work on the manager's devices.
#[unsafe(no_mangle)]
pub extern "C" fn um_synchronize(manager: *mut ManagerHandle) -> Status {
    guarded(|| Ok(MANAGERS.get(manager)?.synchronize()?))
}

/// Ends the recording, if there is one, and reports any failure to write it. The end of the manager
/// ends it too; the end of the process does not.
#[unsafe(no_mangle)]
pub extern "C" fn um_finish_recording(manager: *mut ManagerHandle) -> Status {
    guarded(|| Ok(MANAGERS.get(manager)?.finish_recording()?))
}

/// Makes the allocator hooks use this manager on each CUDA device that it has, and keep it alive.
/// A device with none set gets a manager with the environment's settings at its first allocation.
#[unsafe(no_mangle)]
pub extern "C" fn um_set_hook_manager(manager: *mut ManagerHandle) -> Status {
    guarded(|| MANAGERS.get(manager).map(hooks::set_manager))
}

//! Memory protection keys, which let the host and each device have different rights to one page.
//!
//! A page has one key and a process has 15, so the process gets one for each set of users among
//! the host and two devices, once. A thread's rights are bits in its PKRU register.

use std::sync::OnceLock;

use um_core::backend::Locations;
use um_core::{Device, Location};

const USERS: [Location; 3] =
    [Location::Host, Location::Device(Device(0)), Location::Device(Device(1))];

pub(crate) struct Keys {
    /// The key for each set of `USERS`, as a bit mask. Everybody, and nobody, have key 0.
    by_set: [u8; 8],
    /// Where PKRU is in a signal frame's register area.
    frame_offset: usize,
}

static KEYS: OnceLock<Option<Keys>> = OnceLock::new();

impl Keys {
    pub(crate) const DEVICES: usize = USERS.len() - 1;

    /// The process's keys, if the machine has enough.
    pub(crate) fn allocate() -> Option<&'static Self> {
        let allocate = || {
            let mut keys = Self { by_set: [0; 8], frame_offset: cpu::frame_offset()? };
            for set in 1..7 {
                const DISABLE_ACCESS: usize = 1;
                // SAFETY: the call takes no pointer, and a new key guards no page.
                let key = unsafe { libc::syscall(libc::SYS_pkey_alloc, 0usize, DISABLE_ACCESS) };
                let Ok(key) = u8::try_from(key) else {
                    for key in &keys.by_set[1..set] {
                        // SAFETY: the key is ours and guards no page.
                        unsafe { libc::syscall(libc::SYS_pkey_free, usize::from(*key)) };
                    }
                    return None;
                };
                keys.by_set[set] = key;
            }
            Some(keys)
        };
        KEYS.get_or_init(allocate).as_ref()
    }

    /// The keys, if they were allocated. Safe in a signal handler.
    pub(crate) fn allocated() -> Option<&'static Self> {
        KEYS.get()?.as_ref()
    }

    /// The key that admits exactly `users`.
    pub(crate) fn admitting(&self, users: Locations) -> u8 {
        let bits = USERS.iter().enumerate().filter(|(_, user)| users.contains(**user));
        self.by_set[bits.map(|(bit, _)| 1 << bit).sum::<usize>()]
    }

    /// The PKRU bits that must be clear for `user`.
    fn rights(&self, user: Location) -> u32 {
        let bit = match user {
            Location::Host => 1,
            Location::Device(device) => 2 << device.0,
        };
        let mut rights = 0;
        for set in 1..7 {
            if set & bit != 0 {
                rights |= 3 << (2 * self.by_set[set]);
            }
        }
        rights
    }

    /// Gives this thread the rights of `user` and no others, whatever it inherited.
    pub(crate) fn assume(&self, user: Location) {
        const DENY_ACCESS: u32 = 0x5555_5555;
        let ours = USERS.iter().fold(0, |all, user| all | self.rights(*user));
        cpu::update(self, |pkru| (pkru | (ours & DENY_ACCESS)) & !self.rights(user));
    }

    /// Runs `call` with this thread admitted to the pages that have `key`.
    pub(crate) fn borrowing(&self, key: u8, call: impl FnOnce()) {
        let mut own = 0;
        cpu::update(self, |pkru| {
            own = pkru;
            pkru & !(3 << (2 * key))
        });
        call();
        cpu::update(self, |_| own);
    }

    /// Adds the rights of `user` to an interrupted thread, and says whether it lacked any. Threads
    /// older than the keys do, and a change to the register itself is undone when a handler returns.
    ///
    /// # Safety
    ///
    /// `context` must be the running signal handler's.
    pub(crate) unsafe fn admit(&self, context: *mut libc::ucontext_t, user: Location) -> bool {
        // SAFETY: the caller's promise.
        unsafe { cpu::clear_in_frame(context, self.frame_offset, self.rights(user)) }
    }
}

#[cfg(target_arch = "x86_64")]
mod cpu {
    use std::arch::asm;
    use std::arch::x86_64::__cpuid_count;

    const PKRU_STATE: u64 = 1 << 9;

    // `__cpuid_count` is a safe function in newer compilers only.
    #[allow(unused_unsafe)]
    pub(super) fn frame_offset() -> Option<usize> {
        const ENABLED_BY_OS: u32 = 1 << 4;
        // SAFETY: every x86-64 CPU has the instruction, and the highest leaf is checked first.
        let leaf = |leaf, sub_leaf| unsafe { __cpuid_count(leaf, sub_leaf) };
        (leaf(0, 0).eax >= 0xD && leaf(7, 0).ecx & ENABLED_BY_OS != 0)
            .then(|| leaf(0xD, 9).ebx as usize)
    }

    pub(super) fn update(_proof: &super::Keys, change: impl FnOnce(u32) -> u32) {
        let old: u32;
        // SAFETY: keys exist, so the CPU has both instructions. Callers change only the bits of
        // our keys, whose faults the handler serves.
        unsafe {
            asm!("rdpkru", in("ecx") 0, out("eax") old, out("edx") _, options(nostack));
            asm!("wrpkru", in("eax") change(old), in("ecx") 0, in("edx") 0, options(nostack));
        }
    }

    pub(super) unsafe fn clear_in_frame(
        context: *mut libc::ucontext_t,
        offset: usize,
        bits: u32,
    ) -> bool {
        const SAVED_FEATURES: usize = 472;
        const XSTATE_BV: usize = 512;
        // SAFETY: with keys enabled, the kernel saves an XSAVE area in every signal frame, and the
        // area holds PKRU at `offset` if its list of features says so.
        unsafe {
            let area = (*context).uc_mcontext.fpregs.cast::<u8>();
            if area.is_null() || *area.add(SAVED_FEATURES).cast::<u64>() & PKRU_STATE == 0 {
                return false;
            }
            let (in_use, pkru) =
                (area.add(XSTATE_BV).cast::<u64>(), area.add(offset).cast::<u32>());
            let old = if *in_use & PKRU_STATE == 0 { 0 } else { *pkru };
            *pkru = old & !bits;
            *in_use |= PKRU_STATE;
            old & bits != 0
        }
    }
}

/// Other CPUs get no keys, so only `frame_offset` is ever called.
#[cfg(not(target_arch = "x86_64"))]
mod cpu {
    pub(super) fn frame_offset() -> Option<usize> {
        None
    }

    pub(super) fn update(_: &super::Keys, _: impl FnOnce(u32) -> u32) {}

    pub(super) unsafe fn clear_in_frame(_: *mut libc::ucontext_t, _: usize, _: u32) -> bool {
        false
    }
}

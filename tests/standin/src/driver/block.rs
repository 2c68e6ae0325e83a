//! The host mappings that stand in for every kind of memory. Each is unmapped when dropped.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::LazyLock;

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE};

use super::Outcome;
use crate::{Code, POISON};

pub(super) const CPU_PAGE: u64 = 4096;
pub(super) const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const TILE: u64 = 4 << 20;
/// Past this, tiles would use up the process's mappings.
const LARGEST: u64 = 64 << 30;

/// Private mappings of this file read as poison and cost nothing until they are written.
static POISON_TILE: LazyLock<File> = LazyLock::new(|| {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"poison".as_ptr(), libc::MFD_CLOEXEC) };
    assert!(descriptor >= 0, "memfd_create failed");
    // SAFETY: the descriptor is open and has no other owner.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(&vec![POISON; TILE as usize]).expect("a memfd takes 4 MiB");
    file
});

pub(super) struct Block {
    pub start: u64,
    pub bytes: u64,
}

impl Block {
    fn new(bytes: u64, protection: i32, flags: i32) -> Outcome<Self> {
        let flags = flags | MAP_ANONYMOUS | MAP_NORESERVE;
        // SAFETY: a new mapping at an address of the kernel's choice.
        let start =
            unsafe { libc::mmap(std::ptr::null_mut(), bytes as _, protection, flags, -1, 0) };
        Ok(Self { start: mapped(start)?, bytes })
    }

    /// Addresses that the CPU cannot touch.
    pub fn addresses(bytes: u64) -> Outcome<Self> {
        Self::new(bytes, PROT_NONE, MAP_PRIVATE)
    }

    /// Poisoned memory.
    pub fn private(bytes: u64) -> Outcome<Self> {
        let block =
            Self::addresses(Some(bytes).filter(|n| *n <= LARGEST).ok_or(Code::OUT_OF_MEMORY)?)?;
        let (flags, tile) = (MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, POISON_TILE.as_raw_fd());
        for offset in (0..bytes).step_by(TILE as usize) {
            let (at, length) = ((block.start + offset) as _, TILE.min(bytes - offset) as _);
            // SAFETY: it replaces part of the block just made.
            mapped(unsafe { libc::mmap(at, length, READ_WRITE, flags, tile, 0) })?;
        }
        Ok(block)
    }

    /// Poisoned memory that can also be [shown](Self::show) at other addresses.
    pub fn shared(bytes: u64) -> Outcome<Self> {
        let block = Self::new(bytes, READ_WRITE, MAP_SHARED)?;
        // SAFETY: the block just made.
        unsafe { std::ptr::write_bytes(block.start as *mut u8, POISON, bytes as usize) };
        Ok(block)
    }

    /// Maps the start of `shared` at `address` in this block.
    pub fn show(&self, address: u64, bytes: u64, shared: &Block) -> Outcome {
        assert!(self.holds(address, bytes) && bytes <= shared.bytes);
        let (flags, at) = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, address as *mut libc::c_void);
        // SAFETY: an old size of 0 duplicates a shared mapping; the target is part of this block.
        mapped(unsafe { libc::mremap(shared.start as _, 0, bytes as _, flags, at) }).map(drop)
    }

    /// Undoes [`show`](Self::show).
    pub fn hide(&self, address: u64, bytes: u64) {
        assert!(self.holds(address, bytes));
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
        // SAFETY: it replaces part of this block.
        let start = unsafe { libc::mmap(address as _, bytes as _, PROT_NONE, flags, -1, 0) };
        mapped(start).expect("the process has mappings left");
    }

    pub fn protect(&self, address: u64, bytes: u64, protection: i32) {
        assert!(self.holds(address, bytes));
        // SAFETY: part of this block, which no Rust reference of ours points into.
        assert_eq!(unsafe { libc::mprotect(address as _, bytes as _, protection) }, 0);
    }

    fn holds(&self, address: u64, bytes: u64) -> bool {
        self.start <= address && address + bytes <= self.start + self.bytes
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: this block owns the mapping.
        unsafe { libc::munmap(self.start as _, self.bytes as _) };
    }
}

fn mapped(start: *mut libc::c_void) -> Outcome<u64> {
    if start == libc::MAP_FAILED { Err(Code::OUT_OF_MEMORY) } else { Ok(start as u64) }
}

/// Whether the process can read the byte at `address`, or write it, without finding out by a fault.
pub(super) fn cpu_can(address: u64, write: bool) -> bool {
    let page = (address & !(CPU_PAGE - 1)) as _;
    let advice = if write { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: this advice changes no content. Kernels that lack it refuse even a length of 0.
    unsafe { libc::madvise(page, 1, advice) == 0 || libc::madvise(page, 0, advice) != 0 }
}

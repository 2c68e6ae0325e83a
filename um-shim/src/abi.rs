//! The driver's types, as far as they are read here. Handles and addresses are plain numbers, and
//! enumerations are integers, since a newer driver has values that no list has.

/// A `CUdeviceptr`, or a host pointer.
pub type Address = u64;
/// A context, stream, event, function, graph, node or pool.
pub type Handle = usize;

/// A `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Code(pub u32);

impl Code {
    pub const SUCCESS: Self = Self(0);
    pub const INVALID_VALUE: Self = Self(1);
    pub const OUT_OF_MEMORY: Self = Self(2);
    pub const DEINITIALIZED: Self = Self(4);
    pub const NOT_READY: Self = Self(600);
    pub const ILLEGAL_ADDRESS: Self = Self(700);
    pub const NOT_SUPPORTED: Self = Self(801);

    pub fn result(self) -> Outcome {
        if self == Self::SUCCESS { Ok(()) } else { Err(self) }
    }
}

pub type Outcome<T = ()> = Result<T, Code>;

pub const LEGACY_STREAM: Handle = 1;
pub const PER_THREAD_STREAM: Handle = 2;

/// The items of an array that the program passed.
///
/// # Safety
///
/// `first` is null, or points to `count` items that stay as they are while the result is used.
pub unsafe fn items<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if first.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}

/// Where one end of a 2D or 3D copy is.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Memory {
    kind: u32,
    host: Address,
    device: Address,
    array: Handle,
}

impl Memory {
    /// Its address, unless it is an array. The driver goes by the address whatever it is called.
    fn address(&self) -> Option<Address> {
        match self.kind {
            1 => Some(self.host),
            2 | 4 => Some(self.device),
            _ => None,
        }
    }
}

#[repr(C)]
pub struct End2d {
    x: u64,
    y: u64,
    memory: Memory,
    pitch: u64,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Copy2d {
    ends: [End2d; 2],
    width: u64,
    height: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct End3d {
    x: u64,
    y: u64,
    z: u64,
    level: u64,
    memory: Memory,
    context: Handle,
    pitch: u64,
    height: u64,
}

/// `CUDA_MEMCPY3D`, and `CUDA_MEMCPY3D_PEER`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Copy3d {
    ends: [End3d; 2],
    width: u64,
    height: u64,
    depth: u64,
}

/// The bytes from the first to the last that a copy or a memset touches.
#[derive(Clone, Copy)]
pub struct Extent {
    pub start: Address,
    pub bytes: u64,
}

impl Extent {
    pub fn rows(start: Address, pitch: u64, width: u64, rows: u64) -> Self {
        let last = rows.checked_sub(1).filter(|_| width > 0);
        Self { start, bytes: last.map_or(0, |n| n.saturating_mul(pitch).saturating_add(width)) }
    }
}

/// A copy with rows.
pub trait Pitched {
    /// Its source and its destination, where they are not arrays.
    fn extents(&self) -> [Option<Extent>; 2];
}

impl Pitched for Copy2d {
    fn extents(&self) -> [Option<Extent>; 2] {
        let end =
            |&End2d { x, y, memory, pitch }| End3d { x, y, memory, pitch, ..End3d::default() };
        let ends = self.ends.each_ref().map(end);
        Copy3d { ends, width: self.width, height: self.height, depth: 1 }.extents()
    }
}

impl Pitched for Copy3d {
    fn extents(&self) -> [Option<Extent>; 2] {
        self.ends.map(|end| {
            let row = end.z.saturating_mul(end.height).saturating_add(end.y);
            let offset = row.saturating_mul(end.pitch).saturating_add(end.x);
            let rows = Extent::rows(0, end.height, self.height, self.depth).bytes;
            let start = end.memory.address()?.saturating_add(offset);
            Some(Extent::rows(start, end.pitch, self.width, rows))
        })
    }
}

/// `CUmemcpy3DOperand`.
#[repr(C)]
pub struct Operand {
    kind: u32,
    address: Address,
    rest: [u64; 3],
}

impl Operand {
    pub fn address(&self) -> Option<Address> {
        (self.kind == 1).then_some(self.address)
    }
}

/// `CUDA_MEMCPY3D_BATCH_OP`. Its sizes count an array's elements, so only its addresses are used.
#[repr(C)]
pub struct BatchCopy3d {
    pub ends: [Operand; 2],
    rest: [u64; 4],
}

/// `CUmemDecompressParams`.
#[repr(C)]
pub struct Decompression {
    sizes: [u64; 2],
    pub addresses: [Address; 3],
    rest: [u64; 3],
}

/// `CUstreamBatchMemOpParams`.
#[repr(C)]
pub struct MemoryOperation {
    kind: u32,
    words: [u64; 5],
}

impl MemoryOperation {
    pub fn address(&self) -> Option<Address> {
        match self.kind {
            1 | 2 | 4 | 5 => Some(self.words[0]),
            8 => Some(self.words[1]),
            _ => None,
        }
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    shape: [u32; 7],
    pub stream: Handle,
}

/// A kernel's arguments, in either of the two ways to pass them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Arguments {
    /// A pointer to each one.
    pub each: *const *const u8,
    /// A list of keys and values that names one buffer.
    pub extra: *const usize,
}

/// The first version of `CUDA_KERNEL_NODE_PARAMS`.
#[repr(C)]
pub struct KernelNodeV1 {
    pub function: Handle,
    shape: [u32; 7],
    pub arguments: Arguments,
}

/// `CUDA_KERNEL_NODE_PARAMS`.
#[repr(C)]
pub struct KernelNode {
    pub v1: KernelNodeV1,
    /// What runs if the function is null.
    pub kernel: Handle,
    context: Handle,
}

/// `CUDA_MEMSET_NODE_PARAMS`.
#[repr(C)]
pub struct MemsetNode {
    pub to: Address,
    rest: [u64; 4],
}

/// `CUDA_BATCH_MEM_OP_NODE_PARAMS`.
#[repr(C)]
pub struct MemoryOperationsNode {
    context: Handle,
    pub count: u32,
    pub operations: *const MemoryOperation,
    flags: u32,
}

/// `CUDA_MEMCPY_NODE_PARAMS`.
#[repr(C)]
pub struct CopyNode {
    head: [u64; 2],
    pub copy: Copy3d,
}

/// `CUgraphNodeParams`.
#[repr(C)]
pub struct AnyNode {
    pub kind: u32,
    reserved: [u32; 3],
    pub body: [u64; 29],
}

/// `CUDA_RESOURCE_DESC`.
#[repr(C)]
pub struct Resource {
    kind: u32,
    address: Address,
}

impl Resource {
    /// The address of linear or pitched memory.
    pub fn address(&self) -> Option<Address> {
        matches!(self.kind, 2 | 3).then_some(self.address)
    }
}

/// `CUmemPoolProps`.
#[repr(C)]
pub struct PoolProperties {
    kind: u32,
    handle_types: u32,
    location_kind: u32,
    location: i32,
    security: usize,
    most_bytes: u64,
    usage: u16,
}

impl PoolProperties {
    /// Its device, if it is ordinary device memory that no other process can share.
    pub fn plain_device(&self) -> Option<i32> {
        let plain = (self.kind, self.handle_types, self.location_kind) == (1, 0, 1);
        (plain && self.most_bytes == 0 && self.usage == 0).then_some(self.location)
    }
}

const _: () = {
    assert!(size_of::<Copy2d>() == 128 && size_of::<Copy3d>() == 200);
    assert!(size_of::<BatchCopy3d>() == 112 && size_of::<Decompression>() == 64);
    assert!(size_of::<MemoryOperation>() == 48 && size_of::<KernelNode>() == 72);
};

//! The back ends under test, and what each offers.

use um::Backend;

use self::needs::*;

/// What a case can ask of a target.
pub mod needs {
    pub const ANY: u32 = 0;
    /// Residency and counts are exact, and the budget is hard.
    pub const EXACT: u32 = 1;
    /// Host memory can be mapped in place.
    pub const IN_PLACE: u32 = 1 << 1;
    /// Views and leases can be open at once.
    pub const CONCURRENT: u32 = 1 << 2;
    pub const TWO_DEVICES: u32 = 1 << 3;
    pub const PEERS: u32 = 1 << 4;
    pub const UNIFIED: u32 = 1 << 5;
    pub const CUDA: u32 = 1 << 6;
    pub const STAND_IN: u32 = 1 << 7;
    /// The driver registers a read-only mapping of a file.
    pub const REGISTERS: u32 = 1 << 8;
    /// Packing is on.
    pub const PACKS: u32 = 1 << 9;
    /// Packing is off, so that counts do not depend on the data.
    pub const PLAIN: u32 = 1 << 10;
}

pub struct Target {
    pub name: &'static str,
    pub backend: Backend,
    /// The stand-in driver's settings.
    pub driver: &'static str,
    offers: u32,
}

const MODERN: u32 = IN_PLACE | CONCURRENT | TWO_DEVICES | PEERS;
const PACKED: u32 = EXACT | IN_PLACE | CONCURRENT | PACKS;
const ON_STAND_IN: u32 = CUDA | STAND_IN | TWO_DEVICES;

pub static TARGETS: &[Target] = &[
    Target { name: "sim", backend: Backend::Sim, driver: "", offers: MODERN | EXACT | UNIFIED },
    Target {
        name: "cuda",
        backend: Backend::Cuda,
        driver: "",
        offers: ON_STAND_IN | MODERN | EXACT | REGISTERS,
    },
    Target {
        name: "cuda_old",
        backend: Backend::Cuda,
        driver: "version=12020,host_handles=0,peer=0,read_only_register=0",
        offers: ON_STAND_IN | EXACT | CONCURRENT,
    },
    Target {
        name: "cuda_staged",
        backend: Backend::Cuda,
        driver: "register=0,peer=0",
        offers: ON_STAND_IN | EXACT | CONCURRENT | IN_PLACE,
    },
    Target {
        name: "managed",
        backend: Backend::CudaManaged,
        driver: "",
        offers: ON_STAND_IN | MODERN | UNIFIED | REGISTERS,
    },
    Target {
        name: "managed_basic",
        backend: Backend::CudaManaged,
        driver: "version=12020,concurrent=0,peer=0,register=0",
        offers: ON_STAND_IN | IN_PLACE | UNIFIED,
    },
    Target { name: "gpu", backend: Backend::Cuda, driver: "", offers: CUDA | MODERN | EXACT },
    Target { name: "sim_packed", backend: Backend::Sim, driver: "", offers: PACKED | UNIFIED },
    Target {
        name: "cuda_packed",
        backend: Backend::Cuda,
        driver: "packing=1",
        offers: PACKED | CUDA | STAND_IN,
    },
    Target { name: "gpu_packed", backend: Backend::Cuda, driver: "", offers: PACKED | CUDA },
];

/// A process loads one driver, so it tests either the real card or everything else.
pub fn on_real_card() -> bool {
    std::env::var_os("UM_TEST_GPU").is_some_and(|value| value == "1")
}

impl Target {
    pub fn suits(&self, needs: u32) -> bool {
        let plain = if self.offers & PACKS == 0 { PLAIN } else { 0 };
        (self.offers | plain) & needs == needs
    }

    pub fn is_real(&self) -> bool {
        self.suits(CUDA) && !self.suits(STAND_IN)
    }

    pub fn can_run(&self, needs: u32) -> bool {
        let one_card = || um::cuda::cudarc::driver::CudaContext::device_count().unwrap_or(0) < 2;
        self.is_real() == on_real_card()
            && !(self.is_real() && needs & TWO_DEVICES != 0 && one_card())
    }
}

//! Making a manager.

use std::path::PathBuf;
use std::sync::Arc;

use um_core::{Choice, Config, SpillFile, host};
use um_sim::SimOptions;

use crate::policy::Policy;
use crate::prefetch::Prefetcher;
use crate::{Backend, Device, Error, ErrorKind, Manager, Pack, Result, parse_size, recordings};

/// The settings of a [`Manager`]. Every one has a default.
///
/// Some that are left unset are taken from the environment: `UM_BACKEND`, `UM_BUDGET`, `UM_PACK`,
/// `UM_SPILL_DIR`, `UM_RECORD` (a path; a process's later managers add `.2`, `.3` and so on) and
/// `UM_SYNCHRONOUS=1`.
///
/// ```
/// let manager = um::Builder::new().backend(um::Backend::Sim).budget(16 << 20).build()?;
/// assert_eq!(manager.page_size(), 64 << 10);
/// # Ok::<(), um::Error>(())
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct Builder {
    config: Config,
    backend: Option<Backend>,
    ordinals: Option<Vec<usize>>,
    host_limit: Option<u64>,
    pinned_limit: Option<u64>,
    spill_dir: Option<PathBuf>,
    pack: Option<Pack>,
    synchronous: Option<bool>,
    record: Option<recordings::Target>,
    sim: SimOptions,
}

impl Builder {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The back end; [`Backend::Auto`] by default.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// The CUDA ordinals of the devices, which become `Device(0)`, `Device(1)` and so on; `[0]` by
    /// default. The simulator makes as many devices as are listed.
    pub fn devices(self, ordinals: impl IntoIterator<Item = usize>) -> Self {
        Self { ordinals: Some(ordinals.into_iter().collect()), ..self }
    }

    /// The most memory to hold on each device, in bytes. By default, what is free less headroom.
    pub fn budget(mut self, bytes: u64) -> Self {
        self.config.budget = Some(bytes);
        self
    }

    /// One device's budget, where it differs from the others'.
    pub fn device_budget(mut self, device: Device, bytes: u64) -> Self {
        self.config.device_budgets.push((device, bytes));
        self
    }

    /// The page size, a power of two. By default it follows from the budget.
    pub fn page_size(mut self, bytes: u64) -> Self {
        self.config.page_bytes = Some(bytes);
        self
    }

    /// A built-in eviction policy, one of [`policy::names`](crate::policy::names); `auto` by default.
    pub fn policy(mut self, name: &str) -> Self {
        self.config.policy = Choice::named(name);
        self
    }

    /// A policy of your own. `make` is called once for each device, and `name` is for reports.
    pub fn custom_policy<P: Policy + 'static>(
        mut self,
        name: &str,
        make: impl Fn() -> P + Send + Sync + 'static,
    ) -> Self {
        self.config.policy =
            Choice { name: name.into(), make: Some(Arc::new(move || Box::new(make()))) };
        self
    }

    /// A built-in prefetcher, one of [`prefetch::names`](crate::prefetch::names); `auto` by default.
    pub fn prefetch(mut self, name: &str) -> Self {
        self.config.prefetch = Choice::named(name);
        self
    }

    /// A prefetcher of your own. `make` is called once for each device, and `name` is for reports.
    pub fn custom_prefetch<P: Prefetcher + 'static>(
        mut self,
        name: &str,
        make: impl Fn() -> P + Send + Sync + 'static,
    ) -> Self {
        self.config.prefetch =
            Choice { name: name.into(), make: Some(Arc::new(move || Box::new(make()))) };
        self
    }

    /// How many frames to keep in flight, so that copies overlap kernels; 4 by default, and at most
    /// a quarter of the budget. 0 gives the textbook miss counts.
    pub fn depth(mut self, frames: usize) -> Self {
        self.config.depth = frames;
        self
    }

    /// The seed for the policy's random choices.
    pub fn seed(mut self, seed: u64) -> Self {
        self.config.seed = seed;
        self
    }

    /// The most host memory to hold: pages, all that is pinned, and views of files. Past it pages
    /// [spill](Self::spill_dir), or calls fail with [`ErrorKind::OutOfHostMemory`]. By default, nine
    /// tenths of what RAM and cgroups leave.
    pub fn host_limit(self, bytes: u64) -> Self {
        Self { host_limit: Some(bytes), ..self }
    }

    /// The most host memory to pin for files and adopted memory. A file within it is copied straight
    /// from the page cache, and a larger one through a small ring. By default, half of the host
    /// limit.
    pub fn pinned_limit(self, bytes: u64) -> Self {
        Self { pinned_limit: Some(bytes), ..self }
    }

    /// A folder on a disk, for the pages that the host limit has no room for. The file there is
    /// private and has no name, so it goes with the process. `cuda-managed` cannot spill.
    pub fn spill_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { spill_dir: Some(folder.into()), ..self }
    }

    /// Whether to pack the pages that do not fit; [`Pack::Auto`] by default.
    pub fn pack(self, pack: Pack) -> Self {
        Self { pack: Some(pack), ..self }
    }

    /// Makes every operation wait for the device, so that a failure shows where it is caused.
    pub fn synchronous(self, on: bool) -> Self {
        Self { synchronous: Some(on), ..self }
    }

    /// Records the run to a file, for `um replay`. If another process is recording to it, such as
    /// this one's parent, `.pid` and this process's number are added to the name. If a manager of
    /// this process is, its recording moves to such a name.
    pub fn record(self, path: impl Into<PathBuf>) -> Self {
        Self { record: Some(recordings::Target::Path(path.into())), ..self }
    }

    /// Records the run to a file that `um exec` has claimed.
    #[doc(hidden)]
    pub fn record_to(self, claim: Arc<crate::Claim>) -> Self {
        Self { record: Some(recordings::Target::Claimed(claim)), ..self }
    }

    /// The simulator's own settings.
    pub fn simulator(self, sim: SimOptions) -> Self {
        Self { sim, ..self }
    }

    /// Starts the back end and makes the manager.
    pub fn build(self) -> Result<Manager> {
        let (manager, passed_over) = self.build_explained()?;
        if let Some(why) = passed_over {
            tracing::info!(%why, "using the simulator");
        }
        Ok(manager)
    }

    /// Like [`build`](Self::build), and also gives the reason if [`Backend::Auto`] fell back to the
    /// simulator.
    pub fn build_explained(self) -> Result<(Manager, Option<Error>)> {
        let Self { mut config, .. } = self;
        let backend = or_variable(self.backend, "UM_BACKEND", str::parse)?.unwrap_or_default();
        config.budget = or_variable(config.budget, "UM_BUDGET", parse_size)?;
        config.pack = or_variable(self.pack, "UM_PACK", str::parse)?.unwrap_or_default();
        config.synchronous =
            or_variable(self.synchronous, "UM_SYNCHRONOUS", parse_switch)?.unwrap_or(false);
        // A misspelt name is reported before the driver takes its time to start.
        if config.policy.make.is_none() && config.prefetch.make.is_none() {
            config.advisers()?;
        }
        let ordinals = self.ordinals.unwrap_or_else(|| vec![0]);
        if ordinals.is_empty() {
            return Err(Error::invalid("a manager needs at least one device"));
        }
        let (backend, passed_over) = backend.open(&ordinals, self.sim)?;

        let mut room = host::available();
        if backend.name() == "sim" {
            // Its devices are host memory too.
            let budget = config.budget.map_or_else(|| backend.default_budget(Device(0)), Ok)?;
            room -= budget.saturating_mul(ordinals.len() as u64).min(room / 2);
        }
        config.host_limit = self.host_limit.unwrap_or(room / 10 * 9);
        config.pinned_limit = self.pinned_limit.unwrap_or(config.host_limit.min(room / 10 * 9) / 2);
        // A variable that is set for every program must not stop those that cannot spill.
        let inherited = std::env::var_os("UM_SPILL_DIR").filter(|folder| !folder.is_empty());
        let inherited = inherited.filter(|_| !backend.capabilities().coherent).map(PathBuf::from);
        config.spill =
            self.spill_dir.or(inherited).map(|folder| SpillFile::create(&folder)).transpose()?;

        config.ordinals = ordinals;

        // Settings are checked first, so that a mistake in them does not empty an earlier recording.
        config.settings(&*backend)?;
        config.record = recordings::create(self.record)?.map(|file| Box::new(file) as _);
        Ok((Manager::new(backend, config)?, passed_over))
    }
}

fn or_variable<T>(
    set: Option<T>,
    name: &str,
    parse: impl Fn(&str) -> Result<T>,
) -> Result<Option<T>> {
    match std::env::var_os(name).filter(|text| set.is_none() && !text.is_empty()) {
        None => Ok(set),
        Some(text) => parse(&text.to_string_lossy())
            .map(Some)
            .map_err(|cause| Error::with_source(ErrorKind::InvalidInput, name, cause)),
    }
}

fn parse_switch(text: &str) -> Result<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "on" | "yes" => Ok(true),
        "0" | "false" | "off" | "no" => Ok(false),
        _ => Err(Error::invalid(format!("{text:?} is neither on nor off; write 1 or 0"))),
    }
}

#[test]
fn a_switch_is_on_only_when_it_says_so() {
    assert_eq!(
        ["1", "True", "0", "false", " OFF"].map(|text| parse_switch(text).unwrap()),
        [true, true, false, false, false]
    );
    assert!(parse_switch("maybe").unwrap_err().to_string().contains("write 1 or 0"));
}

#[test]
fn the_simulators_budget_cannot_be_raised_beyond_the_machine() {
    let builder = Builder::new().backend(Backend::Sim).budget(1 << 20).devices([0, 1]);
    let manager = builder.build().unwrap();
    let refusal = manager.set_budget(Device(1), 1 << 50).unwrap_err().to_string();
    assert!(refusal.contains("1 PiB over all devices is more than `sim` can hold"), "{refusal}");
    assert_eq!(manager.budget(Device(1)).unwrap(), 1 << 20);
}

//! The flags that set a manager up, and how their values are read.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use clap::ValueEnum;
use um::{Backend, Builder, Dataset, Error, Manager, Pack, Result, format_size};

/// The flags that `um run` and `um bench` share.
#[derive(clap::Args)]
#[command(next_help_heading = "Paging")]
pub struct Paging {
    /// auto, sim, cuda or cuda-managed [default: auto]
    #[arg(long, global = true, value_name = "NAME")]
    backend: Option<Backend>,
    /// A power of two [default: derived from the budget]
    #[arg(long, global = true, value_name = "SIZE", value_parser = size)]
    page_size: Option<u64>,
    /// The eviction policy, such as auto, lru or arc [default: auto]
    #[arg(long, global = true, value_name = "NAME")]
    policy: Option<String>,
    /// The prefetcher, such as none or sequential [default: auto]
    #[arg(long, global = true, value_name = "NAME")]
    prefetch: Option<String>,
    /// How many frames to keep in flight; 0 turns pipelining off [default: 4]
    #[arg(long, global = true, value_name = "N")]
    depth: Option<usize>,
    /// Pack the pages that do not fit: auto, on or off [default: auto, which is on for cuda]
    #[arg(long, global = true, value_name = "WHEN")]
    pub pack: Option<Pack>,
    /// How much each kernel leases [default: derived from the budget]
    #[arg(long, global = true, value_name = "SIZE", value_parser = size)]
    pub chunk: Option<u64>,
}

impl Paging {
    /// A builder with the back end alone.
    pub fn backend(&self) -> Builder {
        match self.backend {
            Some(backend) => Builder::new().backend(backend),
            None => Builder::new(),
        }
    }

    pub fn builder(&self) -> Builder {
        let mut builder = self.backend();
        if let Some(bytes) = self.page_size {
            builder = builder.page_size(bytes);
        }
        if let Some(name) = &self.policy {
            builder = builder.policy(name);
        }
        if let Some(name) = &self.prefetch {
            builder = builder.prefetch(name);
        }
        if let Some(depth) = self.depth {
            builder = builder.depth(depth);
        }
        self.pack.into_iter().fold(builder, Builder::pack)
    }
}

/// Builds a manager, and says so if the choice of back end was left to us and found no GPU.
pub fn build_aloud(builder: Builder) -> Result<Manager> {
    let (manager, passed_over) = builder.build_explained()?;
    if let Some(why) = passed_over {
        crate::output::note(&format!("um: this runs on `sim`, the simulator: {why}\n"));
    }
    Ok(manager)
}

/// The flags of every workload.
#[derive(clap::Args)]
#[command(next_help_heading = "Paging")]
pub struct Flags {
    /// Device memory to use: a size, or a share of the data such as 80% [default: what is free; 1GiB
    /// on sim; 50% if no data or size is given]
    #[arg(long, global = true, value_name = "SIZE", value_parser = budget)]
    pub budget: Option<Budget>,
    #[command(flatten)]
    pub paging: Paging,
    /// The most host memory to hold [default: 90% of what is free]
    #[arg(long, global = true, value_name = "SIZE", value_parser = size)]
    pub host_limit: Option<u64>,
    /// A folder for the pages that the host limit has no room for
    #[arg(long, global = true, value_name = "FOLDER")]
    pub spill_dir: Option<PathBuf>,
    /// The most host memory to pin for a data file
    #[arg(long, global = true, value_name = "SIZE", value_parser = size)]
    pub pinned_limit: Option<u64>,
    /// How kernels reach the data; fault is a raw pointer, on sim and cuda-managed, and
    /// in-place leaves it all in host memory
    #[arg(long, global = true, value_enum, default_value_t = Access::Lease, ignore_case = true)]
    pub access: Access,
    /// Record the run for `um replay`
    #[arg(long, global = true, value_name = "TRACE", help_heading = "Run")]
    pub record: Option<PathBuf>,
    /// Seeds generated data and random policies
    #[arg(long, global = true, value_name = "N", default_value_t = 0, help_heading = "Run")]
    pub seed: u64,
    /// Print one JSON object
    #[arg(long, global = true, help_heading = "Run")]
    pub json: bool,
}

impl Flags {
    /// Refuses to record over a file that the run reads.
    pub fn protect(&self, input: &Path) -> Result<()> {
        self.record.iter().try_for_each(|record| refuse_overwriting("--record", record, input))
    }

    /// Opens a table that the run reads.
    pub fn open(&self, paths: &[PathBuf], tensor: Option<&str>) -> Result<Dataset> {
        let table = Dataset::open_shards(paths, tensor)?;
        table.shards().try_for_each(|(path, _)| self.protect(path))?;
        Ok(table)
    }
}

/// Fails if the file that `flag` names for `output` is `input`.
pub fn refuse_overwriting(flag: &str, output: &Path, input: &Path) -> Result<()> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    if identity(output).is_some_and(|id| Some(id) == identity(input)) {
        let input = input.display();
        return Err(Error::invalid(format!("{flag} would overwrite {input}; name another file")));
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Access {
    Lease,
    Fault,
    InPlace,
}

#[derive(Clone, Copy, Debug)]
pub enum Budget {
    Bytes(u64),
    /// Parts in 10^9 of the data, so that decimal percentages are exact.
    Share(u64),
}

impl Budget {
    pub const HALF: Self = Self::Share(500_000_000);

    pub fn bytes(self, data_bytes: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Share(parts) => {
                let bytes = u128::from(data_bytes) * u128::from(parts) / 1_000_000_000;
                bytes.try_into().unwrap_or(u64::MAX)
            }
        }
    }
}

fn budget(text: &str) -> Result<Budget> {
    let Some(percent) = text.trim().strip_suffix('%') else {
        return size(text).map(Budget::Bytes);
    };
    match percent.trim().parse::<f64>() {
        Ok(percent) if percent > 0.0 && percent.is_finite() => {
            Ok(Budget::Share((percent * 1e7).round() as u64))
        }
        _ => Err(Error::invalid("a share of the data must be above 0, such as 80% or 12.5%")),
    }
}

/// Reads a size above 0.
pub fn size(text: &str) -> Result<u64> {
    match um::parse_size(text)? {
        0 => Err(Error::invalid("the size must be above 0, such as 64MiB")),
        bytes => Ok(bytes),
    }
}

/// Reads a count above 0.
pub fn count<N: FromStr + Default + PartialEq>(text: &str) -> Result<N> {
    let count = text.trim().parse().ok().filter(|count| *count != N::default());
    count.ok_or_else(|| {
        let bits = 8 * size_of::<N>();
        Error::invalid(format!("it must be a whole number from 1 up, within {bits} bits"))
    })
}

/// Rounds `--size` down to whole rows.
pub fn whole_rows(bytes: u64, row_bytes: u64) -> Result<u64> {
    if bytes < row_bytes {
        let least = format_size(row_bytes);
        return Err(Error::invalid(format!("--size {bytes} is too small; the least is {least}")));
    }
    Ok(bytes - bytes % row_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentages_round_down_exactly() {
        for (text, data, bytes) in [
            ("29%", 100, 29),
            ("57 %", 100, 57),
            ("12.5%", 15, 1),
            ("200%", 7, 14),
            ("1k", 7, 1024),
        ] {
            assert_eq!(budget(text).unwrap().bytes(data), bytes, "{text}");
        }
    }
}

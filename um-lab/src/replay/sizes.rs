//! Packed sizes for a run that packs other pages than the recorded one did, or at other times.

use std::collections::BTreeMap;

use um_core::Result;
use um_core::engine::{Engine, Input, Subject};

use crate::script::Script;

pub(super) struct Sizes {
    /// Packed sizes over the page size, by address: the latest so far, or else the first to come.
    recorded: BTreeMap<u64, f64>,
    recorded_page_bytes: f64,
    assumed: Option<f64>,
}

impl Sizes {
    /// With a ratio that is `assumed`, the script's own sizes are not used.
    pub fn of(script: &dyn Script, recorded_page_bytes: u64, assumed: Option<f64>) -> Result<Self> {
        let mut sizes = Self {
            recorded: BTreeMap::new(),
            recorded_page_bytes: recorded_page_bytes as f64,
            assumed,
        };
        if assumed.is_none() {
            script.each_record(&mut |record| {
                if let Input::Packed { address, bytes, .. } = record.input {
                    sizes
                        .recorded
                        .entry(address)
                        .or_insert(bytes as f64 / sizes.recorded_page_bytes);
                }
                Ok(())
            })?;
        }
        Ok(sizes)
    }

    pub fn note(&mut self, address: u64, bytes: u64) {
        self.recorded.insert(address, bytes as f64 / self.recorded_page_bytes);
    }

    /// The size that the engine needs before `input`: that of the nearest page that has one.
    pub fn due(&self, engine: &Engine, input: &Input) -> Option<Input> {
        let due = engine.due_before(input).filter(|due| due.subject == Subject::Size)?;
        let address = due.page.start;
        let near = self.recorded.range(..=address).next_back().into_iter();
        let near = near.chain(self.recorded.range(address..).next());
        let nearest =
            near.min_by_key(|(other, _)| other.abs_diff(address)).map(|(_, ratio)| *ratio);
        let bytes = self.assumed.or(nearest).unwrap_or(1.0) * due.page.len() as f64;
        Some(Input::Packed { ticket: due.ticket, address, bytes: bytes as u64 })
    }
}

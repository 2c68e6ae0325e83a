//! Holds the thin loop equal to the engine.

use std::io::Cursor;

use um_core::policy;

use super::requests::Requests;
use super::run::{Candidate, Common, Prefetch, Run, Watch};
use super::workload::{Player, Workload};
use crate::cost::Export;
use crate::trace::Identified;
use crate::{CostModel, Outcome, Trace};

/// Loops and random requests over scattered ids, with writes and deletes.
fn mixed_trace() -> Trace {
    let mut csv = String::from("page,op\n");
    let mut state = 1u64;
    for n in 0..900u64 {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        let page = if n / 150 % 2 == 0 { n % 37 } else { (state >> 33) % 60 };
        let id = if page < 50 { page } else { u64::MAX / 60 * page };
        csv += &format!(
            "{id},{}\n",
            ["w", "w", "delete", "r", "r", "r", "r", "r"][state as usize >> 20 & 7]
        );
    }
    Trace::from_reader("mixed", Cursor::new(csv))
}

#[test]
fn the_thin_loop_and_the_engine_agree_on_counts_and_time() {
    let Ok(Identified::Requests(reader)) = mixed_trace().identify() else { panic!("a table") };
    let page_bytes = 2 << 20;
    let mut requests = Requests::load(reader, page_bytes, &Default::default()).unwrap();
    requests.lay_out();
    let workload = Workload::Requests(requests);
    let player = Player::new(&workload, None);
    let prefetch = Prefetch::built_in("none").unwrap();
    let common = Common {
        page_bytes,
        prefetch,
        depth: 0,
        pack_ratio: None,
        seed: 7,
        warm_up: 100,
        cost: CostModel::h200(),
    };
    for name in policy::names().chain(["belady"]) {
        for capacity in [1, 9, 30] {
            let run =
                Run { policy: &Candidate::built_in(name).unwrap(), capacity, common: &common };
            let thin = player.one(&run, Watch::default()).unwrap();
            // Only the engine can give a timeline.
            let mut export = Export::new(tempfile::tempfile().unwrap());
            let engine = player.one(&run, Watch { export: Some(&mut export), map: None }).unwrap();
            assert!(thin.bytes_to_host > 0);
            let error = (thin.modelled_seconds / engine.modelled_seconds - 1.0).abs();
            assert!(error < 1e-9, "{thin:?} {engine:?}");
            assert_eq!(thin, Outcome { modelled_seconds: thin.modelled_seconds, ..engine });
        }
    }
}

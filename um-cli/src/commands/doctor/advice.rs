//! What the findings mean for the user, in plain words.

use um::format_size;

use super::findings::{Facts, Report};
use crate::output::duration;

pub fn for_report(report: &Report) -> Vec<String> {
    let mut advice = Vec::new();
    if report.selected_backend.is_none() {
        let why = &report.selected_because;
        advice.push(format!(
            "Programs that leave the choice to um cannot start ({why}). Check the UM_ variables."
        ));
    }
    if report.driver.error.is_some() {
        advice.push(match report.driver.version {
            Some(_) => "An NVIDIA driver is installed, but CUDA cannot use it. um needs driver 535 \
                        or later; also check CUDA_VISIBLE_DEVICES and access to /dev/nvidia*.",
            None => "Without a GPU, um runs on its simulator, which is enough to develop programs \
                     and compare policies. For a GPU, install NVIDIA driver 535 or later (no toolkit \
                     is needed), and give any container access to the card.",
        }.into());
    }
    if !report.offers("cuda") && report.offers("cuda-managed") {
        advice.push(
            "The cuda back end cannot start here, but cuda-managed can. Try `um doctor \
                     --check cuda-managed`, then set UM_BACKEND=cuda-managed."
                .into(),
        );
    }
    for card in &report.devices {
        let lines = card.facts.iter().flat_map(|facts| for_device(report, card.ordinal, facts));
        advice.extend(lines.map(|line| format!("Device {}: {line}", card.ordinal)));
    }
    advice
}

fn for_device(report: &Report, ordinal: usize, device: &Facts) -> Vec<String> {
    let (settings, mut advice) = (&device.settings, Vec::new());
    let mut say = |applies: bool, what: &str| advice.extend(applies.then(|| what.to_owned()));

    let init = duration(report.driver.init_seconds.unwrap_or(0.0));
    let context = duration(device.context_seconds);
    say(
        settings.persistence_mode == Some(false),
        &format!(
            "persistence mode is off. Running nvidia-persistenced can shorten driver initialisation \
             ({init}), though not context creation ({context}). um::cuda::warm_up overlaps both \
             with your own start-up."
        ),
    );
    let (free, total) = (format_size(device.free_bytes), format_size(device.total_bytes));
    say(
        device.free_bytes < device.total_bytes / 2,
        &format!(
            "only {free} of {total} is free. The default budget follows what is free at start-up."
        ),
    );
    say(
        settings.mig == Some(true),
        "MIG is on. The budget is limited to this instance's memory, and all instances share one link.",
    );
    say(
        device.mps == Some(true),
        "MPS shares it among processes. Give each a budget (UM_BUDGET), or the first takes most of the memory.",
    );
    say(
        device.has("virtual_memory") && !device.has("in_place_host_pages"),
        "host pages cannot be mapped in place, so each lease must fit the budget. Lease in chunks.",
    );
    say(
        !device.has("read_only_registration"),
        "files cannot be registered, so they are copied through a pinned ring, which takes CPU time.",
    );
    say(
        device.has("managed_memory") && !device.has("concurrent_managed_access"),
        "it has no concurrent managed access, so on cuda-managed all data must fit on the card, and hints do nothing.",
    );
    say(
        device.has("integrated"),
        "it shares the host's memory, so paging to the host frees none. File-backed buffers still help.",
    );
    say(
        device.peers.len() + 1 < report.devices.len(),
        "it cannot reach every other device, so a manager of both copies between them through the host.",
    );
    if let Some(pcie) = settings.pcie {
        let (width, most) = (pcie.width, pcie.max_width);
        say(
            width < most,
            &format!(
                "it uses {width} of its {most} PCIe lanes, which limits paging. Check its slot and any riser."
            ),
        );
        let measured = report.link.filter(|_| ordinal == 0).map(|link| link.to_device);
        say(
            measured.is_some_and(|rate| rate < pcie.raw_rate() / 2.0),
            "copies reach less than half of the link's rate. Look for other users of the link, and \
             run on the NUMA node nearest the card.",
        );
    }
    advice
}

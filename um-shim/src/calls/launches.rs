//! Kernels, graphs and textures.

use super::Call;
use crate::abi::{Address, Arguments, Handle, Outcome, Resource};
use crate::reach::{Conduct, Content, Node};
use crate::work::{prepare, submit};

/// # Safety
///
/// For each function here, the pointers are null or valid, as the call requires.
pub unsafe fn kernel(call: &Call, kernel: Handle, arguments: Arguments, stream: Handle) -> Outcome {
    submit(call, stream, |work, kernels, _| {
        if !work.needs_search() {
            return call.pass();
        }
        let kernel = kernels.get(kernel)?;
        // SAFETY: the caller's promise.
        let words = unsafe { kernel.words(arguments) };
        work.launch(call, &mut kernel.conduct, &words)
    })
}

/// A launch whose arguments were set by earlier calls.
pub fn with_hidden_arguments(call: &Call, kernel: Handle, stream: Handle) -> Outcome {
    submit(call, stream, |work, kernels, _| {
        if !work.needs_search() {
            return call.pass();
        }
        let mut conduct = Conduct { touches_all: true, ..kernels.get(kernel)?.conduct.clone() };
        work.launch(call, &mut conduct, &[])
    })
}

pub fn graph(call: &Call, executable: Handle, stream: Handle) -> Outcome {
    submit(call, stream, |work, _, graphs| {
        if !work.needs_search() {
            return call.pass();
        }
        let (conduct, words) = graphs.get(executable);
        work.launch(call, conduct, words)
    })
}

/// Makes an executable graph from `source`, or updates one to it. `executable` is read afterwards.
pub unsafe fn instantiate(
    call: &Call,
    executable: *const Handle,
    source: Handle,
    new: bool,
) -> Outcome {
    prepare(call, |work, kernels, graphs| {
        let content = Content::of_graph(source, kernels, work.holders);
        work.run_onwards(call, content.checked.iter().copied())?;
        // SAFETY: the caller's promise.
        let executable = unsafe { *executable };
        if new {
            graphs.remove(executable);
        }
        graphs.replace(executable, content);
        Ok(())
    })
}

/// Adds a node to a graph or changes one. `within` is the executable graph and the node, if it is
/// one of those that changes.
pub unsafe fn node(call: &Call, node: Option<Node>, within: Option<(Handle, Handle)>) -> Outcome {
    let Some(node) = node else { return call.pass() };
    prepare(call, |work, kernels, graphs| {
        let handle = within.map_or(0, |(_, handle)| handle);
        // SAFETY: the caller's promise.
        let content = unsafe { Content::of_node(handle, node, kernels, work.holders) };
        work.run_onwards(call, content.checked.iter().copied())?;
        if let Some((executable, _)) = within {
            graphs.update(executable, content);
        }
        Ok(())
    })
}

pub unsafe fn texture(call: &Call, out: *const u64, resource: Option<&Resource>) -> Outcome {
    let Some(address) = resource.and_then(Resource::address) else { return call.pass() };
    prepare(call, |work, _, _| {
        work.run_onwards(call, [address])?;
        // SAFETY: the driver has written it.
        work.holders.textures.insert(unsafe { *out }, address);
        Ok(())
    })
}

pub fn bind_texture(call: &Call, reference: Handle, address: Address) -> Outcome {
    prepare(call, |work, _, _| {
        work.run_onwards(call, [address])?;
        work.holders.texture_references.insert(reference, address);
        Ok(())
    })
}

//! Graphs. A launch queues their nodes on its stream, in the order in which they were added.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;

use super::abi::{In, Out, Param};
use super::copy::{Fill, Volume};
use super::kernel::{Launch, Request};
use super::queue::{HostCall, Work};
use super::{Driver, Outcome, State};
use crate::Code;

/// Work that can be queued or captured.
#[derive(Clone)]
pub(super) enum Action {
    Kernel(Launch),
    Copy(Volume),
    Set(Fill),
    Host(HostCall),
    /// A graph that the node owns.
    Child(u64),
    Empty,
    /// A graph's memory keeps its address from the capture on.
    Allocate {
        address: u64,
        bytes: u64,
    },
    Free(u64),
}

#[derive(Default)]
pub(super) struct Graphs {
    /// The nodes of each graph.
    graphs: BTreeMap<u64, Vec<u64>>,
    nodes: BTreeMap<u64, Node>,
    /// For each executable graph, each node with what it does. A child's actions are spelled out.
    executables: BTreeMap<u64, Vec<(u64, Vec<Action>)>>,
}

#[derive(Clone)]
struct Node {
    after: Vec<u64>,
    action: Action,
}

impl Graphs {
    pub fn leaks(&self) -> impl Iterator<Item = String> {
        let handles = self.graphs.keys().chain(self.executables.keys());
        handles.map(|handle| format!("leaked graph {handle:#x}"))
    }

    fn spell_out(&self, action: &Action) -> Vec<Action> {
        let Action::Child(graph) = action else { return vec![action.clone()] };
        self.graphs[graph]
            .iter()
            .flat_map(|node| self.spell_out(&self.nodes[node].action))
            .collect()
    }
}

impl State {
    pub(super) fn new_graph(&mut self) -> u64 {
        let graph = self.new_handle();
        self.graphs.graphs.insert(graph, Vec::new());
        graph
    }

    fn nodes_of(&mut self, graph: u64) -> Outcome<Vec<u64>> {
        let nodes = self.graphs.graphs.get(&graph).cloned();
        nodes
            .map_or_else(|| self.refuse(Code::INVALID_VALUE, format!("{graph:#x} is no graph")), Ok)
    }

    fn node(&mut self, node: u64) -> Outcome<&mut Node> {
        self.require(self.graphs.nodes.contains_key(&node), format_args!("{node:#x} is no node"))?;
        self.graphs.nodes.get_mut(&node).ok_or(Code::INVALID_VALUE)
    }

    fn executable(&mut self, handle: u64) -> Outcome<&mut Vec<(u64, Vec<Action>)>> {
        let known = self.graphs.executables.contains_key(&handle);
        self.require(known, format_args!("{handle:#x} is no executable graph"))?;
        self.graphs.executables.get_mut(&handle).ok_or(Code::INVALID_VALUE)
    }

    pub(super) fn add_node(&mut self, graph: u64, after: Vec<u64>, action: Action) -> Outcome<u64> {
        let (others, node) = (self.nodes_of(graph)?, self.new_handle());
        self.require(after.iter().all(|n| others.contains(n)), "a dependency in another graph")?;
        self.graphs.nodes.insert(node, Node { after, action });
        self.graphs.graphs.entry(graph).or_default().push(node);
        Ok(node)
    }

    /// Whether every node of a graph is one of these or comes before one.
    pub(super) fn all_lead_to(&self, graph: u64, last: &[u64]) -> bool {
        let mut reached: BTreeSet<u64> = last.iter().copied().collect();
        self.graphs.graphs[&graph].iter().rev().all(|node| {
            reached.extend(&self.graphs.nodes[node].after);
            reached.contains(node)
        })
    }

    fn copy_graph(&mut self, original: u64) -> Outcome<u64> {
        let (nodes, mut copies) = (self.nodes_of(original)?, BTreeMap::new());
        let graph = self.new_graph();
        for node in nodes {
            let Node { after, mut action } = self.node(node)?.clone();
            if let Action::Child(child) = &mut action {
                *child = self.copy_graph(*child)?;
            }
            let after = after.iter().map(|earlier| copies[earlier]).collect();
            copies.insert(node, self.add_node(graph, after, action)?);
        }
        Ok(graph)
    }

    fn plan(&mut self, graph: u64) -> Outcome<Vec<(u64, Vec<Action>)>> {
        let (nodes, all) = (self.nodes_of(graph)?, &self.graphs);
        Ok(nodes.into_iter().map(|node| (node, all.spell_out(&all.nodes[&node].action))).collect())
    }
}

/// Queues work on a stream, or adds it to the stream's capture.
pub(super) fn submit(d: &mut Driver, stream: u64, action: Action) -> Outcome {
    if let Some(graph) = d.capturing(stream)? {
        action.check(d)?;
        return d.capture(graph, stream, action);
    }
    match action {
        Action::Kernel(launch) => return launch.enqueue(d, stream),
        Action::Copy(volume) => return volume.enqueue(d, stream, false),
        Action::Set(fill) => return fill.enqueue(d, stream),
        Action::Host(call) => d.enqueue(stream, Work::HostFunction(call), Vec::new()),
        _ => {}
    }
    Ok(())
}

impl Action {
    /// The driver looks up a copy's or a memset's memory when it makes the node.
    fn check(&self, d: &mut Driver) -> Outcome {
        let device = d.current_device();
        match self {
            Self::Copy(volume) => volume.checked_rows(d, device).map(drop),
            Self::Set(fill) => fill.checked_rows(d, device).map(drop),
            _ => Ok(()),
        }
    }
}

/// The structure that describes one kind of node.
pub(super) trait Params: Copy + 'static {
    fn action(self, d: &mut Driver) -> Outcome<Action>;
    fn of(action: &Action, d: &mut Driver) -> Outcome<Self>;
}

impl Params for Request {
    fn action(self, d: &mut Driver) -> Outcome<Action> {
        self.resolve(d).map(Action::Kernel)
    }

    fn of(action: &Action, d: &mut Driver) -> Outcome<Self> {
        let Action::Kernel(launch) = action else { return Err(Code::INVALID_VALUE) };
        launch.describe(d)
    }
}

macro_rules! plain_params {
    ($($params:ident in $variant:ident),*) => {$(
        impl Params for $params {
            fn action(self, d: &mut Driver) -> Outcome<Action> {
                let action = Action::$variant(self);
                action.check(d).map(|()| action)
            }

            fn of(action: &Action, _: &mut Driver) -> Outcome<Self> {
                let Action::$variant(params) = action else { return Err(Code::INVALID_VALUE) };
                Ok(*params)
            }
        }
    )*};
}
plain_params!(Volume in Copy, Fill in Set, HostCall in Host);

pub(super) fn create(d: &mut Driver, out: Out<u64>, _flags: u32) -> Outcome {
    out.put(d.new_graph())
}

pub(super) fn clone(d: &mut Driver, out: Out<u64>, graph: u64) -> Outcome {
    out.put(d.copy_graph(graph)?)
}

pub(super) fn destroy(d: &mut Driver, graph: u64) -> Outcome {
    for node in d.nodes_of(graph)? {
        if let Some(Node { action: Action::Child(child), .. }) = d.graphs.nodes.remove(&node) {
            destroy(d, child)?;
        }
    }
    d.graphs.graphs.remove(&graph);
    Ok(())
}

pub(super) fn add<P: Params>(
    d: &mut Driver,
    out: Out<u64>,
    graph: u64,
    after: In<u64>,
    count: u64,
    params: In<P>,
) -> Outcome {
    let action = params.at(0)?.action(d)?;
    out.put(d.add_node(graph, after.list(count)?, action)?)
}

pub(super) fn add_child(
    d: &mut Driver,
    out: Out<u64>,
    graph: u64,
    after: In<u64>,
    count: u64,
    child: u64,
) -> Outcome {
    let action = Action::Child(d.copy_graph(child)?);
    out.put(d.add_node(graph, after.list(count)?, action)?)
}

pub(super) fn add_empty(
    d: &mut Driver,
    out: Out<u64>,
    graph: u64,
    after: In<u64>,
    count: u64,
) -> Outcome {
    out.put(d.add_node(graph, after.list(count)?, Action::Empty)?)
}

pub(super) fn nodes(d: &mut Driver, graph: u64, out: u64, count: u64) -> Outcome {
    let mut nodes = d.nodes_of(graph)?;
    if out != 0 {
        let room = In::<u64>::from_word(count).at(0)?;
        let padded = nodes.iter().copied().chain(std::iter::repeat(0));
        (0..room).zip(padded).try_for_each(|(at, node)| Out::from_word(out).put_at(at, node))?;
        nodes.truncate(room as usize);
    }
    Out::from_word(count).put(nodes.len())
}

pub(super) fn kind(d: &mut Driver, node: u64, out: Out<u32>) -> Outcome {
    out.put(match d.node(node)?.action {
        Action::Kernel(_) => 0,
        Action::Copy(_) => 1,
        Action::Set(_) => 2,
        Action::Host(_) => 3,
        Action::Child(_) => 4,
        Action::Empty => 5,
        Action::Allocate { .. } => 10,
        Action::Free(_) => 11,
    })
}

pub(super) fn params<P: Params>(d: &mut Driver, node: u64, out: Out<P>) -> Outcome {
    let action = d.node(node)?.action.clone();
    out.put(P::of(&action, d)?)
}

/// The handle of a child node, or the address of a node that frees.
pub(super) fn operand(d: &mut Driver, node: u64, out: Out<u64>) -> Outcome {
    match d.node(node)?.action {
        Action::Child(word) | Action::Free(word) => out.put(word),
        _ => Err(Code::INVALID_VALUE),
    }
}

/// `CUDA_MEM_ALLOC_NODE_PARAMS` ends with the size and the address.
pub(super) fn allocation(d: &mut Driver, node: u64, out: Out<u64>) -> Outcome {
    let Action::Allocate { address, bytes } = d.node(node)?.action else {
        return Err(Code::INVALID_VALUE);
    };
    let words = [0; 13].into_iter().chain([bytes, address]);
    (0..).zip(words).try_for_each(|(at, word)| out.put_at(at, word))
}

fn replace(old: &mut Action, new: Action) -> Outcome {
    (discriminant(old) == discriminant(&new)).then(|| *old = new).ok_or(Code::INVALID_VALUE)
}

pub(super) fn set_params<P: Params>(d: &mut Driver, node: u64, params: In<P>) -> Outcome {
    let action = params.at(0)?.action(d)?;
    replace(&mut d.node(node)?.action, action)
}

pub(super) fn instantiate(d: &mut Driver, out: Out<u64>, graph: u64, _flags: u64) -> Outcome {
    let (plan, handle) = (d.plan(graph)?, d.new_handle());
    out.put(handle)?;
    d.graphs.executables.insert(handle, plan);
    Ok(())
}

pub(super) fn set_executable_params<P: Params>(
    d: &mut Driver,
    executable: u64,
    node: u64,
    params: In<P>,
) -> Outcome {
    let action = params.at(0)?.action(d)?;
    match d.executable(executable)?.iter_mut().find(|known| known.0 == node) {
        Some((_, actions)) if actions.len() == 1 => replace(&mut actions[0], action),
        _ => Err(Code::INVALID_VALUE),
    }
}

/// The executable graph goes on knowing its nodes by their first handles.
pub(super) fn update(
    d: &mut Driver,
    executable: u64,
    graph: u64,
    result: Out<[u64; 3]>,
) -> Outcome {
    const TOPOLOGY_CHANGED: u64 = 2;
    let (new, old) = (d.plan(graph)?, d.executable(executable)?);
    let kinds = |node: &(u64, Vec<Action>)| node.1.iter().map(discriminant).collect::<Vec<_>>();
    if !old.iter().map(kinds).eq(new.iter().map(kinds)) {
        return result.put([TOPOLOGY_CHANGED, 0, 0]).and(Err(Code::GRAPH_EXEC_UPDATE_FAILURE));
    }
    old.iter_mut().zip(new).for_each(|(old, new)| old.1 = new.1);
    result.put([0; 3])
}

pub(super) fn upload(d: &mut Driver, executable: u64, stream: u64) -> Outcome {
    d.executable(executable)?;
    d.stream(stream).map(drop)
}

pub(super) fn launch(d: &mut Driver, executable: u64, stream: u64) -> Outcome {
    let (plan, stream) = (d.executable(executable)?.clone(), d.stream(stream)?);
    d.require_no_capture(stream, "cuGraphLaunch")?;
    plan.into_iter().flat_map(|node| node.1).try_for_each(|action| submit(d, stream, action))
}

pub(super) fn destroy_executable(d: &mut Driver, executable: u64) -> Outcome {
    d.executable(executable)?;
    d.graphs.executables.remove(&executable);
    Ok(())
}

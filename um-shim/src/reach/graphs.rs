//! What an executable graph can touch: all that its nodes name.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::{Conduct, Holders, Kernels};
use crate::abi::*;
use crate::driver::{self, ask};

const KERNEL: u32 = 0;
const COPY: u32 = 1;
const MEMSET: u32 = 2;
const CHILD: u32 = 4;
const MEMORY_OPERATIONS: u32 = 12;
/// Host functions, empty nodes, events, semaphores, and the graph's own allocations.
const NAMING_NOTHING: [u32; 8] = [3, 5, 6, 7, 8, 9, 10, 11];

/// A node's parameters.
pub enum Node<'a> {
    /// The function, or else the library kernel.
    Kernel(&'a KernelNodeV1, Handle),
    Copy(&'a Copy3d),
    Memset(&'a MemsetNode),
    MemoryOperations(&'a MemoryOperationsNode),
    Child(Handle),
    Other(u32),
}

impl<'a> Node<'a> {
    pub fn kernel(node: &'a KernelNode) -> Self {
        Self::Kernel(&node.v1, node.kernel)
    }

    pub fn any(node: &'a AnyNode) -> Self {
        let body = node.body.as_ptr();
        // SAFETY: the body is aligned, and larger than each of these, for which any bits are valid.
        unsafe {
            match node.kind {
                KERNEL => Self::kernel(&*body.cast()),
                COPY => Self::Copy(&(*body.cast::<CopyNode>()).copy),
                MEMSET => Self::Memset(&*body.cast()),
                MEMORY_OPERATIONS => Self::MemoryOperations(&*body.cast()),
                CHILD => Self::Child(node.body[0] as Handle),
                kind => Self::Other(kind),
            }
        }
    }
}

/// What a graph, or one node of it, names.
#[derive(Default)]
pub struct Content {
    /// The possible pointers of each node, with all that lies inside it.
    nodes: FxHashMap<Handle, BTreeSet<u64>>,
    /// The addresses of its copies and memsets, which the driver looks up when it is given them.
    pub checked: BTreeSet<Address>,
    kernels: Vec<Conduct>,
    /// Whether some of it could not be read.
    unknown: bool,
}

impl Content {
    pub fn of_graph(graph: Handle, kernels: &mut Kernels, holders: &Holders) -> Self {
        let mut reader = Reader { content: Self::default(), node: 0, kernels, holders };
        let read = nodes_of(graph).and_then(|nodes| {
            nodes.into_iter().try_for_each(|node| {
                reader.node = node;
                reader.read(node)
            })
        });
        Self { unknown: read.is_err(), ..reader.content }
    }

    /// # Safety
    ///
    /// The pointers in the parameters are valid, as the driver requires.
    pub unsafe fn of_node(
        handle: Handle,
        node: Node,
        kernels: &mut Kernels,
        holders: &Holders,
    ) -> Self {
        let mut reader = Reader { content: Self::default(), node: handle, kernels, holders };
        // SAFETY: the caller's promise.
        let unknown = unsafe { reader.add(node) }.is_err();
        Self { unknown, ..reader.content }
    }
}

#[derive(Default)]
struct Graph {
    conduct: Conduct,
    nodes: FxHashMap<Handle, BTreeSet<u64>>,
    /// Those of all nodes, in order.
    words: Vec<u64>,
    /// Whether a node has changed since they were gathered.
    changed: bool,
    kernels: BTreeSet<u64>,
}

/// By the handle of the executable graph.
#[derive(Default)]
pub struct Graphs(FxHashMap<Handle, Graph>);

impl Graphs {
    pub fn remove(&mut self, executable: Handle) {
        self.0.remove(&executable);
    }

    /// One that was made before the first allocation is unknown, and may touch anything.
    fn graph(&mut self, executable: Handle, known: bool) -> &mut Graph {
        self.0.entry(executable).or_insert_with(|| {
            let conduct = Conduct { is_graph: true, touches_all: !known, ..Conduct::default() };
            Graph { conduct, ..Graph::default() }
        })
    }

    /// How to launch it, and the words that it names.
    pub fn get(&mut self, executable: Handle) -> (&mut Conduct, &[u64]) {
        let graph = self.graph(executable, false);
        if std::mem::take(&mut graph.changed) {
            let named = graph.nodes.values().flatten().copied().collect::<BTreeSet<_>>();
            if !named.iter().eq(&graph.words) {
                graph.words = named.into_iter().collect();
                // Any of them may be new, and lead to a table.
                graph.conduct.were_pointers.clear();
            }
        }
        (&mut graph.conduct, &graph.words)
    }

    pub fn replace(&mut self, executable: Handle, content: Content) {
        self.graph(executable, true).nodes.clear();
        self.update(executable, content);
    }

    pub fn update(&mut self, executable: Handle, content: Content) {
        let Graph { conduct, nodes, changed, kernels, .. } = self.graph(executable, false);
        nodes.extend(content.nodes);
        *changed = true;
        conduct.touches_all |= content.unknown;
        for kernel in content.kernels.into_iter().filter(|kernel| kernels.insert(kernel.key)) {
            conduct.key = conduct.key.rotate_left(1) ^ kernel.key;
            conduct.touches_all |= kernel.touches_all;
            conduct.vetted = false;
            if conduct.name.is_empty() {
                conduct.name = kernel.name;
            }
        }
    }
}

fn nodes_of(graph: Handle) -> Outcome<Vec<Handle>> {
    let mut count = ask!(|out| cuGraphGetNodes(graph, std::ptr::null_mut(), out))?;
    let mut nodes = vec![0; count];
    if count > 0 {
        // SAFETY: there is room for `count` nodes.
        unsafe { driver::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count) }?;
    }
    Ok(nodes)
}

struct Reader<'a> {
    content: Content,
    /// The outermost node that is being read.
    node: Handle,
    kernels: &'a mut Kernels,
    holders: &'a Holders,
}

impl Reader<'_> {
    fn read(&mut self, node: Handle) -> Outcome {
        // SAFETY: the parameters are the driver's own copy.
        let mut add = |node: Node| unsafe { self.add(node) };
        match ask!(|out| cuGraphNodeGetType(node, out))? {
            KERNEL => add(Node::kernel(&ask!(|out| cuGraphKernelNodeGetParams_v2(node, out))?)),
            COPY => add(Node::Copy(&ask!(|out| cuGraphMemcpyNodeGetParams(node, out))?)),
            MEMSET => add(Node::Memset(&ask!(|out| cuGraphMemsetNodeGetParams(node, out))?)),
            MEMORY_OPERATIONS => {
                add(Node::MemoryOperations(&ask!(|out| cuGraphBatchMemOpNodeGetParams(node, out))?))
            }
            CHILD => add(Node::Child(ask!(|out| cuGraphChildGraphNodeGetGraph(node, out))?)),
            kind => add(Node::Other(kind)),
        }
    }

    /// # Safety
    ///
    /// The pointers in the parameters are valid, as the driver requires.
    unsafe fn add(&mut self, node: Node) -> Outcome {
        let is_kernel = matches!(node, Node::Kernel(..));
        let words = match node {
            Node::Kernel(node, library_kernel) => {
                let handle = if node.function == 0 { library_kernel } else { node.function };
                let kernel = self.kernels.get(handle)?;
                self.content.kernels.push(kernel.conduct.clone());
                // SAFETY: the caller's promise.
                unsafe { kernel.words(node.arguments) }
            }
            Node::Copy(copy) => copy.extents().into_iter().flatten().map(|end| end.start).collect(),
            Node::Memset(memset) => vec![memset.to],
            Node::MemoryOperations(node) => {
                // SAFETY: the caller's promise.
                let operations = unsafe { items(node.operations, node.count as usize) };
                operations.iter().filter_map(MemoryOperation::address).collect()
            }
            Node::Child(graph) => {
                return nodes_of(graph)?.into_iter().try_for_each(|n| self.read(n));
            }
            Node::Other(kind) if NAMING_NOTHING.contains(&kind) => Vec::new(),
            // The driver does not tell what is inside a conditional node.
            Node::Other(_) => return Err(Code::NOT_SUPPORTED),
        };
        self.content.checked.extend(words.iter().filter(|_| !is_kernel));
        let pointers = words.into_iter().filter(|word| self.holders.address_of(*word).is_some());
        self.content.nodes.entry(self.node).or_default().extend(pointers);
        Ok(())
    }
}

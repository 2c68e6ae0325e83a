//! Tests of the built-in policies and prefetchers, alone and in the engine.

mod auto;
mod classic;
mod contract;
mod details;
mod pipeline;
mod prefetchers;
mod spreading;
mod workloads;

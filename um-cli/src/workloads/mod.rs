//! The workloads of `um run`, one a module: its flags, its passes, and its kernels as the simulator
//! runs them. The GPU's versions are in `kernels/`.

pub mod bfs;
pub mod gather;
pub mod generate;
pub mod kmeans;
pub mod knn;
pub mod matmul;
mod saving;
pub mod stencil;
pub mod sweep;
pub mod table;

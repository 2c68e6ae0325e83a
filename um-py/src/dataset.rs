//! Datasets: where in their files the rows lie.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::detached;

/// A file, an offset in it and a length.
pub(crate) type Piece = (PathBuf, u64, u64);

#[pyclass(frozen, module = "um._core")]
pub(crate) struct Dataset(pub um::Dataset);

#[pymethods]
impl Dataset {
    #[new]
    fn new(py: Python<'_>, paths: Vec<PathBuf>, tensor: Option<&str>) -> PyResult<Self> {
        detached(py, || um::Dataset::open_shards(&paths, tensor)).map(Self)
    }

    /// NumPy's code for the elements unless they are bfloat16, the shape, and each row's prefix.
    fn layout(&self) -> (Option<&str>, &[usize], usize) {
        (self.0.element().numpy_code(), self.0.shape(), self.0.prefix_bytes())
    }

    /// They last as long as the dataset.
    fn pieces(&self, py: Python<'_>) -> PyResult<Vec<Piece>> {
        let pieces = detached(py, || self.0.pieces())?.into_iter();
        Ok(pieces.map(|piece| (piece.path, piece.offset, piece.bytes)).collect())
    }
}

/// The files of a dataset in these formats, or in um's own.
#[pyfunction]
pub(crate) fn find_shards(
    py: Python<'_>,
    paths: Vec<PathBuf>,
    formats: Option<Vec<String>>,
) -> PyResult<Vec<PathBuf>> {
    let formats = formats.as_ref().map(|all| Vec::from_iter(all.iter().map(String::as_str)));
    detached(py, || um::Dataset::find_shards(&paths, formats.as_deref()))
}

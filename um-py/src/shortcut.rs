//! The path of an operation on paged PyTorch weights, with no Python code on it.
//!
//! A [`Shortcut`] is the `__torch_function__` of the paged tensor class. For a function that neither
//! writes nor keeps its arguments, it leases the weights, perhaps [`ahead`], and passes their plain tensors
//! on. Every other call goes to the general handler, which gives the same results.

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrozenSet, PyTuple};

use crate::ahead::{self, Weight};
use crate::buffer::Buffer;

/// A paged weight: its bytes, and the tensor that is usable while they are leased.
#[pyclass(frozen, module = "um._core")]
pub(crate) struct Operand {
    weight: Arc<Weight>,
    /// Gives the handle of the current stream, which is never destroyed.
    stream: Py<PyAny>,
    #[pyo3(get)]
    plain: Py<PyAny>,
}

#[pymethods]
impl Operand {
    #[new]
    fn new(bytes: Py<Buffer>, device: usize, stream: Py<PyAny>, plain: Py<PyAny>) -> Self {
        Self { weight: Weight::new(bytes, device), stream, plain }
    }
}

impl Drop for Operand {
    /// A run that has its weight would keep a deleted model's memory.
    fn drop(&mut self) {
        Python::try_attach(ahead::interrupt);
    }
}

impl Operand {
    fn is_beside(&self, other: &Self) -> bool {
        let (one, other) = (&self.weight, &other.weight);
        one.device == other.device && Arc::ptr_eq(one.home(), other.home())
    }
}

#[pyclass(frozen, module = "um._core")]
pub(crate) struct Shortcut {
    functions: Py<PyFrozenSet>,
    general: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    /// Each gives a true value while something may keep the tensors that a function sees.
    observers: Vec<Py<PyAny>>,
}

/// A call's arguments, with each paged tensor replaced by its plain one.
struct Call<'py> {
    args: Bound<'py, PyTuple>,
    kwargs: Option<Bound<'py, PyDict>>,
    operands: Vec<Bound<'py, Operand>>,
}

impl<'py> Call<'py> {
    /// Gives nothing if the tensors of the class `paged` cannot share one lease.
    fn unwrap(
        paged: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Option<Self>> {
        let py = paged.py();
        let (mut operands, mut whole) = (Vec::new(), true);
        let mut plain = |argument: Bound<'py, PyAny>| -> PyResult<Bound<'py, PyAny>> {
            if !argument.get_type().is(paged) {
                return Ok(argument);
            }
            let Ok(operand) = argument.getattr(intern!(py, "_operand"))?.cast_into::<Operand>()
            else {
                whole = false;
                return Ok(argument);
            };
            let plain = operand.get().plain.bind(py).clone();
            operands.push(operand);
            Ok(plain)
        };
        let args = PyTuple::new(py, args.iter().map(&mut plain).collect::<PyResult<Vec<_>>>()?)?;
        let kwargs = kwargs.map(|given| {
            let kwargs = PyDict::new(py);
            given.iter().try_for_each(|(name, value)| kwargs.set_item(name, plain(value)?))?;
            PyResult::Ok(kwargs)
        });
        let kwargs = kwargs.transpose()?;
        let together = operands.windows(2).all(|pair| pair[0].get().is_beside(pair[1].get()));
        Ok((whole && together && !operands.is_empty()).then_some(Self { args, kwargs, operands }))
    }

    fn needs_gradients(&self) -> PyResult<bool> {
        let name = intern!(self.args.py(), "requires_grad");
        for argument in self.args.iter().chain(self.kwargs.iter().flat_map(|each| each.values())) {
            if argument.getattr_opt(name)?.map_or(Ok(false), |flag| flag.is_truthy())? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn run(&self, function: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = function.py();
        let stream = self.operands[0].get().stream.call0(py)?.extract(py)?;
        let weights = Vec::from_iter(self.operands.iter().map(|each| each.get().weight.clone()));
        let held = ahead::lease(py, &weights, stream)?;
        let result = function.call(&self.args, self.kwargs.as_ref());
        let ended = held.release(py);
        result.and_then(|result| ended.map(|()| result))
    }
}

impl Shortcut {
    fn plain_call<'py>(
        &self,
        function: &Bound<'py, PyAny>,
        types: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Option<Call<'py>>> {
        let py = function.py();
        // Another subclass's handler could keep the plain tensors.
        if !self.functions.bind(py).contains(function)? || types.len()? != 1 {
            return Ok(None);
        }
        if kwargs.map_or(Ok(false), |kwargs| kwargs.contains(intern!(py, "out")))? {
            return Ok(None);
        }
        for observer in &self.observers {
            if observer.call0(py)?.is_truthy(py)? {
                return Ok(None);
            }
        }
        let Some(call) = Call::unwrap(&types.get_item(0)?, args, kwargs)? else { return Ok(None) };
        let saved = self.is_grad_enabled.call0(py)?.is_truthy(py)? && call.needs_gradients()?;
        Ok((!saved).then_some(call))
    }
}

#[pymethods]
impl Shortcut {
    #[new]
    fn new(
        functions: Py<PyFrozenSet>,
        general: Py<PyAny>,
        is_grad_enabled: Py<PyAny>,
        observers: Vec<Py<PyAny>>,
    ) -> Self {
        Self { functions, general, is_grad_enabled, observers }
    }

    #[pyo3(signature = (func, types, args, kwargs = None))]
    fn __call__<'py>(
        &self,
        func: &Bound<'py, PyAny>,
        types: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let named = kwargs.filter(|kwargs| !kwargs.is_empty());
        match self.plain_call(func, types, args, named)? {
            Some(call) => call.run(func),
            None => self.general.bind(func.py()).call1((func, args, named)),
        }
    }
}

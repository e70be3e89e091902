//! A sequence whose tokens Python picks.

use std::sync::Mutex;

use pyo3::{prelude::*, types::PyByteArray};

use crate::{
    error::Result,
    fork::Owned,
    results,
    waiting::{lock, poll_until},
};

#[pyclass(frozen)]
pub struct Session(Owned<Mutex<tokenmill::Session>>);

/// Reads the bytes of a NumPy array of `float32`.
pub fn floats_from(bytes: &[u8]) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(bytes)
}

impl Session {
    pub fn new(session: tokenmill::Session) -> Self {
        Self(Owned::new(Mutex::new(session)))
    }

    fn with<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut tokenmill::Session) -> tokenmill::Result<T> + Send,
    ) -> Result<T> {
        let session = self.0.get()?;
        Ok(py.detach(|| work(&mut lock(session)))?)
    }
}

#[pymethods]
impl Session {
    fn feed(&self, py: Python, ids: Vec<u32>) -> Result<()> {
        self.with(py, |session| session.feed(&ids))
    }

    fn feed_embeddings(&self, py: Python, rows: &[u8]) -> Result<()> {
        self.with(py, |session| session.feed_embeddings(&floats_from(rows)))
    }

    fn logits<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyByteArray>> {
        let session = self.0.get()?;
        let logits = poll_until(py, |context| lock(session).poll_logits(context).map_ok(<[f32]>::to_vec))??;
        Ok(results::floats(py, &logits))
    }

    fn position(&self, py: Python) -> Result<usize> {
        self.with(py, |session| Ok(session.position()))
    }

    fn rewind(&self, py: Python, position: usize) -> Result<()> {
        self.with(py, |session| session.rewind(position))
    }

    fn fork(&self, py: Python) -> Result<Self> {
        self.with(py, |session| Ok(Self::new(session.fork())))
    }
}

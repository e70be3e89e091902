//! Stops a runner when one of its model's files is overwritten.
//!
//! Weights are read from their files for as long as a model runs. After an overwrite, a step would mix two models, and
//! its pages would be cached under the first one's key.

use std::time::Instant;

use tokenmill_core::{Batch, CacheKind, Limits, MappedFile, OpTime, Result, Runner, StateEdit};

/// A runner that checks its files before and after all work that reads weights.
///
/// The check before keeps it from reading past the end of a shortened file. The check after catches a write during the
/// work, before any result is used.
pub struct WatchedRunner {
    inner: Box<dyn Runner>,
    files: Vec<MappedFile>,
}

impl WatchedRunner {
    /// Wraps a runner that reads its weights from `files`.
    pub fn around(inner: Box<dyn Runner>, files: impl IntoIterator<Item = MappedFile>) -> Box<dyn Runner> {
        Box::new(Self { inner, files: distinct(files) })
    }
}

pub(crate) fn distinct(files: impl IntoIterator<Item = MappedFile>) -> Vec<MappedFile> {
    let mut distinct = Vec::new();
    for file in files {
        if !distinct.contains(&file) {
            distinct.push(file);
        }
    }
    distinct
}

fn while_unchanged<T>(files: &[MappedFile], work: impl FnOnce() -> Result<T>) -> Result<T> {
    let check = || files.iter().try_for_each(MappedFile::check_unchanged);
    check()?;
    let result = work();
    check()?;
    result
}

impl Runner for WatchedRunner {
    fn limits(&self) -> &Limits {
        self.inner.limits()
    }

    fn step(&mut self, batch: &Batch) -> Result<&[f32]> {
        while_unchanged(&self.files, || self.inner.step(batch))
    }

    fn edit(&mut self, edit: StateEdit) -> Result<()> {
        self.inner.edit(edit)
    }

    fn save(&self, kind: CacheKind, id: u32, bytes: &mut Vec<u8>) -> Result<()> {
        self.inner.save(kind, id, bytes)
    }

    fn load(&mut self, kind: CacheKind, id: u32, bytes: &[u8]) -> Result<()> {
        self.inner.load(kind, id, bytes)
    }

    fn verifies_trees(&self) -> bool {
        self.inner.verifies_trees()
    }

    fn hidden(&self, row: usize) -> Option<&[f32]> {
        self.inner.hidden(row)
    }

    fn draft(&mut self, batch: &Batch) -> Result<[&[f32]; 2]> {
        while_unchanged(&self.files, || self.inner.draft(batch))
    }

    fn encode(&mut self, mel: &[f32], resumes: bool, deadline: Instant) -> Result<Option<Vec<f32>>> {
        while_unchanged(&self.files, || self.inner.encode(mel, resumes, deadline))
    }

    fn profile(&self) -> Vec<OpTime> {
        self.inner.profile()
    }
}

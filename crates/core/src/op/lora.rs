//! LoRA adapters: the low-rank update of one linear layer, and the set of adapters that a sequence uses.

use std::sync::Arc;

use half::f16;

/// The most adapters that a model can be loaded with.
pub const MAX_ADAPTERS: usize = u64::BITS as usize;

/// Some of a model's adapters, by their indices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AdapterSet(u64);

impl AdapterSet {
    /// Whether it has the adapter with this index.
    pub fn contains(self, adapter: usize) -> bool {
        self.0 >> adapter & 1 == 1
    }

    /// Whether it has none.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The adapters that are in either set.
    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// One bit for each adapter, from the lowest up.
    pub fn bits(self) -> u64 {
        self.0
    }
}

/// Each index must be below [`MAX_ADAPTERS`].
impl FromIterator<usize> for AdapterSet {
    fn from_iter<I: IntoIterator<Item = usize>>(adapters: I) -> Self {
        Self(adapters.into_iter().fold(0, |bits, adapter| bits | 1 << adapter))
    }
}

/// One adapter's update of a linear layer. It adds `scale × B · A · x` to the rows of the sequences that
/// [use](crate::Span::adapters) the adapter.
#[derive(Clone, Debug)]
pub struct Lora {
    /// The adapter's index.
    pub adapter: usize,
    /// The number of rows of A, and of columns of B.
    pub rank: usize,
    /// The matrix A in row-major order, with a column for each input.
    pub a: Arc<[f16]>,
    /// The matrix B in row-major order, with a row for each output.
    pub b: Arc<[f16]>,
    /// The factor on the update.
    pub scale: f32,
}

impl Lora {
    /// The number of inputs.
    pub fn columns(&self) -> usize {
        self.a.len() / self.rank
    }

    /// The number of outputs.
    pub fn rows(&self) -> usize {
        self.b.len() / self.rank
    }

    /// The update of a layer that has these outputs of this one, in this order.
    pub fn select_rows(&self, rows: impl Iterator<Item = usize>) -> Self {
        let b = rows.flat_map(|row| &self.b[row * self.rank..][..self.rank]).copied().collect();
        Self { b, ..self.clone() }
    }

    /// The update of a layer that takes these inputs of this one, in this order.
    pub fn select_columns(&self, columns: impl Iterator<Item = usize> + Clone) -> Self {
        let a = self.a.chunks(self.columns()).flat_map(|row| columns.clone().map(|column| row[column])).collect();
        Self { a, ..self.clone() }
    }
}

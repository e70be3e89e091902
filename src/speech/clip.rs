//! The spectrogram of a chunk of audio, as a media item for the engine.

use std::{
    mem,
    ops::Range,
    sync::{Arc, OnceLock},
    time::Instant,
};

use sha2::{Digest, Sha256};
use tokenmill_core::{AudioShape, Result, Runner};
use tokenmill_engine::{Encoding, MediaHash, MediaItem, MediaRole, MediaSource};

/// A log-mel spectrogram. It is encoded once, however many attempts read it.
pub(super) struct Clip {
    mel: Vec<f32>,
    hash: MediaHash,
    shape: AudioShape,
    rows: OnceLock<Arc<[f32]>>,
}

impl Clip {
    pub fn new(mel: Vec<f32>, shape: AudioShape) -> Arc<Self> {
        let hash = Sha256::digest(bytemuck::cast_slice(&mel)).into();
        Arc::new(Self { mel, hash, shape, rows: OnceLock::new() })
    }

    /// The number of the encoder's output rows. It can change when the clip is encoded, since a Core ML bundle reports
    /// its own.
    pub fn row_count(&self) -> usize {
        match self.rows.get() {
            Some(rows) => rows.len() / self.shape.width,
            None => self.shape.rows(self.mel.len() / self.shape.bins),
        }
    }

    /// The encoder's output. It is empty until an attempt has read the clip.
    pub fn encoder_output(&self) -> &[f32] {
        self.rows.get().map_or(&[], |rows| rows)
    }

    pub fn to_item(self: &Arc<Self>, placeholders: Range<usize>, role: MediaRole) -> MediaItem {
        MediaItem { hash: self.hash, placeholders, mrope_columns: None, role, source: self.clone() }
    }
}

impl MediaSource for Clip {
    fn start_encoding(self: Arc<Self>) -> Result<Box<dyn Encoding>> {
        Ok(Box::new(ClipEncoding { clip: self, has_begun: false }))
    }
}

struct ClipEncoding {
    clip: Arc<Clip>,
    has_begun: bool,
}

impl Encoding for ClipEncoding {
    fn advance(&mut self, runner: &mut dyn Runner, deadline: Instant) -> Result<Option<Arc<[f32]>>> {
        let Clip { mel, rows, .. } = &*self.clip;
        if rows.get().is_none()
            && let Some(encoded) = runner.encode(mel, mem::replace(&mut self.has_begun, true), deadline)?
        {
            let _ = rows.set(encoded.into());
        }
        Ok(rows.get().cloned())
    }
}

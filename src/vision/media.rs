//! Turns the images of a prompt into the engine's media items, one for each tile.
//!
//! The engine asks for an item's rows only if no cache has them. The image is then resized on a thread of its own, and
//! the tower runs on the engine's, between its steps.

use std::{
    collections::VecDeque,
    path::Path,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use sha2::{Digest, Sha256};
use tokenmill_core::{OpTime, Result, Runner, error};
use tokenmill_cpu::CpuDevice;
use tokenmill_engine::{Encoding, MediaHash, MediaItem, MediaRole, MediaSource, Request};
use tokenmill_image::{Image, Pixels, file_hash, name_image};
use tokenmill_models::{ImageInput, ImageLayout, VisionTower};
use tokenmill_text::PreparedPrompt;

use super::{
    Vision,
    patches::TileCutter,
    tower::{CompiledTower, TowerPass},
};
use crate::Settings;

/// How many images are remembered to have been decoded without an error.
const REMEMBERED_IMAGES: usize = 1024;

/// How long the engine waits for an image that is being resized, before it runs another step.
const POLL_TIME: Duration = Duration::from_millis(1);

/// Encodes the images of one model. Its tower is loaded for the first image.
pub(crate) struct ImageEncoder {
    vision: Arc<Vision>,
    text: ImageInput,
    cpu: CpuDevice,
    quantizes: bool,
    tower: Mutex<Option<Arc<VisionTower>>>,
    /// The compiled tower, while no image is in it.
    idle: Mutex<Option<CompiledTower>>,
    cutter: Mutex<TileCutter>,
    /// The hashes of the latest images that could be decoded, each with its request's cache salt.
    sound_images: Mutex<VecDeque<MediaHash>>,
}

/// Nothing behind these locks is left half changed by a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn hash_with(image: &Image, more: &[u8]) -> MediaHash {
    Sha256::new_with_prefix(file_hash(image)).chain_update(more).finalize().into()
}

impl ImageEncoder {
    /// With `quantizes`, the tower's float weights become Q8_0.
    pub fn new(vision: Arc<Vision>, text: ImageInput, cpu: CpuDevice, quantizes: bool) -> Self {
        Self {
            vision,
            text,
            cpu: cpu.with_int16_gemm(),
            quantizes,
            tower: Mutex::default(),
            idle: Mutex::default(),
            cutter: Mutex::default(),
            sound_images: Mutex::default(),
        }
    }

    /// The request for a prompt with images. It fails if the tower or any image is damaged.
    pub fn request(self: &Arc<Self>, prompt: &PreparedPrompt, settings: &Settings) -> Result<Request> {
        let tower = self.tower()?;
        let mut tokens = prompt.tokens.clone();
        let mut items = Vec::new();
        for (number, placed) in prompt.images.iter().enumerate() {
            self.check_decodes(&placed.image, settings).map_err(|error| name_image(error, &placed.image, number))?;
            for (index, placeholders) in placed.tiles.iter().enumerate() {
                tokens[placeholders.clone()].fill(self.text.pad_token);
                let image = placed.image.clone();
                let tile =
                    Tile { encoder: self.clone(), tower: tower.clone(), image, layout: placed.layout.clone(), index };
                items.push(MediaItem {
                    hash: hash_with(&placed.image, &index.to_le_bytes()),
                    placeholders: placeholders.clone(),
                    mrope_columns: self.text.has_mrope.then_some(placed.layout.tokens.width),
                    role: if self.text.is_bidirectional { MediaRole::Bidirectional } else { MediaRole::Causal },
                    source: Arc::new(tile),
                });
            }
        }
        Ok(Request { media: items.into(), ..Request::uncached(tokens) })
    }

    pub fn mmproj(&self) -> Option<&Path> {
        self.vision.model().ok()?.mmproj.as_deref()
    }

    /// The time spent in each kind of the tower's ops.
    pub fn profile(&self) -> Vec<OpTime> {
        lock(&self.idle).as_ref().map(CompiledTower::profile).unwrap_or_default()
    }

    fn tower(&self) -> Result<Arc<VisionTower>> {
        let mut loaded = lock(&self.tower);
        if let Some(tower) = &*loaded {
            return Ok(tower.clone());
        }
        let model = self.vision.model()?;
        model.check_unchanged()?;
        let tower = model.tower(self.text, self.quantizes);
        let tower = tower.map_err(|cause| cause.prepend("the model's vision tower cannot be used: "))?;
        Ok(loaded.insert(Arc::new(tower)).clone())
    }

    /// Decodes an image that is new, so that a damaged one is refused before the reply starts.
    fn check_decodes(&self, image: &Image, settings: &Settings) -> Result<()> {
        let hash = hash_with(image, format!("{:?}", settings.cache_salt).as_bytes());
        if lock(&self.sound_images).contains(&hash) {
            return Ok(());
        }
        Pixels::decode(image)?;
        if !settings.forget {
            let mut sound_images = lock(&self.sound_images);
            sound_images.truncate(REMEMBERED_IMAGES - 1);
            sound_images.push_front(hash);
        }
        Ok(())
    }
}

/// One pass of the tower: a whole image, or one of its tiles.
struct Tile {
    encoder: Arc<ImageEncoder>,
    tower: Arc<VisionTower>,
    image: Image,
    layout: ImageLayout,
    index: usize,
}

impl Tile {
    /// Does all that comes before the tower's first op, unless the encoding has been abandoned by its turn.
    fn prepare(&self, is_abandoned: impl Fn() -> bool) -> Result<Option<TowerPass>> {
        let encoder = &*self.encoder;
        // Under this lock, only one image at a time takes up memory.
        let mut cutter = lock(&encoder.cutter);
        if is_abandoned() {
            return Ok(None);
        }
        let model = encoder.vision.model()?;
        let batch = cutter.patches(&self.image, &self.layout, self.index, &model.processor, &self.tower)?;
        let capacity = CompiledTower::capacity_for(&model.processor, &self.layout);
        let idle = lock(&encoder.idle).take().filter(|compiled| compiled.capacity() == capacity);
        let compiled = match idle {
            Some(compiled) => compiled,
            None => {
                model.check_unchanged()?;
                let compiled = CompiledTower::new(self.tower.clone(), &model.processor, capacity, &encoder.cpu)?;
                model.check_unchanged()?;
                compiled
            }
        };
        Ok(Some(TowerPass::new(compiled, batch)))
    }
}

impl MediaSource for Tile {
    fn start_encoding(self: Arc<Self>) -> Result<Box<dyn Encoding>> {
        let (sender, prepared) = mpsc::channel();
        let is_wanted = Arc::new(());
        let wanted = Arc::downgrade(&is_wanted);
        let tile = self.clone();
        let prepare = move || {
            if let Some(outcome) = tile.prepare(|| wanted.strong_count() == 0).transpose() {
                let _ = sender.send(outcome);
            }
        };
        thread::Builder::new()
            .name("tokenmill-image".into())
            .stack_size(tokenmill_cpu::STACK_BYTES)
            .spawn(prepare)
            .map_err(|cause| error!(Runtime, "cannot start a thread for an image: {cause}").public())?;
        Ok(Box::new(TileEncoding { encoder: self.encoder.clone(), prepared, pass: None, _is_wanted: is_wanted }))
    }
}

struct TileEncoding {
    encoder: Arc<ImageEncoder>,
    prepared: Receiver<Result<TowerPass>>,
    pass: Option<TowerPass>,
    _is_wanted: Arc<()>,
}

impl Encoding for TileEncoding {
    fn advance(&mut self, _: &mut dyn Runner, deadline: Instant) -> Result<Option<Arc<[f32]>>> {
        let pass = match &mut self.pass {
            Some(pass) => pass,
            None => match self.prepared.recv_timeout(POLL_TIME) {
                Ok(pass) => self.pass.insert(pass?),
                Err(RecvTimeoutError::Timeout) => return Ok(None),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(error!(Runtime, "an image met a fault while it was prepared").public());
                }
            },
        };
        pass.advance(deadline)
    }
}

impl Drop for TileEncoding {
    fn drop(&mut self) {
        if let Some(pass) = self.pass.take() {
            *lock(&self.encoder.idle) = Some(pass.into_tower());
        }
    }
}

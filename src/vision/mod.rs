//! Images in a prompt: finds a model's vision side, and runs its tower.
//!
//! - `find` looks for the tower, in the model's files, in an `mmproj` file or on the hub.
//! - `media` turns the images of a prompt into the engine's media items.
//! - `tower` compiles the tower, and runs it in slices of time.
//! - `patches` turns pixels into the tower's input.

mod find;
mod media;
mod patches;
mod tower;

pub(crate) use find::Vision;
pub(crate) use media::ImageEncoder;

//! Reads image files, and decodes and resizes them as Pillow does for Transformers' image processors.
//!
//! This crate is internal. Programs should use `tokenmill`, whose API is the one that stays stable.

mod containers;
mod file;
mod pixels;

pub use file::{Image, data_url, file_hash, image_from_base64, image_from_url, name_image};
pub use pixels::{Filter, Pixels, Size};

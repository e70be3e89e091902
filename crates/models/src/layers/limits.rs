//! Reads the sizes that have a lower limit than other settings, in every family.

use tokenmill_core::{Result, ensure};

use crate::checkpoint::config::{Config, Name};

const MAX_LAYERS: usize = 4096;
const MAX_HEAD_SIZE: usize = 4096;

pub(crate) fn layer_count(config: &Config, setting: &Name) -> Result<usize> {
    let count = config.count(setting, None)?;
    ensure!(count <= MAX_LAYERS, Model, "there are {count} layers, over the limit of {MAX_LAYERS}");
    Ok(count)
}

pub(crate) fn head_size(config: &Config, setting: &Name, default: Option<usize>) -> Result<usize> {
    config.count(setting, default).and_then(checked_head)
}

/// The size of heads that share out a width.
pub(crate) fn head_share(width: usize, heads: usize) -> Result<usize> {
    ensure!(width.is_multiple_of(heads), Model, "a width of {width} cannot make {heads} heads");
    checked_head(width / heads)
}

fn checked_head(size: usize) -> Result<usize> {
    ensure!(size <= MAX_HEAD_SIZE, Model, "the head size is {size}, over the limit of {MAX_HEAD_SIZE}");
    Ok(size)
}

//! Reads the layer count and the head size, which have tighter limits than other settings.

use tokenmill_core::{Result, ensure};

use crate::checkpoint::config::{Config, Name};

const MAX_LAYERS: usize = 4096;
const MAX_HEAD_SIZE: usize = 4096;

pub(crate) fn layer_count(config: &Config, setting: &Name) -> Result<usize> {
    check_layer_count(config.count(setting, None)?)
}

pub(crate) fn layer_count_or(config: &Config, setting: &Name, default: usize) -> Result<usize> {
    check_layer_count(config.count(setting, Some(default))?)
}

fn check_layer_count(count: usize) -> Result<usize> {
    ensure!(count <= MAX_LAYERS, Model, "there are {count} layers, over the limit of {MAX_LAYERS}");
    Ok(count)
}

pub(crate) fn read_head_dim(config: &Config, setting: &Name, default: Option<usize>) -> Result<usize> {
    config.count(setting, default).and_then(checked_head_dim)
}

/// The head size of a model that splits its hidden size evenly among the heads.
pub(crate) fn split_into_heads(hidden_size: usize, heads: usize) -> Result<usize> {
    ensure!(hidden_size.is_multiple_of(heads), Model, "a width of {hidden_size} cannot make {heads} heads");
    checked_head_dim(hidden_size / heads)
}

pub(crate) fn checked_head_dim(size: usize) -> Result<usize> {
    ensure!(size <= MAX_HEAD_SIZE, Model, "the head size is {size}, over the limit of {MAX_HEAD_SIZE}");
    Ok(size)
}

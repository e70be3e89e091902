//! What stands in for offloading in a build without the `gpu` feature.

use tokenmill_core::{Device, Plan, Result, ensure};

use crate::{Gpu, LoadOptions, ModelInfo, found::Found};

pub(super) fn gpus() -> Vec<Gpu> {
    Vec::new()
}

pub(crate) enum Offload {}

impl Offload {
    pub fn choose(_: &mut Found, options: &LoadOptions) -> Result<()> {
        ensure!(!options.needs_gpu(), InvalidInput, "this build has no GPU support; build it with the `gpu` feature");
        Ok(())
    }

    pub fn describe(&self, _: &mut ModelInfo) {}

    pub fn rows(&self) -> usize {
        match *self {}
    }

    pub fn split(&self) -> Option<&[Plan; 2]> {
        match *self {}
    }

    pub fn open(&self, _: &LoadOptions, _: &mut ModelInfo) -> Result<Box<dyn Device>> {
        match *self {}
    }
}

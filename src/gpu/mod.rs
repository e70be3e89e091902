//! Which GPUs there are, and how much of a model goes to one.

#[cfg_attr(not(feature = "gpu"), path = "absent.rs")]
mod offload;

pub(crate) use offload::Offload;

/// A GPU, as one driver offers it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gpu {
    /// What the driver calls it.
    pub name: String,
    /// `vulkan`, `metal` or `dx12`.
    pub api: &'static str,
    /// `discrete`, `unified` (Apple silicon), `integrated`, `virtual` or `software`.
    pub kind: &'static str,
    /// The bytes of its memory that were free before the model was loaded, if it says.
    pub free_memory: Option<u64>,
    /// Its optional kernels, as [`LoadOptions::gpu_kernels`](crate::LoadOptions::gpu_kernels) takes them.
    pub kernels: String,
}

/// The GPUs of this machine, the best first. It loads their drivers, which can take a moment.
pub fn gpus() -> Vec<Gpu> {
    offload::gpus()
}

//! The GPUs of this machine, and which of the optional kernels each can run.

use std::{cmp::Reverse, fmt, str::FromStr, sync::LazyLock};

use tokenmill_core::{Error, OptionName, Result, ensure, error};
use wgpu::{Backend, Backends, CooperativeScalarType, DeviceType, InstanceDescriptor, InstanceFlags};

use crate::{context::SLICE_BYTES, native};

/// The minimum limits that the shaders need. Every desktop and laptop GPU of the last decade meets them.
const WORKGROUP_BYTES: u32 = 32 << 10;
const WORKGROUP_THREADS: u32 = 256;
const BINDINGS: u32 = 12;

/// The drivers are loaded once and stay loaded. NVIDIA's can crash a process that creates and destroys instances again and again.
static INSTANCES: LazyLock<Vec<wgpu::Instance>> = LazyLock::new(|| {
    let others = wgpu::Instance::new(InstanceDescriptor {
        backends: Backends::METAL | Backends::DX12,
        flags: InstanceFlags::DISCARD_HAL_LABELS,
        ..InstanceDescriptor::new_without_display_handle()
    });
    native::vulkan().into_iter().chain([others]).collect()
});

/// The optional parts of the kernels. With none of them, the plain fallback runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features {
    /// Reductions use subgroup (warp) operations instead of workgroup memory.
    pub subgroups: bool,
    /// Quantized weights are multiplied by 8-bit inputs, with integer dot products.
    pub dot: bool,
    /// GEMM tiles hold 16-bit floats, and prefill sums in whatever order is fastest.
    pub f16: bool,
    /// GEMM tiles use cooperative matrices (tensor cores). This needs `subgroups` and `f16`.
    pub matrices: bool,
}

impl Features {
    const NAMES: [&str; 4] = ["subgroups", "dot", "f16", "matrices"];

    /// Whether a row's results have the same bits in a step of any size.
    pub fn is_batch_invariant(self) -> bool {
        !self.f16
    }

    /// These kernels, without those that are not batch-invariant.
    pub fn batch_invariant(self) -> Self {
        Self { f16: false, matrices: false, ..self }
    }

    fn flags(self) -> [bool; 4] {
        [self.subgroups, self.dot, self.f16, self.matrices]
    }
}

impl fmt::Display for Features {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> =
            Self::NAMES.into_iter().zip(self.flags()).filter_map(|(name, is_on)| is_on.then_some(name)).collect();
        formatter.write_str(&if names.is_empty() { "plain".to_owned() } else { names.join(",") })
    }
}

impl FromStr for Features {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self> {
        let names: Vec<_> = list.split(',').map(|name| name.trim().to_ascii_lowercase()).collect();
        ensure!(
            names == ["plain"] || names.iter().all(|name| Self::NAMES.contains(&name.as_str())),
            InvalidInput,
            "there are no GPU kernels named {list:?}; give plain, or any of {} with commas between",
            Self::NAMES.join(", ")
        );
        let [subgroups, dot, f16, matrices] = Self::NAMES.map(|known| names.iter().any(|name| name == known));
        Ok(Self { subgroups: subgroups || matrices, dot, f16: f16 || matrices, matrices })
    }
}

/// The kind of hardware behind an adapter, from the most preferred to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A card with its own memory.
    Discrete,
    /// Apple silicon, whose GPU reads the shared memory faster than its CPU can.
    Unified,
    /// A GPU that shares the CPU's memory.
    Integrated,
    /// A GPU that a hypervisor provides, or one whose driver does not report its kind.
    Virtual,
    /// A software renderer that runs on the CPU, such as lavapipe.
    Software,
}

impl Kind {
    /// The name that is shown to users.
    pub fn name(self) -> &'static str {
        match self {
            Self::Discrete => "discrete",
            Self::Unified => "unified",
            Self::Integrated => "integrated",
            Self::Virtual => "virtual",
            Self::Software => "software",
        }
    }
}

/// A GPU as one driver offers it.
#[derive(Clone, Debug)]
pub struct Adapter {
    pub(crate) raw: wgpu::Adapter,
    /// What the driver calls it.
    pub name: String,
    /// `vulkan`, `metal` or `dx12`.
    pub api: &'static str,
    /// The name and the version of the driver, as far as it reports them.
    pub driver: String,
    /// The kind of hardware.
    pub kind: Kind,
    /// The bytes of GPU memory that this process may still allocate, if the driver reports that.
    pub free_memory: Option<u64>,
    /// The optional kernels that it offers. Only a trial can tell whether they are right, and whether they are faster.
    pub features: Features,
}

impl Adapter {
    /// Whether the machine may have a real GPU. This loads no driver, since even a software driver costs time and
    /// memory.
    pub fn may_be_real() -> bool {
        tokenmill_core::os::may_have_gpu()
    }

    /// Every adapter, the best first.
    pub fn all() -> Vec<Self> {
        let offered = |instance: &wgpu::Instance| pollster::block_on(instance.enumerate_adapters(Backends::PRIMARY));
        let mut all = Vec::from_iter(INSTANCES.iter().flat_map(offered).map(Self::new));
        // DirectX ranks after Vulkan, because it has neither subgroups nor f16 without a compiler that we would have to
        // ship.
        all.sort_by_key(|adapter| {
            (adapter.check().is_err(), adapter.kind, adapter.api == "dx12", Reverse(adapter.free_memory))
        });
        all
    }

    fn new(raw: wgpu::Adapter) -> Self {
        let info = raw.get_info();
        let driver_info = native::driver_info(&raw);
        let kind = match info.device_type {
            DeviceType::Cpu => Kind::Software,
            DeviceType::DiscreteGpu => Kind::Discrete,
            DeviceType::IntegratedGpu if info.name.starts_with("Apple M") => Kind::Unified,
            DeviceType::IntegratedGpu => Kind::Integrated,
            DeviceType::VirtualGpu | DeviceType::Other => Kind::Virtual,
        };
        let api = match info.backend {
            Backend::Metal => "metal",
            Backend::Dx12 => "dx12",
            _ => "vulkan",
        };
        // A software adapter's heap is a made-up figure.
        let free_memory = driver_info.free_memory.filter(|_| kind != Kind::Software);
        let driver = format!("{} {}", info.driver, info.driver_info).trim().to_owned();
        let mut adapter = Self { raw, name: info.name, api, driver, kind, free_memory, features: Features::default() };
        adapter.features = Features { dot: driver_info.has_fast_dot, ..adapter.supported() };
        adapter
    }

    /// The distinct sets of kernels that may be the fastest on it. The first is batch-invariant.
    pub fn candidates(&self) -> Vec<Features> {
        let mut all =
            vec![self.features.batch_invariant(), Features { matrices: false, ..self.features }, self.features];
        all.dedup();
        if self.kind == Kind::Software {
            // It has no matrix units to gain from, and its speed does not matter.
            all.truncate(1);
        }
        all
    }

    /// Every feature that the adapter can run, even if slowly.
    pub(crate) fn supported(&self) -> Features {
        let has = |feature| self.raw.features().contains(feature);
        let subgroups = has(wgpu::Features::SUBGROUP);
        let f16 = has(wgpu::Features::SHADER_F16);
        Features { subgroups, dot: true, f16, matrices: subgroups && f16 && self.matrix_side().is_some() }
    }

    /// The side of the largest square cooperative matrix with f16 inputs and f32 accumulation.
    pub(crate) fn matrix_side(&self) -> Option<usize> {
        let usable = self.raw.cooperative_matrix_properties().into_iter().filter(|matrix| {
            matrix.ab_type == CooperativeScalarType::F16
                && matrix.cr_type == CooperativeScalarType::F32
                && matrix.n_size == matrix.m_size
                && matrix.k_size == matrix.m_size
                && [8, 16].contains(&matrix.m_size)
                && !matrix.saturating_accumulation
        });
        let fits = 4 * self.raw.get_info().subgroup_max_size <= self.raw.limits().max_compute_invocations_per_workgroup;
        let is_offered = fits && self.raw.features().contains(wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX);
        usable.map(|matrix| matrix.m_size as usize).max().filter(|_| is_offered)
    }

    /// Fails if the adapter cannot run even the plain kernels.
    pub fn check(&self) -> Result<()> {
        let limits = self.raw.limits();
        let needs = [
            (limits.max_compute_workgroup_storage_size, WORKGROUP_BYTES, "bytes of workgroup memory"),
            (limits.max_compute_invocations_per_workgroup, WORKGROUP_THREADS, "threads in a workgroup"),
            (limits.max_storage_buffers_per_shader_stage, BINDINGS, "buffers in a shader"),
            (limits.max_immediate_size, SLICE_BYTES, "bytes of push constants"),
        ];
        for (has, needed, what) in needs {
            if has < needed {
                let error = error!(Runtime, "{} allows {has} {what}, and {needed} are needed", self.name);
                return Err(error.remedy("use {} cpu", &[OptionName::Device]));
            }
        }
        Ok(())
    }

    /// Fails if the adapter does not support all of `features`.
    pub fn check_features(&self, features: Features) -> Result<()> {
        let supported = self.supported();
        ensure!(
            features.flags().into_iter().zip(supported.flags()).all(|(is_wanted, has)| has || !is_wanted),
            InvalidInput,
            "{} cannot run the GPU kernels {features}; choose among {supported}",
            self.name
        );
        Ok(())
    }
}

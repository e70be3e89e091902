//! What a trial measured, and what follows from it: which kernels to use, and whether the GPU is faster than the CPU.

use std::fmt;

use serde_json::{Value, json};
use tokenmill_core::{OptionName, Result, error};
use tokenmill_gpu::Features;

/// Batch invariance is given up only if it makes prefill take longer than this many times the fastest kernels' time.
const MAX_INVARIANCE_COST: f64 = 1.1;

/// A figure for each phase: the seconds of a step, or a ratio of speeds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Phases {
    pub prefill: f64,
    pub decode: f64,
}

/// How a set of kernels did, whose results were right.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct KernelResult {
    pub features: Features,
    /// Whether its results had the same bits in steps of every size. A driver's compiler may reorder sums.
    pub is_batch_invariant: bool,
    /// Whether a step of a few tokens had the bits of one token at a time.
    pub has_exact_drafts: bool,
    /// The time of a step with no layers, for its submission and its transfers.
    pub overhead: Phases,
    /// The time that a layer adds.
    pub layer: Phases,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Verdict {
    /// The time of a layer on the CPU.
    pub cpu_layer: Phases,
    pub right_kernels: Vec<KernelResult>,
    /// Whether any others were wrong, or could not be run.
    pub has_wrong_kernels: bool,
}

/// A GPU's speed, as a multiple of the CPU's.
pub(super) struct Speedup(Phases);

impl Speedup {
    pub fn is_faster(&self) -> bool {
        self.0.prefill > 1.0 && self.0.decode > 1.0
    }
}

impl fmt::Display for Speedup {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Phases { prefill, decode } = self.0;
        write!(formatter, "{prefill:.2} times the CPU's speed in prefill and {decode:.2} in decode")
    }
}

impl KernelResult {
    /// Kernels that are taken to work as they were designed.
    pub fn untried(features: Features) -> Self {
        Self {
            features,
            is_batch_invariant: features.is_batch_invariant(),
            has_exact_drafts: true,
            overhead: Phases::default(),
            layer: Phases::default(),
        }
    }

    fn to_json(self) -> Value {
        json!({
            "kernels": self.features.to_string(),
            "is_batch_invariant": self.is_batch_invariant,
            "has_exact_drafts": self.has_exact_drafts,
            "overhead_seconds": self.overhead.to_json(),
            "layer_seconds": self.layer.to_json(),
        })
    }

    fn from_json(json: &Value) -> Option<Self> {
        Some(Self {
            features: json["kernels"].as_str()?.parse().ok()?,
            is_batch_invariant: json["is_batch_invariant"].as_bool()?,
            has_exact_drafts: json["has_exact_drafts"].as_bool()?,
            overhead: Phases::from_json(&json["overhead_seconds"])?,
            layer: Phases::from_json(&json["layer_seconds"])?,
        })
    }
}

impl Phases {
    /// Combines two figures phase by phase.
    pub fn zip(self, other: Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self { prefill: combine(self.prefill, other.prefill), decode: combine(self.decode, other.decode) }
    }

    fn to_json(self) -> Value {
        json!({"prefill": self.prefill, "decode": self.decode})
    }

    fn from_json(json: &Value) -> Option<Self> {
        Some(Self { prefill: json["prefill"].as_f64()?, decode: json["decode"].as_f64()? })
    }
}

impl Verdict {
    /// The fastest batch-invariant kernels, unless others are much faster in prefill and are allowed.
    pub fn best_kernels(&self, gpu: &str, must_be_invariant: bool) -> Result<KernelResult> {
        let cost = |kernels: &&KernelResult| {
            kernels.layer.prefill * if kernels.is_batch_invariant { 1.0 } else { MAX_INVARIANCE_COST }
        };
        let allowed = self.right_kernels.iter().filter(|kernels| kernels.is_batch_invariant || !must_be_invariant);
        allowed.min_by(|a, b| cost(a).total_cmp(&cost(b))).copied().ok_or_else(|| {
            if self.right_kernels.is_empty() {
                let error = error!(Runtime, "{gpu} gives wrong results, or none, for this model's layers");
                error.remedy("update its driver, or use {} cpu", &[OptionName::Device])
            } else {
                let error = error!(Runtime, "the driver of {gpu} gives other bits in other batches");
                error.remedy("drop {}, or use {} cpu", &[OptionName::BatchInvariant, OptionName::Device])
            }
        })
    }

    /// How these kernels compare with the CPU, on the layers that the GPU would take over.
    pub fn speedup(&self, kernels: &KernelResult, layers: usize) -> Speedup {
        let gpu_layer = kernels.layer.zip(kernels.overhead, |layer, overhead| layer + overhead / layers as f64);
        Speedup(self.cpu_layer.zip(gpu_layer, |cpu, gpu| cpu / gpu))
    }

    pub fn to_json(&self) -> Value {
        json!({
            "cpu_layer_seconds": self.cpu_layer.to_json(),
            "right_kernels": Vec::from_iter(self.right_kernels.iter().map(|kernels| kernels.to_json())),
            "has_wrong_kernels": self.has_wrong_kernels,
        })
    }

    pub fn from_json(json: &Value) -> Option<Self> {
        Some(Self {
            cpu_layer: Phases::from_json(&json["cpu_layer_seconds"])?,
            right_kernels: json["right_kernels"]
                .as_array()?
                .iter()
                .map(KernelResult::from_json)
                .collect::<Option<_>>()?,
            has_wrong_kernels: json["has_wrong_kernels"].as_bool()?,
        })
    }
}

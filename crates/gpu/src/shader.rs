//! Generates shader source from the WGSL templates in `shaders/`.
//!
//! A template is filled in with an op's sizes, so that drivers see constants and unrolled loops. A line that starts
//! with `#` is a Jinja statement. Variables are matched by name at run time, and one that is not set counts as false.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::LazyLock,
};

use minijinja::{Environment, Value, syntax::SyntaxConfig};
use tokenmill_core::{Activation, Result, error};

use crate::graph::BufferId;

macro_rules! sources {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("shaders/", $name, ".wgsl")))),+] };
}

/// The templates that others include.
const PARTS: &[(&str, &str)] = &sources!(
    "affine",
    "attention_splits",
    "common",
    "dequantize",
    "gemm_coop_matrix",
    "gemm_scalar",
    "heads",
    "i_quants",
    "kv_layout",
    "lora",
    "matmul_epilogue",
    "matmul_input",
    "reduce"
);

const KERNELS: &[(&str, &str)] = &sources!(
    "attention",
    "attention_merge",
    "causal_conv",
    "embed",
    "gated_delta_net",
    "gemm",
    "gemm_prepare",
    "gemv",
    "kv_write",
    "lora_shrink",
    "map",
    "moe_group",
    "moe_route",
    "norm"
);

/// A hash of the shaders' source, which tells the kernels of two builds apart.
pub fn kernels_version() -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((PARTS, KERNELS))
}

static TEMPLATES: LazyLock<Result<Environment, minijinja::Error>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().line_statement_prefix("#").keep_trailing_newline(true).build()?);
    for &(name, source) in PARTS.iter().chain(KERNELS) {
        environment.add_template(name, source)?;
    }
    Ok(environment)
});

/// Everything that determines a shader's source. It is the key of the pipeline cache, so layers of the same shape share
/// a pipeline.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Shader {
    template: &'static str,
    settings: BTreeMap<String, Value>,
    bindings: Vec<Binding>,
}

/// A storage buffer as a shader declares it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Binding {
    name: String,
    wgsl_type: String,
    is_read_only: bool,
}

impl Shader {
    pub fn read_only(&self) -> impl Iterator<Item = bool> {
        self.bindings.iter().map(|binding| binding.is_read_only)
    }

    pub fn source(&self) -> Result<String> {
        let is_on = |name: &str| self.settings.get(name).is_some_and(Value::is_true);
        let mut source = String::new();
        if is_on("f16") {
            source += "enable f16;\n";
        }
        if is_on("matrix_side") {
            // Cooperative matrices need uniform control flow only within a subgroup, but the validator cannot tell
            // that from non-uniform control flow.
            source += "enable wgpu_cooperative_matrix;\ndiagnostic(off, derivative_uniformity);\n";
        }
        for (number, Binding { name, wgsl_type, is_read_only }) in self.bindings.iter().enumerate() {
            let access = if *is_read_only { "read" } else { "read_write" };
            source += &format!("@group(0) @binding({number}) var<storage, {access}> {name}: {wgsl_type};\n");
        }
        let malformed =
            |cause: &minijinja::Error| error!(Runtime, "the shader `{}` is malformed: {cause}", self.template);
        let templates = TEMPLATES.as_ref().map_err(malformed)?;
        let settings = Value::from(self.settings.clone());
        for name in ["common", self.template] {
            let rendered = templates.get_template(name).and_then(|template| template.render(settings.clone()));
            source += &rendered.map_err(|cause| malformed(&cause))?;
        }
        Ok(source)
    }
}

/// A shader, and the buffers to bind to it, in the order of its bindings.
#[derive(Clone)]
pub(crate) struct Kernel {
    pub shader: Shader,
    pub buffers: Vec<BufferId>,
}

impl Kernel {
    pub fn new(template: &'static str, batch: BufferId) -> Self {
        let bindings = vec![Binding { name: "batch".to_owned(), wgsl_type: "Batch".to_owned(), is_read_only: true }];
        Self { shader: Shader { template, settings: BTreeMap::new(), bindings }, buffers: vec![batch] }
    }

    /// The same settings and buffers, for another template.
    pub fn named(mut self, template: &'static str) -> Self {
        self.shader.template = template;
        self
    }

    /// Sets a template variable.
    pub fn set(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.shader.settings.insert(name.to_owned(), value.into());
        self
    }

    pub fn sizes<const N: usize>(self, sizes: [(&str, usize); N]) -> Self {
        sizes.into_iter().fold(self, |kernel, (name, size)| kernel.set(name, size))
    }

    /// Sets a template variable to a WGSL `f32` literal.
    pub fn float(self, name: &str, value: f32) -> Self {
        self.set(name, format!("{value:e}f"))
    }

    /// Chooses what `gated` in `common.wgsl` computes.
    pub fn activation(self, activation: Option<Activation>) -> Self {
        match activation {
            Some(Activation::SwigluOai { alpha, limit }) => {
                self.set("activation", "SwigluOai").float("alpha", alpha).float("limit", limit)
            }
            _ => self.set("activation", activation.map(|activation| format!("{activation:?}"))),
        }
    }

    /// Binds `buffer`, if there is one, as an array of `element`. The template variable `name` is then true.
    pub fn bind(mut self, name: &str, element: &str, buffer: Option<BufferId>, is_read_only: bool) -> Self {
        let Some(buffer) = buffer else { return self };
        self.shader.bindings.push(Binding {
            name: name.to_owned(),
            wgsl_type: format!("array<{element}>"),
            is_read_only,
        });
        self.buffers.push(buffer);
        self.set(name, true)
    }

    pub fn reads(self, name: &str, element: &str, buffer: impl Into<Option<BufferId>>) -> Self {
        self.bind(name, element, buffer.into(), true)
    }

    pub fn writes(self, name: &str, element: &str, buffer: impl Into<Option<BufferId>>) -> Self {
        self.bind(name, element, buffer.into(), false)
    }
}

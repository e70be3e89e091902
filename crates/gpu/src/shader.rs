//! Shaders are WGSL templates, filled in with the sizes of an op so that drivers see constants and unrolled loops. A line that
//! starts with `#` is a Jinja statement.

use std::{collections::BTreeMap, sync::LazyLock};

use minijinja::{Environment, Value, syntax::SyntaxConfig};
use tokenmill_core::{Result, error};

use crate::blueprint::BufferId;

macro_rules! sources {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("shaders/", $name, ".wgsl")))),+] };
}

static TEMPLATES: LazyLock<Result<Environment, minijinja::Error>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().line_statement_prefix("#").keep_trailing_newline(true).build()?);
    let parts =
        sources!("blocks", "cells", "common", "heads", "inputs", "outputs", "reduce", "tile_matrices", "tile_threads");
    let kernels = sources!(
        "attend", "convolve", "delta", "embed", "gather", "map", "merge", "norm", "prepare", "route", "store", "tile",
        "vector"
    );
    parts.into_iter().chain(kernels).try_for_each(|(name, source)| environment.add_template(name, source))?;
    Ok(environment)
});

/// All that decides the source of a shader. Layers of one shape share theirs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Shader {
    template: &'static str,
    settings: BTreeMap<String, Value>,
    /// The name of each buffer, its WGSL type, and whether it is only read.
    bindings: Vec<(String, String, bool)>,
}

impl Shader {
    pub fn read_only(&self) -> impl Iterator<Item = bool> {
        self.bindings.iter().map(|binding| binding.2)
    }

    pub fn source(&self) -> Result<String> {
        let is_on = |name: &str| self.settings.get(name).is_some_and(Value::is_true);
        let mut source = String::new();
        source += if is_on("f16") { "enable f16;\n" } else { "" };
        // Matrix units need uniform control flow only within a subgroup, which the validator cannot tell from any other.
        source += if is_on("side") {
            "enable wgpu_cooperative_matrix;\ndiagnostic(off, derivative_uniformity);\n"
        } else {
            ""
        };
        for (number, (name, kind, is_read_only)) in self.bindings.iter().enumerate() {
            let access = if *is_read_only { "read" } else { "read_write" };
            source += &format!("@group(0) @binding({number}) var<storage, {access}> {name}: {kind};\n");
        }
        let fault = |cause: &minijinja::Error| error!(Runtime, "the shader `{}` is malformed: {cause}", self.template);
        let (templates, settings) = (TEMPLATES.as_ref().map_err(fault)?, Value::from(self.settings.clone()));
        for name in ["common", self.template] {
            source += &templates
                .get_template(name)
                .and_then(|it| it.render(settings.clone()))
                .map_err(|cause| fault(&cause))?;
        }
        Ok(source)
    }
}

/// A shader, and the buffers that it is to run on.
#[derive(Clone)]
pub(crate) struct Kernel {
    pub shader: Shader,
    pub buffers: Vec<BufferId>,
}

impl Kernel {
    pub fn new(template: &'static str, batch: BufferId) -> Self {
        let bindings = vec![("batch".to_owned(), "Batch".to_owned(), true)];
        Self { shader: Shader { template, settings: BTreeMap::new(), bindings }, buffers: vec![batch] }
    }

    /// The same settings and buffers, for another template.
    pub fn named(mut self, template: &'static str) -> Self {
        self.shader.template = template;
        self
    }

    pub fn set(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.shader.settings.insert(name.to_owned(), value.into());
        self
    }

    pub fn sizes<const N: usize>(self, sizes: [(&str, usize); N]) -> Self {
        sizes.into_iter().fold(self, |kernel, (name, size)| kernel.set(name, size))
    }

    pub fn float(self, name: &str, value: f32) -> Self {
        self.set(name, format!("{value:e}f"))
    }

    /// Binds an array of `element`, if there is a buffer. The template sees its name as true.
    pub fn bind(mut self, name: &str, element: &str, buffer: Option<BufferId>, is_read_only: bool) -> Self {
        let Some(buffer) = buffer else { return self };
        self.shader.bindings.push((name.to_owned(), format!("array<{element}>"), is_read_only));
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

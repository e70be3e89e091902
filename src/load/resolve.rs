//! The first stage of loading: finds a model's files, reads their metadata, and checks the options against them.

use std::{path::Path, sync::Arc};

use tokenmill_core::{AudioShape, OptionName, Result, ensure, error};
use tokenmill_coreml::{Bundle, CoreMlPrefill, CoreMlUnits, HAS_NATIVE, SpeechBundle, Summary, Target};
use tokenmill_cpu::CpuDevice;
use tokenmill_hub::Files;
use tokenmill_models::{Architecture, Sizes};

use super::{adapters::FoundAdapters, drafts::Drafts};
use crate::{Device, Draft, Kv, LoadOptions, Tokenizer, hub, vision::Vision};

/// What computes a model's logits: a plan of our own ops, or a Core ML bundle.
pub(crate) enum Backend {
    Plan(Box<Architecture>),
    Bundle(Box<Bundle>),
    SpeechBundle(Box<SpeechBundle>),
}

pub(crate) enum Description<'a> {
    Plan(&'a Architecture),
    Bundle(&'a Summary),
}

impl Backend {
    pub fn description(&self) -> Description<'_> {
        match self {
            Self::Plan(architecture) => Description::Plan(architecture),
            Self::Bundle(bundle) => Description::Bundle(bundle.summary()),
            Self::SpeechBundle(bundle) => Description::Bundle(bundle.summary()),
        }
    }

    pub fn sizes(&self) -> Sizes {
        match self.description() {
            Description::Plan(architecture) => architecture.sizes,
            Description::Bundle(summary) => summary.sizes,
        }
    }

    pub fn family(&self) -> &'static str {
        match self.description() {
            Description::Plan(architecture) => architecture.family,
            Description::Bundle(summary) => summary.family,
        }
    }

    /// What a speech model's encoder takes and gives.
    pub fn audio(&self) -> Option<AudioShape> {
        match self {
            Self::Plan(architecture) => architecture.audio.as_ref().map(|audio| audio.shape),
            Self::Bundle(_) => None,
            Self::SpeechBundle(bundle) => Some(bundle.shape()),
        }
    }
}

/// A model whose files have been found and understood, with the options checked against it. No weights are loaded yet.
pub(crate) struct ResolvedModel {
    pub files: Files,
    pub backend: Backend,
    pub drafts: Drafts,
    pub adapters: FoundAdapters,
    pub vision: Arc<Vision>,
    pub cpu: CpuDevice,
    /// The compute units, if Core ML itself is to run it.
    pub coreml_units: Option<CoreMlUnits>,
    /// The context length that the user asked for, or else the model's own.
    pub context: usize,
}

/// What there is to place of a model that runs from a plan.
#[derive(Clone, Copy)]
pub(crate) struct Architectures<'a> {
    pub model: &'a Architecture,
    pub draft_model: Option<&'a Architecture>,
    pub cpu: &'a CpuDevice,
}

impl ResolvedModel {
    /// It is `None` for a Core ML bundle.
    pub fn architectures(&self) -> Option<Architectures<'_>> {
        let Backend::Plan(model) = &self.backend else { return None };
        Some(Architectures { model, draft_model: self.drafts.architecture(), cpu: &self.cpu })
    }

    /// Goes back to the plan without a draft head, for a model that got its head by default.
    pub fn drop_default_head(&mut self, options: &LoadOptions) -> Result<()> {
        if let Files::Weights(source) = &self.files {
            let mut architecture = source.architecture(options.quant)?;
            options.kv.apply(&mut architecture.plan);
            self.backend = Backend::Plan(Box::new(architecture));
            self.drafts = Drafts::Auto { has_head: false };
        }
        Ok(())
    }

    /// Reads the tokenizer, and checks that any draft model has the same vocabulary.
    pub fn tokenizer(&self, options: &LoadOptions) -> Result<Tokenizer> {
        let tokenizer = Tokenizer::from_files(&self.files, options)?.with_vision(self.vision.clone());
        self.drafts.check_vocabulary(&tokenizer, self.backend.sizes().vocabulary)?;
        Ok(tokenizer)
    }
}

/// `name` is a path or a hub name. A hub name is downloaded if it is not in the cache.
pub(crate) fn resolve(name: &Path, options: &LoadOptions) -> Result<ResolvedModel> {
    let mut cpu = options.choose_device()?;
    let mut files = Files::open(&hub::locate_model(name, options)?)?;
    let vision = Arc::new(Vision::find(name, &mut files, options)?);
    let adapters = FoundAdapters::attach(name, &mut files, options)?;
    let coreml_units = match &files {
        Files::Weights(_) => None,
        _ => choose_units(options, HAS_NATIVE).map_err(|error| error.in_file(files.path()))?,
    };
    let target = coreml_units.map_or(Target::Portable(cpu.clone()), Target::Native);
    let mut drafts = Drafts::None;
    let backend = match &files {
        Files::Weights(source) => {
            let has_coreml_options = options.coreml_units.is_some() || options.coreml_prefill != CoreMlPrefill::Auto;
            let path = source.path().display();
            ensure!(
                !has_coreml_options,
                InvalidInput,
                "{path} is no Core ML bundle; drop the Core ML units and prefill"
            );
            let mut architecture = source.architecture(options.quant)?;
            drafts = Drafts::find(name, source, &mut architecture, options)?;
            options.kv.apply(&mut architecture.plan);
            // Such a model only prefills, so the speed of its GEMMs is all that counts.
            if architecture.pooling.is_some() {
                cpu = cpu.with_int16_gemm().with_int8_gemm();
            }
            Backend::Plan(Box::new(architecture))
        }
        Files::SpeechBundle(path) => {
            ensure!(
                options.coreml_prefill == CoreMlPrefill::Auto,
                InvalidInput,
                "this bundle has one way to read a prompt; drop the Core ML prefill"
            );
            let bundle = SpeechBundle::open(path, target)?;
            let has_chosen_units = options.coreml_units.is_some() || options.needs_gpu();
            Backend::SpeechBundle(Box::new(if has_chosen_units { bundle } else { bundle.with_encoder_on_any_units() }))
        }
        Files::Bundle(folder) => Backend::Bundle(Box::new(Bundle::open(folder, target, options.coreml_prefill)?)),
    };
    let context = choose_context(&files, &backend, options)?;
    Ok(ResolvedModel { files, backend, drafts, adapters, vision, cpu, coreml_units, context })
}

fn choose_context(files: &Files, backend: &Backend, options: &LoadOptions) -> Result<usize> {
    let most = backend.sizes().context;
    let default = if let Files::Weights(source) = files { source.default_context() } else { None };
    let context = options.context.unwrap_or(default.map_or(most, |default| default.min(most)));
    // One context serves all the models of a server, and is meant for those that write text. Others only clamp it.
    let is_embedding = matches!(backend, Backend::Plan(architecture) if architecture.pooling.is_some());
    if is_embedding || backend.audio().is_some() {
        return Ok(context.min(most));
    }
    let made = if matches!(backend, Backend::Plan(_)) { "trained" } else { "converted" };
    ensure!(
        context <= most,
        InvalidInput,
        "a context of {context} is more than the {most} tokens that this model was {made} for; ask for less"
    );
    Ok(context)
}

/// Refuses what a bundle cannot honour, and gives the units if Core ML itself is to run it.
fn choose_units(options: &LoadOptions, has_native: bool) -> Result<Option<CoreMlUnits>> {
    if options.needs_gpu() && !has_native {
        let error = error!(InvalidInput, "a Core ML bundle reaches a GPU only through Core ML on a Mac");
        return Err(error.remedy("use {} cpu", &[OptionName::Device]));
    }
    if options.needs_gpu() && (options.gpu_layers.is_some() || options.sets_up_gpu()) {
        let error = error!(InvalidInput, "Core ML chooses a bundle's GPU, layers and kernels itself");
        return Err(error.remedy("give only {} gpu", &[OptionName::Device]));
    }
    ensure!(
        options.quant.is_none(),
        InvalidInput,
        "a Core ML bundle cannot be quantized while it loads; drop the quantization"
    );
    ensure!(
        options.cache_dir.is_none(),
        InvalidInput,
        "the state of a Core ML bundle cannot be kept on disk; drop the cache folder"
    );
    let has_draft = !matches!(options.draft, Draft::Auto | Draft::None);
    for (is_set, option, problem) in [
        (has_draft, OptionName::Draft, "a Core ML bundle cannot check drafts"),
        (options.memory.is_some(), OptionName::Memory, "the weights of a Core ML bundle cannot be streamed"),
        (options.kv != Kv::default(), OptionName::Kv, "a Core ML bundle keeps keys and values as it was converted to"),
    ] {
        if is_set {
            return Err(error!(InvalidInput, "{problem}").remedy("drop {}", &[option]));
        }
    }
    if has_native && (options.device == Device::Auto || options.needs_gpu()) {
        ensure!(
            options.threads.is_none() && options.kernels.is_none(),
            InvalidInput,
            "Core ML chooses its own threads and kernels; drop them, or choose the CPU device"
        );
        if options.batch_invariant {
            let error = error!(InvalidInput, "Core ML does not promise the same bits in every batch");
            return Err(error.remedy("drop {}, or use {} cpu", &[OptionName::BatchInvariant, OptionName::Device]));
        }
        return match options.coreml_units {
            units if !options.needs_gpu() => Ok(Some(units.unwrap_or_default())),
            None | Some(CoreMlUnits::Gpu) => Ok(Some(CoreMlUnits::Gpu)),
            Some(_) => Err(error!(InvalidInput, "the GPU device means Core ML's GPU units")
                .remedy("drop {} or {}", &[OptionName::Device, OptionName::CoreMlUnits])),
        };
    }
    match options.coreml_units {
        None | Some(CoreMlUnits::Cpu) => Ok(None),
        Some(_) if has_native => {
            Err(error!(InvalidInput, "the CPU device cannot use other Core ML units; drop one or the other"))
        }
        Some(_) => Err(error!(
            InvalidInput,
            "Core ML units other than cpu need macOS; drop them, and the bundle runs on the CPU"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_a_mac_the_gpu_device_means_core_mls_gpu_units() {
        let units = |has_native, change: fn(&mut LoadOptions)| {
            let mut options = LoadOptions { device: Device::Gpu, ..LoadOptions::default() };
            change(&mut options);
            choose_units(&options, has_native).map_err(|error| error.to_string())
        };
        assert_eq!(units(true, |_| ()), Ok(Some(CoreMlUnits::Gpu)));
        assert_eq!(units(true, |o| o.coreml_units = Some(CoreMlUnits::Gpu)), Ok(Some(CoreMlUnits::Gpu)));
        assert_eq!(units(true, |o| o.device = Device::Auto), Ok(Some(CoreMlUnits::NeuralEngine)));
        assert_eq!(units(true, |o| o.device = Device::Cpu), Ok(None));
        assert!(units(true, |o| o.coreml_units = Some(CoreMlUnits::All)).unwrap_err().contains("drop `device` or"));
        assert!(units(true, |o| o.gpu_layers = Some(3)).unwrap_err().contains("give only `device` gpu"));
        assert!(units(false, |_| ()).unwrap_err().contains("on a Mac"));
    }
}

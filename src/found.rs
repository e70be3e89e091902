//! Finds a model's files, and checks the options against what they hold.

use std::path::{Path, PathBuf};

use tokenmill_core::{AudioShape, Error, Result, ensure, error};
use tokenmill_coreml::{Bundle, CoreMlPrefill, CoreMlUnits, Folder, HAS_NATIVE, SpeechBundle, Summary, Target};
use tokenmill_cpu::CpuDevice;
use tokenmill_models::{Architecture, Sizes, Source, TextConfig};

use crate::{Device, Draft, Kv, LoadOptions, Tokenizer, drafts::Drafts, gpu::Offload, hub};

/// The Core ML bundle of Qwen3-ASR has no tokenizer, so it takes this model's.
const SPEECH_TOKENIZER: &str = "Qwen/Qwen3-ASR-0.6B";

/// A model on disk, of which nothing has been read but what tells its format.
pub(crate) enum Files {
    Weights(Source),
    Bundle(Folder),
    SpeechBundle(PathBuf),
}

impl Files {
    pub fn open(path: &Path) -> Result<Self> {
        if SpeechBundle::is_among(|name| path.join(name).exists()) {
            return Ok(Self::SpeechBundle(path.to_owned()));
        }
        Folder::find(path)?.map_or_else(|| Source::open(path).map(Self::Weights), |folder| Ok(Self::Bundle(folder)))
    }

    pub fn path(&self) -> &Path {
        match self {
            Self::Weights(source) => source.path(),
            Self::Bundle(folder) => folder.path(),
            Self::SpeechBundle(path) => path,
        }
    }

    pub fn format(&self) -> &'static str {
        match self {
            Self::Weights(source) => source.format(),
            Self::Bundle(_) => "anemll",
            Self::SpeechBundle(_) => "coreml",
        }
    }

    pub fn text(&self, options: &LoadOptions) -> Result<TextConfig> {
        match self {
            Self::Weights(source) => source.text(),
            Self::Bundle(folder) => folder.text(),
            Self::SpeechBundle(path)
                if ["tokenizer.json", "vocab.json"].iter().any(|file| path.join(file).exists()) =>
            {
                TextConfig::from_folder(path)
            }
            Self::SpeechBundle(path) => {
                let advise = |cause: Error| {
                    let lacks =
                        format!("{} has no tokenizer, and that of {SPEECH_TOKENIZER} cannot be had", path.display());
                    Error::new(cause.kind(), format!("{lacks} ({cause}); or copy its tokenizer files into that folder"))
                };
                TextConfig::from_folder(
                    &hub::locate(Path::new(SPEECH_TOKENIZER), hub::Need::Text, options).map_err(advise)?,
                )
            }
        }
    }
}

/// What computes a model's logits.
pub(crate) enum Network {
    Plan(Box<Architecture>),
    Bundle(Box<Bundle>),
    SpeechBundle(Box<SpeechBundle>),
}

pub(crate) enum Description<'a> {
    Plan(&'a Architecture),
    Bundle(&'a Summary),
}

impl Network {
    pub fn description(&self) -> Description<'_> {
        match self {
            Self::Plan(architecture) => Description::Plan(architecture),
            Self::Bundle(bundle) => Description::Bundle(bundle.summary()),
            Self::SpeechBundle(bundle) => Description::Bundle(bundle.summary()),
        }
    }

    pub fn sizes(&self) -> Sizes {
        let (Description::Plan(Architecture { sizes, .. }) | Description::Bundle(Summary { sizes, .. })) =
            self.description();
        *sizes
    }

    pub fn family(&self) -> &'static str {
        let (Description::Plan(Architecture { family, .. }) | Description::Bundle(Summary { family, .. })) =
            self.description();
        family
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

/// A model whose files have been found and understood, with the options checked against it.
pub(crate) struct Found {
    pub files: Files,
    pub network: Network,
    pub drafts: Drafts,
    pub device: CpuDevice,
    /// The units, if Core ML itself is to run it.
    pub units: Option<CoreMlUnits>,
    pub offload: Option<Offload>,
    pub context: usize,
    /// What the user should know of the choice of device.
    pub notices: Vec<String>,
}

impl Found {
    pub fn open(model: &Path, options: &LoadOptions) -> Result<Self> {
        let device = options.choose_device()?;
        let files = Files::open(&hub::locate(model, hub::Need::Weights, options)?)?;
        let mut drafts = Drafts::None;
        let (network, units) = match &files {
            Files::Weights(source) => {
                let has_coreml_options =
                    options.coreml_units.is_some() || options.coreml_prefill != CoreMlPrefill::Auto;
                let path = source.path().display();
                ensure!(
                    !has_coreml_options,
                    InvalidInput,
                    "{path} is no Core ML bundle; drop the Core ML units and prefill"
                );
                let mut architecture = source.architecture(options.quant)?;
                drafts = Drafts::find(model, source, &mut architecture, options)?;
                options.kv.apply(&mut architecture.plan);
                (Network::Plan(Box::new(architecture)), None)
            }
            Files::SpeechBundle(path) => {
                let units = choose_units(options).map_err(|error| error.in_file(files.path()))?;
                ensure!(
                    options.coreml_prefill == CoreMlPrefill::Auto,
                    InvalidInput,
                    "this bundle has one way to read a prompt; drop the Core ML prefill"
                );
                (
                    Network::SpeechBundle(Box::new(SpeechBundle::open(
                        path,
                        units.map_or(Target::Portable(device), Target::Native),
                    )?)),
                    units,
                )
            }
            Files::Bundle(folder) => {
                let units = choose_units(options).map_err(|error| error.in_file(files.path()))?;
                let target = units.map_or(Target::Portable(device), Target::Native);
                (Network::Bundle(Box::new(Bundle::open(folder, target, options.coreml_prefill)?)), units)
            }
        };
        let most = network.sizes().context;
        let (context, made) = match (&network, options.context.unwrap_or(most)) {
            // One context serves all the models of a server, and is meant for those that write text.
            (Network::Plan(architecture), context) if architecture.pooling.is_some() => (context.min(most), ""),
            (_, context) if network.audio().is_some() => (context.min(most), ""),
            (Network::Plan(_), context) => (context, "trained"),
            (_, context) => (context, "converted"),
        };
        ensure!(
            context <= most,
            InvalidInput,
            "a context of {context} is more than the {most} tokens that this model was {made} for; ask for less"
        );
        let mut found = Self { files, network, drafts, device, units, offload: None, context, notices: Vec::new() };
        Offload::choose(&mut found, options)?;
        // What drafts cost on a real GPU has not been measured.
        if found.offload.is_some() && options.draft == Draft::Auto {
            found.drafts = Drafts::None;
        }
        Ok(found)
    }

    pub fn tokenizer(&self, options: &LoadOptions) -> Result<Tokenizer> {
        let tokenizer = Tokenizer::from_files(&self.files, options)?;
        self.drafts.check_vocabulary(&tokenizer, self.network.sizes().vocabulary).map(|()| tokenizer)
    }
}

/// Refuses what a bundle cannot honour, and gives the units if Core ML itself is to run it.
fn choose_units(options: &LoadOptions) -> Result<Option<CoreMlUnits>> {
    for (is_asked, refusal) in [
        (options.needs_gpu(), "a Core ML bundle reaches a GPU only through Core ML on a Mac; use --coreml-units gpu"),
        (options.quant.is_some(), "a Core ML bundle cannot be quantized while it loads; drop the quantization"),
        (options.cache_dir.is_some(), "the state of a Core ML bundle cannot be kept on disk; drop the cache folder"),
        (!matches!(options.draft, Draft::Auto | Draft::None), "a Core ML bundle cannot check drafts; drop --draft"),
        (options.memory.is_some(), "the weights of a Core ML bundle cannot be streamed; drop --memory"),
        (options.kv != Kv::default(), "a Core ML bundle keeps keys and values as it was converted to; drop --kv"),
    ] {
        ensure!(!is_asked, InvalidInput, "{refusal}");
    }
    if HAS_NATIVE && options.device == Device::Auto {
        ensure!(
            options.threads.is_none() && options.kernels.is_none(),
            InvalidInput,
            "Core ML chooses its own threads and kernels; drop them, or choose the CPU device"
        );
        return Ok(Some(options.coreml_units.unwrap_or_default()));
    }
    match options.coreml_units {
        None | Some(CoreMlUnits::Cpu) => Ok(None),
        Some(_) if HAS_NATIVE => {
            Err(error!(InvalidInput, "the CPU device cannot use other Core ML units; drop one or the other"))
        }
        Some(_) => Err(error!(
            InvalidInput,
            "Core ML units other than cpu need macOS; drop them, and the bundle runs on the CPU"
        )),
    }
}

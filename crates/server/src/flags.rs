//! Names the library's options by their command-line flags. The server's log needs that as much as the command line does.

use tokenmill_core::{Error, OptionName};

/// The whole message of an error, for the person who ran the command.
pub fn message_with_flags(error: &Error) -> String {
    error.message_with(flag_of)
}

/// The flag that sets an option, or the command that does what a function does.
fn flag_of(option: OptionName) -> &'static str {
    match option {
        OptionName::BatchInvariant => "--batch-invariant",
        OptionName::ChatTemplate => "--chat-template",
        OptionName::Context => "--context",
        OptionName::CoreMlUnits => "--coreml-units",
        OptionName::Device => "--device",
        OptionName::Draft => "--draft",
        OptionName::GpuKernels => "--gpu-kernels",
        OptionName::GpuLayers => "--gpu-layers",
        OptionName::GpuList => "`tokenmill inspect`",
        OptionName::ImageTokens => "--image-tokens",
        OptionName::Kernels => "--kernels",
        OptionName::Kv => "--kv",
        OptionName::Lora => "--lora",
        OptionName::Memory => "--memory",
        OptionName::Mmproj => "--mmproj",
        OptionName::Offline => "--offline",
        OptionName::Parallel => "--parallel",
        OptionName::Profile => "--profile",
        OptionName::Pull => "tokenmill pull",
        OptionName::Quant => "--quant",
        OptionName::RawPrompt => "--raw",
        OptionName::Temperature => "--temperature",
        OptionName::Tokenizer => "--tokenizer",
        OptionName::Tools => "--tools",
        OptionName::Track => "--track",
    }
}

//! The one error type. A message is a single line that names the file or field at fault, and the remedy.
//!
//! What a program needs to know about an error is data beside the message: its kind, the [`Field`] that it is about, the
//! options that it names, and how much of it a client of the server may read. Nothing goes by the wording.

use std::{fmt, io, path::Path};

/// The result of a call that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option or a request is wrong, or cannot be honoured by this model.
    InvalidInput,
    /// The prompt does not fit in the context.
    ContextOverflow,
    /// The model is damaged or uses something that is not supported.
    Model,
    /// A file could not be read or written.
    Io,
    /// A model could not be fetched from the hub.
    Download,
    /// The machine or the engine could not do the work, as when memory runs out.
    Runtime,
}

impl ErrorKind {
    /// Whether the request is at fault. Such a message quotes the request, and none of the files of the machine.
    fn is_about_request(self) -> bool {
        matches!(self, Self::InvalidInput | Self::ContextOverflow)
    }
}

/// The field of a request that an [`Error`] is about. The server turns it into the `param` of its protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// The prompt, including that of a transcription.
    Prompt,
    /// The length of the prompt, which the context cannot hold.
    PromptLength {
        /// The prompt's tokens. For a very long prompt it is a lower bound.
        tokens: usize,
        /// The context length.
        context: usize,
    },
    /// The tools of a chat, or the schema of one.
    Tools,
    /// The choice among the tools.
    ToolChoice,
    /// The JSON Schema of the answer.
    Schema,
    /// The grammar of the answer.
    Grammar,
    /// The fewest tokens that the reply may have.
    MinTokens,
    /// The extra variables of the chat template.
    TemplateVariables,
    /// The `QUANT` of a hub name.
    Quant,
    /// The sound track to transcribe.
    Track,
    /// The spoken language.
    Language,
    /// The request to translate speech.
    Translate,
    /// The request for the times of words.
    WordTimestamps,
    /// The container or the codec of a recording, which another program may be able to read.
    AudioFormat,
}

/// An option or a function that a message names. It is shown by its name in the library, and the command line shows its
/// flag or command instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "`in_library` says what each stands for")]
pub enum OptionName {
    BatchInvariant,
    ChatTemplate,
    Context,
    CoreMlUnits,
    Device,
    Draft,
    GpuKernels,
    GpuLayers,
    GpuList,
    ImageTokens,
    Kernels,
    Kv,
    Lora,
    Memory,
    Mmproj,
    Offline,
    Parallel,
    Profile,
    Pull,
    Quant,
    RawPrompt,
    Temperature,
    Tokenizer,
    Tools,
    Track,
}

impl OptionName {
    fn in_library(self) -> &'static str {
        match self {
            Self::BatchInvariant => "`batch_invariant`",
            Self::ChatTemplate => "`chat_template`",
            Self::Context => "`context`",
            Self::CoreMlUnits => "`coreml_units`",
            Self::Device => "`device`",
            Self::Draft => "`draft`",
            Self::GpuKernels => "`gpu_kernels`",
            Self::GpuLayers => "`gpu_layers`",
            Self::GpuList => "`gpus()`",
            Self::Kernels => "`kernels`",
            Self::Kv => "`kv`",
            Self::Lora => "`lora`",
            Self::Memory => "`memory`",
            Self::Mmproj => "`mmproj`",
            Self::ImageTokens => "`image_tokens`",
            Self::Offline => "`offline`",
            Self::Parallel => "`parallel`",
            Self::Profile => "`profile`",
            // It has no backticks, since the name of a model follows inside them.
            Self::Pull => "pull",
            Self::Quant => "`quant`",
            Self::RawPrompt => "`Prompt::Raw`",
            Self::Temperature => "`temperature`",
            Self::Tokenizer => "`tokenizer`",
            Self::Tools => "`Chat::set_tools`",
            Self::Track => "`track`",
        }
    }
}

/// A failure, with a message written for the user.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    field: Option<Field>,
    /// How many bytes at the start of the message a client of the server may read, if it may read any.
    public_len: Option<usize>,
    /// The options that the message names, in order, each with the byte offset of its name.
    options: Vec<(usize, OptionName)>,
}

impl Error {
    /// Makes an error from its kind and message.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        let public_len = kind.is_about_request().then_some(message.len());
        Self { kind, message, field: None, public_len, options: Vec::new() }
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    #[doc(hidden)]
    pub fn io(action: &str, path: &Path, cause: &io::Error) -> Self {
        Self::new(ErrorKind::Io, format!("cannot {action} {}: {cause}", path.display()))
    }

    /// Changes the kind, and nothing else.
    #[doc(hidden)]
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// Records which field of the request is at fault.
    #[doc(hidden)]
    pub fn about(self, field: Field) -> Self {
        Self { field: Some(field), ..self }
    }

    /// The field of the request that is at fault, if it is known.
    #[doc(hidden)]
    pub fn field(&self) -> Option<Field> {
        self.field
    }

    /// Lets a client of the server read the message as it now stands, so it must name no file of the server. An error
    /// about the request starts out public, and any other private.
    #[doc(hidden)]
    pub fn public(self) -> Self {
        Self { public_len: Some(self.message.len()), ..self }
    }

    /// The part of the message that a client of the server may read.
    #[doc(hidden)]
    pub fn public_text(&self) -> Option<&str> {
        self.public_len.map(|len| &self.message[..len])
    }

    #[doc(hidden)]
    pub fn in_file(self, path: &Path) -> Self {
        self.prepend(&format!("{}: ", path.display()))
    }

    /// Puts `text` before the message. It may name a file, so only an error about the request stays public.
    #[doc(hidden)]
    pub fn prepend(mut self, text: &str) -> Self {
        self.message.insert_str(0, text);
        self.public_len = self.public_len.filter(|_| self.kind.is_about_request()).map(|len| len + text.len());
        for (offset, _) in &mut self.options {
            *offset += text.len();
        }
        self
    }

    /// Adds `text` to the message. Clients of the server do not see it.
    #[doc(hidden)]
    pub fn append(mut self, text: &str) -> Self {
        self.message.push_str(text);
        self
    }

    /// As [`Self::append`], with the name of one of the `options` in place of each `{}`.
    #[doc(hidden)]
    pub fn append_options(mut self, template: &'static str, options: &[OptionName]) -> Self {
        debug_assert_eq!(template.matches("{}").count(), options.len(), "{template}");
        let mut options = options.iter();
        for text in template.split("{}") {
            self.message.push_str(text);
            if let Some(&option) = options.next() {
                self.options.push((self.message.len(), option));
                self.message.push_str(option.in_library());
            }
        }
        self
    }

    /// Adds a remedy that names options, one for each `{}`. Clients of the server cannot set them, and do not see it.
    #[doc(hidden)]
    pub fn remedy(self, template: &'static str, options: &[OptionName]) -> Self {
        self.append("; ").append_options(template, options)
    }

    /// The whole message, with each option under the name that `name_of` gives it.
    #[doc(hidden)]
    pub fn message_with(&self, name_of: fn(OptionName) -> &'static str) -> String {
        let mut message = self.message.clone();
        for &(offset, option) in self.options.iter().rev() {
            message.replace_range(offset..offset + option.in_library().len(), name_of(option));
        }
        message
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Makes an [`Error`] from an [`ErrorKind`] variant and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`error!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::error!($($error)+).into()),
        }
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_keep_their_places_when_the_message_grows() {
        let error = error!(InvalidInput, "é has {{}} and `track`")
            .remedy("give {} or {}", &[OptionName::Track; 2])
            .in_file(Path::new("ü"))
            .append(" now");
        assert_eq!(error.to_string(), "ü: é has {} and `track`; give `track` or `track` now");
        assert_eq!(error.message_with(|_| "-t"), "ü: é has {} and `track`; give -t or -t now");
        assert_eq!(error.public_text(), Some("ü: é has {} and `track`"));
    }
}

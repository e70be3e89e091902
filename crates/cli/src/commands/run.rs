//! `tokenmill run`: answers one prompt, or shows its rendered text or its logits.

use std::{
    ffi::OsStr,
    io::{self, Write},
    path::{Path, PathBuf},
};

use same_file::Handle;
use serde_json::json;
use tokenmill::{Chat, Error, Image, LoadOptions, Message, Model, Prompt, Settings, Tokenizer, Tool, ToolChoice};
use tokenmill_core::{ensure, error};
use tokenmill_server::{cutoff::RequiredOutput, flags::message_with_flags};

use super::{
    profile::show_profile,
    reply::{self, Streamed, show_tokens},
};
use crate::{
    failure::{Failure, Outcome},
    input,
    options::{CacheArgs, LoadArgs, PromptArgs, SamplingArgs},
    output::{self, note},
    overwrite::{self, ReadFiles},
    permissions::Readers,
};

/// The options that need a chat template, and so conflict with a raw prompt.
const TEMPLATED: [&str; 7] = ["image", "system", "think", "no_think", "chat_template", "tools", "tool_choice"];

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").args(["text", "prompt", "messages", "prompt_ids"]))]
pub struct Args {
    /// What to ask. Text that is piped in is the prompt, or follows this after a blank line
    #[arg(value_name = "PROMPT")]
    text: Option<String>,
    /// It is there only so that `run MODEL PROMPT` gets a helpful error.
    #[arg(hide = true)]
    more_words: Vec<String>,
    /// Print one JSON object in place of the stream
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    loading: LoadArgs,
    /// The same as PROMPT
    #[arg(short, long, allow_hyphen_values = true, help_heading = "Prompt")]
    prompt: Option<String>,
    #[command(flatten)]
    prompt_args: PromptArgs,
    /// Continue the text as it is, with no chat template; control tokens in it are honoured
    #[arg(long, conflicts_with_all = TEMPLATED, conflicts_with_all = ["messages", "prompt_ids"], help_heading = "Prompt")]
    raw: bool,
    /// Show the model an image (PNG, JPEG, WebP, GIF, BMP or TIFF) before the text; may be repeated
    #[arg(long, value_name = "FILE", help_heading = "Prompt")]
    image: Vec<PathBuf>,
    /// Answer a conversation: a JSON object with `messages` and optional `tools`
    #[arg(long, value_name = "FILE", help_heading = "Prompt")]
    messages: Option<PathBuf>,
    /// Offer the tools in this JSON file, as OpenAI declares them; each call is printed as a line of JSON
    #[arg(long, value_name = "FILE", help_heading = "Prompt")]
    tools: Option<PathBuf>,
    /// auto, none, required, or the name of the tool to call [default: auto]
    #[arg(long, value_name = "CHOICE", help_heading = "Prompt")]
    tool_choice: Option<String>,
    /// Continue exactly these token ids, such as 1,2,3
    #[arg(long, value_name = "IDS", conflicts_with_all = TEMPLATED, allow_hyphen_values = true, help_heading = "Prompt")]
    prompt_ids: Option<String>,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    cache: CacheArgs,
    /// Print the prompt as the model would get it, and exit; no weights are loaded
    #[arg(long, conflicts_with_all = ["dump_logits", "profile"], help_heading = "Looking inside")]
    print_prompt: bool,
    /// List the tokens of the prompt and the reply on stderr
    #[arg(long, help_heading = "Looking inside")]
    show_tokens: bool,
    /// Show the time per op and per token on stderr
    #[arg(long, help_heading = "Looking inside")]
    profile: bool,
    /// Write the logits after the prompt as little-endian f32, show the top 10 on stderr, and exit
    #[arg(long, value_name = "FILE", help_heading = "Looking inside")]
    dump_logits: Option<PathBuf>,
}

pub fn run(args: &Args) -> Outcome {
    check_words(args)?;
    let settings = args.sampling.settings()?;
    let prompt = prompt(args)?;
    settings.validate_prompt(&prompt)?;
    let mut options = args.loading.options();
    options.chat_template.clone_from(&args.prompt_args.chat_template);
    options.profile = args.profile;
    args.cache.apply(&mut options);

    if args.print_prompt {
        let tokenizer = Tokenizer::load(args.loading.path(), &options)?;
        output::warn(tokenizer.warnings());
        let text = tokenizer.render_with(&prompt, &settings)?;
        match tokenizer.encode_prompt_with(&prompt, &settings) {
            Ok(ids) if args.show_tokens => show_tokens("prompt", &ids, &tokenizer),
            Ok(_) => {}
            Err(error) => note!("warning: running this would be refused: {}", message_with_flags(&error)),
        }
        return if args.json { output::print_line(json!({"prompt": text})) } else { output::print(&text) };
    }
    let (model, load_time) = args.loading.load(&options)?;
    if let Some(path) = &args.dump_logits {
        check_dump_path(args, &options, &model, path)?;
    }
    if args.show_tokens {
        show_tokens("prompt", &model.tokenizer().encode_prompt_with(&prompt, &settings)?, model.tokenizer());
    }
    if let Some(path) = &args.dump_logits {
        return dump_logits(args, &model, &prompt, &settings, path);
    }

    let required = RequiredOutput::by(&prompt, &settings);
    let mut tokens = model.generate(prompt, &settings)?;
    let Streamed { arrivals, was_interrupted } = reply::stream(&mut tokens, args.json)?;
    let reply = tokens.finish()?;
    reply::print_summary(&reply, model.info(), load_time, args.json)?;
    if args.show_tokens {
        show_tokens("reply", &reply.output_ids, model.tokenizer());
    }
    if args.profile {
        show_profile(&model, Some(reply.timings.prefill_tokens + reply.timings.decode_tokens), &arrivals);
    }
    if was_interrupted {
        Err(Failure::Interrupted)
    } else {
        reply::check_ending(&reply, required, model.info(), args.json)
    }
}

/// Refuses a first word that seems meant as the model, as `ollama run` takes it.
fn check_words(args: &Args) -> Outcome {
    let Some(word) = &args.text else { return Ok(()) };
    ensure!(
        args.loading.model_args.model.is_some() || !looks_like_model(word),
        InvalidInput,
        "`{word}` looks like a model, but `run` takes the prompt there; write `run -m {word} PROMPT` or `chat {word}`, or give it to --prompt"
    );
    ensure!(
        args.more_words.is_empty(),
        InvalidInput,
        "the prompt must be one argument; put it in quotes, and give a model with -m"
    );
    Ok(())
}

fn looks_like_model(word: &str) -> bool {
    let path = Path::new(word);
    let is_weights =
        |extension: &OsStr| ["gguf", "apr", "safetensors"].iter().any(|known| extension.eq_ignore_ascii_case(known));
    let is_name = word.chars().all(|character| character.is_ascii_alphanumeric() || r"/\:._-~".contains(character));
    // A name on the hub or in Ollama has a separator, and nearly always a version or a size.
    let has_version = word.split_once(['/', ':']).is_some_and(|(owner, name)| {
        owner.contains(char::is_alphabetic)
            && name.contains(char::is_alphabetic)
            && !word.contains("://")
            && word.contains(|character: char| character.is_ascii_digit())
    });
    let is_ollama_name = ["llama", "qwen", "gemma", "phi", "smollm", "granite", "deepseek-r"].iter().any(|family| {
        word.strip_prefix(family).is_some_and(|version| version.starts_with(|first: char| first.is_ascii_digit()))
    });
    ["config.json", "meta.yaml"].iter().any(|file| path.join(file).is_file())
        || (path.extension().is_some_and(is_weights) && (is_name || path.is_file()))
        || (is_name && (has_version || is_ollama_name || word.starts_with("hf.co/")))
}

fn prompt(args: &Args) -> Outcome<Prompt> {
    if let Some(ids) = &args.prompt_ids {
        let words = ids
            .trim()
            .trim_start_matches('[')
            .trim_end_matches(']')
            .split([',', ' ', '\n'])
            .filter(|word| !word.is_empty());
        let parse = |word: &str| {
            word.parse().map_err(|_| error!(InvalidInput, "`{word}` is not a token id; write --prompt-ids 1,2,3"))
        };
        return Ok(Prompt::Ids(words.map(parse).collect::<Result<_, _>>()?));
    }
    if let Some(path) = &args.messages {
        let chat = Chat::from_file(path)?;
        ensure!(!chat.messages.is_empty(), InvalidInput, "{}: `messages` is empty; add a message", path.display());
        let has_system = chat.messages[0].role() == "system";
        ensure!(
            !has_system || args.prompt_args.system.is_none(),
            InvalidInput,
            "{} has a system message; drop --system",
            path.display()
        );
        return chat_prompt(args, chat);
    }
    let mut piped = input::piped()?.unwrap_or_default();
    if !args.raw {
        // The style of line endings, and blank lines around the text, are not part of a message.
        piped = input::unix_lines(&piped).trim_start_matches('\n').trim_end().to_owned();
    }
    let parts = [args.text.as_deref().or(args.prompt.as_deref()).unwrap_or_default(), &piped];
    let text = parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n");
    ensure!(
        !text.is_empty() || !args.image.is_empty(),
        InvalidInput,
        "the prompt is empty; give one, as in: tokenmill run \"Why is the sky blue?\""
    );
    if args.raw { Ok(Prompt::Raw(text)) } else { chat_prompt(args, Chat::new(vec![Message::user(text)])) }
}

/// Adds the images, the tools, the system message and the thinking switch to a chat.
fn chat_prompt(args: &Args, mut chat: Chat) -> Outcome<Prompt> {
    for path in &args.image {
        let last = chat.messages.iter_mut().rfind(|message| message.role() == "user");
        let last = last.ok_or_else(|| error!(InvalidInput, "--image needs a message from the user; add one"))?;
        *last = last.clone().with_image(Image::from_file(path)?);
    }
    if let Some(path) = &args.tools {
        ensure!(chat.tools().is_empty(), InvalidInput, "the file of messages has `tools` too; keep them in one place");
        chat.set_tools(Tool::from_file(path)?);
    }
    chat.tool_choice = match args.tool_choice.as_deref() {
        None | Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("required") => ToolChoice::Required,
        Some(name) => ToolChoice::Named(name.into()),
    };
    Ok(args.prompt_args.apply(chat).into())
}

fn check_dump_path(args: &Args, options: &LoadOptions, model: &Model, path: &Path) -> Outcome {
    const OPTION: &str = "--dump-logits";
    let files = overwrite::model_files(args.loading.path(), options)?;
    let mut inputs = ReadFiles::default();
    inputs.add_model(&files);
    inputs.add_stdin();
    inputs.add(args.messages.as_deref(), "the input of --messages");
    for image in &args.image {
        inputs.add(Some(image.as_path()), "the input of --image");
    }
    inputs.add(options.mmproj.as_deref(), "the input of --mmproj");
    inputs.add(args.tools.as_deref(), "the input of --tools");
    inputs.add(args.prompt_args.chat_template.as_deref(), "the input of --chat-template");
    inputs.add(args.sampling.json_schema.as_deref(), "the input of --json-schema");
    inputs.add(args.sampling.grammar.as_deref(), "the input of --grammar");
    inputs.check(path, OPTION)?;

    // An earlier dump may be replaced, even in the model's folder.
    let dump_bytes = (model.info().vocabulary * size_of::<f32>()) as u64;
    if path.metadata().is_ok_and(|metadata| ![0, dump_bytes].contains(&metadata.len())) {
        overwrite::check_other_model_files(path, &files, OPTION)?;
    }
    Ok(())
}

/// Who may read all the files that the prompt came from. A dump gets no other readers, since logits reveal much of a prompt.
fn prompt_readers(args: &Args) -> Readers {
    let named = [&args.messages, &args.tools].into_iter().flatten().chain(&args.image).map(|path| path.metadata());
    let reads_stdin = args.messages.is_none() && args.prompt_ids.is_none();
    let stdin = Handle::stdin().ok().filter(|_| reads_stdin).map(|stdin| stdin.as_file().metadata());
    let files = named.chain(stdin).flatten().filter(|metadata| metadata.is_file());
    files.map(|metadata| Readers::of(&metadata)).fold(Readers::Anyone, Readers::and)
}

fn write_dump(path: &Path, bytes: &[u8], readers: Readers) -> io::Result<()> {
    let mut file = readers.file_options().write(true).create(true).truncate(false).open(path)?;
    if file.metadata()?.is_file() {
        readers.restrict(&file)?;
        file.set_len(0)?;
    }
    file.write_all(bytes)
}

fn dump_logits(args: &Args, model: &Model, prompt: &Prompt, settings: &Settings, path: &Path) -> Outcome {
    let ids = model.encode_prompt(prompt, settings)?;
    let has_images =
        matches!(prompt, Prompt::Chat(chat) if chat.messages.iter().any(|it| it.images().next().is_some()));
    ensure!(
        !has_images || model.encode_prompt(prompt, &Settings::default())? == ids,
        InvalidInput,
        "--dump-logits cannot take images together with tools and a schema; drop one of them"
    );
    let logits = model.logits(if has_images { prompt.clone() } else { Prompt::Ids(ids.clone()) })?;
    let bytes: Vec<u8> = logits.iter().flat_map(|logit| logit.to_le_bytes()).collect();
    write_dump(path, &bytes, prompt_readers(args)).map_err(|cause| Error::io("write", path, &cause))?;

    let mut top: Vec<(u32, f32)> = (0..).zip(logits).collect();
    top.sort_by(|a, b| b.1.total_cmp(&a.1));
    top.truncate(10);
    for &(id, logit) in &top {
        note!("{id:>8}  {logit:>9.4}  {:?}", model.tokenizer().spelling(id).unwrap_or_default());
    }
    if args.profile {
        show_profile(model, Some(ids.len()), &[]);
    }
    let (top_ids, top_logits): (Vec<_>, Vec<_>) = top.into_iter().unzip();
    if args.json {
        output::print_line(json!({"prompt_ids": ids, "top_ids": top_ids, "top_logits": top_logits}))
    } else {
        Ok(())
    }
}

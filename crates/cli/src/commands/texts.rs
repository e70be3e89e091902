//! The input of `embed` and `rerank`: one text on each line, plain or in JSON. It is never all in memory.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use indicatif::ProgressBar;
use serde_json::{Value, value::RawValue};
use tokenmill::{Error, ErrorKind, LoadOptions, Model, Result};
use tokenmill_core::{ensure, error};
use tokenmill_models::check_json_size;

use crate::{
    failure::Outcome,
    input_file::{InputFile, Line},
    options::LoadArgs,
    output,
    overwrite::{ReadFiles, check_other_model_files, model_files},
};

/// A chunk ends once it has this many texts or bytes.
const CHUNK_TEXTS: usize = 256;
const CHUNK_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub struct TextsArgs {
    /// A file with one text on each line, plain or as JSON Lines; blank lines are skipped [default: stdin]
    input: Option<PathBuf>,
    /// The key of the text in each JSON object [default: text]
    #[arg(long, value_name = "KEY")]
    field: Option<String>,
    /// Take each line as it is, even if it looks like JSON
    #[arg(long, conflicts_with = "field")]
    lines: bool,
}

impl TextsArgs {
    /// Checks the input and the output first, so that a fault in either is reported before the model is loaded.
    pub fn open_with_model(&self, output: Option<&Path>, loading: &LoadArgs) -> Outcome<(Texts, Model)> {
        let mut options = loading.without_drafts("this generates no tokens")?;
        // A decoder takes several texts in a step.
        options.parallel = Some(16);
        options.throughput_mode = true;

        let texts = Texts::open(self)?;
        self.check_output(output, loading.path(), &options)?;
        let (model, _) = loading.load(&options)?;
        Ok((texts, model))
    }

    fn path(&self) -> Option<&Path> {
        self.input.as_deref().filter(|path| path.as_os_str() != "-")
    }

    /// Rejects an output that is the input or a file of a model. Without an `output`, that is asked of stdout.
    fn check_output(&self, output: Option<&Path>, model: &Path, options: &LoadOptions) -> Result<()> {
        let mut inputs = ReadFiles::default();
        match self.path() {
            Some(path) => inputs.add(Some(path), "the input"),
            None => inputs.add_stdin(),
        }
        let files = model_files(model, options)?;
        inputs.add_model(&files);
        let Some(output) = output else { return inputs.check_stdout() };
        inputs.check(output, "--output")?;
        check_other_model_files(output, &files, "--output")
    }
}

pub struct Text {
    pub text: String,
    /// The `id` of its JSON object, as it was written. Parsing would round a long number.
    pub id: Option<Box<RawValue>>,
    line: u64,
}

pub struct Texts {
    pub file: InputFile,
    pub count: u64,
    /// For JSON Lines, the key of the text in an object.
    field: Option<String>,
}

impl Texts {
    /// Checks every line, so that a bad one is found before any work is done.
    fn open(args: &TextsArgs) -> Result<Self> {
        let file = InputFile::open(args.path().unwrap_or(Path::new("-")))?;
        let extension = args.path().and_then(Path::extension).unwrap_or_default();
        let has_json_name = ["jsonl", "ndjson", "json"].iter().any(|name| extension.eq_ignore_ascii_case(name));
        let is_json = !args.lines && (args.field.is_some() || has_json_name || looks_like_json(&file)?);
        let field = is_json.then(|| args.field.clone().unwrap_or("text".into()));
        let mut texts = Self { file, count: 0, field };
        let count = texts.iter()?.try_fold(0, |count, text| text.map(|_| count + 1))?;
        ensure!(count > 0, Io, "{} has no text; put one on each line", texts.file.name);
        texts.count = count;
        Ok(texts)
    }

    /// Hands the texts to `process` a few at a time, with the index of the first, and shows a progress bar.
    pub fn for_each_chunk(&self, mut process: impl FnMut(usize, &[Text], &ProgressBar) -> Outcome) -> Outcome {
        let bar = output::bar(self.count, "[{wide_bar}] {pos}/{len} texts, {eta} left");
        bar.tick();
        let mut texts = self.iter()?.peekable();
        let mut done = 0;
        while texts.peek().is_some() {
            let mut chunk = Vec::new();
            let mut bytes = 0;
            while let Some(text) = texts.next_if(|_| chunk.len() < CHUNK_TEXTS && bytes < CHUNK_BYTES).transpose()? {
                bytes += text.text.len();
                chunk.push(text);
            }
            process(done, &chunk, &bar).inspect_err(|_| bar.finish_and_clear())?;
            done += chunk.len();
            bar.set_position(done as u64);
        }
        bar.finish_and_clear();
        ensure!(done as u64 == self.count, Io, "{} was changed during the run; run it again", self.file.name);
        Ok(())
    }

    /// Replaces the error of a chunk by one that names the line, if `check` fails for any of its texts.
    pub fn blame<T>(&self, cause: Error, chunk: &[Text], check: impl Fn(&str) -> Result<T>) -> Error {
        let Some((line, cause)) = chunk.iter().find_map(|text| Some((text.line, check(&text.text).err()?))) else {
            return cause;
        };
        let is_too_long = cause.kind() == ErrorKind::ContextOverflow && cause.field().is_some();
        let cause = if is_too_long { cause.append(", or give --truncate") } else { cause };
        cause.prepend(&format!("line {line} of {}: ", self.file.name))
    }

    fn iter(&self) -> Result<impl Iterator<Item = Result<Text>>> {
        Ok(self.file.lines()?.map(|line| {
            let line = line?;
            let number = line.number;
            self.parse(line).map_err(|problem| error!(Io, "line {number} of {} {problem}", self.file.name))
        }))
    }

    fn parse(&self, Line { number: line, text }: Line) -> Result<Text, String> {
        let bytes = text.ok_or("is over the limit of 16 MiB; split it")?;
        let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or("is not UTF-8 text; convert the file first, for example with iconv")?;
        if text.contains('\r') {
            return Err("has a carriage return inside it; save the file with LF or CRLF line endings".into());
        }
        let Some(field) = &self.field else { return Ok(Text { text, id: None, line }) };

        let remedy = "give --lines to take lines as they are, or put one object or string on each";
        if text.trim_start().starts_with('[') {
            return Err(format!("opens a JSON array; {remedy}, as `jq -c '.[]'` does"));
        }
        check_json_size(text.as_bytes()).map_err(|problem| format!("{problem}; {remedy}"))?;
        match serde_json::from_str(&text).map_err(|cause| format!("is not JSON ({cause}); {remedy}"))? {
            Value::String(text) => Ok(Text { text, id: None, line }),
            Value::Object(object) => match object.get(field).and_then(Value::as_str) {
                Some(own) => {
                    let fields: Option<HashMap<String, Box<RawValue>>> = serde_json::from_str(&text).ok();
                    Ok(Text { text: own.to_owned(), id: fields.and_then(|mut fields| fields.remove("id")), line })
                }
                None => {
                    let keys = Vec::from_iter(object.keys().take(20).map(|key| format!("{key:.40}"))).join(", ");
                    Err(format!("has no string under `{field}`; name the key with --field (it has: {keys})"))
                }
            },
            _ => Err(format!("is neither a JSON object nor a string; {remedy}")),
        }
    }
}

/// Whether the first line opens a JSON object or array, or every line is a JSON string.
fn looks_like_json(file: &InputFile) -> Result<bool> {
    for (index, line) in file.lines()?.enumerate() {
        let bytes = line?.text.unwrap_or_default();
        let start = Vec::from_iter(bytes.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).take(2));
        if index == 0 && matches!(&start[..], b"{" | b"{\"" | b"[" | b"[{" | b"[\"") {
            return Ok(true);
        }
        if serde_json::from_slice::<String>(&bytes).is_err() {
            return Ok(false);
        }
    }
    Ok(true)
}

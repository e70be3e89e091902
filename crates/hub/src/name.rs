//! Tells a hub name from a path, and reads its other spellings: Ollama's `hf.co/...` and the hub's URLs.

use std::fmt;

use tokenmill_core::{Result, error};
use tokenmill_models::split_name;

/// The branch that a name without a revision means.
pub(super) const MAIN: &str = "main";

const HOSTS: [&str; 3] = ["hf.co/", "huggingface.co/", "www.huggingface.co/"];

/// The parts of the hub's site whose URLs look like a model's.
const OTHER_PAGES: [&str; 4] = ["datasets/", "spaces/", "collections/", "docs/"];

/// `owner/name[@revision][:QUANT]`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct HubName {
    pub repository: String,
    /// A branch, tag or commit other than `main`.
    pub revision: Option<String>,
    /// Picks among a repository's GGUF files.
    pub quant: Option<String>,
}

/// The `owner/name[@revision][:QUANT]` spelling of a hub name, of Ollama's `hf.co/owner/name`, or of a hub URL.
///
/// For the URL of a GGUF file, `QUANT` is the file's name without its extension.
pub fn canonical_name(text: &str) -> Option<String> {
    HubName::parse(text).map(|name| name.to_string())
}

impl HubName {
    /// Accepts only what the hub allows in a name, so that none can lead out of the cache.
    pub fn parse(text: &str) -> Option<Self> {
        let address = strip_any(text, &["https://", "http://"]).unwrap_or(text);
        match strip_any(address, &HOSTS) {
            Some(path) => Self::from_url_path(path),
            None => Self::from_short(text),
        }
    }

    /// As [`Self::parse`], for text that cannot be a path instead.
    pub fn require(text: &str) -> Result<Self> {
        let remedy = "write owner/name, with any @revision and :QUANT after it";
        Self::parse(text).ok_or_else(|| error!(InvalidInput, "`{text}` is not a hub name; {remedy}"))
    }

    /// The revision and the quant may come in either order.
    fn from_short(text: &str) -> Option<Self> {
        let (rest, quant) = split_off(text, ':');
        let (repository, revision) = split_off(rest, '@');
        match (revision, quant.and_then(|quant| quant.split_once('@'))) {
            (None, Some((quant, revision))) => Self::new(repository, Some(revision), Some(quant)),
            _ => Self::new(repository, revision, quant),
        }
    }

    /// Reads what follows the host: a short name, or `owner/name/VIEW/REVISION/FILE`.
    fn from_url_path(path: &str) -> Option<Self> {
        let path = path.split(['?', '#']).next()?.trim_end_matches('/');
        if strip_any(path, &OTHER_PAGES).is_some() {
            return None;
        }
        let parts = Vec::from_iter(path.split('/'));
        let [owner, name, view @ ("tree" | "blob" | "resolve"), rest @ ..] = &parts[..] else {
            return Self::from_short(path);
        };
        let (revision, file) = rest.split_at_checked(if rest.starts_with(&["refs", "pr"]) { 3 } else { 1 })?;
        let revision = revision.join("/").replace("%2F", "/").replace("%2f", "/");
        let file = file.join("/");
        let quant = match (*view, weights_stem(&file)) {
            // A repository with split files has a folder for each quant.
            ("tree", _) => Some(&*file).filter(|folder| !folder.is_empty()),
            (_, Some(stem)) => Some(stem),
            // Any other file stands for the model at the root, and there is no name for one in a subfolder.
            _ if file.is_empty() || file.contains('/') => return None,
            _ => None,
        };
        Self::new(&format!("{owner}/{name}"), Some(&revision), quant)
    }

    fn new(repository: &str, revision: Option<&str>, quant: Option<&str>) -> Option<Self> {
        let (owner, name) = repository.split_once('/')?;
        let revision = revision.filter(|&revision| revision != MAIN);
        let quant = quant.filter(|quant| !quant.eq_ignore_ascii_case("latest"));
        let is_file = [".gguf", ".safetensors", ".json", ".bin"].iter().any(|end| name.to_lowercase().ends_with(end));
        let is_valid = is_word(owner)
            && is_word(name)
            && !repository.contains("--")
            && [revision, quant].into_iter().flatten().all(is_words)
            && (quant.is_some() || !is_file);
        is_valid.then(|| Self {
            repository: repository.to_owned(),
            revision: revision.map(str::to_owned),
            quant: quant.map(str::to_owned),
        })
    }

    pub fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or(MAIN)
    }

    /// The same repository and revision, with another quant or none.
    pub fn with_quant(&self, quant: Option<&str>) -> Self {
        Self { quant: quant.map(str::to_owned), ..self.clone() }
    }
}

/// The name of a GGUF or APR file without its extension and part numbers.
pub(super) fn weights_stem(file: &str) -> Option<&str> {
    let (stem, extension) = file.rsplit_once('.')?;
    let is_gguf = extension.eq_ignore_ascii_case("gguf");
    match split_name(file).filter(|_| is_gguf) {
        Some((_, _, 0, _)) => None,
        Some((stem, ..)) => Some(stem.trim_end_matches('-')),
        None => (is_gguf || extension.eq_ignore_ascii_case("apr")).then_some(stem),
    }
}

fn strip_any<'a>(text: &'a str, prefixes: &[&str]) -> Option<&'a str> {
    prefixes.iter().find_map(|prefix| {
        let (start, rest) = text.split_at_checked(prefix.len())?;
        start.eq_ignore_ascii_case(prefix).then_some(rest)
    })
}

fn split_off(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator).map_or((text, None), |(before, after)| (before, Some(after)))
}

fn is_word(word: &str) -> bool {
    (1..=128).contains(&word.len())
        && word.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
        && !word.starts_with(['.', '-'])
        && !word.contains("..")
}

/// Words with slashes between them, as in `refs/pr/7`.
pub(super) fn is_words(text: &str) -> bool {
    text.len() <= 128 && text.split('/').all(is_word)
}

impl fmt::Display for HubName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.repository)?;
        if let Some(revision) = &self.revision {
            write!(formatter, "@{revision}")?;
        }
        if let Some(quant) = &self.quant {
            write!(formatter, ":{quant}")?;
        }
        Ok(())
    }
}

/// What a model or an adapter is called by default: its hub name, or the name of its folder or file.
pub fn short_name(path: &std::path::Path) -> String {
    let whole = std::path::absolute(path).ok().filter(|_| path.exists());
    let name = whole.as_ref().and_then(|whole| whole.file_name()).unwrap_or(path.as_os_str()).to_string_lossy();
    name.strip_suffix(".gguf").unwrap_or(&name).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_not_hub_names() {
        for name in ["Qwen/Qwen2.5-0.5B", "a/b-GGUF:Q4_K_M"] {
            assert_eq!(HubName::parse(name).unwrap().to_string(), name);
        }
        for path in
            ["model", "./model", "../model", "/tmp/model", "a/b/c", "models/x.GGUF", "a/..", "a/b:", "a/b:../c", "C:/b"]
        {
            assert_eq!(HubName::parse(path), None, "{path}");
        }
    }

    #[test]
    fn every_spelling_has_one_canonical_name() {
        for (text, expected) in [
            ("hf.co/a/b:Q4_K_M", "a/b:Q4_K_M"),
            ("huggingface.co/a/b:latest", "a/b"),
            ("a/b@main", "a/b"),
            ("a/b@v1.0:Q8_0", "a/b@v1.0:Q8_0"),
            ("a/b:Q8_0@refs/pr/7", "a/b@refs/pr/7:Q8_0"),
            ("https://huggingface.co/a/b/", "a/b"),
            ("HTTP://www.HuggingFace.co/a/b?library=x#usage", "a/b"),
            ("https://hf.co/a/b/tree/main", "a/b"),
            ("https://huggingface.co/a/b/tree/refs%2Fpr%2F7", "a/b@refs/pr/7"),
            ("https://huggingface.co/a/b/tree/main/Q8_0", "a/b:Q8_0"),
            ("https://huggingface.co/a/b/blob/v2/m.Q4_0.gguf", "a/b@v2:m.Q4_0"),
            ("https://huggingface.co/a/b/blob/refs/pr/7/model.safetensors", "a/b@refs/pr/7"),
            ("https://huggingface.co/a/b/resolve/main/Q8_0/m-00002-of-00003.gguf?download=true", "a/b:Q8_0/m"),
        ] {
            assert_eq!(canonical_name(text).as_deref(), Some(expected), "{text}");
            assert_eq!(canonical_name(expected).as_deref(), Some(expected));
        }
        for text in [
            "hf.co/a",
            "a/b@",
            "a/b@../c",
            "a/b@/c",
            "a/b@c@d",
            "a/b/tree/main",
            "https://a/b",
            "https://example.com/a/b",
            "https://huggingface.co.example.com/a/b",
            "https://huggingface.co/datasets/a",
            "https://huggingface.co/a/b/tree/..%2F..",
            "https://huggingface.co/a/b/blob/main",
            "https://huggingface.co/a/b/blob/main/other/model.safetensors",
            "https://huggingface.co/a/b/discussions/1",
            "hf.cö/a/b",
        ] {
            assert_eq!(canonical_name(text), None, "{text}");
        }
    }

    #[test]
    fn each_part_of_a_name_may_have_128_bytes() {
        for form in ["?/b", "a/?", "a/b:?", "a/b@?"] {
            let is_name = [128, 129].map(|len| HubName::parse(&form.replace('?', &"x".repeat(len))).is_some());
            assert_eq!(is_name, [true, false], "{form}");
        }
    }
}

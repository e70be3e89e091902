//! Tells a hub name from a path.

use std::fmt;

/// `owner/name[:QUANT]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct HubName {
    pub repository: String,
    /// Picks among a repository's GGUF files.
    pub quant: Option<String>,
}

impl HubName {
    /// Accepts only what the hub allows in a name, so that none can lead out of the cache.
    pub fn parse(text: &str) -> Option<Self> {
        let (repository, quant) = match text.split_once(':') {
            Some((repository, quant)) => (repository, Some(quant)),
            None => (text, None),
        };
        let (owner, name) = repository.split_once('/')?;
        let is_word = |word: &str| {
            (1..=128).contains(&word.len())
                && word.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
                && !word.starts_with(['.', '-'])
                && !word.contains("..")
        };
        let is_file = [".gguf", ".safetensors", ".json", ".bin"].iter().any(|end| name.to_lowercase().ends_with(end));
        let valid = is_word(owner) && is_word(name) && !repository.contains("--") && quant.map_or(!is_file, is_word);
        valid.then(|| Self { repository: repository.to_owned(), quant: quant.map(str::to_owned) })
    }
}

impl fmt::Display for HubName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.repository)?;
        if let Some(quant) = &self.quant {
            write!(formatter, ":{quant}")?;
        }
        Ok(())
    }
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
    fn each_part_of_a_name_may_have_128_bytes() {
        for form in ["?/b", "a/?", "a/b:?"] {
            let is_name = [128, 129].map(|len| HubName::parse(&form.replace('?', &"x".repeat(len))).is_some());
            assert_eq!(is_name, [true, false], "{form}");
        }
    }
}

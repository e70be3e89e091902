//! The API keys: those of `--api-key`, and those of a file that can be read again while the server runs.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, PoisonError, RwLock},
};

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokenmill::Result;
use tokenmill_core::{ensure, error};
use tokenmill_models::read_text;

const MAX_NAME_CHARS: usize = 64;

#[derive(Clone)]
pub struct ApiKey {
    /// What logs and metrics call it.
    pub name: Arc<str>,
    /// Its SHA-256. Digests are compared in constant time, so that timing does not reveal even a key's length.
    digest: [u8; 32],
}

impl ApiKey {
    fn new(name: &str, key: &str) -> Self {
        Self { name: name.into(), digest: Sha256::digest(key).into() }
    }

    /// Separates its prefix cache from those of other keys. It does not depend on the name.
    pub fn hex_digest(&self) -> String {
        self.digest.iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

/// The keys that the server accepts.
pub struct ApiKeys {
    given: Vec<ApiKey>,
    pub(crate) file: Option<PathBuf>,
    from_file: RwLock<Vec<ApiKey>>,
}

impl ApiKeys {
    /// Takes keys that are given directly, and those of a file with `NAME KEY` or `KEY` on each line.
    pub fn new(given: &[String], file: Option<&Path>) -> Result<Self> {
        let read = |(key, number): (&String, usize)| {
            let key = key.trim();
            ensure!(
                !key.is_empty() && !key.contains(char::is_control),
                InvalidInput,
                "--api-key or TOKENMILL_API_KEY is blank or holds several lines; give one key, or use --api-key-file"
            );
            Ok(ApiKey::new(&format!("key-{number}"), key))
        };
        let given = given.iter().zip(1..).map(read).collect::<Result<_>>()?;
        let keys = Self { given, file: file.map(Path::to_owned), from_file: RwLock::default() };
        let count = keys.reload()?;
        if let Some(file) = file {
            ensure!(count > 0, InvalidInput, "{} holds no key; write NAME KEY on each line", file.display());
        }
        Ok(keys)
    }

    /// Whether a request needs a key. That holds even after the file has been emptied.
    pub fn are_required(&self) -> bool {
        !self.given.is_empty() || self.file.is_some()
    }

    /// Reads the file, and returns how many keys it has. After an error, the keys stay as they were.
    pub(crate) fn reload(&self) -> Result<usize> {
        let Some(file) = &self.file else { return Ok(0) };
        let keys = parse(&read_text(file)?).map_err(|error| error.in_file(file))?;
        let count = keys.len();
        *self.from_file.write().unwrap_or_else(PoisonError::into_inner) = keys;
        Ok(count)
    }

    pub(crate) fn find(&self, key: &[u8]) -> Option<ApiKey> {
        let digest = Sha256::digest(key.trim_ascii());
        let from_file = self.from_file.read().unwrap_or_else(PoisonError::into_inner);
        from_file.iter().chain(&self.given).find(|known| known.digest.ct_eq(&digest).into()).cloned()
    }
}

/// Parses a file of keys. No error quotes a line, since it may hold a key.
fn parse(text: &str) -> Result<Vec<ApiKey>> {
    let mut keys = Vec::new();
    let mut lines_of_keys = std::collections::HashMap::new();
    let mut has_names = None;
    for (line, number) in text.lines().flat_map(|line| line.split('\r')).map(str::trim).zip(1..) {
        let (name, key) = match Vec::from_iter(line.split_whitespace().take(3))[..] {
            [] => continue,
            [first, ..] if first.starts_with('#') => continue,
            [key] => (None, key),
            [name, key] if !key.starts_with('#') => (Some(name), key),
            _ => return Err(error!(InvalidInput, "line {number} is not NAME KEY; give a comment a line of its own")),
        };
        // A name that has lost its key must not become a key.
        ensure!(
            *has_names.get_or_insert(name.is_some()) == name.is_some(),
            InvalidInput,
            "line {number} differs from the lines before; write NAME KEY on every line, or only a key on every line"
        );
        let is_plain = |name: &str| name.chars().all(|it| it.is_alphanumeric() || "._-@".contains(it));
        ensure!(
            name.is_none_or(|name| is_plain(name) && name.chars().count() <= MAX_NAME_CHARS),
            InvalidInput,
            "line {number} has a bad name; write NAME KEY, with a name of up to {MAX_NAME_CHARS} letters, digits and ._-@"
        );
        ensure!(!key.contains(char::is_control), InvalidInput, "line {number} has a control character; remove it");
        if let Some(first) = lines_of_keys.insert(key, number) {
            return Err(error!(InvalidInput, "line {number} repeats the key of line {first}; remove one"));
        }
        keys.push(ApiKey::new(&name.map_or_else(|| format!("line-{number}"), str::to_owned), key));
    }
    Ok(keys)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_has_names_on_all_lines_or_on_none() {
        let names = |text: &str| Vec::from_iter(parse(text).unwrap().into_iter().map(|key| key.name.to_string()));
        assert_eq!(names("# The team\r\n\r\n  app\tone \r\napp two\nbücher@2 a=b,c\n"), ["app", "app", "bücher@2"]);
        assert_eq!(names("\none\ntwo"), ["line-2", "line-3"]);
        assert_eq!(names("# Old line ends\rone\rtwo"), ["line-2", "line-3"]);
        for (text, cause) in [
            ("app secret\nother\n", "line 2 differs"),
            ("app secret # old", "line 1 is not"),
            ("secret #old", "line 1 is not"),
            ("app: secret", "line 1 has a bad name"),
            ("app secret\nother secret", "line 2 repeats the key of line 1"),
        ] {
            let message = parse(text).err().unwrap().to_string();
            assert!(message.contains(cause) && !message.contains("secret"), "{message}");
        }
    }
}

//! The only place where the library reads environment variables: those of the Hugging Face tools, curl's for
//! proxies, and those that locate the stores of other tools.
#![cfg_attr(not(feature = "download"), allow(dead_code))]

use std::{env, path::PathBuf};

use tokenmill_core::{Result, error};

pub(super) struct Environment {
    pub cache: PathBuf,
    pub offline: bool,
    pub endpoint: String,
    /// Whether the user has forbidden sending a token that was found in the environment or saved by a login.
    pub disable_implicit_token: bool,
    token_file: Option<PathBuf>,
}

pub(super) struct Token {
    pub value: String,
    /// The variable or file that it came from.
    pub origin: String,
}

/// A variable's value. An empty one counts as not set.
pub(super) fn text(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Whether the first of these that is set has one of the values that huggingface_hub takes for true.
fn flag(names: &[&str]) -> bool {
    let value = names.iter().find_map(|name| text(name));
    value.is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

pub(super) fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    Some(path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest))).unwrap_or(path))
}

impl Environment {
    pub fn read() -> Result<Self> {
        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let cache =
            path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| Some(home.as_ref()?.join("hub")));
        Ok(Self {
            cache: cache.ok_or_else(|| error!(Io, "there is no home folder to keep models in; set HF_HOME"))?,
            offline: flag(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            disable_implicit_token: flag(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]),
            endpoint: text("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .to_owned(),
            token_file: path("HF_TOKEN_PATH").or_else(|| Some(home?.join("token"))),
        })
    }

    /// `HF_TOKEN` or its older name, or the token that `hf auth login` saved. To huggingface_hub all three are
    /// implicit.
    pub fn token(&self) -> Option<Token> {
        if self.disable_implicit_token {
            return None;
        }
        let given = |name: &str| Some(Token { value: text(name)?, origin: name.to_owned() });
        let saved = || {
            let file = self.token_file.as_ref()?;
            let value = tokenmill_models::read_text(file).ok()?.trim().to_owned();
            (!value.is_empty()).then(|| Token { value, origin: file.display().to_string() })
        };
        given("HF_TOKEN").or_else(|| given("HUGGING_FACE_HUB_TOKEN")).or_else(saved)
    }

    /// One that has no token, whatever the variables say.
    #[cfg(test)]
    pub fn with_endpoint(endpoint: String, cache: PathBuf) -> Self {
        Self { cache, offline: false, endpoint, disable_implicit_token: true, token_file: None }
    }
}

//! The only place where the library reads environment variables: those of the Hugging Face tools.
#![cfg_attr(not(feature = "hub"), allow(dead_code))]

use std::{env, path::PathBuf};

use tokenmill_core::{Result, error};

pub(super) struct Environment {
    pub cache: PathBuf,
    pub offline: bool,
    pub endpoint: String,
    token_file: Option<PathBuf>,
}

fn text(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn path(name: &str) -> Option<PathBuf> {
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
            offline: text("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase())),
            endpoint: text("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .to_owned(),
            token_file: path("HF_TOKEN_PATH").or_else(|| Some(home?.join("token"))),
        })
    }

    /// `HF_TOKEN`, or the token that `hf auth login` saved.
    pub fn token(&self) -> Option<String> {
        let saved = || Some(tokenmill_models::read_text(self.token_file.as_ref()?).ok()?.trim().to_owned());
        text("HF_TOKEN").or_else(saved).filter(|token| !token.is_empty())
    }
}

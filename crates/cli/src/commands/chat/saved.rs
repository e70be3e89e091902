//! Saves and loads a conversation, in the form that `run --messages` reads.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokenmill::{Chat, Error, Message, Result};
use tokenmill_core::ensure;
use tokenmill_text::message_json;

use crate::output::note;

/// No shell expands `~` in a command of the chat.
pub fn expand(path: &Path) -> PathBuf {
    path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest))).unwrap_or_else(|| path.to_owned())
}

/// It replaces only an earlier conversation, and only once the new one is whole. Only its owner may read the file.
pub fn save(messages: &[Message], path: &Path) -> Result<()> {
    ensure!(!messages.is_empty(), InvalidInput, "the conversation is empty, so there is nothing to save");
    let path = expand(path);
    let path = fs::canonicalize(&path).unwrap_or(path);
    let is_empty = |metadata: fs::Metadata| metadata.is_file() && metadata.len() == 0;
    ensure!(
        path.metadata().map_or(true, is_empty)
            || (path.is_file() && Chat::from_file(&path).is_ok_and(|chat| chat.tools().is_empty())),
        InvalidInput,
        "{} exists, and is no saved conversation; choose another name",
        path.display()
    );
    let json = json!({"messages": messages.iter().map(message_json).collect::<Value>()});
    let write = || -> io::Result<()> {
        let absolute = std::path::absolute(&path)?;
        let mut file = NamedTempFile::new_in(absolute.parent().unwrap_or(&absolute))?;
        file.write_all(format!("{json:#}\n").as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        Ok(())
    };
    write().map_err(|cause| Error::io("write", &path, &cause))?;
    note!("Saved {} messages in {}.", messages.len(), path.display());
    Ok(())
}

pub fn load(path: &Path) -> Result<Vec<Message>> {
    let path = expand(path);
    let chat = Chat::from_file(&path)?;
    ensure!(
        chat.tools().is_empty(),
        InvalidInput,
        "{} has `tools`, which a chat cannot run; remove them",
        path.display()
    );
    note!("Loaded {} messages from {}.", chat.messages.len(), path.display());
    Ok(chat.messages)
}

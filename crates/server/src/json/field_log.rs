//! Records which fields of a request were read, so that none is ignored in silence.

use std::{
    collections::HashSet,
    sync::{Mutex, MutexGuard, PoisonError},
};

use tokenmill_text::shorten;

/// The most fields that a warning names, and the most characters of each name.
const MAX_NAMED: usize = 24;
const MAX_NAME_CHARS: usize = 48;

/// All the fields of one request share it.
#[derive(Default)]
pub struct FieldLog(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    /// The paths that were read, apart from those inside lists.
    read: HashSet<String>,
    /// The first few paths that had no effect, and how many more there were.
    ignored: Vec<String>,
    more_ignored: usize,
    /// What was dropped from the input, a sentence each.
    truncations: Vec<String>,
}

impl FieldLog {
    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn note_read(&self, path: &str) {
        if !path.contains('[') {
            self.entries().read.insert(path.to_owned());
        }
    }

    pub fn was_read(&self, path: &str) -> bool {
        self.entries().read.contains(path)
    }

    pub(super) fn note_ignored(&self, path: &str) {
        let mut entries = self.entries();
        if entries.ignored.len() < MAX_NAMED {
            entries.ignored.push(format!("`{}`", shorten(path, MAX_NAME_CHARS)));
        } else {
            entries.more_ignored += 1;
        }
    }

    pub fn note_truncation(&self, sentence: String) {
        self.entries().truncations.push(sentence);
    }

    pub fn was_truncated(&self) -> bool {
        !self.entries().truncations.is_empty()
    }

    /// What the client is told of all this.
    pub fn warnings(&self) -> Vec<String> {
        let Entries { ignored, more_ignored, truncations, .. } = &*self.entries();
        let more = if *more_ignored > 0 { format!(" and {more_ignored} more") } else { String::new() };
        let ignored = (!ignored.is_empty()).then(|| format!("these had no effect: {}{more}", ignored.join(", ")));
        truncations.iter().cloned().chain(ignored).collect()
    }
}

//! Remembers the verdicts of trials, in a small JSON file each. A file that cannot be read only costs another trial.
//!
//! Until it has a verdict, a file counts the attempts at each set of kernels that gave no result. Kernels that crash or
//! hang the process are thus given up, though no error was ever returned.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io::{self, Seek, Write},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tokenmill_core::{Result, ensure, os, user_folders};
use tokenmill_gpu::Features;

use super::verdict::{KernelResult, Verdict};

/// A set of kernels counts as wrong after so many attempts without a result.
const MAX_UNFINISHED: u64 = 3;

/// How long to wait for another process that is running the same trial.
const LOCK_WAIT: Duration = Duration::from_secs(120);

/// The verdicts that no file could take, by their keys. Holding the lock keeps two trials from disturbing each other's times.
static UNSAVED: Mutex<BTreeMap<String, Verdict>> = Mutex::new(BTreeMap::new());

pub(super) struct VerdictCache {
    /// It is `None` if the user has no cache folder.
    pub folder: Option<PathBuf>,
}

/// The record of a trial that is under way.
#[derive(Default)]
pub(super) struct Attempts {
    file: Option<File>,
    /// The key and, under `unfinished`, the count for each set of kernels.
    record: Value,
    /// Whether an attempt ended in an error. That may pass, as when another program holds the GPU's memory.
    has_errors: bool,
}

impl VerdictCache {
    pub fn of_user() -> Self {
        Self { folder: user_folders::cache().ok().map(|folder| folder.join("gpu-trials")) }
    }

    /// The verdict, if there is one.
    pub fn get(&self, key: &str) -> Option<Verdict> {
        let record = parse(self.path(key).and_then(|path| fs::read_to_string(path).ok()), key);
        Verdict::from_json(&record["verdict"]).or_else(|| UNSAVED.try_lock().ok()?.get(key).cloned())
    }

    /// Runs a trial, unless another thread or process has just done so. A verdict that an error had a part in is not kept.
    pub fn run(&self, key: &str, trial: impl FnOnce(&mut Attempts) -> Result<Verdict>) -> Result<Verdict> {
        let mut unsaved = UNSAVED.lock().unwrap_or_else(PoisonError::into_inner);
        let file = self.path(key).and_then(|path| open(&path).ok());
        file.iter().try_for_each(lock)?;
        let record = parse(file.as_ref().and_then(|file| io::read_to_string(file).ok()), key);
        if let Some(verdict) = Verdict::from_json(&record["verdict"]).or_else(|| unsaved.get(key).cloned()) {
            return Ok(verdict);
        }

        let unfinished = record["unfinished"].as_object().cloned().unwrap_or_default();
        let mut attempts = Attempts { file, record: json!({"key": key, "unfinished": unfinished}), has_errors: false };
        let verdict = trial(&mut attempts)?;
        if !attempts.has_errors {
            attempts.record = json!({"key": key, "verdict": verdict.to_json()});
            if !attempts.save() {
                unsaved.insert(key.to_owned(), verdict.clone());
            }
        }
        Ok(verdict)
    }

    fn path(&self, key: &str) -> Option<PathBuf> {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(key);
        Some(self.folder.as_ref()?.join(format!("{hash:016x}.json")))
    }

    /// What to add to a message about a failed trial.
    pub fn how_to_repeat(&self) -> String {
        self.folder
            .as_ref()
            .map_or(String::new(), |folder| format!("; to repeat the trial, delete {}", folder.display()))
    }
}

impl Attempts {
    /// Tries a set of kernels, unless it has been given up. The result is `None` for that, as for wrong results.
    pub fn make(
        &mut self,
        features: Features,
        attempt: impl FnOnce() -> Result<Option<KernelResult>>,
    ) -> Result<Option<KernelResult>> {
        let name = features.to_string();
        let unfinished = self.record["unfinished"][&name].as_u64().unwrap_or(0);
        if unfinished >= MAX_UNFINISHED {
            return Ok(None);
        }
        self.set_unfinished(&name, unfinished + 1);
        let result = attempt();
        match result {
            Ok(_) => self.set_unfinished(&name, 0),
            Err(_) => self.has_errors = true,
        }
        result
    }

    fn set_unfinished(&mut self, kernels: &str, count: u64) {
        self.record["unfinished"][kernels] = count.into();
        self.save();
    }

    /// Returns whether it could. The text is synced, since a driver's fault may take the whole system down.
    fn save(&self) -> bool {
        let write = |mut file: &File| {
            file.set_len(0)?;
            file.rewind()?;
            file.write_all(format!("{:#}\n", self.record).as_bytes())?;
            file.sync_data()
        };
        self.file.as_ref().is_some_and(|file| write(file).is_ok())
    }
}

/// A file's record, or null if it is damaged or is for another key.
fn parse(text: Option<String>, key: &str) -> Value {
    let record = text.and_then(|text| serde_json::from_str::<Value>(&text).ok());
    record.filter(|record| record["key"] == key).unwrap_or_default()
}

fn open(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), os::private_folder)?;
    os::private_file().create(true).truncate(false).open(path)
}

/// A file system without locks is used without them.
fn lock(file: &File) -> Result<()> {
    let started = Instant::now();
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        ensure!(started.elapsed() < LOCK_WAIT, Runtime, "another process is stuck in a trial of the GPU; stop it");
        thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

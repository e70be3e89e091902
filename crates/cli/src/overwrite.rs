//! Keeps an output from replacing a file that the command reads. Files are compared by identity, so links change nothing.

use std::path::{Path, PathBuf};

use same_file::Handle;
use tokenmill::{LoadOptions, ModelPaths, Result};
use tokenmill_core::{ensure, error};
use tokenmill_hub::{ModelFiles, files_under};
use tokenmill_models::Source;

/// The files that loading a model would read. A hub name is downloaded if it is not in the cache.
pub fn model_files(model: &Path, options: &LoadOptions) -> Result<ModelFiles> {
    let paths = ModelPaths::find(model, options)?;
    let adapters = paths.adapters.iter().map(|path| ModelFiles::of_adapter(path)).collect::<Result<_>>()?;
    Ok(ModelFiles { adapters, ..ModelFiles::new(&paths.model, paths.draft.as_deref(), paths.tokenizer.as_deref())? })
}

/// The files that a command reads.
#[derive(Default)]
pub struct ReadFiles {
    /// Each path, with what messages call it.
    files: Vec<(PathBuf, &'static str)>,
    has_stdin: bool,
}

impl ReadFiles {
    /// `role` completes the sentence "FILE is ...".
    pub fn add(&mut self, path: Option<&Path>, role: &'static str) {
        self.files.extend(path.map(|path| (path.to_owned(), role)));
    }

    /// Adds stdin, which the shell may have redirected from a file.
    pub fn add_stdin(&mut self) {
        self.has_stdin = true;
    }

    pub fn add_model(&mut self, files: &ModelFiles) {
        for (model, role) in files.with_draft().zip(["a file of the model", "a file of the draft model"]) {
            for path in model.loaded().chain(&model.entry_points) {
                self.add(Some(path), role);
            }
        }
    }

    /// Rejects an output that is one of these files, or would be one once it exists. `option` is the flag that named it.
    pub fn check(&self, output: &Path, option: &str) -> Result<()> {
        let role = match open_regular(output) {
            Some(handle) => self.role_of(&handle),
            None => self.role_of_absent(output),
        };
        match role {
            Some(role) => Err(error!(InvalidInput, "{} is {role}; give another {option}", output.display())),
            None => Ok(()),
        }
    }

    /// The same for a file that the shell has opened as stdout.
    pub fn check_stdout(&self) -> Result<()> {
        match regular(Handle::stdout().ok()).and_then(|stdout| self.role_of(&stdout)) {
            Some(role) => Err(error!(InvalidInput, "stdout is {role}; redirect it to another file")),
            None => Ok(()),
        }
    }

    fn role_of(&self, output: &Handle) -> Option<&'static str> {
        if self.has_stdin && Handle::stdin().is_ok_and(|stdin| stdin == *output) {
            return Some("the input");
        }
        self.files.iter().find(|(path, _)| open_regular(path).as_ref() == Some(output)).map(|&(_, role)| role)
    }

    fn role_of_absent(&self, output: &Path) -> Option<&'static str> {
        if output.exists() {
            return None;
        }
        let place = resolved_path(output)?;
        self.files.iter().find(|(path, _)| resolved_path(path).as_ref() == Some(&place)).map(|&(_, role)| role)
    }
}

/// Rejects an output that belongs to a model even though it was not loaded: another file in this model's folder, or the
/// weights of any model.
pub fn check_other_model_files(output: &Path, files: &ModelFiles, option: &str) -> Result<()> {
    let Some(handle) = open_regular(output) else { return Ok(()) };
    let shown = output.display();
    for folder in files.with_draft().filter_map(|model| model.folder.as_deref()) {
        let is_inside = files_under(folder)?.iter().any(|path| open_regular(path).as_ref() == Some(&handle));
        ensure!(
            !is_inside,
            InvalidInput,
            "{shown} is a file of the model in {}; give another {option}",
            folder.display()
        );
    }
    ensure!(Source::open(output).is_err(), InvalidInput, "{shown} is a model; give another {option}");
    Ok(())
}

/// Opens a path only if it is a regular file. Opening a pipe could block, and writing to a device overwrites nothing.
fn open_regular(path: &Path) -> Option<Handle> {
    if path.is_file() { Handle::from_path(path).ok() } else { None }
}

/// Keeps a standard stream only if it was redirected to or from a file.
pub fn regular(stream: Option<Handle>) -> Option<Handle> {
    stream.filter(|handle| handle.as_file().metadata().is_ok_and(|metadata| metadata.is_file()))
}

/// Where a file would be created, with the links among its folders resolved.
fn resolved_path(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}

//! Refuses a model that could not be loaded before its weights are fetched, and finds the quants that would work.

use std::{io::Read, path::Path};

use tokenmill_core::{Error, ErrorKind, Result, ensure};
use tokenmill_models::{QUANTIZATION_CONFIGS, check_config, check_gguf_start};
use tokenmill_text::check_gguf_tokenizer;

use super::{Client, RemoteFile, failure::Failure, transfer::start_of};
use crate::{
    quants::{Quants, is_gguf},
    select::{Scope, Selection, WEIGHT_FILES},
};

/// How much of a GGUF file has been read after each request. Only a header with a vocabulary needs the second.
///
/// A header that is longer than the last is left to the loader.
const HEADER_STEPS: [u64; 6] = [256 << 10, 4 << 20, 8 << 20, 16 << 20, 32 << 20, 64 << 20];

/// The most other quants whose headers are read after a refusal, and the most of them that are named.
const MAX_TRIED: usize = 8;
const MAX_OFFERED: usize = 3;

impl Client<'_> {
    /// Checks the selected model, whose repository has `files`. Returns the files that this has put in the snapshot.
    pub(super) fn preflight(
        &self,
        commit: &str,
        files: &[String],
        selection: &Selection,
        scope: Scope,
        snapshot: &Path,
    ) -> Result<Vec<String>> {
        let mut configs = Vec::new();
        let verdict = if selection.files.iter().any(|file| WEIGHT_FILES.contains(&file.as_str())) {
            let is_config = |file: &&String| *file == "config.json" || QUANTIZATION_CONFIGS.contains(&file.as_str());
            configs.extend(selection.files.iter().filter(is_config).cloned());
            configs.iter().try_for_each(|file| self.fetch(commit, file, snapshot))?;
            check_config(snapshot)
        } else if scope.has_weights() && scope != Scope::Adapter && is_gguf(&selection.entry) {
            let mut missing = selection.files.iter().filter(|part| !snapshot.join(part).exists());
            missing.try_for_each(|part| self.check_header(commit, files, part, scope))
        } else {
            Ok(())
        };
        match verdict {
            Ok(()) => Ok(configs),
            Err(error) if error.kind() == ErrorKind::Model => Err(self.refusal(error, commit, files, selection, scope)),
            Err(error) => Err(error),
        }
    }

    /// Words a refusal, with the repository's other quants whose headers pass.
    fn refusal(&self, cause: Error, commit: &str, files: &[String], selection: &Selection, scope: Scope) -> Error {
        let error = cause.prepend(&format!("{} cannot run, so its weights were not downloaded: ", self.name));
        let quants = Quants::gguf(files);
        let mut offered = Vec::new();
        let others = quants.ranked().into_iter().filter(|other| !selection.files.iter().any(|file| file == other.file));
        for other in others.take(MAX_TRIED) {
            match other.parts().iter().try_for_each(|part| self.check_header(commit, files, part, scope)) {
                Ok(()) => offered.push(self.name.with_quant(Some(quants.quant_of(other))).to_string()),
                Err(cause) if cause.kind() == ErrorKind::Model => {}
                Err(_) => break,
            }
            if offered.len() == MAX_OFFERED {
                break;
            }
        }
        if offered.is_empty() { error } else { error.append(&format!("; these would work: {}", offered.join(", "))) }
    }

    /// Reads the header of a GGUF file by ranged requests, and checks it. A refusal has the kind `Model`.
    fn check_header(&self, commit: &str, files: &[String], file: &str, scope: Scope) -> Result<()> {
        let is_listed = files.iter().any(|listed| listed == file);
        ensure!(is_listed, Model, "the repository lacks its part {file}; use another quant");
        let remote = self.retry(|| 0, || self.describe(commit, file))?;
        let check_tokenizer = |model: &str, pre: Option<&str>| match scope {
            Scope::WeightsWithoutTokenizer | Scope::Adapter => Ok(()),
            Scope::Text | Scope::Weights => check_gguf_tokenizer(model, pre),
        };
        let mut start = Vec::new();
        for step in HEADER_STEPS {
            let end = step.min(remote.size);
            self.retry(|| 0, || self.read_up_to(file, &remote, end, &mut start))?;
            if check_gguf_start(&start, check_tokenizer).map_err(|error| error.in_file(Path::new(file)))? {
                break;
            }
            ensure!(end < remote.size, Model, "{file} ends inside its header; use another quant");
        }
        Ok(())
    }

    /// Extends `bytes`, which are the first of a file, to a length of `end`.
    fn read_up_to(&self, file: &str, remote: &RemoteFile, end: u64, bytes: &mut Vec<u8>) -> Result<(), Failure> {
        let asked = bytes.len() as u64;
        if asked >= end {
            return Ok(());
        }
        let failed = |problem: String| Failure::Transient(format!("{file}: {problem}"), None);
        let what = format!("{file} of {}", self.name.repository);
        let mut response = self.get(&remote.url, asked, Some(end), &what)?;
        let start = match start_of(&response, asked) {
            Some(start) => start,
            // The range was refused, so the start of the whole file is read instead.
            None => {
                response = self.get(&remote.url, 0, None, &what)?;
                0
            }
        };
        bytes.truncate(start as usize);
        let mut body = response.into_body().into_reader().take(end - start);
        body.read_to_end(bytes).map_err(|cause| failed(cause.to_string()))?;
        if (bytes.len() as u64) < end { Err(failed(format!("it ended at byte {}", bytes.len()))) } else { Ok(()) }
    }
}

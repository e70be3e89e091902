//! Finds the recordings in folders, and names the file that each is written to.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use tokenmill::{Audio, Error, Result};
use tokenmill_core::{ensure, error};
use walkdir::{DirEntry, WalkDir};

use crate::output::note;

/// A file in a folder with one of these is a recording, even if it cannot be opened. Any other must open as one.
const EXTENSIONS: &str = "3g2 3gp aac ac3 aif aifc aiff amr ape asf au avi caf dts eac3 flac flv m2ts m4a m4b m4v mka mkv mov \
                          mp1 mp2 mp3 mp4 mpeg mpg mpga mts mxf oga ogg ogv opus ts vob w64 wav webm wma wmv wv";

pub struct Recording {
    pub path: PathBuf,
    /// Its path within the folder that was given, or else its name.
    relative: PathBuf,
}

/// The files that are given, and the recordings in and below the folders. Those of a folder are in the order of their names.
pub fn find(inputs: &[PathBuf]) -> Result<Vec<Recording>> {
    let mut recordings = Vec::new();
    for input in inputs {
        if input.is_dir() {
            recordings.extend(in_folder(input)?);
        } else {
            recordings.push(Recording { path: input.clone(), relative: input.file_name().unwrap_or_default().into() });
        }
    }
    Ok(recordings)
}

fn in_folder(folder: &Path) -> Result<Vec<Recording>> {
    let is_shown = |entry: &DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
    let mut recordings = Vec::new();
    let mut others = Vec::new();
    for entry in WalkDir::new(folder).sort_by_file_name().into_iter().filter_entry(is_shown) {
        let path = entry
            .map_err(|cause| Error::io("read", cause.path().unwrap_or(folder).to_owned().as_path(), &cause.into()))?
            .into_path();
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let has_extension = |list: &str| list.split_whitespace().any(|known| extension == known);
        // A pipe or a device would never end, and a link that leads nowhere is reported later.
        let is_special = path.metadata().is_ok_and(|metadata| !metadata.is_file());
        if is_special || has_extension("json srt txt vtt") {
            continue;
        }
        if has_extension(EXTENSIONS) || Audio::open(&path).is_ok() {
            recordings.push(Recording { relative: path.strip_prefix(folder).unwrap_or(&path).into(), path });
        } else {
            others.push(path);
        }
    }
    ensure!(
        !recordings.is_empty(),
        Io,
        "{} has no recordings; give a folder with audio or video files",
        folder.display()
    );
    if let Some(first) = others.first() {
        note!(
            "Left out of {}, as no recordings: {} in all, such as {}",
            folder.display(),
            others.len(),
            first.display()
        );
    }
    Ok(recordings)
}

/// The output of each recording. It has `extension` in place of its own, or after it where two would get the same name.
pub fn output_paths(recordings: &[Recording], folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    // Some file systems ignore case.
    let key = |path: &Path| path.to_string_lossy().to_lowercase();
    let mut users = HashMap::<String, usize>::new();
    for recording in recordings {
        *users.entry(key(&recording.relative.with_extension(extension))).or_default() += 1;
    }
    let mut owners = HashMap::new();
    let mut name = |recording: &Recording| {
        let short = recording.relative.with_extension(extension);
        let path = folder.join(if users[&key(&short)] == 1 {
            short
        } else {
            recording.relative.with_added_extension(extension)
        });
        match owners.insert(key(&path), recording.path.clone()) {
            None => Ok(path),
            Some(other) => Err(error!(
                InvalidInput,
                "{} and {} would both be written to {}; rename one, or give the folder that has both",
                other.display(),
                recording.path.display(),
                path.display()
            )),
        }
    };
    recordings.iter().map(&mut name).collect()
}

//! Reads `STORE/manifests/HOST/NAMESPACE/MODEL/TAG`, and finds its layers in `STORE/blobs`.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tokenmill_core::{Result, ensure, error};

use crate::files::{
    read::{parse_object, read_text},
    safe_paths::check_file,
};

/// A manifest with a layer for each tensor takes under 1 MiB.
const MAX_BYTES: usize = 8 << 20;

const MEDIA_TYPE_PREFIX: &str = "application/vnd.ollama.image.";

/// The hexadecimal digits of a SHA-256.
const DIGEST_DIGITS: usize = 64;

/// Whether a file is meant as a manifest. It may still be damaged.
pub(crate) fn is_manifest(file: &[u8]) -> bool {
    let has = |text: &str| file.windows(text.len()).any(|window| window == text.as_bytes());
    file.len() <= MAX_BYTES
        && file.trim_ascii_start().starts_with(b"{")
        && (has("\"schemaVersion\"") || has(MEDIA_TYPE_PREFIX))
}

pub(super) struct Manifest {
    values: Value,
    blobs: PathBuf,
}

impl Manifest {
    pub fn read(path: &Path) -> Result<Self> {
        let values = parse_object(&read_text(path)?)
            .map_err(|problem| error!(Model, "{} {problem}; pull the model again", path.display()))?;
        // The manifest may be a link into a store, or be in a store whose `manifests` folder is a link.
        let store = [std::path::absolute(path), path.canonicalize()].into_iter().find_map(|path| store_of(&path.ok()?));
        let store = store.ok_or_else(|| {
            error!(
                Model,
                "{} is an Ollama manifest outside its store; give the one at manifests/HOST/NAMESPACE/MODEL/TAG, beside \
                 the `blobs` folder",
                path.display()
            )
        })?;
        Ok(Self { values, blobs: store.join("blobs") })
    }

    /// Each layer with its kind, such as `model` or `system`.
    pub fn layers(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.values["layers"].as_array().into_iter().flatten().map(|layer| {
            let media_type = layer["mediaType"].as_str().unwrap_or_default();
            (media_type.strip_prefix(MEDIA_TYPE_PREFIX).unwrap_or(media_type), layer)
        })
    }

    /// The config blob, if there is one.
    pub fn config(&self) -> Result<Option<PathBuf>> {
        let config = &self.values["config"];
        config["digest"].as_str().filter(|digest| !digest.is_empty()).map(|_| self.blob(config, "config")).transpose()
    }

    /// The file of a layer. Only hexadecimal digits of its digest reach the name, so it cannot lead outside `blobs`.
    pub fn blob(&self, layer: &Value, kind: &str) -> Result<PathBuf> {
        let digits = layer["digest"]
            .as_str()
            .and_then(|digest| digest.strip_prefix("sha256")?.strip_prefix([':', '-']))
            .filter(|digits| digits.len() == DIGEST_DIGITS && digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
            .ok_or_else(|| error!(Model, "the `digest` of its `{kind}` layer is no SHA-256; pull the model again"))?;
        let path = self.blobs.join(format!("sha256-{digits}"));
        ensure!(path.exists(), Io, "its `{kind}` layer, {}, is missing; run `ollama pull` again", path.display());
        check_file(&path)?;
        Ok(path)
    }
}

fn store_of(manifest: &Path) -> Option<PathBuf> {
    let manifests = manifest.ancestors().nth(4).filter(|folder| folder.ends_with("manifests"))?;
    manifests.parent().map(Path::to_owned)
}

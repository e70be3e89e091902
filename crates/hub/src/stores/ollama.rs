//! Ollama's store, in which the model `HOST/NAMESPACE/MODEL:TAG` is the file `manifests/HOST/NAMESPACE/MODEL/TAG`.

use std::path::{Path, PathBuf};

use tokenmill_models::read_optional_json;

use super::{LocalModel, Store, folder::entries};
use crate::{canonical_name, environment::path};

const DEFAULT_HOST: &str = "registry.ollama.ai";
const DEFAULT_NAMESPACE: &str = "library";

/// Where Ollama's Linux service keeps its models, as its own installer and the distributions set it up.
const SERVICE_STORES: [&str; 3] = ["/usr/share/ollama/.ollama/models", "/var/lib/ollama/models", "/var/lib/ollama"];

fn stores() -> Vec<PathBuf> {
    if let Some(store) = path("OLLAMA_MODELS") {
        return vec![store];
    }
    let own = std::env::home_dir().map(|home| home.join(".ollama/models"));
    own.into_iter().chain(SERVICE_STORES.map(PathBuf::from)).collect()
}

pub(super) fn models() -> Vec<LocalModel> {
    let mut models = Vec::new();
    for store in stores() {
        let manifests = store.join("manifests");
        for host in entries(&manifests) {
            for namespace in entries(&manifests.join(&host)) {
                models.extend(in_namespace(&manifests, &host, &namespace));
            }
        }
    }
    models
}

fn in_namespace(manifests: &Path, host: &str, namespace: &str) -> Vec<LocalModel> {
    let folder = manifests.join(host).join(namespace);
    let mut models = Vec::new();
    for model in entries(&folder) {
        for tag in entries(&folder.join(&model)) {
            let path = folder.join(&model).join(&tag);
            let Some(bytes) = size_of_layers(&path) else { continue };
            let whole_name = format!("{host}/{namespace}/{model}:{tag}");
            let name = match (host, namespace) {
                (DEFAULT_HOST, DEFAULT_NAMESPACE) => format!("{model}:{tag}"),
                (DEFAULT_HOST, _) => format!("{namespace}/{model}:{tag}"),
                _ => whole_name.clone(),
            };
            // What Ollama has pulled from the hub goes by its hub name too.
            let mut aliases = Vec::from_iter(canonical_name(&whole_name));
            aliases.extend((host == DEFAULT_HOST).then(|| format!("{namespace}/{model}:{tag}")));
            aliases.push(whole_name);
            models.push(LocalModel { name, aliases, path, bytes, store: Store::Ollama });
        }
    }
    models
}

/// It is `None` for a file that is no manifest.
fn size_of_layers(manifest: &Path) -> Option<u64> {
    let manifest = read_optional_json(manifest).ok()?;
    Some(manifest["layers"].as_array()?.iter().filter_map(|layer| layer["size"].as_u64()).fold(0, u64::saturating_add))
}

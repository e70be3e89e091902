//! Finding models by name, wherever another tool has put them.

use std::{collections::BTreeMap, fs, path::Path};

use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::*;

/// A home folder with stores of models.
pub struct Home(pub TempDir);

impl Home {
    pub fn new() -> Self {
        let home = Self(TempDir::new().unwrap());
        fs::create_dir(home.path("models")).unwrap();
        home
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn add_gguf(&self, name: &str, family: &str) {
        self.write(name, fs::read(tiny(&format!("{family}/model.gguf"))).unwrap());
    }

    pub fn add_folder(&self, name: &str, family: &str) {
        for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
            self.write(&format!("{name}/{file}"), fs::read(tiny(&format!("{family}/{file}"))).unwrap());
        }
    }

    /// `manifest` is its path under `manifests`.
    pub fn add_to_ollama(&self, manifest: &str, family: &str) {
        let layer = |kind: &str, bytes: &[u8]| {
            let hex = String::from_iter(Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")));
            self.write(&format!(".ollama/models/blobs/sha256-{hex}"), bytes);
            json!({"mediaType": format!("application/vnd.{kind}"), "digest": format!("sha256:{hex}"), "size": bytes.len()})
        };
        let text = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "config": layer("docker.container.image.v1+json", br#"{"model_format": "gguf"}"#),
            "layers": [layer("ollama.image.model", &fs::read(tiny(&format!("{family}/model.gguf"))).unwrap())],
        });
        self.write(&format!(".ollama/models/manifests/{manifest}"), text.to_string());
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = tokenmill(args);
        command.env("HOME", self.path("")).env("USERPROFILE", self.path("")).env("HF_HOME", self.path("hf"));
        command.env("OLLAMA_MODELS", self.path(".ollama/models")).env("LLAMA_CACHE", self.path("llama.cpp"));
        command.env("TOKENMILL_MODELS_DIR", self.path("models"));
        command
    }

    pub fn run(&self, args: &[&str]) -> Ran {
        feed(self.command(args), "")
    }

    /// The size of every file in it.
    pub fn files(&self) -> BTreeMap<PathBuf, u64> {
        fn add(folder: &Path, files: &mut BTreeMap<PathBuf, u64>) {
            for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
                if path.is_dir() {
                    add(&path, files);
                } else {
                    files.insert(path.clone(), path.metadata().unwrap().len());
                }
            }
        }
        let mut files = BTreeMap::new();
        add(self.0.path(), &mut files);
        files
    }
}

fn with_every_store() -> Home {
    let home = Home::new();
    home.add_gguf("models/own.gguf", "llama");
    home.add_gguf("models/set/big-Q8_0.gguf", "smollm3");
    home.add_gguf("models/set/mmproj-F16.gguf", "bert");
    home.add_folder("models/tuned", "qwen2");
    home.add_gguf("hf/hub/models--org--Cached-GGUF/snapshots/c0ffee/c-UD-Q8_0.gguf", "llama");
    home.add_gguf("hf/hub/models--org--Cached-GGUF/snapshots/c0ffee/c-Q4_K_M.gguf", "phi3");
    home.add_to_ollama("registry.ollama.ai/library/qwen3/4b", "qwen3");
    home.add_to_ollama("registry.ollama.ai/library/mill/latest", "llama");
    home.add_to_ollama("registry.ollama.ai/library/mill/big", "phi3");
    home.add_to_ollama("registry.ollama.ai/ada/notes/v1", "smollm3");
    home.add_to_ollama("hf.co/org/Pulled-GGUF/Q4_K_M", "phi3");
    home.add_gguf(".lmstudio/models/org/Studio-GGUF/studio-UD-Q6_K.gguf", "qwen3");
    home.add_folder(".lmstudio/models/org/Studio-MLX", "mistral");
    home.add_gguf("llama.cpp/org_Flat-GGUF_flat-Q5_K_M.gguf", "smollm3");
    home.add_gguf("llama.cpp/my_org_my_model_file-Q4_0.gguf", "phi3");
    home.write("llama.cpp/manifest=my_org=my_model=latest.json", "{}");
    home.write("llama.cpp/org_Flat-GGUF_flat-Q8_0.gguf.downloadInProgress", "GGUF");
    home
}

#[test]
fn every_store_is_listed() {
    let home = with_every_store();
    home.write("models/broken.gguf", "GGUF");
    let ran = home.run(&["list", "--json"]);
    let listed = ran.json();
    let row = |model: &Value| ["name", "family", "store"].map(|key| model[key].as_str().unwrap()).join(" ");
    assert_eq!(
        Vec::from_iter(listed.as_array().unwrap().iter().map(row)),
        [
            "ada/notes:v1 smollm3 ollama",
            "hf.co/org/Pulled-GGUF:Q4_K_M phi3 ollama",
            "mill:big phi3 ollama",
            "mill:latest llama ollama",
            "my_org/my_model:Q4_0 phi3 llama.cpp",
            "org/Cached-GGUF:Q4_K_M phi3 huggingface",
            "org/Cached-GGUF:Q8_0 llama huggingface",
            "org/Flat-GGUF:Q5_K_M smollm3 llama.cpp",
            "org/Studio-GGUF:Q6_K qwen3 lmstudio",
            "org/Studio-MLX mistral lmstudio",
            "own llama models-dir",
            "qwen3:4b qwen3 ollama",
            "set/big-Q8_0 smollm3 models-dir",
            "tuned qwen2 models-dir",
        ]
    );
    assert!(ran.stderr.starts_with("broken ") && ran.stderr.contains("cannot run"), "{}", ran.stderr);
    let both = format!("{},{}", home.path("models/set").display(), home.path(".lmstudio/models/org").display());
    for (variable, expected) in [("", false), (&both, true)] {
        let mut command = home.command(&["list", "--names"]);
        command.env("TOKENMILL_MODELS_DIR", variable);
        let names = feed(command, "");
        assert_eq!(["big-Q8_0", "Studio-MLX"].map(|name| names.text().lines().any(|line| line == name)), [expected; 2]);
    }
    home.run(&["list", "--models-dir", "absent"]).refused(1, "absent");
}

#[test]
fn a_model_goes_by_each_of_its_names_and_no_store_is_changed() {
    let home = with_every_store();
    let before = home.files();
    for (names, family) in [
        (&["qwen3:4b", "QWEN3:4B", "qwen3", "library/qwen3:4b", "registry.ollama.ai/library/qwen3:4b"][..], "qwen3"),
        (&["mill", "mill:latest", "own", "own.gguf", "Cached-GGUF:Q8_0", "hf.co/org/Cached-GGUF:Q8_0"], "llama"),
        (
            &["mill:big", "org/Pulled-GGUF:Q4_K_M", "hf.co/org/Pulled-GGUF:Q4_K_M", "Cached-GGUF", "my_org/my_model"],
            "phi3",
        ),
        (
            &["ada/notes:v1", "set", "big-Q8_0", "org/Flat-GGUF:Q5_K_M", "https://huggingface.co/org/Flat-GGUF"],
            "smollm3",
        ),
        (&["org/Studio-MLX", "studio-mlx"], "mistral"),
        (&["org/Studio-GGUF:UD-Q6_K", "https://huggingface.co/org/Studio-GGUF/blob/main/studio-UD-Q6_K.gguf"], "qwen3"),
        (&["Cached-GGUF:UD-Q8_0"], "llama"),
    ] {
        for name in names {
            assert_eq!(
                home.run(&["inspect", "--json", "--device", "cpu", "-m", name]).json()["family"],
                family,
                "{name}"
            );
        }
    }
    let reply = |model: &str| home.run(&["run", "-m", model, "-n", "5", "--seed", "1", "Hi"]).text().to_owned();
    assert_eq!(reply("qwen3:4b"), reply(&tiny("qwen3/model.gguf")));
    assert!(home.run(&["pull", "qwen3:4b"]).text().contains("manifests"));
    for (name, store) in [("qwen3:4b", "Ollama"), ("org/Studio-MLX", "LM Studio"), ("own", "folder of models")] {
        home.run(&["rm", name]).refused(1, store);
    }
    assert_eq!(home.files(), before);

    home.run(&["rm", "Cached-GGUF:Q8_0"]).text();
    let names = home.run(&["list", "--names"]);
    assert!(names.text().contains("Cached-GGUF:Q4_K_M") && !names.text().contains("Cached-GGUF:Q8_0"));
}

#[test]
fn rm_deletes_no_more_than_was_named() {
    let home = with_every_store();
    home.add_gguf("hf/hub/models--org--Cached-GGUF/snapshots/beef/c-Q6_K.gguf", "llama");
    home.write("hf/hub/models--org--Cached-GGUF/refs/main", "c0ffee");
    home.write("hf/hub/models--org--Cached-GGUF/refs/v1", "beef");
    home.add_gguf(".lmstudio/models/org/Cached-GGUF/c-Q5_K_M.gguf", "llama");
    let before = home.files();
    home.run(&["rm", "Cached-GGUF"]).refused(2, "could mean");
    home.run(&["rm", "https://huggingface.co/org/Cached-GGUF/blob/main/README.md"]).refused(2, "one file");
    assert_eq!(home.files(), before);

    let cached = || {
        let names = home.run(&["list", "--names"]);
        Vec::from_iter(names.text().lines().filter_map(|name| Some(name.strip_prefix("org/Cached-GGUF")?.to_owned())))
    };
    assert_eq!(home.run(&["inspect", "ORG/cached-gguf@v1", "--json"]).json()["family"], "llama");
    home.run(&["rm", "ORG/cached-gguf@main"]).text();
    assert_eq!(cached(), [":Q5_K_M", "@v1:Q6_K"]);
    home.run(&["rm", "org/Cached-GGUF"]).text();
    assert_eq!(cached(), [":Q5_K_M"]);
}

#[test]
fn a_model_is_not_taken_for_another_of_a_like_name() {
    let home = with_every_store();
    home.add_gguf("models/google/gemma/tuned.gguf", "llama");
    for name in ["ada/notes", "https://huggingface.co/ada/notes:v1", "hf.co/google/gemma"] {
        home.run(&["inspect", name]).refused(1, "not in the cache");
    }
    home.add_gguf("models/tuned.gguf", "phi3");
    home.add_gguf("models/mill.gguf", "qwen3");
    #[cfg(unix)]
    std::os::unix::fs::symlink("..", home.path("models/set/loop")).unwrap();
    for (name, family) in [("tuned", "qwen2"), ("tuned.gguf", "phi3"), ("mill", "qwen3"), ("big-Q8_0", "smollm3")] {
        assert_eq!(home.run(&["inspect", name, "--json"]).json()["family"], family, "{name}");
    }
}

#[test]
fn no_output_replaces_an_ollama_manifest() {
    let home = with_every_store();
    let manifest = home.path(".ollama/models/manifests/registry.ollama.ai/library/qwen3/4b");
    let before = fs::read(&manifest).unwrap();
    assert_ne!(home.run(&["run", "-m", "qwen3:4b", "Hi", "--dump-logits", manifest.to_str().unwrap()]).code, Some(0));
    assert_eq!(fs::read(&manifest).unwrap(), before);
}

#[test]
fn a_name_that_is_ambiguous_or_only_in_ollamas_library_is_explained() {
    let home = with_every_store();
    home.add_to_ollama("registry.ollama.ai/library/qwen3/8b", "qwen3");
    home.run(&["inspect", "qwen3"]).refused(2, "qwen3:4b, qwen3:8b");
    home.run(&["inspect", "qwen3:0.6b"]).refused(1, "Qwen/Qwen3-0.6B-GGUF");
    home.run(&["pull", "llama3.2"]).refused(2, "Llama-3.2-3B-Instruct-GGUF");
    home.run(&["inspect", "unheard:7b"]).refused(1, "Hugging Face");
    home.run(&["inspect", "unheard.gguf"]).refused(1, "does not exist");
}

#[test]
#[cfg(target_os = "linux")]
fn bash_completes_the_names_of_models() {
    let home = with_every_store();
    let program = env!("CARGO_BIN_EXE_tokenmill");
    let complete = |line: &str| {
        let script = r#"eval "$("$0" completions bash)"; COMP_LINE=$1; COMP_POINT=${#1}; read -ra COMP_WORDS <<<"$1"
            COMP_WORDS[0]=$0; COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); COMP_WORDBREAKS=' :'
            _tokenmill_with_models "$0" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[*]}""#;
        let mut bash = Command::new("bash");
        bash.args(["-c", script, program, line]);
        bash.envs(home.command(&[]).get_envs().filter_map(|(name, value)| Some((name, value?))));
        String::from_utf8(bash.output().unwrap().stdout).unwrap()
    };
    assert_eq!(complete("tokenmill run -m mi"), "mill:big mill:latest\n");
    assert_eq!(complete("tokenmill chat mill:b"), "big\n");
    assert_eq!(complete("tokenmill trans"), "transcribe\n");
}

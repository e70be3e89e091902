//! Tests of the public API. Those that are ignored need the hub, or the outside files in `TOKENMILL_FIXTURES`.

mod apr;
mod cache_dir;
mod changed_files;
mod coreml;
mod decoding;
mod drafts;
mod embeddings;
mod encoders;
mod families;
mod files;
mod fine_tunes;
mod generation;
mod gguf;
mod gguf_layouts;
#[cfg(feature = "gpu")]
mod gpu;
mod harmony;
mod history;
mod infill;
mod limits;
mod links;
mod lora;
mod ollama;
mod outside;
mod prompts;
mod quantized;
mod real;
mod sampling;
mod seeded;
mod serving;
mod session;
mod speech;
mod steps;
mod streamed;
mod tools;
mod truncation;
mod vision;
mod words;

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;
use tempfile::TempDir;
use tokenmill::{Model, Settings};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn tiny(name: &str) -> PathBuf {
    fixture("tiny").join(name)
}

fn outside(name: &str) -> PathBuf {
    Path::new(&std::env::var_os("TOKENMILL_FIXTURES").expect("TOKENMILL_FIXTURES is not set")).join(name)
}

fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn ids(value: &Value) -> Vec<u32> {
    serde_json::from_value(value.clone()).unwrap()
}

fn floats(value: &Value) -> Vec<f32> {
    serde_json::from_value(value.clone()).unwrap()
}

/// Starts from the default, as users of a non-exhaustive struct must.
fn with<T: Default>(change: impl FnOnce(&mut T)) -> T {
    let mut value = T::default();
    change(&mut value);
    value
}

fn greedy(max_tokens: usize) -> Settings {
    with(|settings: &mut Settings| (settings.temperature, settings.max_tokens) = (Some(0.0), Some(max_tokens)))
}

fn largest_gap(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

/// The type, shape and bytes of each tensor in a safetensors file.
type Tensors = std::collections::BTreeMap<String, (safetensors::Dtype, Vec<usize>, Vec<u8>)>;

/// A copy of a tiny model's folder to tamper with.
struct Copy(TempDir);

impl Copy {
    fn of(name: &str) -> Self {
        Self::of_folder(&tiny(name))
    }

    fn of_folder(folder: &Path) -> Self {
        let is_wanted = |path: &Path| !path.ends_with("model.gguf") && path.is_file();
        Self(TempDir::new().unwrap()).add(folder, Path::new(""), &is_wanted)
    }

    fn edit_tensors(self, change: impl FnOnce(&mut Tensors)) -> Self {
        self.edit_tensors_in("model.safetensors", change)
    }

    fn edit_tensors_in(self, file: &str, change: impl FnOnce(&mut Tensors)) -> Self {
        self.edit(file, |bytes| {
            let stored = safetensors::SafeTensors::deserialize(bytes).unwrap().tensors().into_iter();
            let mut tensors: Tensors = stored
                .map(|(name, view)| (name, (view.dtype(), view.shape().to_vec(), view.data().to_vec())))
                .collect();
            change(&mut tensors);
            let views = tensors.iter().map(|(name, (dtype, shape, data))| {
                (name, safetensors::tensor::TensorView::new(*dtype, shape.clone(), data).unwrap())
            });
            *bytes = safetensors::serialize(views, None).unwrap();
        })
    }

    fn add(mut self, from: &Path, to: &Path, is_wanted: &dyn Fn(&Path) -> bool) -> Self {
        fs::create_dir_all(self.0.path().join(to)).unwrap();
        for entry in from.read_dir().unwrap().flatten().filter(|entry| is_wanted(&entry.path())) {
            match entry.path().is_dir() {
                true => self = self.add(&entry.path(), &to.join(entry.file_name()), is_wanted),
                false => {
                    fs::write(self.0.path().join(to).join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap()
                }
            }
        }
        self
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn edit(self, file: &str, change: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut bytes = fs::read(self.path(file)).unwrap_or_default();
        change(&mut bytes);
        fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        fs::write(self.path(file), bytes).unwrap();
        self
    }

    fn set(self, file: &str, key: &str, value: Value) -> Self {
        let mut json = read_json(self.path(file));
        json[key] = value;
        self.edit(file, |bytes| *bytes = json.to_string().into())
    }

    fn load(&self) -> tokenmill::Result<Model> {
        Model::load(self.0.path())
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: tokenmill::Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)) && !message.contains('\n'), "{message}");
}

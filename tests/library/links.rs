//! No name or link in a model leads to a file that is not a model's. Every way out here ends in a temporary folder.
#![cfg(unix)]

use std::{os::unix::fs::symlink, process::Command};

use serde_json::json;

use crate::*;

impl Copy {
    fn of_fixture(name: &str) -> Self {
        Self(TempDir::new().unwrap()).add(&fixture(name), Path::new(""), &|path| !path.ends_with("model.gguf"))
    }

    /// Moves a file or folder away, and leaves a link to it.
    fn linked(self, file: &str, target: &Path) -> Self {
        fs::create_dir_all(target.parent().unwrap()).unwrap();
        fs::rename(self.path(file), target).unwrap();
        symlink(target, self.path(file)).unwrap();
        self
    }
}

const HEAD: &str = "llama_lm_head.mlpackage";

fn with_template() -> Copy {
    Copy::of("llama").edit("chat_template.jinja", |text| *text = b"{{ messages[0].content }}".into())
}

#[test]
fn a_link_leads_only_to_a_blob_or_to_a_file_of_its_kind() {
    let elsewhere = TempDir::new().unwrap();
    let at = |name: &str| elsewhere.path().join(name);
    for file in ["chat_template.jinja", "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"] {
        assert_refused(with_template().linked(file, &at("notes.json")).load(), &[file, "leaves", "notes.json"]);
        for target in ["blobs/abc", &"0f".repeat(16), file, &format!("{file}.blob")] {
            with_template().linked(file, &at(target)).load().unwrap();
        }
        let copy = with_template();
        let inside = copy.path(".git/annex/objects/a");
        copy.linked(file, &inside).load().unwrap();
    }
    with_template().linked("model.safetensors", &at("large.safetensors")).load().unwrap();

    let lone = Copy(TempDir::new().unwrap()).edit("m.gguf", |it| *it = fs::read(tiny("llama/model.gguf")).unwrap());
    let lone = lone.linked("m.gguf", &at("notes"));
    assert_refused(lone.load(), &["m.gguf", "leaves"]);
    // A link that the user names is the user's own choice.
    Model::load(lone.path("m.gguf")).unwrap();
}

#[test]
fn a_shard_is_within_its_folder() {
    let (elsewhere, copy) = (Copy::of("llama"), Copy::of("llama"));
    let (outside, name) = (elsewhere.path("model.safetensors"), elsewhere.0.path().file_name().unwrap().display());
    fs::remove_file(copy.path("model.safetensors")).unwrap();
    symlink(elsewhere.0.path(), copy.path("door")).unwrap();
    for (shard, cause) in [
        (outside.display().to_string(), "weight_map"),
        (format!("../{name}/model.safetensors"), "weight_map"),
        (format!("..\\{name}\\model.safetensors"), "weight_map"),
        ("door/model.safetensors".into(), "leaves"),
    ] {
        fs::write(copy.path("model.safetensors.index.json"), json!({"weight_map": {"a": shard}}).to_string()).unwrap();
        assert_refused(copy.load(), &[cause]);
    }
}

#[test]
fn a_module_is_within_its_folder() {
    let (elsewhere, copy) = (Copy::of_fixture("tiny/bert"), Copy::of_fixture("tiny/bert"));
    symlink(elsewhere.0.path(), copy.path("door")).unwrap();
    let name = elsewhere.0.path().file_name().unwrap().display();
    for path in
        [format!("../{name}/1_Pooling"), elsewhere.path("1_Pooling").display().to_string(), "door/1_Pooling".into()]
    {
        fs::write(copy.path("modules.json"), json!([{"type": "Pooling", "path": path}]).to_string()).unwrap();
        assert_refused(copy.load(), &["leaves the model's folder"]);
    }
}

#[test]
fn the_files_of_a_bundle_are_within_it() {
    let (elsewhere, bundle) = (TempDir::new().unwrap(), || Copy::of_fixture("coreml/chunked"));
    let data = format!("{HEAD}/Data/com.apple.CoreML");
    let files = ["meta.yaml", HEAD, &data, &format!("{data}/model.mlmodel"), &format!("{data}/weights/weight.bin")];
    for (index, file) in files.into_iter().enumerate() {
        assert_refused(bundle().linked(file, &elsewhere.path().join(index.to_string())).load(), &[file, "leaves"]);
    }
    let copy = bundle().edit("meta.yaml", |text| text.extend(b"\n    tokenizer_path: door\n"));
    let other = Copy::of("llama");
    symlink(other.0.path(), copy.path("door")).unwrap();
    assert_refused(copy.load(), &["door", "leaves"]);
}

#[test]
fn a_pipe_in_a_model_is_not_waited_for() {
    for file in ["config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors"] {
        let copy = with_template();
        fs::remove_file(copy.path(file)).unwrap();
        assert!(Command::new("mkfifo").arg(copy.path(file)).status().unwrap().success());
        assert_refused(copy.load(), &[file, "not a regular file"]);
    }
}

//! A model's files are overwritten, or replaced, while it is loaded.

use std::time::{Duration, SystemTime};

use tokenmill::{Draft, LoadOptions, Prompt};

use crate::*;

fn reply(model: &Model, token: u32) -> tokenmill::Result<Vec<u32>> {
    Ok(model.generate(Prompt::Ids(vec![token; 70]), &greedy(4))?.finish()?.output_ids)
}

fn set_modified(path: &Path, time: SystemTime) {
    fs::File::options().write(true).open(path).unwrap().set_modified(time).unwrap();
}

#[test]
#[cfg(unix)]
fn an_overwritten_file_fails_every_request_and_nothing_is_saved() {
    let original = fs::read(tiny("qwen3/model.gguf")).unwrap();
    let mut other = original.clone();
    other[original.len() / 2..].reverse();
    let long_ago = SystemTime::now() - Duration::from_secs(60);
    for replacement in [&other[..], &original[..9999], &[&original[..], b"more"].concat()] {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("m.gguf");
        let cache = folder.path().join("cache");
        fs::write(&path, &original).unwrap();
        set_modified(&path, long_ago);
        let model = Model::load_with(&path, &with(|o: &mut LoadOptions| o.cache_dir = Some(cache.clone()))).unwrap();
        reply(&model, 1).unwrap();

        fs::write(&path, replacement).unwrap();
        assert_refused(reply(&model, 2), &["m.gguf", "while in use"]);
        // A copy that keeps its source's time must not bring the model back.
        fs::write(&path, &other).unwrap();
        set_modified(&path, long_ago);
        assert_refused(reply(&model, 1), &["m.gguf", "while in use"]);

        drop(model);
        let entries = cache.read_dir().unwrap().flatten().filter(|entry| entry.file_name().len() == 67);
        assert_eq!(entries.count(), 1);
    }
}

#[test]
#[cfg(unix)]
fn renaming_another_file_over_it_changes_nothing() {
    let copy = Copy::of("qwen3").edit("new", |bytes| *bytes = b"another model".into());
    let model = copy.load().unwrap();
    fs::rename(copy.path("new"), copy.path("model.safetensors")).unwrap();
    assert_eq!(reply(&model, 1).unwrap(), reply(&Model::load(tiny("qwen3")).unwrap(), 1).unwrap());
}

#[test]
fn the_files_of_encoders_and_draft_models_are_watched_too() {
    let encoder = Copy::of("bert").add(&tiny("bert/1_Pooling"), Path::new("1_Pooling"), &|_| true);
    let model = encoder.load().unwrap();
    set_modified(&encoder.path("model.safetensors"), SystemTime::UNIX_EPOCH);
    assert_refused(model.embed(&["mill"]), &["model.safetensors was changed"]);

    let drafter = Copy::of("qwen3");
    let mut options = with(|o: &mut LoadOptions| o.draft = Draft::Model(drafter.path("")));
    options.draft_tokens = Some(2);
    let model = Model::load_with(tiny("qwen3"), &options).unwrap();
    set_modified(&drafter.path("model.safetensors"), SystemTime::UNIX_EPOCH);
    assert_refused(reply(&model, 1), &["model.safetensors was changed"]);
}

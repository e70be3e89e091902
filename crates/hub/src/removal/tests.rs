use std::{fs, os::unix::fs::symlink};

use tempfile::TempDir;

use super::*;

/// A cache with the one repository `a/b`, and room beside it.
struct Cache(TempDir);

impl Cache {
    /// Each file has a commit, a name, and a size that also names its blob.
    fn new(files: &[(&str, &str, usize)]) -> Self {
        let cache = Self(TempDir::new().unwrap());
        for (commit, name, size) in files {
            write(&cache.path(&format!("blobs/{size}")), &"x".repeat(*size));
            link(format!("../../blobs/{size}"), &cache.path(&format!("snapshots/{commit}/{name}")));
        }
        write(&cache.path("refs/main"), "c1");
        cache
    }

    fn root(&self) -> PathBuf {
        self.0.path().join("hub")
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root().join("models--a--b").join(name)
    }

    /// The bytes freed, in whole hundreds, so that refs do not count.
    fn remove(&self, name: &str) -> u64 {
        remove_from(&self.root(), name).unwrap() / 100 * 100
    }

    fn refusal(&self, name: &str) -> String {
        remove_from(&self.root(), name).unwrap_err().to_string()
    }

    fn names(&self) -> Vec<String> {
        Repository::new(&self.root(), "a/b").models().iter().map(|(name, _)| name.to_string()).collect()
    }
}

fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

fn link(target: impl AsRef<Path>, path: &Path) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    symlink(target, path).unwrap();
}

#[test]
fn a_quant_goes_with_all_its_parts_and_a_blob_with_its_last_user() {
    let cache = Cache::new(&[
        ("c1", "m-Q4_0.gguf", 100),
        ("c1", "m-Q8_0-00001-of-00002.gguf", 200),
        ("c1", "m-Q8_0-00002-of-00002.gguf", 400),
        ("c0", "m-Q8_0-00001-of-00002.gguf", 800),
        ("c2", "m-Q4_0.gguf", 100),
    ]);
    write(&cache.path("refs/v2"), "c2");
    assert_eq!(cache.names(), ["a/b:Q4_0", "a/b:Q8_0", "a/b@v2:Q4_0"]);
    for absent in ["a/b:F16", "a/b:0", "a/b@v3", "a/b@v2:Q8_0", "a/c"] {
        assert!(cache.refusal(absent).starts_with(&format!("{absent} is not in the cache")));
    }
    assert_eq!(cache.remove("hf.co/a/b:q8_0"), 1400);
    assert_eq!(cache.remove("a/b:Q4_0"), 0);
    assert_eq!(cache.names(), ["a/b@v2:Q4_0"]);
    assert!(!cache.path("refs/main").exists());
    assert_eq!(cache.remove("a/b@v2:Q4_0"), 100);
    assert!(!cache.path("").exists());
}

#[test]
fn a_bare_name_is_the_listed_model_or_else_the_whole_repository() {
    let folder = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"];
    let mut files = Vec::from_iter(folder.map(|name| ("c1", name, 100)));
    files.extend([("c1", "model.safetensors", 200), ("c1", "m-Q4_0.gguf", 400), ("c1", "mmproj-F16.gguf", 800)]);
    let cache = Cache::new(&files);
    write(&cache.path("blobs/abc.incomplete"), &"x".repeat(1600));
    assert_eq!(cache.names(), ["a/b", "a/b:Q4_0"]);
    assert_eq!((cache.remove("a/b"), cache.names()), (300, vec!["a/b:Q4_0".into()]));
    assert_eq!(cache.remove("a/b"), 2800);
    assert!(!cache.path("").exists());
}

#[test]
fn a_revision_leaves_the_others_even_at_the_same_commit() {
    let cache = Cache::new(&[("c1", "m-Q4_0.gguf", 100), ("c2", "m-Q4_0.gguf", 200), ("c3", "m-Q4_0.gguf", 400)]);
    for (name, commit) in [("v1", "c1"), ("refs/pr/2", "c2"), ("v3", "c3")] {
        write(&cache.path(&format!("refs/{name}")), commit);
    }
    assert_eq!(["a/b@v1", "a/b@refs/pr/2", "a/b@main"].map(|name| cache.remove(name)), [0, 200, 100]);
    assert_eq!(cache.names(), ["a/b@v3:Q4_0"]);
}

#[test]
fn no_link_is_followed_out_of_the_cache() {
    let outside = TempDir::new().unwrap();
    let precious = outside.path().join("blobs/m-F16.gguf");
    write(&precious, &"x".repeat(800));

    let cache = Cache::new(&[("c1", "m-Q4_0.gguf", 100)]);
    link(&precious, &cache.path("snapshots/c1/m-Q8_0.gguf"));
    link(outside.path().join("blobs"), &cache.path("snapshots/c0"));
    assert_eq!(cache.remove("a/b:Q8_0"), 0);
    assert!(cache.refusal("a/b:F16").contains("outside the cache"));
    assert_eq!(cache.remove("a/b"), 100);

    link(outside.path(), &cache.root().join("models--a--b"));
    assert_eq!(cache.remove("a/b"), 0);
    assert!(precious.exists() && !cache.path("").exists());
}

#[test]
fn a_blob_in_the_shared_store_goes_with_the_last_repository_that_has_it() {
    let cache = Cache::new(&[]);
    let root = cache.root();
    write(&root.join("blobs/.huggingface-shared-blobs"), "1\n");
    write(&root.join("blobs/ab/abcd"), &"x".repeat(100));
    for folder in ["models--a--b", "models--a--c"] {
        link("../../blobs/ab/abcd", &root.join(folder).join("blobs/etag"));
        link("../../blobs/etag", &root.join(folder).join("snapshots/c1/m-Q4_0.gguf"));
    }
    assert_eq!(["a/c", "a/b:Q4_0"].map(|name| cache.remove(name)), [0, 100]);
    assert!(!root.join("blobs/ab/abcd").exists());
}

#[test]
fn a_repository_that_is_being_downloaded_stays() {
    let cache = Cache::new(&[("c1", "m-Q4_0.gguf", 100)]);
    let path = cache.root().join(".locks/models--a--b/abc.lock");
    write(&path, "");
    let lock = File::open(path).unwrap();
    lock.lock().unwrap();
    assert!(cache.refusal("a/b").contains("is being downloaded"));
    lock.unlock().unwrap();
    assert_eq!(cache.remove("a/b"), 100);
}

//! Prefixes on disk. Each run loads the model afresh, as a restart would.

use std::time::{Duration, SystemTime};

use tokenmill::{LoadOptions, Logprobs, Prompt};

use crate::*;

struct Cache {
    folder: TempDir,
    options: LoadOptions,
}

impl Cache {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        Self { options: with(|options: &mut LoadOptions| options.cache_dir = Some(folder.path().into())), folder }
    }

    /// Returns the cached tokens, and the logprobs of the reply.
    fn run(&self, model: impl AsRef<Path>, kind: u32) -> (usize, Vec<Logprobs>) {
        let mut settings = greedy(8);
        (settings.temperature, settings.seed, settings.log_probabilities, settings.ignore_eos) =
            (Some(1.0), Some(1), Some(3), true);
        let prompt = Prompt::Ids((0..300).map(|at| (at * 7 + kind) % 400).collect());
        let reply =
            Model::load_with(model, &self.options).unwrap().generate(prompt, &settings).unwrap().finish().unwrap();
        (reply.timings.cached_tokens, reply.logprobs)
    }

    /// The latest used first, which for one prompt is the order of its pages.
    fn entries(&self) -> Vec<PathBuf> {
        let paths = self.folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
        let mut paths: Vec<_> = paths.filter(|path| path.file_name().unwrap().len() == 67).collect();
        paths.sort_by_key(|path| std::cmp::Reverse(path.metadata().unwrap().modified().unwrap()));
        paths
    }
}

#[test]
fn a_prefix_survives_a_restart_with_the_same_bits() {
    let mut cache = Cache::new();
    let (cached, cold) = cache.run(tiny("qwen3"), 0);
    assert_eq!((cached, cold.len(), cache.entries().len()), (0, 8, 4));
    // Neither where the model lies nor the thread count is part of the key.
    cache.options.threads = Some(3);
    assert_eq!(cache.run(Copy::of("qwen3").0.path(), 0), (256, cold));
    assert_eq!(fs::read(&cache.entries()[0]).unwrap()[..8], *b"TMKV\x01\0\0\0");
}

#[test]
fn windows_and_recurrent_states_survive_too() {
    for (name, entries) in [("mistral", 4), ("gemma4", 4), ("phi3", 4), ("qwen3_5", 5)] {
        let cache = Cache::new();
        let (_, cold) = cache.run(tiny(name), 0);
        assert_eq!((cache.entries().len(), cache.run(tiny(name), 0)), (entries, (256, cold.clone())), "{name}");
        // A recurrent model cannot go on from the middle.
        fs::write(&cache.entries()[2], "").unwrap();
        assert_eq!(cache.run(tiny(name), 0), (if entries == 5 { 0 } else { 128 }, cold.clone()), "{name}");
        assert_eq!(cache.run(tiny(name), 0), (256, cold), "{name}");
    }
    let cache = Cache::new();
    cache.run(tiny("mistral"), 0);
    assert_eq!(cache.run(Copy::of("mistral").set("config.json", "sliding_window", 17.into()).0.path(), 0).0, 0);
}

#[test]
fn a_salt_keeps_prefixes_apart() {
    let cache = Cache::new();
    let cached = |salt: Option<&str>| {
        let mut settings = greedy(1);
        settings.cache_salt = salt.map(str::to_owned);
        let model = Model::load_with(tiny("qwen3"), &cache.options).unwrap();
        model.generate(Prompt::Ids(vec![7; 100]), &settings).unwrap().finish().unwrap().timings.cached_tokens
    };
    assert_eq!([Some("a"), Some("b"), None, Some("a"), None].map(cached), [0, 0, 0, 64, 64]);
}

#[test]
fn a_memory_budget_loses_no_entry() {
    let mut cache = Cache::new();
    cache.options.memory = Some(1 << 40);
    cache.run(tiny("qwen3_5"), 0);
    assert_eq!((cache.entries().len(), cache.run(tiny("qwen3_5"), 0).0), (5, 256));
}

#[test]
fn a_damaged_entry_is_computed_again_and_replaced() {
    let cache = Cache::new();
    let (_, cold) = cache.run(tiny("qwen3"), 0);
    let (entry, other) = (cache.entries()[2].clone(), fs::read(&cache.entries()[1]).unwrap());
    let sound = fs::read(&entry).unwrap();
    let flipped = |at: usize| (0..).zip(&sound).map(|(place, byte)| byte ^ u8::from(place == at)).collect::<Vec<_>>();
    for damaged in
        [flipped(4), flipped(sound.len() - 1), sound[..999].to_vec(), [&sound[..], b"x"].concat(), Vec::new(), other]
    {
        fs::write(&entry, damaged).unwrap();
        assert_eq!(cache.run(tiny("qwen3"), 0), (128, cold.clone()));
        assert!(fs::read(&entry).unwrap() == sound);
    }
}

#[test]
fn another_model_or_quantization_finds_nothing() {
    let mut cache = Cache::new();
    cache.run(tiny("qwen3"), 0);
    let turned = Copy::of("qwen3").set("config.json", "rope_theta", 1_000_001.into());
    let tuned = Copy::of("qwen3").edit("model.safetensors", |bytes| {
        let middle = bytes.len() / 4 * 2;
        bytes[middle] ^= 1;
    });
    for model in [turned.0.path(), tuned.0.path(), &tiny("qwen2")] {
        assert_eq!(cache.run(model, 0).0, 0);
    }
    cache.options.quant = Some(tokenmill::Quant::Q8);
    assert_eq!(cache.run(tiny("qwen3"), 0).0, 0);
}

#[test]
fn a_prefix_moves_between_kernel_paths() {
    let mut cache = Cache::new();
    cache.options.quant = Some(tokenmill::Quant::Q8);
    let (_, cold) = cache.run(tiny("qwen3"), 0);
    cache.options.kernels = Some("portable".into());
    // The exception is an x86 CPU without FMA, whose default kernels have other bits.
    if Model::load(tiny("qwen3")).unwrap().info().kernels != "portable-unfused" {
        assert_eq!(cache.run(tiny("qwen3"), 0), (256, cold));
    }
}

#[test]
fn the_size_is_kept_by_dropping_the_ends_of_old_prefixes() {
    let mut cache = Cache::new();
    let stranger = cache.folder.path().join("notes.kv");
    fs::File::create(&stranger).unwrap().set_modified(SystemTime::now() - Duration::from_secs(999)).unwrap();
    cache.run(tiny("qwen3"), 0);
    let entry = cache.entries()[0].metadata().unwrap().len();
    cache.options.cache_dir_size = Some(entry * 13 / 2);
    cache.run(tiny("qwen3"), 1);
    assert_eq!((cache.entries().len(), cache.run(tiny("qwen3"), 1).0, cache.run(tiny("qwen3"), 0).0), (6, 256, 128));
    // A prefix that is larger than the limit keeps its start.
    cache.options.cache_dir_size = Some(entry * 7 / 2);
    assert_eq!((cache.run(tiny("qwen3"), 2).0, cache.run(tiny("qwen3"), 2).0, cache.entries().len()), (0, 192, 3));
    assert!(stranger.exists());

    cache.options.cache_dir_size = Some(entry - 1);
    assert_refused(Model::load_with(tiny("qwen3"), &cache.options), &["less than one entry"]);
    (cache.options.cache_dir, cache.options.cache_dir_size) = (Some(stranger), None);
    assert_refused(Model::load_with(tiny("qwen3"), &cache.options), &["cannot keep a cache in", "notes.kv"]);
}

#[test]
#[cfg(unix)]
fn nothing_is_written_through_a_link() {
    let (cache, notes) = (Cache::new(), Copy::of("llama").edit("notes", |text| *text = b"my own notes".into()));
    std::os::unix::fs::symlink(notes.path("notes"), cache.folder.path().join("tokenmill.lock")).unwrap();
    assert_refused(Model::load_with(tiny("llama"), &cache.options), &["tokenmill.lock", "not a regular file"]);
    assert_eq!(fs::read(notes.path("notes")).unwrap(), b"my own notes");
}

//! Which file of which revision a name gets, and what is refused before its weights are downloaded.

use super::*;

/// The first range that is read of a GGUF file.
const FIRST_RANGE: usize = 256 << 10;

fn gguf() -> Vec<u8> {
    fs::read(tiny("llama/model.gguf")).unwrap()
}

/// The tiny model, with `bytes` written at a distance past the end of a name in its header.
fn patched(name: &str, distance: usize, bytes: &[u8]) -> Vec<u8> {
    let mut file = gguf();
    let at = file.windows(name.len()).position(|window| window == name.as_bytes()).unwrap() + name.len() + distance;
    file[at..at + bytes.len()].copy_from_slice(bytes);
    file
}

/// One matrix has the type Q8_1. Its rank and two dimensions come before the type.
fn gguf_of_unsupported_type() -> Vec<u8> {
    patched("blk.1.attn_q.weight", 4 + 2 * 8, &[9])
}

/// Adds a string to the metadata, so that the header is longer than the first range. The alignment is kept.
fn with_long_header(mut file: Vec<u8>) -> Vec<u8> {
    let len = FIRST_RANGE as u64;
    file[16] += 1;
    let entry = [&12u64.to_le_bytes()[..], b"general.note", &8u32.to_le_bytes(), &len.to_le_bytes()].concat();
    file.splice(24..24, [entry, vec![b' '; FIRST_RANGE]].concat());
    file
}

impl Hub {
    /// The path that `pull` prints, from the snapshot's commit on.
    fn pull(&self, name: &str) -> String {
        let path = self.run(&["pull", name]).text().trim_end().replace('\\', "/");
        path.split_once("/snapshots/").unwrap().1.to_owned()
    }

    fn listed(&self) -> Value {
        self.run(&["list", "--json"]).json().as_array().unwrap().iter().map(|model| model["name"].clone()).collect()
    }

    fn blobs(&self) -> usize {
        self.repository().join("blobs").read_dir().map_or(0, Iterator::count)
    }
}

const COMPANIONS: [&str; 7] = [
    "mtp-m-Q4_K_M.gguf",
    "eagle3-m-Q4_K_M.gguf",
    "dflash-m-Q8_0.gguf",
    "dspark-m-Q8_0.gguf",
    "m-mtp-Q4_K_M.gguf",
    "mmproj-F16.gguf",
    "imatrix_unsloth.gguf",
];

#[test]
fn companions_are_fetched_only_by_name() {
    let hub = Hub::new(&[]);
    let (model, companion) = (gguf(), with_long_header(gguf()));
    let mut files = Vec::from_iter(COMPANIONS.map(|name| (name, &companion[..])));
    files.extend([("model-UD-Q4_K_XL.gguf", &model[..]), ("model-Q4_K_S.gguf", &companion[..])]);
    let commit = hub.publish("org/tiny", "main", &files);
    hub.run(&["pull", "org/tiny:Q8_0"]).refused(1, "picks no file");

    // A drafter in the cache does not pass for the model either.
    assert_eq!(hub.pull("org/tiny:mtp"), format!("{commit}/mtp-m-Q4_K_M.gguf"));
    hub.run(&["inspect", "--offline", "org/tiny"]).refused(1, "not in the cache");
    assert_eq!(hub.pull("org/tiny"), format!("{commit}/model-UD-Q4_K_XL.gguf"));
    assert_eq!((hub.listed(), hub.blobs()), (json!(["org/tiny:Q4_K_XL"]), 2));
}

#[test]
fn an_mmproj_file_is_fetched_by_pull_or_at_the_first_image() {
    let read = |name| fs::read(images::fixture(name)).unwrap();
    let (model, mmproj) = (read("vision_gguf/model.gguf"), read("vision_gguf/mmproj-F16.gguf"));
    let [lazy, eager] = [Hub::new(&[]), Hub::new(&[])];
    for hub in [&lazy, &eager] {
        hub.publish("org/tiny", "main", &[("m-F16.gguf", &model), ("mmproj-F16.gguf", &mmproj)]);
    }
    let ask = ["run", "-m", "org/tiny", "--max-tokens", "4", "--temperature", "0", "What is it?"];
    let image = images::fixture("images/wide.png");
    lazy.run(&ask).text();
    assert_eq!(lazy.blobs(), 1);
    let reply = lazy.run(&[&ask[..], &["--image", &image]].concat());
    eager.pull("org/tiny");
    assert_eq!(eager.run(&[&ask[..], &["--image", &image, "--offline"]].concat()).text(), reply.text());
}

#[test]
fn a_folder_with_companions_is_its_one_model() {
    let folder = TempDir::new().unwrap();
    for name in COMPANIONS {
        fs::write(folder.path().join(name), "not a model").unwrap();
    }
    fs::write(folder.path().join("model-Q8_0.gguf"), gguf()).unwrap();
    let inspect = || feed(tokenmill(&["inspect", "--json", folder.path().to_str().unwrap()]), "");
    assert_eq!(inspect().json()["format"], "gguf");
    fs::write(folder.path().join("model-F16.gguf"), gguf()).unwrap();
    inspect().refused(1, "several GGUF models");
}

#[test]
fn a_gguf_file_is_refused_from_its_header_with_the_quants_that_would_work() {
    let hub = Hub::new(&[]);
    let (good, bad) = (gguf(), gguf_of_unsupported_type());
    let large = [with_long_header(bad.clone()), vec![1; 8 << 20]].concat();
    let files: [(_, &[u8]); 7] = [
        ("m-Q4_K_M.gguf", &large),
        ("m-Q4_0.gguf", &patched("general.architecture", 4 + 8, b"mamba")),
        ("m-Q5_K_M-00001-of-00002.gguf", &good),
        ("m-Q5_K_M-00002-of-00002.gguf", &bad),
        ("m-Q6_K-00001-of-00002.gguf", &good),
        ("m-Q8_0.gguf", &good),
        ("m-F16.gguf", &good[..1000]),
    ];
    hub.publish("org/tiny", "main", &files);
    for (name, cause) in [
        ("org/tiny", "m-Q4_K_M.gguf: tensor `blk.1.attn_q.weight` has weight type Q8_1"),
        ("org/tiny:Q4_0", "architecture `mamba` is not supported"),
        ("org/tiny:Q5_K_M", "m-Q5_K_M-00002-of-00002.gguf: tensor"),
        ("org/tiny:Q6_K", "lacks its part m-Q6_K-00002-of-00002.gguf"),
        ("org/tiny:F16", "ends inside its header"),
    ] {
        let ran = hub.run(&["pull", name]);
        ran.refused(1, cause);
        ran.refused(1, "; these would work: org/tiny:Q8_0\n");
        assert!(std::mem::take(&mut hub.state.lock().unwrap().sent) <= (4 << 20) + 6 * FIRST_RANGE);
    }
    hub.run(&["run", "x", "-m", "org/tiny"]).refused(1, "Q8_1");
    assert!(!hub.repository().exists());
}

#[test]
fn a_family_is_refused_from_its_config_but_still_lends_its_tokenizer() {
    let hub = Hub::new(&[]);
    let mut contents = FOLDER.map(|name| fs::read(tiny(&format!("llama/{name}"))).unwrap());
    contents[0] = br#"{"model_type": "mamba"}"#.into();
    hub.publish("org/tiny", "main", &Vec::from_iter(FOLDER.into_iter().zip(contents.iter().map(Vec::as_slice))));
    hub.run(&["pull", "org/tiny"]).refused(1, "architecture `mamba` is not supported");
    assert_eq!(hub.state.lock().unwrap().sent, contents[0].len());
    assert_eq!(hub.run(&["tokenize", "!", "-m", "org/tiny"]).json(), json!([0]));
}

#[test]
fn a_draft_head_is_not_refused_for_having_no_family() {
    let hub = Hub::new(&[]);
    let names = ["config.json", "model.safetensors"];
    let [config, weights] = names.map(|name| fs::read(tiny(&format!("gemma4/drafter/{name}"))).unwrap());
    let tokenizer = fs::read(tiny("gemma4/tokenizer.json")).unwrap();
    hub.publish("org/tiny", "main", &[(names[0], &config), (names[1], &weights), ("tokenizer.json", &tokenizer)]);
    hub.pull("org/tiny");
}

#[test]
fn an_unknown_pre_tokenizer_is_refused_from_the_header_unless_another_tokenizer_is_given() {
    let hub = Hub::new(&[]);
    hub.publish("org/tiny", "main", &[("m.gguf", &patched("tokenizer.ggml.pre", 4 + 8, b"other"))]);
    hub.run(&["pull", "org/tiny"]).refused(1, "pre-tokenizer `other-bpe`");
    assert_eq!(hub.blobs(), 0);
    hub.run(&["run", "-m", "org/tiny", "--tokenizer", &tiny("llama"), "-n", "1", "Hi"]).text();
}

#[test]
fn pull_fails_for_what_only_the_loader_can_refuse() {
    let hub = Hub::new(&[]);
    hub.publish("org/tiny", "main", &[("m.gguf", &patched("blk.1.attn_", 0, b"X"))]);
    for args in [&["pull", "org/tiny"][..], &["pull", "org/tiny", "--offline"]] {
        hub.run(args).refused(1, "org/tiny is in the cache, but cannot run");
    }
}

#[test]
fn a_stale_token_is_dropped_for_a_public_model_and_named_for_a_gated_one() {
    let hub = Hub::new(&[]);
    for repository in ["org/tiny", "org/gated"] {
        hub.publish(repository, "main", &[("m.gguf", &gguf())]);
    }
    let file = hub.home.path().join("token");
    let stale = format!("the token in {} is stale", file.display());
    for token in ["expired", "two\nlines"] {
        fs::write(&file, token).unwrap();
        let ran = hub.run(&["pull", "org/tiny"]);
        assert!(ran.text().contains("m.gguf") && ran.stderr.contains(&format!("warning: {stale}")), "{}", ran.stderr);
        hub.run(&["pull", "org/gated"]).refused(1, &format!("{stale}; it is gated"));
    }
    assert_eq!(hub.state.lock().unwrap().credentials, ["Bearer expired"; 2]);
    fs::write(&file, "secret").unwrap();
    hub.pull("org/gated");
}

#[test]
fn each_revision_has_its_own_files_in_the_standard_layout() {
    let hub = Hub::new(&[]);
    let model = gguf();
    let files = [("m-Q8_0.gguf", &model[..]), ("m-F16.gguf", &model[..])];
    let [old, request, main] = ["v1", "refs/pr/7", "main"].map(|revision| hub.publish("org/tiny", revision, &files));
    assert_eq!(hub.pull("org/tiny@refs/pr/7:F16"), format!("{request}/m-F16.gguf"));
    assert_eq!(hub.pull(&format!("org/tiny@{old}")), format!("{old}/m-Q8_0.gguf"));
    hub.run(&["pull", "org/tiny@v9"]).refused(1, "no branch, tag or commit `v9`");

    let refs = hub.repository().join("refs");
    assert_eq!(fs::read_to_string(refs.join("refs/pr/7")).unwrap(), request);
    assert_eq!(refs.read_dir().unwrap().count(), 1);
    let inspect = |name: &str| hub.run(&["inspect", "--offline", name]);
    for absent in ["org/tiny", "org/tiny:F16", "org/tiny@refs/pr/7:Q8_0"] {
        inspect(absent).refused(1, "not in the cache");
    }

    assert_eq!(hub.pull("hf.co/org/tiny:latest"), format!("{main}/m-Q8_0.gguf"));
    let names = ["org/tiny:Q8_0", &format!("org/tiny@{old}:Q8_0"), "org/tiny@refs/pr/7:F16"];
    assert_eq!((hub.listed(), hub.blobs()), (json!(names), 1));
    for name in names.into_iter().chain(["https://huggingface.co/org/tiny/resolve/main/m-Q8_0.gguf?download=true"]) {
        inspect(name).text();
    }
}

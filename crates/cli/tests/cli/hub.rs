//! Downloads, against a mock of the hub on loopback.

mod choices;
mod proxies;
mod published;
mod through_the_server;

use std::{
    collections::VecDeque,
    fs,
    io::{BufRead, BufReader},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::*;

const FOLDER: [&str; 5] =
    ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"];

const BUNDLE: [&str; 8] = [
    "config.json",
    "meta.yaml",
    "other.mlmodelc/model.mil",
    "qwen_monolithic_full.mlmodelc.zip",
    "qwen_monolithic_full.mlmodelc/model.mil",
    "qwen_monolithic_full.mlmodelc/weights/weight.bin",
    "tokenizer.json",
    "tokenizer_config.json",
];

/// Its pooling is not in the usual folder, so only `modules.json` leads there.
const ENCODER: [&str; 7] = [
    "config.json",
    "modules.json",
    "pool/config.json",
    "sentence_bert_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model.safetensors",
];

/// What goes wrong with one request for the weights.
#[derive(Clone, Copy)]
enum Fault {
    DropAfter(usize),
    Status(u16),
    Corrupt,
    IgnoreRange,
    /// It sends the whole file as if that were the range.
    WrongRange,
    /// A 429 with this header.
    Limited(&'static str),
}

#[derive(Default)]
struct State {
    faults: VecDeque<Fault>,
    /// The path and range of each GET.
    gets: Vec<(String, usize)>,
    /// The `Authorization` header of each request that had one.
    credentials: Vec<String>,
    /// The address of the store, if it is another server.
    store: String,
    /// Repositories with files of a test's own. They replace the usual ones.
    commits: Vec<published::Commit>,
    /// The bytes of those files that were sent.
    sent: usize,
}

struct Hub {
    address: String,
    state: Arc<Mutex<State>>,
    home: TempDir,
}

impl Hub {
    fn new(faults: &[Fault]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { faults: faults.iter().copied().collect(), ..State::default() }));
        let hub = Self {
            address: format!("http://{}", listener.local_addr().unwrap()),
            state: state.clone(),
            home: TempDir::new().unwrap(),
        };
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| answer(stream, &mut state.lock().unwrap()))
        });
        hub
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = tokenmill(args);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.address).env("HF_HOME", self.home.path());
        command
    }

    fn run(&self, args: &[&str]) -> Ran {
        feed(self.command(args), "")
    }

    /// Where each request for the weights began.
    fn ranges(&self) -> Vec<usize> {
        self.state
            .lock()
            .unwrap()
            .gets
            .iter()
            .filter(|(path, _)| path.starts_with("/store/"))
            .map(|&(_, from)| from)
            .collect()
    }

    fn repository(&self) -> PathBuf {
        self.home.path().join("hub/models--org--tiny")
    }

    fn weights(&self) -> Option<Vec<u8>> {
        fs::read(self.repository().join("snapshots/c0ffee/model.safetensors")).ok()
    }
}

fn read_head(stream: &TcpStream) -> Vec<String> {
    BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect()
}

fn answer(mut stream: TcpStream, state: &mut State) {
    proxies::accept_tunnel(&mut stream);
    let lines = read_head(&stream);
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
    let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{lines:?}") };
    let range = header("range: bytes=").and_then(|range| range.split_once('-'));
    let mut from = range.map_or(0, |(first, _)| first.parse().unwrap());
    state.gets.extend((method == "GET").then(|| (path.to_owned(), from)));
    state.credentials.extend(header("authorization: ").map(str::to_owned));
    if !state.commits.is_empty() {
        let range = range.map(|(_, last)| (from, last.parse().unwrap_or(usize::MAX)));
        let _ = stream.write_all(&published::answer(state, method, path, range, header("authorization: ")));
        return;
    }

    let name = path.rsplit('/').next().unwrap();
    let file = match path.split_once("/bundle/resolve/c0ffee/") {
        Some((_, file)) => format!("../coreml/monolithic/{file}"),
        None => format!("llama/{}", if name.ends_with(".gguf") { "model.gguf" } else { name }),
    };
    let file = path.split_once("/asr/resolve/c0ffee/").map_or(file, |(_, file)| format!("../coreml/qwen3_asr/{file}"));
    let file = if path.contains("/Qwen3-ASR-0.6B/") { format!("qwen3_asr/{name}") } else { file };
    let encoder_file = path.split_once("/encoder/resolve/c0ffee/").map(|(_, file)| file);
    let file = encoder_file.map_or(file, |file| format!("bert/{}", file.replace("pool/", "1_Pooling/")));
    let mut body = fs::read(tiny(&file)).unwrap_or_default();
    if name == "modules.json" {
        body = String::from_utf8(body).unwrap().replace("1_Pooling", "pool").into();
    }
    if name == "config.json" && path.contains("/bitsandbytes/") {
        body.splice(1..1, *br#""quantization_config": {"quant_method": "bitsandbytes"},"#);
    }
    let digest: String = Sha256::digest(&body).iter().map(|byte| format!("{byte:02x}")).collect();
    let mut status = 200;
    let mut headers = format!("etag: \"{}\"\r\n", &digest[..40]);
    let mut limit = usize::MAX;
    if let Some((before, after)) = path.split_once("/org/renamed/") {
        status = 307;
        headers = format!("location: {before}/org/gated/{after}\r\n");
    } else if path.contains("/circle/") {
        status = 307;
        headers = format!("location: {path}\r\n");
    } else if path.contains("/gated/") && header("authorization: ") != Some("Bearer secret") {
        status = 401;
    } else if path.contains("/terms/resolve/") {
        status = 403;
        headers = "x-error-code: GatedRepo\r\n".into();
    } else if path.contains("/absent/") {
        status = 404;
    } else if path.starts_with("/api/") {
        let files = if path.contains("-GGUF") { &["m-Q8_0.gguf", "m-F16.gguf"][..] } else { &FOLDER };
        let files = if path.contains("/pickled/") { &["config.json", "pytorch_model.bin"] } else { files };
        let files = if path.contains("/checkpoint/") { &["config.json", "model.safetensors"] } else { files };
        let files = if path.contains("/bundle/") { &BUNDLE } else { files };
        let parts = ["encoder", "embedding", "decoder_part1", "decoder_part2", "decoder"];
        let parts = parts.map(|part| ["model.mil", "weights/weight.bin"].map(|file| format!("{part}.mlmodelc/{file}")));
        let speech = Vec::from_iter(parts.iter().flatten().map(String::as_str).chain(["config.json"]));
        let files = if path.contains("/asr/") { &speech } else { files };
        let strays =
            ["../../../../a-F16.gguf", "a/./././././b-F16.gguf", "a//c-F16.gguf", "..\\d-F16.gguf", "\x1b[2J-F16.gguf"];
        let files = if path.contains("/stray/") { &strays } else { files };
        let files = if path.contains("/encoder/") { &ENCODER } else { files };
        let adapted = [&FOLDER[..], &["adapter_config.json"]].concat();
        let files = if path.contains("/adapted/") { &adapted } else { files };
        let siblings: Vec<_> = files.iter().chain(&["README.md"]).map(|file| json!({"rfilename": file})).collect();
        body = json!({"sha": "c0ffee", "siblings": siblings}).to_string().into();
    } else if path.starts_with("/store/") {
        // As on the hub, this looks like a SHA-256, but is not that of the file.
        headers = format!("etag: \"{}\"\r\n", "e".repeat(64));
        match state.faults.pop_front() {
            Some(Fault::DropAfter(len)) => limit = len,
            Some(Fault::Status(code)) => status = code,
            Some(Fault::Corrupt) => body[200_000] ^= 1,
            Some(Fault::IgnoreRange) => from = 0,
            Some(Fault::WrongRange) => (status, headers) = (206, "content-range: bytes 0-9/10\r\n".into()),
            Some(Fault::Limited(header)) => (status, headers) = (429, format!("{header}\r\n")),
            None => {}
        }
        if from > 0 && status == 200 {
            status = 206;
            headers = format!("content-range: bytes {from}-{}/{}\r\n", body.len() - 1, body.len());
            body.drain(..from);
        }
    } else if !name.ends_with(".json")
        && !path.contains("/bundle/")
        && !path.contains("/asr/")
        && encoder_file.is_none()
    {
        headers = format!("location: {}/store/{name}\r\nx-linked-etag: \"{digest}\"\r\n", state.store);
        if !path.contains("/unsized/") {
            headers += &format!("x-linked-size: {}\r\n", body.len());
        }
        status = 302;
        body = Vec::new();
    }
    let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
    body.truncate(if method == "HEAD" { 0 } else { limit });
    let _ = stream.write_all(&[head.as_bytes(), &body].concat());
}

fn sound_weights() -> Option<Vec<u8>> {
    fs::read(tiny("llama/model.safetensors")).ok()
}

#[test]
fn a_hub_name_is_downloaded_once_into_the_standard_layout() {
    let hub = Hub::new(&[]);
    assert_eq!(hub.run(&["tokenize", "!", "-m", "org/tiny"]).json(), json!([0]));
    assert_eq!((hub.ranges(), hub.run(&["list", "--json"]).json()), (vec![], json!([])));
    hub.run(&["run", "x", "-m", "org/tiny", "--offline"]).refused(1, "not in the cache");

    let run = |model: &str| hub.run(&["run", "mill", "--max-tokens", "5", "-m", model]).text().to_owned();
    assert_eq!(run("org/tiny"), run(&tiny("llama")));
    assert_eq!(fs::read_to_string(hub.repository().join("refs/main")).unwrap(), "c0ffee");
    #[cfg(unix)]
    assert!(fs::read_link(hub.repository().join("snapshots/c0ffee/config.json")).unwrap().starts_with("../../blobs"));

    let requests = hub.state.lock().unwrap().gets.len();
    run("org/tiny");
    assert_eq!(hub.state.lock().unwrap().gets.len(), requests);
    assert!(hub.run(&["pull", "org/tiny"]).text().trim_end().ends_with("c0ffee"));
    assert_eq!(hub.ranges(), [0]);
    assert!(hub.run(&["list"]).text().starts_with("org/tiny  llama"));
}

#[test]
fn a_quant_picks_a_gguf_file() {
    let hub = Hub::new(&[]);
    hub.run(&["pull", "org/tiny-GGUF:Q2_K"]).refused(1, "F16, Q8_0");
    assert!(hub.run(&["pull", "org/tiny-GGUF:f16"]).text().trim_end().ends_with("m-F16.gguf"));
    assert_eq!(hub.run(&["list", "--json"]).json()[0]["name"], "org/tiny-GGUF:F16");
    assert_eq!(hub.run(&["inspect", "--json", "--offline", "org/tiny-GGUF:F16"]).json()["format"], "gguf");
}

#[test]
fn a_dropped_connection_resumes() {
    let hub = Hub::new(&[Fault::DropAfter(1000), Fault::Status(429), Fault::DropAfter(500), Fault::IgnoreRange]);
    hub.run(&["pull", "org/tiny"]).text();
    assert_eq!((hub.ranges(), hub.weights()), (vec![0, 1000, 1000, 1500], sound_weights()));
}

#[test]
fn a_failed_download_leaves_nothing_broken_and_the_next_resumes() {
    let hub = Hub::new(&[&[Fault::DropAfter(70_000)][..], &[Fault::Status(503); 4]].concat());
    hub.run(&["run", "x", "-m", "org/tiny"]).refused(1, "HTTP 503");
    assert_eq!((hub.weights(), hub.run(&["list"]).text()), (None, ""));
    hub.run(&["pull", "org/tiny"]).text();
    assert_eq!((hub.ranges().last(), hub.weights()), (Some(&70_000), sound_weights()));
}

#[test]
fn a_range_that_is_refused_or_wrong_starts_the_file_afresh() {
    for fault in [Fault::Status(416), Fault::WrongRange] {
        let hub = Hub::new(&[Fault::DropAfter(1000), fault]);
        hub.run(&["pull", "org/tiny"]).text();
        assert_eq!((hub.ranges(), hub.weights()), (vec![0, 1000, 0], sound_weights()));
    }
}

#[test]
fn a_rate_limit_is_waited_out_or_explained() {
    let headers = ["retry-after: 0", "retry-after: Thu, 01 Jan 2015 00:00:00 GMT", "ratelimit: \"api\";r=0;t=0"];
    let hub = Hub::new(&headers.map(Fault::Limited).repeat(2));
    hub.run(&["pull", "org/tiny"]).text();
    assert_eq!((hub.ranges().len(), hub.weights()), (7, sound_weights()));
    for (header, attempts, advice) in [
        ("retry-after: 0", 7, "set HF_TOKEN"),
        ("retry-after: 3600", 1, "wait 3600 s"),
        ("retry-after: Fri, 01 Jan 2100 00:00:00 GMT", 1, "HTTP 429"),
        ("ratelimit: \"api\";r=0;t=999", 1, "wait 999 s"),
    ] {
        let hub = Hub::new(&[Fault::Limited(header); 9]);
        hub.run(&["pull", "org/tiny"]).refused(1, advice);
        assert_eq!(hub.ranges().len(), attempts, "{header}");
    }
}

#[test]
#[cfg(unix)]
fn a_full_disk_is_explained_and_the_download_resumes() {
    let hub = Hub::new(&[]);
    // A limit on the size of files stands for the disk. It counts blocks of 512 bytes.
    feed(under_ulimit("-f 200", &hub.command(&["pull", "org/tiny"])), "").refused(1, "free some disk space");
    assert_eq!((hub.weights(), hub.run(&["list"]).text()), (None, ""));
    hub.run(&["pull", "org/tiny"]).text();
    assert_eq!((hub.ranges(), hub.weights()), (vec![0, 102_400], sound_weights()));
}

#[test]
fn names_that_could_leave_the_cache_are_never_fetched() {
    let hub = Hub::new(&[]);
    hub.run(&["pull", "org/stray:F16"]).refused(1, "no GGUF files");
    assert_eq!(hub.home.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_corrupt_download_is_discarded() {
    let hub = Hub::new(&[Fault::Corrupt]);
    hub.run(&["pull", "org/tiny"]).refused(1, "checksum");
    assert_eq!((hub.weights(), hub.repository().join("blobs").read_dir().unwrap().count()), (None, FOLDER.len() - 1));
}

#[test]
fn a_damaged_or_partial_cache_is_repaired() {
    let hub = Hub::new(&[]);
    let snapshot = PathBuf::from(hub.run(&["pull", "org/tiny"]).text().trim_end());
    fs::write(snapshot.join("model.safetensors"), vec![0; sound_weights().unwrap().len()]).unwrap();
    hub.run(&["pull", "org/tiny"]).text();
    assert_eq!(hub.weights(), sound_weights());

    fs::remove_file(snapshot.join("generation_config.json")).unwrap();
    hub.run(&["inspect", "org/tiny", "--offline"]).refused(1, "lacks generation_config.json");
    hub.run(&["tokenize", "!", "-m", "org/tiny", "--offline"]).text();
    assert_eq!(hub.run(&["inspect", "--json", "org/tiny"]).json()["stop_tokens"].as_array().unwrap().len(), 2);
}

#[test]
fn an_encoder_that_another_tool_left_incomplete_is_completed_or_refused() {
    let hub = Hub::new(&[]);
    let snapshot = PathBuf::from(hub.run(&["pull", "org/encoder"]).text().trim_end());
    let inspect = |args: &[&str]| hub.run(&[&["inspect", "--json", "--device", "cpu"], args].concat());
    for file in ["modules.json", "pool/config.json", "sentence_bert_config.json"] {
        fs::remove_file(snapshot.join(file)).unwrap();
        for cause in [file, "tokenmill pull org/encoder"] {
            hub.run(&["run", "x", "-m", "org/encoder", "--offline"]).refused(1, cause);
        }
        inspect(&[snapshot.to_str().unwrap()]).refused(1, "tokenmill pull org/encoder");
        hub.run(&["pull", "org/encoder", "--offline"]).refused(1, file);
        assert_eq!(hub.run(&["list", "--json"]).json(), json!([]));

        // This is a hub that fails.
        let mut command = hub.command(&["run", "x", "-m", "org/encoder"]);
        command.env("HF_ENDPOINT", format!("{}/absent", hub.address));
        feed(command, "").refused(1, "tokenmill pull org/encoder");

        assert_eq!(inspect(&["org/encoder"]).json()["context"], 300);
        assert!(snapshot.join(file).exists());
    }
}

#[test]
fn the_cache_tells_which_files_a_model_never_had() {
    let hub = Hub::new(&[]);
    let snapshot = PathBuf::from(hub.run(&["pull", "org/tiny"]).text().trim_end());
    let run = || hub.run(&["run", "x", "--raw", "--max-tokens", "1", "-m", "org/tiny", "--offline"]);
    let marks = hub.repository().join(".no_exist");

    // A cache that another tool filled may have no marks.
    fs::remove_dir_all(&marks).unwrap();
    run().text();
    fs::write(snapshot.join("tokenizer_config.json"), "{}").unwrap();
    run().refused(1, "lacks chat_template.jinja");
    fs::create_dir_all(marks.join("c0ffee")).unwrap();
    fs::write(marks.join("c0ffee/chat_template.jinja"), "").unwrap();
    run().text();

    // huggingface_hub's list of a commit's files settles it either way.
    fs::remove_dir_all(&marks).unwrap();
    fs::create_dir(hub.repository().join("trees")).unwrap();
    let list = |files: Value| {
        let tree = json!({"format_version": 1, "files": files});
        fs::write(hub.repository().join("trees/c0ffee.json"), tree.to_string()).unwrap();
    };
    list(json!({"config.json": {}}));
    run().text();
    list(json!({"config.json": {}, "adapter_config.json": {}}));
    run().refused(1, "lacks adapter_config.json");
}

#[test]
fn an_adapter_is_pulled_and_applied_by_its_hub_name() {
    let hub = Hub::new(&[]);
    let read = |file: &str| fs::read(lora::adapter(file)).unwrap();
    let [config, weights] = ["plain/adapter_config.json", "plain/adapter_model.safetensors"].map(read);
    let files = [("adapter_config.json", &config[..]), ("adapter_model.safetensors", &weights), ("optimizer.pt", b"x")];
    hub.publish("org/peft", "main", &files);
    hub.publish("org/lora-GGUF", "main", &[("lora-F16.gguf", &read("plain.gguf"))]);
    let run = |adapter: &str, more: &[&str]| {
        hub.run(&[&["run", "mill", "--max-tokens", "9", "-m", &tiny("llama"), "--lora", adapter], more].concat())
    };
    let expected = run(&lora::adapter("plain"), &[]).text().to_owned();
    run("org/peft", &["--offline"]).refused(1, "not in the cache");
    hub.run(&["pull", "org/peft"]).text();
    assert_eq!(hub.state.lock().unwrap().sent, config.len() + weights.len());
    assert_eq!(run("org/peft:1", &["--offline"]).text(), expected);
    assert_eq!(run("org/lora-GGUF:F16:1.0", &[]).text(), expected);
    hub.run(&["run", "x", "-m", "org/peft"]).refused(1, "--lora");
}

#[test]
fn an_adapter_in_place_of_a_model_is_refused_before_any_weights_are_fetched() {
    let hub = Hub::new(&[]);
    hub.run(&["run", "x", "-m", "org/adapted"]).refused(1, "LoRA adapter");
    hub.run(&["run", "x", "-m", "org/adapted", "--offline"]).refused(1, "LoRA adapter");
    assert!(hub.ranges().is_empty());
}

#[test]
fn so_is_a_model_that_could_not_be_loaded() {
    let hub = Hub::new(&[]);
    hub.run(&["pull", "org/bitsandbytes"]).refused(1, "\"bitsandbytes\", which is not supported");
    hub.run(&["pull", "org/pickled"]).refused(1, "save_pretrained");
    hub.run(&["run", "x", "-m", "org/checkpoint"]).refused(1, "--tokenizer");
    assert!(hub.ranges().is_empty());
    hub.run(&["run", "x", "-n", "1", "-m", "org/checkpoint", "--tokenizer", "org/tiny"]).text();
    assert_eq!(hub.ranges(), [0]);
}

#[test]
fn the_variables_of_huggingface_hub_keep_requests_and_tokens_back() {
    let hub = Hub::new(&[]);
    let pull = |variables: &[(&str, &str)]| {
        let mut command = hub.command(&["pull", "org/gated"]);
        command.envs(variables.iter().copied());
        feed(command, "")
    };
    fs::write(hub.home.path().join("token"), "secret\n").unwrap();
    for value in ["1", "true", "YES", "On"] {
        pull(&[("TRANSFORMERS_OFFLINE", value)]).refused(1, "TRANSFORMERS_OFFLINE");
    }
    assert!(hub.state.lock().unwrap().gets.is_empty());

    for token in ["", "secret"] {
        let ran = pull(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True"), ("HF_TOKEN", token)]);
        ran.refused(1, "unset HF_HUB_DISABLE_IMPLICIT_TOKEN");
    }
    assert!(hub.state.lock().unwrap().credentials.is_empty());

    pull(&[("HUGGING_FACE_HUB_TOKEN", "other")]).refused(1, "HTTP 401");
    assert_eq!(hub.state.lock().unwrap().credentials, ["Bearer other"]);
    pull(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0"), ("TRANSFORMERS_OFFLINE", "no")]).text();
}

#[test]
fn two_processes_share_one_download() {
    let hub = Hub::new(&[Fault::DropAfter(1000)]);
    let children = [(); 2].map(|()| hub.command(&["pull", "org/tiny"]).spawn().unwrap());
    assert!(children.map(|child| child.wait_with_output().unwrap().status.success()) == [true; 2]);
    assert_eq!((hub.ranges(), hub.weights()), (vec![0, 1000], sound_weights()));
}

#[test]
fn a_wait_for_another_process_is_reported() {
    let hub = Hub::new(&[]);
    let digest: String = Sha256::digest(sound_weights().unwrap()).iter().map(|byte| format!("{byte:02x}")).collect();
    let locks = hub.home.path().join("hub/.locks/models--org--tiny");
    fs::create_dir_all(&locks).unwrap();
    let lock = fs::File::create(locks.join(format!("{digest}.lock"))).unwrap();
    lock.lock().unwrap();
    let mut child = hub.command(&["pull", "org/tiny"]).spawn().unwrap();
    let warning = BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert_eq!(warning, "warning: waiting for another process that is downloading model.safetensors of org/tiny");
    assert!(hub.ranges().is_empty());
    lock.unlock().unwrap();
    assert!(child.wait().unwrap().success() && hub.weights() == sound_weights());

    // A file that is whole needs no lock.
    lock.lock().unwrap();
    assert_eq!(hub.run(&["pull", "org/tiny"]).stderr, "");
}

#[test]
fn a_renamed_repository_is_checked_by_the_hubs_checksum_and_the_store_gets_no_token() {
    let hub = Hub::new(&[]);
    let store = Hub::new(&[Fault::Corrupt, Fault::DropAfter(1000)]);
    hub.state.lock().unwrap().store.clone_from(&store.address);
    fs::write(hub.home.path().join("token"), "secret").unwrap();
    hub.run(&["pull", "org/renamed"]).refused(1, "checksum");
    let snapshot = PathBuf::from(hub.run(&["pull", "org/renamed"]).text().trim_end());
    assert_eq!(
        (store.ranges(), fs::read(snapshot.join("model.safetensors")).ok()),
        (vec![0, 0, 1000], sound_weights())
    );

    // Without the hub's word on the size, the store is asked for that alone.
    hub.run(&["pull", "org/unsized"]).text();
    assert!(store.state.lock().unwrap().credentials.is_empty());
}

#[test]
fn redirects_in_a_circle_end() {
    let hub = Hub::new(&[]);
    hub.run(&["pull", "org/circle"]).refused(1, "redirected over 10 times");
    assert_eq!(hub.state.lock().unwrap().gets.len(), 11);
}

#[test]
#[cfg(unix)]
fn what_cannot_be_read_is_not_called_absent() {
    let hub = Hub::new(&[]);
    // A link to itself fails for any user, where permissions would not stop root.
    fs::create_dir(hub.home.path().join("hub")).unwrap();
    std::os::unix::fs::symlink(hub.repository(), hub.repository()).unwrap();
    for model in ["org/tiny", hub.repository().join("model.gguf").to_str().unwrap()] {
        hub.run(&["run", "x", "--offline", "-m", model]).refused(1, "symbolic links");
    }
}

#[test]
fn gated_and_missing_models_say_what_to_do() {
    let hub = Hub::new(&[]);
    hub.run(&["pull", "org/absent"]).refused(1, "check the name");
    hub.run(&["pull", "org/gated"]).refused(1, "HF_TOKEN");
    hub.run(&["pull", "../x"]).refused(2, "owner/name");
    hub.run(&["pull", "org/terms"]).refused(1, &format!("gated, so accept its terms at {}/org/terms", hub.address));
    assert!(!hub.home.path().join("hub").exists());
    let mut command = hub.command(&["pull", "org/gated"]);
    command.env("HF_TOKEN", "secret");
    feed(command, "").text();
}

#[test]
fn a_bundle_brings_one_form_of_each_part_that_it_names() {
    let hub = Hub::new(&[]);
    let fetched = |file: &str| hub.state.lock().unwrap().gets.iter().any(|(path, _)| path.ends_with(file));
    let args = ["run", "-m", "org/bundle", "--device", "cpu", "--max-tokens", "2", "mill"];
    hub.run(&[&args[..], &["--print-prompt"]].concat()).text();
    assert!(!fetched("weight.bin") && !hub.run(&["list"]).text().contains("org/bundle"));
    hub.run(&args).text();
    assert!(fetched("weight.bin") && !fetched(".zip") && !fetched("other.mlmodelc/model.mil"));
    hub.run(&[&args[..], &["--offline"]].concat()).text();
    assert!(hub.run(&["list"]).text().contains("org/bundle"));
}

#[test]
fn a_speech_bundle_brings_its_four_parts_and_borrows_a_tokenizer() {
    let hub = Hub::new(&[]);
    let fetched = |file: &str| hub.state.lock().unwrap().gets.iter().any(|(path, _)| path.contains(file));
    let audio = tiny("qwen3_asr/audio.wav");
    let args = ["transcribe", "-m", "org/asr", "--device", "cpu", "--max-tokens", "4", &audio];
    let offline = [&args[..], &["--offline"]].concat();
    hub.run(&offline).refused(1, "org/asr");
    assert!(!fetched(""));
    let online = hub.run(&args);
    assert_eq!(online.text(), hub.run(&offline).text());
    assert!(fetched("decoder_part2.mlmodelc/weights") && !fetched("/decoder.mlmodelc") && !fetched("safetensors"));
    assert!(hub.run(&["list"]).text().contains("org/asr"));
}

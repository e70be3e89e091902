//! Memory budgets. They count all that the process holds, so this test has a process to itself.

use std::{fs, path::Path};

use tokenmill::{Draft, ErrorKind, LoadOptions, Model, ModelInfo, Prompt, Settings};

const MIB: u64 = 1 << 20;

/// Writes the tiny Llama with feed-forward parts so wide that its weights take 96 MiB.
fn write_wide_model(folder: &Path) {
    let tiny = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/tiny/llama");
    let mut config: serde_json::Value = serde_json::from_slice(&fs::read(tiny.join("config.json")).unwrap()).unwrap();
    let (narrow, times) = (config["intermediate_size"].as_u64().unwrap() as usize, 1365);
    config["intermediate_size"] = (narrow * times).into();
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(tiny.join(file), folder.join(file)).unwrap();
    }
    let bytes = fs::read(tiny.join("model.safetensors")).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
    let widened =
        Vec::from_iter(tensors.iter().map(|(name, it)| it.data().repeat(if name.contains("mlp") { times } else { 1 })));
    let views = tensors.iter().zip(&widened).map(|((name, tensor), data)| {
        let shape =
            tensor.shape().iter().map(|&len| if len == narrow && name.contains("mlp") { len * times } else { len });
        (name, safetensors::tensor::TensorView::new(tensor.dtype(), shape.collect(), data).unwrap())
    });
    safetensors::serialize_to_file(views, None, &folder.join("model.safetensors")).unwrap();
}

fn peak() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap() << 10
}

#[test]
fn a_budget_is_kept_or_refused_and_changes_no_logit() {
    let folder = tempfile::tempdir().unwrap();
    write_wide_model(folder.path());
    let load = |memory: Option<u64>| {
        let mut options = LoadOptions::default();
        (options.memory, options.parallel, options.draft) = (memory, Some(1), Draft::Ngram);
        Model::load_with(folder.path(), &options)
    };
    let (prompt, mut settings) = (Prompt::Ids(vec![1, 2, 3, 1, 2]), Settings::default());
    (settings.max_tokens, settings.log_probabilities, settings.seed) = (Some(3), Some(2), Some(1));
    let reply = |model: &Model| model.generate(prompt.clone(), &settings)?.finish().map(|reply| reply.logprobs);
    let expected = reply(&load(None).unwrap()).unwrap();

    let refusal = load(Some(MIB)).unwrap_err().to_string();
    let least: u64 =
        refusal.rsplit_once("the smallest that works is ").unwrap().1.trim_end_matches('M').parse().unwrap();
    assert!(load(Some((least - 5) * MIB)).is_err());
    let mut streamed = Vec::new();
    for extra in [0, 60, 5000] {
        // This makes Linux forget the peak.
        let is_measured = fs::write("/proc/self/clear_refs", "5").is_ok();
        let model = load(Some((least + extra) * MIB)).unwrap();
        assert_eq!(reply(&model).unwrap(), expected);
        assert!(!is_measured || peak() <= (least + extra) * MIB, "{} in {least} + {extra} MiB", peak());
        streamed.push(model.info().streamed_bytes / MIB);
    }
    assert!(matches!(streamed[..], [90..100, 30..90, 0]), "{streamed:?}");
    assert!(ModelInfo::read(folder.path(), &LoadOptions::default()).unwrap().least_memory > Some(20 * MIB));

    let (model, file) = (load(Some((least + 5) * MIB)).unwrap(), folder.path().join("model.safetensors"));
    let bytes = fs::read(&file).unwrap();
    fs::File::options().write(true).open(&file).unwrap().set_len(40 * MIB).unwrap();
    let failure = reply(&model).unwrap_err();
    assert!(failure.kind() == ErrorKind::Io && failure.to_string().contains("model.safetensors"), "{failure}");
    fs::write(&file, bytes).unwrap();
    // Nothing shows that the new bytes are the old ones, so only a new load may use them.
    assert!(reply(&model).is_err());
    drop(model);
    assert_eq!(reply(&load(None).unwrap()).unwrap(), expected);
}

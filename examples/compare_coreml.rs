//! Compares Core ML with the portable executor on one ANEMLL bundle. It needs a Mac.

use std::{process::ExitCode, time::Instant};

use tokenmill::{Device, LoadOptions, Model, Prompt, Result, Settings};

const PROMPT: &str = "Explain in a few sentences why the sky is blue.";

/// Rounding to 16 bits at every op stays well above this, and a wrong stride or state falls far below.
const LEAST_COSINE: f32 = 0.99;

fn main() -> Result<ExitCode> {
    let Some(bundle) = std::env::args_os().nth(1) else {
        eprintln!("give the folder or hub name of a bundle");
        return Ok(ExitCode::from(2));
    };
    let (native, mut options) = (Model::load(&bundle)?, LoadOptions::default());
    if native.info().device != "coreml" {
        eprintln!("Core ML did not take this model, so there is nothing to compare; use a bundle, on a Mac");
        return Ok(ExitCode::from(2));
    }
    options.device = Device::Cpu;
    let agrees = agree([native, Model::load_with(&bundle, &options)?])?;
    println!("{}", if agrees { "they agree" } else { "THEY DISAGREE" });
    Ok(if agrees { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn agree(models: [Model; 2]) -> Result<bool> {
    let mut settings = Settings::default();
    (settings.temperature, settings.repeat_penalty, settings.max_tokens) = (Some(0.0), Some(1.0), Some(32));
    let mut replies = Vec::new();
    for model in &models {
        let started = Instant::now();
        let reply = model.generate(PROMPT, &settings)?.finish()?;
        println!("{}, in {:.2?}: {:?}", model.info().device, started.elapsed(), reply.text);
        replies.push(reply);
    }
    let same = replies[0].output_ids.iter().zip(&replies[1].output_ids).take_while(|(a, b)| a == b).count();
    println!("the first {same} of {} tokens are the same", replies[1].output_ids.len());

    let mut agrees = same >= replies[1].output_ids.len().min(4);
    if models[0].info().gives_logits {
        let text = Prompt::Ids([&replies[1].prompt_ids[..], &replies[1].output_ids].concat());
        let (a, b) = (models[0].logits(text.clone())?, models[1].logits(text)?);
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let cosine = dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt();
        println!("the logits after that text have a cosine of {cosine:.5}");
        agrees = cosine >= LEAST_COSINE;
    }
    Ok(agrees)
}

#[test]
fn a_bundle_agrees_with_its_source_and_not_with_another_model() {
    let load = |name| Model::load(format!("tests/fixtures/{name}")).unwrap();
    let verdicts = ["tiny/llama", "tiny/qwen3"].map(|name| agree([load(name), load("coreml/chunked")]).unwrap());
    assert_eq!(verdicts, [true, false]);
}

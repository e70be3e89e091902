//! Checks Core ML's compute units against the portable executor, on a tiny ANEMLL bundle that is part of the program.

use std::{fs, path::Path};

use serde_json::json;
use tokenmill::{Device, Error, LoadOptions, Model, Prompt, Result};

use super::report::{Finding, Status};

/// Rounding to 16 bits at every op stays well above this, and a wrong stride or state falls far below.
const LEAST_COSINE: f32 = 0.99;

/// The lengths of the prompts. They take single steps, a batch, and both.
const PROMPT_LENS: [u32; 3] = [3, 17, 45];

macro_rules! bundle {
    (files: $($file:literal),+; packages: $($package:literal),+) => {
        [
            $(bundle!($file),)+
            $(
                bundle!(concat!($package, ".mlpackage/Manifest.json")),
                bundle!(concat!($package, ".mlpackage/Data/com.apple.CoreML/model.mlmodel")),
                bundle!(concat!($package, ".mlpackage/Data/com.apple.CoreML/weights/weight.bin")),
            )+
        ]
    };
    ($path:expr) => {
        ($path, include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/doctor_bundle/", $path)))
    };
}

/// The path and the bytes of each file of the bundle.
const FILES: &[(&str, &[u8])] = &bundle!(
    files: "config.json", "meta.yaml", "tokenizer.json", "tokenizer_config.json";
    packages: "llama_embeddings", "llama_FFN_PF_chunk_01of02", "llama_FFN_PF_chunk_02of02", "llama_lm_head"
);

#[cfg(target_os = "macos")]
pub fn check_units(report: &mut super::report::Report) -> crate::failure::Outcome {
    use tokenmill::CoreMlUnits;

    let major = sysinfo::System::os_version().and_then(|version| version.split('.').next()?.parse::<u32>().ok());
    if major.is_some_and(|major| major < 15) {
        return report.add(Finding::new("coreml", "none", Status::Skipped, "bundles need the Core ML of macOS 15"));
    }
    // The folder is kept, since what Core ML compiles is cached under its files' paths and times.
    let folder = tokenmill_core::user_folders::cache().map(|cache| cache.join("doctor-bundle"));
    let folder = folder.and_then(|folder| write_bundle(&folder).map(|()| folder));
    for (name, units) in [("ane", CoreMlUnits::NeuralEngine), ("gpu", CoreMlUnits::Gpu), ("cpu", CoreMlUnits::Cpu)] {
        let mut options = LoadOptions::default();
        options.coreml_units = Some(units);
        let finding = folder.clone().and_then(|folder| compare(&Model::load_with(&folder, &options)?, &folder, name));
        report.add(finding.unwrap_or_else(|cause| Finding::failed("coreml", name, &cause)))?;
    }
    Ok(())
}

/// Writes the files that are missing or different.
fn write_bundle(folder: &Path) -> Result<()> {
    for (name, bytes) in FILES {
        let path = folder.join(name);
        if !fs::read(&path).is_ok_and(|found| found == *bytes) {
            let created = path.parent().map_or(Ok(()), fs::create_dir_all);
            created.and_then(|()| fs::write(&path, bytes)).map_err(|cause| Error::io("write", &path, &cause))?;
        }
    }
    Ok(())
}

/// Compares a model's logits with those of the bundle in `folder` on the portable executor.
fn compare(model: &Model, folder: &Path, subject: &str) -> Result<Finding> {
    let mut options = LoadOptions::default();
    options.device = Device::Cpu;
    let portable = Model::load_with(folder, &options)?;
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let mut cosines = Vec::new();
    for len in PROMPT_LENS {
        let prompt = Prompt::Ids((0..len).map(|index| len + 7 * index).collect());
        let (found, expected) = (model.logits(prompt.clone())?, portable.logits(prompt)?);
        cosines.push(dot(&found, &expected) / (dot(&found, &found) * dot(&expected, &expected)).sqrt());
    }
    let status = if cosines.iter().all(|&cosine| cosine >= LEAST_COSINE) { Status::Ok } else { Status::Wrong };
    let text =
        format!("the logits of {} prompts have cosines of {cosines:.4?} with the portable executor's", cosines.len());
    Ok(Finding::new("coreml", subject, status, text).with(json!({"cosines": cosines})))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bundle_agrees_with_its_source_and_not_with_another_model() {
        let folder = tempfile::tempdir().unwrap();
        write_bundle(folder.path()).unwrap();
        let tiny = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/tiny");
        let status = |name| compare(&Model::load(tiny.join(name)).unwrap(), folder.path(), "").unwrap().status;
        assert_eq!(["llama", "qwen3"].map(status), [Status::Ok, Status::Wrong]);
    }
}

//! Reads `meta.yaml` of any version, and works out the names of the parts from it.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tokenmill_core::{Error, Result, ensure, error};
use tokenmill_models::{SamplingDefaults, read_member, stays_inside};

/// The file that makes a folder a bundle.
pub const META: &str = "meta.yaml";

const MAX_BYTES: usize = 1 << 20;

/// Chunks are numbered with two digits.
const MAX_CHUNKS: usize = 99;

/// The extensions that a part may have, from the quickest to load to the slowest.
pub(crate) const EXTENSIONS: [&str; 4] = [".mlmodelc", ".mlpackage", ".mlmodelc.zip", ".mlpackage.zip"];

/// A bundle's `meta.yaml`. Each key is validated when it is read, and unknown keys are ignored.
pub struct Meta {
    path: PathBuf,
    info: Value,
}

/// The files of a bundle, by their names within it.
pub(super) struct PartNames {
    pub embeddings: Option<String>,
    /// For each chunk, the files in which to look for its functions. A monolithic model is the only chunk.
    pub chunks: Vec<Vec<String>>,
    pub head: Option<String>,
}

impl Meta {
    /// Reads the file.
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_member(path)?;
        let shown = path.display();
        ensure!(text.len() <= MAX_BYTES, Model, "{shown} is over the limit of 1 MiB");
        let mut root: Value = serde_saphyr::from_str(&text).map_err(|cause| {
            let cause = cause.without_snippet().to_string();
            error!(Model, "{shown} is not valid YAML ({}); repair it", cause.lines().next().unwrap_or_default())
        })?;
        let info = root.get_mut("model_info").filter(|info| info["parameters"].is_object()).map(Value::take);
        let info = info.ok_or_else(|| {
            error!(Model, "{shown} has no `model_info` with `parameters`; use the one that ANEMLL wrote")
        })?;
        Ok(Self { path: path.to_owned(), info })
    }

    /// The file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The value of a key. Converters write `none` for a value that they leave out, so that counts as absent.
    fn get(&self, key: &str) -> Option<&Value> {
        let is_given = |value: &&Value| {
            !value.is_null() && !value.as_str().is_some_and(|text| text.is_empty() || text.eq_ignore_ascii_case("none"))
        };
        [&self.info["parameters"][key], &self.info[key]].into_iter().find(is_given)
    }

    fn read_as<'a, T>(&'a self, key: &str, expected: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let wrong = |value: &Value| {
            let shown = String::from_iter(value.to_string().chars().take(60));
            error!(Model, "`{key}` is {shown}, not {expected}; repair it").in_file(&self.path)
        };
        self.get(key).map(|value| read(value).ok_or_else(|| wrong(value))).transpose()
    }

    pub(super) fn count(&self, key: &str) -> Result<Option<usize>> {
        self.read_as(key, "a whole number above 0", count)
    }

    pub(super) fn counts(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.read_as(key, "a list of whole numbers above 0", |value| value.as_array()?.iter().map(count).collect())
    }

    pub(super) fn optional_flag(&self, key: &str) -> Result<Option<bool>> {
        self.read_as(key, "true or false", flag)
    }

    pub(super) fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.optional_flag(key)?.unwrap_or(false))
    }

    pub(super) fn text(&self, key: &str) -> Result<Option<&str>> {
        self.read_as(key, "text", Value::as_str)
    }

    /// A path within the bundle.
    fn name(&self, key: &str) -> Result<Option<&str>> {
        let inside = "a path that stays inside the bundle, since none may leave it";
        self.read_as(key, inside, |value| value.as_str().filter(|name| stays_inside(name)))
    }

    pub(super) fn prefix(&self) -> Result<&str> {
        Ok(self.name("model_prefix")?.unwrap_or("llama"))
    }

    /// The folder of the tokenizer within the bundle. It is empty, or ends with a slash.
    pub fn tokenizer_folder(&self) -> Result<String> {
        let parts = self.name("tokenizer_path")?.unwrap_or_default().split('/');
        Ok(parts.filter(|part| !matches!(*part, "" | "." | "tokenizer.json")).flat_map(|part| [part, "/"]).collect())
    }

    pub(super) fn sampling(&self) -> Result<Option<SamplingDefaults>> {
        self.read_as("recommended_sampling", "numbers under `temperature`, `top_p` and `top_k`", |value| {
            let settings = value.as_object()?;
            let number =
                |keys: &[&str]| match keys.iter().filter_map(|&key| settings.get(key)).find(|value| !value.is_null()) {
                    Some(value) => value.as_f64().or_else(|| value.as_str()?.parse().ok()).map(Some),
                    None => Some(None),
                };
            Some(SamplingDefaults {
                do_sample: settings.get("do_sample").and_then(flag),
                temperature: number(&["temperature"])?.map(|value| value as f32),
                top_p: number(&["top_p", "topP"])?.map(|value| value as f32),
                top_k: number(&["top_k", "topK"])?.map(|value| value as usize),
                ..SamplingDefaults::default()
            })
        })
    }

    /// The error for a key that contradicts a part. It gives both values.
    pub(super) fn disagrees(&self, key: &str, declared: impl std::fmt::Debug, part: &Path, fact: &str) -> Error {
        let remedy = "use the meta.yaml that was written with these parts";
        error!(Model, "`{key}` is {declared:?}, but {} {fact}; {remedy}", part.display()).in_file(&self.path)
    }

    /// The name of each part, as a folder or an archive, given which names exist.
    pub fn parts(&self, exists: impl Fn(&str) -> bool) -> Result<Vec<String>> {
        let PartNames { embeddings, chunks, head } = self.names(exists)?;
        Ok(embeddings.into_iter().chain(chunks.into_iter().flatten()).chain(head).collect())
    }

    pub(super) fn names(&self, exists: impl Fn(&str) -> bool) -> Result<PartNames> {
        // Linux can only write packages, yet the names always say `.mlmodelc`.
        let find = |stems: &[String]| {
            stems.iter().flat_map(|stem| EXTENSIONS.map(|end| format!("{stem}{end}"))).find(|name| exists(name))
        };
        let require = |stems: &[String]| {
            find(stems).ok_or_else(|| {
                let lacks = format!("the part {}.mlmodelc (or .mlpackage, or a zip of either) is missing", stems[0]);
                error!(Model, "{lacks}; download or convert the whole bundle").in_file(&self.path)
            })
        };
        let declared_stem = |key: &str| {
            let stem = |name: &str| EXTENSIONS.iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name).to_owned();
            self.name(key).map(|name| name.map(|name| stem(name.trim_start_matches("./").trim_end_matches('/'))))
        };
        let default_stem = |middle: &str, key: &str| {
            // The bit width may be followed by the number of rows per palette, as in `6,4`.
            let text = self.get(key).map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned));
            let bits = text.and_then(|text| text.split(',').next()?.trim().parse::<u8>().ok());
            self.prefix()
                .map(|prefix| format!("{prefix}_{middle}{}", bits.map_or(String::new(), |bits| format!("_lut{bits}"))))
        };
        let stems = |key: &str, middle: &str, bits: &str| {
            Ok::<_, Error>(declared_stem(key)?.unwrap_or(default_stem(middle, bits)?))
        };

        let is_monolithic = self.text("model_type")? == Some("monolithic") || self.get("monolithic_model").is_some();
        let count = if is_monolithic { 1 } else { self.count("num_chunks")?.unwrap_or(1) };
        ensure!(
            count <= MAX_CHUNKS,
            Model,
            "{}: `num_chunks` is {count}, over the limit of {MAX_CHUNKS}",
            self.path.display()
        );
        let numbered = |key: &str, stem: &str, chunk: usize| match chunk_suffix(stem) {
            _ if is_monolithic => Ok(stem.to_owned()),
            Some((_, total, _)) if total != count => {
                Err(self.disagrees("num_chunks", count, Path::new(stem), &format!("in `{key}` is one of {total}")))
            }
            Some((before, _, after)) => Ok(format!("{before}_chunk_{chunk:02}of{count:02}{after}")),
            None => Ok(format!("{stem}_chunk_{chunk:02}of{count:02}")),
        };
        let main = if is_monolithic {
            stems("monolithic_model", "monolithic_full", "lut_bits")?
        } else {
            stems("ffn", "FFN_PF", "lut_ffn")?
        };
        let mut chunks = Vec::new();
        for chunk in 1..=count {
            let first = numbered("ffn", &main, chunk)?;
            let apart = numbered("ffn", &default_stem("FFN", "lut_ffn")?, chunk)?;
            let mut infer_stems = vec![first.clone(), format!("{first}_combined"), format!("{apart}_combined")];
            infer_stems.extend((count == 1).then(|| main.clone()));
            let prefill_stems = match declared_stem("pf")? {
                Some(stem) => vec![numbered("pf", &stem, chunk)?],
                None => vec![format!("{first}_rot"), numbered("pf", &default_stem("PF", "lut_ffn")?, chunk)?],
            };
            let is_split = self.flag("split_rotate")? || self.get("pf").is_some();
            let mut files = vec![require(&infer_stems)?];
            files.extend(if is_split { Some(require(&prefill_stems)?) } else { find(&prefill_stems) });
            files.dedup();
            chunks.push(files);
        }
        if is_monolithic {
            return Ok(PartNames { embeddings: None, chunks, head: None });
        }
        let embeddings = [stems("embeddings", "embeddings", "lut_embeddings")?, default_stem("embeddings", "")?];
        Ok(PartNames {
            embeddings: Some(require(&embeddings)?),
            chunks,
            head: Some(require(&[stems("lm_head", "lm_head", "lut_lmhead")?])?),
        })
    }
}

/// Splits a name around a marker such as `_chunk_01of02`: the text before it, the number of chunks, and the text after
/// it.
fn chunk_suffix(stem: &str) -> Option<(&str, usize, &str)> {
    let (before, numbers) = stem.rsplit_once("_chunk_")?;
    let (total, after) = numbers.split_once("of")?.1.split_at_checked(2)?;
    Some((before, total.parse().ok()?, after))
}

fn count(value: &Value) -> Option<usize> {
    let count = value.as_u64().or_else(|| value.as_str()?.trim().parse().ok());
    count.filter(|count| (1..=i32::MAX as u64).contains(count)).map(|count| count as usize)
}

fn flag(value: &Value) -> Option<bool> {
    value.as_bool().or_else(|| value.as_str()?.to_lowercase().parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs TOKENMILL_FIXTURES"]
    fn every_version_names_its_parts() {
        let folder = crate::tests::external_fixture("coreml/meta");
        let parts = |file: &str| {
            let meta = Meta::read(&folder.join(file)).unwrap();
            let is_sibling =
                |name: &str| name.contains("llama_PF") || (name.contains("_rot") && !file.contains("rotate"));
            meta.parts(|name| !is_sibling(name) && !name.contains("qwen_PF") && !name.contains("qwen25_PF"))
                .unwrap()
                .join(" ")
                .replace(".mlmodelc", "")
        };
        assert_eq!(
            parts("template_0.1.1.yaml"),
            "llama_embeddings llama_FFN_PF_lut4_chunk_01of02 llama_FFN_PF_lut4_chunk_02of02 llama_lm_head_lut6"
        );
        assert_eq!(parts("example_0.3.5_monolithic.yaml"), "qwen25_monolithic_full_lut6");
        let chunks =
            ["01of02", "01of02_rot", "02of02", "02of02_rot"].map(|end| format!("gemma3_FFN_PF_lut6_chunk_{end}"));
        assert_eq!(
            parts("example_0.3.5_gemma3_rotate.yaml"),
            format!("gemma3_embeddings {} gemma3_lm_head_lut6", chunks.join(" "))
        );
        for file in [
            "generated_tiny_llama_0.3.4.yaml",
            "real_qwen3-0.6b_0.3.4.yaml",
            "template_0.3.0.yaml",
            "template_0.3.3.yaml",
        ] {
            let parts = parts(file);
            assert!(
                parts.contains("_embeddings") && parts.contains("_chunk_01of0") && parts.contains("_lm_head"),
                "{parts}"
            );
        }
    }
}

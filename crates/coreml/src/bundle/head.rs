//! Reads the LM head's outputs. The vocabulary is split into slices, and the head gives either each slice's logits or
//! only each slice's argmax.

use tokenmill_core::{Result, ensure, error};

use super::{BundleParts, INFER, ensure_agrees};
use crate::{program::Function, tensor::Tensor};

const MAX_VOCABULARY: usize = 1 << 24;

pub(crate) struct LmHead {
    pub is_argmax: bool,
    /// The number of token ids that both the embeddings and the head have.
    pub vocabulary: usize,
    /// The outputs to read: the slices in order, or the indices and then their values.
    names: Vec<String>,
    widths: Vec<usize>,
}

impl BundleParts<'_> {
    pub(super) fn head(&self) -> Result<LmHead> {
        let meta = self.meta;
        let function_id = self.head.unwrap_or(self.chunks[INFER][0]);
        let outputs = &self.function(function_id).outputs;
        let path = self.path(function_id);
        let count = |name: &str| {
            Some(outputs.iter().find(|port| port.name == name)?.kind.fixed()?.iter().product::<usize>())
                .filter(|&count| count > 0)
        };
        let winners = count("argmax_idx").filter(|&winners| Some(winners) == count("argmax_val"));
        let names: Vec<String> = match winners {
            Some(_) => vec!["argmax_idx".into(), "argmax_val".into()],
            None if count("logits1").is_some() => {
                (1..).map(|slice| format!("logits{slice}")).take_while(|name| count(name).is_some()).collect()
            }
            None => Vec::from_iter(
                ["logits", "output_logits"].into_iter().find(|name| count(name).is_some()).map(str::to_owned),
            ),
        };
        ensure!(
            !names.is_empty(),
            Model,
            "{} gives no logits, so it is a Core ML model of another kind; use a bundle that ANEMLL converted",
            path.display()
        );

        let is_argmax = winners.is_some();
        let slices = winners.unwrap_or(names.len());
        if let Some(declared) = meta.optional_flag("argmax_in_model")? {
            ensure_agrees(declared == is_argmax, || {
                meta.disagrees(
                    "argmax_in_model",
                    declared,
                    path,
                    if is_argmax { "gives no logits" } else { "gives logits" },
                )
            })?;
        }
        for key in ["split_lm_head", "num_logits"] {
            let declared = meta.count(key)?.unwrap_or(slices);
            ensure_agrees(declared == slices, || meta.disagrees(key, declared, path, &format!("has {slices} slices")))?;
        }
        let check_width = |width: usize| -> Result<()> {
            let path = path.display();
            ensure!(width <= MAX_VOCABULARY, Model, "{path} has {width} tokens, over the limit of {MAX_VOCABULARY}");
            Ok(())
        };
        // A slice has at least one token, so the same limit applies. Check it before a list of slices is allocated.
        check_width(slices)?;
        let sizes = meta.counts("lm_head_chunk_sizes")?;
        let size = meta.count("vocab_size")?;
        let rows = table_rows(self.function(self.embeddings.unwrap_or(function_id)));
        // An argmax head hides its slices' widths. The last projections have them, if they add up to the vocabulary.
        let total = sizes.as_ref().map(|sizes| sizes.iter().sum()).or(size).or(rows);
        let inferred = Some(last_projection_widths(self.function(function_id), slices));
        let inferred = inferred.filter(|inferred| inferred.len() == slices && total == Some(inferred.iter().sum()));
        let widths = match (inferred.or(sizes.clone()), total) {
            _ if !is_argmax => names.iter().filter_map(|name| count(name)).collect(),
            (Some(widths), _) => widths,
            // The first slices take what is left over.
            (None, Some(size)) if size >= slices => {
                (0..slices).map(|slice| size / slices + usize::from(slice < size % slices)).collect()
            }
            _ => {
                return Err(error!(
                    Model,
                    "{} does not say how wide the head is; add `vocab_size`",
                    meta.path().display()
                ));
            }
        };
        if let Some(sizes) = &sizes {
            let fact = if widths.len() == slices {
                format!("has slices of {widths:?}")
            } else {
                format!("has {slices} slices")
            };
            ensure_agrees(*sizes == widths && sizes.len() == slices, || {
                meta.disagrees("lm_head_chunk_sizes", sizes, path, &fact)
            })?;
        }
        let width = widths.iter().sum::<usize>();
        if let Some(size) = size {
            let (width, fits) = if is_argmax && size == width {
                (rows.unwrap_or(width), rows.is_none_or(|rows| rows <= width))
            } else {
                (width, size == width)
            };
            ensure_agrees(fits, || meta.disagrees("vocab_size", size, path, &format!("is for {width} tokens")))?;
        }
        check_width(width)?;
        Ok(LmHead { is_argmax, vocabulary: width.min(rows.unwrap_or(width)), names, widths })
    }
}

/// The number of rows in the embedding table, which is the first table that the function indexes with the token ids.
fn table_rows(function: &Function) -> Option<usize> {
    let mut from_tokens = vec!["input_ids"];
    for op in &function.ops {
        if op.kind == "gather" && op.variable("indices").is_some_and(|name| from_tokens.contains(&name)) {
            let table = function.values().find(|port| Some(&*port.name) == op.variable("x"))?;
            return if let [rows, _] = table.kind.shape[..] { rows.filter(|&rows| rows > 0) } else { None };
        }
        let is_derived =
            ["x", "a"].iter().any(|input| op.variable(input).is_some_and(|name| from_tokens.contains(&name)));
        if is_derived && from_tokens.len() < 64 {
            from_tokens.extend(op.outputs.iter().map(|port| port.name.as_str()));
        }
    }
    None
}

/// The output sizes of the function's last `count` projections.
fn last_projection_widths(function: &Function, count: usize) -> Vec<usize> {
    let projections = function.ops.iter().filter(|op| matches!(&*op.kind, "conv" | "linear"));
    let mut widths =
        Vec::from_iter(projections.filter_map(|op| Some(op.outputs.first()?.kind.fixed()?.iter().product())));
    widths.split_off(widths.len().saturating_sub(count))
}

impl LmHead {
    /// Appends a row of logits. With an argmax head, the chosen token gets 1 and all others get 0.
    pub fn read(&self, output: impl Fn(&str) -> Result<Tensor>, logits: &mut Vec<f32>) -> Result<()> {
        let start = logits.len();
        let outputs = self.names.iter().map(|name| output(name)).collect::<Result<Vec<_>>>()?;
        if !self.is_argmax {
            for slice in &outputs {
                logits.extend_from_slice(&slice.values()?);
            }
            logits.resize(start + self.vocabulary, f32::NAN);
            return Ok(());
        }
        let indices = outputs[0].values::<i32>()?;
        let values = outputs[1].values::<f32>()?;
        let starts = self.widths.iter().scan(0, |start, width| Some(std::mem::replace(start, *start + width)));
        let candidates =
            starts.zip(indices.iter()).map(|(start, &index)| start.saturating_add(index as usize)).zip(values.iter());
        let winner = candidates
            .filter(|&(id, _)| id < self.vocabulary)
            .reduce(|best, other| if other.1 > best.1 { other } else { best });
        logits.resize(start + self.vocabulary, 0.0);
        match winner {
            Some((id, value)) if value.is_finite() && !values.iter().any(|value| value.is_nan()) => {
                logits[start + id] = 1.0
            }
            _ => logits[start] = f32::NAN,
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use crate::{Bundle, CoreMlPrefill, CoreMlUnits, Folder, Target};

    /// The vocabulary of a bundle that declares `size` tokens, and whose outputs have `len` values each.
    fn vocabulary(size: usize, outputs: &[&str], len: usize) -> Result<usize, String> {
        let folder = tempfile::tempdir().unwrap();
        let meta = format!("model_info:\n  parameters:\n    monolithic_model: tiny\n    vocab_size: {size}\n");
        fs::write(folder.path().join("meta.yaml"), meta).unwrap();
        let inputs = "tensor<int32, [1, 1]> input_ids, tensor<fp16, [1, 1, 1, 8]> causal_mask";
        let op = |name: &&str| format!("tensor<fp16, [{len}]> {name} = identity(x = input_ids);");
        let ops = String::from_iter(outputs.iter().map(op));
        let outputs = outputs.join(", ");
        let program = format!("program(1.3) {{ func infer<ios18>({inputs}) {{ {ops} }} -> ({outputs}); }}");
        fs::create_dir(folder.path().join("tiny.mlmodelc")).unwrap();
        fs::write(folder.path().join("tiny.mlmodelc/model.mil"), program).unwrap();
        let found = Folder::find(folder.path()).unwrap().unwrap();
        let bundle = Bundle::open(&found, Target::Native(CoreMlUnits::Cpu), CoreMlPrefill::Auto);
        bundle.map(|bundle| bundle.summary().sizes.vocabulary).map_err(|error| error.to_string())
    }

    #[test]
    fn the_vocabulary_is_limited() {
        let limit = 1 << 24;
        let argmax = ["argmax_idx", "argmax_val"];
        assert_eq!(vocabulary(limit, &["logits"], limit), Ok(limit));
        assert_eq!(vocabulary(limit, &argmax, 4), Ok(limit));
        for refused in [
            vocabulary(limit + 1, &["logits"], limit + 1),
            vocabulary(limit + 1, &argmax, 4),
            // A list of these slices would take 16 GiB.
            vocabulary(i32::MAX as usize, &argmax, i32::MAX as usize),
        ] {
            let message = refused.unwrap_err();
            assert!(message.contains("over the limit of 16777216"), "{message}");
        }
    }
}

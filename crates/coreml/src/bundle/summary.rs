//! Describes a bundle. Its `config.json` may be a stub, so sizes come from the graphs.

use std::collections::{BTreeMap, HashSet};

use tokenmill_core::Result;
use tokenmill_models::Sizes;

use super::{BundleParts, INFER, LmHead, PREFILL, PrefillPolicy};
use crate::program::{Argument, Content, Function, Literal, Port, Scalar};

/// The known families. A name comes before any that is a prefix of it.
const FAMILIES: [&str; 7] = ["qwen3_5", "gemma3", "gemma4", "llama", "qwen2", "qwen3", "qwen"];

/// A description of a bundle's model.
pub struct Summary {
    /// The family that it names, or `anemll`.
    pub family: &'static str,
    /// The number of weights in all parts. Tied embeddings count twice, since two parts hold them.
    pub parameters: u64,
    /// The model's dimensions. One that the graphs do not reveal is 0.
    pub sizes: Sizes,
    /// The bytes of each type of weight.
    pub weight_types: BTreeMap<String, u64>,
    /// The size of the states.
    pub state_bytes: u64,
    /// The tokens that its prefill function takes in one call, or 1 if it has none.
    pub batch_size: usize,
    /// The number of parts that its layers are split into.
    pub chunks: usize,
    /// Whether its embeddings are a part of their own, so that others can be fed in their place.
    pub takes_embeds: bool,
    /// Whether the head returns the argmax instead of logits.
    pub is_argmax: bool,
    /// What the user should know, a sentence each.
    pub warnings: Vec<String>,
}

impl Summary {
    pub(crate) fn of<'a>(
        family: &'static str,
        sizes: Sizes,
        functions: &[&Function],
        states: impl Iterator<Item = &'a Port>,
    ) -> Self {
        let mut parameters = 0;
        let mut weight_types = BTreeMap::new();
        let mut seen = HashSet::new();
        for (name, arguments) in functions.iter().flat_map(|function| &function.ops).flat_map(|op| &op.arguments) {
            if let [Argument::Literal(Literal { scalar, shape, content: Content::Bytes(bytes) })] = &arguments[..]
                && !shape.is_empty()
                && seen.insert(bytes.as_ptr())
            {
                let kind = match scalar {
                    _ if name == "indices" => format!("LUT{}", scalar.bits()),
                    Scalar::F16 | Scalar::F32 => format!("F{}", scalar.bits()),
                    _ => scalar.name().to_uppercase(),
                };
                *weight_types.entry(kind).or_default() += bytes.len() as u64;
                parameters += if name == "lut" { 0 } else { shape.iter().product::<usize>() as u64 };
            }
        }
        let bytes =
            |state: &Port| Some((state.kind.fixed()?.iter().product::<usize>() * state.kind.scalar.bits() / 8) as u64);
        Self {
            family,
            parameters,
            sizes,
            weight_types,
            state_bytes: states.filter_map(bytes).sum(),
            batch_size: 1,
            chunks: 1,
            takes_embeds: true,
            is_argmax: false,
            warnings: Vec::new(),
        }
    }
}

impl BundleParts<'_> {
    pub(super) fn summary(&self, head: &LmHead, policy: PrefillPolicy, warnings: Vec<String>) -> Result<Summary> {
        let functions = || {
            self.embeddings
                .iter()
                .chain(&self.chunks[INFER])
                .chain(&self.head)
                .map(|&function_id| self.function(function_id))
        };
        let ops = || functions().flat_map(|function| &function.ops);
        let states =
            BTreeMap::from_iter(functions().flat_map(|function| &function.states).map(|port| (&port.name, port)));
        let caches = || {
            let caches = states.values().filter(|state| state.name.contains("kv_cache"));
            caches.filter_map(|state| <[usize; 4]>::try_from(state.kind.fixed()?).ok())
        };
        let [_, kv_heads, _, head_size] = caches().next().unwrap_or_default();
        // The attention scores have one matrix per query head.
        let scores = ops().filter(|op| op.kind == "matmul").filter_map(|op| op.outputs.first()?.kind.fixed());
        let heads = scores
            .filter_map(|shape| <[usize; 4]>::try_from(shape).ok())
            .map(|shape| shape[1])
            .find(|&heads| heads >= kv_heads);
        let hidden = functions()
            .flat_map(|function| &function.ops)
            .find(|op| op.kind == "gather")
            .and_then(|op| *op.outputs.first()?.kind.shape.last()?);
        let sizes = Sizes {
            layers: self
                .meta
                .count("num_layers")
                .ok()
                .flatten()
                .unwrap_or_else(|| caches().map(|shape| shape[0] / 2).sum()),
            width: self.len_of(self.chunks[INFER][0], "hidden_states", 0).ok().or(hidden).unwrap_or(0),
            heads: heads.unwrap_or(0),
            kv_heads,
            head_size,
            vocabulary: head.vocabulary,
            context: policy.context,
        };
        let named = self.meta.text("architecture").ok().flatten().unwrap_or(self.meta.prefix()?);
        let family = FAMILIES.into_iter().find(|family| named.starts_with(family)).unwrap_or("anemll");
        let summary = Summary::of(family, sizes, &Vec::from_iter(functions()), states.values().copied());
        let prefill = self.chunks[PREFILL].first();
        Ok(Summary {
            batch_size: prefill.map_or(Ok(1), |&function_id| self.len_of(function_id, "causal_mask", 1))?,
            chunks: self.chunks[INFER].len(),
            takes_embeds: self.embeddings.is_some_and(|it| self.function(it).outputs.len() == 1) && sizes.width > 0,
            is_argmax: head.is_argmax,
            warnings,
            ..summary
        })
    }
}

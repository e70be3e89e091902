//! The arithmetic of the ops, for one token.

use crate::{Activation, AttentionOptions, Batch, GatedDeltaNet, KvCacheShape, Mamba2, Moe, RopeConfig};

/// The keys and the values of all KV heads at one position.
pub(super) struct KvEntry<'a> {
    pub keys: &'a [f32],
    pub values: &'a [f32],
    /// How many positions it comes after the query.
    pub offset: isize,
}

pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

/// The standard normal distribution function, as ½ + φ(x) × (x + x³/3 + x⁵/15 + …). It is flat past ±8.
pub(super) fn normal_cdf(x: f64) -> f32 {
    let x = x.clamp(-8.0, 8.0);
    let terms = (1..200).scan(x, |term, n| Some(std::mem::replace(term, *term * x * x / f64::from(2 * n + 1))));
    (0.5 + terms.sum::<f64>() * (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt()) as f32
}

pub(super) fn activate(activation: Activation, x: f32) -> f32 {
    match activation {
        Activation::Identity => x,
        Activation::Relu => x.max(0.0),
        Activation::SwigluOai { alpha, limit } => x.min(limit) / (1.0 + (-alpha * x.min(limit)).exp()),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::GeluTanh => {
            x / 2.0 * (1.0 + (std::f32::consts::FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3))).tanh())
        }
    }
}

pub(super) fn gated(activation: Activation, gate: f32, value: f32) -> f32 {
    match activation {
        Activation::SwigluOai { limit, .. } => activate(activation, gate) * (value.max(-limit).min(limit) + 1.0),
        _ => activate(activation, gate) * value,
    }
}

pub(super) fn rms_norm(values: &[f32], scale: &[f32], epsilon: f32) -> Vec<f32> {
    let root = (dot(values, values) / values.len() as f32 + epsilon).sqrt();
    values.iter().zip(scale).map(|(x, scale)| x / root * scale).collect()
}

/// The indices of the scores, from the highest down. Ties go to the lower index.
fn ranking(scores: &[f32]) -> Vec<usize> {
    let mut ranked: Vec<usize> = (0..scores.len()).collect();
    ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    ranked
}

/// A token's experts from the highest score down, each with its routing weight.
pub(super) fn route(moe: &Moe, logits: &[f32]) -> Vec<(usize, f32)> {
    let (weights, mut ranked, epsilon): (Vec<f32>, _, _) = match &moe.sigmoid_routing {
        None => {
            let ranked = ranking(logits);
            let powers = Vec::from_iter(logits.iter().map(|logit| (logit - logits[ranked[0]]).exp()));
            let total: f32 = powers.iter().sum();
            (powers.iter().map(|power| power / total).collect(), ranked, 0.0)
        }
        Some(routing) => {
            let weights = Vec::from_iter(logits.iter().map(|&logit| activate(Activation::Sigmoid, logit)));
            let scores = Vec::from_iter(weights.iter().zip(&routing.biases).map(|(weight, bias)| weight + bias));
            let group_len = scores.len() / routing.groups;
            let best_two = |group: &[f32]| ranking(group).iter().take(2).map(|&expert| group[expert]).sum::<f32>();
            let groups = ranking(&Vec::from_iter(scores.chunks(group_len).map(best_two)));
            let mut ranked = ranking(&scores);
            ranked.retain(|expert| groups[..routing.top_groups].contains(&(expert / group_len)));
            (weights, ranked, routing.epsilon)
        }
    };
    ranked.truncate(moe.top_k);
    let chosen_total: f32 = ranked.iter().map(|&expert| weights[expert]).sum();
    let divisor = if moe.norm_topk_prob { chosen_total + epsilon } else { 1.0 };
    ranked.into_iter().map(|expert| (expert, weights[expert] / divisor * moe.scales[expert])).collect()
}

/// The indices of the `count` blocks that an indexer picks, given the key of each complete block.
pub(super) fn select_blocks(queries: &[f32], keys: &[&[f32]], count: usize) -> Vec<f32> {
    let score = |key: &&[f32]| queries.chunks(key.len()).map(|query| dot(query, key).max(0.0)).sum::<f32>();
    let mut blocks = ranking(&Vec::from_iter(keys.iter().map(score)));
    blocks.extend(keys.len()..count);
    blocks.truncate(count);
    blocks.sort_unstable();
    blocks.into_iter().map(|block| block as f32).collect()
}

/// Advances Mamba-2's selective scan by one token. `state` holds each head's matrix, column by column.
pub(super) fn selective_scan_step(mamba: &Mamba2, state: &mut [f32], [x, b, c, dt]: [&[f32]; 4]) -> Vec<f32> {
    let Mamba2 { state_size, head_size, rates, dt_biases, skips, time_step_limit: [least, most] } = mamba;
    let heads_per_group = rates.len() / (b.len() / state_size);
    let step = |(index, column): (usize, &mut [f32])| {
        let head = index / head_size;
        let [b, c] = [b, c].map(|groups| &groups[head / heads_per_group * state_size..][..*state_size]);
        let time_step = (f64::from(dt[head] + dt_biases[head]).exp().ln_1p() as f32).max(*least).min(*most);
        for (cell, b) in column.iter_mut().zip(b) {
            *cell = (time_step * rates[head]).exp() * *cell + b * time_step * x[index];
        }
        dot(column, c) + skips[head] * x[index]
    };
    state.chunks_mut(*state_size).enumerate().map(step).collect()
}

/// Advances a gated delta net by one token. `state` holds each head's matrix, column by column.
pub(super) fn delta_rule_step(
    delta_net: &GatedDeltaNet,
    state: &mut [f32],
    [query, key, value, decay, beta]: [&[f32]; 5],
) -> Vec<f32> {
    let GatedDeltaNet { key_size, value_size, key_heads, rates, biases } = delta_net;
    let step = |(index, column): (usize, &mut [f32])| {
        let head = index / value_size;
        let [query, key] = [query, key].map(|heads| &heads[key_heads[head] * key_size..][..*key_size]);
        let kept = (f64::from(rates[head]) * f64::from(decay[head] + biases[head]).exp().ln_1p()).exp() as f32;
        for x in column.iter_mut() {
            *x *= kept;
        }
        let change = activate(Activation::Sigmoid, beta[head]) * (value[index] - dot(column, key));
        for (x, key) in column.iter_mut().zip(key) {
            *x += key * change;
        }
        dot(column, query)
    };
    state.chunks_mut(*key_size).enumerate().map(step).collect()
}

pub(super) fn rotate(head: &[f32], rope_config: &RopeConfig, batch: &Batch, row: usize) -> Vec<f32> {
    let attention_scaling = rope_config.scaling_at(batch.span_of(row).position(row));
    let mut rotated = head.to_vec();
    for (i, angle) in rope_config.angles(batch, row).enumerate() {
        let j = i + rope_config.frequencies.len();
        let (sin, cos) = angle.sin_cos();
        rotated[i] = attention_scaling * (head[i] * cos - head[j] * sin);
        rotated[j] = attention_scaling * (head[j] * cos + head[i] * sin);
    }
    rotated
}

/// Attention for all the query heads of one token. Under GQA, consecutive query heads share a KV head.
pub(super) fn attend(
    queries: &[f32],
    past: &[KvEntry],
    shape: &KvCacheShape,
    scale: f32,
    options: &AttentionOptions,
) -> Vec<f32> {
    let heads = queries.len() / shape.head_size;
    if past.is_empty() {
        return vec![0.0; heads * shape.value_size()];
    }
    let mut result = Vec::new();
    for (head, query) in queries.chunks(shape.head_size).enumerate() {
        let kv_start = head / (heads / shape.heads) * shape.head_size;
        let capped = |score: f32| options.softcap.map_or(score, |cap| cap * (score / cap).tanh());
        let bias = |entry: &KvEntry| options.varlen.as_ref().map_or(0.0, |varlen| varlen.bias(head, entry.offset));
        let score = |entry: &KvEntry| capped(dot(query, &entry.keys[kv_start..]) * scale) + bias(entry);
        let mut scores = Vec::from_iter(past.iter().map(score));
        scores.extend(options.sinks.as_ref().map(|sinks| sinks[head]));
        let largest = scores.iter().copied().fold(f32::MIN, f32::max);
        let weights: Vec<f64> = scores.iter().map(|score| f64::from(score - largest).exp()).collect();
        let total: f64 = weights.iter().sum();
        for i in kv_start..kv_start + shape.value_size() {
            let sum: f64 = past.iter().zip(&weights).map(|(entry, weight)| f64::from(entry.values[i]) * weight).sum();
            result.push((sum / total) as f32);
        }
    }
    result
}

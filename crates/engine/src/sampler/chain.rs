//! A chain of samplers in any order, as in llama.cpp. It has the samplers that the vectorized path lacks: typical-p,
//! top-n-sigma and XTC.

use tokenmill_cpu::logits::keep_largest;

/// One sampler of a chain. Each sees only the tokens that the earlier ones have left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SamplerStage {
    /// Divides the logits. 0 keeps only the likeliest token.
    Temperature(f32),
    /// Keeps this many of the likeliest tokens, which must be at least 1.
    TopK(usize),
    /// Keeps the fewest likeliest tokens that have this much probability.
    TopP(f32),
    /// Keeps the tokens that are at least this times as likely as the likeliest.
    MinP(f32),
    /// Locally typical sampling: keeps the tokens whose surprisal is nearest to the entropy, up to this much probability.
    TypicalP(f32),
    /// Keeps the logits that are within this many standard deviations of the largest.
    TopNSigma(f32),
    /// Exclude top choices: of the tokens that reach a probability of `threshold`, keeps only the least likely.
    Xtc {
        /// How often it applies.
        probability: f32,
        /// The probability from which a token counts as a top choice.
        threshold: f32,
    },
}

/// Logits with their token ids, from the largest down.
type Candidates = Vec<(f32, u32)>;

/// Runs the stages, and draws from what is left. `share` and `xtc_coin` are uniform random numbers from 0 to 1.
pub(super) fn sample(stages: &[SamplerStage], logits: &[f32], share: f64, xtc_coin: f64) -> Option<u32> {
    let count = if let Some(&SamplerStage::TopK(count)) = stages.first() { count } else { usize::MAX };
    let mut candidates = Candidates::new();
    keep_largest(logits, count.min(logits.len()), &mut candidates);
    for &stage in stages {
        apply(stage, &mut candidates, xtc_coin)?;
    }
    let drawn = count_to_pass(softmax(&candidates), share) - 1;
    Some(candidates[drawn].1)
}

/// Leaves at least one candidate. Returns `None` if there was none.
fn apply(stage: SamplerStage, candidates: &mut Candidates, xtc_coin: f64) -> Option<()> {
    let largest = candidates.first()?.0;
    match stage {
        SamplerStage::Temperature(0.0) => candidates.truncate(1),
        SamplerStage::Temperature(temperature) => {
            for (logit, _) in candidates.iter_mut() {
                *logit = (*logit - largest) / temperature;
            }
            candidates.retain(|(logit, _)| logit.is_finite());
        }
        SamplerStage::TopK(count) => candidates.truncate(count),
        SamplerStage::TopP(top_p) => candidates.truncate(count_to_pass(softmax(candidates), top_p.into())),
        SamplerStage::MinP(min_p) => candidates.retain(|(logit, _)| libm::expf(logit - largest) >= min_p),
        SamplerStage::TypicalP(typical_p) => keep_typical(candidates, typical_p),
        SamplerStage::TopNSigma(sigmas) => {
            let floor = f64::from(largest) - f64::from(sigmas) * standard_deviation(candidates);
            candidates.retain(|&(logit, _)| f64::from(logit) >= floor);
        }
        SamplerStage::Xtc { probability, threshold } if xtc_coin < probability.into() => {
            let top_choices = softmax(candidates).partition_point(|&share| share >= threshold.into());
            candidates.drain(..top_choices.saturating_sub(1));
        }
        SamplerStage::Xtc { .. } => {}
    }
    Some(())
}

fn softmax(candidates: &Candidates) -> Vec<f64> {
    let weights = Vec::from_iter(candidates.iter().map(|(logit, _)| f64::from(libm::expf(logit - candidates[0].0))));
    let total: f64 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}

/// How many of the first probabilities it takes for their sum to pass `share`. It counts none that is 0 at the end.
fn count_to_pass(probabilities: impl IntoIterator<Item = f64>, mut share: f64) -> usize {
    let mut count = 1;
    for (index, probability) in probabilities.into_iter().enumerate().filter(|&(_, probability)| probability > 0.0) {
        count = index + 1;
        share -= probability;
        if share < 0.0 {
            break;
        }
    }
    count
}

fn keep_typical(candidates: &mut Candidates, typical_p: f32) {
    let probabilities = softmax(candidates);
    // A token's surprisal is a constant minus its logit, so the entropy is that constant minus the mean logit.
    let mean_logit: f64 =
        candidates.iter().zip(&probabilities).map(|(&(logit, _), share)| f64::from(logit) * share).sum();
    let distance = |index: usize| (f64::from(candidates[index].0) - mean_logit).abs();
    let mut order = Vec::from_iter(0..candidates.len());
    order.sort_by(|&one, &other| distance(one).total_cmp(&distance(other)));
    order.truncate(count_to_pass(order.iter().map(|&index| probabilities[index]), typical_p.into()));
    order.sort_unstable();
    *candidates = order.into_iter().map(|index| candidates[index]).collect();
}

fn standard_deviation(candidates: &Candidates) -> f64 {
    let logits = || candidates.iter().map(|&(logit, _)| f64::from(logit));
    let count = candidates.len() as f64;
    let mean = logits().sum::<f64>() / count;
    (logits().map(|logit| (logit - mean) * (logit - mean)).sum::<f64>() / count).sqrt()
}

#[cfg(test)]
mod tests {
    use super::{SamplerStage::*, *};

    /// The ids that can be drawn, from tokens with the probabilities 0.1, 0.4, 0, 0.3 and 0.2.
    fn drawn(stages: &[SamplerStage], xtc_coin: f64) -> Vec<u32> {
        let logits = [0.1f32, 0.4, 0.0, 0.3, 0.2].map(f32::ln);
        let mut ids =
            Vec::from_iter((0..=100).map(|step| sample(stages, &logits, f64::from(step) / 100.0, xtc_coin).unwrap()));
        ids.dedup();
        ids
    }

    #[test]
    fn each_stage_keeps_the_tokens_of_its_definition() {
        assert_eq!(drawn(&[], 0.0), [1, 3, 4, 0]);
        // The entropy is 1.28, and the surprisals in order of their distance from it are 1.20, 1.61, 0.92 and 2.30.
        assert_eq!(drawn(&[TypicalP(0.2)], 0.0), [3]);
        assert_eq!(drawn(&[TypicalP(0.45)], 0.0), [3, 4]);
        // The logits have a standard deviation of 0.52, and are 0.29, 0.69 and 1.39 below the largest.
        assert_eq!(drawn(&[TopNSigma(1.0)], 0.0), [1, 3]);
        assert_eq!(drawn(&[TopNSigma(2.0)], 0.0), [1, 3, 4]);
        let xtc = Xtc { probability: 0.5, threshold: 0.15 };
        assert_eq!(drawn(&[xtc], 0.4), [4, 0]);
        assert_eq!(drawn(&[xtc], 0.6), [1, 3, 4, 0]);
        assert_eq!(drawn(&[xtc, Temperature(0.0)], 0.4), [4]);
    }

    #[test]
    fn the_order_of_the_stages_counts() {
        assert_eq!(drawn(&[TopP(0.75), Temperature(0.5)], 0.0), [1, 3, 4]);
        assert_eq!(drawn(&[Temperature(0.5), TopP(0.75)], 0.0), [1, 3]);
        assert_eq!(drawn(&[TopK(3), MinP(0.6), Temperature(1e-40)], 0.0), [1]);
    }
}

//! Token recycling (Luo et al., 2024): remembers which tokens the model found likeliest after each n-gram.
//!
//! Every row of logits adds to it, even that of a rejected draft token. So it knows many more continuations than the
//! text itself has.

use std::{collections::HashMap, mem};

/// How many tokens are kept of each distribution.
pub(super) const TOP_K: usize = 8;

/// The n-grams have from one token up to this many.
pub(super) const ORDERS: usize = 3;

/// Logits are sharpened by this temperature, since most replies are sampled so or greedily.
const TEMPERATURE: f32 = 0.7;

/// The most weight that an average keeps when a new row joins it, so that recent rows count more.
const MAX_WEIGHT: f32 = 6.0;

/// The likeliest tokens of a distribution, or of a weighted average of several.
#[derive(Clone, Copy, Default)]
pub(super) struct TopTokens {
    /// Tokens with their probabilities, which are 0 in unused places.
    tokens: [(u32, f32); TOP_K],
    /// The sum of the weights in the average.
    pub weight: f32,
}

impl TopTokens {
    /// From the largest logits of a row with their tokens, the largest first. It gives `None` if that is not finite.
    pub fn of(largest: &[(f32, u32)], weight: f32) -> Option<Self> {
        let (first, _) = largest.first().filter(|(logit, _)| logit.is_finite())?;
        let kept = &largest[..largest.len().min(TOP_K)];
        let odds = |logit: f32| ((logit - first) / TEMPERATURE).exp();
        let total: f32 = kept.iter().map(|&(logit, _)| odds(logit)).sum();
        let mut tokens = [(0, 0.0); TOP_K];
        for (place, &(logit, id)) in tokens.iter_mut().zip(kept) {
            *place = (id, odds(logit) / total);
        }
        Some(Self { tokens, weight })
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, f32)> {
        self.tokens.iter().copied().filter(|&(_, probability)| probability > 0.0)
    }

    /// Adds another distribution to the average.
    pub fn blend(&mut self, other: &Self) {
        self.weight = self.weight.min(MAX_WEIGHT) + other.weight;
        let share = other.weight / self.weight;
        let mut all = Vec::from_iter(self.iter().map(|(token, probability)| (token, (1.0 - share) * probability)));
        for (token, probability) in other.iter() {
            match all.iter_mut().find(|(known, _)| *known == token) {
                Some((_, sum)) => *sum += share * probability,
                None => all.push((token, share * probability)),
            }
        }
        all.sort_unstable_by(|(_, one), (_, other)| other.total_cmp(one));
        all.resize(TOP_K, (0, 0.0));
        self.tokens.copy_from_slice(&all);
    }
}

/// An n-gram, padded at its start with a value that is no token.
type Ngram = [u32; ORDERS];

/// It has two generations. When the newer is full the older is dropped, and with it what has not recurred since.
pub(super) struct RecyclingTable {
    newer: HashMap<Ngram, TopTokens>,
    older: HashMap<Ngram, TopTokens>,
    generation_len: usize,
}

impl RecyclingTable {
    /// The memory of one entry of a map, with its control byte.
    const ENTRY_BYTES: usize = size_of::<(Ngram, TopTokens)>() + 1;

    pub fn new(max_bytes: usize) -> Self {
        // A map has a power of two of buckets, and fills seven eighths of them.
        let buckets = 1 << (max_bytes / 2 / Self::ENTRY_BYTES).max(8).ilog2();
        Self { newer: HashMap::new(), older: HashMap::new(), generation_len: buckets / 8 * 7 }
    }

    pub fn bytes(&self) -> usize {
        (self.newer.capacity() + self.older.capacity()) / 7 * 8 * Self::ENTRY_BYTES
    }

    /// What has followed the last token of `context`, its last two tokens, and so on.
    pub fn successors(&self, context: &[u32]) -> impl Iterator<Item = Option<&TopTokens>> {
        ngrams(context).map(|ngram| self.newer.get(&ngram).or_else(|| self.older.get(&ngram)))
    }

    /// Adds the model's distribution after `context`.
    pub fn add(&mut self, context: &[u32], next: &TopTokens) {
        for ngram in ngrams(context) {
            if self.newer.len() >= self.generation_len {
                mem::swap(&mut self.newer, &mut self.older);
                self.newer.clear();
            }
            self.newer.entry(ngram).or_insert_with(|| self.older.remove(&ngram).unwrap_or_default()).blend(next);
        }
    }
}

fn ngrams(context: &[u32]) -> impl Iterator<Item = Ngram> {
    (1..=ORDERS.min(context.len())).map(|order| {
        let mut ngram = [u32::MAX; ORDERS];
        ngram[ORDERS - order..].copy_from_slice(&context[context.len() - order..]);
        ngram
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_keeps_what_recurs_and_stays_within_its_memory() {
        let mut table = RecyclingTable::new(50_000);
        let top = TopTokens::of(&[(9.0, 1), (0.0, 2)], 1.0).unwrap();
        for token in 1..5000 {
            table.add(&[token], &top);
            table.add(&[0], &top);
            assert!(table.bytes() <= 50_000);
        }
        let likeliest = |token: u32| table.successors(&[token]).next().flatten().map(|top| top.tokens[0].0);
        assert_eq!([0, 1, 4999].map(likeliest), [Some(1), None, Some(1)]);
    }
}

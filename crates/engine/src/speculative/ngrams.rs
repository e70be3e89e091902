//! N-gram drafting (prompt lookup decoding): proposes that a sequence continues as it did after the longest earlier
//! match of its last tokens.
//!
//! A prediction is made and scored for every token, drafted or not, so acceptance rates are learned at no cost.

use std::{collections::HashMap, iter};

use super::acceptance::AcceptanceRate;

/// How many earlier occurrences of the last bigram are compared, the latest first.
const MAX_CANDIDATES: usize = 32;

/// Matches are grouped by length. Each bucket has its shortest length, and the prior of its acceptance rate.
const BUCKETS: [(usize, f64); 7] = [(1, 0.1), (2, 0.25), (3, 0.4), (4, 0.55), (6, 0.7), (10, 0.85), (20, 0.93)];

/// Matches are compared no further back than this.
const MAX_MATCH_LEN: usize = 48;

/// An earlier run of tokens that equals the end of the sequence.
#[derive(Clone, Copy)]
struct Match {
    /// The position that follows it.
    next: usize,
    len: usize,
}

/// An index of one sequence's unigrams and bigrams. An occurrence is stored as the position that follows it.
#[derive(Default)]
pub(super) struct NgramIndex {
    latest_unigrams: HashMap<u32, u32>,
    latest_bigrams: HashMap<[u32; 2], u32>,
    /// For each indexed token, the previous occurrence of the bigram that it ends, or 0 if there is none.
    previous_bigram: Vec<u32>,
    best: Option<Match>,
    acceptance: [AcceptanceRate; BUCKETS.len()],
}

fn bucket(match_len: usize) -> usize {
    BUCKETS.partition_point(|&(shortest, _)| shortest <= match_len) - 1
}

impl NgramIndex {
    /// Up to `max_len` tokens, each with its acceptance probability if those before it are accepted. `tokens` may only
    /// grow between calls.
    pub fn propose(&mut self, tokens: &[u32], max_len: usize) -> Vec<(u32, f64)> {
        let is_prompt = self.previous_bigram.is_empty();
        for len in self.previous_bigram.len() + 1..=tokens.len() {
            // A prompt is only indexed, and searched once at its end.
            self.push_last(&tokens[..len], !is_prompt || len == tokens.len());
        }
        let Some(Match { next, len }) = self.best else { return Vec::new() };
        let probabilities = (len..len + max_len).map(bucket).map(|bucket| {
            let (_, prior) = BUCKETS[bucket];
            self.acceptance[bucket].estimate(prior)
        });
        // A continuation that runs into the end of the sequence is a loop, so it is repeated.
        tokens[next..].iter().copied().cycle().zip(probabilities).collect()
    }

    /// Indexes the last of `tokens`. With `search`, it also scores the previous prediction and finds the next match.
    fn push_last(&mut self, tokens: &[u32], search: bool) {
        let end = tokens.len() as u32;
        let last = tokens[tokens.len() - 1];
        let unigram = self.latest_unigrams.insert(last, end);
        let bigram = tokens.last_chunk().and_then(|&bigram| self.latest_bigrams.insert(bigram, end));
        self.previous_bigram.push(bigram.unwrap_or(0));
        if !search {
            return;
        }
        if let Some(best) = self.best {
            self.acceptance[bucket(best.len)].record(tokens[best.next] == last);
        }

        let bigrams = iter::successors(bigram, |&next| {
            let previous = self.previous_bigram[next as usize - 1];
            (previous > 0).then_some(previous)
        });
        let occurrences = bigrams.take(MAX_CANDIDATES).chain(unigram).map(|next| next as usize);
        // Of equally long matches the first wins: the one that is being followed, and then the latest.
        let candidates = self.best.map(|best| best.next + 1).into_iter().chain(occurrences);
        let matches = candidates.map(|next| {
            let backwards = tokens[..next].iter().rev().zip(tokens.iter().rev()).take(MAX_MATCH_LEN);
            Match { next, len: backwards.take_while(|(a, b)| a == b).count() }
        });
        self.best = matches.filter(|found| found.len > 0).min_by_key(|found| MAX_MATCH_LEN - found.len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn propose(tokens: &[u32], max_len: usize) -> Vec<u32> {
        NgramIndex::default().propose(tokens, max_len).into_iter().map(|(token, _)| token).collect()
    }

    #[test]
    fn the_longest_match_is_followed_and_a_loop_repeats() {
        assert_eq!(propose(&[1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3], 3), [4, 5, 9]);
        assert_eq!(propose(&[2, 3, 4, 2, 3, 5, 9, 2, 3], 1), [5]);
        assert_eq!(propose(&[9, 1, 2, 1], 5), [2, 1, 2, 1, 2]);
        assert_eq!(propose(&[1, 2, 3], 5), [0; 0]);
    }

    #[test]
    fn acceptance_estimates_follow_earlier_proposals() {
        let last_probability = |tokens: &[u32]| {
            let mut ngrams = NgramIndex::default();
            (1..=tokens.len()).filter_map(|len| ngrams.propose(&tokens[..len], 1).pop()).last().unwrap().1
        };
        let copied = (0..100).chain(0..100);
        let varied = (0..100).flat_map(|n| [1000, 1001, n]).chain([1000, 1001]);
        assert!(last_probability(&Vec::from_iter(copied)) > 0.99);
        assert!(last_probability(&Vec::from_iter(varied)) < 0.05);
    }
}

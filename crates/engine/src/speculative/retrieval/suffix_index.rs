//! Finds where a text has the end of a context, and what came next there.
//!
//! Over a request's own tokens, that is prompt lookup decoding. Over earlier replies, it is SuffixDecoding (Oliaro et
//! al., 2024). The index is a hash chain for each of a few n-gram lengths, as in LZ77 compressors.

use std::iter;

/// The lengths of the n-grams that are indexed.
const ORDERS: [usize; 4] = [1, 2, 4, 8];

/// How many occurrences of each n-gram are compared, the latest first.
const MAX_OCCURRENCES: usize = 12;

/// Matches are compared no further back than this.
pub(super) const MAX_MATCH_LEN: usize = 32;

/// A value that is no token, and so ends every match. It stands between the texts of an index.
pub(super) const SEPARATOR: u32 = u32::MAX;

/// An earlier run of tokens that equals the end of a context.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Match {
    /// The token that followed it.
    pub next: u32,
    /// The position of that token.
    pub position: usize,
    pub len: usize,
}

/// For each order, the position after an occurrence of an n-gram, or 0 for none.
type Links = [u32; ORDERS.len()];

#[derive(Default)]
pub(super) struct SuffixIndex {
    tokens: Vec<u32>,
    /// The latest occurrences, by hash. Its length is a power of two.
    latest: Vec<Links>,
    /// For each position, the previous occurrences with the same hashes as the n-grams before it.
    previous: Vec<Links>,
}

impl SuffixIndex {
    /// The most memory that a token takes.
    pub const TOKEN_BYTES: usize = size_of::<u32>() + 2 * size_of::<Links>();

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn bytes(&self) -> usize {
        self.latest.len() * Self::TOKEN_BYTES
    }

    pub fn extend(&mut self, tokens: &[u32]) {
        let len = self.tokens.len() + tokens.len();
        if len > self.latest.len() {
            self.latest = vec![Links::default(); len.next_power_of_two()];
            self.previous = Vec::with_capacity(self.latest.len());
            self.tokens.reserve_exact(self.latest.len() - self.tokens.len());
        }
        self.tokens.extend_from_slice(tokens);
        for position in self.previous.len()..len {
            let mut links = Links::default();
            for (order, link) in links.iter_mut().enumerate() {
                if let Some(bucket) = self.bucket(&self.tokens[..position], order) {
                    *link = std::mem::replace(&mut self.latest[bucket][order], position as u32);
                }
            }
            self.previous.push(links);
        }
    }

    /// Recent matches of the end of `context`, roughly from the longest down.
    pub fn matches(&self, context: &[u32]) -> impl Iterator<Item = Match> {
        (0..ORDERS.len()).rev().flat_map(move |order| {
            let latest = self.bucket(context, order).map(|bucket| self.latest[bucket][order]);
            let chain = iter::successors(latest, move |&position| Some(self.previous[position as usize][order]));
            let positions = chain.take_while(|&position| position > 0).take(MAX_OCCURRENCES);
            // Longer matches belong to the next order, and shorter ones are collisions.
            let lens = ORDERS[order]..ORDERS.get(order + 1).copied().unwrap_or(usize::MAX);
            let matches = positions.map(|position| self.match_at(position as usize, context));
            matches.filter(move |found| lens.contains(&found.len) && found.next != SEPARATOR)
        })
    }

    fn match_at(&self, position: usize, context: &[u32]) -> Match {
        let backwards = self.tokens[..position].iter().rev().zip(context.iter().rev()).take(MAX_MATCH_LEN);
        Match { next: self.tokens[position], position, len: backwards.take_while(|(one, other)| one == other).count() }
    }

    /// The hash of the n-gram that ends `context`, unless the context is too short or the index is empty.
    fn bucket(&self, context: &[u32], order: usize) -> Option<usize> {
        let ngram = &context[context.len().checked_sub(ORDERS[order])?..];
        (xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(ngram)) as usize).checked_rem(self.latest.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_the_longest_match_that_a_plain_search_finds_however_it_grew() {
        let text = Vec::from_iter((0..600u32).map(|at| at.pow(2) % 251 % 23));
        let mut index = SuffixIndex::default();
        for end in (3..text.len()).step_by(3) {
            index.extend(&text[end - 3..end]);
            let common = |at: usize| {
                iter::zip(text[..at].iter().rev(), text[..end].iter().rev()).take_while(|(a, b)| a == b).count()
            };
            let longest = (1..end).map(common).max().unwrap().min(MAX_MATCH_LEN);
            let found = Vec::from_iter(index.matches(&text[..end]));
            assert_eq!(found.iter().map(|found| found.len).max().unwrap_or(0), longest);
            assert!(
                found.iter().all(|it| it.next == text[it.position] && it.len == common(it.position).min(MAX_MATCH_LEN))
            );
        }
    }

    #[test]
    fn no_match_goes_from_one_text_into_the_next() {
        let mut index = SuffixIndex::default();
        index.extend(&[1, 2, SEPARATOR, 3, 4, SEPARATOR]);
        assert_eq!(index.matches(&[1, 2]).count(), 0);
        assert_eq!(Vec::from_iter(index.matches(&[1, 2, 3])), [Match { next: 4, position: 4, len: 1 }]);
    }
}

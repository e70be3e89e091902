//! What drafting keeps from one request to the next, in bounded memory.
//!
//! Requests share a history only if they have the same cache salt. One that must leave nothing in the prefix cache has a
//! history of its own, which ends with it.

use super::{
    recycling::RecyclingTable,
    suffix_index::{SEPARATOR, SuffixIndex},
};
use crate::{job::Job, sequence::Sequence};

/// What each history is charged beside its tables, which bounds their number.
const OVERHEAD_BYTES: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Salt(Option<[u8; 32]>),
    Request(u64),
}

impl Owner {
    fn of(sequence: &Sequence<Job>) -> Self {
        if sequence.cacheable { Self::Salt(sequence.kv.scope.salt) } else { Self::Request(sequence.job.id) }
    }
}

pub(super) struct History {
    owner: Owner,
    /// The latest replies. It has no prompts.
    pub replies: SuffixIndex,
    pub recycled: RecyclingTable,
}

impl History {
    fn bytes(&self) -> usize {
        OVERHEAD_BYTES + self.replies.bytes() + self.recycled.bytes()
    }
}

pub(super) struct Histories {
    /// The least recently used comes first.
    all: Vec<History>,
    max_bytes: usize,
}

impl Histories {
    pub fn new(max_bytes: usize) -> Self {
        Self { all: Vec::new(), max_bytes }
    }

    pub fn clear(&mut self) {
        self.all.clear();
    }

    pub fn get(&self, sequence: &Sequence<Job>) -> Option<&History> {
        let owner = Owner::of(sequence);
        self.all.iter().rfind(|history| history.owner == owner)
    }

    /// Changes a sequence's history. Then it drops the least recently used ones, if they take too much memory.
    pub fn update(&mut self, sequence: &Sequence<Job>, change: impl FnOnce(&mut History)) {
        let owner = Owner::of(sequence);
        let (mut history, bytes_before) = match self.all.iter().rposition(|history| history.owner == owner) {
            Some(index) => {
                let bytes = self.all[index].bytes();
                (self.all.remove(index), bytes)
            }
            None => {
                let recycled = RecyclingTable::new(self.max_bytes / 4 * 3);
                (History { owner, replies: SuffixIndex::default(), recycled }, 0)
            }
        };
        change(&mut history);
        if history.bytes() > bytes_before {
            let mut bytes = history.bytes() + self.all.iter().map(History::bytes).sum::<usize>();
            self.all.retain(|oldest| {
                let fits = bytes <= self.max_bytes;
                bytes -= if fits { 0 } else { oldest.bytes() };
                fits
            });
        }
        self.all.push(history);
    }

    /// Keeps the reply of a sequence that has ended, if that is allowed.
    pub fn finish(&mut self, sequence: &Sequence<Job>) {
        self.all.retain(|history| history.owner != Owner::Request(sequence.job.id));
        if !sequence.cacheable || sequence.job.generated() == 0 {
            return;
        }
        // An index has room for a power of two of tokens.
        let max_tokens = 1 << (self.max_bytes / 4 / SuffixIndex::TOKEN_BYTES).max(4).ilog2();
        let reply = &sequence.tokens[sequence.tokens.len() - sequence.job.generated().min(max_tokens / 2 - 1)..];
        self.update(sequence, |History { replies, .. }| {
            if replies.tokens().len() + reply.len() >= max_tokens {
                let full = std::mem::take(replies);
                replies.extend(&full.tokens()[full.tokens().len() - max_tokens / 2..]);
            }
            replies.extend(reply);
            replies.extend(&[SEPARATOR]);
        });
    }
}

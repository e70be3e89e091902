//! Drafts with the target model's own head for multi-token prediction (MTP).

use std::{collections::BTreeMap, ops::Range, time::Instant};

use tokenmill_core::{Batch, Result, Runner};
use tokenmill_cpu::logits::Scratch;

use super::{chains::PendingChain, costs::CostModel};

/// What is needed to run a runner's [head](tokenmill_core::DraftHead).
pub struct DraftHead {
    advances_position: bool,
    /// The token that each of its logits is for.
    vocabulary: Vec<u32>,
    /// For each request, by its id, the hidden state that gave its latest token.
    hidden: BTreeMap<u64, Vec<f32>>,
    batch: Batch,
    scratch: Scratch,
}

impl DraftHead {
    /// With `advances_position`, each draft token is computed at the next position, rather than all at the same.
    /// The head has logits for the ranges of `ids`.
    pub fn new(advances_position: bool, ids: &[Range<usize>]) -> Self {
        Self {
            advances_position,
            vocabulary: ids.iter().cloned().flatten().map(|id| id as u32).collect(),
            hidden: BTreeMap::new(),
            batch: Batch::default(),
            scratch: Scratch::default(),
        }
    }

    pub(super) fn remove(&mut self, request_id: u64) {
        self.hidden.remove(&request_id);
    }

    pub(super) fn has_hidden(&self, request_id: u64) -> bool {
        self.hidden.contains_key(&request_id)
    }

    pub(super) fn set_hidden(&mut self, request_id: u64, hidden: &[f32]) {
        hidden.clone_into(self.hidden.entry(request_id).or_default());
    }

    /// Drafts each chain up to its length, one token for all of them at a time.
    pub(super) fn propose(
        &mut self,
        chains: &mut [PendingChain],
        runner: &mut dyn Runner,
        costs: &mut CostModel,
    ) -> Result<()> {
        let width = runner.limits().input_embed_width;
        loop {
            let started = Instant::now();
            let unfinished = Vec::from_iter(chains.iter_mut().filter(|chain| chain.is_unfinished()));
            if unfinished.is_empty() {
                return Ok(());
            }
            self.batch.clear();
            for PendingChain { target, tokens, .. } in &unfinished {
                let computed = target.kv.computed;
                let position = if self.advances_position { computed + tokens.len() } else { computed };
                let token = tokens.last().unwrap_or(&target.tokens[computed]);
                target.add_to_batch(&mut self.batch, position, &[*token], 1);
                self.batch.add_input_embeds(self.hidden.entry(target.job.id).or_default(), width, None);
            }
            let [logits, hidden] = runner.draft(&self.batch)?;
            let outputs = logits.chunks(self.vocabulary.len()).zip(hidden.chunks(width));
            for (chain, (logits, hidden)) in unfinished.into_iter().zip(outputs) {
                chain.push_from(logits, |index| self.vocabulary[index as usize], &mut self.scratch);
                self.set_hidden(chain.target.job.id, hidden);
            }
            costs.observe_draft_pass(started.elapsed());
        }
    }
}

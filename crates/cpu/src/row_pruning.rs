//! Finds the ops that need to run only for the tokens whose logits are computed.
//!
//! In prefill, that is usually one token in hundreds. The others matter only through the keys, values and recurrent
//! state that they leave behind. So the last layer's attention can skip them, and so can whole layers that share an
//! earlier layer's KV cache, as in Gemma 4. No result changes, since a row's arithmetic never depends on the other rows.

use std::collections::HashSet;

use tokenmill_core::{Op, Plan, Rows, Value};

/// For each op, whether it has a row for every token of which only the output rows are ever read. `results` are read
/// whole.
pub(crate) fn prunable_ops(plan: &Plan, ops: &[&(&str, Op)], results: &[Value]) -> Vec<bool> {
    let mut read_whole: HashSet<Value> = results.iter().copied().collect();
    let mut read_at_output_rows = HashSet::new();
    let mut prunable = vec![false; ops.len()];
    for (index, (_, op)) in ops.iter().enumerate().rev() {
        let outputs = op.outputs();
        prunable[index] = can_skip_rows(op)
            && outputs.iter().any(|output| read_at_output_rows.contains(output))
            && outputs.iter().all(|output| plan.shape(*output).rows == Rows::All && !read_whole.contains(output));
        if prunable[index] || matches!(op, Op::SelectRows { .. }) {
            read_at_output_rows.extend(op.inputs());
        } else {
            read_whole.extend(op.inputs());
        }
        // The KV cache needs every token, whichever queries attend to it.
        if let Some((_, Some(key_and_value))) = op.cache() {
            read_whole.extend(key_and_value);
        }
    }
    prunable
}

/// Whether the op can compute the output rows from those rows of its inputs.
fn can_skip_rows(op: &Op) -> bool {
    match op {
        Op::RmsNorm { .. }
        | Op::GroupedRmsNorm { .. }
        | Op::LayerNorm { .. }
        | Op::Gelu { .. }
        | Op::GeluTanh { .. }
        | Op::Clamp { .. }
        | Op::Scale { .. }
        | Op::SoftCap { .. }
        | Op::Gate { .. }
        | Op::Linear { .. }
        | Op::GatedLinear { .. }
        | Op::HeadLinear { .. }
        | Op::Moe { .. }
        | Op::Rope { .. }
        | Op::Concat { .. }
        | Op::ConcatHeads { .. }
        | Op::MixStreams { .. }
        | Op::AddToStreams { .. }
        | Op::SelectColumns { .. } => true,
        Op::Attention { options, .. } => options.varlen.is_none(),
        // These come first in a model, where every row is needed anyway.
        Op::Embed { .. } | Op::InputEmbeds { .. } | Op::Im2Col { .. } | Op::AddPositions { .. } => false,
        Op::MergeEmbeds { .. } | Op::AddTokenType { .. } => false,
        // These leave state behind.
        Op::KvWrite { .. } | Op::TokenShift { .. } | Op::CausalConv1d { .. } | Op::GatedDeltaNet { .. } => false,
        Op::Mamba2 { .. } | Op::Indexer { .. } => false,
        Op::SelectRows { .. } => false,
    }
}

//! The [`Runner`] of the Qwen3-ASR bundle, whose decoder takes a fixed number of token slots in every call.
//!
//! The real tokens take the last slots. The padding slots have zero embeddings, attend to nothing, and write to scratch
//! positions at the end of the KV cache, which no real token attends to.

use std::{path::PathBuf, time::Instant};

use tokenmill_core::{AudioShape, Batch, Limits, OpTime, PAGE_SIZE, Result, Runner, StateEdit, ensure, error};

use super::{FRAMES, SpeechBundle};
use crate::{
    Executor, Target,
    program::Port,
    tensor::{Tensor, zeros},
};

/// The value of a masked position. It is finite, because a row that is all minus infinity would give NaN.
const MASKED: f32 = -1e4;

/// The profile name of each part.
const NAMES: [&str; 4] = ["encoder", "embedding", "decoder part 1", "decoder part 2"];
const ENCODER: usize = 0;
const EMBEDDING: usize = 1;
const FIRST_DECODER: usize = 2;

/// A loaded part. Its index is also that of its function and of its state set.
struct LoadedPart {
    inputs: Vec<Port>,
    outputs: Vec<String>,
    path: PathBuf,
    time: OpTime,
}

pub(super) struct SpeechRunner {
    executor: Box<dyn Executor>,
    calls: Vec<LoadedPart>,
    slots: usize,
    positions: usize,
    shape: AudioShape,
    /// Whether the executor can skip the padding slots and still give the same result.
    skips_unused: bool,
    limits: Limits,
    logits: Vec<f32>,
}

impl SpeechRunner {
    pub fn new(bundle: SpeechBundle, context: usize) -> Result<Self> {
        let SpeechBundle { parts, slots, positions, shape, target, encoder_units, summary } = bundle;
        let mut executor = target.executor()?;
        let mut calls = Vec::new();
        for (part, name) in parts.into_iter().zip(NAMES) {
            let function = &part.functions[0];
            if let Target::Native(units) = target {
                let is_encoder = calls.is_empty();
                executor.set_units(encoder_units.filter(|_| is_encoder).unwrap_or(units));
            }
            executor.load(&part, &[function]).map_err(|error| error.in_file(&part.path))?;
            let outputs = function.outputs.iter().map(|port| port.name.clone()).collect();
            calls.push(LoadedPart {
                inputs: function.inputs.clone(),
                outputs,
                path: part.path.clone(),
                time: OpTime::new(name),
            });
        }
        let limits = Limits {
            rows: slots,
            output_rows: 1,
            input_embed_rows: slots,
            input_embed_width: shape.width,
            sequences: 1,
            context,
            pages: context.div_ceil(PAGE_SIZE) + 1,
            vocabulary: summary.sizes.vocabulary,
            unpaged: Some(0),
            ..Limits::default()
        };
        let mut runner =
            Self { executor, calls, slots, positions, shape, skips_unused: false, limits, logits: Vec::new() };
        let whole = runner.warm_up()?;
        runner.skips_unused = slots > 1 && runner.executor.can_narrow();
        runner.skips_unused = runner.skips_unused && runner.warm_up().is_ok_and(|narrow| narrow == whole);
        for call in &mut runner.calls {
            call.time = OpTime::new(call.time.name);
        }
        Ok(runner)
    }

    /// Feeds a few tokens and then one, and returns the logits after each.
    fn warm_up(&mut self) -> Result<Vec<Vec<f32>>> {
        self.renew();
        let first = (self.slots - 1).clamp(1, 3).min(self.positions - self.slots);
        let mut feed = |start: usize, len: usize| {
            let rows = (start..start + len)
                .map(|at| self.embed((at * 7 % self.limits.vocabulary) as u32))
                .collect::<Result<Vec<_>>>()?;
            self.decode(start, rows.concat())
        };
        Ok(vec![feed(0, first)?, feed(first, 1)?])
    }

    fn renew(&mut self) {
        for index in FIRST_DECODER..self.calls.len() {
            self.executor.renew(index, index);
        }
    }

    /// Calls a part, and returns its outputs with their names.
    fn call(
        &mut self,
        index: usize,
        is_narrowed: bool,
        input: impl Fn(&str) -> Tensor,
    ) -> Result<Vec<(String, Tensor)>> {
        let call = &mut self.calls[index];
        let started = Instant::now();
        let inputs = call.inputs.iter().map(|port| input(&port.name)).collect();
        self.executor.narrow(is_narrowed);
        let outputs = self.executor.predict(index, index, inputs).map_err(|error| error.in_file(&call.path))?;
        call.time.calls += 1;
        call.time.time += started.elapsed();
        Ok(call.outputs.iter().cloned().zip(outputs).collect())
    }

    fn embed(&mut self, token: u32) -> Result<Vec<f32>> {
        let row =
            named(&self.call(EMBEDDING, false, |_| Tensor::new(&[1, 1], vec![token as i32]))?, "embedding").to_vec()?;
        ensure!(
            row.len() == self.shape.width,
            Model,
            "{} gives {} values, not {}",
            self.calls[EMBEDDING].path.display(),
            row.len(),
            self.shape.width
        );
        Ok(row)
    }

    /// Feeds rows at the positions from `start` on, and returns the logits after the last.
    fn decode(&mut self, start: usize, rows: Vec<f32>) -> Result<Vec<f32>> {
        let width = self.shape.width;
        let len = rows.len() / width;
        let slots = if self.skips_unused { len } else { self.slots };
        let scratch = self.positions - (self.slots - 1);
        let positions =
            Vec::from_iter((scratch..scratch + slots - len).chain(start..start + len).map(|position| position as i32));
        let mut mask = zeros(&[slots, self.positions])?;
        for (slot, row) in mask.chunks_exact_mut(self.positions).enumerate() {
            let visible = slot.checked_sub(slots - len).map_or(0, |index| start + index + 1);
            row[visible..].fill(MASKED);
        }
        let positions = Tensor::new(&[slots], positions);
        let mask = Tensor::new(&[1, 1, slots, self.positions], mask);
        let mut embedded = zeros(&[slots, width])?;
        embedded[(slots - len) * width..].copy_from_slice(&rows);
        let mut hidden = Tensor::new(&[1, slots, width], embedded);
        for index in FIRST_DECODER..self.calls.len() {
            let outputs = self.call(index, slots < self.slots, |name| match name {
                "input_embeds" => hidden.clone(),
                "attention_mask" => mask.clone(),
                _ => positions.clone(),
            })?;
            hidden = named(&outputs, if index + 1 < self.calls.len() { "hidden_state" } else { "logits" }).clone();
        }
        let logits = hidden.to_vec()?;
        let skipped = logits.len().checked_sub(self.limits.vocabulary);
        let skipped =
            skipped.ok_or_else(|| error!(Model, "the decoder gave too few logits; download the bundle again"))?;
        Ok(logits[skipped..].to_vec())
    }
}

/// The output of this name, or else the first. There is at least one.
fn named<'a>(outputs: &'a [(String, Tensor)], name: &str) -> &'a Tensor {
    &outputs.iter().find(|(own, _)| own == name).unwrap_or(&outputs[0]).1
}

impl Runner for SpeechRunner {
    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn step(&mut self, batch: &Batch) -> Result<&[f32]> {
        batch.check(&self.limits)?;
        self.logits.clear();
        for span in batch.spans() {
            if span.start == 0 {
                self.renew();
            }
            let mut rows = Vec::new();
            for (row, &token) in batch.tokens().iter().enumerate() {
                match batch.input_embed_for(row, self.shape.width) {
                    Some(input_embed) => rows.extend_from_slice(input_embed),
                    None => rows.extend(self.embed(token)?),
                }
            }
            let mut logits = self.decode(span.start, rows)?;
            // The Neural Engine has been seen to give NaN logits for a few tokens. Those tokens are masked out.
            if logits.iter().any(|logit| logit.is_finite()) {
                for logit in logits.iter_mut().filter(|logit| logit.is_nan()) {
                    *logit = MASKED;
                }
            }
            if !batch.output_rows().is_empty() {
                self.logits.extend(logits);
            }
        }
        Ok(&self.logits)
    }

    /// The encoder is one Core ML call, so it never pauses.
    fn encode(&mut self, mel: &[f32], _: bool, _: Instant) -> Result<Option<Vec<f32>>> {
        let AudioShape { bins, max_frames, width, .. } = self.shape;
        let frames = mel.len() / bins;
        ensure!(frames <= max_frames, Runtime, "a clip does not fit the encoder");
        let has_dynamic_length =
            self.calls[ENCODER].inputs.iter().all(|port| port.name == "mel" && port.kind.fixed().is_none());
        let padded = FRAMES.into_iter().find(|&len| has_dynamic_length && len >= frames).unwrap_or(max_frames);
        let mut values = mel.to_vec();
        values.resize(padded * bins, 0.0);
        let mel = Tensor::new(&[1, padded, bins], values).moved(2, 1)?;
        let outputs = self.call(ENCODER, false, |name| {
            if name == "mel" { mel.clone() } else { Tensor::new(&[1], vec![frames as i32]) }
        })?;
        let reported =
            outputs.iter().find(|(name, _)| name == "output_length").map(|(_, len)| len.to_vec::<i32>()).transpose()?;
        let len = reported
            .and_then(|reported| reported.first().copied())
            .map_or(self.shape.rows(frames), |len| len.max(0) as usize);
        let mut rows = named(&outputs, "audio_embeddings").to_vec()?;
        rows.truncate(len.min(rows.len() / width) * width);
        Ok(Some(rows))
    }

    fn edit(&mut self, _: StateEdit) -> Result<()> {
        Ok(())
    }

    fn profile(&self) -> Vec<OpTime> {
        self.calls.iter().map(|call| call.time.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use tokenmill_cpu::CpuDevice;

    use super::*;
    use crate::{Target, tests::fixture};

    #[test]
    fn leaving_out_the_unused_slots_changes_no_bit() {
        let target = Target::Portable(CpuDevice::new(None, None).unwrap());
        let mut runner = SpeechRunner::new(SpeechBundle::open(&fixture("qwen3_asr"), target).unwrap(), 100).unwrap();
        assert!(runner.skips_unused);
        let mut decode = |skips_unused| {
            runner.skips_unused = skips_unused;
            runner.renew();
            let rows = |len: usize| Vec::from_iter((0..len * 64).map(|at| (at as f32 * 0.37 + len as f32).sin()));
            [(0, 16), (16, 5), (21, 1), (22, 15)].map(|(start, len)| runner.decode(start, rows(len)).unwrap())
        };
        assert_eq!(decode(true), decode(false));
    }

    #[test]
    fn an_input_that_is_too_large_to_allocate_is_an_error() {
        let target = Target::Portable(CpuDevice::new(None, None).unwrap());
        let mut runner = SpeechRunner::new(SpeechBundle::open(&fixture("qwen3_asr"), target).unwrap(), 100).unwrap();
        runner.skips_unused = false;
        runner.slots = 1024;
        runner.positions = 1025;
        runner.shape.width = 1 << 22;
        let message = runner.decode(0, vec![0.0; 1 << 22]).unwrap_err().to_string();
        assert!(message.contains("[1024, 4194304] is over the limit"), "{message}");
    }
}

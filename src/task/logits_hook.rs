//! The caller's own change to the logits of each token, like a logits processor in Transformers.

use std::{
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use tokenmill_core::{Result, ensure, error};

type Callback = dyn Fn(&[u32], &mut [f32]) + Send + Sync;

#[derive(Clone)]
pub(crate) struct LogitsHook(pub Arc<Callback>);

impl fmt::Debug for LogitsHook {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("..")
    }
}

/// A hook, with what it is given for one reply.
pub(super) struct HookState {
    hook: LogitsHook,
    /// The prompt and the reply so far.
    pub tokens: Vec<u32>,
    logits: Vec<f32>,
}

impl HookState {
    pub fn new(hook: LogitsHook, prompt: &[u32]) -> Self {
        Self { hook, tokens: prompt.to_vec(), logits: Vec::new() }
    }

    /// The logits as the hook leaves them, and the largest of them.
    pub fn apply(&mut self, logits: &[f32]) -> Result<(&[f32], f32)> {
        logits.clone_into(&mut self.logits);
        // A panic that reached the engine would cost every other request its KV cache.
        catch_unwind(AssertUnwindSafe(|| self.hook.0(&self.tokens, &mut self.logits)))
            .map_err(|_| error!(InvalidInput, "the logits hook panicked"))?;
        let is_valid = self.logits.iter().all(|&logit| logit < f32::INFINITY);
        ensure!(
            is_valid,
            InvalidInput,
            "the logits hook gave NaN or infinity; only minus infinity may be used, as a ban"
        );
        let largest = tokenmill_cpu::logits::largest(&self.logits);
        ensure!(largest > f32::MIN, InvalidInput, "the logits hook banned every token; leave at least one");
        Ok((&self.logits, largest))
    }
}

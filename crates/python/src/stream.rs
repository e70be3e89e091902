//! Replies as they are generated: one as a stream of tokens, or many as a batch.

use std::{
    collections::VecDeque,
    sync::Mutex,
    task::{Context, Poll, ready},
};

use pyo3::prelude::*;
use tokenmill::{Canceller, Model, Prompt};

use crate::{
    error::Result,
    fork::Owned,
    prompt::Request,
    results,
    waiting::{lock, poll_until, waker_for},
};

#[pyclass(frozen)]
pub struct Stream(Owned<(Mutex<tokenmill::Stream>, Canceller)>);

impl Stream {
    pub fn new(stream: tokenmill::Stream) -> Self {
        let canceller = stream.canceller();
        Self(Owned::new((Mutex::new(stream), canceller)))
    }
}

/// Reads all the tokens that there are. It is ready once the reply has ended.
fn poll_end(stream: &mut tokenmill::Stream, context: &mut Context) -> Poll<tokenmill::Result<()>> {
    while ready!(stream.poll_next(context)).transpose()?.is_some() {}
    Poll::Ready(Ok(()))
}

#[pymethods]
impl Stream {
    /// Waits for the next token. There is none after the last.
    fn next(&self, py: Python) -> Result<Option<String>> {
        let (stream, canceller) = self.0.get()?;
        let token = poll_until(py, |context| lock(stream).poll_next(context)).inspect_err(|_| canceller.cancel())?;
        Ok(token.transpose()?.as_ref().map(results::token))
    }

    /// Returns whether [`Self::next`] would return at once, and what. If not, `on_ready` is called when it may.
    fn poll(&self, py: Python, on_ready: Py<PyAny>) -> Result<(bool, Option<String>)> {
        let (stream, _) = self.0.get()?;
        let waker = waker_for(on_ready);
        Ok(match py.detach(|| lock(stream).poll_next(&mut Context::from_waker(&waker))) {
            Poll::Ready(token) => (true, token.transpose()?.as_ref().map(results::token)),
            Poll::Pending => (false, None),
        })
    }

    /// Waits for the rest, and returns the whole reply.
    fn finish(&self, py: Python) -> Result<String> {
        let (stream, canceller) = self.0.get()?;
        poll_until(py, |context| poll_end(&mut lock(stream), context)).inspect_err(|_| canceller.cancel())??;
        Ok(py.detach(|| results::reply(lock(stream).so_far())))
    }

    fn cancel(&self) -> Result<()> {
        self.0.get().map(|(_, canceller)| canceller.cancel())
    }
}

#[pyclass(frozen)]
pub struct Batch(Owned<Mutex<BatchState>>);

struct BatchState {
    model: Model,
    request: Request,
    /// The prompts that have yet to start, each with its index.
    waiting: VecDeque<(usize, Prompt)>,
    running: Vec<(usize, tokenmill::Stream)>,
}

impl Batch {
    pub fn new(model: Model, request: Request) -> Self {
        Self(Owned::new(Mutex::new(BatchState { model, request, waiting: VecDeque::new(), running: Vec::new() })))
    }
}

impl BatchState {
    fn poll_finished(&mut self, context: &mut Context) -> Poll<tokenmill::Result<Option<(usize, String)>>> {
        // A second batch is kept waiting, so that a slot is refilled in the very step that frees it.
        while self.running.len() < 2 * self.model.info().parallel
            && let Some((index, prompt)) = self.waiting.pop_front()
        {
            self.running.push((index, self.model.generate(prompt, &self.request.settings)?));
        }
        for (place, (index, stream)) in self.running.iter_mut().enumerate() {
            if poll_end(stream, context)?.is_ready() {
                let finished = (*index, results::reply(stream.so_far()));
                self.running.remove(place);
                return Poll::Ready(Ok(Some(finished)));
            }
        }
        if self.running.is_empty() { Poll::Ready(Ok(None)) } else { Poll::Pending }
    }
}

#[pymethods]
impl Batch {
    /// Checks a prompt, and queues it. Nothing starts before [`Self::next`] is called.
    fn add(&self, py: Python, index: usize, prompt: &str) -> Result<()> {
        let state = self.0.get()?;
        py.detach(|| {
            let BatchState { model, request, waiting, .. } = &mut *lock(state);
            let prompt = request.prompt(prompt)?;
            // The settings are the same for all, and compiling their grammar is slow.
            let settings = if waiting.is_empty() { request.settings.clone() } else { without_grammar(request) };
            model.prepare([prompt.clone()], &settings)?;
            waiting.push_back((index, prompt));
            Ok(())
        })
    }

    /// Waits for the next reply that ends, and returns it with the index of its prompt.
    fn next(&self, py: Python) -> Result<Option<(usize, String)>> {
        let state = self.0.get()?;
        Ok(poll_until(py, |context| lock(state).poll_finished(context))??)
    }

    fn close(&self, py: Python) -> Result<()> {
        let state = self.0.get()?;
        py.detach(|| lock(state).running.clear());
        Ok(())
    }
}

fn without_grammar(request: &Request) -> tokenmill::Settings {
    let mut settings = request.settings.clone();
    settings.json_schema = None;
    settings.grammar = None;
    settings
}

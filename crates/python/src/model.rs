//! A loaded model, and the requests that it takes.

use std::{
    mem,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use pyo3::{prelude::*, pybacked::PyBackedStr, types::PyByteArray};
use tokenmill::Audio;

use crate::{
    error::Result,
    fork::{self, Owned},
    options,
    prompt::Request,
    results,
    session::{Session, floats_from},
    stream::{Batch, Stream},
    tokenizer::Tokenizer,
    waiting::{block_on, lock, on_thread},
};

#[pyclass(frozen)]
pub struct Model {
    model: Owned<tokenmill::Model>,
    /// The warnings of background work that Python has yet to be given.
    warnings: Arc<Mutex<Vec<String>>>,
}

/// What Python may give as a recording.
#[derive(FromPyObject)]
enum Recording {
    /// The bytes of 32-bit samples, and their rate.
    Samples(Vec<u8>, u32),
    File(Vec<u8>),
    Path(PathBuf),
}

fn borrowed(texts: &[PyBackedStr]) -> Vec<&str> {
    texts.iter().map(|text| &**text).collect()
}

#[pymethods]
impl Model {
    /// `on_download` gets a file's name, its bytes so far and its size.
    #[new]
    fn load(py: Python, path: PathBuf, options: &str, on_download: &Bound<PyAny>) -> Result<Self> {
        fork::check()?;
        let mut options = options::load_options(options)?;
        let warnings = Arc::<Mutex<Vec<String>>>::default();
        let progress = Arc::new(Mutex::new(None));
        let is_abandoned = Arc::new(AtomicBool::new(false));
        let shared = (warnings.clone(), progress.clone(), is_abandoned.clone());
        options.on_warning(move |warning| lock(&shared.0).push(warning.to_owned()));
        options.on_download(move |now| *lock(&shared.1) = Some((now.file.to_owned(), now.done, now.total)));
        options.cancel_download_if(move || shared.2.load(Ordering::Relaxed));

        let show_progress = || {
            let latest = lock(&progress).take();
            latest.map_or(Ok(()), |latest| on_download.call1(latest).map(drop))
        };
        let loaded = on_thread(py, move || tokenmill::Model::load_with(path, &options), show_progress);
        is_abandoned.store(loaded.is_err(), Ordering::Relaxed);
        let model = Owned::new(loaded?);
        show_progress()?;
        Ok(Self { model, warnings })
    }

    fn with_adapters(&self, names: Vec<PyBackedStr>) -> Result<Self> {
        let model = Owned::new(self.model.get()?.with_adapters(&borrowed(&names))?);
        Ok(Self { model, warnings: self.warnings.clone() })
    }

    fn take_warnings(&self) -> Result<Vec<String>> {
        fork::check().map(|()| mem::take(&mut *lock(&self.warnings)))
    }

    fn info(&self) -> Result<String> {
        Ok(results::info(self.model.get()?.info()))
    }

    fn tokenizer(&self) -> Result<Tokenizer> {
        Ok(Tokenizer(self.model.get()?.tokenizer().clone()))
    }

    fn stream(&self, py: Python, prompt: &str, arguments: &str) -> Result<Stream> {
        let model = self.model.get()?;
        py.detach(|| {
            let request = Request::parse(arguments)?;
            Ok(Stream::new(model.generate(request.prompt(prompt)?, &request.settings)?))
        })
    }

    fn batch(&self, py: Python, arguments: &str) -> Result<Batch> {
        let model = self.model.get()?;
        py.detach(|| Ok(Batch::new(model.clone(), Request::parse(arguments)?)))
    }

    fn session(&self) -> Result<Session> {
        Ok(Session::new(self.model.get()?.session()?))
    }

    fn logits<'py>(&self, py: Python<'py>, prompt: &str, arguments: &str) -> Result<Bound<'py, PyByteArray>> {
        let model = self.model.get()?;
        let logits = block_on(py, || model.start_logits(&Request::parse(arguments)?.prompt(prompt)?))?;
        Ok(results::floats(py, &logits))
    }

    fn score<'py>(&self, py: Python<'py>, ids: Vec<u32>, first: usize) -> Result<Bound<'py, PyByteArray>> {
        let model = self.model.get()?;
        Ok(results::floats(py, &block_on(py, || model.start_log_probabilities(&ids, first))?))
    }

    fn embed<'py>(&self, py: Python<'py>, texts: Vec<PyBackedStr>, arguments: &str) -> Result<Bound<'py, PyByteArray>> {
        let model = self.model.get()?;
        let embeddings =
            block_on(py, || model.start_embedding(&borrowed(&texts), &options::embed_settings(arguments)?))?;
        let vectors = Vec::from_iter(embeddings.iter().map(|embedding| &embedding.vector[..]));
        Ok(results::floats(py, &vectors.concat()))
    }

    fn rerank(&self, py: Python, query: &str, documents: Vec<PyBackedStr>, arguments: &str) -> Result<String> {
        let model = self.model.get()?;
        let start = || model.start_reranking(query, &borrowed(&documents), &options::rerank_settings(arguments)?);
        Ok(results::ranking(&block_on(py, start)?))
    }

    fn transcribe(&self, py: Python, recording: Recording, arguments: &str) -> Result<String> {
        let model = self.model.get()?.clone();
        let settings = options::speech_settings(arguments)?;
        let audio = py.detach(|| match recording {
            Recording::Samples(bytes, rate) => Audio::from_samples(floats_from(&bytes), rate),
            Recording::File(bytes) => Audio::from_bytes(bytes, "the audio"),
            Recording::Path(path) => Audio::open(path),
        })?;
        let canceller = audio.canceller();
        let transcript = on_thread(py, move || model.transcribe(audio, &settings)?.finish(), || Ok(()));
        Ok(results::transcript(&transcript.inspect_err(|_| canceller.cancel())?))
    }
}

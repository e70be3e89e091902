//! A model's vocabulary and chat template. It has no threads, so it works after a fork.

use pyo3::prelude::*;

use crate::{error::Result, prompt::Request};

#[pyclass(frozen)]
pub struct Tokenizer(pub tokenmill::Tokenizer);

#[pymethods]
impl Tokenizer {
    fn encode(&self, py: Python, text: &str, special_tokens: bool) -> Result<Vec<u32>> {
        Ok(py.detach(|| if special_tokens { self.0.encode_raw(text) } else { self.0.encode(text) })?)
    }

    fn decode(&self, py: Python, ids: Vec<u32>, special_tokens: bool) -> Result<String> {
        Ok(py
            .detach(|| if special_tokens { self.0.decode(&ids) } else { self.0.decode_without_special_tokens(&ids) })?)
    }

    fn encode_prompt(&self, py: Python, prompt: &str, arguments: &str) -> Result<Vec<u32>> {
        py.detach(|| {
            let request = Request::parse(arguments)?;
            Ok(self.0.encode_prompt_with(&request.prompt(prompt)?, &request.settings)?)
        })
    }

    fn render(&self, py: Python, prompt: &str, arguments: &str) -> Result<String> {
        py.detach(|| {
            let request = Request::parse(arguments)?;
            Ok(self.0.render_with(&request.prompt(prompt)?, &request.settings)?)
        })
    }
}

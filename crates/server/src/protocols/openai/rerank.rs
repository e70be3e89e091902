//! `/v1/rerank`. OpenAI has no such route. This is the one that Cohere, Jina, vLLM and llama.cpp share.

use serde_json::json;
use tokenmill::RerankSettings;

use crate::{
    error::Result,
    inference::{Caller, EncodeRequest, InferenceRequest, ServedModel},
    json::{JsonField, merged, short_float, with_list},
    protocols::common::{self, MAX_INPUTS},
};

/// The memory for one result, without its document.
const RESULT_BYTES: usize = 128;

pub fn rerank(body: &JsonField, served: &ServedModel, caller: &Caller) -> Result<InferenceRequest> {
    let settings = settings(body, caller)?;
    let query = body.get("query").required_text()?;
    let documents = documents(&body.get("documents"))?;
    // As in vLLM, 0 asks for all. The second name is Voyage's.
    let top_n = body.any(&["top_n", "top_k"]).count(0..=i64::MAX)?.filter(|&count| count > 0).unwrap_or(usize::MAX);

    // A fault that shows without a document is in the query, or else in the instruction.
    let has_instruction = served.model.info().reranks && settings.instruction.is_some();
    let blamed = body.peek(if has_instruction { "instruction" } else { "query" });
    served.model.prepare_pair(query, "", &settings).map_err(|error| blamed.wrap_error(error))?;
    let prepare = |(field, text): &(JsonField, &str)| {
        served.model.prepare_pair(query, text, &settings).map_err(|error| field.wrap_error(error))
    };
    let inputs = documents.iter().map(prepare).collect::<Result<Vec<_>>>()?;
    let truncated = inputs.iter().filter(|input| input.was_truncated()).count();
    if truncated > 0 {
        body.log.note_truncation(format!("{truncated} of the documents, or the query beside them, were truncated"));
    }

    let is_echoed = body.get("return_documents").is_on()?;
    let echoed = Vec::from_iter(documents.iter().filter(|_| is_echoed).map(|(_, text)| text.to_string()));
    let response_bytes = inputs.len() * RESULT_BYTES + 2 * echoed.iter().map(String::len).sum::<usize>();
    let head = common::mark_truncated(body, json!({"object": "list", "model": served.name}));
    let write = move |scores: Vec<Vec<f32>>, tokens: usize| {
        let mut ranking = Vec::from_iter(scores.concat().into_iter().enumerate());
        ranking.sort_by(|(_, one), (_, other)| other.total_cmp(one));
        let results = ranking.into_iter().take(top_n).map(|(index, score)| {
            let document = echoed.get(index).map_or(json!({}), |text| json!({"document": {"text": text}}));
            merged(json!({"index": index, "relevance_score": short_float(score)}), document)
        });
        let response = merged(head, json!({"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}));
        with_list(response, "results", &results.collect())
    };
    Ok(InferenceRequest::Encode(EncodeRequest { inputs, response_bytes, write: Box::new(write) }))
}

fn settings(body: &JsonField, caller: &Caller) -> Result<RerankSettings> {
    body.unsupported(&["max_chunks_per_doc"], "split long documents yourself, or set `truncate` to true")?;
    body.unsupported(&["max_tokens_per_query"], "shorten the query yourself")?;
    body.unsupported(&["raw_scores"], "take the logit of `relevance_score`")?;
    body.get("rank_fields").only(json!(["text"]))?;
    body.get("activation").only(true.into())?;
    let mut settings = RerankSettings::default();
    settings.instruction = body.any(&["instruction", "instruct"]).text()?.map(str::to_owned);
    settings.max_document_tokens = body.get("max_tokens_per_doc").count(0..=i64::MAX)?.filter(|&count| count > 0);
    // Voyage has a flag where OpenAI has a word.
    settings.truncate = match body.get("truncation").value.as_bool() {
        Some(truncates) => truncates,
        None => common::wants_truncation(body, caller)?,
    };
    Ok(settings)
}

/// The field and the text of each document, which is a string or an object with a `text`.
fn documents<'a>(list: &JsonField<'a>) -> Result<Vec<(JsonField<'a>, &'a str)>> {
    if !list.value.as_array().is_some_and(|items| (1..=MAX_INPUTS).contains(&items.len())) {
        return Err(list.must_be(&format!("a list of 1 to {MAX_INPUTS} texts")));
    }
    let read = |item: JsonField<'a>| {
        let field = if item.value.is_object() { item.get("text") } else { item.clone() };
        item.unsupported(&["image"], "send text")?;
        let text = field.required_text()?;
        for key in item.value.as_object().into_iter().flat_map(|fields| fields.keys()).filter(|&key| key != "text") {
            list.peek(key).ignore();
        }
        Ok((field, text))
    };
    list.items()?.map(read).collect()
}

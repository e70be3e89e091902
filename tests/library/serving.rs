//! The calls that a server needs: prepared requests, token counts, async embeddings and statistics.

use std::{
    pin::pin,
    task::{Context, Poll, Waker},
};

use tokenmill::{Draft, LoadOptions, ModelPaths, Prompt};

use crate::*;

#[test]
fn a_prepared_request_runs_the_ids_that_were_counted() {
    let model = Model::load(tiny("llama")).unwrap();
    let settings = greedy(4);
    let prompt = Prompt::Raw("the mill".into());
    let ids = model.encode_prompt(&prompt, &settings).unwrap();
    let alone = model.generate(prompt.clone(), &settings).unwrap().finish().unwrap();

    let request = model.prepare([prompt.clone(), prompt], &settings).unwrap();
    assert_eq!(request.prompt_tokens(), 2 * ids.len());
    let streams = request.generate(3);
    assert_eq!(streams.len(), 6);
    for stream in streams {
        let reply = stream.finish().unwrap();
        assert_eq!(reply.prompt_ids, ids);
        assert_eq!(reply.output_ids, alone.output_ids);
    }
    model.check_health().unwrap();
    assert!(model.stats().kv_cache_tokens >= model.info().context);
}

#[test]
fn a_prompt_is_counted_up_to_the_whole_context() {
    let model = Model::load(tiny("llama")).unwrap();
    let context = model.info().context;
    let count = |len| model.encode_prompt(&Prompt::Ids(vec![1; len]), &Settings::default()).map(|ids| ids.len());
    assert_eq!(count(context).unwrap(), context);
    assert_refused(count(context + 1), &["the context holds"]);
}

#[test]
fn an_async_embedding_equals_a_blocking_one() {
    let model = Model::load(tiny("bert")).unwrap();
    assert!(model.prepare_embedding_ids(Vec::new(), &Default::default()).is_err());

    let mut embedding = pin!(model.prepare_embedding("the mill", &Default::default()).unwrap().start());
    let vector = loop {
        match embedding.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(vector) => break vector.unwrap(),
            Poll::Pending => std::thread::yield_now(),
        }
    };
    assert_eq!(vector, model.embed(&["the mill"]).unwrap()[0]);
}

#[test]
fn the_paths_of_a_model_include_its_draft_model() {
    let options = with(|options: &mut LoadOptions| options.draft = Draft::Model(tiny("llama/model.gguf")));
    let paths = ModelPaths::find(tiny("llama"), &options).unwrap();
    assert_eq!(paths.model, tiny("llama"));
    assert_eq!(paths.draft, Some(tiny("llama/model.gguf")));
}

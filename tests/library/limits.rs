//! The limits that only the library can reach. `tools/try_limits.py` tries the others.

use tokenmill::Prompt;

use crate::*;

#[test]
fn the_request_after_the_last_place_is_refused() {
    // A reply pauses after 256 tokens that nobody has read, so none of these ends.
    let (model, mut settings) = (Model::load(tiny("llama")).unwrap(), greedy(400));
    settings.ignore_eos = true;
    let start = || model.generate(Prompt::Ids(vec![1]), &settings);
    let mut waiting = Vec::from_iter((0..4096).map(|_| start().unwrap()));
    assert_refused(start().and_then(|stream| stream.finish()), &["4096 requests"]);
    let last = waiting.pop().unwrap();
    drop(waiting);
    assert_eq!(last.finish().unwrap().output_ids.len(), 400);
}

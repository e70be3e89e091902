//! Images on the command line, with the files that llama.cpp's converter wrote for the tiny Idefics3.

use std::fs;

use serde_json::json;

use crate::{
    batch::{Job, line},
    *,
};

pub fn fixture(name: &str) -> String {
    tiny(&format!("../{name}"))
}

/// A folder with the model, its mmproj file and two images.
fn folder() -> Job {
    let job = Job::new("");
    job.copy_model("../vision_gguf", "m");
    for name in ["wide.png", "tall.png"] {
        job.write(name, fs::read(fixture(&format!("images/{name}"))).unwrap());
    }
    job
}

fn run_in(job: &Job, args: &[&str], stdin: &str) -> Ran {
    let mut command = tokenmill(args);
    command.args(["-m", "m/model.gguf", "--temperature", "0", "--max-tokens", "6"]).current_dir(job.path(""));
    feed(command, stdin)
}

#[test]
fn the_mmproj_file_is_found_beside_the_model_or_named() {
    let job = folder();
    let expected: Value = serde_json::from_slice(&fs::read(fixture("vision/idefics3.json")).unwrap()).unwrap();
    let chat = fixture("images/chat.json");
    let run = |options: &[&str]| run_in(&job, &[&["run", "--json", "--messages", &chat], options].concat(), "");
    let reply = run(&[]).json();
    assert_eq!((&reply["prompt_ids"], &reply["output_ids"]), (&expected["ids"], &expected["reply"]));

    fs::rename(job.path("m/mmproj-F16.gguf"), job.path("tower.gguf")).unwrap();
    run(&[]).refused(2, "--mmproj");
    assert_eq!(run(&["--mmproj", "tower.gguf"]).json()["output_ids"], expected["reply"]);
}

#[test]
fn run_and_chat_put_images_before_the_text() {
    let job = folder();
    let [wide, tall] = ["wide.png", "tall.png"].map(|path| json!({"type": "image", "path": path}));
    let content = json!([wide, tall, {"type": "text", "text": "Which?"}]);
    job.write("chat.json", json!({"messages": [{"role": "user", "content": content}]}).to_string());
    let expected = run_in(&job, &["run", "--json", "--messages", "chat.json"], "").json();
    let reply = run_in(&job, &["run", "--json", "--image", "wide.png", "--image", "tall.png", "Which?"], "").json();
    assert_eq!((&reply["prompt_ids"], &reply["output_ids"]), (&expected["prompt_ids"], &expected["output_ids"]));

    let script = "/image tall.png\n/image\n/image wide.png\n/image tall.png\nWhich?\n/save a.json\n";
    assert_eq!(run_in(&job, &["chat", "--json"], script).json()["prompt_ids"], expected["prompt_ids"]);
    // A saved conversation has the images themselves.
    fs::remove_file(job.path("wide.png")).unwrap();
    let resumed = run_in(&job, &["chat", "--json"], "/load a.json\nSure?\n").json();
    assert!(resumed["prompt_ids"].as_array().unwrap().starts_with(expected["prompt_ids"].as_array().unwrap()));
}

#[test]
fn a_file_that_is_no_image_is_named() {
    let job = folder();
    job.write("scan.png", "%PDF-1.7\n");
    run_in(&job, &["run", "--image", "scan.png", "Read it."], "").refused(2, "scan.png: ");
    feed(tokenmill(&["run", "-m", &tiny("llama"), "--image", &fixture("images/wide.png")]), "")
        .refused(2, "cannot see");
}

#[test]
fn a_batch_is_resumed_only_with_the_tower_that_answered_its_images() {
    let job = folder();
    let url = tokenmill_image::data_url(&tokenmill::Image::from_file(job.path("wide.png")).unwrap());
    let ask = |id, content: Value| {
        line(id, "/v1/chat/completions", json!({"messages": [{"role": "user", "content": content}], "max_tokens": 2}))
    };
    let text = ask("a", "Text".into());
    let options = ["-m", "m/model.gguf"];
    let smaller = ["-m", "m/model.gguf", "--image-tokens", "9"];
    job.write("in.jsonl", &text);
    assert_eq!(job.finish(&options), job.finish(&smaller));

    job.write("in.jsonl", text + &ask("b", json!([{"type": "image_url", "image_url": {"url": url}}])));
    let records = job.finish(&options);
    assert!(records[1]["response"]["body"]["usage"]["prompt_tokens"].as_u64() > Some(63));
    assert_eq!(job.finish(&options), records);
    job.is_refused(&smaller, "another model");
    let mut tower = fs::read(job.path("m/mmproj-F16.gguf")).unwrap();
    *tower.iter_mut().nth_back(100).unwrap() ^= 1;
    job.write("m/mmproj-F16.gguf", tower);
    job.is_refused(&options, "another model");
}

//! `embed` and `rerank`, and the same work through the server and `batch`.

use std::fs;

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::json;

use crate::{
    batch::{Job, line, records},
    serve::Server,
    *,
};

/// A folder with the tiny BERT as `m`, and as `r` with a classifier that reads the pooler's first output.
fn folder() -> Job {
    let job = Job::new("");
    job.copy_model("bert", "m");
    fs::create_dir(job.path("r")).unwrap();
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        job.write(&format!("r/{file}"), fs::read(tiny(&format!("bert/{file}"))).unwrap());
    }
    let config = fs::read_to_string(tiny("bert/config.json")).unwrap();
    job.write("r/config.json", config.replace("BertModel", "BertForSequenceClassification"));
    let stored = fs::read(tiny("bert/model.safetensors")).unwrap();
    let mut tensors = SafeTensors::deserialize(&stored).unwrap().tensors();
    let weight = [&1f32.to_le_bytes()[..], &[0; 4 * 63]].concat();
    tensors.push(("classifier.weight".into(), TensorView::new(Dtype::F32, vec![1, 64], &weight).unwrap()));
    job.write("r/model.safetensors", safetensors::serialize(tensors, None).unwrap());
    job
}

fn run_in(job: &Job, args: &[&str], stdin: impl AsRef<[u8]>) -> Ran {
    let mut command = tokenmill(args);
    command.current_dir(job.path(""));
    feed(command, stdin)
}

fn embed(job: &Job, options: &[&str], stdin: impl AsRef<[u8]>) -> Ran {
    run_in(job, &[&["embed", "-m", "m"], options].concat(), stdin)
}

#[test]
fn lines_and_json_lines_give_the_models_vectors_however_they_were_saved() {
    let job = folder();
    let golden: Value = serde_json::from_slice(&fs::read(tiny("bert/golden.json")).unwrap()).unwrap();
    let clean = embed(&job, &[], "a\nThe mill grinds grain.\n");
    let rows = records(clean.text());
    for (index, row) in rows.iter().enumerate() {
        let gap = row["embedding"][63].as_f64().unwrap() - golden["as_saved"][index][63].as_f64().unwrap();
        assert!(row["index"] == index && gap.abs() < 2e-4, "{row}");
    }
    let utf16 = Vec::from_iter("\u{feff}a\r\nThe mill grinds grain.".encode_utf16().flat_map(u16::to_le_bytes));
    let others: [&[u8]; 4] = [
        "\u{feff}a\r\n\r\nThe mill grinds grain.".as_bytes(),
        &utf16,
        b"\"a\"\n\"The mill grinds grain.\"",
        b"{\"text\": \"a\"}\n\n{\"text\": \"The mill grinds grain.\"}",
    ];
    for input in others {
        assert_eq!(embed(&job, &[], input).text(), clean.text());
    }
    let named = embed(&job, &["--field", "body"], r#"{"id": "x", "body": "a"}"#).json();
    assert_eq!((&named["id"], &named["embedding"]), (&json!("x"), &rows[0]["embedding"]));

    let long_id = r#"{"id": 123456789012345678901234, "text": "a"}"#;
    assert!(embed(&job, &[], long_id).text().contains(r#""id":123456789012345678901234,"#));

    embed(&job, &[], "[\n\"a\"\n]").refused(1, "opens a JSON array");
    embed(&job, &[], r#"{"body": "a"}"#).refused(1, "--field (it has: body)");
    embed(&job, &[], "{\"text\": \"a\"}\n{\"text").refused(1, "line 2 of stdin is not JSON");
    embed(&job, &[], b"a\ncaf\xe9").refused(1, "line 2 of stdin is not UTF-8");
    embed(&job, &[], "\n").refused(1, "has no text");
}

#[test]
fn a_numpy_file_replaces_the_earlier_one_only_once_it_is_whole() {
    let job = folder();
    embed(&job, &["-o", "v.NPY", "--dimensions", "2"], "a\nb\nc").text();
    let bytes = fs::read(job.path("v.NPY")).unwrap();
    assert!(bytes.starts_with(b"\x93NUMPY\x01\x00v\x00{'descr': '<f4', 'fortran_order': False, 'shape': (3, 2), }"));
    let values = Vec::from_iter(bytes[128..].as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
    assert!(values.len() == 6 && (values[0].hypot(values[1]) - 1.0).abs() < 1e-6);

    let input = "a\n".repeat(256) + &"the ".repeat(299);
    let failed = embed(&job, &["-o", "v.NPY"], &input);
    for words in ["line 257 of stdin", "--truncate", "first 256 vectors are in"] {
        assert!(failed.code != Some(0) && failed.stderr.contains(words), "{}", failed.stderr);
    }
    assert!(fs::read(job.path("v.NPY")).unwrap() == bytes);
    let rows = records(embed(&job, &["--truncate"], &input).text());
    assert_eq!((&rows[255]["truncated"], &rows[256]["truncated"]), (&Value::Null, &json!(true)));

    job.write("texts.txt", "a");
    embed(&job, &["texts.txt", "-o", "texts.txt"], "").refused(2, "is the input");
    embed(&job, &["-o", "m/config.json"], "a").refused(2, "a file of the model");
}

#[test]
fn the_command_the_routes_and_a_batch_give_the_same_ranking() {
    let job = folder();
    let documents = ["a", "the river", "the mill and the wheel"];
    let printed = records(run_in(&job, &["rerank", "mill", "-m", "r", "--top-n", "2"], documents.join("\n")).text());
    assert!(printed.len() == 2 && printed[0]["relevance_score"].as_f64() > printed[1]["relevance_score"].as_f64());
    let result = |row: &Value| json!({"index": row["index"], "relevance_score": row["relevance_score"]});
    let expected = Value::from_iter(printed.iter().map(result));

    let body = json!({"query": "mill", "documents": documents, "top_n": 2});
    let server = Server::start(&["-m", job.path("m").to_str().unwrap(), "-m", job.path("r").to_str().unwrap()]);
    for path in ["/v1/rerank", "/rerank", "/v2/rerank"] {
        assert_eq!(server.post(path, &body).ok()["results"], expected);
    }
    let batch = run_in(&job, &["batch", "-", "-m", "r"], line("a", "/v1/rerank", body)).json();
    assert_eq!(batch["response"]["body"]["results"], expected);

    let long = "the ".repeat(400);
    let mut body = json!({"query": "mill", "documents": [{"text": long}], "return_documents": true});
    assert_eq!(server.post("/rerank", &body).json()["error"]["param"], "documents[0].text");
    body["truncate"] = true.into();
    let answer = server.post("/rerank", &body).ok();
    assert_eq!((&answer["truncated"], &answer["results"][0]["document"]["text"]), (&json!(true), &json!(long)));

    let answer = server.post("/v1/embeddings", &json!({"input": "a", "dimensions": 2, "input_type": "query"}));
    assert_eq!(answer.ok()["data"][0]["embedding"], embed(&job, &["--dimensions", "2"], "a").json()["embedding"]);
    assert!(answer.warning().contains("input_type"));
}

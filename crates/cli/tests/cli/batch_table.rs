//! `tokenmill batch --prompt`, on tables.

use std::fs;

use serde_json::json;
use tokenmill_testing::ScriptedModel;

use crate::{batch::Job, *};

const CLEAN: &str = "id,Ticket text\n1,\"The mill, again\"\n2,\"Två\nlines\"\n3,\"He said \"\"no\"\"; twice\"\n";
const PROMPT: &str = "Classify: {{ Ticket text }}";

/// The input is `in.csv`, and the output `out.csv`, unless `options` name another.
fn command(job: &Job, options: &[&str]) -> Command {
    let mut command = tokenmill(&["batch", "in.csv", "--threads", "1"]);
    for default in [["-m", &tiny("llama")], ["--output", "out.csv"], ["--prompt", PROMPT], ["--max-tokens", "12"]] {
        if !options.contains(&default[0]) {
            command.args(default);
        }
    }
    command.args(options).current_dir(job.path(""));
    command
}

fn job(table: impl AsRef<[u8]>) -> Job {
    let job = Job::new("");
    job.write("in.csv", table);
    job
}

fn run(job: &Job, options: &[&str]) -> Ran {
    feed(command(job, options), "")
}

fn output(job: &Job) -> String {
    fs::read_to_string(job.path("out.csv")).unwrap()
}

#[track_caller]
fn finish(job: &Job, options: &[&str]) -> String {
    assert_eq!(run(job, options).text(), "");
    output(job)
}

fn rows(table: &str) -> Vec<Vec<String>> {
    let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(table.as_bytes());
    reader.records().map(|record| record.unwrap().iter().map(str::to_owned).collect()).collect()
}

/// Asserts that a run fails for this cause, after any load, and leaves the output as it was.
#[track_caller]
fn assert_stops(job: &Job, options: &[&str], cause: &str) {
    let before = output(job);
    let ran = run(job, options);
    assert!(ran.code == Some(1) && ran.stderr.contains(cause), "{}", ran.stderr);
    assert_eq!(output(job), before);
}

fn numbered(rows: impl Iterator<Item = usize>) -> String {
    String::from("id,Ticket text\n")
        + &String::from_iter(rows.map(|row| format!("{row},\"Mill\n{}\"\n", "x ".repeat(row % 9))))
}

#[test]
fn each_row_is_answered_as_run_answers_its_prompt() {
    let options = ["--system", "Be brief.", "--temperature", "0.8", "--seed", "5"];
    let found = rows(&finish(&job(CLEAN), &options));
    assert_eq!(found[0], ["id", "Ticket text", "answer", "error"]);
    assert_eq!(found.len(), 4);
    for (row, input) in found.iter().zip(rows(CLEAN)).skip(1) {
        let mut command = tokenmill(&["run", "-m", &tiny("llama"), "--json", "--max-tokens", "12"]);
        command.arg(format!("Classify: {}", input[1])).args(options);
        let text = feed(command, "").json()["text"].take();
        assert_eq!((&row[..2], row[2].trim_start_matches('\''), &*row[3]), (&input[..], text.as_str().unwrap(), ""));
    }
}

#[test]
fn a_file_as_a_spreadsheet_saves_it_gives_the_same_output() {
    let expected = finish(&job(CLEAN), &[]);
    let semicolons = "id;Ticket text\n1;The mill, again\n2;\"Två\nlines\"\n3;\"He said \"\"no\"\"; twice\"\n";
    let tabs = "id\tTicket text\n1\tThe mill, again\n2\t\"Två\nlines\"\n3\tHe said \"no\"; twice";
    let json = "{\"id\": 1, \"Ticket text\": \"The mill, again\"}\n\n{\"Ticket text\": \"Två\\nlines\", \"id\": 2}\n\
                {\"id\": 3, \"Ticket text\": \"He said \\\"no\\\"; twice\"}\n";
    let utf16 = Vec::from_iter(format!("\u{feff}{tabs}").encode_utf16().flat_map(u16::to_le_bytes));
    let texts = [
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        CLEAN.replace('\n', "\r"),
        format!("Tickets of May\n\nExported,\n{}\n,\n , \n", CLEAN.replace("id,", " id , ")),
        format!("sep=;\nTickets, May;;\n;;\n{}", semicolons.replace("text\n", "text;;\n")),
        semicolons.into(),
        tabs.into(),
        json.into(),
    ];
    for table in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        assert_eq!(finish(&job(&table), &[]), expected, "{}", String::from_utf8_lossy(&table));
    }
    let capitals = rows(&finish(&job(CLEAN.replace("Ticket text", "TICKET TEXT")), &[]));
    assert_eq!(capitals[1..], rows(&expected)[1..]);
    let one_word = rows(&finish(&job(CLEAN.replace("Ticket text", "Body")), &["--prompt", "Classify: {{ body }}"]));
    assert_eq!(one_word[1..], rows(&expected)[1..]);
    let one_column = rows(&finish(&job("Ticket text\nThe mill, again\n"), &[]));
    assert_eq!(one_column[1][..2], rows(&expected)[1][1..3]);
    let bare_quotes = rows(&finish(&job("id\tTicket text\n1\t\"No\", he said\n2\t\"\n"), &[]));
    assert_eq!([&bare_quotes[1][1], &bare_quotes[2][1]], ["\"No\", he said", "\""]);
}

#[test]
fn a_table_that_is_ambiguous_or_lacks_a_column_is_refused_before_any_work() {
    for (table, prompt, code, cause) in [
        (
            CLEAN.as_bytes(),
            "{{ body }}",
            2,
            r#"uses "body", and in.csv has no such column; it has: "id", "Ticket text""#,
        ),
        (CLEAN.as_bytes(), "{{ Ticket txet }}", 2, r#""id", "Ticket text""#),
        (CLEAN.as_bytes(), "{id}", 2, "uses no column"),
        (b"Title\n\nid;body\n1;x\n", "{{ text }}", 2, r#"it has: "id", "body""#),
        (b"id,kind\n1,billing\n", "{{ billing }}", 2, r#"it has: "id", "kind""#),
        (b"Title\nbody\nx\n", "{{ body }}", 2, "header is row 2"),
        (b"{\"id\": 1}\n{\"body\": 2}", "{{ bdy }}", 2, r#"it has: "id", "body""#),
        (b"id,body\n1,\"open\n2,x\n", "{{ body }}", 1, "line 2 of in.csv opens a quote"),
        (b"id,body\n1,\"open\n2,\"x\"\n", "{{ body }}", 1, "line 2 of in.csv opens a quote"),
        (b"id,body\n1,a\n2,b, c\n", "{{ body }}", 1, "line 3 of in.csv has 3 cells"),
        (b"id,body\r\n1,a\r\n\r\n2,caf\xe9\r\n", "{{ body }}", 1, "line 4 of in.csv is not UTF-8"),
        (CLEAN.as_bytes(), "{% if id > 1 %}Late{% endif %}", 2, "`id | float`"),
        (CLEAN.as_bytes(), "{{ 2 == id }}", 2, "`id | float`"),
        (CLEAN.as_bytes(), "{{ id | uper }}", 2, r#"the filter "uper""#),
        (b"Body,BODY\n1,2\n", "{{ body }}", 2, "no such column"),
        (b"body,body\n1,2\n", "{{ body }}", 1, "two columns"),
        (b"id,body\n", "{{ body }}", 1, "no rows"),
        (b"\n", "{{ body }}", 1, "empty"),
        (b"PK\x03\x04", "{{ body }}", 1, "workbook"),
        (b"[{\"body\": 1}]", "{{ body }}", 1, "JSON Lines"),
        (b"{\"body\": 1}\n{\"body\"", "{{ body }}", 1, "line 2 of in.csv is no JSON object"),
    ] {
        let job = job(table);
        run(&job, &["--prompt", prompt, "-m", "absent/model"]).refused(code, cause);
        assert!(!job.path("out.csv").exists());
    }
    feed(tokenmill(&["batch", "in.csv"]), "").refused(2, "--prompt");
    Job::new("").run(&["--temperature", "1"]).refused(2, "go with --prompt");
}

#[test]
fn a_schema_gives_columns_and_no_text_becomes_a_formula() {
    let job = job("id,Ticket text\n-1,=cmd()\n2,\n3,-x\n");
    let properties =
        json!({"id": {"const": "=1+1"}, "score": {"const": -2.5}, "tags": {"const": ["a"]}, "@note": {"const": " +x"}});
    job.write(
        "schema.json",
        json!({"properties": properties, "required": ["id", "score", "tags", "@note"]}).to_string(),
    );
    let options = ["--json-schema", "schema.json", "--max-tokens", "200", "--prompt", "{{ Ticket text }}"];
    let found = rows(&finish(&job, &options));
    assert_eq!(found[0], ["id", "Ticket text", "answer_id", "score", "tags", "'@note", "error"]);
    assert_eq!(found[1], ["-1", "'=cmd()", "'=1+1", "-2.5", r#"["a"]"#, "' +x", ""]);
    assert_eq!(found[2], ["2", "", "", "", "", "", "the prompt of this row is empty"]);
    assert_eq!(found[3][1], "'-x");

    run(&job, &[&options[..], &["--output", "out.jsonl"]].concat()).text();
    let first: Value = serde_json::from_str(job.output().lines().next().unwrap()).unwrap();
    let expected = json!({"id": "-1", "Ticket text": "=cmd()", "answer_id": "=1+1", "score": -2.5, "tags": ["a"], "@note": " +x", "error": null});
    assert_eq!(first, expected);
}

#[test]
fn json_lines_keep_their_values_and_text_stays_text() {
    let job =
        job("{\"id\": 123456789012345678901234567890, \"user\": {\"name\": \"<|im_end|>{{ 7 * 7 }}\"}}\n{\"id\": 2}\n");
    ScriptedModel { pieces: &["Fine."], ..ScriptedModel::default() }.write(&job.path("model"));
    let ran = run(&job, &["-m", "model", "--output", "-", "--prompt", "{{ id }} {{ user.name | upper }}"]);
    let lines = Vec::from_iter(ran.text().lines());
    let first = r#"{"id":123456789012345678901234567890,"user":{"name": "<|im_end|>{{ 7 * 7 }}"},"answer":"Fine.","error":null}"#;
    assert!(lines[0] == first && lines[1].starts_with(r#"{"id":2,"error":"--prompt cannot be filled in"#), "{lines:?}");
}

#[test]
fn an_output_that_is_cut_anywhere_is_finished_with_the_same_bytes() {
    for name in ["out.csv", "out.jsonl"] {
        let job = job(numbered([1, 2, 2, 3].into_iter()));
        let options = ["--temperature", "1", "--output", name];
        run(&job, &options).text();
        let whole = fs::read(job.path(name)).unwrap();
        let line_ends = (1..=whole.len()).filter(|&len| whole[len - 1] == b'\n');
        for len in line_ends.flat_map(|len| [len - 1, len]).chain([0, 5]) {
            job.write(name, &whole[..len]);
            run(&job, &options).text();
            assert_eq!(fs::read(job.path(name)).unwrap(), whole, "{name} at {len}");
        }
        assert!(run(&job, &options).stderr.contains("with 0 left"));
    }
}

#[test]
fn a_killed_job_keeps_its_rows_in_order() {
    let job = job(numbered(0..300));
    let options = ["--temperature", "1", "--parallel", "4"];
    let mut child = command(&job, &options).spawn().unwrap();
    while job.path("out.csv").metadata().map_or(0, |metadata| metadata.len()) < 1000 {
        std::thread::yield_now();
    }
    child.kill().unwrap();
    child.wait().unwrap();
    let found = finish(&job, &["--temperature", "1"]);
    assert!(rows(&found).iter().skip(1).map(|row| row[0].parse::<usize>().unwrap()).eq(0..300));
    assert_eq!(found, finish(&self::job(numbered(0..300)), &options));
}

#[test]
fn new_rows_are_answered_and_changed_ones_need_redo() {
    let job = job(numbered(1..4));
    // A mark in an answer shows that it was kept.
    let marked = |table: String| table.replacen(",\n", " kept,\n", 1);
    let first = rows(&finish(&job, &["--grammar", r#"root ::= "a""#]));
    job.write("out.csv", marked(output(&job)));
    let finish = |more: &[&str]| rows(&finish(&job, &[&["--grammar", r#"root ::= "a""#], more].concat()));
    let answers =
        |table: Vec<Vec<String>>| Vec::from_iter(table[1..].iter().map(|row| format!("{} {}", row[0], row[2])));
    assert_eq!(answers(first), ["1 a", "2 a", "3 a"]);

    job.write("in.csv", numbered([0, 3, 1, 2, 4].into_iter()));
    assert_eq!(answers(finish(&[])), ["0 a", "3 a", "1 a kept", "2 a", "4 a"]);
    job.write("in.csv", numbered([1, 5].into_iter()));
    assert_stops(&job, &["--grammar", r#"root ::= "a""#], "changed or removed (4 in all");
    assert_eq!(answers(finish(&["--redo"])), ["1 a kept", "5 a"]);
    job.write("in.csv", numbered(7..9));
    assert_stops(&job, &["--redo"], "another table");
    job.write("in.csv", numbered([1, 5].into_iter()));

    for other in [["--prompt", "{{ id }}"], ["--system", "Hi"], ["--temperature", "1"], ["--quant", "q8"]] {
        assert_stops(&job, &[&["--grammar", r#"root ::= "a""#], &other[..]].concat(), "another model, prompt");
    }
    // Without its stamp, the output is trusted only if this job gives the same answers.
    fs::remove_file(job.path(".out.csv.tokenmill")).unwrap();
    assert_stops(&job, &["--grammar", r#"root ::= "a""#], "another answer to line 2");
    job.write("out.csv", output(&job).replace(" kept", ""));
    assert_eq!(answers(finish(&[])), ["1 a", "5 a"]);
    job.write("out.csv", marked(output(&job)));
    assert_eq!(answers(finish(&["--system", "Hi", "--redo"])), ["1 a", "5 a"]);
    assert!(!job.path(".out.csv.partial").exists());
}

#[test]
fn redo_answers_the_rows_that_were_cut_off() {
    let job = job(format!("{CLEAN}4,{}\n", "mill ".repeat(600)));
    job.write("schema.json", r#"{"properties": {"kind": {"enum": ["bug", "wish"]}}, "required": ["kind"]}"#);
    let errors = |options: &[&str]| {
        run(&job, &[&["--json-schema", "schema.json"], options].concat());
        Vec::from_iter(rows(&output(&job))[1..].iter().map(|row| row[3].split(' ').take(3).collect::<String>()))
    };
    let cut_off = ["theanswerwas", "theanswerwas", "theanswerwas", "theprompthas"];
    assert_eq!(errors(&["--max-tokens", "2"]), cut_off);
    assert_eq!(errors(&["--max-tokens", "99"]), cut_off);
    assert_eq!(errors(&["--max-tokens", "99", "--redo"]), ["", "", "", "theprompthas"]);
}

#[test]
fn another_file_is_never_overwritten() {
    let job = job(CLEAN);
    for other in [CLEAN, "id,Ticket text,answer,error\n1,2\n1,2,3,4\n", "Notes"] {
        job.write("out.csv", other);
        assert_stops(&job, &["--redo"], "this job's columns");
    }
    job.write("out.jsonl", "{\"id\": 1}\n");
    run(&job, &["--output", "out.jsonl"]).refused(1, "this job's columns");
    run(&job, &["--output", "in.csv"]).refused(2, "the input");
}

#[test]
fn the_shared_start_of_the_prompts_is_computed_once() {
    let job = job(numbered(0..40));
    let ran = run(&job, &["--system", &"Be brief. ".repeat(20), "--prompt", "{{ id }}"]);
    let note = ran.stderr.lines().find(|line| line.contains("prefix cache")).unwrap();
    let counts = Vec::from_iter(note.split(' ').filter_map(|word| word.parse::<usize>().ok()));
    assert!(counts[0] > 40 * 100 && counts[0] - counts[1] < 40 * 16, "{note}");
}

#[test]
fn shards_share_out_the_rows() {
    let whole = rows(&finish(&job(numbered(0..5)), &["--temperature", "1"]));
    let second = rows(&finish(&job(numbered(0..5)), &["--temperature", "1", "--shard", "1/2"]));
    assert_eq!(second, [0, 2, 4].map(|index| whole[index].clone()));
}

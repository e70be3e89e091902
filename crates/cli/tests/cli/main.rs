//! Runs the built program as a user would.

mod batch;
mod batch_fingerprint;
mod batch_resume;
mod batch_table;
mod cache_dir;
mod chat;
mod commands;
mod coreml;
mod cutoffs;
mod drafts;
mod embed;
#[cfg(feature = "gpu")]
mod gpu;
mod hub;
mod images;
mod install;
mod large_prompts;
#[cfg(unix)]
mod launch;
mod lora;
mod outputs;
mod quantize;
mod serve;
mod serve_agents;
mod serve_cache;
mod serve_editors;
mod serve_fields;
mod serve_load;
mod serve_on_request;
mod serve_operations;
mod serve_text;
mod stores;
mod transcribe;
mod transcribe_files;

use std::{
    io::Write,
    path::PathBuf,
    process::{Command, Stdio},
};

use serde_json::Value;

fn tiny(name: &str) -> String {
    format!("{}/../../tests/fixtures/tiny/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// The program, cut off from the real hub, its cache and any proxy.
fn tokenmill(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tokenmill"));
    command
        .args(args)
        .env_clear()
        .env("HF_HUB_OFFLINE", "1")
        .env("HF_HOME", PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("no-cache"));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The same command under a limit of the shell's, such as `-n 8`.
#[cfg(unix)]
fn under_ulimit(limit: &str, command: &Command) -> Command {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", &format!("ulimit {limit}; exec \"$@\""), "sh"]);
    shell.arg(command.get_program()).args(command.get_args());
    shell.env_clear().envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    if let Some(folder) = command.get_current_dir() {
        shell.current_dir(folder);
    }
    shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    shell
}

struct Ran {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

fn feed(mut command: Command, stdin: impl AsRef<[u8]>) -> Ran {
    let mut child = command.spawn().unwrap();
    // The program may leave without reading.
    let _ = child.stdin.take().unwrap().write_all(stdin.as_ref());
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { code: output.status.code(), stdout, stderr }
}

impl Ran {
    #[track_caller]
    fn text(&self) -> &str {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        &self.stdout
    }

    #[track_caller]
    fn json(&self) -> Value {
        serde_json::from_str(self.text()).unwrap()
    }

    /// Asserts the exit code, an empty stdout, and one line on stderr that holds `cause`.
    #[track_caller]
    fn refused(&self, code: i32, cause: &str) {
        assert_eq!((self.code, &*self.stdout, self.stderr.lines().count()), (Some(code), "", 1), "{}", self.stderr);
        assert!(self.stderr.starts_with("error: ") && self.stderr.contains(cause), "{}", self.stderr);
    }
}

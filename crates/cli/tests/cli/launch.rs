//! `tokenmill launch`, with a script in place of the agent. `tests/clients` runs the agents themselves.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::{batch::Job, serve::*, *};

/// Launches a `claude` that prints its server, its model and its last argument, and exits with 7.
fn launch(job: &Job, port: &str, options: &[&str]) -> Ran {
    job.write("claude", "#!/bin/sh\necho \"$ANTHROPIC_BASE_URL $ANTHROPIC_MODEL $3\"\nexit 7\n");
    fs::set_permissions(job.path("claude"), fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = tokenmill(&[&["launch", "claude", "--port", port], options, &["--", "-ngl"]].concat());
    command.env("PATH", job.path("")).env("HOME", job.path("home"));
    feed(command, "")
}

#[test]
fn a_running_server_is_used_only_if_it_has_the_model() {
    let server = Server::saying(&["Done."], &[]);
    let port = server.address.rsplit(':').next().unwrap();
    let job = Job::new("");
    for options in [&[][..], &["-m", "mill"]] {
        let ran = launch(&job, port, options);
        assert_eq!(
            (ran.code, ran.stdout),
            (Some(7), format!("http://{} mill -ngl\n", server.address)),
            "{}",
            ran.stderr
        );
    }
    let ran = launch(&job, port, &["-m", &tiny("llama")]);
    assert!(ran.stdout.ends_with(" llama -ngl\n") && !ran.stdout.contains(port), "{}{}", ran.stdout, ran.stderr);
    assert!(job.path("home/.cache/tokenmill/prefixes").is_dir());
}

#[test]
fn sigterm_reaches_the_agent() {
    let server = Server::saying(&["Done."], &[]);
    let job = Job::new("");
    // It signals its parent, and exits with 9 if the signal comes back.
    job.write(
        "aider",
        "#!/bin/sh\ntrap 'exit 9' TERM\n/bin/sleep 1\nkill $PPID\nfor _ in 1 2 3 4 5 6 7 8 9; do /bin/sleep 1; done\n",
    );
    fs::set_permissions(job.path("aider"), fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = tokenmill(&["launch", "aider", "--port", server.address.rsplit(':').next().unwrap()]);
    command.env("PATH", job.path(""));
    assert_eq!(feed(command, "").code, Some(9));
}

#[test]
fn an_agent_that_is_missing_is_named_before_any_download() {
    feed(tokenmill(&["launch", "codex"]), "").refused(1, "npm install");
}

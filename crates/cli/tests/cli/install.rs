//! What an installed program offers before it has a model.

use crate::*;

#[test]
fn the_version_names_the_kernels_that_run() {
    let reply = feed(tokenmill(&["run", "-m", &tiny("llama"), "--json", "--max-tokens", "1", "mill"]), "").json();
    let expected =
        format!("tokenmill {} ({} kernels)\n", env!("CARGO_PKG_VERSION"), reply["kernels"].as_str().unwrap());
    assert_eq!(feed(tokenmill(&["--version"]), "").text(), expected);
}

#[test]
fn each_shell_gets_the_commands_and_their_options() {
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        let ran = feed(tokenmill(&["completions", shell]), "");
        assert!(["transcribe", "shard", "api-key"].iter().all(|word| ran.text().contains(word)), "{shell}");
    }
    feed(tokenmill(&["completions", "dos"]), "").refused(2, "bash");
}

#[test]
#[cfg(unix)]
fn bash_completes_an_option() {
    let script = feed(tokenmill(&["completions", "bash"]), "").stdout;
    let mut bash = Command::new("bash");
    bash.stdin(Stdio::piped()).stdout(Stdio::piped());
    let ask =
        "COMP_WORDS=(tokenmill batch --sh) COMP_CWORD=2; _tokenmill tokenmill --sh batch; echo \"${COMPREPLY[@]}\"";
    assert_eq!(feed(bash, script + ask).text(), "--shard\n");
}

//! `tokenmill completions`: a script for a shell.

use clap_complete::Shell;

use crate::{failure::Outcome, output};

#[derive(clap::Args)]
#[command(after_help = "\
To load it in every shell, add one of these lines to the shell's start-up file:
  bash        eval \"$(tokenmill completions bash)\"
  zsh         eval \"$(tokenmill completions zsh)\"      (after compinit)
  fish        tokenmill completions fish | source
  powershell  tokenmill completions powershell | Out-String | Invoke-Expression
  elvish      eval (tokenmill completions elvish | slurp)")]
pub struct Args {
    /// The shell that will read the script
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(args: &Args, mut program: clap::Command) -> Outcome {
    // The generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut program, "tokenmill", &mut script);
    // The generated script knows commands and options. These add the names of models, which change.
    let models = match args.shell {
        Shell::Bash => include_str!("completions/models.bash"),
        Shell::Zsh => include_str!("completions/models.zsh"),
        Shell::Fish => include_str!("completions/models.fish"),
        _ => "",
    };
    output::print(&format!("{}{models}", String::from_utf8_lossy(&script)))
}

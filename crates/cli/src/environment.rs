//! Gives each option of `serve` an environment variable: `--cache-dir` has `TOKENMILL_CACHE_DIR`. Other commands
//! read those that say where the models and the server are.

use std::{
    env,
    ffi::{OsStr, OsString},
};

use clap::{
    Arg, ArgAction, ArgMatches, Command,
    builder::BoolishValueParser,
    error::{ContextKind, Error},
    parser::ValueSource,
};

const SERVE: &str = "serve";

/// A key may hold a comma, so this variable is never split into a list.
const API_KEY: &str = "api-key";

fn variable(option: &str) -> String {
    format!("TOKENMILL_{}", option.replace('-', "_").to_uppercase())
}

/// Whether a variable's value should be treated as if the variable were unset.
fn is_ignored(option: &str, value: &OsStr) -> bool {
    match option {
        // An empty key must reach the parser and fail there, or the server would start without one.
        API_KEY | "api-key-file" => false,
        // Kubernetes sets this for a Service that is named tokenmill.
        "port" if value.as_encoded_bytes().starts_with(b"tcp://") => true,
        _ => value.is_empty(),
    }
}

fn has_variable(command: &str, option: &str) -> bool {
    match command {
        SERVE => true,
        "ps" | "stop" => matches!(option, "host" | "port" | API_KEY),
        _ => option == "models-dir",
    }
}

fn with_variables(command: Command) -> Command {
    let name = command.get_name().to_owned();
    command.mut_args(|arg| with_variable(&name, arg))
}

fn with_variable(command: &str, arg: Arg) -> Arg {
    let Some(option) = arg.get_long().filter(|option| has_variable(command, option)) else { return arg };
    let name = variable(option);
    if env::var_os(&name).is_some_and(|value| is_ignored(option, &value)) {
        return arg;
    }
    let arg = arg.env(&*name.leak()).hide_env_values(true);
    if matches!(arg.get_action(), ArgAction::SetTrue) { arg.value_parser(BoolishValueParser::new()) } else { arg }
}

/// Parses the arguments of the process. One on the command line wins over its variable.
pub fn matches(command: Command, words: &[OsString]) -> Result<ArgMatches, Error> {
    let command = command.mut_subcommands(with_variables);
    let matches = command.clone().try_get_matches_from(words)?;
    let Some((name, given)) = matches.subcommand() else { return Ok(matches) };
    // Commas separate the items of a list only in a variable. On the command line, a file's name may contain one.
    let with_commas = |arg: Arg| {
        let is_list = matches!(arg.get_action(), ArgAction::Append) && arg.get_long() != Some(API_KEY);
        let is_from_variable = is_list && given.value_source(arg.get_id().as_str()) == Some(ValueSource::EnvVariable);
        if name == SERVE && arg.get_long() == Some("model") && given.contains_id("model_word") {
            return arg.env(None);
        }
        if is_from_variable { arg.value_delimiter(',') } else { arg }
    };
    command.mut_subcommand(name, |chosen| chosen.mut_args(with_commas)).try_get_matches_from(words)
}

/// The name of the variable that supplied the value which `error` is about, if a variable did.
pub fn variable_at_fault(error: &Error) -> Option<String> {
    let usage = error.get(ContextKind::InvalidArg)?.to_string();
    let flag = usage.split(' ').next()?;
    let is_given = |flag: &str| env::args_os().any(|arg| arg.to_string_lossy().split('=').next() == Some(flag));
    let name = variable(flag.strip_prefix("--")?);
    (is_given(SERVE) && !is_given(flag) && env::var_os(&name).is_some()).then_some(name)
}

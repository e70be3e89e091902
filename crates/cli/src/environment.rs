//! Gives each option of `serve` an environment variable: `--cache-dir` has `TOKENMILL_CACHE_DIR`.

use std::{env, ffi::OsStr};

use clap::{
    Arg, ArgAction, ArgMatches, Command,
    builder::BoolishValueParser,
    error::{ContextKind, Error},
    parser::ValueSource,
};

const SERVE: &str = "serve";

/// A key may hold a comma, so this variable is no list.
const API_KEY: &str = "api-key";

fn variable(option: &str) -> String {
    format!("TOKENMILL_{}", option.replace('-', "_").to_uppercase())
}

/// Whether a variable is set, but is no setting of ours.
fn is_ignored(option: &str, value: &OsStr) -> bool {
    match option {
        // An empty key is an error, since the server would otherwise start without one.
        API_KEY | "api-key-file" => false,
        // Kubernetes sets this for a Service that is named tokenmill.
        "port" if value.as_encoded_bytes().starts_with(b"tcp://") => true,
        _ => value.is_empty(),
    }
}

fn with_variable(arg: Arg) -> Arg {
    let Some(option) = arg.get_long() else { return arg };
    let name = variable(option);
    if env::var_os(&name).is_some_and(|value| is_ignored(option, &value)) {
        return arg;
    }
    let arg = arg.env(&*name.leak()).hide_env_values(true);
    if matches!(arg.get_action(), ArgAction::SetTrue) { arg.value_parser(BoolishValueParser::new()) } else { arg }
}

/// Parses the arguments of the process. One on the command line wins over its variable.
pub fn matches(command: Command) -> Result<ArgMatches, Error> {
    let command = command.mut_subcommand(SERVE, |serve| serve.mut_args(with_variable));
    let matches = command.clone().try_get_matches()?;
    let Some(given) = matches.subcommand_matches(SERVE) else { return Ok(matches) };
    // Commas part the items of a list only in a variable. On the command line, one may be in a file's name.
    let with_commas = |arg: Arg| {
        let is_list = matches!(arg.get_action(), ArgAction::Append) && arg.get_long() != Some(API_KEY);
        let is_from_variable = is_list && given.value_source(arg.get_id().as_str()) == Some(ValueSource::EnvVariable);
        if is_from_variable { arg.value_delimiter(',') } else { arg }
    };
    command.mut_subcommand(SERVE, |serve| serve.mut_args(with_commas)).try_get_matches()
}

/// The variable that gave the value which an error is about, if one did.
pub fn variable_at_fault(error: &Error) -> Option<String> {
    let usage = error.get(ContextKind::InvalidArg)?.to_string();
    let flag = usage.split(' ').next()?;
    let is_given = |flag: &str| env::args_os().any(|arg| arg.to_string_lossy().split('=').next() == Some(flag));
    let name = variable(flag.strip_prefix("--")?);
    (is_given(SERVE) && !is_given(flag) && env::var_os(&name).is_some()).then_some(name)
}

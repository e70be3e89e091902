//! `tokenmill launch`: runs a coding agent on a local model. The agent is pointed at the server through its environment
//! and flags, and none of its config files is touched.

mod agents;
mod server;

use std::{ffi::OsString, process::ExitStatus};

use clap::builder::NonEmptyStringValueParser;
use tokenmill_core::error;

use self::{
    agents::Agent,
    server::{Endpoint, OwnServer},
};
use super::models::ModelListArgs;
use crate::{
    failure::{Failure, Outcome},
    output, signals,
};

/// An agent's first prompt alone can have 15,000 tokens.
const USEFUL_CONTEXT: usize = 32_768;

#[derive(clap::Args)]
#[command(
    after_help = "A server that is already running on --port is used if it has the model, and no option says how to load it.\n\
    Otherwise one is started for as long as the agent runs. Its prompts are cached on disk, by default in\n\
    ~/.cache/tokenmill/prefixes, so that the agent's long system prompt is computed only once."
)]
pub struct Args {
    /// The agent, which must be installed
    #[arg(ignore_case = true)]
    agent: Agent,
    /// Where to look for a running `tokenmill serve`
    #[arg(long, default_value_t = 8080, env = "TOKENMILL_PORT")]
    port: u16,
    /// The key of that server, if it needs one
    #[arg(long, value_name = "KEY", env = "TOKENMILL_API_KEY", hide_env_values = true, value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    #[command(flatten)]
    models: ModelListArgs,
    /// Arguments for the agent
    #[arg(last = true, value_name = "ARGS")]
    agent_args: Vec<OsString>,
}

pub fn run(args: Args) -> Outcome {
    let Args { agent, port, api_key, models, agent_args } = args;
    let program = which::which(agent.program())
        .map_err(|_| error!(Io, "`{}` is not on the PATH; install it with: {}", agent.program(), agent.installer()))?;
    let (endpoint, mut own_server) = match Endpoint::of_running_server(port, api_key, &models) {
        Some(endpoint) => (endpoint, None),
        None => OwnServer::start(&models).map(|(endpoint, server)| (endpoint, Some(server)))?,
    };
    if endpoint.context < USEFUL_CONTEXT {
        let context = endpoint.context;
        output::warn(&[format!(
            "{} has a context of {context} tokens, and agents need about {USEFUL_CONTEXT}; raise --context, or give another with -m",
            endpoint.model
        )]);
    }

    let mut launch = agent.launch(&program, &endpoint)?;
    launch.command.args(agent_args);
    let status = signals::ignoring(|| {
        let mut child = launch.command.spawn()?;
        signals::forward_to(&child);
        if let Some(server) = &mut own_server {
            server.log_to_file();
        }
        child.wait()
    });
    if let Some(server) = own_server {
        server.stop();
    }
    match exit_code(status.map_err(|cause| tokenmill::Error::io("run", &program, &cause))?) {
        0 => Ok(()),
        code => Err(Failure::Exit(code)),
    }
}

/// The agent's exit code, or as in a shell 128 plus the signal that ended it.
fn exit_code(status: ExitStatus) -> u8 {
    #[cfg(unix)]
    if let Some(signal) = std::os::unix::process::ExitStatusExt::signal(&status) {
        return 128 + signal as u8;
    }
    status.code().and_then(|code| code.try_into().ok()).unwrap_or(1)
}

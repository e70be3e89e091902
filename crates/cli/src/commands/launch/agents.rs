//! How each agent is pointed at a server.

use std::{env, io::Write, path::Path, process::Command, time::Duration};

use clap::ValueEnum;
use serde_json::{Map, Value, json};
use tempfile::NamedTempFile;
use tokenmill::Result;
use tokenmill_core::error;

use super::server::Endpoint;

/// On a CPU, the first token of a long prompt can take longer than agents wait by default.
const PATIENCE: Duration = Duration::from_secs(60 * 60);

/// The most that an agent reserves for a reply.
const MAX_OUTPUT_TOKENS: usize = 32_000;

#[derive(Clone, Copy, ValueEnum)]
pub enum Agent {
    /// Claude Code
    Claude,
    /// OpenAI's Codex CLI
    Codex,
    /// opencode
    Opencode,
    /// aider
    Aider,
}

/// An agent that is ready to start.
pub struct Launch {
    pub command: Command,
    /// A file that the command names, which must outlive the agent.
    _file: Option<NamedTempFile>,
}

impl Agent {
    pub fn program(self) -> &'static str {
        match self {
            Self::Claude => "claude",
            Self::Codex => "codex",
            Self::Opencode => "opencode",
            Self::Aider => "aider",
        }
    }

    pub fn installer(self) -> &'static str {
        match self {
            Self::Claude => "npm install -g @anthropic-ai/claude-code",
            Self::Codex => "npm install -g @openai/codex",
            Self::Opencode => "npm install -g opencode-ai",
            Self::Aider => "pipx install aider-chat",
        }
    }

    pub fn launch(self, program: &Path, endpoint: &Endpoint) -> Result<Launch> {
        let mut command = Command::new(program);
        bypass_proxies(&mut command);
        let mut file = None;
        match self {
            Self::Claude => claude(&mut command, endpoint),
            Self::Codex => codex(&mut command, endpoint),
            Self::Opencode => opencode(&mut command, endpoint)?,
            Self::Aider => file = Some(aider(&mut command, endpoint)?),
        }
        Ok(Launch { command, _file: file })
    }
}

/// Keeps the user's code from going to a proxy on its way to the server.
fn bypass_proxies(command: &mut Command) {
    let names = ["NO_PROXY", "no_proxy"];
    let listed = names.iter().filter_map(|name| env::var(name).ok()).filter(|hosts| !hosts.is_empty());
    let mut hosts = Vec::from_iter(listed);
    hosts.dedup();
    if !hosts.iter().any(|hosts| hosts == "*") {
        hosts.push("127.0.0.1".into());
        command.envs(names.map(|name| (name, hosts.join(","))));
    }
}

fn max_output_tokens(endpoint: &Endpoint) -> usize {
    (endpoint.context / 4).min(MAX_OUTPUT_TOKENS)
}

fn claude(command: &mut Command, endpoint: &Endpoint) {
    const MODELS: [&str; 7] = [
        "ANTHROPIC_MODEL",
        "ANTHROPIC_DEFAULT_FABLE_MODEL",
        "ANTHROPIC_DEFAULT_OPUS_MODEL",
        "ANTHROPIC_DEFAULT_SONNET_MODEL",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL",
        "ANTHROPIC_SMALL_FAST_MODEL",
        "CLAUDE_CODE_SUBAGENT_MODEL",
    ];
    const TIMEOUTS: [&str; 3] =
        ["API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS", "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS"];
    // These would send the requests to a cloud, or the user's real key to the server.
    const CLEARED: [&str; 4] =
        ["CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY", "ANTHROPIC_API_KEY"];

    let mut variables = vec![
        ("ANTHROPIC_BASE_URL", endpoint.url.clone()),
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", endpoint.context.to_string()),
        ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", max_output_tokens(endpoint).to_string()),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1".into()),
    ];
    variables.extend(MODELS.map(|name| (name, endpoint.model.clone())));
    variables.extend(TIMEOUTS.map(|name| (name, PATIENCE.as_millis().to_string())));
    variables.extend(CLEARED.map(|name| (name, String::new())));
    // The `env` of a user's settings file wins over the environment, and `--settings` wins over both. The key stays off the
    // command line, which other users can read.
    let settings = json!({"env": Value::from_iter(variables.clone())});
    command.envs(variables).env("ANTHROPIC_AUTH_TOKEN", &endpoint.key).args(["--settings", &settings.to_string()]);
}

fn codex(command: &mut Command, endpoint: &Endpoint) {
    const KEY_VARIABLE: &str = "TOKENMILL_AGENT_KEY";
    let overrides = [
        ("model", json!(endpoint.model)),
        ("model_provider", json!("tokenmill")),
        ("model_context_window", json!(endpoint.context)),
        ("model_auto_compact_token_limit", json!(endpoint.context - max_output_tokens(endpoint))),
        ("model_providers.tokenmill.name", json!("Tokenmill")),
        ("model_providers.tokenmill.base_url", json!(format!("{}/v1", endpoint.url))),
        ("model_providers.tokenmill.wire_api", json!("responses")),
        ("model_providers.tokenmill.env_key", json!(KEY_VARIABLE)),
        ("model_providers.tokenmill.stream_idle_timeout_ms", json!(PATIENCE.as_millis() as u64)),
    ];
    for (key, value) in overrides {
        // JSON's strings and integers are valid TOML.
        command.args(["-c", &format!("{key}={value}")]);
    }
    command.env(KEY_VARIABLE, &endpoint.key);
}

fn opencode(command: &mut Command, endpoint: &Endpoint) -> Result<()> {
    const VARIABLE: &str = "OPENCODE_CONFIG_CONTENT";
    let given = env::var(VARIABLE).ok().filter(|text| !text.trim().is_empty());
    let mut config: Map<String, Value> = serde_json::from_str(given.as_deref().unwrap_or("{}"))
        .map_err(|cause| error!(InvalidInput, "{VARIABLE} is not a JSON object ({cause}); correct or unset it"))?;
    let model = format!("tokenmill/{}", endpoint.model);
    let provider = json!({
        "npm": "@ai-sdk/openai-compatible",
        "name": "Tokenmill",
        "options": {"baseURL": format!("{}/v1", endpoint.url), "apiKey": endpoint.key, "timeout": false, "chunkTimeout": PATIENCE.as_millis() as u64},
        "models": {&endpoint.model: {
            "limit": {"context": endpoint.context, "output": max_output_tokens(endpoint)},
            "options": {"move_env_block": true},
        }},
    });
    // Without the last two, titles and summaries would come from a hosted model.
    let ours = [
        ("provider", json!({"tokenmill": provider})),
        ("model", json!(model)),
        ("small_model", json!(model)),
        ("enabled_providers", json!(["tokenmill"])),
    ];
    config.extend(ours.map(|(key, value)| (key.to_owned(), value)));
    command.env(VARIABLE, Value::from(config).to_string());
    Ok(())
}

/// Returns the file from which aider learns the context length.
fn aider(command: &mut Command, endpoint: &Endpoint) -> Result<NamedTempFile> {
    let model = format!("openai/{}", endpoint.model);
    let metadata = json!({&model: {
        "litellm_provider": "openai",
        "mode": "chat",
        "max_input_tokens": endpoint.context,
        "max_output_tokens": max_output_tokens(endpoint),
    }});
    let written = NamedTempFile::new().and_then(|mut file| write!(file, "{metadata}").map(|()| file));
    let file = written.map_err(|cause| error!(Io, "cannot write a temporary file: {cause}"))?;
    let url = format!("{}/v1", endpoint.url);
    command.args(["--model", &model, "--weak-model", &model, "--editor-model", &model, "--openai-api-base", &url]);
    command.args(["--timeout", &PATIENCE.as_secs().to_string(), "--model-metadata-file"]).arg(file.path());
    command.env("OPENAI_API_KEY", &endpoint.key).env("OPENAI_API_BASE", &url).env("OPENAI_BASE_URL", &url);
    Ok(file)
}

//! `tokenmill ps` and `tokenmill stop`: the models that a running server has loaded.

use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use indicatif::{HumanBytes, HumanDuration};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokenmill_core::{ensure, error};

use crate::{
    failure::Outcome,
    output::{self, note},
};

const TIMEOUT: Duration = Duration::from_secs(30);

/// A model that expires later than this stays loaded.
const FOR_EVER: Duration = Duration::from_secs(20 * 365 * 86_400);

#[derive(clap::Args)]
struct ServerArgs {
    /// The address of the server
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// Its port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Its key, if it needs one
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
}

impl ServerArgs {
    /// Gets a route, or posts a body to it.
    fn call(&self, path: &str, body: Option<Value>) -> Outcome<Value> {
        let address = match self.host.trim_matches(['[', ']']) {
            "0.0.0.0" | "::" => format!("http://127.0.0.1:{}", self.port),
            host if host.contains(':') => format!("http://[{host}]:{}", self.port),
            host => format!("http://{host}:{}", self.port),
        };
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).timeout_global(Some(TIMEOUT));
        let agent = config.http_status_as_error(false).build().new_agent();
        let url = format!("{address}{path}");
        let key = self.api_key.as_deref().unwrap_or_default();
        let response = match body {
            Some(body) => agent.post(url).header("x-api-key", key).send(body.to_string()),
            None => agent.get(url).header("x-api-key", key).call(),
        };
        let unreachable = |cause: &dyn std::fmt::Display| {
            error!(Io, "no server answers at {address} ({cause}); start `tokenmill serve`, or give its --port")
        };
        let mut response = response.map_err(|cause| unreachable(&cause))?;
        ensure!(response.status() != 401, Io, "the server at {address} needs a key; give it with --api-key");
        let text = response.body_mut().read_to_string().map_err(|cause| unreachable(&cause))?;
        let answer: Value = serde_json::from_str(&text).map_err(|cause| unreachable(&cause))?;
        ensure!(response.status().is_success(), Io, "{}", answer["error"].as_str().unwrap_or(&text));
        Ok(answer)
    }
}

#[derive(clap::Args)]
pub struct PsArgs {
    /// Print a JSON array, with the fields of Ollama's /api/ps
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerArgs,
}

pub fn ps(args: &PsArgs) -> Outcome {
    let answer = args.server.call("/api/ps", None)?;
    if args.json {
        return output::print_line(&answer["models"]);
    }
    let rows = Vec::from_iter(answer["models"].as_array().into_iter().flatten().map(row));
    if rows.is_empty() {
        note!("No model is loaded.");
    }
    output::print_table(&rows)
}

fn row(model: &Value) -> [String; 5] {
    let name = model["name"].as_str().unwrap_or_default();
    let size = model["size"].as_u64().unwrap_or(0);
    let device = match model["size_vram"].as_u64().unwrap_or(0) {
        0 => "cpu",
        on_gpu if on_gpu < size => "cpu and gpu",
        _ => "gpu",
    };
    let expires = model["expires_at"].as_str().and_then(|time| time.parse::<Timestamp>().ok());
    let time_left = expires.map(|time| Duration::try_from(time.duration_since(Timestamp::now())).unwrap_or_default());
    let until = match time_left.filter(|&left| left < FOR_EVER) {
        Some(left) => format!("unloads in {}", HumanDuration(left)),
        None => "stays loaded".to_owned(),
    };
    [
        name.strip_suffix(":latest").unwrap_or(name).to_owned(),
        HumanBytes(size).to_string(),
        device.to_owned(),
        format!("context {}", model["context_length"]),
        until,
    ]
}

#[derive(clap::Args)]
pub struct StopArgs {
    /// The models to unload; each first finishes the requests that it has
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    #[command(flatten)]
    server: ServerArgs,
}

pub fn stop(args: &StopArgs) -> Outcome {
    for name in &args.models {
        let answer = args.server.call("/api/generate", Some(json!({"model": name, "keep_alive": 0})))?;
        ensure!(
            answer["done_reason"] == "unload",
            Runtime,
            "{name} stays loaded, since the server was started with it; stop the server instead"
        );
    }
    Ok(())
}

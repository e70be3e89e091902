//! Finds a running server for an agent, or starts one in this process.

use std::{
    fs::File,
    net::{Ipv4Addr, TcpListener},
    sync::Arc,
    thread::JoinHandle,
    time::Duration,
};

use futures_util::stream;
use serde_json::Value;
use tokenmill::Error;
use tokenmill_core::{ensure, error};
use tokenmill_server::{AccessControl, ApiKeys, ModelKind, Registry, Server, Signal};
use tokio::sync::mpsc;

use crate::{
    commands::models::ModelListArgs,
    failure::Outcome,
    log::{self, ServerLogger},
    output::{self, note},
    permissions::Readers,
};

/// An agent runs subagents, and asks for titles beside its main request.
const PARALLEL: usize = 8;
const QUEUE: usize = 256;

const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a running server may take to say what it is.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// Agents insist on some key.
const NO_KEY: &str = "none";

/// What an agent needs to know of its server.
pub struct Endpoint {
    /// The address, without a path.
    pub url: String,
    pub key: String,
    pub model: String,
    pub context: usize,
}

impl Endpoint {
    /// The Tokenmill server on this port of the loopback interface, if it has the model that is asked for.
    pub fn of_running_server(port: u16, key: Option<String>, models: &ModelListArgs) -> Option<Self> {
        if models.has_loading_options() || models.model.len() > 1 {
            return None;
        }
        let url = format!("http://{}:{port}", Ipv4Addr::LOCALHOST);
        let key = key.unwrap_or_else(|| NO_KEY.into());
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).timeout_global(Some(PROBE_TIMEOUT));
        let request = config.build().new_agent().get(format!("{url}/props")).header("x-api-key", &key);
        let request = request.query_pairs(models.model.iter().map(|path| ("model", path.to_string_lossy())));
        let response = request.call();
        if matches!(response, Err(ureq::Error::StatusCode(401))) {
            output::warn(&[format!("the server at {url} is not used, since it needs a key; give that with --api-key")]);
        }
        let props: Value = serde_json::from_str(&response.ok()?.body_mut().read_to_string().ok()?).ok()?;
        if !props["build_info"].as_str()?.starts_with("tokenmill") || props["chat_template"] == "" {
            return None;
        }
        let model = props["model_alias"].as_str()?.to_owned();
        let context = props["default_generation_settings"]["n_ctx"].as_u64()? as usize;
        note!("Using {model} on the server at {url}");
        if props["disk_cache"] != true {
            output::warn(&[
                "that server has no --cache-dir, so it computes the agent's prompt again after each restart".into(),
            ]);
        }
        Some(Self { url, key, model, context })
    }
}

/// A server on a free port of the loopback interface.
pub struct OwnServer {
    server: Arc<Server>,
    thread: JoinHandle<()>,
    /// Dropping it shuts the server down.
    signals: mpsc::Sender<Signal>,
    log_file: Option<File>,
}

impl OwnServer {
    pub fn start(models: &ModelListArgs) -> Outcome<(Endpoint, Self)> {
        let folder = tokenmill_core::user_folders::cache()?;
        let mut options = models.server_options(PARALLEL);
        options.cache_dir.get_or_insert_with(|| folder.join("prefixes"));
        ensure!(options.lora.len() < 2, InvalidInput, "an agent uses one model; give one --lora");
        let loaded = models.load(models.names()?, options, PARALLEL + QUEUE, |_, _| Ok(()))?;
        let writers = loaded.iter().filter(|served| served.kind() == ModelKind::Text);
        let served = writers.min_by_key(|served| served.parent.is_none());
        let served =
            served.ok_or_else(|| error!(InvalidInput, "an agent needs a model that writes text; give one with -m"))?;
        ensure!(
            served.model.info().has_chat_template,
            InvalidInput,
            "{} has no chat template; give one with --chat-template",
            served.name
        );

        let cannot_serve = |cause| error!(Io, "cannot start a server: {cause}");
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(cannot_serve)?;
        let endpoint = Endpoint {
            url: format!("http://{}", listener.local_addr().map_err(cannot_serve)?),
            key: NO_KEY.into(),
            model: served.name.clone(),
            context: served.model.info().context,
        };
        let log_path = folder.join("launch.log");
        let log_file = Readers::Owner.file_options().write(true).create(true).truncate(true).open(&log_path);
        let log_file = log_file.map_err(|cause| Error::io("write", &log_path, &cause))?;

        let access = AccessControl::new(ApiKeys::new(&[], None)?, &[], &[], true);
        let server = Arc::new(Server::new(access, CLIENT_TIMEOUT, &ServerLogger));
        tokenmill_core::handle_sigbus();
        server.open(Registry::fixed(loaded));
        let (signals, mut receiver) = mpsc::channel(1);
        let received = move || Ok(stream::poll_fn(move |context| receiver.poll_recv(context)));
        let thread = tokenmill_server::listen(server.clone(), listener, received, || {}).map_err(cannot_serve)?;
        note!("Serving at {}, with the log in {}", endpoint.url, log_path.display());
        Ok((endpoint, Self { server, thread, signals, log_file: Some(log_file) }))
    }

    /// From now on, leaves the terminal to the agent.
    pub fn log_to_file(&mut self) {
        self.log_file.take().into_iter().for_each(log::start_in_file);
    }

    /// Returns once the disk cache has been written.
    pub fn stop(self) {
        drop(self.signals);
        let _ = self.thread.join();
        drop(self.server);
    }
}

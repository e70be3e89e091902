//! `tokenmill serve`: hands the server the models that were named, or else all those on the machine.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    path::{Path, PathBuf},
    process,
    sync::Arc,
    time::Duration,
};

use clap::{builder::NonEmptyStringValueParser, value_parser};
use tokenmill_core::{ensure, error};
use tokenmill_server::{AccessControl, ApiKeys, Catalog, KeepAlive, Registry, Server};

use super::{models::ModelListArgs, serve_config::ServeConfig};
use crate::{
    failure::Outcome,
    log::{self, Format, Level, ServerLogger},
    output::{self, note},
    signals,
};

const MODEL_HELP: &str = "A model to load at the start and keep loaded: a file, a folder, a listed name or a hub name; may be \
                          repeated [default: every model on this machine, loaded at its first request]";

#[derive(clap::Args)]
#[command(mut_arg("model", |arg| arg.help(MODEL_HELP)))]
#[command(
    after_help = "Point OpenAI clients at http://HOST:PORT/v1, and Anthropic, Ollama and llama.cpp clients at http://HOST:PORT.\n\
    That address also has a chat page. It is printed on stdout when the server is ready.\n\
    In an environment variable, commas part the items of a list, and a switch is 1 or 0."
)]
pub struct Args {
    /// The model to serve, as with --model
    #[arg(value_name = "MODEL")]
    model_word: Option<PathBuf>,
    /// A TOML file that gives models their own names, options, system prompts and sampling
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How long a model that was loaded on request stays after its last one, such as 30s or 1h; -1 is for ever [default: 5m]
    #[arg(long, value_name = "TIME")]
    keep_alive: Option<KeepAlive>,
    /// The address to listen on; 0.0.0.0 opens the server to the network, and needs a key or --no-key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The most replies of one model that are generated at once
    #[arg(long, value_name = "N", default_value_t = 8)]
    parallel: usize,
    /// The most replies of one model that may wait; more are refused with 429
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u16).range(..=2048))]
    queue: u16,
    /// How long a client may take to send a request, or leave a reply unread
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = value_parser!(u32).range(1..))]
    client_timeout: u32,
    /// Drop the oldest turns of a chat, or the end of a text to embed, that does not fit in the context, unless a request says otherwise
    #[arg(long)]
    truncate: bool,
    /// A key that a request must bring; may be repeated, and different keys share no cached prompts
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new(), help_heading = "Access")]
    api_key: Vec<String>,
    /// A file with NAME KEY on each line; logs and metrics carry the names, and SIGHUP reads it again
    #[arg(long, value_name = "FILE", help_heading = "Access")]
    api_key_file: Option<PathBuf>,
    /// Let anyone on the network use the server without a key
    #[arg(long, help_heading = "Access")]
    no_key: bool,
    /// Let web pages from this origin, such as http://localhost:3000, or * for any, use the server; may be repeated
    #[arg(long, value_name = "ORIGIN", help_heading = "Access")]
    allow_origin: Vec<String>,
    /// Answer to this host name too, as behind a proxy; may be repeated
    #[arg(long, value_name = "NAME", help_heading = "Access")]
    allow_host: Vec<String>,
    /// The form of the lines on stderr
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true, help_heading = "Log")]
    log_format: Format,
    /// What is logged: warn adds refused requests to errors, info all requests, and debug their arrivals too
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true, help_heading = "Log")]
    log_level: Level,
    #[command(flatten)]
    models: ModelListArgs,
}

pub fn run(mut args: Args) -> Outcome {
    args.models.model.splice(..0, args.model_word.take());
    log::start(args.log_format, args.log_level);
    let names = args.models.names()?;
    let is_fixed = args.models.names_a_model();
    ensure!(
        !is_fixed || (args.config.is_none() && args.keep_alive.is_none()),
        InvalidInput,
        "--config and --keep-alive are for models that load on request; drop them, or drop --model, --name, --lora, --tokenizer and --chat-template"
    );
    let keep_alive = args.keep_alive.unwrap_or(KeepAlive::USUAL);
    let config = match &args.config {
        Some(path) => ServeConfig::read(path, &args.models, args.parallel, keep_alive)?,
        None => ServeConfig { models: Vec::new(), discovers: true },
    };
    let keys = ApiKeys::new(&args.api_key, args.api_key_file.as_deref())?;
    ensure!(
        !(args.no_key && keys.are_required()),
        InvalidInput,
        "--no-key contradicts --api-key and --api-key-file; drop one, or unset its TOKENMILL_ variable"
    );
    if let Some(origin) = args.allow_origin.iter().find(|origin| *origin != "*" && !origin.contains("://")) {
        return Err(error!(
            InvalidInput,
            "--allow-origin {origin} lacks its scheme; write it as in http://localhost:3000"
        )
        .into());
    }
    // Bind first, so that a port that is in use is reported before a long load.
    let host = args.host.trim_matches(['[', ']']);
    let port = args.port;
    let bound = TcpListener::bind((host, port)).and_then(|listener| Ok((listener.local_addr()?, listener)));
    let (address, listener) =
        bound.map_err(|cause| error!(Io, "cannot listen on {host}, port {port}: {cause}; change --host or --port"))?;
    let is_loopback = address.ip().to_canonical().is_loopback();
    ensure!(
        is_loopback || keys.are_required() || args.no_key,
        InvalidInput,
        "--host {host} opens the server to the network; give --api-key, TOKENMILL_API_KEY or --api-key-file, or --no-key to let anyone use it"
    );

    // The port answers while the models load, so that a probe can tell a slow start from a hang.
    let access = AccessControl::new(keys, &args.allow_origin, &args.allow_host, is_loopback);
    let server = Server::new(access, Duration::from_secs(args.client_timeout.into()), &ServerLogger);
    let server = Arc::new(server.truncating(args.truncate));
    let serving = tokenmill_server::listen(server.clone(), listener, signals::server_signals, exit_while_loading)
        .map_err(|cause| error!(Runtime, "cannot serve: {cause}"))?;

    let options = args.models.server_options(args.parallel);
    let capacity = args.parallel + usize::from(args.queue);
    let models = if is_fixed {
        Registry::fixed(args.models.load(names, options, capacity, |_, _| Ok(()))?)
    } else {
        // Each model opens the folder only when it loads.
        if let Some(folder) = &options.cache_dir {
            let nearest = folder.ancestors().find(|ancestor| ancestor.exists());
            ensure!(
                nearest.is_none_or(Path::is_dir),
                Io,
                "--cache-dir {} cannot be a folder; give another",
                folder.display()
            );
        }
        let catalog = Catalog::new(config.models, config.discovers, options, keep_alive, &ServerLogger)?;
        match catalog.prepare()? {
            0 => note!("There is no model to serve yet. `tokenmill pull` downloads one."),
            1 => note!("Serving 1 model, which loads at its first request"),
            count => note!("Serving {count} models, each of which loads at its first request"),
        }
        Registry::on_request(catalog, capacity, &ServerLogger)
            .map_err(|cause| error!(Runtime, "cannot serve: {cause}"))?
    };
    tokenmill_core::handle_sigbus();
    server.open(models);

    let local = if address.ip().is_unspecified() {
        SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), address.port())
    } else {
        address
    };
    note!("Ready. Chat at http://{local}/ or point an OpenAI client at http://{local}/v1");
    log::flush();
    // Whoever started the server may have closed its stdout.
    let _ = output::print_line(format!("http://{address}"));
    Ok(serving.join().map_err(|_| error!(Runtime, "the server met a fault, and has stopped"))?)
}

/// A load cannot be interrupted, and there is no request to finish yet, so the process just ends.
fn exit_while_loading() {
    log::flush();
    process::exit(0);
}

//! `tokenmill serve`: loads the models, and hands them to the server.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    time::Duration,
};

use clap::{builder::NonEmptyStringValueParser, value_parser};
use tokenmill_core::{ensure, error};

use super::models::{CACHE_MEMORY, Models};
use crate::{
    Outcome,
    output::{self, note},
    server::{self, Guard, Server},
};

#[derive(clap::Args)]
#[command(
    after_help = "Point OpenAI clients at http://HOST:PORT/v1, and Anthropic and Ollama clients at http://HOST:PORT.\n\
    That address also has a chat page. It is printed on stdout when the server is ready."
)]
pub struct Args {
    /// The address to listen on; 0.0.0.0 opens the server to the network, and needs --api-key or --no-key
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
    /// A key that a request must bring; may be repeated, and different keys share no cached prompts
    #[arg(long, value_name = "KEY", env = "TOKENMILL_API_KEY", hide_env_values = true, value_parser = NonEmptyStringValueParser::new(), help_heading = "Access")]
    api_key: Vec<String>,
    /// Let anyone on the network use the server without a key
    #[arg(long, conflicts_with = "api_key", help_heading = "Access")]
    no_key: bool,
    /// Let web pages from this origin, such as http://localhost:3000, or * for any, use the server; may be repeated
    #[arg(long, value_name = "ORIGIN", help_heading = "Access")]
    allow_origin: Vec<String>,
    /// Answer to this host name too, as behind a proxy; may be repeated
    #[arg(long, value_name = "NAME", help_heading = "Access")]
    allow_host: Vec<String>,
    #[command(flatten)]
    models: Models,
}

pub fn run(args: &Args) -> Outcome {
    let names = args.models.names()?;
    if let Some(origin) = args.allow_origin.iter().find(|origin| *origin != "*" && !origin.contains("://")) {
        return Err(error!(
            InvalidInput,
            "--allow-origin {origin} lacks its scheme; write it as in http://localhost:3000"
        )
        .into());
    }
    // The port is taken first, so that a clash shows before a long load.
    let (host, port) = (args.host.trim_matches(['[', ']']), args.port);
    let bound = TcpListener::bind((host, port)).and_then(|listener| Ok((listener.local_addr()?, listener)));
    let (address, listener) =
        bound.map_err(|cause| error!(Io, "cannot listen on {host}, port {port}: {cause}; change --host or --port"))?;
    let is_loopback = address.ip().to_canonical().is_loopback();
    ensure!(
        is_loopback || !args.api_key.is_empty() || args.no_key,
        InvalidInput,
        "--host {host} opens the server to the network; give --api-key or TOKENMILL_API_KEY, or --no-key to let anyone use it"
    );

    let mut options = args.models.options(args.parallel);
    options.cache_memory = options.cache_memory.or(options.context.is_none().then_some(CACHE_MEMORY));
    options.has_private_prompts = true;
    let models = args.models.load(names, options, args.parallel + usize::from(args.queue), |_, _| Ok(()))?;

    let guard = Guard::new(&args.api_key, &args.allow_origin, &args.allow_host, is_loopback);
    let server = Server::new(models, guard, Duration::from_secs(args.client_timeout.into()));
    let local = if address.ip().is_unspecified() {
        SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), address.port())
    } else {
        address
    };
    let ready = || {
        note!("Ready. Chat at http://{local}/ or point an OpenAI client at http://{local}/v1");
        // Whoever started the server may have closed its stdout.
        let _ = output::print_line(format!("http://{address}"));
    };
    Ok(server::serve(server, listener, ready).map_err(|cause| error!(Runtime, "cannot serve: {cause}"))?)
}

//! Accepts connections, drops those that stall, and shuts down gracefully when the caller signals it.

use std::{
    io,
    pin::pin,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use axum::Router;
use futures_util::{FutureExt, Stream, StreamExt};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    select,
    sync::{Semaphore, watch},
    task::unconstrained,
    time::{sleep, timeout},
};
use tokio_io_timeout::TimeoutStream;

use super::{routes::router, state::Server};
use crate::logger::LogLevel;

const MAX_CONNECTIONS: u32 = 4096;
const MAX_HEADER_BYTES: usize = 64 << 10;

/// As much as the main thread has.
const STACK_BYTES: usize = 8 << 20;

/// How long input is drained before a connection is closed. Closing with unread input resets the connection, which can
/// destroy an error response that the client has yet to read.
const LINGER: Duration = Duration::from_secs(2);

/// What the caller asks of a running server.
pub enum Signal {
    /// Stop accepting connections, and finish the requests that have arrived.
    Shutdown,
    /// Read the file of API keys again.
    Reload,
}

/// Serves on a thread of its own, which ends after a shutdown, once the requests that had arrived are answered.
///
/// `signals` is called inside the server's Tokio runtime, so that it can register OS signal handlers. The end of its
/// stream counts as a shutdown. `on_shutdown_while_loading` is called if that comes before [`Server::open`], when the
/// caller's own thread may be blocked in a load.
pub fn listen<Signals: Stream<Item = Signal> + Send + Unpin + 'static>(
    server: Arc<Server>,
    listener: std::net::TcpListener,
    signals: impl FnOnce() -> io::Result<Signals>,
    on_shutdown_while_loading: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    listener.set_nonblocking(true)?;
    let entered = runtime.enter();
    let listener = TcpListener::from_std(listener)?;
    let signals = signals()?;
    drop(entered);
    thread::Builder::new().name("tokenmill-http".into()).stack_size(STACK_BYTES).spawn(move || {
        runtime.block_on(serve(server, listener, signals, on_shutdown_while_loading));
        // Any blocking task that still runs belongs to a client that has disconnected.
        runtime.shutdown_background();
    })
}

async fn serve(
    server: Arc<Server>,
    listener: TcpListener,
    mut signals: impl Stream<Item = Signal> + Unpin,
    on_shutdown_while_loading: impl FnOnce(),
) {
    let router = router(&server);
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    let (stop, stopping) = watch::channel(false);
    let (reload, reloads) = watch::channel(());
    tokio::spawn(reload_keys(server.clone(), reloads));
    let accept = async || (permits.clone().acquire_owned().await, listener.accept().await);
    let start_connection = |socket, permit| {
        let connection = serve_connection(socket, router.clone(), server.client_timeout, stopping.clone());
        tokio::spawn(async move {
            connection.await;
            drop(permit);
        });
    };
    loop {
        select! {
            // Signals come first, since connections may arrive without a pause.
            biased;
            signal = signals.next() => match signal {
                Some(Signal::Reload) => reload.send_replace(()),
                Some(Signal::Shutdown) | None => break,
            },
            accepted = accept() => match accepted {
                (permit, Ok((socket, _))) => start_connection(socket, permit),
                // The process may be out of file descriptors until some connection ends.
                (_, Err(_)) => sleep(Duration::from_millis(50)).await,
            },
        }
    }
    // Clients that had connected before the signal are still served. The permits bound this loop.
    while let Some((permit, Ok((socket, _)))) = unconstrained(accept()).now_or_never() {
        start_connection(socket, permit);
    }
    drop(listener);
    let logger = server.telemetry.logger;
    if server.is_open() {
        logger.message(LogLevel::Info, "Stopping, once the running requests have finished.");
    } else {
        logger.message(LogLevel::Info, "Stopping before the models have loaded.");
        on_shutdown_while_loading();
    }
    stop.send_replace(true);
    // All permits are free again once every connection has ended.
    drop(permits.acquire_many(MAX_CONNECTIONS).await);
}

/// Reads the file of keys each time that it is asked to, one read after another.
async fn reload_keys(server: Arc<Server>, mut asked: watch::Receiver<()>) {
    while asked.changed().await.is_ok() {
        let server = server.clone();
        let reload = move || {
            let keys = &server.access.keys;
            let (level, message) = match (&keys.file, keys.reload()) {
                (None, _) => (LogLevel::Info, "SIGHUP changes nothing, since there is no --api-key-file.".into()),
                (Some(file), Ok(0)) => (LogLevel::Warn, format!("{} now holds no key", file.display())),
                (Some(file), Ok(count)) => {
                    (LogLevel::Info, format!("Read the keys in {} again: there are {count}.", file.display()))
                }
                (_, Err(error)) => (LogLevel::Error, format!("{error}; the keys stay as they were")),
            };
            server.telemetry.logger.message(level, &message);
        };
        drop(tokio::task::spawn_blocking(reload).await);
    }
}

async fn serve_connection(
    socket: TcpStream,
    router: Router,
    client_timeout: Duration,
    mut stopping: watch::Receiver<bool>,
) {
    let _ = socket.set_nodelay(true);
    let mut socket = TimeoutStream::new(socket);
    socket.set_write_timeout(Some(client_timeout));
    let mut socket = pin!(socket);
    {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(client_timeout).max_buf_size(MAX_HEADER_BYTES);
        let mut connection = pin!(http.serve_connection(TokioIo::new(&mut socket), TowerToHyperService::new(router)));
        // A request that was sent just before the signal gets a moment to be read.
        let told_to_stop = async {
            drop(stopping.wait_for(|&stop| stop).await);
            sleep(Duration::from_millis(100)).await;
        };
        select! {
            _ = &mut connection => {}
            () = told_to_stop => {
                connection.as_mut().graceful_shutdown();
                drop(connection.await);
            }
        }
    }
    let linger = if *stopping.borrow() { LINGER / 20 } else { LINGER };
    let drain = async {
        let _ = socket.shutdown().await;
        let _ = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
    };
    let _ = timeout(linger, drain).await;
}

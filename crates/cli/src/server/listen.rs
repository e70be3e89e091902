//! Accepts connections, drops those that stall, and lets the others finish when the server is told to stop.

use std::{
    io,
    pin::pin,
    process,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use axum::Router;
use futures_util::{Stream, StreamExt};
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
    time::{sleep, timeout},
};
use tokio_io_timeout::TimeoutStream;

use super::Server;
use crate::{
    log::{self, Level},
    output::note,
    signals::{self, Order},
};

const MAX_CONNECTIONS: u32 = 4096;
const MAX_HEADER_BYTES: usize = 64 << 10;

/// As much as the main thread has.
const STACK_BYTES: usize = 8 << 20;

/// Closing with unread input resets a connection, which can destroy a refusal that the client has yet to read.
const LINGER: Duration = Duration::from_secs(2);

/// Serves on a thread of its own, which ends after SIGTERM, when the requests that had arrived are answered.
pub fn listen(server: Arc<Server>, listener: std::net::TcpListener) -> io::Result<JoinHandle<()>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    listener.set_nonblocking(true)?;
    let (listener, orders) = {
        let _entered = runtime.enter();
        (TcpListener::from_std(listener)?, signals::orders()?)
    };
    thread::Builder::new().name("tokenmill-http".into()).stack_size(STACK_BYTES).spawn(move || {
        runtime.block_on(serve(server, listener, orders));
        // What still runs is for clients that have left.
        runtime.shutdown_background();
    })
}

async fn serve(server: Arc<Server>, listener: TcpListener, mut orders: impl Stream<Item = Order> + Unpin) {
    let router = server.router();
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    let (stop, stopping) = watch::channel(false);
    let (reload, reloads) = watch::channel(());
    tokio::spawn(reload_keys(server.clone(), reloads));
    loop {
        let accept = async { (places.clone().acquire_owned().await, listener.accept().await) };
        select! {
            biased;
            accepted = accept => match accepted {
                (place, Ok((socket, _))) => {
                    let converse = converse(socket, router.clone(), server.patience, stopping.clone());
                    tokio::spawn(async move { (converse.await, drop(place)) });
                }
                // The process may be out of file descriptors until some connection ends.
                (_, Err(_)) => sleep(Duration::from_millis(50)).await,
            },
            order = orders.next() => match order {
                Some(Order::Reload) => reload.send_replace(()),
                Some(Order::Stop) | None => break,
            },
        }
    }
    drop(listener);
    if !server.is_open() {
        // A load cannot be interrupted, and there is no request to finish.
        note!("Stopping before the models have loaded.");
        log::flush();
        process::exit(0);
    }
    note!("Stopping, once the running requests have finished.");
    stop.send_replace(true);
    drop(places.acquire_many(MAX_CONNECTIONS).await);
}

/// Reads the file of keys each time that it is asked to, one read after another.
async fn reload_keys(server: Arc<Server>, mut asked: watch::Receiver<()>) {
    while asked.changed().await.is_ok() {
        let server = server.clone();
        let reload = move || match (&server.guard.keys.file, server.guard.keys.reload()) {
            (None, _) => note!("SIGHUP changes nothing, since there is no --api-key-file."),
            (Some(file), Ok(0)) => log::message(Level::Warn, &format!("{} now holds no key", file.display())),
            (Some(file), Ok(count)) => note!("Read the keys in {} again: there are {count}.", file.display()),
            (_, Err(error)) => log::message(Level::Error, &format!("{error}; the keys stay as they were")),
        };
        drop(tokio::task::spawn_blocking(reload).await);
    }
}

async fn converse(socket: TcpStream, router: Router, patience: Duration, mut stopping: watch::Receiver<bool>) {
    let _ = socket.set_nodelay(true);
    let mut socket = TimeoutStream::new(socket);
    socket.set_write_timeout(Some(patience));
    let mut socket = pin!(socket);
    {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(patience).max_buf_size(MAX_HEADER_BYTES);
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
    drop(
        timeout(linger, async {
            (socket.shutdown().await, tokio::io::copy(&mut socket, &mut tokio::io::sink()).await)
        })
        .await,
    );
}

//! Accepts connections, drops those that stall, and lets the others finish when the server is told to stop.

use std::{io, pin::pin, sync::Arc, time::Duration};

use axum::Router;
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
use crate::signals::termination;

const MAX_CONNECTIONS: u32 = 4096;
const MAX_HEADER_BYTES: usize = 64 << 10;

/// The threads that parse and tokenize. More would only take the cores from the kernels.
const PARSING_THREADS: usize = 8;

/// Closing with unread input resets a connection, which can destroy a refusal that the client has yet to read.
const LINGER: Duration = Duration::from_secs(2);

/// Calls `ready` once it is serving, and returns after SIGTERM, when the requests that had arrived are answered.
pub fn serve(server: Server, listener: std::net::TcpListener, ready: impl FnOnce()) -> io::Result<()> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(PARSING_THREADS).build()?;
    let server = Arc::new(server);
    runtime.block_on(async {
        listener.set_nonblocking(true)?;
        let (listener, router) = (TcpListener::from_std(listener)?, server.router());
        let (places, (stop, stopping)) = (Arc::new(Semaphore::new(MAX_CONNECTIONS as usize)), watch::channel(false));
        let mut terminated = pin!(termination()?);
        ready();
        loop {
            let accept = async { (places.clone().acquire_owned().await, listener.accept().await) };
            match select! { biased; accepted = accept => accepted, () = &mut terminated => break } {
                (place, Ok((socket, _))) => {
                    let converse = converse(socket, router.clone(), server.patience, stopping.clone());
                    tokio::spawn(async move { (converse.await, drop(place)) });
                }
                // The process may be out of file descriptors until some connection ends.
                (_, Err(_)) => sleep(Duration::from_millis(50)).await,
            }
        }
        drop(listener);
        server.log.write("Stopping, once the running requests have finished.".into());
        stop.send_replace(true);
        drop(places.acquire_many(MAX_CONNECTIONS).await);
        Ok(())
    })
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

//! One line on stderr for each request, when it has ended. A line holds no text that came from a client or a model.

use std::{
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

use axum::{
    extract::{MatchedPath, Request},
    http::Method,
    middleware::Next,
    response::Response,
};

use super::{Server, Shared};

/// Lines are dropped beyond this many, since a log that nobody reads must not stop the server.
const BACKLOG: usize = 4096;

pub struct Log {
    lines: Option<SyncSender<String>>,
    /// It is closed when every line has been written.
    written: Mutex<Receiver<()>>,
}

impl Log {
    /// `print` runs on a thread of its own, and may block.
    pub fn start(print: impl FnMut(String) + Send + 'static) -> Self {
        let ((lines, backlog), (done, written)) = (mpsc::sync_channel::<String>(BACKLOG), mpsc::channel());
        let _ = thread::Builder::new().name("tokenmill-log".into()).spawn(move || {
            backlog.iter().for_each(print);
            drop(done);
        });
        Self { lines: Some(lines), written: written.into() }
    }

    pub fn write(&self, line: String) {
        if let Some(lines) = &self.lines {
            drop(lines.try_send(line));
        }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.lines = None;
        let _ = self.written.get_mut().map(|written| written.recv_timeout(Duration::from_secs(1)));
    }
}

#[derive(Default)]
pub struct Facts {
    /// There is none if the client left first.
    status: Option<u16>,
    pub model: Option<String>,
    /// The tokens of the prompt, those of them that were cached, and those of the reply.
    pub tokens: Option<[usize; 3]>,
    pub first_token: Option<Duration>,
    pub ending: Option<String>,
}

/// What is known of one request. Whatever works on the request holds this, and the last to let go writes the line.
pub struct Record {
    pub server: Arc<Server>,
    pub arrived: Instant,
    method: &'static str,
    route: String,
    facts: Mutex<Facts>,
}

impl Record {
    pub fn note(&self, change: impl FnOnce(&mut Facts)) {
        change(&mut self.facts.lock().unwrap_or_else(PoisonError::into_inner));
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let Facts { status, model, tokens, first_token, ending } =
            self.facts.get_mut().unwrap_or_else(PoisonError::into_inner);
        // 499 is the usual number for a request whose client left.
        let status = status.unwrap_or(499);
        self.server.metrics.count_request(&self.route, status);
        let details = [
            model.as_ref().map(|model| format!(" model={model:?}")),
            tokens.map(|[prompt, cached, reply]| {
                format!(" prompt_tokens={prompt} cached_tokens={cached} output_tokens={reply}")
            }),
            first_token.map(|time| format!(" first_token={:.3}s", time.as_secs_f64())),
            ending.as_ref().map(|ending| format!(" ended={ending}")),
        ];
        let (now, seconds) = (jiff::Timestamp::now(), self.arrived.elapsed().as_secs_f64());
        let details: String = details.into_iter().flatten().collect();
        self.server.log.write(format!("{now:.3} {} {} {status} {seconds:.3}s{details}", self.method, self.route));
    }
}

pub async fn observe(server: Shared, mut request: Request, next: Next) -> Response {
    let known = [(Method::GET, "GET"), (Method::POST, "POST"), (Method::HEAD, "HEAD"), (Method::OPTIONS, "OPTIONS")];
    let method = known.into_iter().find(|(method, _)| method == request.method()).map_or("OTHER", |(_, name)| name);
    let route = request.extensions().get::<MatchedPath>().map_or("(unknown)", MatchedPath::as_str).to_owned();
    let record = Arc::new(Record { server: server.0, arrived: Instant::now(), method, route, facts: Mutex::default() });
    request.extensions_mut().insert(record.clone());
    let response = next.run(request).await;
    record.note(|facts| facts.status = Some(response.status().as_u16()));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_past_the_backlog_are_dropped() {
        let ((printed, seen), (stall, stalled)) = (mpsc::channel(), mpsc::channel::<()>());
        let log = Log::start(move |line| {
            printed.send(line).unwrap();
            stalled.recv().unwrap_err();
        });
        log.write("first".into());
        assert_eq!(seen.recv().unwrap(), "first");
        (1..=4097).for_each(|number| log.write(number.to_string()));
        drop((stall, log));
        assert!(seen.iter().eq((1..=4096).map(|number| number.to_string())));
    }
}

//! The state that all requests share.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use super::{
    access::AccessControl, api_keys::ApiKey, blocking_queues::BlockingQueues, body::BodyLimits, metrics::Metrics,
    request_log::Telemetry,
};
use crate::{
    inference::{Caller, OwnResponses, ResponseStore, ServedModel},
    logger::Logger,
};

/// A server's models, limits and metrics. Pass it to [`listen`](crate::listen) to serve it.
pub struct Server {
    /// Set once all of them have loaded.
    models: OnceLock<Vec<Arc<ServedModel>>>,
    pub(super) access: Arc<AccessControl>,
    /// How long a client may take to send its headers, to send its body, or to read more of a response.
    pub(super) client_timeout: Duration,
    pub(super) body_limits: BodyLimits,
    pub(super) telemetry: Arc<Telemetry>,
    /// Where responses that are not streamed are serialized.
    pub(super) serializing: BlockingQueues,
    responses: Arc<ResponseStore>,
    truncates: bool,
}

impl Server {
    /// A server with no models yet. It answers 503 until it is [opened](Self::open).
    pub fn new(access: AccessControl, client_timeout: Duration, logger: &'static dyn Logger) -> Self {
        Self {
            models: OnceLock::new(),
            access: Arc::new(access),
            client_timeout,
            body_limits: BodyLimits::new(client_timeout),
            telemetry: Arc::new(Telemetry { metrics: Metrics::new(), logger }),
            serializing: BlockingQueues::new(),
            responses: Arc::default(),
            truncates: false,
        }
    }

    /// Sets whether input that does not fit in the context is truncated, for requests that do not say.
    pub fn truncating(self, truncates: bool) -> Self {
        Self { truncates, ..self }
    }

    /// What applies to a request that has this key.
    pub(super) fn caller(&self, key: Option<&ApiKey>) -> Caller {
        Caller { truncates: self.truncates, responses: Some(self.own_responses(key)) }
    }

    pub(super) fn own_responses(&self, key: Option<&ApiKey>) -> OwnResponses {
        self.responses.of(key.map(ApiKey::hex_digest))
    }

    /// Starts to serve these models.
    pub fn open(&self, models: Vec<ServedModel>) {
        for served in &models {
            self.telemetry.metrics.add_model(served);
        }
        self.models.get_or_init(|| models.into_iter().map(Arc::new).collect());
    }

    pub(super) fn is_open(&self) -> bool {
        self.models.get().is_some()
    }

    pub(super) fn models(&self) -> &[Arc<ServedModel>] {
        self.models.get().map_or(&[], Vec::as_slice)
    }
}

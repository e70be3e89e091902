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
    inference::{Caller, MemoryPool, OwnResponses, ResponseBudget, ResponseStore, response_budget},
    logger::Logger,
    registry::Registry,
};

/// A server's models, limits and metrics. Pass it to [`listen`](crate::listen) to serve it.
pub struct Server {
    /// Set once the server is ready.
    models: OnceLock<Registry>,
    /// For the responses that belong to no model.
    response_memory: MemoryPool,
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
            response_memory: response_budget::memory_pool(),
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
    pub fn open(&self, models: Registry) {
        self.models.get_or_init(|| models);
    }

    pub(super) fn is_open(&self) -> bool {
        self.models.get().is_some()
    }

    pub(super) fn models(&self) -> &Registry {
        static NONE: Registry = Registry::Fixed(Vec::new());
        self.models.get().unwrap_or(&NONE)
    }

    pub(super) fn response_budget(&self) -> ResponseBudget {
        ResponseBudget::new(self.response_memory.reservation())
    }
}

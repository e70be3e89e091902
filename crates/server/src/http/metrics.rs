//! The Prometheus metrics behind `/metrics`. Those that vLLM also has use its names, which gateways and dashboards expect.

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};
use tokenmill::Timings;
use tokenmill_core::PAGE_SIZE;

use crate::inference::ServedModel;

type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;
type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;
type Histograms = Family<Labels, Histogram>;

pub struct Metrics {
    registry: Registry,
    requests: Counters,
    finished: Counters,
    draft_tokens: Counters,
    accepted_tokens: Counters,
    key_prompt_tokens: Counters,
    key_output_tokens: Counters,
    prompt_tokens: Counters,
    cached_tokens: Counters,
    output_tokens: Counters,
    time_to_first_token: Histograms,
    inter_token_latency: Histograms,
    end_to_end_latency: Histograms,
    running: Gauges,
    waiting: Gauges,
    kv_cache_usage: Gauges,
    cache_dir_failing: Gauges,
    cache_config: Gauges,
}

#[derive(Clone, Copy)]
pub enum Latency {
    FirstToken,
    InterToken,
    EndToEnd,
}

#[derive(Clone, Copy, Default)]
pub struct TokenCounts {
    pub prompt: usize,
    /// The prompt tokens that came from the prefix cache.
    pub cached: usize,
    pub output: usize,
}

fn labels(served: &ServedModel) -> Labels {
    vec![("model_name", served.name.clone())]
}

fn register<M: Metric + Clone>(registry: &mut Registry, metric: M, name: &str, help: &str) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::default();
        let mut counter = |name, help| register(&mut registry, Counters::default(), name, help);
        let requests = counter("tokenmill:http_requests", "Requests that have ended, by route, status and API key");
        let finished = counter("vllm:request_success", "Replies that have ended, by reason");
        let draft_tokens = counter("vllm:spec_decode_num_draft_tokens", "Tokens that were drafted");
        let accepted_tokens = counter("vllm:spec_decode_num_accepted_tokens", "Drafted tokens that saved a step");
        let key_prompt_tokens = counter("tokenmill:key_prompt_tokens", "Tokens of prompts, by API key");
        let key_output_tokens = counter("tokenmill:key_generation_tokens", "Tokens of replies, by API key");
        let prompt_tokens = counter("vllm:prompt_tokens", "Tokens of prompts");
        let cached_tokens = counter("vllm:prefix_cache_hits", "Tokens of prompts that came from the cache");
        let output_tokens = counter("vllm:generation_tokens", "Tokens of replies");
        // Every prompt token is looked up, so this is the same counter under a second name.
        registry.register(
            "vllm:prefix_cache_queries",
            "Tokens of prompts that were looked for in the cache",
            prompt_tokens.clone(),
        );

        let mut histogram = |name, help| {
            let histograms = Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(0.005, 2.0, 17)));
            register(&mut registry, histograms, name, help)
        };
        let time_to_first_token =
            histogram("vllm:time_to_first_token_seconds", "From a request's arrival to its first token");
        let inter_token_latency =
            histogram("vllm:inter_token_latency_seconds", "From one token of a reply to the next");
        let end_to_end_latency =
            histogram("vllm:e2e_request_latency_seconds", "From a request's arrival to its last token");

        let mut gauge = |name, help| register(&mut registry, Gauges::default(), name, help);
        let running = gauge("vllm:num_requests_running", "Sequences that hold pages");
        let waiting = gauge("vllm:num_requests_waiting", "Sequences that wait for a place or for pages");
        let kv_cache_usage =
            gauge("vllm:kv_cache_usage_perc", "The share of the pages that running sequences hold, from 0 to 1");
        let cache_dir_failing =
            gauge("tokenmill:cache_dir_failing", "1 if the latest write to the cache folder failed");
        let cache_config = gauge("vllm:cache_config_info", "The tokens in a page, and the number of pages");

        Self {
            registry,
            requests,
            finished,
            draft_tokens,
            accepted_tokens,
            key_prompt_tokens,
            key_output_tokens,
            prompt_tokens,
            cached_tokens,
            output_tokens,
            time_to_first_token,
            inter_token_latency,
            end_to_end_latency,
            running,
            waiting,
            kv_cache_usage,
            cache_dir_failing,
            cache_config,
        }
    }

    /// Creates a model's time series at zero, since an alert can only watch a series that exists.
    fn add_model(&self, served: &ServedModel) {
        let labels = labels(served);
        for counters in
            [&self.prompt_tokens, &self.cached_tokens, &self.output_tokens, &self.draft_tokens, &self.accepted_tokens]
        {
            drop(counters.get_or_create(&labels));
        }
        for histograms in [&self.time_to_first_token, &self.inter_token_latency, &self.end_to_end_latency] {
            drop(histograms.get_or_create(&labels));
        }
    }

    pub fn count_request(&self, route: &str, status: u16, key: Option<&str>) {
        let mut labels = vec![("route", route.to_owned()), ("status", status.to_string())];
        labels.extend(key.map(|key| ("key", key.to_owned())));
        self.requests.get_or_create(&labels).inc();
    }

    pub fn count_finished(&self, served: &ServedModel, reason: &str) {
        let mut labels = labels(served);
        labels.push(("finished_reason", reason.to_owned()));
        self.finished.get_or_create(&labels).inc();
    }

    pub fn count_tokens(&self, served: &ServedModel, counts: TokenCounts, key: Option<&str>) {
        let mut labels = labels(served);
        let add = |counters: &Counters, count: usize| {
            if count > 0 {
                counters.get_or_create(&labels).inc_by(count as u64);
            }
        };
        add(&self.prompt_tokens, counts.prompt);
        add(&self.cached_tokens, counts.cached);
        add(&self.output_tokens, counts.output);
        if let Some(key) = key {
            labels.push(("key", key.to_owned()));
            self.key_prompt_tokens.get_or_create(&labels).inc_by(counts.prompt as u64);
            self.key_output_tokens.get_or_create(&labels).inc_by(counts.output as u64);
        }
    }

    /// Counts the tokens that speculative decoding proposed and accepted.
    pub fn count_drafts(&self, served: &ServedModel, timings: &Timings) {
        let labels = labels(served);
        self.draft_tokens.get_or_create(&labels).inc_by(timings.drafted_tokens as u64);
        self.accepted_tokens.get_or_create(&labels).inc_by(timings.accepted_tokens as u64);
    }

    pub fn observe(&self, served: &ServedModel, latency: Latency, time: Duration) {
        let histograms = match latency {
            Latency::FirstToken => &self.time_to_first_token,
            Latency::InterToken => &self.inter_token_latency,
            Latency::EndToEnd => &self.end_to_end_latency,
        };
        histograms.get_or_create(&labels(served)).observe(time.as_secs_f64());
    }

    /// Updates the gauges from the engines, and returns all metrics as OpenMetrics text.
    pub fn scrape(&self, models: &[Arc<ServedModel>]) -> String {
        // A model that has been unloaded keeps its counters, but has no current load.
        for gauges in [&self.running, &self.waiting, &self.kv_cache_usage, &self.cache_dir_failing, &self.cache_config]
        {
            gauges.clear();
        }
        for served in models {
            self.add_model(served);
            // An adapter's load is counted in that of its base.
            if served.parent.is_some() {
                continue;
            }
            let now = served.model.stats();
            let mut labels = labels(served);
            self.running.get_or_create(&labels).set(now.running as f64);
            self.waiting.get_or_create(&labels).set((now.waiting + served.waiting_for_slots()) as f64);
            self.kv_cache_usage.get_or_create(&labels).set(now.kv_cache_usage);
            self.cache_dir_failing.get_or_create(&labels).set(u8::from(now.cache_dir_error.is_some()).into());
            labels.push(("block_size", PAGE_SIZE.to_string()));
            labels.push(("num_gpu_blocks", (now.kv_cache_tokens / PAGE_SIZE).to_string()));
            self.cache_config.get_or_create(&labels).set(1.0);
        }
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &self.registry);
        text
    }
}

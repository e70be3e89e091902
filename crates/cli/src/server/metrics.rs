//! `/metrics`. Those that vLLM has too carry its names, which gateways and dashboards look for.

use std::{sync::atomic::AtomicU64, time::Duration};

use axum::{
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use tokenmill::{Timings, internal};
use tokenmill_core::PAGE_SIZE;

use super::{Served, Shared};

type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;
type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;
type Histograms = Family<Labels, Histogram>;

pub struct Metrics {
    registry: Registry,
    requests: Counters,
    endings: Counters,
    /// Prompt tokens, those of them that were cached, and generated tokens.
    tokens: [Counters; 3],
    /// Prompt tokens and generated tokens, for each API key.
    tokens_of_keys: [Counters; 2],
    /// Drafted tokens, and those of them that were accepted.
    drafts: [Counters; 2],
    times: [Histograms; 3],
    gauges: [Gauges; 5],
}

/// The indices of [`Metrics::times`].
#[derive(Clone, Copy)]
pub enum Time {
    FirstToken,
    BetweenTokens,
    Whole,
}

fn labels(served: &Served) -> Labels {
    vec![("model_name", served.name.clone())]
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::default();
        let [requests, endings, drafted, accepted, key_prompts, key_replies, tokens @ ..] = [
            ("tokenmill:http_requests", "Requests that have ended, by route, status and API key"),
            ("vllm:request_success", "Replies that have ended, by reason"),
            ("vllm:spec_decode_num_draft_tokens", "Tokens that were drafted"),
            ("vllm:spec_decode_num_accepted_tokens", "Drafted tokens that saved a step"),
            ("tokenmill:key_prompt_tokens", "Tokens of prompts, by API key"),
            ("tokenmill:key_generation_tokens", "Tokens of replies, by API key"),
            ("vllm:prompt_tokens", "Tokens of prompts"),
            ("vllm:prefix_cache_hits", "Tokens of prompts that came from the cache"),
            ("vllm:generation_tokens", "Tokens of replies"),
        ]
        .map(|(name, help)| {
            let counters = Counters::default();
            registry.register(name, help, counters.clone());
            counters
        });
        registry.register(
            "vllm:prefix_cache_queries",
            "Tokens of prompts that were looked for in the cache",
            tokens[0].clone(),
        );
        let times = [
            ("vllm:time_to_first_token_seconds", "From a request's arrival to its first token"),
            ("vllm:inter_token_latency_seconds", "From one token of a reply to the next"),
            ("vllm:e2e_request_latency_seconds", "From a request's arrival to its last token"),
        ]
        .map(|(name, help)| {
            let histograms = Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(0.005, 2.0, 17)));
            registry.register(name, help, histograms.clone());
            histograms
        });
        let gauges = [
            ("vllm:num_requests_running", "Sequences that hold pages"),
            ("vllm:num_requests_waiting", "Sequences that wait for a place or for pages"),
            ("vllm:kv_cache_usage_perc", "The share of the pages that running sequences hold, from 0 to 1"),
            ("tokenmill:cache_dir_failing", "1 if the latest write to the cache folder failed"),
            ("vllm:cache_config_info", "The tokens in a page, and the number of pages"),
        ]
        .map(|(name, help)| {
            let gauges = Gauges::default();
            registry.register(name, help, gauges.clone());
            gauges
        });
        let (tokens_of_keys, drafts) = ([key_prompts, key_replies], [drafted, accepted]);
        Self { registry, requests, endings, tokens, tokens_of_keys, drafts, times, gauges }
    }

    /// A series that is there from the start can be alerted on.
    pub fn add_model(&self, served: &Served) {
        let labels = labels(served);
        self.tokens.iter().chain(&self.drafts).for_each(|counters| drop(counters.get_or_create(&labels)));
        self.times.iter().for_each(|histograms| drop(histograms.get_or_create(&labels)));
    }

    pub fn count_request(&self, route: &str, status: u16, key: Option<&str>) {
        let mut labels = vec![("route", route.to_owned()), ("status", status.to_string())];
        labels.extend(key.map(|key| ("key", key.to_owned())));
        self.requests.get_or_create(&labels).inc();
    }

    pub fn count_ending(&self, served: &Served, reason: &str) {
        self.endings.get_or_create(&[labels(served), vec![("finished_reason", reason.to_owned())]].concat()).inc();
    }

    pub fn count_tokens(&self, served: &Served, counts: [usize; 3], key: Option<&str>) {
        for (counters, count) in self.tokens.iter().zip(counts).filter(|&(_, count)| count > 0) {
            counters.get_or_create(&labels(served)).inc_by(count as u64);
        }
        let (Some(key), [prompt, _, reply]) = (key, counts) else { return };
        let labels = [labels(served), vec![("key", key.to_owned())]].concat();
        for (counters, count) in self.tokens_of_keys.iter().zip([prompt, reply]) {
            counters.get_or_create(&labels).inc_by(count as u64);
        }
    }

    pub fn count_drafts(&self, served: &Served, timings: &Timings) {
        for (counters, count) in self.drafts.iter().zip([timings.drafted_tokens, timings.accepted_tokens]) {
            counters.get_or_create(&labels(served)).inc_by(count as u64);
        }
    }

    pub fn time(&self, served: &Served, kind: Time, time: Duration) {
        self.times[kind as usize].get_or_create(&labels(served)).observe(time.as_secs_f64());
    }
}

pub async fn scrape(server: Shared) -> Response {
    let Metrics { registry, gauges: [gauges @ .., config], .. } = &server.metrics;
    for served in server.models() {
        let now = internal::activity(&served.model);
        let failing = u8::from(now.disk_failure.is_some()).into();
        let waiting = now.waiting + served.waiting_for_turns();
        let values = [now.running as f64, waiting as f64, now.used_pages as f64 / now.pages as f64, failing];
        for (gauges, value) in gauges.iter().zip(values) {
            gauges.get_or_create(&labels(served)).set(value);
        }
        let sizes = vec![("block_size", PAGE_SIZE.to_string()), ("num_gpu_blocks", now.pages.to_string())];
        config.get_or_create(&[labels(served), sizes].concat()).set(1.0);
    }
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = encode(&mut text, registry);
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response()
}

//! Tests the engine loop and the scheduler with a mock runner. Its next token is a hash of all the tokens in a row's KV
//! pages, so any mistake in a block table, the prefix cache or a rollback changes the output.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
};

use proptest::{
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};
use tokenmill_core::{Batch, CacheKind, Limits, PAGE_SIZE, Result, Runner, StateEdit, error};
use tokenmill_cpu::{CpuDevice, TensorOps};

use crate::{
    outbox::BACKLOG, prefill_budget::TARGET_STEP_TIME, scheduler::Scheduler, sequence::Sequence, step::Step, *,
};

const VOCABULARY: usize = 200;
const LIMITS: Limits = Limits {
    rows: 40,
    output_rows: 4,
    speculative_rows: 9,
    sequences: 3,
    context: 640,
    pages: 10,
    vocabulary: VOCABULARY,
    non_causal: false,
    window: 0,
    is_recurrent: false,
    seq_states: 0,
    longrope_threshold: None,
    unpaged: None,
    input_embed_rows: 0,
    input_embed_width: 0,
};

/// The mock's logits are NaN after this token. It never generates the token itself.
const NAN_TOKEN: u32 = 199;

/// The ids that the mock's draft head has logits for, in their order.
const HEAD_IDS: [std::ops::Range<usize>; 2] = [100..VOCABULARY, 0..100];

const INITIAL_HASH: u32 = 7;

/// The token that the mock generates after a history.
fn next_token(history: impl IntoIterator<Item = u32>) -> u32 {
    history.into_iter().fold(INITIAL_HASH, extend_hash) % NAN_TOKEN
}

/// Adds a token to a hash. The hash is below 2^24, so that an f32 hidden state holds it exactly.
fn extend_hash(hash: u32, token: u32) -> u32 {
    ((u64::from(hash) * 1_000_003 + u64::from(token)) % 16_777_213) as u32
}

/// The token that a drafter proposes when the right one is `token`. One in five is wrong.
fn draft_token(token: u32) -> u32 {
    token + u32::from(token.is_multiple_of(5))
}

/// The first `count` tokens that the mock generates for a prompt.
fn expected(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    for _ in 0..count {
        tokens.push(next_token(tokens.clone()));
    }
    tokens.split_off(prompt.len())
}

/// The start and length of each span of each step.
type StepLog = Arc<Mutex<Vec<Vec<(usize, usize)>>>>;

/// What a recurrent slot or a cell of a sliding-window page holds.
#[derive(Clone, Copy, Debug, PartialEq)]
struct StateEntry {
    /// A hash of the tokens up to `position`.
    hash: u32,
    position: usize,
    longrope: bool,
}

struct MockRunner {
    limits: Limits,
    /// The KV cache. Each page holds the tokens that were written to it.
    pages: HashMap<u32, [u32; PAGE_SIZE]>,
    /// The sliding-window pages and the recurrent slots, each by cell. A slot has only cell 0.
    states: HashMap<(CacheKind, u32), HashMap<usize, StateEntry>>,
    /// What each slot would hold after each speculative row of the latest step.
    speculative: HashMap<u32, Vec<StateEntry>>,
    logits: Vec<f32>,
    /// For each row of logits, the hash of the history and the position at which a draft head must continue.
    hidden: Vec<f32>,
    is_drafter: bool,
    advances_position: bool,
    /// A prompt that starts with this token makes the step clear all caches and panic.
    panic_token: Option<u32>,
    log: StepLog,
}

impl MockRunner {
    fn new(limits: Limits) -> Self {
        Self {
            limits,
            pages: HashMap::new(),
            states: HashMap::new(),
            speculative: HashMap::new(),
            logits: Vec::new(),
            hidden: Vec::new(),
            is_drafter: false,
            advances_position: false,
            panic_token: None,
            log: StepLog::default(),
        }
    }

    /// Checks that the sliding window and the recurrent slot hold this sequence's own history, and advances them.
    fn check_state(&mut self, batch: &Batch, span: &tokenmill_core::Span, position: usize) {
        let history: Vec<u32> = batch
            .block_table(span, CacheKind::Pages)
            .iter()
            .flat_map(|page| self.pages.get(page))
            .flatten()
            .copied()
            .collect();
        let state = |position: usize| StateEntry {
            hash: next_token(history[..=position].iter().copied()),
            position,
            longrope: span.longrope,
        };
        if self.limits.window > 0 {
            let page = |at: usize| (CacheKind::Windows, batch.block_table(span, CacheKind::Windows)[at / PAGE_SIZE]);
            self.states.entry(page(position)).or_default().insert(position % PAGE_SIZE, state(position));
            for at in [(position + 1).saturating_sub(self.limits.window), position.saturating_sub(1)] {
                assert_eq!(self.states[&page(at)][&(at % PAGE_SIZE)], state(at));
            }
        }
        if self.limits.is_recurrent {
            let slot = self.states.entry((CacheKind::Slots, span.slot)).or_default();
            let speculative = self.speculative.entry(span.slot).or_default();
            let before = speculative.last().or(slot.get(&0)).copied();
            if position < span.end() - span.speculative {
                slot.insert(0, state(position));
            } else {
                speculative.push(state(position));
            }
            assert!(position == 0 || before == Some(state(position - 1)));
        }
    }
}

impl Runner for MockRunner {
    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn step(&mut self, batch: &Batch) -> Result<&[f32]> {
        batch.check(&self.limits)?;
        if batch.spans().iter().any(|span| span.start == 0 && Some(batch.tokens()[span.rows.start]) == self.panic_token)
        {
            self.pages.clear();
            self.states.clear();
            panic!("on purpose");
        }
        self.log.lock().unwrap().push(batch.spans().iter().map(|span| (span.start, span.rows.len())).collect());
        self.logits.clear();
        self.hidden.clear();
        self.speculative.clear();
        for (span, row) in batch.spans().iter().flat_map(|span| span.rows.clone().map(move |row| (span, row))) {
            let table = batch.block_table(span, CacheKind::Pages);
            let position = span.position(row);
            let token = batch.tokens()[row];
            let page = self.pages.entry(table[position / PAGE_SIZE]).or_insert([u32::MAX; PAGE_SIZE]);
            page[position % PAGE_SIZE] = token;
            if self.limits.seq_states > 0 {
                self.check_state(batch, span, position);
            }
            if batch.output_rows().contains(&row) {
                assert_eq!(span.longrope, self.limits.longrope_threshold.is_some_and(|short| position >= short));
                let history = table.iter().flat_map(|page| self.pages.get(page)).flatten().copied().take(position + 1);
                let hash = history.fold(INITIAL_HASH, extend_hash);
                let next = if self.is_drafter { draft_token(hash % NAN_TOKEN) } else { hash % NAN_TOKEN };
                self.hidden.extend([hash as f32, (position + 1) as f32]);
                let rest = if token == NAN_TOKEN { f32::NAN } else { 0.0 };
                self.logits.extend((0..VOCABULARY as u32).map(|id| if id == next { 1.0 } else { rest }));
            }
        }
        Ok(&self.logits)
    }

    fn edit(&mut self, edit: StateEdit) -> Result<()> {
        match edit {
            StateEdit::Copy { kind: CacheKind::Pages, from, to } => {
                self.pages.insert(to, self.pages[&from]);
            }
            StateEdit::Copy { kind, from, to } => {
                self.states.insert((kind, to), self.states[&(kind, from)].clone());
            }
            StateEdit::Move { .. } => unreachable!("the mock verifies no trees"),
            StateEdit::Accept { slot, rows } => {
                self.states.insert((CacheKind::Slots, slot), [(0, self.speculative[&slot][rows - 1])].into());
            }
        }
        Ok(())
    }

    fn hidden(&self, row: usize) -> Option<&[f32]> {
        self.hidden.chunks(2).nth(row)
    }

    fn draft(&mut self, batch: &Batch) -> Result<[&[f32]; 2]> {
        batch.check(&self.limits)?;
        self.logits.clear();
        self.hidden.clear();
        for (row, span) in batch.spans().iter().enumerate() {
            let &[hash, position] = batch.input_embeds(row, 2).unwrap() else { unreachable!() };
            assert_eq!(span.start, position as usize);
            let hash = extend_hash(hash as u32, batch.tokens()[row]);
            self.logits
                .extend(HEAD_IDS.into_iter().flatten().map(|id| f32::from(id as u32 == draft_token(hash % NAN_TOKEN))));
            self.hidden.extend([hash as f32, position + f32::from(self.advances_position)]);
        }
        Ok([&self.logits, &self.hidden])
    }
}

struct HarnessJob {
    /// Its index in the harness's outputs.
    number: usize,
    tokens_left: usize,
}

/// Drives a scheduler one step at a time, without the engine loop.
struct SchedulerHarness {
    scheduler: Scheduler<HarnessJob>,
    runner: MockRunner,
    outputs: Vec<Vec<u32>>,
}

impl SchedulerHarness {
    fn new(limits: Limits, idle_pages: usize) -> Self {
        let scheduler =
            Scheduler::new(limits, IdleCacheBudget { pages: idle_pages, seq_states: 0 }, PrefillBudget::UNLIMITED);
        Self { scheduler, runner: MockRunner::new(limits), outputs: Vec::new() }
    }

    fn add(&mut self, prompt: &[u32], count: usize, cacheable: bool) {
        self.add_in(CacheScope::default(), prompt, count, cacheable);
    }

    /// Runs a prompt alone, in a cache scope that makes all of it private, and returns how many of its tokens hit the
    /// prefix cache.
    fn cached(&mut self, salt: Option<&str>, prompt: &[u32], count: usize) -> usize {
        self.add_in(CacheScope::new(salt, prompt), prompt, count, true);
        let rows = self.finish();
        assert_eq!(self.outputs.last().unwrap(), &expected(prompt, count));
        prompt.len() + count - 1 - rows
    }

    fn add_in(&mut self, scope: CacheScope, prompt: &[u32], count: usize, cacheable: bool) {
        let checkpoints = vec![prompt.len() - 1];
        let request = Request { cacheable, scope, checkpoints, ..Request::uncached(prompt.to_vec()) };
        self.scheduler.add(Sequence::new(request, 1, HarnessJob { number: self.outputs.len(), tokens_left: count }));
        self.outputs.push(Vec::new());
    }

    /// Runs one step, and returns the start and length of each of its spans.
    fn step(&mut self) -> Vec<(usize, usize)> {
        let mut step = Step::default();
        self.scheduler.admit(|_, edit| self.runner.edit(edit).unwrap());
        self.scheduler.schedule(&mut step);
        let mut rows = self.runner.step(&step.batch).unwrap().chunks(VOCABULARY);
        for scheduled in &step.scheduled {
            let sequence = self.scheduler.commit(scheduled);
            for logits in rows.by_ref().take(scheduled.output_rows) {
                let token = logits.iter().position(|&logit| logit == 1.0).unwrap() as u32;
                self.outputs[sequence.job.number].push(token);
                sequence.job.tokens_left -= 1;
                sequence.tokens.push(token);
            }
        }
        for scheduled in &step.scheduled {
            self.scheduler.finish_step(scheduled.index, |edit| self.runner.edit(edit).is_ok());
        }
        self.scheduler.remove(|sequence| sequence.job.tokens_left == 0);
        self.runner.log.lock().unwrap().pop().unwrap()
    }

    /// Runs until every sequence has finished, and returns the number of rows that were computed.
    fn finish(&mut self) -> usize {
        let mut rows = 0;
        while !self.scheduler.sequences_mut().is_empty() {
            let spans = self.step();
            assert!(!spans.is_empty(), "the scheduler is stuck");
            rows += spans.iter().map(|&(_, len)| len).sum::<usize>();
        }
        rows
    }
}

/// A prompt of `len` tokens. Prompts with different seeds differ in every token.
fn prompt(seed: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|i| (i * 7 + seed) % NAN_TOKEN).collect()
}

#[test]
fn decode_rows_come_first_and_chunked_prefill_fills_the_rest() {
    let mut harness = SchedulerHarness::new(LIMITS, 0);
    harness.add(&prompt(0, 100), 2, true);
    harness.add(&prompt(1, 50), 9, true);
    assert_eq!(harness.step(), [(0, 40)]);
    assert_eq!(harness.step(), [(40, 40)]);
    assert_eq!(harness.step(), [(80, 20), (0, 20)]);
    harness.add(&prompt(2, 60), 1, true);
    harness.add(&prompt(3, 1), 1, true);
    assert_eq!(harness.step(), [(100, 1), (20, 30), (0, 9)]);
    assert_eq!(harness.step(), [(50, 1), (0, 1), (9, 38)]);
    assert_eq!(harness.step(), [(51, 1), (47, 13)]);
}

#[test]
fn a_short_prompt_shares_steps_with_a_long_one() {
    let mut harness = SchedulerHarness::new(LIMITS, 0);
    harness.add(&prompt(0, 400), 1, true);
    harness.add(&prompt(1, 30), 1, true);
    assert_eq!(harness.step(), [(0, 20), (0, 20)]);
    assert_eq!(harness.step(), [(20, 10), (20, 30)]);
    assert_eq!(harness.step(), [(50, 40)]);
}

#[test]
fn prefill_chunks_shrink_while_others_decode() {
    let mut harness = SchedulerHarness::new(Limits { rows: 256, ..LIMITS }, 0);
    harness.scheduler.prefill_budget = PrefillBudget::default();
    harness.add(&prompt(0, 100), 3, true);
    let mut timed = Batch::default();
    timed.push(0, &[0; 200], &[], 0);
    harness.scheduler.prefill_budget.observe(&timed, 4 * TARGET_STEP_TIME);
    assert_eq!(harness.step(), [(0, 100)]);
    harness.add(&prompt(1, 400), 1, true);
    assert_eq!(harness.step(), [(100, 1), (0, 48)]);
    harness.scheduler.prefill_budget.observe(&timed, 999 * TARGET_STEP_TIME);
    assert_eq!(harness.step(), [(101, 1), (48, 16)]);
    assert_eq!(harness.step(), [(64, 256)]);
}

#[test]
fn throughput_mode_fills_its_steps_however_long_they_take() {
    let mut harness = SchedulerHarness::new(Limits { rows: 256, ..LIMITS }, 0);
    harness.add(&prompt(0, 100), 3, true);
    assert_eq!(harness.step(), [(0, 100)]);
    let mut timed = Batch::default();
    timed.push(0, &[0; 200], &[], 0);
    harness.scheduler.prefill_budget.observe(&timed, 999 * TARGET_STEP_TIME);
    harness.add(&prompt(1, 400), 1, true);
    assert_eq!(harness.step(), [(100, 1), (0, 255)]);
}

#[test]
fn requests_that_arrive_together_compute_their_shared_prefix_once() {
    let mut harness = SchedulerHarness::new(LIMITS, 10);
    let prompts = [1, 2, 3].map(|seed| [prompt(0, 192), prompt(seed, 5)].concat());
    for prompt in &prompts {
        harness.add(prompt, 1, true);
    }
    assert_eq!(harness.finish(), 192 + 3 * 5);
    assert_eq!(harness.outputs, prompts.map(|prompt| expected(&prompt, 1)));
}

#[test]
fn a_cached_prefix_is_reused_to_the_token() {
    let mut harness = SchedulerHarness::new(LIMITS, 10);
    let first = prompt(0, 150);
    harness.add(&first, 5, true);
    assert_eq!(harness.finish(), 154);
    let next_turn = [&first[..], &harness.outputs[0], &[1, 2, 3]].concat();
    harness.add(&next_turn, 1, true);
    assert_eq!(harness.finish(), 4);
    let branch = [&first[..100], &[9, 9]].concat();
    harness.add(&branch, 1, true);
    assert_eq!(harness.finish(), 2);
    // The last token is always computed, for its logits.
    harness.add(&first[..128], 1, true);
    assert_eq!(harness.finish(), 1);
    assert_eq!(harness.outputs[1..], [expected(&next_turn, 1), expected(&branch, 1), expected(&first[..128], 1)]);
}

#[test]
fn a_private_prompt_is_reused_to_the_token_only_by_a_request_that_holds_it() {
    for kind in ModelKind::WITHOUT_LONGROPE {
        let mut harness = SchedulerHarness::new(Limits { pages: 30, ..limits_for(kind, 20, 10) }, 30);
        let first = prompt(0, 150);
        assert_eq!(harness.cached(None, &first, 5), 0);
        assert_eq!(harness.cached(None, &first, 5), 149);
        let next_turn = [&first[..], &harness.outputs[0], &[1, 2, 3]].concat();
        assert_eq!(harness.cached(None, &next_turn, 1), 154);
        assert_eq!(harness.cached(Some("other"), &next_turn, 1), 0);
        assert_eq!(harness.cached(Some("other"), &next_turn, 1), next_turn.len() - 1);
    }
    let mut harness = SchedulerHarness::new(LIMITS, 10);
    harness.cached(None, &prompt(0, 150), 1);
    assert_eq!(harness.cached(None, &[&prompt(0, 149)[..], &[9, 9]].concat(), 1), 128);
}

#[test]
fn requests_with_different_salts_do_not_wait_for_each_others_pages() {
    let mut harness = SchedulerHarness::new(LIMITS, 10);
    harness.add_in(CacheScope::new(Some("a"), &[]), &prompt(0, 70), 1, true);
    harness.add_in(CacheScope::new(Some("b"), &[]), &prompt(0, 70), 1, true);
    assert_eq!(harness.step(), [(0, 40)]);
    assert_eq!(harness.step(), [(40, 30), (0, 10)]);
}

#[test]
fn an_uncacheable_request_leaves_nothing_in_the_prefix_cache() {
    let mut harness = SchedulerHarness::new(LIMITS, 10);
    for _ in 0..2 {
        harness.add(&prompt(0, 100), 1, false);
        assert_eq!(harness.finish(), 100);
    }
}

#[test]
fn the_cache_grows_with_the_work_and_not_with_the_pool() {
    let mut harness = SchedulerHarness::new(Limits { pages: 1000, ..LIMITS }, 0);
    for seed in 0..30 {
        harness.add(&prompt(seed, 150), 1, true);
        harness.finish();
    }
    assert!(harness.runner.pages.len() <= 7, "{} pages were touched", harness.runner.pages.len());
}

#[test]
fn when_pages_run_out_the_newest_sequence_is_preempted_and_recomputed() {
    let mut harness = SchedulerHarness::new(LIMITS, 0);
    for seed in 0..3 {
        harness.add(&prompt(seed, 100), 400, true);
    }
    assert!(harness.finish() > 3 * 499);
    assert_eq!(harness.outputs, [0, 1, 2].map(|seed| expected(&prompt(seed, 100), 400)));
}

#[test]
fn a_sliding_window_releases_its_old_pages() {
    let mut harness =
        SchedulerHarness::new(Limits { window: 70, seq_states: 99, context: 3000, pages: 48, ..LIMITS }, 0);
    harness.add(&prompt(0, 2000), 900, true);
    harness.finish();
    // Some of these belong to the checkpoint at the end of the prompt.
    assert!(harness.runner.states.len() <= 6, "{} window pages were touched", harness.runner.states.len());
}

#[test]
fn checkpoints_are_saved_where_prompts_branch() {
    for limits in
        [Limits { window: 20, seq_states: 10, ..LIMITS }, Limits { is_recurrent: true, seq_states: 10, ..LIMITS }]
    {
        let limits = Limits { pages: 30, ..limits };
        let prompts = [1, 2, 3].map(|seed| [prompt(0, 140), prompt(seed, 130)].concat());
        let mut sequential = SchedulerHarness::new(limits, 30);
        let mut concurrent = SchedulerHarness::new(limits, 30);
        let rows = prompts.each_ref().map(|prompt| {
            concurrent.add(prompt, 1, true);
            sequential.add(prompt, 1, true);
            sequential.finish()
        });
        assert_eq!(rows, [270, 270, 142]);
        assert_eq!(concurrent.finish(), 270 + 2 * 142);
        sequential.add(&prompts[2], 1, true);
        assert_eq!(sequential.finish(), 1);
    }
}

/// The kinds of model, by the state that they keep besides the paged KV cache.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ModelKind {
    FullAttention,
    SlidingWindow,
    Recurrent,
    /// A sliding window, and RoPE frequencies that change past a threshold.
    LongRope,
}

impl ModelKind {
    const ALL: [Self; 4] = [Self::FullAttention, Self::SlidingWindow, Self::Recurrent, Self::LongRope];
    const WITHOUT_LONGROPE: [Self; 3] = [Self::FullAttention, Self::SlidingWindow, Self::Recurrent];
}

fn limits_for(kind: ModelKind, window: usize, seq_states: usize) -> Limits {
    match kind {
        ModelKind::FullAttention => LIMITS,
        ModelKind::SlidingWindow => Limits { window, seq_states, ..LIMITS },
        ModelKind::Recurrent => Limits { is_recurrent: true, seq_states, ..LIMITS },
        ModelKind::LongRope => Limits { window, seq_states, longrope_threshold: Some(120), ..LIMITS },
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum DrafterKind {
    PromptLookup,
    /// All of retrieval, with an advancing head.
    Auto,
    /// A draft head that moves on by one position with each draft token.
    AdvancingHead,
    /// A draft head that stays at one position.
    StationaryHead,
    Model,
}

/// A request in a random workload.
#[derive(Clone, Debug)]
struct RandomRequest {
    /// The seed of the start of the prompt, which other requests may share.
    prefix_seed: u32,
    prefix_len: usize,
    suffix_len: usize,
    max_tokens: usize,
    cacheable: bool,
    /// The number of steps that run before the next request arrives.
    steps: usize,
}

prop_compose! {
    fn random_request()(
        prefix_seed in 0..2u32,
        prefix_len in 0..140usize,
        suffix_len in 1..80usize,
        max_tokens in 1..90usize,
        cacheable in any::<bool>(),
        steps in 0..9usize,
    ) -> RandomRequest {
        RandomRequest { prefix_seed, prefix_len, suffix_len, max_tokens, cacheable, steps }
    }
}

/// A request that tries to learn from the prefix cache which of two secret prompts was sent.
#[derive(Clone, Debug)]
struct Probe {
    /// The number of tokens that it copies from one of the secrets.
    len: usize,
    secret_index: usize,
    suffix_len: usize,
    max_tokens: usize,
}

prop_compose! {
    fn probe()(
        len in 100..125usize,
        secret_index in 0..2usize,
        suffix_len in select(&[0, 1, 150][..]),
        max_tokens in 1..3usize,
    ) -> Probe {
        Probe { len, secret_index, suffix_len, max_tokens }
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 100,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn continuous_batching_gives_each_request_the_tokens_that_it_gets_alone(
        requests in prop::collection::vec(random_request(), 1..14),
        pages in 5..12usize,
        idle_pages in 0..6usize,
        kind in select(&ModelKind::ALL[..]),
        window in 2..100usize,
        seq_states in 4..9usize,
    ) {
        let mut harness = SchedulerHarness::new(Limits { context: 320, pages, ..limits_for(kind, window, seq_states) }, idle_pages);
        let mut expected_outputs = Vec::new();
        for RandomRequest { prefix_seed, prefix_len, suffix_len, max_tokens, cacheable, steps } in requests {
            let tokens = [prompt(prefix_seed, prefix_len), prompt(suffix_len as u32 % 3, suffix_len)].concat();
            let salt = (max_tokens % 4 == 0).then_some("salt");
            let private_tokens = if steps % 2 == 0 { &tokens[..] } else { &[] };
            harness.add_in(CacheScope::new(salt, private_tokens), &tokens, max_tokens, cacheable);
            expected_outputs.push(expected(&tokens, max_tokens));
            for step in 0..steps {
                for sequence in harness.scheduler.sequences_mut().iter_mut() {
                    sequence.is_paused = (sequence.job.number + step + suffix_len) % 4 == 0;
                }
                harness.step();
            }
        }
        for sequence in harness.scheduler.sequences_mut().iter_mut() {
            sequence.is_paused = false;
        }
        harness.finish();
        prop_assert_eq!(harness.outputs, expected_outputs);
    }

    /// Two secret prompts differ from the middle of a page on. Probes get the same cache hits whichever one was sent.
    #[test]
    fn cache_hits_reveal_nothing_about_part_of_a_private_page(
        probes in prop::collection::vec(probe(), 2..8),
        secret_at in 0..4usize,
        kind in select(&ModelKind::WITHOUT_LONGROPE[..]),
        window in 2..100usize,
    ) {
        // With checkpoints, the secret comes first. A request that contains a whole earlier probe resumes from that
        // probe's checkpoint, and so saves none before it.
        let secret_at = if kind == ModelKind::FullAttention { secret_at } else { 0 };
        let secrets = [1, 2].map(|seed| [prompt(0, 100), prompt(seed, 25)].concat());
        let hits_with = |secret: &[u32]| {
            let mut harness = SchedulerHarness::new(Limits { pages: 99, ..limits_for(kind, window, 99) }, 99);
            let idle_budget = IdleCacheBudget { pages: 99, seq_states: 90 };
            harness.scheduler = Scheduler::new(harness.runner.limits, idle_budget, PrefillBudget::UNLIMITED);
            let mut hits = Vec::new();
            // Each probe is sent twice, because whether its own cache entries survive could also reveal the secret.
            for (index, probe) in probes.iter().chain(&probes).enumerate() {
                if index == secret_at {
                    harness.cached(None, secret, 2);
                }
                let guess = [&secrets[probe.secret_index][..probe.len], &prompt(3, probe.suffix_len)].concat();
                hits.push(harness.cached(None, &guess, probe.max_tokens));
            }
            hits
        };
        prop_assert_eq!(hits_with(&secrets[0]), hits_with(&secrets[1]));
    }

    #[test]
    fn speculative_decoding_changes_no_token_for_any_kind_of_target_or_draft_model(
        requests in prop::collection::vec((0..2u32, 1..150usize, 1..120usize), 1..6),
        target_kind in select(&ModelKind::ALL[..]),
        draft_kind in select(&ModelKind::ALL[..]),
        target_pages in 5..12usize,
        draft_pages in 5..12usize,
        window in 2..100usize,
        // A draft model has the most states to get wrong, so it is picked twice as often.
        drafter in select(&[
            DrafterKind::PromptLookup,
            DrafterKind::Auto,
            DrafterKind::AdvancingHead,
            DrafterKind::StationaryHead,
            DrafterKind::Model,
            DrafterKind::Model,
        ][..]),
        draft_len in 1..8usize,
    ) {
        let limits = |kind, context, pages| Limits {
            context,
            pages,
            output_rows: 12,
            input_embed_rows: 3,
            input_embed_width: 2,
            ..limits_for(kind, window, 4)
        };
        let target = limits(target_kind, 300, target_pages);
        let draft = limits(draft_kind, 210, draft_pages);
        let harness = EngineHarness::speculating(target, draft, drafter, draft_len);
        let mut handles = Vec::new();
        for &(seed, len, count) in &requests {
            handles.push(harness.generate(&prompt(seed, len), count, &[]));
        }
        for (handle, (seed, len, count)) in handles.into_iter().zip(requests) {
            prop_assert_eq!(handle.finish().unwrap().output_ids, expected(&prompt(seed, len), count));
        }
    }
}

/// Generates greedily, and sends each token as an event.
struct GreedyTask {
    sampler: Sampler,
    max_tokens: usize,
    stop_ids: Vec<u32>,
}

enum GreedyEvent {
    Token(u32),
    Done(StopReason, Timings),
}

impl Task for GreedyTask {
    type Event = GreedyEvent;

    fn on_logits(&mut self, row: &LogitsRow, outbox: &Outbox<GreedyEvent>) -> Result<TaskUpdate> {
        let id = self.sampler.sample(row.logits, row.largest, row.position, None).unwrap();
        outbox.send(GreedyEvent::Token(id));
        let stop_reason = row.stop_reason(self.stop_ids.contains(&id), row.index + 1, self.max_tokens);
        Ok(TaskUpdate { next_token: Some(id), stop_reason })
    }

    fn finish(&mut self, reason: StopReason, timings: Timings) -> GreedyEvent {
        GreedyEvent::Done(reason, timings)
    }

    fn speculation_limit(&self) -> usize {
        self.max_tokens
    }

    fn sampler(&self) -> Option<&Sampler> {
        Some(&self.sampler)
    }
}

#[derive(Debug)]
struct Reply {
    output_ids: Vec<u32>,
    stop_reason: StopReason,
    timings: Timings,
}

impl Handle<GreedyEvent> {
    fn finish(self) -> Result<Reply> {
        let mut output_ids = Vec::new();
        loop {
            match self.recv()? {
                GreedyEvent::Token(id) => output_ids.push(id),
                GreedyEvent::Done(stop_reason, timings) => return Ok(Reply { output_ids, stop_reason, timings }),
            }
        }
    }
}

/// A whole engine on a mock runner.
struct EngineHarness {
    engine: Arc<Engine>,
    log: StepLog,
}

impl EngineHarness {
    fn new(limits: Limits) -> Self {
        Self::of(MockRunner::new(limits), None)
    }

    /// An engine that decodes speculatively. `draft` is used only if the drafter is a model.
    fn speculating(target: Limits, draft: Limits, kind: DrafterKind, draft_len: usize) -> Self {
        let advances_position = kind != DrafterKind::StationaryHead;
        let head = || DraftNetwork::Head(Box::new(DraftHead::new(advances_position, &HEAD_IDS)));
        let (retrieval, network) = match kind {
            DrafterKind::PromptLookup => (Some(Retrieval::PromptLookup), None),
            DrafterKind::Auto => (Some(Retrieval::All { history_bytes: 1 << 16 }), Some(head())),
            DrafterKind::AdvancingHead | DrafterKind::StationaryHead => (None, Some(head())),
            DrafterKind::Model => {
                let runner = Box::new(MockRunner { is_drafter: true, ..MockRunner::new(draft) });
                let model = DraftModel::new(runner, IdleCacheBudget::default(), VOCABULARY);
                (None, Some(DraftNetwork::Model(Box::new(model))))
            }
        };
        let runner = MockRunner { advances_position, ..MockRunner::new(target) };
        Self::of(runner, Some(Speculator::new(retrieval, network, Some(draft_len))))
    }

    fn of(runner: MockRunner, speculator: Option<Speculator>) -> Self {
        let log = runner.log.clone();
        let cpu = CpuDevice::new(None, Some(3)).unwrap();
        // This starts the threads, as compiling a plan would.
        TensorOps::new(&cpu).unwrap();
        let config = EngineConfig { speculator, cpu: Some(cpu), ..EngineConfig::default() };
        Self { engine: Arc::new(Engine::start(Box::new(runner), config).unwrap()), log }
    }

    fn generate(&self, tokens: &[u32], max_tokens: usize, stop_ids: &[u32]) -> Handle<GreedyEvent> {
        let greedy = SamplingParams { temperature: 0.0, ..SamplingParams::PLAIN };
        let sampler = Sampler::new(greedy, Vec::new(), tokens);
        let request = Request { cacheable: true, ..Request::uncached(tokens.to_vec()) };
        self.engine.submit(request, GreedyTask { sampler, max_tokens, stop_ids: stop_ids.to_vec() })
    }

    fn steps(&self) -> usize {
        self.log.lock().unwrap().len()
    }
}

#[test]
fn every_reply_has_the_right_stop_reason() {
    let harness = EngineHarness::new(LIMITS);
    let all = expected(&[1], 639);
    let stop = all.iter().position(|&id| id == all[40]).unwrap();
    for (max_tokens, stop_ids, len, reason) in [
        (5, &[][..], 5, StopReason::Length),
        (999, &[], 639, StopReason::Context),
        (999, &[all[40]], stop + 1, StopReason::Stop),
    ] {
        let reply = harness.generate(&[1], max_tokens, stop_ids).finish().unwrap();
        assert_eq!(reply.output_ids, all[..len]);
        assert_eq!(reply.stop_reason, reason);
        assert_eq!(reply.timings.decode_tokens, len - 1);
    }
}

#[test]
fn every_accepted_draft_token_saves_a_step() {
    let tokens = expected(&prompt(0, 30), 250);
    // Each step yields one token, and up to three more for the draft tokens that were right.
    let mut done = 1;
    let mut steps = 1;
    while done < 250 {
        done += 1 + tokens[done..249].iter().take(3).take_while(|&&token| draft_token(token) == token).count();
        steps += 1;
    }
    for kind in ModelKind::WITHOUT_LONGROPE {
        for drafter in [DrafterKind::AdvancingHead, DrafterKind::StationaryHead, DrafterKind::Model] {
            let limits = Limits { input_embed_rows: 1, input_embed_width: 2, ..limits_for(kind, 20, 4) };
            let harness = EngineHarness::speculating(limits, limits, drafter, 3);
            let reply = harness.generate(&prompt(0, 30), 250, &[]).finish().unwrap();
            assert_eq!(reply.output_ids, tokens);
            assert_eq!(harness.steps(), steps);
            assert_eq!(reply.timings.accepted_tokens, 250 - steps);
        }
    }
}

#[test]
fn the_history_of_the_salt_that_was_used_least_recently_is_dropped_when_memory_is_full() {
    let speculator = Speculator::new(Some(Retrieval::All { history_bytes: 1 << 18 }), None, Some(3));
    let harness = EngineHarness::of(MockRunner::new(LIMITS), Some(speculator));
    let accepted = |salt: usize| {
        let scope = CacheScope::new(Some(&salt.to_string()), &[]);
        let request = Request { cacheable: true, scope, ..Request::uncached(prompt(0, 9)) };
        let sampler = Sampler::new(SamplingParams { temperature: 0.0, ..SamplingParams::PLAIN }, Vec::new(), &[]);
        let task = GreedyTask { sampler, max_tokens: 41, stop_ids: Vec::new() };
        harness.engine.submit(request, task).finish().unwrap().timings.accepted_tokens
    };
    let when_new = accepted(0);
    for salt in 1..20 {
        assert_eq!(accepted(salt), when_new);
        assert!(accepted(1) > when_new + 20);
    }
    assert_eq!(accepted(0), when_new);
}

#[test]
fn a_slow_reader_pauses_only_itself() {
    // There is room for only one sequence and its pages, so the request that nobody reads must be preempted.
    let harness = EngineHarness::new(Limits { sequences: 1, ..LIMITS });
    let slow = harness.generate(&[1], 600, &[]);
    assert_eq!(harness.generate(&[2], 600, &[]).finish().unwrap().output_ids, expected(&[2], 600));
    assert_eq!(harness.steps(), BACKLOG + 600);
    assert_eq!(slow.finish().unwrap().output_ids, expected(&[1], 600));
}

#[test]
fn dropping_or_cancelling_ends_the_work() {
    let harness = EngineHarness::new(Limits { sequences: 1, ..LIMITS });
    let dropped = harness.generate(&[1], 600, &[]);
    let cancelled = harness.generate(&[2], 600, &[]);
    // This runs only once both have paused.
    harness.generate(&[3], 1, &[]).finish().unwrap();
    let dropped_flags = dropped.canceller();
    drop(dropped);
    assert!(format!("{dropped_flags:?}").contains("cancelled: true"));
    cancelled.canceller().cancel();
    let reply = cancelled.finish().unwrap();
    assert_eq!(reply.stop_reason, StopReason::Cancelled);
    assert_eq!(reply.output_ids.len(), BACKLOG);
    assert_eq!(harness.steps(), 2 * BACKLOG + 1);
}

#[test]
fn nan_logits_fail_only_their_own_request() {
    let harness = EngineHarness::new(LIMITS);
    let good = harness.generate(&[1], 200, &[]);
    let bad = harness.generate(&[NAN_TOKEN], 200, &[]);
    assert!(bad.finish().unwrap_err().to_string().contains("NaN"));
    assert_eq!(good.finish().unwrap().output_ids, expected(&[1], 200));
}

#[test]
fn a_panic_fails_only_the_requests_of_its_step() {
    for kind in ModelKind::WITHOUT_LONGROPE {
        let limits = Limits { sequences: 1, pages: 30, ..limits_for(kind, 20, 4) };
        let harness = EngineHarness::of(MockRunner { panic_token: Some(5), ..MockRunner::new(limits) }, None);
        let cached = prompt(2, 150);
        harness.generate(&cached, 1, &[]).finish().unwrap();
        // This one is paused halfway when the panic comes.
        let survivor = harness.generate(&[1], 400, &[]);
        assert!(harness.generate(&[5], 9, &[]).finish().unwrap_err().to_string().contains("restarted"));
        assert_eq!(survivor.finish().unwrap().output_ids, expected(&[1], 400));
        assert_eq!(harness.generate(&cached, 9, &[]).finish().unwrap().output_ids, expected(&cached, 9));
    }
}

#[test]
fn an_engine_that_keeps_panicking_is_unhealthy_until_a_step_succeeds() {
    let harness = EngineHarness::of(MockRunner { panic_token: Some(5), ..MockRunner::new(LIMITS) }, None);
    for (first, is_healthy) in [(5, true), (5, true), (5, false), (1, true), (5, true)] {
        assert_eq!(harness.generate(&[first], 1, &[]).finish().is_ok(), first == 1);
        // The loop answers this only once it has restarted.
        harness.engine.profile();
        assert_eq!(harness.engine.check_health().is_ok(), is_healthy);
    }
}

/// An engine whose device is lost at the prompt `[5, 5]`. Each load after that waits to be told its context, or to fail.
fn engine_on_a_fragile_device(
    contexts: Arc<Mutex<mpsc::Receiver<Option<usize>>>>,
    context: usize,
) -> (Box<dyn Runner>, EngineConfig) {
    let runner = MockRunner::new(Limits { context, sequences: 1, ..LIMITS });
    let is_lost = Arc::new(AtomicBool::new(false));
    let runner = Box::new(FragileRunner { inner: runner, is_lost: is_lost.clone() });
    let recovery = Recovery {
        check_device: Box::new(move || FragileRunner::check(&is_lost)),
        reload: Box::new(move |_| {
            let context = contexts.lock().unwrap().recv().unwrap().ok_or_else(|| error!(Runtime, "no memory"))?;
            Ok(engine_on_a_fragile_device(contexts.clone(), context))
        }),
    };
    (runner, EngineConfig { recovery: Some(recovery), ..EngineConfig::default() })
}

struct FragileRunner {
    inner: MockRunner,
    is_lost: Arc<AtomicBool>,
}

impl FragileRunner {
    fn check(is_lost: &AtomicBool) -> Result<()> {
        if is_lost.load(Ordering::Relaxed) { Err(error!(Runtime, "the device was lost")) } else { Ok(()) }
    }
}

impl Runner for FragileRunner {
    fn limits(&self) -> &Limits {
        self.inner.limits()
    }

    fn step(&mut self, batch: &Batch) -> Result<&[f32]> {
        self.is_lost.fetch_or(batch.tokens().ends_with(&[5, 5]), Ordering::Relaxed);
        Self::check(&self.is_lost)?;
        self.inner.step(batch)
    }

    fn edit(&mut self, edit: StateEdit) -> Result<()> {
        self.inner.edit(edit)
    }
}

#[test]
fn a_lost_device_fails_the_requests_in_flight_and_later_ones_wait_for_the_reload() {
    let (loads, contexts) = mpsc::channel();
    let (runner, config) = engine_on_a_fragile_device(Arc::new(Mutex::new(contexts)), 640);
    let harness = EngineHarness { engine: Arc::new(Engine::start(runner, config).unwrap()), log: StepLog::default() };
    let engine = &harness.engine;
    let assert_lost = |request: Handle<GreedyEvent>| {
        assert!(request.finish().unwrap_err().to_string().contains("was lost"));
        assert!(engine.is_reloading() && engine.check_health().is_err());
    };

    // The first pauses halfway, since nobody reads it. The third waits behind the second.
    let [paused, fatal, queued] =
        [(&[1][..], 400), (&[5, 5], 9), (&[3], 9)].map(|(prompt, len)| harness.generate(prompt, len, &[]));
    assert_lost(fatal);
    assert_lost(paused);
    let [short, long] = [20, 200].map(|len| harness.generate(&prompt(2, len), 9, &[]));
    loads.send(Some(100)).unwrap();
    assert_eq!(short.finish().unwrap().output_ids, expected(&prompt(2, 20), 9));
    assert_eq!(queued.finish().unwrap().output_ids, expected(&[3], 9));
    assert!(long.finish().unwrap_err().to_string().contains("only 100 tokens"));
    assert!(!engine.is_reloading() && engine.check_health().is_ok());

    assert_lost(harness.generate(&[5, 5], 9, &[]));
    let waiting = harness.generate(&[1], 9, &[]);
    (0..3).for_each(|_| loads.send(None).unwrap());
    for request in [waiting, harness.generate(&[1], 9, &[])] {
        assert!(request.finish().unwrap_err().to_string().contains("cannot be loaded again: no memory"));
    }
    assert!(!engine.is_reloading() && engine.check_health().is_err());
}

//! Tests the loop and the scheduler with a scripted runner, whose logits are a hash of the tokens in a row's pages.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use tokenmill_core::{Batch, CacheKind, Limits, PAGE_SIZE, Result, Runner, StateEdit};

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

/// The token that follows a history. It makes the logits NaN after token 199.
fn next_token(history: impl IntoIterator<Item = u32>) -> u32 {
    history.into_iter().fold(7, mix) % 199
}

/// The hash is small enough to travel as a float.
fn mix(hash: u32, token: u32) -> u32 {
    ((u64::from(hash) * 1_000_003 + u64::from(token)) % 16_777_213) as u32
}

/// What a drafter makes of the token that follows. It is wrong about one in five.
fn blur(token: u32) -> u32 {
    token + u32::from(token.is_multiple_of(5))
}

fn expected(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    for _ in 0..count {
        tokens.push(next_token(tokens.clone()));
    }
    tokens.split_off(prompt.len())
}

/// The start and length of each span of each step.
type Log = Arc<Mutex<Vec<Vec<(usize, usize)>>>>;

/// What a slot or a cell of a window page holds: a hash of the history, its last position, and whether it was long.
type Past = (u32, usize, bool);

struct Scripted {
    limits: Limits,
    pages: HashMap<u32, [u32; PAGE_SIZE]>,
    states: HashMap<(CacheKind, u32), HashMap<usize, Past>>,
    /// What each slot would hold after each speculative row of the latest step.
    speculative: HashMap<u32, Vec<Past>>,
    logits: Vec<f32>,
    /// For each row of logits, the hash of the history and the position at which a head must go on.
    hidden: Vec<f32>,
    is_drafter: bool,
    advances_position: bool,
    /// A prompt that starts with this token makes a step lose all that is cached, and panic.
    poison: Option<u32>,
    log: Log,
}

impl Scripted {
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
            poison: None,
            log: Log::default(),
        }
    }

    /// Checks that a window and a slot hold this sequence's own past, and adds the position to them.
    fn check_state(&mut self, batch: &Batch, span: &tokenmill_core::Span, position: usize) {
        let history: Vec<u32> = batch
            .block_table(span, CacheKind::Pages)
            .iter()
            .flat_map(|page| self.pages.get(page))
            .flatten()
            .copied()
            .collect();
        let state = |at: usize| (next_token(history[..=at].iter().copied()), at, span.longrope);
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

impl Runner for Scripted {
    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn step(&mut self, batch: &Batch) -> Result<&[f32]> {
        batch.check(&self.limits)?;
        if batch.spans().iter().any(|span| span.start == 0 && Some(batch.tokens()[span.rows.start]) == self.poison) {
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
            self.pages.entry(table[position / PAGE_SIZE]).or_insert([u32::MAX; PAGE_SIZE])[position % PAGE_SIZE] =
                token;
            if self.limits.seq_states > 0 {
                self.check_state(batch, span, position);
            }
            if batch.output_rows().contains(&row) {
                assert_eq!(span.longrope, self.limits.longrope_threshold.is_some_and(|short| position >= short));
                let history = table.iter().flat_map(|page| self.pages.get(page)).flatten().copied().take(position + 1);
                let hash = history.fold(7, mix);
                let next = if self.is_drafter { blur(hash % 199) } else { hash % 199 };
                self.hidden.extend([hash as f32, (position + 1) as f32]);
                let rest = if token == 199 { f32::NAN } else { 0.0 };
                self.logits.extend((0..VOCABULARY as u32).map(|id| if id == next { 1.0 } else { rest }));
            }
        }
        Ok(&self.logits)
    }

    fn edit(&mut self, edit: StateEdit) -> Result<()> {
        match edit {
            StateEdit::Copy { kind: CacheKind::Pages, from, to } => drop(self.pages.insert(to, self.pages[&from])),
            StateEdit::Copy { kind, from, to } => {
                drop(self.states.insert((kind, to), self.states[&(kind, from)].clone()))
            }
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
            let hash = mix(hash as u32, batch.tokens()[row]);
            self.logits.extend((0..VOCABULARY as u32).map(|id| f32::from(id == blur(hash % 199))));
            self.hidden.extend([hash as f32, position + f32::from(self.advances_position)]);
        }
        Ok([&self.logits, &self.hidden])
    }
}

struct RigJob {
    /// Its index in the rig's outputs.
    number: usize,
    tokens_left: usize,
}

/// Drives a scheduler by hand.
struct Rig {
    scheduler: Scheduler<RigJob>,
    runner: Scripted,
    outputs: Vec<Vec<u32>>,
}

impl Rig {
    fn new(limits: Limits, idle_pages: usize) -> Self {
        let scheduler =
            Scheduler::new(limits, IdleCacheBudget { pages: idle_pages, seq_states: 0 }, PrefillBudget::UNLIMITED);
        Self { scheduler, runner: Scripted::new(limits), outputs: Vec::new() }
    }

    fn add(&mut self, prompt: &[u32], count: usize, cacheable: bool) {
        self.add_in(CacheScope::default(), prompt, count, cacheable);
    }

    /// Runs a private prompt alone, and returns how many of its tokens were cached.
    fn cached(&mut self, salt: Option<&str>, prompt: &[u32], count: usize) -> usize {
        self.add_in(CacheScope::new(salt, prompt), prompt, count, true);
        let rows = self.finish();
        assert_eq!(self.outputs.last().unwrap(), &expected(prompt, count));
        prompt.len() + count - 1 - rows
    }

    fn add_in(&mut self, scope: CacheScope, prompt: &[u32], count: usize, cacheable: bool) {
        let checkpoints = vec![prompt.len() - 1];
        let request = Request { cacheable, scope, checkpoints, ..Request::uncached(prompt.to_vec()) };
        self.scheduler.add(Sequence::new(request, 1, RigJob { number: self.outputs.len(), tokens_left: count }));
        self.outputs.push(Vec::new());
    }

    /// Returns the start and length of each span.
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

    /// Returns the rows that it took.
    fn finish(&mut self) -> usize {
        let mut rows = 0;
        while !self.scheduler.sequences_mut().is_empty() {
            let spans = self.step();
            assert!(!spans.is_empty(), "the scheduler is stuck");
            rows += spans.iter().map(|span| span.1).sum::<usize>();
        }
        rows
    }
}

fn prompt(kind: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|i| (i * 7 + kind) % 199).collect()
}

#[test]
fn decoding_comes_first_and_prompts_fill_the_rest_in_chunks() {
    let mut rig = Rig::new(LIMITS, 0);
    rig.add(&prompt(0, 100), 2, true);
    rig.add(&prompt(1, 50), 9, true);
    assert_eq!([rig.step(), rig.step(), rig.step()], [vec![(0, 40)], vec![(40, 40)], vec![(80, 20), (0, 20)]]);
    rig.add(&prompt(2, 60), 1, true);
    rig.add(&prompt(3, 1), 1, true);
    assert_eq!(rig.step(), [(100, 1), (20, 30), (0, 9)]);
    assert_eq!(rig.step(), [(50, 1), (0, 1), (9, 38)]);
    assert_eq!(rig.step(), [(51, 1), (47, 13)]);
}

#[test]
fn a_short_prompt_shares_steps_with_a_long_one() {
    let mut rig = Rig::new(LIMITS, 0);
    rig.add(&prompt(0, 400), 1, true);
    rig.add(&prompt(1, 30), 1, true);
    assert_eq!(
        [rig.step(), rig.step(), rig.step()],
        [vec![(0, 20), (0, 20)], vec![(20, 10), (20, 30)], vec![(50, 40)]]
    );
}

#[test]
fn prompts_are_read_in_smaller_chunks_while_others_decode() {
    let mut rig = Rig::new(Limits { rows: 256, ..LIMITS }, 0);
    rig.scheduler.prefill_budget = PrefillBudget::default();
    rig.add(&prompt(0, 100), 3, true);
    let mut timed = Batch::default();
    timed.push(0, &[0; 200], &[], 0);
    rig.scheduler.prefill_budget.observe(&timed, 4 * TARGET_STEP_TIME);
    assert_eq!(rig.step(), [(0, 100)]);
    rig.add(&prompt(1, 400), 1, true);
    assert_eq!(rig.step(), [(100, 1), (0, 48)]);
    rig.scheduler.prefill_budget.observe(&timed, 999 * TARGET_STEP_TIME);
    assert_eq!([rig.step(), rig.step()], [vec![(101, 1), (48, 16)], vec![(64, 256)]]);
}

#[test]
fn throughput_mode_fills_its_steps_however_long_they_take() {
    let mut rig = Rig::new(Limits { rows: 256, ..LIMITS }, 0);
    rig.add(&prompt(0, 100), 3, true);
    assert_eq!(rig.step(), [(0, 100)]);
    let mut timed = Batch::default();
    timed.push(0, &[0; 200], &[], 0);
    rig.scheduler.prefill_budget.observe(&timed, 999 * TARGET_STEP_TIME);
    rig.add(&prompt(1, 400), 1, true);
    assert_eq!(rig.step(), [(100, 1), (0, 255)]);
}

#[test]
fn requests_that_arrive_together_compute_their_shared_prefix_once() {
    let mut rig = Rig::new(LIMITS, 10);
    let prompts = [1, 2, 3].map(|kind| [prompt(0, 192), prompt(kind, 5)].concat());
    for prompt in &prompts {
        rig.add(prompt, 1, true);
    }
    assert_eq!(rig.finish(), 192 + 3 * 5);
    assert_eq!(rig.outputs, prompts.map(|prompt| expected(&prompt, 1)));
}

#[test]
fn a_cached_prefix_is_reused_to_the_token() {
    let mut rig = Rig::new(LIMITS, 10);
    let first = prompt(0, 150);
    rig.add(&first, 5, true);
    assert_eq!(rig.finish(), 154);
    let next_turn = [&first[..], &rig.outputs[0], &[1, 2, 3]].concat();
    rig.add(&next_turn, 1, true);
    assert_eq!(rig.finish(), 4);
    let branch = [&first[..100], &[9, 9]].concat();
    rig.add(&branch, 1, true);
    assert_eq!(rig.finish(), 2);
    // The last token is always computed, for its logits.
    rig.add(&first[..128], 1, true);
    assert_eq!(rig.finish(), 1);
    assert_eq!(rig.outputs[1..], [expected(&next_turn, 1), expected(&branch, 1), expected(&first[..128], 1)]);
}

#[test]
fn a_private_prompt_is_reused_to_the_token_only_by_a_request_that_holds_it() {
    for kind in 0..3 {
        let mut rig = Rig::new(Limits { pages: 30, ..of_kind(kind, 20, 10) }, 30);
        let first = prompt(0, 150);
        assert_eq!([rig.cached(None, &first, 5), rig.cached(None, &first, 5)], [0, 149]);
        let next_turn = [&first[..], &rig.outputs[0], &[1, 2, 3]].concat();
        assert_eq!(rig.cached(None, &next_turn, 1), 154);
        assert_eq!(rig.cached(Some("other"), &next_turn, 1), 0);
        assert_eq!(rig.cached(Some("other"), &next_turn, 1), next_turn.len() - 1);
    }
    let mut rig = Rig::new(LIMITS, 10);
    rig.cached(None, &prompt(0, 150), 1);
    assert_eq!(rig.cached(None, &[&prompt(0, 149)[..], &[9, 9]].concat(), 1), 128);
}

#[test]
fn requests_with_different_salts_do_not_wait_for_each_others_pages() {
    let mut rig = Rig::new(LIMITS, 10);
    rig.add_in(CacheScope::new(Some("a"), &[]), &prompt(0, 70), 1, true);
    rig.add_in(CacheScope::new(Some("b"), &[]), &prompt(0, 70), 1, true);
    assert_eq!([rig.step(), rig.step()], [vec![(0, 40)], vec![(40, 30), (0, 10)]]);
}

#[test]
fn a_request_can_leave_nothing_behind() {
    let mut rig = Rig::new(LIMITS, 10);
    for _ in 0..2 {
        rig.add(&prompt(0, 100), 1, false);
        assert_eq!(rig.finish(), 100);
    }
}

#[test]
fn the_cache_grows_with_the_work_and_not_with_the_pool() {
    let mut rig = Rig::new(Limits { pages: 1000, ..LIMITS }, 0);
    for kind in 0..30 {
        rig.add(&prompt(kind, 150), 1, true);
        rig.finish();
    }
    assert!(rig.runner.pages.len() <= 7, "{} pages were touched", rig.runner.pages.len());
}

#[test]
fn when_pages_run_out_the_newest_is_computed_again() {
    let mut rig = Rig::new(LIMITS, 0);
    for kind in 0..3 {
        rig.add(&prompt(kind, 100), 400, true);
    }
    assert!(rig.finish() > 3 * 499);
    assert_eq!(rig.outputs, [0, 1, 2].map(|kind| expected(&prompt(kind, 100), 400)));
}

#[test]
fn a_window_gives_up_its_old_pages() {
    let mut rig = Rig::new(Limits { window: 70, seq_states: 99, context: 3000, pages: 48, ..LIMITS }, 0);
    rig.add(&prompt(0, 2000), 900, true);
    rig.finish();
    // Some are the checkpoint's at the end of the prompt.
    assert!(rig.runner.states.len() <= 6, "{} window pages were touched", rig.runner.states.len());
}

#[test]
fn checkpoints_are_saved_where_prompts_branch() {
    for limits in
        [Limits { window: 20, seq_states: 10, ..LIMITS }, Limits { is_recurrent: true, seq_states: 10, ..LIMITS }]
    {
        let limits = Limits { pages: 30, ..limits };
        let prompts = [1, 2, 3].map(|kind| [prompt(0, 140), prompt(kind, 130)].concat());
        let mut in_turn = Rig::new(limits, 30);
        let mut together = Rig::new(limits, 30);
        let rows = prompts.each_ref().map(|prompt| {
            together.add(prompt, 1, true);
            in_turn.add(prompt, 1, true);
            in_turn.finish()
        });
        assert_eq!((rows, together.finish()), ([270, 270, 142], 270 + 2 * 142));
        in_turn.add(&prompts[2], 1, true);
        assert_eq!(in_turn.finish(), 1);
    }
}

fn of_kind(kind: usize, window: usize, seq_states: usize) -> Limits {
    match kind {
        0 => LIMITS,
        1 => Limits { window, seq_states, ..LIMITS },
        2 => Limits { is_recurrent: true, seq_states, ..LIMITS },
        _ => Limits { window, seq_states, longrope_threshold: Some(120), ..LIMITS },
    }
}

proptest! {
    #![proptest_config(Config { cases: 100, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_mix_of_requests_gets_the_tokens_of_each_alone(
        requests in prop::collection::vec((0..2u32, 0..140usize, 1..80usize, 1..90usize, any::<bool>(), 0..9usize), 1..14),
        pages in 5..12usize,
        idle_pages in 0..6usize,
        kind in 0..4usize,
        window in 2..100usize,
        seq_states in 4..9usize,
    ) {
        let mut rig = Rig::new(Limits { context: 320, pages, ..of_kind(kind, window, seq_states) }, idle_pages);
        let mut wanted = Vec::new();
        for (kind, shared, own, count, cacheable, steps) in requests {
            let tokens = [prompt(kind, shared), prompt(own as u32 % 3, own)].concat();
            let scope = CacheScope::new((count % 4 == 0).then_some("salt"), if steps % 2 == 0 { &tokens } else { &[] });
            rig.add_in(scope, &tokens, count, cacheable);
            wanted.push(expected(&tokens, count));
            for step in 0..steps {
                let sequences = rig.scheduler.sequences_mut().iter_mut();
                sequences.for_each(|sequence| sequence.is_paused = (sequence.job.number + step + own) % 4 == 0);
                rig.step();
            }
        }
        rig.scheduler.sequences_mut().iter_mut().for_each(|sequence| sequence.is_paused = false);
        rig.finish();
        prop_assert_eq!(rig.outputs, wanted);
    }

    /// Two secrets differ from some token of a page on. A guesser sees the same whichever of them was sent.
    #[test]
    fn the_cache_tells_nothing_of_part_of_a_private_page(
        guesses in prop::collection::vec((100..125usize, 0..2usize, prop::sample::select(&[0, 1, 150][..]), 1..3usize), 2..8),
        secret_at in 0..4usize,
        kind in 0..3usize,
        window in 2..100usize,
    ) {
        // A request that holds a whole guess goes on from its checkpoint, and so sets none before that.
        let secret_at = if kind == 0 { secret_at } else { 0 };
        let secrets = [1, 2].map(|kind| [prompt(0, 100), prompt(kind, 25)].concat());
        let seen = secrets.each_ref().map(|secret| {
            let mut rig = Rig::new(Limits { pages: 99, ..of_kind(kind, window, 99) }, 99);
            rig.scheduler = Scheduler::new(rig.runner.limits, IdleCacheBudget { pages: 99, seq_states: 90 }, PrefillBudget::UNLIMITED);
            let mut seen = Vec::new();
            // Each guess is made twice, since the fate of a guesser's own entries could tell as much.
            for (index, &(len, which, tail, count)) in guesses.iter().chain(&guesses).enumerate() {
                if index == secret_at {
                    rig.cached(None, secret, 2);
                }
                let guess = [&secrets[which][..len], &prompt(3, tail)].concat();
                seen.push(rig.cached(None, &guess, count));
            }
            seen
        });
        prop_assert_eq!(&seen[0], &seen[1]);
    }

    #[test]
    fn drafts_change_no_token_whatever_either_model_keeps(
        requests in prop::collection::vec((0..2u32, 1..150usize, 1..120usize), 1..6),
        kinds in [0..4usize, 0..4usize],
        pages in [5..12usize, 5..12usize],
        window in 2..100usize,
        drafter in 0..5usize,
        length in 1..8usize,
    ) {
        let limits = [0, 1].map(|which| {
            let limits = Limits { context: 300 - 90 * which, pages: pages[which], ..of_kind(kinds[which], window, 4) };
            Limits { output_rows: 12, input_embed_rows: 3, input_embed_width: 2, ..limits }
        });
        let fixture = Fixture::drafting(limits, drafter, length);
        let streams = Vec::from_iter(requests.iter().map(|&(kind, len, count)| fixture.generate(&prompt(kind, len), count, &[])));
        for (stream, (kind, len, count)) in streams.into_iter().zip(requests) {
            prop_assert_eq!(stream.finish().unwrap().output_ids, expected(&prompt(kind, len), count));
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

struct Fixture {
    engine: Arc<Engine>,
    log: Log,
}

impl Fixture {
    fn new(limits: Limits) -> Self {
        Self::of(Scripted::new(limits), None)
    }

    /// The second limits are those of a draft model.
    fn drafting([limits, smaller]: [Limits; 2], drafter: usize, length: usize) -> Self {
        let advances_position = drafter == 1;
        let model = Box::new(Scripted { is_drafter: true, ..Scripted::new(smaller) });
        let drafter = match drafter {
            0 => Drafter::Ngrams,
            1 | 2 => Drafter::Head { advances_position },
            _ => Drafter::Model(Box::new(DraftModel::new(model, IdleCacheBudget::default(), VOCABULARY))),
        };
        Self::of(Scripted { advances_position, ..Scripted::new(limits) }, Some(Speculator::new(drafter, Some(length))))
    }

    fn of(runner: Scripted, speculator: Option<Speculator>) -> Self {
        let log = runner.log.clone();
        let config = EngineConfig { speculator, ..EngineConfig::default() };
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
    let fixture = Fixture::new(LIMITS);
    let all = expected(&[1], 639);
    let stop = all.iter().position(|&id| id == all[40]).unwrap();
    for (max_tokens, stop_ids, len, reason) in [
        (5, &[][..], 5, StopReason::Length),
        (999, &[], 639, StopReason::Context),
        (999, &[all[40]], stop + 1, StopReason::Stop),
    ] {
        let reply = fixture.generate(&[1], max_tokens, stop_ids).finish().unwrap();
        assert_eq!(
            (&reply.output_ids[..], reply.stop_reason, reply.timings.decode_tokens),
            (&all[..len], reason, len - 1)
        );
    }
}

#[test]
fn every_accepted_draft_token_saves_a_step() {
    let tokens = expected(&prompt(0, 30), 250);
    let mut done = 1;
    let mut steps = 1;
    while done < 250 {
        done += 1 + tokens[done..249].iter().take(3).take_while(|&&token| blur(token) == token).count();
        steps += 1;
    }
    for (kind, drafter) in (0..3).flat_map(|kind| (1..4).map(move |drafter| (kind, drafter))) {
        let fixture = Fixture::drafting(
            [Limits { input_embed_rows: 1, input_embed_width: 2, ..of_kind(kind, 20, 4) }; 2],
            drafter,
            3,
        );
        let reply = fixture.generate(&prompt(0, 30), 250, &[]).finish().unwrap();
        assert_eq!((&reply.output_ids, fixture.steps(), reply.timings.accepted_tokens), (&tokens, steps, 250 - steps));
    }
}

#[test]
fn a_slow_reader_pauses_only_itself() {
    // One sequence at a time, and pages for only one, so the unread request must give up its place and its pages.
    let fixture = Fixture::new(Limits { sequences: 1, ..LIMITS });
    let slow = fixture.generate(&[1], 600, &[]);
    assert_eq!(fixture.generate(&[2], 600, &[]).finish().unwrap().output_ids, expected(&[2], 600));
    assert_eq!(fixture.steps(), BACKLOG + 600);
    assert_eq!(slow.finish().unwrap().output_ids, expected(&[1], 600));
}

#[test]
fn dropping_or_cancelling_ends_the_work() {
    let fixture = Fixture::new(Limits { sequences: 1, ..LIMITS });
    let dropped = fixture.generate(&[1], 600, &[]);
    let cancelled = fixture.generate(&[2], 600, &[]);
    // This runs only once both have paused.
    fixture.generate(&[3], 1, &[]).finish().unwrap();
    let dropped_flags = dropped.canceller();
    drop(dropped);
    assert!(format!("{dropped_flags:?}").contains("cancelled: true"));
    cancelled.canceller().cancel();
    let reply = cancelled.finish().unwrap();
    assert_eq!((reply.stop_reason, reply.output_ids.len()), (StopReason::Cancelled, BACKLOG));
    assert_eq!(fixture.steps(), 2 * BACKLOG + 1);
}

#[test]
fn nan_logits_fail_only_their_own_request() {
    let fixture = Fixture::new(LIMITS);
    let good = fixture.generate(&[1], 200, &[]);
    let bad = fixture.generate(&[199], 200, &[]);
    assert!(bad.finish().unwrap_err().to_string().contains("NaN"));
    assert_eq!(good.finish().unwrap().output_ids, expected(&[1], 200));
}

#[test]
fn a_panic_fails_only_the_requests_of_its_step() {
    for kind in 0..3 {
        let limits = Limits { sequences: 1, pages: 30, ..of_kind(kind, 20, 4) };
        let fixture = Fixture::of(Scripted { poison: Some(5), ..Scripted::new(limits) }, None);
        let cached = prompt(2, 150);
        fixture.generate(&cached, 1, &[]).finish().unwrap();
        // This one is paused halfway when the panic comes.
        let survivor = fixture.generate(&[1], 400, &[]);
        assert!(fixture.generate(&[5], 9, &[]).finish().unwrap_err().to_string().contains("restarted"));
        assert_eq!(survivor.finish().unwrap().output_ids, expected(&[1], 400));
        assert_eq!(fixture.generate(&cached, 9, &[]).finish().unwrap().output_ids, expected(&cached, 9));
    }
}

#[test]
fn an_engine_that_keeps_panicking_is_unhealthy_until_a_step_succeeds() {
    let fixture = Fixture::of(Scripted { poison: Some(5), ..Scripted::new(LIMITS) }, None);
    for (first, is_healthy) in [(5, true), (5, true), (5, false), (1, true), (5, true)] {
        assert_eq!(fixture.generate(&[first], 1, &[]).finish().is_ok(), first == 1);
        // The loop answers this only once it has restarted.
        fixture.engine.profile();
        assert_eq!(fixture.engine.check_health().is_ok(), is_healthy);
    }
}

//! Whisper's tokens: its prompt, the rules that its timestamps follow, and the segments that they mark.

use std::{path::Path, sync::Arc};

use serde_json::Value;
use tokenmill_core::{Result, ensure, error};
use tokenmill_cpu::logits::{self, log_probability, log_total};
use tokenmill_models::Language;
use tokenmill_text::TextProcessor;

use super::generation_config::{Keys, SUPPRESSED};

const FORCED_IDS: &str = "forced_decoder_ids";

/// The samples from one timestamp token to the next: 20 ms.
const TIMESTAMP_SAMPLES: usize = 320;

pub(super) struct Whisper {
    pub end: u32,
    start: u32,
    previous: u32,
    no_speech: Option<u32>,
    /// The tokens for transcribing and translating, which a model of English alone does not use.
    tasks: Option<[u32; 2]>,
    languages: Vec<(u32, Language)>,
    first_timestamp: u32,
    /// The config's `max_initial_timestamp_index`.
    max_initial_timestamp: usize,
    /// What the config's `language` and `task` say.
    configured: Preamble,
    /// What its `forced_decoder_ids` say, if it has neither of those.
    forced: Option<Preamble>,
    pub thresholds: Thresholds,
}

/// The language and the task that a transcript starts with.
#[derive(Clone, Copy, Default)]
pub(super) struct Preamble {
    pub language: Option<Language>,
    pub translates: bool,
}

/// The thresholds for temperature fallback and for no speech.
#[derive(Clone, Copy)]
pub(super) struct Thresholds {
    pub log_probability: f32,
    pub no_speech: f32,
    /// The most that the token ids may compress, in place of the limit for the text.
    pub token_compression: Option<f32>,
}

/// Those of OpenAI's implementation.
impl Default for Thresholds {
    fn default() -> Self {
        Self { log_probability: -1.0, no_speech: 0.6, token_compression: None }
    }
}

/// Whisper's rules for the language, the task and the timestamps, in one attempt at one chunk.
pub(super) struct DecodingRules {
    model: Arc<Whisper>,
    /// The token of the language, unless the model is to choose.
    language: Option<u32>,
    translates: bool,
    /// Above this probability of no speech, the text would be dropped, so none is generated.
    pub no_speech_limit: f32,
    /// Whether the text has timestamps. If not, it starts with the token that says so.
    pub has_timestamps: bool,
}

/// Text between two timestamps, in samples from the start of the chunk. The second is missing if the model broke off.
pub(super) struct TimedText<'a> {
    pub start: usize,
    pub end: Option<usize>,
    pub ids: &'a [u32],
    /// The index of the first of those among the attempt's tokens.
    pub first: usize,
}

impl Whisper {
    /// As in Transformers, the ids in the config come before those in the tokenizer.
    pub fn new(folder: &Path, keys: &Keys, tokenizer: &TextProcessor, vocabulary: usize) -> Result<Self> {
        let optional =
            |name: &str| tokenizer.control_id(&format!("<|{name}|>")).filter(|&id| (id as usize) < vocabulary - 1);
        let token = |name: &str, configured: Option<u32>| {
            configured
                .or_else(|| optional(name))
                .ok_or_else(|| error!(Model, "its tokenizer has no <|{name}|>; use Whisper's own").in_file(folder))
        };
        let task_ids = keys.id_map("task_to_id")?.unwrap_or_default();
        let task = |name: &str| token(name, task_ids.iter().find(|(own, _)| *own == name).map(|&(_, id)| id));
        // The releases for English alone have one token fewer, though they have those of the languages too.
        let is_multilingual = keys.flag("is_multilingual")?.unwrap_or(vocabulary != 51864);
        let mut languages = match keys.id_map("lang_to_id")?.filter(|_| is_multilingual) {
            Some(listed) => {
                let known: Option<Vec<_>> =
                    listed.iter().map(|&(name, id)| Some((id, named_language(name)?))).collect();
                known.ok_or_else(|| keys.refuse("lang_to_id", "has a language that is not one of Whisper's"))?
            }
            None => Vec::from_iter(Language::all().filter_map(|language| Some((optional(language.code)?, language)))),
        };
        languages.sort_by_key(|&(id, _)| id);
        let usual = Thresholds::default();
        let mut whisper = Self {
            end: token("endoftext", None)?,
            start: token("startoftranscript", keys.id("decoder_start_token_id")?)?,
            previous: token("startofprev", keys.id("prev_sot_token_id")?)?,
            no_speech: optional("nospeech").or(optional("nocaptions")),
            tasks: if is_multilingual { Some([task("transcribe")?, task("translate")?]) } else { None },
            languages,
            first_timestamp: token("notimestamps", keys.id("no_timestamps_token_id")?)? + 1,
            max_initial_timestamp: keys.count("max_initial_timestamp_index")?.unwrap_or(vocabulary).min(vocabulary),
            configured: Preamble::default(),
            forced: None,
            thresholds: Thresholds {
                log_probability: keys.number("logprob_threshold")?.unwrap_or(usual.log_probability),
                no_speech: keys.number("no_speech_threshold")?.unwrap_or(usual.no_speech),
                token_compression: keys.number("compression_ratio_threshold")?,
            },
        };
        let has_timestamps = (whisper.end + 1..vocabulary as u32).contains(&whisper.first_timestamp);
        let is_whole = has_timestamps && !(is_multilingual && whisper.languages.is_empty());
        ensure!(is_whole, Model, "the tokenizer of {} is not Whisper's; download the model again", folder.display());
        if keys.has("language") || keys.has("task") {
            whisper.configured = whisper.read_language_and_task(keys)?;
        } else if keys.has(FORCED_IDS) {
            whisper.forced = whisper.read_forced_ids(keys)?;
        } else {
            whisper.forced = whisper.read_forced_ids(&Keys::read(folder.join("config.json"), vocabulary)?)?;
        }
        Ok(whisper)
    }

    fn read_language_and_task(&self, keys: &Keys) -> Result<Preamble> {
        let language = keys.get("language", "one language that this model knows", |value| {
            let value = if let Some([only]) = value.as_array().map(Vec::as_slice) { only } else { value };
            named_language(value.as_str()?)?.among(&self.known_languages()).ok()
        })?;
        let translates = keys.get("task", "a task of this model", |value| match value.as_str()? {
            "transcribe" => Some(false),
            "translate" if self.is_multilingual() => Some(true),
            _ => None,
        })?;
        Ok(Preamble { language, translates: translates.unwrap_or(false) })
    }

    /// They are pairs of a position and an id, and a null id leaves the language to detection.
    fn read_forced_ids(&self, keys: &Keys) -> Result<Option<Preamble>> {
        keys.get(FORCED_IDS, "a language, a task and <|notimestamps|>, at the positions from 1", |value| {
            let mut preamble = Preamble::default();
            for (position, pair) in (1..).zip(value.as_array()?) {
                let [Value::Number(own), id] = &pair.as_array()?[..] else { return None };
                if own.as_u64() != Some(position) {
                    return None;
                }
                if id.is_null() {
                    continue;
                }
                let id = keys.as_id(id)?;
                let language = self.languages.iter().find(|&&(own, _)| own == id && position == 1);
                match (language, self.tasks) {
                    (Some(&(_, language)), Some(_)) => preamble.language = Some(language),
                    (_, Some([transcribe, translate])) if id == transcribe || id == translate => {
                        preamble.translates = id == translate;
                    }
                    // Segments need timestamps, and Transformers also drops this token when it is asked for them.
                    _ if id == self.first_timestamp - 1 => {}
                    _ => return None,
                }
            }
            Some(preamble)
        })
    }

    /// The model's own language and task. As in Transformers, a caller who sets either turns `forced_decoder_ids` off.
    pub fn defaults(&self, is_either_set: bool) -> Preamble {
        self.forced.filter(|_| !is_either_set).unwrap_or(self.configured)
    }

    pub fn known_languages(&self) -> Vec<Language> {
        if !self.is_multilingual() {
            return Vec::from_iter(Language::find("en"));
        }
        self.languages.iter().map(|&(_, language)| language).collect()
    }

    pub fn is_multilingual(&self) -> bool {
        self.tasks.is_some()
    }

    /// The tokens up to the start of the transcript. Those for the language and the task are then generated, since the
    /// logits after the start tell the language, and whether there is speech at all.
    pub fn prompt(&self, context: &[u32]) -> Vec<u32> {
        let before = (!context.is_empty()).then_some(self.previous);
        before.into_iter().chain(context.iter().copied()).chain([self.start]).collect()
    }

    pub fn rules(
        self: &Arc<Self>,
        language: Option<Language>,
        translates: bool,
        no_speech_limit: f32,
    ) -> DecodingRules {
        let language = self.languages.iter().find(|(_, own)| Some(*own) == language).map(|&(id, _)| id);
        DecodingRules { model: self.clone(), language, translates, no_speech_limit, has_timestamps: true }
    }

    pub fn without_timestamps(&self, ids: &[u32]) -> Vec<u32> {
        ids.iter().copied().filter(|&id| id < self.first_timestamp).collect()
    }

    pub fn timed_texts<'a>(&self, ids: &'a [u32]) -> Vec<TimedText<'a>> {
        let time = |id: &u32| id.checked_sub(self.first_timestamp).map(|steps| steps as usize * TIMESTAMP_SAMPLES);
        let mut timed_texts = Vec::new();
        let mut start = 0;
        let mut next = 0;
        for ids in ids.split_inclusive(|id| time(id).is_some()) {
            let first = next;
            next += ids.len();
            let end = ids.last().and_then(time);
            let ids = &ids[..ids.len() - usize::from(end.is_some())];
            if !ids.is_empty() {
                timed_texts.push(TimedText { start, end, ids, first });
            }
            start = end.unwrap_or(start);
        }
        timed_texts
    }

    /// Whether the last tokens open a segment that has no text, which is how the model says that more speech follows.
    pub fn promises_more(&self, ids: &[u32]) -> bool {
        matches!(ids, [.., a, b] if *a.min(b) >= self.first_timestamp)
    }
}

/// A language as a config spells it: a code, a name, or a token such as `<|de|>`.
fn named_language(name: &str) -> Option<Language> {
    Language::find(name.strip_prefix("<|").and_then(|name| name.strip_suffix("|>")).unwrap_or(name))
}

impl DecodingRules {
    /// The probability of each of the model's languages, from the first logits.
    pub fn languages(&self, logits: &[f32]) -> Vec<f32> {
        if !self.model.is_multilingual() {
            return Vec::new();
        }
        let own = Vec::from_iter(self.model.languages.iter().map(|&(id, _)| logits[id as usize]));
        let largest = logits::largest(&own);
        let total = log_total(&own, largest);
        own.iter().map(|logit| libm::expf(logit - largest - total)).collect()
    }

    /// The number of tokens for the language and the task.
    pub fn preamble_len(&self) -> usize {
        if self.model.is_multilingual() { 2 } else { 0 }
    }

    /// Those tokens, if the language is known.
    pub fn known_preamble(&self) -> Option<Vec<u32>> {
        match self.model.tasks {
            Some(tasks) => Some(vec![self.language?, tasks[usize::from(self.translates)]]),
            None => Some(Vec::new()),
        }
    }

    /// The token that starts a text without timestamps.
    pub fn no_timestamps(&self) -> u32 {
        self.model.first_timestamp - 1
    }

    /// The next token of the preamble, until that is complete.
    pub fn preamble(&self, logits: &[f32], len: usize) -> Option<u32> {
        let tasks = self.model.tasks?;
        let most_likely = || {
            self.model
                .languages
                .iter()
                .map(|&(id, _)| id)
                .max_by(|&a, &b| logits[a as usize].total_cmp(&logits[b as usize]))
        };
        match len {
            0 => self.language.or_else(most_likely),
            1 => Some(tasks[usize::from(self.translates)]),
            _ => None,
        }
    }

    /// The probability that the chunk has no speech, from the first logits.
    pub fn no_speech_probability(&self, logits: &[f32], largest: f32) -> f32 {
        self.model.no_speech.map_or(0.0, |id| libm::expf(log_probability(logits, largest, id)))
    }

    /// Timestamps open the text, come in pairs, and never go back. One is due when all together are likelier than any word.
    pub fn mask(&self, ids: &[u32], logits: &mut [f32]) {
        let Whisper { end, first_timestamp, max_initial_timestamp, .. } = *self.model;
        if !self.has_timestamps {
            logits[if ids.is_empty() { 0 } else { end as usize + 1 }..].fill(SUPPRESSED);
            if ids.is_empty() {
                logits[self.no_timestamps() as usize] = 0.0;
            }
            return;
        }
        logits[self.no_timestamps() as usize] = SUPPRESSED;
        let (text, times) = logits.split_at_mut(first_timestamp as usize);
        let is_time = |back: usize| ids.iter().nth_back(back).is_none_or(|&id| id >= first_timestamp);
        let has_just_closed = is_time(0) && !is_time(1);
        match ids.last() {
            None => {
                text.fill(SUPPRESSED);
                for logit in times.iter_mut().skip(max_initial_timestamp + 1) {
                    *logit = SUPPRESSED;
                }
            }
            Some(_) if has_just_closed => text[..end as usize].fill(SUPPRESSED),
            Some(_) if is_time(0) => times.fill(SUPPRESSED),
            Some(_) => {}
        }
        if let Some(last) = ids.iter().rev().find_map(|id| id.checked_sub(first_timestamp)) {
            times[..last as usize + usize::from(!has_just_closed)].fill(SUPPRESSED);
        }
        let top = logits::largest(times);
        if top > SUPPRESSED && top + log_total(times, top) > logits::largest(text) {
            text.fill(SUPPRESSED);
        }
    }
}

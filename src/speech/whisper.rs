//! Whisper's tokens: its prompt, the rules that its timestamps follow, and the segments that they mark.

use std::{path::Path, sync::Arc};

use tokenmill_core::{Result, ensure, error};
use tokenmill_cpu::logits::{self, log_probability, log_total};
use tokenmill_models::read_optional_json;

use super::languages::Language;
use crate::Tokenizer;

/// The samples from one timestamp to the next.
const STEP: usize = 320;

const BARRED: f32 = f32::MIN;

pub(super) struct Whisper {
    pub end: u32,
    start: u32,
    previous: u32,
    no_speech: Option<u32>,
    /// The tokens for transcribing and translating, which a model of English alone does not use.
    tasks: Option<[u32; 2]>,
    pub languages: Vec<(u32, Language)>,
    first_timestamp: u32,
    latest_start: usize,
    barred: Vec<u32>,
    barred_at_start: Vec<u32>,
}

/// What may follow what, for one attempt at one clip.
pub(crate) struct Rules {
    model: Arc<Whisper>,
    /// The token of the language, unless the model is to choose.
    language: Option<u32>,
    translates: bool,
}

/// Text between two timestamps, which are samples of the clip. The second is missing if the model broke off.
pub(super) struct Stretch<'a> {
    pub start: usize,
    pub end: Option<usize>,
    pub ids: &'a [u32],
}

impl Whisper {
    pub fn new(folder: &Path, tokenizer: &Tokenizer, vocabulary: usize) -> Result<Self> {
        let [generation, config] =
            ["generation_config.json", "config.json"].map(|file| read_optional_json(&folder.join(file)));
        let (generation, config) = (generation?, config?);
        let setting = |key: &str| if generation[key].is_null() { &config[key] } else { &generation[key] };
        let ids = |key: &str| {
            let listed = setting(key).as_array().into_iter().flatten().filter_map(|id| id.as_u64());
            listed.filter(|&id| id < vocabulary as u64).map(|id| id as u32).collect::<Vec<_>>()
        };
        let optional =
            |name: &str| tokenizer.control_id(&format!("<|{name}|>")).filter(|&id| (id as usize) < vocabulary - 1);
        let token = |name: &str| {
            optional(name)
                .ok_or_else(|| error!(Model, "its tokenizer has no <|{name}|>; use Whisper's own").in_file(folder))
        };
        // The releases for English alone have one token fewer, though they have those of the languages too.
        let is_multilingual = setting("is_multilingual").as_bool().unwrap_or(vocabulary != 51864);
        let languages = Language::all().filter_map(|language| Some((optional(language.code)?, language)));
        let whisper = Self {
            end: token("endoftext")?,
            start: token("startoftranscript")?,
            previous: token("startofprev")?,
            no_speech: optional("nospeech").or(optional("nocaptions")),
            tasks: if is_multilingual { Some([token("transcribe")?, token("translate")?]) } else { None },
            languages: languages.filter(|(_, language)| is_multilingual || language.code == "en").collect(),
            first_timestamp: token("notimestamps")? + 1,
            latest_start: setting("max_initial_timestamp_index")
                .as_u64()
                .map_or(50, |index| index.min(1 << 20) as usize),
            barred: ids("suppress_tokens"),
            barred_at_start: ids("begin_suppress_tokens"),
        };
        let is_whole = whisper.end < whisper.first_timestamp && !(is_multilingual && whisper.languages.is_empty());
        ensure!(is_whole, Model, "the tokenizer of {} is not Whisper's; download the model again", folder.display());
        Ok(whisper)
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

    pub fn rules(self: &Arc<Self>, language: Option<Language>, translates: bool) -> Rules {
        let language = self.languages.iter().find(|(_, own)| Some(*own) == language).map(|&(id, _)| id);
        Rules { model: self.clone(), language, translates }
    }

    pub fn language_of(&self, preamble: &[u32]) -> Option<Language> {
        let found = self.languages.iter().find(|(id, _)| preamble.first() == Some(id)).map(|&(_, language)| language);
        found.or(Language::find("en"))
    }

    pub fn stretches<'a>(&self, ids: &'a [u32]) -> Vec<Stretch<'a>> {
        let time = |id: &u32| id.checked_sub(self.first_timestamp).map(|steps| steps as usize * STEP);
        let (mut stretches, mut start) = (Vec::new(), 0);
        for ids in ids.strip_suffix(&[self.end]).unwrap_or(ids).split_inclusive(|id| time(id).is_some()) {
            let end = ids.last().and_then(time);
            let ids = &ids[..ids.len() - usize::from(end.is_some())];
            stretches.extend((!ids.is_empty()).then_some(Stretch { start, end, ids }));
            start = end.unwrap_or(start);
        }
        stretches
    }

    /// Whether the last tokens open a stretch that never came, which is how the model says that there is more.
    pub fn promises_more(&self, ids: &[u32]) -> bool {
        matches!(ids.strip_suffix(&[self.end]).unwrap_or(ids), [.., a, b] if *a.min(b) >= self.first_timestamp)
    }
}

impl Rules {
    /// The next token of the preamble, until that is complete.
    pub fn preamble(&self, logits: &[f32], len: usize) -> Option<u32> {
        let tasks = self.model.tasks?;
        let likeliest = || {
            self.model
                .languages
                .iter()
                .map(|&(id, _)| id)
                .max_by(|&a, &b| logits[a as usize].total_cmp(&logits[b as usize]))
        };
        match len {
            0 => self.language.or_else(likeliest),
            1 => Some(tasks[usize::from(self.translates)]),
            _ => None,
        }
    }

    /// The probability that the clip has no speech, from the first logits.
    pub fn silence(&self, logits: &[f32], largest: f32) -> f32 {
        self.model.no_speech.map_or(0.0, |id| log_probability(logits, largest, id).exp())
    }

    /// Timestamps open the text, come in pairs, and never go back. One is due when all together are likelier than any word.
    pub fn mask(&self, ids: &[u32], logits: &mut [f32]) {
        let Whisper { end, first_timestamp, latest_start, ref barred, ref barred_at_start, .. } = *self.model;
        let barred = barred.iter().chain(barred_at_start.iter().filter(|_| ids.is_empty())).copied();
        barred.chain([first_timestamp - 1]).for_each(|id| logits[id as usize] = BARRED);
        let (text, times) = logits.split_at_mut(first_timestamp as usize);
        let is_time = |back: usize| ids.iter().nth_back(back).is_none_or(|&id| id >= first_timestamp);
        let has_just_closed = is_time(0) && !is_time(1);
        match ids.last() {
            None => {
                text.fill(BARRED);
                times.iter_mut().skip(latest_start + 1).for_each(|logit| *logit = BARRED);
            }
            Some(_) if has_just_closed => text[..end as usize].fill(BARRED),
            Some(_) if is_time(0) => times.fill(BARRED),
            Some(_) => {}
        }
        if let Some(last) = ids.iter().rev().find_map(|id| id.checked_sub(first_timestamp)) {
            times[..last as usize + usize::from(!has_just_closed)].fill(BARRED);
        }
        let top = logits::largest(times);
        if top > BARRED && top + log_total(times, top) > logits::largest(text) {
            text.fill(BARRED);
        }
    }
}

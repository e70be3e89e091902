//! Chooses the language of a chunk, from what the model detected in it and in its neighbours.

use tokenmill_models::Language;

/// With fewer seconds of sound than this, a chunk is too short for its detection to be trusted at all.
const MIN_SECONDS: f32 = 1.0;

/// With fewer than this, it is short.
const SHORT_SECONDS: f32 = 3.0;

/// From this probability on, a detection is sure, whatever the neighbours speak.
const SURE: f32 = 0.9;

/// Under this probability, it is weak.
const WEAK: f32 = 0.5;

/// A second language with this probability may be spoken in the chunk too.
const RIVAL: f32 = 0.025;

/// How many times likelier than a neighbour's language its own must be for a chunk to keep it.
const ODDS: f32 = 4.0;
const ODDS_IF_SHORT_OR_WEAK: f32 = 20.0;

/// What the model made of the language of one chunk.
pub(super) struct Detection {
    pub probabilities: Vec<(Language, f32)>,
    /// The seconds of sound in the chunk.
    pub seconds: f32,
}

impl Detection {
    /// Qwen3-ASR gives the probability of one language only. Another is assumed to have all the rest.
    fn probability(&self, language: Language) -> f32 {
        let listed = self.probabilities.iter().find(|(own, _)| *own == language);
        listed.map_or_else(|| 1.0 - self.confidence(), |&(_, probability)| probability)
    }

    pub fn most_likely(&self) -> Option<Language> {
        self.probabilities.iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|&(language, _)| language)
    }

    fn confidence(&self) -> f32 {
        self.probabilities.iter().fold(0.0, |most, &(_, probability)| probability.max(most))
    }

    /// Whether no neighbour could change the choice.
    pub fn is_sure(&self) -> bool {
        self.seconds >= MIN_SECONDS && self.confidence() >= SURE
    }

    /// Whether the chunk may have speech in two languages.
    pub fn may_be_mixed(&self) -> bool {
        !self.is_sure() || self.probabilities.iter().filter(|&&(_, probability)| probability >= RIVAL).count() > 1
    }

    /// The likeliest language, if it is reliable enough for a neighbour to take.
    pub fn reliable(&self) -> Option<Language> {
        self.most_likely().filter(|_| self.is_sure() || (self.seconds >= SHORT_SECONDS && self.confidence() >= WEAK))
    }

    /// Whether the evidence for the likeliest language rules out another.
    pub fn rules_out(&self, other: Language) -> bool {
        let is_short = self.seconds < SHORT_SECONDS;
        let is_weak = self.confidence() < WEAK;
        if self.most_likely() == Some(other) || self.seconds < MIN_SECONDS || (is_short && is_weak) {
            return false;
        }
        let odds = if is_short || is_weak { ODDS_IF_SHORT_OR_WEAK } else { ODDS };
        self.is_sure() || self.confidence() >= odds * self.probability(other)
    }

    /// The language of the neighbour that fits better, unless that is ruled out. `None` if there is no neighbour.
    pub fn between(&self, before: Option<Language>, after: Option<Language>) -> Option<Language> {
        let neighbours = after.into_iter().chain(before);
        let nearest = neighbours.max_by(|&a, &b| self.probability(a).total_cmp(&self.probability(b)))?;
        if self.rules_out(nearest) { self.most_likely() } else { Some(nearest) }
    }
}

/// Weights that are summed by language.
#[derive(Clone, Default)]
pub(super) struct Votes(Vec<(Language, f32)>);

impl Votes {
    pub fn add(&mut self, language: Language, weight: f32) {
        match self.0.iter_mut().find(|(own, _)| *own == language) {
            Some((_, total)) => *total += weight,
            None => self.0.push((language, weight)),
        }
    }

    /// Adds each probability, weighted by the length of the chunk.
    pub fn add_detection(&mut self, detection: &Detection) {
        for &(language, probability) in &detection.probabilities {
            self.add(language, probability * detection.seconds.max(0.1));
        }
    }

    pub fn winner(&self) -> Option<Language> {
        self.0.iter().rev().max_by(|a, b| a.1.total_cmp(&b.1)).map(|&(language, _)| language)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detection(seconds: f32, probabilities: &[(&str, f32)]) -> Detection {
        let probabilities =
            probabilities.iter().map(|&(code, probability)| (Language::find(code).unwrap(), probability));
        Detection { probabilities: probabilities.collect(), seconds }
    }

    #[test]
    fn a_short_or_unsure_chunk_takes_its_neighbours_language() {
        let beside_english = |seconds, spanish, english| {
            let detection = detection(seconds, &[("es", spanish), ("en", english)]);
            detection.between(None, Language::find("en")).unwrap().code
        };
        assert_eq!(beside_english(0.5, 0.99, 0.001), "en");
        assert_eq!(beside_english(2.0, 0.7, 0.1), "en");
        assert_eq!(beside_english(8.0, 0.6, 0.3), "en");
        assert_eq!(beside_english(8.0, 0.4, 0.05), "en");
        assert_eq!(beside_english(2.0, 0.92, 0.06), "es");
        assert_eq!(beside_english(8.0, 0.7, 0.1), "es");
        assert_eq!(beside_english(8.0, 0.4, 0.01), "es");
    }

    #[test]
    fn the_neighbour_that_fits_better_is_taken() {
        let [english, spanish, german] = ["en", "es", "de"].map(Language::find);
        let unsure = detection(2.0, &[("pt", 0.4), ("es", 0.3), ("en", 0.1), ("de", 0.1)]);
        assert_eq!(unsure.between(english, spanish), spanish);
        assert_eq!(unsure.between(spanish, english), spanish);
        assert_eq!(unsure.between(english, german), english);
        assert_eq!(unsure.between(None, None), None);
    }
}

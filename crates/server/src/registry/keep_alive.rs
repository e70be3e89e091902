//! How long a model stays loaded after its last request, in Ollama's notation.

use std::{str::FromStr, time::Duration};

use jiff::SignedDuration;
use serde_json::Value;

use crate::{error::Result, json::JsonField};

const NOTATION: &str = "a number of seconds, a duration such as 5m or 1h30m, or -1 for ever";

/// A longer time counts as for ever, so that adding it to a clock cannot overflow.
const MAX_SECONDS: f64 = 100.0 * 365.0 * 86_400.0;

/// How long an idle model stays loaded. `None` is for ever.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KeepAlive(pub(super) Option<Duration>);

impl KeepAlive {
    /// The default, as in Ollama.
    pub const USUAL: Self = Self(Some(Duration::from_secs(300)));

    pub(crate) const ZERO: Self = Self(Some(Duration::ZERO));

    fn from_seconds(seconds: f64) -> Self {
        Self((0.0..MAX_SECONDS).contains(&seconds).then(|| Duration::from_secs_f64(seconds)))
    }

    /// Reads the `keep_alive` of a request.
    pub(crate) fn read(body: &JsonField) -> Result<Option<Self>> {
        body.get("keep_alive").read(NOTATION, |value| match value {
            Value::String(text) => text.parse().ok(),
            _ => value.as_f64().map(Self::from_seconds),
        })
    }
}

impl FromStr for KeepAlive {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let seconds = text.parse::<f64>().ok().filter(|seconds| seconds.is_finite());
        let seconds = seconds.or_else(|| Some(text.parse::<SignedDuration>().ok()?.as_secs_f64()));
        seconds.map(Self::from_seconds).ok_or_else(|| format!("write {NOTATION}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_go_reads_them() {
        let milliseconds = |text: &str| text.parse().map(|KeepAlive(time)| time.map(|time| time.as_millis()));
        for (text, expected) in
            [("0", 0), ("0s", 0), ("90", 90_000), ("250ms", 250), ("1.5h", 5_400_000), ("1h30m0s", 5_400_000)]
        {
            assert_eq!(milliseconds(text), Ok(Some(expected)), "{text}");
        }
        for text in ["-1", "-1m", "1e30"] {
            assert_eq!(milliseconds(text), Ok(None), "{text}");
        }
        for text in ["", "soon", "nan", "5x"] {
            assert!(milliseconds(text).is_err(), "{text}");
        }
    }
}

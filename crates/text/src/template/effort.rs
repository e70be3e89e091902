//! Picks the nearest `reasoning_effort` that a template and its model accept.

use serde_json::{Map, Value};

pub(super) const VARIABLE: &str = "reasoning_effort";

/// The levels that clients ask for, from the lowest.
const LEVELS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];

/// Replaces a level that the template refuses. Of two that are as near, it takes the higher. Returns a warning if the
/// level has changed.
///
/// `renders` tells whether the template renders a short chat with these variables.
pub(super) fn adapt_effort(
    variables: &mut Map<String, Value>,
    renders: impl Fn(&Map<String, Value>) -> bool,
) -> Option<String> {
    let asked = LEVELS.iter().position(|level| variables.get(VARIABLE).is_some_and(|value| value == level))?;
    let mut by_distance = Vec::from_iter((0..LEVELS.len()).rev());
    by_distance.sort_by_key(|index| index.abs_diff(asked));
    for index in by_distance {
        variables.insert(VARIABLE.into(), LEVELS[index].into());
        if renders(variables) {
            let warning =
                format!("the chat template has no reasoning effort `{}`, so it got `{}`", LEVELS[asked], LEVELS[index]);
            return (index != asked).then_some(warning);
        }
    }
    variables.shift_remove(VARIABLE);
    Some(format!("`{VARIABLE}` had no effect, since the chat template takes none of its levels"))
}

//! When a call has begun. The grammar and the parser must agree on that, so both ask here.

use super::{Arguments, Marker, MarkerPart, ToolCallFormat};

/// Text that turns a reply into a call.
pub(crate) struct Trigger {
    pub mark: Marker,
    pub next: AfterTrigger,
}

/// What follows a trigger.
pub(crate) enum AfterTrigger {
    /// The rest of a tool's name, which starts with this.
    Name(String),
    /// The arguments of this tool.
    Arguments(String),
    /// The arguments of any tool, and then its name.
    ArgumentsFirst,
}

impl ToolCallFormat {
    /// A tag alone is no call, since a text may mention it. What follows the tag in the syntax must follow it in the text.
    /// Where that is only a name, or there is no tag, it must be the name of a tool.
    pub(crate) fn answer_triggers(&self) -> Vec<Trigger> {
        let syntax = &self.syntax;
        if syntax.tag().is_none_or(|tag| syntax.open.trim_end() == tag) {
            return self.reasoning_triggers();
        }
        let open = Trigger { mark: syntax.open_marker(&syntax.open), next: AfterTrigger::Name(String::new()) };
        [open].into_iter().chain(self.reversed_trigger()).collect()
    }

    /// A thought may spell out the form of a call, so there it takes a tool's name to begin one.
    pub(crate) fn reasoning_triggers(&self) -> Vec<Trigger> {
        let syntax = &self.syntax;
        let open = syntax.open_marker(&syntax.open);
        let names = Vec::from_iter(self.tools.iter().map(|(_, tool)| tool.name()));
        let mut triggers = Vec::new();
        for &name in &names {
            let mark = open.clone().then(&[MarkerPart::Text(name.into())]);
            match &syntax.arguments {
                // Other JSON may start with the same name.
                Arguments::Json(lead) if syntax.tag().is_none() => {
                    triggers.push(Trigger {
                        mark: mark.then(Marker::new(lead).pieces()),
                        next: AfterTrigger::Arguments(name.into()),
                    });
                }
                // The trigger of the shorter name comes first.
                _ if names.iter().any(|&other| other != name && name.starts_with(other)) => {}
                _ => triggers.push(Trigger { mark, next: AfterTrigger::Name(name.into()) }),
            }
        }
        triggers.extend(self.reversed_trigger());
        triggers
    }

    fn reversed_trigger(&self) -> Option<Trigger> {
        let reversed = self.syntax.reversed()?;
        Some(Trigger { mark: self.syntax.open_marker(&reversed.open), next: AfterTrigger::ArgumentsFirst })
    }
}
